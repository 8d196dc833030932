"""Generates the loops of an axis reduction, as a Python built-in `kernel(x, out)`."""

import itertools
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from mpicoll.native import cpython
from mpicoll.native.emitter import Carried, Emitter, Word
from mpicoll.native.lanes import Unsupported
from mpicoll.native.vector import Vector
from mpicoll.reduction.accumulators import Accumulator
from mpicoll.reduction.axis_layout import SCRATCH_BYTES, Dim, Method, Steps, Variant, choose_layout, tile_for
from mpicoll.reduction.types import kind

_DATA = object.__basicsize__  # where a NumPy array keeps the address of its data
_VALUES_WORTH_THE_GIL = 1 << 16


def kernel_for(
    accumulator: Accumulator, dims: list[Dim], swapped: bool, count: int, size: int
) -> tuple[Callable[[np.ndarray, np.ndarray], None], int] | None:
    """A kernel and its workspace in bytes, if there is vector code for the types. It trusts its arguments' strides."""
    layout = choose_layout(dims, accumulator)
    if layout.lanes.out_stride not in (0, accumulator.reduction.result.itemsize):  # elements overlap one another
        return None
    if (address := _compile(accumulator, swapped, layout.variant)) is None:
        return None
    numbers = itertools.chain(layout.steps, layout.lanes, *layout.kept, *layout.reduced)
    table = np.array([size > _VALUES_WORTH_THE_GIL, count, *numbers], np.int64)
    workspace_bytes = 0 if layout.variant.method in (Method.ALONG, Method.ACROSS) else SCRATCH_BYTES
    return cpython.make_builtin("reduce_axis", address, table), workspace_bytes


@cache
def _compile(accumulator: Accumulator, swapped: bool, variant: Variant) -> int | None:
    try:
        return _Writer(accumulator, swapped, variant).compile()
    except Unsupported:
        return None


class _Loop(NamedTuple):
    length: Word
    stride: Word
    out_stride: Word


class _Writer:
    def __init__(self, accumulator: Accumulator, swapped: bool, variant: Variant) -> None:
        self.accumulator, self.swapped, self.variant, self.width = accumulator, swapped, variant, variant.width
        self.source = accumulator.reduction.source
        self.code = Emitter(3)  # the table, the address of the arguments, and how many there are
        table = (self.code.arguments[0] + _DATA).load()
        words = ((table + 8 * index).load() for index in itertools.count())
        self.is_long, self.count = next(words), next(words)
        self.steps: Any = Steps._make(itertools.islice(words, len(Steps._fields)))
        self.lanes, *loops = (_Loop(*itertools.islice(words, 3)) for _ in range(1 + variant.kept + variant.reduced))
        self.kept, self.reduced = loops[: variant.kept], loops[variant.kept :]
        self.neutral = _neutral(accumulator)
        self.nothing = accumulator.start([Vector.full(self.code.builder, self.width, self.neutral, self.source)])

    def compile(self) -> int:
        code = self.code
        x, out = (((code.arguments[1] + 8 * position).load() + _DATA).load() for position in range(2))
        thread = code.stack(8)
        with code.builder.if_then(self.is_long > 0):
            thread.store(code.call("PyEval_SaveThread"))
        methods = {Method.ALONG: self._along, Method.ACROSS: self._across}
        self._each_output(self.kept, x + self.steps.offset, out, methods.get(self.variant.method, self._tiled))
        with code.builder.if_then(self.is_long > 0):
            code.call("PyEval_RestoreThread", thread.load())
        code.call("Py_IncRef", id(None))
        return code.compile(id(None))

    def _along(self, x: Word, out: Word) -> None:
        rows, step = self.variant.rows, self._bytes(self.width)

        def read_row(row: Word, state: Carried) -> Carried:
            def add(rows: int, index: Word, count: Word | None, state: Carried) -> Carried:
                start = row + self._bytes(index)
                return self._add(state, [start + step * each for each in range(rows)], count)

            done = self.code.word(0)
            if rows > 1:
                stop = self._whole_until(self.lanes.length, rows)
                done, state = self.code.loop(0, stop, rows * self.width, lambda i, s: add(rows, i, None, s), state)
            return self._each_vector(done, self.lanes.length, lambda *arguments: add(1, *arguments), state)

        self._finish_lanes(self._each_row(self.reduced, x, read_row, self.nothing), out)

    def _finish_lanes(self, state: Carried, out: Word) -> None:
        while (half := state[0].width // 2) > 0:
            low, high = (tuple(field.pick(range(at, at + half)) for field in state) for at in (0, half))
            state = self.accumulator.merge(low, high)
        self._finish(state, out, None)

    def _across(self, x: Word, out: Word) -> None:
        def finish_vector(index: Word, count: Word | None, _: Carried) -> None:
            state = self._each_group(x + self._bytes(index), lambda rows, s: self._add(s, rows, count), self.nothing)
            self._finish(state, out + self.lanes.out_stride * index, count)

        self._each_vector(0, self.lanes.length, finish_vector)

    def _tiled(self, x: Word, out: Word) -> None:
        code, width, total, tile = self.code, self.width, self.accumulator.total, tile_for(self.accumulator)
        fields = [code.stack((tile + width) * total.itemsize) for _ in self.nothing]

        def get(index: Word) -> Carried:
            return tuple(code.load(field + index * total.itemsize, total, width) for field in fields)

        def put(index: Word, state: Carried) -> None:
            for field, vector in zip(fields, state, strict=True):
                code.store(vector, field + index * total.itemsize)

        def merge_rows(rows: Sequence[Word], length: Word) -> None:
            def merge_vector(index: Word, count: Word | None, _: Carried) -> None:
                # Memory is quickest when asked for in order, which rows that adjoin allow.
                in_order = [rows[0] + self._bytes(index * len(rows) + width * row) for row in range(len(rows))]
                hints = in_order if self.variant.rows_adjoin else ()
                put(index, self._add(get(index), [row + self._bytes(index) for row in rows], count, hints))

            self._each_vector(0, length, merge_vector)

        def reduce_tile(first: Word, _: Carried) -> None:
            columns = (self.lanes.length - first).at_most(self.steps.tile)
            length, start, inner = columns << self.steps.folds, x + self._bytes(first), self.reduced[-1]

            def unfold(fold: Word, _: Carried) -> None:
                half = length >> fold + 1
                code.loop(0, half, width, lambda i, _: put(i, self.accumulator.merge(get(i), get(i + half))))

            def finish_vector(index: Word, count: Word | None, _: Carried) -> None:
                self._finish(get(index), out + self.lanes.out_stride * (first + index), count)

            def finish_segment(index: Word, _: Carried) -> None:
                def add(done: Word, state: Carried) -> Carried:
                    mask = code.first_lanes(width, (self.steps.segment - done).at_most(width))
                    return self.accumulator.merge(state, tuple(map(mask.choose, get(index + done), self.nothing)))

                place = out + self.lanes.out_stride * ((first + index) // self.steps.segment)
                self._finish_lanes(code.loop(0, self.steps.segment, width, add, self.nothing)[1], place)

            code.loop(0, length, width, lambda index, _: put(index, self.nothing))
            self._each_group(start, lambda rows, _: merge_rows(rows, length), ())
            if self.variant.method is Method.SEGMENTED:
                code.loop(0, columns, self.steps.segment, finish_segment)
                return
            with code.builder.if_then(self.steps.last_row > 0):
                last = start + inner.stride * inner.length
                self._each_row(self.reduced[:-1], last, lambda row, _: merge_rows([row], self.steps.last_row), ())
            code.loop(0, self.steps.folds, 1, unfold)
            self._each_vector(0, columns, finish_vector)

        code.loop(0, self.lanes.length, self.steps.tile, reduce_tile)

    def _each_output(self, loops: Sequence[_Loop], x: Word, out: Word, body: Callable[[Word, Word], None]) -> None:
        if not loops:
            return body(x, out)
        (length, stride, out_stride), *inner = loops
        self.code.loop(0, length, 1, lambda i, _: self._each_output(inner, x + i * stride, out + i * out_stride, body))

    def _each_row(self, loops: Sequence[_Loop], x: Word, body: Callable[..., Any], state: Carried) -> Carried:
        if not loops:
            return body(x, state)
        (length, stride, _), *inner = loops
        return self.code.loop(0, length, 1, lambda i, s: self._each_row(inner, x + i * stride, body, s), state)[1]

    def _each_group(self, x: Word, body: Callable[..., Any], state: Carried) -> Carried:
        """Calls `body(rows, state)` with the addresses of several rows at a time, and then of those left over."""
        if not self.reduced:
            return body([x], state)
        length, stride, _ = self.reduced[-1]

        def each(x: Word, state: Carried) -> Carried:
            if self.variant.one_group:
                return body([x + stride * row for row in range(self.variant.rows)], state)
            done = self.code.word(0)
            for rows in dict.fromkeys((self.variant.rows, 1)):

                def group(index: Word, state: Carried, rows: int = rows) -> Carried:
                    first = x + index * stride
                    return body([first + stride * row for row in range(rows)], state)

                done, state = self.code.loop(done, length - (rows - 1), rows, group, state)
            return state

        return self._each_row(self.reduced[:-1], x, each, state)

    def _each_vector(self, start: Word | int, stop: Word, body: Callable[..., Any], state: Carried = ()) -> Carried:
        """Calls `body(index, count, state)`, where `count` is how many lanes are in use, or None for all."""
        code, width = self.code, self.width
        if self.variant.one_vector:
            return body(code.word(0), stop, state)
        done, state = code.loop(start, self._whole_until(stop, 1), width, lambda i, s: body(i, None, s), state)
        return code.loop(done, stop, width, lambda i, s: body(i, stop - i, s), state)[1]

    def _whole_until(self, stop: Word, vectors: int) -> Word:
        """Where whole vectors must start before. A load with gaps would pass the end, if it took the last lane."""
        return stop - (vectors * self.width - (abs(self.variant.spacing) <= self.variant.run))

    def _bytes(self, lanes: Word | int) -> Word:
        spacing = self.variant.spacing
        return (self.code.word(spacing * self.source.itemsize) if spacing else self.lanes.stride) * lanes

    def _add(
        self, state: Carried, addresses: Sequence[Word], count: Word | None, hints: Sequence[Word] = ()
    ) -> Carried:
        for hint in hints or addresses:
            for line in range(0, abs(self.variant.spacing) * self.width * self.source.itemsize, 64):
                self.code.prefetch(hint + self.steps.ahead + line)
        values = [value for address in addresses for value in self._read(address, count)]
        group = self.accumulator.start([value.byteswap() if self.swapped else value.as_read() for value in values])
        return group if state is self.nothing else self.accumulator.merge(state, group)

    def _read(self, address: Word, count: Word | None) -> list[Vector]:
        """A vector for each element of the run. Lanes from `count` on hold a value that changes no result."""
        code, width, spacing, run = self.code, self.width, self.variant.spacing, self.variant.run
        fill = self.neutral.byteswap() if self.swapped else self.neutral
        if not spacing:
            lanes = [code.word(lane) if count is None else (count - 1).at_most(lane) for lane in range(width)]
            value = code.gather([address + self._bytes(lane) for lane in lanes], self.source)
            return [value if count is None else code.first_lanes(width, count).choose(value, fill)]
        span = abs(spacing) * width
        first = span - run if spacing < 0 else 0
        needed = None if count is None else (count - 1) * abs(spacing) + run
        stretch = code.load(address - first * self.source.itemsize, self.source, span, needed, fill, last=spacing < 0)
        return [stretch.pick([first + each + lane * spacing for lane in range(width)]) for each in range(run)]

    def _finish(self, state: Carried, out: Word, count: Word | None) -> None:
        self.code.store(self.accumulator.finish(state, self.count.value), out, count)


def _neutral(accumulator: Accumulator) -> np.ndarray:
    """An input that changes no result."""
    op, source = accumulator.reduction.op, accumulator.reduction.source
    if op.identity is not None:
        return np.array(op.identity).astype(source)
    extremes = (np.iinfo(source).min, np.iinfo(source).max) if kind(source) in "iu" else (-np.inf, np.inf)
    return np.array(((False, True) if kind(source) == "b" else extremes)[op.combine is np.minimum], source)
