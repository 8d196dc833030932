"""Some ranks that make calls together, with the transports between them and the state of their health."""

import copy
import os
import pickle
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mpicoll import native
from mpicoll.algorithms.choice import builder_for, choose
from mpicoll.algorithms.schedule import Schedule
from mpicoll.errors import ArgumentValueError, Error, RankError
from mpicoll.failure import guard, process
from mpicoll.failure.location import locate
from mpicoll.failure.notices import Broken, GuardId
from mpicoll.failure.waiting import GroupWait, Wait, seconds_to_report
from mpicoll.launching.segments import unlink_mpich_segments
from mpicoll.native.layout import AGREED, DISAGREED, FAILED
from mpicoll.payloads.devices import GPU
from mpicoll.transport.executor import ScheduledJob
from mpicoll.transport.fabric import Fabric
from mpicoll.transport.mpi import MPI
from mpicoll.transport.node import HELD, IDLES, OUTCOME, ROUNDS, Node
from mpicoll.transport.node_jobs import NodeJob, node_job
from mpicoll.transport.post import Post
from mpicoll.transport.task import Job, Task
from mpicoll.transport.wire import RidingJob, Wire, wait_until

_FRAME_BYTES = 512
_EXCHANGE_DIGEST = -1


class Group:
    def __init__(self, fabric: Fabric, lineage: tuple[int, ...], members: list[int], tags: list[int]) -> None:
        """`members` are ranks of the fabric. `lineage` is the contexts of the group's ancestors, then its own."""
        self.fabric, self.lineage, self.context = fabric, lineage, lineage[-1]
        self.members, self.tags = members, tags
        self.rank, self.size = members.index(fabric.rank), len(members)
        by_node: dict[int, list[int]] = {}
        for rank, peer in enumerate(members):
            by_node.setdefault(fabric.node_of[peer], []).append(rank)
        self.nodes, self.neighbours = list(by_node.values()), by_node[fabric.node_of[fabric.rank]]
        self.timeout: float | None = None
        self.report_after = seconds_to_report()
        self.mailbox = fabric.mailboxes[self.context]
        self.resets = self.guards = 0
        self.uncounted_rounds = self._wire_rounds = 0
        self.node: Node | None = None
        self.engine = "messages"
        self.wire, self.post = Wire(self), Post(self)
        self.gpu: Any = None  # a GpuWire, from the first call on GPU arrays
        self.gpu_transport: str | None = None
        self._shut: str | None = None
        self._out_of_step = False
        self._exchanges: dict[int, Job] = {}
        fabric.add(self)

    def start_node_engine(self) -> None:
        """Collective. Either all ranks get it or none does."""
        wanted = os.environ.get("MPICOLL_ENGINE") or "auto"
        if len(self.neighbours) < self.size:
            obstacle: str | None = "the ranks are on several nodes"
        else:
            obstacle = native.why_unavailable() if wanted == "auto" else f"MPICOLL_ENGINE is {wanted}"
        obstacles = self.exchange(obstacle)
        if wanted not in ("auto", "messages"):
            raise ArgumentValueError(f"MPICOLL_ENGINE must be auto or messages, not {wanted!r}")
        try:
            if not any(obstacles):
                self.node = Node(self.rank, self.size, self.exchange, self._idle_on_node, self.fabric.crowded)
                self._meeting = NodeJob.meeting(self.node)
                self._exchanges.clear()
        except OSError as error:
            obstacles = [str(error)]
        self.engine = "shared memory" if self.node else f"messages, because {next(filter(None, obstacles))}"
        self.uncounted_rounds = self.rounds

    @property
    def rounds(self) -> int:
        """Agreements begun. Ranks that are in step have the same number."""
        return self._wire_rounds + (self.node.words[ROUNDS] if self.node else 0)

    @property
    def calls(self) -> int:
        """The number of the user's current call."""
        return self.rounds - self.uncounted_rounds

    def count_round(self) -> None:
        self._wire_rounds += 1

    def job(self, task: Task, digest: int) -> Job:
        if task.device == GPU:
            from mpicoll.gpu.jobs import gpu_job

            return gpu_job(self, task, digest)
        if task.algorithm == "auto" and not task.ordered:
            if self.node and (job := node_job(self.node, task, digest)):
                return job
            if not self.node and RidingJob.fits(task, self.size):
                return RidingJob(self, task, digest)
        return ScheduledJob(self, task, self.schedule(task), digest)

    def schedule(self, task: Task) -> Schedule:
        algorithm = choose(task.collective, self.size, task.ordered) if task.algorithm == "auto" else task.algorithm
        return builder_for(task.collective, algorithm, task.ordered)(self.rank, self.size, task.root)

    def agree(self, digest: int) -> None:
        """Return once all ranks have given the same digest, or raise `Disagreed`. 0 agrees with nothing."""
        if self.node:
            self._meeting.record["digest"] = digest
            self._meeting.run(None, None)
        else:
            self.wire.agree(digest)

    def exchange_bytes(self, data: bytes, frame: int = _FRAME_BYTES) -> list[bytes]:
        """Every rank's bytes. For use only where all ranks are known to be at the same point."""
        if frame not in self._exchanges:
            self._exchanges[frame] = self.job(Task.of("allgather", [frame] * self.size), _EXCHANGE_DIGEST)
        framed = (len(data).to_bytes(8, "little") + data)[:frame].ljust(frame)
        output = np.empty((self.size, frame), np.uint8)
        self.uncounted_rounds += 1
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

        wait_until(done, lambda: GroupWait(self, needs, sending), self.fabric.crowded)

    def _idle_on_node(self) -> None:
        assert self.node is not None
        try:
            if self.node.words[IDLES] == 0:
                self._node_wait = GroupWait(self)
            self._node_wait.idle()
        except BaseException as error:
            self.interrupt(error)
            raise

    def take_disagreement(self) -> bool:
        """Whether a replayed call has just disagreed, which leaves the ranks in the middle of that call."""
        if self.node is None or self.node.words[OUTCOME] != DISAGREED:
            return False
        self.node.words[OUTCOME] = AGREED
        return True

    def hold_replays(self, change: int) -> None:
        if self.node:
            self.node.words[HELD] += change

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

    def check(self) -> None:
        """Raise what another rank has reported."""
        guard.raise_if_guard_failed(self)
        self.check_unbroken()

    def check_in_step(self) -> None:
        self.check()
        # A signal's exception can end a compiled wait before `_idle_on_node` has begun to watch for it.
        if self._out_of_step or (self.node and self.node.words[OUTCOME] == FAILED):
            self.break_off(RankError(f"rank {self.rank} left an earlier call before it was complete", self.rank))
            self.check_unbroken()

    def interrupt(self, error: BaseException) -> None:
        """This rank is leaving a call that the others may still be in."""
        self._out_of_step = True
        self.wire.abandon()
        if self.node:
            self.node.words[OUTCOME] = FAILED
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
        for rank, peer in enumerate(self.members):
            if rank != self.rank:
                self.fabric.post(peer, Broken(self.context, broken))
        self.fabric.flush()

    def reset(self, tags: list[int | None], failed: GuardId) -> None:
        """Start afresh after a failed guard, under tags that no message still on its way has."""
        if None in tags:
            return self.shut("it was made or closed in a guard that failed")
        self.tags = [tag or 0 for tag in tags]
        self.resets += 1
        self.guards = self.uncounted_rounds = self._wire_rounds = 0
        self._out_of_step = False
        self.post.discard(failed)
        self.close_gpu()
        if self.node:
            self.node.reset(self.resets)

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
        self._wire_rounds, self.node, self.gpu = self.rounds, None, None
        self._exchanges.clear()
        for name in ("wire", "post", "_meeting", "_node_wait"):
            vars(self).pop(name, None)


def first_group(mpi_comm: "MPI.Intracomm", timeout: float | None) -> Group:
    """Collective: all ranks of an MPI communicator, on a fabric of their own."""

    def wait(requests: list[MPI.Request]) -> None:
        wait_until(lambda: MPI.Request.Testall(requests), lambda: Wait(timeout, seconds_to_report()), crowded=True)

    if process.forked:
        raise Error("this process was forked from a rank, and only the rank itself can communicate")
    fabric = Fabric(mpi_comm, wait)
    if fabric.size == MPI.COMM_WORLD.size:
        unlink_mpich_segments()
    return Group(fabric, (fabric.first_context,), list(range(fabric.size)), fabric.first_tags)
