"""From GPU to GPU on one node, by CUDA IPC. It also works between ranks that share a GPU.

A sender copies a piece into its outbox, which its peers have mapped, and says so in an empty message. The receiver
copies the piece out, and says so too. The hosts do all the waiting: processes take turns on a shared GPU, so a kernel
that waited for another's would stall.
"""

from __future__ import annotations

from collections import defaultdict
from functools import cache
from typing import TYPE_CHECKING, Any

import cupy

from mpicoll.gpu import runtime
from mpicoll.gpu.wire import MessageWire, Obstacle, Waiting, pieces

if TYPE_CHECKING:
    from mpicoll.transport.group import Group

OUTBOX_BYTES = 64 << 20
_LONGEST_SLOT = 8 << 20
_SLOT_ALIGNMENT = 256

# Freeing memory that another process has open is undefined, so an outbox is never freed, and later wires reuse it.
_exported: list[Any] = []
_spare: dict[int, list[tuple[int, bytes]]] = defaultdict(list)  # by device


def _new_outbox() -> tuple[int, bytes]:
    memory = cupy.cuda.Memory(OUTBOX_BYTES)  # not from the pool, since a handle stands for a whole allocation
    handle = cupy.cuda.runtime.ipcGetMemHandle(memory.ptr)
    _exported.append(memory)
    return memory.ptr, handle


@cache
def _open(handle: bytes, device: int) -> int:
    return cupy.cuda.runtime.ipcOpenMemHandle(handle)


class IpcWire(MessageWire):
    name = "ipc"
    wave_scale = 16

    @classmethod
    def check_fit(cls, group: Group, gpus: list[Any], forced: bool) -> None:
        if len(group.neighbours) < group.size:
            raise Obstacle("the ranks are on several nodes")

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._outbox, self.greeting = _spare[self.device].pop() if _spare[self.device] else _new_outbox()
        share = OUTBOX_BYTES // (self.lanes * group.size)
        self._slot_bytes = min(_LONGEST_SLOT, share - share % _SLOT_ALIGNMENT)

    def connect(self, greetings: list[bytes]) -> None:
        self._outboxes = [
            self._outbox if rank == self.group.rank else _open(handle, self.device)
            for rank, handle in enumerate(greetings)
        ]

    def close(self) -> None:
        _spare[self.device].append((self._outbox, self.greeting))

    def _slot(self, sender: int, receiver: int, lane: int) -> int:
        return self._outboxes[sender] + (receiver * self.lanes + lane) * self._slot_bytes

    def _sending(self, buffers: list[Any], peer: int, lane: int) -> Waiting:
        for address, size in pieces(buffers, self._slot_bytes):
            runtime.copy(self._slot(self.group.rank, peer, lane), address, size)
            yield from self._until_stream_is_here()
            yield from self._post(b"", peer, lane)
            yield from self._collect(bytearray(), peer, self.lanes + lane)

    def _receiving(self, buffers: list[Any], peer: int, lane: int) -> Waiting:
        for address, size in pieces(buffers, self._slot_bytes):
            yield from self._collect(bytearray(), peer, lane)
            runtime.copy(address, self._slot(peer, self.group.rank, lane), size)
            yield from self._until_stream_is_here()
            yield from self._post(b"", peer, self.lanes + lane)
