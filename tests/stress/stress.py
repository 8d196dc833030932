"""Random calls on random communicators, with delays and injected mistakes. Every result is checked against NumPy.

    mpicoll run -n 3 tests/stress/stress.py --calls 1000000

All ranks draw the same random numbers, so each knows what all the others pass. A hang is a timeout, and ends the job.
"""

import argparse
import json
import os
import random
import sys
import time
from collections import Counter, deque
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

import mpicoll as mc

sys.path.insert(0, str(Path(__file__).parent.parent))
import oracle

ROOTED = ("reduce", "broadcast", "gather", "scatter")
MISTAKES = ("shape", "dtype", "call", "argument", "exception")


class Recipe(NamedTuple):
    collective: str
    lengths: list
    dtype: np.dtype
    layouts: list
    buffers: str
    options: dict
    algorithm: object


def new_recipe(rng, size):
    collective, dtype = rng.choice(oracle.REDUCTIONS + oracle.MOVEMENTS), rng.choice(oracle.DTYPES)
    length = int(2 ** rng.uniform(0, 18 if rng.random() < 0.05 else 11)) - 1
    uneven = collective in ("allgather", "gather", "alltoall") and rng.random() < 0.5
    options = {"op": rng.choice(oracle.ops_of(dtype))} if collective in oracle.REDUCTIONS else {}
    options |= {"root": rng.randrange(size)} if collective in ROOTED else {}
    return Recipe(
        collective,
        [rng.randint(0, length) if uneven else length for _ in range(size)],
        dtype,
        [rng.choice(oracle.LAYOUTS) if rng.random() < 0.2 else "c" for _ in range(size)],
        rng.choices(["new", "out", "shared"], [10, 10, 1])[0],
        options,
        rng.choice(oracle.algorithms_of(collective)) if rng.random() < 0.3 else "auto",
    )


def is_right(comm, recipe, seed):
    xs = [oracle.data(rank, length, recipe.dtype, seed) for rank, length in enumerate(recipe.lengths)]
    wanted = oracle.expected(recipe.collective, xs, comm.rank, **recipe.options)
    x = oracle.laid_out(xs[comm.rank], recipe.layouts[comm.rank])
    out = None if wanted is None or recipe.buffers == "new" else np.zeros_like(wanted)
    if recipe.buffers == "shared":
        x = comm.empty(x.shape, recipe.dtype)
        x[...] = xs[comm.rank]
        fits = recipe.collective == "allreduce" and wanted.dtype == x.dtype
        out = x if fits else out
    result = getattr(comm, recipe.collective)(x, out=out, algorithm=recipe.algorithm, **recipe.options)
    try:
        oracle.assert_same(result, wanted)
    except AssertionError as error:
        print(f"rank {comm.rank}: {recipe}: {error}", file=sys.stderr)
        return False
    return True


def shift_is_right(comm, length, step, seed):
    source = (comm.rank - step) % comm.size
    arrived = comm.sendrecv(oracle.data(comm.rank, length, seed=seed), (comm.rank + step) % comm.size, source)
    return np.array_equal(arrived, oracle.data(source, length, seed=seed))


def mistake_is_caught(comm, mistake, culprit, length):
    x, out = np.ones(length), np.zeros(length)
    wrong = {
        "shape": lambda: comm.allreduce(np.ones(length + 1)),
        "dtype": lambda: comm.allreduce(x.astype(np.int64)),
        "call": lambda: comm.allgather(x),
        "argument": lambda: comm.allreduce(x, "summ"),
        "exception": lambda: 1 // 0,
    }[mistake]
    call = wrong if comm.rank == culprit else lambda: comm.allreduce(x, out=out)
    try:
        if mistake == "exception":
            with comm.guard():
                call()
        else:
            call()
    except (mc.MismatchError, mc.RankError, ZeroDivisionError):
        return not out.any()
    return False


class Part:
    """A communicator, with the random numbers and recent calls that its ranks share."""

    def __init__(self, comm, seed):
        self.comm, self.rng, self.recent = comm, random.Random(seed), deque(maxlen=20)

    def call(self, tally):
        comm, rng = self.comm, self.rng
        if rng.random() < 0.002:
            time.sleep(rng.random() * 0.02 * (rng.randrange(comm.size) == comm.rank))
        kind, seed = rng.random(), rng.getrandbits(32)
        if kind < 0.02 and comm.size > 1:
            tally["mistakes"] += 1
            mistake = rng.choice(MISTAKES), rng.randrange(comm.size), rng.choice([1, 1000, 30_000])
            tally["uncaught mistakes"] += not mistake_is_caught(comm, *mistake)
        elif kind < 0.1:
            length = rng.choice([0, 3, 3, 3, 1000, 1000, 40_000, 200_000, 300_000])
            tally["wrong"] += not shift_is_right(comm, length, rng.randrange(comm.size), seed)
        else:
            if kind < 0.3 or not self.recent:  # the rest repeat a recent call, on new values, as programs do
                self.recent.append(new_recipe(rng, comm.size))
            tally["wrong"] += not is_right(comm, rng.choice(self.recent), seed)
        tally["calls"] += 1


def new_part(world, rng):
    colors, keys = [rng.random() < 0.3 for _ in range(world.size)], rng.sample(range(world.size), world.size)
    os.environ["MPICOLL_ENGINE"] = rng.choice(["auto", "auto", "messages"])
    return Part(world.split(colors[world.rank], keys[world.rank]), rng.getrandbits(32) + colors[world.rank])


def stress(world, calls, seed):
    rng, tally, memory = random.Random(seed), Counter(), []
    whole, parts = Part(world, seed), [new_part(world, rng) for _ in range(3)]
    for number in range(calls):
        rng.choice([whole, *parts]).call(tally)
        if rng.random() < 0.002:
            parts.pop(0).comm.close()
            parts.append(new_part(world, rng))
        if (number + 1) % (calls // 10) == 0:
            memory.append(psutil.Process().memory_info().rss >> 20)
    faults = {name: int(world.allreduce(tally[name])) for name in ("wrong", "uncaught mistakes")}
    return {**tally, **faults, "MiB at each tenth": world.allreduce(np.array(memory), "max").tolist()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    report = stress(mc.world(timeout=120), arguments.calls, arguments.seed)
    if mc.world().rank == 0:
        print(json.dumps(report))
    sys.exit(bool(report["wrong"] or report["uncaught mistakes"]))
