"""Traces a NumPy function to a graph of rules, with no data."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import optree

from mpicoll.errors import ArgumentTypeError, NeedsDataError
from mpicoll.payloads.devices import to_host
from mpicoll.sharding.base import ArrayBase, levels
from mpicoll.sharding.layout import Spec
from mpicoll.sharding.rule import Factors, Operand, Rule, as_operand, describe


@dataclass(eq=False)
class Value:
    """An edge of the graph. Only inputs and sharded constants have a layout in their `spec`."""

    spec: Spec
    constant: Any = None  # a number or an array that the function made or closed over


@dataclass(eq=False)
class Node:
    rule: Rule
    inputs: tuple[Value, ...]
    output: Value
    factors: Factors


@dataclass(eq=False)
class Graph:
    """`nodes` are in the order in which they ran, less those that no output depends on."""

    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    written: dict[int, Value] = field(default_factory=dict)  # the last value of each input that was changed in place
    input_tree: Any = None  # optree's structure of the arguments, and of the result
    output_tree: Any = None
    met: dict[Hashable, tuple[Value, Any]] = field(default_factory=dict)  # constants so far, while it is traced

    def result(self, leaves: Sequence[Any]) -> Any:
        """What the function returns, with these for its outputs."""
        return self.output_tree.unflatten(leaves[: self.output_tree.num_leaves])


class Tracer(ArrayBase):
    """Stands for an array while a function is traced."""

    def __init__(self, graph: Graph, level: int, value: Value) -> None:
        self._graph, self._level, self._value, self._spec = graph, level, value, value.spec

    def __repr__(self) -> str:
        return f"Tracer({self._spec})"

    def _become(self, other: Tracer) -> None:
        self._value = other._value

    def _frozen(self) -> Tracer:
        self._refresh()
        return Tracer(self._graph, self._level, self._value)

    def _apply(self, rule: Rule, operands: Sequence[Any]) -> Tracer:
        inputs = tuple(_value_of(operand, self._graph) for operand in operands)
        factors = rule.factors(*(value.spec for value in inputs))
        output = Value(Spec(factors.shape, None, factors.dtype))
        self._graph.nodes.append(Node(rule, inputs, output, factors))
        return Tracer(self._graph, self._level, output)

    def _needs_data(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NeedsDataError(
            f"the function needs the values of {self._spec}, but is being traced on shapes alone: control flow and "
            "shapes cannot depend on data here. np.where can often stand in for an `if`"
        )

    __bool__ = __int__ = __float__ = __complex__ = __index__ = __round__ = _needs_data
    item = gather = tolist = _needs_data
    local = property(_needs_data)

    def __format__(self, form: str) -> str:
        return self._needs_data() if form else repr(self)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise NeedsDataError(
            f"{self._spec} is being traced on shapes alone, so it cannot become, fill or index a plain array, and "
            "control flow and shapes cannot depend on data. Pass that array as an argument, or make it with "
            "np.zeros_like(x, shape=...) of a traced x"
        )


def flattened(tree: Any) -> tuple[list[Any], optree.PyTreeSpec]:
    return optree.tree_flatten(tree)


def _value_of(operand: Any, graph: Graph) -> Value:
    if isinstance(operand, Tracer):
        if operand._graph is not graph:
            raise ArgumentTypeError(f"{operand} belongs to another trace: pass it in as an argument")
        operand._refresh()
        return operand._value
    return _constant(as_operand(operand), graph)


def _constant(operand: Any, graph: Graph) -> Value:
    """A snapshot, since the function may go on to change the array. All uses between two changes share one."""
    key: Any
    if isinstance(operand, Operand):
        frozen = operand._frozen()
        # Keeping the operand keeps its id its own.
        key = (id(operand), operand._clock.time) if operand._level == 0 else object()
        return graph.met.setdefault(key, (Value(frozen._spec, frozen), operand))[0]
    if not hasattr(operand, "copy") or isinstance(operand, np.generic):
        return Value(describe(operand), operand)
    key = type(operand), describe(operand), hashlib.sha256(to_host(operand).tobytes()).digest()
    if key not in graph.met:
        graph.met[key] = Value(describe(operand), operand.copy()), None
    return graph.met[key][0]


def trace(fn: Callable[..., Any], *examples: Any) -> Graph:
    """The ops that `fn` runs. Each example is a Spec, an array, a number or a tree of them."""
    graph, level = Graph(), next(levels)
    leaves, graph.input_tree = flattened(examples)
    graph.inputs = [Value(leaf if isinstance(leaf, Spec) else describe(as_operand(leaf))) for leaf in leaves]
    tracers = [Tracer(graph, level, value) for value in graph.inputs]
    results, graph.output_tree = flattened(fn(*optree.tree_unflatten(graph.input_tree, tracers)))
    graph.outputs = [_value_of(result, graph) for result in results]
    graph.written = {i: tracer._value for i, tracer in enumerate(tracers) if tracer._value is not graph.inputs[i]}
    graph.met.clear()
    return _without_dead_nodes(graph)


def _without_dead_nodes(graph: Graph) -> Graph:
    needed, live = {*graph.outputs, *graph.written.values()}, []
    for node in reversed(graph.nodes):
        if node.output in needed:
            needed.update(node.inputs)
            live.append(node)
    graph.nodes = live[::-1]
    return graph
