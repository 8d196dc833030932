"""One rank's planning in a job of thousands, whose other ranks are only described."""

import pickle
import sys
import tracemalloc
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
from oracle import MOVEMENTS, REDUCTIONS, algorithms_of

from mpicoll.algorithms import pricing
from mpicoll.calls.movement import describe_movement
from mpicoll.calls.reductions import describe_reduction
from mpicoll.failure.notices import Mailbox
from mpicoll.transport.group import Group

NODES = {"filled": lambda rank, size: rank // 8, "dealt": lambda rank, size: rank % (size // 8)}


def plan(collective, algorithm, size, rank, placement, rows):
    node_of = [NODES[placement](peer, size) for peer in range(size)]
    fabric = SimpleNamespace(rank=rank, node_of=node_of, mailboxes=defaultdict(Mailbox), comm=None, add=id)
    group = Group(fabric, (0,), list(range(size)), [0] * size)
    x = np.broadcast_to(np.float32(0), rows if collective.endswith("gather") else rows * size)

    def describe(rank, x):
        group.rank = rank
        if collective in REDUCTIONS:
            return describe_reduction(group, x, None, collective, algorithm, "sum", None, 0)
        return describe_movement(group, x, None, collective, algorithm, 0, 0, [rows] * size)

    first, other, own = describe(0, x), describe(1, x), describe(rank, x)
    calls = [first.call, *[other.call] * (size - 1)]
    assert len(pickle.dumps(own.call)) < 1000  # every rank is sent every rank's
    if collective == "alltoall":  # no two ranks alike
        calls = [call._replace(x=call.x._replace(shape=(len(x) + peer,))) for peer, call in enumerate(calls)]
    made = own.planner(group, calls, 1)
    return made._plan_for([rows] * size) if collective == "alltoallv" else made


def cost(*case):
    """Python's function calls, which are steady where a clock is not, and the peak of memory."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += 1

    pricing._survey.cache_clear()
    tracemalloc.start()
    sys.setprofile(count)
    try:
        plan(*case)
        return np.array([calls, tracemalloc.get_traced_memory()[1]])
    finally:
        sys.setprofile(None)
        tracemalloc.stop()


def check_growth(collective, algorithm, cases, sizes):
    """Of the costliest case, since one rank may be a leaf in the smaller job and a parent in the larger."""
    plan(collective, algorithm, sizes[0], *cases[0])  # compiles the kernels
    small, large = (np.max([cost(collective, algorithm, size, *case) for case in cases], axis=0) for size in sizes)
    assert max(large / small) < 1.5 * sizes[1] / sizes[0], (algorithm, small, large)


@pytest.mark.parametrize("collective", [*REDUCTIONS, *MOVEMENTS, "alltoallv"])
def test_planning_grows_no_faster_than_the_ranks(collective):
    check_growth(collective, "auto", [(0, "filled", 1000)], (264, 1056))


@pytest.mark.slow
@pytest.mark.parametrize("collective", [*REDUCTIONS, *MOVEMENTS, "alltoallv"])
def test_every_algorithm_plans_in_linear_time_and_memory_up_to_4096_ranks(collective):
    for algorithm in algorithms_of(collective):
        check_growth(collective, algorithm, [(0, "dealt", 20_000), (9, "filled", 20_000)], (512, 4096))
