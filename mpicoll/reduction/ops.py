"""The op table. Every kernel, on every device, is made from these rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mpicoll.errors import ArgumentTypeError, ArgumentValueError

Fold = Callable[[Any, Any], Any]


class Op(NamedTuple):
    name: str
    combine: np.ufunc
    before: np.ufunc | None = None  # applied to each input
    averages: bool = False  # whether the total is divided by the number of inputs

    @property
    def identity(self) -> Any:
        """The result of reducing nothing, or None if there is none."""
        return self.combine.identity

    @property
    def is_arithmetic(self) -> bool:
        """Whether combining can round or overflow, so that it needs a wide accumulator."""
        return self.combine in (np.add, np.multiply)


OPS = {
    op.name: op
    for op in (
        Op("sum", np.add),
        Op("mean", np.add, averages=True),
        Op("sum_sqr", np.add, before=np.square),
        Op("prod", np.multiply),
        Op("min", np.minimum),
        Op("max", np.maximum),
        Op("any", np.logical_or),
        Op("all", np.logical_and),
        Op("bitwise_and", np.bitwise_and),
        Op("bitwise_or", np.bitwise_or),
        Op("bitwise_xor", np.bitwise_xor),
    )
}

_ALIASES: dict[Any, Op] = {op.combine: op for op in OPS.values() if op.before is None and not op.averages}
# These take two arguments without error, but the second is an axis or they compare whole arrays.
_NOT_PAIRWISE = (sum, min, max, any, all, np.sum, np.mean, np.prod, np.min, np.max, np.amin, np.amax, np.any, np.all)


def find_op(op: str | Fold) -> Op | Fold:
    """The table's row for a name or a matching ufunc. Any other function of two arrays is returned as it is."""
    if isinstance(op, str):
        if op not in OPS:
            raise ArgumentValueError(f"unknown op {op!r}: use one of {', '.join(OPS)}, or a function of two arrays")
        return OPS[op]
    if type(op).__module__.startswith("mpi4py") or not callable(op):
        raise ArgumentTypeError(f"op must be a name such as 'sum', or a function of two arrays, not {op!r}")
    if op in _NOT_PAIRWISE:
        return OPS[op.__name__.replace("amin", "min").replace("amax", "max")]
    return _ALIASES.get(op, op) if isinstance(op, np.ufunc) else op
