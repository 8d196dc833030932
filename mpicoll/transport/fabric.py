"""Our duplicate of an MPI communicator, which carries the messages and notices of all groups derived from it.

Groups are told apart by tags, not by MPI communicators. So splitting needs no blocking MPI call, which could hang,
and cannot exhaust MPI's communicators.
"""

from __future__ import annotations

import itertools
import os
import secrets
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import UUID

import numpy as np

from mpicoll.failure import process
from mpicoll.failure.location import locate
from mpicoll.failure.notices import Answer, Exit, Mailbox, Question, Ready
from mpicoll.transport.mpi import MPI

if TYPE_CHECKING:
    from mpicoll.tracing.trace import Trace
    from mpicoll.transport.group import Group

NOTICE_TAG = 0
PAYLOAD_TAGS = range(1, 1024)
TAGS_PER_GROUP = 8
AGREEMENT_TAG = TAGS_PER_GROUP - 1  # counted from a group's first; the others are for lanes

_SECONDS_BEFORE_EXIT_NOTICE = 0.2
_SECONDS_OF_ABSENCE = 0.02
_PROBES_AFTER_ABSENCE = 64
_TESTS_IN_A_PUSH = 32
_fabrics: list[Fabric] = []
_tag_blocks = itertools.count()


def _kernel() -> int:
    """Equal on the ranks that one running Linux kernel schedules."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return UUID(boot.read_text().strip()).int >> 65 if os.access(boot, os.R_OK) else secrets.randbits(62)


@dataclass
class Offer:
    """A message on its way out. The parts of a large payload wait here until the receiver is ready."""

    parts: list[np.ndarray] = field(default_factory=list)
    requests: list[MPI.Request] = field(default_factory=list)


class Fabric:
    def __init__(self, parent: MPI.Intracomm, wait: Callable[[list[MPI.Request]], None]) -> None:
        _hook_into_process()
        retire_unused()
        self.comm, request = parent.Idup()
        wait([request])
        # All ranks have now arrived, so blocking calls are safe.
        self.comm.Set_errhandler(MPI.ERRORS_RETURN)
        self.rank, self.size = self.comm.rank, self.comm.size
        self.spans_job = self.size == MPI.COMM_WORLD.size
        self.groups: dict[int, Group] = {}
        self.mailboxes: dict[int, Mailbox] = defaultdict(Mailbox)
        self.exits: dict[int, Exit] = {}
        self.traces: list[Trace] = []
        self.offers: dict[tuple[int, int], Offer] = {}  # by receiver and payload tag
        self.unfinished: list[MPI.Request] = []  # each keeps its buffer alive
        self._departed: deque[tuple[int, int]] = deque(maxlen=1024)  # rounds of the latest groups to be dropped
        self._retirement: Iterator[None] | None = None
        self._lock = threading.RLock()
        self._status, self._polled = MPI.Status(), 0.0

        node = self.comm.Split_type(MPI.COMM_TYPE_SHARED)
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
        neighbours, their_cores = zip(*node.allgather((self.rank, cores)), strict=True)
        node.Free()
        own, facts = [neighbours[0], self.new_tags(), secrets.randbits(62), _kernel()], np.empty((self.size, 4), "i8")
        self.comm.Allgather(np.array(own, np.int64), facts)
        self.node_of, self.first_tags, (self.first_context, *_), kernels = facts.T.tolist()
        # Containers are nodes to MPI, and may still share one machine's cores.
        self.crowded = len(neighbours) > len(set().union(*their_cores)) or kernels.count(own[-1]) > (
            os.cpu_count() or 1
        )

    def new_tags(self) -> int:
        """The first of a run of tags on which this rank receives nothing else. Each receiver picks its own."""
        blocks = (MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) - PAYLOAD_TAGS.stop) // TAGS_PER_GROUP  # type: ignore[operator]
        while True:
            serial = next(_tag_blocks)
            tag = PAYLOAD_TAGS.stop + serial % blocks * TAGS_PER_GROUP
            if serial < blocks or all(group.tags[group.rank] != tag for group in list(self.groups.values())):
                return tag

    def add(self, group: Group) -> None:
        self.groups[group.context] = group
        if self not in _fabrics:
            _fabrics.append(self)

    def drop(self, group: Group) -> None:
        """Forget a group. This makes no MPI call, so garbage collection may do it."""
        if self.groups.pop(group.context, None):
            self._departed.append((group.context, group.rounds))
            self.mailboxes.pop(group.context, None)

    def set_traces(self, traces: list[Trace]) -> None:
        """Only calls that go through Python are recorded, so each trace holds every group's replays."""
        for group in list(self.groups.values()):
            group.hold_replays(len(traces) - len(self.traces))
        self.traces = traces

    def post(self, peer: int, notice: Any) -> MPI.Request:
        request = self.comm.isend(notice, peer, NOTICE_TAG)
        self.abandon(request)
        return request

    def abandon(self, *requests: MPI.Request) -> None:
        """Leave requests to be completed by later polls."""
        with self._lock:
            self.unfinished += requests

    def poll(self) -> None:
        """Take in notices. This also lets MPI make progress on the user's own messages."""
        with self._lock:
            if not self.comm:
                return
            # A probe may look first and take messages in afterwards, and only a few: one empty probe proves nothing.
            earlier, self._polled = self._polled, time.monotonic()
            for _ in range(_PROBES_AFTER_ABSENCE if self._polled - earlier > _SECONDS_OF_ABSENCE else 2):
                while message := self.comm.improbe(MPI.ANY_SOURCE, NOTICE_TAG, self._status):
                    self._deliver(self._status.source, message.recv())
            if self.unfinished:
                self.unfinished = [request for request in self.unfinished if not request.Test()]
            if self._retirement:
                next(self._retirement, None)

    def push(self, requests: list[MPI.Request]) -> bool:
        """Work on a large transfer, of which an MPI may copy only a few KiB in each call. True if a request ended."""
        with self._lock:
            if self.offers:
                self.poll()
            return any(MPI.Request.Testany(requests)[1] for _ in range(_TESTS_IN_A_PUSH))

    def flush(self, seconds: float = 0.5) -> None:
        """See notices off before this rank leaves MPI alone for who knows how long."""
        deadline = time.monotonic() + seconds
        while self.unfinished and time.monotonic() < deadline:
            self.poll()
            time.sleep(0.0002)

    def _deliver(self, sender: int, notice: Any) -> None:
        if isinstance(notice, Exit):
            self.exits[sender] = notice
        elif isinstance(notice, Ready):
            offer = self.offers.pop((sender, notice.payload_tag))
            offer.requests += [self.comm.Isend(part, sender, notice.payload_tag) for part in offer.parts]
            offer.parts = []
            self.abandon(*offer.requests)
        elif isinstance(notice, Question):
            self.post(sender, Answer(notice.context, self._rounds().get(notice.context, 0), str(locate())))
        else:
            self.mailboxes[notice.context].deliver(sender, notice)

    def _rounds(self) -> dict[int, int]:
        return dict(list(self._departed)) | {group.context: group.rounds for group in list(self.groups.values())}

    def retire(self) -> None:
        self._retirement = self._retirement or self._free_when_all_have_retired()

    def _free_when_all_have_retired(self) -> Iterator[None]:
        # The first barrier says that nobody will send any more. The second, that all that was sent has been taken.
        for draining in (False, True):
            while draining and self.unfinished:
                self._discard_leftovers()
                yield
            barrier = self.comm.Ibarrier()
            while not barrier.Test():
                if draining:
                    self._discard_leftovers()
                yield
        self.comm.Free()
        _fabrics.remove(self)

    def _discard_leftovers(self) -> None:
        while message := self.comm.Improbe(MPI.ANY_SOURCE, MPI.ANY_TAG, self._status):
            self.abandon(message.Irecv(np.empty(self._status.count, np.uint8)))

    def announce_exit(self) -> None:
        notice = Exit(process.exit_status, self._rounds())
        for peer in range(self.size):
            if peer != self.rank:
                self.post(peer, notice)


def poll_all() -> None:
    for fabric in list(_fabrics):
        fabric.poll()


def exits_from(mpi_comm: MPI.Intracomm) -> Iterator[tuple[int, Exit]]:
    """The ranks of an MPI communicator that any fabric has heard to be exiting."""
    for fabric in list(_fabrics):
        if exits := dict(fabric.exits):
            ours, theirs = fabric.comm.group, mpi_comm.group
            ranks = ours.Translate_ranks(list(exits), theirs)
            ours.Free()
            theirs.Free()
            yield from ((rank, left) for rank, left in zip(ranks, exits.values(), strict=True) if rank != MPI.UNDEFINED)


def all_groups() -> list[Group]:
    return [group for fabric in list(_fabrics) for group in list(fabric.groups.values())]


def retire_unused() -> None:
    """Begin to free the communicators that no group uses. Nothing here waits for another rank."""
    kept = next((fabric for fabric in _fabrics if fabric.spans_job), None)  # to carry the news of an exit
    for fabric in list(_fabrics):
        if not fabric.groups and fabric is not kept:
            fabric.retire()
            fabric.poll()


def _leave() -> None:
    """Wait for the other ranks to finish too, as `MPI_Finalize` would, but asleep, and telling them that we left."""
    process.flush_output()
    for group in all_groups():
        group.shut("MPI has been finalized")
    for fabric in _fabrics:
        fabric.retire()
    # Most jobs end together, and are spared a notice between every pair of ranks.
    deadline: float | None = time.monotonic() + _SECONDS_BEFORE_EXIT_NOTICE
    while _fabrics:
        poll_all()
        if deadline and time.monotonic() > deadline:
            deadline = None
            if process.exit_status:  # the others may be in a wait of MPI's own, which no notice can end
                process.say(f"rank {MPI.COMM_WORLD.rank} exited with status {process.exit_status} before the others")
            for fabric in _fabrics:
                fabric.announce_exit()
        time.sleep(0.0005 if deadline else 0.005)


def _disown() -> None:
    for group in all_groups():
        group.shut("this process was forked from a rank, and only the rank itself can communicate")


@cache
def _hook_into_process() -> None:
    process.at_exit.append(_leave)
    process.at_fork.append(_disown)
    process.watch_hard_exits()
    # MPI_Finalize begins by deleting COMM_SELF's attributes, which is how we hear of an application's own call.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda comm, key, value: _leave()), None)
