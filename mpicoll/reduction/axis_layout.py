"""Chooses the order of the loops of an axis reduction, and the axis that vectors run along."""

import math
from enum import Enum
from typing import NamedTuple

from mpicoll.reduction.accumulators import GROUP, Accumulator

SCRATCH_BYTES = 1 << 15  # of running totals, which should stay in the first-level cache
ROWS = 8  # vectors that are read and combined before the running total is touched
_VECTOR_BYTES = 64
_AHEAD_BYTES = 8 << 10  # CPUs do not prefetch for masked loads, and gain from the hint for the others too
_GAP = 4  # it pays to load a whole stretch if one element in so many is wanted


class Dim(NamedTuple):
    """A loop, with its steps in bytes. It is reduced if it does not move through the output."""

    length: int
    stride: int
    out_stride: int


class Method(Enum):
    ALONG = "vectors run along a reduced axis, and their lanes are merged at the end"
    ACROSS = "vectors run along a kept axis, and each is finished in registers"
    TILED = "vectors run along a kept axis, and rows are merged into a tile of running totals"
    SEGMENTED = "the same, and then each stretch of the tile is merged into one result"


class Variant(NamedTuple):
    """What a kernel is compiled for. Other lengths and strides reach it at run time."""

    method: Method
    width: int  # lanes
    spacing: int  # elements from one lane to the next, or 0 if they are loaded one by one
    run: int  # neighbouring elements that each lane reduces
    rows: int  # vectors taken at one time
    kept: int  # loops around the vectors
    reduced: int
    one_vector: bool  # whether that covers the axis
    one_group: bool  # whether `rows` covers the innermost reduced loop
    rows_adjoin: bool  # whether a tile's rows are one stretch of memory


class Steps(NamedTuple):
    """The numbers of a layout that reach the kernel at run time, beside its loops."""

    offset: int  # bytes from the array's first element to where the loops start
    ahead: int  # bytes from a load to what it prefetches
    tile: int  # columns
    folds: int  # 2**folds short rows are taken as one long row
    last_row: int  # elements that this leaves over
    segment: int  # neighbouring columns that make one result


class Layout(NamedTuple):
    variant: Variant
    steps: Steps
    lanes: Dim  # the axis that vectors run along
    kept: list[Dim]  # outermost first
    reduced: list[Dim]


def tile_for(accumulator: Accumulator) -> int:
    """How many running totals fit the scratch memory: a power of two."""
    return 1 << (SCRATCH_BYTES // (accumulator.fields * accumulator.total.itemsize)).bit_length() - 1


def choose_layout(dims: list[Dim], accumulator: Accumulator) -> Layout:
    itemsize, tile = accumulator.reduction.source.itemsize, tile_for(accumulator)
    offset = sum((dim.length - 1) * dim.stride for dim in dims if dim.stride < 0 and not dim.out_stride)
    dims = merged([dim if dim.out_stride else dim._replace(stride=abs(dim.stride)) for dim in dims])
    lanes, run, segment = _take_lanes(dims, itemsize, tile)
    kept, reduced = [dim for dim in dims if dim.out_stride], [dim for dim in dims if not dim.out_stride]
    spacing = _spacing(lanes, itemsize)
    spacing = spacing if abs(spacing) <= _GAP * run else 0

    # As wide as a vector of inputs, so long as the running totals fit a few registers.
    width = min(_VECTOR_BYTES // itemsize, 4 * _VECTOR_BYTES // (accumulator.fields * accumulator.total.itemsize))
    width = 1 << (width if spacing else min(width, 8)).bit_length() - 1
    rows, folds, last_row = max(1, ROWS // max(run, abs(spacing))), 0, 0
    if not lanes.out_stride:
        method, rows = Method.ALONG, rows if lanes.length >= rows * width else 1
    elif segment > 1:
        method = Method.SEGMENTED
    elif reduced and _adjoin(lanes, reduced[-1]) and (folds := _folds(lanes.length, reduced[-1].length, width)):
        method, last_row = Method.TILED, reduced[-1].length % (1 << folds) * lanes.length
        reduced[-1] = Dim(reduced[-1].length >> folds, reduced[-1].stride << folds, 0)
    else:
        fits_registers = math.prod(dim.length for dim in reduced) <= 2 * ROWS or lanes.length <= width
        method = Method.ACROSS if fits_registers else Method.TILED
    if not folds:
        width = min(width, max(4, 1 << (lanes.length - 1).bit_length()))
    loops = [lanes._replace(length=lanes.length << folds), *reduced[::-1], *kept[::-1]]
    is_tiled = method in (Method.TILED, Method.SEGMENTED)
    rows_adjoin = is_tiled and _adjoin(loops[0], loops[1]) and loops[0].length * itemsize * run < _AHEAD_BYTES
    one_vector, one_group = lanes.length <= width and not folds, False
    if method is not Method.ALONG:
        height = reduced[-1].length if reduced else 1
        rows = min(rows, height, ROWS // 2 if rows_adjoin else ROWS)
        one_group = rows == height

    ahead = _ahead(loops, itemsize * run, 1 if method is Method.ALONG else rows)
    variant = Variant(method, width, spacing, run, rows, len(kept), len(reduced), one_vector, one_group, rows_adjoin)
    steps = Steps(offset, ahead, tile // segment * segment, folds, last_row, segment)
    return Layout(variant, steps, lanes, kept, reduced)


def _take_lanes(dims: list[Dim], itemsize: int, tile: int) -> tuple[Dim, int, int]:
    """Remove the axis that vectors run along. A short reduced axis inside it becomes its run or its segment."""
    inner = dims.pop() if dims else Dim(1, itemsize, 0)
    if inner.out_stride or not dims:
        return inner, 1, 1
    outer, spacing = dims[-1], _spacing(dims[-1], itemsize)
    if inner.stride == itemsize and inner.length <= spacing <= min(GROUP, _GAP * inner.length) and outer.length >= 4:
        return dims.pop(), inner.length, 1
    # One result at a time would hop through memory in short stretches.
    height = math.prod(dim.length for dim in dims if not dim.out_stride)
    if outer.out_stride and _adjoin(inner, outer) and inner.length <= tile // 4 and height >= 4 * ROWS:
        return Dim(dims.pop().length * inner.length, inner.stride, outer.out_stride), 1, inner.length
    return inner, 1, 1


def _ahead(loops: list[Dim], covered: int, rows: int) -> int:
    """Where the loops, innermost first, will be `_AHEAD_BYTES` later. The first steps `covered` bytes along `rows`."""
    if loops[0].length * covered >= _AHEAD_BYTES:
        return _AHEAD_BYTES // (covered * rows) * loops[0].stride
    for depth, loop in enumerate(loops):
        steps = max(-(-_AHEAD_BYTES // covered), rows if depth == 1 else 1)
        if loop.length > 2 * steps:
            return steps * loop.stride
        covered *= loop.length
    return 0


def _adjoin(inner: Dim, outer: Dim) -> bool:
    return outer.stride == inner.length * inner.stride


def merged(dims: list[Dim]) -> list[Dim]:
    """In the order of memory, with neighbours joined where one loop can do for both."""
    joined: list[Dim] = []
    for dim in sorted((dim for dim in dims if dim.length > 1), key=_depth):
        inner = joined[-1] if joined else None
        if inner and _adjoin(inner, dim) and dim.out_stride == inner.length * inner.out_stride:
            joined[-1] = inner._replace(length=inner.length * dim.length)
        else:
            joined.append(dim)
    return joined[::-1]


def _depth(dim: Dim) -> tuple[float, int]:
    return abs(dim.stride) or math.inf, dim.out_stride


def _spacing(dim: Dim, itemsize: int) -> int:
    return 0 if dim.stride % itemsize else dim.stride // itemsize


def _folds(columns: int, rows: int, width: int) -> int:
    """Enough to make a row of whole vectors, where there are so many rows that it pays."""
    folds = (width // math.gcd(columns, width)).bit_length() - 1
    while folds and rows >> folds < ROWS // 2:
        folds -= 1
    return folds if rows >= 64 and columns < 2 * width else 0
