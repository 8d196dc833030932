"""Writes CUDA source by running NumPy code on `Value`s, so the op table and the accumulators need no second copy.

The source includes no header, so NVRTC alone compiles it, and quickly.
"""

from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from mpicoll.reduction.types import kind

PRELUDE = """\
typedef long long Index;
struct Half { unsigned short bits; };
struct Brain { unsigned short bits; };
template <class T> struct Complex { T re, im; };
template <class T, int N> struct Fields { T field[N]; };
template <class T, int N> struct alignas(sizeof(T) > 16 ? alignof(T) : sizeof(T) * N) Pack { T item[N]; };

template <class To, class From> __device__ inline To view(From from) {
    union { From from; To to; } both = {from};
    return both.to;
}
__device__ inline float widen(Half x) {
    float y;
    asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
    return y;
}
__device__ inline Half toHalf(float x) {
    Half y;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
    return y;
}
__device__ inline float widen(Brain x) { return view<float>((unsigned)x.bits << 16); }
__device__ inline Brain toBrain(float x) {
    const unsigned bits = view<unsigned>(x);
    return {(unsigned short)(x != x ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)};
}
#define ON_COMPLEX(Result, name) template <class T> __device__ inline Result name(Complex<T> a, Complex<T> b)
ON_COMPLEX(Complex<T>, operator+) { return {a.re + b.re, a.im + b.im}; }
ON_COMPLEX(Complex<T>, operator-) { return {a.re - b.re, a.im - b.im}; }
ON_COMPLEX(Complex<T>, operator*) { return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; }
ON_COMPLEX(bool, operator==) { return a.re == b.re && a.im == b.im; }
ON_COMPLEX(bool, operator!=) { return !(a == b); }
ON_COMPLEX(bool, operator<) { return a == a && b == b && (a.re < b.re || (a.re == b.re && a.im < b.im)); }
ON_COMPLEX(bool, operator>) { return b < a; }
"""

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}
_TYPES = {
    "bool": "unsigned char",
    **{f"int{bits}": f"signed {name}" for bits, name in _INTEGERS.items()},
    **{f"uint{bits}": f"unsigned {name}" for bits, name in _INTEGERS.items()},
    "float16": "Half",
    "bfloat16": "Brain",
    "float32": "float",
    "float64": "double",
    "complex64": "Complex<float>",
    "complex128": "Complex<double>",
}
_BOOL, _FLOAT32 = np.dtype(bool), np.dtype(np.float32)

# `wide` is the type in which integers may wrap. Floats use their own.
_FORMULAS: dict[Any, str] = {
    np.add: "({wide}){0} + ({wide}){1}",
    np.subtract: "({wide}){0} - ({wide}){1}",
    np.multiply: "({wide}){0} * ({wide}){1}",
    np.square: "({wide}){0} * ({wide}){0}",
    np.divide: "{0} / {1}",
    np.fmod: "{0} % {1}",
    np.floor_divide: "{0} / {1} - ({0} % {1} != 0 && ({0} > 0) != ({1} > 0))",
    np.absolute: "{0} > 0 ? {0} : 0 - {0}",
    np.minimum: "{0} != {0} || {0} < {1} ? {0} : {1}",
    np.maximum: "{0} != {0} || {0} > {1} ? {0} : {1}",
    np.logical_and: "{0} && {1}",
    np.logical_or: "{0} || {1}",
    np.bitwise_and: "{0} & {1}",
    np.bitwise_or: "{0} | {1}",
    np.bitwise_xor: "{0} ^ {1}",
    np.right_shift: "{0} >> {1}",
    np.equal: "{0} == {1}",
    np.not_equal: "{0} != {1}",
    np.less: "{0} < {1}",
    np.greater: "{0} > {1}",
    np.greater_equal: "{0} >= {1}",
    np.isnan: "{0} != {0}",
    np.isfinite: "{0} - {0} == {0} - {0}",
}


class Unsupported(TypeError):
    """There is no CUDA code for this dtype or ufunc."""


def c_type(dtype: np.dtype) -> str:
    if dtype.subdtype:
        return f"Fields<{c_type(dtype.base)}, {dtype.shape[0]}>"
    if dtype.name not in _TYPES or not dtype.isnative:
        raise Unsupported(f"there is no GPU kernel for dtype {dtype}")
    return _TYPES[dtype.name]


def real_dtype(dtype: np.dtype) -> np.dtype:
    return np.finfo(dtype).dtype if kind(dtype) == "c" else dtype


def _is_half(dtype: np.dtype) -> bool:
    return kind(dtype) == "f" and dtype.itemsize < 4


class Code:
    """Statements without a branch, each of which names one value."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def __str__(self) -> str:
        return "\n    ".join(self._lines)

    def define(self, dtype: np.dtype, expression: str) -> "Value":
        value = Value(self, f"v{len(self._lines)}", dtype)
        self._lines.append(f"const {c_type(dtype)} {value} = {expression};")
        return value

    def load(self, dtype: np.dtype, place: str) -> "Value":
        return self.define(dtype, f"{place} != 0" if dtype == _BOOL else place)  # any byte but 0 is True

    def store(self, place: str, value: "Value") -> None:
        self._lines.append(f"{place} = {value};")

    def returning(self, value: "Value") -> str:
        return f"{self} return {value};"

    def convert(self, operand: Any, dtype: np.dtype) -> "Value":
        """A value, or a number from Python, as this type."""
        if isinstance(operand, Value):
            return operand.astype(dtype)
        number = np.array(operand).astype(real_dtype(dtype))
        bits = np.dtype(f"u{number.itemsize}")
        return self.define(bits, f"{int(number.view(bits)):#x}ULL").view(number.dtype).astype(dtype)


class Value(NDArrayOperatorsMixin):
    """One element in a kernel, with NumPy's meaning for its casts and ufuncs."""

    def __init__(self, code: Code, name: str, dtype: np.dtype) -> None:
        self._code, self._name, self.dtype = code, name, dtype

    def __str__(self) -> str:
        return self._name

    def view(self, dtype: Any) -> "Value":
        return self._code.define(np.dtype(dtype), f"view<{c_type(np.dtype(dtype))}>({self})")

    def astype(self, dtype: Any) -> "Value":
        dtype, define = np.dtype(dtype), self._code.define
        if dtype == self.dtype:
            return self
        if _is_half(self.dtype):
            return define(_FLOAT32, f"widen({self})").astype(dtype)
        if dtype == _BOOL:
            return self != 0
        if kind(dtype) == "c":
            real, imaginary = (self._code.convert(part, real_dtype(dtype)) for part in self._parts())
            return define(dtype, f"{{{real}, {imaginary}}}")
        if kind(self.dtype) == "c":
            return self._parts()[0].astype(dtype)
        if _is_half(dtype):
            return define(dtype, f"to{c_type(dtype)}({self.astype(_FLOAT32)})")
        if kind(self.dtype) == "f" and kind(dtype) in "iu":  # so that it wraps, where CUDA's own cast would saturate
            whole = f"{self} < 0 ? (unsigned long long)(long long){self} : (unsigned long long){self}"
            return define(dtype, f"({c_type(dtype)})({whole})")
        return define(dtype, f"({c_type(dtype)}){self}")

    def _parts(self) -> list[Any]:
        if kind(self.dtype) != "c":
            return [self, 0]
        return [self._code.define(real_dtype(self.dtype), f"{self}.{part}") for part in ("re", "im")]

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> "Value":
        if method != "__call__" or options or ufunc not in _FORMULAS:
            raise Unsupported(f"there is no GPU kernel for {ufunc.__name__}")
        if ufunc is np.divide and kind(self.dtype) == "c":  # only ever by a count
            real, imaginary = (part / operands[1] for part in self._parts())
            return self._code.define(self.dtype, f"{{{real}, {imaginary}}}")
        given = (getattr(operand, "dtype", type(operand)) for operand in operands)
        *dtypes, result = ufunc.resolve_dtypes((*given, None))
        if _is_half(dtypes[0]):
            raise Unsupported(f"there is no GPU kernel for {ufunc.__name__} in {dtypes[0]}")
        wide = c_type(np.dtype(f"u{max(4, result.itemsize)}") if kind(result) in "iu" else result)
        formula = _FORMULAS[ufunc].format(*map(self._code.convert, operands, dtypes), wide=wide)
        return self._code.define(result, formula)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> "Value":
        if function is np.full_like:
            return self._code.convert(arguments[1], self.dtype)
        if function is not np.where:
            raise Unsupported(f"there is no GPU kernel for {function.__name__}")
        condition, *choices = arguments
        dtype = np.result_type(*(getattr(choice, "dtype", choice) for choice in choices))
        chosen, otherwise = (self._code.convert(choice, dtype) for choice in choices)
        return self._code.define(dtype, f"{condition} ? {chosen} : {otherwise}")
