"""The loops of `digits.py` over raw memory. Compiled by Numba."""

import numba
from numba.extending import register_jitable

from mpicoll.native import digits
from mpicoll.native.intrinsics import OPTIONS, numbers_at

_ROW_BYTES = 8 * digits.LENGTH
words_at, floats_at = numbers_at(numba.int64), numbers_at(numba.float64)

for _function in (digits.split, digits.add, digits.carry, digits.round_row):
    register_jitable(**OPTIONS)(_function)


@numba.cfunc("void(int64, int64, int64, int64)", **OPTIONS)
def add_columns(rows: int, block: int, height: int, width: int) -> None:
    """Add each column of a block of `float64`s to its own row of digits."""
    for column in range(width):
        row = words_at(rows + column * _ROW_BYTES)
        for index in range(height):
            digits.add(row, words_at(block)[index * width + column])
        digits.carry(row, 1)


@numba.cfunc("void(int64, int64, int64, int64, int64)", **OPTIONS)
def round_rows(rows: int, totals: int, width: int, to_odd: int, divisor: int) -> None:
    for column in range(width):
        floats_at(totals)[column] = digits.round_row(words_at(rows + column * _ROW_BYTES), to_odd != 0, divisor)


@numba.cfunc("int64(int64, int64, int64, int64, int64, int64, int64)", **OPTIONS)
def settle_columns(scratch: int, block: int, height: int, width: int, totals: int, to_odd: int, divisor: int) -> int:
    """Sum and round the columns whose totals have all bits set."""
    row = words_at(scratch)
    for column in range(width):
        if words_at(totals)[column] == -1:
            for place in range(digits.LENGTH):
                row[place] = 0
            for index in range(height):
                digits.add(row, words_at(block)[index * width + column])
            floats_at(totals)[column] = digits.round_row(row, to_odd != 0, divisor)
    return 0


EXPORTS = {"add_columns": add_columns, "round_rows": round_rows, "settle_columns": settle_columns}
