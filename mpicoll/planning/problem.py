"""Planning with the arrays taken out: choices, and the time and memory that one or two of them decide together."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Key = tuple[int, ...]  # one choice, or two in rising order
Tables = dict[Key, np.ndarray]  # for each key, a figure for every option or pair of options
Picks = tuple[int, ...]  # the option taken at each choice


class Buffer(NamedTuple):
    key: Key
    first: int  # the instants at which it is held
    last: int
    nbytes: np.ndarray


class Problem:
    """Infinite seconds forbid a pair of options. Taking the first option everywhere must be allowed."""

    def __init__(self, instants: int) -> None:
        self.instants = instants
        self.sizes: list[int] = []
        self.seconds: Tables = {}
        self.buffers: list[Buffer] = []

    def choice(self, options: int) -> int:
        self.seconds[(len(self.sizes),)] = np.zeros(options)
        self.sizes.append(options)
        return len(self.sizes) - 1

    def spend(self, choices: Key, seconds: Sequence[float] | np.ndarray) -> None:
        key, table = _ordered(choices, seconds)
        self.seconds[key] = self.seconds.get(key, 0) + table

    def hold(self, choices: Key, first: int, last: int, nbytes: Sequence[int] | np.ndarray) -> None:
        """A pair of choices must also `spend`."""
        key, table = _ordered(choices, nbytes)
        if first <= last and table.any():
            self.buffers.append(Buffer(key, first, last, table))

    def time(self, picks: Picks) -> float:
        return sum(table.item(*(picks[choice] for choice in key)) for key, table in self.seconds.items())

    def memory(self, picks: Picks) -> np.ndarray:
        """The bytes held at each instant."""
        held = np.zeros(self.instants, np.int64)
        for key, first, last, nbytes in self.buffers:
            held[first : last + 1] += nbytes.item(*(picks[choice] for choice in key))
        return held

    def blend(self, per_second: float, per_byte: np.ndarray) -> Tables:
        """One cost, from a weight for time and a weight for the memory at each instant."""
        tables = {key: np.where(table < np.inf, per_second, 1) * table for key, table in self.seconds.items()}
        for key, first, last, nbytes in self.buffers:
            if weight := per_byte[first : last + 1].sum():
                tables[key] += weight * nbytes
        return tables


def _ordered(choices: Key, table: Sequence[float] | np.ndarray) -> tuple[Key, np.ndarray]:
    array = np.asarray(table)
    if len(set(choices)) < len(choices):
        return choices[:1], array.diagonal()
    return (choices, array) if choices[0] <= choices[-1] else (choices[::-1], array.T)
