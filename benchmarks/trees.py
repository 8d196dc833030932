"""Times the allreduce of a dict of 200 arrays against a loop over them, and against packing them by hand.

    mpicoll run -n 2 benchmarks/trees.py

Run it under each MPI: the goal, 3x the loop and no slower than packing, is against the best of them. A call is timed
as "write the inputs, call, read the results", less the time of writing and reading alone.
"""

import time
from statistics import median

import numpy as np

import mpicoll as mc

LEAVES, MOST_BYTES, BLOCKS = 200, 64 << 10, 41


def lengths(spread):
    rng = np.random.default_rng(0)
    if spread == "log-uniform":
        return (np.geomspace(16, MOST_BYTES - 1, LEAVES)[rng.permutation(LEAVES)] // 4).astype(int)
    return rng.integers(1, {"uniform": MOST_BYTES, "under 1 KiB": 1024}[spread] // 4, LEAVES)


def contenders(comm, mpi, x, out):
    """Each returns the results. Given no `out`, each makes new arrays."""
    from mpi4py import MPI

    ends = np.cumsum([leaf.size for leaf in x.values()]).tolist()
    places = list(map(slice, [0, *ends], ends))
    flat = np.empty(ends[-1], np.float32)

    def loop():
        results = out or {name: np.empty_like(leaf) for name, leaf in x.items()}
        for name, leaf in x.items():
            mpi.Allreduce(MPI.IN_PLACE if out is x else leaf, results[name])
        return results

    def packed(allreduce):
        whole = np.concatenate(list(x.values()), out=flat if out else None)
        allreduce(whole)
        if not out:
            return {name: whole[place] for name, place in zip(x, places, strict=True)}
        for leaf, place in zip(out.values(), places, strict=True):
            leaf[:] = whole[place]
        return out

    return {
        "tree": lambda: comm.allreduce(x, out=out),
        "MPI loop": loop,
        "packed, MPI": lambda: packed(lambda whole: mpi.Allreduce(MPI.IN_PLACE, whole)),
        "packed, mpicoll": lambda: packed(lambda whole: comm.allreduce(whole, out=whole)),
    }


def measure(comm, mpi, spread, buffers):
    values = {f"layer{i}": np.arange(n, dtype=np.float32) % 97 + i for i, n in enumerate(lengths(spread))}
    x = {name: np.empty_like(leaf) for name, leaf in values.items()}
    out = {"new": None, "in place": x, "out": {name: np.empty_like(leaf) for name, leaf in x.items()}}[buffers]
    calls = contenders(comm, mpi, x, out)
    for call in (*calls.values(), calls["tree"]):
        for name, leaf in x.items():
            leaf[:] = values[name] + comm.rank
        results = call()
        for name, leaf in values.items():
            np.testing.assert_array_equal(results[name], comm.size * leaf + sum(range(comm.size)))

    def seconds(call):
        for repeat in range(4):
            if repeat == 1:  # the first only warms the caches, and lines the ranks up
                started = time.perf_counter()
            for leaf in x.values():
                leaf.fill(1)
            for leaf in call().values():
                leaf.argmax()
        return comm.allreduce(time.perf_counter() - started, "max") / 3

    blocks = [[seconds(call) - seconds(lambda: out or x) for call in calls.values()] for _ in range(BLOCKS)]
    return sum(leaf.nbytes for leaf in x.values()), dict(
        zip(calls, map(median, zip(*blocks, strict=True)), strict=True)
    )


def main():
    comm = mc.world()
    from mpi4py import MPI

    rows = [" ".join(map(str, MPI.get_vendor())) + f", {comm.size} ranks: microseconds, and the tree's speed-up"]
    for spread in ("under 1 KiB", "log-uniform", "uniform"):
        for buffers in ("out", "in place", "new"):
            size, times = measure(comm, MPI.COMM_WORLD, spread, buffers)
            ours = times.pop("tree")
            others = "".join(f" | {name} {1e6 * each:5.0f} {each / ours:4.1f}x" for name, each in times.items())
            rows.append(f"{spread:11} {size / 1e6:4.1f} MB {buffers:8} | tree {1e6 * ours:5.0f}{others}")
    if comm.rank == 0:
        print("\n".join(rows))


if __name__ == "__main__":
    main()
