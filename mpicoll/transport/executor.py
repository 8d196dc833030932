"""Runs any schedule over messages.

The data is cut into waves, and the schedule is run once for each. Several waves are in flight at a time, each in a
lane with its own tag and its own scratch space, so links and cores stay busy and memory does not grow with the data.
"""

from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from mpicoll.algorithms.schedule import Schedule
from mpicoll.transport.node_jobs import stage_job
from mpicoll.transport.task import Task, as_bytes
from mpicoll.transport.waves import NodeStep, Place, Wave

if TYPE_CHECKING:
    from mpicoll.transport.group import Group

_Buffers = tuple[np.ndarray, ...]


def _view(buffers: _Buffers, place: Place, wave: int) -> np.ndarray:
    buffer, start, length, stride = place
    start += wave * stride
    return buffers[buffer][start : start + length]


class ScheduledJob:
    def __init__(self, group: "Group", task: Task, schedule: Schedule, digest: int, wire: Any = None) -> None:
        """`wire` is the group's own, unless the buffers are on a GPU."""
        self._group, self._digest, self._wire, self._name = group, digest, wire or group.wire, schedule.name
        self._waves = task.volume.waves(schedule.blocks, schedule.scratch, self._wire.wave_scale)
        self._waves = 1 if task.ordered else self._waves
        self._last = Wave(task, schedule, group.rank, group.size, self._waves, last=True)
        self._usual = (
            Wave(task, schedule, group.rank, group.size, self._waves, False) if self._waves > 1 else self._last
        )
        node_steps = (step for wave in (self._usual, self._last) for step in (wave.first, wave.last) if step)
        self._stages = {id(step): stage_job(group.local, step.task, digest) for step in node_steps if group.local}
        self._lanes = min(self._wire.lanes, self._waves)
        self._scratch_bytes = max(self._last.scratch_bytes, self._usual.scratch_bytes)
        self._lane_bytes = self._scratch_bytes + max(self._last.inbox_bytes, self._usual.inbox_bytes)
        self.scratch_bytes = self._lanes * self._lane_bytes

    def run(self, source: np.ndarray | None, output: np.ndarray | None) -> None:
        wire, ends, split = self._wire, (as_bytes(source), as_bytes(output)), self._scratch_bytes
        rooms = wire.scratch(self.scratch_bytes).reshape(self._lanes, self._lane_bytes)
        lanes: list[_Buffers] = [(*ends, room[:split], room[split:]) for room in rooms]
        self._group.agree(self._digest)
        if self._stages:
            self._run_with_node_engine(lanes)
        else:
            wire.drive({lane: self._run_lane(lane, buffers) for lane, buffers in enumerate(lanes)})
        if self._group.meter.on:
            usual, last = self._usual.sent, self._last.sent
            sent = {peer: usual[peer] * (self._waves - 1) + last[peer] for peer in usual | last}
            self._group.meter.add(self._name, sent)

    def _wave(self, number: int) -> Wave:
        return self._last if number == self._waves - 1 else self._usual

    def _run_lane(self, lane: int, buffers: _Buffers) -> Iterator[None]:
        return chain.from_iterable(self._run_wave(number, buffers) for number in range(lane, self._waves, self._lanes))

    def _run_with_node_engine(self, lanes: list[_Buffers]) -> None:
        """A node's ranks must take its steps in one order, so waves start and end in turn. The rest stay in flight."""
        flying: dict[int, Iterator[None]] = {}
        for number in range(self._waves + self._lanes):
            lane, landing = number % self._lanes, number - self._lanes
            if landing >= 0:
                self._wire.drive(flying, until=lane)
                self._run_stage(self._wave(landing).last, landing, lanes[lane])
            if number < self._waves:
                self._run_stage(self._wave(number).first, number, lanes[lane])
                flying[lane] = self._run_wave(number, lanes[lane])
                self._wire.advance(flying)

    def _run_stage(self, step: NodeStep | None, number: int, buffers: _Buffers) -> None:
        if step:
            self._stages[id(step)].run(_view(buffers, step.source, number), _view(buffers, step.output, number))

    def _run_wave(self, number: int, buffers: _Buffers) -> Iterator[None]:
        wire, wave, lane = self._wire, self._wave(number), number % self._lanes
        for origin, target in wave.copies:
            _view(buffers, target, number)[:] = _view(buffers, origin, number)
        for packs, sends, receives, unpacks, combines in wave.steps:
            for peer, place in receives:
                wire.receive(_view(buffers, place, number), peer, lane)
            for origin, target in packs:
                _view(buffers, target, number)[:] = _view(buffers, origin, number)
            for peer, places in sends:
                for place in places:
                    wire.send(_view(buffers, place, number), peer, lane)
            yield
            for origin, target in unpacks:
                _view(buffers, target, number)[:] = _view(buffers, origin, number)
            for kernel, places, count in combines:
                kernel([_view(buffers, place, number) for place in places], count)
