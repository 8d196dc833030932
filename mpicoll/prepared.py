"""`prepare`: a call that is checked and resolved once, and then run on buffers like its example."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mpicoll.calls import replay
from mpicoll.calls.composite import describe_any
from mpicoll.calls.description import Request
from mpicoll.calls.movement import describe_movement
from mpicoll.calls.reductions import describe_reduction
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
    prepared = _Prepared(comm, name)
    plan = comm._session.perform(prepared.describe_example, getattr(Communicator, name), args, kwargs)[0]
    compiled, call, key = comm._replay, prepared.call, prepared.key

    def step(x: Any = None, out: Any = None, weight: Any = None) -> Any:
        # Only arguments that were accepted before are known under the key.
        if weight is None:
            result = compiled(x, out, name, key)
            if result is not NotImplemented:
                return result
        return call(x, out, weight)

    step.__code__ = step.__code__.replace(co_name=name)  # which error messages name
    vars(step).update(workspace_bytes=workspace_of(plan, prepared.example), __self__=comm)
    return step


class _Recorder:
    """Takes a communicator's place in one of its methods, to learn what the method makes of its arguments."""

    _replay = staticmethod(replay.never)

    def _call(self, describe: Callable[..., Request], x: Any, out: Any, *options: Any) -> None:
        self.recorded = describe, x, out, options


class _Prepared:
    def __init__(self, comm: Communicator, name: str) -> None:
        self._comm, self._name, self.key = comm, name, replay.Key()
        self._known: dict[tuple[Any, ...], Request] = {}

    def describe_example(self, group: Group, method: Callable[..., Any], args: Any, kwargs: Any) -> Request:
        recorder = _Recorder()
        method(recorder, *args, **kwargs)
        self._describe, x, out, options = recorder.recorded
        self._options = tuple(tuple(option) if isinstance(option, list) else option for option in options)
        x, out, library = replay.viewed(x, out, options[0])
        request = self._request(group, x, out, library, self._options)
        self.example = request.call
        return Request(request.call._replace(rehearsal=True), request.planner)

    def call(self, x: Any, out: Any, weight: Any) -> Any:
        key = (self._name, self.key) if weight is None else (self._name, weight, self.key)
        return replay.call(self._comm._session, self._comm._replay, partial(self._describe_step, weight), x, out, *key)

    def _request(self, group: Group, x: Any, out: Any, library: str | None, options: tuple[Any, ...]) -> Request:
        if self._describe in (describe_reduction, describe_movement):
            return describe_any(group, x, out, self._describe, options, library)
        if x is not None or out is not None:
            raise ArgumentTypeError(f"{options[0]} takes no array")
        return self._describe(group, x, out, *options)

    def _describe_step(self, weight: Any, group: Group, x: Any, out: Any, library: str | None) -> Request:
        layout = None if weight is not None else _layout(x, out, library)
        if known := self._known.get(layout):  # type: ignore[arg-type]
            return Request(known.call, known.planner, x, out)
        if weight is not None and self._name not in _REDUCTIONS:
            raise ArgumentTypeError(f"{self._name} takes no weight")
        request = self._request(
            group, x, out, library, self._options if weight is None else (*self._options[:-1], weight)
        )
        if difference := _difference(self.example.x, request.call.x):
            raise ArgumentValueError(f"{self._name} was prepared for {difference}")
        if layout and request.x is x and request.out is out and len(self._known) < _MOST_LAYOUTS:
            self._known[layout] = request._replace(x=None, out=None)
        return request


def _layout(x: Any, out: Any, library: str | None) -> tuple[Any, ...] | None:
    """All that the description of a call on plain arrays depends on."""
    if type(x) is not np.ndarray or not (out is None or type(out) is np.ndarray):
        return None
    if out is None:
        return library, arrays.describe(x)
    return library, arrays.describe(x), arrays.describe(out), out.strides, out.flags.writeable, arrays.overlap(x, out)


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
