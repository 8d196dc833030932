"""Every rank talks to every other in one step.

Reductions send as few bytes as a ring, but only ever inputs and results, never wider partial sums. Up to 8 ranks
they combine in rank order, so their bits are those of the node engine.
"""

from mpicoll.algorithms.schedule import Operand, Round, Schedule, Transfer, fold, one, then
from mpicoll.reduction.types import Form


def _others(rank: int, size: int) -> list[int]:
    """Starting from the next rank, so that no rank is everyone's first."""
    return [(rank + step) % size for step in range(1, size)]


def reduce_scatter(rank: int, size: int, root: int) -> Schedule:
    sends = [Transfer(peer, one(peer), Form.RAW) for peer in _others(rank, size)]
    receives = [Transfer(peer, one(rank), Form.RAW) for peer in _others(rank, size)]
    combines = fold(rank, one(rank), [Operand(peer, Form.RAW) for peer in range(size)], Form.FINAL)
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
