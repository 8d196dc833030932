"""Seconds from launching two ranks to their first result: bare mpi4py, then mpicoll with a warm and a cold cache."""

import subprocess
import sys
import tempfile
import time
from statistics import median

from mpicoll.launching.launcher import find_launcher

BARE = "import numpy as np; from mpi4py import MPI; x = np.ones(4, 'f4'); MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, x)"
OURS = "import numpy as np; import mpicoll as mc; mc.world().allreduce(np.ones(4, 'f4'))"


def seconds(source: str, cache: str) -> float:
    launcher = find_launcher()
    environment = launcher.environment(allow_root=True) | {"MPICOLL_CACHE_DIR": cache}
    started = time.perf_counter()
    subprocess.run(launcher.command(2, [sys.executable, "-c", source]), env=environment, check=True, timeout=120)
    return time.perf_counter() - started


if __name__ == "__main__":
    runs = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as directory:
            runs.append([seconds(source, directory) for source in (BARE, OURS, OURS)])
    bare, cold, warm = map(median, zip(*runs, strict=True))
    print(
        f"mpi4py {bare:.2f} s; mpicoll adds {warm - bare:.2f} s warm (goal 1.5) and {cold - bare:.2f} s cold (goal 8)"
    )
