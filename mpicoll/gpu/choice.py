"""Picks a group's GPU transport: the first that connects, and then moves known data rightly, on every rank."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import cupy
import numpy as np

from mpicoll.calls.description import Finished
from mpicoll.errors import ArgumentValueError, Error, MismatchError, name_ranks
from mpicoll.gpu.aware_mpi import AwareMpiWire
from mpicoll.gpu.ipc import IpcWire
from mpicoll.gpu.nccl import NcclWire
from mpicoll.gpu.staging import StagingWire
from mpicoll.gpu.wire import GpuWire, Obstacle

if TYPE_CHECKING:
    from mpicoll.transport.group import Group

TRANSPORTS: dict[str, type[GpuWire]] = {kind.name: kind for kind in (NcclWire, IpcWire, AwareMpiWire, StagingWire)}
VARIABLE = "MPICOLL_GPU_TRANSPORT"
SECONDS_PER_STEP = 120.0  # NCCL can take a minute to start on thousands of GPUs
_TEST_BYTES = (12, (1 << 20) + 3)  # libraries move small and large messages in different ways


def choose_wire(group: Group) -> tuple[GpuWire, str]:
    """Collective. The wire, and its name with the reasons for passing over better ones."""
    wishes = set(group.exchange(os.environ.get(VARIABLE) or "auto"))
    if len(wishes) > 1:
        raise Finished(MismatchError(f"the ranks differ in {VARIABLE}: {', '.join(sorted(wishes))}"))
    wish = wishes.pop()
    if wish != "auto" and wish not in TRANSPORTS:
        raise Finished(ArgumentValueError(f"{VARIABLE} must be auto, {', '.join(TRANSPORTS)}, not {wish!r}"))
    obstacles: list[str] = []
    for name in [wish] if wish != "auto" else TRANSPORTS if group.size > 1 else [StagingWire.name]:
        try:
            wire = open_wire(group, TRANSPORTS[name], forced=wish != "auto")
        except Obstacle as obstacle:
            obstacles.append(f"{name}: {obstacle}")
        else:
            return wire, f"{name} (not {'; '.join(obstacles)})" if obstacles else name
    asked = "no GPU transport works" if wish == "auto" else f"{VARIABLE} is {wish}, which does not work here"
    raise Finished(Error("\n  ".join([asked, *obstacles])))


def open_wire(group: Group, kind: type[GpuWire], forced: bool) -> GpuWire:
    """Collective. Raises the same `Obstacle` on every rank, or on none."""
    wire: Any = None

    def make() -> tuple[Any, int]:
        nonlocal wire
        wire = kind(group)
        return wire.greeting, group.fabric.new_tags()

    def in_time(step: Callable[[], None]) -> None:
        wire.deadline = time.monotonic() + SECONDS_PER_STEP
        step()

    timeout, group.timeout = group.timeout, None  # these steps have a limit of their own
    try:
        gpus = _on_all_ranks(group, lambda: (group.neighbours[0], cupy.cuda.Device().pci_bus_id))
        _on_all_ranks(group, partial(kind.check_fit, group, gpus, forced))
        greetings, tags = zip(*_on_all_ranks(group, make), strict=True)
        wire.tags = tags  # so that what a failed test leaves behind matches nothing later
        for step in (partial(wire.connect, greetings), partial(_self_test, wire), wire.test_own_jobs):
            _on_all_ranks(group, partial(in_time, step))
    except Obstacle:
        if wire:
            wire.close()
        raise
    finally:
        group.timeout = timeout
    wire.tags, wire.deadline = group.tags, None
    return wire


def _on_all_ranks(group: Group, step: Callable[[], Any]) -> list[Any]:
    value, problem = None, ""
    try:
        value = step()
    except Error:  # about the communicator, not the transport
        raise
    except Exception as error:
        problem = str(error) if isinstance(error, Obstacle) else f"{type(error).__name__}: {error}"
    values, problems = zip(*group.exchange((value, problem)), strict=True)
    if first := next(filter(None, problems), None):
        ranks = [rank for rank, problem in enumerate(problems) if problem == first]
        raise Obstacle(first if len(ranks) == group.size else f"on {name_ranks(ranks)}, {first}")
    return list(values)


def _self_test(wire: GpuWire) -> None:
    """Each rank sends to all the others of one node, or between nodes to the next rank."""
    rank, size = wire.group.rank, wire.group.size
    distances = range(1, size if len(wire.group.neighbours) == size else 2)

    def known(sender: int, length: int) -> np.ndarray:
        return np.random.default_rng(sender).integers(0, 256, length, np.uint8)

    sent = [cupy.asarray(known(rank, length)) for length in _TEST_BYTES]
    arrivals = [(step, buffer, cupy.empty_like(buffer)) for step in distances for buffer in sent]

    def exchange() -> Iterator[None]:
        for step, buffer, arrival in arrivals:
            wire.send(buffer, (rank + step) % size, 0)
            wire.receive(arrival, (rank - step) % size, 0)
        yield

    wire.drive({0: exchange()})
    for step, _, arrival in arrivals:
        if not np.array_equal(arrival.get(), known((rank - step) % size, arrival.nbytes)):
            raise Obstacle("its self-test gave wrong data")
