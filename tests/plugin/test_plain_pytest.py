import os
import signal
import time

import pytest


@pytest.mark.ranks(1, 2, 3)
def test_marker_gives_that_many_ranks(comm, request):
    assert request.node.name.endswith(f"[{comm.size}ranks]")
    assert comm.allgather(comm.rank).tolist() == list(range(comm.size))


def test_one_job_serves_many_tests_and_is_replaced_after_a_crash_or_deadlock(suite, tmp_path):
    source = """
        @pytest.fixture(scope="module")
        def local():
            yield
            open("local-torn-down", "w")

        def test_here(local): pass

        @pytest.mark.ranks(2)
        @pytest.mark.parametrize("step", ["a", "b", "crash", "c", "deadlock", "d"])
        def test_steps(step):
            from mpi4py import MPI
            world = MPI.COMM_WORLD
            if world.rank == 1:
                print("about to", step, flush=True)
                with open("pids", "a") as file:
                    print(os.getpid(), file=file)
                if step == "crash":
                    os.abort()
                assert step != "deadlock"
            world.barrier()
    """
    (tmp_path / "test_zlater.py").write_text("import os\ndef test_later(): assert os.path.exists('local-torn-down')")
    run = suite(source)
    assert [name for name, outcome in run.outcomes.items() if outcome != "passed"] == [
        "test_steps[2ranks-crash]",
        "test_steps[2ranks-deadlock]",
    ], run.output
    crash, deadlock = (run.cases[f"test_steps[2ranks-{step}]"].text for step in ("crash", "deadlock"))
    assert "rank 1 ended during the test" in crash and "about to crash" in crash and "Fatal Python error" in crash
    assert "rank 1 failed" in deadlock and "rank 0 was stuck" in deadlock and "world.barrier()" in deadlock
    pids = (tmp_path / "pids").read_text().split()
    assert [pids.index(pid) for pid in pids] == [0, 0, 0, 3, 3, 5]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ranks_do_not_outlive_pytest(suite, tmp_path, number):
    def interrupt(pytest_process):
        while not (tmp_path / "started").exists() and pytest_process.poll() is None:
            time.sleep(0.05)
        os.kill(pytest_process.pid, number)

    source = "@pytest.mark.ranks(2)\ndef test_sleeps():\n    open('started', 'w')\n    time.sleep(1000)"
    assert suite(source, meanwhile=interrupt).returncode in (pytest.ExitCode.INTERRUPTED, -signal.SIGKILL)


def test_a_crash_before_any_communicator_leaves_no_shared_memory_file(suite, tmp_path, shm_files_left):
    source = """
        @pytest.mark.ranks(2)
        def test_crashes():
            with open("maps", "a") as file:
                file.write(open("/proc/self/maps").read())
            os.abort()
    """
    assert suite(source).outcomes == {"test_crashes[2ranks]": "failure"}
    mapped = (tmp_path / "maps").read_text().split()
    assert shm_files_left(mapped) == []


def test_merely_installed_it_loads_next_to_nothing(suite):
    source = """
        import sys

        @pytest.fixture
        def comm(): return "a fixture of the suite's own"

        def test_modules(comm):
            assert not {"mpi4py", "numba", "numpy", "psutil"} & set(sys.modules)
            ours = {name for name in sys.modules if name.startswith("mpicoll.") and name.count(".") > 1}
            assert ours == {"mpicoll.failure.process", "mpicoll.launching.task", "mpicoll.testing.plugin"}
    """
    assert suite(source, env={"SLURM_STEP_NUM_TASKS": 4}).outcomes == {"test_modules": "passed"}


def test_comm_without_the_marker_is_a_world_of_one(suite):
    assert suite("def test_alone(comm): assert comm.allreduce(5) == 5").outcomes == {"test_alone": "passed"}


def test_missing_mpi_fails_only_the_tests_that_need_it(suite):
    run = suite("@pytest.mark.ranks(2)\ndef test_a(): pass\ndef test_b(): pass", env={"MPI4PY_LIBMPI": "/nowhere"})
    assert run.outcomes == {"test_a[2ranks]": "failure", "test_b": "passed"}
    assert "pip install mpich" in run.output


def test_test_that_the_ranks_do_not_have_fails(suite):
    run = suite("@pytest.mark.ranks(1)\n@pytest.mark.parametrize('n', [os.getpid()])\ndef test_a(n): pass")
    assert list(run.outcomes.values()) == ["failure"] and "rank 0 did not collect this test" in run.output


def test_pytest_exit_on_a_rank_stops_the_run(suite):
    run = suite("pytestmark = pytest.mark.ranks(1)\ndef test_a(): pytest.exit('enough')\ndef test_b(): pass")
    assert run.returncode == pytest.ExitCode.INTERRUPTED and "rank 0 stopped the run: enough" in run.output
    assert list(run.outcomes) == ["test_a[1ranks]"]


def test_bad_marker_is_refused(suite):
    run = suite("@pytest.mark.ranks([2, 3])\ndef test_a(): pass")
    assert run.returncode != 0 and "as in ranks(2, 3, timeout=10)" in run.output
