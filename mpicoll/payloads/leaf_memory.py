"""Where a tree's leaves lie in memory, and what must be copied so that an `out` may overlap them in any way."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from mpicoll import native
from mpicoll.errors import ArgumentValueError
from mpicoll.native.tree_builtins import loaded
from mpicoll.native.tree_layout import NEW_LEAF
from mpicoll.payloads import arrays
from mpicoll.payloads.parcels import LARGE_BYTES, starts_of


class Survey(NamedTuple):
    signature: int  # a hash of the leaves' dtypes, shapes, strides and flags
    bounds: np.ndarray  # for each leaf, its lowest address, and that after its highest


def survey(items: list[Any]) -> Survey | None:
    """None unless all are plain NumPy arrays, and the compiled code has been loaded."""
    bounds = np.empty((len(items), 2), np.int64)
    signature = loaded["survey"](items, bounds) if loaded else 0
    return Survey(signature, bounds) if signature else None


def bounds_of(items: Sequence[Any], found: Survey | None) -> np.ndarray:
    if found:
        return found.bounds
    pairs = [arrays.bounds(item) if hasattr(item, "strides") else (0, 0) for item in items]
    return np.array(pairs, np.int64).reshape(-1, 2)


def endangered(sources: np.ndarray, targets: np.ndarray, alike: np.ndarray) -> list[int]:
    """The sources that some target overlaps, given their bounds. It is safe for a source to be its own target exactly,
    which equal bounds show where the two are `alike`: contiguous, and of one shape.
    """
    begun = np.searchsorted(np.sort(targets[:, 0]), sources[:, 1], "left")
    ended = np.searchsorted(np.sort(targets[:, 1]), sources[:, 0], "right")
    return np.flatnonzero(begun - ended > (alike & (sources == targets).all(axis=1))).tolist()


def require_distinct(names: Sequence[str], targets: np.ndarray, dense: np.ndarray, sources: np.ndarray | None) -> None:
    """Two results cannot share memory, unless they are tied: one array in the output, and one in the input too."""
    order = np.flatnonzero(dense & (targets[:, 1] > targets[:, 0]))
    order = order[np.argsort(targets[order, 0], kind="stable")]
    left, right = order[:-1], order[1:]
    tied = (targets[left] == targets[right]).all(axis=1)
    if sources is not None:
        tied &= (sources[left] == sources[right]).all(axis=1)
        # Views of one buffer, such as the whole and a part, stay views of one another in place.
        tied |= (sources[left] == targets[left]).all(axis=1) & (sources[right] == targets[right]).all(axis=1)
    for pair in np.flatnonzero((targets[right, 0] < targets[left, 1]) & ~tied)[:1]:
        raise ArgumentValueError(f"leaves {names[left[pair]]} and {names[right[pair]]} of out share memory")


class Placement:
    """Leaves at given places in a buffer, which compiled code makes or copies out. A start of -1 is for a new array."""

    def __init__(self, leaves: Sequence[tuple[tuple[int, ...], np.dtype]], starts: Sequence[int]) -> None:
        self._kept = [(np.array(shape, np.intp), dtype) for shape, dtype in leaves]  # which the table points at
        self._table = np.zeros(len(leaves), NEW_LEAF)
        self._table[["type", "dtype", "ndim", "shape", "start", "bytes"]] = [
            (id(np.ndarray), id(dtype), len(shape), native.address_of(shape), start, prod(shape) * dtype.itemsize)
            for (shape, dtype), start in zip(self._kept, starts, strict=True)
        ]

    def views(self, buffer: np.ndarray) -> list[np.ndarray]:
        return loaded["new_leaves"](self._table, buffer)

    def copy_out(self, buffer: np.ndarray, contiguous: list[np.ndarray]) -> None:
        loaded["fill_leaves"](self._table, buffer, contiguous)


def allocator(leaves: Sequence[tuple[tuple[int, ...], np.dtype]]) -> Callable[[], list[np.ndarray]]:
    """Makes new leaves. The small ones share a buffer, which spares many page faults."""
    lengths = [prod(shape) * dtype.itemsize for shape, dtype in leaves]
    *starts, total = starts_of(length if length < LARGE_BYTES else 0 for length in lengths)
    placement = Placement(
        leaves, [at if length < LARGE_BYTES else -1 for at, length in zip(starts, lengths, strict=True)]
    )
    return lambda: placement.views(np.empty(total, np.uint8))
