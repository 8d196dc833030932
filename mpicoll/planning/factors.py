"""The factors of a whole function, from those of its ops: dimensions that some op cuts alike are one factor."""

from collections.abc import Container, Hashable
from typing import Any

from mpicoll.sharding.graph import Graph, Node, Value


class JointFactors:
    """`count` factors, numbered as the op with the most factors lists them. Only inputs' dimensions can be cut."""

    def __init__(self, graph: Graph, copies: Container[Node]) -> None:
        """`copies` are the nodes that the function itself did not ask for."""
        self._parents: dict[Hashable, Hashable] = {}
        obstacles: list[tuple[Hashable, str]] = []
        for node in graph.nodes:
            factors, name = node.factors, node.rule.name
            for position, (value, dims) in enumerate(
                zip((*node.inputs, node.output), (*factors.inputs, factors.output), strict=True)
            ):
                for dim, factor in enumerate(dims if value.constant is None else ()):
                    if factor is not None:
                        self._parents[self._root((value, dim))] = self._root((node, factor))
                    if factors.pinned or (factor is None and position not in factors.unread):
                        obstacles.append(((value, dim), f"{name} needs it whole"))
        for node in graph.nodes:
            roots = [self._root((node, factor)) for factor in node.factors.names]
            reason = f"{node.rule.name} would need the same cut along two of its dimensions"
            obstacles += [(root, reason) for root in roots if roots.count(root) > 1]
        self._obstacles = {self._root(item): reason for item, reason in reversed(obstacles)}
        cuttable = dict.fromkeys(self._root((value, dim)) for value in graph.inputs for dim in range(value.spec.ndim))
        nodes = sorted(graph.nodes, key=lambda node: (node in copies, node.rule.strided, -len(node.factors.names)))
        listed = dict.fromkeys(self._root((node, factor)) for node in nodes for factor in node.factors.names) | cuttable
        roots = [root for root in listed if root in cuttable and root not in self._obstacles]
        self._numbers, self.count = {root: number for number, root in enumerate(roots)}, len(roots)

    def _root(self, item: Hashable) -> Hashable:
        while (parent := self._parents.get(item, item)) != item:
            self._parents[item], item = self._parents.get(parent, parent), parent
        return item

    def of(self, owner: Value | Node, part: Any) -> int | None:
        """The factor of a value's dimension or of a node's own factor, or None if it cannot be cut."""
        return self._numbers.get(self._root((owner, part)))

    def dims(self, value: Value) -> tuple[int | None, ...]:
        return tuple(self.of(value, dim) for dim in range(value.spec.ndim))

    def obstacle(self, value: Value, dim: int) -> str:
        """Why an input's dimension cannot be cut."""
        return self._obstacles[self._root((value, dim))]
