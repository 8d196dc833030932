"""Running totals whose accuracy does not decay, however many values go in.

The arithmetic is elementwise and has no branches, and uses only operators, ufuncs, `np.where` and `np.full_like`. So
the same code runs on NumPy and CuPy arrays, and writes machine code when it is given `native.vector.Vector`s.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np

from mpicoll.reduction.types import Reduction, kind

State = tuple[Any, ...]
_Item = TypeVar("_Item")

GROUP = 16  # the most values that one `start` may be given, unless it is `Certified`'s
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_HUGE = 2.0**1022  # two sums of about this size still add up to a finite one


@dataclass(frozen=True)
class Accumulator:
    """Combines values in `group`'s type, a few at a time, and the groups in `total`'s."""

    reduction: Reduction
    group: np.dtype
    total: np.dtype
    fields: ClassVar[int] = 1  # a state is this many numbers of type `total`

    def start(self, values: Sequence[Any]) -> State:
        op = self.reduction.op
        widened = [value.astype(self.group) for value in values]
        return (_pairwise(op.combine, [*map(op.before, widened)] if op.before else widened).astype(self.total),)

    def merge(self, left: State, right: State) -> State:
        return (self.reduction.op.combine(left[0], right[0]),)

    def finish(self, state: State, count: Any) -> Any:
        """The result, where the state stands for `count` values."""
        total = state[0] if kind(self.total) in "fc" else state[0].astype(self.reduction.accumulator)
        if self.reduction.op.averages:
            total = (total - np.fmod(total, count)) // count if kind(total.dtype) in "iu" else total / count
        return convert(total, self.reduction.result)


class Ordered(Accumulator):
    """The least or greatest of some floats, found among integers in the same order, which compare much faster."""

    def start(self, values: Sequence[Any]) -> State:
        keys = [self._mirror(value.astype(self.reduction.source).view(self.total)) + self._turn for value in values]
        return (_pairwise(self.reduction.op.combine, keys),)

    def finish(self, state: State, count: Any) -> Any:
        return convert(self._mirror(state[0] - self._turn).view(self.reduction.source), self.reduction.result)

    def _mirror(self, bits: Any) -> Any:
        return bits ^ ((bits >> 8 * self.total.itemsize - 1) & np.iinfo(self.total).max)

    @property
    def _turn(self) -> int:
        """NaNs lie at both ends of the order. Adding this wraps those at the losing end round to the winning one."""
        nans = np.iinfo(self.total).max - int(np.array(np.inf, self.reduction.source).view(self.total))
        return nans if self.reduction.op.combine is np.minimum else -nans


class Compensated(Accumulator):
    """A sum, and the sum of its rounding errors."""

    fields = 2

    def start(self, values: Sequence[Any]) -> State:
        (total,) = super().start(values)
        return total, np.full_like(total, 0)

    def merge(self, left: State, right: State) -> State:
        high, error = two_sum(left[0], right[0])
        return high, left[1] + (right[1] + error)

    def finish(self, state: State, count: Any) -> Any:
        high, low = state
        return super().finish((np.where(np.isfinite(low), high + low, high),), count)


class Certified(Accumulator):
    """A sum in two `float64`s, and a bound on what they have lost.

    That nearly always settles how the true sum rounds. Where it does not, `finish` sets all the result's bits, which
    is a NaN that it gives nowhere else, and the element must be summed again in digits.
    """

    fields = 3

    def terms(self, value: Any) -> list[Any]:
        """`float64`s whose sum is exactly what this input adds."""
        source, before = self.reduction.source, self.reduction.op.before
        if kind(source) in "iu" and source.itemsize == 8:
            low = value & 0xFFFFFFFF
            return [(value ^ low).astype(FLOAT64), low.astype(FLOAT64)]
        return [before(value.astype(FLOAT64)) if before else value.astype(FLOAT64)]

    def start(self, values: Sequence[Any], passes: int = 1) -> State:
        """A second pass wins back what was lost beside terms that then cancelled. It needs a finite sum."""
        terms = [term for value in values for term in self.terms(value)]
        zero = doubt = np.full_like(terms[0], 0)
        for index, term in enumerate(terms):
            terms[index], doubt = self._unless_huge(term, doubt, _HUGE / len(terms))
        if len(terms) == 1:
            return terms[0], zero, doubt
        for _ in range(passes):
            high, low = two_sum(terms[0], terms[1])
            for index in range(2, len(terms)):
                high, error = two_sum(high, terms[index])
                low, terms[index] = two_sum(low, error)
            terms[:2] = high, low
        return terms[0], terms[1], sum(map(np.abs, terms[2:]), doubt)

    def merge(self, left: State, right: State) -> State:
        high, error = two_sum(left[0], right[0])
        low, lost = two_sum(right[1], error)
        low, also_lost = two_sum(left[1], low)
        high, doubt = self._unless_huge(high, left[2] + (right[2] + (np.abs(lost) + np.abs(also_lost))), _HUGE)
        return high, low, doubt

    def _unless_huge(self, value: Any, doubt: Any, limit: float) -> tuple[Any, Any]:
        """With huge values left out nothing overflows, so an infinite sum is always the true answer."""
        if self.reduction.source != FLOAT64:
            return value, doubt
        huge = (np.abs(value) >= limit) & np.isfinite(value)
        return np.where(huge, 0, value), np.where(huge, np.inf, doubt)

    def finish(self, state: State, count: Any) -> Any:
        high, low = two_sum(state[0], state[1])
        # Generous enough to cover the rounding of the bound itself, and of `low` plus or minus it.
        margin = np.where(state[2] > 0, state[2] * 2 + np.abs(low) * 2.0**-51, 0)
        result, signed = self.reduction.result, f"i{self.reduction.result.itemsize}"
        ends = (self._total(high, end, count) for end in (low - margin, low + margin))
        below, above = (convert(end, result).view(signed) for end in ends)
        settled = np.where(below == above, below, -1)
        return np.where(np.isfinite(state[0]), settled, self.bits(state[0])).view(result)

    def finish_without_doubt(self, state: State, count: Any) -> Any:
        """The bits of `finish`, at less than half its cost, for a state that has lost nothing."""
        return self.bits(self._total(state[0], np.where(np.isfinite(state[0]), state[1], 0), count))

    @property
    def rounds_twice(self) -> bool:
        """Whether the sum is only on its way through `float64`, so that it must be rounded to odd there."""
        return self.reduction.result != FLOAT64 and not self.reduction.op.averages

    def bits(self, total: Any) -> Any:
        """A `float64` as the result's bits. Every NaN gives the same ones."""
        result = self.reduction.result
        signed = np.dtype(f"i{result.itemsize}")
        return np.where(
            np.isnan(total), int(np.array(np.nan, result).view(signed)), convert(total, result).view(signed)
        )

    def _total(self, high: Any, low: Any, count: Any) -> Any:
        total = _to_odd(*two_sum(high, low)) if self.rounds_twice else high + low
        return total / count if self.reduction.op.averages else total


def accumulator_for(reduction: Reduction, count: int) -> Accumulator:
    """The cheapest way to reduce `count` values accurately."""
    op, source, wide = reduction.op, reduction.source, reduction.accumulator
    if op.combine in (np.minimum, np.maximum) and source.name in ("float16", "bfloat16", "float32"):
        return Ordered(reduction, source, np.dtype(f"i{source.itemsize}"))
    if not op.is_arithmetic or kind(source) in "mM":
        return Accumulator(reduction, wide, wide)
    if op.combine is np.add and kind(source) in "biu":
        group, total = (_integer_for(reduction, terms) for terms in (min(count, GROUP), count))
        if group is not None and total is not None:
            return Accumulator(reduction, group, total)
    if kind(wide) not in "fc":
        return Accumulator(reduction, wide, wide)
    total = np.promote_types(wide, FLOAT64)
    if op.combine is np.add and total == wide and count > GROUP:
        return Compensated(reduction, total, total)
    if op.combine is np.add and source.itemsize < 4:
        return Accumulator(reduction, wide, wide if count <= 4 * GROUP else total)
    return Accumulator(reduction, total, total)


def _integer_for(reduction: Reduction, terms: int) -> np.dtype | None:
    """The narrowest integer type in which a sum of so many terms comes out right, if there is one."""
    source, wide = reduction.source, reduction.accumulator
    largest = 1 if kind(source) == "b" else max(np.iinfo(source).max, -np.iinfo(source).min)
    bound = terms * largest ** (2 if reduction.op.before else 1)
    for size in (1, 2, 4, 8):
        candidate = np.dtype(f"{'i' if kind(source) == 'i' else 'u'}{size}")
        if kind(wide) in "iu" and size >= wide.itemsize:
            return wide
        if bound <= np.iinfo(candidate).max:
            return candidate
    return None


def two_sum(left: Any, right: Any) -> tuple[Any, Any]:
    """The rounded sum, and exactly what the rounding lost (Knuth)."""
    total = left + right
    from_right = total - left
    return total, (left - (total - from_right)) + (right - from_right)


def convert(total: Any, dtype: np.dtype) -> Any:
    """`astype`, rounding only once where the way to a narrow float leads through `float32`."""
    if kind(dtype) == "f" and dtype.itemsize < 4 and total.dtype == FLOAT64:
        narrowed = total.astype(FLOAT32)
        total = _to_odd(narrowed, total - narrowed.astype(FLOAT64))
    return total.astype(dtype)


def _to_odd(nearest: Any, error: Any) -> Any:
    """Of the two floats around an inexact value, the odd one. Rounding that further equals rounding the value."""
    bits = nearest.view(f"i{nearest.dtype.itemsize}")
    truncated = np.where((error < 0) ^ (bits < 0), bits - 1, bits)
    return np.where(np.abs(error) > 0, truncated | 1, bits).view(nearest.dtype)


def _pairwise(combine: Callable[[_Item, _Item], _Item], items: Sequence[_Item]) -> _Item:
    half = len(items) // 2
    return combine(_pairwise(combine, items[:half]), _pairwise(combine, items[half:])) if half else items[0]
