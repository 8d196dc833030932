"""Ops that join, split, repeat and shift arrays."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from mpicoll.errors import ArgumentTypeError, ArgumentValueError
from mpicoll.payloads.devices import namespace
from mpicoll.sharding.layout import Bounds, Shape, Spec, as_shape
from mpicoll.sharding.ops.elementwise import astype, deliver, no_rule
from mpicoll.sharding.ops.indexing import along
from mpicoll.sharding.ops.shapes import Reshape, as_axis, at_least, broadcast_to, ravel, rearranging
from mpicoll.sharding.ops.taking import Take, summed_at
from mpicoll.sharding.rule import Cut, Factors, Operand, Place, Rule, as_array, ghost, implements
from mpicoll.sharding.strides import like


def _with(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _common_dtype(inputs: Sequence[Any]) -> np.dtype:
    return np.result_type(*(x.dtype for x in inputs))


@dataclass(frozen=True)
class Concatenate(Rule):
    """The result is cut evenly along the axis, or with `keep_lengths` so that each rank holds as much as before."""

    axis: int
    keep_lengths: bool = False
    follows_strides = True

    def factors(self, *inputs: Spec) -> Factors:
        if len({(x.ndim, _with(x.shape, self.axis, 0)) for x in inputs}) > 1:
            shapes = " ".join(str(x.shape) for x in inputs)
            raise ArgumentValueError(f"arrays of shapes {shapes} cannot be joined along axis {self.axis}")
        starts = [0, *itertools.accumulate(x.shape[self.axis] for x in inputs)]

        def recut(cut: Cut) -> tuple[list[Bounds], Bounds]:
            joined = tuple(map(sum, zip(*cut.given, strict=True))) if self.keep_lengths else cut.even(starts[-1])
            parts = itertools.pairwise(starts)
            return [tuple(min(max(bound, start), stop) - start for bound in joined) for start, stop in parts], joined

        dims, shape = tuple(range(inputs[0].ndim)), _with(inputs[0].shape, self.axis, starts[-1])
        return rearranging([dims] * len(inputs), dims, shape, _common_dtype(inputs), recut={self.axis: recut})

    def kernel(self, place: Place, *pieces: Any) -> Any:
        return namespace(pieces[0]).concatenate(pieces, self.axis)

    def derivative(self, position: int, grad: Any, result: Any, *inputs: Any) -> Any:
        start = sum(x.shape[self.axis] for x in inputs[:position])
        return along(grad, self.axis, start, start + inputs[position].shape[self.axis])


@dataclass(frozen=True)
class Stack(Rule):
    axis: int
    follows_strides = True

    def memory_order(self, iterated: list[int]) -> list[int]:
        # NumPy sorts the dimensions by insertion, where the new one stays put and others can pass it.
        old = [dim for dim in iterated if dim != self.axis]
        order = [dim for dim in old if dim < self.axis] + [self.axis]
        for dim in range(self.axis + 1, len(iterated)):
            inner = [place for place, other in enumerate(order) if other in old[old.index(dim) :]]
            order.insert(inner[0] if inner else len(order), dim)
        return order

    def factors(self, *inputs: Spec) -> Factors:
        if len({x.shape for x in inputs}) > 1:
            raise ArgumentValueError(f"all arrays must have the same shape, not {[x.shape for x in inputs]}")
        dims, shape, axis = tuple(range(inputs[0].ndim)), inputs[0].shape, self.axis
        stacked = (*shape[:axis], len(inputs), *shape[axis:])
        return rearranging([dims] * len(inputs), (*dims[:axis], None, *dims[axis:]), stacked, _common_dtype(inputs))

    def kernel(self, place: Place, *pieces: Any) -> Any:
        return namespace(pieces[0]).stack(pieces, self.axis)

    def derivative(self, position: int, grad: Any, result: Any, *inputs: Any) -> Any:
        return grad[(slice(None),) * self.axis + (position, ...)]


@dataclass(frozen=True)
class Tile(Rule):
    reps: Shape  # one for each dimension of the result

    def _padded(self, shape: Shape) -> Shape:
        return (1,) * (len(self.reps) - len(shape)) + shape

    def factors(self, x: Spec) -> Factors:
        added = len(self.reps) - x.ndim
        dims = tuple(dim if count == 1 and dim >= added else None for dim, count in enumerate(self.reps))
        return rearranging([dims[added:]], dims, tuple(map(operator.mul, self._padded(x.shape), self.reps)), x.dtype)

    def kernel(self, place: Place, *pieces: Any) -> Any:
        return namespace(pieces[0]).tile(pieces[0], self.reps)

    def derivative(self, position: int, grad: Any, result: Any, *inputs: Any) -> Any:
        pairs = tuple(itertools.chain(*zip(self.reps, self._padded(inputs[0].shape), strict=True)))
        return Reshape(inputs[0].shape)(as_array(Reshape(pairs)(grad).sum(tuple(range(0, len(pairs), 2)))))


@dataclass(frozen=True)
class Repeat(Rule):
    counts: int | Shape
    axis: int

    def factors(self, x: Spec) -> Factors:
        counts, length, dims = self.counts, x.shape[self.axis], tuple(range(x.ndim))
        if not isinstance(counts, int) and len(counts) != length:
            raise ArgumentValueError(f"repeat got {len(counts)} counts for an axis of length {length}")
        start = (
            partial(operator.mul, counts) if isinstance(counts, int) else [0, *itertools.accumulate(counts)].__getitem__
        )
        recut = {self.axis: lambda cut: ([cut.bounds], tuple(map(start, cut.bounds)))}
        return rearranging([dims], dims, _with(x.shape, self.axis, start(length)), x.dtype, recut=recut)

    def kernel(self, place: Place, *pieces: Any) -> Any:
        counts = self.counts if isinstance(self.counts, int) else list(self.counts[place.inputs[0][self.axis]]) or 0
        return pieces[0].repeat(counts, self.axis)

    def derivative(self, position: int, grad: Any, result: Any, *inputs: Any) -> Any:
        shape, axis = inputs[0].shape, self.axis
        if isinstance(self.counts, int):
            return Reshape((*shape[: axis + 1], self.counts, *shape[axis + 1 :]))(grad).sum(axis + 1)
        return summed_at(inputs[0], axis, grad, [np.repeat(np.arange(shape[axis]), self.counts)])


def _converted(arrays: Any, dtype: Any, casting: Any) -> list[Any]:
    arrays = [as_array(x) for x in arrays]
    return arrays if dtype is None else [astype(x, dtype, casting=casting, copy=False) for x in arrays]


@implements(np.concatenate)
def concatenate(arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    arrays = _converted(map(ravel, arrays) if axis is None else arrays, dtype, casting)
    if not arrays[0].ndim:
        raise ArgumentValueError("zero-dimensional arrays cannot be concatenated")
    return deliver(Concatenate(as_axis(axis or 0, arrays[0]))(*arrays), out, casting)


@implements(np.stack)
def stack(arrays: Any, axis: int = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    arrays = _converted(arrays, dtype, casting)
    return deliver(Stack(normalize_axis_index(axis, arrays[0].ndim + 1))(*arrays), out, casting)


@implements(np.vstack)
def vstack(tup: Any, **options: Any) -> Any:
    return concatenate([at_least(np.atleast_2d, x) for x in tup], 0, **options)


@implements(np.hstack)
def hstack(tup: Any, **options: Any) -> Any:
    arrays = [at_least(np.atleast_1d, x) for x in tup]
    return concatenate(arrays, int(arrays[0].ndim > 1), **options)


@implements(np.dstack)
def dstack(tup: Any) -> Any:
    return concatenate([at_least(np.atleast_3d, x) for x in tup], 2)


@implements(np.column_stack)
def column_stack(tup: Any) -> Any:
    return concatenate([x if x.ndim > 1 else Reshape((x.size, 1))(x) for x in map(as_array, tup)], 1)


@implements(np.append)
def append(arr: Any, values: Any, axis: Any = None) -> Any:
    return concatenate([arr, values], axis)


def _split(function: Any, ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    axis = as_axis(axis, ary)
    if np.iterable(indices_or_sections):
        edges = [0, *indices_or_sections, None]
    else:
        edges = [0, *itertools.accumulate(part.shape[axis] for part in function(ghost(ary), indices_or_sections, axis))]
    return [along(ary, axis, start, stop) for start, stop in itertools.pairwise(edges)]


implements(np.split)(partial(_split, np.split))
implements(np.array_split)(partial(_split, np.array_split))
implements(np.vsplit)(partial(_split, np.split, axis=0))
implements(np.dsplit)(partial(_split, np.split, axis=2))
implements(np.hsplit)(lambda ary, indices_or_sections: _split(np.split, ary, indices_or_sections, int(ary.ndim > 1)))
implements(np.unstack)(lambda x, axis=0: tuple(np.moveaxis(x, axis, 0)))


def _plain(numbers: Any) -> Any:
    return numbers.gather() if isinstance(numbers, Operand) else numbers


@implements(np.tile)
def tile(A: Any, reps: Any) -> Any:
    reps = as_shape(reps)
    tiled = Tile((1,) * (A.ndim - len(reps)) + reps)(A)
    return like(tiled, A) if set(reps) <= {1} else tiled


@implements(np.repeat)
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    a, counts = ravel(a) if axis is None or not np.ndim(a) else as_array(a), as_shape(_plain(repeats))
    return Repeat(counts[0] if len(counts) == 1 else counts, as_axis(axis or 0, a))(a)


def _roll_through(a: Any, shift: int, dim: int) -> Any:
    """Rolls dimensions 0 to `dim` as if they were one. Flattening them would undo the cuts of the inner ones."""
    if dim < 0:
        return a
    rows, step = divmod(shift, a.shape[dim])
    if not step:
        return _roll_through(a, rows, dim - 1)
    wrapping, staying = along(a, dim, -step, None), along(a, dim, 0, -step)
    return Concatenate(dim, keep_lengths=True)(
        _roll_through(wrapping, rows + 1, dim - 1), _roll_through(staying, rows, dim - 1)
    )


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        rolled = _roll_through(a, int(np.sum(_plain(shift))), a.ndim - 1) if a.size else a
        return like(a.copy() if rolled is a else rolled, a, "C")
    shifts = [0] * a.ndim
    for step, dim in np.broadcast(_plain(shift), normalize_axis_tuple(axis, a.ndim, allow_duplicate=True)):
        shifts[dim] += int(step)
    rolled = a
    for dim, step in enumerate(shifts):
        if step := step % (a.shape[dim] or 1) * bool(a.size):
            rolled = Concatenate(dim, keep_lengths=True)(along(rolled, dim, -step, None), along(rolled, dim, 0, -step))
    return like(a.copy() if rolled is a else rolled, a)


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if n == 0:
        return a
    if n < 0:
        raise ArgumentValueError(f"order must be non-negative but got {n}")
    if not (a := as_array(a)).ndim:
        raise ArgumentValueError("diff requires input that is at least one dimensional")
    axis = as_axis(axis, a)
    parts = [as_array(part) for part in (prepend, a, append) if part is not None]
    if len(parts) > 1:
        a = concatenate([part if part.ndim else broadcast_to(part, _with(a.shape, axis, 1)) for part in parts], axis)
    for _ in range(n):
        a = (np.not_equal if a.dtype == bool else np.subtract)(along(a, axis, 1, None), along(a, axis, 0, -1))
    return a


def _folded(places: np.ndarray, period: int, last: int) -> np.ndarray:
    return np.minimum(places % period, last - places % period)


# For each mode, the elements that stand at places outside an axis of length n.
_PAD_SOURCES = {
    "edge": lambda places, n: places.clip(0, n - 1),
    "wrap": lambda places, n: places % n,
    "reflect": lambda places, n: _folded(places, max(2 * n - 2, 1), 2 * n - 2),
    "symmetric": lambda places, n: _folded(places, 2 * n, 2 * n - 1),
}
_PAD_STATISTICS: dict[str, Any] = {"maximum": np.max, "minimum": np.min, "mean": np.mean}


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    values = options.pop("constant_values", 0) if mode == "constant" else 0
    if (
        options.pop("reflect_type", "even") != "even"
        or options
        or mode not in ("constant", "empty", *_PAD_SOURCES, *_PAD_STATISTICS)
    ):
        raise no_rule(f"numpy.pad in mode {mode!r}" + " with these options" * bool(options or mode in _PAD_SOURCES))
    if isinstance(pad_width, dict):
        by_dim = {as_axis(axis, array): width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(by_dim.get(dim, 0), 2) for dim in range(array.ndim)]
    if np.asarray(pad_width).dtype.kind != "i":
        raise ArgumentTypeError("`pad_width` must be of integral type.")
    widths, values = (np.broadcast_to(_plain(pairs), (array.ndim, 2)) for pairs in (pad_width, values))
    padded = array
    for dim, (before, after) in enumerate(map(as_shape, widths)):
        if before or after:
            places = np.arange(-before, 0), np.arange(after) + array.shape[dim]
            first, last = (_margin(padded, dim, *side, mode) for side in zip(places, values[dim], strict=True))
            padded = Concatenate(dim)(first, padded, last)
    return like(array.copy() if padded is array else padded, array, "A")


def _margin(x: Any, dim: int, places: np.ndarray, constant: Any, mode: str) -> Any:
    shape = _with(x.shape, dim, len(places))
    if mode in ("constant", "empty") or not len(places):
        return np.broadcast_to(np.array(constant).astype(x.dtype), shape)
    if not x.shape[dim]:
        raise ArgumentValueError(f"can't extend empty axis {dim} using modes other than 'constant' or 'empty'")
    if mode in _PAD_SOURCES:
        return Take(dim)(x, _PAD_SOURCES[mode](places, x.shape[dim]))
    value = _PAD_STATISTICS[mode](x, dim, keepdims=True)
    return broadcast_to(astype(value.round() if x.dtype.kind in "iu" else value, x.dtype), shape)
