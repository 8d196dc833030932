"""The files that MPI libraries keep in /dev/shm, and leave there when a job does not end cleanly."""

import functools
import os
import re
from collections.abc import Iterable
from contextlib import suppress

from mpicoll.launching.task import read_proc

_MPICH = rb"mpich_shm_"
_ANY_MPI = rb"mpich_shm_|Intel_MPI_|sm_segment\.|vader_segment\."


@functools.cache
def unlink_mpich_segments() -> None:
    """Call once every rank of the world is past MPI_Init. The memory then lasts exactly as long as they do.

    MPICH has no further use for the name. Open MPI has, and its launcher cleans up.
    """
    _unlink(os.getpid(), _MPICH)


def unlink_segments_of(pids: Iterable[int]) -> None:
    """For ranks that are about to be killed, or that have no peer to open the files."""
    for pid in pids:
        _unlink(pid, _ANY_MPI)


def _unlink(pid: int, prefixes: bytes) -> None:
    for path in set(re.findall(rb" (/dev/shm/(?:%b)\S+)\n" % prefixes, read_proc(pid, "maps"))):
        with suppress(OSError):  # another rank was first
            os.unlink(path)
