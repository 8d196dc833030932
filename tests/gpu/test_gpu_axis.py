"""`reduce_axis` on the GPU gives what it gives on the CPU."""

import math

import numpy as np
import pytest
from oracle import BFLOAT16, DTYPES, assert_same, data, ops_of

import mpicoll as mc


def check(cupy, values, *arguments, view=lambda x: x, **options):
    result = mc.reduce_axis(view(cupy.asarray(values)), *arguments, **options)
    assert isinstance(result, cupy.ndarray)
    assert_same(result.get(), np.asarray(mc.reduce_axis(view(values), *arguments, **options)))


@pytest.mark.parametrize("dtype", [np.dtype(name) for name in ("?", "i1", "u8", "f4", "c8")] + [BFLOAT16], ids=str)
def test_every_op(cupy, dtype):
    for op in ops_of(dtype):
        check(cupy, data(0, (3, 5), dtype), op, 1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype != np.longdouble], ids=str)
def test_every_op_and_dtype_in_several_passes(cupy, dtype):
    for op in ops_of(dtype):
        values = data(0, (2, 300), dtype)
        check(
            cupy,
            np.sign(values + (values == 0)).real.astype(dtype) if op == "prod" and dtype.kind != "b" else values,
            op,
            1,
        )


def test_any_axes_and_strides(cupy):
    values = data(0, (130, 3, 140), np.int16)
    views = [lambda x: x, lambda x: x.transpose(2, 0, 1), lambda x: x[::-1, :, 1::2], lambda x: x[5, 1, 7, ...]]
    for view in views:
        for axis in (None, (), 0, -1, (0, 2)) if view(values).ndim else (None,):
            check(cupy, values, "sum", axis, view=view, keepdims=axis == 0)
    check(cupy, values, "sum", 1, view=lambda x: np.broadcast_to(x[:, :1], (130, 200, 140))[:4])


def test_accuracy_does_not_decay(cupy):
    for dtype in (np.float32, np.float64):
        values = np.full(1_000_003, 0.1, dtype)
        assert mc.reduce_axis(cupy.asarray(values)).get() == dtype(math.fsum(values.tolist()))


def test_exact_sums(cupy):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(4, 500)) * 2.0 ** rng.integers(-40, 40, (4, 500))
    in_doubt = np.array([[1e308, 1e308, -1e308, -1e308, 1.5], [np.inf, 1, 1, 1, 1], [np.nan, 1, 1, 1, 1]])
    for x in (values, values.astype(np.float32), values[:2] + 1j * values[2:], in_doubt, in_doubt[1:]):
        result = mc.reduce_axis(cupy.asarray(x), "sum", 1, exact=True).get()
        np.testing.assert_array_equal(result, mc.reduce_axis(x, "sum", 1, exact=True))
    assert mc.reduce_axis(cupy.asarray(values), exact=True).get() == math.fsum(values.ravel())


def test_out_types_and_empty_arrays(cupy):
    values = data(0, (6, 6))
    x = cupy.asarray(values)
    for out in (cupy.empty(6, np.float64), cupy.empty(12, np.float32)[::2], x[0]):
        assert mc.reduce_axis(x, "sum", 1, out=out) is out
        assert_same(out.get(), values.sum(1).astype(out.dtype))
    check(cupy, data(0, (4, 7), np.int8), "mean", 1, dtype=np.int8)
    check(cupy, np.empty((0, 3), np.int8), "prod", 0)
    check(cupy, values, lambda left, right: left - right, 0, keepdims=True)


def test_bad_arguments_are_refused_as_on_the_cpu(cupy):
    x = cupy.asarray(data(0, (2, 3)))
    with pytest.raises(ValueError, match=r"out has shape \(2,\), but the result has shape \(3,\)"):
        mc.reduce_axis(x, "sum", 0, out=cupy.empty(2, np.float32))
    with pytest.raises(TypeError, match="out must be a GPU array"):
        mc.reduce_axis(x, "sum", 0, out=np.empty(3, np.float32))
    with pytest.raises(ValueError, match="axis 2 is out of range"):
        mc.reduce_axis(x, "sum", 2)
    with pytest.raises(ValueError, match="the max of no values"):
        mc.reduce_axis(x[:0], "max", 0)
