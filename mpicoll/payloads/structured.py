"""Arrays that carry an index: `Ragged` and `SparseRows`. The index is checked once, copied, and kept in main memory."""

import hashlib
import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np

from mpicoll.algorithms.schedule import split_evenly
from mpicoll.errors import ArgumentTypeError, ArgumentValueError
from mpicoll.payloads import arrays, foreign
from mpicoll.payloads.devices import device_of, namespace, on_gpu, to_host
from mpicoll.reduction.ops import OPS
from mpicoll.reduction.types import native, reduction_for

_ADDED_AT_ONCE = 1 << 18  # elements


class StructuredSpec(NamedTuple):
    """What other ranks are told about one. Its length is left out, so that calls on other lengths share a plan."""

    kind: str
    row_shape: tuple[int, ...]
    dtype: np.dtype
    device: str
    extent: int  # a Ragged's number of levels, or a SparseRows' height
    offsets: str = ""  # their hash, where they must be equal

    def __str__(self) -> str:
        extent = f"{self.extent} levels" if self.kind == "Ragged" else f"height {self.extent}"
        offsets = f", offsets {self.offsets}" if self.offsets else ""
        return f"a {self.kind} of {extent}, row shape {self.row_shape}, dtype {self.dtype}{offsets}"

    def require_row_axis(self, axis: int) -> None:
        if axis not in (0, -1 - len(self.row_shape)):
            raise ArgumentValueError(f"a {self.kind} is joined and dealt by rows, so axis must be 0, not {axis}")


def _refuse_masks(value: Any) -> None:
    """Which `np.asarray` would drop without a word, also from the rows in a list."""
    if isinstance(value, np.ndarray):
        arrays.as_array(value)
    elif isinstance(value, list | tuple) and not set(map(type, value)) <= {int, float}:
        for item in value:
            _refuse_masks(item)


def _as_values(values: Any) -> Any:
    if not (on_gpu(values) or foreign.library_of(values)):
        _refuse_masks(values)
        try:
            values = np.asarray(values)
        except ValueError:
            raise ArgumentValueError(
                "the rows of values must have one shape: join sequences of unequal length with np.concatenate"
            ) from None
    if not values.ndim:
        raise ArgumentValueError("values must have rows, but has shape ()")
    return values


def _as_index(name: str, value: Any) -> np.ndarray:
    _refuse_masks(value)
    try:
        index = np.array(to_host(foreign.unwrap(value)[0]))
    except ValueError:
        index = np.array(None)
    if index.ndim != 1 or (index.size and index.dtype.kind not in "iu"):
        raise ArgumentTypeError(f"{name} must be a flat list of integers, not shape {index.shape}, dtype {index.dtype}")
    if (place := _first(index > np.iinfo(np.int64).max)) is not None:
        raise ArgumentValueError(f"{name}[{place}] is {index[place]}, which is beyond 64-bit integers")
    index = index.astype(np.int64, copy=False)
    index.flags.writeable = False
    return index


def _first(flags: np.ndarray) -> int | None:
    return int(flags.argmax()) if flags.any() else None


def _bounds(length: int, parts: int) -> "pairwise[tuple[int, int]]":
    return pairwise(accumulate(split_evenly(length, parts), initial=0))


class Structured(ABC):
    _values: Any

    @property
    def values(self) -> Any:
        return self._values

    @abstractmethod
    def _describe(self, reduced: bool) -> StructuredSpec:
        """`reduced` asks for all that a reduction needs to be equal."""

    @abstractmethod
    def _index(self) -> tuple[np.ndarray, ...]:
        """Arrays that, concatenated with those of others, are the index of the joined value."""

    @abstractmethod
    def _rebuilt(self, values: Any, index: Sequence[np.ndarray]) -> "Structured":
        """One of this kind, from its values and its `_index`."""

    @abstractmethod
    def _deal(self, parts: int) -> list[Any]:
        """Its parts, which joined would be the whole again."""

    def _spec(self, kind: str, extent: int, offsets: str = "") -> StructuredSpec:
        values = foreign.unwrap(self.values)[0]
        return StructuredSpec(kind, values.shape[1:], native(values.dtype), device_of(values), extent, offsets)


class Ragged(Structured):
    """Sequences of unequal length, whose rows lie end to end in `values`.

    `offsets` has one list for each level, outermost first. Each starts at 0 and never falls. It indexes the sequences
    of the next level, and the last indexes the rows.
    """

    def __init__(self, values: Any, offsets: Sequence[Sequence[int]]) -> None:
        self._values = _as_values(values)
        if not (hasattr(offsets, "__len__") and len(offsets) and hasattr(offsets[0], "__len__")):
            raise ArgumentValueError(f"offsets must hold one list for each level, such as [[0, {len(self._values)}]]")
        self.levels = tuple(_as_index(f"offsets[{depth}]", level) for depth, level in enumerate(offsets))
        """The offsets as read-only arrays."""
        count, things = len(self._values), "rows in values"
        for depth, level in reversed(list(enumerate(self.levels))):
            name = f"offsets[{depth}]"
            if not level.size or level[0]:
                found = f"{name}[0] is {level[0]}" if level.size else f"{name} is empty"
                raise ArgumentValueError(f"{found}, but level {depth} must start at 0")
            if (place := _first(level[1:] < level[:-1])) is not None:
                raise ArgumentValueError(
                    f"{name}[{place + 1}] is {level[place + 1]}, after {level[place]}, but level {depth} must not fall"
                )
            if level[-1] != count:
                raise ArgumentValueError(
                    f"{name}[{len(level) - 1}] is {level[-1]}, but level {depth} must end at {count}, "
                    f"the number of {things}"
                )
            count, things = len(level) - 1, f"sequences in level {depth}"

    @cached_property
    def offsets(self) -> list[list[int]]:
        return [level.tolist() for level in self.levels]

    def __len__(self) -> int:
        """The number of outermost sequences."""
        return len(self.levels[0]) - 1

    def __repr__(self) -> str:
        return (
            f"Ragged({self.values!r}, [{', '.join(np.array2string(level, separator=', ') for level in self.levels)}])"
        )

    def __reduce__(self) -> Any:
        return Ragged, (self.values, self.levels)

    def _describe(self, reduced: bool) -> StructuredSpec:
        if not reduced:
            return self._spec("Ragged", len(self.levels))
        digest = hashlib.sha256(repr([len(level) for level in self.levels]).encode())
        for level in self.levels:
            digest.update(level.data)
        shown = ", ".join(np.array2string(level, separator=", ", threshold=12) for level in self.levels)
        return self._spec("Ragged", len(self.levels), f"[{shown}] with hash {digest.hexdigest()[:16]}")

    def _index(self) -> tuple[np.ndarray, ...]:
        return tuple(map(np.diff, self.levels))

    def _rebuilt(self, values: Any, index: Sequence[np.ndarray]) -> "Ragged":
        return Ragged(values, [np.concatenate([[0], np.cumsum(lengths)]) for lengths in index])  # type: ignore[misc]

    def _deal(self, parts: int) -> list["Ragged"]:
        dealt = []
        for start, stop in _bounds(len(self), parts):
            levels = []
            for level in self.levels:
                levels.append(level[start : stop + 1] - level[start])
                start, stop = int(level[start]), int(level[stop])
            dealt.append(Ragged(self.values[start:stop], levels))
        return dealt


class SparseRows(Structured):
    """Some rows of an array with `height` rows, whose others are zero. `values[i]` is added to row `rows[i]`."""

    def __init__(self, values: Any, rows: Sequence[int] | np.ndarray, height: int) -> None:
        self._values, self._rows = _as_values(values), _as_index("rows", rows)
        try:
            self._height = operator.index(height)
        except TypeError:
            raise ArgumentTypeError(f"height must be an integer, not {height!r}") from None
        if not 0 <= self._height < 1 << 63:
            raise ArgumentValueError(f"height must be from 0 to 2**63 - 1, not {height}")
        if len(self._rows) != len(self._values):
            raise ArgumentValueError(f"rows has {len(self._rows)} entries, but values has {len(self._values)} rows")
        if (place := _first((self._rows < 0) | (self._rows >= self._height))) is not None:
            raise ArgumentValueError(
                f"rows[{place}] is {self._rows[place]}, but a row must be at least 0 and below the height, {height}"
            )

    @property
    def rows(self) -> np.ndarray:
        return self._rows

    @property
    def height(self) -> int:
        return self._height

    def __repr__(self) -> str:
        return f"SparseRows({self.values!r}, {np.array2string(self.rows, separator=', ')}, {self.height})"

    def __reduce__(self) -> Any:
        return SparseRows, (self.values, self.rows, self.height)

    def coalesce(self) -> "SparseRows":
        """The same array, with each row once and in ascending order. Repeats are added in order, and rounded once."""
        values, library = foreign.unwrap(self.values)
        rows, firsts, places = np.unique(self.rows, return_index=True, return_inverse=True)
        if on_gpu(values):
            from mpicoll.gpu.rows import add_rows

            return SparseRows(foreign.from_numpy(add_rows(values, places), library), rows, self.height)
        totals = values[firsts]
        if len(rows) < len(self.rows):
            repeats, width = np.delete(np.arange(len(places)), firsts), prod(values.shape[1:])
            wide = totals.astype(reduction_for(OPS["sum"], values.dtype).accumulator, order="C")
            # `add.at` is many times quicker on a flat array.
            step, columns = max(1, _ADDED_AT_ONCE // max(1, width)), np.arange(width)
            for start in range(0, len(repeats), step):
                chosen = repeats[start : start + step]
                cells = (places[chosen, None] * width + columns).ravel()
                np.add.at(wide.reshape(-1), cells, values[chosen].astype(wide.dtype, copy=False).ravel())
            totals = wide.astype(values.dtype, copy=False)
        return SparseRows(foreign.from_numpy(totals, library), rows, self.height)

    def to_dense(self) -> Any:
        whole = self.coalesce()
        values, library = foreign.unwrap(whole.values)
        return foreign.from_numpy(spread(values, whole.rows, self.height), library)

    def _describe(self, reduced: bool) -> StructuredSpec:
        return self._spec("SparseRows", self.height)

    def _index(self) -> tuple[np.ndarray, ...]:
        return (self.rows,)

    def _rebuilt(self, values: Any, index: Sequence[np.ndarray]) -> "SparseRows":
        return SparseRows(values, index[0], self.height)

    def _deal(self, parts: int) -> list["SparseRows"]:
        cuts = [slice(*bounds) for bounds in _bounds(len(self.rows), parts)]
        return [SparseRows(self.values[cut], self.rows[cut], self.height) for cut in cuts]


def spread(values: Any, rows: np.ndarray, height: int) -> Any:
    """An array of zeros, with the values in these distinct rows."""
    xp = namespace(values)
    dense = xp.zeros((height, *values.shape[1:]), values.dtype)
    dense[xp.asarray(rows)] = values
    return dense


def concatenate(parts: Sequence[Any]) -> Any:
    """Joins values of one kind, as `gather` does."""
    values, libraries = zip(*(foreign.unwrap(part.values) for part in parts), strict=True)
    index = [np.concatenate(column) for column in zip(*(part._index() for part in parts), strict=True)]
    return parts[0]._rebuilt(foreign.from_numpy(namespace(values[0]).concatenate(values), libraries[0]), index)
