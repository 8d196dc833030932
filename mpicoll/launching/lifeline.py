"""End a rank when its launcher dies. Ranks have process groups of their own, so nothing else would."""

import ctypes
import functools
import os
import signal
import threading
import time

from mpicoll.launching.segments import unlink_segments_of
from mpicoll.launching.task import ancestors_in_launch, parent_of

_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.5


@functools.cache
def die_with_launcher() -> None:
    outermost = [os.getpid(), *ancestors_in_launch()][-1]
    launcher = parent_of(outermost)
    # The kernel's signal reaches even a rank that never lets go of the interpreter lock. Open MPI's ranks can do
    # without it, since their library notices too, and they have files to remove first.
    if "PMIX_RANK" not in os.environ and _forked_by_main_thread():
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    threading.Thread(target=_watch, args=(outermost, launcher), name="mpicoll-lifeline", daemon=True).start()


def _forked_by_main_thread() -> bool:
    """The kernel signals the death of the forking *thread*, and any other may end while the launcher lives."""
    parent = os.getppid()
    try:
        with open(f"/proc/{parent}/task/{parent}/children") as children:
            return str(os.getpid()) in children.read().split()
    except OSError:
        return False


def _watch(outermost: int, launcher: int) -> None:
    while parent_of(outermost) == launcher:
        time.sleep(_POLL_SECONDS)
    unlink_segments_of([os.getpid()])
    os.kill(os.getpid(), signal.SIGKILL)
