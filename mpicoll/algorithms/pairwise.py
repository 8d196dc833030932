"""Every rank talks to every other in one step.

Reductions send as few bytes as a ring, but only ever inputs and results, never wider partial sums. Up to 8 ranks
they combine in rank order, so their bits are those of the node engine.
"""

from collections.abc import Sequence

from mpicoll.algorithms.schedule import Combine, Operand, Round, Schedule, Transfer, one, then
from mpicoll.reduction.types import Form

_MOST_OPERANDS = 8


def _others(rank: int, size: int) -> list[int]:
    """Starting from the next rank, so that no rank is everyone's first."""
    return [(rank + step) % size for step in range(1, size)]


def _fold(rank: int, blocks: range, operands: Sequence[Operand], form: Form) -> list[Combine]:
    """Combine operands from left to right, a few at a time, so that kernels stay small however many there are."""
    if any(operand.rank == rank for operand in operands[_MOST_OPERANDS:]):  # the running total will take its place
        operands = sorted(operands, key=lambda operand: operand.rank != rank)
    combines, batch = [], list(operands[:1])
    for operand in operands[1:]:
        if len(batch) == _MOST_OPERANDS:
            combines.append(Combine(blocks, tuple(batch), Form.PARTIAL))
            batch = [Operand(rank, Form.PARTIAL)]
        batch.append(operand)
    return [*combines, Combine(blocks, tuple(batch), form)]


def reduce_scatter(rank: int, size: int, root: int) -> Schedule:
    sends = [Transfer(peer, one(peer), Form.RAW) for peer in _others(rank, size)]
    receives = [Transfer(peer, one(rank), Form.RAW) for peer in _others(rank, size)]
    combines = _fold(rank, one(rank), [Operand(peer, Form.RAW) for peer in range(size)], Form.FINAL)
    return Schedule(size, [Round(sends, receives, combines)], 2)


def allgather(rank: int, size: int, root: int) -> Schedule:
    sends = [Transfer(peer, one(rank), Form.FINAL) for peer in _others(rank, size)]
    receives = [Transfer(peer, one(peer), Form.FINAL) for peer in _others(rank, size)]
    return Schedule(size, [Round(sends, receives)], 0)


def allreduce(rank: int, size: int, root: int) -> Schedule:
    return then(reduce_scatter(rank, size, root), allgather(rank, size, root))


def reduce(rank: int, size: int, root: int) -> Schedule:
    if rank == root:
        collect = Round(receives=[Transfer(peer, one(peer), Form.FINAL) for peer in _others(rank, size)])
    else:
        collect = Round(sends=[Transfer(root, one(rank), Form.FINAL)])
    return then(reduce_scatter(rank, size, root), Schedule(size, [collect], 3))


def alltoall(rank: int, size: int, root: int) -> Schedule:
    sends = [Transfer(peer, one(rank * size + peer), Form.FINAL) for peer in _others(rank, size)]
    receives = [Transfer(peer, one(peer * size + rank), Form.FINAL) for peer in _others(rank, size)]
    return Schedule(size * size, [Round(sends, receives)], 0)
