import itertools
from functools import reduce

import numpy as np
import pytest
from oracle import BFLOAT16, algorithms_of, assert_same, inputs

import mpicoll as mc

ALGORITHMS = algorithms_of("allreduce")


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", BFLOAT16], ids=str)
def test_nan_wins_min_and_max_whichever_rank_holds_it(each_comm, dtype):
    x = np.tile(np.array(list(itertools.permutations([1, np.nan, 3])))[:, each_comm.rank], 20).astype(dtype)
    for op, algorithm in itertools.product(("min", "max"), ALGORITHMS):
        assert np.isnan(each_comm.allreduce(x, op, algorithm=algorithm)).all()


@pytest.mark.ranks(2)
def test_integers_widen_unless_told_to_wrap(each_comm):
    for length in (1, 8, 67):
        x = np.full(length, 20000, np.int16)
        assert_same(each_comm.allreduce(x), np.full(length, 40000, np.int64))
        assert_same(each_comm.allreduce(x, dtype=np.int16), np.full(length, -25536, np.int16))
        assert_same(each_comm.allreduce(x, "mean", dtype=np.int16), x)
        assert_same(each_comm.allreduce(x, out=x), np.full(length, -25536, np.int16))
    assert_same(each_comm.allreduce(np.int8(100)), np.int64(200))


@pytest.mark.ranks(2)
def test_unsigned_order(each_comm):
    for dtype in ("u1", "u2", "u4", "u8"):
        x = np.full(70, np.iinfo(dtype).max * each_comm.rank, dtype)
        assert not each_comm.allreduce(x, "min").any()
        assert (each_comm.allreduce(x, "max") == np.iinfo(dtype).max).all()


@pytest.mark.ranks(2)
def test_means_of_integers(each_comm):
    x = np.array([1, -1]) * (each_comm.rank + 1)
    assert_same(each_comm.allreduce(x, "mean"), np.array([1.5, -1.5]))
    assert_same(each_comm.allreduce(x, "mean", dtype=np.int64), np.array([1, -1]))
    assert_same(each_comm.reduce_scatter(np.full(2, 4, np.int32), "mean"), np.array([4.0]))
    with pytest.raises(TypeError, match="out of int64 cannot hold"):
        each_comm.allreduce(x, "mean", out=x)


@pytest.mark.ranks(3)
def test_booleans(each_comm):
    results = [each_comm.allreduce(each_comm.rank < 2, op) for op in ("sum", "min", "max")]
    assert [(type(result), result) for result in results] == [(np.int64, 2), (np.bool_, False), (np.bool_, True)]


@pytest.mark.ranks(5)
@pytest.mark.parametrize(("dtype", "large"), [("f2", 2048), (BFLOAT16, 256)], ids=str)
def test_half_precision_rounds_once(each_comm, dtype, large):
    x = np.full(5000, 1 if each_comm.rank else large, dtype)
    for algorithm in ALGORITHMS:
        assert_same(each_comm.allreduce(x, algorithm=algorithm), np.full(5000, large + 4, dtype))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [np.dtype("f2"), BFLOAT16], ids=str)
def test_every_half_precision_value_converts_as_numpy_does(comm, dtype):
    xs = [np.random.default_rng(rank).permutation(1 << 16).astype(np.uint16).view(dtype) for rank in range(2)]
    with np.errstate(all="ignore"):
        wanted = (xs[0].astype(np.float32) + xs[1].astype(np.float32)).astype(dtype)
        assert_same(comm.allreduce(xs[comm.rank]), wanted)


@pytest.mark.ranks(2)
def test_dtype_names_any_other_type(each_comm):
    assert_same(each_comm.allreduce(np.float32(0.75), dtype=np.int32), np.int32(1))
    assert_same(each_comm.allreduce(np.int64(2**62), dtype=np.float64), np.float64(2.0**63))
    x = np.array([1e8 if each_comm.rank else 1], np.float32)
    assert_same(each_comm.allreduce(x, out=np.empty(1, np.float64)), np.array([1e8 + 1]))


@pytest.mark.ranks(4)
def test_all_ranks_and_both_paths_get_the_same_bits(each_comm):
    for length in (3, 100_003):
        xs = [np.random.default_rng(rank).normal(0, 10.0**rank, length).astype(np.float32) for rank in range(4)]
        for algorithm in ALGORITHMS:
            first, second = (each_comm.allreduce(xs[each_comm.rank], algorithm=algorithm) for _ in range(2))
            assert first.tobytes() == second.tobytes() == each_comm.broadcast(first).tobytes()
            np.testing.assert_allclose(first, sum(xs), atol=1e-2)


@pytest.mark.ranks(2)
def test_scalars_are_promoted_and_0d_arrays_stay_arrays(each_comm):
    for _ in range(2):
        total = each_comm.allreduce(np.float64(0.5) if each_comm.rank else 0)
        assert (type(total), total) == (np.float64, 0.5)
        assert type(each_comm.allreduce(1.5)) is np.float64
        assert type(each_comm.allreduce(np.array(1.5))) is np.ndarray
        assert type(each_comm.broadcast(None if each_comm.rank else 7)) is np.int64
        assert_same(each_comm.allgather(0.5 if each_comm.rank else 1), np.array([1, 0.5]))


@pytest.mark.ranks(2)
def test_ufuncs_name_their_ops_and_times_reduce(each_comm):
    assert_same(each_comm.allreduce(np.int8(100), np.add), np.int64(200))
    assert each_comm.allreduce(each_comm.rank, np.maximum) == each_comm.allreduce(each_comm.rank, max) == 1
    day = np.datetime64("2020-02-28") + each_comm.rank
    assert each_comm.allreduce(day, "max") == np.datetime64("2020-02-29")
    assert each_comm.allreduce(np.timedelta64(3, "s")) == np.timedelta64(6, "s")


@pytest.mark.ranks(1, 2, 5)
@pytest.mark.parametrize("algorithm", ["auto", "centralized", "tree", mc.Tree(3)], ids=str)
def test_a_function_gets_whole_arrays_in_rank_order(each_comm, algorithm):
    comm, xs = each_comm, inputs(each_comm.size, (6, 6), np.float64)
    product, x = reduce(np.matmul, xs), xs[comm.rank]
    assert_same(comm.allreduce(x, np.matmul, algorithm=algorithm), product)
    part = comm.reduce_scatter(x, lambda a, b: a @ b, axis=1, algorithm=algorithm)
    assert_same(part, np.array_split(product, comm.size, 1)[comm.rank])
    for root in range(comm.size):
        assert_same(comm.reduce(x, np.matmul, root=root, algorithm=algorithm), product if root == comm.rank else None)
    assert_same(comm.scan(x, np.matmul), reduce(np.matmul, xs[: comm.rank + 1]))
    assert_same(comm.scan(x, np.matmul, exclusive=True), reduce(np.matmul, xs[: comm.rank]) if comm.rank else None)


@pytest.mark.ranks(3)
def test_a_function_that_fails_or_cannot_keep_its_order_is_an_error_everywhere(each_comm):
    out = np.zeros(3)
    with pytest.raises(ValueError, match="rank order"):
        each_comm.allreduce(np.ones(3), np.hypot, algorithm="ring")
    with pytest.raises(mc.Error, match="ZeroDivisionError"):
        each_comm.allreduce(np.ones(3), lambda a, b: 1 // 0, out=out)
    with pytest.raises(TypeError, match="op returned float64 for int64"):
        each_comm.allreduce(np.arange(3), np.hypot)
    assert not out.any()
    assert each_comm.allreduce(1) == 3


@pytest.mark.ranks(2)
def test_repeated_scalars_of_each_type_keep_their_own_values_and_types(each_comm):
    for turn, kind in itertools.product(range(3), (float, np.float64, np.float32, np.float16, int, complex)):
        xs = [kind(turn), kind(10 + turn)]
        total = each_comm.allreduce(xs[each_comm.rank])
        assert (type(total), total) == (type(np.sum(xs)), 10 + 2 * turn)
        assert_same(each_comm.allgather(xs[each_comm.rank]), np.array(xs))
        assert each_comm.reduce(xs[each_comm.rank], "max") == (None if each_comm.rank else 10 + turn)
