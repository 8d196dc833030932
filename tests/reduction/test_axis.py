import ctypes
import functools
import itertools
import math
import mmap
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from slow_sums import BFLOAT16, assert_same_bits

import mpicoll as mc
from mpicoll.reduction import axis_kernels
from mpicoll.reduction.axis_plan import plan_for
from mpicoll.reduction.ops import OPS

DTYPES = [
    *map(np.dtype, ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "g", "c8", "c16"]),
    BFLOAT16,
]
TOLERANCE = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 1e-6, "complex64": 1e-6}


def is_float(dtype):
    return dtype.kind in "fc" or dtype == BFLOAT16


def sample(rng, shape, dtype, op):
    dtype = np.dtype(dtype)
    if op in ("any", "all"):
        return ((rng.random(shape) < 0.03) ^ (op == "all")).astype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if not is_float(dtype):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True) | (op == "prod")
    x = np.exp(rng.uniform(-0.02, 0.02, shape)) if op == "prod" else rng.uniform(-1, 2, shape)
    return (x * np.exp(1j * rng.random(shape)) if dtype.kind == "c" else x).astype(dtype)


def assert_like_numpy(actual, x, op, axis, keepdims=False, dtype=None):
    """Compares with NumPy's answer, worked out in a wide type and converted once."""
    row, source = OPS[op], x.dtype.newbyteorder("=")
    wide = x.astype(np.promote_types("f4" if source == BFLOAT16 else source, "g")) if is_float(source) else x
    if row.is_arithmetic and not is_float(source):
        rounds = is_float(np.dtype(dtype)) if dtype else op == "mean"
        wide = x.astype("g" if rounds else "u8" if source.kind == "u" else "i8")
    expected = row.combine.reduce(wide * wide if row.before else wide, axis, keepdims=keepdims)
    count = x.size // max(1, np.size(expected))
    if op == "mean":
        expected = expected / count
    if dtype is None:
        dtype = source if is_float(source) and op not in ("any", "all") else "f8" if op == "mean" else expected.dtype
    assert (actual.shape, actual.dtype) == (np.shape(expected), np.dtype(dtype))
    if is_float(actual.dtype):
        tolerance = TOLERANCE.get(actual.dtype.name, 1e-13)
        scale = (
            float(np.abs(wide).max())
            * (1 if op == "mean" else count)
            * min(tolerance, 1e-7 if source.itemsize < 4 else 0)
        )
        rounded = np.asarray(expected).astype("c16" if actual.dtype.kind == "c" else "f8").astype(dtype)
        atol = float(scale + np.abs(wide).max() * 1e-13)
        np.testing.assert_allclose(actual.astype("c16"), rounded.astype("c16"), rtol=tolerance, atol=atol)
    else:
        np.testing.assert_array_equal(
            actual, np.trunc(expected).astype("i8").astype(dtype) if op == "mean" else expected.astype(dtype)
        )


def random_view(rng, dtype, op):
    """An array with its axes in any order, some of them reversed, thinned, cut short or broadcast."""
    lengths = [1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 33, 64, 100, 257, 1000, 5000]
    while math.prod(shape := rng.choice(lengths, rng.integers(1, 5))) > 30_000:
        pass
    x = sample(rng, shape, dtype, op)
    if rng.random() < 0.1 and dtype != BFLOAT16:
        x = x.astype(x.dtype.newbyteorder())
    if rng.random() < 0.4:
        cuts = [
            slice(None),
            slice(None),
            slice(None, None, -1),
            slice(None, None, 2),
            slice(-30, None),
            slice(0, None, 3),
        ]
        x = x[tuple(cuts[index] for index in rng.integers(len(cuts), size=x.ndim))]
    if rng.random() < 0.1:
        x = np.broadcast_to(x, (3, *x.shape))
    return x.transpose(rng.permutation(x.ndim))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_op_on_any_axes_and_strides(kernels, dtype):
    rng = np.random.default_rng(DTYPES.index(dtype))
    for op in OPS:
        if op.startswith("bitwise") and is_float(dtype):
            with pytest.raises(TypeError, match="not defined"):
                mc.reduce_axis(np.ones(3, dtype), op)
            continue
        for _ in range(2):
            x, keepdims = random_view(rng, dtype, op), rng.random() < 0.3
            axes = tuple(np.flatnonzero(rng.random(x.ndim) < 0.5))
            with np.errstate(over="ignore"):
                assert_like_numpy(mc.reduce_axis(x, op, axes, keepdims=keepdims), x, op, axes, keepdims)


@pytest.mark.parametrize(("dtype", "op"), [("i1", "sum"), ("f4", "max"), ("f8", "mean")])
def test_many_layouts(kernels, dtype, op):
    rng = np.random.default_rng(1)
    for _ in range(100):
        x = random_view(rng, np.dtype(dtype), op)
        axes = tuple(np.flatnonzero(rng.random(x.ndim) < 0.5))
        assert_like_numpy(mc.reduce_axis(x, op, axes), x, op, axes)


@pytest.mark.parametrize("op", ["sum", "mean", "sum_sqr", "prod", "min", "max"])
@pytest.mark.parametrize("dtype", ["f2", "f4", "i4", "i2", "i1", "u1"])
def test_each_axis_into_each_result_type_plain_and_replayed(dtype, op):
    rng = np.random.default_rng(2)
    results = {"f2": ["f2", "f4"], "f4": ["f2", "f4"], "i4": ["i4", "f4"]}.get(dtype, [dtype])
    first, second = (sample(rng, (2, 3, 20, 5), dtype, op) for _ in range(2))
    if op == "prod" and dtype == "i4":
        first, second = first % 7 - 3, second % 7 - 3
    for axis, result in itertools.product(range(4), results):
        options = {"axis": axis, "keepdims": True, "dtype": result}
        assert_like_numpy(mc.reduce_axis(first, op, **options), first, op, **options)
        assert_like_numpy(mc.prepare(mc.reduce_axis, first, op, **options)(second), second, op, **options)


@pytest.mark.parametrize("shape", [(2, 3, 10000, 5), (2, 3, 5, 10000)])
def test_int32_sum_of_squares_on_long_axes(shape):
    x = sample(np.random.default_rng(3), shape, "i4", "sum_sqr")
    for axis, dtype in itertools.product(range(4), [None, "i4"]):
        assert_like_numpy(mc.reduce_axis(x, "sum_sqr", axis, dtype=dtype), x, "sum_sqr", axis, dtype=dtype)
        assert_like_numpy(
            mc.prepare(mc.reduce_axis, x + 1, "sum_sqr", axis, dtype=dtype)(x), x, "sum_sqr", axis, dtype=dtype
        )


def test_float16_mean_of_a_long_axis(kernels):
    x = np.random.default_rng(4).random((1, 65536, 5)).astype("f2")
    expected = x.mean(1, "f8").astype("f2")
    assert_same_bits(mc.reduce_axis(x, "mean", 1), expected)
    assert_same_bits(mc.prepare(mc.reduce_axis, np.zeros_like(x), "mean", 1)(x), expected)


def test_float32_ones_are_all_counted():
    ones = np.ones(2**26, "f4")
    assert mc.reduce_axis(ones) == mc.prepare(mc.reduce_axis, ones)(ones) == 2**26
    assert mc.reduce_axis(ones.reshape(-1, 2), axis=0).tolist() == [2**25] * 2
    assert mc.reduce_axis(ones.reshape(2, -1), axis=1).tolist() == [2**25] * 2


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((10**6,), 0), ((10**6, 3), 0), ((20_000, 100), 0), ((10**5, 2, 9), (0, 2))]
)
def test_accuracy_does_not_decay(kernels, dtype, shape, axis):
    x = np.full(shape, 0.1, dtype)
    np.testing.assert_array_max_ulp(mean := mc.reduce_axis(x, "mean", axis), np.full_like(mean, 0.1), 1)


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", "u2"])
def test_narrow_integer_totals_never_overflow(dtype):
    extreme = 1 if dtype == "?" else np.iinfo(dtype).min or np.iinfo(dtype).max
    for count in (255, 256, 257, 258, 65536, 65538, 131073):
        x = np.full(count, extreme, dtype)
        assert (mc.reduce_axis(x), mc.reduce_axis(x, "sum_sqr")) == (count * extreme, count * extreme**2)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_nan_and_infinity_in_any_place(kernels, dtype):
    for length, special in itertools.product((3, 21, 150), (np.nan, np.inf)):
        x = np.where(np.eye(length), special, 1).astype(dtype)
        for op, axis in itertools.product(("sum", "min", "max"), (0, 1)):
            assert_same_bits(mc.reduce_axis(x, op, axis), getattr(np, op)(x, axis))


def test_empty_axes_and_scalars():
    for op, expected in {"sum": 0, "prod": 1, "mean": np.nan, "any": False, "all": True, "bitwise_and": 255}.items():
        np.testing.assert_array_equal(mc.reduce_axis(np.empty((0, 2), "u1"), op, 0), [expected] * 2)
    assert mc.reduce_axis(np.empty((0, 2)), "max", 1).shape == (0,)
    assert repr(mc.reduce_axis(np.int8(3), "sum_sqr")) == "np.int64(9)"
    assert repr(mc.reduce_axis([[1, 2], [3, 4]], "mean")) == "np.float64(2.5)"


def test_times():
    spans = np.array([[1, 4], [3, "NaT"]], "m8[s]")
    np.testing.assert_array_equal(mc.reduce_axis(spans, "mean", 0), spans.mean(0))
    np.testing.assert_array_equal(
        mc.reduce_axis(np.datetime64(0, "s") + spans, "max", 1), np.array([4, "NaT"], "M8[s]")
    )


def test_out_may_overlap_or_have_any_layout(kernels):
    original = np.random.default_rng(5).integers(100, size=(40, 300)).astype("f4")
    for axis, pick in [
        (0, lambda x: x[7]),
        (0, lambda x: x[0, ::-1]),
        (1, lambda x: x[-1, :40]),
        (1, lambda x: x[:, 2]),
    ]:
        x, expected = original.copy(), original.copy()
        pick(expected)[...] = original.sum(axis)
        out = pick(x)
        assert mc.reduce_axis(x, axis=axis, out=out) is out
        np.testing.assert_array_equal(x, expected)
    for dtype in ("f4", ">f4", "f8", "c8"):
        assert mc.reduce_axis(original, out=np.empty((), dtype)) == original.sum()


def test_a_function_gets_whole_slices_in_order():
    x = np.random.default_rng(6).integers(-3, 3, (5, 2, 2))
    np.testing.assert_array_equal(mc.reduce_axis(x, np.matmul, 0), np.linalg.multi_dot(x))
    np.testing.assert_array_equal(mc.reduce_axis(x, lambda a, b: b, (0, 2), keepdims=True), x[-1:, :, -1:])
    np.testing.assert_array_equal(mc.reduce_axis(x, np.gcd, [0, 1]), np.gcd.reduce(x, (0, 1)))
    np.testing.assert_array_equal(mc.reduce_axis(x, np.maximum, -1), x.max(-1))


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (np.ones((2, 3)), {"axis": 2}, np.exceptions.AxisError, "axis 2 is out of range"),
        (np.ones((2, 3)), {"axis": (1, -1)}, ValueError, "twice"),
        (np.ones((2, 3)), {"axis": 1.0}, TypeError, "integer"),
        (np.ones((2, 3)), {"op": "median"}, ValueError, "unknown op"),
        (np.ones((2, 3)), {"dtype": "real"}, TypeError, "not a NumPy dtype"),
        (np.ones((2, 3)), {"axis": 0, "out": np.empty(2)}, ValueError, r"\(2,\).*\(3,\)"),
        (np.ones((2, 3)), {"axis": 0, "out": np.broadcast_to(0.0, 3)}, ValueError, "read-only"),
        (np.ones((2, 3)), {"axis": 0, "out": [0, 0, 0]}, TypeError, "out"),
        (np.ones(3, "i4"), {"op": "mean", "out": np.empty((), "i4")}, TypeError, "cannot hold"),
        (np.ones((0, 3)), {"op": "min", "axis": 0}, ValueError, "no values"),
        (np.ones(0, "i4"), {"op": "mean", "dtype": "i4"}, ValueError, "no values"),
        (np.ma.masked_equal([1, 2], 2), {}, TypeError, "mask"),
        (np.array(["a"]), {}, TypeError, "not defined"),
    ],
)
def test_bad_arguments(x, options, error, message):
    with pytest.raises(error, match=message) as caught:
        mc.reduce_axis(x, **options)
    assert isinstance(caught.value, mc.Error)


def test_a_prepared_step_takes_any_layout_but_no_other_shape_or_dtype():
    x = np.arange(12.0).reshape(3, 4)
    step = mc.prepare(mc.reduce_axis, x, "mean", 1)
    np.testing.assert_array_equal(step(np.asfortranarray(x)), x.mean(1))
    out = np.empty(3, "f4")
    assert step(x, out=out) is out
    np.testing.assert_array_equal(out, x.mean(1))
    for other in (x.T, x[:2], x.view("i8")):
        with pytest.raises(ValueError, match=r"prepared for shape \(3, 4\) and dtype float64"):
            step(other)


@pytest.mark.parametrize(
    "options", [{}, {"op": "sum_sqr", "axis": 0}, {"op": "max", "axis": 1}, {"exact": True}], ids=str
)
def test_the_workspace_is_small_and_known_beforehand(kernels, options):
    x = np.ones((2000, 4000), ">f4")[:, ::2]
    step = mc.prepare(mc.reduce_axis, x, **options)
    step(x)
    tracemalloc.start()
    result = step(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - result.nbytes - 4096 <= step.workspace_bytes < x.nbytes / 4


def test_a_tensor_gives_a_tensor():
    torch = pytest.importorskip("torch")
    x, out = torch.arange(12.0, dtype=torch.bfloat16).reshape(3, 4).T, torch.empty(4, dtype=torch.bfloat16)
    step = mc.prepare(mc.reduce_axis, x, "mean", 1)
    assert step(x + 1, out=out) is out
    for result in (mc.reduce_axis(x + 1, "mean", 1), step(x + 1), out):
        torch.testing.assert_close(result, x.mean(1) + 1, rtol=0, atol=0)
    with pytest.raises(ValueError, match="prepared for"):
        step(x.float())


def test_an_array_that_lives_elsewhere_reduces_itself():
    class Elsewhere:
        def __mpicoll_reduce_axis__(self, op, axis, **options):
            return op, axis, options

    expected = "max", 1, {"keepdims": False, "dtype": None, "out": None, "exact": True}
    assert mc.reduce_axis(Elsewhere(), "max", 1, exact=True) == expected


@pytest.mark.parametrize("setup", ["", "sys.modules['numba'] = sys.modules['llvmlite'] = None"])
def test_mpi_is_not_started_and_numba_is_not_needed(setup):
    script = f"import sys\n{setup}\nimport mpicoll\nassert mpicoll.reduce_axis([1e100, 1, -1e100], exact=True) == 1\n"
    subprocess.run([sys.executable, "-c", script + "assert 'mpi4py.MPI' not in sys.modules"], check=True)


@pytest.fixture(params=["this CPU", "no masked loads"])
def each_kind_of_cpu(request, monkeypatch):
    if request.param == "no masked loads":
        monkeypatch.setattr("mpicoll.native.emitter._has_masks", lambda: False)
        monkeypatch.setattr(axis_kernels, "_compile", functools.cache(axis_kernels._compile.__wrapped__))
        monkeypatch.setattr("mpicoll.reduction.axis._cached_plan", plan_for)


def between_guard_pages(array, at_end):
    """A copy that touches a page which cannot be read."""
    room = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for page in (0, room + mmap.PAGESIZE):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + page), mmap.PAGESIZE, 0) == 0
    copy = np.ndarray(array.shape, array.dtype, memory, mmap.PAGESIZE + at_end * (room - array.nbytes))
    copy[...] = array
    return copy


@pytest.mark.parametrize(
    ("shape", "cut", "axis"),
    [
        ((1001,), np.s_[:], 0),
        ((255,), np.s_[::2], 0),
        ((5, 127), np.s_[:, ::-2], 0),
        ((3, 701), np.s_[:, ::7], 1),
        ((128, 4), np.s_[:, 1:], 1),
        ((333, 5), np.s_[:], 0),
        ((21, 9000), np.s_[:], 0),
        ((9, 4, 3), np.s_[:], 1),
        ((35, 200, 49), np.s_[:], (0, 2)),
    ],
)
@pytest.mark.usefixtures("each_kind_of_cpu")
def test_each_order_of_loops_stays_inside_its_arrays(shape, cut, axis):
    original = sample(np.random.default_rng(7), shape, "i2", "sum")
    for at_end in (False, True):
        out = between_guard_pages(np.zeros_like(original[cut].sum(axis)), at_end)
        mc.reduce_axis(between_guard_pages(original, at_end)[cut], axis=axis, out=out)
        np.testing.assert_array_equal(out, original[cut].sum(axis))


@pytest.mark.parametrize("dtype", [np.dtype("f2"), BFLOAT16], ids=str)
def test_min_and_max_order_every_half_precision_value(kernels, dtype):
    values = np.arange(1 << 16, dtype="u2").view(dtype)
    x = np.stack([values, np.random.default_rng(8).permutation(values)])
    for op in ("min", "max"):
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(mc.reduce_axis(x, op, 0).astype("f4"), getattr(np, op)(x.astype("f4"), 0))
