"""Machines on which Numba, the kernel cache or /dev/shm is not as it should be."""

import shutil
import subprocess
import sys

import pytest

from mpicoll.launching.launcher import find_launcher
from mpicoll.native import jit

ONE_CALL = """
import sys, numpy as np, mpicoll as mc
started = []
sys.addaudithook(lambda event, details: event == "subprocess.Popen" and started.extend(details[1]))
comm = mc.world()
assert comm.allreduce(np.arange(3)).tolist() == [0, comm.size, 2 * comm.size]
print(comm.engine, "compiled" * ("mpicoll.native.builder" in started))
"""
EVERY_KERNEL = """
import numpy as np, mpicoll as mc
comm = mc.world(timeout=20)
for _ in range(2):
    for length in (3, 100_001):
        xs = [np.arange(length, dtype="f4") % 97 / 4 + rank for rank in range(comm.size)]
        x, total = xs[comm.rank], np.sum(xs, axis=0)
        for options in ({}, {"algorithm": "ring"}, {"exact": True}):
            assert np.array_equal(comm.allreduce(x, **options), total)
        assert np.array_equal(comm.allreduce(x.astype("f2")), total.astype("f2"))
        assert np.array_equal(comm.allreduce(x, "mean", weight=comm.rank == 0), xs[0])
        assert np.array_equal(comm.allreduce({"a": x, "b": x})["b"], total)
        assert np.array_equal(comm.allgather([x, x])[1], np.concatenate(xs))
        assert np.array_equal(mc.reduce_axis(np.stack(xs), axis=0), total)
print(comm.engine)
"""


def lines_of(done):
    assert done.returncode == 0, done.stderr
    return [line.strip() for line in done.stdout.splitlines()]


@pytest.mark.parametrize(
    ("package", "error"), [("numba", "ImportError"), ("numba", "SystemError"), ("llvmlite", "OSError")]
)
def test_a_numba_that_cannot_be_imported_leaves_messages(job, tmp_path, package, error):
    (tmp_path / f"{package}.py").write_text(f"raise {error}('made for another NumPy')")
    for line in lines_of(job(EVERY_KERNEL)):
        assert line.startswith("messages, because Numba") and "made for another NumPy" in line


def test_numba_switched_off_leaves_messages(job):
    done = job(ONE_CALL, env={"NUMBA_DISABLE_JIT": 1, "MPICOLL_CACHE_DIR": ""})
    assert lines_of(done) == ["messages, because NUMBA_DISABLE_JIT is set"] * 2


def test_numba_missing_on_one_rank_puts_all_on_messages(job):
    hide = "import sys\nfrom mpi4py import MPI\nif MPI.COMM_WORLD.rank == 1: sys.modules['numba'] = None\n"
    done = job(hide + EVERY_KERNEL, ranks=3, timeout=60)
    assert lines_of(done) == ["messages, because Numba cannot be imported (it is not installed)"] * 3


@pytest.mark.slow
def test_one_of_eight_ranks_replaces_a_corrupt_cache_entry(job, tmp_path):
    entry = tmp_path / f"mpicoll.native.entry-{jit._cache_key('mpicoll.native.entry')}.o"
    entry.write_bytes(b"cut short")
    cache = {"MPICOLL_CACHE_DIR": tmp_path}
    first = lines_of(job(ONE_CALL, ranks=8, env=cache, timeout=100))
    assert sorted(first) == ["shared memory"] * 7 + ["shared memory compiled"]
    assert lines_of(job(ONE_CALL, env=cache)) == ["shared memory"] * 2


@pytest.mark.slow
def test_a_rank_with_nowhere_to_cache_joins_one_whose_cache_is_warm(job):
    jit.load_cached("mpicoll.native.entry")
    unwritable = (
        "import os\nfrom mpi4py import MPI\nif MPI.COMM_WORLD.rank: os.environ['MPICOLL_CACHE_DIR'] = '/proc/none'\n"
    )
    assert sorted(lines_of(job(unwritable + ONE_CALL, timeout=100))) == ["shared memory", "shared memory compiled"]


def test_a_buffer_larger_than_dev_shm(command):
    small = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*small, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a mount namespace")
    script = """
import mpicoll as mc
comm = mc.world()
buffer = comm.empty(25_000_000, "f4")
buffer[:] = comm.rank + 1
assert (comm.allreduce(buffer, out=buffer) == 3).all()
print(comm.engine)
"""
    assert (
        lines_of(command(*small, *find_launcher().command(2, [sys.executable, "-c", script]))) == ["shared memory"] * 2
    )
