"""Works out, once for each kind of call, how an array in main memory is reduced along axes."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mpicoll import native
from mpicoll.errors import ArgumentTypeError, ArgumentValueError
from mpicoll.payloads.arrays import as_output
from mpicoll.payloads.devices import namespace, on_gpu
from mpicoll.reduction import blockwise, exact
from mpicoll.reduction.accumulators import accumulator_for
from mpicoll.reduction.axis_layout import Dim
from mpicoll.reduction.ops import Fold, Op, find_op
from mpicoll.reduction.types import Reduction, kind, reduction_for

Shape = tuple[int, ...]
Fill = Callable[[np.ndarray, np.ndarray], None]


class Plan(NamedTuple):
    run: Callable[[np.ndarray, np.ndarray | None], Any]
    dtype: np.dtype | None  # of the result, unless only the user's function knows it
    workspace_bytes: int


class AxisError(ArgumentValueError, np.exceptions.AxisError):
    """An axis is out of range."""


def find_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """The axes that an `axis` argument names, ascending and counted from the left."""
    if axis is None:
        return tuple(range(ndim))
    try:
        given = [operator.index(each) for each in (axis if isinstance(axis, tuple | list | range) else [axis])]
    except TypeError:
        raise ArgumentTypeError(f"axis must be an integer, a tuple of them or None, not {axis!r}") from None
    for each in given:
        if not -ndim <= each < ndim:
            raise AxisError(f"axis {each} is out of range for an array of {ndim} dimensions")
    axes = sorted({each % ndim for each in given})
    if len(axes) < len(given):
        raise ArgumentValueError(f"axis={axis} names an axis twice")
    return tuple(axes)


def plan_for(
    shape: Shape,
    strides: Shape,
    source: np.dtype,
    op: str | Fold,
    axis: Any,
    keepdims: bool,
    dtype: Any,
    out_dtype: np.dtype | None,
    is_exact: bool,
) -> Plan:
    found, axes, dtype = find_op(op), find_axes(axis, len(shape)), as_dtype(dtype)
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    count = math.prod(shape[axis] for axis in axes)
    if count == 0 and getattr(found, "identity", None) is None:
        name = found.name if isinstance(found, Op) else getattr(found, "__name__", "function")
        raise ArgumentValueError(f"the {name} of no values is undefined: axes {axes} of shape {shape} are empty")
    if not isinstance(found, Op):
        if is_exact:
            raise ArgumentValueError("exact=True is for sum, mean and sum_sqr, not for a function")
        return Plan(functools.partial(_fold, found, axes, keepdims, dtype), dtype, 0)
    reduction = reduction_for(found, source, dtype, out_dtype)
    is_exact = is_exact and exact.needs_exact_sum(reduction)

    # Like NumPy's, a new result keeps the input's order in memory.
    result, out_strides, size = reduction.result, [0] * len(shape), reduction.result.itemsize
    for axis in sorted(range(len(shape)), key=lambda axis: (abs(strides[axis]) or math.inf, -axis)):
        out_strides[axis], size = size, size * (shape[axis] if axis in kept else 1)
    shown = range(len(shape)) if keepdims else kept
    out_shape = tuple(shape[axis] if axis in kept else 1 for axis in shown)
    new_strides = tuple(out_strides[axis] for axis in shown)

    workspace_bytes = 0
    if 0 in shape:
        fill = _fill_empty(reduction, count, shape)
    else:
        fill, workspace_bytes = _fill_for(reduction, is_exact, source, shape, strides, tuple(out_strides), axes)
    return Plan(_runner(fill, out_shape, new_strides, result), result, workspace_bytes)


def as_dtype(dtype: Any) -> np.dtype | None:
    try:
        return None if dtype is None else np.dtype(dtype)
    except TypeError:
        raise ArgumentTypeError(f"dtype={dtype!r} is not a NumPy dtype") from None


def _runner(fill: Fill, shape: Shape, strides: Shape, dtype: np.dtype) -> Callable[..., Any]:
    """`fill` only ever sees an output of these strides, which is no part of the input."""
    new, overlap = np.ndarray, np.may_share_memory

    def run(x: np.ndarray, out: np.ndarray | None) -> Any:
        if out is not None:
            check_out(out, shape)
            if out.dtype == dtype and _same_layout(out, strides) and not overlap(x, out):
                fill(x, out)
                return out
            as_output(out)  # refuses one whose elements share memory
        result = new(shape, dtype, None, 0, strides)
        fill(x, result)
        if out is None:
            return result if shape else result[()]
        out[...] = result
        return out

    return run


def _same_layout(out: np.ndarray, strides: Shape) -> bool:
    return out.strides == strides or all(
        length == 1 or stride == wanted for length, stride, wanted in zip(out.shape, out.strides, strides, strict=True)
    )


def check_out(out: np.ndarray, shape: Shape) -> None:
    if out.shape != shape:
        raise ArgumentValueError(f"out has shape {out.shape}, but the result has shape {shape}")
    if not (on_gpu(out) or out.flags.writeable):
        raise ArgumentValueError("out is read-only")


def check_mean_of_nothing(result: np.dtype, shape: Shape) -> None:
    if kind(result) in "biu":
        raise ArgumentValueError(f"the mean of no values, in shape {shape}, is NaN, which is no {result}")


def _fill_empty(reduction: Reduction, count: int, shape: Shape) -> Fill:
    op = reduction.op
    if count == 0 and op.averages:
        check_mean_of_nothing(reduction.result, shape)

    def fill(x: np.ndarray, out: np.ndarray) -> None:
        if out.size:
            identity = op.combine.reduce(np.empty(0, reduction.accumulator))
            out[...] = np.array(np.nan if op.averages else identity).astype(out.dtype)

    return fill


def _fill_for(
    reduction: Reduction,
    is_exact: bool,
    source: np.dtype,
    shape: Shape,
    strides: Shape,
    out_strides: Shape,
    axes: Shape,
) -> tuple[Fill, int]:
    """What fills the result, and its workspace in bytes. `out_strides` has an entry for each axis of the input."""
    real, kept_shape = exact.by_parts(reduction), tuple(n for axis, n in enumerate(shape) if axis not in axes)
    count = math.prod(shape[axis] for axis in axes)
    accumulator = exact.certified(real) if is_exact else accumulator_for(real, count)

    compiled = None
    if not native.why_unavailable() and kind(real.source) in "biuf":
        from mpicoll.reduction.axis_kernels import kernel_for

        dims = [Dim(shape[axis], strides[axis], 0 if axis in axes else out_strides[axis]) for axis in range(len(shape))]
        dims += [] if real is reduction else [Dim(2, real.source.itemsize, real.result.itemsize)]
        compiled = kernel_for(accumulator, dims, not source.isnative, count, math.prod(shape))
    if compiled and not is_exact:
        return compiled

    def fill(x: np.ndarray, out: np.ndarray) -> None:
        out = out.reshape(kept_shape)
        if real is not reduction:
            x, out = exact.parts_of(x), exact.parts_of(out)
        if compiled:
            compiled[0](x, out)
        else:
            blockwise.reduce_blockwise(accumulator, axes, x, out)
        if is_exact:
            exact.settle(x, real, axes, out)

    return fill, blockwise.WORKSPACE_BYTES


def _fold(function: Fold, axes: Shape, keepdims: bool, dtype: Any, x: np.ndarray, out: np.ndarray | None) -> Any:
    """A function of the user's gets whole slices of `x`, in order."""
    ufunc = function if isinstance(function, np.ufunc) and not on_gpu(x) else None  # few of CuPy's can reduce
    if ufunc and not ufunc.signature and (len(axes) < 2 or ufunc.identity is not None):
        total = ufunc.reduce(x, axes)
    else:
        moved = np.moveaxis(x, axes, tuple(range(len(axes))))
        total = functools.reduce(function, (moved[index].copy() for index in np.ndindex(moved.shape[: len(axes)])))
    result = namespace(x).asarray(total, dtype)
    result = np.expand_dims(result, axes) if keepdims else result
    if out is None:
        return result[()]
    check_out(out, result.shape)
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise ArgumentTypeError(f"the result is {result.dtype}, which an out of {out.dtype} cannot hold")
    out[...] = result
    return out
