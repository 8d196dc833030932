"""All the plans for a graph, as a `Problem`.

There is a choice for each input's layout and for each op's cuts. A value that is used more than once, or returned, has
one more: the layout in which it is *stored* as soon as it is made, so that its uses share one reshard. An op reshards
its operands from there and drops those copies afterwards, and a value is freed after its last use.

Instant 2t is when the t-th op runs, counting from 1, and 2t + 1 is when its result is stored. Inputs are op 0.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from mpicoll.errors import StrategyError
from mpicoll.planning.capture import Capture
from mpicoll.planning.costs import Cost, Prices, piece_bytes
from mpicoll.planning.options import blanks, layouts_of, steps_of
from mpicoll.planning.problem import Picks, Problem
from mpicoll.sharding.graph import Node, Value
from mpicoll.sharding.layout import Layout, Scalar, Spec
from mpicoll.sharding.routes import Leg, route
from mpicoll.sharding.rule import Step


class Held(NamedTuple):
    """A choice, and a value's spec under each of its options."""

    choice: int
    specs: tuple[Spec, ...]


class Action(NamedTuple):
    """One line of a plan: an op, or with no `node` the arrival of an input or a sharded constant."""

    node: Node | None
    step: Step | None
    value: Value
    made: Spec
    stored: Spec
    legs: list[tuple[Value, Leg]]  # in the order in which they run, each with the value that it moves
    frees: list[Value]
    cost: Cost


class Wishes(NamedTuple):
    """What the user has fixed."""

    layouts: Mapping[Value, Layout]  # of inputs and outputs
    carried: Mapping[Value, Value]  # for an output, the input whose layout it must have


class Space:
    """Given `steps`, one for each node, there is nothing left to choose and it only prices them."""

    def __init__(
        self, capture: Capture, prices: Prices, wishes: Wishes, steps: Mapping[Node, Step] | None = None
    ) -> None:
        self.graph = graph = capture.graph
        self._views, self._prices, self._wishes, self._given = capture.views, prices, wishes, steps
        self._in_place = capture.in_place
        self._bases = capture.views | {node.output: node.inputs[0] for node in capture.in_place}
        self._mesh, self._end = prices.mesh, 2 * len(graph.nodes) + 1
        self._results = {*graph.outputs, *graph.written.values()}
        changed = [*graph.written.items(), *((i, graph.outputs[place]) for i, place in capture.replaced.items())]
        self._carried = {new: graph.inputs[i] for i, new in changed if new.spec == graph.inputs[i].spec}
        self._carried |= wishes.carried
        self._uses = Counter(value for node in graph.nodes for _, value in _read(node))
        self._last, self._freed = self._lifetimes()
        self._tables, self._layouts = cache(self._price_moves), cache(layouts_of)
        self._known_steps: dict[tuple[object, ...], list[Step]] = {}
        self._made: dict[Value, Held] = {}
        self._stored: dict[Value, Held] = {}
        self._steps: dict[Node, list[Step]] = {}
        self._charges: list[Callable[[], None]] = []
        self._problem = Problem(self._end + 1)
        self.sources = [*graph.inputs, *capture.constants]
        for value in self.sources:
            self._add_source(value)
        for number, node in enumerate(graph.nodes, 1):
            self._add_node(node, 2 * number)

    def problem(self) -> Problem:
        """Pricing every pair of layouts is most of the work, and ranks that only receive the picks can skip it."""
        while self._charges:
            self._charges.pop()()
        return self._problem

    def _lifetimes(self) -> tuple[dict[Value, int], dict[Value, int]]:
        """The instant of each value's last use, and that at which its memory is free: a view keeps its base alive."""
        nodes = self.graph.nodes
        last = {value: 2 * number for number, node in enumerate(nodes, 1) for value in node.inputs}
        last |= dict.fromkeys(self._results, self._end)
        freed = dict(last)
        for node in reversed(nodes):
            if base := self._bases.get(node.output):
                freed[base] = max(freed[base], freed[node.output])
        return last, freed

    def _choice(self, specs: Sequence[Spec]) -> Held:
        return Held(self._problem.choice(len(specs)), tuple(specs))

    def _add_source(self, value: Value) -> None:
        spec, mesh = value.spec, self._mesh
        is_free = value.constant is None and not isinstance(spec, Scalar) and value not in self._wishes.layouts
        if value in self._wishes.layouts:
            spec = spec.with_layout(self._wishes.layouts[value])
        if spec.layout and spec.layout.mesh != mesh and (mesh.comm is None or spec.layout.mesh.comm is not mesh.comm):
            raise StrategyError(f"the function uses {spec} on {spec.layout.mesh}, whose ranks are not those of {mesh}")
        made = self._made[value] = self._stored[value] = self._choice(self._layouts(spec, mesh) if is_free else [spec])
        if not isinstance(spec, Scalar):
            self._problem.hold((made.choice,), 0, self._end, [piece_bytes(one) for one in made.specs])
        if spec.layout and self._uses[value] > 1 and self._given is None:
            self._store(value, 1, self._choice(self._homes(made)), owns=False)

    def _add_node(self, node: Node, now: int) -> None:
        steps = self._steps[node] = self._steps_for(node)
        value, is_view = node.output, node.output in self._bases
        made = self._made[value] = self._stored[value] = self._choice([step.output for step in steps])
        if any(spec.layout.mesh != self._mesh for spec in made.specs):
            raise StrategyError(f"the function reshards to {made.specs[0].layout}, which is not on {self._mesh}")
        home = self._home_for(node, made)
        if home:
            self._store(value, now + 1, home, owns=not is_view)
        if not is_view:
            last = now + 1 if home else self._freed[value]
            self._problem.hold((made.choice,), now, last, [piece_bytes(spec) for spec in made.specs])
        self._problem.spend((made.choice,), [sum(self._own_seconds(node, step)) for step in steps])
        if any(exchanged := [sum(piece_bytes(leg.target) for leg in step.exchanges) for step in steps]):
            self._problem.hold((made.choice,), now, now, exchanged)
        for position, operand in _read(node):
            if operand in self._stored and self._stored[operand].specs[0].layout:  # a plain array is only sliced
                needed = Held(made.choice, tuple(step.inputs[position] for step in steps))
                last = self._freed[value] if is_view and position == 0 else now
                self._link(self._stored[operand], needed, now, last, may_pad=bool(node.factors.pinned))

    def _steps_for(self, node: Node) -> list[Step]:
        if self._given is not None:
            return [self._given[node]]
        offered = tuple(self._stored[value].specs if value in self._stored else () for value in node.inputs)
        key = node.rule, blanks(node, self._mesh), offered  # layers repeat
        if key not in self._known_steps:
            self._known_steps[key] = steps_of(node, self._mesh, offered)
        return self._known_steps[key]

    def _own_seconds(self, node: Node, step: Step) -> tuple[float, float]:
        compute = self._prices.compute(step, node.factors, node.output in self._views, node in self._in_place)
        return compute, sum(map(self._prices.leg, step.exchanges))

    def _homes(self, made: Held) -> list[Spec]:
        own = dict.fromkeys(spec.finished() if spec.layout.pending else spec for spec in made.specs)
        return list(
            own if self._given else own | dict.fromkeys(self._layouts(made.specs[0].with_layout(None), self._mesh))
        )

    def _home_for(self, node: Node, made: Held) -> Held | None:
        value = node.output
        if value in self._wishes.layouts:
            return self._choice([value.spec.with_layout(self._wishes.layouts[value])])
        if value in self._carried:
            given = self._made[self._carried[value]]
            return given._replace(specs=tuple(spec.finished() for spec in given.specs))
        is_shared, is_pending = self._uses[value] > 1, any(spec.layout.pending for spec in made.specs)
        if (is_pending and (is_shared or value in self._results)) or (is_shared and not node.factors.pinned):
            return self._choice(self._homes(made))
        return None

    def _store(self, value: Value, now: int, home: Held, owns: bool) -> None:
        made, self._stored[value] = self._made[value], home
        self._link(made, home, now, self._freed[value], may_pad=value in self._wishes.layouts, owns=owns)

    def _link(self, source: Held, target: Held, now: int, last: int, may_pad: bool, owns: bool = False) -> None:
        """Charge for the reshard. Its result lives until `last`, and if that is a view then so does what it `owns`."""

        def charge() -> None:
            problem, choices = self._problem, (source.choice, target.choice)
            seconds, kept, passing, pads = self._tables(source.specs, target.specs)
            problem.spend(choices, seconds if may_pad else np.where(pads, np.inf, seconds))
            problem.hold(choices, now, last, kept)
            problem.hold(choices, now, now, passing)
            if owns:
                problem.hold(choices, now + 1, last, (kept == 0) * np.array([[piece_bytes(s)] for s in source.specs]))

        self._charges.append(charge)

    def _price_moves(self, sources: tuple[Spec, ...], targets: tuple[Spec, ...]) -> tuple[np.ndarray, ...]:
        """Each field of `Move`, for every pair."""
        rows, columns = ({spec: i for i, spec in enumerate(dict.fromkeys(specs))} for specs in (sources, targets))
        moves = itertools.starmap(self._prices.move, itertools.product(rows, columns))
        spread = np.ix_([rows[spec] for spec in sources], [columns[spec] for spec in targets])
        return tuple(np.reshape(field, (len(rows), -1))[spread] for field in zip(*moves, strict=True))

    def actions(self, picks: Picks, memory: np.ndarray) -> list[Action]:
        """The plan that `picks` stand for. `memory` is the problem's, for the same picks."""

        def spec_of(held: Held) -> Spec:
            return held.specs[picks[held.choice]]

        def action(node: Node | None, value: Value, now: int) -> Action:
            made, stored = spec_of(self._made[value]), spec_of(self._stored[value])
            step, legs, compute, frees = None, [], 0.0, []
            if node:
                step = self._steps[node][picks[self._made[value].choice]]
                for position, operand in _read(node):
                    source = spec_of(self._stored[operand]) if operand in self._stored else operand.spec
                    legs += [(operand, leg) for leg in route(source, step.inputs[position])]
                legs += [(value, leg) for leg in step.exchanges]
                compute = self._own_seconds(node, step)[0]
                frees = [operand for operand in dict.fromkeys(node.inputs) if self._last[operand] == now]
            legs += [(value, leg) for leg in route(made, stored)]
            seconds = sum((self._prices.leg(leg) for _, leg in legs), 0.0)
            sent = sum(self._prices.sent(leg) for _, leg in legs)
            cost = Cost(compute, seconds, int(max(memory[now : now + 2])), sent)
            return Action(node, step, value, made, stored, legs, frees, cost)

        arrivals = [action(None, value, 0) for value in self.sources]
        return arrivals + [action(node, node.output, 2 * t) for t, node in enumerate(self.graph.nodes, 1)]


def _read(node: Node) -> list[tuple[int, Value]]:
    return [(position, value) for position, value in enumerate(node.inputs) if position not in node.factors.unread]


def total(actions: Sequence[Action]) -> Cost:
    compute, communication, memory, sent = zip(Cost(0.0, 0.0, 0, 0), *(action.cost for action in actions), strict=True)
    return Cost(sum(compute), sum(communication), max(memory), sum(sent))
