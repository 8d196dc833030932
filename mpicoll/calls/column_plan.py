"""`alltoallv` on many ranks. All their counts together grow as the square, so a rank learns only those sent to it."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpicoll.calls.description import Call, Plan
from mpicoll.calls.refusal import failing_together
from mpicoll.transport.group import Group
from mpicoll.transport.task import Disagreed, Matrix

MOST_RANKS_TOLD_ALL_COUNTS = 256


class RowSummary(NamedTuple):
    """What the other ranks are told in place of a rank's counts."""

    checksum: bytes
    longest: int

    @classmethod
    def of(cls, counts: Sequence[int]) -> "RowSummary":
        return cls(hashlib.blake2b(repr(counts).encode(), digest_size=16).digest(), max(counts))


class ColumnPlan:
    """`plan_for` makes the call's real plan from the counts that this rank is sent."""

    def __init__(
        self, group: Group, call: Call, digest: int, counts: Sequence[int], plan_for: Callable[[list[int]], Plan]
    ) -> None:
        self._group, self._call, self._digest, self._plan_for = group, call, digest, plan_for
        self._counts = np.array(counts, np.int64)
        self._deal = group.job(Matrix([[8] * group.size] * group.size).task(), digest)
        self._plan: Plan | None = None

    def __call__(self, x: Any, out: Any) -> Any:
        group = self._group
        group.agree(self._digest)
        try:
            group.agree(self._digest if self._plan else 0)  # any one rank may have had to make this plan afresh
        except Disagreed:
            column = np.empty_like(self._counts)
            with group.meter.without_traffic():
                self._deal.run(self._counts, column)
            with failing_together(group, self._call):
                self._plan = self._plan_for(column.tolist())
        assert self._plan is not None
        return self._plan(x, out)
