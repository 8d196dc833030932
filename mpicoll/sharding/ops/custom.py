"""Rules for users' own functions."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mpicoll.errors import ArgumentValueError
from mpicoll.payloads.devices import namespace
from mpicoll.reduction.ops import OPS
from mpicoll.sharding.layout import Spec
from mpicoll.sharding.ops.products import einsum_rule
from mpicoll.sharding.ops.reduction_rules import identity
from mpicoll.sharding.rule import FUNCTIONS, Factors, Operand, Place, Rule, as_array


@dataclass(frozen=True)
class Custom(Rule):
    function: Callable[..., Any]
    subscripts: str
    whole: str
    reduce: str | None
    linear: bool
    dtype: Any
    slopes: Callable[..., Any] | None
    options: tuple[tuple[str, Any], ...] = ()
    option_types: tuple[type, ...] = ()  # since 1 and 1.0 are equal, but can give different results

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "custom")

    def factors(self, *inputs: Spec) -> Factors:
        rule = einsum_rule(self.subscripts, tuple(spec.ndim for spec in inputs))
        found = rule.factors(*inputs)
        whole = {*self.whole, *(() if self.reduce else found.reduced)}
        dims = [tuple(None if name in whole else name for name in names) for names in (*found.inputs, found.output)]
        dtype = self.dtype
        if dtype is None:
            # Dimensions that stay whole keep their length, as the function may count on it.
            shapes = [
                [1 if name else n for name, n in zip(d, x.shape, strict=True)]
                for d, x in zip(dims, inputs, strict=False)
            ]
            with np.errstate(all="ignore"):
                ones = (np.ones(shape, spec.dtype) for shape, spec in zip(shapes, inputs, strict=True))
                dtype = np.asarray(self.function(*ones, **dict(self.options))).dtype
        linear = tuple(range(len(inputs))) if self.linear and self.reduce in (None, "sum") else ()
        return Factors(dims[:-1], dims[-1], found.shape, np.dtype(dtype), self.reduce or "sum", linear=linear)

    def kernel(self, place: Place, *pieces: Any) -> Any:
        xp = namespace(pieces[0])
        if 0 in place.shape or (place.pending and not all(piece.size for piece in pieces)):
            return xp.full(
                place.shape, identity(place.step.output.layout.op, place.dtype) if place.pending else 0, place.dtype
            )
        result = xp.array(self.function(*pieces, **dict(self.options)), place.dtype)
        if result.shape != place.shape:
            raise ArgumentValueError(
                f"{self.name} returned shape {result.shape}, but {self.subscripts} needs {place.shape}"
            )
        return result

    def derivative(self, position: int, grad: Any, result: Any, *inputs: Any) -> Any:
        if self.slopes is None:
            return super().derivative(position, grad, result, *inputs)
        grads = self.slopes(grad, result, *inputs, **dict(self.options))
        return grads[position] if isinstance(grads, Sequence) else grads


def register_rule(
    function: Callable[..., Any],
    subscripts: str,
    *,
    whole: str = "",
    reduce: str | None = None,
    linear: bool = False,
    dtype: DTypeLike | None = None,
    derivative: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """`function`, made to work on sharded arrays by running it on their pieces. A NumPy function works from then on.

    `subscripts` names its dimensions as `np.einsum` does. The letters in `whole` are never cut. Nor are those that the
    result lacks, unless `reduce` names the op that combines the pieces' results. `linear` says that it is linear in all
    its arrays together. `derivative(grad, result, *inputs)` returns one gradient for each input.
    """
    reductions = [name for name, op in OPS.items() if not (op.before or op.averages)]
    if reduce is not None and reduce not in reductions:
        raise ArgumentValueError(f"reduce must be one of {', '.join(reductions)}, not {reduce!r}")
    if "->" not in subscripts or not set(whole) <= set(subscripts):
        raise ArgumentValueError(
            f"subscripts must be like 'ij,j->i' and have the letters {whole!r}, not {subscripts!r}"
        )
    rule = Custom(function, subscripts, whole, reduce, linear, dtype, derivative)

    @functools.wraps(function)
    def sharded(*arrays: Any, **options: Any) -> Any:
        if not any(isinstance(array, Operand) for array in arrays):
            return function(*arrays, **options)
        chosen = replace(rule, options=tuple(options.items()), option_types=tuple(map(type, options.values())))
        return chosen(*map(as_array, arrays))

    FUNCTIONS[function] = sharded
    return sharded
