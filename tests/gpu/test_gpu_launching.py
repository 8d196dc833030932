"""Ranks and their GPUs, in whole jobs."""

import os
import sys
from pathlib import Path

import pytest

STAND_IN = Path(__file__).parent / "stand_in"
WITH_STAND_IN = {"PYTHONPATH": os.pathsep.join([str(STAND_IN), os.environ.get("PYTHONPATH", "")])}
REPORT = """
import cupy
import mpicoll as mc
comm = mc.world()
devices = comm.allgather(cupy.ones(1).device.id).tolist()
if comm.rank == 0:
    print(sorted(devices))  # Open MPI may number the ranks of a node in another order
"""


@pytest.mark.parametrize(
    ("start", "plain", "env", "devices"),
    [
        ("", False, {"STAND_IN_DEVICES": 2}, [0, 0, 1]),
        ("from importlib.util import find_spec; find_spec('cupy')", False, {}, [0, 1, 2]),
        ("import cupy; cupy.cuda.Device(5).use()", False, {}, [5, 5, 5]),
        ("", False, {"STAND_IN_DEVICES": 1}, [0, 0, 0]),  # a scheduler has given each task one GPU
        ("", False, {"MPICOLL_BIND_GPU": 0}, [0, 0, 0]),
        ("import mpicoll; mpicoll.bind_gpu()", True, {}, [0, 1, 2]),
        ("import cupy, mpicoll; cupy.cuda.Device(5).use(); mpicoll.bind_gpu()", True, {}, [5, 5, 5]),
    ],
)
def test_ranks_are_bound_unless_somebody_chose(job, start, plain, env, devices):
    done = job(start + REPORT, 3, plain=plain, env=WITH_STAND_IN | env)
    assert (done.returncode, done.stdout.strip()) == (0, str(devices)), done.stderr


def test_binding_under_slurm_needs_no_mpi(job):
    step = {"SLURM_STEP_NUM_TASKS": 8, "SLURM_STEP_ID": 0, "SLURM_PROCID": 5, "SLURM_LOCALID": 2}
    source = "import sys, mpicoll; print(mpicoll.bind_gpu(), 'mpi4py.MPI' in sys.modules)"
    done = job(source, None, env=WITH_STAND_IN | step)
    assert done.stdout.split() == ["2", "False"], done.stderr


def test_binding_with_no_gpu_says_so(job):
    done = job("import mpicoll; mpicoll.bind_gpu()", None, env=WITH_STAND_IN | {"STAND_IN_DEVICES": 0})
    assert "LaunchError: this rank has no GPU that it can use" in done.stderr


def test_cpu_users_never_import_cupy(job):
    source = """
        import sys
        import numpy as np
        import mpicoll as mc
        comm = mc.world()
        comm.allreduce(np.ones(3), algorithm="ring"), comm.broadcast({"a": np.ones(2)}), mc.reduce_axis([1, 2])
        comm.sendrecv(np.ones(3), comm.rank, comm.rank)
        assert "cupy" not in sys.modules
    """
    done = job(source, env=WITH_STAND_IN)
    assert done.returncode == 0, done.stderr


def test_exit_does_not_destroy_nccl_communicators(job):
    source = """
        import cupy
        import mpicoll as mc
        for comm in (mc.world(), mc.world().split(0)):
            comm.allreduce(cupy.ones(3))
            assert comm.gpu_transport == "nccl"
    """
    done = job(source, env=WITH_STAND_IN)
    assert done.returncode == 0 and "ncclCommDestroy" not in done.stderr, done.stderr


def test_a_receiver_without_cupy_is_an_error_on_all_ranks(job):
    source = """
        import sys
        import mpicoll as mc
        comm = mc.world()
        if comm.rank:
            sys.modules["cupy"] = None
        try:
            comm.broadcast(None if comm.rank else __import__("cupy").ones(3))
        except mc.Error as error:
            print(str(error).splitlines()[0], flush=True)
    """
    assert job(source, env=WITH_STAND_IN).stdout.count("on rank 1: a GPU array needs CuPy") == 2


@pytest.mark.parametrize("transport", ["auto", "staging"])
def test_two_nodes(job, transport):
    """MPICH deals the ranks round-robin to two pretended nodes, so neighbouring ranks share no node."""
    source = """
        import itertools
        import os
        import cupy
        import numpy as np
        import mpicoll as mc
        from oracle import MOVEMENTS, REDUCTIONS, assert_same, expected, inputs
        from mpicoll.payloads.devices import to_host
        comm = mc.world()
        if comm.local_size == comm.size:
            raise SystemExit("one node")
        del os.environ["MPI_LOCALRANKID"]  # the launcher sees one node
        cupy.cuda.Device(0).use()
        devices = comm.allgather(mc.bind_gpu()).tolist()
        for collective, length in itertools.product(REDUCTIONS + MOVEMENTS, (5, 40_001)):
            xs = inputs(comm.size, (length,), np.int8)
            result = getattr(comm, collective)(cupy.asarray(xs[comm.rank]))
            assert_same(to_host(result), expected(collective, xs, comm.rank))
        if comm.rank == 0:
            print(devices, comm.gpu_transport)
    """
    path = os.pathsep.join([WITH_STAND_IN["PYTHONPATH"], str(STAND_IN.parents[1])])
    done = job(source, 4, env={"PYTHONPATH": path, "MPIR_CVAR_NUM_CLIQUES": 2, "MPICOLL_GPU_TRANSPORT": transport})
    if "one node" in done.stderr:
        pytest.skip("only MPICH can pretend to have two nodes")
    assert done.stdout.startswith("[0, 0, 1, 1] staging"), done.stderr
    assert transport != "auto" or "Duplicate GPU detected; ipc: the ranks are on several nodes" in done.stdout


def test_the_benchmark_runs(command):
    benchmark = Path(__file__).parents[2] / "benchmarks" / "gpu.py"
    words = ["-m", "mpicoll", "run", "--allow-root", "-n", 2, benchmark, "--max-bytes=4096", "--seconds=0.001"]
    done = command(sys.executable, *words, env=WITH_STAND_IN)
    assert "by nccl" in done.stdout and "the goals are" in done.stdout, done.stderr


@pytest.mark.parametrize(("devices", "finding"), [(1, "by ipc (not nccl: some ranks share a GPU)"), (0, "has no GPU")])
def test_doctor_shows_the_transport(command, devices, finding):
    env = WITH_STAND_IN | {"STAND_IN_DEVICES": devices}
    done = command(sys.executable, "-m", "mpicoll", "doctor", "--allow-root", env=env, timeout=60)
    assert done.returncode == 0 and finding in done.stdout, done.stdout
