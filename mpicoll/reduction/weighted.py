"""The arithmetic of a weighted mean: scale each input, sum, and divide by the sum of the weights."""

import ctypes
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from mpicoll import native
from mpicoll.errors import ArgumentTypeError
from mpicoll.payloads.devices import CPU
from mpicoll.reduction.accumulators import FLOAT64, convert
from mpicoll.reduction.exact import by_parts
from mpicoll.reduction.types import Reduction, kind

Pass = Callable[[np.ndarray, float, np.ndarray], None]  # from bytes and a factor, to bytes
_WIDTH = 16


def weighted_reduction(mean: Reduction, is_wide: bool) -> Reduction:
    """The mean, with the type that scaled inputs are summed in as its accumulator."""
    if kind(mean.source) not in "biufc":
        raise ArgumentTypeError(f"weight= needs numbers, not {mean.source}")
    is_wide = is_wide or kind(mean.source) not in "fc" or kind(mean.result) not in "fc"
    return mean._replace(accumulator=np.promote_types(mean.accumulator, FLOAT64) if is_wide else mean.accumulator)


def normalized(weights: list[float]) -> list[float]:
    """Scaled by a power of two, which rounds nothing, to a sum below 1, so that no scaled sum can overflow."""
    exponent = math.frexp(max(weights))[1] + len(weights).bit_length()
    return [math.ldexp(weight, -exponent) for weight in weights]


def apply_factor(ufunc: np.ufunc, values: Any, factor: Any, dtype: np.dtype) -> Any:
    """Multiply or divide in at least `float64`, and round once."""
    wide = FLOAT64 if values.dtype.itemsize <= 4 else np.promote_types(values.dtype, FLOAT64)
    return convert(ufunc(values.astype(wide), factor), dtype)


def scaler(reduction: Reduction, device: str = CPU) -> Pass:
    real = by_parts(reduction)
    return _pass(np.multiply, real.source, real.accumulator, device)


def divider(reduction: Reduction, device: str = CPU) -> Pass:
    real = by_parts(reduction)
    return _pass(np.true_divide, real.accumulator, real.result, device)


def _pass(ufunc: np.ufunc, source: np.dtype, target: np.dtype, device: str) -> Pass:
    if device != CPU:
        from mpicoll.gpu.kernels import factor_pass

        return factor_pass(ufunc, source, target)
    compiled = None if native.why_unavailable() else _compile(ufunc, source, target)

    def run(values: np.ndarray, factor: float, results: np.ndarray) -> None:
        if compiled:
            cell = np.array(factor)
            compiled(*map(native.address_of, (values, cell, results)), len(values) // source.itemsize)
        else:
            with np.errstate(all="ignore"):
                results.view(target)[...] = apply_factor(ufunc, values.view(source), factor, target)

    return run


@cache
def _compile(ufunc: np.ufunc, source: np.dtype, target: np.dtype) -> Callable[..., None] | None:
    from mpicoll.native.emitter import Emitter, Word
    from mpicoll.native.lanes import Unsupported

    code = Emitter(4)
    values, cell, results, count = code.arguments
    factor = code.load(cell, FLOAT64, 1).pick([0] * _WIDTH)

    def step(index: Word, lanes: Word | None) -> None:
        loaded = code.load(values + index * source.itemsize, source, _WIDTH, lanes).as_read()
        code.store(apply_factor(ufunc, loaded, factor, target), results + index * target.itemsize, lanes)

    try:
        code.each_vector(count, _WIDTH, step)
    except Unsupported:
        return None
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(code.compile())
