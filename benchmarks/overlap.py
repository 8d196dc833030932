"""Shows that a submitted allreduce proceeds while its caller is busy, and what `submit` and `prepare` cost a call.

    mpicoll run -n 2 benchmarks/overlap.py

The caller starts a transfer, is busy for a while without any call to mpicoll or MPI, and then waits for the result.
What is timed is that last wait, beside the blocking call and MPI's own `Iallreduce`. The whole round is shown too:
a transfer on a node is work for a core, so the round gets shorter only if there is one to spare.
"""

import time
import timeit
from statistics import median

import numpy as np

import mpicoll as mc

BYTES, BUSY_SECONDS, ROUNDS = 64 << 20, 0.08, 7


def python_loop():
    """Never lets go of the GIL unless it is made to."""
    for _ in range(int(BUSY_SECONDS * 8e7)):
        pass


def numpy_work(matrix=np.ones((256, 256))):  # noqa: B008
    for _ in range(int(BUSY_SECONDS * 1500)):
        matrix @ matrix


def sleep():
    """As a caller does that waits for a GPU or a file."""
    time.sleep(BUSY_SECONDS)


def overlap(comm, mpi):
    x, out = np.full(BYTES // 4, comm.rank + 1, np.float32), np.empty(BYTES // 4, np.float32)
    starts = {
        "blocking": lambda: lambda: comm.allreduce(x, out=out),
        "submit": lambda: comm.submit(comm.allreduce, x, out=out).result,
        "Iallreduce": lambda: mpi.Iallreduce(x, out).Wait,
    }

    def one_round(start, busy):
        out.fill(0)
        comm.barrier()
        begun = time.perf_counter()
        wait = start()
        busy()
        freed = time.perf_counter()
        wait()
        ended = time.perf_counter()
        assert (out == comm.size * (comm.size + 1) // 2).all()
        # The rank that is free last waits for the transfer alone.
        return comm.allreduce(ended - freed, "min"), comm.allreduce(ended - begun, "max")

    yield f"{BYTES >> 20} MiB on {comm.size} ranks by {comm.engine}: ms still to wait (ms for the whole round)"
    for busy in (sleep, numpy_work, python_loop):
        rounds = np.median([[one_round(start, busy) for start in starts.values()] for _ in range(ROUNDS)], axis=0)
        cells = (
            f" | {name} {wait:6.2f} ({whole:4.0f})" for name, (wait, whole) in zip(starts, 1e3 * rounds, strict=True)
        )
        yield f"{busy.__name__:12}" + "".join(cells)


def costs(comm):
    yield "microseconds for an allreduce of 16 bytes"
    for algorithm in ("auto", "ring"):
        x, out = np.ones((2, 4), np.float32)
        step = mc.prepare(comm.allreduce, x, algorithm=algorithm)
        names = {"comm": comm, "x": x, "out": out, "step": step, "algorithm": algorithm}
        statements = {
            "plain": "comm.allreduce(x, out=out, algorithm=algorithm)",
            "prepared": "step(x, out=out)",
            "submitted": "comm.submit(step, x, out=out).result()",
        }
        blocks = [
            [timeit.timeit(each, globals=names, number=200) / 200 for each in statements.values()] for _ in range(21)
        ]
        times = (comm.allreduce(median(column), "max") for column in zip(*blocks, strict=True))
        yield f"{algorithm:12}" + "".join(
            f" | {name} {1e6 * each:6.2f}" for name, each in zip(statements, times, strict=True)
        )


def main():
    comm = mc.world()
    from mpi4py import MPI

    rows = [*overlap(comm, MPI.COMM_WORLD), *costs(comm)]
    if comm.rank == 0:
        print("\n".join(rows))


if __name__ == "__main__":
    main()
