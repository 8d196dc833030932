"""NCCL, for ranks that each have their own GPU: its collectives where they give our result, else its messages."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from importlib import import_module
from typing import TYPE_CHECKING, Any

import cupy
import numpy as np

from mpicoll.gpu import runtime
from mpicoll.gpu.kernels import GpuCombiner
from mpicoll.gpu.source import real_dtype
from mpicoll.gpu.wire import ByPeer, GpuWire, Obstacle, Waiting
from mpicoll.reduction.types import Form, kind

if TYPE_CHECKING:
    from mpicoll.transport.group import Group
    from mpicoll.transport.task import Job, Task

# Not the 16-bit floats, which NCCL rounds at every hop.
TYPES = {
    name: f"NCCL_{name.upper()}"
    for name in ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float32", "float64")
}
OPS: dict[Any, str] = {np.add: "NCCL_SUM", np.multiply: "NCCL_PROD", np.minimum: "NCCL_MIN", np.maximum: "NCCL_MAX"}

_SECONDS_TO_ABORT_TOGETHER, _SECONDS_TO_ABORT_ALONE = 30.0, 1.0


def _gives_our_result(combiner: GpuCombiner) -> bool:
    op, source, accumulator, result = combiner.reduction
    if combiner.is_exact:
        return False
    if (
        op.before
        or op.combine not in OPS
        or real_dtype(source).name not in TYPES
        or not source == accumulator == result
    ):
        return False
    # NCCL's min and max drop NaN, and it has no complex numbers, whose parts can only be added separately.
    return kind(source) in "iu" or op.combine is np.add or (op.combine is np.multiply and kind(source) == "f")


class NcclWire(GpuWire):
    name = "nccl"
    lanes = 1  # all ranks must give NCCL their work in one order
    wave_scale = 64

    @classmethod
    def check_fit(cls, group: Group, gpus: list[Any], forced: bool) -> None:
        if len(set(gpus)) < len(gpus) and not forced:
            raise Obstacle("some ranks share a GPU")

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._nccl = import_module("cupy.cuda.nccl")
        self._comm: Any = None
        if not self._nccl.available:
            raise Obstacle("CuPy cannot load NCCL")
        self.greeting = self._nccl.get_unique_id() if group.rank == 0 else None

    def _in_thread(self, call: Callable[[], Any]) -> futures.Future[Any]:
        """For a call that may wait for ever for a rank that has failed."""
        outcome: futures.Future[Any] = futures.Future()

        def run() -> None:
            try:
                cupy.cuda.Device(self.device).use()
                outcome.set_result(call())
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return outcome

    def connect(self, greetings: list[Any]) -> None:
        def join() -> Any:
            comm = self._nccl.NcclCommunicator(self.group.size, greetings[0], self.group.rank)
            # CuPy destroys a communicator that is freed, even at exit. That waits for all peers to destroy theirs, and
            # they may free several in another order.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(comm))
            return comm

        joined = self._in_thread(join)
        self.wait(None for _ in iter(joined.done, True))
        self._comm = joined.result()

    def _abort(self, patience: float) -> None:
        """It ends kernels that wait for a peer at once, but may free memory only when the node's other ranks do."""
        comm, self._comm = self._comm, None
        if comm:
            futures.wait([self._in_thread(comm.abort)], patience)

    def close(self) -> None:
        self._abort(_SECONDS_TO_ABORT_TOGETHER)  # `destroy` can wait for peers that have already aborted

    def _abandon(self) -> None:
        self._abort(_SECONDS_TO_ABORT_ALONE)
        super()._abandon()

    def _until_stream_is_here(self) -> Waiting:
        for _ in super()._until_stream_is_here():
            self._comm.check_async_error()
            yield

    def _round(self, lane: int, sends: ByPeer, receives: ByPeer) -> Waiting:
        stream = runtime.current_stream()
        self._nccl.groupStart()
        try:
            for transfer, by_peer in ((self._comm.send, sends), (self._comm.recv, receives)):
                for peer, buffers in by_peer.items():
                    for buffer in buffers:
                        transfer(buffer.data.ptr, buffer.nbytes, self._nccl.NCCL_UINT8, peer, stream)
        finally:
            self._nccl.groupEnd()
        return iter(())  # the stream keeps the order

    def test_own_jobs(self) -> None:
        nccl, total = self._nccl, cupy.asarray(np.array([self.group.rank], np.int64))

        def add_up() -> Iterator[None]:
            ends = total.data.ptr, total.data.ptr
            self._comm.allReduce(*ends, 1, nccl.NCCL_INT64, nccl.NCCL_SUM, runtime.current_stream())
            yield from ()

        self.drive({0: add_up()})
        if total.item() != sum(range(self.group.size)):
            raise Obstacle("its allreduce gave a wrong sum")

    def own_job(self, task: Task, digest: int) -> Job | None:
        nccl, comm, combiner = self._nccl, self._comm, task.combiner
        if task.collective in ("broadcast", "allgather"):
            method, count, arguments = getattr(comm, _METHODS[task.collective]), task.longest, [nccl.NCCL_UINT8]
        elif task.collective in _METHODS and isinstance(combiner, GpuCombiner) and _gives_our_result(combiner):
            op, dtype = combiner.reduction.op, real_dtype(combiner.reduction.source)
            method, count = getattr(comm, _METHODS[task.collective]), task.longest * task.itemsize(Form.RAW)
            count //= dtype.itemsize
            arguments = [getattr(nccl, TYPES[dtype.name]), getattr(nccl, OPS[op.combine])]
        else:
            return None
        if not count or min(task.lengths) < task.longest:
            return None
        arguments += [task.root] if task.collective in ("broadcast", "reduce") else []
        return _OwnJob(self, task, digest, lambda *ends: method(*ends, count, *arguments, runtime.current_stream()))


_METHODS = {
    "allreduce": "allReduce",
    "reduce": "reduce",
    "reduce_scatter": "reduceScatter",
    "broadcast": "broadcast",
    "allgather": "allGather",
}


class _OwnJob:
    def __init__(self, wire: NcclWire, task: Task, digest: int, start: Callable[[int, int], None]) -> None:
        self._wire, self._digest, self._start, self._count = wire, digest, start, task.longest
        # NCCL's own average multiplies by a rounded reciprocal, so a mean is a sum, and then our division.
        averages = isinstance(task.combiner, GpuCombiner) and task.combiner.reduction.op.averages
        self._divide = task.combiner.kernel((Form.PARTIAL,), (Form.FINAL,)) if task.combiner and averages else None

    def run(self, source: Any, output: Any) -> None:
        self._wire.group.agree(self._digest)
        self._wire.drive({0: self._steps(source, output)})
        if self._wire.group.meter.on:
            self._wire.group.meter.add("nccl", {})  # which does not say what it sent to whom

    def _steps(self, source: Any, output: Any) -> Iterator[None]:
        # Where a rank has only one of the two, NCCL does not touch the other.
        self._start((output if source is None else source).data.ptr, (source if output is None else output).data.ptr)
        if self._divide and output is not None:
            self._divide([output, output], self._count)
        yield from ()
