import numpy as np
import pytest
from layouts import assert_matches, meshes, pick, random_layout

import mpicoll as mc


@pytest.mark.ranks(1, 4)
def test_creators_match_numpy_under_any_layout(comm):
    rng, grids = np.random.default_rng(0), meshes(comm)
    for shape in [(), (0, 3), (7,), (5, 3, 4), (3, 2100), (70_001, 2)]:
        mesh, data = pick(rng, grids), np.random.default_rng(3).random(shape)
        layout, root = random_layout(rng, mesh, shape, "sum"), int(rng.integers(comm.size))
        assert_matches(mc.zeros(shape, mesh, layout), np.zeros(shape))
        assert_matches(mc.ones(shape, mesh, layout, dtype="i2"), np.ones(shape, "i2"))
        assert_matches(mc.full(shape, 2.5, mesh, layout), np.full(shape, 2.5))
        assert_matches(mc.full(shape, mesh, layout, fill_value=3), np.full(shape, 3))
        assert_matches(mc.arange(shape, mesh, layout), np.arange(data.size).reshape(shape))
        assert_matches(mc.random(shape, mesh, layout, seed=3), data)
        assert_matches(mc.random(shape, mesh, layout, "f2", seed=3), (np.floor(data * 2048) / 2048).astype("f2"))
        assert_matches(mc.shard(np.array(data, order="CF"[comm.rank % 2]), mesh, layout), data)
        assert_matches(mc.shard(data if comm.rank == root else None, mesh, layout, root=root), data)


@pytest.mark.ranks(3)
def test_arange_and_unseeded_random(comm):
    mesh = comm.mesh(x=3)
    for limits, dtype in [
        ((7,), None),
        ((2, -9, -3), None),
        ((0.1, 3, 0.3), None),
        ((1, 9, 0.7), "f4"),
        ((3, 1), "u1"),
    ]:
        assert_matches(mc.arange(*limits, mesh, ("x",), dtype=dtype), np.arange(*limits, dtype=dtype))
    one, other = (mc.random(4, mesh, (None,)).local for _ in range(2))
    assert np.array_equal(one, comm.broadcast(one)) and not np.array_equal(one, other)


@pytest.mark.ranks(4)
def test_a_mistake_on_one_rank_is_an_error_on_all(comm):
    mesh, odd, data = comm.mesh(x=2, y=2), comm.rank == 1, np.zeros((4, 4))
    a = mc.shard(data, mesh, ("x", None))
    for mistake, message in [
        (lambda: comm.mesh(x=3 if odd else 4), "on rank 1: .*needs 3 ranks"),
        (lambda: comm.mesh(**{"xy"[odd]: 4}), r"rank 1: the start of mesh\(Mesh\(y=4\)"),
        (lambda: mc.shard(data + odd, mesh, ("x", None)), "rank 0, rank 2, rank 3 against rank 1"),
        (lambda: mc.shard(data[odd:], mesh, ("x", None)), r"rank 1: .*\(3, 4\)"),
        (lambda: mc.shard(None if odd else data, mesh, ("x", None)), "on rank 1: .*object"),
        (lambda: mc.shard(data, mesh, ("x", "z" if odd else None)), "on rank 1: .*no axis 'z'"),
        (lambda: mc.shard(data, mesh, ("x", None), root=int(odd)), "root=1"),
        (lambda: mc.shard(data[0], mesh, ("x", None), root=1), "on rank 1: .*2 entries"),
        (lambda: mc.from_local(data[odd:], mesh, ("x", None)), r"\(4, 4\) and \(3, 4\)"),
        (lambda: mc.from_local(data + odd, mesh, ("x", None)), "rank 0 against rank 1"),
        (lambda: mc.from_local(data.astype("f4" if odd else "f8"), mesh, ("x", "y")), "rank 1: .*float32"),
        (lambda: mc.zeros(-1 if odd else 4, mesh, ("x",)), "on rank 1: .*negative"),
        (lambda: mc.zeros(1 << 50 if odd else 4, mesh, ("x",)), "on rank 1: .*allocate"),
        (lambda: mc.full(4, int(odd), mesh, ("x",)), r"rank 1: the start of full\(1"),
        (lambda: mc.random(4, mesh, ("x",), seed=None if odd else 0), "rank 1: .*seed=None"),
        (lambda: a.reshard(("x", None) if odd else (None, "x")), "differ in their arguments"),
        (lambda: a.reshard(("y",) if odd else (None, None)), "on rank 1: .*1 entries"),
        (lambda: np.exp(a.reshard(("x", "y")).sum(int(odd))), "rank 1: the start of allreduce.*pending on y"),
        (lambda: a.cumsum(0) if odd else a[1:] + a[:-1], "rank 1: the start of allgather"),
        (lambda: a.gather(root=9 if odd else 0), "on rank 1: .*not 9"),
    ]:
        with pytest.raises(mc.Error, match=message):
            mistake()
    assert_matches(a.reshard((None, "y")), data)


@pytest.mark.ranks(2)
def test_a_check_has_its_own_name_in_errors_and_traces(comm):
    a = mc.arange(6, comm.mesh(x=2), ("x",))
    with pytest.raises(mc.MismatchError, match=r"(?s)rank 0: the start of gather\(int64 \(6,\).*rank 1: gather\("):
        comm.gather(a.local) if comm.rank else a.gather(root=0)
    with comm.trace() as trace:
        a.gather()
    assert [(event.collective, bool(event.sent)) for event in trace.events] == [
        ("the start of gather", False),
        ("allgather", True),
    ]
