"""Turns a call, as the group's meter saw it, into an event in every trace that covers the group."""

import threading
import time
from typing import TYPE_CHECKING, NamedTuple

from mpicoll.failure.location import locate
from mpicoll.transport.node import TIMED, WAITED

if TYPE_CHECKING:
    from mpicoll.transport.group import Group


class Event(NamedTuple):
    """One call, on one rank."""

    collective: str
    algorithm: str  # what really ran, never "auto"
    seconds: float
    waiting: float  # the seconds in which this rank had nothing to do
    sent: dict[int, int]  # bytes of data, by rank of the traced communicator
    start: float  # by `time.perf_counter`
    place: str  # the caller's file and line
    thread: str


class Recording:
    def __init__(self, group: "Group") -> None:
        self._group, self._place = group, locate().place
        group.meter.start()
        if group.local:
            group.local.words[TIMED], group.local.words[WAITED] = 1, 0
        self._start = time.perf_counter()

    def finish(self) -> None:
        seconds, group, meter = time.perf_counter() - self._start, self._group, self._group.meter
        meter.on = False
        if group.local:
            group.local.words[TIMED] = 0
            meter.waiting += group.local.words[WAITED] / 1e9
        algorithm, thread = ", then ".join(meter.algorithms) or "none", threading.current_thread().name
        for trace in list(group.fabric.traces):
            if trace.context in group.lineage:
                sent = {trace.ranks[group.members[peer]]: count for peer, count in meter.sent.items() if count}
                times = seconds, meter.waiting
                trace.events.append(Event(meter.collective, algorithm, *times, sent, self._start, self._place, thread))
