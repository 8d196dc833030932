"""Calls on values that are more than one array: trees, lists of items, `Ragged` and `SparseRows`.

Such a call agrees on its whole description first. It then makes inner calls on plain arrays, so it has every op,
algorithm and device that they have.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from mpicoll.calls.description import Call, Plan, Request, as_integer, require_equal
from mpicoll.calls.inner import Operand, has_one_sender, on_own_arrays, receives, sends
from mpicoll.calls.movement import describe_movement, plan_movement
from mpicoll.calls.parcel_plan import describe_parcels, plan_parcels
from mpicoll.calls.reductions import describe_reduction
from mpicoll.calls.structured_plan import plan_structured
from mpicoll.calls.tree_plan import plan_tree
from mpicoll.errors import ArgumentTypeError, ArgumentValueError
from mpicoll.payloads import arrays, foreign, trees
from mpicoll.payloads.arrays import ArraySpec
from mpicoll.payloads.parcels import ParcelSpec
from mpicoll.payloads.structured import Structured, StructuredSpec
from mpicoll.transport.group import Group

_ANY_ARRAY = np.empty((0,) * 32, np.float32)  # has every axis, and takes every option


def describe_any(
    group: Group,
    x: Any,
    out: Any,
    describe: Callable[..., Request],
    options: tuple[Any, ...],
    library: str | None = None,
) -> Request:
    """`describe(group, x, out, *options)`, for any value. `library` is that of the array of which `x` is a view."""
    name = options[0]
    if name == "alltoallv" or not (_is_composite(x) or _is_composite(out)):
        request = describe(group, x, out, *on_own_arrays(describe, options, library))
        if library and has_one_sender(request.call) and sends(request.call, group.rank):
            return request._replace(call=request.call._replace(detail=library, planner=plan_composite))
        return request

    try:
        call, is_sender, is_receiver = _remembered_role(group, describe, *options)
    except TypeError:  # an option cannot be hashed, or is about to be refused again
        call, is_sender, is_receiver = _role(group, describe, *options)
    x, out = x if is_sender else None, out if is_receiver else None
    if not (_is_composite(x) or _is_composite(out)):
        return describe_any(group, x, out, describe, options, library)
    spec: Any = None
    leaves = None
    is_parcel = describe is describe_movement and is_sender and _goes_as_parcel(name, x)
    if isinstance(x, Structured) and not is_parcel:
        spec = x._describe(reduced=describe is describe_reduction)
    elif is_sender and not is_parcel:
        if not trees.is_tree(x):
            raise ArgumentTypeError(f"out is a {type(out).__name__}, but x is a {type(x).__name__}")
        leaves = trees.flatten(x, reduced=describe is describe_reduction)
        spec = leaves.spec
    out_spec, output = _describe_output(out, leaves)
    detail = trees.blueprint(leaves) if leaves and has_one_sender(call) else None
    call = Call(name, call.options, spec, out_spec, "none", detail, plan_composite)
    if is_parcel:
        return describe_parcels(group, Request(call, plan_composite, x, output))
    return Request(call, plan_composite, Operand(leaves or x, options) if spec else None, output)


def _role(group: Group, describe: Callable[..., Request], *options: Any) -> tuple[Call, bool, bool]:
    """A call with these options, checked, and whether this rank sends and receives in it."""
    call = describe(group, _ANY_ARRAY, None, *options).call
    if call.name == "reduce_scatter":  # each leaf counts a negative axis from its own end
        call = call._replace(options=tuple((dict(call.options) | {"axis": as_integer("axis", options[4])}).items()))
    return call, sends(call, group.rank), receives(call, group.rank)


_remembered_role = lru_cache(maxsize=32, typed=True)(_role)


def _is_composite(value: Any) -> bool:
    return isinstance(value, Structured) or trees.is_tree(value)


def _goes_as_parcel(name: str, x: Any) -> bool:
    if name == "broadcast":
        return not (trees.is_tree(x) and trees.holds_only_buffers(x))
    return name in ("scatter", "alltoall") and isinstance(x, list | Structured)


def _describe_output(out: Any, x: trees.Leaves | None) -> tuple[Any, Any]:
    if out is None:
        return None, None
    if isinstance(out, Structured):
        return out._describe(reduced=False), out
    if not trees.is_tree(out):
        array = arrays.as_output(out)
        return arrays.describe(array), array  # type: ignore[arg-type]
    leaves = trees.flatten(out, written=True, taken=x)
    return leaves.spec, leaves


def plan_composite(group: Group, calls: list[Call], digest: int) -> Plan:
    """All ranks plan here if one rank asks them to, whatever the others passed."""
    senders = [calls[calls[0].option("root")]] if has_one_sender(calls[0]) else calls
    require_equal("the kind of value that they pass", (type(call.x) for call in senders))
    sent = senders[0].x
    if isinstance(sent, ParcelSpec):
        return plan_parcels(group, calls, digest)
    for out in {call.out for call in calls} - {None}:
        if type(out) is not type(sent):
            raise ArgumentValueError(f"out has {out}, but the result is of the kind of x, which has {sent}")
    if isinstance(sent, ArraySpec):
        return _making(senders[0].detail, plan_movement(group, calls, digest), calls[group.rank])
    return (plan_structured if isinstance(sent, StructuredSpec) else plan_tree)(group, calls, digest)


def _making(library: Any, plan: Plan, own: Call) -> Plan:
    """A receiver that passes nothing gets an array of the sender's kind."""
    if own.out or own.x:
        return plan
    foreign.maker(library)  # which fails now if the library is missing

    def making(x: None, out: None) -> Any:
        return foreign.from_numpy(plan(x, out), library)

    return making
