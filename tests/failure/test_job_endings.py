import signal
import time
from pathlib import Path
from textwrap import dedent

import pytest

START = """
import os, signal, sys, time
import numpy as np
import mpicoll as mc
comm = mc.world()
comm.allreduce(1)
"""


@pytest.fixture
def run(job):
    """Runs under a bare launcher, and checks that nothing is left behind."""

    def run(source, ranks=2, start=START, plain=True, **options):
        finished = job(start + dedent(source), ranks, plain=plain, **options)
        assert not finished.survivors
        assert not list(Path("/dev/shm").glob("*mpicoll*"))
        return finished

    return run


def test_an_uncaught_exception_ends_the_job_with_all_output(run, engine, tmp_path):
    finished = run("""
        print("logged by", comm.rank)
        if comm.rank == 1:
            time.sleep(0.2)
            results = open("results", "w")
            results.write(str(time.time()))
            raise KeyError("no such sample")
        comm.barrier()
    """)
    assert time.time() - float((tmp_path / "results").read_text()) < 5
    assert finished.returncode == 1
    assert "uncaught exception on rank 1 of 2" in finished.stderr
    assert "KeyError: 'no such sample'" in finished.stderr
    assert finished.stdout.count("logged by") == 2


@pytest.mark.parametrize(
    "source",
    [
        "from mpi4py import MPI; import mpicoll as mc; 1 / MPI.COMM_WORLD.rank; mc.world()",
        START + "sys.excepthook = sys.__excepthook__; 1 / comm.rank; time.sleep(60)",
        START
        + "import threading; threading.Thread(target=lambda: 1 / int(comm.scan(comm.rank))).start(); time.sleep(60)",
    ],
    ids=["before the first communicator", "hook replaced", "in a thread"],
)
def test_exceptions_in_odd_places_end_the_job(run, source):
    finished = run(source, start="")
    assert finished.returncode == 1
    assert "ZeroDivisionError" in finished.stderr
    assert "uncaught exception on rank 0" in finished.stderr


def test_an_exception_ends_a_job_started_through_a_wrapper(run):
    inner = START + "1 / comm.rank; comm.barrier()"
    finished = run(
        f"import subprocess, sys; subprocess.run([sys.executable, '-c', {inner!r}], close_fds=False)", start=""
    )
    assert finished.returncode != 0
    assert "ZeroDivisionError" in finished.stderr


def test_a_rank_that_runs_out_of_batches_is_named(run, engine):
    finished = run("for batch in range(3 - (comm.rank == 1)): comm.allreduce(np.ones(3))", ranks=3)
    assert finished.returncode == 1
    assert "rank 1 exited while" in finished.stderr
    assert "allreduce at" in finished.stderr
    assert "collective call 4 " in finished.stderr


def test_an_exit_status_is_kept(run):
    finished = run("sys.exit(3) if comm.rank else comm.recv(1)", plain=False)
    assert finished.returncode == 3
    assert "rank 1 exited with status 3" in finished.stderr


@pytest.mark.parametrize("death", ["os.kill(os.getpid(), signal.SIGKILL)", "os._exit(0)", "os._exit(5)"])
def test_a_rank_that_dies_ends_the_job(run, engine, death):
    assert run(f"{death} if comm.rank else comm.barrier()").returncode != 0


def test_an_exit_fails_only_the_waits_that_need_that_rank(run, engine):
    finished = run(
        """
        part = comm.split(comm.rank == 0)
        if comm.rank == 0:
            comm.send("parting words", 1)
            sys.exit()
        time.sleep(0.6 * (comm.rank == 2))
        print(part.allreduce(1), comm.recv(0 if comm.rank == 1 else None))
        """,
        ranks=3,
    )
    assert finished.returncode == 0, finished.stderr
    assert "parting words" in finished.stdout


@pytest.mark.parametrize("target", ["launcher", "rank"])
def test_ctrl_c_ends_a_waiting_job(run, tmp_path, target):
    def interrupt(job):
        marker, deadline = tmp_path / "pid", time.monotonic() + 25
        while not (marker.exists() and marker.read_text()) and time.monotonic() < deadline:
            time.sleep(0.05)
        time.sleep(0.2)
        pid = job.pid if target == "launcher" else int(marker.read_text())
        next(process for process in job.processes() if process.pid == pid).send_signal(signal.SIGINT)

    source = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if comm.rank == 0:
            with open("pid", "w") as marker:
                marker.write(str(os.getpid()))
        comm.recv(0) if comm.rank else comm.barrier()
    """
    assert run(source, meanwhile=interrupt).returncode != 0


def test_a_long_wait_reports_once_and_goes_on(run, engine):
    source = "time.sleep(2 * (comm.rank == 0)); print(comm.allreduce(1))"
    finished = run(source, ranks=3, env={"MPICOLL_REPORT_AFTER": 0.7})
    assert finished.returncode == 0
    assert finished.stdout.count("3") == 3
    assert finished.stderr.count("script.py:7 is still waiting after 0.7 s: rank 0 never arrived") == 1


def test_forked_children_and_pools_leave_the_job_alone(run):
    source = """
        import multiprocessing, os, sys
        import numpy as np
        import mpicoll as mc

        def world_size(_):
            return mc.world().size

        if __name__ == "__main__":
            comm, x = mc.world(), np.ones(3)
            comm.allreduce(x)
            if (child := os.fork()) == 0:
                try:
                    comm.allreduce(x)
                except mc.Error as error:
                    sys.exit(7 if "forked" in str(error) else 1)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
            with multiprocessing.get_context("fork").Pool(1) as pool:
                assert pool.map(abs, [-1]) == [1]
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert pool.map(world_size, [0]) == [1]
            assert comm.allreduce(x).sum() == 6
    """
    finished = run(source, start="")
    assert finished.returncode == 0, finished.stderr


def test_an_application_may_start_and_finalize_mpi_itself(run):
    source = """
        import mpi4py
        mpi4py.rc.initialize = mpi4py.rc.finalize = False
        from mpi4py import MPI
        import mpicoll as mc
        MPI.Init()
        comm = mc.Communicator(MPI.COMM_WORLD)
        assert comm.allreduce(1) == 2
        MPI.Finalize()
        try:
            comm.allreduce(1)
        except mc.Error as error:
            print(error)
        comm.close()
    """
    finished = run(source, start="")
    assert (finished.returncode, finished.stderr) == (0, "")
    assert finished.stdout.count("MPI has been finalized") == 2


@pytest.mark.slow
def test_thousands_of_communicators_closed_or_dropped(run):
    source = """
        import gc
        from mpi4py import MPI
        for turn in range(3000):
            with mc.Communicator(MPI.COMM_WORLD) as whole:
                assert whole.allreduce(1) == 2
            dropped = comm.split(0) if turn % 4 else mc.Communicator(MPI.COMM_WORLD)
            if comm.rank == 0 and turn % 500 == 0:
                gc.collect()
        print(len(os.listdir("/proc/self/fd")) < 200, open("/proc/self/maps").read().count("memfd:mpicoll") < 10)
    """
    finished = run(source, timeout=240)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("True") == 4
