"""Judges the ranks' trees leaf by leaf, by the rules for arrays, before any leaf moves."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from mpicoll.calls import inner
from mpicoll.calls.description import Call, as_axis, require_equal, require_fit
from mpicoll.calls.movement import check_out_dtype, joined_rows
from mpicoll.calls.reductions import plan_reduction
from mpicoll.calls.structured_plan import check_structured
from mpicoll.errors import ArgumentValueError, Error, MismatchError
from mpicoll.payloads import arrays, trees
from mpicoll.payloads.arrays import ArraySpec
from mpicoll.payloads.devices import CPU
from mpicoll.payloads.structured import StructuredSpec
from mpicoll.reduction.ops import OPS
from mpicoll.reduction.types import Reduction, reduction_for
from mpicoll.transport.group import Group

DEALING = ("reduce_scatter", "scatter", "alltoall")


class Leaf(NamedTuple):
    """What happens to one leaf. Only `shape` differs between ranks."""

    sent: tuple[tuple[int, ...], ...] = ()  # its shape on each rank whose part is joined into the result, or on all
    axis: int = 0
    source: Any = None  # the dtype in which it travels
    dtype: Any = None  # of the result
    shape: tuple[int, ...] = ()  # of this rank's result
    device: str = CPU
    scalar: bool = False
    reduction: Reduction | None = None
    uncertain: bool = False  # whether its result is known only once it is made: it is then in no bundle

    @property
    def size(self) -> int:
        return prod(self.shape)


def part_shape(shape: tuple[int, ...], axis: int, rank: int, size: int) -> tuple[int, ...]:
    """Of a rank's part under `np.array_split`."""
    return (*shape[:axis], shape[axis] // size + (rank < shape[axis] % size), *shape[axis + 1 :])


def judge_leaves(group: Group, calls: list[Call], digest: int) -> list[Leaf]:
    own = calls[group.rank]
    ranks = [own.option("root")] if inner.has_one_sender(own) else range(group.size)
    # Ranks that made the same call share one object, so usually there are very few to look at.
    senders = {id(calls[rank]): rank for rank in reversed(ranks)}
    receivers = {id(call): call.out for rank, call in enumerate(calls) if inner.receives(own, rank)}
    first = calls[ranks[0]].x
    for rank in sorted(senders.values()):
        if difference := first.difference(calls[rank].x, f"rank {ranks[0]}", f"rank {rank}"):
            raise MismatchError(f"the ranks' trees differ: {difference}")
    trees.require_arrays(calls[group.rank if group.rank in ranks else ranks[0]].x, f"the x of {own.name}")
    if own.out and (difference := own.out.difference(first, "out", "the result")):
        raise ArgumentValueError(f"out has another structure: {difference}")
    if own.out:
        trees.require_arrays(own.out, "out")
    # A rank whose out has another structure refuses the call itself.
    outs = [out if out and out.names == first.names else None for out in receivers.values()]
    joins = own.name in ("gather", "allgather", "alltoall")
    judged = list(ranks) if joins else sorted(senders.values())
    judge, leaves = _Judge(group, own, digest), []
    for index, name in enumerate(first.names):
        specs = [calls[rank].x.leaves[index] for rank in judged]
        try:
            leaves.append(judge(specs, own.out and own.out.leaves[index], [out and out.leaves[index] for out in outs]))
        except Error as error:
            shown = {str(spec): rank for rank, spec in reversed(list(zip(judged, specs, strict=True)))}
            found = "; ".join(f"rank {rank} has {spec}" for spec, rank in sorted(shown.items(), key=_by_rank)[:8])
            raise trees.at_leaf(name, type(error)(f"{error} ({found})")) from None
    return leaves


def _by_rank(entry: tuple[str, int]) -> int:
    return entry[1]


class _Judge:
    def __init__(self, group: Group, call: Call, digest: int) -> None:
        self._group, self._call, self._digest, self._options = group, call, digest, dict(call.options)
        self._reductions: dict[tuple[Any, ...], Reduction] = {}

    def __call__(self, specs: list[Any], out: Any, outs: list[Any]) -> Leaf:
        require_equal("the kind of value", map(type, specs))
        if isinstance(specs[0], StructuredSpec):
            check_structured(self._call, specs)
            return Leaf(uncertain=True)
        require_equal("device", (spec.device for spec in (*specs, *filter(_is_array, outs))))
        leaf = self._reduced(specs, outs) if "op" in self._options else self._moved(specs)
        if self._call.name in DEALING:
            parts = [part_shape(shape, leaf.axis, self._group.rank, self._group.size) for shape in leaf.sent]
        else:
            parts = list(leaf.sent)
        shape = parts[0]
        if len(parts) > 1:
            shape = (*shape[: leaf.axis], sum(part[leaf.axis] for part in parts), *shape[leaf.axis + 1 :])
        require_fit(out, shape)
        if "op" not in self._options:
            check_out_dtype(out, leaf.dtype)
        return leaf._replace(shape=shape, device=specs[0].device, uncertain=leaf.uncertain or leaf.source.hasobject)

    def _moved(self, specs: list[ArraySpec]) -> Leaf:
        name, axis = self._call.name, self._options.get("axis", 0)
        if name in DEALING:
            axis = min(as_axis(axis, spec.shape) for spec in specs)
        if inner.has_one_sender(self._call):
            dtype = arrays.canonical(specs[0].dtype)
        else:
            _, _, axis, dtype = joined_rows(specs, axis)
        return Leaf(
            tuple(spec.shape if name == "broadcast" else spec.shape or (1,) for spec in specs), axis, dtype, dtype
        )

    def _reduced(self, specs: list[ArraySpec], outs: list[Any]) -> Leaf:
        require_equal("shape", (spec.shape for spec in specs))
        source, shape = arrays.common_dtype(specs), specs[0].shape
        if source is None:
            raise MismatchError("the ranks differ in dtype")
        axis = as_axis(self._options["axis"], shape) if "axis" in self._options else 0
        leaf = Leaf((shape,), axis, source, source, scalar=all(spec.scalar for spec in specs))
        if self._options["op"] not in OPS:
            return leaf._replace(uncertain=True)
        key: tuple[Any, ...] = source, *(out.dtype if _is_array(out) else None for out in outs)
        if key not in self._reductions:
            self._reductions[key] = self._reduction(*key)
        return leaf._replace(dtype=arrays.canonical(self._reductions[key].result), reduction=self._reductions[key])

    def _reduction(self, source: np.dtype, *outs: np.dtype | None) -> Reduction:
        op, dtype = OPS[self._options["op"]], self._options["dtype"]
        reductions = [reduction_for(op, source, dtype, out) for out in outs or [None]]
        require_equal("the result type, which out decides", (reduction.result for reduction in reductions))
        if self._options.get("exact") or self._options.get("weighted"):  # which refuse some types of their own
            options = self._options | {"dtype": reductions[0].result, "axis": 0}
            trial = Call(self._call.name, tuple(options.items()), ArraySpec((1,), source))
            plan_reduction(self._group, [trial] * self._group.size, self._digest)
        return reductions[0]


def _is_array(spec: Any) -> bool:
    return isinstance(spec, ArraySpec)
