"""A SIMD vector in code being generated, with NumPy's meaning for its casts and ufuncs."""

import platform
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from mpicoll.native import jit


class Unsupported(Exception):
    """There is no vector code for this dtype, cast or ufunc."""


_FLOAT32, _UINT32 = np.dtype(np.float32), np.dtype(np.uint32)
_FLOATS = {"float32": ir.FloatType(), "float64": ir.DoubleType()}
_HALVES = ("float16", "bfloat16")  # held as their bits: they are only ever cast to and from float32
_FLOAT_INSTRUCTIONS = {np.add: "fadd", np.multiply: "fmul"}
_INTEGER_INSTRUCTIONS = {
    np.add: "add",
    np.multiply: "mul",
    np.bitwise_and: "and_",
    np.bitwise_or: "or_",
    np.bitwise_xor: "xor",
}
_BOOL_INSTRUCTIONS: dict[Any, str] = {
    **dict.fromkeys((np.logical_and, np.bitwise_and, np.minimum), "and_"),
    **dict.fromkeys((np.logical_or, np.bitwise_or, np.maximum), "or_"),
    np.bitwise_xor: "xor",
}
_COMPARISONS = {np.minimum: "<", np.maximum: ">"}


def element_type(dtype: np.dtype) -> ir.Type:
    if dtype.name in _FLOATS:
        return _FLOATS[dtype.name]
    if dtype.kind in "biu" or dtype.name in _HALVES:
        return ir.IntType(8 * dtype.itemsize)
    raise Unsupported(dtype)


class Lanes(NamedTuple):
    builder: ir.IRBuilder
    value: ir.Value
    dtype: np.dtype

    @classmethod
    def load(cls, builder: ir.IRBuilder, address: ir.Value, dtype: np.dtype, width: int) -> "Lanes":
        pointer = builder.inttoptr(address, ir.VectorType(element_type(dtype), width).as_pointer())
        loaded = cls(builder, builder.load(pointer, align=1), dtype)
        return loaded._nonzero() if dtype.kind == "b" else loaded  # NumPy takes any byte but 0 as True

    def store(self, address: ir.Value) -> None:
        self.builder.store(self.value, self.builder.inttoptr(address, self.value.type.as_pointer()), align=1)

    def astype(self, dtype: np.dtype) -> "Lanes":
        if dtype == self.dtype:
            return self
        if self.dtype.name in _HALVES:
            return self._widen_half().astype(dtype)
        if dtype.kind == "b":
            return self._nonzero()
        if dtype.name in _HALVES and self.dtype == _FLOAT32:
            return self._narrow_to_half(dtype)
        grows, signed = dtype.itemsize > self.dtype.itemsize, self.dtype.kind == "i"
        if dtype.name in _FLOATS and self._is_float:
            return self._cast("fpext" if grows else "fptrunc", dtype)
        if dtype.name in _FLOATS:
            return self._cast("sitofp" if signed else "uitofp", dtype)
        if dtype.kind in "iu" and not self._is_float:
            return self._cast(("sext" if signed else "zext") if grows else "trunc", dtype)
        raise Unsupported(self.dtype, dtype)

    def apply(self, ufunc: Any, other: "Lanes | None" = None) -> "Lanes":
        if ufunc is np.square:
            return self.apply(np.multiply, self)
        if other is None or self.dtype.name in _HALVES:
            raise Unsupported(ufunc, self.dtype)
        builder, left, right = self.builder, self.value, other.value
        table: dict[Any, str] = (
            _BOOL_INSTRUCTIONS
            if self.dtype.kind == "b"
            else _FLOAT_INSTRUCTIONS
            if self._is_float
            else _INTEGER_INSTRUCTIONS
        )
        if ufunc in table:
            return self._replace(value=getattr(builder, table[ufunc])(left, right))
        if ufunc not in _COMPARISONS:
            raise Unsupported(ufunc, self.dtype)
        if self._is_float:
            is_nan = builder.fcmp_unordered("uno", left, left)
            wins = builder.or_(builder.fcmp_ordered(_COMPARISONS[ufunc], left, right), is_nan)
        else:
            compare = builder.icmp_signed if self.dtype.kind == "i" else builder.icmp_unsigned
            wins = compare(_COMPARISONS[ufunc], left, right)
        return self._replace(value=builder.select(wins, left, right))

    def divide(self, divisor: int) -> "Lanes":
        """Integers truncate toward zero."""
        if divisor == 1:
            return self
        instruction = "fdiv" if self._is_float else "sdiv" if self.dtype.kind == "i" else "udiv"
        return self._replace(value=getattr(self.builder, instruction)(self.value, self._constant(divisor)))

    @property
    def _is_float(self) -> bool:
        return self.dtype.name in _FLOATS

    def _vector_of(self, element: ir.Type) -> ir.VectorType:
        return ir.VectorType(element, self.value.type.count)

    def _constant(self, number: int) -> ir.Constant:
        return ir.Constant(self.value.type, [float(number) if self._is_float else number] * self.value.type.count)

    def _cast(self, instruction: str, dtype: np.dtype) -> "Lanes":
        value = getattr(self.builder, instruction)(self.value, self._vector_of(element_type(dtype)))
        return Lanes(self.builder, value, dtype)

    def _nonzero(self) -> "Lanes":
        compare = self.builder.fcmp_unordered if self._is_float else self.builder.icmp_unsigned
        return self._replace(value=compare("!=", self.value, self._constant(0)))._cast("zext", np.dtype(bool))

    def _half_vector(self) -> ir.VectorType:
        if platform.machine() != "aarch64" and "+f16c" not in jit.cpu_features():
            raise Unsupported("this CPU cannot convert float16")
        return self._vector_of(ir.HalfType())

    def _widen_half(self) -> "Lanes":
        if self.dtype.name == "float16":
            return self._replace(value=self.builder.bitcast(self.value, self._half_vector()))._cast("fpext", _FLOAT32)
        bits = self._cast("zext", _UINT32)
        return bits._replace(value=self.builder.shl(bits.value, bits._constant(16)))._cast("bitcast", _FLOAT32)

    def _narrow_to_half(self, dtype: np.dtype) -> "Lanes":
        builder = self.builder
        if dtype.name == "float16":
            return self._replace(value=builder.fptrunc(self.value, self._half_vector()))._cast("bitcast", dtype)
        # Rounds to nearest even by hand, because the CPU's own instruction flushes subnormal numbers to zero.
        bits = self._cast("bitcast", _UINT32)
        high = builder.lshr(bits.value, bits._constant(16))
        bias = builder.add(builder.and_(high, bits._constant(1)), bits._constant(0x7FFF))
        rounded = builder.lshr(builder.add(bits.value, bias), bits._constant(16))
        quiet_nan = builder.or_(high, bits._constant(0x40))
        is_nan = builder.fcmp_unordered("uno", self.value, self.value)
        return bits._replace(value=builder.select(is_nan, quiet_nan, rounded))._cast("trunc", dtype)
