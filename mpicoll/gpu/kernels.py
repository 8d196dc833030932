"""Elementwise reduction kernels for the GPU. One kernel converts, combines and rounds, reading each source once."""

from collections.abc import Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

from mpicoll.gpu.runtime import kernel_from
from mpicoll.gpu.source import PRELUDE, Code, Unsupported, c_type, real_dtype
from mpicoll.reduction.accumulators import Accumulator
from mpicoll.reduction.kernels import Kernel
from mpicoll.reduction.types import Form, Reduction

_PACK_BYTES = 16  # the widest load that a thread can make

# A thread takes one pack of elements or, past the last whole pack, one element.
_TEMPLATE = """
__device__ inline void element({element_parameters}, Index inputs) {{
    {body}
}}

extern "C" __global__ void kernel({parameters}, Index packs, Index count, Index inputs) {{
    const Index thread = blockIdx.x * (Index)blockDim.x + threadIdx.x, single = thread + packs * ({width} - 1);
    if (thread < packs) {{
        {loads}
        #pragma unroll
        for (int item = 0; item < {width}; ++item) element({items}, inputs);
        {stores}
    }} else if (single < count) {{
        element({singles}, inputs);
    }}
}}
"""


class GpuCombiner(NamedTuple):
    """`TableCombiner`, for buffers on the GPU."""

    reduction: Reduction
    inputs: int

    def itemsize(self, form: Form) -> int:
        return self.reduction.dtype(form).itemsize

    def address(self, sources: tuple[Form, ...], targets: tuple[Form, ...]) -> None:
        return None

    def kernel(self, sources: tuple[Form, ...], targets: tuple[Form, ...]) -> Kernel:
        launch = kernel_from(elementwise_source(self.reduction, sources, targets))
        width = _pack_width(self.reduction, sources + targets)
        alignments = [width * self.itemsize(form) for form in sources + targets]

        def run(buffers: Sequence[Any], count: int) -> None:
            addresses = [buffer.data.ptr for buffer in buffers]
            packs = 0 if any(map(int.__mod__, addresses, alignments)) else count // width
            launch(count - packs * (width - 1), [*addresses, packs, count, self.inputs])

        return run


def has_kernels(reduction: Reduction) -> bool:
    try:
        elementwise_source(reduction, (Form.RAW, Form.PARTIAL), (Form.FINAL,))
    except Unsupported:
        return False
    return True


def _pack_width(reduction: Reduction, forms: tuple[Form, ...]) -> int:
    return _PACK_BYTES // max(reduction.dtype(form).itemsize for form in forms)


@cache
def elementwise_source(reduction: Reduction, sources: tuple[Form, ...], targets: tuple[Form, ...]) -> str:
    """A target may be the very same memory as a source."""
    code, wide, width = Code(), reduction.accumulator, _pack_width(reduction, sources + targets)
    accumulator = Accumulator(reduction, wide, wide)
    types = [c_type(reduction.dtype(form)) for form in sources + targets]
    every = range(len(types))
    read, written = every[: len(sources)], every[len(sources) :]

    def state(n: int) -> tuple[Any, ...]:
        value = code.load(reduction.dtype(sources[n]), f"x{n}")
        return accumulator.start([value]) if sources[n] is Form.RAW else (value.astype(wide),)

    total = reduce(accumulator.merge, map(state, read))
    for n, form in zip(written, targets, strict=True):
        inputs = code.define(real_dtype(wide), "inputs") if reduction.op.averages and form is Form.FINAL else None
        code.store(f"x{n}", accumulator.finish(total, inputs) if form is Form.FINAL else total[0])

    packs = [f"Pack<{name}, {width}>" for name in types]
    return PRELUDE + _TEMPLATE.format(
        body=code,
        width=width,
        element_parameters=", ".join(f"{types[n]}{'&' * (n in written)} x{n}" for n in every),
        parameters=", ".join(f"{types[n]}* buffer{n}" for n in every),
        loads=" ".join(f"{packs[n]} pack{n}{f' = (({packs[n]}*)buffer{n})[thread]' * (n in read)};" for n in every),
        items=", ".join(f"pack{n}.item[item]" for n in every),
        stores=" ".join(f"(({packs[n]}*)buffer{n})[thread] = pack{n};" for n in written),
        singles=", ".join(f"buffer{n}[single]" for n in every),
    )
