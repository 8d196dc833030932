import gc
import os
import tracemalloc

import numpy as np
import pytest
from oracle import MOVEMENTS, REDUCTIONS, algorithms_of, assert_same, expected, inputs

import mpicoll as mc

pytestmark = pytest.mark.ranks(2, 3)


@pytest.mark.parametrize("collective", REDUCTIONS + MOVEMENTS)
@pytest.mark.parametrize("shared", [False, True])
def test_out_may_overlap_x_in_any_way(each_comm, collective, shared):
    comm = each_comm
    for length in (6, 90_000):
        xs = inputs(comm.size, length)
        wanted = expected(collective, xs, comm.rank)
        room = (comm.empty if shared else np.empty)(8 * length, np.float32)
        x = room[length : 2 * length]
        # Disjoint comes first, so that the overlapping calls look like one that was replayed.
        for start in (4 * length, 4 * length, length, length, length + 1, length - 1, length + comm.rank):
            x[:] = xs[comm.rank]
            out = None if wanted is None else room[start : start + len(wanted)]
            assert_same(getattr(comm, collective)(x, out=out), wanted)


@pytest.mark.parametrize("collective", ["allreduce", "reduce", "scan", "broadcast"])
def test_in_place_with_every_algorithm(comm, collective):
    for algorithm in algorithms_of(collective):
        xs = inputs(comm.size, 300_001)
        x = xs[comm.rank].copy()
        assert_same(getattr(comm, collective)(x, out=x, algorithm=algorithm), expected(collective, xs, comm.rank))


def test_a_column_is_read_and_written_without_its_neighbours(each_comm):
    xs = inputs(each_comm.size, (3, 3))
    x, wanted = xs[each_comm.rank].copy(), xs[each_comm.rank].copy()
    wanted[:, 2] = sum(xs)[:, 1]
    each_comm.allreduce(x[:, 1], out=x[:, 2])
    assert_same(x, wanted)


@pytest.mark.parametrize("collective", REDUCTIONS + MOVEMENTS)
def test_shared_buffers_on_all_ranks_or_only_some(each_comm, collective):
    comm = each_comm
    first, second = (comm.empty((50_001, 2), np.int16) for _ in range(2))
    for seed, x in enumerate(
        [first, first, second, second if comm.rank else first, first if comm.rank else first.copy()]
    ):
        xs = inputs(comm.size, x.shape, np.int16, seed)
        x[:] = xs[comm.rank]
        assert_same(getattr(comm, collective)(x), expected(collective, xs, comm.rank))


@pytest.mark.parametrize("collective", REDUCTIONS + MOVEMENTS)
def test_buffers_too_large_for_the_caches(comm, collective):
    xs = inputs(comm.size, (17 << 17) + 3, np.int64)
    wanted = expected(collective, xs, comm.rank)
    for empty in (np.empty, comm.empty):
        x, room = empty(xs[0].shape, np.int64), empty(1 + (0 if wanted is None else len(wanted)), np.int64)
        x[:] = xs[comm.rank]
        assert_same(getattr(comm, collective)(x, out=room[1:]), wanted)


@pytest.mark.parametrize(("dtype", "result"), [("f4", "f4"), ("f2", "f2"), ("i1", "i8"), ("f8", "f4")])
def test_a_large_allreduce_in_place_or_into_another_type(comm, dtype, result):
    length = (17 << 20) // max(np.dtype(dtype).itemsize, np.dtype(result).itemsize) + 5
    x = np.resize((np.arange(61) * (comm.rank + 1) % 23).astype(dtype), length)
    wanted = np.resize(sum(np.arange(61) * (rank + 1) % 23 for rank in range(comm.size)).astype(result), length)
    assert_same(comm.allreduce(x, out=x if dtype == result else np.empty(length + 3, result)[3:]), wanted)


@pytest.mark.parametrize("op", ["sum", "max"])
def test_a_shared_out_for_a_private_or_shared_input(comm, op):
    xs = inputs(comm.size, 200_003, np.int32)
    wanted, shared = expected("allreduce", xs, comm.rank, op), comm.empty(200_003, np.int32)
    shared[:] = xs[comm.rank]
    for x in (xs[comm.rank], shared):
        out = comm.empty(wanted.shape, wanted.dtype)
        out[:] = 7
        with pytest.raises(mc.MismatchError):
            comm.barrier() if comm.rank else comm.allreduce(x, op, out=out)
        assert (out == 7).all()
        assert_same(comm.allreduce(x, op, out=out), wanted)
        assert_same(x, xs[comm.rank])


def test_shared_buffers_outlive_close_and_do_not_pile_up(comm):
    def mappings():
        with open("/proc/self/maps") as maps:
            return maps.read().count("memfd:mpicoll") + len(os.listdir("/proc/self/fd"))

    with comm.split(0) as part:
        kept = part.empty(10_000)
    gc.collect()
    before = mappings()
    for turn in range(50):  # a new buffer often lands where the last one was
        buffer = comm.empty(10_000)
        buffer[:] = turn
        for factor in (comm.size, comm.size**2):
            assert (comm.allreduce(buffer, out=buffer) == turn * factor).all()
        del buffer
    assert mappings() <= before
    kept[:] = 1
    assert (comm.allreduce(kept) == comm.size).all()


def test_a_buffer_too_large_for_one_rank_is_an_error_on_all(each_comm):
    with pytest.raises(MemoryError, match="rank 1"):
        each_comm.empty(1 << 50 if each_comm.rank == 1 else 1, np.uint8)
    assert each_comm.allreduce(1) == each_comm.size


@pytest.mark.ranks(3)
def test_the_workspace_does_not_grow_with_the_message(each_comm):
    x = np.ones(24 << 20, np.float16)
    for algorithm in algorithms_of("allreduce"):
        for view in (x, x[::-1]) if algorithm == "auto" else (x,):
            tracemalloc.start()
            each_comm.allreduce(view, "max", out=view, algorithm=algorithm)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak < 28 << 20


def test_data_of_any_dtype_moves(each_comm):
    comm = each_comm
    record = np.dtype([("a", "i2"), ("b", "f8", 2)])
    for dtype in (record, "U3", "M8[s]", ">f4", object, np.dtypes.StringDType()):
        xs = [(np.arange(4 + rank) + 10 * rank).astype(dtype) for rank in range(comm.size)]
        for collective in MOVEMENTS:
            result = getattr(comm, collective)(None if comm.rank and collective == "broadcast" else xs[comm.rank])
            assert_same(result, expected(collective, xs, comm.rank))
    assert comm.allgather(np.array(["x" * (comm.rank + 1)])).tolist() == ["x", "xx", "xxx"][: comm.size]


def test_lists_and_objects(each_comm):
    comm = each_comm
    assert comm.broadcast({"name": "run", "steps": range(3)} if comm.rank == 1 else None, root=1)["steps"] == range(3)
    assert comm.broadcast(None) is None
    assert_same(comm.scatter([np.arange(rank) for rank in range(comm.size)]), np.arange(comm.rank))
    arrived = comm.alltoall([np.full(peer + comm.rank, comm.rank) for peer in range(comm.size)])
    assert [item.tolist() for item in arrived] == [[peer] * (peer + comm.rank) for peer in range(comm.size)]
    with pytest.raises(ValueError, match="one item for each"):
        comm.scatter([1] * (comm.size + 1))


def test_alltoallv(each_comm):
    comm, counts = each_comm, tuple(range(each_comm.rank, each_comm.rank + each_comm.size))
    x = np.repeat(10 * comm.rank + np.arange(comm.size), counts)
    wanted = np.concatenate([np.full(peer + comm.rank, 10 * peer + comm.rank) for peer in range(comm.size)])
    for _ in range(2):
        assert_same(comm.alltoallv(x, counts), wanted)


def test_a_masked_array_is_refused(comm):
    with pytest.raises(mc.Error, match="mask"):
        comm.allreduce(np.ma.masked_array([1, 2], [True, False]))


@pytest.mark.slow
@pytest.mark.ranks(2, timeout=300)
def test_more_than_2_to_the_31_elements(each_comm):
    comm, length = each_comm, 2**31 + 8
    probes = np.array([0, 2**30, 2**31 - 1, 2**31, length - 1])
    x = np.zeros(length, np.uint8)
    for algorithm in ("auto", "ring"):
        x[probes] = np.arange(5) + comm.rank
        assert comm.allreduce(x, out=x, algorithm=algorithm)[probes].tolist() == [1, 3, 5, 7, 9]
    x[probes] += np.uint8(comm.rank)
    assert comm.broadcast(x, root=1, out=x)[probes].tolist() == [2, 4, 6, 8, 10]
    assert np.count_nonzero(x) == 5
    gathered = comm.gather(x[: length if comm.rank == 0 else 1])
    assert comm.rank or gathered[-2:].tolist() == [10, 2]
    del gathered
    arrived = comm.sendrecv(x, None if comm.rank else 1, 0 if comm.rank else None)
    assert not comm.rank or arrived[probes].tolist() == [2, 4, 6, 8, 10]
    del arrived
    item = comm.scatter([None, x])
    assert not comm.rank or item[probes].tolist() == [2, 4, 6, 8, 10]
