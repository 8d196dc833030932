"""The few things asked of CUDA itself. All work goes on the calling thread's current stream."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import cupy
import numpy as np

# CuPy's RawKernel would flush subnormal numbers to zero, and a fused multiply-add would round unlike NumPy.
OPTIONS = ("--std=c++17", "--ftz=false", "--fmad=false")
_THREADS_PER_BLOCK = 256
_NOT_READY = 600  # cudaErrorNotReady


def current_device() -> int:
    return cupy.cuda.runtime.getDevice()


def current_stream() -> int:
    return cupy.cuda.get_current_stream().ptr


def copy(target: int, source: int, size: int) -> None:
    """Between addresses in GPU memory or pinned memory."""
    cupy.cuda.runtime.memcpyAsync(target, source, size, cupy.cuda.runtime.memcpyDefault, current_stream())


def mark() -> Any:
    """An event after all that is on the stream so far."""
    event = cupy.cuda.Event(disable_timing=True)
    event.record()
    return event


def until_stream_is_here() -> Iterator[None]:
    """Yields until all that is on the stream so far has run. `Event.done` would stay false for ever after a fault."""
    event = mark()
    while (status := cupy.cuda.runtime.eventQuery(event.ptr)) == _NOT_READY:
        yield
    if status:
        raise cupy.cuda.runtime.CUDARuntimeError(status)


def kernel_from(source: str) -> Callable[[int, Sequence[int]], None]:
    """`launch(threads, arguments)` for the function named `kernel`, whose parameters are all 64 bits wide."""
    function = _load(source, current_device())

    def launch(threads: int, arguments: Sequence[int]) -> None:
        function((-(-threads // _THREADS_PER_BLOCK),), (_THREADS_PER_BLOCK,), tuple(map(np.int64, arguments)))

    return launch


@cache
def _load(source: str, device: int) -> Callable[..., None]:
    binary, _ = cupy.cuda.compiler.compile_using_nvrtc(source, OPTIONS, cache_in_memory=True)
    module = cupy.cuda.Module()
    module.load(binary)
    return module.get_function("kernel")
