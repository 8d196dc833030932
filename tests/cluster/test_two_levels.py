"""Collectives across nodes, on one machine and under any MPI."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
from oracle import MOVEMENTS, REDUCTIONS, assert_same, data, expected, inputs

import mpicoll as mc
from mpicoll.algorithms import schedule
from mpicoll.calls import column_plan

pytestmark = pytest.mark.ranks(5)
LAYOUTS = ["aabbb", "ababa", "abbbb", "abcab", "abcde"]
ROOTED = ("reduce", "broadcast", "gather", "scatter")
LEVELS = [("auto", "auto"), ("tree", "ring"), ("ring", mc.Tree(3)), ("halving", "doubling"), ("pairwise", "pairwise")]


@pytest.mark.parametrize("homes", LAYOUTS)
def test_auto_at_every_size_of_call(on_nodes, homes):
    comm = on_nodes(homes)
    assert comm.local_size == homes.count(homes[comm.rank])
    for collective in REDUCTIONS + MOVEMENTS:
        for turn, (length, dtype) in enumerate([(0, "f4"), (7, "i1"), (701, "f2"), (3001, "f8"), (300_007, "f4")]):
            options = (
                {"root": turn} if collective in ROOTED else {"exclusive": turn % 2} if collective == "scan" else {}
            )
            for seed in range(2):  # a small call's second run is a replay
                xs = inputs(5, length, dtype, seed)
                result = getattr(comm, collective)(xs[comm.rank], **options)
                assert_same(result, expected(collective, xs, comm.rank, **options))


@pytest.mark.parametrize("homes", ["aaaaa", "aabbb", "abcab"])
def test_named_levels_in_many_waves_and_in_place(on_nodes, homes, monkeypatch):
    monkeypatch.setattr(schedule, "SEGMENT_BYTES", 256)
    comm, ran = on_nodes(homes), 0
    for collective in REDUCTIONS + MOVEMENTS:
        lengths = [
            (301 * rank) % 700 if collective in ("allgather", "gather", "alltoall") else 997 for rank in range(5)
        ]
        xs = [data(rank, length) for rank, length in enumerate(lengths)]
        options = ({"root": 3} if collective in ROOTED else {}) | ({"op": "mean"} if collective in REDUCTIONS else {})
        for levels in [*LEVELS, ("ring", "ring")]:
            x, wanted = xs[comm.rank].copy(), expected(collective, xs, comm.rank, **options)
            out = x if collective in ("allreduce", "reduce", "scan", "broadcast") else None
            try:
                result = getattr(comm, collective)(x, out=out, algorithm=mc.Hierarchical(*levels), **options)
            except ValueError as refusal:
                assert "does not apply" in str(refusal)
            else:
                assert_same(result, wanted)
                ran += 1
    assert ran == 38  # the other 16 pairs do not apply


def crossing(comm, homes, call):
    """The bytes that the busiest node sends to the others."""
    with comm.trace() as trace:
        call()
    (event,) = trace.events
    own = sum(count for peer, count in event.sent.items() if homes[peer] != homes[comm.rank])
    return comm.allreduce(np.array([own * (home == homes[comm.rank]) for home in homes])).max()


@pytest.mark.parametrize("homes", ["aabbb", "ababa", "abcab"])
def test_a_node_sends_no_more_than_one_rank_would(on_nodes, homes):
    comm, x, nodes = on_nodes(homes), np.ones(3 << 20, np.float32), len(set(homes))
    assert crossing(comm, homes, lambda: comm.allreduce(x)) == pytest.approx(x.nbytes * 2 * (1 - 1 / nodes), rel=0.01)
    assert crossing(comm, homes, lambda: comm.broadcast(x, root=3)) == x.nbytes
    assert crossing(comm, homes, lambda: comm.allgather(x[:100_000])) <= 400_000 * 4
    assert homes != "aabbb" or crossing(comm, homes, lambda: comm.scan(x)) == x.nbytes
    assert crossing(comm, homes, lambda: comm.reduce_scatter(x)) <= x.nbytes * 0.8


def test_each_level_really_runs_the_named_pattern(on_nodes):
    comm = on_nodes("aaabc")
    with comm.trace() as trace:
        comm.broadcast(np.ones(100), algorithm=mc.Hierarchical(node="ring", network="centralized"))
    assert trace.events[0].sent == [{1: 800, 3: 800, 4: 800}, {2: 800}, {}, {}, {}][comm.rank]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("homes", ["abcde", "aabbb", "abbcc"])
def test_half_precision_rounds_once(on_nodes, homes, dtype):
    comm, large = on_nodes(homes), 2.0 ** (ml_dtypes.finfo(dtype).nmant + 1)  # to which adding 1 changes nothing
    for length in (3, 5000, 400_000):
        x = np.full(length, [large, 1, 1, 1, 1][comm.rank], dtype)
        assert set(comm.allreduce(x).tolist()) == {large + 4}
        if homes == "abcde":
            vectors = 2 + 3 + 5 if length == 3 else 2 * 4 / 5  # listed on the agreement, or else pairwise
            assert crossing(comm, homes, partial(comm.allreduce, x)) == pytest.approx(vectors * length * 2, rel=0.01)


@pytest.mark.parametrize("homes", ["aabbb", "abcde"])
def test_all_ranks_get_the_same_bits(on_nodes, homes):
    comm = on_nodes(homes)
    for length in (50, 5000, 200_000):
        x = np.random.default_rng(comm.rank).lognormal(0, 8, length).astype(np.float32)
        totals = comm.allgather(np.stack([comm.allreduce(x), comm.allreduce(x)]))
        assert (totals == totals[0]).all()


@pytest.mark.parametrize("homes", ["aabbb", "abcab"])
def test_a_mismatch_on_any_rank_reaches_all_and_touches_no_output(on_nodes, homes):
    comm, small, large = on_nodes(homes), np.ones(4), np.ones(50_000)
    for odd_rank in range(5):
        for usual, odd in ((small, large), (large, small), (small, small[:3])):
            for x in (usual, odd):  # so that both are prepared, and the small ones replay
                comm.allreduce(x, out=x.copy())
            x = odd if comm.rank == odd_rank else usual
            out = np.zeros_like(x)
            with pytest.raises(mc.MismatchError, match=f"rank {odd_rank}"):
                comm.allreduce(x, out=out)
            assert not out.any()


def test_a_function_op_keeps_rank_order_or_is_refused(on_nodes):
    comm, xs = on_nodes("ababa"), inputs(5, (2, 2))
    for algorithm in ("auto", "doubling"):
        assert_same(comm.allreduce(xs[comm.rank], np.matmul, algorithm=algorithm), np.linalg.multi_dot(xs))
    with pytest.raises(ValueError, match="cannot keep the rank order"):
        comm.allreduce(xs[comm.rank], np.matmul, algorithm=mc.Hierarchical())


def test_a_model_steers_auto_in_the_communicator_and_its_parts(on_nodes):
    comm, x, chosen = on_nodes("abcde"), np.ones(100_000, np.uint8), []
    for machine in (mc.Machine(network_latency=1), mc.Machine(network_bandwidth=1e3)):
        part = comm.tuned(machine).split(0)
        with part.trace() as trace:
            part.broadcast(x)
        chosen.append(trace.events[0].algorithm)
    assert chosen == ["centralized", "tree"]
    with pytest.raises(mc.MismatchError, match="machine"):
        comm.tuned(mc.Machine(ranks_per_node=comm.rank + 1))
    with pytest.raises(TypeError, match=r"mc\.Machine"):
        comm.tuned("fast")


def test_alltoallv_where_no_rank_is_told_all_counts(on_nodes, monkeypatch):
    monkeypatch.setattr(column_plan, "MOST_RANKS_TOLD_ALL_COUNTS", 2)
    comm = on_nodes("aabbb")
    for seed, longest in ((0, 9), (0, 9), (1, 9), (0, 9), (2, 100_000)):
        counts = np.random.default_rng(seed).integers(0, longest, (5, 5))
        xs = [data(rank, (counts[rank].sum(), 2)) for rank in range(5)]
        wanted = np.concatenate([np.split(x, row.cumsum())[comm.rank] for x, row in zip(xs, counts, strict=True)])
        assert_same(comm.alltoallv(xs[comm.rank], counts[comm.rank]), wanted)
        if comm.rank == 2:  # as if it had made more kinds of call than are remembered
            comm._session._guesses.clear(), comm._session._plans.clear()
        assert_same(comm.alltoallv(xs[comm.rank], counts[comm.rank]), wanted)
    with pytest.raises(mc.MismatchError, match="on rank 3: out has"):
        comm.alltoallv(np.ones(5), [1] * 5, out=np.empty(5 + (comm.rank == 3)))
    assert comm.allreduce(1) == 5
