"""Works out, from shapes alone, the layouts that running a function would give."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import optree

from mpicoll.errors import ArgumentTypeError
from mpicoll.sharding.gradients import vjp
from mpicoll.sharding.graph import Graph, Value, trace
from mpicoll.sharding.layout import Scalar, Spec
from mpicoll.sharding.rule import Step
from mpicoll.sharding.steps import natural_step


class Propagation(NamedTuple):
    inputs: list[Spec]  # each as the function first needs it
    outputs: list[Spec]
    steps: list[Step]


def propagate(fn: Callable[..., Any], *specs: Any) -> Propagation:
    """The layouts in which `fn` needs its inputs and leaves its outputs. Needs neither data nor MPI."""
    return _through(trace(fn, *specs))


def propagate_grad(fn: Callable[..., Any], specs: Any, out_grad: Any) -> Propagation:
    """As `propagate`, with `out_grad` as the last input, and the gradients of the other inputs as the outputs."""
    specs = tuple(specs) if isinstance(specs, Sequence) else (specs,)

    def backward(inputs: tuple[Any, ...], grads: Any) -> Any:
        result, pull_back = vjp(fn, *inputs)
        return result, pull_back(grads)

    # The result stays in the graph so that the inputs are reported as the forward pass needs them.
    graph = trace(backward, specs, out_grad)
    found = _through(graph)
    return found._replace(outputs=found.outputs[len(graph.outputs) - len(optree.tree_leaves(specs)) :])


def _through(graph: Graph) -> Propagation:
    mesh = next((value.spec.layout.mesh for value in graph.inputs if value.spec.layout), None)
    if mesh is None:
        raise ArgumentTypeError("propagation needs at least one input with a layout, such as mc.Spec(shape, layout)")
    laid = {v: v.spec if v.spec.layout or isinstance(v.spec, Scalar) else v.spec.replicated(mesh) for v in graph.inputs}
    first_needed: dict[Value, Spec] = {}
    steps = []
    for node in graph.nodes:
        step = natural_step(node.rule, tuple(laid.get(value, value.spec) for value in node.inputs))
        for position, (value, spec) in enumerate(zip(node.inputs, step.inputs, strict=True)):
            if position not in node.factors.unread:
                first_needed.setdefault(value, spec)
        laid[node.output] = step.output
        steps.append(step)
    outputs = [laid.get(value, value.spec) for value in graph.outputs]
    return Propagation(
        [first_needed.get(value, laid[value]) for value in graph.inputs],
        [spec if spec.layout else spec.replicated(mesh) for spec in outputs],
        steps,
    )
