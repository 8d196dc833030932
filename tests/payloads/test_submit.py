import concurrent.futures
import gc
import sys
import threading
import time
import weakref

import numpy as np
import pytest

import mpicoll as mc


@pytest.mark.ranks(1, 3)
def test_calls_run_in_order_and_may_be_awaited_in_any(each_comm):
    comm, x = each_comm, np.ones(50_000)
    futures = [comm.submit(comm.allreduce, x, out=x) for _ in range(4)]
    futures.append(comm.submit(comm.allgather, comm.rank))
    order = np.random.default_rng(comm.rank).permutation(5)
    results = {index: futures[index].result() for index in order}
    assert all(isinstance(future, concurrent.futures.Future) for future in futures)
    assert results[0] is x and (x == comm.size**4).all()
    assert results[4].tolist() == list(range(comm.size))


@pytest.mark.ranks(2)
def test_a_blocking_call_queues_behind_even_when_it_would_replay(each_comm):
    comm, x = each_comm, np.ones(4)
    comm.allreduce(x, out=x)
    comm.allreduce(x, out=x)
    comm.submit(time.sleep, 0.05 * comm.rank)
    future = comm.submit(comm.allreduce, x, "prod", out=x)
    comm.allreduce(x, out=x)
    assert future.done() and (x == 32).all()


@pytest.mark.ranks(2)
def test_one_rank_may_submit_what_another_calls(comm):
    x = np.full(3, comm.rank + 1)
    total = comm.submit(comm.allreduce, x).result() if comm.rank else comm.allreduce(x)
    assert total.tolist() == [3, 3, 3]


@pytest.mark.ranks(2)
def test_the_call_finishes_while_the_caller_makes_none(each_comm):
    comm, out = each_comm, np.zeros(1 << 18)
    future = comm.submit(comm.allreduce, np.ones(1 << 18), out=out)
    while not future.done():
        time.sleep(0.001)
    assert (out == 2).all()


@pytest.mark.ranks(2)
def test_buffers_live_until_the_call_is_done_and_no_longer(comm):
    gate = threading.Event()
    comm.submit(gate.wait)
    x = np.full(1000, 2.0)
    alive, future = weakref.ref(x), comm.submit(comm.allreduce, x)
    del x
    gc.collect()
    assert alive() is not None and not future.cancel()
    with pytest.raises(TimeoutError):
        future.result(0.01)
    gate.set()
    assert (future.result() == 4).all()
    assert alive() is None


@pytest.mark.ranks(2)
def test_an_error_comes_through_the_future_with_the_line_that_submitted(each_comm):
    comm = each_comm
    bad, line = comm.submit(comm.allreduce, np.ones(2 + comm.rank)), sys._getframe().f_lineno
    good = comm.submit(comm.allreduce, 1)
    assert good.result() == 2
    with pytest.raises(mc.MismatchError, match=rf"rank 1: allreduce\(shape \(3,\).* at .*test_submit.py:{line}"):
        bad.result()


@pytest.mark.ranks(2)
def test_close_waits_and_raises_the_error_that_nobody_read(comm):
    part = comm.split(0)
    assert isinstance(part.submit(part.allreduce, 1, "read").exception(), ValueError)
    part.submit(part.allreduce, 1, "unread")
    last = part.submit(part.allreduce, 1)
    with pytest.raises(ValueError, match="unknown op 'unread'"):
        part.close()
    assert last.result(0) == 2
    part.close()
    with pytest.raises(mc.Error, match="closed"):
        part.submit(part.barrier)


@pytest.mark.ranks(2)
def test_a_timeout_names_the_rank_and_the_line(each_comm, comm):
    if comm.rank == 0:
        each_comm.timeout = 0.1
        futures = [each_comm.submit(each_comm.barrier) for _ in range(2)]
        with pytest.raises(mc.CollectiveTimeout, match=r"barrier at .*test_submit.py:\d+ timed out") as caught:
            futures[0].result()
        assert caught.value.missing == [1] and isinstance(futures[1].exception(), mc.CollectiveTimeout)
    comm.barrier()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("waits", [True, False])
def test_a_failed_guard_interrupts_submitted_calls(each_comm, waits):
    comm, part = each_comm, each_comm.split(0)
    with pytest.raises(KeyError if comm.rank == 1 else mc.RankError, match="lost"), comm.guard():
        never = part.submit(part.recv, (comm.rank + 1) % 3)
        if comm.rank == 1:
            raise KeyError("lost")
        future = comm.submit(comm.allreduce, np.ones(100_000))
        if waits:
            future.result()
    assert never.done()
    assert comm.submit(comm.allreduce, 1).result() == part.allreduce(1) == 3
    part.close()
    comm.close()


@pytest.mark.ranks(2)
def test_what_submit_refuses(comm):
    other = comm.split(0)
    with pytest.raises(ValueError, match="another communicator"):
        comm.submit(other.barrier)
    with pytest.raises(TypeError, match="takes a call"):
        comm.submit(np.ones(3))
    with pytest.raises(mc.Error, match="queued behind"):
        comm.submit(lambda: comm.submit(comm.barrier).result()).result()


@pytest.mark.ranks(1)
def test_the_thread_ends_with_its_communicator(comm):
    part = comm.split(0)
    thread = part.submit(threading.current_thread).result()
    del part
    thread.join(5)
    assert not thread.is_alive()


@pytest.mark.ranks(1)
def test_the_thread_works_on_the_callers_stream(comm, cupy):
    with cupy.cuda.Stream() as stream:
        assert comm.submit(cupy.cuda.get_current_stream).result() is stream


START = "import os, sys, time, numpy as np, mpicoll as mc\ncomm = mc.world()\n"


@pytest.mark.parametrize("ranks", [None, 2])
def test_exit_raises_the_error_that_nobody_read(job, ranks):
    finished = job(START + "comm.submit(comm.allreduce, 1, 'nonsense')", ranks, plain=True)
    assert finished.returncode != 0
    assert "unknown op 'nonsense'" in finished.stderr and "script.py:3" in finished.stderr


@pytest.mark.parametrize("ending", ["", "from mpi4py import MPI; MPI.Finalize()"])
def test_exit_sees_submitted_calls_through(job, ending):
    source = """if comm.rank == 0:
    comm.submit(comm.allreduce, np.ones(100_000), algorithm="ring")
else:
    time.sleep(0.4)
    print(comm.allreduce(np.ones(100_000), algorithm="ring").sum())
"""
    finished = job(START + source + ending, plain=True)
    assert (finished.returncode, finished.stdout.strip()) == (0, "200000.0"), finished.stderr


def test_a_failing_exit_does_not_wait_for_submitted_calls(job):
    finished = job(START + "comm.barrier() if comm.rank else (comm.submit(comm.recv, 1), sys.exit(3))")
    assert finished.returncode == 3 and "rank 0 exited" in finished.stderr


def test_a_forked_child_cannot_wait_for_the_parents_call(job):
    source = """comm.submit(time.sleep, 0.3)
future = comm.submit(comm.allreduce, 1)
if os.fork() == 0:
    for attempt in (future.result, comm.barrier, lambda: comm.submit(comm.barrier)):
        try:
            attempt()
        except mc.Error as error:
            print("forked" in str(error))
    comm.close()
    sys.exit(0)
assert os.wait()[1] == 0 and future.result() == 2
"""
    finished = job(START + source)
    assert finished.returncode == 0 and finished.stdout.count("True") == 6, finished.stderr


def test_without_thread_support_submit_makes_the_call_at_once(job):
    source = "future = comm.submit(comm.allreduce, 1)\nassert future.done() and future.result() == 2"
    finished = job(START + source, env={"MPI4PY_RC_THREAD_LEVEL": "funneled"})
    assert finished.returncode == 0, finished.stderr
