"""`reduce_axis` on the GPU, with the CPU's accumulators written out as CUDA.

In a pass, each thread totals every `splits`-th value of one output. While that leaves several totals for an output,
another pass reduces them. Threads never talk to each other, so the layout alone fixes the order, and every bit.
"""

from functools import cache
from math import prod
from typing import Any

import cupy
import numpy as np

from mpicoll.errors import ArgumentTypeError
from mpicoll.gpu.kernels import has_kernels
from mpicoll.gpu.runtime import kernel_from
from mpicoll.gpu.source import PRELUDE, Code, c_type, real_dtype
from mpicoll.payloads import arrays
from mpicoll.payloads.devices import on_gpu
from mpicoll.reduction import axis_plan, exact
from mpicoll.reduction.accumulators import Accumulator, accumulator_for
from mpicoll.reduction.axis import reduce_axis
from mpicoll.reduction.axis_layout import Dim, merged
from mpicoll.reduction.ops import Op, find_op
from mpicoll.reduction.types import kind, reduction_for

_THREADS_TO_FILL_A_GPU = 1 << 18
_WARP = 32
_LEAST_VALUES_PER_THREAD = 64  # which keeps the totals far smaller than the input

# Strides are in bytes. A loop's index is taken apart from the innermost dimension outward.
_TEMPLATE = """
typedef Fields<{total}, {fields}> State;

__device__ inline State start(const char* place) {{
    State state;
    {start}
    return state;
}}
__device__ inline State merge(State left, State right) {{
    {merge}
    return left;
}}
__device__ inline void finish(State state, char* place, Index inputs) {{
    {finish}
}}

extern "C" __global__ void kernel(
    const char* x, char* out, Index outputs, Index count, Index splits, Index inputs{parameters}
) {{
    const Index thread = blockIdx.x * (Index)blockDim.x + threadIdx.x;
    if (thread >= outputs * splits) return;
    const Index output = {output}, split = {split};
    Index rest = output;
    {find_output}
    auto value = [&](Index rest) {{
        const char* place = x;
        {find_value}
        return start(place);
    }};
    State state = value(split);
    #pragma unroll 4
    for (Index index = split + splits; index < count; index += splits) state = merge(state, value(index));
    finish(state, out + split * sizeof(State), inputs);
}}
"""


def reduce_on_gpu(x: Any, op: Any, axis: Any, *, keepdims: bool, dtype: Any, out: Any, exact: bool) -> Any:
    if out is not None and not on_gpu(out):
        raise ArgumentTypeError(f"x is on the GPU, so out must be a GPU array, not {type(out).__name__}")
    x, out = arrays.as_array(x), arrays.as_output(out)
    found, axes = find_op(op), axis_plan.find_axes(axis, x.ndim)
    if not isinstance(found, Op):
        plan = axis_plan.plan_for(x.shape, x.strides, x.dtype, op, axis, keepdims, dtype, None, exact)
        return plan.run(x, out)
    shape = tuple(1 if n in axes else length for n, length in enumerate(x.shape) if keepdims or n not in axes)
    if out is not None:
        axis_plan.check_out(out, shape)
    result = _by_kernels(x, found, axes, axis_plan.as_dtype(dtype), out, exact)
    if result is None:
        on_host = None if out is None else np.empty(shape, out.dtype)
        result = cupy.asarray(reduce_axis(x.get(), op, axes, keepdims=keepdims, dtype=dtype, out=on_host, exact=exact))
    if out is None:
        return result.reshape(shape)
    if result is not out:
        out[...] = result.reshape(shape)
    return out


def _by_kernels(x: Any, op: Op, axes: tuple[int, ...], dtype: Any, out: Any, is_exact: bool) -> Any:
    """None leaves it to the CPU: an empty array, a type with no kernel, or the rare exact sum that stays in doubt."""
    reduction = reduction_for(op, x.dtype, dtype, None if out is None else out.dtype)
    is_exact = is_exact and exact.needs_exact_sum(reduction)
    if not (x.size and x.dtype.isnative and has_kernels(reduction)):
        return None
    lengths = [1 if n in axes else length for n, length in enumerate(x.shape)]
    direct = out is not None and out.flags.c_contiguous and arrays.overlap(x, out) == "none"
    result = out if direct else cupy.empty(lengths, reduction.result)
    dims = [
        Dim(x.shape[n], x.strides[n], 0 if n in axes else prod(lengths[n + 1 :]) * result.itemsize)
        for n in range(x.ndim)
    ]
    real, count = exact.by_parts(reduction), x.size // result.size
    if real is not reduction:
        dims.append(Dim(2, real.source.itemsize, real.result.itemsize))
    _run_passes(exact.certified(real) if is_exact else accumulator_for(real, count), x, merged(dims), result, count)
    if is_exact and bool((result.reshape(-1).view(f"i{real.result.itemsize}") == -1).any()):
        return None
    return result


def _run_passes(accumulator: Accumulator, x: Any, dims: list[Dim], result: Any, inputs: int) -> None:
    state_bytes, first = accumulator.fields * accumulator.total.itemsize, True
    while True:
        kept, reduced = [dim for dim in dims if dim.out_stride], [dim for dim in dims if not dim.out_stride]
        outputs, count = (prod(dim.length for dim in part) for part in (kept, reduced))
        along = bool(dims) and not dims[-1].out_stride  # so neighbouring threads read neighbouring values
        wanted = max(_THREADS_TO_FILL_A_GPU // outputs, _WARP if along else 1)
        splits = max(1, min(wanted, count // _LEAST_VALUES_PER_THREAD))
        target, written = result, kept
        if splits > 1:
            target = cupy.empty(outputs * splits * state_bytes, np.uint8)
            steps = [prod(dim.length for dim in kept[n + 1 :]) * splits * state_bytes for n in range(len(kept))]
            written = [dim._replace(out_stride=step) for dim, step in zip(kept, steps, strict=True)]
        launch = kernel_from(pass_source(accumulator, len(kept), len(reduced), along, first, splits == 1))
        numbers = [number for dim in written + reduced for number in dim]
        launch(outputs * splits, [x.data.ptr, target.data.ptr, outputs, count, splits, inputs, *numbers])
        if splits == 1:
            return
        dims = [Dim(dim.length, total.out_stride, dim.out_stride) for dim, total in zip(kept, written, strict=True)]
        x, dims, first = target, [*dims, Dim(splits, state_bytes, 0)], False


@cache
def pass_source(accumulator: Accumulator, kept: int, reduced: int, along: bool, first: bool, last: bool) -> str:
    """The first pass reads inputs and the last writes results. Between passes there are states."""
    reduction, fields = accumulator.reduction, range(accumulator.fields)
    start, merge, finish = Code(), Code(), Code()

    def state(code: Code, name: str) -> tuple[Any, ...]:
        return tuple(code.define(accumulator.total, f"{name}.field[{n}]") for n in fields)

    def keep(code: Code, name: str, values: tuple[Any, ...]) -> Code:
        for n in fields:
            code.store(f"{name}.field[{n}]", values[n])
        return code

    def step(dims: range, moves: str) -> str:
        """The outermost dimension takes what is left of the index, so one dimension needs no division."""
        inner = [f"{moves.format(n=n, index=f'rest % length{n}')} rest /= length{n};" for n in reversed(dims[1:])]
        return " ".join([*inner, *(moves.format(n=n, index="rest") for n in dims[:1])])

    keep(
        start, "state", accumulator.start([start.load(reduction.source, f"*(const {c_type(reduction.source)}*)place")])
    )
    keep(merge, "left", accumulator.merge(state(merge, "left"), state(merge, "right")))
    counted = accumulator.total if kind(accumulator.total) in "fc" else reduction.accumulator
    result = accumulator.finish(state(finish, "state"), finish.define(real_dtype(counted), "inputs"))
    finish.store(f"*({c_type(reduction.result)}*)place", result)
    return PRELUDE + _TEMPLATE.format(
        total=c_type(accumulator.total),
        fields=accumulator.fields,
        start=start if first else "state = *(const State*)place;",
        merge=merge,
        finish=finish if last else "*(State*)place = state;",
        parameters="".join(f", Index length{n}, Index stride{n}, Index out_stride{n}" for n in range(kept + reduced)),
        output="thread / splits" if along else "thread % outputs",
        split="thread % splits" if along else "thread / outputs",
        find_output=step(range(kept), "x += {index} * stride{n}; out += {index} * out_stride{n};"),
        find_value=step(range(kept, kept + reduced), "place += {index} * stride{n};"),
    )
