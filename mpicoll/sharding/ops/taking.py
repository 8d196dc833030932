"""Indexing with arrays of integers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from mpicoll.errors import ArgumentIndexError, ArgumentTypeError, ArgumentValueError
from mpicoll.payloads.devices import namespace
from mpicoll.reduction.types import kind
from mpicoll.sharding.layout import Box, Spec
from mpicoll.sharding.ops.elementwise import aligned, common_shape, deliver, read_only_view, summed_to, zeros_like
from mpicoll.sharding.ops.reduction_rules import identity
from mpicoll.sharding.ops.shapes import as_axis, moveaxis, ravel
from mpicoll.sharding.routes import working_dtype
from mpicoll.sharding.rule import Factors, Operand, Overwrite, Place, Rule, as_array, implements


def require_within(lowest: int, highest: int, length: int, axis: int) -> None:
    if lowest < -length or highest >= length:
        index = highest if highest >= length else lowest
        raise ArgumentIndexError(f"index {index} is out of bounds for axis {axis} with size {length}")


def check_indices(indices: Any, length: int, axis: int) -> None:
    """On the whole array, so that all ranks raise alike. Traced indices are left to the kernel."""
    if indices.size and (not isinstance(indices, Operand) or hasattr(indices, "mesh")):
        require_within(int(indices.min()), int(indices.max()), length, axis)


def _local_indices(place: Place, box: Box, axis: int, indices: Sequence[Any]) -> tuple[list[Any], Any]:
    """The indices into this box of the first input, and which of them fall inside it."""
    shifted, inside = [], []
    for dim, index in enumerate(indices, axis):
        length, side = place.step.inputs[0].shape[dim], box[dim]
        check_indices(index, length, dim)
        shifted.append(index.astype(np.intp) % max(length, 1) - side.start)
        inside.append((shifted[-1] >= 0) & (shifted[-1] < side.stop - side.start))
    return shifted, reduce(np.logical_and, inside)


@dataclass(frozen=True)
class Take(Rule):
    """`x[:, i, j]`, with `axis` slices before the arrays. Each rank gives the elements it has, and else zero."""

    axis: int

    def factors(self, x: Spec, *indices: Spec) -> Factors:
        shape, stop = common_shape([index.shape for index in indices]), self.axis + len(indices)
        names = [("index", dim) for dim in range(len(shape))]
        adds = kind(x.dtype) in "biufc"
        dims = tuple(dim if adds or not self.axis <= dim < stop else None for dim in range(x.ndim))
        return Factors(
            [dims, *(aligned(index.shape, shape, names) for index in indices)],
            (*dims[: self.axis], *names, *dims[stop:]),
            (*x.shape[: self.axis], *shape, *x.shape[stop:]),
            x.dtype,
            reduce="any" if x.dtype == bool else "sum",
            linear=(0,),
        )

    def kernel(self, place: Place, *pieces: Any) -> Any:
        x, xp, before = pieces[0], namespace(pieces[0]), (slice(None),) * self.axis
        indices, inside = _local_indices(place, place.inputs[0], self.axis, pieces[1:])
        if not place.pending:
            return x[(*before, *indices)].copy() if not inside.ndim else x[(*before, *indices)]
        taken = xp.full(place.shape, identity("any" if x.dtype == bool else "sum", place.dtype), place.dtype)
        taken[(*before, inside)] = x[(*before, *(xp.broadcast_to(index, inside.shape)[inside] for index in indices))]
        return taken

    def derivative(self, position: int, grad: Any, result: Any, *inputs: Any) -> Any:
        return summed_at(inputs[0], self.axis, grad, inputs[1:])


@dataclass(frozen=True)
class Scatter(Overwrite):
    """`x[:, i, j] = value`, or `combine.at`. Every rank sees all the indices, and applies those in its piece."""

    axis: int
    combine: np.ufunc | None

    def factors(self, x: Spec, value: Spec, *indices: Spec) -> Factors:
        taken, dims = Take(self.axis).factors(x, *indices), tuple(range(x.ndim))
        names = [name if name in dims else None for name in taken.output]
        whole = [(None,) * index.ndim for index in indices]
        changed = min(math.prod(taken.shape) / (x.size or 1), 1)
        return Factors(
            [dims, aligned(value.shape, taken.shape, names), *whole], dims, x.shape, x.dtype, changed=changed
        )

    def write(self, place: Place, target: Any, *pieces: Any) -> None:
        xp, before = namespace(target), (slice(None),) * self.axis
        indices, inside = _local_indices(place, place.output, self.axis, pieces[1:])
        shape = (*target.shape[: self.axis], *inside.shape, *target.shape[self.axis + len(indices) :])
        key = (*before, *(xp.broadcast_to(index, inside.shape)[inside] for index in indices))
        values = xp.broadcast_to(xp.asarray(pieces[0]), shape)[(*before, inside)]
        if self.combine is None:
            target[key] = values
        else:
            getattr(xp, self.combine.__name__).at(target, key, values)

    def derivative(self, position: int, grad: Any, result: Any, *inputs: Any) -> Any:
        x, value, *indices = inputs
        if self.combine not in (None, np.add):
            return super().derivative(position, grad, result, *inputs)
        if position == 0:
            return grad if self.combine else self(grad, 0, *indices)
        taken = Take(self.axis)(grad, *indices)
        if self.combine is None:  # of several writes to one place, only the last counts
            shape, stop = common_shape([index.shape for index in indices]), self.axis + len(indices)
            turn = np.arange(np.prod(shape, dtype=int)).reshape(shape)
            last = Take(0)(Scatter(0, None)(np.zeros(x.shape[self.axis : stop], int), turn, *indices), *indices)
            taken = np.where((last == turn).reshape(shape + (1,) * (x.ndim - stop)), taken, 0)
        return summed_to(as_array(taken), value.shape)


@dataclass(frozen=True)
class Tally(Rule):
    """`np.add.at` on zeros like the first input. Each rank can add up its own values, and leave the sum pending."""

    axis: int

    def factors(self, like: Spec, value: Spec, *indices: Spec) -> Factors:
        taken = Take(self.axis).factors(like, *indices)
        dims, values = taken.inputs[0], aligned(value.shape, taken.shape, taken.output)
        return Factors([dims, values, *taken.inputs[1:]], dims, like.shape, like.dtype, unread=(0,))

    def kernel(self, place: Place, *pieces: Any) -> Any:
        totals = namespace(pieces[1]).zeros(place.shape, place.dtype)
        Scatter(self.axis, np.add).write(place, totals, *pieces[1:])
        return totals

    def derivative(self, position: int, grad: Any, result: Any, *inputs: Any) -> Any:
        return summed_to(Take(self.axis)(grad, *inputs[2:]), inputs[1].shape) if position else None


def is_worth_tallying(x: Any, axis: int, value: Any, indices: Sequence[Any]) -> bool:
    """Whether the values outnumber their totals, so that it is better for the totals to travel."""
    places = math.prod(common_shape([index.shape for index in indices]))
    adds = (
        x.dtype.kind in "iufc" and working_dtype(x.dtype) == x.dtype and np.can_cast(value.dtype, x.dtype, "same_kind")
    )
    return adds and places > math.prod(x.shape[axis : axis + len(indices)])


def summed_at(like: Any, axis: int, value: Any, indices: Sequence[Any]) -> Any:
    if is_worth_tallying(like, axis, value, indices):
        return Tally(axis)(like, value, *indices)
    return Scatter(axis, np.add)(zeros_like(like), value, *indices)


@implements(np.take)
def take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Any:
    a = as_array(a)
    unravels = axis is None and a.ndim > 1 and a.size  # since flattening would undo the cuts of inner dimensions
    a = ravel(a) if axis is None and not unravels else a
    axis, array = as_axis(axis or 0, a), as_array(indices)
    if array.dtype.kind not in "biu" and array.size:
        raise ArgumentTypeError(f"indices must be integers, not {array.dtype}")
    array, length = array.astype(np.intp, copy=False), a.size if unravels else a.shape[axis]
    if mode not in ("raise", "wrap", "clip"):
        raise ArgumentValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    if mode != "raise" and length:
        array = as_array(array % length if mode == "wrap" else np.clip(array, 0, length - 1))
    check_indices(array, length, axis)
    if not unravels:
        return deliver(Take(axis)(a, array), out)
    # The first index is not wrapped, so that the kernel still finds a traced one that is out of range.
    places = [as_array(array // math.prod(a.shape[dim + 1 :])) for dim in range(a.ndim)]
    return deliver(
        Take(0)(a, places[0], *(as_array(place % n) for place, n in zip(places[1:], a.shape[1:], strict=True))), out
    )


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    arr = ravel(arr) if axis is None else as_array(arr)
    axis, indices = as_axis(axis or 0, arr), as_array(indices)
    if indices.ndim != arr.ndim:
        raise ArgumentValueError("`indices` and `arr` must have the same number of dimensions")
    if indices.dtype.kind not in "iu":
        raise ArgumentIndexError("`indices` must be an integer array")
    check_indices(indices, arr.shape[axis], axis)
    others = np.indices(tuple(1 if dim == axis else n for dim, n in enumerate(arr.shape)), sparse=True)
    return Take(0)(arr, *others[:axis], indices, *others[axis + 1 :])


@dataclass(frozen=True)
class Diagonal(Rule):
    """Of the last two dimensions. It is `Take` with its indices filled in, so that a view can make it again."""

    offset: int

    def __call__(self, *operands: Any) -> Any:
        (x,) = operands
        rows = np.arange(max(-self.offset, 0), min(x.shape[-2], x.shape[-1] - self.offset))
        return Take(x.ndim - 2)(x, rows, rows + self.offset)


@implements(np.diagonal)
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    return read_only_view(moveaxis(a, (axis1, axis2), (-2, -1)), Diagonal(offset))


@implements(np.trace)
def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None) -> Any:
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype, out)
