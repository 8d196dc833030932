import collections
import gc
import sys
import tracemalloc
import weakref

import numpy as np
import optree
import pytest
from oracle import (
    DTYPES,
    LAYOUTS,
    MOVEMENTS,
    REDUCTIONS,
    algorithms_of,
    assert_same,
    data,
    expected,
    laid_out,
    ops_of,
)

import mpicoll as mc

Pair = collections.namedtuple("Pair", "left right")
SHAPES = [(0,), (1,), (7,), (5, 3), (2, 0), (4, 3, 2), (3001,), (301, 250)]


def random_tree(rank, seed, dtypes=DTYPES, uneven=False):
    """The structure and shapes follow the seed. Values, memory layouts and the order of keys follow the rank too."""
    common, own = np.random.default_rng(seed), np.random.default_rng([seed, rank])

    def leaf():
        shape, dtype = SHAPES[common.integers(len(SHAPES))], dtypes[common.integers(len(dtypes))]
        shape = (shape[0] + uneven * int(own.integers(3)), *shape[1:])
        return laid_out(data(rank, shape, dtype, common.integers(1000)), own.choice(LAYOUTS[:4]))

    entries = [("a", leaf()), ("b", [leaf() for _ in range(6)]), (3, Pair(leaf(), (leaf(), None, {}))), ("c", leaf())]
    return (collections.OrderedDict if rank == 1 else dict)(entries[index] for index in own.permutation(4))


def leafwise(function, trees):
    return optree.tree_map(lambda *xs: function(list(xs)), *trees)


def assert_tree(result, wanted):
    optree.tree_map(assert_same, result, wanted)


def check(comm, name, trees, with_out=False, algorithm="auto", **options):
    idle = (name in ("reduce", "gather") and comm.rank != options["root"]) or (
        options.get("exclusive") and not comm.rank
    )
    x = None if name in ("broadcast", "scatter") and comm.rank != options["root"] else trees[comm.rank]
    before = optree.tree_map(np.copy, x)
    wanted = None if idle else leafwise(lambda xs: expected(name, xs, comm.rank, **options), trees)
    out = (
        optree.tree_map(lambda leaf: laid_out(np.ones_like(leaf), LAYOUTS[leaf.size % 4]), wanted) if with_out else None
    )
    result = getattr(comm, name)(x, out=out, algorithm=algorithm, **options)
    assert_tree(result, wanted)
    assert_tree(x, before)
    if with_out:
        assert result is out
    elif not idle:
        model = trees[options["root"] if name in ("broadcast", "scatter") else comm.rank]
        assert (type(result), list(result), type(result[3])) == (type(model), list(model), Pair)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("name", REDUCTIONS + MOVEMENTS)
def test_every_collective_and_algorithm(each_comm, name):
    comm = each_comm
    for seed, algorithm in enumerate(["auto", *algorithms_of(name)]):
        options = {"root": seed % comm.size} if name in ("reduce", "broadcast", "gather", "scatter") else {}
        options |= {"exclusive": seed == 1} if name == "scan" else {}
        uneven = name in ("gather", "allgather", "alltoall")
        options |= {"axis": -1} if name in ("reduce_scatter", "scatter") and seed % 2 else {}
        dtypes = DTYPES[seed::4] if name in REDUCTIONS else [*DTYPES, np.dtype("U3"), np.dtype("M8[s]")]
        trees = [random_tree(rank, seed, dtypes, uneven) for rank in range(comm.size)]
        for with_out in (False, True):
            check(comm, name, trees, with_out, algorithm, **options)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("dtypes", [["f4", "f2", "f8"], ["i1", "?", "u8"]], ids=["floats", "integers"])
def test_every_op_on_all_leaves_at_once(comm, dtypes):
    for seed, op in enumerate(ops_of(np.dtype(dtypes[0]))):
        trees = [random_tree(rank, seed, dtypes) for rank in range(comm.size)]
        check(comm, "allreduce", trees, seed % 2, op=op)
        check(comm, "reduce", trees, seed % 3 == 0, op=op, root=1)


@pytest.mark.ranks(2, 3)
def test_many_leaves_again_and_again(each_comm):
    comm, lengths = each_comm, np.random.default_rng(0).integers(16_000, size=200)
    for seed in range(3):
        trees = [[data(rank, length, "f4", seed) for length in lengths] for rank in range(comm.size)]
        wanted, x = leafwise(sum, trees), trees[comm.rank]
        assert_tree(comm.allreduce(x), wanted)
        assert comm.allreduce(x, out=x) is x
        assert_tree(x, wanted)


@pytest.mark.ranks(2)
def test_scalars_options_and_gathers_on_another_axis(each_comm):
    comm = each_comm
    result = comm.allreduce({"loss": [0, 0.5][comm.rank], "seen": 3, "grid": np.array(2.0)})
    assert result == {"loss": 0.5, "seen": 6, "grid": 4.0}
    assert [type(leaf) for leaf in result.values()] == [np.float64, np.int64, np.ndarray]
    assert_tree(comm.allgather((comm.rank,)), (np.arange(2),))
    assert_tree(comm.allgather([np.full((2, comm.rank), 1)], axis=-1), [np.ones((2, 1), int)])
    assert comm.allreduce({}) == {} and comm.allreduce([None, ()]) == [None, ()]
    small = [np.full(3, 100, "i1"), np.ones(2, ">f4")]
    assert_tree(comm.allreduce(small, dtype="i2"), [np.full(3, 200, "i2"), np.full(2, 2, "i2")])
    assert_tree(comm.allreduce(small, out=[np.empty(3, "i1"), np.empty(2)]), [np.full(3, -56, "i1"), np.full(2, 2.0)])


@pytest.mark.ranks(3)
def test_exact_weight_and_functions(each_comm):
    comm, lengths = each_comm, {"small": 3, "large": 40_000}
    x = {name: np.full(length, [1e8, 1, -1e8][comm.rank], "f4") for name, length in lengths.items()}
    assert all((leaf == 1).all() for leaf in comm.allreduce(x, exact=True).values())
    x = {name: np.full(length, 4.0 * comm.rank) for name, length in lengths.items()}
    for weights, mean in [((1, 1, 2), 5), ((3, 1, 0), 1)]:
        assert all((leaf == mean).all() for leaf in comm.allreduce(x, "mean", weight=weights[comm.rank]).values())
    trees = [[data(rank, (2, 2)), data(rank, (3, 3))] for rank in range(3)]
    x = optree.tree_map(np.copy, trees[comm.rank])
    assert comm.allreduce(x, np.matmul, out=x) is x
    assert_tree(x, leafwise(lambda xs: xs[0] @ xs[1] @ xs[2], trees))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("length", [5, 70_000])
@pytest.mark.parametrize("name", ["allreduce", "scan", "broadcast", "alltoall"])
def test_out_may_overlap_in_any_way(each_comm, name, length):
    comm, n = each_comm, 2 * length
    arrangements = [
        lambda pool: (pool[:n], pool[n : 2 * n]),
        lambda pool: (pool[n : 2 * n], pool[:n]),
        lambda pool: (pool[1 : n + 1], pool[n + 1 :]),
        lambda pool: (pool[: 2 * n : 2], pool[1 : 2 * n : 2]),
        lambda pool: (pool[:n][::-1], pool[n : 2 * n]),
    ]
    pools = [data(rank, 2 * n + 1) for rank in range(2)]
    wanted = leafwise(lambda xs: expected(name, xs, comm.rank), map(arrangements[0], pools))
    for arrange in arrangements:
        pool = pools[comm.rank].copy()
        assert_tree(getattr(comm, name)(arrangements[0](pool), out=arrange(pool)), wanted)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("length", [5, 70_000])
def test_tied_weights_are_reduced_once_and_other_sharing_is_refused(each_comm, length):
    weights = np.ones(length)
    x = {"in": weights, "out": weights}
    each_comm.allreduce(x, out=x)
    assert (weights == 2).all()
    with pytest.raises(ValueError, match=r"\['in'\] and \['out'\] of out share memory"):
        each_comm.allreduce({"in": np.ones(length), "out": np.zeros(length)}, out=x)
    assert (weights == 2).all()


ODD_ONES = [
    ({"w": np.ones(3), "b": [np.ones(2), np.ones(5)]}, r"leaf \['b'\]\[1\].*shape \(4,\).*rank 1 has shape \(5,\)"),
    ({"w": np.ones(3, "f4"), "b": [np.ones(2), np.ones(4)]}, r"leaf \['w'\].*dtype"),
    ({"v": np.ones(3), "b": [np.ones(2), np.ones(4)]}, r"\['w'\], rank 0 has a leaf and rank 1 has nothing"),
    ({"w": None, "b": [np.ones(2), np.ones(4)]}, r"\['w'\], rank 0 has a leaf and rank 1 has None"),
    ({"w": np.ones(3), "b": (np.ones(2), np.ones(4))}, r"\['b'\], rank 0 has a list and rank 1 has a tuple"),
    ({"w": np.ones(3), "b": [np.ones(2), "text"]}, r"leaf \['b'\]\[1\]"),
    ({"w": np.ma.ones(3), "b": [np.ones(2), np.ones(4)]}, r"leaf \['w'\].*mask"),
    (np.ones(3), "kind of value"),
]


@pytest.mark.ranks(3)
def test_trees_that_differ_name_the_leaf_and_touch_nothing(each_comm):
    comm, usual = each_comm, {"w": np.ones(3), "b": [np.ones(2), np.ones(4)]}
    for odd, message in ODD_ONES:
        out = optree.tree_map(np.zeros_like, usual)
        assert comm.allreduce(usual, out=out)["w"][0] == 3
        with pytest.raises(mc.MismatchError, match=message):
            comm.allreduce(odd) if comm.rank == 1 else comm.allreduce(usual, out=out)
        assert all((leaf == 3).all() for leaf in optree.tree_leaves(out))


@pytest.mark.ranks(2)
def test_a_fault_at_a_late_leaf_leaves_the_early_ones_untouched(each_comm):
    comm, x = each_comm, [np.ones(3, int), np.ones(50_000, int), np.ones(2)]
    frozen = np.zeros(2)
    frozen.flags.writeable = comm.rank == 0

    def fails_late(left, right):
        return left + right if left.size != 2 else 1 / 0

    for op, last, message in [
        ("bitwise_or", np.zeros(2), r"leaf \[2\].*not defined"),
        ("sum", np.zeros(2 + comm.rank), r"leaf \[2\].*out has shape \(3,\)"),
        ("sum", np.zeros(2, int), r"leaf \[2\].*cannot hold"),
        ("sum", frozen, r"leaf \[2\].*read-only"),
        ("sum", [np.zeros(2)], "another structure"),
        (fails_late, np.zeros(2), "ZeroDivisionError"),
    ]:
        out = [np.zeros(3, int), np.zeros(50_000, int), last]
        with pytest.raises(mc.Error, match=message):
            comm.allreduce(x, op, out=out)
        assert not (out[0].any() or out[1].any())
    with pytest.raises(ValueError, match="out has"):
        comm.broadcast(x, out=np.zeros(3) if comm.rank else None)
    with pytest.raises(ValueError, match="out has"):
        comm.broadcast(x[0], out=[np.zeros(3)] if comm.rank else None)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["allreduce", "scan", "broadcast"])
def test_large_leaves_are_not_copied(each_comm, name):
    x = {"large": np.ones(4 << 20), "small": np.ones(3)}
    getattr(each_comm, name)(x, out=x)
    tracemalloc.start()
    getattr(each_comm, name)(x, out=x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", REDUCTIONS + MOVEMENTS)
def test_leaves_on_the_gpu_stay_there(comm, cupy, name):
    trees = [(data(rank, (4, 3)), data(rank, 5), data(rank, 40_000), data(rank, 3, "i4")) for rank in range(2)]
    x = (*map(cupy.asarray, trees[comm.rank][:3]), trees[comm.rank][3])
    result = getattr(comm, name)(x)
    if name in ("reduce", "gather") and comm.rank:
        assert result is None
        return
    assert [type(leaf) for leaf in result] == [cupy.ndarray] * 3 + [np.ndarray]
    assert_tree(tuple(map(cupy.asnumpy, result)), leafwise(lambda xs: expected(name, xs, comm.rank), trees))


def test_trees_work_without_numba(job):
    source = """
    import sys
    sys.modules["numba"] = None
    import numpy as np, mpicoll as mc
    comm, pool = mc.world(), np.arange(80_000.0)
    comm.allreduce([pool[:40_000], pool[40_000:]], out=[pool[40_000:], pool[:40_000]])
    assert "messages" in comm.engine and (pool == 2 * np.roll(np.arange(80_000), 40_000)).all()
    """
    finished = job(source)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.ranks(2)
def test_a_structure_that_is_known_is_not_mistaken_for_a_similar_one(each_comm):
    one, two = np.ones(2), np.full(2, 2.0)
    similar = [
        {"a": one, "b": one},
        {"a": one, "b": two},
        {"b": two, "a": one},
        {"a": two, "c": one},
        {-1: one, 5: two},
        {-2: one, 5: two},
        {True: one, 5: two},
        {1: one, 5: two},
        [[one], two],
        [[one, two]],
        [[], one, two],
        [(one,), two],
        [collections.OrderedDict(b=two, a=one), one],
        [one, None, two],
        [one, two.astype("f4")],
        [one, two.reshape(2, 1)],
        [one, np.arange(4.0)[::2]],
    ]
    for tree in similar * 2:
        assert repr(each_comm.allreduce(tree)) == repr(optree.tree_map(lambda leaf: 2 * leaf, tree))
        assert repr(each_comm.broadcast(None if each_comm.rank else tree)) == repr(tree)


@pytest.mark.ranks(2)
def test_any_dtype_can_be_moved(each_comm):
    records = np.array([(1, "ab")], [("n", ">i2"), ("name", "U2")])
    tree = {"records": records, "swapped": np.arange(3, dtype=">f4"), "point": np.array(2), "none": np.zeros(2, "V0")}
    assert repr(each_comm.broadcast(tree)) == repr(tree)
    words = np.array(["x" * (1 + each_comm.rank)])
    gathered = each_comm.allgather([records, words, np.array([{each_comm.rank}])])
    assert [leaf.tolist() for leaf in gathered] == [[(1, "ab")] * 2, ["x", "xx"], [{0}, {1}]]


@pytest.mark.ranks(2)
def test_repeated_calls_keep_nothing_alive(comm):
    tree = {"a": np.ones(3, "f4"), "b": [np.ones(40_000, "f4"), (np.ones(2, "f4"),)]}
    watched = [tree, tree["a"], tree["b"], tree["b"][1], tree["a"].dtype]

    def counts_after(calls):
        for _ in range(calls):
            comm.allreduce(tree), comm.scan(tree), comm.broadcast(tree, out=tree)
        return list(map(sys.getrefcount, watched))

    counts_after(3)
    gc.collect()
    assert counts_after(1) == counts_after(50)
    buffer = weakref.ref(comm.allreduce(tree)["a"].base)
    assert buffer() is None


@pytest.mark.ranks(2)
def test_a_trace_shows_one_call_with_all_its_bytes(each_comm):
    comm, tree = each_comm, [np.ones(1024), np.ones(65_536)]
    with comm.trace() as trace:
        comm.allreduce(tree)
        comm.alltoall(tree)
    reduced, dealt = trace.events
    assert (reduced.collective, reduced.sent) == ("allreduce", {1 - comm.rank: 8 * (1024 + 65_536)})
    assert 0 < dealt.sent[1 - comm.rank] - tree[1 - comm.rank].nbytes < 1024


@pytest.mark.slow
def test_compiling_for_the_first_tree_times_no_rank_out(job, tmp_path):
    source = """
    import numpy as np, mpicoll as mc
    comm = mc.world()
    comm.timeout = 1
    assert comm.broadcast(None if comm.rank else [np.ones(2)])[0].sum() == 2
    """
    finished = job(source, env={"MPICOLL_CACHE_DIR": tmp_path}, timeout=120)
    assert finished.returncode == 0, finished.stderr
