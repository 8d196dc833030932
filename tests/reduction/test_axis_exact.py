import math

import numpy as np
import pytest
from slow_sums import BFLOAT16, FLOATS, assert_same_bits, exact_rows, hard_columns

import mpicoll as mc
from mpicoll.reduction.exact import exact_partial, round_digits
from mpicoll.reduction.ops import OPS
from mpicoll.reduction.types import reduction_for

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.mark.parametrize("op", ["sum", "mean"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_hard_sums_are_correctly_rounded_along_either_axis(dtype, op):
    rng = np.random.default_rng(0)
    for height, width in [(1, 40), (2, 200), (3, 200), (7, 100), (70, 35), (300, 3)]:
        x = hard_columns(rng, dtype, height, width)
        expected = exact_rows(x, op)
        assert_same_bits(mc.reduce_axis(x, op, 0, exact=True), expected)
        assert_same_bits(mc.reduce_axis(x.T.copy(), op, 1, exact=True), expected)


@pytest.mark.parametrize(("source", "result"), [("f8", "f4"), ("f8", "f2"), ("f4", BFLOAT16), ("f2", "f8")], ids=str)
def test_another_result_type_is_rounded_to_once(source, result):
    rng = np.random.default_rng(1)
    x = np.hstack([hard_columns(rng, dtype, 5, 100).astype("f8") for dtype in (source, result)])
    with np.errstate(over="ignore"):
        x = x.astype(source)
    assert_same_bits(mc.reduce_axis(x, axis=0, dtype=result, exact=True), exact_rows(x, dtype=result))


def test_long_sums_equal_fsum():
    rng = np.random.default_rng(2)
    x = rng.standard_normal(50_000) * 10.0 ** rng.integers(-200, 200, 50_000)
    assert mc.reduce_axis(x, exact=True) == math.fsum(x)
    cancelling = rng.permutation(np.concatenate([x, -x, [1e-300]]))
    assert mc.reduce_axis(cancelling, exact=True) == 1e-300
    assert mc.reduce_axis(cancelling, "mean", exact=True) == 1e-300 / len(cancelling)


@pytest.mark.parametrize(
    ("values", "op", "expected"),
    [
        ([1e308, 1e308, -1e308], "sum", 1e308),
        ([1e308, 1e308], "sum", np.inf),
        ([2.0**999] * 200 + [-(2.0**999)] * 199, "sum", 2.0**999),
        ([1e308, 1e308], "mean", 1e308),
        ([1e308, 1e308, -np.inf], "sum", -np.inf),
        ([np.inf, -np.inf], "sum", np.nan),
        ([-0.0, -0.0], "sum", 0.0),
        ([5e-324, 1.0, -1.0], "sum", 5e-324),
        ([2**62 + 1, -(2**62)], "mean", 0.5),
        ([], "sum", 0.0),
    ],
)
def test_edges(values, op, expected):
    assert_same_bits(mc.reduce_axis(np.array(values), op, exact=True), expected)


def test_complex_numbers_and_squares():
    rng = np.random.default_rng(3)
    x = hard_columns(rng, "f4", 9, 120)
    assert_same_bits(mc.reduce_axis(x, "sum_sqr", 0, exact=True), exact_rows(x, "sum_sqr"))
    z = x.view("c8")[:, ::2]
    assert_same_bits(mc.reduce_axis(z, axis=0, exact=True), exact_rows(z))
    assert_same_bits(mc.reduce_axis(z[:, 3].astype(">c16"), "mean", exact=True), exact_rows(z[:, 3], "mean", "c16"))


@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
def test_partials_of_any_pieces_add_up(dtype):
    x = hard_columns(np.random.default_rng(4), np.finfo(dtype).dtype, 11, 64).view(dtype)
    for op in ("sum", "mean"):
        reduction = reduction_for(OPS[op], x.dtype)
        partial = sum(exact_partial(piece, reduction, (0,)) for piece in np.split(x, [3, 3, 10]))
        assert_same_bits(round_digits(partial, reduction, len(x)), exact_rows(x, op))


def test_what_never_rounds_is_taken_and_the_rest_is_refused():
    assert mc.reduce_axis(np.array([2**60, 1]), exact=True) == 2**60 + 1
    assert mc.reduce_axis(np.array([1.0, 2.0]), "max", exact=True) == 2
    for dtype, options in [
        ("f8", {"op": "prod"}),
        ("f8", {"op": "sum_sqr"}),
        ("c8", {"op": "sum_sqr"}),
        ("f8", {"op": np.hypot}),
        ("f8", {"dtype": "i8"}),
        (np.longdouble, {}),
    ]:
        with pytest.raises(mc.Error, match="exact=True"):
            mc.reduce_axis(np.ones(3, dtype), exact=True, **options)
