"""Turns a schedule's blocks into places in buffers, for one wave of the data."""

from itertools import accumulate
from typing import NamedTuple

from mpicoll.algorithms.schedule import Combine, Operand, Round, Schedule, Transfer, one
from mpicoll.reduction.kernels import Kernel
from mpicoll.reduction.types import Form
from mpicoll.transport.task import Task

SEGMENT_BYTES = 256 << 10
_LANE_BYTES = 3 << 20
_LONGEST_MESSAGE = 1 << 30  # MPI's counts may be 32-bit

SOURCE, OUTPUT, SCRATCH, INBOX = range(4)


class Place(NamedTuple):
    """Some bytes of a buffer. In wave w they lie `w * stride` further on."""

    buffer: int
    start: int
    length: int
    stride: int = 0


class Step(NamedTuple):
    """A round, with its blocks turned into places."""

    sends: list[tuple[int, Place]]
    receives: list[tuple[int, Place]]
    combines: list[tuple[Kernel, list[Place], int]]


def count_waves(task: Task, schedule: Schedule, scale: int = 1) -> int:
    """`scale` makes each that many times larger."""
    if task.ordered:
        return 1
    itemsize = max(map(task.itemsize, Form)) / scale
    longest = task.longest / schedule.blocks if task.pattern.free_cut else task.longest
    total = sum(task.lengths) if schedule.scratch else 0
    return int(max(longest * itemsize / SEGMENT_BYTES, total * itemsize * schedule.scratch / _LANE_BYTES)) + 1


def _whole_lines(length: int) -> int:
    return -(-length // 64) * 64


class Wave:
    """What a rank does in a wave. All waves but the last have the same lengths, so two of these serve for all.

    Where the cut is free, a wave is a stretch of the vector, cut into blocks. Otherwise it is a part of each block.
    """

    def __init__(self, task: Task, schedule: Schedule, rank: int, size: int, waves: int, last: bool) -> None:
        self._task, self._rank, self._blocks, self._waves, self._last = task, rank, schedule.blocks, waves, last
        self._free = task.pattern.free_cut
        holds = task.pattern.holds(rank, size, task.root, schedule.blocks)
        wants = task.pattern.wants(rank, size, task.root, schedule.blocks)
        self._starts = {SOURCE: self._lay_out(holds), OUTPUT: self._lay_out(wants)}
        self._areas: dict[Form, list[int]] = {}
        self._arrivals: dict[tuple[Operand, int], Place] = {}
        self.scratch_bytes = self.inbox_bytes = self._inbox_used = 0
        kept = [] if task.combiner else [one(block) for block in wants if block in holds and self._length(block)]
        self.copies = [tuple(self._in_buffer(side, run, Form.FINAL) for side in (SOURCE, OUTPUT)) for run in kept]
        self.steps = [step for step in map(self._bind, schedule.rounds) if any(step)]

    def _part(self, length: int) -> tuple[int, int]:
        """How much of `length` elements is in this wave, and how much in each but the last."""
        stride = length // self._waves
        return length - stride * (self._waves - 1) if self._last else stride, stride

    def _length(self, block: int) -> int:
        if not self._free:
            return self._part(self._task.lengths[block])[0]
        small, larger = divmod(self._part(self._task.longest)[0], self._blocks)
        return small + (block < larger)

    def _count(self, blocks: range) -> int:
        return sum(map(self._length, blocks))

    def _lay_out(self, blocks: range) -> dict[int, int]:
        length = self._length if self._free else self._task.lengths.__getitem__
        return dict(zip(blocks, accumulate(map(length, blocks), initial=0), strict=False))

    def _runs(self, blocks: range) -> list[range]:
        """The blocks in runs that are contiguous on every rank, without the empty ones."""
        return [run for run in ([blocks] if self._free else map(one, blocks)) if self._count(run)]

    def _in_buffer(self, buffer: int, run: range, form: Form) -> Place:
        stride = self._part(self._task.longest if self._free else self._task.lengths[run[0]])[1]
        itemsize = self._task.itemsize(form)
        return Place(buffer, self._starts[buffer][run[0]] * itemsize, self._count(run) * itemsize, stride * itemsize)

    def _held(self, run: range, form: Form) -> Place:
        if form is Form.FINAL and run[0] in self._starts[OUTPUT]:
            return self._in_buffer(OUTPUT, run, form)
        if form is Form.RAW or (self._task.combiner is None and run[0] in self._starts[SOURCE]):
            return self._in_buffer(SOURCE, run, form)
        if form not in self._areas:
            lengths = (self._length(block) * self._task.itemsize(form) for block in range(self._blocks))
            self._areas[form] = list(accumulate(lengths, initial=self.scratch_bytes))
            self.scratch_bytes = _whole_lines(self._areas[form][-1])
        starts = self._areas[form]
        return Place(SCRATCH, starts[run.start], starts[run.stop] - starts[run.start])

    def _landing(self, transfer: Transfer, run: range) -> Place:
        if transfer.form is Form.FINAL:
            return self._held(run, Form.FINAL)
        place = Place(INBOX, self._inbox_used, self._count(run) * self._task.itemsize(transfer.form))
        self._inbox_used += _whole_lines(place.length)
        self.inbox_bytes = max(self.inbox_bytes, self._inbox_used)
        self._arrivals[Operand(transfer.peer, transfer.form), run.start] = place
        return place

    def _combine(self, combine: Combine, run: range) -> tuple[Kernel, list[Place], int]:
        assert self._task.combiner is not None
        places = [
            self._held(run, operand.form) if operand.rank == self._rank else self._arrivals[operand, run.start]
            for operand in combine.operands
        ]
        kernel = self._task.combiner.kernel(tuple(operand.form for operand in combine.operands), (combine.form,))
        return kernel, [*places, self._held(run, combine.form)], self._count(run)

    def _bind(self, step: Round) -> Step:
        self._inbox_used = 0
        sends = [(send.peer, self._held(run, send.form)) for send in step.sends for run in self._runs(send.blocks)]
        receives = [(get.peer, self._landing(get, run)) for get in step.receives for run in self._runs(get.blocks)]
        combines = [self._combine(combine, run) for combine in step.combines for run in self._runs(combine.blocks)]
        return Step(_short_enough(sends), _short_enough(receives), combines)


def _short_enough(messages: list[tuple[int, Place]]) -> list[tuple[int, Place]]:
    return [
        (peer, place._replace(start=place.start + done, length=min(_LONGEST_MESSAGE, place.length - done)))
        for peer, place in messages
        for done in range(0, place.length, _LONGEST_MESSAGE)
    ]
