import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import (
    DTYPES,
    LAYOUTS,
    MOVEMENTS,
    REDUCERS,
    REDUCTIONS,
    algorithms_of,
    assert_same,
    data,
    expected,
    inputs,
    laid_out,
    ops_of,
)

from mpicoll.reduction.ops import OPS

pytestmark = pytest.mark.ranks(1, 2, 3, 4, 5)
SHAPES = st.lists(st.integers(0, 7), max_size=3).map(tuple) | st.tuples(st.integers(0, 9000))


def test_the_oracle_knows_every_op():
    assert REDUCERS.keys() == OPS.keys()


def check_twice(comm, collective, xs, layout, out_layout, algorithm, **options):
    """The second call is a replay, on other values."""
    for values in (xs, [np.flip(x).copy() if x.ndim else x for x in xs]):
        wanted = expected(collective, values, comm.rank, **options)
        x = laid_out(values[comm.rank], layout)
        x.flags.writeable = False
        out = None if out_layout is None or wanted is None else laid_out(np.zeros_like(wanted), out_layout)
        result = getattr(comm, collective)(x, out=out, algorithm=algorithm, **options)
        assert_same(result, wanted)
        assert out is None or result is out


@settings(max_examples=60)
@given(draw=st.data())
def test_random_calls(each_comm, draw):
    comm, draw = each_comm, draw.draw
    collective, dtype = draw(st.sampled_from(REDUCTIONS + MOVEMENTS)), draw(st.sampled_from(DTYPES))
    shape, options = draw(SHAPES), {}
    if collective in ("reduce_scatter", "scatter", "alltoall"):
        shape = shape or (3,)
    if collective in REDUCTIONS:
        options["op"] = draw(st.sampled_from(ops_of(dtype)))
    if collective in ("reduce", "broadcast", "gather", "scatter"):
        options["root"] = draw(st.integers(0, comm.size - 1))
    if collective in ("reduce_scatter", "allgather", "gather", "scatter") and shape:
        options["axis"] = draw(st.integers(-len(shape), len(shape) - 1))
    if collective == "scan":
        options["exclusive"] = draw(st.booleans())
    shapes = [list(shape) for _ in range(comm.size)]
    if collective in ("allgather", "gather", "alltoall") and shape:
        for own in shapes:
            own[options.get("axis", 0)] = draw(st.integers(0, max(shape)))
    xs = [data(rank, own, dtype) for rank, own in enumerate(shapes)]
    layouts = [draw(st.tuples(st.sampled_from(LAYOUTS), st.sampled_from([None, *LAYOUTS]))) for _ in xs]
    check_twice(comm, collective, xs, *layouts[comm.rank], draw(st.sampled_from(algorithms_of(collective))), **options)


@pytest.mark.parametrize("collective", REDUCTIONS + MOVEMENTS)
def test_every_algorithm_at_lengths_around_the_pieces(each_comm, collective):
    for turn, length in enumerate((0, 1, 29, 2049, 32769, 400_003)):
        xs = inputs(each_comm.size, length)
        rooted = {"root": turn % each_comm.size} if collective in ("reduce", "broadcast", "gather", "scatter") else {}
        for algorithm in algorithms_of(collective):
            result = getattr(each_comm, collective)(xs[each_comm.rank], algorithm=algorithm, **rooted)
            assert_same(result, expected(collective, xs, each_comm.rank, **rooted))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_op_and_dtype(comm, dtype):
    for op in ops_of(dtype):
        for length, algorithm in ((67, "auto"), (20_001, "auto"), (67, "ring")):
            check_twice(comm, "allreduce", inputs(comm.size, length, dtype), "c", None, algorithm, op=op)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("collective", ["allreduce", "reduce", "scan", "broadcast"])
def test_large_arrays_that_some_rank_must_repack(each_comm, collective):
    for shape, layout in (((700_001,), "strided"), ((3, 401, 701), "fortran"), ((2, 300_001), "swapped")):
        mine = layout if each_comm.rank == 1 else "c"
        check_twice(each_comm, collective, inputs(each_comm.size, shape), mine, mine, "auto")
