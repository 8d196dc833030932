"""Runs a plan's actions on data."""

import hashlib
from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import numpy as np
import optree

from mpicoll.errors import ArgumentTypeError, ArgumentValueError
from mpicoll.payloads.devices import namespace, on_gpu, to_host
from mpicoll.planning.capture import NUMBERS, Capture
from mpicoll.planning.space import Action
from mpicoll.sharding.agreement import Agreement, checksum
from mpicoll.sharding.array import ShardedArray, full_text, moved, run_step
from mpicoll.sharding.graph import Value
from mpicoll.sharding.layout import Scalar, Spec
from mpicoll.sharding.mesh import Mesh, remembered
from mpicoll.sharding.ops.elementwise import Elementwise, Into
from mpicoll.sharding.rule import Operand, as_array
from mpicoll.sharding.strides import as_zero_d_array

_text = remembered(full_text)


class Replay:
    def __init__(self, capture: Capture, actions: Sequence[Action], mesh: Mesh, name: str) -> None:
        self._capture, self._graph, self._mesh, self._comm = capture, capture.graph, mesh, mesh.communicator()
        self._name = hashlib.blake2b(name.encode(), digest_size=4).hexdigest()
        self._arrivals = {action.value: action for action in actions if not action.node and action.made.layout}
        self._ops = [
            (action, action.made != action.stored, _takes_numbers(action)) for action in actions if action.node
        ]
        self._constants = {value: value.constant for value in capture.constants}
        paths = capture.graph.input_tree.paths()
        self._labels = [f"argument {path[0]}" + "".join(f"[{key!r}]" for key in path[1:]) for path in paths]

    def shard(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        given = self._agreed(arguments, "plan.shard")
        with self._comm.guard():
            device = _device(given.values())
            laid = [
                as_zero_d_array(_on(device, moved(given[value], self._arrivals[value].made), copy=True))
                if value in self._arrivals
                else given[value]
                for value in given
            ]
        return self._graph.input_tree.unflatten(laid)

    def run(self, arguments: tuple[Any, ...]) -> Any:
        graph, given = self._graph, self._agreed(arguments, "a plan's call")
        # An op can fail on one rank's piece alone, as an index out of range does.
        with self._comm.guard():
            held = self._capture.numbers(given | self._constants)
            device, borrowed = _device(held.values()), {_owner(x) for x in held.values()}
            for value, action in self._arrivals.items():
                held[value] = _on(device, _laid(_laid(held[value], action.made), action.stored))
            for action, is_stored, takes_numbers in self._ops:
                assert action.node and action.step
                operands = [held[value] for value in action.node.inputs]
                in_place = action.node in self._capture.in_place and _is_spare(operands[0], held, action, borrowed)
                result = run_step(action.step, operands if takes_numbers else list(map(as_array, operands)), in_place)
                held[action.value] = _on(device, result)
                del operands, result  # or they would outlive their place in the plan's memory
                for value in action.frees:
                    del held[value]
                if is_stored:
                    held[action.value] = moved(held[action.value], action.stored)
            results = [_owning(held[value], borrowed) for value in graph.outputs]
        for position, value in graph.written.items():
            target = given[graph.inputs[position]]
            target[...] = held[value] if isinstance(target, ShardedArray) else _whole(held[value], target)
        if replaced := self._capture.replaced:
            old = graph.input_tree.flatten_up_to(arguments)
            new = (results[replaced[i]] if i in replaced else leaf for i, leaf in enumerate(old))
            _refilled(arguments, graph.input_tree.unflatten(new), graph.input_tree)
        return graph.result(results)

    def _agreed(self, arguments: tuple[Any, ...], call: str) -> dict[Value, Any]:
        """The arguments' leaves, once every rank is known to have fitting and equal ones."""
        with Agreement(self._comm, call) as agreement:
            try:
                leaves = self._graph.input_tree.flatten_up_to(arguments)
            except ValueError:
                expected = self._graph.input_tree.unflatten(value.spec for value in self._graph.inputs)
                raise ArgumentValueError(f"the plan takes {len(expected)} arguments like {expected}") from None
            given = {
                value: self._fitted(value, leaf, label)
                for value, leaf, label in zip(self._graph.inputs, leaves, self._labels, strict=True)
            }
            if self._graph.written:
                self._require_writable(leaves)
            agreement.about = f"plan {self._name} on {', '.join(map(self._summary, given.values()))}"
        return given

    def _fitted(self, value: Value, leaf: Any, label: str) -> Any:
        spec = value.spec
        if isinstance(leaf, Operand) and not isinstance(leaf, ShardedArray):
            raise ArgumentTypeError("a plan cannot be traced or differentiated: plan the outer function instead")
        if isinstance(spec, Scalar):
            if getattr(leaf, "shape", None) == ():  # such as the last call's result
                leaf = leaf.item()
            if not isinstance(leaf, NUMBERS) or not np.can_cast(type(leaf), spec.dtype, "same_kind"):
                raise ArgumentTypeError(
                    f"{label} must be a {type(spec.example).__name__}, as when planned, not {leaf!r}"
                )
            return type(spec.example)(leaf)
        is_adaptable = type(leaf) in NUMBERS and np.result_type(leaf, spec.dtype) == spec.dtype
        array = np.asarray(leaf, spec.dtype) if is_adaptable else as_array(leaf)
        if (array.shape, array.dtype) != (spec.shape, spec.dtype):
            raise (ArgumentValueError if array.shape != spec.shape else ArgumentTypeError)(
                f"{label} is {array.dtype} of shape {array.shape}, "
                f"but was {spec.dtype} of shape {spec.shape} when planned"
            )
        if isinstance(array, ShardedArray):
            if array.mesh.comm is not self._comm:
                raise ArgumentValueError(f"{label} is on {array.mesh} of another communicator than the plan's")
            array._refresh()
        return array

    def _require_writable(self, leaves: Sequence[Any]) -> None:
        for position in self._graph.written:
            leaf, label = leaves[position], self._labels[position]
            is_sharded = isinstance(leaf, ShardedArray)
            if not (leaf._writable if is_sharded else hasattr(leaf, "base") and _is_writable(leaf)):
                raise ArgumentValueError(f"the function changes {label} in place, so that must be a writable array")
            others = (other for place, other in enumerate(leaves) if place != position)
            if any(_overlap(leaf, other) for other in others):
                raise ArgumentValueError(f"the function changes {label} in place, so no other may share its memory")

    def _summary(self, leaf: Any) -> str:
        if isinstance(leaf, ShardedArray):
            return _text(leaf.spec)
        if type(leaf) in NUMBERS:
            return repr(leaf)
        return f"a plain array with checksum {checksum(leaf) if self._comm.size > 1 else 0:08x}"


def _refilled(old: Any, new: Any, structure: optree.PyTreeSpec) -> Any:
    """`new`, made of the dicts and lists of `old`, which are changed to match."""
    if structure.is_leaf():
        return new
    keys, level = structure.entries(), structure.one_level()
    assert level is not None
    parts = list(map(_refilled, level.flatten_up_to(old), level.flatten_up_to(new), structure.children()))
    if not isinstance(old, MutableMapping | MutableSequence):
        return level.unflatten(parts)
    for key, part in zip(keys, parts, strict=True):
        old[key] = part
    return old


def _takes_numbers(action: Action) -> bool:
    """Whether the op can have its operands as they are. Only ufuncs take Python's numbers."""
    assert action.node is not None
    has_numbers = any(isinstance(value.spec, Scalar) for value in action.node.inputs)
    return not has_numbers or isinstance(action.node.rule, Elementwise | Into)


def _laid(array: Any, spec: Spec) -> ShardedArray:
    return array if isinstance(array, ShardedArray) and array.spec == spec else moved(array, spec)


def _piece(x: Any) -> Any:
    return x._piece if isinstance(x, ShardedArray) else x


def _device(operands: Any) -> Any:
    return next((xp for x in operands if (xp := namespace(_piece(x))) is not np), np)


def _on(device: Any, array: ShardedArray, copy: bool = False) -> ShardedArray:
    if device is np and not copy:
        return array
    piece = device.asarray(array._piece)
    return ShardedArray(piece.copy() if copy else piece, array.spec)


def _whole(array: ShardedArray, like: Any) -> Any:
    whole = array.gather()
    return whole if on_gpu(like) else to_host(whole)


def _is_writable(piece: Any) -> bool:
    return getattr(piece.flags, "writeable", True)


def _owner(x: Any) -> int:
    base = _piece(x)
    while getattr(base, "base", None) is not None:
        base = base.base
    return id(base)


def _is_spare(array: ShardedArray, held: Mapping[Value, Any], action: Action, borrowed: set[int]) -> bool:
    """Whether nothing that lives on shares its memory. A kernel may return a view where the graph expects none."""
    owner = _owner(array)
    others = (_owner(x) for value, x in held.items() if value not in action.frees)
    return _is_writable(array._piece) and owner not in borrowed and owner not in others


def _owning(array: ShardedArray, borrowed: set[int]) -> ShardedArray:
    """A result that a write can change, with no effect on an argument or on another result."""
    if _owner(array) in borrowed or not _is_writable(array._piece):
        array = ShardedArray(array._piece.copy(), array.spec)
    borrowed.add(_owner(array))
    return array


def _root(array: ShardedArray) -> ShardedArray:
    while array._origin is not None:
        array = array._origin[0]
    return array


def _overlap(first: Any, second: Any) -> bool:
    if isinstance(first, ShardedArray) and isinstance(second, ShardedArray):
        return _root(first) is _root(second)
    return isinstance(first, np.ndarray) and isinstance(second, np.ndarray) and np.shares_memory(first, second)
