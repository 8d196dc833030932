"""A rank's call as the others see it, and the checks that calls fit together."""

import operator
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from mpicoll.errors import ArgumentTypeError, ArgumentValueError, MismatchError
from mpicoll.payloads.arrays import ArraySpec

if TYPE_CHECKING:
    from mpicoll.transport.group import Group

Plan = Callable[[Any, Any], Any]
"""Runs a call on this rank's input and output. It does all that can fail before its first job, which agrees."""


class Finished(BaseException):
    """Carries an error that a plan met after its last job, when the ranks are still in step."""


class Call(NamedTuple):
    """Hashable, and sent by pickle."""

    name: str
    options: tuple[tuple[str, Any], ...] = ()  # these must be equal on all ranks; the rest is for the planner to judge
    x: Any = None  # a spec
    out: Any = None
    overlap: str = "none"
    detail: Hashable = None
    planner: Callable[..., Plan] | None = None  # one that all ranks must use, whatever their own requests say
    rehearsal: bool = False  # whether the call is only to be planned, with its plan for a result

    def option(self, name: str) -> Any:
        return dict(self.options)[name]

    def __str__(self) -> str:
        options = [f"{name}={value!r}" for name, value in self.options if value is not None and value is not False]
        out = [f"out: {self.out}"] if self.out else []
        arguments = ", ".join([*([str(self.x)] if self.x else []), *options, *out])
        return f"prepare({self.name}, {arguments})" if self.rehearsal else f"{self.name}({arguments})"


class Request(NamedTuple):
    """A call, with what stays on this rank."""

    call: Call
    planner: Callable[["Group", list[Call], int], Plan]  # from all ranks' calls and their digest
    x: Any = None
    out: Any = None


def require_equal(what: str, values: Iterable[Any]) -> None:
    if len(set(values)) > 1:
        raise MismatchError(f"the ranks differ in {what}")


def require_same_options(calls: list[Call]) -> None:
    require_equal("which call they make", ((call.name, call.rehearsal) for call in calls))
    for position, (name, _) in enumerate(calls[0].options):
        require_equal(name, (call.options[position] for call in calls))


def require_fit(out: ArraySpec | None, shape: tuple[int, ...]) -> None:
    if out is not None and (not isinstance(out, ArraySpec) or out.shape != shape):
        raise ArgumentValueError(f"out has {out}, but the result has shape {shape}")


def as_integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{name} must be an integer, not {value!r}") from None


def as_rank(name: str, value: Any, size: int) -> int:
    rank = as_integer(name, value)
    if not 0 <= rank < size:
        raise ArgumentValueError(f"{name}={rank} is not a rank of this communicator, whose ranks are 0 to {size - 1}")
    return rank


def as_axis(axis: int, shape: tuple[int, ...]) -> int:
    if not -len(shape) <= axis < len(shape):
        raise ArgumentValueError(f"axis={axis} is out of range for shape {shape}")
    return axis % len(shape)
