import time

import numpy as np
import pytest
from oracle import assert_same, data

from mpicoll import communicator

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


@pytest.mark.ranks(2)
def test_repeated_and_other_messages_keep_one_order_when_the_sender_runs_far_ahead(comm):
    rng = np.random.default_rng(0)
    lengths, tags = rng.choice([0, 3, 3, 3, 5, 7000, 200_000, 300_000], 600), rng.choice(2, 600).tolist()
    messages = [(tag, data(number, length)) for number, (tag, length) in enumerate(zip(tags, lengths, strict=True))]
    if comm.rank == 0:
        for tag, message in messages:
            comm.send(message, 1, tag)
    else:
        # The first half is received as it comes, and the rest tag by tag.
        for tag, message in messages[:300] + sorted(messages[300:], key=lambda pair: pair[0]):
            assert_same(comm.recv(0, tag, out=np.empty_like(message) if len(message) % 2 else None), message)


@pytest.mark.ranks(2)
def test_a_repeated_exchange_still_notices_another_shape_or_dtype(comm):
    other, grid = 1 - comm.rank, data(comm.rank, (6, 6))
    out = np.empty(6, np.float32)
    for column in range(4):
        assert_same(comm.sendrecv(grid[:, column], other, other, out=out), data(other, (6, 6))[:, column])
    for _ in range(3):
        with pytest.raises(TypeError, match="int32"):
            comm.sendrecv(np.arange(6, dtype=np.int32), other, other, out=out)
        assert_same(comm.recv(other), np.arange(6, dtype=np.int32))


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("in_place", [False, True])
def test_repeated_large_exchanges_whether_or_not_the_ranks_come_together(comm, in_place):
    right, left, rng = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size, np.random.default_rng(0)
    for _ in range(8):
        lengths = rng.choice([5, 270_001, 600_000], 1 if in_place else comm.size)
        own, theirs = (data(rank, lengths[rank % len(lengths)]) for rank in (comm.rank, left))
        for turn, late in enumerate(rng.integers(4 * comm.size, size=12)):
            x = own + turn
            comm.barrier()
            time.sleep(0.002) if late == comm.rank else None
            assert_same(comm.sendrecv(x, right, left, out=x if in_place else None), theirs + turn)


@pytest.mark.ranks(2)
def test_a_repeated_large_exchange_needs_no_python(comm, monkeypatch):
    if comm.local_size < 2:
        pytest.skip("needs both ranks on one node")
    other, slow_calls, slow = 1 - comm.rank, [], communicator.send_and_receive
    monkeypatch.setattr(communicator, "send_and_receive", lambda *a, **k: slow_calls.append(1) or slow(*a, **k))
    x, out = data(comm.rank, 2_200_003), np.empty(2_200_003, np.float32)
    for _ in range(200):  # until both happen to come together
        slow_calls.clear()
        comm.barrier()
        comm.sendrecv(x, other, other, out=out)
        if comm.allreduce(not slow_calls, "all"):
            break
        out.fill(0)
    assert_same(out, data(other, 2_200_003))
