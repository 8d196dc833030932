"""Reductions along axes, from the op table. Each rank reduces its piece, and the rest is left pending."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from mpicoll.errors import ArgumentTypeError, ArgumentValueError
from mpicoll.native import digits
from mpicoll.payloads.devices import namespace, to_host
from mpicoll.reduction.axis import reduce_axis
from mpicoll.reduction.exact import exact_partial, needs_exact_sum, round_digits
from mpicoll.reduction.ops import OPS, Op, find_op
from mpicoll.reduction.types import kind, reduction_for
from mpicoll.sharding.layout import Layout, Shape, Spec
from mpicoll.sharding.mesh import remembered
from mpicoll.sharding.ops.elementwise import astype, deliver, fill, no_rule
from mpicoll.sharding.ops.shapes import Flip, Reshape, as_axis, ravel
from mpicoll.sharding.routes import Leg, working_dtype
from mpicoll.sharding.rule import FUNCTIONS, Dims, Factors, Place, Rule, Step, as_array, implements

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

    def factors(self, x: Spec) -> Factors:
        found = super().factors(x)
        # Where the values take less room than their sum's digits, it is the values that are brought together.
        short = self._count(x) * x.dtype.itemsize <= digits.LENGTH * 8
        dims = _without(found.inputs[0], self.axes, True, None) if short else found.inputs[0]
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
        total = whole.layout.mesh.group(legs[0].axes).allreduce(exact_partial(to_host(x), reduction, self.axes))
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
            before, group = (slice(None),) * axis, leg.source.layout.mesh.group(leg.axes)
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


def as_axes_of(x: Any, axis: Any) -> tuple[int, ...]:
    if axis is None or (not x.ndim and axis in (0, -1)):
        return tuple(range(x.ndim))
    return tuple(sorted(normalize_axis_tuple(axis, x.ndim)))


@lru_cache(maxsize=1024)
def _rule(
    name: str, axes: tuple[int, ...], keepdims: bool, source: np.dtype, dtype: np.dtype | None
) -> tuple[Reduce, np.dtype]:
    """The rule, and the result's dtype. The rule's own is wider where its parts would otherwise round too early."""
    op = OPS[name]
    reduction = reduction_for(op, source, dtype)
    accumulator, result = reduction.accumulator, reduction.result
    if op.averages and kind(accumulator) in "iu":
        op = OPS["sum"]
    return Reduce(op, axes, keepdims, result if working_dtype(result) == accumulator else accumulator), result


@lru_cache(maxsize=1024)
def _plain_rule(name: str, ndim: int, axis: int | None, keepdims: bool, source: np.dtype) -> Reduce:
    """For the commonest calls, whose result has NumPy's own dtype."""
    return Reduce(OPS[name], as_axes_of(Spec((1,) * ndim), axis), keepdims, reduction_for(OPS[name], source).result)


def reduce_along(x: Any, name: str, axis: Any, keepdims: bool, dtype: Any = None) -> Any:
    """With the op table's type rules, which convert to `dtype` once, at the end."""
    rule, dtype = _rule(name, as_axes_of(x, axis), keepdims, x.dtype, None if dtype is None else np.dtype(dtype))
    result = rule(x)
    if rule.op.name != name:  # a mean of integers as an integer, which truncates toward zero
        result = (result - np.fmod(result, rule._count(x))) // rule._count(x)
    return result if rule.dtype == dtype else astype(result, dtype)


def reduce_any(x: Any, op: Any, axis: Any, *, keepdims: bool, dtype: Any, out: Any, exact: bool) -> Any:
    """`mc.reduce_axis` of a sharded or traced array."""
    if not isinstance(op := find_op(op), Op):
        raise ArgumentTypeError(f"a sharded array is reduced by one of {', '.join(OPS)}, not by {op!r}")
    reduction = reduction_for(op, x.dtype, None if dtype is None else np.dtype(dtype), getattr(out, "dtype", None))
    if exact and needs_exact_sum(reduction):
        return deliver(ExactReduce(op, as_axes_of(x, axis), bool(keepdims), reduction.result)(x), out)
    return deliver(reduce_along(x, op.name, axis, bool(keepdims), reduction.result), out)


def _numpys(name: str, a: Any, axis: Any, dtype: Any, out: Any, keepdims: Any, initial: Any, where: Any) -> Any:
    """As NumPy's own function, which converts each element to `dtype` first."""
    if dtype is out is initial is None and where is True and (axis is None or type(axis) is int):
        return _plain_rule(name, a._spec.ndim, axis, bool(keepdims), a._spec.dtype)(a)
    if dtype is None and out is not None and OPS[name].is_arithmetic and kind(out.dtype) in "fc":
        dtype = np.promote_types(out.dtype, a.dtype)
    if dtype is not None and not np.can_cast(a.dtype, dtype, "same_kind"):
        a = astype(a, dtype)
    if where is not True:
        if name == "mean":
            total = _numpys("sum", a, axis, _rule(name, (), False, a.dtype, dtype)[1], None, keepdims, None, where)
            count = fill(a, where, bool).sum(axis, keepdims=keepdims)
            return deliver(astype(total / count, total.dtype, copy=False), out, "unsafe")
        if OPS[name].identity is None and initial is None:
            raise ArgumentValueError(f"{name} has no identity, so to use a where mask one has to specify 'initial'")
        a = np.where(where, a, identity(name, a.dtype))
    if initial is not None and not a.size:
        result = reduce_along(a, "any", axis, keepdims)
        return deliver(fill(result, initial, _rule(name, (), False, a.dtype, dtype)[1]), out, "unsafe")
    result = reduce_along(a, name, axis, bool(keepdims), dtype)
    if initial is not None:
        result = OPS[name].combine(np.array(initial, result.dtype), result)
    return result if out is None else deliver(result, out, "unsafe")


def _arithmetic(name: str) -> Callable[..., Any]:
    def function(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        return _numpys(name, a, axis, dtype, out, keepdims, initial, where)

    return function


def _selecting(name: str) -> Callable[..., Any]:
    def function(
        a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Any:
        return _numpys(name, a, axis, None, out, keepdims, initial, where)

    return function


def _locating(name: str) -> Callable[..., Any]:
    def function(a: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Any:
        axes = as_axes_of(a, None if axis is None else operator.index(axis))
        if not math.prod(a.shape[axis] for axis in axes):
            raise ArgumentValueError(f"attempt to get arg{name} of an empty sequence")
        return deliver(FirstPlace(name, axes, keepdims)(a, reduce_along(a, name, axes, keepdims)), out)

    return function


def _accumulating(name: str) -> Callable[..., Any]:
    def function(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
        a = ravel(a) if axis is None or not a.ndim else a
        dtype = reduction_for(OPS[name], a.dtype).result if dtype is None else np.dtype(dtype)
        op = OPS[{"sum": "any", "prod": "all"}.get(name, name) if dtype.kind == "b" else name]
        return deliver(Accumulate(op, as_axis(axis or 0, a), dtype)(a), out, "unsafe")

    return function


def _op_name(ufunc: np.ufunc, method: str) -> str:
    if not isinstance(op := find_op(ufunc), Op):
        raise no_rule(f"{ufunc.__name__}.{method}")
    return op.name


@implements("reduce")
def ufunc_reduce(ufunc: np.ufunc, array: Any, axis: Any = 0, out: Any = None, **options: Any) -> Any:
    return _arithmetic(_op_name(ufunc, "reduce"))(as_array(array), axis, out=out and out[0], **options)


@implements("accumulate")
def ufunc_accumulate(ufunc: np.ufunc, array: Any, axis: Any = 0, **options: Any) -> Any:
    return _accumulating(_op_name(ufunc, "accumulate"))(array, axis, **options)


_functions: Any
for _functions, _make in [
    ({np.sum: "sum", np.prod: "prod", np.mean: "mean"}, _arithmetic),
    ({np.min: "min", np.amin: "min", np.max: "max", np.amax: "max", np.any: "any", np.all: "all"}, _selecting),
    ({np.argmin: "min", np.argmax: "max"}, _locating),
    ({np.cumsum: "sum", np.cumprod: "prod"}, _accumulating),
]:
    FUNCTIONS.update({function: _make(name) for function, name in _functions.items()})
