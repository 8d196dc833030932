"""Elementwise reduction kernels for the CPU: compiled where the types allow, and NumPy's otherwise."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import NamedTuple, Protocol

import numpy as np

from mpicoll import native
from mpicoll.reduction.types import Form, Reduction, kind

# A kernel takes flat byte arrays, its sources and then its targets, and a count of elements.
Kernel = Callable[[Sequence[np.ndarray], int], None]


class Combiner(Protocol):
    """What a transport needs to know of a reduction."""

    def itemsize(self, form: Form) -> int: ...

    def kernel(self, sources: tuple[Form, ...], targets: tuple[Form, ...]) -> Kernel:
        """A kernel that combines the sources, in order, and stores the value in every target."""

    def address(self, sources: tuple[Form, ...], targets: tuple[Form, ...]) -> int | None:
        """The same as machine code, `void (int64 *addresses, int64 count)`, if it can be compiled."""


class TableCombiner(NamedTuple):
    """Kernels for a row of the op table. `inputs` is how many inputs a final value stands for."""

    reduction: Reduction
    inputs: int

    def itemsize(self, form: Form) -> int:
        return self.reduction.dtype(form).itemsize

    def kernel(self, sources: tuple[Form, ...], targets: tuple[Form, ...]) -> Kernel:
        address = self.address(sources, targets)
        if address is None:
            return partial(self._combine_in_numpy, sources, targets)
        return as_kernel(address, len(sources) + len(targets))

    def address(self, sources: tuple[Form, ...], targets: tuple[Form, ...]) -> int | None:
        divisor = self.inputs if self.reduction.op.averages else 1
        return None if native.why_unavailable() else _compile(self.reduction, divisor, sources, targets)

    def _combine_in_numpy(
        self, sources: tuple[Form, ...], targets: tuple[Form, ...], buffers: Sequence[np.ndarray], count: int
    ) -> None:
        op, accumulator = self.reduction.op, self.reduction.accumulator

        def load(form: Form, buffer: np.ndarray) -> np.ndarray:
            value = buffer.view(self.reduction.dtype(form)).astype(accumulator, copy=False)
            return op.before(value) if op.before and form is Form.RAW else value

        # A warning that the user made an error would otherwise be raised on one rank, in mid-transfer.
        with np.errstate(all="ignore"):
            total = reduce(op.combine, map(load, sources, buffers))
            for form, buffer in zip(targets, buffers[len(sources) :], strict=True):
                value = divide(total, self.inputs) if op.averages and form is Form.FINAL else total
                np.copyto(buffer.view(self.reduction.dtype(form)), value, casting="unsafe")


def divide(total: np.ndarray, count: int) -> np.ndarray:
    """A mean from its total. Integers truncate toward zero."""
    return (total - np.fmod(total, count)) // count if kind(total.dtype) in "iu" else total / count


_PROTOTYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)


def as_kernel(address: int, buffers: int) -> Kernel:
    return partial(_call, _PROTOTYPE(address), ctypes.c_int64 * buffers)


def _call(function: Callable[..., None], table: type, buffers: Sequence[np.ndarray], count: int) -> None:
    function(table(*map(native.address_of, buffers)), count)


@cache
def _compile(reduction: Reduction, divisor: int, sources: tuple[Form, ...], targets: tuple[Form, ...]) -> int | None:
    from mpicoll.native.elementwise import compile_elementwise
    from mpicoll.native.lanes import Lanes, Unsupported

    op, scalars = reduction.op, 1
    if all(kind(dtype) == "c" for dtype in reduction[1:]) and op.combine is np.add and op.before is None:
        reduction, scalars = Reduction(op, *(np.finfo(dtype).dtype for dtype in reduction[1:])), 2

    def compute(*values: Lanes) -> list[Lanes]:
        widened = (value.astype(reduction.accumulator) for value in values)
        mapped = (
            value.apply(op.before) if op.before and form is Form.RAW else value
            for form, value in zip(sources, widened, strict=True)
        )
        total = reduce(lambda left, right: left.apply(op.combine, right), mapped)
        return [total.divide(divisor).astype(reduction.result) if form is Form.FINAL else total for form in targets]

    try:
        widest = max(dtype.itemsize for dtype in reduction[1:])
        return compile_elementwise(compute, [reduction.dtype(form) for form in sources], len(targets), widest, scalars)
    except Unsupported:
        return None
