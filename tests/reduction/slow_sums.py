"""Slow, plain answers to compare with."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [np.dtype("f2"), BFLOAT16, np.dtype("f4"), np.dtype("f8")]


def round_fraction(value, dtype):
    """The nearest float of the dtype, ties to even, as a Python float."""
    if value == 0:
        return 0.0
    info = ml_dtypes.finfo(dtype)
    exponent = value.numerator.bit_length() - value.denominator.bit_length()
    exponent -= Fraction(2) ** exponent > abs(value)
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    rounded = round(value / unit) * unit
    size = math.inf if abs(rounded) > Fraction(float(info.max)) else abs(float(rounded))
    return size if value > 0 else -size


def exact_value(values, op, dtype):
    if special := [abs(value) if op == "sum_sqr" else value for value in values if not math.isfinite(value)]:
        return sum(special)
    total = sum(Fraction(value) ** (2 if op == "sum_sqr" else 1) for value in values)
    if op == "mean":
        scale = 2**64 if abs(total) > 2**1000 else 1
        mean = round_fraction(total / scale, np.float64) / len(values) * scale
        return mean and round_fraction(Fraction(mean), dtype)
    return round_fraction(total, dtype)


def exact_rows(x, op="sum", dtype=None):
    """The exact reduction of `x` along its first axis."""
    dtype = np.dtype(dtype or x.dtype)
    if dtype.kind == "c":
        result = np.empty(x.shape[1:], dtype)
        result.real, result.imag = (exact_rows(part, op, result.real.dtype) for part in (x.real, x.imag))
        return result
    columns = (x if x.dtype.kind in "iu" else x.astype(np.float64)).reshape(len(x), -1).T.tolist()
    return np.array([exact_value(column, op, dtype) for column in columns]).astype(dtype).reshape(x.shape[1:])


def hard_columns(rng, dtype, height, width):
    """Columns whose sums tie, cancel, overflow, underflow or are not finite."""
    info = ml_dtypes.finfo(dtype)
    lowest, highest = info.minexp - info.nmant, info.maxexp - 1
    centre = rng.choice([lowest + 2, 0, highest - 1], width)
    spread = rng.choice([1, info.nmant + 2, highest - lowest], width)
    exponent = np.clip(centre + rng.integers(-spread, spread + 1, (height, width)), lowest, highest)
    mantissa = np.where(rng.random(width) < 0.5, 1.0, rng.uniform(1, 1.99, (height, width)))
    x = np.ldexp(mantissa, exponent) * rng.choice([-1, 1], (height, width))
    pairs = (height - 1) // 2
    x[height - pairs :, ::2] = -x[:pairs, ::2]
    if height > 2:
        x[:, 1::8] = 0
        x[:3, 1::8] = [[4.0], [2.0 ** (1 - info.nmant)], [2.0**lowest]]
        x[2, 1::16] *= -1
    special = rng.random((height, width)) < 0.15 / height
    x[special] = rng.choice([np.inf, -np.inf, np.nan, -0.0], special.sum())
    return rng.permuted(x, axis=0).astype(dtype)


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    wide = np.complex128 if actual.dtype.kind == "c" else np.float64
    actual, expected = (array.astype(wide).reshape(-1).view(np.float64) for array in (actual, expected))
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual) & (actual == 0), np.signbit(expected) & (expected == 0))
