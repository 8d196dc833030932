"""A group's MPI messages, in lanes, and waits that can be interrupted."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from mpicoll.algorithms.schedule import LANES, wave_scale
from mpicoll.transport.fabric import TAGS_PER_GROUP
from mpicoll.transport.mpi import MPI

if TYPE_CHECKING:
    from mpicoll.failure.waiting import Wait
    from mpicoll.transport.group import Group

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
    lanes = LANES

    def __init__(self, group: Group) -> None:
        self._group, self._comm, self.wave_scale = group, group.fabric.comm, wave_scale(len(group.topology.nodes))
        self._requests: list[list[MPI.Request]] = [[] for _ in range(TAGS_PER_GROUP)]  # in flight, by lane
        self._receives: list[list[MPI.Request]] = [[] for _ in range(TAGS_PER_GROUP)]  # those of them that receive
        self._scratch = np.empty(0, np.uint8)

    def scratch(self, size: int) -> np.ndarray:
        if size > _MOST_SCRATCH_KEPT:
            return np.empty(size, np.uint8)
        if len(self._scratch) < size:
            self._scratch = np.empty(size, np.uint8)
        return self._scratch[:size]

    def receive(self, buffer: np.ndarray, peer: int, lane: int) -> None:
        group = self._group
        self._receives[lane].append(self._comm.Irecv(buffer, group.members[peer], group.tags[group.rank] + lane))
        self._requests[lane].append(self._receives[lane][-1])

    def send(self, buffer: np.ndarray, peer: int, lane: int) -> None:
        group = self._group
        self._requests[lane].append(self._comm.Isend(buffer, group.members[peer], group.tags[peer] + lane))

    def _is_clear(self, lane: int) -> bool:
        if requests := self._requests[lane]:
            if not MPI.Request.Testall(requests):
                return False
            self._receives[lane].clear()
            requests.clear()
        return True

    def finish(self, lane: int) -> None:
        self._group.wait(lambda: self._is_clear(lane))

    def advance(self, lanes: dict[int, Iterator[None]]) -> bool:
        """Resume those coroutines that can go on, and drop those that end. Returns whether there were any."""
        moved = False
        for lane in filter(self._is_clear, list(lanes)):
            moved = True
            if next(lanes[lane], True):
                del lanes[lane]
        return moved

    def drive(self, lanes: dict[int, Iterator[None]], until: int | None = None) -> None:
        """Run coroutines side by side, until all have ended or the one named has.

        Each yields to wait for all that it has started on its lane.
        """
        while lanes if until is None else until in lanes:
            if not self.advance(lanes):
                self._group.wait(lambda: any(map(self._is_clear, lanes)))

    def abandon(self) -> None:
        """Give up what is in flight. Receives are cancelled, so that nothing lands in an output later."""
        for lane, requests in enumerate(self._requests):
            for request in filter(None, self._receives[lane]):
                request.Cancel()
            self._group.fabric.abandon(*requests)
            self._requests[lane], self._receives[lane] = [], []
        self._scratch = np.empty(0, np.uint8)
