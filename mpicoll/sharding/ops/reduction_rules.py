"""Reductions along axes, from the op table. Each rank reduces its piece, and the rest is left pending."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from mpicoll.errors import ArgumentValueError
from mpicoll.native import digits
from mpicoll.payloads.devices import namespace, to_host
from mpicoll.reduction.axis import reduce_axis
from mpicoll.reduction.exact import exact_partial, round_digits
from mpicoll.reduction.ops import OPS, Op, find_op
from mpicoll.reduction.types import kind, reduction_for
from mpicoll.sharding.agreement import group_for
from mpicoll.sharding.layout import Layout, Shape, Spec
from mpicoll.sharding.mesh import remembered
from mpicoll.sharding.ops.elementwise import fill
from mpicoll.sharding.ops.shapes import Flip, Reshape
from mpicoll.sharding.routes import Leg, working_dtype
from mpicoll.sharding.rule import Dims, Factors, Place, Rule, Step

_NEVER = np.iinfo(np.intp).max


@lru_cache(maxsize=256)
def identity(op: str, dtype: np.dtype) -> Any:
    """The value that changes nothing when it is combined, which a rank with no elements contributes."""
    value: Any = OPS[op].identity
    if kind(dtype) in "fc" and value == 0:
        value = -0.0 if kind(dtype) == "f" else complex(-0.0, -0.0)  # +0.0 would turn -0.0 into +0.0
    elif value is None and kind(dtype) in "fc":
        value = math.inf if op == "min" else -math.inf
        value = value if kind(dtype) == "f" else complex(value, value)
    elif value is None and kind(dtype) == "b":
        value = op == "min"
    elif value is None:
        limits = np.iinfo(np.int64 if kind(dtype) in "mM" else dtype)
        value = limits.max if op == "min" else limits.min + (kind(dtype) in "mM")  # the very lowest time is NaT
    return np.array(value).astype(dtype)[()]


def divided(total: Any, count: int, out: Any = None) -> Any:
    """In double precision, as NumPy's mean divides, since a count above 2**24 does not fit a `float32`."""
    return np.divide(total, np.intp(count), out=out)


def _without(items: Sequence[Any], axes: Sequence[int], keepdims: bool, filler: Any) -> tuple[Any, ...]:
    return tuple(filler if dim in axes else item for dim, item in enumerate(items) if keepdims or dim not in axes)


def _reducing(x: Spec, axes: Sequence[int], keepdims: bool) -> tuple[Dims, Dims, Shape]:
    dims = tuple(range(x.ndim))
    return dims, _without(dims, axes, keepdims, None), _without(x.shape, axes, keepdims, 1)


@dataclass(frozen=True)
class Reduce(Rule):
    op: Op
    axes: tuple[int, ...]
    keepdims: bool
    dtype: np.dtype
    follows_strides = True

    @property
    def name(self) -> str:
        return self.op.name

    @cached_property
    def _local_op(self) -> str:
        return "sum" if self.op.averages else self.op.name

    @cached_property
    def _working(self) -> np.dtype:
        return working_dtype(self.dtype)

    def _count(self, x: Any) -> int:
        return math.prod(x.shape[axis] for axis in self.axes)

    def factors(self, x: Spec) -> Factors:
        op, (dims, kept, shape) = self.op, _reducing(x, self.axes, self.keepdims)
        if op.identity is None and not self._count(x):
            raise ArgumentValueError(f"zero-size array to reduction operation {op.name} which has no identity")
        pending = find_op(op.combine).name  # type: ignore[union-attr]
        divisor, linear = self._count(x) if op.averages else 1, () if op.before else (0,)
        return Factors([dims], kept, shape, self.dtype, pending, divisor, linear, linear_in=pending, order=dims)

    def kernel(self, place: Place, *pieces: Any) -> Any:
        x, op = pieces[0], self.op
        if not x.size and op.identity is None:
            return namespace(x).full(place.shape, identity(op.name, place.dtype), place.dtype)
        total = reduce_axis(x, self._local_op, self.axes, keepdims=self.keepdims, dtype=self._working)
        if op.averages and not place.pending:
            total = divided(total, self._count(place.step.inputs[0]), total if total.ndim else None)
        return total if total.dtype == place.dtype else total.astype(place.dtype)

    def derivative(self, position: int, grad: Any, result: Any, *inputs: Any) -> Any:
        x, name = inputs[0], self.op.name
        kept = Reshape(_without(x.shape, self.axes, True, 1))
        grad = kept(grad)
        if name in ("sum", "mean"):
            return fill(x, grad / self._count(x) if name == "mean" else grad)
        if name == "sum_sqr":
            return 2 * grad * x
        if name == "prod":  # the product of the others, found without dividing by zero
            zeros, nonzero = (x == 0).sum(self.axes, keepdims=True), np.where(x == 0, 1, x)
            return np.where(zeros == (x == 0), grad * nonzero.prod(self.axes, keepdims=True) / nonzero, 0)
        chosen = x == kept(result)
        return np.where(chosen, grad / np.maximum(chosen.sum(self.axes, keepdims=True), 1).astype(grad.dtype), 0)


@dataclass(frozen=True)
class ExactReduce(Reduce):
    """A correctly rounded sum. Its parts are long integers, which the ranks add up at once."""

    def is_short(self, x: Any) -> bool:
        """Whether the values take less room than their sum's digits, so that they are what is brought together."""
        return self._count(x) * x.dtype.itemsize <= digits.LENGTH * 8

    def factors(self, x: Spec) -> Factors:
        found = super().factors(x)
        dims = _without(found.inputs[0], self.axes, True, None) if self.is_short(x) else found.inputs[0]
        return replace(found, inputs=[dims], reduce="", linear=(), order=tuple(dim for dim in dims if dim is not None))

    def exchanges(self, step: Step) -> Sequence[Leg]:
        x, output = step.inputs[0], step.output
        if x.layout is None or not (axes := tuple(axis for dim in self.axes for axis in x.layout.axes[dim])):
            return ()
        shape = (*output.shape, digits.LENGTH * (2 if self.dtype.kind == "c" else 1))
        cuts, bounds = (*output.layout.axes, ()), (*output.layout.bounds, None)
        parts = Spec(shape, Layout(x.layout.mesh, cuts, dict.fromkeys(axes, "sum"), bounds=bounds), np.int64)
        return (Leg("allreduce", parts, parts.finished(), parts.layout.pending),)

    def kernel(self, place: Place, *pieces: Any) -> Any:
        x, whole = pieces[0], place.step.inputs[0]
        if not (legs := self.exchanges(place.step)):
            return reduce_axis(x, self.op.name, self.axes, keepdims=self.keepdims, dtype=self.dtype, exact=True)
        reduction = reduction_for(self.op, x.dtype, self.dtype)
        total = group_for(legs[0])().allreduce(exact_partial(to_host(x), reduction, self.axes))
        return namespace(x).asarray(round_digits(total, reduction, self._count(whole)).reshape(place.shape))


@dataclass(frozen=True)
class FirstPlace(Rule):
    """The first index at which `x` has its extreme, which is the second input."""

    op: str
    axes: tuple[int, ...]
    keepdims: bool

    @property
    def name(self) -> str:
        return f"arg{self.op}"

    def factors(self, x: Spec, extreme: Spec) -> Factors:
        dims, kept, shape = _reducing(x, self.axes, self.keepdims)
        return Factors([dims, kept], kept, shape, np.dtype(np.intp), reduce="min", order=dims)

    def kernel(self, place: Place, *pieces: Any) -> Any:
        (x, extreme), xp = pieces, namespace(pieces[0])
        if not x.size:
            return xp.full(place.shape, _NEVER, np.intp)
        axis = self.axes[0] if len(self.axes) == 1 else None
        rest = getattr(x, self.name)(axis=axis).reshape(place.shape)
        if not place.pending:
            return rest
        index, stride = xp.zeros_like(rest), 1
        for dim in reversed(self.axes):
            index = index + (rest % x.shape[dim] + place.inputs[0][dim].start) * stride
            rest, stride = rest // x.shape[dim], stride * place.step.inputs[0].shape[dim]
        own = getattr(x, self.op)(axis=axis).reshape(place.shape)
        return xp.where((own == extreme) | (own != own), index, _NEVER)


@dataclass(frozen=True)
class Accumulate(Rule):
    """A running reduction. Ranks exchange only their totals."""

    op: Op
    axis: int
    dtype: np.dtype
    follows_strides = True

    @property
    def name(self) -> str:
        return f"cum{self.op.name}"

    def factors(self, x: Spec) -> Factors:
        dims = tuple(range(x.ndim))
        return Factors([dims], dims, x.shape, self.dtype)

    def exchanges(self, step: Step) -> Sequence[Leg]:
        return _totals_exchange(step.output, self.axis)

    def kernel(self, place: Place, *pieces: Any) -> Any:
        x, xp, axis, combine = pieces[0], namespace(pieces[0]), self.axis, self.op.combine
        # CuPy has cumsum and cumprod, but its ufuncs cannot accumulate.
        accumulate = getattr(xp, self.name) if self.op.is_arithmetic else combine.accumulate
        running = accumulate(x, axis, None if self.dtype.kind in "mM" else self.dtype)
        for leg in self.exchanges(place.step):
            before, group = (slice(None),) * axis, group_for(leg)()
            total = xp.full(_without(x.shape, (axis,), True, 1), identity(self.op.name, self.dtype), self.dtype)
            if x.shape[axis]:
                total[...] = running[(*before, slice(-1, None))]
            earlier = group.allgather(total, axis=axis)[(*before, slice(group.rank))]
            if group.rank and running.size:
                carry = reduce_axis(earlier, self.op.name, axis, keepdims=True, dtype=self.dtype)
                combine(carry, running, out=running)
        return running

    def derivative(self, position: int, grad: Any, result: Any, *inputs: Any) -> Any:
        if self.op.name != "sum":
            return super().derivative(position, grad, result, *inputs)
        return Flip((self.axis,))(self(Flip((self.axis,))(grad)))


@remembered
def _totals_exchange(output: Spec, axis: int) -> tuple[Leg, ...]:
    layout = output.layout
    if layout is None or not layout.axes[axis]:
        return ()
    shape = _without(output.shape, (axis,), True, layout.mesh.count(layout.axes[axis]))
    bounds = _without(layout.bounds, (axis,), True, None)
    totals, gathered = (
        Spec(shape, Layout(layout.mesh, axes, bounds=bounds), output.dtype)
        for axes in (layout.axes, _without(layout.axes, (axis,), True, ()))
    )
    return (Leg("allgather", totals, gathered, layout.axes[axis], axis),)
