"""One whole job, written with mpi4py and with mpicoll: conjugate gradients for Poisson's equation on a square.

    mpicoll run -n 2 benchmarks/conjugate_gradient.py

Each rank has a band of rows. A step exchanges two edge rows and makes two scalar sums.
"""

import time
from statistics import median

import numpy as np
from mpi4py import MPI

import mpicoll as mc

STEPS = 50


class WithMpi4py:
    """As an expert would write it: buffers made once, and no pickling."""

    def __init__(self) -> None:
        self.comm, self.number = MPI.COMM_WORLD, np.empty(1)
        self.up = self.comm.rank - 1 if self.comm.rank else MPI.PROC_NULL
        self.down = self.comm.rank + 1 if self.comm.rank + 1 < self.comm.size else MPI.PROC_NULL

    def exchange_edges(self, band: np.ndarray) -> None:
        self.comm.Sendrecv(band[1], self.up, recvbuf=band[-1], source=self.down)
        self.comm.Sendrecv(band[-2], self.down, recvbuf=band[0], source=self.up)

    def dot(self, a: np.ndarray, b: np.ndarray) -> float:
        self.number[0] = np.vdot(a, b)
        self.comm.Allreduce(MPI.IN_PLACE, self.number)
        return self.number[0]


class WithMpicoll:
    def __init__(self) -> None:
        self.comm = mc.world()
        self.up = self.comm.rank - 1 if self.comm.rank else None
        self.down = self.comm.rank + 1 if self.comm.rank + 1 < self.comm.size else None

    def exchange_edges(self, band: np.ndarray) -> None:
        self.comm.sendrecv(band[1], self.up, self.down, out=band[-1])
        self.comm.sendrecv(band[-2], self.down, self.up, out=band[0])

    def dot(self, a: np.ndarray, b: np.ndarray) -> float:
        return self.comm.allreduce(np.vdot(a, b))


def solve(ranks: WithMpi4py | WithMpicoll, source: np.ndarray) -> np.ndarray:
    solution, residual = np.zeros_like(source), source.copy()
    band = np.pad(source, ((1, 1), (0, 0)))
    direction, norm = band[1:-1], ranks.dot(residual, residual)
    for _ in range(STEPS):
        ranks.exchange_edges(band)
        applied = 4 * direction - band[:-2] - band[2:]
        applied[:, 1:] -= direction[:, :-1]
        applied[:, :-1] -= direction[:, 1:]
        length = norm / ranks.dot(direction, applied)
        solution += length * direction
        residual -= length * applied
        earlier, norm = norm, ranks.dot(residual, residual)
        direction *= norm / earlier
        direction += residual
    return solution


if __name__ == "__main__":
    comm, versions = mc.world(), (WithMpi4py(), WithMpicoll())
    for side in (32, 128, 512):
        source = np.array_split(np.random.default_rng(0).normal(size=(side, side)), comm.size)[comm.rank]
        np.testing.assert_allclose(*(solve(version, source) for version in versions), atol=1e-9)
        times: list[list[float]] = [[], []]
        for _ in range(21):
            for version, record in zip(versions, times, strict=True):
                started = time.perf_counter()
                solve(version, source)
                record.append(comm.allreduce(time.perf_counter() - started, "max") / STEPS * 1e6)
        theirs, ours = map(median, times)
        if comm.rank == 0:
            print(
                f"side {side}: mpi4py {theirs:.1f} µs a step, mpicoll {ours:.1f} µs: {theirs / ours:.2f}x, same answer"
            )
