import itertools
import math

import numpy as np
import pytest
from oracle import REDUCTIONS, algorithms_of, laid_out
from slow_sums import BFLOAT16, FLOATS, assert_same_bits, exact_rows, hard_columns

import mpicoll as mc
from mpicoll.reduction.exact_kernels import ExactCombiner
from mpicoll.reduction.ops import OPS
from mpicoll.reduction.types import Form, reduction_for


def assert_exact_everywhere(comm, xs, op="sum", dtype=None):
    """Every reducing collective, by every algorithm that it has."""
    x, root, whole = xs[comm.rank], comm.size - 1, exact_rows(xs, op, dtype)
    calls = [
        ("allreduce", {}, whole),
        ("reduce", {"root": root}, whole if comm.rank == root else None),
        ("reduce_scatter", {"axis": -1}, np.array_split(whole, comm.size, -1)[comm.rank]),
        ("scan", {}, exact_rows(xs[: comm.rank + 1], op, dtype)),
        ("scan", {"exclusive": True}, exact_rows(xs[: comm.rank], op, dtype) if comm.rank else None),
    ]
    for name, options, expected in calls:
        for algorithm in algorithms_of(name):
            result = getattr(comm, name)(x, op, exact=True, dtype=dtype, algorithm=algorithm, **options)
            if expected is None:
                assert result is None
            else:
                assert_same_bits(result, expected)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(("dtype", "op"), [("f2", "sum"), (BFLOAT16, "mean"), ("f4", "sum"), ("f8", "sum")], ids=str)
def test_hard_sums(each_comm, dtype, op):
    xs = hard_columns(np.random.default_rng(0), dtype, each_comm.size, 2 * 151)
    assert_exact_everywhere(each_comm, xs.reshape(-1, 2, 151), op)


@pytest.mark.ranks(5)
def test_hard_means_where_partial_sums_meet(each_comm):
    assert_exact_everywhere(each_comm, hard_columns(np.random.default_rng(0), "f8", each_comm.size, 301), "mean")


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("source", "dtype", "op"), [("c16", None, "sum"), ("f8", BFLOAT16, "sum"), ("i8", "f8", "mean")], ids=str
)
def test_other_types(each_comm, source, dtype, op):
    xs = hard_columns(np.random.default_rng(1), "f8", each_comm.size, 400)
    assert_exact_everywhere(each_comm, xs.view(source), op, dtype)


@pytest.mark.ranks(5)
def test_without_compiled_kernels(comm, monkeypatch):
    monkeypatch.setattr("mpicoll.native.why_unavailable", lambda: "this test says so")
    with comm.split(0) as plain:
        for dtype, width in (("f4", 6), ("f8", 400)):
            assert_exact_everywhere(plain, hard_columns(np.random.default_rng(2), dtype, comm.size, width))


@pytest.mark.slow
@pytest.mark.ranks(1, 4, 10)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_type_on_more_rank_counts(each_comm, dtype):
    assert_exact_everywhere(each_comm, hard_columns(np.random.default_rng(3), dtype, each_comm.size, 300))


@pytest.mark.ranks(5)
@pytest.mark.parametrize("layout", ["c", "reversed"])
def test_long_arrays_in_place(each_comm, layout):
    xs = hard_columns(np.random.default_rng(4), "f8", each_comm.size, 101)
    for algorithm in ("auto", "ring"):
        x = laid_out(np.tile(xs[each_comm.rank], 3000), layout)
        assert each_comm.allreduce(x, exact=True, out=x, algorithm=algorithm) is x
        assert_same_bits(x, np.tile(exact_rows(xs), 3000))


@pytest.mark.ranks(3)
def test_shared_buffers_and_replays(comm):
    x, out = comm.empty(2000), comm.empty(2000)
    for seed, target in enumerate([out, out, x, x, None, None]):
        xs = hard_columns(np.random.default_rng(seed), "f8", comm.size, len(x))
        x[:] = xs[comm.rank]
        assert_same_bits(comm.allreduce(x, exact=True, out=target), exact_rows(xs))


@pytest.mark.ranks(4)
def test_bits_depend_neither_on_length_nor_on_what_is_joined(each_comm):
    x = np.random.default_rng(each_comm.rank).standard_normal(10**6, "f4")
    for algorithm in algorithms_of("allreduce"):
        whole = each_comm.allreduce(x, exact=True, algorithm=algorithm)
        for part in (slice(100), slice(100, 5000)):
            assert_same_bits(each_comm.allreduce(x[part], exact=True), whole[part])


@pytest.mark.ranks(4)
def test_cancellation_in_any_order(each_comm):
    for values, algorithm in itertools.product([(1e8, 1, -1e8, 1), (1, 1, 1e8, -1e8)], algorithms_of("allreduce")):
        assert each_comm.allreduce(np.float32(values[each_comm.rank]), exact=True, algorithm=algorithm) == 2
    values = [0.1, 1e100, 0.2, -1e100]
    assert each_comm.allreduce(values[each_comm.rank], exact=True) == math.fsum(values)


@pytest.mark.ranks(2)
def test_refusals_reach_every_rank(each_comm):
    x = np.ones(3)
    for name, op in itertools.product(REDUCTIONS, ("prod", "sum_sqr", np.hypot)):
        with pytest.raises(mc.Error, match="exact=True"):
            getattr(each_comm, name)(x, op, exact=True)
    with pytest.raises(mc.MismatchError, match="exact"):
        each_comm.allreduce(x, exact=each_comm.rank == 0)
    assert each_comm.allreduce(2**60 + 1, exact=True) == 2**61 + 2


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_the_sum_of_two_halves_is_not_rounded_twice(dtype):
    rng, combiner = np.random.default_rng(5), ExactCombiner(reduction_for(OPS["sum"], dtype), 2)
    xs, out = rng.integers(1 << 16, size=(2, 10**6), dtype="u2").view(dtype), np.empty(10**6, dtype)
    xs[:, 0] = -0.0
    combiner.kernel((Form.RAW, Form.RAW), (Form.FINAL,))([array.view("u1") for array in (*xs, out)], len(out))
    assert out.tobytes() == mc.reduce_axis(xs, axis=0, exact=True).tobytes()


def test_huge_values_are_left_in_doubt_only_where_a_sum_could_overflow():
    combiner = ExactCombiner(reduction_for(OPS["sum"], np.dtype("f8")), 32)
    xs, state, out = np.tile([1.1e304, 1e307, -1e307], (32, 1)), np.zeros((3, 3)), np.empty(3)
    for x in xs:
        buffers = [array.reshape(-1).view("u1") for array in (state, x, state, out)]
        combiner.kernel((Form.PARTIAL, Form.RAW), (Form.PARTIAL, Form.FINAL))(buffers, 3)
    assert out[0] == 32 * 1.1e304 and out.view("i8")[1:].tolist() == [-1, -1]
