"""Compiles LLVM modules for this CPU, loads them, and keeps Numba's output on disk."""

import hashlib
import os
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import numpy as np
from platformdirs import user_cache_path

from mpicoll.launching.task import without_launcher

_lock = threading.RLock()
_CHECKSUM_BYTES = hashlib.sha256().digest_size


@cache
def cpu_features() -> str:
    return llvm.get_host_cpu_features().flatten()


def _new_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(
        llvm.get_host_cpu_name(), cpu_features(), opt=2, reloc="static", codemodel="jitdefault", jit=True
    )


machine = cache(_new_machine)


@cache
def _engine() -> llvm.ExecutionEngine:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine())
    engine.detach = engine.close = lambda: None  # exit handlers and daemon threads may still be running the code
    return engine


def _load(object_code: bytes, names: list[str]) -> list[int]:
    with _lock:
        engine = _engine()
        engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        engine.finalize_object()
        return [engine.get_function_address(name) for name in names]


def compile_function(assembly: str, name: str) -> int:
    """The address of a function given as LLVM text. Its name must be unique in the process."""
    with _lock:
        return _load(machine().emit_object(llvm.parse_assembly(assembly)), [name])[0]


def cache_directory() -> Path | None:
    """Where object code is kept. An empty `MPICOLL_CACHE_DIR` turns the cache off."""
    chosen = os.environ.get("MPICOLL_CACHE_DIR")
    return user_cache_path("mpicoll") if chosen is None else Path(chosen) if chosen else None


@cache
def load_cached(module: str) -> dict[str, int]:
    """The addresses of the Numba `cfunc`s in a module's `EXPORTS`. They must not need Numba's run-time library.

    Numba's own cache is no use to a parallel job: it is written without a lock, and reading it means importing Numba.
    """
    directory = cache_directory()
    path = directory / f"{module}-{_cache_key(module)}.o" if directory else None
    entry = _read(path) or _build_once(module, path)
    header, object_code = entry.split(b"\n", 1)
    names = header.decode().split()
    return dict(zip(names, _load(object_code, [f"{module}.{name}" for name in names]), strict=True))


def _cache_key(module: str) -> str:
    """Covers all that decides whether Numba can be imported and what it would make."""
    numba, source = find_spec("numba"), find_spec(module)
    if not (numba and numba.origin and source and source.origin):
        raise ImportError("it is not installed")
    versions = sys.version, np.__version__, llvmlite.__version__, numba.origin, os.stat(numba.origin).st_mtime_ns
    digest = hashlib.sha256(repr((versions, llvm.get_host_cpu_name(), cpu_features())).encode())
    for file in sorted({*Path(__file__).parent.glob("*.py"), Path(source.origin)}):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:24]


def _read(path: Path | None) -> bytes | None:
    with suppress(OSError):
        stored = path.read_bytes() if path else b""
        if hashlib.sha256(stored[_CHECKSUM_BYTES:]).digest() == stored[:_CHECKSUM_BYTES]:
            return stored[_CHECKSUM_BYTES:]
    return None


def _build_once(module: str, path: Path | None) -> bytes:
    """One process compiles while the others wait for its file. Where nothing can be written, each compiles."""
    from filelock import FileLock

    if path is None:
        return _build(module)
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(path.with_suffix(".lock"), timeout=60))
        if entry := _read(path):
            return entry
        entry = _build(module)
        with suppress(OSError), tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            written = Path(scratch, path.name)
            written.write_bytes(hashlib.sha256(entry).digest() + entry)
            written.replace(path)
        return entry


def _build(module: str) -> bytes:
    """In another process, so that Numba's settings for this one neither apply nor change, and its memory is freed."""
    environment = {name: value for name, value in without_launcher(os.environ).items() if not name.startswith("NUMBA_")}
    # Numba would optimize each function again in each of its callers. The builder does it once.
    environment |= {"NUMBA_OPT": "0", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with open(os.memfd_create(module), "rb") as product:
        command = [sys.executable, "-P", "-m", "mpicoll.native.builder", module, f"/dev/fd/{product.fileno()}"]
        built = subprocess.run(command, env=environment, pass_fds=[product.fileno()], input=b"", capture_output=True)
        if built.returncode:
            raise RuntimeError(built.stderr.decode(errors="replace").strip() or f"status {built.returncode}")
        return product.read()
