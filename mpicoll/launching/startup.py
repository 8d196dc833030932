"""Start MPI in this process, and refuse a launch that cannot work."""

import atexit
import os
import sys
import threading
from types import ModuleType

from mpicoll.errors import LaunchError
from mpicoll.launching.library import Library, describe_library, find_library, import_mpi, is_mpich_without_pmix
from mpicoll.launching.lifeline import die_with_launcher
from mpicoll.launching.segments import unlink_segments_of
from mpicoll.launching.task import (
    Task,
    claim_task,
    current_task,
    hide_launcher,
    is_child_of_rank,
    pmi_socket,
    without_launcher,
)
from mpicoll.launching.threads import cap_threads

_lock = threading.Lock()
_mpi: ModuleType | None = None


def start_mpi() -> ModuleType:
    """Return `mpi4py.MPI`, initialised. An application that started MPI itself also stays in charge of ending it."""
    global _mpi
    with _lock:
        if _mpi is None:
            _mpi = _start()
    _refuse_finalized(_mpi)
    return _mpi


def settle_as_rank(task: Task) -> None:
    """Everything a rank does before MPI starts."""
    claim_task()
    die_with_launcher()
    cap_threads(task.local_size)


def _start() -> ModuleType:
    task = current_task()
    if task is not None:
        if "mpi4py.MPI" not in sys.modules:
            _check_connection(task)
        settle_as_rank(task)
    elif is_child_of_rank():
        for name in os.environ.keys() - without_launcher(os.environ).keys():
            del os.environ[name]
    mpi = import_mpi()
    _refuse_finalized(mpi)
    if not mpi.Is_initialized():
        _initialize(mpi)
    if mpi.COMM_WORLD.Get_size() == 1:
        unlink_segments_of([os.getpid()])  # Open MPI leaves this to a launcher, and there may be none
        if task is not None and task.size > 1:
            raise _mismatch(task, describe_library(mpi))
    hide_launcher()
    return mpi


def _initialize(mpi: ModuleType) -> None:
    """The script turned off mpi4py's start at import, and then did not start MPI itself."""
    from mpi4py import rc

    level = rc.thread_level if rc.threads else "single"
    mpi.Init_thread(getattr(mpi, f"THREAD_{level.upper()}"))
    if rc.finalize is None:  # if it is True, mpi4py finalizes; if False, the script does
        atexit.register(_finalize, mpi, os.getpid())


def _finalize(mpi: ModuleType, owner: int) -> None:
    if os.getpid() == owner and not mpi.Is_finalized():
        mpi.Finalize()


def _refuse_finalized(mpi: ModuleType) -> None:
    if mpi.Is_finalized():
        raise LaunchError(
            "MPI has already been finalized, and a process cannot start it twice. "
            "Call MPI.Finalize() after the last use of mpicoll, or leave it out: it happens at exit."
        )


def _check_connection(task: Task) -> None:
    """These would not get as far as a world of one: MPI_Init would abort, with no word on the fix."""
    only_pmix = "PMIX_RANK" in os.environ and not {"PMI_FD", "PMI_PORT"} & os.environ.keys()
    if only_pmix and is_mpich_without_pmix():
        raise _mismatch(task, find_library())
    if "PMI_FD" in os.environ and pmi_socket() is None:
        raise LaunchError(
            f"the connection to the launcher (PMI_FD={os.environ['PMI_FD']}) was closed before this process started. "
            "If its parent is a wrapper, it must keep descriptors open: subprocess.run(..., close_fds=False). "
            "If its parent is the rank, call mpicoll.world() there before starting other processes."
        )


def _mismatch(task: Task, library: Library) -> LaunchError:
    fix = f"Start the job with `mpicoll run -n {task.size} script.py`, which picks the library's own mpiexec"
    if task.variable.startswith("SLURM"):
        plugin = "pmix" if library.vendor == "Open MPI" else "pmi2"
        fix += f", or with `srun --mpi={plugin}` (`srun --mpi=list` shows what this cluster has)."
    else:
        fix += ", or set MPI4PY_LIBMPI to the libmpi.so that belongs to this launcher."
    return LaunchError(
        f"the launcher does not match the MPI library: {task.launcher} started {task.size} tasks "
        f"({task.variable}={task.size}), but to {library} each is a world of size 1. {fix}"
    )
