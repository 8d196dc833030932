"""NumPy's reductions and `mc.reduce_axis`, in terms of the reduction rules."""

import math
import operator
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from mpicoll.errors import ArgumentTypeError, ArgumentValueError
from mpicoll.reduction.axis_plan import check_mean_of_nothing
from mpicoll.reduction.exact import needs_exact_sum
from mpicoll.reduction.ops import OPS, Op, find_op
from mpicoll.reduction.types import kind, reduction_for
from mpicoll.sharding.layout import Spec
from mpicoll.sharding.ops.elementwise import astype, deliver, fill, no_rule
from mpicoll.sharding.ops.reduction_rules import Accumulate, ExactReduce, FirstPlace, Reduce, identity
from mpicoll.sharding.ops.shapes import Pin, as_axis, ravel
from mpicoll.sharding.routes import working_dtype
from mpicoll.sharding.rule import FUNCTIONS, as_array, implements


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
    if name == "mean" and not rule._count(x):
        check_mean_of_nothing(dtype, x.shape)
    result = rule(x)
    if rule.op.name != name:  # a mean of integers as an integer, which truncates toward zero
        result = (result - np.fmod(result, rule._count(x))) // rule._count(x)
    return result if rule.dtype == dtype else astype(result, dtype)


def _exactly(rule: ExactReduce, x: Any) -> Any:
    """A short axis must be whole. Its mesh axes cut another dimension meanwhile, so that no rank gets all of `x`."""
    kept = [dim for dim in range(x.ndim) if dim not in rule.axes]
    if not (kept and rule.is_short(x) and (layout := x._spec.layout) and any(layout.axes[dim] for dim in rule.axes)):
        return rule(x)
    cuts = [layout.axes[dim] if dim in kept else () for dim in range(x.ndim)]
    final = Pin(tuple(cuts if rule.keepdims else (cuts[dim] for dim in kept)))
    cuts[max(kept, key=x.shape.__getitem__)] += tuple(axis for dim in rule.axes for axis in layout.axes[dim])
    return final(rule(Pin(tuple(cuts))(x)))


def reduce_any(x: Any, op: Any, axis: Any, *, keepdims: bool, dtype: Any, out: Any, exact: bool) -> Any:
    """`mc.reduce_axis` of a sharded or traced array."""
    if not isinstance(op := find_op(op), Op):
        raise ArgumentTypeError(f"a sharded array is reduced by one of {', '.join(OPS)}, not by {op!r}")
    reduction = reduction_for(op, x.dtype, None if dtype is None else np.dtype(dtype), getattr(out, "dtype", None))
    if exact and needs_exact_sum(reduction):
        return deliver(_exactly(ExactReduce(op, as_axes_of(x, axis), bool(keepdims), reduction.result), x), out)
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


def _cumulative(
    name: str, x: Any, *, axis: Any = None, dtype: Any = None, out: Any = None, include_initial: bool = False
) -> Any:
    if axis is None and x.ndim > 1:
        raise ArgumentValueError("For arrays which have more than one dimension ``axis`` argument is required.")
    running = _accumulating(name)(x, axis, dtype)
    if include_initial:
        widths = [(dim == as_axis(axis or 0, running), 0) for dim in range(running.ndim)]
        running = np.pad(running, np.array(widths, int), constant_values=OPS[name].identity)
    return deliver(running, out, "unsafe")


implements(np.cumulative_sum)(partial(_cumulative, "sum"))
implements(np.cumulative_prod)(partial(_cumulative, "prod"))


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
