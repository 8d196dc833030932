"""Plans a reshard from shapes and layouts alone: which collectives run, and how many bytes they move."""

from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from mpicoll.reduction.types import kind, native
from mpicoll.sharding.layout import Box, Layout, Spec, subdivide
from mpicoll.sharding.mesh import Axes, remembered


@lru_cache(maxsize=256)
def working_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if kind(dtype) == "f" and dtype.itemsize < 4 else dtype


def carrier(spec: Spec) -> np.dtype:
    """The dtype of the pieces. Parts of a pending sum or product are never rounded to half precision."""
    return working_dtype(spec.dtype) if spec.layout and spec.layout.op in ("sum", "prod") else spec.dtype


class Leg(NamedTuple):
    """One step of a reshard, among the ranks that differ only along `axes`. "slice" and "pad" send nothing."""

    collective: Literal["reduce_scatter", "allreduce", "allgather", "alltoallv", "slice", "pad"]
    source: Spec
    target: Spec
    axes: Axes = ()
    dim: int = 0  # the dimension that is scattered or gathered

    @property
    def ranks(self) -> int:
        """How many ranks take part in each copy of the collective."""
        return self.source.layout.mesh.count(self.axes)

    @property
    def received(self) -> np.ndarray:
        """Bytes that each rank of the mesh receives. Reductions are counted as a ring moves them."""
        itemsize, sizes = carrier(self.source).itemsize, self.target.piece_sizes
        if self.collective == "reduce_scatter":
            return sizes * (self.ranks - 1) * itemsize
        if self.collective == "allreduce":
            return 2 * sizes * (self.ranks - 1) * itemsize // self.ranks
        if self.collective == "pad":
            return np.zeros_like(sizes)
        return (sizes - _kept(self.source, self.target)) * itemsize


def _kept(source: Spec, target: Spec) -> np.ndarray:
    """How many elements of its new piece each rank already has."""
    (old_starts, old_stops), (new_starts, new_stops) = source.corners, target.corners
    return np.maximum(np.minimum(old_stops, new_stops) - np.maximum(old_starts, new_starts), 0).prod(1)


def overlap(first: Box, second: Box) -> Box:
    starts = [max(a.start, b.start) for a, b in zip(first, second, strict=True)]
    return tuple(
        slice(start, max(start, min(a.stop, b.stop))) for start, a, b in zip(starts, first, second, strict=True)
    )


def within(part: Box, whole: Box) -> Box:
    """`part`, as an index into the piece that holds `whole`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(part, whole, strict=True))


def reshard_bytes(source: Spec, target: Spec) -> int:
    """The bytes that all ranks together send to turn `source` into `target`."""
    return sum(int(leg.received.sum()) for leg in route(source, target))


@remembered
def route(source: Spec, target: Spec) -> tuple[Leg, ...]:
    """Finish the reductions that `target` does not leave pending, move the boxes, and begin its new reductions."""
    if source == target or target.layout is None:
        return ()
    if source.layout is None:
        return route(source.replicated(target.layout.mesh), target)
    old, new = source.layout, target.layout
    same_reduction = (old.mesh, old.op, old.divisor) == (new.mesh, new.op, new.divisor)
    kept = tuple(axis for axis in old.pending if same_reduction and axis in new.pending)
    legs = _finishing(source, target, kept)
    source = legs[-1].target if legs else source
    if kept == new.pending:
        return (*legs, *_moving(source, target))
    unpadded = _before_padding(source, target, kept)
    return (*legs, *_moving(source, unpadded), Leg("pad", unpadded, target))


def _relaid(spec: Spec, pending: Axes, cuts: dict[int, tuple[Axes, tuple[int, ...]]]) -> Spec:
    old = spec.layout
    axes, bounds = list(old.axes), list(spec.bounds)
    for dim, cut in cuts.items():
        axes[dim], bounds[dim] = cut
    return spec.with_layout(Layout(old.mesh, axes, dict.fromkeys(pending, old.op), bounds=bounds, divisor=old.divisor))


def _finishing(source: Spec, target: Spec, kept: Axes) -> list[Leg]:
    """Scatter along each axis that will cut the result anyway, which halves the traffic. Then allreduce the rest."""
    legs, mesh = [], source.layout.mesh
    for dim, axes in enumerate(target.layout.axes if target.layout.mesh == mesh else ()):
        for axis in axes:
            if axis in source.layout.pending:
                cut = (*source.layout.axes[dim], axis), subdivide(source.bounds[dim], mesh.sizes[axis])
                scattered = _relaid(source, tuple(a for a in source.layout.pending if a != axis), {dim: cut})
                legs.append(Leg("reduce_scatter", source, scattered, (axis,), dim))
                source = scattered
    if rest := tuple(axis for axis in source.layout.pending if axis not in kept):
        legs.append(Leg("allreduce", source, _relaid(source, kept, {}), rest))
    return legs


def _before_padding(source: Spec, target: Spec, kept: Axes) -> Spec:
    """A piece becomes a part of a reduction by being padded with the identity, so its cut need not be undone first."""
    cuts = {}
    if source.layout.mesh == target.layout.mesh and target.layout.op != "mean":
        for dim, (old, new) in enumerate(zip(source.layout.axes, target.layout.axes, strict=True)):
            inner = old[len(new) :]
            nested = old[: len(new)] == new and set(inner) <= set(target.layout.pending)
            if nested and source.bounds[dim][:: source.layout.mesh.count(inner)] == target.bounds[dim]:
                cuts[dim] = old, source.bounds[dim]
    return _relaid(target, kept, cuts)


def _moving(source: Spec, target: Spec) -> list[Leg]:
    if source == target:
        return []
    if np.array_equal(_kept(source, target), target.piece_sizes):
        return [Leg("slice", source, target)]
    old, new = source.layout, target.layout
    if old.mesh != new.mesh:
        return [Leg("alltoallv", source, target, old.cutting)]
    changed = [d for d in range(source.ndim) if (old.axes[d], source.bounds[d]) != (new.axes[d], target.bounds[d])]
    dim = changed[0]
    inner = old.axes[dim][len(new.axes[dim]) :]
    if (
        len(changed) == 1
        and old.axes[dim] == new.axes[dim] + inner
        and source.bounds[dim][:: old.mesh.count(inner)] == target.bounds[dim]
        and native(source.dtype) == source.dtype
    ):
        return [Leg("allgather", source, target, inner, dim)]
    # Of the ranks that hold copies of a box, the sender is the one in line with the receiver.
    cutting = {axis for dim in changed for axis in old.axes[dim]}
    return [Leg("alltoallv", source, target, tuple(axis for axis in old.mesh.names if axis in cutting))]
