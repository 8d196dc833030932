"""Trees with k children to a rank. Centralized is k = size - 1, and a chain is k = 1.

Counted from the root, every subtree is a run of consecutive ranks, so from root 0 a reduction keeps rank order.
A call takes about log_k(size) steps, and a rank with k children receives or sends the data k times.
"""

from typing import NamedTuple

from mpicoll.algorithms.schedule import Combine, Operand, Round, Schedule, Transfer, around, split_evenly, then
from mpicoll.reduction.types import Form

_MOST_AT_ONCE = 7


class Subtree(NamedTuple):
    top: int
    ranks: int


def _family(rank: int, size: int, root: int, k: int) -> tuple[int | None, Subtree, list[Subtree]]:
    """A rank's parent, its own subtree, and its children's."""
    position, parent, top, ranks = (rank - root) % size, None, 0, size
    if k == 1 and position:  # no need to walk down a chain
        parent, top, ranks = (rank - 1) % size, position, size - position
    while True:
        children, start = [], top + 1
        for length in split_evenly(ranks - 1, min(k, ranks - 1)) if ranks > 1 else ():
            children.append((start, length))
            start += length
        if top == position:
            return parent, Subtree(rank, ranks), [Subtree((start + root) % size, length) for start, length in children]
        parent = (top + root) % size
        top, ranks = next(child for child in children if position < sum(child))


def _form(subtree: Subtree) -> Form:
    return Form.RAW if subtree.ranks == 1 else Form.PARTIAL


def reduce(rank: int, size: int, root: int, k: int, blocks: int = 1) -> Schedule:
    parent, own, children = _family(rank, size, root, k)
    data, rounds = range(blocks), []
    # A few children at a time, so that scratch space does not grow with their number.
    for start in range(0, max(len(children), parent is None), _MOST_AT_ONCE):
        batch, is_last = children[start : start + _MOST_AT_ONCE], start + _MOST_AT_ONCE >= len(children)
        operands = Operand(rank, Form.PARTIAL if start else Form.RAW), *(Operand(c.top, _form(c)) for c in batch)
        combine = Combine(data, operands, Form.FINAL if parent is None and is_last else Form.PARTIAL)
        rounds.append(Round([], [Transfer(child.top, data, _form(child)) for child in batch], [combine]))
    if parent is not None:
        rounds.append(Round([Transfer(parent, data, _form(own))]))
    return Schedule(blocks, rounds, min(k, size - 1, _MOST_AT_ONCE) + 2)


def reduce_in_order(rank: int, size: int, root: int, k: int) -> Schedule:
    """For ops that do not commute: reduce to rank 0, which passes the result on."""
    passing = {
        0: Round(sends=[Transfer(root, range(1), Form.FINAL)]),
        root: Round([], [Transfer(0, range(1), Form.FINAL)]),
    }
    return then(reduce(rank, size, 0, k), Schedule(1, [passing[rank]] if root and rank in passing else [], 1))


def broadcast(rank: int, size: int, root: int, k: int, blocks: int = 1) -> Schedule:
    parent, _, children = _family(rank, size, root, k)
    receives = [] if parent is None else [Transfer(parent, range(blocks), Form.FINAL)]
    sends = [Transfer(child.top, range(blocks), Form.FINAL) for child in children]
    return Schedule(blocks, [Round(receives=receives), Round(sends)], 0)


def gather(rank: int, size: int, root: int, k: int) -> Schedule:
    parent, own, children = _family(rank, size, root, k)
    receives = [Transfer(child.top, run, Form.FINAL) for child in children for run in around(*child, size)]
    sends = [] if parent is None else [Transfer(parent, run, Form.FINAL) for run in around(*own, size)]
    return Schedule(size, [Round(receives=receives), Round(sends)], 0 if k >= size - 1 else 1)


def scatter(rank: int, size: int, root: int, k: int) -> Schedule:
    forward = gather(rank, size, root, k)
    return forward._replace(rounds=[Round(step.receives, step.sends) for step in reversed(forward.rounds)])


def allreduce(rank: int, size: int, root: int, k: int) -> Schedule:
    return then(reduce(rank, size, 0, k), broadcast(rank, size, 0, k))


def reduce_scatter(rank: int, size: int, root: int, k: int) -> Schedule:
    return then(reduce(rank, size, 0, k, size), scatter(rank, size, 0, k))


def allgather(rank: int, size: int, root: int, k: int) -> Schedule:
    return then(gather(rank, size, 0, k), broadcast(rank, size, 0, k, size))
