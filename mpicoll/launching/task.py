"""What a launcher tells a process through its environment, and whether this process is the one it meant.

A rank's children inherit all of it. Left alone they would join the job in the rank's name.
"""

import json
import os
import stat
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

# Set by a rank for its children to find.
_CLAIM = "MPICOLL_RANK_PROCESS"
# How a process reaches the launcher, and together with these, which task of which launch it is.
_CONTACT = ("PMI_FD", "PMI_PORT", "PMIX_NAMESPACE", "PMIX_RANK")
_OPEN_MPI_4_CONTACT = (
    "OMPI_MCA_ess",
    "OMPI_MCA_orte_launch",
    "OMPI_MCA_orte_hnp_uri",
    "OMPI_MCA_orte_local_daemon_uri",
)
_MPI_IDENTITY = (*_CONTACT, "PMI_RANK", "PMI_SIZE", "PMI_ID", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
_SLURM_STEP = ("SLURM_STEP_ID", "SLURM_STEPID", "SLURM_STEP_NUM_TASKS")
_IDENTITY = (*_MPI_IDENTITY, *_SLURM_STEP, "SLURM_PROCID")
_SET_BY_LAUNCHERS = (
    *("PMI_", "PMIX_", "HYDI_", "HYDRA_BSTRAP_", "MPI_LOCAL", "PRTE_LAUNCHED", "I_MPI_PIN_MAPPING", "I_MPI_PIN_INFO"),
    *("OMPI_COMM_WORLD_", "OMPI_WORLD_", "OMPI_UNIVERSE_", "OMPI_APP_", "OMPI_NUM_APP_", "OMPI_FILE_LOCATION"),
    *("OMPI_MCA_orte_", "OMPI_MCA_ess", "OMPI_MCA_pmix", "OMPI_MCA_num_procs", "OMPI_MCA_initial_wdir"),
)
# Slurm numbers its batch, extern and interactive steps from here. None of them is a parallel launch.
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0


class Task(NamedTuple):
    """This process's place in a launch, according to the launcher."""

    launcher: str
    variable: str  # where `size` was read
    size: int
    rank: int
    local_size: int


def current_task() -> Task | None:
    """None under plain `python`, in a batch script too, and in a child of a rank."""
    task = _announced_task()
    return None if task is None or is_child_of_rank() else task


def _announced_task() -> Task | None:
    # Slurm comes last, since mpiexec uses a step of its own to reach the other nodes.
    if size := _number("OMPI_COMM_WORLD_SIZE"):
        rank, local_size = _number("OMPI_COMM_WORLD_RANK"), _number("OMPI_COMM_WORLD_LOCAL_SIZE")
        return Task("Open MPI's mpiexec", "OMPI_COMM_WORLD_SIZE", size, rank, local_size or 1)
    slurm = _slurm_task()
    if (size := _number("PMI_SIZE")) and (slurm is None or "MPI_LOCALNRANKS" in os.environ):
        vendor = "Intel MPI" if "I_MPI_HYDRA_UUID" in os.environ else "MPICH"
        return Task(f"{vendor}'s mpiexec", "PMI_SIZE", size, _number("PMI_RANK"), _number("MPI_LOCALNRANKS") or 1)
    return slurm


def _slurm_task() -> Task | None:
    variable = "SLURM_STEP_NUM_TASKS"
    if variable not in os.environ and ("SLURM_STEP_ID" in os.environ or "SLURM_STEPID" in os.environ):
        variable = "SLURM_NTASKS"
    size = _number(variable)
    shell = "SLURM_PTY_PORT" in os.environ or _number("SLURM_STEP_ID") >= _SLURM_SPECIAL_STEPS
    if not size or shell:
        return None
    nodes = _number("SLURM_STEP_NUM_NODES") or 1
    return Task("Slurm's srun", variable, size, _number("SLURM_PROCID"), -(-size // nodes))


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def without_launcher(environment: Mapping[str, str]) -> dict[str, str]:
    """`environment` without what an enclosing launch put there. The user's own MPI settings stay."""
    dropped = {_CLAIM, *_SLURM_STEP}
    if any(name in environment for name in _MPI_IDENTITY):
        dropped |= {name for name in environment if name.startswith(_SET_BY_LAUNCHERS) and "PMIX_MCA_" not in name}
    return {name: value for name, value in environment.items() if name not in dropped}


def claim_task() -> None:
    """Record that this process is the rank, so that no descendant takes itself for it."""
    os.environ[_CLAIM] = json.dumps([os.getpid(), _identity(os.environ), pmi_socket()])


def hide_launcher() -> None:
    """Once MPI has started, keep even children that use mpi4py directly from reaching the launcher."""
    for name in (*_CONTACT, *_OPEN_MPI_4_CONTACT):
        os.unsetenv(name)  # leaves os.environ as it is, for the script to read


def is_child_of_rank() -> bool:
    """Tell a rank's helper from a rank that was started through a wrapper, such as a shell or a profiler."""
    multiprocessing = sys.modules.get("multiprocessing")
    # A spawned process imports the script before it learns of its parent.
    if multiprocessing and (
        multiprocessing.parent_process() or hasattr(multiprocessing.current_process(), "_inheriting")
    ):
        return True
    if _CLAIM in os.environ:
        pid, identity, socket = json.loads(os.environ[_CLAIM])
        if _same_launch(identity, socket):
            return bool(pid != os.getpid())
    # The rank may have started MPI through mpi4py alone.
    return any(b"/mpi4py/MPI." in read_proc(pid, "maps") for pid in ancestors_in_launch())


def is_surely_a_rank() -> bool:
    """Before MPI starts, a process under a wrapper may be only one step of the rank's script."""
    return current_task() is not None and (_CLAIM in os.environ or next(ancestors_in_launch(), None) is None)


def ancestors_in_launch() -> Iterator[int]:
    """The processes between this one and its launcher, nearest first. Empty where there is no /proc."""
    pid = os.getppid()
    while pid > 1 and _identity(os.environ):
        entries = (os.fsdecode(entry).partition("=") for entry in read_proc(pid, "environ").split(b"\0"))
        if not _same_launch(_identity({name: value for name, _, value in entries}), pmi_socket(pid)):
            return
        yield pid
        pid = parent_of(pid)


def parent_of(pid: int) -> int:
    """0 once `pid` is gone."""
    if pid == os.getpid():
        return os.getppid()
    fields = read_proc(pid, "stat").rpartition(b")")[2].split()
    return int(fields[1]) if fields else 0


def pmi_socket(pid: int | None = None) -> int | None:
    """The inode of a process's connection to MPICH's launcher, whose variables alone look alike in every launch."""
    with suppress(KeyError, ValueError, OSError):
        descriptor = int(os.environ["PMI_FD"])
        status = os.stat(descriptor if pid is None else f"/proc/{pid}/fd/{descriptor}")
        if stat.S_ISSOCK(status.st_mode):
            return status.st_ino
    return None


def _identity(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: environment[name] for name in _IDENTITY if name in environment}


def _same_launch(identity: dict[str, str], socket: int | None) -> bool:
    return _identity(os.environ).items() <= identity.items() and pmi_socket() in (None, socket)


def read_proc(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""
