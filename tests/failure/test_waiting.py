import signal
import threading
import time

import numpy as np
import pytest

import mpicoll as mc


@pytest.mark.ranks(4)
@pytest.mark.parametrize("algorithm", ["auto", "ring"])
def test_a_timeout_names_the_absent_rank_and_the_late_rank_cannot_pair(comm, each_comm, algorithm):
    x = np.ones(3)
    each_comm.allreduce(x, algorithm=algorithm)
    each_comm.timeout = 0.2
    if comm.rank == 2:
        comm.barrier()
    with pytest.raises(mc.CollectiveTimeout, match="rank 2 never arrived") as caught:
        each_comm.allreduce(x, algorithm=algorithm)
    assert caught.value.missing == [2]
    assert "rank 2: in barrier at" in str(caught.value)
    if comm.rank != 2:
        comm.barrier()
    with pytest.raises(mc.CollectiveTimeout, match="cannot be used any more"):
        each_comm.allreduce(x, algorithm=algorithm)
    each_comm.close()


@pytest.mark.ranks(3)
def test_a_timeout_names_a_rank_that_is_computing(each_comm):
    each_comm.timeout = 0.1
    time.sleep(1.2 * (each_comm.rank == 0))
    with pytest.raises(mc.CollectiveTimeout) as caught:
        each_comm.barrier()
    assert caught.value.missing == [0]


@pytest.mark.ranks(2)
def test_recv_times_out(each_comm):
    each_comm.timeout = 0.1
    with pytest.raises(mc.CollectiveTimeout, match="recv at"):
        each_comm.recv(1 - each_comm.rank)


@pytest.mark.ranks(2)
def test_a_long_wait_sleeps_and_moves_the_users_own_messages(each_comm):
    from mpi4py import MPI

    data, user = np.ones(1 << 20), MPI.COMM_WORLD
    if each_comm.rank == 0:
        request, started, used = user.Isend(data, 1), time.monotonic(), time.process_time()
        each_comm.barrier()
        assert time.process_time() - used < 0.1 * (time.monotonic() - started)
        request.Wait()
    else:
        time.sleep(1.5)
        user.Recv(data, 0)
        each_comm.barrier()


@pytest.mark.ranks(2)
def test_a_signal_interrupts_a_wait_and_the_other_rank_is_told(comm, each_comm):
    def ring(number, frame):
        raise InterruptedError("alarm")

    each_comm.barrier()
    if comm.rank == 0:
        earlier = signal.signal(signal.SIGUSR1, ring)
        threading.Timer(0.1, signal.raise_signal, [signal.SIGUSR1]).start()
        with pytest.raises(InterruptedError):
            each_comm.barrier()
        signal.signal(signal.SIGUSR1, earlier)
    comm.barrier()
    with pytest.raises(mc.RankError, match="rank 0 left"):
        each_comm.barrier()


@pytest.mark.ranks(2)
def test_a_thread_for_each_communicator(each_comm):
    totals = {}

    def work(part, length):
        totals[length] = sum(part.allreduce(np.full(length, turn)).sum() for turn in range(200))

    threads = [threading.Thread(target=work, args=(each_comm.split(0), length)) for length in (10, 20)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == {length: 2 * length * sum(range(200)) for length in (10, 20)}


@pytest.mark.ranks(2)
def test_two_threads_on_one_communicator_is_an_error_on_all_ranks(comm, each_comm):
    def call():
        with pytest.raises(mc.Error, match="two threads of rank 0"):
            each_comm.barrier()
        told.append(True)

    told = []
    each_comm.barrier()
    if comm.rank == 0:
        thread = threading.Thread(target=call)
        thread.start()
        time.sleep(0.2)
        call()
        thread.join()
    comm.barrier()
    call()
    assert len(told) == (3 if comm.rank == 0 else 1)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "5"])
def test_a_bad_timeout_is_refused(comm, timeout):
    with pytest.raises(mc.Error, match="timeout must be"):
        comm.timeout = timeout


@pytest.mark.ranks(2)
def test_a_repeated_send_raises_after_another_ranks_timeout(comm, each_comm):
    x, other = np.ones(3), 1 - comm.rank
    for _ in range(3):
        each_comm.sendrecv(x, other, other)
        each_comm.send(x, other, tag=1)
    each_comm.timeout = 0.1
    if comm.rank == 0:
        with pytest.raises(mc.CollectiveTimeout):
            each_comm.recv(1)
    comm.barrier()
    with pytest.raises(mc.CollectiveTimeout):
        each_comm.send(x, other, tag=1)
