"""Let heat spread over a plate that is cut among the ranks.

    mpicoll run -n 4 examples/heat_equation.py

`simulate` is plain NumPy. On a sharded array, its shifted slices make the ranks exchange only the edges of their
pieces. At the end rank 0 runs the same function on a NumPy array, to show that the answer is the same.
"""

import argparse
import math

import numpy as np

import mpicoll as mc

DIFFUSION = 0.2


def simulate(u, steps):
    u[0] = 100  # one edge is held hot, and the others stay as they began
    for _ in range(steps):
        neighbours = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        u[1:-1, 1:-1] += DIFFUSION * (neighbours - 4 * u[1:-1, 1:-1])
    return u


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--side", type=int, default=257)
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    comm, shape = mc.world(), (arguments.side, arguments.side)
    across = max(n for n in range(1, math.isqrt(comm.size) + 1) if comm.size % n == 0)
    plate = mc.random(shape, comm.mesh(x=comm.size // across, y=across), ("x", "y"), seed=0)
    with comm.trace() as trace:
        simulate(plate, arguments.steps)
    sent = sum(sum(event.sent.values()) for event in trace.events) // max(arguments.steps, 1)
    mean, whole = plate.mean(), plate.gather(root=0)
    if comm.rank == 0:
        print(plate.draw())
        print(f"Rank 0 holds {plate.local.nbytes:,} bytes and sends {sent:,} a step. Mean temperature: {mean:.4f}")
        np.testing.assert_array_equal(whole, simulate(np.random.default_rng(0).random(shape), arguments.steps))
        print("One process with NumPy gets the same plate, bit for bit.")


if __name__ == "__main__":
    main()
