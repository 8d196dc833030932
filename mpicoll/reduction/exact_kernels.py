"""Elementwise kernels for a correctly rounded sum across ranks.

A partial sum is `Certified`'s state. A kernel that sees every raw input always gets the answer, since it can fall back
on digits. One that is handed partial sums may leave an element in doubt, for `calls.exact.SettledJob` to sum again.
"""

import functools
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from mpicoll import native
from mpicoll.native import digits
from mpicoll.reduction import exact
from mpicoll.reduction.accumulators import FLOAT64, Certified, State
from mpicoll.reduction.blockwise import BLOCK
from mpicoll.reduction.kernels import Kernel, as_kernel
from mpicoll.reduction.types import Form, Reduction, kind

_FIELDS, _WIDTH = Certified.fields, 16
_STATE = np.dtype((FLOAT64, _FIELDS))


class ExactCombiner(NamedTuple):
    """`inputs` is how many inputs a final value stands for."""

    reduction: Reduction
    inputs: int

    @property
    def parts(self) -> int:
        """How many real numbers an element is."""
        return 2 if kind(self.reduction.source) == "c" else 1

    def itemsize(self, form: Form) -> int:
        return _STATE.itemsize * self.parts if form is Form.PARTIAL else self.reduction.dtype(form).itemsize

    def kernel(self, sources: tuple[Form, ...], targets: tuple[Form, ...]) -> Kernel:
        address = self.address(sources, targets)
        if address is None:
            return partial(self._combine_in_numpy, sources, targets)
        return as_kernel(address, len(sources) + len(targets))

    def address(self, sources: tuple[Form, ...], targets: tuple[Form, ...]) -> int | None:
        divisor = self.inputs if self.reduction.op.averages else 1
        accumulator = exact.certified(self.reduction)
        return None if native.why_unavailable() else _compile(accumulator, self.parts, divisor, sources, targets)

    def _combine_in_numpy(
        self, sources: tuple[Form, ...], targets: tuple[Form, ...], buffers: Sequence[np.ndarray], count: int
    ) -> None:
        accumulator = exact.certified(self.reduction)
        arrays = [
            buffer.view(FLOAT64).reshape(-1, _FIELDS) if form is Form.PARTIAL else buffer.view(dtype)
            for form, buffer in zip(sources + targets, buffers, strict=True)
            for dtype in [accumulator.reduction.dtype(form)]
        ]
        for start in range(0, count * self.parts, BLOCK):
            blocks = [array[start : start + BLOCK] for array in arrays]
            values = [tuple(b.T) if form is Form.PARTIAL else b for form, b in zip(sources, blocks, strict=False)]
            with np.errstate(all="ignore"):
                state = combine(accumulator, sources, values)
                result = accumulator.finish(state, self.inputs) if Form.FINAL in targets else None
            if result is not None and Form.PARTIAL not in sources and exact.unsettled(result) is not None:
                exact.settle(np.stack(blocks[: len(sources)]), accumulator.reduction, (0,), result)
            for form, block in zip(targets, blocks[len(sources) :], strict=True):
                block[...] = result if form is Form.FINAL else np.stack(state, axis=1)


def combine(accumulator: Certified, forms: Sequence[Form], values: Sequence[Any]) -> State:
    """The state of some raw inputs and some states together."""
    raw = [value for form, value in zip(forms, values, strict=True) if form is Form.RAW]
    states = [value for form, value in zip(forms, values, strict=True) if form is Form.PARTIAL]
    return functools.reduce(accumulator.merge, [*states, accumulator.start(raw)] if raw else states)


@cache
def _compile(
    accumulator: Certified, parts: int, divisor: int, sources: tuple[Form, ...], targets: tuple[Form, ...]
) -> int | None:
    from mpicoll.native import jit
    from mpicoll.native.emitter import Emitter, Word
    from mpicoll.native.lanes import Unsupported
    from mpicoll.native.vector import Vector

    code, (op, source, wide, result) = Emitter(2), accumulator.reduction
    # One addition is correctly rounded as it is, also through float32, which has over twice the digits of a half.
    is_one_addition = sources == (Form.RAW,) * 2 and op.name == "sum" and source == result
    table, count = code.arguments[0], code.arguments[1] * parts
    bases = [(table + 8 * slot).load() for slot in range(len(sources) + len(targets))]
    fields = [range(field, _FIELDS * _WIDTH, _FIELDS) for field in range(_FIELDS)]

    def load(form: Form, base: Word, index: Word, lanes: Word | None) -> Any:
        if form is Form.RAW:
            return code.load(base + index * source.itemsize, source, _WIDTH, lanes).as_read()
        stretch = code.load(base + index * _STATE.itemsize, FLOAT64, _FIELDS * _WIDTH, lanes and lanes * _FIELDS)
        return tuple(stretch.pick(field) for field in fields)

    def finish(state: State, values: list[Any]) -> Vector:
        if is_one_addition:
            return accumulator.bits(values[0].astype(wide) + values[1].astype(wide) + 0)  # -0.0 + 0 is 0.0
        slot, signed = code.stack(8 * _WIDTH), np.dtype(f"i{result.itemsize}")
        with code.builder.if_else((state[2] > 0).any(), likely=False) as (in_doubt, certain):
            with in_doubt:
                bits = accumulator.finish(state, divisor).view(signed)
                code.store(bits, slot)
                if Form.PARTIAL not in sources:
                    with code.builder.if_then((bits == -1).any(), likely=False):
                        again = accumulator.finish(accumulator.start(values, passes=2), divisor).view(signed)
                        bits = (bits == -1).choose(again, bits)
                        code.store(bits, slot)
                        with code.builder.if_then((bits == -1).any(), likely=False):
                            code.store(in_digits(bits, values), slot)
            with certain:
                code.store(accumulator.finish_without_doubt(state, divisor), slot)
        return code.load(slot, signed, _WIDTH)

    def in_digits(bits: Vector, values: list[Any]) -> Vector:
        terms = [term for value in values for term in accumulator.terms(value)]
        block, totals, row = (code.stack(8 * words) for words in (_WIDTH * len(terms), _WIDTH, digits.LENGTH))
        for index, term in enumerate(terms):
            code.store(term, block + 8 * _WIDTH * index)
        code.store(bits.astype(np.int64), totals)
        settle = jit.load_cached("mpicoll.native.exact_entry")["settle_columns"]
        code.call(settle, row, block, len(terms), _WIDTH, totals, int(accumulator.rounds_twice), divisor)
        return (bits == -1).choose(accumulator.bits(code.load(totals, FLOAT64, _WIDTH)), bits)

    def step(index: Word, lanes: Word | None) -> None:
        values = [load(form, base, index, lanes) for form, base in zip(sources, bases, strict=False)]
        state = combine(accumulator, sources, values)
        final = finish(state, values) if Form.FINAL in targets else None
        for form, base in zip(targets, bases[len(sources) :], strict=True):
            if form is Form.FINAL and final is not None:
                code.store(final, base + index * result.itemsize, lanes)
            else:
                code.store(Vector.interleave(state), base + index * _STATE.itemsize, lanes and lanes * _FIELDS)

    try:
        code.each_vector(count, _WIDTH, step)
    except Unsupported:
        return None
    return code.compile()
