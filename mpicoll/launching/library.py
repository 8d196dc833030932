"""Which MPI library mpi4py loads, found without initialising it."""

import ctypes
import functools
import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from mpicoll.errors import LaunchError

_LONGEST_VERSION_TEXT = 8192


class Library(NamedTuple):
    vendor: str
    version: str
    path: str

    def __str__(self) -> str:
        return f"{self.vendor} {self.version} ({self.path})"


class _SymbolInfo(ctypes.Structure):
    _fields_ = (
        ("file", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    )


def import_mpi() -> ModuleType:
    """Import `mpi4py.MPI`, which starts MPI unless `mpi4py.rc` says otherwise."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise LaunchError(
            "no MPI library could be loaded. On a laptop or in CI, get one with "
            f"`{sys.executable} -m pip install mpich`. On a cluster, load its own (`module load openmpi`) "
            f"or set MPI4PY_LIBMPI to the path of its libmpi.so.\nmpi4py said: {error}"
        ) from None
    return MPI


def describe_library(mpi: ModuleType) -> Library:
    """Name the library behind an imported `mpi4py.MPI`."""
    vendor, version = mpi.get_vendor()
    symbol = _SymbolInfo()
    ctypes.CDLL(None).dladdr(ctypes.CDLL(mpi.__file__).PMPI_Init, ctypes.byref(symbol))
    return Library(vendor, ".".join(map(str, version)), str(Path(symbol.file.decode()).resolve()))


def is_mpich_without_pmix() -> bool:
    """Load the library as mpi4py would, but run none of mpi4py. Such an MPICH aborts in MPI_Init under PMIx."""
    try:
        extension = find_spec("mpi4py.MPI")
        library = ctypes.CDLL(extension.origin if extension else None)
        text = ctypes.create_string_buffer(_LONGEST_VERSION_TEXT)
        library.MPI_Get_library_version(text, ctypes.byref(ctypes.c_int()))
    except (ImportError, RuntimeError, OSError, AttributeError):
        return False  # `import_mpi` will say what is wrong
    speaks_pmix = hasattr(library, "PMIx_Init") or b"pmix" in text.value
    return text.value.startswith(b"MPICH Version") and not speaks_pmix


@functools.cache
def find_library() -> Library:
    """Ask a fresh interpreter: an import here would decide for this whole process whether mpi4py starts MPI."""
    probe = subprocess.run([sys.executable, "-m", __name__], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if probe.returncode:
        raise LaunchError(probe.stderr.strip() or f"no MPI library could be loaded: status {probe.returncode}")
    return Library(*json.loads(probe.stdout.splitlines()[-1]))


if __name__ == "__main__":
    os.environ["MPI4PY_RC_INITIALIZE"] = "false"
    try:
        print(json.dumps(describe_library(import_mpi())))
    except LaunchError as error:
        sys.exit(str(error))
