"""Times sharded arrays beside PyTorch's DTensor (over Gloo) and Heat, on square `float32` arrays cut by rows.

    pip install torch heat
    mpicoll run -n 2 benchmarks/sharded.py

The three take turns in short blocks. A figure is the median over blocks of the slowest rank's time for one call, and
every result is checked against NumPy first.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import heat
import numpy as np
import torch
import torch.distributed
from mpi4py import MPI
from rich.console import Console
from rich.table import Table
from threadpoolctl import threadpool_limits
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import mpicoll as mc

BLOCK_SECONDS = 0.005
ANSWERS = {
    "a + a": lambda x: x + x,
    "sum": lambda x: x.sum(dtype=np.float64),
    "gather": lambda x: x,
    "rows to columns": lambda x: x,
    "matmul": lambda x: x @ x,
}


def ours(data, mesh):
    a = mc.shard(data, mesh, ("x", None))
    calls = [lambda: a + a, lambda: a.sum(), lambda: a.gather(), lambda: a.reshard((None, "x")), lambda: a @ a]
    return calls, lambda result: result.gather() if isinstance(result, mc.ShardedArray) else result


def dtensor(data, mesh):
    a = distribute_tensor(torch.from_numpy(data), mesh, [Shard(0)])

    def arrived(tensor):  # its collectives return before they finish
        return tensor.wait() if hasattr(tensor, "wait") else tensor

    def to_columns():
        result = a.redistribute(mesh, [Shard(1)])
        arrived(result.to_local())
        return result

    calls = [lambda: a + a, lambda: arrived(a.sum().full_tensor()), lambda: arrived(a.full_tensor()), to_columns]
    return [*calls, lambda: a @ a], lambda result: getattr(result, "full_tensor", lambda: result)().numpy()


def heats(data):
    a = heat.array(data, split=0)
    calls = [lambda: a + a, lambda: a.sum(), lambda: heat.resplit(a, None), lambda: heat.resplit(a, 1), lambda: a @ a]
    return calls, lambda result: result.numpy()


def seconds_per_call(call, repeats):
    call()  # brings this contender's arrays back into the cache
    MPI.COMM_WORLD.Barrier()
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    return MPI.COMM_WORLD.allreduce(time.perf_counter() - started, MPI.MAX) / repeats


def race(calls, blocks):
    repeats = [max(2, int(BLOCK_SECONDS / seconds_per_call(call, 2))) for call in calls]
    times = [[seconds_per_call(call, count) for call, count in zip(calls, repeats, strict=True)] for _ in range(blocks)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sides", type=int, nargs="+", default=[64, 2048])
    parser.add_argument("--ops", nargs="+", choices=list(ANSWERS), default=list(ANSWERS))
    parser.add_argument("--blocks", type=int, default=15)
    arguments = parser.parse_args()
    comm = mc.world()
    torch.set_num_threads(1)
    threadpool_limits(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    table = Table("side", "op", "mpicoll µs", "DTensor µs", "Heat µs", "faster peer / mpicoll", box=None)
    with tempfile.TemporaryDirectory() as folder:
        meeting = Path(comm.broadcast(folder), "store").as_uri()
        torch.distributed.init_process_group("gloo", meeting, rank=comm.rank, world_size=comm.size)
        mesh, torch_mesh = comm.mesh(x=comm.size), init_device_mesh("cpu", (comm.size,))
        for side in arguments.sides:
            data = np.random.default_rng(side).random((side, side), np.float32)
            contenders = [ours(data, mesh), dtensor(data, torch_mesh), heats(data)]
            for number, (name, answer) in enumerate(ANSWERS.items()):
                if name not in arguments.ops:
                    continue
                expected = answer(data)
                for calls, to_numpy in contenders:
                    np.testing.assert_allclose(to_numpy(calls[number]()), expected, rtol=1e-4)
                own, *peers = race([calls[number] for calls, _ in contenders], arguments.blocks)
                table.add_row(str(side), name, *(f"{t * 1e6:,.1f}" for t in (own, *peers)), f"{min(peers) / own:.2f}")
        torch.distributed.destroy_process_group()
        comm.barrier()
    if comm.rank == 0:
        Console(width=120).print(table)


if __name__ == "__main__":
    main()
