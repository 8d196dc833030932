"""Share a node's cores among its ranks, each of which would otherwise start a BLAS thread for every core."""

import os
import sys

# Setting any of these is the user's decision on threads, and then nothing is changed.
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "GOTO_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


def usable_cores(pid: int = 0) -> int:
    return len(os.sched_getaffinity(pid)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cap_threads(local_size: int) -> None:
    """Limit the thread pools that are loaded already, and those still to come, to this rank's share of the node."""
    if local_size == 1 or any(os.environ.get(name) for name in THREAD_VARIABLES):
        return
    # A launcher that binds its ranks keeps the job's whole set of cores for itself.
    share = max(1, min(usable_cores(), usable_cores(os.getppid()) // local_size))
    # OpenBLAS, MKL and BLIS all fall back on OpenMP's variable, so a script can still set their own.
    os.environ["OMP_NUM_THREADS"] = os.environ["VECLIB_MAXIMUM_THREADS"] = str(share)
    if "numpy" in sys.modules:
        from threadpoolctl import ThreadpoolController

        for pool in ThreadpoolController().lib_controllers:
            if pool.num_threads > share:
                pool.set_num_threads(share)
