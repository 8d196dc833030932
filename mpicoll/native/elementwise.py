"""Generates loops that read some arrays once and write others once."""

import itertools
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from llvmlite import ir

from mpicoll.native import jit
from mpicoll.native.lanes import Lanes

_WORD = ir.IntType(64)
_VECTOR_BYTES = 64
_serial = itertools.count()


def compile_elementwise(
    compute: Callable[..., Sequence[Lanes]], sources: Sequence[np.dtype], targets: int, widest: int, scalars: int = 1
) -> int:
    """The address of `void (int64 *addresses, int64 count)`, which stores `compute(*sources)` in the targets.

    `addresses` lists the sources and then the targets. `widest` is the largest itemsize in the computation, and each
    of the `count` elements is `scalars` numbers. A target may be the very same memory as a source: that is why the
    vectors are explicit, since an automatic vectorizer would fall back to scalar code there.
    """
    module = ir.Module()
    module.triple = jit.llvm.get_process_triple()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [_WORD.as_pointer(), _WORD]), f"loop{next(_serial)}")
    builder = ir.IRBuilder(function.append_basic_block())
    table, count = function.args[0], builder.mul(function.args[1], _WORD(scalars))
    bases = [builder.load(builder.gep(table, [_WORD(slot)])) for slot in range(len(sources) + targets)]

    def element(base: ir.Value, index: ir.Value, dtype: np.dtype) -> ir.Value:
        return builder.add(base, builder.mul(index, _WORD(dtype.itemsize)))

    def loop(start: ir.Value, width: int) -> ir.Value:
        before, (test, body, after) = builder.block, (function.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        index = builder.phi(_WORD)
        following = builder.add(index, _WORD(width))
        index.add_incoming(start, before)
        index.add_incoming(following, body)
        builder.cbranch(builder.icmp_signed("<=", following, count), body, after)
        builder.position_at_end(body)
        loaded = [
            Lanes.load(builder, element(base, index, dtype), dtype, width)
            for base, dtype in zip(bases, sources, strict=False)
        ]
        for base, value in zip(bases[len(sources) :], compute(*loaded), strict=True):
            value.store(element(base, index, value.dtype))
        builder.branch(test)
        builder.position_at_end(after)
        return index

    done, lanes = _WORD(0), _VECTOR_BYTES // widest
    for width in (lanes, lanes // 4, 1):
        done = loop(done, width)
    builder.ret_void()
    return jit.compile_function(str(module), function.name)


@cache
def copy_kernel(targets: int = 1) -> int:
    """Copies bytes. libc's `memcpy` is up to 2.5 times slower into shared memory, depending on alignment."""
    return compile_elementwise(lambda value: [value] * targets, [np.dtype(np.uint8)], targets, 1)
