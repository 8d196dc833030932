"""One rank's end of a node's shared workspace, and its table of calls that replay without Python."""

import ctypes
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np

from mpicoll import native
from mpicoll.native import layout
from mpicoll.transport.meter import Meter
from mpicoll.transport.segment import Segment, share

DIRECT_SCALARS = (float, np.float64, np.float32)  # `replay` reads these where they lie
_UNWRAP = itemgetter(())
_SCRATCH_BYTES = 4096
_SKEW = 2048  # large arrays start just past a page boundary, and copies are slow between addresses that nearly alias
_LARGEST_RING, _RING_BYTES_PER_RANK = 2 << 20, 4 << 20
_SPINS = 1000
_STEPS_PER_RESET = 1 << 44

# Indexes into `Node.words`, which is much quicker to reach from Python than a NumPy record.
ROUNDS, BUSY, HELD, OUTCOME, IDLES, PARTNER, TIMED, WAITED = map(
    (layout.NODE.names or ()).index, ("rounds", "busy", "held", "outcome", "idles", "partner", "timed", "waited")
)


def new_record(dtype: np.dtype, **fields: int) -> np.ndarray:
    return np.array(tuple(fields.get(name, 0) for name in dtype.names or ()), dtype)


class Node:
    def __init__(
        self, rank: int, size: int, exchange: Callable[[Any], list[Any]], idle: Callable[[], None], crowded: bool
    ) -> None:
        from mpicoll.native.elementwise import copy_kernel

        self.rank, self.size = rank, size
        self.buffer_bytes = min(max(size, 8), 256) * (32 << 10)  # a rank has two, each with a slice for every rank
        # The flags follow the last rank's buffers.
        flag_bytes = (2 * size + 1) * layout.FLAG_BYTES + _SKEW
        parts = [2 * self.buffer_bytes] * (size - 1) + [2 * self.buffer_bytes + flag_bytes]
        self.ring_capacity = min(_LARGEST_RING, _RING_BYTES_PER_RANK // size) // 128 * 128
        self.longest_frame = self.ring_capacity // 2
        self._ring_bytes = layout.RING_DATA + self.ring_capacity + self.longest_frame
        self._segment = share(rank, parts, exchange, spare=size * size * self._ring_bytes)
        self.buffers = self._segment.address + _SKEW
        self.flags = self.buffers + 2 * size * self.buffer_bytes
        self._idle, self.meter = idle, Meter()
        self._addresses = np.zeros(2 * size + 8, np.int64)
        self._scratch = np.empty(_SCRATCH_BYTES + 64, np.uint8)
        self._replays = np.zeros(layout.REPLAY_SLOTS, layout.REPLAY)
        self._kept: list[object] = []
        self._record = new_record(
            layout.NODE,
            rank=rank,
            size=size,
            flags=self.flags,
            given_up=self.flags + 2 * size * layout.FLAG_BYTES,
            spins=0 if crowded else _SPINS,
            addresses=native.address_of(self._addresses),
            scratch=-(-native.address_of(self._scratch) // 64) * 64,
            copy=copy_kernel(),
            idle=id(idle),
            partner=layout.NOBODY,
            replays=native.address_of(self._replays),
            ndarray=id(np.ndarray),
            **{kind.__name__: id(kind) for kind in DIRECT_SCALARS},
            unwrap=id(_UNWRAP),
            pack=id(np.ascontiguousarray),
            segment=id(Segment),
            none=id(None),
            missed=id(NotImplemented),
            half_done=id(...),
        )
        self.words = self._record.reshape(1).view(np.int64).data
        self.run, self.replay, self.exchange, self._signature = (
            native.builtin(name, self._record) for name in ("run", "replay", "exchange", "signature")
        )

    def ring(self, sender: int, receiver: int) -> int:
        return (
            self._segment.address + self._segment.starts[self.size] + (sender * self.size + receiver) * self._ring_bytes
        )

    def give_up(self) -> None:
        """Send every rank's next call through Python, which looks for the reason."""
        ctypes.c_int64.from_address(int(self._record["given_up"])).value = int(self._record["step"]) + 1

    def remember(self, job: np.ndarray, owner: object, x: Any, out: Any, *options: object) -> None:
        """Make `replay` run this job for arguments like these. `owner` keeps the job's memory alive."""
        if len(self._kept) >= layout.REPLAY_SLOTS // 2:
            self.forget()
            self._kept.clear()
        signature = self._signature(x, out, *options)
        slot = (signature >> 1) % layout.REPLAY_SLOTS
        while self._replays["signature"][slot] not in (0, signature):
            slot = (slot + 1) % layout.REPLAY_SLOTS
        self._replays[slot] = signature, native.address_of(job)
        # The signature holds these objects' addresses, which must not pass to others.
        self._kept.append((owner, getattr(x, "dtype", None), getattr(out, "dtype", None), options))

    def forget(self) -> None:
        self._replays.fill(0)

    def reset(self, resets: int) -> None:
        """Leave every step of the past behind. All ranks must be out of the driver."""
        self._record["step"] = self._record["first_step"] = resets * _STEPS_PER_RESET
        self._record["rounds"] = self._record["outcome"] = 0
