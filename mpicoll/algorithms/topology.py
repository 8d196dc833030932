"""Which ranks share a node."""

from collections.abc import Hashable, Iterable
from functools import cached_property
from itertools import accumulate, pairwise


class Topology:
    def __init__(self, homes: Iterable[Hashable]) -> None:
        """`homes` names each rank's node. Nodes are numbered in the order of their first ranks."""
        numbers: dict[Hashable, int] = {}
        self.node_of = [numbers.setdefault(home, len(numbers)) for home in homes]
        self.nodes: list[list[int]] = [[] for _ in numbers]
        for rank, node in enumerate(self.node_of):
            self.nodes[node].append(rank)
        self.size = len(self.node_of)
        self.fewest, self.most = min(map(len, self.nodes)), max(map(len, self.nodes))

    @classmethod
    def filled(cls, ranks: int, ranks_per_node: int) -> "Topology":
        return cls(rank // ranks_per_node for rank in range(ranks))

    @cached_property
    def runs(self) -> "Topology":
        """With each run of consecutive ranks on a node counted as a node."""
        return Topology(accumulate((before != node for before, node in pairwise(self.node_of)), initial=0))
