"""The first step of every call, for a group that has no one shared memory. Small data rides on it.

The ranks of a node meet, the nodes' first ranks compare digests by recursive doubling, and each node meets again to
hear the verdict. Without the node engine every rank counts as a node. The messages go to the same ranks whatever the
call, into buffers of a fixed size, so no mistake can make them miss each other.
"""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mpicoll import native
from mpicoll.algorithms import doubling
from mpicoll.algorithms.auto import RIDING_BYTES
from mpicoll.algorithms.topology import Topology
from mpicoll.native.layout import COMPUTE, DIGEST_BYTES, MEET, RELAY, TALK, VERIFY
from mpicoll.reduction.kernels import Combiner
from mpicoll.transport.fabric import AGREEMENT_TAG
from mpicoll.transport.link import Link
from mpicoll.transport.node_jobs import NodeJob, stage_job
from mpicoll.transport.task import Disagreed, Job, Task, as_bytes

if TYPE_CHECKING:
    from mpicoll.transport.group import Group

SOURCE, OUTPUT, KNOWN, OUTBOX, INBOX = range(5)
_NAME = "doubling"


class Span(NamedTuple):
    buffer: int
    start: int
    length: int


class Instruction(NamedTuple):
    """Once the ranks have disagreed, they still meet and talk, but compute nothing."""

    kind: int
    what: Any = None  # COMPUTE: its spans' forms, or None to copy. MEET: a task for the node. TALK: which exchange.
    amount: int = 0  # COMPUTE: elements. TALK: bytes of the outbox to send.
    spans: Sequence[Span] = ()  # the sources, and then the target


class Agreement:
    def __init__(self, group: Group) -> None:
        self._group = group
        self.topology = group.topology if group.local else Topology(range(group.size))
        nodes, home = self.topology.nodes, self.topology.node_of[group.rank]
        self.node = nodes[home]
        self.exchanges = doubling.exchanges(home, len(nodes)) if group.rank == self.node[0] else []
        self.peers = [nodes[exchange.peer][0] for exchange in self.exchanges]
        self._link = Link(group, self.exchanges, self.peers) if group.local else None
        self.renew()
        nothing = [Span(KNOWN, 0, 0)] * 2
        meeting = [Instruction(MEET, Task.of("broadcast", [0]), spans=nothing)] * (len(self.node) > 1)
        talks = [Instruction(TALK, index) for index in range(len(self.exchanges))]
        self._bare: Any = self.job([*meeting, *talks, Instruction(VERIFY), *meeting], 0)

    def renew(self) -> None:
        """Leave the buffers to whatever is still in flight, and take up the group's present tags."""
        self.known, self.outbox, self.inbox = np.empty((3, DIGEST_BYTES + RIDING_BYTES), np.uint8)
        if self._link:
            self._link.renew(self.known, self.outbox, self.inbox)

    def abandon(self) -> None:
        """This makes no MPI call, so garbage collection may do it."""
        if self._link:
            self._link.abandon()

    def agree(self, digest: int) -> None:
        self._bare.agree(digest)

    def job(
        self,
        program: list[Instruction],
        digest: int,
        combiner: Combiner | None = None,
        sent: Counter[int] | None = None,
        **sizes: int,
    ) -> Job:
        """`sent` is what a trace records, and `sizes` are the bytes of source and output, which a replay needs."""
        node = self._group.local
        if node is None or self._link is None:
            return _Interpreted(self._group, self, program, digest, combiner, sent)
        from mpicoll.native.elementwise import copy_kernel

        table, stages = [], []
        for kind, what, amount, spans in program:
            if kind == MEET:
                stages.append(stage_job(node, what, digest))
                what = native.address_of(stages[-1].record)
            elif kind == COMPUTE:
                what = combiner.address(what[:-1], what[-1:]) if what and combiner else copy_kernel()
            table += [kind, what or 0, amount, len(spans), *(word for span in spans for word in span[:2])]
        sizes |= {"buffers": self._link.address, "buffer_bytes": RIDING_BYTES}
        job = NodeJob(node, table, method=RELAY, digest=digest, **sizes)
        job.kept = stages, self._link
        job.traffic = None if sent is None else lambda: (_NAME, sent)
        return job


class _Interpreted:
    """Does in Python what `native/relay.py` does compiled. It has no node to meet."""

    def __init__(
        self,
        group: Group,
        agreement: Agreement,
        program: list[Instruction],
        digest: int,
        combiner: Combiner | None,
        sent: Counter[int] | None,
    ) -> None:
        self._group, self._agreement, self._digest, self._sent = group, agreement, digest, sent
        self._program: list[Any] = [
            (kind, combiner.kernel(what[:-1], what[-1:]) if kind == COMPUTE and what and combiner else what, *rest)
            for kind, what, *rest in program
        ]

    def agree(self, digest: int) -> None:
        self._digest = digest
        self.run(None, None)

    def run(self, source: np.ndarray | None, output: np.ndarray | None) -> None:
        group, agreement, digest = self._group, self._agreement, self._digest
        payloads = agreement.outbox[DIGEST_BYTES:], agreement.inbox[DIGEST_BYTES:]
        buffers = as_bytes(source), as_bytes(output), agreement.known, *payloads
        group.count_round()
        for kind, what, amount, spans in self._program:
            if kind == TALK:
                digest = self._talk(what, amount, digest)
            elif kind == VERIFY:
                group.verify()
            elif digest:
                views = [buffers[buffer][start : start + length] for buffer, start, length in spans]
                if what:
                    what(views, amount)
                else:
                    views[1][:] = views[0]
        if not digest:
            raise Disagreed
        if group.meter.on and self._sent is not None:
            group.meter.add(_NAME, self._sent)

    def _talk(self, index: int, length: int, digest: int) -> int:
        wire, agreement = self._group.wire, self._agreement
        exchange, peer, header = agreement.exchanges[index], agreement.peers[index], struct.pack("q", digest)
        if exchange.gets:
            wire.receive(agreement.inbox, peer, AGREEMENT_TAG)
        if exchange.gives:
            agreement.outbox.data[:DIGEST_BYTES] = header
            wire.send(agreement.outbox[: DIGEST_BYTES + (length if digest else 0)], peer, AGREEMENT_TAG)
        wire.finish(AGREEMENT_TAG)
        return 0 if exchange.gets and agreement.inbox.data[:DIGEST_BYTES] != header else digest
