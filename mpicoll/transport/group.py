"""Some ranks that make calls together, with the transports between them and the state of their health."""

import copy
import os
import pickle
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mpicoll import native
from mpicoll.algorithms.auto import UNKNOWN_MACHINE, ordered_schedule_for, schedule_for
from mpicoll.algorithms.schedule import Schedule
from mpicoll.algorithms.topology import Topology
from mpicoll.errors import ArgumentValueError, Error, RankError
from mpicoll.failure import guard, process
from mpicoll.failure.location import locate
from mpicoll.failure.notices import Broken, LeftGuard
from mpicoll.failure.waiting import FirstWait, GroupWait, StreamWait, seconds_to_report
from mpicoll.launching.segments import unlink_mpich_segments
from mpicoll.native.layout import AGREED, DISAGREED, FAILED, NOBODY
from mpicoll.payloads.devices import GPU
from mpicoll.transport.agreement import Agreement
from mpicoll.transport.executor import ScheduledJob
from mpicoll.transport.fabric import Fabric
from mpicoll.transport.meter import Meter
from mpicoll.transport.mpi import MPI
from mpicoll.transport.node import HELD, IDLES, OUTCOME, PARTNER, ROUNDS, Node
from mpicoll.transport.node_jobs import NodeJob, node_job
from mpicoll.transport.post import Post
from mpicoll.transport.riding import riding_job
from mpicoll.transport.task import Job, Task
from mpicoll.transport.wire import Wire, wait_until

_FRAME_BYTES = 512
_EXCHANGE_DIGEST = -1


class Group:
    def __init__(self, fabric: Fabric, lineage: tuple[int, ...], members: list[int], tags: list[int]) -> None:
        """`members` are ranks of the fabric. `lineage` is the contexts of the group's ancestors, then its own."""
        self.fabric, self.lineage, self.context = fabric, lineage, lineage[-1]
        self.members, self.tags = members, tags
        self.rank, self.size = members.index(fabric.rank), len(members)
        self.topology = Topology(fabric.node_of[peer] for peer in members)
        self.neighbours = self.topology.nodes[self.topology.node_of[self.rank]]
        self.models, self.meter = UNKNOWN_MACHINE, Meter()
        self.timeout: float | None = None
        self.report_after = seconds_to_report()
        self.mailbox = fabric.mailboxes[self.context]
        self.resets = self.guards = 0
        self.uncounted_rounds = self._wire_rounds = 0
        self.local: Node | None = None  # the engine of this rank's node
        self.node: Node | None = None  # the same, if all ranks are on that node
        self.engine = "messages"
        self.wire, self.post, self.agreement = Wire(self), Post(self), Agreement(self)
        self.gpu: Any = None  # a GpuWire, from the first call on GPU arrays
        self.gpu_transport: str | None = None
        self._shut: str | None = None
        self._out_of_step = False
        self._exchanges: dict[int, Job] = {}
        fabric.add(self)

    def start_node_engine(self) -> None:
        """Collective. Either all ranks get it or none does."""
        wanted = os.environ.get("MPICOLL_ENGINE") or "auto"
        obstacles = self.exchange(native.why_unavailable() if wanted == "auto" else f"MPICOLL_ENGINE is {wanted}")
        if wanted not in ("auto", "messages"):
            raise ArgumentValueError(f"MPICOLL_ENGINE must be auto or messages, not {wanted!r}")
        obstacle = next(filter(None, obstacles), None) or self._start_on_every_node()
        spanning = "shared memory in each node, and messages between nodes"
        self.engine = f"messages, because {obstacle}" if obstacle else "shared memory" if self.node else spanning
        self.uncounted_rounds = self.rounds

    def _start_on_every_node(self) -> str | None:
        """Returns the obstacle, if a node has one."""

        def exchange(value: Any) -> list[Any]:
            return list(map(self.exchange(value).__getitem__, self.neighbours))

        size, local, obstacle = len(self.neighbours), None, None
        try:
            local = Node(self.neighbours.index(self.rank), size, exchange, self._idle_on_node, self.fabric.crowded)
        except OSError as error:
            obstacle = str(error)
        if size < self.size:
            obstacle = next(filter(None, self.exchange(obstacle)), None)
        if obstacle or not local:
            return obstacle
        self.local, self.meter = local, local.meter
        if size == self.size:
            self.node, self._meeting = local, NodeJob.meeting(local)
        else:
            self.agreement = Agreement(self)
        self._exchanges.clear()
        self.hold_replays(len(self.fabric.traces))
        return None

    @property
    def rounds(self) -> int:
        """Agreements begun. Ranks that are in step have the same number."""
        return self._wire_rounds + (self.local.words[ROUNDS] if self.local else 0)

    @property
    def finished_rounds(self) -> int:
        return self.rounds - self._out_of_step

    @property
    def calls(self) -> int:
        """The number of the user's current call."""
        return self.rounds - self.uncounted_rounds

    def count_round(self) -> None:
        self._wire_rounds += 1

    def job(self, task: Task, digest: int) -> Job:
        if task.device == GPU:
            from mpicoll.gpu.jobs import GpuJob

            return GpuJob(self, task, digest)
        if task.algorithm == "auto" and not task.ordered:
            job = node_job(self.node, task, digest) if self.node else riding_job(self, task, digest)
            if job:
                return job
        return ScheduledJob(self, task, self.schedule(task), digest)

    def schedule(self, task: Task) -> Schedule:
        if task.ordered:
            return ordered_schedule_for(task.collective, task.algorithm, self.rank, self.size, task.root)
        shared = self.local is not None and task.device != GPU and task.is_compiled
        return schedule_for(task.volume, task.algorithm, self.topology, self.models, self.rank, task.root, shared)

    def agree(self, digest: int) -> None:
        """Return once all ranks have given the same digest, or raise `Disagreed`. 0 agrees with nothing."""
        (self._meeting if self.node else self.agreement).agree(digest)

    def exchange_bytes(self, data: bytes, frame: int = _FRAME_BYTES) -> list[bytes]:
        """Every rank's bytes. For use only where all ranks are known to be at the same point."""
        if frame not in self._exchanges:
            self._exchanges[frame] = self.job(Task.of("allgather", [frame] * self.size), _EXCHANGE_DIGEST)
        framed = (len(data).to_bytes(8, "little") + data)[:frame].ljust(frame)
        output = np.empty((self.size, frame), np.uint8)
        self.uncounted_rounds += 1
        with self.meter.without_traffic():
            self._exchanges[frame].run(np.frombuffer(framed, np.uint8), output)
        frames = output.tobytes()
        ends = [8 + int.from_bytes(frames[start : start + 8], "little") for start in range(0, len(frames), frame)]
        if max(ends) > frame:
            return self.exchange_bytes(data, 1 << max(ends).bit_length())
        return [frames[rank * frame + 8 : rank * frame + end] for rank, end in enumerate(ends)]

    def exchange(self, value: Any) -> list[Any]:
        return [pickle.loads(data) for data in self.exchange_bytes(pickle.dumps(value))]

    def wait_for(self, needs: Callable[[], Sequence[int]], sending: bool = False) -> None:
        """Take in notices until `needs` lists no more ranks."""

        def done() -> bool:
            self.fabric.poll()
            return not needs()

        self.wait(done, needs, sending)

    def wait(
        self, done: Callable[[], object], needs: Callable[[], Sequence[int]] | None = None, sending: bool = False
    ) -> None:
        if done():
            return
        started = time.perf_counter()
        try:
            wait_until(done, lambda: GroupWait(self, needs, sending), self.fabric.crowded)
        finally:
            self.meter.waiting += time.perf_counter() - started

    def _idle_on_node(self) -> None:
        assert self.local is not None
        try:
            if self.local.words[IDLES] == 0:
                partner = self.local.words[PARTNER]
                self._node_wait = GroupWait(self) if partner == NOBODY else StreamWait(self, lambda: [partner])
            self._node_wait.idle()
        except BaseException as error:
            self.interrupt(error)
            raise

    def take_disagreement(self) -> bool:
        """Whether a replayed call has just disagreed, which leaves the ranks in the middle of that call."""
        if self.local is None or self.local.words[OUTCOME] != DISAGREED:
            return False
        self.local.words[OUTCOME] = AGREED
        return True

    def hold_replays(self, change: int) -> None:
        if self.local:
            self.local.words[HELD] += change

    @property
    def closed(self) -> bool:
        return self._shut is not None

    def is_usable(self) -> bool:
        return self._shut is None and self.mailbox.broken is None

    def check_unbroken(self) -> None:
        if self._shut:
            raise Error(f"this communicator cannot be used: {self._shut}")
        if self.mailbox.broken:
            raise copy.copy(self.mailbox.broken)

    def was_broken_elsewhere(self, error: Error) -> bool:
        """Whether this error only tells of another rank's failure or exit, which has left the group unusable."""
        broken = self.mailbox.broken
        return broken is not None and (isinstance(error, RankError) or error.args == broken.args)

    def verify(self) -> None:
        """A rank that has timed out has left its messages behind, and they must not pass for agreement."""
        self.fabric.poll()
        self.check_unbroken()

    def check(self) -> None:
        """Raise what another rank has reported."""
        guard.raise_if_guard_failed(self)
        self.check_unbroken()

    def check_in_step(self) -> None:
        self.check()
        # A signal's exception can end a compiled wait before `_idle_on_node` has begun to watch for it.
        if self._out_of_step or (self.local and self.local.words[OUTCOME] == FAILED):
            self.break_off(RankError(f"rank {self.rank} left an earlier call before it was complete", self.rank))
            self.check_unbroken()

    def interrupt(self, error: BaseException) -> None:
        """This rank is leaving a call that the others may still be in."""
        self._out_of_step = True
        self.wire.abandon()
        self.agreement.renew()
        if self.local:
            self.local.words[OUTCOME] = FAILED
        if not guard.will_be_reset(self):
            cause = "".join(traceback.format_exception_only(error)).strip()
            told = RankError(f"rank {self.rank} left {locate()} before it was complete: {cause}", self.rank)
            self.break_off(error if isinstance(error, RankError) else told)

    def break_off(self, error: Error) -> None:
        """Make every later call raise this error, on every rank."""
        if not self.is_usable():
            return
        self.mailbox.broken = broken = copy.copy(error)
        broken.args = (f"{error}\nThis communicator cannot be used any more.",)
        self.hold_replays(1)
        if self.local:
            self.local.give_up()
        for rank, peer in enumerate(self.members):
            if rank != self.rank:
                self.fabric.post(peer, Broken(self.context, broken))
        self.fabric.flush()

    def reset(self, notices: list[LeftGuard]) -> None:
        """Start afresh after a failed guard, under tags that no message still on its way has."""
        if any(self.context not in notice.tags for notice in notices):
            return self.shut("it was made or closed in a guard that failed")
        self.tags = [notice.tags[self.context] for notice in notices]
        self.resets += 1
        self.guards = self.uncounted_rounds = self._wire_rounds = 0
        self._out_of_step = False
        self.post.discard([notice.lasted for notice in notices])
        self.agreement.renew()
        self.close_gpu()
        if self.local:
            self.local.reset(self.resets)

    def close_gpu(self) -> None:
        """For when no rank is in a call, and all will do this."""
        if self.gpu:
            self.gpu.close()
        self.gpu = self.gpu_transport = None

    def shut(self, reason: str) -> None:
        self._shut = self._shut or reason
        self.hold_replays(1)

    def release(self) -> None:
        """Let go of everything. This waits for no rank and makes no MPI call, so garbage collection may do it."""
        self.shut("it has been closed")
        self.fabric.drop(self)
        self._wire_rounds, self.local, self.node, self.gpu = self.rounds, None, None, None
        if "agreement" in vars(self):
            self.agreement.abandon()
        self._exchanges.clear()
        for name in ("wire", "post", "agreement", "_meeting", "_node_wait"):
            vars(self).pop(name, None)


def first_group(mpi_comm: "MPI.Intracomm", timeout: float | None) -> Group:
    """Collective: all ranks of an MPI communicator, on a fabric of their own."""

    def wait(requests: list[MPI.Request]) -> None:
        wait_until(lambda: MPI.Request.Testall(requests), lambda: FirstWait(mpi_comm, timeout), crowded=True)

    if process.forked:
        raise Error("this process was forked from a rank, and only the rank itself can communicate")
    fabric = Fabric(mpi_comm, wait)
    if fabric.spans_job:
        unlink_mpich_segments()
    return Group(fabric, (fabric.first_context,), list(range(fabric.size)), fabric.first_tags)
