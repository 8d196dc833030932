import re

import numpy as np
import pytest

import mpicoll as mc

pytestmark = pytest.mark.ranks(2, 3)


def ones(length=1000, dtype=np.float32):
    return np.ones(length, dtype)


def read_only(array):
    array.flags.writeable = False
    return array


# What rank 1 does while the others call `allreduce(ones(), out=out)`, and what all of them must then be told.
ODD_CALLS = {
    "shape": (lambda comm, out: comm.allreduce(ones(998)), ["(1000,)", "(998,)"]),
    "size class": (lambda comm, out: comm.allreduce(ones(1 << 20)), ["(1000,)", "(1048576,)"]),
    "same bytes": (lambda comm, out: comm.allreduce(ones(dtype=np.int32)), ["float32", "int32"]),
    "same size": (lambda comm, out: comm.allreduce(ones((10, 100))), ["(10, 100)"]),
    "op": (lambda comm, out: comm.allreduce(ones(), "max", out=out), ["'sum'", "'max'"]),
    "algorithm": (lambda comm, out: comm.allreduce(ones(), out=out, algorithm="ring"), ["'auto'", "'ring'"]),
    "result type": (lambda comm, out: comm.allreduce(ones(), out=ones(dtype=np.float64)), ["float64"]),
    "call": (lambda comm, out: comm.broadcast(ones(), out=out), ["allreduce(", "broadcast("]),
    "barrier": (lambda comm, out: comm.barrier(), ["barrier("]),
    "split": (lambda comm, out: comm.split(0), ["split("]),
    "close": (lambda comm, out: comm.close(), ["close("]),
    "unknown op": (lambda comm, out: comm.allreduce(ones(), "add"), ["unknown op 'add'"]),
    "read-only out": (lambda comm, out: comm.allreduce(ones(), out=read_only(ones())), ["read-only"]),
    "short out": (lambda comm, out: comm.allreduce(ones(), out=ones(3)), ["(3,)"]),
    "not an array": (lambda comm, out: comm.allreduce(None), ["NoneType"]),
    "bad dtype": (lambda comm, out: comm.allreduce(ones(), dtype="float33"), ["float33"]),
}


@pytest.mark.parametrize("kind", ODD_CALLS)
def test_all_ranks_are_told_and_nothing_is_touched(each_comm, kind):
    comm, (odd_call, words) = each_comm, ODD_CALLS[kind]
    for _ in range(2):  # the second time, the usual call is replayed
        out = np.full(1000, -1, np.float32)
        with pytest.raises(mc.MismatchError) as caught:
            odd_call(comm, out) if comm.rank == 1 else comm.allreduce(ones(), out=out)
        assert all(word in str(caught.value) for word in words), caught.value
        assert re.search(r"\n  rank 1: \w+\(.* at .*test_mismatch.py:\d+", str(caught.value))
        assert (out == -1).all()
        assert (comm.allreduce(ones(), out=out) == comm.size).all()


def test_two_calls_that_both_replay_still_mismatch(each_comm):
    xs = ones(4), ones(5)
    for x in xs * 2:
        each_comm.allreduce(x)
    with pytest.raises(mc.MismatchError, match="differ in shape"):
        each_comm.allreduce(xs[each_comm.rank % 2])


def test_roots(each_comm):
    comm = each_comm
    with pytest.raises(mc.MismatchError, match="differ in root"):
        comm.broadcast(ones(), root=comm.rank)
    with pytest.raises(ValueError, match="root=9 is not a rank") as caught:
        comm.reduce(ones(), root=9)
    assert not isinstance(caught.value, mc.MismatchError)
    with pytest.raises(ValueError, match="on rank 1: root=-1"):
        comm.gather(ones(), root=-(comm.rank == 1))


def test_a_receivers_buffer_must_fit(each_comm):
    comm = each_comm
    with pytest.raises(mc.MismatchError, match=r"rank 1: broadcast\(shape \(9,\), dtype int64"):
        comm.broadcast(ones(9, np.int64) if comm.rank == 1 else ones(4))
    with pytest.raises(TypeError, match="on rank 1: out has dtype int32"):
        comm.broadcast(ones(4), out=ones(4, np.int32) if comm.rank == 1 else None)


def test_gather_lengths_may_differ_but_nothing_else(each_comm):
    with pytest.raises(mc.MismatchError, match="apart from axis 0"):
        each_comm.allgather(ones((2, 3 + each_comm.rank)))
    with pytest.raises(mc.MismatchError, match="dtype"):
        each_comm.allgather(ones(2, np.float64 if each_comm.rank else np.float32))


def test_what_arrives_may_change_from_call_to_call(each_comm):
    comm = each_comm
    for length in (3, 3, 5, 3, 70_000, 5):
        assert comm.broadcast(np.arange(length) if comm.rank == 0 else None).tolist() == list(range(length))
        assert len(comm.allgather(ones(length if comm.rank else 2))) == 2 + length * (comm.size - 1)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda comm: comm.alltoall(ones(), algorithm="tree"), ValueError, "does not apply to alltoall"),
        (lambda comm: comm.allreduce(ones(), algorithm="star"), ValueError, "unknown algorithm"),
        (lambda comm: comm.allreduce(ones(), "bitwise_or"), TypeError, "not defined for dtype float32"),
        (lambda comm: comm.allreduce(np.array(["a"])), TypeError, "not defined for dtype"),
        (lambda comm: comm.reduce_scatter(ones(), axis=1), ValueError, "axis=1 is out of range"),
        (lambda comm: comm.scatter(np.array(1)), ValueError, "out of range"),
        (lambda comm: comm.broadcast(lambda: 0), TypeError, "cannot send a function"),
    ],
)
def test_bad_arguments(comm, call, error, words):
    with pytest.raises(error, match=words) as caught:
        call(comm)
    assert isinstance(caught.value, mc.Error)
    assert comm.allreduce(1) == comm.size
