"""Correctly rounded sums: what they take, and the digits in which pieces of one are added up.

A sum across pieces is `round_digits(sum(exact_partial(piece, reduction, axes) for piece in pieces), reduction, n)`.
"""

import ctypes
import math
from collections.abc import Callable
from functools import cache

import numpy as np

from mpicoll import native
from mpicoll.errors import ArgumentTypeError, ArgumentValueError
from mpicoll.native import digits
from mpicoll.reduction.accumulators import FLOAT64, Certified
from mpicoll.reduction.blockwise import BLOCK, blocks
from mpicoll.reduction.types import Reduction, kind

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_ROWS = 1024  # of digits, at one time


def needs_exact_sum(reduction: Reduction) -> bool:
    """Whether `exact=True` changes anything. Raises if the reduction rounds and cannot be made exact."""
    op, source, accumulator, result = reduction
    if not op.is_arithmetic or kind(accumulator) not in "fc":
        return False
    if op.combine is not np.add:
        raise ArgumentValueError(f"exact=True is for sum, mean and sum_sqr, and cannot give the {op.name} of {source}")
    _, real_source, _, real_result = by_parts(reduction)
    if not (kind(source) in "biu" or real_source.name in _FLOATS) or real_result.name not in _FLOATS:
        raise ArgumentTypeError(
            f"exact=True cannot give the {op.name} of {source} as {result}: it gives {', '.join(_FLOATS)}, "
            "and for the sum or mean of complex numbers complex64 or complex128"
        )
    if op.before and source.itemsize > (4 if kind(source) == "f" else 2):
        raise ArgumentTypeError(f"exact=True cannot give the {op.name} of {source}, whose squares do not fit a float64")
    return True


def by_parts(reduction: Reduction) -> Reduction:
    """The reduction of the real and imaginary parts, where they do not mix. Any other is returned as it is."""
    op = reduction.op
    if op.combine is np.add and op.before is None and all(kind(dtype) == "c" for dtype in reduction[1:]):
        return Reduction(op, *(np.finfo(dtype).dtype for dtype in reduction[1:]))
    return reduction


def parts_of(array: np.ndarray) -> np.ndarray:
    """A view of complex numbers as real ones, with a last axis of length 2."""
    return array[..., None].view(array.real.dtype) if array.dtype.kind == "c" else array


def certified(reduction: Reduction) -> Certified:
    return Certified(by_parts(reduction), FLOAT64, FLOAT64)


def exact_partial(x: np.ndarray, reduction: Reduction, axes: tuple[int, ...]) -> np.ndarray:
    """The sum along the axes, unrounded, as `int64` digits that may be added to other such by a plain sum.

    The shape is the result's, then 2 if it is complex, then `digits.LENGTH`. That is 560 bytes for each real number,
    so where the axes are short it is cheaper to bring the values themselves together.
    """
    x, accumulator = parts_of(x), certified(reduction)
    rows = np.zeros((*(length for axis, length in enumerate(x.shape) if axis not in axes), digits.LENGTH), np.int64)
    for tile, parts in blocks(x, axes, _ROWS):
        tile_rows = np.ascontiguousarray(rows[tile])
        for block in parts:
            with np.errstate(invalid="ignore"):  # a signalling NaN
                terms = accumulator.terms(block)
            for term in terms:
                _add_columns(tile_rows.reshape(-1, digits.LENGTH), np.ascontiguousarray(term))
        rows[tile] = tile_rows
    return rows


def round_digits(partial: np.ndarray, reduction: Reduction, count: int) -> np.ndarray:
    """The result from a sum of `exact_partial`s, which together stand for `count` values."""
    accumulator, rows = certified(reduction), np.array(partial, np.int64, order="C").reshape(-1, digits.LENGTH)
    totals = np.full(len(rows), np.nan)
    if count or not reduction.op.averages:
        _round_rows(rows, totals, accumulator.rounds_twice, count if reduction.op.averages else 1)
    with np.errstate(all="ignore"):
        result = accumulator.bits(totals).view(reduction.result)
    return result.reshape(partial.shape[: -2 if kind(reduction.result) == "c" else -1])


def unsettled(result: np.ndarray) -> np.ndarray | None:
    """A mask of the real numbers that `Certified` left in doubt, or None if there are none."""
    bits = result.view(f"u{result.dtype.itemsize}")
    marker = bits.dtype.type((1 << 8 * bits.itemsize) - 1)
    return bits == marker if bits.size and bits.max() == marker else None


def settle(x: np.ndarray, reduction: Reduction, axes: tuple[int, ...], out: np.ndarray) -> None:
    """Sum again, in digits, whatever is in doubt in `out`. All are real, and `out` lacks the axes."""
    if (doubtful := unsettled(out)) is None:
        return
    count, places = x.size // out.size, np.flatnonzero(doubtful)
    x, out = np.moveaxis(x, axes, range(-len(axes), 0))[None], out[None]
    step = max(1, min(_ROWS, BLOCK // count))
    for start in range(0, len(places), step):
        # A long axis is taken as a view, since picking several would copy them.
        index = np.unravel_index(places[start : start + step] if step > 1 else places[start], out.shape)
        picked = np.asarray(x[index])
        last = tuple(range(picked.ndim - len(axes), picked.ndim))
        out[index] = round_digits(exact_partial(picked, reduction, last), reduction, count)


@cache
def _compiled(name: str) -> Callable[..., None]:
    from mpicoll.native import jit

    address = jit.load_cached("mpicoll.native.exact_entry")[name]
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * {"add_columns": 4, "round_rows": 5}[name])(address)


def _add_columns(rows: np.ndarray, block: np.ndarray) -> None:
    if not native.why_unavailable():
        _compiled("add_columns")(native.address_of(rows), native.address_of(block), *block.shape)
        return
    rows[:, digits.PLUS] += (~(block < math.inf)).sum(axis=0)
    rows[:, digits.MINUS] += (~(block > -math.inf)).sum(axis=0)
    place, *amounts = digits.split(np.where(np.isfinite(block), block, 0).view(np.int64))
    place += np.arange(len(rows)) * digits.LENGTH
    for offset, amount in enumerate(amounts):
        np.add.at(rows.reshape(-1), place.reshape(-1) + offset, amount.reshape(-1))
    digits.carry(rows.T, 1)


def _round_rows(rows: np.ndarray, totals: np.ndarray, to_odd: bool, divisor: int) -> None:
    if native.why_unavailable():
        totals[:] = [digits.round_row(row.tolist(), to_odd, divisor) for row in rows]
    else:
        _compiled("round_rows")(native.address_of(rows), native.address_of(totals), len(rows), to_odd, divisor)
