"""`comm.guard()`: shares an exception among the ranks, then puts them back in step.

A rank that leaves a guard normally makes one more collective call. A rank that leaves by an exception never makes that
call, and sends everyone a notice instead. The notice interrupts their waits, so they leave by an exception too. Once a
rank has everyone's notice, nobody is inside a transfer, and it can reset the group and those derived from it.
"""

import copy
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import TYPE_CHECKING

import numpy as np

from mpicoll.errors import RankError, name_ranks
from mpicoll.failure.notices import GuardId, LeftGuard

if TYPE_CHECKING:
    from mpicoll.transport.group import Group

_active: list["_Guard"] = []  # of all threads, outermost first
before_reset: list[Callable[[list["Group"]], None]] = []  # each waits for our own threads to leave these groups
clock = np.zeros((), np.int64)  # ticks at each entry to a guard and at each recovery; messages carry its time


def _tick() -> int:
    clock[()] += 1
    return int(clock)


class _Guard:
    def __init__(self, group: "Group") -> None:
        group.guards += 1
        self.entered = _tick()
        self.group, self.thread, self.recovering = group, threading.get_ident(), False
        self.id: GuardId = group.context, group.resets, group.guards
        self.own_failure: RankError | None = None  # interrupts this rank's submitted calls, before it may tell others

    def covers(self, group: "Group | None") -> bool:
        return group is not None and self.group.context in group.lineage

    def notices(self) -> dict[int, LeftGuard]:
        """By rank in the group."""
        arrived = self.group.mailbox.left_guard.get(self.id)
        return (
            {rank: arrived[peer] for rank, peer in enumerate(self.group.members) if peer in arrived} if arrived else {}
        )

    def failure(self) -> RankError | None:
        notices = self.notices()
        failed = {rank: notice for rank, notice in notices.items() if not notice.secondhand} or notices
        if not failed:
            return self.own_failure and copy.copy(self.own_failure)
        rank, notice = next(iter(failed.items()))
        also = f" (and {name_ranks(list(failed)[1:])} failed too)" if len(failed) > 1 else ""
        return RankError(f"rank {rank} raised {notice.summary}{also}\n\nOn rank {rank}:\n{notice.traceback}", rank)

    def recover(self, error: BaseException) -> None:
        group = self.group
        derived = [other for other in list(group.fabric.groups.values()) if self.covers(other)]
        summary = "".join(traceback.format_exception_only(error)).strip()
        trace = "".join(traceback.format_exception(type(error), error, _users_part(error.__traceback__)))
        self.own_failure = RankError(f"rank {group.rank} raised {summary}", group.rank)
        for settle in before_reset:
            settle(derived)
        self.recovering = True
        tags = {other.context: group.fabric.new_tags() for other in derived}
        rounds = {other.context: other.finished_rounds for other in derived}
        notice = LeftGuard(
            group.context,
            self.id,
            summary,
            isinstance(error, RankError),
            trace,
            rounds,
            range(self.entered, _tick()),
            tags,
        )
        for peer in group.members:
            group.fabric.post(peer, notice)
        group.wait_for(lambda: sorted(set(range(group.size)) - set(self.notices())))
        group.fabric.flush()
        arrived = group.mailbox.left_guard[self.id]
        for other in derived:
            other.reset([arrived[peer] for peer in other.members])


def _users_part(trace: TracebackType | None) -> TracebackType | None:
    return trace.tb_next if trace and trace.tb_next else trace


def _failed_guard(group: "Group | None") -> tuple[_Guard, RankError] | None:
    for guard in list(_active):
        applies = not guard.recovering and (guard.thread == threading.get_ident() or guard.covers(group))
        if applies and (error := guard.failure()):
            return guard, error
    return None


def raise_if_guard_failed(group: "Group | None") -> None:
    if _active and (failed := _failed_guard(group)):
        raise failed[1]


def leavers_finished(group: "Group") -> bool:
    """Whether all ranks that have left a failed guard did their part of this group's current call first."""
    return not any(guard.own_failure for guard in list(_active)) and all(
        notice.rounds.get(group.context, -1) >= group.rounds
        for guard in list(_active)
        for notice in guard.notices().values()
    )


def will_be_reset(group: "Group") -> bool:
    """Whether a guard has failed that will put this group back in step."""
    return any(guard.covers(group) and guard.failure() for guard in list(_active))


@contextmanager
def guarded(group: "Group", leave_together: Callable[[], None]) -> Iterator[None]:
    guard = _Guard(group)
    _active.append(guard)
    try:
        yield
        leave_together()
    except (SystemExit, KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        outer = _failed_guard(group)
        if not group.is_usable() or (outer and outer[0] is not guard):
            raise
        guard.recover(error)
        # An error that came by way of a derived group counts ranks differently, and may not be the first cause.
        cause = guard.failure()
        if cause and isinstance(error, RankError) and not guard.notices()[cause.rank].secondhand:
            raise cause.with_traceback(error.__traceback__) from None
        raise
    finally:
        _active.remove(guard)
        group.mailbox.left_guard.pop(guard.id, None)
