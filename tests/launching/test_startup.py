import pytest

from mpicoll.launching.library import find_library

SHOW_SIZE = "from mpicoll.launching.startup import start_mpi; print(start_mpi().COMM_WORLD.size)"
ALLOCATION = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 4, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
STEP = ALLOCATION | {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 4}


@pytest.mark.parametrize(
    ("env", "launcher", "fix"),
    [
        ({"OMPI_COMM_WORLD_SIZE": 4, "OMPI_COMM_WORLD_RANK": 1}, "Open MPI's mpiexec", "mpicoll run -n 4"),
        ({"PMI_SIZE": 4, "PMI_RANK": 1}, "MPICH's mpiexec", "MPI4PY_LIBMPI"),
        (STEP, "srun", "srun --mpi="),
    ],
)
def test_tasks_that_are_each_a_world_of_one_are_refused(job, env, launcher, fix):
    done = job("import mpicoll; print(mpicoll.world().allreduce(1))", None, env=env)
    assert (done.returncode, done.stdout) == (1, "")
    assert all(text in done.stderr for text in ("LaunchError", f"{launcher} started 4", "size 1", "libmpi", fix))


def test_plain_python_leaves_no_shared_memory_file(job, shm_files_left):
    done = job("import mpicoll; mpicoll.world(); print(open('/proc/self/maps').read())", None)
    assert done.returncode == 0, done.stderr
    assert shm_files_left(done.stdout.split()) == []


def test_mpich_under_a_pmix_launcher_is_refused_before_it_can_abort(job):
    if find_library().vendor != "MPICH":
        pytest.skip("the other libraries take this for a world of one, or speak PMIx")
    done = job(SHOW_SIZE, None, env={"OMPI_COMM_WORLD_SIZE": 4, "PMIX_RANK": 0, "PMIX_NAMESPACE": "elsewhere"})
    assert "LaunchError: the launcher does not match the MPI library: Open MPI's mpiexec started 4" in done.stderr


def test_wrapper_that_closed_the_connection_is_named(job):
    done = job(SHOW_SIZE, None, env={"PMI_SIZE": 2, "PMI_RANK": 0, "PMI_FD": 99})
    assert "LaunchError" in done.stderr and "close_fds=False" in done.stderr


@pytest.mark.parametrize(
    "env",
    [ALLOCATION, STEP | {"SLURM_PTY_PORT": 1}, STEP | {"SLURM_STEP_ID": 0xFFFFFFFA}],
    ids=["sbatch", "srun --pty", "salloc"],
)
def test_plain_python_in_an_allocation_is_a_world_of_one(job, env):
    assert job(SHOW_SIZE, None, env=env).stdout == "1\n"


def test_import_and_help_start_nothing(job):
    source = """
        import sys, mpicoll, mpicoll.cli
        try:
            mpicoll.cli.main(["run", "--help"])
        finally:
            assert not {"mpi4py.MPI", "numpy", "numba"} & set(sys.modules)
    """
    done = job(source, None, env=STEP)
    assert (done.returncode, done.stderr) == (0, "")


def test_missing_mpi_names_the_fix(job, cli):
    env = {"MPI4PY_LIBMPI": "/nowhere/libmpi.so"}
    for done in job("import mpicoll; mpicoll.world()", None, env=env), cli("run", "-n", 2, "script.py", env=env):
        assert done.returncode == 1
        assert all(text in done.stderr for text in ("LaunchError", "pip install mpich", "/nowhere/libmpi.so"))


def test_finalized_mpi_is_refused(job):
    done = job("from mpi4py import MPI; MPI.Finalize(); import mpicoll; mpicoll.world()", None)
    assert "LaunchError: MPI has already been finalized" in done.stderr


@pytest.mark.parametrize(
    ("before", "after", "level"),
    [
        ("pass", "pass", "MULTIPLE"),
        ("rc(initialize=False)", "pass", "MULTIPLE"),
        ("rc(initialize=False, finalize=False, thread_level='funneled')", "mpi.Finalize()", "FUNNELED"),
        ("rc(initialize=False); from mpi4py import MPI; MPI.Init()", "mpi.Finalize()", "SINGLE"),
    ],
)
def test_application_keeps_its_say_over_mpi(job, before, after, level):
    source = f"""
        from mpi4py import rc
        {before}
        from mpicoll.launching.startup import start_mpi
        mpi = start_mpi()
        print(mpi.COMM_WORLD.size, mpi.Query_thread() == mpi.THREAD_{level})
        {after}
    """
    done = job(source)
    assert (done.returncode, done.stdout) == (0, "2 True\n" * 2), done.stderr


@pytest.mark.parametrize(
    ("start", "plain"),
    [("start_mpi()", True), ("from mpi4py import MPI", True), ("pass", False)],
    ids=["after mpicoll", "after mpi4py", "before MPI"],
)
def test_children_of_a_rank_are_worlds_of_one(job, start, plain):
    source = f"""
        import multiprocessing, os, subprocess, sys
        from mpicoll.launching.startup import start_mpi

        def size():
            return start_mpi().COMM_WORLD.size

        if __name__ == "__main__":
            {start}
            child = [sys.executable, "-c", {SHOW_SIZE!r}]
            sizes = [int(subprocess.check_output(child, env=os.environ, close_fds=close)) for close in (True, False)]
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                sizes.append(pool.apply(size))
                pool.close()
                pool.join()
            assert (sizes, start_mpi().COMM_WORLD.allreduce(1)) == ([1, 1, 1], 2)
        else:
            assert size() == 1
    """
    done = job(source, plain=plain)
    assert done.returncode == 0, done.stderr


def test_rank_can_start_a_job_of_its_own(job):
    source = f"""
        import subprocess, sys
        from mpicoll.launching.startup import start_mpi
        world = start_mpi().COMM_WORLD
        if world.rank == 0:
            open("inner.py", "w").write({SHOW_SIZE!r})
            subprocess.run([sys.executable, "-m", "mpicoll", "run", "-n", "2", "inner.py"], stdin=subprocess.DEVNULL)
            subprocess.run([sys.executable, "-c", "from mpi4py import MPI; print(MPI.COMM_WORLD.size)"])
        print("outer", world.allreduce(1))
    """
    assert job(source).stdout.splitlines() == ["2", "2", "1", "outer 2", "outer 2"]
