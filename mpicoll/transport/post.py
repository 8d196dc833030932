"""Point-to-point messages. Each is announced by a letter, which carries a small payload itself."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mpicoll.failure.guard import guards_over
from mpicoll.failure.notices import GuardId, Letter
from mpicoll.transport.fabric import PAYLOAD_TAGS
from mpicoll.transport.mpi import MPI

if TYPE_CHECKING:
    from mpicoll.transport.group import Group

_ENCLOSED_BYTES = 32 << 10
_LONGEST_MESSAGE = 1 << 30
_payload_tags = itertools.cycle(PAYLOAD_TAGS)


def _parts(*segments: np.ndarray) -> list[np.ndarray]:
    return [one[start : start + _LONGEST_MESSAGE] for one in segments for start in range(0, len(one), _LONGEST_MESSAGE)]


class Post:
    def __init__(self, group: Group) -> None:
        self._group, self._fabric = group, group.fabric

    def start_send(
        self, dest: int, tag: int, description: Any, payload: np.ndarray, more: Sequence[tuple[int, np.ndarray]] = ()
    ) -> list[MPI.Request]:
        """`more` are further segments of the payload, each with its place in the receiver's buffer."""
        group, peer = self._group, self._group.members[dest]
        letter = Letter(group.context, tag, guards_over(group), description, len(payload))
        if group.meter.on:
            group.meter.add("direct", {dest: len(payload) + sum(len(segment) for _, segment in more)})
        if more:
            letter.spans = [(0, len(payload)), *((start, start + len(segment)) for start, segment in more)]
            letter.payload_bytes = letter.spans[-1][1]
        elif len(payload) <= _ENCLOSED_BYTES:
            letter.enclosed = payload.tobytes()
            return [self._fabric.post(peer, letter)]
        # A synchronous send ends only once it is matched, so its tag is then free to be used again.
        letter.payload_tag = next(_payload_tags)
        announcement = self._fabric.post(peer, letter)
        parts = _parts(payload, *(segment for _, segment in more))
        requests = [self._fabric.comm.Issend(part, peer, letter.payload_tag) for part in parts]
        self._fabric.abandon(*requests)
        return [announcement, *requests]

    def finish_send(self, dest: int, requests: list[MPI.Request]) -> None:
        self._group.wait_for(lambda: [dest] if any(requests) else [], sending=True)

    def next_letter(self, source: int, tag: int) -> Letter:
        """Wait for a letter, and leave it in the mailbox."""
        key = self._group.members[source], tag
        self._group.wait_for(lambda: [] if self._group.mailbox.letters.get(key) else [source])
        return self._group.mailbox.letters[key][0]

    def fetch(self, source: int, letter: Letter, output: np.ndarray) -> None:
        if self._group.meter.on:
            self._group.meter.add("direct", {})
        if letter.payload_tag is None:
            output.data[:] = letter.enclosed
            return
        landing, requests = letter.arrival or self._accept(self._group.members[source], letter, output)
        self._group.wait_for(lambda: [source] if any(requests) else [])
        if landing is not output:
            output[:] = landing

    def remove(self, source: int, letter: Letter) -> None:
        letters, key = self._group.mailbox.letters, (self._group.members[source], letter.tag)
        letters[key].popleft()
        if not letters[key]:
            del letters[key]

    def _accept(self, peer: int, letter: Letter, landing: np.ndarray) -> tuple[np.ndarray, list[MPI.Request]]:
        parts = _parts(*(landing[start:stop] for start, stop in letter.spans or [(0, len(landing))]))
        requests = [self._fabric.comm.Irecv(part, peer, letter.payload_tag or 0) for part in parts]
        self._fabric.abandon(*requests)
        letter.arrival = landing, requests
        return letter.arrival

    def accept_early(self, sources: Iterable[int]) -> None:
        """Take large payloads before `recv` asks for them, which frees ranks that both began by sending."""
        letters = self._group.mailbox.letters
        peers = {self._group.members[source] for source in sources} if letters else set()
        for (peer, _), queue in list(letters.items()):
            # The sender is blocked until its payload is taken, so only its latest letter can be waiting.
            if peer in peers and queue:
                self._accept_aside(peer, queue[-1])

    def _accept_aside(self, peer: int, letter: Letter) -> None:
        if letter.payload_tag is not None and not letter.arrival:
            self._accept(peer, letter, np.empty(letter.payload_bytes, np.uint8))

    def discard(self, failed: GuardId) -> None:
        """Drop what was sent inside a guard that failed, so that it cannot pair with a later `recv`."""
        letters = self._group.mailbox.letters
        for (peer, tag), queue in list(letters.items()):
            for letter in queue:
                if failed in letter.guards:
                    self._accept_aside(peer, letter)
            letters[peer, tag] = deque(letter for letter in queue if failed not in letter.guards)
