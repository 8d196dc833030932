"""Ops that rearrange an array. NumPy returns views for nearly all of them."""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from mpicoll.errors import ArgumentValueError
from mpicoll.payloads.devices import namespace
from mpicoll.sharding.layout import Bounds, Layout, Shape, Spec, as_axes, as_shape
from mpicoll.sharding.mesh import Axes, Mesh
from mpicoll.sharding.ops.elementwise import aligned, common_shape, fill, read_only_view, summed_to
from mpicoll.sharding.rule import ANY_OP, Cut, Factors, Operand, Place, Rule, as_array, ghost, implements
from mpicoll.sharding.strides import flags_of, iterated, stand_in, strides_of


def view(x: Any, rule: Rule) -> Any:
    if not isinstance(x, Operand):
        return rule(x)
    return (x if x._spec.ndim or x._is_array else x.copy())._view(rule)  # a scalar has no views


def rearranging(inputs: Sequence[Any], output: Any, shape: Shape, dtype: np.dtype, **others: Any) -> Factors:
    """The factors of an op that only moves elements, and so lets any pending reduction through."""
    return Factors(inputs, tuple(output), shape, dtype, linear=tuple(range(len(inputs))), linear_in=ANY_OP, **others)


@dataclass(frozen=True)
class Transpose(Rule):
    axes: tuple[int, ...]
    strided = True

    def factors(self, x: Spec) -> Factors:
        dims = tuple(range(x.ndim))
        return rearranging([dims], self.axes, tuple(x.shape[axis] for axis in self.axes), x.dtype, order=dims)

    def kernel(self, place: Place, *pieces: Any) -> Any:
        return pieces[0].transpose(self.axes)

    def _inverse(self) -> "Transpose":
        return Transpose(tuple(map(self.axes.index, range(len(self.axes)))))

    def derivative(self, position: int, grad: Any, result: Any, *inputs: Any) -> Any:
        return self._inverse()(grad)

    def write_back(self, base: Any, view: Any) -> None:
        base[...] = self._inverse()(view)


@dataclass(frozen=True)
class Flip(Rule):
    axes: tuple[int, ...]
    strided = True

    def factors(self, x: Spec) -> Factors:
        def recut(cut: Cut) -> tuple[list[Bounds], Bounds]:
            rising, length = sorted(cut.bounds), max(cut.bounds)
            return [tuple(length - bound for bound in rising)], tuple(rising)

        dims = tuple(range(x.ndim))
        return rearranging([dims], dims, x.shape, x.dtype, recut=dict.fromkeys(self.axes, recut))

    def kernel(self, place: Place, *pieces: Any) -> Any:
        return pieces[0][(*(slice(None, None, -1 if d in self.axes else 1) for d in range(len(place.shape))), ...)]

    def derivative(self, position: int, grad: Any, result: Any, *inputs: Any) -> Any:
        return self(grad)

    def write_back(self, base: Any, view: Any) -> None:
        base[...] = self(view)


def _groups(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Runs of dimensions that hold the same elements before and after a reshape, leaving out those of length 1."""
    ins, outs = ([dim for dim, length in enumerate(shape) if length != 1] for shape in (old, new))
    if 0 in old and [old[dim] for dim in ins] != [new[dim] for dim in outs]:
        return
    while ins:
        left, right = [ins.pop(0)], [outs.pop(0)]
        while gap := math.prod(old[dim] for dim in left) - math.prod(new[dim] for dim in right):
            (left if gap < 0 else right).append((ins if gap < 0 else outs).pop(0))
        yield left, right


def _row_sizes(old: Shape, new: Shape, left: list[int], right: list[int]) -> tuple[int, int]:
    return math.prod(old[dim] for dim in left[1:]), math.prod(new[dim] for dim in right[1:])


def _rows_nest(old_row: int, new_row: int) -> bool:
    return max(old_row, new_row) % min(old_row, new_row) == 0


def _recut_rows(old_row: int, new_row: int, rows: int, cut: Cut) -> tuple[list[Bounds], Bounds]:
    if all(bound * old_row % new_row == 0 for bound in cut.bounds):
        return [cut.bounds], tuple(bound * old_row // new_row for bound in cut.bounds)
    return [tuple(bound * new_row // old_row for bound in cut.even(rows))], cut.even(rows)


@dataclass(frozen=True)
class Reshape(Rule):
    """Only the outermost dimension of each run can stay cut, since pieces are boxes."""

    shape: Shape
    strided = True

    def factors(self, x: Spec) -> Factors:
        old: list[int | None] = [None] * x.ndim
        new: list[int | None] = [None] * len(self.shape)
        recut = {}
        for left, right in _groups(x.shape, self.shape):
            if _rows_nest(*(rows := _row_sizes(x.shape, self.shape, left, right))):
                old[left[0]] = new[right[0]] = left[0]
                if rows != (1, 1):
                    recut[left[0]] = partial(_recut_rows, *rows, self.shape[right[0]])
        return rearranging([tuple(old)], new, self.shape, x.dtype, recut=recut)

    def kernel(self, place: Place, *pieces: Any) -> Any:
        return pieces[0].reshape(place.shape)

    def aliases(self, piece: Any) -> bool:
        return piece.flags.c_contiguous

    def derivative(self, position: int, grad: Any, result: Any, *inputs: Any) -> Any:
        return Reshape(inputs[0].shape)(grad)

    def write_back(self, base: Any, view: Any) -> None:
        base[...] = Reshape(base.shape)(view)


@dataclass(frozen=True)
class BroadcastTo(Rule):
    shape: Shape
    strided = True

    def factors(self, x: Spec) -> Factors:
        return rearranging([aligned(x.shape, self.shape)], range(len(self.shape)), self.shape, x.dtype)

    def kernel(self, place: Place, *pieces: Any) -> Any:
        return namespace(pieces[0]).broadcast_to(pieces[0], place.shape)

    def derivative(self, position: int, grad: Any, result: Any, *inputs: Any) -> Any:
        return summed_to(grad, inputs[0].shape)


@dataclass(frozen=True)
class Pin(Rule):
    """`reshard` inside a function that is traced or differentiated."""

    layout: Layout | tuple[Axes, ...]

    def on(self, mesh: Mesh) -> Layout:
        given = self.layout
        if not isinstance(given, Layout):
            return Layout(mesh, given)
        if given.mesh.comm is not None or not given.mesh.has_grid_of(mesh):
            return given
        return Layout(mesh, given.axes, given.partial, bounds=given.bounds, divisor=given.divisor)

    def factors(self, x: Spec) -> Factors:
        dims = tuple(range(x.ndim))
        return Factors([dims], dims, x.shape, x.dtype, pinned=self.on)

    def kernel(self, place: Place, *pieces: Any) -> Any:
        return pieces[0].copy()

    def derivative(self, position: int, grad: Any, result: Any, *inputs: Any) -> Any:
        return grad


def pin(spec: Any) -> Pin:
    return Pin(spec if isinstance(spec, Layout) else as_axes(spec))


@implements(np.transpose, np.permute_dims)
def transpose(a: Any, axes: Any = None) -> Any:
    order = tuple(range(a.ndim))[::-1] if axes is None else normalize_axis_tuple(axes, a.ndim)
    if len(order) != a.ndim:
        raise ArgumentValueError(f"axes {axes} don't match an array of shape {a.shape}")
    return view(a, Transpose(order))


@implements(np.swapaxes)
def swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    order = list(range(a.ndim))
    first, second = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    order[first], order[second] = second, first
    return view(a, Transpose(tuple(order)))


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Any) -> Any:
    return swapaxes(x, -1, -2)


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    # Each dimension of this stand-in has its own number as its length.
    return view(a, Transpose(np.moveaxis(np.empty(tuple(range(a.ndim))), source, destination).shape))


@implements(np.rollaxis)
def rollaxis(a: Any, axis: int, start: int = 0) -> Any:
    return view(a, Transpose(np.rollaxis(np.empty(tuple(range(a.ndim))), axis, start).shape))


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Any:
    return view(m, Flip(tuple(range(m.ndim)) if axis is None else normalize_axis_tuple(axis, m.ndim)))


implements(np.flipud)(partial(flip, axis=0))
implements(np.fliplr)(partial(flip, axis=1))


def _numpy_would_copy(x: Any, shape: Shape) -> bool:
    if not isinstance(x, Operand) or x._strides is None:
        return False
    try:
        stand_in(x.shape, x._strides).reshape(shape, copy=False)
    except ValueError:
        return True
    return False


def _in_fortran_order(a: Any, order: Any) -> bool:
    if order not in ("C", "F", "A", None, "c", "f", "a"):
        raise ArgumentValueError(f"order must be 'C', 'F' or 'A' for reshaping, not {order!r}")
    return order in ("F", "f") or (order in ("A", "a") and flags_of(a).fnc)


def in_order(a: Any, order: Any) -> Any:
    """A view whose elements, read in C order, are those of `a` in this order."""
    if order in ("K", "k"):
        return (
            transpose(a, iterated(dict(enumerate(a.shape)), [(range(a.ndim), a.shape, strides_of(a))])) if a.ndim else a
        )
    return a.T if _in_fortran_order(a, order) else a


@implements(np.reshape)
def reshape(a: Any, shape: Any, order: Any = "C", *, copy: bool | None = None) -> Any:
    shape = ghost(a).reshape(shape).shape
    if _in_fortran_order(a, order):
        return reshape(a.T, shape[::-1], copy=copy).T
    copies = copy or _numpy_would_copy(a, shape)
    if copies and copy is False:
        raise ArgumentValueError("Unable to avoid creating a copy while reshaping.")
    # Where old and new rows do not nest, no boundary suits both, so the run is flattened first and recut there.
    flat = list(a.shape)
    for left, right in _groups(a.shape, shape):
        if not _rows_nest(*_row_sizes(a.shape, shape, left, right)):
            flat[left[0] : left[-1] + 1] = [math.prod(a.shape[dim] for dim in left)] + [1] * (left[-1] - left[0])
    for target in dict.fromkeys((tuple(flat), shape)) if tuple(flat) != a.shape else (shape,):
        a = Reshape(target)(a) if copies else view(a, Reshape(target))
    return a.copy() if copies else a


@implements(np.ravel)
def ravel(a: Any, order: Any = "C") -> Any:
    a = in_order(as_array(a), order)
    return reshape(a, -1, copy=getattr(a, "_strides", None) is not None or None)


@implements(np.squeeze)
def squeeze(a: Any, axis: Any = None) -> Any:
    return view(a, Reshape(ghost(a).squeeze(axis).shape))


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Any:
    return view(a, Reshape(np.expand_dims(ghost(a), axis).shape))


def at_least(function: Any, *arrays: Any) -> Any:
    """`np.atleast_1d` and its kin."""
    operands = [as_array(x) for x in arrays]
    shapes = [function(ghost(x)).shape for x in operands]
    raised = tuple(
        x if x.shape == shape else view(x, Reshape(shape)) for x, shape in zip(operands, shapes, strict=True)
    )
    return raised[0] if len(raised) == 1 else raised


for _function in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    implements(_function)(partial(at_least, _function))


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Any:
    rule = BroadcastTo(as_shape(shape))
    return read_only_view(array, rule) if isinstance(array, Operand) else rule(as_array(array))


@implements(np.broadcast_arrays)
def broadcast_arrays(*arrays: Any, subok: bool = False) -> tuple[Any, ...]:
    shape = common_shape([np.shape(x) for x in arrays])
    return tuple(broadcast_to(x, shape) for x in arrays)


@implements(np.meshgrid)
def meshgrid(*vectors: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Any, ...]:
    shapes = np.meshgrid(*(ghost(as_array(x)) for x in vectors), copy=False, sparse=True, indexing=indexing)  # type: ignore[call-overload]
    grids = tuple(reshape(as_array(x), grid.shape) for x, grid in zip(vectors, shapes, strict=True))
    if sparse or not copy:
        return tuple(grid.copy() if copy else grid for grid in (grids if sparse else broadcast_arrays(*grids)))
    return tuple(reduce(_widened, grids[:i] + grids[i + 1 :] or grids, grid) for i, grid in enumerate(grids))


def _widened(grid: Any, other: Any) -> Any:
    """Cut like the other vector too, or the grid of an uncut vector would be whole on every rank."""
    return fill(other, grid, grid.dtype, "C", shape=common_shape([grid.shape, other.shape]))


def as_axis(axis: Any, x: Any) -> int:
    return normalize_axis_index(operator.index(axis), x.ndim)
