import time

import pytest
from mpi4py import MPI

import mpicoll as mc


@pytest.mark.ranks(2, 3)
def test_a_rank_that_has_not_heard_of_a_timeout_just_closes(each_comm):
    if each_comm.rank == 0:
        each_comm.timeout = 0.05
        with pytest.raises(mc.CollectiveTimeout):
            each_comm.barrier()
    else:
        time.sleep(0.7)
    each_comm.close()
    with pytest.raises(mc.Error, match="closed"):
        each_comm.barrier()


@pytest.mark.ranks(2)
def test_close_itself_can_time_out(each_comm):
    if each_comm.rank == 0:
        each_comm.timeout = 0.05
        with pytest.raises(mc.CollectiveTimeout, match="rank 1 never arrived"):
            each_comm.close()
    MPI.COMM_WORLD.Barrier()
    each_comm.close()


@pytest.mark.parametrize("before", ["mc.world()", "mc.world().close()"])
def test_an_exit_fails_the_wait_for_a_new_communicator(job, before):
    done = job(
        f"""
        import mpicoll as mc
        from mpi4py import MPI
        backwards = MPI.COMM_WORLD.Split(0, -MPI.COMM_WORLD.rank)
        {before}
        if backwards.rank == 1:
            mc.Communicator(backwards)
        """,
        plain=True,
    )
    assert done.returncode and not done.survivors
    assert "rank 0 exited while rank 1 was waiting for it" in done.stderr


@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("comm.recv(0)", 1)])
def test_a_clean_exit_from_a_with_block_fails_only_the_waits_that_need_that_rank(job, ending, status):
    done = job(
        f"""
        import sys, time, mpicoll as mc
        with mc.world() as comm:
            if comm.rank == 0:
                comm.send("the last word", 1)
                sys.exit()
            time.sleep(0.3)
            print(comm.recv(0))
            {ending}
        """,
        plain=True,
    )
    assert (done.returncode, done.stdout.splitlines()[0]) == (status, "the last word")
    assert ("rank 0 exited" in done.stderr) == bool(status)


def test_a_failing_exit_before_the_first_communicator_ends_the_job(job):
    done = job(
        """
        import sys, mpicoll as mc
        from mpi4py import MPI
        sys.exit(3) if MPI.COMM_WORLD.rank else mc.world()
        """
    )
    assert (done.returncode, done.survivors) == (3, [])
    assert "rank 1 of 2 exited with status 3" in done.stderr


def test_a_failing_exit_is_named_though_no_call_waits_for_it(job):
    done = job("import sys, time, mpicoll as mc\nsys.exit(3) if mc.world().rank else time.sleep(1.5)")
    assert done.returncode == 3
    assert "rank 1 exited with status 3 before the others" in done.stderr
