import time

import numpy as np
import pytest

import mpicoll as mc

pytestmark = pytest.mark.ranks(3)

WAITS = {
    "allreduce": lambda comm: comm.allreduce(np.ones(3)),
    "large ring": lambda comm: comm.allreduce(np.ones(300_000), algorithm="ring"),
    "recv": lambda comm: comm.recv(1),
    "send": lambda comm: comm.send(np.ones(300_000), 1),
    "split": lambda comm: comm.split(0),
    "nothing": lambda comm: None,
}


def assert_works(comm):
    for algorithm in ("auto", "ring"):
        assert comm.allreduce(np.array([comm.rank]), algorithm=algorithm) == sum(range(comm.size))
    assert (
        comm.sendrecv(comm.rank, (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size)
        == (comm.rank - 1) % comm.size
    )


@pytest.mark.parametrize("wait", WAITS)
def test_an_exception_reaches_ranks_wherever_they_wait(each_comm, wait):
    comm = each_comm
    for delay in (0, 0.02):
        with pytest.raises(KeyError if comm.rank == 1 else mc.RankError) as caught, comm.guard():
            if comm.rank == 1:
                time.sleep(delay)
                raise KeyError("no such sample")
            WAITS[wait](comm)
        if comm.rank != 1:
            assert caught.value.rank == 1
            assert "KeyError: 'no such sample'" in str(caught.value)
            assert "test_guard.py" in str(caught.value)
        assert_works(comm)


def test_derived_communicators_are_reset(each_comm):
    part = each_comm.split(0, key=-each_comm.rank)
    with pytest.raises(mc.RankError if each_comm.rank else OSError) as caught, each_comm.guard():
        if each_comm.rank == 0:
            raise OSError("disk full")
        part.allreduce(1)
    assert each_comm.rank == 0 or caught.value.rank == 0
    assert_works(part)
    assert_works(each_comm)


def test_a_part_closed_by_the_exception_reports_the_first_cause(each_comm):
    with pytest.raises(mc.RankError if each_comm.rank else OSError) as caught:  # noqa: SIM117
        with each_comm.guard(), each_comm.split(0, key=-each_comm.rank) as part:
            if each_comm.rank == 0:
                raise OSError("disk full")
            part.allreduce(1)
    assert each_comm.rank == 0 or caught.value.rank == 0
    assert_works(each_comm)


def test_each_failing_rank_keeps_its_own_exception(each_comm):
    with pytest.raises(ValueError if each_comm.rank else mc.RankError, match=r"bad [12]"), each_comm.guard():
        if each_comm.rank:
            raise ValueError(f"bad {each_comm.rank}")
    assert_works(each_comm)


def test_nested_guards(each_comm):
    comm = each_comm
    with comm.guard():
        with pytest.raises((mc.RankError, ZeroDivisionError)), comm.guard():
            comm.allreduce(1 / comm.rank)
        assert_works(comm)
    with pytest.raises((mc.RankError, ZeroDivisionError)), comm.guard():
        inverse = 1 / comm.rank
        with comm.guard():
            comm.allreduce(inverse)
    with comm.guard():
        assert_works(comm)


def test_messages_from_before_the_guard_survive_and_those_inside_do_not(each_comm):
    comm = each_comm
    comm.send("before", 1 if comm.rank == 0 else None)
    with pytest.raises((mc.RankError, ZeroDivisionError)), comm.guard():
        comm.send("inside", 1 if comm.rank == 0 else None)
        comm.allreduce(1 / (comm.rank - 1))
    comm.send("after", 1 if comm.rank == 0 else None)
    if comm.rank == 1:
        assert [comm.recv(0), comm.recv(0)] == ["before", "after"]


def test_a_rank_that_skips_a_call_does_not_leave_the_guard_alone(each_comm):
    with pytest.raises(mc.MismatchError, match="end of guard"), each_comm.guard():
        if each_comm.rank:
            each_comm.barrier()
    assert_works(each_comm)


def test_swallowing_the_error_inside_the_guard_does_not_hide_it(each_comm):
    with pytest.raises((mc.RankError, ZeroDivisionError)), each_comm.guard():
        inverse = 1 / each_comm.rank
        for _ in range(2):
            with pytest.raises(mc.RankError):
                each_comm.allreduce(inverse)
    assert_works(each_comm)


def test_repeated_messages_are_dropped_only_if_sent_inside_the_guard(each_comm):
    def send(number):
        each_comm.send(np.array([number]), 1 if each_comm.rank == 0 else None)

    send(0)
    send(1)
    with pytest.raises((mc.RankError, ZeroDivisionError)), each_comm.guard():
        send(-1)
        each_comm.allreduce(1 / (each_comm.rank - 1))
    send(2)
    send(3)
    if each_comm.rank == 1:
        assert [each_comm.recv(0)[0] for _ in range(4)] == [0, 1, 2, 3]
