"""Statistics and norms, made of reductions and elementwise ops."""

import math
from functools import partial
from typing import Any

import numpy as np

from mpicoll.errors import ArgumentTypeError, ArgumentValueError
from mpicoll.reduction.types import kind
from mpicoll.sharding.ops.elementwise import astype, deliver, fill, isclose, no_rule
from mpicoll.sharding.ops.reductions import as_axes_of, reduce_along
from mpicoll.sharding.ops.shapes import moveaxis
from mpicoll.sharding.routes import working_dtype
from mpicoll.sharding.rule import as_array, implements


def _sum_of_squares(x: Any, axis: Any, keepdims: bool) -> Any:
    if x.dtype.kind == "c":
        return _sum_of_squares(x.real, axis, keepdims) + _sum_of_squares(x.imag, axis, keepdims)
    return reduce_along(x, "sum_sqr", axis, keepdims, working_dtype(x.dtype))


def _inexact(x: Any) -> Any:
    return x if kind(x.dtype) in "fc" else astype(x, np.float64)


def _real_type(dtype: np.dtype) -> np.dtype:
    return np.empty(0, dtype).real.dtype


def _spread(
    root: bool,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: float | None = None,
) -> Any:
    """Two passes, as NumPy makes, so that a large mean does not swamp the variance."""
    ddof = ddof if correction is None else correction
    dtype = np.dtype(dtype if dtype is not None else a.dtype if kind(a.dtype) in "fc" else np.float64)
    working = working_dtype(np.promote_types(dtype, a.dtype) if a.dtype.kind == "c" else dtype)
    deviation = a - (a.mean(axis, working, keepdims=True, where=where) if mean is None else mean)
    if where is True:
        count = max(math.prod(a.shape[dim] for dim in as_axes_of(a, axis)) - ddof, 0)
    else:
        deviation = np.where(where, deviation, 0)
        count = np.maximum(fill(a, where, bool).sum(axis, keepdims=keepdims) - ddof, 0)
    variance = _sum_of_squares(deviation, axis, keepdims) / count
    return deliver(astype(np.sqrt(variance) if root else variance, _real_type(dtype), copy=False), out)


@implements(np.var)
def var(*arguments: Any, **options: Any) -> Any:
    return _spread(False, *arguments, **options)


@implements(np.std)
def std(*arguments: Any, **options: Any) -> Any:
    return _spread(True, *arguments, **options)


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    x = _inexact(x)
    if isinstance(ord, str):
        raise ArgumentValueError(f"Invalid norm order {ord!r} for vectors")
    if ord is None or ord == 2:
        norm = np.sqrt(_sum_of_squares(x, axis, keepdims))
    elif ord == math.inf:
        norm = abs(x).max(axis, keepdims=keepdims, initial=0)
    elif ord == -math.inf:
        norm = abs(x).min(axis, keepdims=keepdims)
    elif ord in (0, 1):
        norm = (abs(x) if ord else x != 0).sum(axis, keepdims=keepdims)
    else:
        norm = (abs(x) ** ord).sum(axis, keepdims=keepdims) ** (1 / ord)
    return astype(norm, _real_type(x.dtype), copy=False)


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = tuple(range(x.ndim)) if axis is None else np.lib.array_utils.normalize_axis_tuple(axis, x.ndim)
    if len(axes) == 1 or (ord is None and axis is None):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise ArgumentValueError("Improper number of dimensions to norm.")
    if ord in (None, "fro", "f"):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if ord in (2, -2, "nuc"):
        raise no_rule(f"the matrix norm of order {ord!r}")
    if ord not in (1, -1, math.inf, -math.inf):
        raise ArgumentValueError("Invalid norm order for matrices.")
    sums = abs(_inexact(x)).sum(axes[abs(ord) != 1], keepdims=True)
    return sums.max(axes, keepdims=keepdims, initial=0) if ord > 0 else sums.min(axes, keepdims=keepdims)


@implements(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False) -> Any:
    a = as_array(a)
    if weights is None:
        mean = a.mean(axis, keepdims=keepdims)
        return (mean, fill(mean, a.size / max(mean.size, 1))) if returned else mean
    weights = as_array(weights)
    if weights.shape != a.shape:
        if axis is None:
            raise ArgumentTypeError("Axis must be specified when shapes of a and weights differ.")
        axes = np.lib.array_utils.normalize_axis_tuple(axis, a.ndim)
        if weights.shape != tuple(a.shape[dim] for dim in axes):
            raise ArgumentValueError("Shape of weights must be consistent with shape of a along specified axis.")
        weights = moveaxis(weights.reshape(weights.shape + (1,) * (a.ndim - len(axes))), range(len(axes)), axes)
    dtype = np.result_type(a.dtype, weights.dtype, *(["f8"] if a.dtype.kind in "biu" else []))
    scale = weights.sum(axis, dtype, keepdims=keepdims)
    mean = np.multiply(a, weights, dtype=dtype).sum(axis, keepdims=keepdims) / scale
    return (mean, fill(mean, scale)) if returned else mean


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    return deliver(a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims), out)


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return astype(a, bool, copy=False).sum(axis, np.intp, keepdims=keepdims)


@implements(np.allclose)
def allclose(*arguments: Any, **options: Any) -> bool:
    return bool(isclose(*arguments, **options).all())


@implements(np.array_equal)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    a1, a2 = as_array(a1), as_array(a2)
    return a1.shape == a2.shape and bool(((a1 == a2) | ((a1 != a1) & (a2 != a2)) if equal_nan else a1 == a2).all())


def _skipping_nan(function: Any, a: Any, *arguments: Any, **options: Any) -> Any:
    return function(a, *arguments, **options, where=a == a)


def _extreme_skipping_nan(function: Any, worst: float, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    if kind(a.dtype) != "f":
        return function(a, axis, keepdims=keepdims)
    extreme = function(np.where(a == a, a, worst), axis, keepdims=keepdims)
    return np.where((a == a).any(axis, keepdims=keepdims), extreme, math.nan)


for _plain in (np.sum, np.prod, np.mean, np.var, np.std):
    implements(getattr(np, f"nan{_plain.__name__}"))(partial(_skipping_nan, _plain))
implements(np.nanmin)(partial(_extreme_skipping_nan, np.min, math.inf))
implements(np.nanmax)(partial(_extreme_skipping_nan, np.max, -math.inf))
