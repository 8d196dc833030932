"""Through pinned host memory and plain MPI messages. It asks nothing of the MPI library or of where the GPUs are."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cupy
import numpy as np

from mpicoll.gpu import runtime
from mpicoll.gpu.wire import MessageWire, Waiting, pieces

if TYPE_CHECKING:
    from mpicoll.transport.group import Group

PINNED_BYTES = 64 << 20
_LONGEST_SLOT = 2 << 20


class StagingWire(MessageWire):
    name = "staging"

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        slots = 2 * self.lanes * group.size
        self._slot_bytes = min(_LONGEST_SLOT, PINNED_BYTES // slots)
        size = slots * self._slot_bytes
        pinned = np.frombuffer(cupy.cuda.alloc_pinned_memory(size), np.uint8, size)
        self._outgoing, self._incoming = pinned.reshape(2, self.lanes, group.size, self._slot_bytes)

    def _sending(self, buffers: list[Any], peer: int, lane: int) -> Waiting:
        slot = self._outgoing[lane, peer]
        for address, size in pieces(buffers, self._slot_bytes):
            runtime.copy(slot.ctypes.data, address, size)
            yield from self._until_stream_is_here()
            yield from self._post(slot[:size], peer, lane)

    def _receiving(self, buffers: list[Any], peer: int, lane: int) -> Waiting:
        slot = self._incoming[lane, peer]
        for address, size in pieces(buffers, self._slot_bytes):
            yield from self._collect(slot[:size], peer, lane)
            runtime.copy(address, slot.ctypes.data, size)
            yield from self._until_stream_is_here()  # before the next message overwrites the slot
