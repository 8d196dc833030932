"""`prepare`: a call that is checked and resolved once, and then run on buffers like its example."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mpicoll.calls import replay
from mpicoll.calls.composite import describe_any
from mpicoll.calls.description import Call, Request
from mpicoll.calls.movement import describe_movement, plan_movement
from mpicoll.calls.reductions import describe_reduction, plan_reduction
from mpicoll.calls.weights import with_weight
from mpicoll.calls.workspace import workspace_of
from mpicoll.communicator import Communicator
from mpicoll.errors import ArgumentTypeError, ArgumentValueError
from mpicoll.payloads import arrays
from mpicoll.payloads.arrays import ArraySpec
from mpicoll.payloads.parcels import ParcelSpec
from mpicoll.payloads.trees import TreeSpec
from mpicoll.reduction.axis import prepare_reduce_axis, reduce_axis
from mpicoll.reduction.types import native
from mpicoll.transport.group import Group

_REDUCTIONS = ("allreduce", "reduce", "reduce_scatter", "scan")
_COLLECTIVES = (*_REDUCTIONS, "broadcast", "allgather", "gather", "scatter", "alltoall", "alltoallv", "barrier")
_PLANNERS: dict[Any, Any] = {describe_reduction: plan_reduction, describe_movement: plan_movement}
_MOST_LAYOUTS = 64


def prepare(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`step(x, out=None, weight=None)`, which is `function` with these options, for an `x` like the one given here.

    `function` is a communicator's collective, and then this is collective too, or it is `reduce_axis`. No data moves,
    and no buffer is kept. `step.workspace_bytes` is the scratch memory that a step uses on this rank.
    """
    if function is reduce_axis:
        return prepare_reduce_axis(*args, **kwargs)
    comm, name = getattr(function, "__self__", None), getattr(function, "__name__", None)
    if not (isinstance(comm, Communicator) and name in _COLLECTIVES):
        raise ArgumentTypeError(f"prepare takes a collective, such as comm.allreduce, or reduce_axis, not {function!r}")
    prepared = _Prepared(name)
    plan = comm._session.perform(prepared.describe_example, getattr(Communicator, name), args, kwargs)[0]
    compiled, session, key, describe = comm._replay, comm._session, replay.Key(), prepared.describe_step
    describe_unweighted = partial(describe, None)

    def step(x: Any = None, out: Any = None, weight: Any = None) -> Any:
        if weight is not None:
            return replay.call(session, compiled, partial(describe, weight), x, out, name, weight, key)
        result = compiled(x, out, name, key)  # under which only arguments that were accepted before are known
        if result is NotImplemented:
            return replay.call(session, compiled, describe_unweighted, x, out, name, key)
        return result

    step.__code__ = step.__code__.replace(co_name=name)  # which error messages name
    vars(step).update(workspace_bytes=workspace_of(plan, prepared.example), __self__=comm)
    return step


class _Recorder:
    """Takes a communicator's place in one of its methods, to learn what the method makes of its arguments."""

    _replay = staticmethod(replay.never)

    def _call(self, describe: Callable[..., Request], x: Any, out: Any, *options: Any) -> None:
        self.recorded = describe, x, out, options


class _Prepared:
    def __init__(self, name: str) -> None:
        self._name = name
        self._accepted: Any = None
        self._known: dict[Any, Call] = {}

    def describe_example(self, group: Group, method: Callable[..., Any], args: Any, kwargs: Any) -> Request:
        recorder = _Recorder()
        method(recorder, *args, **kwargs)
        self._describe, x, out, options = recorder.recorded
        self._options = tuple(tuple(option) if isinstance(option, list) else option for option in options)
        x, out, library = replay.viewed(x, out, options[0])
        request = self._request(group, x, out, library, self._options)
        self.example = request.call
        return Request(request.call._replace(rehearsal=True), request.planner)

    def _request(self, group: Group, x: Any, out: Any, library: str | None, options: tuple[Any, ...]) -> Request:
        if self._describe in _PLANNERS:
            return describe_any(group, x, out, self._describe, options, library)
        if x is not None or out is not None:
            raise ArgumentTypeError(f"{options[0]} takes no array")
        return self._describe(group, x, out, *options)

    def describe_step(self, weight: Any, group: Group, x: Any, out: Any, library: str | None) -> Request:
        options = self._options
        if weight is not None:
            if self._name not in _REDUCTIONS:
                raise ArgumentTypeError(f"{self._name} takes no weight")
            options = (*options[:-1], weight)
        elif self._name in _REDUCTIONS:
            weight = options[-1]
        layout = type(x) is np.ndarray and _layout(x, out, library, weight is None)
        if layout in self._known:
            request = Request(self._known[layout], _PLANNERS[self._describe], x, out)
            return request if weight is None else with_weight(request, weight)
        request = self._request(group, x, out, library, options)
        if request.call.x is not self._accepted:
            if difference := _difference(self.example.x, request.call.x):
                raise ArgumentValueError(f"{self._name} was prepared for {difference}")
            self._accepted = request.call.x
        is_plain = layout and request.out is out and (request.x if weight is None else request.x[0]) is x
        if is_plain and len(self._known) < _MOST_LAYOUTS:
            self._known[layout] = request.call
        return request


def _layout(x: np.ndarray, out: Any, *rest: Any) -> tuple[Any, ...] | None:
    """All that the description of a call on plain arrays depends on."""
    if out is None:
        return arrays.describe(x), rest
    if type(out) is not np.ndarray:
        return None
    return arrays.describe(x), arrays.describe(out), out.strides, out.flags.writeable, arrays.overlap(x, out), rest


def _difference(example: Any, given: Any) -> str | None:
    """A rank that only receives may pass an array or not."""
    if example is None or given is None or example is given:
        return None
    if isinstance(example, TreeSpec) and isinstance(given, TreeSpec):
        if difference := example.difference(given, "the example", "x"):
            return f"another structure: {difference}"
        differences = zip(example.names, map(_difference, example.leaves, given.leaves), strict=True)
        return next((f"{difference}, at leaf {name}" for name, difference in differences if difference), None)
    if isinstance(example, ArraySpec) and isinstance(given, ArraySpec):
        same = (example.shape, native(example.dtype)) == (given.shape, native(given.dtype))
    elif isinstance(example, ParcelSpec) and isinstance(given, ParcelSpec):
        same = example.kind == given.kind
    else:
        same = example == given
    return None if same else f"{example}, but got {given}"
