"""The scratch memory that a plan uses on this rank, beyond its input and its result."""

from math import prod
from typing import Any

from mpicoll.calls.array_plan import ArrayPlan, SlabPlan
from mpicoll.calls.description import Call
from mpicoll.calls.folds import FoldPlan
from mpicoll.calls.weights import WeightedJob, WeightedPlan
from mpicoll.transport.node_jobs import NodeJob


def workspace_of(plan: Any, call: Call) -> int:
    """For arguments laid out like those of the call."""
    if isinstance(plan, WeightedPlan):
        return workspace_of(plan._plan, call)
    if isinstance(plan, SlabPlan):
        slab = plan._plans[max(plan._plans)]
        return _of_job(slab.job) + plan.slab_size * (slab.source_dtype.itemsize + slab.dtype.itemsize)
    if isinstance(plan, ArrayPlan):
        in_place = call.overlap == "none" or (call.overlap == "same" and plan.in_place)
        repacks = call.x and (plan.axis or not (call.x.dense and in_place))
        stages = plan.shape and (plan.axis or (call.out and not call.out.dense))
        copies = (call.x.size if repacks else 0) * plan.source_dtype.itemsize
        return _of_job(plan.job) + copies + (prod(plan.shape or ()) if stages else 0) * plan.dtype.itemsize
    if isinstance(plan, FoldPlan):
        return _of_job(plan._job) + 2 * call.x.size * plan._dtype.itemsize
    return _of_job(plan)


def _of_job(job: Any) -> int:
    if isinstance(job, NodeJob):  # which fills two buffers in turn
        return 2 * int(min(job.record["buffer_bytes"], max(job.record["source_bytes"], job.record["output_bytes"])))
    own = sum(job._lengths) * job._dtype.itemsize if isinstance(job, WeightedJob) else getattr(job, "scratch_bytes", 0)
    return own + (_of_job(job._job) if hasattr(job, "_job") else 0)
