"""`mc.plan`: chooses every layout of a NumPy function."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import optree

from mpicoll.algorithms.machine import Machine
from mpicoll.errors import ArgumentTypeError, ArgumentValueError, StrategyError
from mpicoll.planning.capture import Capture
from mpicoll.planning.costs import Cost, Prices, as_machine, communicates
from mpicoll.planning.space import Action, Space, Wishes, total
from mpicoll.sharding.agreement import Agreement
from mpicoll.sharding.graph import Graph, Value
from mpicoll.sharding.layout import Layout, Scalar, Spec
from mpicoll.sharding.mesh import Axes, Mesh
from mpicoll.sharding.ops.shapes import pin

if TYPE_CHECKING:
    from mpicoll.planning.replay import Replay


class Collective(NamedTuple):
    """One that a plan inserts. It runs among the ranks that differ only along `axes`."""

    name: str
    axes: Axes
    source: Spec
    target: Spec
    seconds: float
    sent: int  # bytes, by all devices together


class Plan:
    """What `mc.plan` returns. Calling it is collective, and runs the function's ops in the chosen layouts."""

    def __init__(self, capture: Capture, prices: Prices, actions: list[Action], gap: float, name: str) -> None:
        self.mesh, self.machine = prices.mesh, prices.machine
        self.cost: Cost = total(actions)
        self.gap = gap  # the fraction of the time that a better plan might save: 0 if this one is proven the best
        self._capture, self._prices, self._actions, self._name = capture, prices, actions, name

    def __repr__(self) -> str:
        ops = len(self._capture.graph.nodes)
        return f"<mpicoll plan of {ops} ops on {self.mesh}: {self.cost.time:.3g} s, {self.cost.memory} bytes a device>"

    @property
    def input_layouts(self) -> list[Any]:
        """For each argument, the `Layout` in which it needs no reshard, or a tree of them."""
        graph, made = self._capture.graph, {action.value: action.made.layout for action in self._actions}
        return list(graph.input_tree.unflatten(made[value] or Layout(self.mesh, ()) for value in graph.inputs))

    @property
    def output_layouts(self) -> list[Any]:
        """For each result, its `Layout` or a tree of them. Only a plain tuple counts as several results."""
        graph, stored = self._capture.graph, {action.value: action.stored.layout for action in self._actions}
        return _results(graph, [stored[value] for value in graph.outputs])

    @property
    def collectives(self) -> list[Collective]:
        """In the order in which they run."""
        legs = (leg for action in self._actions for _, leg in action.legs if communicates(leg))
        price, sent = self._prices.leg, self._prices.sent
        return [Collective(leg.collective, leg.axes, leg.source, leg.target, price(leg), sent(leg)) for leg in legs]

    def explain(self) -> str:
        """A table of each op's layouts, the collectives inserted, and the predicted time and memory."""
        from mpicoll.planning.table import table

        return table(self._capture.graph, self._actions, self._prices, self.gap)

    @cached_property
    def _replay(self) -> Replay:
        from mpicoll.planning.replay import Replay

        return Replay(self._capture, self._actions, self.mesh, self._name)

    def shard(self, *arguments: Any) -> tuple[Any, ...]:
        """Collective. Copies of the arguments in `input_layouts`."""
        return self._replay.shard(arguments)

    def __call__(self, *arguments: Any) -> Any:
        return self._replay.run(arguments)


def plan(
    fn: Callable[..., Any],
    *examples: Any,
    mesh: Mesh,
    memory_limit: float | None = None,
    machine: Machine | None = None,
    input_layouts: Sequence[Any] | None = None,
    output_layouts: Sequence[Any] | None = None,
    carry: Mapping[int, int] | None = None,
) -> Plan:
    """The fastest way to run `fn` on `mesh` within `memory_limit` bytes a device. Collective if the mesh has ranks.

    Examples are arrays, Specs, numbers or trees of them, and only their shapes and dtypes count. `input_layouts` and
    `output_layouts` fix some layouts, with None for the rest. `carry={0: 1}` says that result 0 will be argument 1 of
    the next call, so the two get the same layouts.
    """
    if not isinstance(mesh, Mesh):
        raise ArgumentTypeError(f"plan needs a mesh, such as comm.mesh(x=4) or mc.Mesh(x=32), not {mesh!r}")
    comm, found = mesh.comm, None
    with _together(mesh) as call:
        limit, capture = _as_limit(memory_limit), Capture(fn, examples)
        prices = Prices(mesh, as_machine(machine), _nodes(mesh, machine))
        wishes = _wishes(capture.graph, mesh, input_layouts, output_layouts, carry)
        space = Space(capture, prices, wishes)
        call.about = (
            f"{len(capture.graph.nodes)} ops and constants with checksum {capture.fingerprint()} on "
            f"{[value.spec for value in capture.graph.inputs]}, {mesh}, memory_limit={limit}, machine={machine}"
        )
        if wishes.layouts or wishes.carried:
            call.about += f", input_layouts={input_layouts}, output_layouts={output_layouts}, carry={carry}"
    # One rank solves for all, so neither ties nor the solver's time limit can set them apart.
    with comm.guard() if comm else nullcontext():
        if comm is None or comm.rank == 0:
            from mpicoll.planning.search import solve

            solution = solve(space.problem(), limit)
            found = solution.picks, solution.gap, space.problem().memory(solution.picks)
        picks, gap, memory = comm.broadcast([found] if found else None)[0] if comm else found  # type: ignore[misc]
    if (peak := int(memory.max())) > limit:
        doubt = ", as far as the search could tell before it was cut short" if gap else ""
        raise StrategyError(
            f"no plan fits memory_limit: the least memory that would is {peak} bytes a device{doubt}",
            least_memory=peak,
        )
    return Plan(capture, prices, space.actions(picks, memory), float(gap), f"{call.about} {picks}")


def _together(mesh: Mesh) -> AbstractContextManager[Any]:
    return Agreement(mesh.comm, "plan") if mesh.comm else nullcontext(SimpleNamespace())


def _nodes(mesh: Mesh, machine: Machine | None) -> list[int]:
    """A running job knows where its ranks are, unless the user describes another machine."""
    if mesh.comm and (machine is None or machine.ranks_per_node == mesh.comm._group.topology.most):
        return mesh.comm._group.topology.node_of
    return [device // as_machine(machine).ranks_per_node for device in range(mesh.size)]


def _as_limit(limit: Any) -> float:
    if limit is None:
        return math.inf
    if isinstance(limit, bool) or not isinstance(limit, numbers.Real):
        raise ArgumentTypeError(f"memory_limit is a number of bytes, not {limit!r}")
    if not float(limit) >= 0:
        raise ArgumentValueError(f"memory_limit must be 0 or more bytes, not {limit!r}")
    return math.inf if limit == math.inf else int(float(limit))


def _results(graph: Graph, leaves: Sequence[Any]) -> list[Any]:
    tree = graph.result(leaves)
    return list(tree) if type(tree) is tuple else [tree]


def _wishes(graph: Graph, mesh: Mesh, inputs: Any, outputs: Any, carry: Any) -> Wishes:
    arguments, results = graph.input_tree.unflatten(graph.inputs), _results(graph, graph.outputs)
    layouts = _fixed("input_layouts", inputs, arguments, mesh) | _fixed("output_layouts", outputs, results, mesh)
    if not isinstance(carry, Mapping | None):
        raise ArgumentTypeError(f"carry maps a result's position to an argument's, as in {{0: 0}}, not {carry!r}")
    carried: dict[Value, Value] = {}
    for result, argument in (carry or {}).items():
        if result not in range(len(results)) or argument not in range(len(arguments)):
            raise ArgumentValueError(
                f"carry={carry} does not fit {len(results)} results and {len(arguments)} arguments"
            )
        (new, new_tree), (old, old_tree) = map(optree.tree_flatten, (results[result], arguments[argument]))
        specs = [[Spec(value.spec.shape, None, value.spec.dtype) for value in values] for values in (new, old)]
        if new_tree != old_tree or specs[0] != specs[1]:
            raise ArgumentValueError(
                f"carry: result {result} is {new_tree.unflatten(specs[0])}, "
                f"but argument {argument} is {old_tree.unflatten(specs[1])}"
            )
        carried |= {value: source for value, source in zip(new, old, strict=True) if value.spec.ndim}
    if not layouts.keys().isdisjoint(carried):
        raise ArgumentValueError("a result that is carried takes its argument's layout: fix that in input_layouts")
    return Wishes(layouts, carried)


def _fixed(option: str, given: Any, trees: Sequence[Any], mesh: Mesh) -> dict[Value, Layout]:
    if given is None:
        return {}
    if not isinstance(given, list | tuple) or len(given) != len(trees):
        raise ArgumentValueError(
            f"{option} must be a list of {len(trees)} layouts, trees of them or None, not {given!r}"
        )
    fixed = {}
    for position, (tree, wish) in enumerate(zip(trees, given, strict=True)):
        values, structure = optree.tree_flatten(tree)
        try:
            for value, spec in zip(values, structure.flatten_up_to(wish), strict=True) if wish is not None else ():
                if spec is not None and not isinstance(value.spec, Scalar):
                    fixed[value] = value.spec.with_layout(pin(spec).on(mesh)).layout
                    if fixed[value].mesh != mesh:
                        raise ValueError(f"{spec} is not on {mesh}")
        except ValueError as error:
            raise ArgumentValueError(f"{option}[{position}]: {error}") from None
    return fixed
