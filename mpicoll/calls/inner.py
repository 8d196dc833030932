"""What the plans of composite calls share: who takes part how, and the options of their inner calls."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mpicoll.calls.description import Call
from mpicoll.calls.movement import describe_movement
from mpicoll.calls.reductions import describe_reduction
from mpicoll.payloads import foreign
from mpicoll.reduction.ops import Op, find_op

Options = tuple[Any, ...]  # the arguments of `describe_reduction` or `describe_movement`, from `name` on
_OP, _MOVEMENT_AXIS, _REDUCTION_AXIS = 2, 3, 4


class Operand(NamedTuple):
    """A composite plan's input. The options hold what a `Call` cannot: a function op, and this rank's weight."""

    value: Any
    options: Options


def is_reduction(call: Call) -> bool:
    return "op" in dict(call.options)


def has_one_sender(call: Call) -> bool:
    return call.name in ("broadcast", "scatter")


def sends(call: Call, rank: int) -> bool:
    return not has_one_sender(call) or call.option("root") == rank


def receives(call: Call, rank: int) -> bool:
    if call.name in ("reduce", "gather"):
        return call.option("root") == rank
    return not (call.name == "scan" and rank == 0 and call.option("exclusive"))


def like(call: Call, x: Operand | None, axis: int | None = None) -> tuple[Callable[..., Any], Options]:
    """The describer and options of an inner call like this one, along another axis if one is given."""
    given = dict(call.options)
    if x is not None and "op" in given:
        describe, options, place = describe_reduction, x.options, _REDUCTION_AXIS
    else:
        options = call.name, given["algorithm"], given.get("root"), given.get("axis")
        describe, place = describe_movement, _MOVEMENT_AXIS  # type: ignore[assignment]
    return describe, options if axis is None or "axis" not in given else _with(options, place, axis)


def op_of(x: Operand) -> Any:
    return find_op(x.options[_OP])


def on_own_arrays(describe: Callable[..., Any], options: Options, library: str | None) -> Options:
    """A user's function is given arrays of the kind that the user passed."""
    if not library or describe is not describe_reduction or isinstance(find_op(options[_OP]), Op | np.ufunc):
        return options
    return _with(options, _OP, foreign.OnOwnArrays(options[_OP], library))


def _with(options: Options, place: int, value: Any) -> Options:
    return (*options[:place], value, *options[place + 1 :])
