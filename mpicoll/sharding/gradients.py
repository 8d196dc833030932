"""Reverse-mode gradients. The forward pass runs as it is and is recorded, and the backward pass runs derivatives."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import optree

from mpicoll.errors import ArgumentTypeError, ArgumentValueError
from mpicoll.reduction.types import kind
from mpicoll.sharding.base import ArrayBase, levels
from mpicoll.sharding.graph import flattened
from mpicoll.sharding.ops.elementwise import astype, fill
from mpicoll.sharding.rule import Operand, Rule, as_array, as_operand, describe
from mpicoll.sharding.strides import like

_order = itertools.count()
_copies: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()  # by the id of the original


class _Record(NamedTuple):
    """How a value was made. `parents` holds, for each operand, its record if a gradient flows to it."""

    number: int
    rule: Rule | None = None
    parents: Sequence[_Record | None] = ()
    operands: Sequence[Any] = ()
    result: Any = None


class Tracked(ArrayBase):
    """A plain, sharded, traced or itself tracked array, whose history is being recorded."""

    def __init__(self, level: int, value: Any, record: _Record | None, tape: list[_Record]) -> None:
        self._level, self._value, self._record, self._tape = level, value, record, tape
        self._spec = describe(value)

    def __repr__(self) -> str:
        return f"Tracked({self._spec})"

    def _become(self, other: Tracked) -> None:
        self._value, self._record, self._spec = other._value, other._record, other._spec

    def _current(self) -> Any:
        self._refresh()
        return self._value

    def _frozen(self) -> Tracked:
        return Tracked(self._level, self._current(), self._record, self._tape)

    def _apply(self, rule: Rule, operands: Sequence[Any]) -> Tracked:
        ours = [isinstance(operand, Tracked) and operand._level == self._level for operand in operands]
        values = [operand._current() if own else _frozen(operand) for operand, own in zip(operands, ours, strict=True)]
        parents = [operand._record if own else None for operand, own in zip(operands, ours, strict=True)]
        result, record = as_array(rule(*values)), None
        if any(parents) and kind(result.dtype) in "fc":
            if kind(result.dtype) == "c":
                raise ArgumentTypeError(f"gradients are for real numbers, but {rule.name} gives {result.dtype}")
            record = _Record(next(_order), rule, parents, values, result)
            self._tape.append(record)
        return Tracked(self._level, result, record, self._tape)

    @property
    def layout(self) -> Any:
        return self._current().layout

    @property
    def mesh(self) -> Any:
        return self._value.mesh

    def __bool__(self) -> bool:
        return bool(self._current())

    def __int__(self) -> int:
        return int(self._current())

    def __index__(self) -> int:
        return self._current().__index__()

    def __format__(self, form: str) -> str:
        return format(self._current(), form)

    def _untracked(self) -> Any:
        if self._record:
            self._loses_gradient()
        return self._current()

    def __float__(self) -> float:
        return float(self._untracked())

    def item(self, *index: Any) -> Any:
        return self._untracked().item(*index)

    def gather(self, root: int | None = None) -> Any:
        value = self._untracked()
        return value.gather(root) if isinstance(value, Operand) else value.copy()

    def _loses_gradient(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ArgumentTypeError(
            f"turning {self} into plain numbers would lose its gradient: use NumPy's functions on it, and return "
            "what you want to look at, by mc.value_and_grad or has_aux=True. gather() works on those"
        )

    __array__ = _loses_gradient


def _frozen(operand: Any) -> Any:
    """The operand as it is now, whatever the function writes to it before the backward pass."""
    operand = as_operand(operand)
    if isinstance(operand, Operand):
        return operand._frozen()
    if type(operand) is not np.ndarray:
        return operand.copy() if getattr(operand, "ndim", 0) else operand
    # A loop that uses one matrix at every turn must not keep a copy for each.
    copy = _copies.get(id(operand))
    if copy is None or describe(copy) != describe(operand) or copy.tobytes() != operand.tobytes():
        copy = _copies[id(operand)] = operand.copy()
    return copy


def vjp(fn: Callable[..., Any], *arguments: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """`fn(*arguments)`, and a function from that result's gradient to the arguments' gradients."""
    level = next(levels)
    tape: list[_Record] = []
    leaves, tree = flattened(arguments)
    values = [as_array(leaf) if not isinstance(leaf, Operand) else _frozen(as_array(leaf)) for leaf in leaves]
    sources = [_Record(next(_order)) if kind(value.dtype) == "f" else None for value in values]
    tracked = [Tracked(level, value, source, tape) for value, source in zip(values, sources, strict=True)]
    for argument, leaf in zip(tracked, leaves, strict=True):
        like(argument, as_operand(leaf))
    outputs, output_tree = flattened(fn(*optree.tree_unflatten(tree, tracked)))
    ours = [isinstance(output, Tracked) and output._level == level for output in outputs]
    results = [output._current() if own else output for output, own in zip(outputs, ours, strict=True)]
    ends = [output._record if own else None for output, own in zip(outputs, ours, strict=True)]

    def pull_back(seeds: Any) -> tuple[Any, ...]:
        """`seeds` has one leaf for each of the result's. Those left off at the end count as zero."""
        grads: dict[int, Any] = {}

        def add(record: _Record, grad: Any) -> None:
            grads[record.number] = grads[record.number] + grad if record.number in grads else grad

        for end, result, seed in zip(ends, results, optree.tree_leaves(seeds), strict=False):
            if np.shape(seed) != np.shape(result):
                raise ArgumentValueError(f"a result of shape {np.shape(result)} got a gradient of shape {seed.shape}")
            if end:
                add(end, seed)
        for record in reversed(tape):
            if (grad := grads.pop(record.number, None)) is None:
                continue
            assert record.rule is not None
            for position, parent in enumerate(record.parents):
                if (
                    parent
                    and (part := record.rule.derivative(position, grad, record.result, *record.operands)) is not None
                ):
                    add(parent, astype(as_array(part), record.operands[position].dtype, copy=False))
        found = [
            grads[source.number] if source and source.number in grads else fill(value, 0)
            for value, source in zip(values, sources, strict=True)
        ]
        return optree.tree_unflatten(tree, found)  # type: ignore[return-value]

    return optree.tree_unflatten(output_tree, results), pull_back


def value_and_grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that returns `fn`'s scalar result and its gradient, laid out like the argument or tree it is for.

    With `has_aux`, `fn` returns a pair, of which the second item is only passed on.
    """
    positions = tuple(argnums) if isinstance(argnums, Sequence) else (argnums,)

    @functools.wraps(fn)
    def both(*arguments: Any, **options: Any) -> Any:
        count = len(arguments)
        if not all(-count <= p < count for p in positions) or len({p % count for p in positions}) < len(positions):
            raise ArgumentValueError(f"argnums={argnums} must name distinct arguments out of the {count} given")
        chosen = tuple(arguments[position] for position in positions)
        for leaf in flattened(chosen)[0]:
            if kind(dtype := as_array(leaf).dtype) != "f":
                raise ArgumentTypeError(f"a gradient needs real floating-point arguments, not {dtype}")

        def of_chosen(*tracked: Any) -> Any:
            replaced = {position % count: value for position, value in zip(positions, tracked, strict=True)}
            return fn(*(replaced.get(i, argument) for i, argument in enumerate(arguments)), **options)

        result, pull_back = vjp(of_chosen, *chosen)
        value = result[0] if has_aux else result
        if isinstance(value, tuple | list | dict) or (value := as_array(value)).shape or kind(value.dtype) != "f":
            got = f"{value.dtype} of shape {value.shape}" if hasattr(value, "shape") else type(value).__name__
            raise ArgumentTypeError(f"a gradient needs a function that returns one real scalar, not {got}")
        grads = optree.tree_map(_laid_like, pull_back(np.ones((), value.dtype)), chosen)  # type: ignore[arg-type]
        return result, grads if isinstance(argnums, Sequence) else grads[0]

    return both


def grad(fn: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False) -> Callable[..., Any]:
    """`value_and_grad` without the value. With `has_aux`, it returns the gradient and `fn`'s second item."""
    both = value_and_grad(fn, argnums, has_aux=has_aux)

    @functools.wraps(fn)
    def gradient(*arguments: Any, **options: Any) -> Any:
        result, grads = both(*arguments, **options)
        return (grads, result[1]) if has_aux else grads

    return gradient


def _laid_like(grad: Any, argument: Any) -> Any:
    """A gradient with memory of its own. In a trace, the layout is left for the planner to choose."""
    if isinstance(argument, Operand):
        return argument._holding(grad) if hasattr(argument, "_holding") else grad
    return grad if isinstance(grad, Operand) else grad.copy()
