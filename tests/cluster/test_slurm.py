"""The batch template, on a real Slurm."""

import os
import sys
from pathlib import Path

import pytest
import slurm

ROOT = Path(__file__).parents[2]
TEMPLATE = ROOT / "launch" / "slurm.sbatch"
pytestmark = pytest.mark.cluster


@pytest.fixture
def with_slurm(command, tmp_path):
    if reason := slurm.why_unavailable():
        pytest.skip(reason)

    def run(source, *words):
        (tmp_path / "my script.py").write_text(source)
        stand_in = os.pathsep.join([str(ROOT / "tests/gpu/stand_in"), os.environ.get("PYTHONPATH", "")])
        env = {"PYTHON": sys.executable, "PYTHONPATH": stand_in, "STAND_IN_DEVICES": 2}
        return command(sys.executable, slurm.__file__, *words, env=env, timeout=90)

    return run


def test_the_template_runs_one_world_with_a_gpu_for_each_rank(with_slurm, tmp_path):
    source = """
import os, sys
import cupy
import mpicoll as mc
comm = mc.world()
devices, total = comm.allgather(cupy.ones(1).device.id).tolist(), int(comm.allreduce(comm.rank))
if comm.rank == 0:
    print((total, devices, os.environ["CUDA_VISIBLE_DEVICES"], sys.argv[1:]))
"""
    arguments = ["two words", "-n", "", "$HOME;*"]
    options = ["--wait", "--output=job.log", "--nodes=1", "--gpus-per-node=2"]
    done = with_slurm(source, "sbatch", *options, TEMPLATE, "my script.py", *arguments)
    log = (tmp_path / "job.log").read_text()
    assert (done.returncode, log.strip()) == (0, str((6, [0, 1, 0, 1], "0,1", arguments))), done.stderr


def test_an_exception_on_one_rank_fails_the_batch_job(with_slurm, tmp_path):
    source = "import mpicoll as mc\ncomm = mc.world()\n1 / (comm.rank - 1)\ncomm.barrier()"
    done = with_slurm(source, "sbatch", "--wait", "--output=job.log", "--nodes=1", TEMPLATE, "my script.py")
    log = (tmp_path / "job.log").read_text()
    assert done.returncode != 0 and "uncaught exception on rank 1 of 4" in log and "ZeroDivisionError" in log


def test_srun_without_a_plugin_is_an_error_and_not_several_worlds_of_one(with_slurm):
    source = "import mpicoll as mc\nprint('sum', mc.world().allreduce(1))"
    done = with_slurm(source, "srun", "--mpi=none", "-n", 2, sys.executable, "my script.py")
    assert done.returncode != 0 and "sum" not in done.stdout
    assert "LaunchError" in done.stderr and "started 2 tasks" in done.stderr and "srun --mpi=pmi" in done.stderr
