"""`mc.reduce_axis` beside NumPy and one-thread PyTorch, on 50 MB arrays.

    python benchmarks/reduce_axis.py                  wide, tall and narrow shapes
    python benchmarks/reduce_axis.py --random 20      shapes, axes, ops and dtypes drawn from --seed
    python benchmarks/reduce_axis.py --small          the cost of a call on a small array

The goal is a geometric mean of 3 times the faster peer, with no case under 0.9. The exit status says if it is met.
"""

import argparse
import itertools
import math
import sys
import timeit
from functools import partial
from statistics import geometric_mean

import numpy as np
import torch

import mpicoll as mc

BYTES = 50_000_000
SHAPES = {"wide": (64, -1), "tall": (-1, 1000), "narrow": (-1, 4), "narrow 3-d": (64, -1, 5)}
DTYPES = ["float32", "float16", "int16", "int8", "uint8"]
OPS = ["sum", "mean", "max"]


def torch_call(x, op, axis):
    tensor = torch.from_numpy(x)
    if op == "mean" and x.dtype.kind != "f":
        return partial(tensor.mean, axis, dtype=torch.float64)
    return partial(getattr(tensor, {"max": "amax", "min": "amin"}.get(op, op)), axis)


def best_times(calls, rounds, number=1):
    """The calls take turns, so that all see the same machine. One far slower than a peer is not tried again."""
    best = [math.inf] * len(calls)
    for _ in range(rounds):
        for index, call in enumerate(calls):
            if index == 0 or best[index] == math.inf or best[index] <= 2 * min(best[1:]):
                best[index] = min(best[index], timeit.timeit(call, number=number) / number)
    return best


def check(result, x, op, axis):
    """Against NumPy in float64, at the start of the first kept axis."""
    kept = 1 if axis == 0 else 0
    part = x[(slice(None),) * kept + (slice(2),)].astype(np.float64)
    with np.errstate(over="ignore"):
        expected = getattr(np, op)(part, axis).astype(result.dtype)
    np.testing.assert_allclose(result[:2], expected, rtol=2e-3, atol=1e-6)


def random_cases(count, seed):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        others = [int(2 ** rng.uniform(1, 11)) for _ in range(rng.integers(1, 3))]
        shape = tuple(rng.permutation([*others, -1]).tolist())
        yield rng.choice(DTYPES), shape, int(rng.integers(len(shape))), str(rng.choice([*OPS, "min"]))


def large(cases, rounds):
    rng, values, ratios = np.random.default_rng(0), {}, []
    print(f"{'dtype':8}{'shape':>24} axis {'op':5}{'mpicoll':>9}{'NumPy':>9}{'PyTorch':>9} ms")
    for dtype, shape, axis, op in cases:
        if dtype not in values:
            piece = rng.uniform(-1, 1, 100_003) if "float" in dtype else rng.integers(0, 100, 100_003)
            values[dtype] = np.resize(piece.astype(dtype), BYTES // np.dtype(dtype).itemsize)
        row = -math.prod(shape)
        x = values[dtype][: values[dtype].size // row * row].reshape(shape)
        calls = [partial(mc.reduce_axis, x, op, axis), partial(getattr(np, op), x, axis), torch_call(x, op, axis)]
        check(calls[0](), x, op, axis)
        ours, *peers = best_times(calls, rounds)
        ratios.append(min(peers) / ours)
        times = "".join(f"{seconds * 1e3:9.2f}" for seconds in (ours, *peers))
        print(f"{dtype:8}{x.shape!s:>24} {axis:4} {op:5}{times} {ratios[-1]:7.2f}x", flush=True)
    print(f"geometric mean {geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x, over {len(ratios)} cases")
    return geometric_mean(ratios) >= 3 and min(ratios) >= 0.9


def small():
    x, met = np.ones((8, 16), np.float32), True
    print(f"{'axis':6}{'out':6}{'prepared':>9}{'plain':>9}{'NumPy':>9}{'PyTorch':>9} µs")
    for axis, out in [(None, None), (0, None), (1, None), (1, np.empty(8, np.float32))]:
        step = mc.prepare(mc.reduce_axis, x, "sum", axis)
        ours = [partial(step, x, out=out), partial(mc.reduce_axis, x, "sum", axis, out=out)]
        peers = [partial(x.sum, axis, out=out), torch_call(x, "sum", axis)]
        times = [best_times([call], 15, 2000)[0] for call in ours + peers]
        print(f"{axis!s:6}{out is not None!s:6}" + "".join(f"{seconds * 1e6:9.2f}" for seconds in times))
        met &= times[0] <= times[1]
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--ops", nargs="+", default=OPS, choices=[*OPS, "min"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--random", type=int, metavar="CASES")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--small", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.small:
        return small()
    fixed = itertools.product(arguments.dtypes, SHAPES.values(), (0, 1), arguments.ops)
    with np.errstate(over="ignore", invalid="ignore"):
        return large(random_cases(arguments.random, arguments.seed) if arguments.random else fixed, arguments.rounds)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
