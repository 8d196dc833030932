"""Adds up the repeated rows of a `SparseRows`. CuPy's `add.at` would add in another order each time."""

from functools import cache
from typing import Any

import cupy
import numpy as np

from mpicoll.gpu.runtime import kernel_from
from mpicoll.gpu.source import PRELUDE, Code, c_type
from mpicoll.payloads.devices import require_current_gpu
from mpicoll.reduction.ops import OPS
from mpicoll.reduction.types import reduction_for

# A thread takes one column of one row of the result.
_TEMPLATE = """
__device__ inline {wide} load({narrow} x) {{ {load} }}
__device__ inline {wide} add({wide} left, {wide} right) {{ {add} }}
__device__ inline {narrow} finish({wide} total) {{ {finish} }}

extern "C" __global__ void kernel(
    const {narrow}* values, const Index* order, const Index* starts, {narrow}* totals, Index width, Index count
) {{
    const Index thread = blockIdx.x * (Index)blockDim.x + threadIdx.x, row = thread / width, column = thread % width;
    if (thread >= count) return;
    {wide} total = load(values[order[starts[row]] * width + column]);
    for (Index n = starts[row] + 1; n < starts[row + 1]; ++n)
        total = add(total, load(values[order[n] * width + column]));
    totals[thread] = finish(total);
}}
"""


@cache
def rows_source(dtype: np.dtype) -> str:
    wide, load, add, finish = reduction_for(OPS["sum"], dtype).accumulator, Code(), Code(), Code()
    return PRELUDE + _TEMPLATE.format(
        narrow=c_type(dtype),
        wide=c_type(wide),
        load=load.returning(load.load(dtype, "x").astype(wide)),
        add=add.returning(add.load(wide, "left") + add.load(wide, "right")),
        finish=finish.returning(finish.load(wide, "total").astype(dtype)),
    )


def add_rows(values: Any, places: np.ndarray) -> Any:
    """Row `places[i]` of the result gets `values[i]`, in order. Every row gets at least one."""
    starts = np.append(0, np.bincount(places).cumsum())
    totals = cupy.empty((len(starts) - 1, *values.shape[1:]), values.dtype)
    if totals.size:
        index = (cupy.asarray(part, np.int64) for part in (np.argsort(places, kind="stable"), starts))
        buffers = [cupy.ascontiguousarray(require_current_gpu(values)), *index, totals]
        numbers = [totals.size // len(totals), totals.size]
        kernel_from(rows_source(values.dtype))(totals.size, [*(buffer.data.ptr for buffer in buffers), *numbers])
    return totals
