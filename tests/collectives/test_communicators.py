import time

import numpy as np
import pytest
from oracle import algorithms_of, assert_same

import mpicoll as mc


@pytest.mark.ranks(4)
def test_split_orders_by_key_and_counts_roots_within_the_group(each_comm):
    comm = each_comm
    part = comm.split(None if comm.rank == 0 else comm.rank // 2, key=-comm.rank)
    if comm.rank == 0:
        assert part is None
    else:
        assert_same(part.allgather(comm.rank), np.array([1] if comm.rank == 1 else [3, 2]))
        assert part.broadcast(comm.rank) == (1 if comm.rank == 1 else 3)
        assert 0 <= part.local_rank < part.local_size <= part.size


@pytest.mark.ranks(3)
def test_nobody_leaves_a_barrier_before_the_last_arrives(each_comm):
    for turn, algorithm in enumerate(algorithms_of("allreduce")):
        time.sleep(0.02 * (each_comm.rank == turn % 3))
        arrived = time.time()
        each_comm.barrier(algorithm=algorithm)
        left = time.time()
        assert left >= each_comm.allreduce(arrived, "max")


@pytest.mark.ranks(2)
def test_a_closed_communicator_says_so_and_its_parts_go_on(each_comm):
    x = np.ones(1)
    with each_comm as comm:
        part = comm.split(0)
        comm.allreduce(x)
    comm.close()
    for call in (lambda: comm.allreduce(x), lambda: comm.send(1, 0), lambda: comm.split(0)):
        with pytest.raises(mc.Error, match="closed"):
            call()
    assert part.allreduce(1) == 2


@pytest.mark.ranks(2)
def test_one_rank_without_shared_memory_puts_all_on_messages(comm, monkeypatch):
    def refuse(*arguments):
        raise PermissionError("not allowed")

    if comm.local_size < comm.size:
        pytest.skip("the ranks are on several nodes")
    assert comm.engine == "shared memory"
    if comm.rank == 1:
        monkeypatch.setattr("os.posix_fallocate", refuse)
    part = comm.split(0)
    assert part.engine.startswith("messages, because rank 1 cannot map")
    assert part.allreduce(part.rank + 1) == 3


@pytest.mark.ranks(2)
def test_more_kinds_of_call_than_are_remembered(comm):
    for length in [*range(1, 1300), 1, 2]:
        for _ in range(2):
            assert comm.allreduce(np.full(length, length))[-1] == 2 * length
