"""Chooses how a reduction from the op table is worked out: plainly, exactly, or with weights."""

from typing import Any

from mpicoll.calls.description import Call
from mpicoll.calls.exact import exact_job
from mpicoll.calls.weights import WeightedJob
from mpicoll.payloads.devices import CPU, GPU
from mpicoll.reduction.exact import needs_exact_sum
from mpicoll.reduction.exact_kernels import ExactCombiner
from mpicoll.reduction.kernels import TableCombiner
from mpicoll.reduction.ops import OPS
from mpicoll.reduction.types import Reduction
from mpicoll.reduction.weighted import weighted_reduction
from mpicoll.transport.group import Group
from mpicoll.transport.task import Job, Task


def reduction_job(group: Group, task: Task, reduction: Reduction, options: dict[str, Any], digest: int) -> Job:
    if task.device == GPU:
        from mpicoll.gpu.jobs import HostJob
        from mpicoll.gpu.kernels import has_kernels

        if not has_kernels(reduction):
            return HostJob(reduction_job(group, task._replace(device=CPU), reduction, options, digest))
    if options["weighted"]:
        # A scan's first ranks may hold a share of the weight that is too small for float32.
        reduction = weighted_reduction(reduction, is_wide=task.collective.endswith("scan"))
        scaled = Reduction(OPS["sum"], *[reduction.accumulator] * 3)
        task = task._replace(shared_sources=None, shared_outputs=None)
        job = reduction_job(group, task, scaled, options | {"weighted": False}, digest)
        return WeightedJob(group, task, reduction, job)
    inputs = task.pattern.inputs(group.rank, group.size) if task.pattern.inputs else 0
    if options["exact"] and needs_exact_sum(reduction):
        return exact_job(group, task._replace(combiner=ExactCombiner(reduction, inputs)), digest)
    return group.job(task._replace(combiner=TableCombiner(reduction, inputs)), digest)


def copies_input(group: Group, calls: list[Call]) -> bool:
    """Whether the job makes a temporary of its input's size, so that a large input should come in slabs."""
    options = dict(calls[0].options)
    may_sum_again = options["exact"] and not (group.node and options["algorithm"] == "auto")
    return options["weighted"] or (may_sum_again and any(call.overlap != "none" for call in calls))
