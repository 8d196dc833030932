"""Axis reduction in NumPy, one small block at a time. It takes whatever has no compiled kernel."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from mpicoll.reduction.accumulators import Accumulator, State

BLOCK = 1 << 14  # elements
WORKSPACE_BYTES = 16 * 8 * BLOCK  # a block, its state and the temporaries of one merge

Index = tuple[Any, ...]


def blocks(x: np.ndarray, axes: tuple[int, ...], outputs: int = BLOCK) -> Iterator[tuple[Index, Iterator[np.ndarray]]]:
    """Tiles of the result, each with the blocks that go into it. A block's rows are to be reduced."""
    x = x.transpose(*axes, *(axis for axis in range(x.ndim) if axis not in axes))
    steps, room = [1] * x.ndim, BLOCK
    for axis in sorted(range(x.ndim), key=lambda axis: abs(x.strides[axis])):
        steps[axis] = max(1, min(x.shape[axis], room, room if axis < len(axes) else outputs))
        room //= steps[axis]
        outputs //= 1 if axis < len(axes) else steps[axis]
    cuts = [
        [slice(at, at + step) for at in range(0, length, step)] for length, step in zip(x.shape, steps, strict=True)
    ]

    def parts(tile: Index) -> Iterator[np.ndarray]:
        for rows in itertools.product(*cuts[: len(axes)]):
            block = x[rows + tile]
            yield block.reshape(math.prod(block.shape[: len(axes)]), -1)

    return ((tile, parts(tile)) for tile in itertools.product(*cuts[len(axes) :], [...]))


def reduce_blockwise(accumulator: Accumulator, axes: tuple[int, ...], x: np.ndarray, out: np.ndarray) -> None:
    """`out` has the shape of `x` without the axes. Neither is empty."""
    count = x.size // out.size
    with np.errstate(all="ignore"):
        for tile, parts in blocks(x, axes):
            state = None
            for block in parts:
                part = _halve(accumulator, accumulator.start([block]))
                state = part if state is None else accumulator.merge(state, part)
            assert state is not None
            place = out[tile]
            place[...] = accumulator.finish(state, count).reshape(place.shape)


def _halve(accumulator: Accumulator, state: State) -> State:
    """Merge the rows pairwise, down to one."""
    odd_rows = []
    while (rows := len(state[0])) > 1:
        if rows % 2:
            odd_rows.append(tuple(field[-1:] for field in state))
        half = rows // 2
        state = accumulator.merge(*(tuple(field[at : at + half] for field in state) for at in (0, half)))
    for row in odd_rows:
        state = accumulator.merge(state, row)
    return state
