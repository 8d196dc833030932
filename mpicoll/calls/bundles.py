"""Small leaves of one dtype, packed into one flat array for one inner call.

A bundle holds a part of each leaf, end to end. Where the call deals its input out, it holds such a block for each
rank, all padded to one width, so that an even cut of the bundle gives each rank its own block.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import numpy as np

from mpicoll.algorithms.schedule import split_evenly
from mpicoll.calls import inner
from mpicoll.calls.description import Call
from mpicoll.calls.tree_checks import DEALING, Leaf, part_shape
from mpicoll.native.tree_builtins import loaded
from mpicoll.payloads.devices import namespace_for
from mpicoll.payloads.leaf_memory import Placement
from mpicoll.payloads.parcels import LARGE_BYTES
from mpicoll.transport.group import Group

_BUNDLE_BYTES = 4 << 20  # bounds the workspace, and what one leaf of a result keeps alive


class Bundle:
    def __init__(self, group: Group, call: Call, leaves: dict[int, Leaf]) -> None:
        self._indexes, self._leaves = list(leaves), list(leaves.values())
        first, self._deals = self._leaves[0], call.name in DEALING
        self._xp, self._source, self._dtype = namespace_for(first.device), first.source, first.dtype
        self._receives, self._in_place = inner.receives(call, group.rank), len(first.sent) == 1 and not self._deals
        own = group.rank if len(first.sent) > 1 else 0

        def shapes(sender: int, receiver: int) -> list[tuple[int, ...]]:
            whole = [leaf.sent[sender] for leaf in self._leaves]
            if not self._deals:
                return whole
            return [
                part_shape(shape, leaf.axis, receiver, group.size)
                for shape, leaf in zip(whole, self._leaves, strict=True)
            ]

        self._width = sum(map(prod, shapes(own, 0)))  # rank 0's parts are the largest
        self._pieces: list[list[tuple[slice, tuple[int, ...]]]] = [[] for _ in leaves]  # by leaf, then by sender
        self._arriving = 0
        for sender in range(len(first.sent)) if self._receives else ():
            mine = shapes(sender, group.rank)
            starts = accumulate(map(prod, mine), initial=self._arriving)
            for pieces, start, shape in zip(self._pieces, starts, mine, strict=False):
                pieces.append((slice(start, start + prod(shape)), shape))
            self._arriving += sum(map(prod, shapes(sender, 0)))
        self._placement = None
        if loaded and self._xp is np and self._receives and len(first.sent) == 1:
            starts_in_bytes = [pieces[0][0].start * self._dtype.itemsize for pieces in self._pieces]
            self._placement = Placement([(leaf.shape, leaf.dtype) for leaf in self._leaves], starts_in_bytes)
        outs = [call.out.leaves[index] for index in leaves] if call.out else []
        self._outs_are_ready = all(out.dense and out.dtype == self._dtype for out in outs)
        self._cuts = (
            [_cuts(leaf.sent[own], leaf.axis, group.size) for leaf in self._leaves]
            if self._deals and inner.sends(call, group.rank)
            else []
        )
        self._packed = self._width * (group.size if self._deals else 1)
        self.scratch_bytes = self._packed * self._source.itemsize + self._arriving * self._dtype.itemsize

    def allocate(self, results: list[Any]) -> None:
        """Room for results that are joined from several ranks' parts. Any other is a view of what arrives."""
        for index, leaf in zip(self._indexes, self._leaves, strict=True):
            if len(leaf.sent) > 1:
                results[index] = self._xp.empty(leaf.shape, leaf.dtype)

    def pack(self, sources: Sequence[Any]) -> Any:
        xp, parts = self._xp, [sources[index] for index in self._indexes]
        if self._deals:
            splits = [[part[cut] for cut in cuts] for part, cuts in zip(parts, self._cuts, strict=True)]
            parts = []
            for block in zip(*splits, strict=True):
                parts += [*block, xp.zeros(self._width - sum(part.size for part in block), self._source)]
        if xp is np:
            return np.concatenate(parts, axis=None, dtype=self._source)
        return xp.concatenate([part.ravel() for part in parts])

    def landing(self, packed: Any) -> Any:
        """The inner call's `out`, which also names the result's type."""
        if not self._receives:
            return None
        reuses = self._in_place and packed is not None and self._dtype == self._source
        return packed if reuses else self._xp.empty(self._arriving, self._dtype)

    def unpack(self, arrived: Any, results: list[Any]) -> None:
        if self._placement and results[self._indexes[0]] is None:
            for index, view in zip(self._indexes, self._placement.views(arrived), strict=True):
                results[index] = view
            return
        if self._placement and self._outs_are_ready:
            return self._placement.copy_out(arrived, [results[index] for index in self._indexes])
        for index, leaf, pieces in zip(self._indexes, self._leaves, self._pieces, strict=True):
            if len(pieces) > 1:
                parts = [arrived[place].reshape(shape) for place, shape in pieces]
                self._xp.concatenate(parts, axis=leaf.axis, out=results[index])
            elif results[index] is None:
                results[index] = arrived[pieces[0][0]].reshape(leaf.shape)
            else:
                results[index][...] = arrived[pieces[0][0]].reshape(leaf.shape)


def _cuts(shape: tuple[int, ...], axis: int, size: int) -> list[tuple[slice, ...]]:
    bounds = accumulate(split_evenly(shape[axis], size), initial=0)
    return [(*[slice(None)] * axis, slice(start, stop)) for start, stop in pairwise(bounds)]


def bundles_of(group: Group, call: Call, leaves: list[Leaf]) -> tuple[list[Bundle], list[int]]:
    """The bundles, and the leaves that go alone. All ranks choose alike."""
    kinds: dict[tuple[Any, ...], list[dict[int, Leaf]]] = defaultdict(lambda: [{}])
    filled: dict[tuple[Any, ...], int] = defaultdict(int)
    alone = []
    for index, leaf in enumerate(leaves):
        length = None if leaf.uncertain else _packed_bytes(leaf, group.size, call.name in DEALING)
        if length is None or length >= LARGE_BYTES or not leaf.source.itemsize:
            alone.append(index)
            continue
        kind = leaf.device, leaf.source, leaf.dtype
        if filled[kind] + length > _BUNDLE_BYTES:
            kinds[kind].append({})
            filled[kind] = 0
        kinds[kind][-1][index] = leaf
        filled[kind] += length
    return [Bundle(group, call, members) for bundles in kinds.values() for members in bundles], alone


def _packed_bytes(leaf: Leaf, size: int, deals: bool) -> int:
    counts = (size * prod(part_shape(shape, leaf.axis, 0, size)) if deals else prod(shape) for shape in set(leaf.sent))
    return max(counts) * leaf.source.itemsize
