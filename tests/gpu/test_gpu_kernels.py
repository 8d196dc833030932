"""The GPU's kernels give the CPU's bits, on the values where hardware and languages like to differ."""

import itertools

import numpy as np
import pytest
from oracle import BFLOAT16, DTYPES, ops_of

from mpicoll.reduction.kernels import TableCombiner
from mpicoll.reduction.ops import OPS
from mpicoll.reduction.types import Form, kind, reduction_for

GPU_DTYPES = [dtype for dtype in DTYPES if dtype != np.longdouble]


def awkward(dtype):
    if dtype.kind == "b":
        return np.uint8([0, 1, 2, 255]).view(bool)
    if dtype.kind in "iu":
        return np.array([0, 1, 3, 100, np.iinfo(dtype).max, np.iinfo(dtype).min, np.iinfo(dtype).max // 3], dtype)
    reals = [0.0, 1.0, -2.5, 1 / 3, 1e-7, 1e-40, 1e-310, 65504.0, 3e38, np.inf, -np.inf, np.nan]
    if dtype.kind == "c":  # halves, whose products are the same with and without a fused multiply-add
        return np.array([complex(*parts) for parts in itertools.product([0, 1.5, -2, np.nan], repeat=2)], dtype)
    with np.errstate(over="ignore"):
        return np.array(reals).astype(dtype)


def compare(cupy, reduction, values, offset=0):
    from mpicoll.gpu.kernels import GpuCombiner

    left, right = (np.ascontiguousarray(grid).ravel() for grid in np.meshgrid(values, values))
    forms, count = ((Form.RAW, Form.RAW), (Form.FINAL,)), len(left) - offset
    wanted = np.empty(count, reduction.result)
    TableCombiner(reduction, 3).kernel(*forms)(
        [part.view(np.uint8) for part in (left[offset:], right[offset:], wanted)], count
    )
    buffers = [cupy.asarray(part.view(np.uint8))[offset * part.itemsize :] for part in (left, right)]
    result = cupy.zeros(wanted.nbytes + 16, np.uint8)
    GpuCombiner(reduction, 3).kernel(*forms)([*buffers, result], count)
    result, beyond = np.split(result.get(), [wanted.nbytes])
    wide = np.complex128 if kind(wanted.dtype) in "fc" else wanted.dtype
    np.testing.assert_array_equal(result.view(wanted.dtype).astype(wide), wanted.astype(wide), str(reduction))
    assert not beyond.any()


@pytest.mark.parametrize("dtype", GPU_DTYPES, ids=str)
def test_awkward_values_in_packs_and_singly(cupy, dtype):
    for op, offset in itertools.product(ops_of(dtype), (0, 1)):
        compare(cupy, reduction_for(OPS[op], dtype), awkward(dtype), offset)


def test_a_named_result_type_is_rounded_wrapped_or_truncated_once(cupy):
    cases = [
        ("sum", np.int8([100, -128, 7]), np.int8),
        ("mean", np.int32([-7, 2, 5]), np.int32),
        ("mean", np.uint64([2**63, 5]), np.uint64),
        ("sum", np.float32([200.75, -3.5]), np.uint8),
        ("sum", np.float64([1 + 2.0**-11, 2.0**-40]), np.float16),
        ("sum", np.int16([257, 3]), BFLOAT16),
        ("max", np.float32([0, 0.5]), bool),
        ("prod", np.float32([1.5, 3]), np.complex128),
    ]
    for op, values, result in cases:
        compare(cupy, reduction_for(OPS[op], values.dtype, np.dtype(result)), values)
