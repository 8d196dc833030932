"""Time and extra memory of each collective at 128 MiB and at ten times that. Needs 4 GB a rank on two ranks.

mpicoll run -n 2 benchmarks/scaling.py
"""

import resource
import time
from statistics import median

import numpy as np

import mpicoll as mc

LENGTHS = 32 << 20, 320 << 20


def peak_mebibytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def seconds(comm: mc.Communicator, collective: str, x: np.ndarray, out: np.ndarray) -> float:
    times = []
    for _ in range(7):
        comm.barrier()
        started = time.perf_counter()
        getattr(comm, collective)(x, out=out)
        times.append(comm.allreduce(time.perf_counter() - started, "max"))
    return median(times)


if __name__ == "__main__":
    comm = mc.world()
    x, room = np.ones(LENGTHS[-1], np.float32), np.ones(comm.size * LENGTHS[-1], np.float32)
    before = peak_mebibytes()
    shares = {"reduce_scatter": 1 / comm.size, "allgather": comm.size}
    for collective in ("allreduce", "reduce", "reduce_scatter", "broadcast", "allgather", "alltoall"):
        small, large = (seconds(comm, collective, x[:n], room[: int(n * shares.get(collective, 1))]) for n in LENGTHS)
        if comm.rank == 0:
            print(f"{collective}: {small * 1e3:.1f} ms, then {large * 1e3:.1f} ms: {large / small:.1f} times as long")
    extra = comm.allreduce(peak_mebibytes() - before, "max")
    if comm.rank == 0:
        print(f"peak memory beyond the arrays grew by {extra:.1f} MiB")
