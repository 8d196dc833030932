"""Find the `mpiexec` that belongs to the MPI library, and build its command line and environment."""

import functools
import os
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from mpicoll.errors import LaunchError
from mpicoll.launching.library import Library, find_library
from mpicoll.launching.task import without_launcher
from mpicoll.launching.threads import THREAD_VARIABLES

OPEN_MPI, INTEL_MPI, MPICH = "Open MPI", "Intel MPI", "MPICH"
OPEN_MPI_ROOT_CONSENT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}

# What `--version` prints. Open MPI 4 calls itself OpenRTE when started as mpiexec.
_BANNERS = {"Open MPI": OPEN_MPI, "OpenRTE": OPEN_MPI, "Intel(R) MPI": INTEL_MPI, "HYDRA": MPICH}
# Debian installs several MPIs side by side, and tells their launchers apart by suffix.
_NAMES = ("mpiexec", "mpirun", "mpiexec.hydra", "mpiexec.mpich", "mpiexec.openmpi")
_FORWARDED = ("PYTHON", "MPICOLL_", "MPI4PY_", "NUMBA_", "NCCL_", "CUPY_", "LD_LIBRARY_PATH", *THREAD_VARIABLES)


class Launcher(NamedTuple):
    path: str
    family: str | None  # None for a site's own launcher, which is given nothing but `-n`

    def __str__(self) -> str:
        return f"{self.path} ({self.family or 'unknown kind'})"

    def command(self, ranks: int, program: Sequence[str], *, options: Sequence[str] = ()) -> list[str]:
        """The command that starts `program` on `ranks` ranks, however few cores there are."""
        command = [self.path, "-n", str(ranks)]
        if self.family == OPEN_MPI:
            given = " ".join(options).lower()
            if "-machinefile" in options and "map-by" not in given:
                command += ["--map-by", "slot:OVERSUBSCRIBE"]  # or Open MPI 5 goes by cores, not by the file's counts
            elif "oversubscribe" not in given:
                command.append("--oversubscribe")
            # The other launchers hand the whole environment to other hosts; this one only what it is told to.
            command += [word for name in sorted(os.environ) if name.startswith(_FORWARDED) for word in ("-x", name)]
        return [*command, *options, *program]

    def hostfile_text(self, ranks_per_host: Mapping[str, int]) -> str:
        separator = " slots=" if self.family == OPEN_MPI else ":"
        return "".join(f"{host}{separator}{count}\n" for host, count in ranks_per_host.items())

    def options_for_this_host(self) -> list[str]:
        """Stay here even inside a batch allocation, and bind to no core, since other jobs may run alongside."""
        return {
            OPEN_MPI: ["--host", "localhost", "--bind-to", "none"],
            INTEL_MPI: ["-bootstrap", "fork", "-hosts", "localhost", "-genv", "I_MPI_PIN", "0"],
            MPICH: ["-launcher", "fork", "-hosts", "localhost"],
        }.get(self.family or "", [])

    def environment(self, *, allow_root: bool = False) -> dict[str, str]:
        """This process's environment, made fit for starting a new job."""
        environment = without_launcher(os.environ)
        if self.family == OPEN_MPI and os.geteuid() == 0:
            if allow_root or environment.get("MPICOLL_ALLOW_ROOT") == "1":
                environment |= OPEN_MPI_ROOT_CONSENT
            if not OPEN_MPI_ROOT_CONSENT.items() <= environment.items():
                raise LaunchError(
                    "Open MPI refuses to run as root. Run as an ordinary user; or, in a container or CI job where "
                    "root can do no harm, set MPICOLL_ALLOW_ROOT=1 or pass --allow-root to `mpicoll run`."
                )
        if self.family == INTEL_MPI:
            # Its mpiexec looks for its helper programs on PATH.
            environment["PATH"] = os.pathsep.join([environment.get("PATH", os.defpath), str(Path(self.path).parent)])
        return environment


@functools.cache
def find_launcher() -> Launcher:
    """The launcher named by MPICOLL_LAUNCHER, or else the first one of the same family as the library."""
    library = find_library()
    if chosen := os.environ.get("MPICOLL_LAUNCHER"):
        path = shutil.which(chosen)
        if path is None:
            raise LaunchError(f"MPICOLL_LAUNCHER names {chosen!r}, which is not a program. Correct it or unset it.")
        return Launcher(path, launcher_family(path))
    others = []
    for path in dict.fromkeys(_candidates(library)):
        launcher = Launcher(path, launcher_family(path))
        if launcher.family == library_family(library):
            return launcher
        others.append(f"\n  {launcher} belongs to another MPI")
    raise LaunchError(
        f"no launcher was found for {library}, beside the library or on PATH.{''.join(others)}\n"
        "Put that MPI's mpiexec on PATH or set MPICOLL_LAUNCHER to it. Where jobs start through the scheduler, "
        "use `srun python script.py`."
    )


def library_family(library: Library) -> str:
    """MVAPICH, Cray MPICH and the other descendants of MPICH all start the way it does."""
    return library.vendor if library.vendor in (OPEN_MPI, INTEL_MPI) else MPICH


def launcher_family(path: str) -> str | None:
    try:
        banner = subprocess.run(
            [path, "--version"], capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL, timeout=30
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    return next((family for mark, family in _BANNERS.items() if mark in banner), None)


def _candidates(library: Library) -> Iterator[str]:
    # The library is in PREFIX/lib, or one level further down (lib/release, lib/x86_64-linux-gnu).
    beside = [str(prefix / "bin") for prefix in Path(library.path).parents[1:3]]
    for directory in [*beside, *os.get_exec_path()]:
        yield from filter(None, (shutil.which(name, path=directory) for name in _NAMES))
