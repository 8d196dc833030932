"""Turns a schedule's blocks into places in buffers, for one wave of the data."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from mpicoll.algorithms.schedule import PATTERNS, Combine, NodeRound, Operand, Round, Schedule, Transfer, one
from mpicoll.reduction.kernels import Kernel
from mpicoll.reduction.types import Form
from mpicoll.transport.task import Task

_LONGEST_MESSAGE = 1 << 30  # MPI's counts may be 32-bit
_SMALL_PIECE = 8 << 10  # copying less than this is quicker than sending it alone
_LONGEST_BUNDLE = 256 << 10

SOURCE, OUTPUT, SCRATCH, INBOX = range(4)


class Place(NamedTuple):
    """Some bytes of a buffer. In wave w they lie `w * stride` further on."""

    buffer: int
    start: int
    length: int
    stride: int = 0


Copy = tuple[Place, Place]  # from and to


class Step(NamedTuple):
    """A round, with its blocks turned into places."""

    packs: list[Copy]
    sends: list[tuple[int, Place]]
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
        self._arrivals: dict[tuple[Operand, int], Place] = {}
        self._scratch_used = self._inbox_used = self.inbox_bytes = 0
        self.sent: Counter[int] = Counter()
        kept = () if task.combiner else self._pieces(wants if holds == wants else [b for b in wants if b in holds])
        self.copies = _merged([self._in_buffer(side, piece, Form.FINAL) for side in (SOURCE, OUTPUT)] for piece in kept)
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

    def _bundles(self, transfer: Transfer) -> Iterator[list[Sequence[int]]]:
        """The pieces that travel in each message. Both ends find the same."""
        bundle: list[Sequence[int]] = []
        room = 0
        for piece in self._pieces(transfer.blocks):
            length = self._bytes(piece, transfer.form)
            if bundle and length > min(room, _SMALL_PIECE):
                yield bundle
                bundle = []
            room = (room if bundle else _LONGEST_BUNDLE * (length <= _SMALL_PIECE)) - length
            bundle.append(piece)
        if bundle:
            yield bundle

    def _in_inbox(self, lengths: list[int]) -> tuple[Place, list[Place]]:
        """Room for one message until the round ends, and for its parts."""
        *starts, stop = accumulate(lengths, initial=self._inbox_used)
        self._inbox_used = _whole(stop)
        self.inbox_bytes = max(self.inbox_bytes, self._inbox_used)
        parts = [Place(INBOX, start, length) for start, length in zip(starts, lengths, strict=True)]
        return Place(INBOX, starts[0], stop - starts[0]), parts

    def _messages(self, transfer: Transfer, staged: list[Copy]) -> Iterator[Place]:
        """Straight from or to where the blocks are held or, if they lie apart, by way of the inbox."""
        for bundle in self._bundles(transfer):
            places = [place for (place,) in _merged([self._held(piece, transfer.form)] for piece in bundle)]
            if len(places) == 1:
                yield places[0]
            else:
                message, parts = self._in_inbox([place.length for place in places])
                staged += zip(places, parts, strict=True)
                yield message

    def _operands(self, transfer: Transfer) -> Iterator[Place]:
        for bundle in self._bundles(transfer):
            message, parts = self._in_inbox([self._bytes(piece, transfer.form) for piece in bundle])
            for piece, part in zip(bundle, parts, strict=True):
                self._arrivals[Operand(transfer.peer, transfer.form), piece[0]] = part
            yield message

    def _combines(self, combine: Combine) -> Iterator[tuple[Kernel, list[Place], int]]:
        assert self._task.combiner is not None

        def place(operand: Operand, piece: Sequence[int]) -> Place:
            return self._held(piece, operand.form) if operand.rank == self._rank else self._arrivals[operand, piece[0]]

        operands = *combine.operands, Operand(self._rank, combine.form)
        for places in _merged(
            [place(operand, piece) for operand in operands] for piece in self._pieces(combine.blocks)
        ):
            kernel = self._task.combiner.kernel(tuple(operand.form for operand in combine.operands), (combine.form,))
            yield kernel, places, places[-1].length // self._task.itemsize(combine.form)

    def _bind(self, step: Round) -> Step:
        bound, self._inbox_used = Step([], [], [], [], []), 0
        if step.on_node:
            self._bind_to_node(step.on_node)
            self.sent.update({peer: self._bytes(blocks, form) for peer, blocks, form in step.sends})
            return bound
        outgoing: dict[tuple[Sequence[int], Form], list[Place]] = {}  # packed once, however many peers get them
        for send in step.sends:
            if send[1:] not in outgoing:
                outgoing[send[1:]] = _short_enough(self._messages(send, bound.packs))
            bound.sends.extend((send.peer, place) for place in outgoing[send[1:]])
            self.sent[send.peer] += sum(place.length for place in outgoing[send[1:]])
        staged: list[Copy] = []
        for get in step.receives:
            landings = self._messages(get, staged) if get.form is Form.FINAL else self._operands(get)
            bound.receives.extend((get.peer, place) for place in _short_enough(landings))
        bound.unpacks.extend((part, place) for place, part in staged)
        bound.combines.extend(call for combine in step.combines for call in self._combines(combine))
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


def _merged(rows: Iterable[list[Place]]) -> list[list[Place]]:
    """Joins each row to the one before, if all its places carry straight on from those."""
    merged: list[list[Place]] = []
    for row in rows:
        pairs = list(zip(merged[-1], row, strict=True)) if merged else []
        if pairs and all((a.buffer, a.start + a.length, a.stride) == (b.buffer, b.start, b.stride) for a, b in pairs):
            merged[-1] = [Place(a.buffer, a.start, a.length + b.length, a.stride) for a, b in pairs]
        else:
            merged.append(row)
    return merged


def _short_enough(messages: Iterable[Place]) -> list[Place]:
    return [
        place._replace(start=place.start + done, length=min(_LONGEST_MESSAGE, place.length - done))
        for place in messages
        for done in range(0, place.length, _LONGEST_MESSAGE)
    ]
