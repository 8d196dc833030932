"""Decides which calls may next time be run by the compiled `replay`, with no Python in between."""

from collections.abc import Callable
from types import NoneType
from typing import Any

import numpy as np

from mpicoll.algorithms.choice import Tree
from mpicoll.calls.array_plan import ArrayPlan
from mpicoll.calls.description import Plan, Request
from mpicoll.calls.session import Session

_SCALAR = object()  # an extra option, which tells a scalar from a 0-d array
_SCALAR_TYPES = frozenset({bool, int, float, complex, *(np.dtype(code).type for code in "?bhilqBHILQefdFD")})
# Replay knows an option by its identity, so its value must not be able to change.
_IMMUTABLE = (NoneType, str, int, tuple, type, np.integer, np.dtype, np.ufunc, Tree)


def never(*arguments: Any) -> Any:
    """Stands in for `replay` where there is no node engine."""
    return NotImplemented


def call(
    session: Session, replay: Callable[..., Any], describe: Callable[..., Request], x: Any, out: Any, *options: Any
) -> Any:
    """Make a call that `replay(x, out, *options)` has passed up."""
    scalar = out is None and type(x) in _SCALAR_TYPES
    if scalar:
        result = replay(np.array(x), None, _SCALAR, *options)
        if result is not NotImplemented:
            return result if result is None or result.ndim else result[()]
    result, plan = session.perform(describe, x, out, *options)
    if scalar:
        _remember(session, plan, np.array(x), None, _SCALAR, *options)
    elif not getattr(plan, "scalar", False):
        _remember(session, plan, x, out, *options)
    return result


def _remember(session: Session, plan: Plan, x: Any, out: Any, *options: Any) -> None:
    node = session.group.local
    if not (node and isinstance(plan, ArrayPlan) and {type(x), type(out)} <= {np.ndarray, NoneType}):
        return
    if all(option is _SCALAR or isinstance(option, _IMMUTABLE) for option in options) and (
        job := plan.replayable(x, out)
    ):
        node.remember(job.record, job, x, out, *options)
