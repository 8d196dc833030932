"""Runs any schedule over messages.

The data is cut into waves, and the schedule is run once for each. Several waves are in flight at a time, each in a
lane with its own tag and its own scratch space, so links and cores stay busy and memory does not grow with the data.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from mpicoll.algorithms.schedule import Schedule
from mpicoll.transport.task import Task, as_bytes
from mpicoll.transport.waves import Place, Wave, count_waves

if TYPE_CHECKING:
    from mpicoll.transport.group import Group


class ScheduledJob:
    def __init__(self, group: "Group", task: Task, schedule: Schedule, digest: int, wire: Any = None) -> None:
        """`wire` is the group's own, unless the buffers are on a GPU."""
        self._group, self._digest, self._wire = group, digest, wire or group.wire
        self._waves = count_waves(task, schedule, self._wire.wave_scale)
        self._last = Wave(task, schedule, group.rank, group.size, self._waves, last=True)
        self._usual = (
            Wave(task, schedule, group.rank, group.size, self._waves, False) if self._waves > 1 else self._last
        )
        self._lanes = min(self._wire.lanes, self._waves)
        self._scratch_bytes = max(self._last.scratch_bytes, self._usual.scratch_bytes)
        self._lane_bytes = self._scratch_bytes + max(self._last.inbox_bytes, self._usual.inbox_bytes)
        self.scratch_bytes = self._lanes * self._lane_bytes

    def run(self, source: np.ndarray | None, output: np.ndarray | None) -> None:
        wire, ends = self._wire, (as_bytes(source), as_bytes(output))
        rooms = wire.scratch(self.scratch_bytes).reshape(self._lanes, self._lane_bytes)
        self._group.agree(self._digest)
        split = self._scratch_bytes
        wire.drive({lane: self._run_lane(lane, (*ends, room[:split], room[split:])) for lane, room in enumerate(rooms)})

    def _run_lane(self, lane: int, buffers: tuple[np.ndarray, ...]) -> Iterator[None]:
        wire = self._wire

        def view(place: Place) -> np.ndarray:
            start = place.start + number * place.stride
            return buffers[place.buffer][start : start + place.length]

        for number in range(lane, self._waves, self._lanes):
            wave = self._last if number == self._waves - 1 else self._usual
            for origin, target in wave.copies:
                view(target)[:] = view(origin)
            for step in wave.steps:
                for peer, place in step.receives:
                    wire.receive(view(place), peer, lane)
                for peer, place in step.sends:
                    wire.send(view(place), peer, lane)
                yield
                for kernel, places, count in step.combines:
                    kernel([view(place) for place in places], count)
