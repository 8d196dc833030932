"""Rings: a rank talks only to its neighbours. Allreduce takes 2(size - 1) steps and sends the data under twice."""

from mpicoll.algorithms import tree
from mpicoll.algorithms.schedule import Combine, Operand, Round, Schedule, Transfer, one, then
from mpicoll.reduction.types import Form


def reduce_scatter(rank: int, size: int, root: int) -> Schedule:
    if size == 1:
        return tree.reduce(rank, size, 0, 1)
    left, right, rounds = (rank - 1) % size, (rank + 1) % size, []
    for step in range(1, size):
        form = Form.RAW if step == 1 else Form.PARTIAL
        arriving = one((rank - step - 1) % size)
        operands = Operand(left, form), Operand(rank, Form.RAW)
        combine = Combine(arriving, operands, Form.FINAL if step == size - 1 else Form.PARTIAL)
        rounds.append(
            Round([Transfer(right, one((rank - step) % size), form)], [Transfer(left, arriving, form)], [combine])
        )
    return Schedule(size, rounds, 1 + 1 / size)


def allgather(rank: int, size: int, root: int) -> Schedule:
    left, right = (rank - 1) % size, (rank + 1) % size
    rounds = [
        Round(
            [Transfer(right, one((rank - step) % size), Form.FINAL)],
            [Transfer(left, one((left - step) % size), Form.FINAL)],
        )
        for step in range(size - 1)
    ]
    return Schedule(size, rounds, 0)


def allreduce(rank: int, size: int, root: int) -> Schedule:
    return then(reduce_scatter(rank, size, root), allgather(rank, size, root))


def scan(rank: int, size: int, root: int, exclusive: bool = False) -> Schedule:
    """A chain from rank 0."""
    data, own, last = range(1), Operand(rank, Form.RAW), rank == size - 1
    if rank == 0:
        combines = [] if exclusive else [Combine(data, (own,), Form.FINAL)]
        return Schedule(1, [Round([] if last else [Transfer(1, data, Form.RAW)], [], combines)], 2)
    before = Operand(rank - 1, Form.RAW if rank == 1 else Form.PARTIAL)
    combines = [] if last else [Combine(data, (before, own), Form.PARTIAL)]
    result = (before,) if exclusive else (before, own) if last else (Operand(rank, Form.PARTIAL),)
    receive = Round([], [Transfer(rank - 1, data, before.form)], [*combines, Combine(data, result, Form.FINAL)])
    return Schedule(1, [receive, Round([] if last else [Transfer(rank + 1, data, Form.PARTIAL)])], 2)
