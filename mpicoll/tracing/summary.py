"""All ranks' events, added up into a table and a verdict."""

import io
from collections import defaultdict
from statistics import median

import numpy as np

from mpicoll.tracing.events import Event

Totals = dict[tuple[str, str], np.ndarray]  # by collective and algorithm: calls, seconds, waiting, bytes sent
_WAITING = 2


def totals_of(events: list[Event]) -> Totals:
    totals: Totals = defaultdict(lambda: np.zeros(4))
    for event in events:
        totals[event.collective, event.algorithm] += 1, event.seconds, event.waiting, sum(event.sent.values())
    return dict(totals)


def summarize(ranks: list[Totals]) -> str:
    from rich import box, filesize
    from rich.console import Console
    from rich.table import Column, Table

    kinds = dict.fromkeys(kind for totals in ranks for kind in totals)
    if not kinds:
        return "No calls were traced."
    rows = {kind: np.mean([totals[kind] for totals in ranks if kind in totals], axis=0) for kind in kinds}
    figures = (Column(name, justify="right") for name in ("calls", "time", "waiting", "sent"))
    table = Table("collective", "algorithm", *figures, box=box.MARKDOWN, show_edge=False)
    for kind, (calls, seconds, waiting, sent) in sorted(rows.items(), key=lambda row: -row[1][1]):
        table.add_row(*kind, f"{calls:.0f}", _ms(seconds), _ms(waiting), filesize.decimal(round(sent)))
    text = io.StringIO()
    Console(file=text, width=200, markup=False, color_system=None, force_jupyter=False).print(table)
    waits = [sum(figures[_WAITING] for figures in totals.values()) for totals in ranks]
    return f"An average rank, of {len(ranks)}:\n{text.getvalue()}{_verdict(waits)}"


def _verdict(waits: list[float]) -> str:
    """The rank that comes late finds the others there, so it is the one that waits least."""
    slowest = waits.index(min(waits))
    others = waits[:slowest] + waits[slowest + 1 :]
    if not others:
        return "The slowest is rank 0, the only one."
    return f"The slowest is rank {slowest}: it waited {_ms(waits[slowest])}, and the others {_ms(median(others))}."


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.3f} ms"
