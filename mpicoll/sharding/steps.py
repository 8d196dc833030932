"""Settles one op's layouts: from cuts that the caller names, or from those that the inputs have."""

import itertools
from collections.abc import Mapping, Sequence
from functools import partial

from mpicoll.errors import ArgumentValueError
from mpicoll.sharding.layout import Bounds, Layout, Spec, even_bounds
from mpicoll.sharding.mesh import Axes, Mesh, remembered
from mpicoll.sharding.routes import reshard_bytes, working_dtype
from mpicoll.sharding.rule import ANY_OP, Cut, Factor, Factors, Rule, Step

_Choice = tuple[Axes, Bounds | None]
_WHOLE: _Choice = (), None


def step_under(
    rule: Rule, inputs: Sequence[Spec], mesh: Mesh, cuts: Mapping[Factor, Axes], keep_pending: bool = False
) -> Step:
    """The op with each factor cut evenly by these mesh axes.

    With `keep_pending`, a reduction that the inputs have pending stays so if the op is linear in it.
    """
    choices: dict[Factor, _Choice] = {name: (axes, None) for name, axes in cuts.items()}
    return _build(rule, rule.factors(*inputs), inputs, mesh, choices, keep_pending)


@remembered
def natural_step(rule: Rule, inputs: tuple[Spec, ...]) -> Step:
    """Keeps the inputs' cuts wherever the op allows, invents none, and settles a conflict by the fewest bytes."""
    factors, meshes = rule.factors(*inputs), list(dict.fromkeys(spec.layout.mesh for spec in inputs if spec.layout))
    if len(meshes) > 1:
        raise ArgumentValueError(
            f"the operands of {rule.name} are on different meshes, {meshes[0]} and {meshes[1]}: "
            "reshard one to a Layout on the other's mesh"
        )
    if not meshes:
        return Step(rule, inputs, Spec(factors.shape, None, factors.dtype))
    offers = [_offers(rule, factors, inputs, name) for name in factors.names]
    steps = [
        _build(rule, factors, inputs, meshes[0], dict(zip(factors.names, choices, strict=True)), keep_pending=True)
        for choices in _fullest(offers)
    ]
    return steps[0] if len(steps) == 1 else min(steps, key=partial(_cost, inputs))


def _offers(rule: Rule, factors: Factors, inputs: Sequence[Spec], name: Factor) -> list[_Choice]:
    """The cuts that the inputs have along one factor, then their outer parts, then no cut."""
    places = factors.places(name)
    offers: list[_Choice] = []
    for position, dim in places:
        spec = inputs[position]
        if spec.layout is None:
            continue
        axes, bounds = spec.layout.axes[dim], spec.bounds[dim]
        if rule.overwrites and position == 0:
            return [(axes, bounds)]
        leads = name not in factors.recut or position == places[0][0]
        for keep in range(len(axes), 0, -1):
            offers.append((axes[:keep], bounds[:: spec.layout.mesh.count(axes[keep:])] if leads else None))
    return list(dict.fromkeys([*offers, _WHOLE]))


def _fullest(offers: Sequence[Sequence[_Choice]]) -> list[tuple[_Choice, ...]]:
    """The ways to take one offer for each factor that use no mesh axis twice, and give up no cut needlessly."""
    ways: list[tuple[tuple[_Choice, ...], frozenset[str]]] = [((), frozenset())]
    for choices in offers:
        ways = [((*way, c), used | set(c[0])) for way, used in ways for c in choices if used.isdisjoint(c[0])]

    def could_grow(way: tuple[_Choice, ...], used: frozenset[str]) -> bool:
        return any(
            len(longer) > len(axes) and longer[: len(axes)] == axes and used.isdisjoint(longer[len(axes) :])
            for (axes, _), choices in zip(way, offers, strict=True)
            for longer, _ in choices
        )

    return [way for way, used in ways if not could_grow(way, used)]


def _cost(inputs: Sequence[Spec], step: Step) -> tuple[int, int, list[bool]]:
    """Bytes moved, with those that finishing the result will move. Ties go to balance, then to the earlier input."""
    moved = [reshard_bytes(old, new) for old, new in zip(inputs, step.inputs, strict=True)]
    later = reshard_bytes(step.output, step.output.finished())
    return sum(moved) + later, int(step.output.piece_sizes.max()), [bool(size) for size in moved]


def _build(
    rule: Rule,
    factors: Factors,
    inputs: Sequence[Spec],
    mesh: Mesh,
    choices: Mapping[Factor, _Choice],
    keep_pending: bool,
) -> Step:
    if factors.pinned:
        pinned = inputs[0].with_layout(factors.pinned(mesh))
        return Step(rule, (pinned,), pinned)
    cuts = [[_WHOLE] * len(dims) for dims in (*factors.inputs, factors.output)]
    for name, (axes, bounds) in choices.items():
        if not axes:
            continue
        places = factors.places(name)
        each: Sequence[Bounds | None] = [bounds] * len(places)
        if name in factors.recut:
            even = partial(even_bounds, mesh=mesh, axes=axes)
            given = [
                inputs[i].bounds[d]
                if inputs[i].layout and inputs[i].layout.axes[d] == axes
                else even(inputs[i].shape[d])
                for i, d in places
            ]
            each, bounds = factors.recut[name](Cut(bounds or even(given[0][-1]), given, even))
        for (position, dim), own in zip(places, each, strict=True):
            cuts[position][dim] = axes, own
        if name in factors.output:
            cuts[-1][factors.output.index(name)] = axes, bounds

    def layout(position: int, pending: Mapping[str, str], divisor: int) -> Layout:
        axes, bounds = ([cut[part] for cut in cuts[position]] for part in (0, 1))
        return Layout(mesh, axes, pending, bounds=bounds, divisor=divisor)  # type: ignore[arg-type]

    reducing = {
        axis: factors.reduce for name in factors.reduced if factors.reduce for axis in choices.get(name, _WHOLE)[0]
    }
    cutting = set(itertools.chain(*(axes for axes, _ in choices.values())))
    passing = _passing(factors, inputs, cutting) if keep_pending else None
    passed, divisor = (passing.partial, passing.divisor) if passing else ({}, 1)
    needed = tuple(
        spec
        if position in factors.unread or (spec.layout is None and not spec.ndim)
        else spec.with_layout(layout(position, passed if position in factors.linear else {}, divisor))
        for position, spec in enumerate(inputs)
    )
    return Step(
        rule, needed, Spec(factors.shape, layout(-1, reducing | passed, divisor * factors.divisor), factors.dtype)
    )


def _passing(factors: Factors, inputs: Sequence[Spec], cutting: set[str]) -> Layout | None:
    """The layout whose pending reduction the op lets through, if there is one and finishing it later is no dearer."""
    specs = [inputs[position] for position in factors.linear]
    if not specs or not all(spec.layout and spec.layout.pending and spec.dtype == factors.dtype for spec in specs):
        return None
    first = specs[0].layout
    allowed = (
        len({(spec.layout.pending, spec.layout.op, spec.layout.divisor) for spec in specs}) == 1
        and factors.linear_in in (ANY_OP, first.op)
        and cutting.isdisjoint(first.pending)
        and working_dtype(factors.dtype) == factors.dtype  # or the op would skip a rounding that NumPy makes
        and Spec(factors.shape).size <= sum(spec.size for spec in specs)
    )
    return first if allowed else None
