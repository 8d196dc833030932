import pytest

from mpicoll.algorithms import ring
from mpicoll.algorithms.choice import ALGORITHMS, Tree, builder_for
from mpicoll.algorithms.proof import Flaw, prove
from mpicoll.algorithms.schedule import Round

ENTRIES = [(algorithm, entry) for algorithm, table in ALGORITHMS.items() for entry in table]
ENTRIES += [(Tree(k), entry) for k in (1, 3, 5) for entry in ALGORITHMS["tree"]]


@pytest.mark.parametrize(("algorithm", "entry"), ENTRIES, ids=str)
def test_every_schedule_is_right_for_1_to_17_ranks_and_every_root(algorithm, entry):
    collective, ordered = entry.split()[-1], entry.startswith("ordered")
    for size in range(1, 18):
        for root in range(size):
            prove(collective, builder_for(collective, algorithm, ordered), size, root, ordered)


def spoiled(change):
    def build(rank, size, root):
        schedule = ring.allreduce(rank, size, root)
        return schedule._replace(rounds=change(list(schedule.rounds)))

    return build


def counting_twice(rounds):
    (combine,) = rounds[0].combines
    return [rounds[0]._replace(combines=[combine._replace(operands=combine.operands * 2)]), *rounds[1:]]


@pytest.mark.parametrize(
    ("change", "flaw"),
    [
        (counting_twice, "ends with"),
        (lambda rounds: rounds[:-1], "does not have it"),
        (lambda rounds: [Round(rounds[0].sends), rounds[0]._replace(sends=()), *rounds[1:]], "deadlock"),
    ],
)
def test_the_proof_finds_flaws(change, flaw):
    with pytest.raises(Flaw, match=flaw):
        prove("allreduce", spoiled(change), 4, 0)


def test_the_proof_sees_that_a_ring_does_not_keep_rank_order():
    with pytest.raises(Flaw, match="ends with"):
        prove("allreduce", ring.allreduce, 3, 0, ordered=True)


@pytest.mark.parametrize(("algorithm", "children"), [("centralized", 16), ("tree", 2), (Tree(5), 5), ("ring", 1)])
def test_a_named_algorithm_has_its_shape(algorithm, children):
    schedules = [builder_for("broadcast", algorithm)(rank, 17, 3) for rank in range(17)]
    fan_out = [sum(len(step.sends) for step in schedule.rounds) for schedule in schedules]
    assert fan_out[3] == max(fan_out) == children
