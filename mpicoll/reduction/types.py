"""The type rules: what a reduction returns, and what it works in."""

from enum import Enum
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mpicoll.errors import ArgumentTypeError
from mpicoll.reduction.ops import Op


class Form(Enum):
    """How far along a value is, which fixes its dtype."""

    RAW = "an input"
    PARTIAL = "some inputs, combined in the accumulator's type"
    FINAL = "the result"


class Reduction(NamedTuple):
    op: Op
    source: np.dtype
    accumulator: np.dtype
    result: np.dtype

    def dtype(self, form: Form) -> np.dtype:
        return self.source if form is Form.RAW else self.accumulator if form is Form.PARTIAL else self.result


def kind(dtype: np.dtype) -> str:
    """NumPy's letter for the kind, with `ml_dtypes`' floats counted as floats."""
    if dtype.type.__module__ == "ml_dtypes":
        return "f" if "float" in dtype.name else "V"
    return dtype.kind


def native(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def result_dtype(op: Op, source: np.dtype, dtype: np.dtype | None = None, out: np.dtype | None = None) -> np.dtype:
    """NumPy's result type, unless `dtype` names another or `out` names one of the same kind."""
    default = _numpy_result(op, native(source))
    if dtype is not None:
        if out is not None and native(out) != native(dtype):
            raise ArgumentTypeError(f"dtype={dtype} contradicts out, which is {out}")
        numeric = kind(default) in "biufc" and kind(dtype) in "biufc"
        if not (numeric or kind(dtype) == kind(default)) or (kind(default) == "c" and kind(dtype) != "c"):
            raise ArgumentTypeError(f"the {op.name} of {source} cannot be given as dtype={dtype}")
        return native(dtype)
    if out is None:
        return default
    if not np.can_cast(_standard(default), _standard(out), "same_kind") or kind(out) not in "biufcmM":
        raise ArgumentTypeError(
            f"the {op.name} of {source} is {default}, which an out of {out} cannot hold; "
            f"pass dtype=np.{out.name} as well to convert it"
        )
    return native(out)


def reduction_for(op: Op, source: np.dtype, dtype: np.dtype | None = None, out: np.dtype | None = None) -> Reduction:
    source = native(source)
    result = result_dtype(op, source, dtype, out)
    return Reduction(op, source, _accumulator(op, source, result), result)


def _standard(dtype: np.dtype) -> np.dtype:
    """The dtype itself, or `float32` for a narrower float."""
    return np.dtype(np.float32) if kind(dtype) == "f" and dtype.itemsize < 4 else dtype


@lru_cache(maxsize=1024)
def _numpy_result(op: Op, source: np.dtype) -> np.dtype:
    refusal = ArgumentTypeError(f"op {op.name!r} is not defined for dtype {source}")
    if kind(source) not in "biufcmM":
        raise refusal
    sample = np.zeros((1, 1), _standard(source))
    try:
        total = op.combine.reduce(op.before(sample) if op.before else sample)
        result = (total / 1 if op.averages else total).dtype
    except TypeError:
        raise refusal from None
    return source if result == sample.dtype else result


def _accumulator(op: Op, source: np.dtype, result: np.dtype) -> np.dtype:
    if not op.is_arithmetic or kind(source) in "mM":
        return _standard(_numpy_result(op, source))
    if kind(source) in "fc":
        return np.promote_types(_standard(source), _standard(result) if kind(result) in "fc" else np.float32)
    if kind(result) in "fc":
        return np.promote_types(np.float64, _standard(result))
    if op.averages or kind(result) == "b":
        return np.dtype(np.uint64 if kind(source) == "u" else np.int64)
    return result  # wrapping at each step gives the same bits as wrapping once
