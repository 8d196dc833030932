"""A collective on flat buffers, as the transports see it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from mpicoll.algorithms.choice import Algorithm
from mpicoll.algorithms.schedule import PATTERNS, Pattern, Volume
from mpicoll.payloads.devices import CPU
from mpicoll.reduction.kernels import Combiner
from mpicoll.reduction.types import Form


class Disagreed(Exception):
    """The ranks expected different things, and all of them know it. No output has been touched."""


class Job(Protocol):
    """A task, prepared for one transport."""

    def run(self, source: np.ndarray | None, output: np.ndarray | None) -> None:
        """Agree on the digest, or raise `Disagreed`, then move the data between C-contiguous arrays.

        They must not overlap, except that they may be the very same memory if the task's pattern has a free cut,
        and that a node job's source may lie just where it belongs in the output.
        """


class Read(NamedTuple):
    """Bytes that go from `start` in a peer's source to `target` in this rank's output."""

    peer: int
    start: int
    target: int
    length: int


class Task(NamedTuple):
    collective: str  # a key of PATTERNS
    lengths: Sequence[int]  # of each block, in elements if there is a combiner and in bytes otherwise
    longest: int  # block
    widest: int  # source, over all ranks
    root: int = 0
    algorithm: Algorithm = "auto"
    combiner: Combiner | None = None
    ordered: bool = False  # whether the combiner needs whole arrays, in rank order
    shared_sources: Sequence[int] | None = None  # every rank's address, if all lie in memory that this rank can reach
    shared_outputs: Sequence[int] | None = None
    device: str = CPU  # of the buffers

    @classmethod
    def of(cls, collective: str, lengths: Sequence[int]) -> "Task":
        cut_by_origin = collective in ("gather", "allgather")
        return cls(collective, lengths, max(lengths), max(lengths) if cut_by_origin else sum(lengths))

    @property
    def pattern(self) -> Pattern:
        return PATTERNS[self.collective]

    @property
    def volume(self) -> Volume:
        elements = sum(self.lengths) if self.collective in ("gather", "allgather") else self.widest
        return Volume(self.collective, elements, self.longest, tuple(map(self.itemsize, Form)))

    @property
    def is_compiled(self) -> bool:
        return self.combiner is None or bool(self.combiner.address((Form.RAW, Form.PARTIAL), (Form.FINAL,)))

    def itemsize(self, form: Form) -> int:
        return self.combiner.itemsize(form) if self.combiner else 1

    def holds(self, rank: int, size: int) -> range:
        return self.pattern.holds(rank, size, self.root, len(self.lengths))

    def wants(self, rank: int, size: int) -> range:
        return self.pattern.wants(rank, size, self.root, len(self.lengths))

    def length(self, blocks: range) -> int:
        return sum(self.lengths[block] for block in blocks)

    def start_in_source(self, block: int, rank: int, size: int) -> int:
        return self.length(range(self.holds(rank, size).start, block))

    def reads(self, rank: int, size: int) -> list[Read]:
        """Where a rank's output comes from, when data only moves."""
        reads, target = [], 0
        for block in self.wants(rank, size):
            if length := self.lengths[block]:
                peer = self.pattern.origin(block, size, self.root)
                reads.append(Read(peer, self.start_in_source(block, peer, size), target, length))
                target += length
        return reads


@dataclass(frozen=True)
class EvenRow:
    """A row of a `Matrix`, cut as `np.array_split` cuts, that takes no memory for its entries."""

    total: int
    parts: int

    def __getitem__(self, part: int) -> int:
        return (self.total + self.parts - 1 - part) // self.parts


class Matrix(Sequence[int]):
    """The block lengths of an alltoall. Ranks that split alike can share a row, so it need not take size² memory."""

    def __init__(self, rows: Sequence[Any], unit: int = 1) -> None:
        self._rows, self._unit = rows, unit

    def __len__(self) -> int:
        return len(self._rows) ** 2

    def __getitem__(self, block: Any) -> Any:
        sender, receiver = divmod(block, len(self._rows))
        return self._rows[sender][receiver] * self._unit

    def task(self) -> Task:
        rows = {id(row): row for row in self._rows}.values()
        longest = max(row[0] if isinstance(row, EvenRow) else max(row) for row in rows)
        widest = max(row.total if isinstance(row, EvenRow) else sum(row) for row in rows)
        return Task("alltoall", self, longest * self._unit, widest * self._unit)


_NOTHING = np.empty(0, np.uint8)


def as_bytes(array: np.ndarray | None) -> np.ndarray:
    """A flat view of a C-contiguous array, which MPI takes whatever the dtype."""
    return _NOTHING if array is None or not array.nbytes else array.reshape(-1).view(np.uint8)
