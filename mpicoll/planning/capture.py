"""Traces a function so that the graph can be replayed on other arrays and other numbers."""

from __future__ import annotations

import hashlib
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from mpicoll.errors import ArgumentTypeError, ArgumentValueError, NeedsDataError
from mpicoll.sharding.agreement import checksum
from mpicoll.sharding.graph import Graph, Node, Tracer, Value, flattened, trace
from mpicoll.sharding.layout import Scalar, Spec
from mpicoll.sharding.ops.elementwise import rule_for
from mpicoll.sharding.rule import Operand, as_array, describe
from mpicoll.sharding.strides import as_zero_d_array, is_array

NUMBERS = (bool, int, float, complex)
Formulas = dict[Value, tuple[Callable[..., Any], list[Any]]]  # each operand is a Value or a number


def _number(example: Any) -> Scalar:
    return Scalar(type(example)(1), ordinary=False)  # a later call may pass zero or infinity


class _Number(Tracer):
    """A Python number among the arguments. Arithmetic between such numbers stays Python's, so it widens no array."""

    _example: Any
    _formulas: Formulas

    @classmethod
    def like(cls, tracer: Tracer, value: Value, example: Any, formulas: Formulas) -> _Number:
        number = cls(tracer._graph, tracer._level, value)
        number._example, number._formulas = example, formulas
        return number

    def _frozen(self) -> Tracer:
        return self

    def _needs_data(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NeedsDataError(
            f"a number among the arguments (here {self._example!r}) may change from call to call, and control flow "
            "and shapes cannot depend on data: close over it, as functools.partial does, or use NumPy's functions on it"
        )

    __bool__ = __int__ = __float__ = __complex__ = __index__ = __round__ = __array__ = __len__ = _needs_data


def _python_operator(name: str, function: Callable[..., Any], reflected: bool = False) -> None:
    def method(self: _Number, *others: Any) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        if not all(type(operand) in (*NUMBERS, _Number) for operand in operands):
            return getattr(Tracer, name)(self, *others)
        example = function(*(getattr(operand, "_example", operand) for operand in operands))
        value = Value(_number(example))
        self._formulas[value] = function, [getattr(operand, "_value", operand) for operand in operands]
        return _Number.like(self, value, example, self._formulas)

    setattr(_Number, name, method)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    for _prefix in ("", "r", "i"):
        _python_operator(f"__{_prefix}{_name}__", getattr(operator, f"__{_name}__"), reflected=_prefix == "r")
for _name in ("neg", "pos", "abs", "lt", "le", "gt", "ge", "eq", "ne"):
    _python_operator(f"__{_name}__", getattr(operator, _name))


def _spec_of(example: Any) -> Spec:
    if type(example) in NUMBERS:
        return _number(example)
    spec = example if isinstance(example, Spec) else describe(as_array(example))
    if spec.dtype.hasobject or isinstance(example, str):
        raise ArgumentTypeError(
            f"an example must be an array, a number, an mc.Spec or a tree of them: close over {example!r} instead"
        )
    return Spec(spec.shape, None, spec.dtype)


class Capture:
    """`graph`, in which every result has memory of its own, and the `formulas` of numbers made from numbers.

    Where the function puts a new array into a dict or list that it was given, `replaced` has the position of the old
    one among the inputs and of the new one among the outputs. Those that it does not return come after those it does.
    """

    def __init__(self, fn: Callable[..., Any], examples: Sequence[Any]) -> None:
        if not callable(fn):
            raise ArgumentTypeError(f"expected a function, not {fn!r}")
        self.formulas: Formulas = {}
        self.replaced: dict[int, int] = {}
        leaves, tree = flattened(tuple(examples))

        def with_numbers(*arguments: Any) -> Any:
            tracers = [
                _Number.like(tracer, tracer._value, leaf, self.formulas)
                if type(leaf) in NUMBERS
                else as_zero_d_array(tracer, is_array(leaf))
                for tracer, leaf in zip(flattened(arguments)[0], leaves, strict=True)
            ]
            result = fn(*(given := tree.unflatten(tracers)))
            (now, structure), outputs = flattened(given), flattened(result)[0]
            if structure != tree:
                raise ArgumentValueError(
                    "the function adds or removes entries of a dict or list that it was given: return a new one instead"
                )
            returned, places = len(outputs), {id(output): place for place, output in enumerate(outputs)}
            for position, (old, new) in enumerate(zip(tracers, now, strict=True)):
                if new is not old:
                    self.replaced[position] = places.get(id(new), len(outputs))
                    outputs += [new] * (id(new) not in places)
            return result, outputs[returned:]

        self.graph = graph = trace(with_numbers, *tree.unflatten(map(_spec_of, leaves)))
        graph.output_tree = graph.output_tree.child(0)
        self.views = _views(graph)
        traced = len(graph.nodes)
        self._copy_borrowed_results()
        self.copies = graph.nodes[traced:]
        self.in_place = _in_place(graph, self.views)
        used = dict.fromkeys(value for node in graph.nodes for value in node.inputs)
        self.constants = [value for value in used if value.constant is not None]

    def _copy_borrowed_results(self) -> None:
        graph, copy = self.graph, rule_for(np.copy)
        unclaimed = {node.output for node in graph.nodes}
        for position, value in enumerate(graph.outputs):
            if value.spec.dtype.hasobject:
                raise ArgumentTypeError("the function must return arrays or trees of them, not Python objects")
            chain = [value]
            while chain[-1] in self.views:
                chain.append(self.views[chain[-1]])
            # A slice would keep all of its base alive, and a broadcast array cannot be written.
            if chain[-1] in unclaimed and all(link.spec.size == value.spec.size for link in chain):
                unclaimed.remove(chain[-1])
            else:
                graph.outputs[position] = Value(Spec(value.spec.shape, None, value.spec.dtype))
                graph.nodes.append(Node(copy, (value,), graph.outputs[position], copy.factors(value.spec)))

    def numbers(self, given: Mapping[Value, Any]) -> dict[Value, Any]:
        """The numbers that the function computes from those that it is `given`."""
        known = dict(given)
        for value, (function, operands) in self.formulas.items():
            known[value] = function(*(known[x] if isinstance(x, Value) else x for x in operands))
            if type(known[value]) is not type(value.spec.example):  # type: ignore[attr-defined]
                raise ArgumentTypeError(
                    f"{function.__name__} gives {known[value]!r}, but gave another type when planned"
                )
        return known

    def fingerprint(self) -> str:
        """Equal on ranks that traced the same ops on the same shapes and constants."""
        graph = self.graph
        values = [*graph.inputs, *self.formulas, *self.constants, *(node.output for node in graph.nodes)]
        number = {value: place for place, value in enumerate(values)}
        story = [
            [(value.spec, value.spec.layout, _summary(value.constant)) for value in values],
            [(f, [number[x] if isinstance(x, Value) else [x] for x in xs]) for f, xs in self.formulas.values()],
            [(node.rule, [number[value] for value in node.inputs]) for node in graph.nodes],
            [number[value] for value in graph.outputs],
            [(position, number[value]) for position, value in graph.written.items()],
            self.replaced,
        ]
        return hashlib.blake2b(re.sub(" at 0x[0-9a-f]+", "", repr(story)).encode(), digest_size=4).hexdigest()


def _summary(constant: Any) -> Any:
    if isinstance(constant, Operand):
        return None
    return checksum(constant) if getattr(constant, "ndim", 0) else constant


def _views(graph: Graph) -> dict[Value, Value]:
    """The base of each value that is a view. A view of a view may be strided, and then a reshape has to copy."""
    contiguous, views = np.empty((2, 2)), {}
    for node in graph.nodes:
        if node.rule.aliases(contiguous.T if node.inputs[0] in views else contiguous):
            views[node.output] = node.inputs[0]
    return views


def _in_place(graph: Graph, views: Mapping[Value, Value]) -> set[Node]:
    """The ops that can write into their first operand, because the plan made it and nothing reads it afterwards."""
    owned = {node.output for node in graph.nodes if not node.rule.strided}
    needed, found = set[Value](), set()

    def need(values: Iterable[Value]) -> None:
        for value in values:
            needed.add(value)
            while value in views:
                needed.add(value := views[value])

    need([*graph.outputs, *graph.written.values()])
    for node in reversed(graph.nodes):
        if node.rule.overwrites and node.inputs[0] in owned and node.inputs[0] not in needed:
            found.add(node)
        need(node.inputs)
    return found
