"""allreduce beside PyTorch's Gloo, by the method of `mpicoll bench`. Needs PyTorch.

mpicoll run -n 2 benchmarks/gloo.py
"""

import os
import tempfile
from statistics import geometric_mean

import torch
import torch.distributed as dist

import mpicoll as mc
from mpicoll.bench.cases import Case, Side, prepare_contest
from mpicoll.bench.timing import measure
from mpicoll.cli.bench import SIZES

if __name__ == "__main__":
    comm, ratios = mc.world(), []
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as directory:
        store = f"file://{comm.broadcast(directory)}/store"
        dist.init_process_group("gloo", store, rank=comm.rank, world_size=comm.size)
        for size in SIZES:
            contest = prepare_contest(Case(buffers="in-place"), comm, size)
            names = contest.theirs.names | {"dist": dist, "tensor": torch.from_numpy(contest.theirs.names["x"])}
            result = measure(contest._replace(theirs=Side("dist.all_reduce(tensor)", names)), seconds=0.1)
            ratios.append(result.theirs / result.ours)
            if comm.rank == 0:
                print(f"{size:>12,} B  mpicoll {result.ours * 1e6:10,.2f} µs  Gloo {result.theirs * 1e6:10,.0f} µs")
        dist.destroy_process_group()
        comm.barrier()
    if comm.rank == 0:
        print(f"speed-up: geometric mean {geometric_mean(ratios):.0f}x, lowest {min(ratios):.1f}x")
