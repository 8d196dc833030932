"""A `Problem`, cut down to some of its options, as a mixed-integer linear program."""

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import coo_array

from mpicoll.planning.problem import Picks, Problem, Tables
from mpicoll.planning.quiet import without_solver_lines

# The solver's tolerances are absolute, and near 1e-6. A plan's time and memory are scaled to these, at which the
# tolerances matter little and rounding stays inside them.
_TIME_SCALE, _MEMORY_SCALE = 1e5, 1e2


class Answer(NamedTuple):
    picks: Picks | None
    bound: float  # below which there is no solution among the options kept


class Program:
    """A binary variable for each option that is `kept`, and a fraction for each pair, which the options make whole."""

    def __init__(self, problem: Problem, kept: Tables, patience: float) -> None:
        """`patience` is the seconds that all runs of the solver may take together."""
        self._deadline = time.monotonic() + patience
        self._problem, self._width, self._height = problem, 0, 0
        self._entries: list[Sequence[np.ndarray]] = []
        self._limits: list[Sequence[np.ndarray]] = []
        self._places = {key: mask.nonzero() for key, mask in kept.items()}
        self._columns = {key: self._new_columns(len(places[0])) for key, places in self._places.items()}
        for key, columns in self._columns.items():
            if len(key) == 1:
                self._put(self._new_rows(1, 1, 1), columns, 1)
                continue
            for choice, options in zip(key, self._places[key], strict=True):
                own = self._places[(choice,)][0]
                rows = self._new_rows(len(own), 0, 0)
                self._put(rows[np.searchsorted(own, options)], columns, 1)
                self._put(rows, self._columns[(choice,)], -1)

    def _new_columns(self, count: int) -> np.ndarray:
        self._width += count
        return np.arange(self._width - count, self._width)

    def _new_rows(self, count: int, low: Any, high: Any) -> np.ndarray:
        self._height += count
        self._limits.append((np.full(count, low, float), np.full(count, high, float)))
        return np.arange(self._height - count, self._height)

    def _put(self, rows: Any, columns: Any, values: Any) -> None:
        self._entries.append(np.broadcast_arrays(rows, columns, values))

    def _times(self) -> tuple[np.ndarray, np.ndarray, float]:
        """Columns, their seconds, and the part that no choice changes."""
        values = [self._problem.seconds[key][places] for key, places in self._places.items()]
        least = [part.min() for part in values]
        extra = np.concatenate([part - low for part, low in zip(values, least, strict=True)])
        return np.concatenate(list(self._columns.values())), extra, sum(least)

    def _hold_under(self, limit: float, unit: float, slack: np.ndarray | None = None) -> None:
        """The memory at every instant, plus the `slack` variable, is at most `limit`."""
        problem = self._problem
        least, most, varying = np.zeros(problem.instants), np.zeros(problem.instants), []
        for key, first, last, nbytes in problem.buffers:
            values = nbytes[self._places[key]]
            least[first : last + 1] += values.min()
            most[first : last + 1] += values.max()
            if values.min() < values.max():
                varying.append((self._columns[key], first, last, (values - values.min()) / unit))
        # Each watched instant's memory is the one before, plus what was allocated since, less what was freed.
        watched = np.flatnonzero(most > limit if slack is None else most >= least.max())
        held, balance = self._new_columns(len(watched)), self._new_rows(len(watched), 0, 0)
        self._put(balance, held, -1)
        self._put(balance[1:], held[:-1], 1)
        for columns, first, last, values in varying:
            start, stop = np.searchsorted(watched, [first, last + 1])
            for place, sign in ((start, 1), (stop, -1)) if start < stop else ():
                if place < len(watched):
                    self._put(balance[place], columns, sign * values)
        room = self._new_rows(len(watched), -np.inf, (limit - least[watched]) / unit)
        self._put(room, held, 1)
        if slack is not None:
            self._put(room, slack, 1)

    def limit_memory(self, limit: float) -> None:
        self._hold_under(limit, max(limit / _MEMORY_SCALE, 1))

    def forbid(self, picks: Picks, instant: int) -> None:
        """Every plan in which each buffer that is held at this instant is as large as under `picks`."""
        larger = []
        for key, first, last, nbytes in self._problem.buffers:
            reaches = nbytes[self._places[key]] >= nbytes[tuple(picks[choice] for choice in key)]
            if first <= instant <= last and not reaches.all():
                larger.append(self._columns[key][reaches])
        row = self._new_rows(1, -np.inf, len(larger) - 1)
        for columns in larger:
            self._put(row, columns, 1)

    def fastest(self, known: float) -> Answer:
        """The least time. That of a `known` plan sets the scale."""
        (columns, values, fixed), unit = self._times(), known / _TIME_SCALE
        picks, bound = self._solve(columns, values / unit)
        return Answer(picks, fixed + bound * unit)

    def smallest(self, peak: float, allowed: float) -> Answer:
        """The least memory, which is below `peak`, of the plans that take no more time than `allowed`."""
        saved, unit = self._new_columns(1), max(peak / _MEMORY_SCALE, 1)
        self._hold_under(peak, unit, saved)
        if allowed < math.inf:
            columns, values, fixed = self._times()
            if scale := max(values.max(), allowed - fixed, 0) / _TIME_SCALE:
                self._put(self._new_rows(1, -np.inf, (allowed - fixed) / scale), columns, values / scale)
        picks, bound = self._solve(saved, np.array([-1.0]))
        return Answer(picks, peak + bound * unit)

    def _solve(self, columns: np.ndarray, weights: np.ndarray) -> Answer:
        objective, whole = np.zeros(self._width), np.zeros(self._width)
        objective[columns] = weights
        choices = [(choice,) for choice in range(len(self._problem.sizes))]
        whole[np.concatenate([self._columns[key] for key in choices])] = 1
        rows, places, values = map(np.concatenate, zip(*self._entries, strict=True))
        matrix = coo_array((values, (rows.astype(np.int32), places.astype(np.int32))), (self._height, self._width))
        matrix.eliminate_zeros()
        with without_solver_lines():
            found = milp(
                objective,
                integrality=whole,
                bounds=Bounds(0, np.where(whole, 1, np.inf)),
                constraints=LinearConstraint(matrix, *map(np.concatenate, zip(*self._limits, strict=True))),
                options={"mip_rel_gap": 0, "time_limit": max(self._deadline - time.monotonic(), 0.1)},
            )
        if found.x is None:
            return Answer(None, -math.inf)
        picks = tuple(int(self._places[key][0][found.x[self._columns[key]].argmax()]) for key in choices)
        return Answer(picks, found.mip_dual_bound)
