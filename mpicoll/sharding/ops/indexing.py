"""Subscripts. A slice only narrows each rank's piece, so it moves nothing."""

import bisect
import math
import operator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mpicoll.errors import ArgumentIndexError, ArgumentValueError
from mpicoll.sharding.layout import Bounds, Shape, Spec
from mpicoll.sharding.mesh import remembered
from mpicoll.sharding.ops import taking
from mpicoll.sharding.ops.elementwise import aligned, astype, common_shape, summed_to, zeros_like
from mpicoll.sharding.ops.shapes import Flip, Reshape, Transpose, rearranging, view
from mpicoll.sharding.rule import Cut, Factors, Operand, Overwrite, Place, Rule, as_array, implements
from mpicoll.sharding.strides import as_zero_d_array, outermost_first, strides_of, with_order

Ranges = tuple[range, ...]  # one for each dimension, each rising


def _narrowed(chosen: range, bounds: Bounds) -> Bounds:
    return tuple(bisect.bisect_left(chosen, bound) for bound in bounds)


@remembered
def _local_key(ranges: Ranges, place: Place) -> tuple[Any, ...]:
    key = []
    for chosen, side in zip(ranges, place.inputs[0], strict=True):
        own = chosen[slice(*_narrowed(chosen, (side.start, side.stop)))]
        key.append(slice(own.start - side.start, own.stop - side.start, own.step) if own else slice(0, 0))
    return (*key, ...)


def _narrowing(ranges: Ranges, shape: Shape) -> list[tuple[int, range]]:
    return [(dim, chosen) for dim, chosen in enumerate(ranges) if len(chosen) != shape[dim]]


@dataclass(frozen=True)
class Slice(Rule):
    ranges: Ranges
    strided = True

    def factors(self, x: Spec) -> Factors:
        def recut(chosen: range, cut: Cut) -> tuple[list[Bounds], Bounds]:
            return [cut.bounds], _narrowed(chosen, cut.bounds)

        dims = tuple(range(x.ndim))
        recuts = {dim: partial(recut, chosen) for dim, chosen in _narrowing(self.ranges, x.shape)}
        return rearranging([dims], dims, tuple(map(len, self.ranges)), x.dtype, recut=recuts)

    def kernel(self, place: Place, *pieces: Any) -> Any:
        return pieces[0][_local_key(self.ranges, place)]

    def derivative(self, position: int, grad: Any, result: Any, *inputs: Any) -> Any:
        return Assign(self.ranges)(zeros_like(inputs[0]), grad)

    def write_back(self, base: Any, view: Any) -> None:
        base._mutate(Assign(self.ranges), view)


@dataclass(frozen=True)
class Assign(Overwrite):
    """`x[ranges] = value`."""

    ranges: Ranges

    def factors(self, x: Spec, value: Spec) -> Factors:
        def recut(chosen: range, cut: Cut) -> tuple[list[Bounds], Bounds]:
            return [cut.bounds, _narrowed(chosen, cut.bounds)][: len(cut.given)], cut.bounds

        dims = tuple(range(x.ndim))
        recuts = {dim: partial(recut, chosen) for dim, chosen in _narrowing(self.ranges, x.shape)}
        shape = tuple(map(len, self.ranges))
        changed = math.prod(shape) / (x.size or 1)
        return Factors([dims, aligned(value.shape, shape)], dims, x.shape, x.dtype, recut=recuts, changed=changed)

    def write(self, place: Place, target: Any, *pieces: Any) -> None:
        target[_local_key(self.ranges, place)] = pieces[0]

    def derivative(self, position: int, grad: Any, result: Any, *inputs: Any) -> Any:
        return summed_to(Slice(self.ranges)(grad), inputs[1].shape) if position else self(grad, 0)


class _Key(NamedTuple):
    """A subscript as steps: slice, flip, reshape, and then index with arrays."""

    ranges: Ranges
    flips: tuple[int, ...]
    shape: Shape  # once integers have dropped their dimensions and None has added some
    arrays: dict[int, Any]  # by dimension of `shape`
    apart: bool  # whether slices stand between the arrays, in which case NumPy puts their dimensions first
    is_element: bool


def true_places(mask: Any) -> tuple[np.ndarray, ...]:
    return (mask.gather() if isinstance(mask, Operand) else mask).nonzero()


def _entry(entry: Any) -> Any:
    if entry is None or entry is ... or type(entry) in (slice, int):
        return entry
    array = as_array(entry)
    if not array.size and isinstance(entry, list | tuple):
        return array.astype(np.intp)
    if array.dtype.kind not in "biu" or (array.dtype.kind == "b" and not array.ndim):
        raise ArgumentIndexError(
            f"only integers, slices, Ellipsis, None and integer or boolean arrays are valid indices, not {entry!r}"
        )
    return operator.index(array) if isinstance(entry, np.integer) else array


def _is_mask(entry: Any) -> bool:
    return hasattr(entry, "dtype") and entry.dtype.kind == "b"


def _require_fit(mask: Any, shape: Shape) -> None:
    if mask.shape != shape[: mask.ndim]:
        raise ArgumentIndexError(
            f"a boolean index of shape {mask.shape} does not match dimensions {shape[: mask.ndim]}"
        )


def _parse(entries: list[Any], shape: Shape) -> _Key:
    used = sum(e.ndim if _is_mask(e) else 1 for e in entries if e is not None and e is not ...)
    ellipses = sum(entry is ... for entry in entries)
    if ellipses > 1:
        raise ArgumentIndexError("an index can only have a single ellipsis ('...')")
    if used > len(shape):
        raise ArgumentIndexError(f"too many indices for array: it is {len(shape)}-dimensional, but {used} were indexed")
    ranges: list[range] = []
    flips, kept, arrays, advanced = [], [], {}, []
    for number, entry in enumerate(entries if ellipses else [*entries, ...]):
        dim = len(ranges)
        if entry is None:
            kept.append(1)
        elif entry is ...:
            kept += shape[dim : dim + len(shape) - used]
            ranges += map(range, shape[dim : dim + len(shape) - used])
        elif type(entry) is slice:
            chosen = range(shape[dim])[entry]
            if chosen.step < 0 and len(chosen) > 1:
                flips.append(dim)
            ranges.append(chosen if chosen.step > 0 else chosen[::-1])
            kept.append(len(chosen))
        elif type(entry) is int:
            taking.require_within(entry, entry, shape[dim], dim)
            ranges.append(range(entry % shape[dim], entry % shape[dim] + 1))
            advanced.append(number)
        else:
            if _is_mask(entry):
                _require_fit(entry, shape[dim:])
            for array in true_places(entry) if _is_mask(entry) else (entry,):
                arrays[len(kept)] = array
                kept.append(shape[len(ranges)])
                ranges.append(range(kept[-1]))
            advanced.append(number)
    apart = bool(arrays) and advanced[-1] - advanced[0] >= len(advanced)
    return _Key(tuple(ranges), tuple(flips), tuple(kept), arrays, apart, not kept and not ellipses)


def _entries(key: Any) -> list[Any]:
    return [_entry(entry) for entry in key] if isinstance(key, tuple) else [_entry(key)]


def _basic(x: Any, key: _Key) -> Any:
    x = view(x, Slice(key.ranges))
    x = view(x, Flip(key.flips)) if key.flips else x
    return x if x.shape == key.shape else view(x, Reshape(key.shape))


def _for_arrays(x: Any, key: _Key) -> tuple[Any, int, list[Any]]:
    """A view in which the arrays index neighbouring dimensions, the first of those, and the arrays."""
    x, indices = _basic(x, key), list(key.arrays.values())
    try:
        common_shape([index.shape for index in indices])
    except ValueError as error:
        raise ArgumentIndexError(f"shape mismatch among the indexing arrays: {error}") from None
    for dim, index in key.arrays.items():
        taking.check_indices(index, key.shape[dim], dim)
    if not key.apart:
        return x, min(key.arrays), indices
    return view(x, Transpose((*key.arrays, *(d for d in range(x.ndim) if d not in key.arrays)))), 0, indices


def _under_mask(x: Any, entries: list[Any]) -> Any:
    """For `x[mask, 2, :]`, the view `x[:, 2, :]`, of which each rank can mask its own piece. Otherwise None."""
    if not (entries and _is_mask(entries[0])) or any(hasattr(entry, "dtype") for entry in entries[1:]):
        return None
    _require_fit(entries[0], x.shape)
    return _basic(x, _parse([slice(None)] * entries[0].ndim + entries[1:], x.shape)) if entries[1:] else x


def getitem(x: Any, key: Any) -> Any:
    entries = _entries(key)
    if (masked := _under_mask(x, entries)) is not None:
        return masked._selected(entries[0])
    parsed = _parse(entries, x.shape)
    if parsed.arrays:
        x, axis, indices = _for_arrays(x, parsed)
        taken = in_index_order(taking.Take(axis)(x, *indices), x, axis, len(indices))
        return as_zero_d_array(taken, any(entry is Ellipsis for entry in entries))
    return as_zero_d_array(_basic(x, parsed).copy(), False) if parsed.is_element else _basic(x, parsed)


def in_index_order(result: Any, x: Any, axis: int, count: int) -> Any:
    """Where arrays index `count` dimensions of `x` from `axis` on, NumPy puts their own outermost in memory."""
    if not (axis or strides_of(x)):
        return result
    added = result.ndim - x.ndim + count
    others = [dim if dim < axis else dim - count + added for dim in outermost_first(x) if not 0 <= dim - axis < count]
    return with_order(result, [*range(axis, axis + added), *others])


def _as_value(value: Any, dtype: np.dtype, ndim: int) -> Any:
    """Converted on every rank, so that a bad value is not noticed only by those that would store it."""
    if not isinstance(value, Operand):
        value = as_array(value).astype(dtype, copy=False) if getattr(value, "ndim", 0) else np.array(value, dtype)
    extra = value.ndim - ndim
    return Reshape(value.shape[extra:])(value) if extra > 0 and set(value.shape[:extra]) == {1} else value


def setitem(x: Any, key: Any, value: Any) -> None:
    entries = _entries(key)
    if (masked := _under_mask(x, entries)) is not None:
        return _set_where(masked, entries[0], value)
    parsed = _parse(entries, x.shape)
    if parsed.arrays:
        return _scatter(x, parsed, value, None)
    if _is_view_of(value, x, parsed):
        return None
    value = _as_value(value, x.dtype, len(parsed.shape))
    if value.ndim:
        aligned(value.shape, parsed.shape)
        # Give the value the dimensions of the slice: one for each integer, and none for each None.
        long = iter(
            own
            for own, full in zip((1,) * (len(parsed.shape) - value.ndim) + value.shape, parsed.shape, strict=True)
            if full != 1
        )
        shape = tuple(1 if len(chosen) == 1 else next(long) for chosen in parsed.ranges)
        value = value if value.shape == shape else Reshape(shape)(value)
        value = Flip(parsed.flips)(value) if parsed.flips else value
    return x._mutate(Assign(parsed.ranges), value)


def _is_view_of(value: Any, x: Any, key: _Key) -> bool:
    """Whether this is the store that Python makes after `x[key] += ...`, when the view has already been written."""
    origin = getattr(value, "_origin", None)
    same = origin is not None and origin[0] is x and origin[1] == Slice(key.ranges)
    return same and x._writable and not key.flips and value.shape == key.shape


def _scatter(x: Any, key: _Key, value: Any, combine: np.ufunc | None) -> None:
    x, axis, indices = _for_arrays(x, key)
    ndim = x.ndim - len(indices) + max(index.ndim for index in indices)
    value = as_array(value) if combine else _as_value(value, x.dtype, ndim)
    if combine is np.add and taking.is_worth_tallying(x, axis, value, indices):
        np.add(x, taking.Tally(axis)(x, value, *indices), out=x)
    else:
        x._mutate(taking.Scatter(axis, combine), value, *indices)


def _running_total(x: Any) -> Any:
    """`x.cumsum()` in the shape of `x`. Flattening would undo the cuts of the inner dimensions."""
    if x.ndim == 1:
        return x.cumsum()
    rows = x.sum(-1)
    return x.cumsum(-1) + (_running_total(rows) - rows)[..., None]


def _set_where(x: Any, mask: Any, value: Any) -> None:
    inner = x.ndim - mask.ndim
    value = astype(_as_value(value, x.dtype, inner), x.dtype, copy=False)
    if value.ndim > inner:
        count = int(mask.sum())
        if value.ndim > inner + 1 or len(value) != count:
            raise ArgumentValueError(f"cannot assign values of shape {value.shape} to the {count} places of a mask")
        if not count:
            return
        value = taking.Take(0)(value, np.maximum(_running_total(mask) - 1, 0))
    x[...] = np.where(mask.reshape(mask.shape + (1,) * inner) if inner else mask, value, x)


@implements("at")
def ufunc_at(ufunc: np.ufunc, a: Any, indices: Any, b: Any) -> None:
    key = _parse(_entries(indices), a.shape)
    if key.arrays:
        _scatter(a, key, b, ufunc)
    else:
        a[indices] = ufunc(a[indices], b)


def along(x: Any, axis: int, start: int | None, stop: int | None) -> Any:
    return x[(slice(None),) * axis + (slice(start, stop),)]
