from functools import partial

import numpy as np
import pytest

import mpicoll as mc

REPEATS = range(3)  # the first is planned, and the others are replayed


@pytest.mark.ranks(2)
def test_a_receivers_placeholder_does_not_decide_the_type(each_comm):
    for sent, placeholder in [(np.array(5), 0), (np.int64(5), np.array(0)), (np.arange(2), 0)]:
        for _ in REPEATS:
            arrived = each_comm.broadcast(placeholder if each_comm.rank else sent)
            assert type(arrived) is type(sent)
            np.testing.assert_array_equal(arrived, sent, strict=True)


@pytest.mark.ranks(2)
def test_an_out_of_a_subclass_is_itself_returned(comm, tmp_path):
    out = np.memmap(tmp_path / f"out{comm.rank}", np.float64, "w+", shape=2)
    for _ in REPEATS:
        assert comm.allreduce(np.ones(2), out=out) is out
        assert comm.reduce(np.ones(2), out=out) is (None if comm.rank else out)
        assert out.tolist() == [2, 2]
        assert comm.allgather(float(comm.rank), out=out) is out
        assert out.tolist() == [0, 1]


@pytest.mark.ranks(2)
def test_functions_match_by_what_they_do_and_not_by_where_they_were_written(comm):
    x = np.full(2, 3.0)
    for differing in [
        (lambda a, b: a + b, lambda a, b: a * b),
        (lambda a, b: a + b + 1, lambda a, b: a + b + 2),
        (lambda a, b: np.fmin(a, b), lambda a, b: np.fmax(a, b)),
        (partial(np.fmin), partial(np.fmax)),
    ]:
        with pytest.raises(mc.MismatchError, match="differ in op"):
            comm.allreduce(x, differing[comm.rank])
    if comm.rank == 0:
        assert comm.reduce(x, lambda a, b: a * b).tolist() == [9, 9]
    else:
        assert comm.reduce(x, lambda left, right: left * right) is None


@pytest.mark.ranks(2)
def test_numpys_error_state_cannot_fail_one_rank_alone(each_comm):
    huge = np.full(3, 1e300)
    with np.errstate(all="raise"):
        for op in ("max", np.fmax):
            for x, out in [(huge, np.zeros(3, "f4")), ({"a": huge}, {"a": np.zeros(3, "f4")})]:
                each_comm.reduce(x, op, out=out)
                assert each_comm.rank or np.isinf(out if x is huge else out["a"]).all()
        out = mc.Ragged(np.zeros(3, "f4"), [[0, 3]])
        each_comm.reduce(mc.Ragged(huge, [[0, 3]]), out=out)
        assert each_comm.rank or np.isinf(out.values).all()
    each_comm.barrier()
