"""A group's MPI messages: waits that can be interrupted, and the agreeing step."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from mpicoll.failure.waiting import GroupWait, Wait
from mpicoll.reduction.types import Form
from mpicoll.transport.fabric import TAGS_PER_GROUP
from mpicoll.transport.mpi import MPI
from mpicoll.transport.task import Disagreed, Task, as_bytes

if TYPE_CHECKING:
    from mpicoll.transport.group import Group

LANES = TAGS_PER_GROUP - 1  # independent streams of messages; the remaining tag is the agreement's
RIDING_BYTES = 16 << 10  # the most that all ranks together can carry on the agreement
_DIGEST_BYTES = 8
_MOST_SCRATCH_KEPT = 24 << 20  # only an op that takes whole arrays needs more
_TESTS_BEFORE_IDLING = 200


def wait_until(done: Callable[[], object], begin: Callable[[], Wait], crowded: bool) -> None:
    for _ in range(_TESTS_BEFORE_IDLING):
        if done():
            return
        if crowded:
            os.sched_yield()
    wait = begin()
    while not done():
        wait.idle()


class Wire:
    lanes, wave_scale = LANES, 1

    def __init__(self, group: Group) -> None:
        self._group, self._comm = group, group.fabric.comm
        self._sends: list[list[MPI.Request]] = [[] for _ in range(TAGS_PER_GROUP)]  # in flight, by lane
        self._receives: list[list[MPI.Request]] = [[] for _ in range(TAGS_PER_GROUP)]
        self._scratch = np.empty(0, np.uint8)
        self._new_agreement_buffers()

    def _new_agreement_buffers(self) -> None:
        self._known, self._inbox = np.empty((2, _DIGEST_BYTES + RIDING_BYTES), np.uint8)

    def scratch(self, size: int) -> np.ndarray:
        if size > _MOST_SCRATCH_KEPT:
            return np.empty(size, np.uint8)
        if len(self._scratch) < size:
            self._scratch = np.empty(size, np.uint8)
        return self._scratch[:size]

    def send(self, buffer: np.ndarray, peer: int, lane: int) -> None:
        group = self._group
        self._sends[lane].append(self._comm.Isend(buffer, group.members[peer], group.tags[peer] + lane))

    def receive(self, buffer: np.ndarray, peer: int, lane: int) -> None:
        group = self._group
        self._receives[lane].append(self._comm.Irecv(buffer, group.members[peer], group.tags[group.rank] + lane))

    def _is_clear(self, lane: int) -> bool:
        if not (MPI.Request.Testall(self._receives[lane]) and MPI.Request.Testall(self._sends[lane])):
            return False
        self._receives[lane].clear()
        self._sends[lane].clear()
        return True

    def _wait(self, done: Callable[[], object]) -> None:
        wait_until(done, lambda: GroupWait(self._group), self._group.fabric.crowded)

    def drive(self, lanes: dict[int, Iterator[None]]) -> None:
        """Run coroutines side by side. Each yields to wait for all that it has started on its lane."""

        def advance() -> bool:
            clear = [lane for lane in lanes if self._is_clear(lane)]
            for lane in clear:
                if next(lanes[lane], True):
                    del lanes[lane]
            return bool(clear)

        while lanes:
            self._wait(advance)

    def abandon(self) -> None:
        """Give up what is in flight. Receives are cancelled, so that nothing lands in an output later."""
        for lane in range(TAGS_PER_GROUP):
            for request in filter(None, self._receives[lane]):
                request.Cancel()
            self._group.fabric.abandon(*self._receives[lane], *self._sends[lane])
            self._receives[lane], self._sends[lane] = [], []
        self._scratch = np.empty(0, np.uint8)
        self._new_agreement_buffers()

    def agree(self, digest: int, payload: np.ndarray | None = None, width: int = 0) -> np.ndarray:
        """Compare digests in log2(size) rounds, or raise `Disagreed`. A digest of 0 agrees with nothing.

        Returns every rank's payload, `width` bytes each, starting with this rank's and wrapping round. The messages go
        to the same ranks whatever the call, into buffers of a fixed size, so no mistake can make them miss each other.
        """
        group, known, inbox = self._group, self._known, self._inbox
        group.count_round()
        mine, theirs, payloads = (
            known.data[:_DIGEST_BYTES].cast("q"),
            inbox.data[:_DIGEST_BYTES].cast("q"),
            known[_DIGEST_BYTES:],
        )
        mine[0] = digest
        if payload is not None:
            payloads[: len(payload)] = payload
        distance = 1
        while distance < group.size:
            length = min(distance, group.size - distance) * width
            self.receive(inbox, (group.rank + distance) % group.size, LANES)
            self.send(known[: _DIGEST_BYTES + length], (group.rank - distance) % group.size, LANES)
            self._wait(lambda: self._is_clear(LANES))
            if theirs[0] != digest:
                mine[0] = 0
            elif length:
                payloads[distance * width :][:length] = inbox[_DIGEST_BYTES:][:length]
            distance *= 2
        # A rank that has timed out has left its messages behind, and they must not pass for agreement.
        group.fabric.poll()
        group.check_unbroken()
        if not mine[0]:
            raise Disagreed
        return payloads


class RidingJob:
    """A task so small that every rank's whole source rides on the agreement."""

    def __init__(self, group: Group, task: Task, digest: int) -> None:
        self._wire, self._digest, self._width = group.wire, digest, task.widest * task.itemsize(Form.RAW)
        rank, size, wants = group.rank, group.size, task.wants(group.rank, group.size)

        def place(peer: int, start: int, length: int) -> slice:
            start += (peer - rank) % size * self._width
            return slice(start, start + length)

        self._copies: Sequence[tuple[slice, slice]] = ()
        self._kernel, self._count = None, task.length(wants)
        if task.combiner is None:
            reads = task.reads(rank, size)
            self._copies = [
                (slice(read.target, read.target + read.length), place(read.peer, read.start, read.length))
                for read in reads
            ]
        elif self._count and task.pattern.inputs:
            inputs, itemsize = task.pattern.inputs(rank, size), task.itemsize(Form.RAW)
            start = task.start_in_source(wants[0], rank, size)
            self._operands = [place(peer, start * itemsize, self._count * itemsize) for peer in range(inputs)]
            self._kernel = task.combiner.kernel((Form.RAW,) * inputs, (Form.FINAL,))

    @staticmethod
    def fits(task: Task, size: int) -> bool:
        return task.widest * task.itemsize(Form.RAW) * size <= RIDING_BYTES and (task.combiner is None or size <= 64)

    def run(self, source: np.ndarray | None, output: np.ndarray | None) -> None:
        payloads, target = self._wire.agree(self._digest, as_bytes(source), self._width), as_bytes(output)
        if self._kernel:
            self._kernel([*(payloads[operand] for operand in self._operands), target], self._count)
        for to, origin in self._copies:
            target[to] = payloads[origin]
