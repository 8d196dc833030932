"""The object that `comm.trace()` gives."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import numpy as np

from mpicoll.errors import ArgumentTypeError
from mpicoll.tracing.events import Event
from mpicoll.tracing.summary import summarize, totals_of
from mpicoll.tracing.timeline import timeline_entries

if TYPE_CHECKING:
    from mpicoll.communicator import Communicator

_BARRIERS_TO_SET_CLOCKS = 5


class Trace:
    """`events` lists this rank's calls on the communicator, and on all that are split from it, meshes included."""

    def __init__(self, comm: "Communicator") -> None:
        self.events: list[Event] = []
        self.context = comm._group.context
        self.ranks = {member: rank for rank, member in enumerate(comm._group.members)}  # by rank in the fabric
        self._comm = comm

    def __repr__(self) -> str:
        return f"<mpicoll trace of {len(self.events)} calls on rank {self._comm.rank}>"

    @contextmanager
    def recording(self) -> Iterator["Trace"]:
        fabric = self._comm._group.fabric
        fabric.set_traces([*fabric.traces, self])
        try:
            yield self
        finally:
            fabric.set_traces([trace for trace in fabric.traces if trace is not self])

    @contextmanager
    def _unrecorded(self) -> Iterator[list[Event]]:
        events = list(self.events)
        try:
            yield events
        finally:
            del self.events[len(events) :]

    def summary(self, file: TextIO | None = None) -> str:
        """Collective. Rank 0 prints where the time went and which rank is the slowest, and all ranks get the text."""
        with self._unrecorded() as events:
            totals = self._comm.gather(np.array([totals_of(events)], object))
            text = self._comm.broadcast(None if totals is None else summarize(list(totals)))
        if self._comm.rank == 0:
            print(text, file=file)
        return text

    def save(self, path: str | os.PathLike[str]) -> None:
        """Collective. Rank 0 writes all ranks' events as one timeline, which https://ui.perfetto.dev opens."""
        comm = self._comm
        with self._unrecorded() as events, comm.guard():
            if not isinstance(path, str | os.PathLike):
                raise ArgumentTypeError(f"save takes a path, not {path!r}")
            now = self._common_moment()
            origin = now - float(comm.allreduce(now - min((event.start for event in events), default=now), "max"))
            entries = ",\n".join(map(json.dumps, timeline_entries(events, comm.rank, origin)))
            merged = comm.gather(np.frombuffer((",\n" * (comm.rank > 0) + entries).encode(), np.uint8))
            if merged is not None:
                Path(path).write_bytes(b'{"displayTimeUnit": "ms", "traceEvents": [\n%b\n]}\n' % merged.tobytes())

    def _common_moment(self) -> float:
        """Nodes' clocks differ, so each rank reads its own on leaving the barrier that was quickest for all."""
        moments = []
        for _ in range(_BARRIERS_TO_SET_CLOCKS + 1):
            self._comm.barrier()
            moments.append(time.perf_counter())
        return moments[1 + self._comm.allreduce(np.diff(moments), "max").argmin()]
