"""Recursive doubling, for any number of ranks: about log2(size) steps, each with the whole vector, in rank order."""

from typing import NamedTuple

from mpicoll.algorithms import tree
from mpicoll.algorithms.schedule import Combine, Operand, Round, Schedule, Transfer, one
from mpicoll.reduction.types import Form

_DATA = range(1)


class Exchange(NamedTuple):
    """One step with a peer. What goes each way stands for a run of ranks, which is empty if nothing goes."""

    peer: int
    gives: range
    gets: range


def exchanges(rank: int, size: int) -> list[Exchange]:
    """After these, a rank has heard of all. The first ranks pair up, which leaves the corners of a hypercube."""
    dimensions = size.bit_length() - 1
    pairs, nobody = size - (1 << dimensions), range(0)
    if rank < 2 * pairs and rank % 2:
        return [Exchange(rank - 1, one(rank), nobody), Exchange(rank - 1, nobody, range(size))]

    def ranks_of(corner: int, corners: int) -> range:
        start = corner - corner % corners
        return range(start + min(start, pairs), start + corners + min(start + corners, pairs))

    own = max(rank // 2, rank - pairs)
    cube = [
        Exchange(ranks_of(own ^ bit, 1).start, ranks_of(own, bit), ranks_of(own ^ bit, bit))
        for bit in (1 << dimension for dimension in range(dimensions))
    ]
    if rank < 2 * pairs:
        return [Exchange(rank + 1, nobody, one(rank + 1)), *cube, Exchange(rank + 1, range(size), nobody)]
    return cube


def allreduce(rank: int, size: int, root: int) -> Schedule:
    if size == 1:
        return tree.reduce(rank, size, 0, 1)

    def form(ranks: int) -> Form:
        return Form.FINAL if ranks == size else Form.RAW if ranks == 1 else Form.PARTIAL

    rounds, held = [], 1
    for peer, gives, gets in exchanges(rank, size):
        sends, receives = ([Transfer(peer, _DATA, form(len(ranks)))] if ranks else [] for ranks in (gives, gets))
        combines = []
        if 0 < len(gets) < size:
            operands = sorted([Operand(rank, form(held)), Operand(peer, form(len(gets)))])
            held += len(gets)
            combines.append(Combine(_DATA, tuple(operands), form(held)))
        rounds.append(Round(sends, receives, combines))
    return Schedule(1, rounds, 2)


def scan(rank: int, size: int, root: int, exclusive: bool = False) -> Schedule:
    """In each step a rank adds what the rank twice as far back holds. If exclusive, all inputs first move on by one."""
    first, rounds = int(exclusive), []
    if exclusive:
        sends = [Transfer(rank + 1, _DATA, Form.RAW)] if rank + 1 < size else []
        if rank == 0:
            return Schedule(1, [Round(sends)], 2)
        moved = Combine(_DATA, (Operand(rank - 1, Form.RAW),), Form.PARTIAL)
        rounds.append(Round(sends, [Transfer(rank - 1, _DATA, Form.RAW)], [moved]))

    def holding(holder: int, distance: int) -> Operand:
        return Operand(holder, Form.RAW if not exclusive and (holder == 0 or distance == 1) else Form.PARTIAL)

    for distance in (1 << step for step in range((size - first - 1).bit_length())):
        own, before = holding(rank, distance), holding(rank - distance, distance)
        step = Round([Transfer(rank + distance, _DATA, own.form)] if rank + distance < size else [])
        if before.rank >= first:
            combine = Combine(_DATA, (before, own), Form.PARTIAL)
            step = Round(step.sends, [Transfer(before.rank, _DATA, before.form)], [combine])
        rounds.append(step)
    return Schedule(1, [*rounds, Round(combines=[Combine(_DATA, (holding(rank, size),), Form.FINAL)])], 2)
