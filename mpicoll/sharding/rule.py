"""What an array op must say about itself. Everything else in sharding and planning knows no op by name."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from mpicoll.errors import ArgumentTypeError
from mpicoll.payloads.devices import on_gpu
from mpicoll.sharding.layout import Bounds, Box, Layout, Scalar, Shape, Spec, box_shape
from mpicoll.sharding.mesh import remembered
from mpicoll.sharding.routes import Leg, carrier
from mpicoll.sharding.strides import Strides, iterated, strides_of, with_order

Factor = Hashable
Dims = tuple[Factor | None, ...]
RULES: list[type[Rule]] = []
FUNCTIONS: dict[Any, Callable[..., Any]] = {}  # NumPy's functions, written in terms of rules
ANY_OP = "any op"


class Cut(NamedTuple):
    """How a factor has been cut, for a rule whose operands have different lengths along it."""

    bounds: Bounds  # along the first operand that has the factor
    given: Sequence[Bounds]  # along each operand that has it: the bounds that it came with, or else even ones
    even: Callable[[int], Bounds]  # the default bounds for any length


@dataclass(frozen=True)
class Factors:
    """An op on given shapes, as `np.einsum` would write it: dimensions that share a factor are cut alike.

    A factor that the output has is free. One that it lacks is reduced, and cutting it leaves `reduce` pending, or
    nothing if that is "" because the kernel finishes it. None marks a dimension that cannot be cut.
    `order` lists the factors, by default as the output and then the inputs do.
    """

    inputs: Sequence[Dims]
    output: Dims
    shape: Shape
    dtype: np.dtype
    reduce: str = "sum"
    divisor: int = 1
    linear: tuple[int, ...] = ()  # inputs whose pending reduction, if they all have the same one, may stay pending
    linear_in: str = "sum"  # which reduction that may be, or ANY_OP
    unread: tuple[int, ...] = ()  # inputs that only lend their cuts, and are never moved
    # For a factor whose length differs among the operands: the bounds of each input that has it, and of the output.
    recut: Mapping[Any, Callable[[Cut], tuple[Sequence[Bounds], Bounds]]] = field(default_factory=dict)
    pinned: Callable[[Any], Layout] | None = None  # gives, from the mesh, the only layout allowed
    order: tuple[Factor, ...] = ()
    operations: int = 0  # arithmetic operations, if more than one for each element of the largest operand
    changed: float = 1  # the fraction of its first input that an `Overwrite` writes

    @cached_property
    def names(self) -> tuple[Factor, ...]:
        everywhere = (name for dims in (self.order, self.output, *self.inputs) for name in dims)
        return tuple(name for name in dict.fromkeys(everywhere) if name is not None)

    @cached_property
    def reduced(self) -> tuple[Factor, ...]:
        return tuple(name for name in self.names if name not in self.output)

    def places(self, name: Factor) -> list[tuple[int, int]]:
        """The input and the dimension, for each input that has this factor."""
        return [(position, dims.index(name)) for position, dims in enumerate(self.inputs) if name in dims]


class Step(NamedTuple):
    """An op with its layouts settled: what each input must be, and what the output then is."""

    rule: Rule
    inputs: tuple[Spec, ...]
    output: Spec

    @property
    def exchanges(self) -> Sequence[Leg]:
        """The collectives that the op makes itself, beyond resharding its inputs."""
        return self.rule.exchanges(self)


class Place:
    """Where one rank's pieces lie, for a kernel to read."""

    def __init__(self, step: Step, rank: int) -> None:
        self.step, self.rank = step, rank
        self.inputs: list[Box] = [spec.box(rank) for spec in step.inputs]
        self.output: Box = step.output.box(rank)
        self.shape, self.dtype = box_shape(self.output), carrier(step.output)
        self.pending = bool(step.output.layout and step.output.layout.pending)


class Rule:
    """An op with its parameters. Subclasses are frozen dataclasses, and calling an instance applies it to arrays."""

    overwrites: ClassVar[bool] = False  # whether the result is the first input with parts changed, in its layout
    strided: ClassVar[bool] = False  # whether NumPy does it by changing strides alone
    follows_strides: ClassVar[bool] = False  # whether NumPy lays the result out like the operands, and not in C order

    def __init_subclass__(cls) -> None:
        if "factors" in vars(cls):
            RULES.append(cls)

    @property
    def name(self) -> str:
        return "".join(f"_{c.lower()}" if c.isupper() else c for c in type(self).__name__).lstrip("_")

    def factors(self, *inputs: Any) -> Factors:
        """From the inputs' Specs, of which it reads only the shapes and dtypes. Raises what NumPy would raise."""
        raise NotImplementedError

    def kernel(self, place: Place, *pieces: Any) -> Any:
        """One rank's piece of the result. Unless the op is a view, it shares no memory with an input."""
        raise NotImplementedError

    def derivative(self, position: int, grad: Any, result: Any, *inputs: Any) -> Any:
        """The gradient of one input, from the result's gradient, in terms of other ops. None stands for zero."""
        raise ArgumentTypeError(f"{self.name} has no derivative")

    def exchanges(self, step: Step) -> Sequence[Leg]:
        return ()

    def memory_order(self, iterated: list[int]) -> list[int]:
        """With `follows_strides`: the result's dimensions, the outermost first, from the operands' order."""
        return iterated

    def values_check(self, *inputs: Any) -> Callable[..., None] | None:
        """If some values make the kernel raise, a function of the whole operands that raises on every rank."""
        return None

    def aliases(self, piece: Any) -> bool:
        """Whether the kernel is sure to return a view of this piece."""
        return self.strided

    def write_back(self, base: Any, view: Any) -> None:
        """For an op of which NumPy returns a view: carry a change of the view to its base."""
        raise NotImplementedError

    def laid_out(self, result: Any, operands: Sequence[Any]) -> Any:
        """Records the order in which NumPy would have the result's dimensions in memory."""
        if result.ndim < 2:
            return result
        return with_order(
            result, _result_order(self, tuple((describe(x), strides_of(x)) for x in map(as_operand, operands)))
        )

    def __call__(self, *operands: Any) -> Any:
        leader, permuted = None, False
        for operand in operands:
            if isinstance(operand, Operand):
                permuted = permuted or operand._permuted
                if leader is None or operand._level > leader._level:
                    leader = operand
            elif type(operand) is np.ndarray and operand.ndim > 1:
                permuted = permuted or not operand.flags.c_contiguous
        if leader is not None:
            result = leader._apply(self, operands)
            return self.laid_out(result, operands) if permuted and self.follows_strides else result
        operands = tuple(map(as_operand, operands))
        specs = tuple(map(describe, operands))
        factors = self.factors(*specs)
        return self.kernel(Place(Step(self, specs, Spec(factors.shape, None, factors.dtype)), 0), *operands)


@remembered
def _result_order(rule: Rule, given: tuple[tuple[Spec, Strides], ...]) -> list[int]:
    factors = rule.factors(*(spec for spec, _ in given))
    operands = [(names, spec.shape, strides) for names, (spec, strides) in zip(factors.inputs, given, strict=True)]
    kept = [object() if name is None else name for name in factors.output]
    lengths = dict(zip(kept, factors.shape, strict=True))
    for name in factors.reduced:
        lengths[name] = max(given[position][0].shape[dim] for position, dim in factors.places(name))
    return rule.memory_order([kept.index(name) for name in iterated(lengths, operands) if name in kept])


class Overwrite(Rule):
    """An op that changes parts of its first input. `write` runs it in place, and `kernel` on a copy."""

    overwrites = True

    def write(self, place: Place, target: Any, *pieces: Any) -> None:
        raise NotImplementedError

    def kernel(self, place: Place, *pieces: Any) -> Any:
        target = pieces[0].copy()
        self.write(place, target, *pieces[1:])
        return target


class Operand:
    """An array that decides what applying a rule means. Among mixed operands, the highest `_level` decides."""

    __slots__ = ()
    _level: int
    _spec: Spec
    _strides: Strides = None  # see `mpicoll.sharding.strides`
    _permuted = False
    _is_array = False  # if 0-d: whether NumPy would have an array, which `+=` changes, and not a scalar

    if TYPE_CHECKING:  # the rest of NumPy's interface comes from `base.ArrayBase`, which is built from the rules

        def __getattr__(self, name: str) -> Any: ...

    def _apply(self, rule: Rule, operands: Sequence[Any]) -> Any:
        raise NotImplementedError


def implements(*functions: Any) -> Callable[[Any], Any]:
    def register(implementation: Any) -> Any:
        FUNCTIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


_NUMBERS: tuple[Any, ...] = (bool, int, float, complex, *(np.dtype(code).type for code in "?bhilqBHILQefdgFDG"))
_SCALARS = {number: (Scalar(number(1), False), Scalar(number(1), True)) for number in _NUMBERS}
_NEGATIVE = Scalar(-1, False), Scalar(-1, True)  # so that a negative power of integers is refused on every rank


def as_operand(x: Any) -> Any:
    """A number or an array as it is, and anything else as a NumPy array."""
    if isinstance(x, Operand) or type(x) in _SCALARS or type(x) is np.ndarray or on_gpu(x):
        return x
    if isinstance(x, np.ma.MaskedArray):
        raise ArgumentTypeError("sharded arrays have no masks: shard the data and the mask as two arrays")
    return np.asarray(x)


def as_array(x: Any) -> Any:
    """A number, traced or not, gets a dtype of its own and no longer adapts to the other operands'."""
    if isinstance(x, Operand):
        return x.astype(x.dtype) if type(x._spec) is Scalar else x
    x = as_operand(x)
    return np.asarray(x) if type(x) in _SCALARS else x


def describe(operand: Any) -> Spec:
    if isinstance(operand, Operand):
        return operand._spec
    if scalars := _SCALARS.get(type(operand)):
        size = abs(operand) if type(operand) in (int, float) else math.hypot(operand.real, operand.imag)
        return (_NEGATIVE if type(operand) is int and operand < 0 else scalars)[1e-15 < size < 1e15]
    return _plain_spec(operand.shape, None, operand.dtype)


_plain_spec = lru_cache(maxsize=1024)(Spec)


def sample(spec: Spec) -> Any:
    """A small operand of the same type, on which NumPy shows what dtype it would return."""
    return spec.example if isinstance(spec, Scalar) else np.ones(min(spec.size, 1), spec.dtype)


def ghost(x: Any) -> np.ndarray:
    """An array of the same shape that takes no memory, on which NumPy shows what shape it would return."""
    return np.empty(x.shape, _NOTHING)


_NOTHING = np.dtype([])
