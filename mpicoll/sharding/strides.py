"""The strides that NumPy's array would have, which decide whether `reshape` and `ravel` give a view.

They count elements, are the same on all ranks, and say nothing about a piece's real memory. None stands for C order.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from mpicoll.errors import ArgumentValueError
from mpicoll.sharding.layout import Shape

Strides = tuple[int, ...] | None
_MOST_OPERANDS = 31  # that the iterator takes, beside its output


def dense(shape: Shape, order: Sequence[int]) -> tuple[int, ...]:
    """Of a new array whose dimensions lie in memory in this order, the outermost first."""
    return tuple(math.prod(shape[inner] for inner in order[order.index(dim) + 1 :]) for dim in range(len(shape)))


def stand_in(shape: Shape, strides: Strides) -> np.ndarray:
    """An array with these strides over no real memory. It must never be read."""
    return as_strided(np.empty(1, np.uint8), shape, strides or dense(shape, range(len(shape))))


def strides_of(x: Any) -> Strides:
    if hasattr(x, "_strides"):
        return x._strides
    if getattr(x, "ndim", 0) < 2 or x.flags.c_contiguous:
        return None
    return tuple(stride // (x.itemsize or 1) for stride in x.strides)


def flags_of(x: Any) -> Any:
    return stand_in(x.shape, strides_of(x)).flags


def outermost_first(x: Any) -> list[int]:
    steps = stand_in(x.shape, strides_of(x)).strides
    return sorted(range(x.ndim), key=lambda dim: -abs(steps[dim]))


def _settled(array: np.ndarray) -> tuple[Strides, bool]:
    if array.flags.c_contiguous:
        return None, False
    steps = [abs(step) for step, length in zip(array.strides, array.shape, strict=True) if step and length > 1]
    return array.strides, steps != sorted(steps, reverse=True)


@lru_cache(maxsize=4096)
def viewed(rule: Callable[[Any], Any], shape: Shape, strides: Strides) -> tuple[Strides, bool]:
    """The strides of a view, and whether its dimensions lie in another order than C's."""
    return _settled(rule(stand_in(shape, strides)))


@lru_cache(maxsize=4096)
def _laid_out(shape: Shape, order: tuple[int, ...]) -> tuple[Strides, bool]:
    return _settled(stand_in(shape, dense(shape, order)))


def with_order(result: Any, order: Sequence[int]) -> Any:
    """Records how the dimensions of a new array would lie in memory, the outermost first."""
    if hasattr(result, "_strides"):
        result._strides, result._permuted = _laid_out(result.shape, tuple(order))
    return result


def is_array(x: Any) -> bool:
    """Whether a 0-d value is an array to NumPy, and not a scalar."""
    return getattr(x, "_is_array", hasattr(x, "__setitem__"))


def as_zero_d_array(result: Any, array: bool = True) -> Any:
    if hasattr(result, "_is_array"):
        result._is_array = array
    return result


def like(result: Any, model: Any, order: Any = "K") -> Any:
    """What NumPy's `order=` does to a new array that is made from `model`."""
    if order in ("K", "C") and result.ndim and not (strides_of(model) or strides_of(result)):
        return result
    if order not in ("C", "F", "A", "K", None, "c", "f", "a", "k"):
        raise ArgumentValueError(f"order must be one of 'C', 'F', 'A', or 'K' (got {order!r})")
    order, dims = (order or "K").upper(), range(result.ndim)
    if not dims:
        return as_zero_d_array(result, is_array(model))
    if order == "F" or (order in "AK" and strides_of(model) and flags_of(model).fnc):
        return with_order(result, dims[::-1])
    keeps = order == "K" and strides_of(model) and model.ndim == result.ndim
    return with_order(result, outermost_first(model) if keeps else dims)


def iterated(
    lengths: Mapping[Hashable, int], operands: Sequence[tuple[Sequence[Hashable], Shape, Strides]]
) -> list[Any]:
    """The order, outermost first, in which NumPy's iterator takes these named dimensions of the operands."""
    small = tuple(min(max(length, 1), 2) for length in lengths.values())
    seen = []
    for names, shape, strides in operands[:_MOST_OPERANDS]:
        steps = dict(zip(names, np.where(np.greater(shape, 1), stand_in(shape, strides).strides, 0), strict=True))
        seen.append(stand_in(small, tuple(steps.get(name, 0) for name in lengths)))
    made = dict(zip(lengths, np.nditer([*seen, None]).operands[-1].strides, strict=True))  # type: ignore[list-item]
    return sorted(lengths, key=made.__getitem__, reverse=True)
