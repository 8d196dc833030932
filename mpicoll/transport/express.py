"""Repeated sends and receives of arrays within a node, which go through shared memory with no Python.

It is only ever a short cut. A message that cannot take it goes as a letter, and a frame that is not the one expected is
turned into a letter. Every message between two ranks has a number, which keeps the two routes in one order.
"""

import ctypes
import hashlib
import pickle
from collections.abc import Iterator
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from mpicoll import native
from mpicoll.failure.guard import clock
from mpicoll.failure.notices import Letter
from mpicoll.native import layout
from mpicoll.transport.node import Node, new_record

_LINE = 64
_PIECE_BYTES = 128 << 10
_LABEL_ROOM = 1024


class Unsent(NamedTuple):
    """A sendrecv has received this, and has yet to send."""

    received: Any


def _digest(tag: int, description: Any) -> int:
    return int.from_bytes(hashlib.blake2b(repr((tag, description)).encode(), digest_size=8).digest(), signed=True)


class Express:
    def __init__(self, node: Node, neighbours: list[int], channels: np.ndarray, context: int) -> None:
        self._node, self._context = node, context
        self._channels = {rank: channels[rank : rank + 1] for rank in neighbours}
        for local_rank, channel in enumerate(self._channels.values()):
            channel["outgoing"], channel["incoming"] = (
                node.ring(node.rank, local_rank),
                node.ring(local_rank, node.rank),
            )
            channel["capacity"] = node.ring_capacity
        self._next_frame, self._drop_frame = native.builtin("next_frame"), native.builtin("drop_frame")

    def letters_from(self, source: int) -> Iterator[Letter]:
        """Empty a ring."""
        channel = self._channels.get(source)
        while channel is not None and (address := self._next_frame(channel)):
            frame = np.frombuffer(ctypes.string_at(address, layout.FRAME.itemsize), layout.FRAME)[0]
            payload, size = address + layout.FRAME_BYTES, int(frame["payload_bytes"])
            tag, description = pickle.loads(ctypes.string_at(payload + size, int(frame["label_bytes"])))
            number, sent_at = int(frame["number"]), int(frame["clock"])
            yield Letter(self._context, tag, number, sent_at, description, size, ctypes.string_at(payload, size))
            self._drop_frame(channel)

    def remember(self, arguments: tuple[Any, ...], sent: Any, received: Any) -> None:
        """Make `sendrecv`'s arguments replay. `sent` and `received` describe its plain arrays, where it has them."""
        x, out, dest, source, tag = arguments
        if not {dest, source} <= {None, *self._channels}:
            return
        label, allocate = np.frombuffer(pickle.dumps((tag, sent)), np.uint8), None
        job = new_record(layout.EXCHANGE, clock=native.address_of(clock), unsent=id(Unsent))
        job["dest"], job["source"] = dest or 0, source or 0
        job["large"] = max(1, self._node.longest_frame - _LABEL_ROOM)
        job["piece"] = min(_PIECE_BYTES, self._node.longest_frame)
        if dest is not None:
            job["frame_bytes"] = -(-(layout.FRAME_BYTES + x.nbytes + len(label)) // _LINE) * _LINE
            job["to"], job["digest"] = native.address_of(self._channels[dest]), _digest(tag, sent)
            job["source_bytes"], job["label"], job["label_bytes"] = x.nbytes, native.address_of(label), len(label)
        if source is not None:
            allocate = partial(np.empty, received[0], np.dtype(received[1]))
            job["origin"], job["expected"] = native.address_of(self._channels[source]), _digest(tag, received)
            job["allocate"], job["output_bytes"] = id(allocate), prod(received[0]) * np.dtype(received[1]).itemsize
        if job["source_bytes"] >= job["large"] or job["frame_bytes"] <= self._node.longest_frame:
            self._node.remember(job, (job, label, allocate, self), x, out, "sendrecv", dest, source, tag)
