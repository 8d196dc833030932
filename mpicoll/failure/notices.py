"""What ranks tell each other outside any collective. Notices from one rank arrive in the order sent."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mpicoll.errors import Error

GuardId = tuple[int, int, int]  # the group's context, its resets, and its guards since the last of them


class Exit(NamedTuple):
    """The sender's process is ending."""

    status: int | None
    rounds: dict[int, int]  # by context: how many agreements it took part in


class Question(NamedTuple):
    """How far have you got in this group?"""

    context: int


class Answer(NamedTuple):
    context: int
    rounds: int
    location: str


class Ready(NamedTuple):
    """Send that payload now. An MPI may copy aside a message that comes before its receive, which is far slower."""

    payload_tag: int


class Broken(NamedTuple):
    """The sender can no longer keep in step with this group."""

    context: int
    error: Error


class LeftGuard(NamedTuple):
    """The sender has left a guard that failed."""

    context: int
    guard: GuardId
    summary: str  # of its exception
    secondhand: bool  # whether that only reported a failure elsewhere
    traceback: str
    rounds: dict[int, int]  # by context: how many agreements it saw through to the end
    lasted: range  # on the sender's clock
    tags: dict[int, int]  # by context: its new tags for the groups to be reset


@dataclass(eq=False)
class Letter:
    """A point-to-point message. A large payload follows it under `payload_tag`."""

    context: int
    tag: int
    number: int  # among the sender's messages to this rank
    clock: int  # the sender's, which tells the guards that it was in
    description: Any
    payload_bytes: int
    enclosed: bytes = b""
    payload_tag: int | None = None
    spans: list[tuple[int, int]] | None = None  # where its segments go, if it comes in several
    arrival: Any = None  # where the receiver is putting that payload, and its requests


@dataclass
class Mailbox:
    """What has arrived for one group, by sender's rank in the fabric. It can fill before this rank has the group."""

    broken: Error | None = None
    answers: dict[int, Answer] = field(default_factory=dict)
    left_guard: dict[GuardId, dict[int, LeftGuard]] = field(default_factory=lambda: defaultdict(dict))
    letters: dict[int, dict[int, Letter]] = field(default_factory=lambda: defaultdict(dict))  # then by number

    def deliver(self, sender: int, notice: Answer | Broken | LeftGuard | Letter) -> None:
        if isinstance(notice, Letter):
            self.letters[sender][notice.number] = notice
        elif isinstance(notice, Answer):
            self.answers[sender] = notice
        elif isinstance(notice, LeftGuard):
            self.left_guard[notice.guard][sender] = notice
        elif self.broken is None:
            self.broken = notice.error
