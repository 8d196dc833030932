import gc
import tracemalloc
import weakref

import numpy as np
import pytest
from layouts import assert_matches, meshes, pick, random_layout, spread

import mpicoll as mc
from mpicoll.sharding import transfer
from mpicoll.sharding.routes import reshard_bytes


def bytes_sent(comm, work):
    with comm.trace() as trace:
        work()
    return int(comm.allreduce(sum(sum(event.sent.values()) for event in trace.events)))


def peak_bytes(work):
    work()
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@pytest.mark.ranks(1, 3, 4)
def test_any_layout_to_any_other(comm, monkeypatch):
    monkeypatch.setattr(transfer, "_SMALLEST_ROUND", 64)  # so that small arrays take several rounds
    rng, grids = np.random.default_rng(comm.size), meshes(comm)
    for _ in range(40):
        shape = tuple(rng.integers(0 if rng.random() < 0.2 else 1, 8, rng.integers(4)).tolist())
        data = rng.integers(-50, 50, shape).astype(pick(rng, ["f8", "i4", ">f4", "f2", "?", "c8"]))
        a, mesh = spread(rng, pick(rng, grids), data), pick(rng, grids)
        op = pick(rng, ["sum", "prod", "max", "min"]) if data.dtype.isnative else None
        layout = random_layout(rng, pick(rng, [a.mesh, a.mesh, mesh]), shape, op)
        b = a.reshard(layout)
        assert b.spec == mc.Spec(shape, layout, data.dtype)
        assert_matches(b, data)
        root = int(rng.integers(comm.size))
        whole = b.gather(root)
        assert np.array_equal(whole, data) if comm.rank == root else whole is None


@pytest.mark.ranks(4)
def test_only_what_must_move_is_sent(comm):
    rng, mesh, data = np.random.default_rng(0), comm.mesh(x=2, y=2), np.arange(9 * 7 * 5.0).reshape(9, 7, 5)
    for _ in range(15):
        a, layout = (mc.shard(data, mesh, random_layout(rng, mesh, data.shape)), random_layout(rng, mesh, data.shape))
        b = a.reshard(layout)
        missing = int(comm.allreduce(np.setdiff1d(b.local, a.local).nbytes))
        assert (
            bytes_sent(comm, lambda a=a, layout=layout: a.reshard(layout)) == missing == reshard_bytes(a.spec, b.spec)
        )


@pytest.mark.ranks(3)
def test_shifts_exchange_only_the_edges(comm):
    u, row = mc.random((300, 10), comm.mesh(x=3), ("x", None), seed=0), 80

    def stencil():
        u[1:-1] += u[2:] - 2 * u[1:-1] + u[:-2]

    assert bytes_sent(comm, lambda: u[5:-7:2].T.copy() * 2) == 0
    assert bytes_sent(comm, lambda: u[1:] - u[:-1]) == bytes_sent(comm, lambda: np.diff(u, axis=0)) == 2 * row
    assert bytes_sent(comm, lambda: np.roll(u, 1, 0)) == 3 * row
    for work in (stencil, lambda: np.pad(u, 1), lambda: np.pad(u, ((1, 1), (0, 0)), "wrap"), lambda: u.cumsum(0)):
        assert bytes_sent(comm, work) <= 10 * row


@pytest.mark.ranks(2, 4)
def test_peak_memory_stays_under_two_pieces(comm, tmp_path):
    mesh, path = comm.mesh(x=comm.size), comm.broadcast(tmp_path / "a.npy")
    a = mc.random((601, 703), mesh, ("x", None), seed=0)
    columns = a.reshard((None, "x"))
    for work in [
        lambda: a.reshard((None, "x")),
        lambda: columns.reshard(("x", None)),
        lambda: a.reshape(703, 601)[::1],
        lambda: a[::-1],
        lambda: a.T.reshard(("x", None)),
        lambda: mc.random(a.shape, mesh, (None, "x"), seed=1),
        lambda: mc.save(path, columns),
        lambda: mc.load(path, mesh, (None, "x")),
    ]:
        assert peak_bytes(work) < 2 * a.local.nbytes


@pytest.mark.ranks(4)
def test_gathering_and_exact_sums_make_no_needless_copy_of_the_whole(comm):
    mesh = comm.mesh(x=4)
    wide = mc.random((16, 50_000), mesh, ("x", None), seed=0)
    columns = wide.reshard((None, "x"))
    assert peak_bytes(lambda: mc.reduce_axis(wide, axis=0, exact=True)) < wide.nbytes
    assert peak_bytes(columns.gather) < 2 * wide.nbytes and np.array_equal(columns.gather(), wide.gather())
    assert peak_bytes(lambda: columns.gather(0)) < (2 * wide.nbytes if comm.rank == 0 else columns.local.nbytes)


@pytest.mark.ranks(4)
def test_every_engine(each_comm):
    mesh, data = each_comm.mesh(x=2, y=2), np.arange(35.0).reshape(5, 7)
    a = mc.shard(data, mesh, ("x", "y"))
    assert_matches((a.reshard(("y", "x"))[::-1] @ a.T).cumsum(0).mean(1), (data[::-1] @ data.T).cumsum(0).mean(1))
    with pytest.raises(mc.MismatchError):
        a.gather(each_comm.rank)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", ["U3", "M8[s]", "i2,f8", "g"])
def test_any_dtype_moves(comm, dtype):
    data = np.arange(20).reshape(4, 5).astype(dtype)
    a = mc.shard(data, comm.mesh(x=3), ("x", None))
    assert_matches(a.reshard((None, "x")), data)
    assert_matches(np.roll(a, 1, 0)[[3, 0]].T, np.roll(data, 1, 0)[[3, 0]].T)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("value", [np.int64(7), np.float32(0.1), np.float64(-0.0)])
def test_replicated_to_pending_and_back_is_exact(comm, value):
    mesh = comm.mesh(x=3)
    parts = mc.shard(np.full(2, value), mesh, (None,)).reshard(mc.Layout(mesh, (None,), partial={"x": "sum"}))
    with pytest.raises(ValueError, match="sum pending on x"):
        _ = parts.local
    assert parts.reshard((None,)).local.tobytes() == np.full(2, value).tobytes()


@pytest.mark.ranks(2)
def test_results_never_share_memory_with_their_source(comm):
    data = np.zeros(4)
    a = mc.shard(data, comm.mesh(x=2), (None,))
    for other in (a.reshard((None,)).local, a.reshard(("x",)).local, a.gather(), data):
        other[...] = 1
    assert not a.any()


@pytest.mark.ranks(2)
def test_dropped_meshes_let_their_communicators_go(comm):
    alive = []
    for _ in range(40):
        part = comm.split(0)
        assert float(mc.ones(3, part.mesh(x=2), ("x",)).sum()) == 3
        alive.append(weakref.ref(part))
    gc.collect()
    assert sum(part() is not None for part in alive) <= 17
    assert all(comm.mesh(x=2) is comm.mesh(x=2) for _ in range(1500))


@pytest.mark.ranks(4)
def test_ops_that_read_an_array_as_flat_do_not_gather_its_columns(comm):
    data = np.random.default_rng(0).random((40, 40))
    a = mc.shard(data, comm.mesh(x=4), (None, "x"))
    for op, most in [
        (lambda a: np.roll(a, 41), 0.2),
        (lambda a: a.take([5, -1, 77]), 0.1),
        (lambda a: np.einsum("ii", a), 0.1),
        (lambda a: np.vdot(a, data.ravel()), 0.1),
        (lambda a: a[a > 0.5], 0.9),
    ]:
        assert_matches(op(a), op(data), close=True)
        assert bytes_sent(comm, lambda op=op: op(a)) < most * data.nbytes


@pytest.mark.ranks(3)
def test_sums_by_label_and_masked_columns_leave_the_rows_where_they_are(comm):
    def by_label(x, labels, table):
        totals = np.zeros_like(table)
        np.add.at(totals, labels, x)
        return totals

    rng, mesh = np.random.default_rng(0), comm.mesh(x=3)
    arrays = rng.random((2000, 6)), rng.integers(0, 4, 2000), rng.random((4, 6))
    specs = ("x", None), ("x",), (None, None)
    sharded = [mc.shard(array, mesh, spec) for array, spec in zip(arrays, specs, strict=True)]
    for op in [
        by_label,
        lambda x, labels, table: mc.grad(lambda t: (t[labels] * x).sum())(table),
        lambda x, labels, table: x[labels == 1, 1:4],
    ]:
        assert_matches(op(*sharded), op(*arrays), close=True)
        assert bytes_sent(comm, lambda op=op: op(*sharded) ** 2) < 2000


@pytest.mark.ranks(2)
def test_grids_are_cut_like_any_of_their_vectors(comm):
    xs, ys = np.arange(3.0), np.arange(5)
    grids = np.meshgrid(xs, mc.shard(ys, comm.mesh(x=2), ("x",)))
    assert_matches(grids, np.meshgrid(xs, ys))
    assert [grid.layout.spec for grid in grids] == [("x", None)] * 2
