import ast
import json
import os
import signal
import sys
from pathlib import Path

import pytest

from mpicoll.launching.launcher import find_launcher
from mpicoll.launching.threads import THREAD_VARIABLES, usable_cores

ROOT = Path(__file__).parents[2]
AWKWARD = [":", "", "-n", "7", "a b", "--", "-m", "--help", "--mca", "$HOME;'\"%41+", "é\n"]

SHOW_ARGUMENTS = """
import json, os, sys
import neighbour
print(json.dumps([sys.argv[1:], __name__, os.path.isabs(__file__), sys.modules["__main__"].__file__ == __file__]))
"""

WAIT_FOR_EVER = """
import time
import mpicoll as mc
comm = mc.world()
comm.barrier()
if comm.rank == 0:
    print(*{line.split()[-1] for line in open("/proc/self/maps")}, flush=True)
    comm.barrier()
time.sleep(100)
"""


@pytest.mark.parametrize("target", [["scripts/show.py"], ["-m", "show"]], ids=["script", "module"])
def test_script_runs_as_python_would_run_it(cli, tmp_path, target):
    home = tmp_path / Path(target[-1]).parent
    home.mkdir(exist_ok=True)
    (home / "show.py").write_text(SHOW_ARGUMENTS)
    (home / "neighbour.py").touch()
    done = cli("run", "-n", 3, *target, *AWKWARD)
    assert done.returncode == 0, done.stderr
    assert list(map(json.loads, done.stdout.splitlines())) == [[AWKWARD, "__main__", True, True]] * 3


def test_exit_status_is_kept(job):
    done = job("import sys, mpicoll; sys.exit(7 if mpicoll.world().rank == 1 else 0)")
    assert done.returncode == 7


def test_traceback_starts_in_the_script(job):
    done = job("from mpi4py import MPI\n1 / (MPI.COMM_WORLD.rank - 1)\nMPI.COMM_WORLD.barrier()")
    assert done.returncode == 1
    assert "rank 1" in done.stderr and "ZeroDivisionError" in done.stderr and "script.py" in done.stderr
    assert "worker.py" not in done.stderr and "runpy" not in done.stderr


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(("leave", "status"), [("sys.exit(5)", 5), ("sys.exit(0)", 1), ("1 / 0", 1)])
def test_rank_that_leaves_before_starting_mpi_ends_the_job(job, leave, plain, status):
    source = f"""
        import os, sys
        import mpicoll as mc
        if os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK")) == "1":
            {leave}
        mc.world().barrier()
    """
    done = job(source, plain=plain)
    assert (done.returncode, done.survivors) == (status, [])
    assert "rank 1 of 2 exited" in done.stderr and "before starting MPI" in done.stderr


def test_ranks_that_fail_at_about_the_same_time_before_starting_mpi_all_say_so(job):
    source = """
        import os, time, mpicoll
        time.sleep(0.4 * int(os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK"))))
        1 / 0
    """
    done = job(source, plain=True)
    assert (done.returncode, done.stderr.count("before starting MPI")) == (1, 2)


def test_rank_that_leaves_before_its_first_communicator_ends_the_job(job):
    source = "import sys, mpicoll; from mpi4py import MPI; sys.exit(5) if MPI.COMM_WORLD.rank else mpicoll.world()"
    done = job(source, plain=True)
    assert (done.returncode, done.survivors) == (5, [])
    assert "rank 1 of 2 exited with status 5" in done.stderr


@pytest.mark.parametrize(
    "source",
    [
        "import contextlib\nwith contextlib.suppress(SystemExit): sys.exit(3)",
        "import threading; threading.Thread(target=sys.exit, args=[3]).start()",
        "os.wait() if os.fork() else sys.exit(3)",
        "import subprocess; subprocess.run([sys.executable, '-c', 'import mpi4py.MPI'], close_fds=False, check=True)",
    ],
    ids=["caught", "in a thread", "in a child", "a child uses MPI"],
)
def test_ranks_that_never_need_mpi_end_quietly(job, source):
    done = job(f"import os, sys, mpicoll\n{source}", plain=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("number", "plain"),
    [(signal.SIGINT, False), (signal.SIGTERM, False), (signal.SIGKILL, False), (signal.SIGKILL, True)],
)
def test_signal_to_the_launcher_leaves_no_process_and_no_file(job, number, plain, shm_files_left):
    mapped = []

    def interrupt(launcher):
        mapped.extend(launcher.stdout.readline().split())
        os.killpg(launcher.pid, number)

    done = job(WAIT_FOR_EVER, plain=plain, meanwhile=interrupt, timeout=10)
    assert mapped and done.returncode != 0 and done.survivors == []
    assert shm_files_left(mapped) == []


def test_rank_behind_a_wrapper_joins_the_job_and_dies_with_the_launcher(command, tmp_path):
    (tmp_path / "script.py").write_text(WAIT_FOR_EVER.replace("comm.barrier()", "assert comm.allreduce(1) == 2", 1))
    (tmp_path / "wrapper.sh").write_text(f'"{sys.executable}" script.py\necho done\n')

    def kill(launcher):
        assert launcher.stdout.readline()
        os.killpg(launcher.pid, signal.SIGKILL)

    done = command(*find_launcher().command(2, ["sh", "wrapper.sh"]), meanwhile=kill, timeout=10)
    assert (done.returncode, done.survivors) == (-signal.SIGKILL, [])


@pytest.mark.parametrize(("plain", "chosen"), [(False, None), (True, None), (False, "2")])
def test_blas_threads_are_shared_out_unless_the_user_chose(job, plain, chosen):
    source = """
        import os, numpy, threadpoolctl, mpicoll
        comm = mpicoll.world()
        import scipy.linalg  # brings a second BLAS, loaded after the start
        if comm.rank == 0:
            print([len(os.sched_getaffinity(0)), [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]])
    """

    env = dict.fromkeys(THREAD_VARIABLES) | {"OPENBLAS_NUM_THREADS": chosen}
    bound_to, threads = ast.literal_eval(job(source, plain=plain, env=env).stdout)
    assert set(threads) == {min(bound_to, 2 if chosen else max(1, usable_cores() // 2))}


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["-n", "0", "script.py"], "whole number from 1"),
        (["-n", "2"], "nothing to run"),
        (["-n", "2", "missing.py"], "there is no script 'missing.py'"),
        (["-n", "2", "python", "script.py"], "Leave out `python`"),
        (["-n", "2", "--hostfile", "missing", "-m", "this"], "cannot read the host file missing"),
    ],
)
def test_bad_command_line_is_refused(cli, words, complaint):
    done = cli("run", *words)
    assert done.returncode != 0 and complaint in done.stderr and "Traceback" not in done.stderr


def test_host_file_reaches_the_launcher(cli, tmp_path):
    (tmp_path / "hosts").write_bytes(b"\xef\xbb\xbf# this machine\r\nlocalhost slots=2\r\n")
    (tmp_path / "size.py").write_text("from mpi4py import MPI; print(MPI.COMM_WORLD.size)")
    done = cli("run", "-n", 3, "--hostfile", "hosts", "size.py")
    assert (done.returncode, done.stdout.split()) == (0, ["3"] * 3)


def test_launch_script_runs_the_example(command):
    example = ROOT / "examples/data_parallel.py"
    done = command(
        ROOT / "launch/local.sh", 3, example, "--samples", 301, "--steps", 60, env={"PYTHON": sys.executable}
    )
    assert done.returncode == 0, done.stderr
    assert "[101, 100, 100] samples" in done.stdout and "gets the same weights" in done.stdout
