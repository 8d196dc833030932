"""Lets arithmetic written for NumPy arrays generate vector code instead."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.lib.mixins import NDArrayOperatorsMixin

from mpicoll.native.lanes import Lanes, Unsupported, element_type

_BOOL, _INDEX = np.dtype(bool), ir.IntType(32)
_COMPARISONS = {np.less: "<", np.greater: ">", np.greater_equal: ">=", np.equal: "==", np.not_equal: "!="}
# Instructions for floats, signed and unsigned integers.
_INSTRUCTIONS: dict[Any, dict[str, str]] = {
    np.subtract: {"f": "fsub", "i": "sub", "u": "sub"},
    np.right_shift: {"i": "ashr", "u": "lshr"},
    np.true_divide: {"f": "fdiv"},
    np.fmod: {"i": "srem", "u": "urem"},
    np.floor_divide: {"i": "sdiv", "u": "udiv"},  # the same as NumPy's only where nothing remains
}


class Vector(NDArrayOperatorsMixin):
    """`Lanes` with operators, ufuncs, `np.where` and `np.full_like`. A comparison gives a mask, of one bit a lane."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value, dtype: Any) -> None:
        self.builder, self.value, self.dtype = builder, value, np.dtype(dtype)

    @classmethod
    def full(cls, builder: ir.IRBuilder, width: int, number: Any, dtype: np.dtype) -> "Vector":
        """`number` in every lane. It is a Python or NumPy number, or a generated integer."""
        if isinstance(number, ir.Value):
            one = builder.insert_element(ir.VectorType(number.type, 1)(None), number, _INDEX(0))
            return cls(builder, one, np.int64).astype(dtype).pick([0] * width)
        element, scalar = element_type(dtype), np.array(number).astype(dtype)
        scalar = scalar.view(f"i{dtype.itemsize}") if isinstance(element, ir.IntType) else scalar
        return cls(builder, ir.VectorType(element, width)([scalar.item()] * width), dtype)

    @staticmethod
    def interleave(vectors: Sequence["Vector"]) -> "Vector":
        """The first lane of each, then the second lane of each, and so on."""
        joined, width = vectors[0], vectors[0].width
        for vector in vectors[1:]:
            padded = vector.pick([lane % width for lane in range(joined.width)])
            joined = joined.pick(range(joined.width + width), padded)
        return joined.pick([each * width + lane for lane in range(width) for each in range(len(vectors))])

    @property
    def lanes(self) -> Lanes:
        return Lanes(self.builder, self.value, self.dtype)

    @property
    def width(self) -> int:
        return self.value.type.count

    def astype(self, dtype: Any) -> "Vector":
        return Vector(*self.lanes.astype(np.dtype(dtype)))

    def view(self, dtype: Any) -> "Vector":
        vector_type = ir.VectorType(element_type(np.dtype(dtype)), self.width)
        return Vector(self.builder, self.builder.bitcast(self.value, vector_type), dtype)

    def pick(self, indices: Sequence[int], other: "Vector | None" = None) -> "Vector":
        """The lanes at these indices, which count on through `other`'s."""
        order = ir.VectorType(_INDEX, len(indices))(list(indices))
        following = self.value if other is None else other.value
        return Vector(self.builder, self.builder.shuffle_vector(self.value, following, order), self.dtype)

    def choose(self, *choices: Any) -> "Vector":
        """The first choice where this mask is set, and the second elsewhere."""
        model = next(choice for choice in choices if isinstance(choice, Vector))
        chosen = self.builder.select(self.value, *(model._operand(choice).value for choice in choices))
        return Vector(self.builder, chosen, model.dtype)

    def any(self) -> ir.Value:
        """Whether this mask has a lane set."""
        return intrinsic(self.builder, "vector.reduce.or", self.value, result=ir.IntType(1))

    def as_read(self) -> "Vector":
        """What NumPy makes of these bytes: it takes any but 0 as True."""
        return self.view(np.uint8).astype(bool) if self.dtype == _BOOL else self

    def byteswap(self) -> "Vector":
        bits = self.view(f"u{self.dtype.itemsize}")
        return Vector(self.builder, intrinsic(self.builder, "bswap", bits.value), bits.dtype).view(self.dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any) -> "Vector":
        builder, (left, *others) = self.builder, (self._operand(each) for each in inputs)
        right = others[0] if others else None
        if ufunc is np.absolute and self.dtype.kind == "f":
            return Vector(builder, intrinsic(builder, "fabs", left.value), self.dtype)
        if ufunc is np.isfinite:
            return abs(left) < np.inf
        if ufunc is np.isnan:
            return Vector(builder, builder.fcmp_unordered("uno", left.value, left.value), _BOOL)
        if right is not None and ufunc in _COMPARISONS:
            ordered = builder.fcmp_unordered if ufunc is np.not_equal else builder.fcmp_ordered
            compare = {"f": ordered, "i": builder.icmp_signed}.get(self.dtype.kind, builder.icmp_unsigned)
            return Vector(builder, compare(_COMPARISONS[ufunc], left.value, right.value), _BOOL)
        if right is not None and (instruction := _INSTRUCTIONS.get(ufunc, {}).get(self.dtype.kind)):
            return Vector(builder, getattr(builder, instruction)(left.value, right.value), self.dtype)
        return Vector(*left.lanes.apply(ufunc, None if right is None else right.lanes))

    def __array_function__(self, function: Any, types: Any, arguments: Sequence[Any], options: Any) -> "Vector":
        if function is np.full_like:
            return self._operand(arguments[1])
        if function is not np.where:
            raise Unsupported(function)
        return arguments[0].choose(*arguments[1:])

    def _operand(self, value: Any) -> "Vector":
        return value if isinstance(value, Vector) else Vector.full(self.builder, self.width, value, self.dtype)


def intrinsic(builder: ir.IRBuilder, name: str, *values: ir.Value, result: ir.Type | None = None) -> ir.Value:
    """Call one of LLVM's own functions. It corrects the types in the name itself, so that need only be unique."""
    signature = ir.FunctionType(values[0].type if result is None else result, [value.type for value in values])
    unique = f"llvm.{name}.{''.join(filter(str.isalnum, str(signature)))}"
    return builder.call(builder.module.globals.get(unique) or ir.Function(builder.module, signature, unique), values)
