"""A wait that has gone on for a while: it sleeps, looks for failures, and says who is late."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn

from mpicoll.errors import ArgumentValueError, CollectiveTimeout, RankError, name_ranks
from mpicoll.failure import process
from mpicoll.failure.guard import leavers_finished, raise_if_guard_failed
from mpicoll.failure.location import locate
from mpicoll.failure.notices import Exit, Question
from mpicoll.transport.fabric import exits_from, poll_all

if TYPE_CHECKING:
    from mpicoll.transport.group import Group
    from mpicoll.transport.mpi import MPI

_SECONDS_AWAKE = 0.005
_LONGEST_SLEEP = 0.002
_SECONDS_TO_STALL = 0.05
_SECONDS_TO_FINISH = 1.0
_SECONDS_TO_ANSWER = 0.4
_reported: set[str] = set()


def seconds_to_report() -> float:
    text = os.environ.get("MPICOLL_REPORT_AFTER") or "30"
    try:
        return float(text)
    except ValueError:
        raise ArgumentValueError(f"MPICOLL_REPORT_AFTER must be a number of seconds, not {text!r}") from None


def _exited(rank: int, left: Exit, waiter: int, more: str = "") -> RankError:
    status = "" if left.status is None else f" with status {left.status}"
    message = f"rank {rank} exited{status} while rank {waiter} was waiting for it in {locate()}{more}"
    return RankError(message, rank, left.status)


class Wait(ABC):
    """Call `idle` until the awaited thing happens."""

    def __init__(self, timeout: float | None, report_after: float) -> None:
        self._timeout, self._started, self._stalled = timeout, time.monotonic(), False
        self._patience = report_after if timeout is None else timeout

    def idle(self) -> None:
        poll_all()
        waited = time.monotonic() - self._started
        self._look_for_failures(waited)
        if waited > _SECONDS_TO_STALL and not self._stalled:
            self._stalled = True
            process.flush_output()
        if waited > self._patience and (late := self._who_is_late(waited)):
            self._complain(*late)
        if waited > _SECONDS_AWAKE:
            time.sleep(min(waited / 100, _LONGEST_SLEEP))
        else:
            os.sched_yield()

    @abstractmethod
    def _look_for_failures(self, waited: float) -> None:
        """Raise if there is no use in waiting."""

    @abstractmethod
    def _who_is_late(self, waited: float) -> tuple[str, list[int], bool] | None:
        """What to say, the missing ranks, and whether this rank is the one to say it. None if not known yet."""

    def _complain(self, finding: str, missing: list[int], speaks: bool) -> None:
        location = locate()
        if self._timeout is not None:
            self._time_out(CollectiveTimeout(f"{location} timed out after {self._timeout:g} s: {finding}", missing))
        if speaks and location.place not in _reported:
            _reported.add(location.place)
            process.say(f"{location} is still waiting after {self._patience:g} s: {finding}")
        self._patience = float("inf")

    def _time_out(self, error: CollectiveTimeout) -> NoReturn:
        raise error


class FirstWait(Wait):
    """The wait for a new communicator, whose ranks have no way yet to ask each other anything."""

    def __init__(self, mpi_comm: "MPI.Intracomm", timeout: float | None) -> None:
        super().__init__(timeout, seconds_to_report())
        self._mpi_comm = mpi_comm

    def _look_for_failures(self, waited: float) -> None:
        raise_if_guard_failed(None)
        for rank, left in exits_from(self._mpi_comm):
            raise _exited(rank, left, self._mpi_comm.rank)

    def _who_is_late(self, waited: float) -> tuple[str, list[int], bool]:
        return "some rank has not made the same call, which every rank of the MPI communicator must", [], True


class GroupWait(Wait):
    """A wait for the ranks that `needs` lists, or else for all to reach the current collective."""

    def __init__(self, group: "Group", needs: Callable[[], Sequence[int]] | None = None, sending: bool = False) -> None:
        super().__init__(group.timeout, group.report_after)
        self._group, self._needs, self._sending = group, needs, sending
        self._asked_at: float | None = None

    def _candidates(self) -> Sequence[int]:
        return self._needs() if self._needs else [rank for rank in range(self._group.size) if rank != self._group.rank]

    def _look_for_failures(self, waited: float) -> None:
        group = self._group
        # A call that can still end is given time to, so that an error which all ranks share reaches them all as itself.
        if self._needs or waited > _SECONDS_TO_FINISH or not leavers_finished(group):
            raise_if_guard_failed(group)
        group.check_unbroken()
        if waited > _SECONDS_TO_STALL:
            # A rank that we need may itself be stuck in a large send to us.
            group.post.accept_early(range(group.size) if self._sending else self._candidates())
        for rank in self._candidates() if group.fabric.exits else ():
            left = group.fabric.exits.get(group.members[rank])
            if left and (self._needs or left.rounds.get(group.context, 0) < group.rounds):
                count = "" if self._needs else f", collective call {group.calls} on this communicator"
                raise _exited(rank, left, group.rank, count)

    def _who_is_late(self, waited: float) -> tuple[str, list[int], bool] | None:
        """Asks every rank, since the one waited on may only be waiting too. A rank that is not in a wait is silent."""
        group, candidates = self._group, self._candidates()
        if self._asked_at is None:
            self._asked_at = waited
            group.mailbox.answers.clear()
            for rank in candidates:
                group.fabric.post(group.members[rank], Question(group.context))
        answers = {rank: group.mailbox.answers.get(group.members[rank]) for rank in candidates}
        if None in answers.values() and waited < self._asked_at + _SECONDS_TO_ANSWER:
            return None
        missing = [
            rank for rank, answer in answers.items() if self._needs or not answer or answer.rounds < group.rounds
        ]
        elsewhere: dict[str, list[int]] = {}
        for rank in missing:
            if answer := answers[rank]:
                elsewhere.setdefault(answer.location, []).append(rank)
        finding = f"{name_ranks(missing)} never arrived" if missing else "all ranks arrived, but no data is moving"
        finding += "".join(f"\n  {name_ranks(ranks)}: in {location}" for location, ranks in elsewhere.items())
        return finding, missing, bool(self._needs) or set(range(group.rank)) <= set(missing)

    def _time_out(self, error: CollectiveTimeout) -> NoReturn:
        self._group.break_off(error)
        raise error


class StreamWait(GroupWait):
    """A wait in the middle of a send that both ranks have begun. It ends soon, so a failed guard lets it finish."""

    def _look_for_failures(self, waited: float) -> None:
        self._group.check_unbroken()
