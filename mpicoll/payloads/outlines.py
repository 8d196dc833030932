"""The structure of a tree, with its leaves named and in an order that all ranks share."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import NoneType
from typing import Any, NamedTuple

import numpy as np

CONTAINERS = (dict, list, tuple)


class Outline(NamedTuple):
    """A structure. Ranks match dicts by key, whatever their class or order."""

    names: tuple[str, ...]  # of the leaves, such as `['layer'][0]`
    containers: tuple[tuple[str, str], ...]  # each one's name and kind
    order: tuple[int, ...] | None  # each leaf's place in optree's order, where that is another


def _walk(treespec: Any, name: str, first: int) -> Iterator[tuple[str, str | int]]:
    """Each container's name and kind, and each leaf's name and place."""
    if treespec.is_leaf():
        yield name, first
        return
    kind, entries = treespec.type, []
    fields = getattr(kind, "_fields", None)
    yield (
        name,
        "None" if kind is NoneType else next((one for one in CONTAINERS if issubclass(kind, one)), kind).__name__,
    )
    for entry, child in zip(treespec.entries(), treespec.children(), strict=True):
        key = entry.item() if isinstance(entry, np.generic) else entry
        entries.append((f"{name}.{fields[key]}" if fields else f"{name}[{key!r}]", key, child, first))
        first += child.num_leaves
    if issubclass(kind, dict):
        entries.sort(key=lambda row: (type(row[1]).__name__, row[1] if type(row[1]) in (str, int) else row[0]))
    for child_name, _, child, place in entries:
        yield from _walk(child, child_name, place)


@lru_cache(maxsize=256)
def outline_of(treespec: Any) -> Outline:
    nodes = list(_walk(treespec, "", 0))
    order = tuple(place for _, place in nodes if isinstance(place, int))
    return Outline(
        tuple(name for name, place in nodes if isinstance(place, int)),
        tuple((name, kind) for name, kind in nodes if isinstance(kind, str)),
        None if order == tuple(range(len(order))) else order,
    )


def rebuild(treespec: Any, outline: Outline, items: Sequence[Any]) -> Any:
    if outline.order:
        placed: list[Any] = [None] * len(items)
        for place, item in zip(outline.order, items, strict=True):
            placed[place] = item
        items = placed
    return treespec.unflatten(items)


class TreeSpec:
    """What other ranks are told about a tree. Its hash is kept, since every call looks it up."""

    def __init__(
        self, names: tuple[str, ...], containers: tuple[tuple[str, str], ...], leaves: tuple[Any, ...]
    ) -> None:
        self.names, self.containers = names, containers
        self.leaves = leaves  # an ArraySpec, a StructuredSpec, or what else the leaf is, in words
        self._fields = names, containers, leaves
        self._hash = hash(self._fields)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not (isinstance(other, TreeSpec) and self._fields == other._fields):
            return False
        self._fields = other._fields  # so that the next comparison ends at once
        return True

    def __reduce__(self) -> Any:
        return TreeSpec, self._fields

    def __str__(self) -> str:
        return f"a {self.containers[0][1]} of {len(self.names)} {'leaf' if len(self.names) == 1 else 'leaves'}"

    def difference(self, other: "TreeSpec", this: str, that: str) -> str | None:
        """The first way in which the structures differ, given what to call each."""
        if (self.names, self.containers) == (other.names, other.containers):
            return None
        mine, theirs = (
            dict.fromkeys(spec.names, "a leaf") | {name: f"a {kind}" for name, kind in spec.containers}
            for spec in (self, other)
        )
        place = next(
            (name for name in (*self.names, *other.names, *mine, *theirs) if mine.get(name) != theirs.get(name)), ""
        )
        if mine[""] != theirs[""]:
            place = ""
        found = [spec.get(place, "nothing").replace("a None", "None") for spec in (mine, theirs)]
        return f"at {place or 'the top'}, {this} has {found[0]} and {that} has {found[1]}"
