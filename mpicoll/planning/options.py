"""The ways to lay out an array and to cut an op on a mesh. They come from the op's rule, and name no op."""

import itertools
from collections.abc import Iterator, Sequence

from mpicoll.errors import StrategyError
from mpicoll.sharding.graph import Node, Value
from mpicoll.sharding.layout import Layout, Scalar, Spec
from mpicoll.sharding.mesh import Axes, Mesh
from mpicoll.sharding.rule import Factor, Factors, Step
from mpicoll.sharding.steps import natural_step, step_under

_MOST_OPTIONS = 1300  # of one op. The work of planning grows with the square of this.


def _cuttings(lengths: Sequence[int], mesh: Mesh, what: str) -> Iterator[tuple[Axes, ...]]:
    """Each mesh axis cuts one of the lengths or none. No cut comes first.

    Two axes can cut one length in either order. With more, orders would swamp the search, so the mesh's is kept.
    """
    axes = [name for name in mesh.names if mesh.sizes[name] > 1]
    cuttable = [place for place, length in enumerate(lengths) if length > 1]
    if (count := (len(cuttable) + 1) ** len(axes)) > _MOST_OPTIONS:
        raise StrategyError(
            f"{what} can be cut in {count} ways on {mesh}, and the planner takes up to {_MOST_OPTIONS}: "
            "use a mesh with fewer, longer axes"
        )
    found = dict.fromkeys(
        tuple(tuple(a for a, at in zip(order, places, strict=True) if at == place) for place in range(len(lengths)))
        for order in (itertools.permutations(axes) if len(axes) == 2 else [axes])
        for places in itertools.product([None, *cuttable], repeat=len(axes))
    )
    # An axis that cuts pieces of length 1 shrinks nothing.
    return (cuts for cuts in found if all(not c or mesh.count(c[:-1]) < n for c, n in zip(cuts, lengths, strict=True)))


def layouts_of(spec: Spec, mesh: Mesh) -> list[Spec]:
    """The array in each even layout with nothing pending."""
    return [spec.with_layout(Layout(mesh, cuts)) for cuts in _cuttings(spec.shape, mesh, repr(spec))]


def _length(node: Node, name: Factor) -> int:
    factors = node.factors
    lengths = [node.inputs[position].spec.shape[dim] for position, dim in factors.places(name)]
    return max(lengths + [n for own, n in zip(factors.output, factors.shape, strict=True) if own == name])


def _blank(value: Value, mesh: Mesh) -> Spec:
    """With no cuts. A 0-d array needs a layout, or it would be taken for a number and never be finished."""
    spec = value.spec
    if isinstance(spec, Scalar) or (spec.layout is None and value.constant is not None):
        return spec
    return spec.with_layout(None) if spec.ndim else spec.replicated(mesh)


def blanks(node: Node, mesh: Mesh) -> tuple[Spec, ...]:
    return tuple(_blank(value, mesh) for value in node.inputs)


def _reading(step: Step, factors: Factors) -> Step:
    """An operand that is not read is given no layout, so that whichever it has will do."""
    inputs = (Spec(s.shape, None, s.dtype) if i in factors.unread else s for i, s in enumerate(step.inputs))
    return step._replace(inputs=tuple(inputs)) if factors.unread else step


def step_of(node: Node, mesh: Mesh, cuts: dict[Factor, Axes]) -> Step:
    return _reading(step_under(node.rule, blanks(node, mesh), mesh, cuts), node.factors)


def steps_of(node: Node, mesh: Mesh, offered: Sequence[Sequence[Spec]]) -> list[Step]:
    """Every even cut of the op, and the steps that take operands as they are `offered`: still pending, or uneven."""
    factors, specs = node.factors, blanks(node, mesh)
    if factors.pinned:
        return [step_of(node, mesh, {})]
    what = f"{node.rule.name} of {', '.join(map(repr, specs))}"
    lengths = [_length(node, name) for name in factors.names]
    cuttings = [dict(zip(factors.names, cuts, strict=True)) for cuts in _cuttings(lengths, mesh, what)]
    steps = dict.fromkeys(step_of(node, mesh, cuts) for cuts in cuttings)
    for pending in _shared_reductions(factors, offered):
        parts = [_pending(spec, mesh, *pending) if i in factors.linear else spec for i, spec in enumerate(specs)]
        free = (cuts for cuts in cuttings if set(pending[0]).isdisjoint(itertools.chain(*cuts.values())))
        steps |= dict.fromkeys(step_under(node.rule, parts, mesh, cuts, keep_pending=True) for cuts in free)
    # Every slice adds uneven cuts, which would pile up along a chain of them.
    most = len(steps) + 2 * len(cuttings)
    for position, choices in enumerate(offered):
        for spec in choices:
            if len(steps) < most and spec.layout and spec.layout.mesh == mesh and any(spec.layout.bounds):
                given = (*specs[:position], spec.finished(), *specs[position + 1 :])
                steps.setdefault(_reading(natural_step(node.rule, given), factors))
    return list(steps)


def _shared_reductions(factors: Factors, offered: Sequence[Sequence[Spec]]) -> list[tuple[Axes, str, int]]:
    """Those that all the operands in which the op is linear may have pending."""
    layouts = [[spec.layout for spec in offered[position] if spec.layout] for position in factors.linear]
    each = [dict.fromkeys((one.pending, one.op, one.divisor) for one in some if one.pending) for some in layouts]
    return [pending for pending in (each[0] if each else ()) if all(pending in others for others in each)]


def _pending(spec: Spec, mesh: Mesh, axes: Axes, op: str, divisor: int) -> Spec:
    return spec.with_layout(Layout(mesh, (None,) * spec.ndim, dict.fromkeys(axes, op), divisor=divisor))
