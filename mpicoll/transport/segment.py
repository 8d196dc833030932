"""Memory that the ranks of a node share.

It is a `memfd`, which the other ranks open through /proc. That has no name in any file system, so a killed job leaves
nothing behind, and it does not count against a container's small /dev/shm.
"""

import ctypes
import mmap
import os
import secrets
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import accumulate
from typing import Any

import numpy as np

# Python's own mmap holds a file descriptor for each mapping, which would limit a job to about a thousand.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25
_HUGE_PAGE = 2 << 20

mapped: "weakref.WeakValueDictionary[str, Segment]" = weakref.WeakValueDictionary()


def _map(address: int | None, size: int, protection: int, flags: int, descriptor: int) -> int:
    if (address := _libc.mmap(address, size, protection, flags, descriptor, 0)) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Segment:
    """One mapping of all ranks' parts. It lasts as long as any array made from it."""

    def __init__(self, descriptor: int, name: str, starts: list[int]) -> None:
        self.name, self.starts, size = name, starts, starts[-1]
        room = _map(None, size + _HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        weakref.finalize(self, _libc.munmap, room, size + _HUGE_PAGE).atexit = False
        start = _round_up(room, _HUGE_PAGE)
        self.address = _map(start, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED, descriptor)
        mapped[name] = self
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (self.address, False)}

    def part(self, rank: int) -> np.ndarray:
        return np.asarray(self)[self.starts[rank] : self.starts[rank + 1]]


def segment_of(array: np.ndarray) -> Segment | None:
    owner = array.base
    while type(owner) is np.ndarray:
        owner = owner.base
    return owner if isinstance(owner, Segment) else None


def share(rank: int, sizes: Sequence[int], exchange: Callable[[Any], list[Any]], spare: int = 0) -> Segment:
    """Collective: a segment with a page-aligned part for each rank. If any rank cannot have it, all raise `OSError`.

    `spare` bytes follow the parts. They take no memory until they are touched.
    """
    page = _HUGE_PAGE if max(sizes) >= 2 * _HUGE_PAGE else mmap.PAGESIZE  # as NumPy chooses for its own arrays
    starts = [0, *accumulate(_round_up(max(size, 1), page) for size in sizes)]
    name = f"mpicoll-{secrets.token_hex(8)}"

    def attempt(action: Callable[[], Any]) -> Any:
        try:
            return action()
        except (OSError, AttributeError) as error:  # memfd_create exists only on Linux
            return OSError(f"rank {rank} cannot map {starts[-1]} bytes of shared memory: {error}")

    def create() -> tuple[str, str]:
        if starts[-1] > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:
            raise OSError("that is more than the node has")
        descriptor = os.memfd_create(name)
        descriptors.callback(os.close, descriptor)
        os.ftruncate(descriptor, starts[-1] + spare)
        return f"/proc/{os.getpid()}/fd/{descriptor}", name

    def attach(path: str, name: str) -> Segment:
        if name not in os.readlink(path):
            raise OSError("the ranks are in different PID namespaces")
        descriptor = os.open(path, os.O_RDWR)
        descriptors.callback(os.close, descriptor)
        # Reserving now turns a later SIGBUS into an error, and puts the pages on this rank's NUMA node.
        os.posix_fallocate(descriptor, starts[rank], starts[rank + 1] - starts[rank])
        segment = Segment(descriptor, name, [*starts, starts[-1] + spare])
        if page == _HUGE_PAGE:  # only advice: a kernel before 6.1 declines it
            _libc.madvise(segment.address + starts[rank], starts[rank + 1] - starts[rank], _MADV_COLLAPSE)
        return segment

    with ExitStack() as descriptors:
        offer = exchange(attempt(create) if rank == 0 else None)[0]
        segment: Any = offer if isinstance(offer, OSError) else attempt(lambda: attach(*offer))
        for failure in exchange(segment if isinstance(segment, OSError) else None):
            if failure:
                raise failure
    return segment
