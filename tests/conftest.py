import ctypes
import importlib.util
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from typing import NamedTuple

import pytest

from mpicoll.launching.job import running
from mpicoll.launching.launcher import OPEN_MPI_ROOT_CONSENT, find_launcher
from mpicoll.launching.worker import worker_program

# CI containers run as root.
os.environ.update(OPEN_MPI_ROOT_CONSENT)


class Finished(NamedTuple):
    returncode: int
    stdout: str
    stderr: str
    seconds: float
    survivors: list  # command lines of processes that outlived the launcher by two seconds; killed since


def survivors_of(job, patience=2):
    deadline = time.monotonic() + patience
    while (alive := job.processes()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return [process.cmdline() for process in alive]


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Run any command in `tmp_path`. A value of None in `env` unsets that variable."""
    # Unbuffered, a print is several writes, between which another rank's may come.
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)

    def run(*words, timeout=30, env=None, meanwhile=None):
        merged = find_launcher().environment() | (env or {})
        environment = {name: str(value) for name, value in merged.items() if value is not None}
        started = time.monotonic()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "errors": "replace"}
        with running([str(word) for word in words], environment, cwd=tmp_path, **pipes) as job:
            try:
                if meanwhile:
                    meanwhile(job)
                stdout, stderr = job.communicate(timeout=timeout)
            except subprocess.TimeoutExpired:
                job.end()
                pytest.fail(f"still running after {timeout} s\n" + "\n".join(job.communicate()))
            return Finished(job.returncode, stdout, stderr, time.monotonic() - started, survivors_of(job))

    return run


@pytest.fixture
def cli(command):
    """Run the `mpicoll` command."""
    return lambda *words, **options: command(sys.executable, "-m", "mpicoll", *words, **options)


@pytest.fixture
def job(command, tmp_path):
    """Run a script given as text, as `mpicoll run` does or with `plain=True` under a bare mpiexec.

    `ranks=None` is plain `python`. `meanwhile(job)` is called with the launcher's `Popen` once it has started.
    """

    def run(source, ranks=2, *, timeout=30, env=None, plain=False, meanwhile=None):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source))
        words = [sys.executable, str(script)] if plain or ranks is None else worker_program([str(script)])
        if ranks is not None:
            words = find_launcher().command(ranks, words)
        return command(*words, timeout=timeout, env=env, meanwhile=meanwhile)

    return run


@pytest.fixture
def shm_files_left():
    """Of the paths that a job had mapped, those still in /dev/shm."""
    return lambda paths: [path for path in paths if path.startswith("/dev/shm/") and os.path.exists(path)]


@pytest.fixture(params=["auto", "messages"])
def engine(request, monkeypatch):
    """Runs a test on both paths: communicators and jobs started after this use the one or the other."""
    monkeypatch.setenv("MPICOLL_ENGINE", request.param)
    return request.param


@pytest.fixture
def each_comm(comm, engine):
    return comm.split(0)


STAND_IN = Path(__file__).parent / "gpu" / "stand_in"
_set_aside = {"stand-in": {}, "real": {}}


def _why_no_gpu():
    if not importlib.util.find_spec("cupy"):
        return "needs CuPy and a GPU: run `make test-gpu`"
    try:
        return "the NVIDIA driver finds no GPU" if ctypes.CDLL("libcuda.so.1").cuInit(0) else ""
    except OSError:
        return "this machine has no NVIDIA driver"


NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(bool(_reason := _why_no_gpu()), reason=_reason)]


def _with_cupy(which):
    """Makes `import cupy` give the real one or the stand-in, and leaves neither behind for other tests."""
    with pytest.MonkeyPatch.context() as patch:
        if which == "stand-in":
            patch.syspath_prepend(STAND_IN)
        sys.modules.update(_set_aside[which])
        module = importlib.import_module("cupy")
        with module.cuda.Device(0):
            yield module
    for name in [name for name in sys.modules if f"{name}.".startswith(("cupy.", "mpicoll.gpu."))]:
        _set_aside[which][name] = sys.modules.pop(name)


@pytest.fixture(params=["stand-in", pytest.param("real", marks=NEEDS_GPU)])
def cupy(request):
    """Runs a test on the stand-in device, and again on a real GPU where there is one."""
    yield from _with_cupy(request.param)


@pytest.fixture(params=[pytest.param("real", marks=NEEDS_GPU)])
def real_gpu(request):
    """The real `cupy` alone."""
    yield from _with_cupy(request.param)


@pytest.fixture
def stand_in():
    """The stand-in `cupy` alone, for a test that makes the device misbehave."""
    yield from _with_cupy("stand-in")
