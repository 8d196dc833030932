import numpy as np
import pytest
from oracle import assert_same, data

pytestmark = pytest.mark.ranks(2, 3)


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7), (300, 1001)], ids=str)
def test_shift_round_a_ring(comm, shape):
    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    x = data(comm.rank, shape)
    assert_same(comm.sendrecv(x.T, right, left), data(left, shape).T)
    assert comm.sendrecv(x, right, left, out=x) is x
    assert_same(x, data(left, shape))


def test_none_skips_a_half(comm):
    arrived = comm.sendrecv(
        comm.rank, comm.rank + 1 if comm.rank + 1 < comm.size else None, comm.rank - 1 if comm.rank else None
    )
    assert arrived == (comm.rank - 1 if comm.rank else None)


def test_ranks_that_all_send_first_do_not_deadlock(comm):
    comm.send(data(comm.rank, 1 << 20), (comm.rank + 1) % comm.size)
    assert_same(comm.recv((comm.rank - 1) % comm.size), data((comm.rank - 1) % comm.size, 1 << 20))


def test_tags_and_communicators_keep_messages_apart_and_in_order(each_comm):
    comm, other = each_comm, each_comm.split(0)
    if comm.rank == 0:
        other.send("other", 1)
        for number in range(3):
            comm.send(data(number, 100_000), 1, tag=10**9)
        comm.send({"last": None}, 1)
    comm.barrier()
    if comm.rank == 1:
        assert comm.recv(0) == {"last": None}
        for number in range(3):
            assert_same(comm.recv(0, tag=10**9), data(number, 100_000))
        assert other.recv(0) == "other"


def test_a_message_that_does_not_fit_out_is_not_lost(comm):
    if comm.rank == 0:
        comm.send(np.arange(4.0), 1)
    elif comm.rank == 1:
        with pytest.raises(ValueError, match=r"shape \(3,\).*shape \(4,\)"):
            comm.recv(0, out=np.empty(3))
        with pytest.raises(TypeError, match="int64"):
            comm.recv(0, out=np.empty(4, np.int64))
        assert_same(comm.recv(0), np.arange(4.0))
    with pytest.raises(ValueError, match="dest=7 is not a rank"):
        comm.send(1, 7)
