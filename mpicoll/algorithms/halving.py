"""Recursive halving, and the doubling that undoes it, for any number of ranks.

Each takes ceil(log2(size)) steps and sends as few bytes as a ring. A rank counts blocks from its own, wrapping round,
and in each step hands the far half of those it still holds to the rank where that half starts.
"""

from itertools import pairwise

from mpicoll.algorithms import tree
from mpicoll.algorithms.schedule import Combine, Operand, Round, Schedule, Transfer, around, then
from mpicoll.reduction.types import Form


def _halvings(size: int) -> list[tuple[int, int]]:
    """How many blocks a rank holds before and after each step."""
    return list(pairwise(-(-size >> step) for step in range((size - 1).bit_length() + 1)))


def reduce_scatter(rank: int, size: int, root: int) -> Schedule:
    if size == 1:
        return tree.reduce(rank, size, 0, 1)
    rounds = []
    for held, kept in _halvings(size):
        ahead, behind = (rank + kept) % size, (rank - kept) % size
        # The first step combines `size // 2` blocks. With an odd size, one more is kept as it was.
        combined = kept if held == size else max(kept, min(held, size // 2))
        parts = (0, combined - kept, Form.PARTIAL), (combined - kept, held - combined, Form.RAW)
        sends, receives = (
            [Transfer(peer, run, form) for start, length, form in parts for run in around(first + start, length, size)]
            for peer, first in ((ahead, ahead), (behind, rank))
        )
        own, result = (
            Operand(rank, Form.RAW if held == size else Form.PARTIAL),
            Form.PARTIAL if kept > 1 else Form.FINAL,
        )
        combines = [Combine(part.blocks, (Operand(behind, part.form), own), result) for part in receives]
        rounds.append(Round(sends, receives, combines))
    return Schedule(size, rounds, 2)


def allgather(rank: int, size: int, root: int) -> Schedule:
    rounds = []
    for wanted, held in reversed(_halvings(size)):
        ahead, behind = (rank + held) % size, (rank - held) % size
        sends = [Transfer(behind, run, Form.FINAL) for run in around(rank, wanted - held, size)]
        rounds.append(Round(sends, [Transfer(ahead, run, Form.FINAL) for run in around(ahead, wanted - held, size)]))
    return Schedule(size, rounds, 0)


def allreduce(rank: int, size: int, root: int) -> Schedule:
    return then(reduce_scatter(rank, size, root), allgather(rank, size, root))
