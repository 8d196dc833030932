import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
from oracle import algorithms_of, assert_same, data, expected, ops_of

import mpicoll as mc

COUNTING = np.arange(400, dtype="f4").reshape(20, 20)
ROWS = [0, 1, 2, 3, 3, 0, 14, 7, 3, 1, 2, 4, 6, 3, 1, 1, 1, 1, 3, 7]


def nested(ragged):
    """As lists of lists of rows."""
    items = ragged.values.tolist()
    for level in reversed(ragged.offsets):
        items = [items[start:stop] for start, stop in itertools.pairwise(level)]
    return items


def ragged_of(rank, seed=0):
    rng = np.random.default_rng([rank, seed])
    outer = [0, *np.cumsum(rng.integers(4, size=[5, 0, 4][rank]))]
    inner = [0, *np.cumsum(rng.integers(4, size=outer[-1]))]
    return mc.Ragged(data(rank, (inner[-1], 2)), [outer, inner])


def sparse_of(rank, dtype="f4", height=12):
    count = [9, 0, 5][rank]
    return mc.SparseRows(data(rank, (count, 3), dtype), np.random.default_rng(rank).integers(8, size=count), height)


def dense(sparse):
    array = np.zeros((sparse.height, *sparse.values.shape[1:]), sparse.values.dtype)
    np.add.at(array, sparse.rows, sparse.values)
    return array


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mc.Ragged(COUNTING, [[1, 20]]), r"offsets\[0\]\[0\] is 1.*start at 0"),
        (lambda: mc.Ragged(COUNTING, [[0, 12, 10, 20]]), r"offsets\[0\]\[2\] is 10, after 12"),
        (lambda: mc.Ragged(COUNTING, [[0, 10, 19]]), r"offsets\[0\]\[2\] is 19.*end at 20"),
        (lambda: mc.Ragged(COUNTING, [[0, 3], [0, 10, 20]]), r"offsets\[0\]\[1\] is 3.*end at 2"),
        (lambda: mc.Ragged(COUNTING, [[]]), r"offsets\[0\] is empty"),
        (lambda: mc.Ragged(COUNTING, [0, 20]), "one list for each level"),
        (lambda: mc.Ragged(COUNTING, []), "one list for each level"),
        (lambda: mc.Ragged(COUNTING, [[0, 2.5, 20]]), r"offsets\[0\] must be a flat list of integers"),
        (lambda: mc.Ragged(3.0, [[0]]), "must have rows"),
        (lambda: mc.Ragged([[1], [2, 3]], [[0, 2]]), "np.concatenate"),
        (lambda: mc.Ragged([np.ma.masked_all(2)], [[0, 1]]), "mask"),
        (lambda: mc.SparseRows(COUNTING, ROWS, 14), r"rows\[6\] is 14"),
        (lambda: mc.SparseRows(COUNTING[:2], [0, -1], 14), r"rows\[1\] is -1"),
        (lambda: mc.SparseRows(COUNTING[:1], np.array([2**63], "u8"), 14), r"rows\[0\] is 9223372036854775808"),
        (lambda: mc.SparseRows(COUNTING, ROWS[:3], 40), "3 entries, but values has 20"),
        (lambda: mc.SparseRows(COUNTING, ROWS, 40.0), "height must be an integer"),
        (lambda: mc.SparseRows(COUNTING[:0], [], -1), "height must be"),
        (lambda: mc.SparseRows(np.ma.masked_all(2), [0, 1], 2), "mask"),
    ],
)
def test_a_bad_index_is_refused_naming_the_place(make, message):
    with pytest.raises(mc.Error, match=message) as caught:
        make()
    assert isinstance(caught.value, ValueError | TypeError)


def test_the_index_cannot_be_spoiled_afterwards():
    rows = np.array(ROWS)
    sparse = mc.SparseRows(COUNTING, rows, 40)
    rows[0] = 99
    assert sparse.values is COUNTING and sparse.rows.tolist() == ROWS
    assert not pickle.loads(pickle.dumps(sparse)).rows.flags.writeable


@pytest.mark.parametrize("dtype", ["f4", "i1", "?", "c8"])
def test_coalesce_and_to_dense_add_repeats(dtype):
    sparse = mc.SparseRows(data(0, (20, 2, 3), dtype).T.copy().T, ROWS, 40)
    assert sparse.coalesce().rows.tolist() == sorted(set(ROWS))
    assert_same(sparse.to_dense(), dense(sparse))
    assert_same(dense(sparse.coalesce()), dense(sparse))


def test_half_precision_repeats_are_rounded_once():
    assert mc.SparseRows(np.ones(5000, "f2"), [1] * 5000, 2).to_dense().tolist() == [0, 5000]


@pytest.mark.ranks(3)
def test_receivers_that_know_nothing_get_values_and_structure(each_comm):
    comm, sent = each_comm, [mc.Ragged(COUNTING, [[0, 10, 20]]), mc.SparseRows(COUNTING, ROWS, 40)]
    arrivals = [[comm.sendrecv(one, (comm.rank + 1) % 3, (comm.rank - 1) % 3) for one in sent]]
    for algorithm in algorithms_of("broadcast"):
        arrivals.append([comm.broadcast(one if comm.rank == 1 else None, root=1, algorithm=algorithm) for one in sent])
    for ragged, sparse in arrivals:
        assert_same(ragged.values, COUNTING)
        assert_same(sparse.values, COUNTING)
        assert (ragged.offsets, sparse.rows.tolist(), sparse.height) == ([[0, 10, 20]], ROWS, 40)


@pytest.mark.ranks(1, 3)
def test_gather_joins_and_scatter_deals(each_comm):
    comm, root = each_comm, each_comm.size - 1
    raggeds, sparses = [ragged_of(rank) for rank in range(comm.size)], [sparse_of(rank) for rank in range(comm.size)]
    for name, options in [("allgather", {}), ("gather", {"root": root})]:
        for algorithm in algorithms_of(name):
            ragged, sparse = (
                getattr(comm, name)(xs[comm.rank], algorithm=algorithm, **options) for xs in (raggeds, sparses)
            )
            if options and comm.rank != root:
                assert ragged is sparse is None
                continue
            assert nested(ragged) == [sequence for one in raggeds for sequence in nested(one)]
            assert_same(sparse.values, np.concatenate([one.values for one in sparses]))
            assert (sparse.rows.tolist(), sparse.height) == ([row for one in sparses for row in one.rows], 12)

    def part(items):
        return [items[index] for index in np.array_split(range(len(items)), comm.size)[comm.rank]]

    for algorithm in algorithms_of("scatter"):
        ragged, sparse = (
            comm.scatter(xs[0] if comm.rank == root else None, root=root, algorithm=algorithm)
            for xs in (raggeds, sparses)
        )
        assert nested(ragged) == part(nested(raggeds[0]))
        assert (sparse.rows.tolist(), sparse.values.tolist()) == (
            part(sparses[0].rows),
            part(sparses[0].values.tolist()),
        )
    assert nested(comm.alltoall(raggeds[comm.rank])) == [sequence for one in raggeds for sequence in part(nested(one))]


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("name", ["allreduce", "reduce", "scan"])
def test_reductions_equal_those_of_the_dense_forms(each_comm, name):
    comm, shaped = each_comm, ragged_of(0)
    cases = [("f4", "mean", algorithm) for algorithm in algorithms_of(name)]
    for dtype, op, algorithm in cases + [("i1", op, "auto") for op in ops_of(np.dtype("i1"))]:
        xs = [sparse_of(rank, dtype) for rank in range(comm.size)]
        result = getattr(comm, name)(xs[comm.rank], op, algorithm=algorithm)
        assert_same(result and dense(result), expected(name, [dense(x) for x in xs], comm.rank, op))
        assert result is None or result.rows.tolist() == sorted({row for x in xs for row in x.rows})
        values = [data(rank, shaped.values.shape, dtype) for rank in range(comm.size)]
        result = getattr(comm, name)(mc.Ragged(values[comm.rank], shaped.offsets), op, algorithm=algorithm)
        assert_same(result and result.values, expected(name, values, comm.rank, op))
        assert result is None or result.offsets == shaped.offsets


@pytest.mark.ranks(2)
def test_ufuncs_weights_out_and_trees(comm):
    sparse, ragged = mc.SparseRows([[3.0 + comm.rank]], [5], 9), mc.Ragged(np.ones(3), [[0, 1, 3]])
    assert comm.allreduce(sparse, np.hypot).values.tolist() == [[5]]
    assert comm.allreduce(sparse, "mean", weight=1 + 2 * comm.rank).values.tolist() == [[3.75]]
    for op in (np.logaddexp, np.matmul, lambda left, right: left):
        with pytest.raises(TypeError, match="to_dense"):
            comm.allreduce(sparse, op)
    assert comm.allreduce(ragged, out=ragged) is ragged and nested(ragged) == [[2], [2, 2]]
    with pytest.raises(ValueError, match="offsets or rows"):
        comm.allreduce(ragged, out=mc.Ragged(np.ones(3), [[0, 2, 3]]))
    tree = {"dense": np.ones(2), "embedding": sparse, "text": ragged}
    total, dealt = comm.allreduce(tree), comm.scatter(tree)
    assert (total["dense"].tolist(), total["embedding"].values.tolist()) == ([2, 2], [[7]])
    assert (nested(total["text"]), nested(dealt["text"])) == ([[4], [4, 4]], [[[2]], [[2, 2]]][comm.rank])


@pytest.mark.ranks(2)
def test_ranks_that_differ_are_told_how(comm):
    rank = comm.rank
    for name, x, message in [
        ("allreduce", mc.Ragged(np.ones(3), [[0, 1 + rank, 3]]), r"(?s)differ in offsets.*\[0, 1, 3\].*\[0, 2, 3\]"),
        ("allgather", mc.Ragged(np.ones(1), [[0, 1]] * (1 + rank)), "number of levels"),
        ("allreduce", mc.SparseRows(np.ones(1), [0], 4 + rank), "height"),
        ("allgather", mc.SparseRows(np.ones(1), [0], 4 + rank), "height"),
        ("allreduce", mc.SparseRows(np.ones((1, 2 + rank)), [0], 4), "row shape"),
        ("allreduce", mc.SparseRows(np.ones(1), [0], 1) if rank else np.ones(1), "kind of value"),
    ]:
        with pytest.raises(mc.MismatchError, match=message):
            getattr(comm, name)(x)
    with pytest.raises(ValueError, match="axis must be 0"):
        comm.allgather(ragged_of(0), axis=1)


@pytest.mark.ranks(3)
def test_memory_follows_the_rows_present_and_not_the_height(comm):
    sparse = mc.SparseRows(np.ones((2, 64)), [10**9 - 1, comm.rank], 10**9)
    comm.allreduce(sparse)
    tracemalloc.start()
    total = comm.allreduce(sparse)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (
        peak < 100_000 and total.rows.tolist() == [0, 1, 2, 10**9 - 1] and total.values[:, 0].tolist() == [1, 1, 1, 3]
    )


@pytest.mark.ranks(2)
def test_values_on_the_gpu_stay_there(comm, cupy):
    sparse, ragged = mc.SparseRows(cupy.asarray(COUNTING), ROWS, 40), mc.Ragged(cupy.asarray(COUNTING), [[0, 10, 20]])
    assert_same(comm.allreduce(sparse).to_dense().get(), 2 * dense(mc.SparseRows(COUNTING, ROWS, 40)))
    assert_same(comm.broadcast(None if comm.rank else sparse).values.get(), COUNTING)
    assert_same(comm.allgather(comm.scatter(ragged)).values.get(), COUNTING)
