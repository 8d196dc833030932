"""Strategies: into how many pieces each dimension of an op's inputs is cut, and what that costs."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from mpicoll.algorithms.machine import Machine
from mpicoll.errors import ArgumentTypeError, StrategyError
from mpicoll.planning.capture import Capture
from mpicoll.planning.costs import Cost, Prices, as_machine, piece_shape
from mpicoll.planning.factors import JointFactors
from mpicoll.planning.options import step_of
from mpicoll.planning.space import Action, Space, Wishes, total
from mpicoll.sharding.graph import Value
from mpicoll.sharding.layout import Layout, Shape, Spec
from mpicoll.sharding.mesh import Axes, Mesh

Stage = tuple[int, ...]
_MOST_DEVICES = 1 << 24
_MOST_STRATEGIES = 1_000_000


def _is_count(number: Any) -> bool:
    return isinstance(number, numbers.Integral) and not isinstance(number, bool)


def _as_stage(devices: Any) -> Stage:
    if not _is_count(devices) and not isinstance(devices, Iterable):
        raise ArgumentTypeError(f"devices must be a count or a sequence of device numbers, not {devices!r}")
    stage = tuple(itertools.islice(range(devices) if _is_count(devices) else devices, _MOST_DEVICES + 1))
    if not 0 < len(stage) <= _MOST_DEVICES:
        raise StrategyError(f"there must be from 1 to {_MOST_DEVICES} devices, not {devices!r}")
    if _is_count(devices):
        return stage
    seen: set[int] = set()
    for device in stage:
        if not _is_count(device) or device < 0 or device in seen:
            raise StrategyError(f"devices must be distinct whole numbers from 0 up, but {device!r} is not")
        seen.add(device)
    return tuple(map(int, stage))


def stages(devices: int | Iterable[int], sizes: Iterable[int]) -> list[Stage]:
    """`devices`, divided into consecutive runs of these sizes."""
    if not isinstance(sizes, Iterable):
        raise ArgumentTypeError(f"sizes must be a sequence with the device count of each stage, not {sizes!r}")
    every, sizes = _as_stage(devices), list(sizes)
    for number, size in enumerate(sizes):
        if not _is_count(size) or size < 1:
            raise StrategyError(f"stage {number} must have a whole number of devices, at least 1, not {size!r}")
    if sum(sizes) != len(every):
        raise StrategyError(f"stages of {sizes} take {sum(sizes)} devices, but there are {len(every)}")
    return [every[start:stop] for start, stop in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def _captured(fn: Callable[..., Any], shapes: Any) -> Capture:
    """A bare shape stands for `float32`, or for `int32` in a function that needs integers."""
    if not isinstance(shapes, Sequence) or not all(
        isinstance(x, Sequence) or np.ndim(x) or hasattr(x, "dtype") for x in shapes
    ):
        raise ArgumentTypeError(f"shapes must be a list with a shape, an mc.Spec or an array per input, not {shapes!r}")

    def capture(dtype: str) -> Capture:
        return Capture(fn, [x if hasattr(x, "dtype") else Spec(x, None, dtype) for x in shapes])

    try:
        return capture("float32")
    except (TypeError, IndexError) as error:
        try:
            return capture("int32")
        except (TypeError, IndexError):
            raise error from None


class _Op:
    """What all strategies of one function on one stage share."""

    def __init__(self, fn: Callable[..., Any], shapes: Any, devices: Any, machine: Machine | None) -> None:
        self.stage, self.machine, self.capture = _as_stage(devices), as_machine(machine), _captured(fn, shapes)
        self.graph = self.capture.graph
        self.factors = JointFactors(self.graph, self.capture.copies)
        self.dims = [self.factors.dims(value) for value in self.graph.inputs]

    @cached_property
    def nodes(self) -> list[int]:
        return [device // self.machine.ranks_per_node for device in self.stage]

    def pieces(self, cuts: Any) -> tuple[int, ...]:
        """The count for each factor, from the counts for each dimension of each input."""
        inputs, found = self.graph.inputs, dict[int, tuple[int, str]]()
        if not isinstance(cuts, Sequence | np.ndarray) or not all(map(np.iterable, cuts)):
            raise StrategyError(f"cuts must hold a sequence for each input, such as [(2, 4)], not {cuts!r}")
        cuts = [tuple(own) for own in cuts]
        if len(cuts) != len(inputs):
            missing = f"input {len(cuts)} has none" if len(cuts) < len(inputs) else f"there is no input {len(inputs)}"
            raise StrategyError(f"there are cuts for {len(cuts)} inputs, but shapes for {len(inputs)}: {missing}")
        for position, (value, own) in enumerate(zip(inputs, cuts, strict=True)):
            shape = value.spec.shape
            if len(own) != len(shape):
                missing = (
                    f"dimension {len(own)} has none" if len(own) < len(shape) else f"there is no dimension {len(shape)}"
                )
                raise StrategyError(
                    f"input {position} of shape {shape} has {len(shape)} dimensions, "
                    f"but cuts {own} are for {len(own)}: {missing}"
                )
            for dim, (count, factor) in enumerate(zip(own, self.dims[position], strict=True)):
                place = f"input {position}, dimension {dim}"
                if reason := self._fault(value, dim, count):
                    raise StrategyError(f"{place} cannot be cut into {count!r} pieces: {reason}")
                if factor is not None and (first := found.setdefault(factor, (int(count), place)))[0] != count:
                    raise StrategyError(
                        f"{place} is cut into {count} pieces, but {first[1]} into {first[0]}: the op needs them alike"
                    )
        pieces, devices = tuple(found[factor][0] for factor in range(self.factors.count)), len(self.stage)
        for (_, place), product in zip(
            found.values(), itertools.accumulate((n for n, _ in found.values()), int.__mul__), strict=True
        ):
            if devices % product:
                raise StrategyError(
                    f"{place} is cut too finely: the product of the cuts, {math.prod(pieces)}, "
                    f"does not divide the stage of {devices} devices"
                )
        return pieces

    def _fault(self, value: Value, dim: int, count: Any) -> str:
        if not _is_count(count) or count < 1:
            return "a cut must be a whole number, at least 1"
        if value.spec.shape[dim] % count:
            return f"{count} does not divide its length, {value.spec.shape[dim]}"
        return self.factors.obstacle(value, dim) if count > 1 and self.factors.of(value, dim) is None else ""

    def every(self, fill: bool) -> Iterator[tuple[int, ...]]:
        """Counts that divide their dimensions, and whose product divides the stage."""
        common = [len(self.stage)] * self.factors.count
        for value, dims in zip(self.graph.inputs, self.dims, strict=True):
            for length, factor in zip(value.spec.shape, dims, strict=True):
                if factor is not None:
                    common[factor] = math.gcd(common[factor], length)
        divisors = [[n for n in range(1, length + 1) if length % n == 0] for length in common]

        def extend(pieces: tuple[int, ...], left: int) -> Iterator[tuple[int, ...]]:
            if fill and math.prod(common[len(pieces) :]) % left:
                return
            if len(pieces) == len(common):
                yield pieces
                return
            for count in divisors[len(pieces)]:
                if left % count == 0:
                    yield from extend((*pieces, count), left // count)

        if fill and len(self.stage) > 1:
            yield (1,) * len(common)
        yield from extend((), len(self.stage))


class Strategy:
    """`fn` on inputs of these shapes, with `cuts[i][d]` pieces along dimension d of input i. Needs no MPI.

    `devices` is a count or a stage. A shape may be a Spec or an array, which also gives the dtype.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        shapes: Sequence[Any],
        cuts: Sequence[Sequence[int]],
        devices: int | Iterable[int],
        *,
        machine: Machine | None = None,
    ) -> None:
        self._op = _Op(fn, shapes, devices, machine)
        self._pieces = self._op.pieces(cuts)

    @classmethod
    def _listed(cls, op: _Op, pieces: tuple[int, ...]) -> Strategy:
        strategy = cls.__new__(cls)
        strategy._op, strategy._pieces = op, pieces
        return strategy

    def __repr__(self) -> str:
        return f"Strategy(cuts={self.cuts}, device_matrix={self.device_matrix})"

    @property
    def devices(self) -> Stage:
        return self._op.stage

    @property
    def cuts(self) -> tuple[Shape, ...]:
        return tuple(tuple(1 if factor is None else self._pieces[factor] for factor in dims) for dims in self._op.dims)

    @property
    def device_matrix(self) -> Shape:
        """The cuts of each factor, then how often the work is repeated if they leave devices over."""
        repeats = len(self.devices) // math.prod(self._pieces)
        return self._pieces + (repeats,) * (repeats > 1 or not self._pieces)

    def _tensor_maps(self, values: Sequence[Value]) -> tuple[Shape, ...]:
        last, dims = len(self.device_matrix) - 1, map(self._op.factors.dims, values)
        return tuple(tuple(-1 if factor is None else last - factor for factor in own) for own in dims)

    @property
    def input_tensor_maps(self) -> tuple[Shape, ...]:
        """Each dimension's axis of the device matrix, counted from the right, or -1 if it has none."""
        return self._tensor_maps(self._op.graph.inputs)

    @property
    def output_tensor_maps(self) -> tuple[Shape, ...]:
        return self._tensor_maps(self._op.graph.outputs)

    @property
    def input_slice_shapes(self) -> tuple[Shape, ...]:
        inputs = zip(self._op.graph.inputs, self.cuts, strict=True)
        return tuple(tuple(map(int.__floordiv__, value.spec.shape, cuts)) for value, cuts in inputs)

    @property
    def output_slice_shapes(self) -> tuple[Shape, ...]:
        """Of the largest piece, where an op such as a slice leaves them unequal."""
        return tuple(map(piece_shape, self._outputs))

    @cached_property
    def mesh(self) -> Mesh:
        """The device matrix, with axes `d0`, `d1` and so on. `comm.mesh(**strategy.mesh.sizes)` gives it ranks."""
        return Mesh(**{f"d{axis}": size for axis, size in enumerate(self.device_matrix)})

    def _axes(self, factor: int | None) -> Axes:
        return () if factor is None or self._pieces[factor] == 1 else (self.mesh.names[factor],)

    @property
    def input_layouts(self) -> list[Layout]:
        return [Layout(self.mesh, list(map(self._axes, dims))) for dims in self._op.dims]

    @property
    def output_layouts(self) -> list[Layout]:
        """Once any pending reduction is finished."""
        return [spec.layout for spec in self._outputs]

    @property
    def _outputs(self) -> list[Spec]:
        stored = {action.value: action.stored for action in self._actions}
        return [stored[value] for value in self._op.graph.outputs]

    @cached_property
    def _actions(self) -> list[Action]:
        op, mesh = self._op, self.mesh
        steps = {
            node: step_of(node, mesh, {name: self._axes(op.factors.of(node, name)) for name in node.factors.names})
            for node in op.graph.nodes
        }
        wishes = Wishes(dict(zip(op.graph.inputs, self.input_layouts, strict=True)), {})
        space = Space(op.capture, Prices(mesh, op.machine, op.nodes), wishes, steps)
        picks = (0,) * len(space.problem().sizes)
        return space.actions(picks, space.problem().memory(picks))

    @cached_property
    def cost(self) -> Cost:
        """From inputs that are already cut to finished outputs, which includes completing any reduction."""
        return total(self._actions)


def strategies(
    fn: Callable[..., Any],
    shapes: Sequence[Any],
    devices: int | Iterable[int],
    fill: bool = True,
    *,
    machine: Machine | None = None,
) -> list[Strategy]:
    """Every strategy that `Strategy` accepts. With `fill`, only those that use all the devices or cut nothing."""
    op = _Op(fn, shapes, devices, machine)
    listed = list(itertools.islice(op.every(fill), _MOST_STRATEGIES + 1))
    if len(listed) > _MOST_STRATEGIES:
        raise StrategyError(f"the function has over {_MOST_STRATEGIES} strategies: let mc.plan choose among them")
    return [Strategy._listed(op, pieces) for pieces in listed]
