"""Sums of `float64`s without any rounding, as fixed-point numbers that span the whole range of the type.

A number is a row of `int64`s: digits in base 2**32, least first, in units of the smallest subnormal number, and then
counts of positive and of negative infinities, where a NaN is both. Rows add elementwise, 2**30 of them if carried.

This is plain Python, which `exact_entry.py` compiles where it can.
"""

import math
from typing import Any

DIGITS = 68  # 2098 bits of range, and room for 2**63 terms
PLUS, MINUS = DIGITS, DIGITS + 1
LENGTH = DIGITS + 2
_MASK = 0xFFFFFFFF


def split(bits: Any) -> tuple[Any, Any, Any, Any]:
    """A finite `float64`, or an array of them, as a place in the row and the three digits to add from there on."""
    exponent = (bits >> 52) & 0x7FF
    normal = (exponent + 0x7FF) >> 11
    mantissa = (bits & 0xFFFFFFFFFFFFF) | (normal << 52)
    place, shift, sign = (exponent - normal) >> 5, (exponent - normal) & 31, (bits >> 63) | 1
    rest = mantissa >> (32 - shift)
    return place, sign * (((mantissa & _MASK) << shift) & _MASK), sign * (rest & _MASK), sign * (rest >> 32)


def add(row: Any, bits: int) -> None:
    if (bits >> 52) & 0x7FF == 0x7FF:
        is_nan = bits & 0xFFFFFFFFFFFFF != 0
        row[PLUS] += is_nan or bits >= 0
        row[MINUS] += is_nan or bits < 0
    else:
        place, low, middle, high = split(bits)
        row[place] += low
        row[place + 1] += middle
        row[place + 2] += high


def carry(row: Any, sign: int) -> None:
    """Multiply by `sign`, and bring every digit into its range, but for the last, which may be negative."""
    carried = 0
    for place in range(DIGITS - 1):
        digit = sign * row[place] + carried
        row[place], carried = digit & _MASK, digit >> 32
    row[DIGITS - 1] = sign * row[DIGITS - 1] + carried


def round_row(row: Any, to_odd: bool, divisor: int) -> float:
    """The nearest `float64` or the odd one beside it, divided. The row is used up."""
    if row[PLUS] or row[MINUS]:
        return math.nan if row[PLUS] and row[MINUS] else math.inf if row[PLUS] else -math.inf
    carry(row, 1)
    sign = -1 if row[DIGITS - 1] < 0 else 1
    if sign < 0:
        carry(row, sign)
    top = DIGITS - 1
    while top > 0 and row[top] == 0:
        top -= 1
    length = 1
    for step in (16, 8, 4, 2, 1):
        length += step if row[top] >> (length + step - 1) else 0
    # The leading bits, of which the last is set if any below it is. With 62 of them, `float` then rounds correctly.
    dropped = max(0, 32 * top + length - (53 if to_odd else 62))
    first, shift = dropped >> 5, dropped & 31
    mantissa, rest = row[first] >> shift, row[first] & ((1 << shift) - 1)
    for place in range(first + 1, top + 1):
        mantissa |= row[place] << (32 * (place - first) - shift)
    for place in range(first):
        rest |= row[place]
    half = (dropped - 1074) // 2  # in two steps, since the whole power may be out of range
    scaled, scale = sign * float(mantissa | (rest != 0)) * 2.0 ** float(half), 2.0 ** float(dropped - 1074 - half)
    total = scaled * scale
    return scaled / divisor * scale if math.isinf(total) else total / divisor  # a mean may fit where its sum does not
