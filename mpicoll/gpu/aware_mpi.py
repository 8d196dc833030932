"""GPU addresses, handed straight to an MPI library that knows CUDA.

Only `Isend` and `Irecv` see them. Such libraries often lack some collectives on GPU memory, and crash in them.
"""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any

from mpicoll.gpu.wire import MessageWire, Obstacle, Waiting
from mpicoll.transport.mpi import MPI

if TYPE_CHECKING:
    from mpicoll.transport.group import Group

_MPIX_GPU_SUPPORT_CUDA = 0


def mpi_knows_cuda() -> bool | None:
    """What the library says, or None if it has no way to say."""
    library = ctypes.CDLL(MPI.__file__)  # a name is also looked up in what this module links to
    if MPI.get_vendor()[0] == "Open MPI":  # Cray's MPICH has a function of this name too, which can abort
        query = getattr(library, "MPIX_Query_cuda_support", None)
        return None if query is None else bool(query())
    query, answer = getattr(library, "MPIX_GPU_query_support", None), ctypes.c_int()
    return None if query is None or query(_MPIX_GPU_SUPPORT_CUDA, ctypes.byref(answer)) else bool(answer.value)


def _as_buffer(array: Any) -> Any:
    """Its address and size, in an object that keeps it alive for as long as the request does."""
    buffer = (ctypes.c_char * array.nbytes).from_address(array.data.ptr)
    buffer.owner = array  # type: ignore[attr-defined]
    return buffer


class AwareMpiWire(MessageWire):
    name = "mpi"
    wave_scale = 16

    @classmethod
    def check_fit(cls, group: Group, gpus: list[Any], forced: bool) -> None:
        knows = mpi_knows_cuda()
        if knows is None and not forced:
            raise Obstacle("the MPI library does not say whether it takes GPU memory")
        if knows is False:
            raise Obstacle("the MPI library says that it does not take GPU memory")

    def _sending(self, buffers: list[Any], peer: int, lane: int) -> Waiting:
        yield from self._until_stream_is_here()  # MPI knows nothing of streams
        for buffer in buffers:
            yield from self._post(_as_buffer(buffer), peer, lane)

    def _receiving(self, buffers: list[Any], peer: int, lane: int) -> Waiting:
        yield from self._until_stream_is_here()  # earlier work may still be reading or writing these
        for buffer in buffers:
            yield from self._collect(_as_buffer(buffer), peer, lane)
