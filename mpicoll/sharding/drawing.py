"""Draws a layout as a grid of who holds what."""

import io
import itertools

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from mpicoll.errors import name_ranks
from mpicoll.sharding.layout import Spec

_MOST_SHOWN = 32


def draw(spec: Spec) -> str:
    mesh, axes = spec.layout.mesh, spec.layout.axes
    labels = [[f"{start}:{stop}" for start, stop in itertools.pairwise(bounds)] for bounds in spec.bounds]
    across = min(spec.ndim, max(spec.ndim - 1, 1))
    rows, columns = (
        [", ".join(parts) for parts in itertools.islice(itertools.product(*group), _MOST_SHOWN + 1)]
        for group in (labels[:across], labels[across:])
    )
    row_of, column_of = (mesh.index(itertools.chain(*group)) for group in (axes[:across], axes[across:]))
    table = Table("", *columns[:_MOST_SHOWN], *["..."] * (len(columns) > _MOST_SHOWN), box=box.ASCII2, show_lines=True)
    for row, label in enumerate(rows[:_MOST_SHOWN]):
        holders = (np.flatnonzero((row_of == row) & (column_of == column)) for column in range(len(columns)))
        table.add_row(label, *[name_ranks(ranks.tolist()) for ranks in holders][:_MOST_SHOWN])
    if len(rows) > _MOST_SHOWN:
        table.add_row("...")
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None, force_jupyter=False).print(table)
    return f"{spec} on {mesh}\n{text.getvalue().rstrip()}"
