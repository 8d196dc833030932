"""The text of `plan.explain()`."""

from collections.abc import Sequence

from rich import box, filesize
from rich.console import Console
from rich.table import Column, Table

from mpicoll.planning.costs import Prices, communicates
from mpicoll.planning.space import Action, total
from mpicoll.sharding.graph import Graph, Value
from mpicoll.sharding.layout import Spec

_UNITS = ((1, "s"), (1e-3, "ms"), (1e-6, "us"), (1e-9, "ns"))


def _time(seconds: float) -> str:
    size, unit = next((row for row in _UNITS if seconds >= row[0]), _UNITS[-1])
    return f"{seconds / size:.1f} {unit}" if seconds else ""


def _names(graph: Graph, actions: Sequence[Action]) -> dict[Value, str]:
    paths = zip(graph.inputs, graph.input_tree.paths(), strict=True)
    names = {value: f"arg{path[0]}" + "".join(f"[{key!r}]" for key in path[1:]) for value, path in paths}
    shown = (action.value for action in actions if action.value not in names and action.made.layout)
    return names | {value: f"%{number}" for number, value in enumerate(shown)}


def table(graph: Graph, actions: Sequence[Action], prices: Prices, gap: float) -> str:
    names, cost = _names(graph, actions), total(actions)

    def operand(value: Value, spec: Spec) -> str:
        if value in names:
            return f"{names[value]} {spec}"
        return f"constant {spec}" if spec.ndim else "a number" if value.constant is None else str(value.constant)

    figures = (Column(title, justify="right") for title in ("compute", "communication", "memory"))
    rows = Table("value", "op", "operands", "result", "collectives", *figures, box=box.MARKDOWN, show_edge=False)
    for action in (action for action in actions if action.value in names):
        node, step, value = action.node, action.step, action.value
        collectives = (
            f"{leg.collective} of {names[moved]} over {','.join(leg.axes)}: {filesize.decimal(prices.sent(leg))}"
            for moved, leg in action.legs
            if communicates(leg)
        )
        rows.add_row(
            names[value] + (" (result)" if value in graph.outputs else ""),
            node.rule.name if node else "input" if value.constant is None else "constant",
            "\n".join(map(operand, node.inputs, step.inputs)) if node and step else "",
            str(action.made) + (f"\n-> {action.stored}" if action.stored != action.made else ""),
            "\n".join(collectives),
            _time(action.cost.compute),
            _time(action.cost.communication),
            filesize.decimal(action.cost.memory),
        )
    sent = f"{filesize.decimal(cost.sent)} sent"
    rows.add_row(
        "total", "", "", "", sent, _time(cost.compute), _time(cost.communication), filesize.decimal(cost.memory)
    )
    console = Console(width=10_000, color_system=None, markup=False, emoji=False, highlight=False, force_jupyter=False)
    with console.capture() as captured:
        console.print(rows)
    proof = f"within {gap:.2%} of the best" if gap else "the best"
    summary = (
        f"Plan on {prices.mesh}, {proof} on the machine model: predicted time {_time(cost.time) or '0 s'}, "
        f"peak memory {cost.memory} bytes a device"
    )
    return "\n".join([summary, "", *map(str.rstrip, captured.get().splitlines())])
