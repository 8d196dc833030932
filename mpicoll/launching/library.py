"""Which MPI library mpi4py loads, found without initialising it."""

import ctypes
import functools
import json
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from mpicoll.errors import LaunchError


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


@functools.cache
def find_library() -> Library:
    """Ask a fresh interpreter: an import here would decide for this whole process whether mpi4py starts MPI."""
    probe = subprocess.run([sys.executable, "-m", __name__], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if probe.returncode:
        raise LaunchError(probe.stderr.strip() or f"no MPI library could be loaded: status {probe.returncode}")
    return Library(*json.loads(probe.stdout.splitlines()[-1]))


if __name__ == "__main__":
    import os

    os.environ["MPI4PY_RC_INITIALIZE"] = "false"
    try:
        print(json.dumps(describe_library(import_mpi())))
    except LaunchError as error:
        sys.exit(str(error))
