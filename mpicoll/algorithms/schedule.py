"""What a schedule is, and what each collective must achieve.

The data is cut into numbered blocks. A schedule is one rank's list of rounds. In a round the rank starts all its sends
and receives, waits for them, and then combines. Collectives that only move data send every block as FINAL.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mpicoll.reduction.types import Form

_MOST_OPERANDS = 8


class Transfer(NamedTuple):
    peer: int
    blocks: range
    form: Form


class Operand(NamedTuple):
    """What `rank` sent in this round or, for the schedule's own rank, what it holds."""

    rank: int
    form: Form


class Combine(NamedTuple):
    blocks: range
    operands: tuple[Operand, ...]
    form: Form


class Round(NamedTuple):
    sends: Sequence[Transfer] = ()
    receives: Sequence[Transfer] = ()
    combines: Sequence[Combine] = ()


class Schedule(NamedTuple):
    blocks: int
    rounds: Sequence[Round]
    # The most scratch space that any rank needs, as a multiple of the data. All ranks size their segments by it.
    scratch: float


Builder = Callable[[int, int, int], Schedule]  # from rank, size and root


class Pattern(NamedTuple):
    """The blocks that a rank starts with and must end with, given (rank, size, root, blocks)."""

    holds: Callable[[int, int, int, int], range]
    wants: Callable[[int, int, int, int], range]
    # For a reduction, how many ranks, counted from 0, go into a rank's result, given (rank, size).
    inputs: Callable[[int, int], int] | None = None
    # Whether the data is one vector that an algorithm may cut as it likes. Otherwise a block belongs to a rank.
    free_cut: bool = False
    # For a collective that only moves data, the rank that holds a block, given (block, size, root).
    origin: Callable[[int, int, int], int] = lambda block, size, root: root


def _every(rank: int, size: int, root: int, blocks: int) -> range:
    return range(blocks)


def _every_on_root(rank: int, size: int, root: int, blocks: int) -> range:
    return range(blocks if rank == root else 0)


def _own(rank: int, size: int, root: int, blocks: int) -> range:
    return one(rank)


PATTERNS = {
    "allreduce": Pattern(_every, _every, lambda rank, size: size, free_cut=True),
    "reduce": Pattern(_every, _every_on_root, lambda rank, size: size, free_cut=True),
    "reduce_scatter": Pattern(_every, _own, lambda rank, size: size),
    "scan": Pattern(_every, _every, lambda rank, size: rank + 1, free_cut=True),
    "exclusive_scan": Pattern(
        _every, lambda rank, size, root, blocks: range(blocks if rank else 0), lambda rank, size: rank, free_cut=True
    ),
    "broadcast": Pattern(_every_on_root, _every, free_cut=True),
    "allgather": Pattern(_own, _every, origin=lambda block, size, root: block),
    "gather": Pattern(_own, _every_on_root, origin=lambda block, size, root: block),
    "scatter": Pattern(_every_on_root, _own),
    # Block s * size + d goes from rank s to rank d.
    "alltoall": Pattern(
        lambda rank, size, root, blocks: range(rank * size, (rank + 1) * size),
        lambda rank, size, root, blocks: range(rank, size * size, size),
        origin=lambda block, size, root: block // size,
    ),
}


def one(block: int) -> range:
    return range(block, block + 1)


def fold(rank: int, blocks: range, operands: Sequence[Operand], form: Form) -> list[Combine]:
    """Combine operands from left to right, a few at a time, so that kernels stay small however many there are."""
    combines, batch = [], list(operands[:1])
    for operand in operands[1:]:
        if len(batch) == _MOST_OPERANDS:
            combines.append(Combine(blocks, tuple(batch), Form.PARTIAL))
            batch = [Operand(rank, Form.PARTIAL)]
        batch.append(operand)
    return [*combines, Combine(blocks, tuple(batch), form)]


def then(first: Schedule, second: Schedule) -> Schedule:
    return Schedule(first.blocks, [*first.rounds, *second.rounds], max(first.scratch, second.scratch))


def split_evenly(length: int, parts: int) -> list[int]:
    """The lengths into which `np.array_split` cuts."""
    small, larger = divmod(length, parts)
    return [small + 1] * larger + [small] * (parts - larger)
