"""Moving values that are not plain buffers: lists of items, arrays of Python objects, and anything that pickles."""

from typing import Any

import numpy as np

from mpicoll.calls.description import Call, Plan, Request, as_axis, require_equal
from mpicoll.calls.refusal import failing_together
from mpicoll.errors import ArgumentTypeError, ArgumentValueError
from mpicoll.payloads.devices import namespace, on_gpu, to_host
from mpicoll.payloads.parcels import ParcelSpec, pack, unpack
from mpicoll.transport.group import Group
from mpicoll.transport.task import Matrix, Task

_LIST = "a list"


def describe_parcels(group: Group, request: Request) -> Request:
    call, x = request.call, request.x
    deals = call.name in ("scatter", "alltoall")
    if isinstance(x, np.ndarray) and call.name != "alltoallv":
        kind, items = f"an array of {x.dtype}", [x]
        if deals:
            items = np.array_split(x, group.size, as_axis(dict(call.options).get("axis", 0), x.shape))
    elif deals and isinstance(x, list):
        if len(x) != group.size:
            raise ArgumentValueError(
                f"{call.name} takes a list of one item for each of {group.size} ranks, not {len(x)}"
            )
        kind, items = _LIST, x
    elif call.name == "broadcast":
        kind, items = f"a {type(x).__name__}", [x]
    else:
        raise ArgumentTypeError(f"{call.name} cannot take a {type(x).__name__}")
    packed, sizes = pack(items)
    return request._replace(call=call._replace(x=ParcelSpec(sizes, kind)), x=packed)


def require_fillable(out: np.ndarray | None, value: Any) -> None:
    is_array = isinstance(value, np.ndarray) or on_gpu(value)
    if out is not None and not (is_array and (value.shape, value.dtype) == (out.shape, out.dtype)):
        found = f"shape {value.shape}, dtype {value.dtype}" if is_array else f"a {type(value).__name__}"
        raise ArgumentValueError(f"out has shape {out.shape}, dtype {out.dtype}, but what arrives is {found}")


def fill(out: np.ndarray | None, value: Any) -> Any:
    if out is None:
        return value
    if isinstance(value, np.ndarray) and on_gpu(out) and out.flags.c_contiguous and out.dtype == value.dtype:
        out.set(value)  # type: ignore[attr-defined]  # which needs no more GPU memory
    else:
        out[...] = namespace(out).asarray(value) if on_gpu(out) else to_host(value)
    return out


def plan_parcels(group: Group, calls: list[Call], digest: int) -> Plan:
    name, options = calls[0].name, dict(calls[0].options)
    root, has_one_sender = options.get("root", 0), name in ("broadcast", "scatter")
    specs = [calls[root].x] if has_one_sender else [call.x for call in calls]
    require_equal("the kind of value that they pass", (spec.kind for spec in specs))
    if name == "alltoall":
        task = Matrix([spec.sizes for spec in specs]).task()
    else:
        task = Task.of(name, [size for spec in specs for size in spec.sizes])
    task = task._replace(root=root, algorithm=options["algorithm"])
    job, arriving = group.job(task, digest), task.length(task.wants(group.rank, group.size))

    def finish(values: list[Any]) -> Any:
        if has_one_sender:
            return values[0]
        if not values or specs[0].kind == _LIST:
            return values or None
        return np.concatenate([np.atleast_1d(value) for value in values], options.get("axis", 0))

    def plan(packed: np.ndarray | None, out: np.ndarray | None) -> Any:
        received = np.empty(arriving, np.uint8)
        job.run(packed, received)
        with failing_together(group, calls[group.rank]):
            value = finish(unpack(received))
            require_fillable(out, value)
        return fill(out, value)

    return plan
