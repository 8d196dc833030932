"""broadcast, gather, allgather, scatter and alltoall."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from mpicoll.algorithms.choice import Hierarchical, normalize
from mpicoll.algorithms.schedule import split_evenly
from mpicoll.calls import column_plan
from mpicoll.calls.array_plan import ArrayPlan, common_device, elementwise_plan, with_shared_buffers
from mpicoll.calls.column_plan import ColumnPlan, RowSummary
from mpicoll.calls.description import Call, Plan, Request, as_axis, as_integer, as_rank, require_equal, require_fit
from mpicoll.calls.parcel_plan import describe_parcels, plan_parcels
from mpicoll.errors import ArgumentTypeError, ArgumentValueError, MismatchError
from mpicoll.payloads import arrays
from mpicoll.payloads.arrays import ArraySpec
from mpicoll.payloads.devices import device_of, namespace_for, on_gpu
from mpicoll.payloads.parcels import ParcelSpec
from mpicoll.reduction.types import native
from mpicoll.transport.group import Group
from mpicoll.transport.task import EvenRow, Matrix, Task


def describe_movement(
    group: Group, x: Any, out: Any, name: str, algorithm: Any, root: Any = 0, axis: Any = 0, counts: Any = None
) -> Request:
    options: dict[str, Any] = {}
    if name in ("broadcast", "gather", "scatter"):
        options["root"] = as_rank("root", root, group.size)
    if name in ("gather", "allgather", "scatter"):
        options["axis"] = as_integer("axis", axis)
    options["algorithm"] = normalize(algorithm)
    is_root = options.get("root", group.rank) == group.rank
    output = arrays.as_output(out) if is_root or name != "gather" else None
    call = Call(name, tuple(options.items()), out=None if output is None else arrays.describe(output))
    if not is_root and name != "gather":
        # A receiver need pass nothing. An array that it does pass says what it expects.
        says = name == "broadcast" and (isinstance(x, np.ndarray) or on_gpu(x))
        expects = ArraySpec(x.shape, x.dtype, device=device_of(x)) if says else None
        return Request(call._replace(x=expects), plan_movement, None, output)
    array = arrays.as_array(x)
    if array is None or array.dtype.hasobject:
        return describe_parcels(
            group, Request(call, plan_movement, x if array is None or name == "broadcast" else array, output)
        )
    call = call._replace(
        x=arrays.describe(array, isinstance(x, arrays.SCALAR_TYPES)), overlap=arrays.overlap(array, output)
    )
    if name == "alltoallv":
        counts = _as_counts(counts, array.shape, group.size)
        is_direct = not (group.node or isinstance(options["algorithm"], Hierarchical))
        if is_direct and group.size > column_plan.MOST_RANKS_TOLD_ALL_COUNTS:
            return Request(call._replace(detail=RowSummary.of(counts)), partial(_plan_by_column, counts), array, output)
        call = call._replace(detail=counts)
    return Request(call, plan_movement, array, output)


def _as_counts(counts: Any, shape: tuple[int, ...], size: int) -> tuple[int, ...]:
    rows = tuple(as_integer("each of counts", count) for count in counts)
    if len(rows) != size or min(rows) < 0 or sum(rows) != shape[as_axis(0, shape)]:
        raise ArgumentValueError(f"counts must be {size} lengths that add up to the {shape[0]} rows of x, not {rows}")
    return rows


def plan_movement(group: Group, calls: list[Call], digest: int) -> Plan:
    options = dict(calls[0].options)
    has_one_sender = calls[0].name in ("broadcast", "scatter")
    senders = [calls[options["root"]]] if has_one_sender else calls
    require_equal("the kind of value that they pass", (type(call.x) for call in senders))
    if isinstance(senders[0].x, ParcelSpec):
        return plan_parcels(group, calls, digest)
    return _PLANNERS[calls[0].name](_Planning(group, calls, digest, options))


class _Planning:
    def __init__(self, group: Group, calls: list[Call], digest: int, options: dict[str, Any]) -> None:
        self.group, self.calls, self._digest = group, calls, digest
        self.root, self.axis, self._algorithm = options.get("root", 0), options.get("axis", 0), options["algorithm"]
        self._device = common_device(calls)

    def check_out(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        out = self.calls[self.group.rank].out
        require_fit(out, shape)
        check_out_dtype(out, dtype)

    def plan(
        self, task: Task, shape: tuple[int, ...] | None, dtype: np.dtype, axis: int = 0, scalar: bool = False
    ) -> ArrayPlan:
        task = task._replace(root=self.root, algorithm=self._algorithm, device=self._device)
        if not axis:
            task = with_shared_buffers(self.group, task, self.calls, dtype)
        xp = namespace_for(self._device)
        job = self.group.job(task, self._digest)
        return ArrayPlan(job, dtype, shape, dtype, task.pattern.free_cut, axis, scalar, xp)

    def rows(self) -> tuple[list[int], tuple[int, ...], int, np.dtype]:
        return joined_rows([call.x for call in self.calls], self.axis)


def joined_rows(specs: list[ArraySpec], axis: int) -> tuple[list[int], tuple[int, ...], int, np.dtype]:
    """Each rank's length along the axis, the other lengths, the axis, and the dtype of the concatenation."""
    shapes = [spec.shape or (1,) for spec in specs]
    require_equal("the number of dimensions", map(len, shapes))
    axis = as_axis(axis, shapes[0])
    require_equal(f"shape, apart from axis {axis}", (shape[:axis] + shape[axis + 1 :] for shape in shapes))
    dtype = arrays.common_dtype(specs)
    if dtype is None:
        raise MismatchError("the ranks differ in dtype")
    return [shape[axis] for shape in shapes], shapes[0][:axis] + shapes[0][axis + 1 :], axis, dtype


def check_out_dtype(out: ArraySpec | None, dtype: np.dtype) -> None:
    if out and native(out.dtype) != native(dtype):
        raise ArgumentTypeError(f"out has dtype {out.dtype}, but what arrives is {dtype}")


def _plan_broadcast(planning: _Planning) -> Plan:
    sent = planning.calls[planning.root].x
    expected = [call.x for call in planning.calls if call.x]
    require_equal("shape (a receiver may pass no x)", (spec.shape for spec in expected))
    require_equal("dtype (a receiver may pass no x)", (native(spec.dtype) for spec in expected))
    planning.calls = [
        call if rank == planning.root else call._replace(x=None) for rank, call in enumerate(planning.calls)
    ]
    dtype = arrays.canonical(sent.dtype)
    planning.check_out(sent.shape, dtype)

    def plan_for(shape: tuple[int, ...]) -> ArrayPlan:
        return planning.plan(Task.of("broadcast", [prod(shape) * dtype.itemsize]), shape, dtype, scalar=sent.scalar)

    return elementwise_plan(planning.calls, sent.shape, dtype.itemsize, plan_for)


def _plan_gather(planning: _Planning) -> Plan:
    name = planning.calls[0].name
    rows, others, axis, dtype = planning.rows()
    shape = (*others[:axis], sum(rows), *others[axis:])
    planning.check_out(shape, dtype)
    task = Task.of(name, [count * prod(others) * dtype.itemsize for count in rows])
    return planning.plan(
        task, shape if name == "allgather" or planning.group.rank == planning.root else None, dtype, axis
    )


def _plan_scatter(planning: _Planning) -> Plan:
    sent = planning.calls[planning.root].x
    axis, dtype = as_axis(planning.axis, sent.shape), arrays.canonical(sent.dtype)
    rows = split_evenly(sent.shape[axis], planning.group.size)
    shape = (*sent.shape[:axis], rows[planning.group.rank], *sent.shape[axis + 1 :])
    planning.check_out(shape, dtype)
    row_bytes = prod(sent.shape[:axis] + sent.shape[axis + 1 :]) * dtype.itemsize
    return planning.plan(Task.of("scatter", [count * row_bytes for count in rows]), shape, dtype, axis)


def _plan_alltoall(planning: _Planning) -> Plan:
    size, calls = planning.group.size, planning.calls
    as_axis(0, calls[planning.group.rank].x.shape)
    rows, others, _, dtype = planning.rows()
    counts: list[Any] = [call.detail or EvenRow(count, size) for call, count in zip(calls, rows, strict=True)]
    shape = (sum(row[planning.group.rank] for row in counts), *others)
    planning.check_out(shape, dtype)
    return planning.plan(Matrix(counts, prod(others) * dtype.itemsize).task(), shape, dtype)


def _plan_by_column(counts: tuple[int, ...], group: Group, calls: list[Call], digest: int) -> Plan:
    algorithm = calls[0].option("algorithm")
    planning = _Planning(group, calls, digest, {"algorithm": "pairwise" if algorithm == "auto" else algorithm})
    rows, others, _, dtype = planning.rows()
    unit, longest = prod(others) * dtype.itemsize, max(call.detail.longest for call in calls)  # type: ignore[attr-defined]

    def plan_for(column: list[int]) -> Plan:
        known: list[Any] = [counts if rank == group.rank else {group.rank: sent} for rank, sent in enumerate(column)]
        planning.check_out((sum(column), *others), dtype)
        task = Task("alltoall", Matrix(known, unit), longest * unit, max(rows) * unit)
        return planning.plan(task, (sum(column), *others), dtype)

    return ColumnPlan(group, calls[group.rank], digest, counts, plan_for)


_PLANNERS: dict[str, Callable[[_Planning], Plan]] = {
    "broadcast": _plan_broadcast,
    "gather": _plan_gather,
    "allgather": _plan_gather,
    "scatter": _plan_scatter,
    "alltoall": _plan_alltoall,
    "alltoallv": _plan_alltoall,
}
