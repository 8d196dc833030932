from functools import partial
from itertools import product

import pytest

from mpicoll import Hierarchical, Machine
from mpicoll.algorithms.auto import choose
from mpicoll.algorithms.choice import ALGORITHMS
from mpicoll.algorithms.hierarchy import compose, stages_of
from mpicoll.algorithms.proof import prove
from mpicoll.algorithms.schedule import PATTERNS, Volume
from mpicoll.algorithms.topology import Topology

LAYOUTS = ["a", "aaa", "abc", "abb", "abab", "aabbbcc", "abcabcaa", "a" * 10 + "b" * 9, "aabbccddeeffgghhiijj"]


def build(collective, algorithm, topology, rank, size, root):
    return compose(collective, algorithm, topology, rank, root, shared=True)


@pytest.mark.parametrize("collective", PATTERNS)
def test_every_pair_of_algorithms_is_right_on_every_layout(collective):
    proven = 0
    for algorithm in (Hierarchical(*levels) for levels in product(ALGORITHMS, repeat=2)):
        try:
            stages_of(collective, algorithm)
        except ValueError:
            continue
        for topology in map(Topology, LAYOUTS):
            for root in {0, topology.size - 1} if collective in ("reduce", "broadcast", "gather", "scatter") else {0}:
                prove(collective, partial(build, collective, algorithm, topology), topology.size, root)
                proven += 1
    assert proven


@pytest.mark.parametrize(
    ("collective", "levels", "complaint"),
    [
        ("broadcast", ("auto", "halving"), "'halving' does not apply to broadcast"),
        ("alltoall", ("auto", "ring"), "'ring' does not apply to alltoall"),
        ("allreduce", ("doubling", "auto"), "needs reduce_scatter within a node, and algorithm 'doubling'"),
        ("scan", ("tree", "ring"), "needs scan within a node"),
    ],
)
def test_a_level_that_does_not_apply_is_named(collective, levels, complaint):
    with pytest.raises(ValueError, match=complaint):
        choose(Volume(collective, 100, 100), Hierarchical(*levels), Topology("aabb"), (Machine(),))


def test_levels_are_checked_when_named():
    with pytest.raises(ValueError, match="unknown algorithm 'rnig'"):
        Hierarchical(network="rnig")
    with pytest.raises(TypeError, match="node must be a name"):
        Hierarchical(Hierarchical())
