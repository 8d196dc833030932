"""Elementwise kernels for the GPU. One kernel converts, combines and rounds, reading each source once."""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np

from mpicoll.gpu.runtime import kernel_from
from mpicoll.gpu.source import PRELUDE, Code, Unsupported, Value, c_type, real_dtype
from mpicoll.reduction import exact
from mpicoll.reduction.accumulators import FLOAT64, Accumulator, Certified, State
from mpicoll.reduction.kernels import Kernel
from mpicoll.reduction.types import Form, Reduction
from mpicoll.reduction.weighted import Pass, apply_factor

_PACK_BYTES = 16  # the widest load that a thread can make

# A thread takes one pack of elements or, past the last whole pack, one element.
_TEMPLATE = """
__device__ inline void element({element_parameters}, Index number) {{
    {body}
}}

extern "C" __global__ void kernel({parameters}, Index packs, Index count, Index number) {{
    const Index thread = blockIdx.x * (Index)blockDim.x + threadIdx.x, single = thread + packs * ({width} - 1);
    if (thread < packs) {{
        {loads}
        #pragma unroll
        for (int item = 0; item < {width}; ++item) element({items}, number);
        {stores}
    }} else if (single < count) {{
        element({singles}, number);
    }}
}}
"""


class Elementwise(NamedTuple):
    """A kernel whose `body` sets the elements of its targets from those of its sources, and from one `number`.

    The elements are `x0`, `x1` and so on, sources first. A target may be the very same memory as a source.
    """

    body: str
    dtypes: tuple[np.dtype, ...]
    sources: int

    @property
    def width(self) -> int:
        return max(1, _PACK_BYTES // max(dtype.itemsize for dtype in self.dtypes))

    def source(self) -> str:
        every, types = range(len(self.dtypes)), [c_type(dtype) for dtype in self.dtypes]
        read, written, packs = every[: self.sources], every[self.sources :], [f"Pack<{t}, {self.width}>" for t in types]
        return PRELUDE + _TEMPLATE.format(
            body=self.body,
            width=self.width,
            element_parameters=", ".join(f"{types[n]}{'&' * (n in written)} x{n}" for n in every),
            parameters=", ".join(f"{types[n]}* buffer{n}" for n in every),
            loads=" ".join(f"{packs[n]} pack{n}{f' = (({packs[n]}*)buffer{n})[thread]' * (n in read)};" for n in every),
            items=", ".join(f"pack{n}.item[item]" for n in every),
            stores=" ".join(f"(({packs[n]}*)buffer{n})[thread] = pack{n};" for n in written),
            singles=", ".join(f"buffer{n}[single]" for n in every),
        )

    def compile(self) -> Callable[[Sequence[Any], int, int], None]:
        """`run(buffers, count, number)`."""
        launch, width = kernel_from(self.source()), self.width
        alignments = [width * dtype.itemsize for dtype in self.dtypes]

        def run(buffers: Sequence[Any], count: int, number: int) -> None:
            if count:
                addresses = [buffer.data.ptr for buffer in buffers]
                packs = 0 if any(map(int.__mod__, addresses, alignments)) else count // width
                launch(count - packs * (width - 1), [*addresses, packs, count, number])

        return run


class GpuCombiner(NamedTuple):
    """`TableCombiner` or `ExactCombiner`, for buffers on the GPU."""

    reduction: Reduction
    inputs: int
    is_exact: bool = False

    def _accumulator(self) -> Accumulator:
        real = exact.by_parts(self.reduction)
        return exact.certified(real) if self.is_exact else Accumulator(real, real.accumulator, real.accumulator)

    @property
    def _parts(self) -> int:
        """How many of the kernel's elements make one of the array's."""
        return 1 if exact.by_parts(self.reduction) is self.reduction else 2

    def itemsize(self, form: Form) -> int:
        return _dtype(self._accumulator(), form).itemsize * self._parts

    def address(self, sources: tuple[Form, ...], targets: tuple[Form, ...]) -> None:
        return None

    def elementwise(self, sources: tuple[Form, ...], targets: tuple[Form, ...]) -> Elementwise:
        return _combining(self._accumulator(), sources, targets)

    def kernel(self, sources: tuple[Form, ...], targets: tuple[Form, ...]) -> Kernel:
        run, parts = self.elementwise(sources, targets).compile(), self._parts
        return lambda buffers, count: run(buffers, count * parts, self.inputs)


def has_kernels(reduction: Reduction) -> bool:
    try:
        GpuCombiner(reduction, 1).elementwise((Form.RAW, Form.PARTIAL), (Form.FINAL,))
    except Unsupported:
        return False
    return True


def _dtype(accumulator: Accumulator, form: Form) -> np.dtype:
    is_state = form is Form.PARTIAL and isinstance(accumulator, Certified)
    return np.dtype((accumulator.total, accumulator.fields)) if is_state else accumulator.reduction.dtype(form)


@cache
def _combining(accumulator: Accumulator, sources: tuple[Form, ...], targets: tuple[Form, ...]) -> Elementwise:
    code, total = Code(), accumulator.total

    def fields(n: int) -> list[str]:
        return [f"x{n}.field[{field}]" for field in range(accumulator.fields)] if accumulator.fields > 1 else [f"x{n}"]

    def load(n: int, form: Form) -> State:
        if form is Form.RAW:
            return accumulator.start([code.load(accumulator.reduction.source, f"x{n}")])
        return tuple(code.load(total, field) for field in fields(n))

    state = reduce(accumulator.merge, (load(n, form) for n, form in enumerate(sources)))
    for n, form in enumerate(targets, len(sources)):
        if form is Form.FINAL:
            code.store(f"x{n}", accumulator.finish(state, code.define(real_dtype(total), "number")))
        else:
            for field, value in zip(fields(n), state, strict=True):
                code.store(field, value)
    return Elementwise(str(code), tuple(_dtype(accumulator, form) for form in sources + targets), len(sources))


def scaling(ufunc: np.ufunc, source: np.dtype, target: np.dtype) -> Elementwise:
    code = Code()
    factor = Value(code, "number", np.dtype(np.int64)).view(FLOAT64)
    code.store("x1", apply_factor(ufunc, code.load(source, "x0"), factor, target))
    return Elementwise(str(code), (source, target), 1)


def factor_pass(ufunc: np.ufunc, source: np.dtype, target: np.dtype) -> Pass:
    """Multiplies or divides, for a weighted mean."""
    run = scaling(ufunc, source, target).compile()
    return lambda values, factor, results: run(
        [values, results], len(values) // source.itemsize, int(np.float64(factor).view(np.int64))
    )
