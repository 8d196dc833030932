"""Derivatives of elementwise functions: for each input, its gradient from the result's gradient `g`, the result `y`
and the inputs. None marks an input on which the result depends only in steps."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

_LN2, _LN10 = math.log(2), math.log(10)


def _chosen(g: Any, y: Any, this: Any, other: Any) -> Any:
    """A tie shares the gradient equally, as a central difference does."""
    return np.where(this == y, np.where(other == y, g / 2, g), 0)


def _by_base(g: Any, y: Any, base: Any, exponent: Any) -> Any:
    lowered = exponent - (exponent != 0)  # so that x ** 0 has slope 0 at 0, and not 0 * inf
    return g * exponent * base**lowered


def _by_exponent(g: Any, y: Any, base: Any, exponent: Any) -> Any:
    return g * y * np.log(base + (base == 0))


def at_least(x: Any, low: Any) -> Any:
    return np.clip(x, low, None)


def at_most(x: Any, high: Any) -> Any:
    return np.clip(x, None, high)


_ROWS: list[tuple[Any, ...]] = [
    ((np.positive, np.conjugate, np.real, np.copy), lambda g, y, x: g),
    (np.negative, lambda g, y, x: -g),
    ((np.absolute, np.fabs), lambda g, y, x: g * np.sign(x)),
    (np.square, lambda g, y, x: g * 2 * x),
    (np.sqrt, lambda g, y, x: g / (2 * y)),
    (np.cbrt, lambda g, y, x: g / (3 * y * y)),
    (np.reciprocal, lambda g, y, x: -g * y * y),
    (np.exp, lambda g, y, x: g * y),
    (np.exp2, lambda g, y, x: g * y * _LN2),
    (np.expm1, lambda g, y, x: g * (y + 1)),
    (np.log, lambda g, y, x: g / x),
    (np.log2, lambda g, y, x: g / (x * _LN2)),
    (np.log10, lambda g, y, x: g / (x * _LN10)),
    (np.log1p, lambda g, y, x: g / (1 + x)),
    (np.sin, lambda g, y, x: g * np.cos(x)),
    (np.cos, lambda g, y, x: -g * np.sin(x)),
    (np.tan, lambda g, y, x: g * (1 + y * y)),
    (np.arcsin, lambda g, y, x: g / np.sqrt(1 - x * x)),
    (np.arccos, lambda g, y, x: -g / np.sqrt(1 - x * x)),
    (np.arctan, lambda g, y, x: g / (1 + x * x)),
    (np.sinh, lambda g, y, x: g * np.cosh(x)),
    (np.cosh, lambda g, y, x: g * np.sinh(x)),
    (np.tanh, lambda g, y, x: g * (1 - y * y)),
    (np.arcsinh, lambda g, y, x: g / np.sqrt(x * x + 1)),
    (np.arccosh, lambda g, y, x: g / np.sqrt(x * x - 1)),
    (np.arctanh, lambda g, y, x: g / (1 - x * x)),
    ((np.deg2rad, np.radians), lambda g, y, x: np.deg2rad(g)),
    ((np.rad2deg, np.degrees), lambda g, y, x: np.rad2deg(g)),
    (np.nan_to_num, lambda g, y, x: np.where(np.isfinite(x), g, 0)),
    ((np.sign, np.floor, np.ceil, np.trunc, np.rint, np.round, np.imag, np.spacing), None),
    (np.add, lambda g, y, a, b: g, lambda g, y, a, b: g),
    (np.subtract, lambda g, y, a, b: g, lambda g, y, a, b: -g),
    (np.multiply, lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    (np.divide, lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b),
    ((np.power, np.float_power), _by_base, _by_exponent),
    (
        (np.maximum, np.minimum, np.fmax, np.fmin, at_least, at_most),
        lambda g, y, a, b: _chosen(g, y, a, b),
        lambda g, y, a, b: _chosen(g, y, b, a),
    ),
    (np.remainder, lambda g, y, a, b: g, lambda g, y, a, b: -g * (a // b)),
    (np.fmod, lambda g, y, a, b: g, lambda g, y, a, b: -g * np.trunc(a / b)),
    (np.floor_divide, None, None),
    (np.heaviside, None, lambda g, y, a, b: np.where(a == 0, g, 0)),
    (np.hypot, lambda g, y, a, b: g * a / y, lambda g, y, a, b: g * b / y),
    (np.arctan2, lambda g, y, a, b: g * b / (a * a + b * b), lambda g, y, a, b: -g * a / (a * a + b * b)),
    (np.logaddexp, lambda g, y, a, b: g * np.exp(a - y), lambda g, y, a, b: g * np.exp(b - y)),
    (np.logaddexp2, lambda g, y, a, b: g * np.exp2(a - y), lambda g, y, a, b: g * np.exp2(b - y)),
    (np.copysign, lambda g, y, a, b: g * np.sign(a) * np.sign(y), None),
    (np.ldexp, lambda g, y, a, b: np.ldexp(g, b), None),
    (np.nextafter, lambda g, y, a, b: g, None),
    (np.where, None, lambda g, y, c, a, b: np.where(c, g, 0), lambda g, y, c, a, b: np.where(c, 0, g)),
    (
        np.clip,
        lambda g, y, x, low, high: np.where(x == y, g, 0),
        lambda g, y, x, low, high: np.where((x != y) & (high != y), g, 0),
        lambda g, y, x, low, high: np.where((x != y) & (high == y), g, 0),
    ),
]

SLOPES: dict[Any, list[Callable[..., Any] | None]] = {
    function: slopes
    for functions, *slopes in _ROWS
    for function in (functions if isinstance(functions, tuple) else (functions,))
}
# Functions with two results go by the result's number too.
SLOPES[np.divmod, 0], SLOPES[np.divmod, 1] = SLOPES[np.floor_divide], SLOPES[np.remainder]
SLOPES[np.modf, 0], SLOPES[np.modf, 1] = SLOPES[np.positive], SLOPES[np.trunc]
SLOPES[np.frexp, 0] = [lambda g, y, x: np.ldexp(g, -np.frexp(x)[1])]
