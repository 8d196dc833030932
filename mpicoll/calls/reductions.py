"""allreduce, reduce, reduce_scatter and scan."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from mpicoll.algorithms.choice import normalize
from mpicoll.algorithms.schedule import PATTERNS, split_evenly
from mpicoll.calls.arithmetic import copies_input, reduction_job
from mpicoll.calls.array_plan import ArrayPlan, common_device, elementwise_plan, with_shared_buffers
from mpicoll.calls.description import Call, Plan, Request, as_axis, as_integer, as_rank, require_equal, require_fit
from mpicoll.calls.folds import FoldPlan, name_function
from mpicoll.calls.weights import with_weight
from mpicoll.errors import ArgumentTypeError, ArgumentValueError, MismatchError
from mpicoll.payloads import arrays, foreign
from mpicoll.payloads.devices import namespace_for
from mpicoll.reduction.ops import OPS, Op, find_op
from mpicoll.reduction.types import Reduction, native, reduction_for
from mpicoll.transport.group import Group
from mpicoll.transport.task import Task


def describe_reduction(
    group: Group,
    x: Any,
    out: Any,
    name: str,
    algorithm: Any,
    op: Any,
    dtype: Any,
    where: Any = None,
    exact: bool = False,
    weight: Any = None,
) -> Request:
    """`where` is the root of a reduce, the axis of a reduce_scatter, or whether a scan is exclusive."""
    found = find_op(op)
    options: dict[str, Any] = {"op": found.name if isinstance(found, Op) else name_function(found)}
    options |= {"exact": bool(exact), "weighted": weight is not None}
    if exact and not isinstance(found, Op):
        raise ArgumentValueError("exact=True is for sum, mean and sum_sqr, not for a function")
    if name == "reduce":
        options["root"] = as_rank("root", where, group.size)
    elif name == "scan":
        options["exclusive"] = bool(where)
    array = arrays.as_array(x)
    if array is None:
        raise ArgumentTypeError(
            f"{name} takes an array or a scalar, not {type(x).__name__}, or else a plain dict, list or tuple of them"
        )
    if name == "reduce_scatter":
        options["axis"] = as_axis(as_integer("axis", where), array.shape)
    options |= {"dtype": None if dtype is None else _as_dtype(dtype), "algorithm": normalize(algorithm)}
    idle = options.get("root", group.rank) != group.rank or (options.get("exclusive") and group.rank == 0)
    output = None if idle else arrays.as_output(out)
    spec = arrays.describe(array, isinstance(x, arrays.SCALAR_TYPES))
    out_spec = None if output is None else arrays.describe(output)
    call = Call(name, tuple(options.items()), spec, out_spec, arrays.overlap(array, output))
    return with_weight(
        Request(call, plan_reduction, array if isinstance(found, Op) else (array, found), output), weight
    )


def _as_dtype(dtype: Any) -> np.dtype:
    try:
        return native(np.dtype(foreign.numpy_dtype(dtype)))
    except TypeError:
        raise ArgumentTypeError(f"dtype={dtype!r} is not a NumPy dtype") from None


def plan_reduction(group: Group, calls: list[Call], digest: int) -> Plan:
    own, options = calls[group.rank], dict(calls[group.rank].options)
    require_equal("shape", (call.x.shape for call in calls))
    source = arrays.common_dtype([call.x for call in calls])
    if source is None:
        raise MismatchError("the ranks differ in dtype")
    device = common_device(calls)
    collective = "exclusive_scan" if options.get("exclusive") else own.name
    root, axis, pattern = options.get("root", 0), options.get("axis", 0), PATTERNS[collective]
    receivers = [rank for rank in range(group.size) if pattern.wants(rank, group.size, root, group.size)]

    def task_and_shape(shape: tuple[int, ...]) -> tuple[Task, tuple[int, ...] | None]:
        lengths, result = [prod(shape)], shape
        if collective == "reduce_scatter":
            rows = split_evenly(shape[axis], group.size)
            lengths = [count * prod(shape[:axis] + shape[axis + 1 :]) for count in rows]
            result = (*shape[:axis], rows[group.rank], *shape[axis + 1 :])
        task = Task.of(collective, lengths)._replace(root=root, algorithm=options["algorithm"], device=device)
        return task, result if group.rank in receivers else None

    task, shape = task_and_shape(own.x.shape)
    if shape is not None:
        require_fit(own.out, shape)
    if options["op"] not in OPS:
        return FoldPlan(group, own, task, source, shape, digest)

    def reduction_on(rank: int) -> Reduction:
        out = calls[rank].out
        return reduction_for(OPS[options["op"]], source, options["dtype"], out.dtype if out else None)

    reduction = _common_reduction(group, receivers, reduction_on, calls)

    def plan_for(shape: tuple[int, ...]) -> ArrayPlan:
        task, result = task_and_shape(shape)
        task = task if axis else with_shared_buffers(group, task, calls, source)
        job = reduction_job(group, task, reduction, options, digest)
        dtype = arrays.canonical(reduction.result)
        return ArrayPlan(job, source, result, dtype, pattern.free_cut, axis, own.x.scalar, namespace_for(device))

    if not pattern.free_cut:
        return plan_for(own.x.shape)
    return elementwise_plan(calls, own.x.shape, source.itemsize, plan_for, copies_input(group, calls))


def _common_reduction(
    group: Group, receivers: list[int], reduction_on: Callable[[int], Reduction], calls: list[Call]
) -> Reduction:
    """An `out` can name the result type, and then it must name the same one on every rank that gets a result."""
    one_of_each = {calls[rank].out and calls[rank].out.dtype: rank for rank in receivers}
    if group.rank in receivers:
        reduction_on(group.rank)  # so that a rank with a bad `out` reports its own
    reductions = [reduction_on(rank) for rank in one_of_each.values()] or [reduction_on(0)]
    require_equal("the result type, which out decides", (reduction.result for reduction in reductions))
    return reductions[0]
