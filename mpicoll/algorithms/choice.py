"""The table of algorithms, and what `algorithm=` selects from it."""

import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from mpicoll.algorithms import doubling, halving, pairwise, ring, tree
from mpicoll.algorithms.schedule import Builder, Schedule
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


@dataclass(frozen=True)
class Hierarchical:
    """One algorithm within each node, and another between the nodes."""

    node: str | Tree = "auto"
    network: str | Tree = "auto"

    def __post_init__(self) -> None:
        for level in ("node", "network"):
            if isinstance(getattr(self, level), Hierarchical):
                raise ArgumentTypeError(f"Hierarchical's {level} must be a name or mc.Tree(k)")
            object.__setattr__(self, level, normalize(getattr(self, level)))


Algorithm = str | Tree | Hierarchical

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


def _scans(scan: Callable[..., Schedule]) -> dict[str, Builder]:
    builders: dict[str, Builder] = {"scan": scan, "exclusive_scan": partial(scan, exclusive=True)}
    return builders | {f"ordered {name}": builder for name, builder in builders.items()}


# An "ordered" entry combines in rank order, as an op that does not commute needs.
ALGORITHMS: dict[str, dict[str, Builder]] = {
    "centralized": _trees(sys.maxsize),
    "tree": _trees(2),
    "ring": {
        **{name: _trees(1)[name] for name in ("reduce", "broadcast", "gather", "scatter")},
        "allreduce": ring.allreduce,
        "reduce_scatter": ring.reduce_scatter,
        "allgather": ring.allgather,
        **_scans(ring.scan),
    },
    "pairwise": {
        "allreduce": pairwise.allreduce,
        "reduce": pairwise.reduce,
        "reduce_scatter": pairwise.reduce_scatter,
        "allgather": pairwise.allgather,
        "alltoall": pairwise.alltoall,
    },
    "halving": {
        "allreduce": halving.allreduce,
        "reduce_scatter": halving.reduce_scatter,
        "allgather": halving.allgather,
    },
    "doubling": {
        "allreduce": doubling.allreduce,
        "ordered allreduce": doubling.allreduce,
        "allgather": halving.allgather,
        **_scans(doubling.scan),
    },
}


def normalize(algorithm: object) -> Algorithm:
    if isinstance(algorithm, Hierarchical):
        return algorithm
    if isinstance(algorithm, Tree):
        return "tree" if algorithm.k == 2 else algorithm
    if not isinstance(algorithm, str):
        raise ArgumentTypeError(f"algorithm must be a name, mc.Tree(k) or mc.Hierarchical(...), not {algorithm!r}")
    if algorithm != "auto" and algorithm not in ALGORITHMS:
        names = ", ".join(ALGORITHMS)
        raise ArgumentValueError(f"unknown algorithm {algorithm!r}: use auto, {names}, mc.Tree(k) or mc.Hierarchical")
    return algorithm


def builders_of(algorithm: str | Tree) -> dict[str, Builder]:
    return _trees(algorithm.k) if isinstance(algorithm, Tree) else ALGORITHMS[algorithm]


def _entry(collective: str, ordered: bool) -> str:
    return f"ordered {collective}" if ordered else collective


def names_for(collective: str, ordered: bool = False) -> list[str]:
    return [name for name, builders in ALGORITHMS.items() if _entry(collective, ordered) in builders]


def builder_for(collective: str, algorithm: str | Tree, ordered: bool = False) -> Builder:
    builders = builders_of(algorithm)
    if builder := builders.get(_entry(collective, ordered)):
        return builder
    usable = ", ".join(["auto", *names_for(collective, ordered)])
    if collective in builders:
        raise ArgumentValueError(
            f"algorithm {algorithm!r} cannot keep the rank order that a function op needs: use {usable}"
        )
    raise ArgumentValueError(f"algorithm {algorithm!r} does not apply to {collective}: use {usable}")
