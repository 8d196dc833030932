"""Point-to-point messages. Each is announced by a letter, which carries a small payload itself."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from mpicoll.failure.guard import clock
from mpicoll.failure.notices import Letter, Ready
from mpicoll.native.layout import CHANNEL
from mpicoll.transport.express import Express
from mpicoll.transport.fabric import PAYLOAD_TAGS, Offer
from mpicoll.transport.mpi import MPI

if TYPE_CHECKING:
    from mpicoll.transport.group import Group

_ENCLOSED_BYTES = 32 << 10
_PART_BYTES = 4 << 20  # each finished part shows that the transfer is alive, so the wait neither sleeps nor times out
_payload_tags = itertools.cycle(PAYLOAD_TAGS)


def _parts(*segments: np.ndarray) -> list[np.ndarray]:
    return [one[start : start + _PART_BYTES] for one in segments for start in range(0, len(one), _PART_BYTES)]


class Post:
    def __init__(self, group: Group) -> None:
        self._group, self._fabric = group, group.fabric
        self._channels = np.zeros(group.size, CHANNEL)
        self._sent, self._sorted, self._taken = (self._channels[name].data for name in ("sent", "sorted", "taken"))
        self._queues: dict[tuple[int, int], deque[Letter]] = defaultdict(deque)  # by source and tag

    @cached_property
    def express(self) -> Express | None:
        group = self._group
        return Express(group.local, list(group.neighbours), self._channels, group.context) if group.local else None

    def start_send(
        self, dest: int, tag: int, description: Any, payload: np.ndarray, more: Sequence[tuple[int, np.ndarray]] = ()
    ) -> Offer:
        """`more` are further segments of the payload, each with its place in the receiver's buffer."""
        group, peer = self._group, self._group.members[dest]
        letter = Letter(group.context, tag, self._sent[dest], int(clock), description, len(payload))
        if group.meter.on:
            group.meter.add("direct", {dest: len(payload) + sum(len(segment) for _, segment in more)})
        if more:
            letter.spans = [(0, len(payload)), *((start, start + len(segment)) for start, segment in more)]
            letter.payload_bytes = letter.spans[-1][1]
        if more or len(payload) > _ENCLOSED_BYTES:
            letter.payload_tag = next(_payload_tags)
        else:
            letter.enclosed = payload.tobytes()
        sending = Offer()
        if letter.payload_tag is not None:
            sending.parts = _parts(payload, *(segment for _, segment in more))
            self._fabric.offers[peer, letter.payload_tag] = sending
        sending.requests.append(self._fabric.post(peer, letter))
        self._sent[dest] += 1
        return sending

    def finish_send(self, dest: int, sending: Offer) -> None:
        if sending.parts:
            self._group.wait_for(lambda: [dest] if sending.parts else [], sending=True)
        self._complete(dest, sending.requests, sending=True)

    def _complete(self, rank: int, requests: list[MPI.Request], sending: bool = False) -> None:
        def needs() -> list[int]:
            return [rank] if all(requests) else []

        while requests := list(filter(None, requests)):
            self._group.wait(lambda: not needs() or self._fabric.push(requests), needs, sending)

    def _sort(self, source: int) -> None:
        """Queue what has arrived from a rank, by either route, in the order in which it was sent."""
        arrived = self._group.mailbox.letters[self._group.members[source]]
        for letter in self.express.letters_from(source) if self.express else ():
            arrived[letter.number] = letter
        while self._sorted[source] in arrived:
            letter = arrived.pop(self._sorted[source])
            self._queues[source, letter.tag].append(letter)
            self._sorted[source] += 1

    def next_letter(self, source: int, tag: int) -> Letter:
        """Wait for a letter, and leave it in its queue."""

        def needs() -> list[int]:
            if (source, tag) not in self._queues:
                self._sort(source)
            return [] if (source, tag) in self._queues else [source]

        if needs():
            self._group.wait_for(needs)
        return self._queues[source, tag][0]

    def fetch(self, source: int, letter: Letter, output: np.ndarray) -> None:
        if self._group.meter.on:
            self._group.meter.add("direct", {})
        if letter.payload_tag is None:
            output.data[:] = letter.enclosed
            return
        landing, requests = letter.arrival or self._accept(source, letter, output)
        self._complete(source, requests)
        if landing is not output:
            output[:] = landing

    def remove(self, source: int, letter: Letter) -> None:
        queue = self._queues[source, letter.tag]
        queue.remove(letter)
        if not queue:
            del self._queues[source, letter.tag]
        self._taken[source] += 1

    def _accept(self, source: int, letter: Letter, landing: np.ndarray) -> tuple[np.ndarray, list[MPI.Request]]:
        parts = _parts(*(landing[start:stop] for start, stop in letter.spans or [(0, len(landing))]))
        peer = self._group.members[source]
        requests = [self._fabric.comm.Irecv(part, peer, letter.payload_tag or 0) for part in parts]
        self._fabric.abandon(*requests)
        self._fabric.post(peer, Ready(letter.payload_tag or 0))
        letter.arrival = landing, requests
        return letter.arrival

    def accept_early(self, sources: Iterable[int]) -> None:
        """Take large payloads before `recv` asks for them, which frees ranks that both began by sending."""
        unsorted, members = self._group.mailbox.letters, self._group.members
        chosen = set(sources) if unsorted else set()
        for source in chosen:
            if unsorted.get(members[source]):
                self._sort(source)
        for (source, _), queue in self._queues.items():
            # The sender is blocked until its payload is taken, so only its latest letter can be waiting.
            if source in chosen:
                self._accept_aside(source, queue[-1])

    def _accept_aside(self, source: int, letter: Letter) -> None:
        if letter.payload_tag is not None and not letter.arrival:
            self._accept(source, letter, np.empty(letter.payload_bytes, np.uint8))

    def discard(self, guarded: Sequence[range]) -> None:
        """Drop what each rank sent while its clock was in a guard that failed, lest it pair with a later `recv`."""
        for source in range(self._group.size):
            self._sort(source)
        for (source, _), queue in list(self._queues.items()):
            for letter in [letter for letter in queue if letter.clock in guarded[source]]:
                self._accept_aside(source, letter)
                self.remove(source, letter)
