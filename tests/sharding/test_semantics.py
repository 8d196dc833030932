"""What programs count on beyond values: pending reductions, scalars, views, writes and errors."""

import math

import ml_dtypes
import numpy as np
import pytest
from layouts import assert_matches, meshes, pick, spread
from programs import Draw

import mpicoll as mc


def rows(comm, data):
    return mc.shard(data, comm.mesh(x=comm.size), ("x",) + (None,) * (np.ndim(data) - 1))


@pytest.mark.ranks(2)
def test_mean_over_unequal_and_empty_pieces_is_exact(comm):
    assert float(rows(comm, np.arange(5, dtype="f4")).mean()) == 2.0
    assert float(rows(comm, np.float32([7])).mean()) == 7.0
    data = np.random.default_rng(0).integers(100, size=(7, 50))
    assert_matches(rows(comm, data).mean(0), data.mean(0))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("source", ["i2", "f4"])
def test_the_mean_of_no_values_is_never_given_as_an_integer(comm, source):
    nothing = rows(comm, np.zeros((0, 3), source))
    with pytest.raises(ValueError, match="mean of no values"):
        mc.reduce_axis(nothing, "mean", 0, dtype=np.int16)
    with pytest.raises(ValueError, match="mean of no values"):
        nothing.mean(0, dtype=np.int16)
    assert mc.reduce_axis(nothing, "mean", 1, dtype=np.int16).shape == (0,)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("index", [-1, np.array(-1)])
def test_an_ellipsis_keeps_an_element_an_array_that_refuses_a_lossy_update(comm, index):
    a = rows(comm, np.arange(4))
    with pytest.raises(TypeError, match="Cannot cast"):
        a[index, ...] += 1.5
    a[index] += 1.5
    assert a.gather().tolist() == [0, 1, 2, 4]


@pytest.mark.ranks(3)
def test_a_sum_is_a_number_on_every_rank_and_on_one_alone(comm):
    a = rows(comm, np.ones((6, 1)))
    for one in (1, np.float32(1), np.array(1)):
        assert (a.sum() + one).item() == (a.sum(0) + one).item() == 7
    total = a.sum()
    with comm.trace() as trace:
        if comm.rank == 1:
            assert (float(total), int(total), bool(total), round(total), total.item()) == (6, 6, True, 6, 6)
            assert (f"{total:.2f}", str(total), repr(total), bool(total > 5)) == (
                "6.00",
                "6.0",
                "float64[] = 6.0",
                True,
            )
    assert not trace.events
    first = total
    total += 1
    assert (float(first), float(total)) == (6, 7)


@pytest.mark.ranks(2)
def test_a_sum_stands_in_for_a_numpy_scalar(comm):
    total, plain = rows(comm, np.ones(3, int)).sum(), np.zeros(4)
    plain += total
    plain[total] = total * 2
    assert plain.tolist() == [3, 3, 3, 6] and len(range(total)) == 3
    for convert in (np.asarray, np.sort):
        with pytest.raises(TypeError, match="gather"):
            convert(total)


@pytest.mark.ranks(2)
def test_a_pending_sum_that_is_used_twice_is_finished_once(comm):
    parts = rows(comm, np.ones((4, 3))).sum(0)
    with comm.trace() as trace:
        result = parts * parts + np.sqrt(parts)
    assert result.tolist() == [18] * 3 and len(trace.events) == 1
    parts[1:] += parts[:-1]
    assert (parts * parts).tolist() == [16, 64, 64]


@pytest.mark.ranks(2)
def test_a_pending_sum_is_finished_before_it_is_written(comm):
    mesh = comm.mesh(x=2)
    a = mc.from_local(np.array([5.0]), mesh, mc.Layout(mesh, (None,), partial={"x": "sum"}))
    view = a[:]
    np.clip(a, None, 2, out=a)
    assert (a.layout.partial, a.local.tolist(), view.tolist()) == ({}, [2], [2])


@pytest.mark.ranks(3)
def test_pieces_of_any_length(comm):
    a = mc.from_local(np.full(([4, 4, 1][comm.rank], 2), comm.rank), comm.mesh(x=3), ("x", None))
    assert (a.shape, a.layout.bounds[0]) == ((9, 2), (0, 4, 8, 9))
    assert (a + np.ones((9, 2))).local.shape == np.roll(a, 2, 0).local.shape == a.local.shape
    assert_matches(a + rows(comm, np.ones((9, 2), int)), np.repeat([[1, 1], [2, 2], [3, 3]], [4, 4, 1], 0))


@pytest.mark.ranks(4)
def test_reshaping_uneven_pieces_keeps_them_spread(comm):
    data = np.arange(15, dtype="f4").reshape(5, 3)
    for shape in [(15,), (3, 5)]:
        assert_matches(result := rows(comm, data).reshape(shape), data.reshape(shape))
        assert result.local.size <= 6


@pytest.mark.ranks(2)
def test_two_ranks_pitfalls(comm):
    assert [int(rows(comm, x).argmax()) for x in ([1, 2, 9, 3], [1, 9, 9, 3], [9, 2, np.nan, np.nan])] == [2, 1, 2]
    assert not rows(comm, [True, False]).all()
    columns = mc.shard(np.ones((2, 6)), comm.mesh(x=2), (None, "x"))
    assert (columns[:, :1].shape, columns[:, :1].local.shape) == ((2, 1), (2, 1 - comm.rank))
    assert repr(columns.sum(0)) == "float64[6@x]"
    data = np.arange(2 * 3 * 2 * 3 * 4, dtype="f4").reshape(3, 2, 2, 3, 4)
    assert_matches(rows(comm, data).transpose(0, 1, 4, 3, 2).reshard((None,) * 5), data.transpose(0, 1, 4, 3, 2))


@pytest.mark.ranks(2)
def test_text_never_communicates(comm):
    a = rows(comm, np.zeros((3, 2, 2), "f4"))
    row, pending, element = a[2], a.sum(0), a[2, 0, 0, ...]
    a += 1
    with comm.trace() as trace:
        texts = [str(a), repr(row), f"{pending}", repr(element), a.draw().splitlines()[0]]
    assert not trace.events
    expected = ["[3@x,2,2]", "[2,2]", "[2,2]{sum pending on x}", "[]", "[3@x,2,2] on Mesh(x=2)"]
    assert texts == [f"float32{text}" for text in expected]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_rounds_once(comm, dtype):
    a = rows(comm, np.array([[2048], [1], [-2048], [1], [0.5], [1]], dtype))
    for result in (a.sum(0), a.T @ np.ones(6, dtype), a.mean(0) * 6):
        assert float(result.item()) == pytest.approx(3.5, abs=0.02)
    assert a.sum(0).gather().dtype == dtype


@pytest.mark.ranks(3)
def test_long_sums_stay_accurate_and_exact_ones_ignore_the_sharding(comm):
    mesh = comm.mesh(x=3)
    assert mc.ones((2**25 + 4, 2), mesh, ("x", None), "f2").sum(0, "f4").tolist() == [2**25 + 4] * 2
    data = np.random.default_rng(0).normal(size=(500, 3)) * 10.0 ** np.random.default_rng(1).integers(-30, 30, (500, 3))
    for spec in [("x", None), (None, "x")]:
        a = mc.shard(data, mesh, spec)
        assert mc.reduce_axis(a, axis=0, exact=True).tolist() == [math.fsum(column) for column in data.T]
        assert mc.reduce_axis(a, axis=1, exact=True).tolist() == [math.fsum(row) for row in data]
        assert float(mc.reduce_axis(a, exact=True)) == math.fsum(data.flat)


def random_view(d, x):
    key, order, shape, axis = d.key(x.shape), d.rng.permutation(x.ndim), d.factored(x.size), d.int(0, x.ndim)
    views = [lambda a: a[key], lambda a: a.transpose(order), lambda a: a.reshape(shape), lambda a: a.ravel()]
    return d.one(views[0], *views, np.flip, lambda a: np.expand_dims(a, axis))


@pytest.mark.ranks(1, 4)
def test_views_of_views_and_their_base_see_each_others_writes(comm):
    grids = meshes(comm)
    for trial in range(200 if comm.size == 1 else 20):
        d = Draw(np.random.default_rng(trial))
        data = d.array(d.shape(1, least=2), ("i8",))
        pairs = [(data.copy(), spread(d.rng, pick(d.rng, grids), data))]
        for _ in range(4):
            plain, sharded = d.one(*pairs)
            view = random_view(d, plain)
            if np.ndim(view(plain)):
                pairs.append((view(plain), view(sharded)))
            for target in d.one(*pairs):
                target += np.arange(target.size).reshape(target.shape)
        for plain, sharded in pairs:
            assert_matches(sharded, plain)


MAKE_NEW_ARRAYS = [
    lambda a: a * 2,
    lambda a: a + np.ones(a.shape),
    lambda a: a[:1] + np.ones(a.shape, order="F"),
    lambda a: a.sum(1),
    lambda a: a.cumsum(0),
    lambda a: a.argmax(1),
    lambda a: a.copy(),
    lambda a: a.copy("F"),
    lambda a: a.astype("f4"),
    lambda a: a[:, [0, 1]],
    lambda a: a[np.arange(len(a)) > 0],
    lambda a: a @ a.mT,
    lambda a: np.copy(np.broadcast_to(a[0], a.shape)),
    lambda a: np.concatenate([a, a], 1),
    lambda a: np.stack([a, a], 1),
    lambda a: np.roll(a, 1, 1),
    lambda a: np.pad(a, 1),
    lambda a: np.tile(a, 2),
    lambda a: np.einsum("ijk->ki", a),
    np.ones_like,
    np.tril,
]


@pytest.mark.ranks(2)
def test_ravel_and_reshape_are_views_of_new_arrays_where_numpys_are(comm):
    def run(a, make, order):
        new = make(a.transpose(order))
        for number, view in enumerate([new.ravel(), new.T.ravel(), new.reshape(-1, new.shape[-1]), new.ravel("K")]):
            view[number % len(view)] -= 100**number
        return new

    data = np.arange(24.0).reshape(2, 3, 4)
    a = rows(comm, data)
    for make in MAKE_NEW_ARRAYS:
        for order in [(0, 1, 2), (2, 1, 0), (1, 2, 0)]:
            assert_matches(run(a, make, order), run(data, make, order))


@pytest.mark.ranks(2)
def test_zero_d_arrays_change_in_place_and_scalars_do_not(comm):
    def run(a, bias):
        values = [bias, bias.copy(), np.zeros_like(a.sum()), a[0, ...], a[1], a.sum()]
        for value in values:
            value += 1
            value.reshape(1)[0] += 10
        return [float(value) for value in values]

    data = np.arange(3.0)
    assert run(rows(comm, data), mc.zeros((), comm.mesh(x=2), ())) == run(data, np.zeros(()))


@pytest.mark.ranks(2)
def test_diagonals_and_real_conjugates_follow_their_base(comm):
    a = rows(comm, np.zeros((3, 3)))
    diagonals = a.diagonal(), np.einsum("ii->i", a)
    a.conj()[1] = 7
    assert [diagonal.tolist() for diagonal in diagonals] == [[0, 7, 0]] * 2


@pytest.mark.ranks(2)
def test_running_sums_with_their_start_and_products_of_stacked_vectors(comm):
    data = np.arange(24).reshape(2, 3, 4) % 5 + 1
    for function in [
        lambda a: np.cumulative_sum(a, axis=0, include_initial=True),
        lambda a: np.cumulative_prod(a[:, 0, 0], include_initial=True),
        lambda a: np.rollaxis(a, 2).clip(2, 3, dtype="f4"),
        *([lambda a: np.matvec(a, a[:, 0]), lambda a: np.vecmat(a[..., 0] * 1j, a)] * hasattr(np, "matvec")),
    ]:
        assert_matches(function(rows(comm, data)), function(data))


@pytest.mark.ranks(3)
def test_statements_that_write(comm):
    def run(u):
        u[1:-1] += 2 * u[:-2]
        u[1:] = u[:-1]
        u[::-1] *= u
        u[2][1] = -1
        u[3, 2] += 5
        u[[0, 4]] = u[[4, 0]]
        u[u > 500] = 0
        u[u < 100] += 3
        u[np.arange(7) % 2 == 0, 1:] = [8, 9]
        u[:, 0].fill(u.max())
        for row in u:
            row -= row[1]
        np.negative(u[:2], out=u[5:])
        return u, u[u > 0], u[u[:, 0] > 600]

    data = np.arange(21).reshape(7, 3)
    for spec in [("x", None), (None, "x")]:
        assert_matches(run(mc.shard(data, comm.mesh(x=3), spec)), run(data.copy()))


@pytest.mark.ranks(2)
def test_a_write_that_could_not_reach_the_base_raises(comm):
    a = rows(comm, np.zeros((4, 4)))
    for target in (np.broadcast_to(a, (2, 4, 4))[0], a.diagonal(), a[0].local, a[::-1][:2].local):
        with pytest.raises(ValueError, match="read-only"):
            target[...] = 1
    a[:, 1:].T.local[...] = 1
    assert a.sum(0).tolist() == [0, 4, 4, 4]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("use", [np.asarray, np.array, np.sort, np.linalg.inv, np.fft.fft, np.ones((4, 4)).__iadd__])
def test_nothing_gathers_silently(comm, use):
    with pytest.raises(TypeError, match=r"gather\(\)"):
        use(rows(comm, np.eye(4)))


@pytest.mark.ranks(2)
def test_errors_are_numpys_on_every_rank(comm):
    data = np.arange(3, dtype="i1").reshape(1, 3)  # so that rank 1 holds nothing
    for mistake in [
        lambda a: a + np.ones(2),
        lambda a: a + 300,
        lambda a: a**-1,
        lambda a: a**-a,
        lambda a: 2**-a,
        lambda a: a.__ipow__(np.int8([1, 1, -1])),
        lambda a: a.__iadd__(0.5),
        lambda a: a.__iadd__(np.ones((2, 3), "i1")),
        lambda a: a[1],
        lambda a: a[0, 0, 0],
        lambda a: a[0.5],
        lambda a: a[::0],
        lambda a: a[:, a[0] + 1],
        lambda a: a[np.ones(2, bool)],
        lambda a: a.__setitem__(0, 300),
        lambda a: a.__setitem__(0, "text"),
        lambda a: a.__setitem__(0, [1, 2]),
        lambda a: a.sum(2),
        lambda a: a.sum((0, 0)),
        lambda a: a[:0].max(),
        lambda a: a[:0].argmin(),
        lambda a: a.reshape(2, 2),
        lambda a: a.squeeze(1),
        lambda a: a @ a,
        lambda a: np.concatenate([a, a.T]),
        lambda a: np.einsum("ij,jk->q", a, a),
        lambda a: len(a.sum()),
        bool,
        float,
    ]:
        with pytest.raises((ValueError, TypeError, IndexError, OverflowError)) as expected:
            mistake(data.copy())
        with pytest.raises(next(kind for kind in expected.type.__mro__ if kind.__module__ == "builtins")):
            mistake(rows(comm, data))


@pytest.mark.ranks(2)
def test_a_rule_for_a_numpy_function_makes_that_function_work(comm, monkeypatch):
    from mpicoll.sharding.rule import FUNCTIONS

    monkeypatch.setitem(FUNCTIONS, np.sort, None)
    mc.register_rule(np.sort, "...i->...i", whole="i")
    data = np.random.default_rng(0).random((5, 4))
    for spec, result_spec in [(("x", None), ("x", None)), ((None, "x"), (None, None))]:
        assert_matches(result := np.sort(mc.shard(data, comm.mesh(x=2), spec)), np.sort(data))
        assert result.layout.spec == result_spec
