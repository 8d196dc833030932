"""Arrays and scalars."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from mpicoll.errors import ArgumentTypeError, ArgumentValueError
from mpicoll.payloads.devices import CPU, GPU, address, on_gpu, require_current_gpu
from mpicoll.reduction.types import native
from mpicoll.transport.segment import segment_of

SCALAR_TYPES = (bool, int, float, complex, np.generic)


class ArraySpec(NamedTuple):
    """What other ranks are told about an array."""

    shape: tuple[int, ...]
    dtype: np.dtype
    scalar: bool = False
    dense: bool = True  # C-contiguous, in native byte order
    shared: tuple[str, int] | None = None  # its segment's name and its offset there, if it came from `comm.empty`
    device: str = CPU

    @property
    def size(self) -> int:
        return prod(self.shape)

    def __str__(self) -> str:
        text = f"a {native(self.dtype)} scalar" if self.scalar else f"shape {self.shape}, dtype {native(self.dtype)}"
        return f"{text}, on the GPU" if self.device == GPU else text


def as_array(value: Any) -> np.ndarray | None:
    """The value as a plain array, without a copy, or None if it is not an array or a scalar."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise ArgumentTypeError("a masked array would lose its mask: pass x.filled(...), and send the mask separately")
    if isinstance(value, (np.ndarray, *SCALAR_TYPES)):
        return np.asarray(value)
    return require_current_gpu(value) if on_gpu(value) else None


def as_output(out: Any) -> np.ndarray | None:
    if out is None:
        return None
    array = None if isinstance(out, SCALAR_TYPES) else as_array(out)
    if array is None:
        raise ArgumentTypeError(f"out must be an array, not {type(out).__name__}")
    if not (on_gpu(array) or array.flags.writeable):
        raise ArgumentValueError("out is read-only")
    if (
        array.size
        and 0 in array.strides
        and any(n > 1 and not step for n, step in zip(array.shape, array.strides, strict=True))
    ):
        raise ArgumentValueError("out is a broadcast view, whose elements share memory")
    return array


def describe(array: np.ndarray, scalar: bool = False) -> ArraySpec:
    dense = array.flags.c_contiguous and array.dtype.isnative
    if on_gpu(array):
        return ArraySpec(array.shape, array.dtype, False, dense, None, GPU)
    segment = segment_of(array) if dense else None
    shared = (segment.name, array.ctypes.data - segment.address) if segment else None
    return ArraySpec(array.shape, array.dtype, scalar, dense, shared)


def bounds(array: np.ndarray) -> tuple[int, int]:
    """Its lowest address, and that after its highest."""
    if not array.size:
        return 0, 0
    low = high = address(array)
    for length, step in zip(array.shape, array.strides, strict=True):
        low, high = low + min(0, (length - 1) * step), high + max(0, (length - 1) * step)
    return low, high + array.itemsize


def _may_share_memory(x: np.ndarray, out: np.ndarray) -> bool:
    if not on_gpu(x):
        return np.may_share_memory(x, out)
    # CuPy's own test says no for two views that came separately by DLPack.
    starts, ends = zip(bounds(x), bounds(out), strict=True)
    return max(starts) < min(ends)


def overlap(x: np.ndarray | None, out: np.ndarray | None) -> str:
    """`"none"`, `"same"` if each element of one lies exactly on that of the other, or else `"partial"`."""
    if x is None or out is None or on_gpu(x) != on_gpu(out) or not _may_share_memory(x, out):
        return "none"
    same = x is out or (x.shape, x.strides, x.itemsize, address(x)) == (
        out.shape,
        out.strides,
        out.itemsize,
        address(out),
    )
    return "same" if same else "partial"


def canonical(dtype: np.dtype) -> np.dtype:
    """NumPy's own object for a built-in dtype, where unpickling has made a copy."""
    return np.dtype(dtype.type) if dtype.kind in "biufc" and dtype.isnative else dtype


def common_dtype(specs: list[ArraySpec]) -> np.dtype | None:
    """The dtype of the ranks' values taken together. Only scalars and strings are promoted: arrays must agree."""
    dtypes = {native(spec.dtype) for spec in specs}
    of_arrays = {native(spec.dtype) for spec in specs if not spec.scalar}
    if len(of_arrays) > 1 and {dtype.kind for dtype in dtypes} not in ({"U"}, {"S"}):
        return None
    if len(dtypes) == 1:
        return canonical(dtypes.pop())
    try:
        # Sorted, because promotion is not associative and a set's order differs between processes.
        return np.result_type(*sorted(dtypes, key=str))
    except TypeError:
        return None
