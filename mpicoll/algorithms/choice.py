"""The table of algorithms, and what `algorithm=` selects from it."""

import operator
import sys
from dataclasses import dataclass
from functools import partial

from mpicoll.algorithms import pairwise, ring, tree
from mpicoll.algorithms.schedule import Builder
from mpicoll.errors import ArgumentTypeError, ArgumentValueError


@dataclass(frozen=True)
class Tree:
    """A tree in which a rank has up to `k` children."""

    k: int = 2

    def __post_init__(self) -> None:
        if not hasattr(self.k, "__index__"):
            raise ArgumentTypeError(f"Tree(k) takes a whole number of children, not {self.k!r}")
        if self.k < 1:
            raise ArgumentValueError(f"Tree(k) needs k of at least 1, not {self.k}")
        object.__setattr__(self, "k", operator.index(self.k))

    def __repr__(self) -> str:
        return f"Tree({self.k})"


Algorithm = str | Tree

_TREE_SHAPED = (
    tree.allreduce,
    tree.reduce,
    tree.reduce_scatter,
    tree.broadcast,
    tree.allgather,
    tree.gather,
    tree.scatter,
)


def _trees(k: int) -> dict[str, Builder]:
    builders: dict[str, Builder] = {builder.__name__: partial(builder, k=k) for builder in _TREE_SHAPED}  # type: ignore
    return {
        **builders,
        "ordered reduce": partial(tree.reduce_in_order, k=k),
        "ordered allreduce": builders["allreduce"],
    }


_SCANS: dict[str, Builder] = {"scan": ring.scan, "exclusive_scan": partial(ring.scan, exclusive=True)}

# An "ordered" entry combines in rank order, as an op that does not commute needs.
ALGORITHMS: dict[str, dict[str, Builder]] = {
    "centralized": _trees(sys.maxsize),
    "tree": _trees(2),
    "ring": {
        **{name: _trees(1)[name] for name in ("reduce", "broadcast", "gather", "scatter")},
        "allreduce": ring.allreduce,
        "reduce_scatter": ring.reduce_scatter,
        "allgather": ring.allgather,
        **_SCANS,
        **{f"ordered {name}": builder for name, builder in _SCANS.items()},
    },
    "pairwise": {
        "allreduce": pairwise.allreduce,
        "reduce": pairwise.reduce,
        "reduce_scatter": pairwise.reduce_scatter,
        "allgather": pairwise.allgather,
        "alltoall": pairwise.alltoall,
    },
}


def normalize(algorithm: object) -> Algorithm:
    if isinstance(algorithm, Tree):
        return "tree" if algorithm.k == 2 else algorithm
    if not isinstance(algorithm, str):
        raise ArgumentTypeError(f"algorithm must be a name or mc.Tree(k), not {algorithm!r}")
    if algorithm != "auto" and algorithm not in ALGORITHMS:
        raise ArgumentValueError(f"unknown algorithm {algorithm!r}: use auto, {', '.join(ALGORITHMS)} or mc.Tree(k)")
    return algorithm


def choose(collective: str, size: int, ordered: bool = False) -> Algorithm:
    """What `auto` runs over messages."""
    if collective.endswith("scan"):
        return "ring"
    if ordered:
        return "tree"
    return {"broadcast": "ring", "gather": "centralized", "scatter": "centralized"}.get(collective, "pairwise")


def builder_for(collective: str, algorithm: Algorithm, ordered: bool = False) -> Builder:
    entry = f"ordered {collective}" if ordered else collective
    builders = _trees(algorithm.k) if isinstance(algorithm, Tree) else ALGORITHMS[algorithm]
    if entry in builders:
        return builders[entry]
    usable = ", ".join(["auto", *(name for name, table in ALGORITHMS.items() if entry in table)])
    if collective in builders:
        raise ArgumentValueError(
            f"algorithm {algorithm!r} cannot keep the rank order that a function op needs: use {usable}"
        )
    raise ArgumentValueError(f"algorithm {algorithm!r} does not apply to {collective}: use {usable}")
