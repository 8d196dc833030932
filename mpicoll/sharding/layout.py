"""How an array lies on a mesh, and the description of an array without its data."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mpicoll.errors import ArgumentTypeError, ArgumentValueError
from mpicoll.reduction.ops import OPS
from mpicoll.sharding.mesh import Axes, Mesh, remembered

Shape = tuple[int, ...]
Bounds = tuple[int, ...]  # piece i is bounds[i]:bounds[i + 1]
Box = tuple[slice, ...]


def as_shape(shape: Any) -> Shape:
    try:
        lengths = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    except TypeError:
        raise ArgumentTypeError(f"a shape is an integer or a sequence of integers, not {shape!r}") from None
    if any(length < 0 for length in lengths):
        raise ArgumentValueError(f"negative dimensions are not allowed: {lengths}")
    return lengths


def box_shape(box: Box) -> Shape:
    return tuple(side.stop - side.start for side in box)


def subdivide(bounds: Bounds, count: int) -> Bounds:
    """Cut each piece again, as `np.array_split` cuts."""
    finer = [bounds[0]]
    for start, stop in itertools.pairwise(bounds):
        size, longer = divmod(stop - start, count)
        finer += [start + size * piece + min(piece, longer) for piece in range(1, count + 1)]
    return tuple(finer)


@remembered
def even_bounds(length: int, mesh: Mesh, axes: Axes) -> Bounds:
    """The default cut. It nests axis by axis, so that dropping or adding an inner axis moves no outer boundary."""
    return subdivide(even_bounds(length, mesh, axes[:-1]), mesh.sizes[axes[-1]]) if axes else (0, length)


@functools.partial(remembered, most=512)  # few, since each grows with the mesh
def _geometry(
    mesh: Mesh, cuts: tuple[Axes, ...], bounds: tuple[Bounds, ...]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    ends = np.empty((2, mesh.size, len(cuts)), np.int64)
    for dim, (axes, own) in enumerate(zip(cuts, bounds, strict=True)):
        ends[:, :, dim] = np.array(own)[mesh.index(axes) + np.array([[0], [1]])]
    starts, stops = ends.min(0), ends.max(0)
    return starts, stops, (stops - starts).prod(1)


def as_axes(spec: Any) -> tuple[Axes, ...]:
    """One tuple of mesh axes for each dimension."""
    if not isinstance(spec, tuple | list):
        raise ArgumentTypeError(f"a spec is a tuple with one entry per dimension, such as ('x', None), not {spec!r}")
    axes = tuple(() if e is None else tuple(e) if isinstance(e, tuple | list) else (e,) for e in spec)
    if not all(isinstance(axis, str) for entry in axes for axis in entry):
        raise ArgumentTypeError(f"each entry of a spec is a mesh axis's name, a tuple of names or None: {spec!r}")
    return axes


class Layout:
    """Which mesh axes cut each dimension, and along which a reduction is still pending.

    `bounds` gives, for a dimension that is not cut evenly, where its pieces begin and end. `divisor` is what a pending
    sum is divided by once it is finished, which is how a mean stays exact over unequal pieces.
    """

    def __init__(
        self,
        mesh: Mesh,
        spec: Sequence[Any],
        partial: Mapping[str, str] | None = None,
        *,
        bounds: Sequence[Sequence[int] | None] | None = None,
        divisor: int = 1,
    ) -> None:
        if not isinstance(mesh, Mesh):
            raise ArgumentTypeError(f"expected a mesh, such as comm.mesh(x=4), not {type(mesh).__name__}")
        if not isinstance(partial or {}, Mapping):
            raise ArgumentTypeError(f"partial maps mesh axes to an op, such as {{'x': 'sum'}}, not {partial!r}")
        self.mesh, self.axes, partial = mesh, as_axes(spec), partial or {}
        used = [*itertools.chain(*self.axes), *partial]
        for axis in used:
            if axis not in mesh.sizes:
                raise ArgumentValueError(f"{mesh} has no axis {axis!r}")
            if used.count(axis) > 1:
                raise ArgumentValueError(f"mesh axis {axis!r} is used twice in {tuple(spec)}, partial={partial}")
        ops = set(partial.values())
        if len(ops) > 1 or any(op not in OPS or OPS[op].before for op in ops):
            allowed = ", ".join(name for name, op in OPS.items() if not op.before)
            raise ArgumentValueError(f"partial={partial} must name one op for all its axes, out of {allowed}")
        self.pending: Axes = tuple(axis for axis in mesh.names if axis in partial)
        self.op: str = ops.pop() if ops else ""
        self.divisor = divisor if self.pending else 1
        self.bounds = self._checked(bounds or (None,) * len(self.axes))
        self._key = mesh, self.axes, self.bounds, self.pending, self.op, self.divisor

    def _checked(self, bounds: Sequence[Sequence[int] | None]) -> tuple[Bounds | None, ...]:
        if len(bounds) != len(self.axes):
            raise ArgumentValueError(f"bounds needs one entry for each of {len(self.axes)} dimensions, not {bounds}")
        checked = tuple(None if given is None else as_shape(given) for given in bounds)
        for dim, (axes, given) in enumerate(zip(self.axes, checked, strict=True)):
            count = self.mesh.count(axes)
            # Falling bounds deal the pieces in reverse, which is how a flip asks for its input.
            if given is not None and (len(given) != count + 1 or sorted(given) not in ([*given], [*given[::-1]])):
                raise ArgumentValueError(f"dimension {dim} needs {count + 1} bounds in order, not {given}")
        return checked

    @classmethod
    def from_dims_mapping(cls, mesh: Mesh, dims_mapping: Sequence[Any], partial: Any = None) -> Layout:
        """`dims_mapping[i]` is the number of the mesh axis that cuts dimension i, a list of several, or -1."""
        names = dict(enumerate(mesh.names))
        entries = [
            entry if isinstance(entry, tuple | list) else [] if entry == -1 else [entry] for entry in dims_mapping
        ]
        if any(number not in names for entry in entries for number in entry):
            raise ArgumentValueError(f"dims_mapping {list(dims_mapping)} names an axis that {mesh} lacks")
        return cls(mesh, [[names[number] for number in entry] for entry in entries], partial)

    @property
    def dims_mapping(self) -> list[Any]:
        numbers = [[self.mesh.names.index(axis) for axis in axes] for axes in self.axes]
        return [entry if len(entry) > 1 else entry[0] if entry else -1 for entry in numbers]

    @property
    def spec(self) -> tuple[str | Axes | None, ...]:
        return tuple(axes if len(axes) > 1 else axes[0] if axes else None for axes in self.axes)

    @property
    def partial(self) -> dict[str, str]:
        return dict.fromkeys(self.pending, self.op)

    @property
    def cutting(self) -> Axes:
        """The mesh axes that cut some dimension."""
        return tuple(itertools.chain(*self.axes))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        extras = {"partial": self.partial, "bounds": any(self.bounds) and self.bounds}
        text = "".join(f", {name}={value}" for name, value in extras.items() if value)
        return f"Layout({self.mesh}, {self.spec}{text}{f', divisor={self.divisor}' if self.divisor != 1 else ''})"

    def draw(self, shape: Sequence[int]) -> str:
        """A grid of which ranks hold which part of an array of this shape."""
        return Spec(shape, self).draw()


class Spec:
    """An array without its data. With no layout, it is whole on every rank, or its layout is yet to be chosen."""

    layout: Layout

    def __init__(self, shape: Any, layout: Layout | None = None, dtype: DTypeLike = "float32") -> None:
        self.shape, self.dtype = as_shape(shape), np.dtype(dtype)
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.layout = layout if layout is None else self._fitted(layout)  # type: ignore[assignment]
        self._key: tuple[Any, ...] = self.shape, self.dtype, self.layout
        self._hash = hash(self._key)

    def _fitted(self, layout: Layout) -> Layout:
        """The layout in its one normal form, which lists only the bounds that are not the default."""
        if not isinstance(layout, Layout):
            raise ArgumentTypeError(f"expected an mc.Layout, not {layout!r}")
        if len(layout.axes) != self.ndim:
            raise ArgumentValueError(
                f"spec {layout.spec} has {len(layout.axes)} entries, but shape {self.shape} has {self.ndim} dimensions"
            )
        bounds = []
        for length, axes, given in zip(self.shape, layout.axes, layout.bounds, strict=True):
            if given is not None and {given[0], given[-1]} != {0, length}:
                raise ArgumentValueError(f"bounds {given} do not run from 0 to {length}, as shape {self.shape} needs")
            bounds.append(None if given == even_bounds(length, layout.mesh, axes) else given)
        if tuple(bounds) == layout.bounds:
            return layout
        return Layout(layout.mesh, layout.axes, layout.partial, bounds=bounds, divisor=layout.divisor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Spec, (self.shape, self.layout, self.dtype)  # the hash differs from process to process

    def __repr__(self) -> str:
        cuts = self.layout.axes if self.layout else ((),) * self.ndim
        names = ["" if not axes else f"@{axes[0]}" if len(axes) == 1 else f"@({','.join(axes)})" for axes in cuts]
        text = f"{self.dtype}[{','.join(f'{length}{name}' for length, name in zip(self.shape, names, strict=True))}]"
        if self.layout and self.layout.pending:
            text += f"{{{self.layout.op} pending on {','.join(self.layout.pending)}}}"
        return text

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def with_layout(self, layout: Layout | None) -> Spec:
        return Spec(self.shape, layout, self.dtype)

    def replicated(self, mesh: Mesh) -> Spec:
        return self.with_layout(Layout(mesh, (None,) * self.ndim))

    def finished(self) -> Spec:
        """The same pieces with nothing pending."""
        return self.with_layout(Layout(self.layout.mesh, self.layout.axes, bounds=self.layout.bounds))

    @functools.cached_property
    def bounds(self) -> tuple[Bounds, ...]:
        """For each dimension, where its pieces begin and end."""
        layout = self.layout
        return tuple(
            given or even_bounds(length, layout.mesh, axes)
            for length, axes, given in zip(self.shape, layout.axes, layout.bounds, strict=True)
        )

    @property
    def corners(self) -> tuple[np.ndarray, np.ndarray]:
        """Where every rank's piece starts and stops, as two arrays of shape (ranks, dimensions)."""
        return _geometry(self.layout.mesh, self.layout.axes, self.bounds)[:2]

    @property
    def piece_sizes(self) -> np.ndarray:
        """How many elements each rank holds."""
        return _geometry(self.layout.mesh, self.layout.axes, self.bounds)[2]

    def box(self, rank: int) -> Box:
        """The index of this rank's piece in the whole array."""
        if self.layout is None:
            return tuple(slice(0, length) for length in self.shape)
        starts, stops = self.corners
        return tuple(map(slice, starts[rank].tolist(), stops[rank].tolist()))

    def draw(self) -> str:
        """A grid of who holds what: the last dimension runs across, and the others run down."""
        from mpicoll.sharding.drawing import draw

        return draw(self)


class Scalar(Spec):
    """A number used as an operand. Python's own numbers adapt to the other operands' dtype, as in NumPy."""

    def __init__(self, example: Any, ordinary: bool) -> None:
        super().__init__((), None, np.result_type(example))
        self.example = example  # of the same type, for working out a result's dtype
        self.ordinary = ordinary  # far from both zero and infinity, so that scaling by it is linear
        self._key += (type(example), example, ordinary)

    def __reduce__(self) -> tuple[Any, ...]:
        return Scalar, (self.example, self.ordinary)
