"""Tasks whose buffers are on the GPU."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from mpicoll.calls.description import Call
from mpicoll.calls.refusal import failing_together
from mpicoll.errors import ArgumentValueError
from mpicoll.gpu.choice import choose_wire
from mpicoll.gpu.kernels import GpuCombiner
from mpicoll.gpu.runtime import current_device
from mpicoll.gpu.wire import GpuWire
from mpicoll.payloads.devices import to_host
from mpicoll.reduction.exact_kernels import ExactCombiner
from mpicoll.reduction.kernels import TableCombiner
from mpicoll.transport.executor import ScheduledJob
from mpicoll.transport.task import Job, Task

if TYPE_CHECKING:
    from mpicoll.transport.group import Group


class GpuJob:
    def __init__(self, group: Group, task: Task, digest: int) -> None:
        if isinstance(cpu := task.combiner, TableCombiner | ExactCombiner):  # a function of the user's stays as it is
            task = task._replace(combiner=GpuCombiner(cpu.reduction, cpu.inputs, isinstance(cpu, ExactCombiner)))
        self._group, self._task, self._digest, self._schedule = group, task, digest, group.schedule(task)
        self._wire: GpuWire | None = None

    def run(self, source: Any, output: Any) -> None:
        group = self._group
        if group.gpu is None:  # on all ranks or on none
            group.agree(self._digest)
            group.gpu, group.gpu_transport = choose_wire(group)
            with failing_together(group, Call(self._task.collective)):
                self._bind(group.gpu)
        if current_device() != group.gpu.device:
            raise ArgumentValueError(
                f"this communicator works on GPU {group.gpu.device}, but the current GPU is {current_device()}: "
                "make one for each GPU, with comm.split"
            )
        if self._wire is not group.gpu:
            self._bind(group.gpu)
        self._job.run(source, output)

    def _bind(self, wire: GpuWire) -> None:
        job = wire.own_job(self._task, self._digest) if self._task.algorithm == "auto" else None
        if job is None:
            job = ScheduledJob(self._group, self._task, self._schedule, self._digest, wire)
            wire.scratch(job.scratch_bytes)  # to run out of memory while the ranks can still all be told
        self._job: Job = job
        self._wire = wire


class HostJob:
    """For a reduction that has no GPU kernel."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def run(self, source: Any, output: Any) -> None:
        result = None if output is None else np.empty(output.shape, output.dtype)
        self._job.run(to_host(source), result)
        if output is not None:
            output.set(result)
