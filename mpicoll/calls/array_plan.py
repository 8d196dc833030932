"""Plans that take an array of any layout to a job on flat buffers, and back."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import numpy as np

from mpicoll.calls.description import Call, Plan
from mpicoll.errors import MismatchError
from mpicoll.payloads.arrays import overlap
from mpicoll.payloads.devices import CPU, GPU
from mpicoll.transport.group import Group
from mpicoll.transport.node_jobs import NodeJob
from mpicoll.transport.segment import mapped
from mpicoll.transport.task import Job, Task

_SLAB_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class ArrayPlan:
    job: Job
    source_dtype: np.dtype
    shape: tuple[int, ...] | None  # of this rank's result, if it gets one
    dtype: np.dtype
    in_place: bool = False  # whether the job's source may be its output
    axis: int = 0  # that the job takes as the outermost
    scalar: bool = False  # whether a new result is handed back as a scalar
    xp: Any = np  # the module that makes its arrays

    def __call__(self, x: np.ndarray | None, out: np.ndarray | None) -> Any:
        xp = self.xp
        result = None if self.shape is None else xp.empty(self.shape, self.dtype) if out is None else out
        source, view = self._turned(x), self._turned(result)
        target = view if view is None or _is_ready(view, self.dtype) else xp.empty(view.shape, self.dtype)
        if source is not None and not (_is_ready(source, self.source_dtype) and self._may_share(source, target)):
            source = xp.array(source, self.source_dtype, order="C")
        self.job.run(source, target)
        if view is not None and target is not view:
            view[...] = target
        return result[()] if self.scalar and out is None and result is not None else result

    def _turned(self, array: np.ndarray | None) -> np.ndarray | None:
        return np.moveaxis(array, self.axis, 0) if self.axis and array is not None else array

    def _may_share(self, source: np.ndarray, target: np.ndarray | None) -> bool:
        relation = overlap(source, target)
        return relation == "none" or (relation == "same" and self.in_place)

    def replayable(self, x: np.ndarray | None, out: np.ndarray | None) -> NodeJob | None:
        """The job, if running it straight on arguments like these is all that this plan would do."""
        if not isinstance(self.job, NodeJob) or self.axis or (out is not None and not _is_ready(out, self.dtype)):
            return None
        # Replay packs a strided input itself.
        if x is not None and (x.dtype != self.source_dtype or (x.flags.c_contiguous and not self._may_share(x, out))):
            return None
        if self.shape is not None:
            self.job.allocate_with(partial(np.empty, self.shape, self.dtype))
        return self.job


def _is_ready(array: np.ndarray, dtype: np.dtype) -> bool:
    return array.flags.c_contiguous and array.dtype == dtype


class SlabPlan:
    """An elementwise call on a large array that some rank must repack: one slab at a time, in a fixed workspace."""

    def __init__(self, shape: tuple[int, ...], itemsize: int, plan_for: Callable[[tuple[int, ...]], ArrayPlan]) -> None:
        self._shape = shape
        self._axis = next(
            axis for axis in range(len(shape)) if prod(shape[axis + 1 :]) * itemsize <= max(_SLAB_BYTES, itemsize)
        )
        self._rows = max(1, _SLAB_BYTES // (prod(shape[self._axis + 1 :]) * itemsize))
        self.slab_size = self._rows * prod(shape[self._axis + 1 :])
        heights = {min(self._rows, shape[self._axis]), shape[self._axis] % self._rows} - {0}
        self._plans = {rows: plan_for((rows, *shape[self._axis + 1 :])) for rows in heights}

    def _slabs(self) -> Iterator[tuple[tuple[Any, ...], ArrayPlan]]:
        length = self._shape[self._axis]
        for outer in np.ndindex(self._shape[: self._axis]):
            for start in range(0, length, self._rows):
                yield (*outer, slice(start, start + self._rows)), self._plans[min(self._rows, length - start)]

    def __call__(self, x: np.ndarray | None, out: np.ndarray | None) -> np.ndarray | None:
        sample = next(iter(self._plans.values()))
        result = None if sample.shape is None else np.empty(self._shape, sample.dtype) if out is None else out
        if x is not None and overlap(x, result) == "partial":
            x = x.copy()
        for index, plan in self._slabs():
            plan(None if x is None else x[index], None if result is None else result[index])
        return result


def elementwise_plan(
    calls: list[Call],
    shape: tuple[int, ...],
    itemsize: int,
    plan_for: Callable[[tuple[int, ...]], ArrayPlan],
    copies: bool = False,
) -> Plan:
    if prod(shape) * itemsize > 4 * _SLAB_BYTES and (copies or not all_dense(calls)) and common_device(calls) == CPU:
        return SlabPlan(shape, itemsize, plan_for)
    return plan_for(shape)


def common_device(calls: list[Call]) -> str:
    devices = {spec.device for call in calls for spec in (call.x, call.out) if spec is not None}
    if len(devices) > 1:
        raise MismatchError("some arrays are on the GPU and some are not: convert with cupy.asarray(x) or x.get()")
    return GPU if GPU in devices else CPU


def all_dense(calls: list[Call]) -> bool:
    return all(spec is None or spec.dense for call in calls for spec in (call.x, call.out))


def with_shared_buffers(group: Group, task: Task, calls: list[Call], dtype: np.dtype) -> Task:
    """Add the addresses of buffers from `comm.empty`, where the ranks can work on them in place."""
    if not (group.node and all_dense(calls) and all(call.x is None or call.x.dtype == dtype for call in calls)):
        return task
    sources, outputs = _addresses(calls, [call.x for call in calls]), None
    if task.collective == "allreduce" and all(call.out for call in calls):
        outputs = _addresses(calls, [call.out for call in calls])
    # Others read a source while its owner writes its output, unless every element has one reader or is not changed.
    harmless = ("none", "same") if outputs or task.collective == "broadcast" else ("none",)
    if any(call.overlap not in harmless for call in calls):
        return task
    return task._replace(shared_sources=sources, shared_outputs=outputs)


def _addresses(calls: list[Call], specs: list[Any]) -> list[int] | None:
    names = {spec.shared and spec.shared[0] for spec in specs if spec}
    name = names.pop() if len(names) == 1 else None
    # Only a rank that passes an array from the segment is sure to have it mapped still.
    if not name or not all(
        any(spec and spec.shared and spec.shared[0] == name for spec in (call.x, call.out)) for call in calls
    ):
        return None
    return [mapped[name].address + spec.shared[1] if spec else 0 for spec in specs]
