"""Follow one test on all its ranks, and bring it to an end whatever they do.

The referee and the ranks exchange tuples that start with their kind, never through the code under test.
"""

import math
import time
from dataclasses import dataclass, field
from typing import Any, Protocol

import pytest

from mpicoll.errors import name_ranks
from mpicoll.testing.plugin import time_limit

Message = tuple[Any, ...]

# How long ranks get to unwind after an interrupt, and then to say where they are stuck.
_UNWIND_SECONDS = 3
_ANSWER_SECONDS = 2


class Links(Protocol):
    """The referee's lines to the ranks."""

    def send(self, rank: int, message: Message) -> None: ...

    def receive(self, seconds: float) -> tuple[int, Message] | None:
        """The next message and its sender, or None if there was none in time."""


@dataclass
class Record:
    """What became of one test on each rank. Dictionaries are in order of arrival."""

    size: int
    reports: list[tuple[int, pytest.TestReport]] = field(default_factory=list)
    warnings: dict[Message, set[int]] = field(default_factory=dict)
    output: dict[int, list[tuple[str, str]]] = field(default_factory=dict)  # what no report carries
    stuck: dict[int, str] = field(default_factory=dict)  # the stack of each rank that could not be interrupted
    lost: list[int] = field(default_factory=list)  # ranks whose process ended
    trouble: str = ""  # why the test was cut short, where no rank's own failure says so
    interrupted: bool = False
    stop_reason: str = ""  # from pytest.exit
    seconds: float = 0


class Referee:
    def __init__(self, item: pytest.Item, size: int, links: Links) -> None:
        self._item = item
        self._links = links
        self._record = Record(size)
        self._running = set(range(size))
        self._meeting: dict[int, Message] = {}
        self._failed_at = math.inf

    def follow(self) -> Record:
        record, limit = self._record, time_limit(self._item)
        started = time.monotonic()
        self._listen(started + limit, grace=float(self._item.config.getini("ranks_grace")))
        if self._running and not record.lost:
            if self._failed_at == math.inf:
                late = name_ranks(self._running - self._meeting.keys())
                record.trouble = f"the test was still running on {late} at its time limit of {limit:g} s"
            record.interrupted = True
            self._tell_all(("interrupt", record.trouble or "the test had failed on another rank"))
            self._listen(time.monotonic() + _UNWIND_SECONDS)
        if self._running and not record.lost:
            record.stuck = dict.fromkeys(sorted(self._running), "It is in native code that holds the interpreter lock.")
            self._tell_all(("where",))
            self._listen(time.monotonic() + _ANSWER_SECONDS)
        record.seconds = time.monotonic() - started
        return record

    def _listen(self, deadline: float, grace: float = math.inf) -> None:
        while self._running and not self._record.lost:
            left = min(deadline, self._failed_at + grace) - time.monotonic()
            if left <= 0:
                return
            if event := self._links.receive(min(left, 1)):
                rank, (kind, *details) = event
                getattr(self, f"_on_{kind}")(rank, *details)

    def _tell_all(self, message: Message) -> None:
        for rank in self._running:
            self._links.send(rank, message)

    def _note_failure(self) -> None:
        self._failed_at = min(self._failed_at, time.monotonic())

    def _on_report(self, rank: int, data: dict[str, Any], raised: bool) -> None:
        config = self._item.config
        self._record.reports.append((rank, config.hook.pytest_report_from_serializable(config=config, data=data)))
        if raised:
            self._note_failure()

    def _on_warning(self, rank: int, *warning: Any) -> None:
        self._record.warnings.setdefault(warning, set()).add(rank)

    def _on_meet(self, rank: int, place: str, outcome: str) -> None:
        self._meeting[rank] = (place, outcome)
        if outcome == "failed":
            self._note_failure()
        if len(self._meeting) == self._record.size:
            self._tell_all(("met", [self._meeting[rank] for rank in range(self._record.size)]))
            self._meeting.clear()
            self._failed_at = math.inf  # nobody is waiting for the rank that failed

    def _on_stack(self, rank: int, stack: str, output: list[tuple[str, str]]) -> None:
        self._record.stuck[rank] = stack
        self._record.output[rank] = output
        self._running.discard(rank)

    def _on_stop(self, rank: int, reason: str) -> None:
        self._record.stop_reason = self._record.trouble = f"rank {rank} stopped the run: {reason}"
        self._note_failure()

    def _on_trouble(self, rank: int, text: str) -> None:
        self._record.trouble = text
        self._note_failure()

    def _on_done(self, rank: int) -> None:
        self._running.discard(rank)

    def _on_lost(self, rank: int) -> None:
        self._record.lost.append(rank)
        self._record.trouble = f"the process of rank {rank} ended during the test"
