"""What all GPU transports share: they carry the executor's rounds, and wait in a way that a failure can interrupt.

Every wait is a generator that yields while it is blocked. A wire works on a stream of its own, which starts after all
that is on the caller's. `drive` returns only when that stream has finished, so the result is there for every stream,
nothing is in flight between calls, and kernels that the caller starts beside a submitted call do not wait for it.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar

import cupy
import numpy as np

from mpicoll.gpu import runtime
from mpicoll.transport.mpi import MPI

if TYPE_CHECKING:
    from mpicoll.transport.group import Group
    from mpicoll.transport.task import Job, Task

Waiting = Iterator[None]
ByPeer = dict[int, list[Any]]  # flat byte arrays on the GPU, in the order in which the peer lists them too


class Obstacle(Exception):
    """A transport cannot be used."""


def side_by_side(waits: Iterable[Waiting]) -> Waiting:
    while waits := [wait for wait in waits if not next(wait, True)]:
        yield


class GpuWire:
    name: ClassVar[str]
    lanes: ClassVar[int] = 3  # enough to overlap a copy out, a message and a copy in
    wave_scale: ClassVar[int] = 8  # how much larger than the CPU's its waves are

    def __init__(self, group: Group) -> None:
        """Local. Raises if this rank cannot use the transport."""
        self.group, self.device, self.tags = group, runtime.current_device(), group.tags
        self.greeting: Any = None  # for the other ranks' `connect`
        self.deadline: float | None = None
        self._sends: dict[int, ByPeer] = defaultdict(lambda: defaultdict(list))  # of the coming round, by lane
        self._receives: dict[int, ByPeer] = defaultdict(lambda: defaultdict(list))
        self._stream, self._progress = cupy.cuda.Stream(non_blocking=True), 0

    @classmethod
    def check_fit(cls, group: Group, gpus: list[Any], forced: bool) -> None:
        """Raise `Obstacle` if it is no use trying. `gpus` tells each rank's GPU from the others."""

    def connect(self, greetings: list[Any]) -> None:
        """Called on all ranks, once all have made their wire."""

    def close(self) -> None:
        """Called on all ranks, once none is in a call. What peers may be using is freed only here, or at exit."""

    def own_job(self, task: Task, digest: int) -> Job | None:
        """The transport's own way to do a whole collective, if it has one that gives the promised result."""
        return None

    def test_own_jobs(self) -> None:
        """Collective. Raises if they give a wrong result."""

    def _round(self, lane: int, sends: ByPeer, receives: ByPeer) -> Waiting:
        """When this ends, later work on the stream may read what was received and overwrite what was sent."""
        raise NotImplementedError

    def scratch(self, size: int) -> Any:
        return cupy.empty(size, np.uint8)

    def send(self, buffer: Any, peer: int, lane: int) -> None:
        self._sends[lane][peer].append(buffer)

    def receive(self, buffer: Any, peer: int, lane: int) -> None:
        self._receives[lane][peer].append(buffer)

    def drive(self, lanes: dict[int, Iterator[None]]) -> None:
        """Run coroutines side by side. Each yields to wait for all that it has started on its lane."""

        def run(lane: int) -> Waiting:
            for _ in lanes[lane]:
                yield from self._round(lane, self._sends.pop(lane, {}), self._receives.pop(lane, {}))

        self._stream.wait_event(runtime.mark())
        try:
            with self._stream:
                self.wait(chain(side_by_side(map(run, lanes)), self._until_stream_is_here()))
        except BaseException:
            self._abandon()
            raise

    def wait(self, waiting: Waiting) -> None:
        """The communicator's timeout counts from the last progress, as it does on the CPU."""
        finished = False

        def advance() -> bool:
            nonlocal finished
            before = self._progress
            finished = bool(next(waiting, True))
            if self.deadline and not finished and time.monotonic() > self.deadline:
                raise Obstacle("it did not finish in time")
            return finished or self._progress != before

        while not finished:
            self.group.wait(advance)

    def _until_stream_is_here(self) -> Waiting:
        yield from runtime.until_stream_is_here()
        self._progress += 1

    def _abandon(self) -> None:
        """Give up what is in flight, and see that nothing lands in an output later."""
        with suppress(cupy.cuda.runtime.CUDARuntimeError):  # after a fault nothing runs any more
            self._stream.synchronize()


class MessageWire(GpuWire):
    """A transport that MPI messages pace.

    Each lane, peer and direction has its own coroutine, tag and any buffer that it needs, and both ends take their
    messages in the same order. So a transfer waits for nothing but its other end, and any proven schedule is safe.
    """

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._in_flight: dict[int, tuple[MPI.Request, bool]] = {}  # and whether it is a receive

    def _sending(self, buffers: list[Any], peer: int, lane: int) -> Waiting:
        raise NotImplementedError

    def _receiving(self, buffers: list[Any], peer: int, lane: int) -> Waiting:
        raise NotImplementedError

    def _round(self, lane: int, sends: ByPeer, receives: ByPeer) -> Waiting:
        return side_by_side(
            [
                *(self._receiving(buffers, peer, lane) for peer, buffers in receives.items()),
                *(self._sending(buffers, peer, lane) for peer, buffers in sends.items()),
            ]
        )

    def _post(self, data: Any, peer: int, tag: int) -> Waiting:
        request = self.group.fabric.comm.Isend([data, MPI.BYTE], self.group.members[peer], self.tags[peer] + tag)
        return self._until_complete(request, receive=False)

    def _collect(self, data: Any, peer: int, tag: int) -> Waiting:
        group = self.group
        request = group.fabric.comm.Irecv([data, MPI.BYTE], group.members[peer], self.tags[group.rank] + tag)
        return self._until_complete(request, receive=True)

    def _until_complete(self, request: MPI.Request, receive: bool) -> Waiting:
        self._in_flight[id(request)] = request, receive
        while not request.Test():
            yield
        del self._in_flight[id(request)]
        self._progress += 1

    def _abandon(self) -> None:
        for request, receive in self._in_flight.values():
            if receive and request:
                request.Cancel()
            self.group.fabric.abandon(request)
        self._in_flight.clear()
        super()._abandon()


def pieces(buffers: list[Any], longest: int) -> Iterator[tuple[int, int]]:
    """The address and size of each stretch that fits a slot."""
    for buffer in buffers:
        for start in range(0, buffer.nbytes, longest):
            yield buffer.data.ptr + start, min(longest, buffer.nbytes - start)
