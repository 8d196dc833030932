"""Prepares the reduction of many arrays, of any dtypes, as one job on a node."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll import native
from mpicoll.native.cpython import make_builtin
from mpicoll.native.tree_layout import CUT, TREE_JOB
from mpicoll.reduction.kernels import Combiner
from mpicoll.reduction.types import Form
from mpicoll.transport.node import Node, new_record
from mpicoll.transport.task import Disagreed

_LINE = 64
_PIECE_BYTES = 128 << 10


def _lines(length: int) -> int:
    return -(-length // _LINE)


class TreeJob:
    """A leaf is its number of elements and its combiner. `root` is None if all ranks get the result."""

    def __init__(
        self, node: Node, function: int, leaves: Sequence[tuple[int, Combiner]], root: int | None, digest: int
    ) -> None:
        collects, shares = root in (None, node.rank), root != node.rank and node.size > 1
        sizes = {one: (one.itemsize(Form.RAW), one.itemsize(Form.FINAL)) for one in {one for _, one in leaves}}
        kernels = {one: one.address((Form.RAW,) * node.size, (Form.FINAL,) * (shares + collects)) for one in sizes}
        total = sum(_lines(count * max(sizes[combiner])) for count, combiner in leaves)
        slice_lines = min(_PIECE_BYTES, node.buffer_bytes // node.size) // _LINE
        steps = max(1, -(-total // (slice_lines * node.size)))
        piece_bytes = max(1, -(-total // (steps * node.size))) * _LINE

        cuts, owners, position = [], [], 0
        for leaf, (count, combiner) in enumerate(leaves):
            start, widest = 0, max(sizes[combiner])
            while start < count:
                piece, place = divmod(position, piece_bytes)
                length = min(count - start, (piece_bytes - place) // widest)
                cuts.append((leaf, start, length, place, kernels[combiner], *sizes[combiner]))
                owners.append(piece)
                start, position = start + length, position + _lines(length * widest) * _LINE
        self._cuts = np.array(cuts, CUT)
        firsts = np.searchsorted(np.array(owners, np.int64), np.arange(steps * node.size + 1))
        self._pieces = native.address_of(self._cuts) + firsts * CUT.itemsize
        self._meter, self._sent = node.meter, Counter[int]()
        for piece, (_, _, count, _, _, source_size, output_size) in zip(owners, cuts, strict=True):
            if piece % node.size != node.rank:
                self._sent[piece % node.size] += count * source_size
            else:
                self._sent[node.rank] += count * output_size
        results = self._sent.pop(node.rank, 0)
        self._sent.update({peer: results for peer in range(node.size) if peer != node.rank and root in (None, peer)})
        self._run = make_builtin("reduce_leaves", function, node._record)
        self.scratch_bytes = 2 * node.size * piece_bytes
        self._record = new_record(
            TREE_JOB,
            digest=digest,
            steps=steps,
            bytes=total * _LINE,
            buffers=node.buffers,
            buffer_bytes=node.buffer_bytes,
            slice_bytes=piece_bytes,
            shares=shares,
            collects=collects,
            pieces=native.address_of(self._pieces),
        )

    def run(self, sources: list[Any], outputs: list[Any]) -> None:
        """Agree, then reduce C-contiguous arrays. An output may be its own source, and overlaps no other."""
        if self._run(self._record, sources, outputs):
            raise Disagreed
        if self._meter.on:
            self._meter.add("shared memory", self._sent)
