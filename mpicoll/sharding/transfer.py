"""Carries out the legs of a reshard on this rank's piece."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mpicoll.payloads.devices import namespace
from mpicoll.sharding.agreement import group_for
from mpicoll.sharding.layout import Box, Shape, Spec, box_shape, subdivide
from mpicoll.sharding.mesh import remembered
from mpicoll.sharding.ops.reduction_rules import divided, identity
from mpicoll.sharding.routes import Leg, carrier, overlap, route, within

Mover = Callable[[Any], Any]
_SMALLEST_ROUND = 32 << 10  # bytes sent and received; below this, latency matters more than memory
_CACHED_ROUND = 1 << 20  # a round this small is packed and unpacked without leaving the cache
_MOST_ROUNDS = 64


@remembered
def movers(source: Spec, target: Spec) -> tuple[Mover, ...]:
    """Functions that, one after another, turn this rank's piece of `source` into its piece of `target`."""
    return tuple(
        _MAKERS[leg.collective](leg, leg.source.layout.mesh.communicator().rank) for leg in route(source, target)
    )


def move(piece: Any, source: Spec, target: Spec) -> Any:
    """The new piece. It is a view of the old one if the route only slices."""
    for mover in movers(source, target):
        piece = mover(piece)
    return piece


def move_to_new_memory(piece: Any, source: Spec, target: Spec) -> Any:
    only_slices = all(leg.collective == "slice" for leg in route(source, target))
    return move(piece, source, target).copy() if only_slices else move(piece, source, target)


def _slicing(leg: Leg, rank: int) -> Mover:
    box = leg.target.box(rank)
    if 0 in box_shape(box):
        return lambda piece: namespace(piece).empty(box_shape(box), piece.dtype)
    key = (*within(box, leg.source.box(rank)), ...)
    return lambda piece: piece[key]


def _padding(leg: Leg, rank: int) -> Mover:
    old, new, dtype, box = leg.source.layout, leg.target.layout, carrier(leg.target), leg.target.box(rank)
    copies = [axis for axis in new.pending if axis not in (*old.pending, *old.cutting)]
    # Of several copies, one keeps the value. Dividing it among them would round.
    keeps = new.op == "mean" or not new.mesh.index(copies)[rank]
    key, scale = (*within(leg.source.box(rank), box), ...), new.divisor // old.divisor

    def pad(piece: Any) -> Any:
        padded = namespace(piece).full(box_shape(box), identity(new.op, dtype), dtype)
        if keeps:
            padded[key] = piece if scale == 1 else piece * scale
        return padded

    return pad


def _reducing(leg: Leg, rank: int) -> Mover:
    layout, dtype, result_dtype = leg.source.layout, carrier(leg.source), carrier(leg.target)
    group, op = group_for(leg), layout.op
    divisor = 1 if leg.target.layout.pending else layout.divisor

    def reduce(piece: Any) -> Any:
        if leg.collective == "allreduce":
            total = group().allreduce(piece, op, dtype=dtype)
        else:
            total = group().reduce_scatter(piece, op, axis=leg.dim, dtype=dtype)
        if divisor != 1:
            divided(total, divisor, out=total)
        return total if total.dtype == result_dtype else total.astype(result_dtype)

    return reduce


def _gathering(leg: Leg, rank: int) -> Mover:
    group, dim = group_for(leg), leg.dim
    shape = box_shape(leg.target.box(rank))
    size = math.prod(shape) * carrier(leg.source).itemsize
    if not dim or size <= _SMALLEST_ROUND or math.prod(shape[:dim]) == 1:
        return lambda piece: group().allgather(piece, axis=dim)
    # Along an inner dimension, the communicator rearranges what arrives in a buffer as large as the result.
    across = tuple(slice(0, 1 if d == dim else length) for d, length in enumerate(shape))
    slabs = _slabs(across, _rounds_for(2 * size, size))
    keys = [(*slab[:dim], slice(None), *slab[dim + 1 :]) for slab in slabs if 0 not in box_shape(slab)]

    def gather(piece: Any) -> Any:
        result, comm = namespace(piece).empty(shape, piece.dtype), group()
        for key in keys:
            comm.allgather(piece[key], axis=dim, out=result[key])
        return result

    return gather


class _Part(NamedTuple):
    """A box of a piece, and the stretch of a flat buffer that it travels in."""

    key: Box
    stretch: slice
    shape: Shape


class _Round(NamedTuple):
    counts: tuple[int, ...]  # bytes for each member of the group
    sent: list[_Part]
    arriving: list[_Part]
    sent_size: int
    arriving_size: int
    sent_from: slice | None  # where the bytes lie in the old piece, if they need no packing
    arriving_at: slice | None  # likewise in the new piece


def _count_rounds(leg: Leg) -> int:
    """Enough that the buffers stay well under one piece. All ranks work out the same number."""
    received, itemsize = leg.received, carrier(leg.source).itemsize
    old, new = (int(spec.piece_sizes.max()) * itemsize for spec in (leg.source, leg.target))
    copies = math.prod(leg.source.layout.mesh.sizes[axis] for axis in leg.axes if axis not in leg.target.layout.cutting)
    traffic = int(received.max()) + min(int(received.sum()), old * copies)
    return _rounds_for(traffic, new)


def _rounds_for(traffic: int, piece_bytes: int) -> int:
    return min(-(-traffic // max(min(piece_bytes // 2, _CACHED_ROUND), _SMALLEST_ROUND)), _MOST_ROUNDS)


def _slabs(box: Box, count: int) -> list[Box]:
    """Cut along the outermost dimension that is long enough, which keeps runs of memory whole."""
    shape = box_shape(box)
    dim = next((dim for dim, length in enumerate(shape) if length >= count), shape.index(max(shape)))
    bounds = subdivide((box[dim].start, box[dim].stop), count)
    return [(*box[:dim], slice(*ends), *box[dim + 1 :]) for ends in itertools.pairwise(bounds)]


def _packed(boxes: dict[int, Box], piece: Box) -> tuple[list[_Part], dict[int, int]]:
    sizes = {member: math.prod(box_shape(box)) for member, box in boxes.items()}
    stretches = itertools.pairwise([0, *itertools.accumulate(sizes.values())])
    parts = zip(boxes.values(), stretches, strict=True)
    return [_Part(within(box, piece), slice(*ends), box_shape(box)) for box, ends in parts if ends[0] < ends[1]], sizes


def _as_one_run(parts: list[_Part], shape: Shape, itemsize: int) -> slice | None:
    """The bytes of a C-ordered piece that the parts make up, if they follow one another there without a gap."""
    offsets = set()
    for key, stretch, _ in parts:
        first = int(np.ravel_multi_index([side.start for side in key], shape))
        last = int(np.ravel_multi_index([side.stop - 1 for side in key], shape))
        offsets |= {first - stretch.start, last + 1 - stretch.stop}
    if len(offsets) != 1:
        return None
    start = offsets.pop()
    return slice(start * itemsize, (start + parts[-1].stretch.stop) * itemsize)


def _plan_rounds(leg: Leg, rank: int) -> list[_Round]:
    old, new, count = leg.source.box(rank), leg.target.box(rank), _count_rounds(leg)
    members, width = leg.source.layout.mesh.members(leg.axes, rank).tolist(), carrier(leg.source).itemsize

    def shared(own: Box, spec: Spec) -> dict[int, list[Box]]:
        boxes = {member: overlap(own, spec.box(member)) for member in members if member != rank}
        return {member: _slabs(box, count) for member, box in boxes.items() if 0 not in box_shape(box)}

    leaving, coming, rounds = shared(old, leg.target), shared(new, leg.source), []
    known: dict[tuple[int, ...], tuple[int, ...]] = {}  # the communicator replays a call whose counts are one object
    for turn in range(count):
        sent, sizes = _packed({member: slabs[turn] for member, slabs in leaving.items()}, old)
        arriving, arrivals = _packed({member: slabs[turn] for member, slabs in coming.items()}, new)
        counts = tuple(sizes.get(member, 0) * width for member in members)
        totals = sum(counts), sum(arrivals.values()) * width
        runs = _as_one_run(sent, box_shape(old), width), _as_one_run(arriving, box_shape(new), width)
        rounds.append(_Round(known.setdefault(counts, counts), sent, arriving, *totals, *runs))
    return rounds


def _exchanging(leg: Leg, rank: int) -> Mover:
    old, new, dtype, group = leg.source.box(rank), leg.target.box(rank), carrier(leg.source), group_for(leg)
    kept, shape, rounds = overlap(old, new), box_shape(new), _plan_rounds(leg, rank)
    # What stays is copied a slab each round, while the neighbouring memory is in the cache for packing.
    staying = [
        (within(slab, old), within(slab, new)) if 0 not in box_shape(slab) else None
        for slab in _slabs(kept, len(rounds))
    ]
    turns = list(zip(rounds, staying, strict=True))
    most_sent = max(turn.sent_size for turn in rounds)
    most_arriving = max(0 if turn.arriving_at else turn.arriving_size for turn in rounds)

    def exchange(piece: Any) -> Any:
        xp, comm = namespace(piece), group()
        result = xp.empty(shape, dtype)
        old_bytes = piece.reshape(-1).view(np.uint8) if piece.flags.c_contiguous else None
        new_bytes = result.reshape(-1).view(np.uint8)
        outgoing, incoming = xp.empty(most_sent, np.uint8), xp.empty(most_arriving, np.uint8)
        packed, unpacked = outgoing.view(dtype), incoming.view(dtype)
        for (counts, sent, arriving, sent_size, arriving_size, sent_from, arriving_at), stays in turns:
            if sent_from and old_bytes is not None:
                message = old_bytes[sent_from]
            else:
                message = outgoing[:sent_size]
                for key, stretch, part_shape in sent:
                    packed[stretch].reshape(part_shape)[...] = piece[key]
            if stays:
                result[stays[1]] = piece[stays[0]]
            comm.alltoallv(message, counts, out=new_bytes[arriving_at] if arriving_at else incoming[:arriving_size])
            for key, stretch, part_shape in () if arriving_at else arriving:
                result[key] = unpacked[stretch].reshape(part_shape)
        return result

    return exchange


_MAKERS = {
    "slice": _slicing,
    "pad": _padding,
    "reduce_scatter": _reducing,
    "allreduce": _reducing,
    "allgather": _gathering,
    "alltoallv": _exchanging,
}
