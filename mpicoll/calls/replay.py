"""Decides which calls may next time be run by the compiled `replay`, with no Python in between."""

from collections.abc import Callable
from types import NoneType
from typing import Any

import numpy as np

from mpicoll.algorithms.choice import Tree
from mpicoll.calls.array_plan import ArrayPlan
from mpicoll.calls.composite import describe_any
from mpicoll.calls.description import Plan, Request
from mpicoll.calls.session import Session
from mpicoll.payloads import foreign
from mpicoll.transport.group import Group
from mpicoll.transport.node import DIRECT_SCALARS


class Key:
    """Stands for all the options of one prepared call, which describes itself."""


_SCALAR = object()  # an extra option, which tells a scalar from a 0-d array
_SCALAR_TYPES = frozenset({bool, int, float, complex, *(np.dtype(code).type for code in "?bhilqBHILQefdFD")})
# Replay knows an option by its identity, so its value must not be able to change.
_IMMUTABLE = (NoneType, str, int, tuple, type, np.integer, np.dtype, np.ufunc, Tree, Key)
_PLAIN = frozenset({np.ndarray, NoneType, dict, list, tuple})


def never(*arguments: Any) -> Any:
    """Stands in for `replay` where there is no node engine."""
    return NotImplemented


def call(
    session: Session, replay: Callable[..., Any], describe: Callable[..., Request], x: Any, out: Any, *options: Any
) -> Any:
    """Make a call that `replay(x, out, *options)` has passed up."""
    if out is None and type(x) in _SCALAR_TYPES:
        direct = type(x) in DIRECT_SCALARS
        result = NotImplemented if direct else replay(np.array(x), None, _SCALAR, *options)
        if result is not NotImplemented:
            return result if result is None or result.ndim else result[()]
        result, plan = session.perform(_describe, x, None, describe, options, None)
        if isinstance(result, np.ndarray) and result.ndim == 0:  # root's, which a replay would turn into a scalar
            return result
        if direct:
            _remember(session, plan, x, None, *options)
        else:
            _remember(session, plan, np.array(x), None, _SCALAR, *options)
        return result
    view, target, library = x, out, None
    if type(x) not in _PLAIN or type(out) not in _PLAIN:
        try:
            view, target, library = viewed(x, out, options[0])
        except Exception as problem:
            session.perform(_raise, problem)
    if view is x and target is out:
        result, plan = session.perform(_describe, x, out, describe, options, None)
        if not getattr(plan, "scalar", False):
            _remember(session, plan, x, out, *options)
        return out if isinstance(out, np.ndarray) and result is not None else result  # a subclass was seen as plain
    result = replay(view, target, library, *options)
    if result is NotImplemented:
        result, plan = session.perform(_describe, view, target, describe, options, library)
        if not getattr(plan, "scalar", False):
            _remember(session, plan, view, target, library, *options)
    return out if result is target else foreign.from_numpy(result, library)


def viewed(x: Any, out: Any, name: str) -> tuple[Any, Any, str | None]:
    """The arguments, with other libraries' arrays seen as NumPy's, and the library of `x`."""
    view, library = foreign.unwrap_to_send(x) if name == "broadcast" else foreign.unwrap(x)
    return view, None if out is None else foreign.unwrap(out, written=True)[0], library


def _describe(group: Group, x: Any, out: Any, describe: Any, options: tuple[Any, ...], library: str | None) -> Request:
    if isinstance(options[-1], Key):
        return describe(group, x, out, library)
    return describe_any(group, x, out, describe, options, library)


def _raise(group: Group, problem: Exception) -> Request:
    raise problem


def _remember(session: Session, plan: Plan, x: Any, out: Any, *options: Any) -> None:
    node = session.group.local
    array = np.array(x) if out is None and type(x) in DIRECT_SCALARS else x
    if not (node and isinstance(plan, ArrayPlan) and {type(array), type(out)} <= {np.ndarray, NoneType}):
        return
    fixed = all(option is _SCALAR or isinstance(option, _IMMUTABLE) for option in options)
    if fixed and (job := plan.replayable(array, out)):
        node.remember(job.record, job, x, out, *options)
