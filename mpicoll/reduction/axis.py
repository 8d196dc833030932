"""`reduce_axis`: one array, reduced along some of its axes.

An array that is not in this process's main memory reduces itself, by the method `__mpicoll_reduce_axis__(op, axis, *,
keepdims, dtype, out, exact)`. `_owner` is the one place where that is decided.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from mpicoll.errors import ArgumentTypeError, ArgumentValueError
from mpicoll.payloads import foreign
from mpicoll.payloads.devices import on_gpu
from mpicoll.reduction.axis_plan import plan_for
from mpicoll.reduction.ops import Fold

_cached_plan = lru_cache(maxsize=512, typed=True)(plan_for)
_ndarray = np.ndarray


def reduce_axis(
    x: Any,
    op: str | Fold = "sum",
    axis: int | tuple[int, ...] | None = None,
    *,
    keepdims: bool = False,
    dtype: Any = None,
    out: Any = None,
    exact: bool = False,
) -> Any:
    """Reduce `x` along `axis`, or along all axes, with the ops and type rules of the collectives.

    Accuracy does not decay along long axes, and no temporary of the size of `x` is made. `out` may overlap `x`. With
    `exact=True` a sum is correctly rounded.
    """
    if type(x) is not _ndarray or not (out is None or type(out) is _ndarray):
        return _owner(x)(op, axis, keepdims=keepdims, dtype=dtype, out=out, exact=exact)
    out_dtype = None if out is None else out.dtype
    try:
        plan = _cached_plan(x.shape, x.strides, x.dtype, op, axis, keepdims, dtype, out_dtype, exact)
    except TypeError:  # an argument cannot be hashed, or is about to be refused again
        plan = None
    return (plan or plan_for(x.shape, x.strides, x.dtype, op, axis, keepdims, dtype, out_dtype, exact)).run(x, out)


def _owner(x: Any) -> Callable[..., Any]:
    """What reduces `x`, given the other arguments of `reduce_axis`."""
    if on_gpu(x):
        from mpicoll.gpu.axis import reduce_on_gpu

        return partial(reduce_on_gpu, x)
    return getattr(x, "__mpicoll_reduce_axis__", None) or partial(_reduce_on_host, x)


def _reduce_on_host(x: Any, op: Any, axis: Any, *, out: Any, **options: Any) -> Any:
    return _through_numpy(lambda array, target: reduce_axis(array, op, axis, out=target, **options), x, out)


def _through_numpy(reduce: Callable[[np.ndarray, np.ndarray | None], Any], x: Any, out: Any) -> Any:
    """The result is of the same kind as `x`."""
    (view, library), target = foreign.unwrap(x), foreign.unwrap(out, written=True)[0]
    if on_gpu(view):
        result = reduce(view, target)
        foreign.hand_back()
        return foreign.from_numpy(result, library) if out is None else out
    if out is not None and not isinstance(target, np.ndarray):
        raise ArgumentTypeError(f"out must be an array, not {type(out).__name__}")
    result = reduce(_as_numpy(view), None if out is None else _as_numpy(target))
    return out if out is not None else foreign.from_numpy(np.asarray(result), library) if library else result


def _as_numpy(x: Any) -> np.ndarray:
    if isinstance(x, np.ma.MaskedArray):
        raise ArgumentTypeError("reduce_axis would lose the mask of a masked array: pass x.filled(value) instead")
    try:
        return np.asarray(foreign.unwrap(x)[0])
    except ValueError as error:
        raise ArgumentValueError(f"reduce_axis needs an array: {error}") from None


def _shaped(x: Any) -> Any:
    view = foreign.unwrap(x)[0]
    return view if hasattr(view, "shape") and hasattr(view, "dtype") else _as_numpy(view)


def prepare_reduce_axis(
    x: Any,
    op: str | Fold = "sum",
    axis: int | tuple[int, ...] | None = None,
    *,
    keepdims: bool = False,
    dtype: Any = None,
    out: Any = None,
    exact: bool = False,
) -> Callable[..., Any]:
    """`step(x, out=None)`, which reduces arrays of this shape and dtype. `step.workspace_bytes` is its scratch memory.

    An `out` given here only names the result's type.
    """
    example, out = _shaped(x), foreign.unwrap(out)[0]
    shape, source = tuple(example.shape), example.dtype
    strides: tuple[int, ...] | None = None
    run: Callable[..., Any] = reduce_axis
    workspace_bytes = 0
    if dtype is None and (isinstance(out, np.ndarray) or on_gpu(out)):
        dtype = plan_for(shape, (0,) * len(shape), source, op, axis, keepdims, None, out.dtype, exact).dtype
    if isinstance(example, np.ndarray):
        plan = plan_for(shape, _as_numpy(example).strides, source, op, axis, keepdims, dtype, None, exact)
        strides, run, result, workspace_bytes = example.strides, plan.run, plan.dtype, plan.workspace_bytes

    def step(x: Any, out: Any = None) -> Any:
        if (
            type(x) is _ndarray
            and x.strides == strides
            and x.shape == shape
            and x.dtype == source
            and (out is None or (type(out) is _ndarray and out.dtype == result))
        ):
            return run(x, out)
        if foreign.library_of(x):
            return _through_numpy(step, x, out)
        given = _shaped(x)
        if tuple(given.shape) != shape or given.dtype != source:
            raise ArgumentValueError(
                f"reduce_axis was prepared for shape {shape} and dtype {source}, "
                f"but got shape {tuple(given.shape)} and dtype {given.dtype}"
            )
        return reduce_axis(x, op, axis, keepdims=keepdims, dtype=dtype, out=out, exact=exact)

    step.workspace_bytes = workspace_bytes  # type: ignore[attr-defined]
    return step
