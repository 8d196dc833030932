"""The time of `exact=True` and of `weight=`, as a multiple of the plain allreduce's.

    mpicoll run -n 4 benchmarks/exact.py

The goal is at most 10 times for `exact=True`. The exit status says if it is met.
"""

import argparse
import sys
import timeit
from functools import partial
from statistics import median

import ml_dtypes
import numpy as np

import mpicoll as mc

BLOCK_SECONDS = 0.002


def make_data(comm, name, dtype, length):
    """`wide` spans the dtype's whole range. In `cancelling`, the first rank dwarfs the rest and the last undoes it."""
    rng = np.random.default_rng(0 if name == "cancelling" and comm.rank == comm.size - 1 else comm.rank)
    x, reach = rng.standard_normal(length), ml_dtypes.finfo(dtype).maxexp - 8
    if name == "wide":
        x = np.ldexp(x, rng.integers(-reach, reach, length))
    elif name == "huge":  # the worst case for float64: every element is summed again
        x = np.ldexp(rng.uniform(1, 2, length), reach - 6)
    elif name == "cancelling" and comm.rank in (0, comm.size - 1):
        x = np.ldexp(-x if comm.rank else x, reach * 3 // 4)
    return x.astype(dtype)


def seconds(comm, calls, blocks):
    """For each call, the median over alternating blocks of the slowest rank's time."""

    def block(call, number):
        comm.barrier()
        return float(comm.allreduce(timeit.timeit(call, number=number), "max")) / number

    for call in calls:
        call()
    numbers = [max(1, int(BLOCK_SECONDS / block(call, 2))) for call in calls]
    rounds = [[block(call, number) for call, number in zip(calls, numbers, strict=True)] for _ in range(blocks)]
    return map(median, zip(*rounds, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtypes", nargs="+", default=["float16", "bfloat16", "float32", "float64"])
    parser.add_argument(
        "--data", nargs="+", default=["normal", "wide"], choices=["normal", "wide", "cancelling", "huge"]
    )
    parser.add_argument("--algorithms", nargs="+", default=["auto", "ring", "tree", "centralized"])
    parser.add_argument("--bytes", nargs="+", type=int, default=[16, 20_000, 1_000_000, 12_000_000])
    parser.add_argument("--op", default="sum", choices=["sum", "mean"])
    parser.add_argument("--blocks", type=int, default=5)
    parser.add_argument("--shared", action="store_true", help="use buffers from comm.empty")
    arguments, comm, worst = parser.parse_args(), mc.world(), 0
    say = print if comm.rank == 0 else lambda *_: None
    say(f"{comm.size} ranks by {comm.engine}: plain µs, then exact and weighted as multiples of it")
    say(f"{'':30}" + "".join(f"{size:>22,}" for size in arguments.bytes))
    for dtype in map(np.dtype, arguments.dtypes):
        for name in arguments.data:
            xs = [make_data(comm, name, dtype, size // dtype.itemsize) for size in arguments.bytes]
            for algorithm in arguments.algorithms:
                line = f"{dtype.name:9}{name:11}{algorithm:12}"
                for values in xs:
                    x, out = ((comm if arguments.shared else np).empty(values.shape, dtype) for _ in range(2))
                    x[...] = values
                    call = partial(comm.allreduce, x, op=arguments.op, out=out, algorithm=algorithm)
                    calls = [call, partial(call, exact=True), partial(call, op="mean", weight=comm.rank + 1)]
                    plain, exact, weighted = seconds(comm, calls, arguments.blocks)
                    worst = max(worst, exact / plain)
                    line += f"{plain * 1e6:10.1f}{exact / plain:6.1f}{weighted / plain:6.1f}"
                say(line)
    say(f"exact=True takes at most {worst:.1f} times the plain call")
    return worst <= 10


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
