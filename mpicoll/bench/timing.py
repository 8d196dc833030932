"""Times two statements in alternating blocks, so that both see the same machine.

From 16 KiB, a call is timed as "write the input, call, read the result", less the time of writing and reading alone.
Buffers that nobody touches would hide the cache misses that a real caller pays for.
"""

import timeit
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

import numpy as np

from mpicoll.bench.cases import Contest, Side
from mpicoll.transport.mpi import MPI

_TOUCH_FROM_BYTES = 16 << 10
_BLOCK_SECONDS = 0.002
_FEWEST_BLOCKS = 5
_WRITE = "x.fill(1)"
_READ = "out is None or out.view(np.uint8).max()"


class Result(NamedTuple):
    bytes: int
    ours: float  # seconds for a call: the median over blocks of the slowest rank
    theirs: float
    wrong: int  # elements of our results, over all ranks


def _count_wrong(side: Side, contest: Contest) -> int:
    names, wrong = dict(side.names), 0
    for _ in range(2):  # a first call and a repeated one take different paths
        if names["out"] is not None and np.ndim(names["out"]):
            names["out"].fill(99)
        names["x"][...] = contest.values
        exec(side.statement, names)
        wrong += 0 if contest.answer is None else int(np.count_nonzero(names["out"] != contest.answer))
    names["x"].fill(0)  # so that repeated sums in place do not overflow
    return MPI.COMM_WORLD.allreduce(wrong)


def _timer(statement: str, side: Side) -> Callable[[int], float]:
    # Unpacked into local variables, as they would be in a user's function.
    timer = timeit.Timer(statement, f"{', '.join(side.names)} = values", globals={"values": list(side.names.values())})

    def seconds_per_call(calls: int) -> float:
        timer.timeit(1)  # brings this side's buffers back into the cache, and lines the ranks up
        return MPI.COMM_WORLD.allreduce(timer.timeit(calls), MPI.MAX) / calls

    return seconds_per_call


def measure(contest: Contest, seconds: float) -> Result:
    wrong, sides = _count_wrong(contest.ours, contest), (contest.ours, contest.theirs)
    if _count_wrong(contest.theirs, contest):
        raise RuntimeError(f"the MPI library's own result is wrong, from {contest.theirs.statement}")
    touches = contest.values.nbytes >= _TOUCH_FROM_BYTES
    before, after = (_WRITE, _READ) if touches else ("pass", "pass")
    totals = [_timer(f"{before}; {side.statement}; {after}", side) for side in sides]
    touching = [_timer(f"{before}; {after}", side) for side in sides]
    first = [total(1) for total in totals]
    calls = [max(1, int(_BLOCK_SECONDS / once)) for once in first]
    cost = sum(once * (count + 1) for once, count in zip(first, calls, strict=True))

    def block(side: int) -> float:
        total, alone = totals[side](calls[side]), touching[side](calls[side]) if touches else 0
        return max(total - alone, total / 20)  # a smaller difference is noise

    blocks = [(block(0), block(1)) for _ in range(max(_FEWEST_BLOCKS, int(seconds / cost)))]
    ours, theirs = map(median, zip(*blocks, strict=True))
    return Result(contest.values.nbytes, ours, theirs, wrong)
