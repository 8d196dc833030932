"""What a schedule is, and what each collective must achieve.

The data is cut into numbered blocks. A schedule is one rank's list of rounds. In a round the rank starts all its sends
and receives, waits for them, and then combines. Collectives that only move data send every block as FINAL.

Large data is cut into waves first, and the schedule runs once for each.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mpicoll.reduction.types import Form

LANES = 4  # waves in flight at a time; with more, they queue on a link and hold each other up
SEGMENT_BYTES = 256 << 10  # the most of a block that is in one wave
_LANE_BYTES = 3 << 20  # the most scratch space for one wave
_ROOM_A_PIECE = 16 << 10


class Transfer(NamedTuple):
    peer: int
    blocks: Sequence[int]  # a range, where the cut is free
    form: Form


class Operand(NamedTuple):
    """What `rank` sent in this round or, for the schedule's own rank, what it holds."""

    rank: int
    form: Form


class Combine(NamedTuple):
    blocks: Sequence[int]  # the very ones of the transfers that bring its operands
    operands: tuple[Operand, ...]
    form: Form


class NodeRound(NamedTuple):
    """A round that all ranks of a node take together, as the one collective that it amounts to."""

    collective: str
    position: int  # this rank's, counted within the node
    root: int
    shares: Sequence[range]  # the blocks that each of the node's ranks carries over the network


class Round(NamedTuple):
    sends: Sequence[Transfer] = ()
    receives: Sequence[Transfer] = ()
    combines: Sequence[Combine] = ()
    on_node: NodeRound | None = None  # if the node engine may run it instead


class Schedule(NamedTuple):
    blocks: int
    rounds: Sequence[Round]
    # The most scratch space that any rank needs, as a multiple of the data. All ranks size their segments by it.
    scratch: float
    name: str = ""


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


class Volume(NamedTuple):
    """What choosing and pricing need to know of a call. It is the same on all ranks."""

    collective: str
    elements: int  # in all blocks; for an alltoall, in the most that one rank may send
    longest: int  # block
    itemsizes: tuple[int, ...] = (1, 1, 1)  # in the order of `Form`

    @property
    def widens(self) -> bool:
        """Whether it is as narrow as `float16`, apart from its partial results."""
        raw, partial, final = self.itemsizes
        return max(raw, final) <= 2 < partial

    def waves(self, blocks: int, scratch: float, scale: float = 1) -> int:
        """`scale` makes each that many times larger."""
        if PATTERNS[self.collective].free_cut:
            longest, room = self.elements / blocks, _LANE_BYTES
        else:  # every wave has a piece of every rank's block, and pieces must not be crumbs
            longest, room = self.longest, max(_LANE_BYTES, _ROOM_A_PIECE * self.elements // max(self.longest, 1))
        return int(max(longest / SEGMENT_BYTES, self.elements * scratch / room) * max(self.itemsizes) / scale) + 1


def wave_scale(nodes: int) -> float:
    """Across a network, smaller waves fill the pipeline sooner, and the link hides what each one costs."""
    return 1.5 if nodes == 1 else 0.5


def one(block: int) -> range:
    return range(block, block + 1)


def around(start: int, length: int, size: int) -> list[range]:
    """Consecutive blocks out of `size`, in two runs if they wrap round."""
    start %= size
    return [run for run in (range(start, min(start + length, size)), range(start + length - size)) if run]


def then(first: Schedule, second: Schedule) -> Schedule:
    return Schedule(first.blocks, [*first.rounds, *second.rounds], max(first.scratch, second.scratch))


def split_evenly(length: int, parts: int) -> list[int]:
    """The lengths into which `np.array_split` cuts."""
    small, larger = divmod(length, parts)
    return [small + 1] * larger + [small] * (parts - larger)
