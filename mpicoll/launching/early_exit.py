"""A rank that leaves before it has started MPI. The others would wait for it in MPI_Init for ever."""

import os
import select
import sys
import time

from mpicoll.errors import LaunchError
from mpicoll.failure.process import flush_output, say
from mpicoll.launching.library import import_mpi, is_mpich_without_pmix
from mpicoll.launching.segments import unlink_segments_of
from mpicoll.launching.task import Task, current_task, pmi_socket, read_proc

_SECONDS_FOR_OUTPUT = 1  # often every rank is failing alike, and each should get to say so
_SECONDS_FOR_NEIGHBOUR = 3
_LEAVING_TAG = 32767


def leave_before_mpi(status: int) -> None:
    """Call as this process ends. It does nothing unless the process is one of several ranks and never started MPI."""
    mpi = sys.modules.get("mpi4py.MPI")
    if (mpi and mpi.Is_initialized()) or (task := current_task()) is None or task.size == 1:
        return
    if status:
        _fail(task, status)
    elif _can_start_mpi():
        _leave_with_the_others(task)


def _can_start_mpi() -> bool:
    """Whether this process can still reach its launcher, and no other library is in charge of MPI."""
    if b"/libmpi" in read_proc(os.getpid(), "maps"):
        return False
    if pmi_socket() is None:
        return "PMIX_RANK" in os.environ and not is_mpich_without_pmix()
    return not select.select([int(os.environ["PMI_FD"])], [], [], 0)[0]  # hung up on, once a child has used it


def _fail(task: Task, status: int) -> None:
    say(f"rank {task.rank} of {task.size} exited with status {status} before starting MPI")
    # This also lets the others finish connecting. Open MPI's launcher hangs or crashes if it ends a job meanwhile.
    time.sleep(_SECONDS_FOR_OUTPUT)
    # That launcher ends the job on seeing the status. MPICH's and Intel's have to be asked.
    if pmi_socket() is not None:
        siblings = read_proc(os.getppid(), f"task/{os.getppid()}/children").split()
        unlink_segments_of(map(int, siblings))
        os.write(int(os.environ["PMI_FD"]), f"cmd=abort exitcode={status}\n".encode())


def _leave_with_the_others(task: Task) -> None:
    """All is well if no rank needs MPI. MPI_Init returns on all ranks together, so a silent neighbour is using it."""
    flush_output()
    try:
        mpi = import_mpi()
    except LaunchError:
        return
    if not mpi.Is_initialized():  # the script has turned off the start at import
        return
    world = mpi.COMM_WORLD
    told = world.Isend(b"", (world.rank + 1) % world.size, _LEAVING_TAG)
    heard = world.Irecv(bytearray(), (world.rank - 1) % world.size, _LEAVING_TAG)
    deadline = time.monotonic() + _SECONDS_FOR_NEIGHBOUR
    while not mpi.Request.Testall([told, heard]):
        if time.monotonic() > deadline:
            say(f"rank {task.rank} of {task.size} exited with status 0 before starting MPI, which other ranks need")
            unlink_segments_of([os.getpid()])
            time.sleep(_SECONDS_FOR_OUTPUT / 4)
            world.Abort(1)
        time.sleep(0.001)
