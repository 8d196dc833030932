"""Programs that carry a small call's data on the agreement, so that it takes no further step."""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING

from mpicoll.algorithms.auto import Ride, ride_for
from mpicoll.algorithms.schedule import one
from mpicoll.native.layout import COMPUTE, MEET, TALK, VERIFY
from mpicoll.reduction.types import Form
from mpicoll.transport.agreement import INBOX, KNOWN, OUTBOX, OUTPUT, SOURCE, Instruction, Span
from mpicoll.transport.task import Job, Task

if TYPE_CHECKING:
    from mpicoll.transport.group import Group


def riding_job(group: "Group", task: Task, digest: int) -> Job | None:
    """None if the data is too large, or needs kernels that the compiled agreement cannot call."""
    ride = ride_for(task.volume, group.agreement.topology)
    if ride is None or (group.local and not task.is_compiled):
        return None
    rider = _Rider(group, task)
    program = list(rider.combined() if ride[0] is Ride.COMBINED else rider.listed())
    sizes = {"source_bytes": rider.source_bytes(group.rank), "output_bytes": rider.output.length}
    return group.agreement.job(program, digest, task.combiner, rider.sent, **sizes)


def _copy(origin: Span, target: Span) -> Iterator[Instruction]:
    if origin.length:
        yield Instruction(COMPUTE, None, origin.length, (origin, target._replace(length=origin.length)))


class _Rider:
    def __init__(self, group: "Group", task: Task) -> None:
        self._task, self._rank, self._size, self._agreement = task, group.rank, group.size, group.agreement
        self._node, self._nodes = group.agreement.node, group.agreement.topology.nodes
        wants = task.wants(group.rank, group.size)
        self._count = task.length(wants)
        # Where this rank's part of a reduction starts.
        self._skipped = task.start_in_source(wants[0], group.rank, group.size) if wants and task.combiner else 0
        self._source = Span(SOURCE, 0, self.source_bytes(group.rank))
        self.output = Span(OUTPUT, 0, self._count * task.itemsize(Form.FINAL))
        self.sent: Counter[int] = Counter()

    def source_bytes(self, rank: int) -> int:
        task = self._task
        return task.widest * task.itemsize(Form.RAW) if task.combiner else task.length(task.holds(rank, self._size))

    def _collect(self, task: Task, target: Span) -> Iterator[Instruction]:
        if self._rank != self._node[0]:
            self.sent[self._node[0]] += self._source.length
        yield Instruction(MEET, task, spans=(self._source, target))

    def _talk(self, index: int, given: Span) -> Iterator[Instruction]:
        self.sent[self._agreement.peers[index]] += given.length
        yield from _copy(given, Span(OUTBOX, 0, 0))
        yield Instruction(TALK, index, given.length)

    def _spread(self, length: int) -> Iterator[Instruction]:
        yield Instruction(VERIFY)
        if len(self._node) > 1:
            self.sent.update(dict.fromkeys(self._node[1:] if self._rank == self._node[0] else (), length))
            yield Instruction(MEET, Task.of("broadcast", [length]), spans=[Span(KNOWN, 0, length)] * 2)

    def combined(self) -> Iterator[Instruction]:
        task, count, nodes = self._task, self._task.widest, self._nodes

        def form_of(run: range) -> Form:
            is_one_rank = len(run) == 1 and len(nodes[run.start]) == 1
            return Form.FINAL if len(run) == len(nodes) else Form.RAW if is_one_rank else Form.PARTIAL

        def span(buffer: int, run: range) -> Span:
            return Span(buffer, 0, count * task.itemsize(form_of(run)))

        heard, held = one(self._agreement.topology.node_of[self._rank]), SOURCE
        if len(self._node) > 1:
            yield from self._collect(Task.of("reduce", [count])._replace(combiner=task.combiner), span(KNOWN, heard))
            held = KNOWN
        for index, (_, gives, gets) in enumerate(self._agreement.exchanges):
            yield from self._talk(index, span(held, heard) if gives else Span(held, 0, 0))
            if len(gets) == len(nodes):
                yield from _copy(span(INBOX, gets), span(KNOWN, gets))
            elif gets:
                # Both ends combine in the order of the nodes, and so get the same bits.
                operands = sorted([(heard, OUTBOX if gives else held), (gets, INBOX)], key=lambda pair: pair[0].start)
                heard, held = range(operands[0][0].start, operands[1][0].stop), KNOWN
                runs, spans = zip(*((run, span(at, run)) for run, at in [*operands, (heard, KNOWN)]), strict=True)
                yield Instruction(COMPUTE, tuple(map(form_of, runs)), count, spans)
        itemsize = task.itemsize(Form.FINAL)
        yield from self._spread(count * itemsize)
        yield from _copy(Span(KNOWN, self._skipped * itemsize, self.output.length), self.output)

    def listed(self) -> Iterator[Instruction]:
        task, nodes = self._task, self._nodes
        order = [rank for node in nodes for rank in node]
        *starts, total = accumulate(map(self.source_bytes, order), initial=0)
        start_of = dict(zip(order, starts, strict=True))

        def span(run: range) -> Span:
            if not run:
                return Span(KNOWN, 0, 0)
            start = start_of[nodes[run.start][0]]
            return Span(KNOWN, start, (start_of[nodes[run.stop][0]] if run.stop < len(nodes) else total) - start)

        own = span(one(self._agreement.topology.node_of[self._rank]))
        if len(self._node) > 1:
            yield from self._collect(Task.of("gather", list(map(self.source_bytes, self._node))), own)
        else:
            yield from _copy(self._source, own)
        for index, (_, gives, gets) in enumerate(self._agreement.exchanges):
            yield from self._talk(index, span(gives))
            yield from _copy(Span(INBOX, 0, span(gets).length), span(gets))
        yield from self._spread(total)
        if task.pattern.inputs is None:
            for peer, start, target, length in task.reads(self._rank, self._size):
                yield from _copy(Span(KNOWN, start_of[peer] + start, length), Span(OUTPUT, target, length))
        elif self._count:
            itemsize, inputs = task.itemsize(Form.RAW), range(task.pattern.inputs(self._rank, self._size))
            spans = [Span(KNOWN, start_of[peer] + self._skipped * itemsize, self._count * itemsize) for peer in inputs]
            yield Instruction(COMPUTE, (Form.RAW,) * len(spans) + (Form.FINAL,), self._count, [*spans, self.output])
