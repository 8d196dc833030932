import itertools
from functools import partial

import numpy as np
import pytest
from oracle import BFLOAT16, algorithms_of, inputs, laid_out

import mpicoll as mc


def average(xs, weights):
    return np.average(np.stack(xs).astype("c16"), 0, weights[: len(xs)])


@pytest.mark.ranks(2)
def test_the_mean_of_means_counts_each_sample_once(each_comm):
    mean, samples = [(1.0, 3), (5.0, 1)][each_comm.rank]
    assert repr(each_comm.allreduce(mean, "mean", weight=samples)) == "np.float64(2.0)"


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize(
    ("dtype", "result", "tolerance"),
    [("f2", "f2", 1e-3), (BFLOAT16, BFLOAT16, 8e-3), ("f4", "f4", 1e-6), ("c16", "c16", 1e-14), ("i2", "f8", 1e-14)],
    ids=str,
)
def test_every_collective_and_algorithm(each_comm, dtype, result, tolerance):
    comm, xs, weights = each_comm, inputs(each_comm.size, (3, 407), dtype), [0.3, 7, 2][: each_comm.size]
    whole = average(xs, weights)
    calls = [
        ("allreduce", {}, whole),
        ("reduce", {}, None if comm.rank else whole),
        ("reduce_scatter", {"axis": 1}, np.array_split(whole, comm.size, 1)[comm.rank]),
        ("scan", {}, average(xs[: comm.rank + 1], weights)),
        ("scan", {"exclusive": True}, average(xs[: comm.rank], weights) if comm.rank else None),
    ]
    for name, options, expected in calls:
        for algorithm in algorithms_of(name):
            mean = getattr(comm, name)(xs[comm.rank], "mean", weight=weights[comm.rank], algorithm=algorithm, **options)
            if expected is None:
                assert mean is None
            else:
                assert (mean.shape, mean.dtype) == (expected.shape, result)
                np.testing.assert_allclose(mean.astype("c16"), expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.ranks(2)
def test_weights_change_without_a_new_plan(each_comm):
    x = np.full(4, 12.0 * each_comm.rank)
    each_comm.allreduce(x, "mean", weight=1)
    plans = len(each_comm._session._plans)
    for weight, expected in [(1, 6), (2, 8), (np.int8(3), 9), (np.array(5.0), 10), (0, 0), (1, 6)]:
        assert (each_comm.allreduce(x, "mean", weight=weight if each_comm.rank else 1) == expected).all()
    assert len(each_comm._session._plans) == plans
    assert (each_comm.allreduce(x, "mean") == 6).all()


@pytest.mark.ranks(2)
def test_long_arrays_in_place_and_shared(each_comm):
    xs = inputs(2, (700, 1001))
    shared = each_comm.empty(xs[0].shape, "f4")
    shared[:] = xs[each_comm.rank]
    for x in (shared, laid_out(xs[each_comm.rank], "fortran")):
        assert each_comm.allreduce(x, "mean", weight=1 + 2 * each_comm.rank, out=x) is x
        np.testing.assert_array_equal(x, (xs[0] + 3 * xs[1]) / 4)


@pytest.mark.ranks(3)
def test_extreme_weights_and_values(each_comm):
    rank = each_comm.rank
    for weight, value in itertools.product(
        (1e308, 5e-324, 10**12), (np.float32(2.0**127), np.float16(60000), 2.0**1023)
    ):
        assert each_comm.allreduce(value, "mean", weight=weight) == pytest.approx(value, rel=2e-7)
    assert each_comm.scan(np.float32(rank + 1), "mean", weight=1e40**rank) == rank + 1
    assert each_comm.allreduce(np.int8(5), "mean", weight=rank + 1, dtype="i1") == 5


@pytest.mark.ranks(3)
def test_a_rank_of_no_weight_adds_nothing_even_if_it_holds_nan(each_comm):
    value, weight = [(np.nan, 0), (2.0, 1), (6.0, 3)][each_comm.rank]
    assert each_comm.allreduce(value, "mean", weight=weight) == 5
    np.testing.assert_equal(each_comm.scan(value, "mean", weight=weight), [np.nan, 2, 5][each_comm.rank])
    with pytest.raises(ValueError, match="rank 0's weight is 0"):
        each_comm.scan(1, "mean", weight=weight, dtype=int)


@pytest.mark.ranks(2)
def test_a_weighted_mean_cannot_be_exact(comm):
    x = np.ones(3)
    step = mc.prepare(comm.allreduce, x, "mean", exact=True)
    for call in (partial(step, x), *(partial(comm.allreduce, value, "mean", exact=True) for value in (x, {"x": x}))):
        with pytest.raises(ValueError, match="exact=True cannot be had with weight="):
            call(weight=2)
    assert (step(x) == 1).all()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("weights", "op", "error", "message"),
    [
        ((0, 0), "mean", ValueError, "every rank's weight is 0"),
        ((1, -2), "mean", ValueError, "rank 1: weight must be finite and not negative, not -2"),
        ((np.nan, 1), "mean", ValueError, "rank 0: weight must be finite"),
        ((np.inf, np.inf), "mean", ValueError, "weight must be finite"),
        ((1, "2"), "mean", TypeError, "one real number"),
        ((np.ones(3), 1j), "mean", TypeError, "one real number"),
        ((1, None), "mean", mc.MismatchError, "weight"),
        ((1, 1), "sum", ValueError, "needs op='mean'"),
    ],
)
def test_bad_weights_are_refused_on_every_rank_with_out_untouched(each_comm, weights, op, error, message):
    x = np.ones(3)
    for weight in (None, 1):
        each_comm.allreduce(x, "mean", weight=weight, out=np.empty(3))
    out = np.zeros(3)
    with pytest.raises(error, match=message):
        each_comm.allreduce(x, op, weight=weights[each_comm.rank], out=out)
    assert not out.any()
    assert (each_comm.allreduce(x, "mean", weight=2) == 1).all()


@pytest.mark.ranks(3)
def test_exact_and_weighted_gpu_arrays(comm, cupy):
    with comm.split(0) as own:
        x = cupy.asarray(np.full(500, [1e100, 6.0, -1e100][comm.rank]))
        assert (own.allreduce(x, exact=True, algorithm="ring").get() == 6).all()
        assert (own.allreduce(x, "mean", weight=comm.rank % 2).get() == 6).all()
