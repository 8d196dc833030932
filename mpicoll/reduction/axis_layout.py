"""Chooses the order of the loops of an axis reduction, and the axis that vectors run along."""

import math
from enum import Enum
from typing import NamedTuple

from mpicoll.reduction.accumulators import GROUP, Accumulator

SCRATCH_BYTES = 1 << 15  # of running totals, which should stay in the first-level cache
ROWS = 8  # vectors that are read and combined before the running total is touched
_VECTOR_BYTES = 64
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


class Variant(NamedTuple):
    """What a kernel is compiled for. Other lengths and strides reach it at run time."""

    method: Method
    width: int  # lanes
    spacing: int  # elements from one lane to the next, or 0 if they are loaded one by one
    run: int  # neighbouring elements that each lane reduces
    rows: int  # of the innermost reduced loop, taken at one time
    kept: int  # loops around the vectors
    reduced: int


class Layout(NamedTuple):
    variant: Variant
    offset: int  # bytes from the array's first element to where the loops start
    lanes: Dim  # the axis that vectors run along
    kept: list[Dim]  # outermost first
    reduced: list[Dim]
    folds: int  # 2**folds short rows are taken as one long row
    last_row: int  # elements in what is left over by that


def tile_for(accumulator: Accumulator) -> int:
    """How many running totals fit the scratch memory: a power of two."""
    return 1 << (SCRATCH_BYTES // (accumulator.fields * accumulator.total.itemsize)).bit_length() - 1


def choose_layout(dims: list[Dim], accumulator: Accumulator) -> Layout:
    itemsize = accumulator.reduction.source.itemsize
    offset = sum((dim.length - 1) * dim.stride for dim in dims if dim.stride < 0 and not dim.out_stride)
    dims = merged([dim if dim.out_stride else dim._replace(stride=abs(dim.stride)) for dim in dims])
    lanes, run = dims.pop() if dims else Dim(1, itemsize, 0), 1
    is_short_run = not lanes.out_stride and lanes.stride == itemsize and dims and dims[-1].length >= 4
    if is_short_run and lanes.length <= _spacing(dims[-1], itemsize) <= min(GROUP, _GAP * lanes.length):
        lanes, run = dims.pop(), lanes.length
    spacing = _spacing(lanes, itemsize)
    spacing = spacing if abs(spacing) <= _GAP * run else 0

    # As wide as a vector of inputs, so long as the running totals fit a few registers.
    width = min(_VECTOR_BYTES // itemsize, 4 * _VECTOR_BYTES // (accumulator.fields * accumulator.total.itemsize))
    width = 1 << (width if spacing else min(width, 8)).bit_length() - 1
    kept, reduced = [dim for dim in dims if dim.out_stride], [dim for dim in dims if not dim.out_stride]
    count, rows = math.prod(dim.length for dim in reduced), max(1, ROWS // max(run, abs(spacing)))
    method, folds, last_row = Method.ALONG, 0, 0
    if lanes.out_stride:
        adjoining = bool(reduced) and reduced[-1].stride == lanes.length * lanes.stride
        if adjoining and lanes.length < 2 * width:
            folds = _folds(lanes.length, reduced[-1].length, width)
        if folds:
            last_row = reduced[-1].length % (1 << folds) * lanes.length
            reduced[-1] = Dim(reduced[-1].length >> folds, reduced[-1].stride << folds, 0)
        fits_registers = count <= 2 * ROWS or lanes.length <= width
        method = Method.ACROSS if fits_registers and not folds else Method.TILED
        rows = min(rows, reduced[-1].length) if reduced else 1
    if not folds:
        width = min(width, max(4, 1 << (lanes.length - 1).bit_length()))
    if method is Method.ALONG and lanes.length < rows * width:
        rows = 1
    variant = Variant(method, width, spacing, run, rows, len(kept), len(reduced))
    return Layout(variant, offset, lanes, kept, reduced, folds, last_row)


def merged(dims: list[Dim]) -> list[Dim]:
    """In the order of memory, with neighbours joined where one loop can do for both."""
    joined: list[Dim] = []
    for dim in sorted((dim for dim in dims if dim.length > 1), key=_depth):
        inner = joined[-1] if joined else None
        if inner and (dim.stride, dim.out_stride) == (inner.length * inner.stride, inner.length * inner.out_stride):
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
    return folds if rows >= 64 else 0
