"""`weight=` in a collective: the ranks exchange their weights, and then sum their scaled inputs and divide.

A weight is no part of a call's description, so one plan serves for all weights.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from mpicoll.algorithms.schedule import PATTERNS
from mpicoll.calls.description import Call, Finished, Plan, Request
from mpicoll.errors import ArgumentTypeError, ArgumentValueError
from mpicoll.payloads.devices import namespace
from mpicoll.reduction import weighted
from mpicoll.reduction.types import Reduction, kind
from mpicoll.transport.group import Group
from mpicoll.transport.task import Job, Task, as_bytes

_MOST_KEPT_BYTES = 8 << 20


@dataclass
class Factors:
    """What the call now running multiplies this rank's input by, and divides its result by."""

    weight: float = math.nan
    total: float = math.nan
    scratch: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint8))  # kept, since fresh pages are slow


_factors: WeakKeyDictionary[Group, Factors] = WeakKeyDictionary()


def factors_of(group: Group) -> Factors:
    return _factors.setdefault(group, Factors())


def with_weight(request: Request, weight: Any) -> Request:
    """The same request, for the weighted mean if there is a weight. Its options must say whether there is."""
    if weight is None:
        return request
    if (op := request.call.option("op")) != "mean":
        raise ArgumentValueError(f"weight= gives a weighted mean, so it needs op='mean', not {op!r}")
    if request.call.option("exact"):
        raise ArgumentValueError(
            "exact=True cannot be had with weight=, whose products round: take the exact sum of x * weight, and divide"
        )
    return request._replace(planner=partial(WeightedPlan, request.planner), x=(request.x, _as_weight(weight)))


def _as_weight(weight: Any) -> float:
    is_real = hasattr(weight, "__float__") and not isinstance(weight, str | bytes | complex | np.complexfloating)
    if not is_real or getattr(weight, "ndim", 0) != 0:
        raise ArgumentTypeError(f"weight must be one real number, not {weight!r}")
    if not 0 <= float(weight) < math.inf:
        raise ArgumentValueError(f"weight must be finite and not negative, not {float(weight)}")
    return float(weight)


class WeightedPlan:
    """Sets the group's `Factors`, and runs a plan whose jobs are `WeightedJob`s."""

    def __init__(self, planner: Callable[..., Plan], group: Group, calls: list[Call], digest: int) -> None:
        self._plan, self._factors, self._rank = planner(group, calls, digest), factors_of(group), group.rank
        self._exchange, self._weights = group.job(Task.of("allgather", [8] * group.size), digest), np.empty(group.size)
        name, options = calls[0].name, dict(calls[0].options)
        inputs = PATTERNS["exclusive_scan" if options.get("exclusive") else name].inputs
        assert inputs is not None
        self._inputs = inputs(group.rank, group.size)
        # A scan's first ranks may have no weight between them, and get NaN, unless the type has none.
        self._must_weigh = 1 if name == "scan" and kind(options["dtype"] or weighted.FLOAT64) in "biu" else group.size

    def __call__(self, x: tuple[Any, float], out: Any) -> Any:
        self._exchange.run(np.array(x[1]), self._weights)
        weights = self._weights.tolist()
        if not any(weights[: self._must_weigh]):
            whose = "every rank's" if self._must_weigh == len(weights) else "rank 0's"
            raise Finished(ArgumentValueError(f"{whose} weight is 0, so there is no weighted mean"))
        weights = weighted.normalized(weights)
        self._factors.weight, self._factors.total = weights[self._rank], math.fsum(weights[: self._inputs])
        return self._plan(x[0], out)


class WeightedJob:
    """`job` sums values of the reduction's accumulator type."""

    def __init__(self, group: Group, task: Task, reduction: Reduction, job: Job) -> None:
        self._job, self._factors, self._dtype = job, factors_of(group), reduction.accumulator
        self._scale, self._divide = weighted.scaler(reduction, task.device), weighted.divider(reduction, task.device)
        self._lengths = [task.length(blocks(group.rank, group.size)) for blocks in (task.holds, task.wants)]

    def run(self, source: np.ndarray | None, output: np.ndarray | None) -> None:
        room = self._room(namespace(source))
        scaled, total = room[: self._lengths[0]], room[self._lengths[0] :]
        if self._factors.weight:
            self._scale(as_bytes(source), self._factors.weight, as_bytes(scaled))
        else:
            scaled.fill(0)  # so the NaN that a rank without samples has for its mean does no harm
        self._job.run(scaled, None if output is None else total)
        self._divide(as_bytes(total), self._factors.total, as_bytes(output))

    def _room(self, module: Any) -> Any:
        size, factors = sum(self._lengths) * self._dtype.itemsize, self._factors
        if module is not np or size > _MOST_KEPT_BYTES:
            return module.empty(sum(self._lengths), self._dtype)
        if len(factors.scratch) < size:
            factors.scratch = np.empty(size, np.uint8)
        return factors.scratch[:size].view(self._dtype)
