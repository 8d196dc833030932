"""Finds the fastest picks within a memory limit, and of those the ones with the least memory.

Each search finds a good plan and a lower bound, drops the options that provably cannot beat that plan, and gives the
rest to the solver. Memory enters the bound as a rent on the bytes held at the fullest instants.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import linprog

from mpicoll.planning.bounds import Bound, Relaxation
from mpicoll.planning.problem import Picks, Problem, Tables
from mpicoll.planning.program import Program

_TIE = 1e-9  # times that differ by less than this fraction are equal
_MOST_VARIABLES, _MOST_A_TABLE = 6000, 8  # beyond both, the solver gets only the most promising
_SWEEPS, _SWEEPS_A_RENT, _MOST_RENTS = 60, 10, 14
_MOST_NEAR_MISSES = 4
_THRIFT = 0.05  # the rent on a plan's peak memory, as a fraction of its time
# Seconds for the solver. It proves a small problem's answer in time, and spends long on the last digits of a large one.
_PATIENCE, _PATIENCE_IF_LARGE, _LARGE = 10.0, 2.0, 100


class Solution(NamedTuple):
    picks: Picks
    gap: float  # the fraction of its time that a better plan might save; if nothing fits, of its memory


class _Tried(NamedTuple):
    time: float
    peak: int
    picks: Picks


def solve(problem: Problem, limit: float) -> Solution:
    """If nothing fits, the picks with the least memory."""
    if not problem.sizes:
        return Solution((), 0.0)
    search = _Search(problem)
    bound = search.relaxed(1, np.zeros(problem.instants), _SWEEPS)
    found = search.fastest(bound, math.inf)
    if search.best(math.inf).peak <= limit:
        return found
    return search.smallest(limit) or search.fastest(search.rented(bound, limit), limit)


class _Search:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._relaxation = problem, Relaxation(problem)
        self._tried: dict[_Tried, np.ndarray] = {}  # with the memory at each instant
        self._patience = _PATIENCE if len(problem.sizes) < _LARGE else _PATIENCE_IF_LARGE
        self._try((0,) * len(problem.sizes))

    def _try(self, picks: Picks | None) -> _Tried | None:
        if picks is None or (time := self._problem.time(picks)) == math.inf:
            return None
        memory = self._problem.memory(picks)
        tried = _Tried(time, int(memory.max()), picks)
        self._tried[tried] = memory
        return tried

    def best(self, limit: float) -> _Tried:
        fitting = [tried for tried in self._tried if tried.peak <= limit]
        fastest = min(fitting).time
        return min((tried for tried in fitting if tried.time <= fastest * (1 + _TIE)), key=lambda tried: tried.peak)

    def _leanest(self) -> _Tried:
        return min(self._tried, key=lambda tried: (tried.peak, tried.time))

    def relaxed(self, per_second: float, per_byte: np.ndarray, sweeps: int) -> Bound:
        bound, picks = self._relaxation.solve(self._problem.blend(per_second, per_byte), sweeps, _TIE)
        self._try(picks)
        return bound

    def _narrowed(self, bound: Bound, goal: float, plans: list[_Tried], patience: float) -> tuple[Program, float]:
        """The options of `plans` and of any that may reach `goal`, and the least that the rest cost."""
        penalties, left_out = bound.penalties(), math.inf
        every = np.concatenate([table.ravel() for table in penalties.values()])
        margin, most = goal * (1 + 2 * _TIE) - bound.least, max(_MOST_VARIABLES, _MOST_A_TABLE * len(penalties))
        if np.count_nonzero(every <= margin) > most:
            left_out = np.partition(every, most)[most]
        kept: Tables = {key: (table <= margin) & (table < left_out) for key, table in penalties.items()}
        taken = [np.unique(options) for options in zip(*(plan.picks for plan in plans), strict=True)]
        for key, mask in kept.items():
            crossed = np.ix_(*(taken[choice] for choice in key))
            mask[crossed] = True
            mask &= self._problem.seconds[key] < np.inf
        return Program(self._problem, kept, patience), bound.least + left_out

    def fastest(self, bound: Bound, limit: float) -> Solution:
        best, least = self.best(limit), bound.least
        if best.time * (1 - _TIE) > max(least, 0):
            least = max(least, self._improve(bound, limit))
        best = self.best(limit)
        program, _ = self._narrowed(bound, best.time, [best], self._patience / 2)
        self._try(program.smallest(_blurred(best.peak), best.time * (1 + _TIE / 2)).picks)
        best = self.best(limit)
        return Solution(best.picks, _gap(best.time, least))

    def _improve(self, bound: Bound, limit: float) -> float:
        """Looks for a faster plan than the best so far, and returns a bound on the time."""
        mixed = self._mixture(limit)[0] if limit < math.inf else self._thrifty()
        best = self.best(limit)
        program, rest = self._narrowed(bound, best.time, [best, *mixed], self._patience)
        if limit < math.inf:
            program.limit_memory(_blurred(limit))
        for _ in range(_MOST_NEAR_MISSES):
            answer = program.fastest(best.time)
            if (tried := self._try(answer.picks)) is None or tried.peak <= limit:
                break
            for instant in np.flatnonzero(self._tried[tried] > limit).tolist():
                program.forbid(tried.picks, instant)
        else:
            program.limit_memory(2 * limit - _blurred(limit))
            self._try(program.fastest(best.time).picks)
        return min(answer.bound, rest)

    def _thrifty(self) -> list[_Tried]:
        """The plans tried, with one more that pays a small rent.

        A whole copy of a much-used array suits every reader, which blurs the bound and hides a cut that does too.
        """
        best, instants = self.best(math.inf), self._problem.instants
        self.relaxed(1, np.full(instants, _THRIFT * best.time / max(best.peak, 1) / instants), _SWEEPS)
        return list(self._tried)[1:]

    def _mixture(self, limit: float | None) -> tuple[list[_Tried], float, np.ndarray]:
        """The fastest blend of the plans tried that fits, its time, and the rents that make it so.

        With no `limit`, the blend with the least memory, that memory, and rents that sum to 1.
        """
        plans, byte = list(self._tried), limit or self._leanest().peak or 1
        unit = byte if limit is None else self.best(limit).time or 1
        memory = np.array(list(self._tried.values())).T / byte
        # The last variable is the peak.
        found = linprog(
            [*(0 if limit is None else plan.time / unit for plan in plans), limit is None],
            np.column_stack([memory, -np.ones(len(memory))]),
            np.zeros(len(memory)),
            [[1] * len(plans) + [0]],
            [1],
            [(0, None)] * len(plans) + [(0, None if limit is None else 1)],
        )
        used = [plan for plan, share in zip(plans, found.x, strict=False) if share > 0]
        return used, found.fun * unit, np.maximum(-found.ineqlin.marginals, 0) * unit / byte

    def rented(self, best: Bound, limit: float) -> Bound:
        """Raises the bound that ignores memory to one on the time within `limit`, which some plan tried must fit."""
        best_rents = np.zeros(self._problem.instants)
        for _ in range(_MOST_RENTS):
            _, time, rents = self._mixture(limit)
            if time - best.least <= 1e-4 * time:
                break
            rents = (rents + best_rents) / 2  # damped, or they would swing wildly
            bound = self.relaxed(1, rents, _SWEEPS_A_RENT)
            bound = bound._replace(least=bound.least - rents.sum() * limit)
            if bound.least > best.least:
                best, best_rents = bound, rents
        return best

    def smallest(self, limit: float) -> Solution | None:
        """The picks with the least memory, or None as soon as some fit `limit`."""
        instants, bounds = self._problem.instants, []
        rents = even = np.full(instants, 1 / instants)
        for turn in range(1, _MOST_RENTS + 1):
            bounds.append(self.relaxed(0, rents, _SWEEPS_A_RENT))
            bound, (used, peak, rents) = max(bounds, key=lambda one: one.least), self._mixture(None)
            if self._leanest().peak <= limit:
                return None
            if peak - bound.least <= 1e-4 * peak:
                break
            rents += (even - rents) / 3**turn  # some rent at every instant keeps the rest of the plan lean
        lean = self._leanest()
        program, rest = self._narrowed(bound, lean.peak, [lean, *used], _PATIENCE)
        answer = program.smallest(_blurred(lean.peak), math.inf)
        self._try(answer.picks)
        lean = self._leanest()
        least = max(bound.least, min(answer.bound, rest))
        return None if lean.peak <= limit else Solution(lean.picks, _gap(lean.peak, least + 1))


def _blurred(nbytes: float) -> float:
    """The solver cannot count single bytes in a large total. It gets a little more room, and its answer is checked."""
    return nbytes + max(1e-5 * nbytes, 0.5)


def _gap(found: float, least: float) -> float:
    gap = 1 - least / found if found else 0.0
    return float(gap) if gap > 1e-6 else 0.0
