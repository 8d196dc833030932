"""`mpicoll doctor`: one line for each thing that a job depends on, and the fix where it is wrong."""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import textwrap
from collections.abc import Callable
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

from mpicoll import __version__
from mpicoll.errors import LaunchError
from mpicoll.launching.job import running
from mpicoll.launching.launcher import INTEL_MPI, MPICH, OPEN_MPI, find_launcher, launcher_family, library_family
from mpicoll.launching.library import find_library
from mpicoll.launching.threads import THREAD_VARIABLES, usable_cores
from mpicoll.launching.worker import worker_program

_SHARED_MEMORY = "/dev/shm"
_ROOMY_BYTES = 256 << 20
_PTRACE_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")
_NO_DIRECT_READS = {
    OPEN_MPI: "OMPI_MCA_smsc=^cma (Open MPI 4: OMPI_MCA_btl_vader_single_copy_mechanism=none)",
    INTEL_MPI: "I_MPI_SHM_CMA=0",
    MPICH: "MPIR_CVAR_CH4_CMA_ENABLE=0 and UCX_TLS=^cma",
}


class Finding(NamedTuple):
    text: str
    status: Literal["ok", "warning", "FAILED"] = "ok"
    fix: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--allow-root", action="store_true", help="let Open MPI run as root")
    parser.add_argument("--timeout", type=float, default=60, metavar="SECONDS", help="for the two-rank check")


def run(args: argparse.Namespace) -> int:
    checks: dict[str, Callable[[], Finding]] = {
        "Python": check_python,
        "MPI library": lambda: Finding(str(find_library())),
        "launcher": lambda: check_launcher(args.allow_root),
        "shared memory": check_shared_memory,
        "direct reads": check_direct_reads,
        "kernels": check_kernels,
        "threads": check_threads,
        "GPU path": lambda: check_gpu(args.allow_root, args.timeout),
        "two ranks": lambda: check_two_ranks(args.allow_root, args.timeout),
    }
    failed: dict[str, str] = {}
    for name, check in checks.items():
        try:
            finding = check()
        except LaunchError as error:
            cause = failed.get(str(error))
            finding = Finding(f"not checked; see {cause}", "warning") if cause else Finding(str(error), "FAILED")
        if finding.status == "FAILED":
            failed[finding.text] = name
        details = finding.text + (f"\nfix: {finding.fix}" if finding.fix else "")
        print(f"{finding.status:8}{name:15}{textwrap.indent(details, ' ' * 23).lstrip()}", flush=True)
    return 1 if failed else 0


def check_python() -> Finding:
    packages = ", ".join(f"{name} {metadata.version(name)}" for name in ("mpi4py", "numpy"))
    return Finding(f"{platform.python_version()} ({sys.executable}), mpicoll {__version__}, {packages}")


def check_launcher(allow_root: bool) -> Finding:
    launcher, family = find_launcher(), library_family(find_library())
    launcher.environment(allow_root=allow_root)
    if launcher.family not in (family, None):
        return Finding(f"{launcher}, but the library is {family}", "warning", "unset MPICOLL_LAUNCHER")
    for path in filter(None, map(shutil.which, ("mpirun", "mpiexec"))):
        if (other := launcher_family(path)) not in (family, None):
            fix = f"start jobs with `mpicoll run`, or put {Path(launcher.path).parent} first on PATH"
            return Finding(f"{launcher}; but {path}, which is on PATH, belongs to {other}", "warning", fix)
    return Finding(str(launcher))


def check_shared_memory() -> Finding:
    if not hasattr(os, "memfd_create") or not os.path.isdir(_SHARED_MEMORY):
        return Finding("this system has no memfd or no /dev/shm, so calls may use MPI messages", "warning")
    free = shutil.disk_usage(_SHARED_MEMORY).free
    text = f"mpicoll uses memfd, which has no quota; MPI uses {_SHARED_MEMORY}, with {free >> 20} MiB free"
    if free >= _ROOMY_BYTES:
        return Finding(text)
    fix = "enlarge it (`docker run --shm-size=1g`, `mount -o remount,size=1g /dev/shm`) or start fewer ranks"
    return Finding(f"{text}. With many ranks MPI may run out, and die of SIGBUS", "warning", fix)


def check_direct_reads() -> Finding:
    scope = _PTRACE_SCOPE.read_text().strip() if _PTRACE_SCOPE.exists() else "0"
    if scope == "0":
        return Finding("kernel.yama.ptrace_scope does not stop one rank from reading another's memory")
    return Finding(
        f"kernel.yama.ptrace_scope is {scope}. mpicoll works regardless, but MPI may log failed reads between ranks",
        "warning",
        f"if it does, set {_NO_DIRECT_READS[library_family(find_library())]}",
    )


def check_kernels() -> Finding:
    from mpicoll import native

    if obstacle := native.why_unavailable():
        fix = f"{sys.executable} -m pip install --upgrade numba"
        return Finding(f"{obstacle}, so calls use MPI messages, which is slower", "warning", fix)
    from mpicoll.native.jit import cache_directory

    text, directory = f"compiled by Numba {metadata.version('numba')}", cache_directory()
    if directory is not None and os.access(directory, os.W_OK):
        return Finding(f"{text}, cached in {directory}")
    reason = "the cache is turned off" if directory is None else f"{directory} cannot be written"
    fix = "set MPICOLL_CACHE_DIR to a directory that can be written"
    return Finding(f"{text} at every start, because {reason}", "warning", fix)


def check_threads() -> Finding:
    chosen = ", ".join(f"{name}={os.environ[name]}" for name in THREAD_VARIABLES if os.environ.get(name))
    policy = f"BLAS threads follow {chosen}" if chosen else "the ranks on a node share them for BLAS threads"
    return Finding(f"{usable_cores()} cores; {policy}")


def check_gpu(allow_root: bool, timeout: float) -> Finding:
    if not find_spec("cupy"):
        return Finding("none: CuPy is not installed")
    return _run_on_two_ranks("mpicoll.cli.gpu_check", "NumPy's answer", allow_root, timeout)


def check_two_ranks(allow_root: bool, timeout: float) -> Finding:
    return _run_on_two_ranks("mpicoll.cli.two_rank_check", "by shared memory", allow_root, timeout)


def _run_on_two_ranks(module: str, sign_of_health: str, allow_root: bool, timeout: float) -> Finding:
    launcher = find_launcher()
    program = worker_program(["-m", module])
    command = launcher.command(2, program, options=launcher.options_for_this_host())
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "errors": "replace"}
    with running(command, launcher.environment(allow_root=allow_root), **pipes) as job:
        try:
            output, errors = job.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            fix = "see that this host's name resolves and that no firewall blocks loopback, or raise --timeout"
            return Finding(f"the job did not finish in {timeout:g} s", "FAILED", fix)
    if job.returncode:
        return Finding(f"the job ended with status {job.returncode}\n{errors}{output}".strip(), "FAILED")
    return Finding(output.strip(), "ok" if sign_of_health in output else "warning")
