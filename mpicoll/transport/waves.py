"""Turns a schedule's blocks into places in buffers, for one wave of the data."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from mpicoll.algorithms.schedule import PATTERNS, Combine, NodeRound, Operand, Round, Schedule, one
from mpicoll.reduction.kernels import Kernel
from mpicoll.reduction.types import Form
from mpicoll.transport.task import Task

_LONGEST_MESSAGE = 1 << 30  # MPI's counts may be 32-bit
_SMALL_PIECE = 8 << 10  # copying less than this is quicker than sending it alone

SOURCE, OUTPUT, SCRATCH, INBOX = range(4)


class Place(NamedTuple):
    """Some bytes of a buffer. In wave w they lie `w * stride` further on."""

    buffer: int
    start: int
    length: int
    stride: int = 0


Copy = tuple[Place, Place]  # from and to
_Arrivals = dict[tuple[int, Sequence[int], Form], list[Place]]  # by what the transfer says


class Step(NamedTuple):
    """A round, with its blocks turned into places."""

    packs: list[Copy]
    sends: list[tuple[int, list[Place]]]
    receives: list[tuple[int, Place]]
    unpacks: list[Copy]
    combines: list[tuple[Kernel, list[Place], int]]


class NodeStep(NamedTuple):
    """A round for the node engine."""

    task: Task
    source: Place
    output: Place


def _whole(length: int, unit: int = 64) -> int:
    return -(-length // unit) * unit


class Wave:
    """What a rank does in a wave. All waves but the last have the same lengths, so two of these serve for all.

    Where the cut is free, a wave is a stretch of the vector, cut into blocks. Otherwise it is a part of each block.
    A piece is a run of blocks that is contiguous on every rank.
    """

    def __init__(self, task: Task, schedule: Schedule, rank: int, size: int, waves: int, last: bool) -> None:
        self._task, self._rank, self._blocks, self._waves, self._last = task, rank, schedule.blocks, waves, last
        self._free = task.pattern.free_cut
        holds = task.pattern.holds(rank, size, task.root, schedule.blocks)
        wants = task.pattern.wants(rank, size, task.root, schedule.blocks)
        self._starts = {SOURCE: self._lay_out(holds), OUTPUT: self._lay_out(wants)}
        self._scratch: dict[tuple[int | None, Form], int] = {}  # where a block starts, or all blocks of a free cut
        self._holdings: dict[tuple[Sequence[int], Form], list[Place]] = {}
        self._lengths: dict[tuple[Sequence[int], Form], list[int]] = {}
        self._scratch_used = self._inbox_used = self.inbox_bytes = 0
        self.sent: Counter[int] = Counter()
        kept = () if task.combiner else self._pieces(wants if holds == wants else [b for b in wants if b in holds])
        self.copies = [[self._in_buffer(side, piece, Form.FINAL) for side in (SOURCE, OUTPUT)] for piece in kept]
        self.first: NodeStep | None = None
        self.last: NodeStep | None = None
        self.steps = [step for step in map(self._bind, schedule.rounds) if any(step)]
        self.scratch_bytes = _whole(self._scratch_used)

    def _part(self, length: int) -> tuple[int, int]:
        """How much of `length` elements is in this wave, and how much in each but the last."""
        stride = length // self._waves
        return length - stride * (self._waves - 1) if self._last else stride, stride

    def _before(self, block: int) -> int:
        """The elements of this wave that come before a block, where the cut is free."""
        small, larger = divmod(self._part(self._task.longest)[0], self._blocks)
        return block * small + min(block, larger)

    def _count(self, piece: Sequence[int]) -> int:
        if self._free:
            return self._before(piece[-1] + 1) - self._before(piece[0]) if piece else 0
        return self._part(self._task.lengths[piece[0]])[0]

    def _lay_out(self, blocks: range) -> dict[int, int]:
        if self._free:
            return {block: self._before(block) for block in blocks}
        return dict(zip(blocks, accumulate(map(self._task.lengths.__getitem__, blocks), initial=0), strict=False))

    def _pieces(self, blocks: Sequence[int]) -> list[Sequence[int]]:
        return [piece for piece in ([blocks] if self._free else map(one, blocks)) if self._count(piece)]

    def _bytes(self, piece: Sequence[int], form: Form) -> int:
        return self._count(piece) * self._task.itemsize(form)

    def _in_buffer(self, buffer: int, piece: Sequence[int], form: Form) -> Place:
        stride = self._part(self._task.longest if self._free else self._task.lengths[piece[0]])[1]
        itemsize = self._task.itemsize(form)
        return Place(buffer, self._starts[buffer][piece[0]] * itemsize, self._bytes(piece, form), stride * itemsize)

    def _held(self, piece: Sequence[int], form: Form) -> Place:
        if form is Form.FINAL and piece[0] in self._starts[OUTPUT]:
            return self._in_buffer(OUTPUT, piece, form)
        if form is Form.RAW or (self._task.combiner is None and piece[0] in self._starts[SOURCE]):
            return self._in_buffer(SOURCE, piece, form)
        key, itemsize = (None if self._free else piece[0], form), self._task.itemsize(form)
        if key not in self._scratch:
            self._scratch[key] = _whole(self._scratch_used, 64 if self._free else itemsize)
            self._scratch_used = self._scratch[key] + self._bytes(range(self._blocks) if self._free else piece, form)
        start = self._scratch[key] + (self._before(piece[0]) * itemsize if self._free else 0)
        return Place(SCRATCH, start, self._bytes(piece, form))

    def _places(self, blocks: Sequence[int], form: Form) -> list[Place]:
        """Where this rank holds the blocks, in order."""
        if (blocks, form) not in self._holdings:
            self._holdings[blocks, form] = _joined(self._held(piece, form) for piece in self._pieces(blocks))
        return self._holdings[blocks, form]

    def _message_lengths(self, blocks: Sequence[int], form: Form) -> list[int]:
        """Both ends find the same. Small pieces share a message."""
        if (blocks, form) not in self._lengths:
            lengths: list[int] = []
            room = 0
            for length in (self._bytes(piece, form) for piece in self._pieces(blocks)):
                if length <= min(room, _SMALL_PIECE):
                    lengths[-1] += length
                else:
                    lengths += [min(_LONGEST_MESSAGE, length - done) for done in range(0, length, _LONGEST_MESSAGE)]
                    room = _LONGEST_MESSAGE if length <= _SMALL_PIECE else 0
                room -= length
            self._lengths[blocks, form] = lengths
        return self._lengths[blocks, form]

    def _in_inbox(self, length: int) -> Place:
        """Room until the round ends."""
        place = Place(INBOX, self._inbox_used, length)
        self._inbox_used += _whole(length)
        self.inbox_bytes = max(self.inbox_bytes, self._inbox_used)
        return place

    def _messages(self, places: list[Place], lengths: list[int], staged: list[Copy]) -> Iterator[Place]:
        """Straight from or to the places or, where those of one message lie apart, by way of the inbox."""
        for parts, length in zip(_cut(places, lengths), lengths, strict=True):
            message = parts[0] if len(parts) == 1 else self._in_inbox(length)
            if len(parts) > 1:
                slots = _cut([message], [part.length for part in parts])
                staged += [(part, slot) for part, (slot,) in zip(parts, slots, strict=True)]
            yield message

    def _combines(self, combine: Combine, arrivals: _Arrivals) -> Iterator[tuple[Kernel, list[Place], int]]:
        """One call of the kernel for each stretch that is contiguous in every operand and in the result."""
        assert self._task.combiner is not None
        blocks, operands = combine.blocks, (*combine.operands, Operand(self._rank, combine.form))
        held = (self._places(blocks, form) if at == self._rank else arrivals[at, blocks, form] for at, form in operands)
        sides = list(zip(held, (self._task.itemsize(form) for _, form in operands), strict=True))
        ends = {end // itemsize for places, itemsize in sides for end in accumulate(place.length for place in places)}
        counts = [stop - start for start, stop in pairwise([0, *sorted(ends)])]
        cuts = [_cut(places, [count * itemsize for count in counts]) for places, itemsize in sides]
        for count, *stretches in zip(counts, *cuts, strict=True):
            kernel = self._task.combiner.kernel(tuple(form for _, form in combine.operands), (combine.form,))
            yield kernel, [place for (place,) in stretches], count

    def _bind(self, step: Round) -> Step:
        bound, self._inbox_used = Step([], [], [], [], []), 0
        for peer, blocks, form in step.sends:
            self.sent[peer] += sum(self._message_lengths(blocks, form))
        if step.on_node:
            self._bind_to_node(step.on_node)
            return bound
        outgoing: dict[tuple[Sequence[int], Form], list[Place]] = {}  # packed once, however many peers get them
        for peer, blocks, form in step.sends:
            if (blocks, form) not in outgoing:
                messages = self._messages(self._places(blocks, form), self._message_lengths(blocks, form), bound.packs)
                outgoing[blocks, form] = list(messages)
            bound.sends.extend([(peer, outgoing[blocks, form])] if outgoing[blocks, form] else [])
        staged: list[Copy] = []
        arrivals: _Arrivals = {}
        for peer, blocks, form in step.receives:
            lengths = self._message_lengths(blocks, form)
            is_kept = form is Form.FINAL or not lengths
            landing = self._places(blocks, form) if is_kept else [self._in_inbox(sum(lengths))]
            arrivals[peer, blocks, form] = landing
            bound.receives.extend((peer, message) for message in self._messages(landing, lengths, staged))
        bound.unpacks.extend((slot, part) for part, slot in staged)
        bound.combines.extend(call for combine in step.combines for call in self._combines(combine, arrivals))
        return bound

    def _bind_to_node(self, step: NodeRound) -> None:
        everything, own, pattern = range(self._blocks), step.shares[step.position], PATTERNS[step.collective]
        lengths = [self._count(everything)] if pattern.free_cut else list(map(self._count, step.shares))

        def held(blocks: range, form: Form) -> Place:
            return self._held(blocks, form) if self._count(blocks) else Place(SCRATCH, 0, 0)

        if pattern.inputs:
            task = Task.of(step.collective, lengths)._replace(root=step.root, combiner=self._task.combiner)
            self.first = NodeStep(task, held(everything, Form.RAW), held(own, Form.PARTIAL))
        else:
            task = Task.of(step.collective, [length * self._task.itemsize(Form.FINAL) for length in lengths])
            wanted = everything if self._starts[OUTPUT] else range(0)
            self.last = NodeStep(task._replace(root=step.root), held(own, Form.FINAL), held(wanted, Form.FINAL))


def _joined(places: Iterable[Place]) -> list[Place]:
    joined: list[Place] = []
    for buffer, start, length, stride in places:
        before = joined[-1] if joined else None
        if before and (before.buffer, before.start + before.length, before.stride) == (buffer, start, stride):
            start, length = before.start, joined.pop().length + length
        joined.append(Place(buffer, start, length, stride))
    return joined


def _cut(places: list[Place], lengths: list[int]) -> Iterator[list[Place]]:
    """The same bytes, in groups of these lengths."""
    index = used = 0
    for wanted in lengths:
        group = []
        while wanted:
            buffer, start, length, stride = places[index]
            taken = min(wanted, length - used)
            group.append(Place(buffer, start + used, taken, stride))
            wanted -= taken
            index, used = (index + 1, 0) if used + taken == length else (index, used + taken)
        yield group
