"""Lower bounds that rule most options out before the solver sees them.

Shifting cost between a pair's table and the tables of its two choices changes no plan's total. Sweeps of such shifts
(tree-reweighted message passing) raise the sum of the tables' minima, which no plan can beat. What an entry has above
its table's minimum is then a sure extra cost of every plan that uses it.
"""

from typing import NamedTuple

import numpy as np

from mpicoll.planning.problem import Picks, Problem, Tables

_SETTLING_SWEEPS = 4


class Bound(NamedTuple):
    least: float
    excess: Tables  # a plan costs `least` plus its entries here

    def penalties(self) -> Tables:
        """For each entry, an excess that every plan with it has: its own, and the least of its neighbours'."""
        own = self.excess
        pairs = [key for key in own if len(key) == 2]
        beyond = {(i, j): (own[i, j] + own[(j,)]).min(1) for i, j in pairs}
        beyond |= {(j, i): (own[i, j].T + own[(i,)]).min(1) for i, j in pairs}
        found: Tables = {key: table.copy() for key, table in own.items() if len(key) == 1}
        for (choice, _), least in beyond.items():
            found[(choice,)] += least
        for i, j in pairs:
            left = (found[(i,)] - beyond[i, j])[:, None] + own[(j,)]
            right = own[(i,)][:, None] + (found[(j,)] - beyond[j, i])
            found[i, j] = np.maximum(own[i, j] + np.maximum(left, right), np.maximum.outer(found[(i,)], found[(j,)]))
        return found


class Relaxation:
    """Keeps its shifts from call to call, since the next costs are seldom far from the last."""

    def __init__(self, problem: Problem) -> None:
        self._neighbours: list[list[int]] = [[] for _ in problem.sizes]
        self._shifts: dict[tuple[int, ...], np.ndarray] = {}  # [i, j] has gone from that pair's table to choice i's
        for i, j in (key for key in problem.seconds if len(key) == 2):
            for own, other in ((i, j), (j, i)):
                self._neighbours[own].append(other)
                self._shifts[own, other] = np.zeros(problem.sizes[own])

    def solve(self, costs: Tables, rounds: int, tolerance: float) -> tuple[Bound, Picks]:
        """A bound and the best plan seen. It stops once they are within `tolerance`, or the bound no longer rises."""
        forbidden = 2 * sum(table[table < np.inf].max() for table in costs.values()) or 1.0
        tables = {key: np.minimum(table, forbidden) for key, table in costs.items()}
        self._tables = tables | {key[::-1]: table.T.copy() for key, table in tables.items() if len(key) == 2}
        order = range(len(self._neighbours))
        best: tuple[float, Picks] = np.inf, ()
        least = -np.inf
        for _ in range(rounds):
            self._sweep(order[::-1])
            picks = self._decoded()
            best = min(best, (sum(table.item(*(picks[c] for c in key)) for key, table in tables.items()), picks))
            before, least = least, self._sweep(order)
            if min(best[0] - least, (least - before) * rounds) <= tolerance * best[0]:
                break
        # A full sweep piles all the excess up at its end. These leave each choice a share.
        for turn in range(_SETTLING_SWEEPS):
            self._sweep(order if turn % 2 else order[::-1], keeps=1)
        shifted = {key: self._shifted(key) for key in tables}
        excess = {key: table - table.min() for key, table in shifted.items()}
        return Bound(sum(table.min() for table in shifted.values()), excess), best[1]

    def _shifted(self, key: tuple[int, ...]) -> np.ndarray:
        if len(key) == 2:
            return self._tables[key] - self._shifts[key][:, None] - self._shifts[key[::-1]]
        return sum((self._shifts[key[0], other] for other in self._neighbours[key[0]]), self._tables[key])

    def _sweep(self, order: range, keeps: int = 0) -> float:
        """Each choice draws cost from its pairs with those behind it and hands it to those ahead. Returns the bound."""
        tables, shifts, least = self._tables, self._shifts, 0.0
        for own in order:
            ahead = [other for other in self._neighbours[own] if (other - own) * order.step > 0]
            behind = [other for other in self._neighbours[own] if (other - own) * order.step < 0]
            for other in behind:
                shifts[own, other] = (tables[own, other] - shifts[other, own]).min(1)
            belief = self._shifted((own,))
            parts = max(len(ahead), len(behind), 1) + keeps
            least += belief.min() * (1 - len(ahead) / parts)
            share = belief / parts
            for other in ahead:
                shifts[own, other] = shifts[own, other] - share
        return least

    def _decoded(self) -> Picks:
        """After a backward sweep: each choice in turn takes what is best, given those before it."""
        picks: list[int] = []
        for own, others in enumerate(self._neighbours):
            sides = (self._tables[o, own][picks[o]] if o < own else self._shifts[own, o] for o in others)
            picks.append(int(sum(sides, self._tables[(own,)]).argmin()))
        return tuple(picks)
