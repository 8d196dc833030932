"""What an op and a reshard cost on a machine model."""

import math
import operator
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from mpicoll.algorithms.auto import READ_WHOLE_BYTES
from mpicoll.algorithms.machine import Machine
from mpicoll.errors import ArgumentTypeError
from mpicoll.sharding.layout import Shape, Spec
from mpicoll.sharding.mesh import Axes, Mesh, remembered
from mpicoll.sharding.routes import Leg, carrier, route
from mpicoll.sharding.rule import Factors, Step

# What Python spends on a leg beyond the machine's latencies, in seconds. An alltoallv also packs and unpacks.
_A_COLLECTIVE, _AN_ALLTOALLV = 4e-6, 12e-6


class Cost(NamedTuple):
    compute: float  # seconds of arithmetic, and of reading operands and writing results
    communication: float  # seconds
    memory: int  # the most bytes that a device holds at once
    sent: int  # bytes, by all devices together

    @property
    def time(self) -> float:
        """Seconds. Compute and communication do not overlap."""
        return self.compute + self.communication


class Move(NamedTuple):
    """The price of a reshard."""

    seconds: float
    kept: int  # bytes of the buffer that the new piece lies in, or 0 if it is a view of the old one
    passing: int  # bytes of the buffers on the way
    pads: bool  # whether it begins a pending reduction


def as_machine(machine: Machine | None) -> Machine:
    if not isinstance(machine, Machine | None):
        raise ArgumentTypeError(f"machine must be an mc.Machine, not {machine!r}")
    return machine or Machine()


def piece_shape(spec: Spec) -> Shape:
    """Of the largest piece."""
    if spec.layout is None:
        return spec.shape
    return tuple(max(map(abs, map(operator.sub, bounds[1:], bounds))) for bounds in spec.bounds)


@remembered
def piece_bytes(spec: Spec) -> int:
    return math.prod(piece_shape(spec)) * carrier(spec).itemsize


def communicates(leg: Leg) -> bool:
    return leg.collective not in ("slice", "pad")


class Prices:
    """Prices on one mesh. `nodes` has the node of each of its devices. Every price is that of the busiest device."""

    def __init__(self, mesh: Mesh, machine: Machine, nodes: Sequence[int]) -> None:
        self.mesh, self.machine, self._nodes = mesh, machine, np.array(nodes)
        self._sharing = max(Counter(nodes).values())  # devices on one network link
        self.move, self._span = cache(self._move), cache(self._nodes_spanned)

    def compute(self, step: Step, factors: Factors, is_view: bool, in_place: bool) -> float:
        if is_view:
            return 0.0
        specs = [spec for position, spec in enumerate(step.inputs) if position not in factors.unread] + [step.output]
        sizes: list[float] = list(map(piece_bytes, specs))
        if in_place:
            sizes[0], sizes[-1] = 0, sizes[-1] * factors.changed
        operations = max(size / max(carrier(spec).itemsize, 1) for size, spec in zip(sizes, specs, strict=True))
        if factors.operations:
            places = (factors.places(name)[0] for name in factors.names if factors.places(name))
            share = math.prod(piece_shape(step.inputs[i])[dim] / step.inputs[i].shape[dim] for i, dim in places)
            operations = factors.operations * share
        # The machine's rate is for float32. Wider numbers fill vectors sooner, and complex ones need more products.
        weight = max(step.output.dtype.itemsize / 4, 1) * (2 if step.output.dtype.kind == "c" else 1)
        return self.machine.compute_seconds(operations * weight, sum(sizes))

    def _move(self, source: Spec, target: Spec) -> Move:
        legs = [leg for leg in route(source, target) if leg.collective != "slice"]
        *passing, kept = [0, *(piece_bytes(leg.target) for leg in legs)]
        pads = any(leg.collective == "pad" for leg in legs)
        return Move(sum(map(self.leg, legs), 0.0), kept, sum(passing), pads)

    def _nodes_spanned(self, mesh: Mesh, axes: Axes) -> int:
        """The most nodes that one copy of a collective spans."""
        groups = mesh.index(name for name in mesh.names if name not in axes)
        return int(np.bincount(np.unique([groups, self._nodes], axis=1)[0]).max())

    def leg(self, leg: Leg) -> float:
        """Seconds, as `auto` runs it: within each node, and then each node's share once over the network."""
        machine, ranks = self.machine, leg.ranks
        old, new = piece_bytes(leg.source), piece_bytes(leg.target)
        if not communicates(leg) or ranks == 1:
            return 0.0 if leg.collective == "slice" else machine.compute_seconds(0, new)
        nodes, received = self._span(leg.source.layout.mesh, leg.axes), leg.received
        local, busiest, steps = ranks / nodes, int(received.max()), math.ceil(math.log2(nodes))
        if leg.collective == "alltoallv":
            # Senders give in proportion to what they hold, and every byte for another node crosses by itself.
            held = leg.source.piece_sizes
            busiest = max(busiest, received.sum() * (held.max() / max(held.sum(), 1)))
            within, across = (local - 1) / (ranks - 1), (ranks - local) / (ranks - 1)
            own = _AN_ALLTOALLV + machine.compute_seconds(0, 2 * (busiest + new))
        else:
            within, across = (ranks - nodes) / (ranks - 1), (nodes - 1) / (ranks - 1)
            own = _A_COLLECTIVE + machine.compute_seconds(0, old + new)
        # The ranks first agree, and then move the data.
        node = machine.node.seconds(2 * (local > 1), busiest * within)
        return own + node + machine.network.seconds(2 * steps, busiest * across * self._sharing)

    def sent(self, leg: Leg) -> int:
        """Bytes, by all devices together."""
        if leg.collective != "allreduce":
            return int(leg.received.sum())
        each, others = leg.target.piece_sizes * carrier(leg.source).itemsize, leg.ranks - 1
        # On a node, a small piece is read whole by every other rank. Otherwise it is scattered and gathered.
        whole = (each * others <= READ_WHOLE_BYTES) & (self._span(leg.source.layout.mesh, leg.axes) == 1)
        return others * (int(each[whole].sum()) + 2 * int(each[~whole].sum()) // leg.ranks)
