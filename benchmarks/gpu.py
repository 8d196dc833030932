"""Allreduce of `float32` on GPUs, beside mpi4py with host copies and beside raw NCCL, and the kernels beside a copy.

    mpicoll run -n 2 benchmarks/gpu.py
    MPICOLL_GPU_TRANSPORT=staging mpicoll run -n 2 benchmarks/gpu.py

The goals, from 1 MiB: 2 times the speed of host copies (5 times through IPC), at most 1.1 times raw NCCL's time when
the transport is NCCL, and kernels at 80% of the bandwidth of a copy. The exit status says if they are met.
"""

import argparse
import sys
import time
from functools import partial
from statistics import median

import cupy
import numpy as np

import mpicoll as mc
from mpicoll.gpu import runtime
from mpicoll.gpu.kernels import GpuCombiner
from mpicoll.reduction.ops import OPS
from mpicoll.reduction.types import Form, reduction_for
from mpicoll.transport.mpi import MPI

MIB = 1 << 20
BLOCKS = 7


def time_in_turns(calls, seconds):
    """Seconds for each call: the median over alternating blocks of the slowest rank, until its GPU is idle."""

    def block(call, count):
        cupy.cuda.Device().synchronize()
        MPI.COMM_WORLD.Barrier()
        start = time.perf_counter()
        for _ in range(count):
            call()
        cupy.cuda.Device().synchronize()
        return MPI.COMM_WORLD.allreduce(time.perf_counter() - start, MPI.MAX) / count

    counts = [max(1, int(seconds / BLOCKS / min(block(call, 1), block(call, 1)))) for call in calls]
    return map(median, zip(*(list(map(block, calls, counts)) for _ in range(BLOCKS)), strict=True))


def through_the_host(x, out, sent, total):
    x.get(out=sent)
    MPI.COMM_WORLD.Allreduce(sent, total)
    out.set(total)


def raw_nccl(comm):
    from cupy.cuda import nccl

    raw = nccl.NcclCommunicator(comm.size, comm.broadcast(None if comm.rank else nccl.get_unique_id()), comm.rank)
    return lambda x, out: raw.allReduce(
        x.data.ptr, out.data.ptr, x.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, runtime.current_stream()
    )


def allreduce_table(comm, sizes, seconds, say):
    comm.allreduce(cupy.ones(1))
    transport, met = comm.gpu_transport.split()[0], True
    peers = [raw_nccl(comm)] if transport == "nccl" else []
    say(f"allreduce on {comm.size} ranks, by {comm.gpu_transport}")
    say(f"{'bytes':>12}{'mpicoll us':>14}{'host copies us':>16}{'speed-up':>10}{'NCCL us':>12}{'ours / NCCL':>13}")
    for size in sizes:
        pattern = (np.arange(size // 4) % 1021).astype(np.float32)
        x, out = cupy.asarray(pattern + comm.rank), cupy.empty(len(pattern), np.float32)
        calls = [
            partial(comm.allreduce, x, out=out),
            partial(through_the_host, x, out, np.empty_like(pattern), np.empty_like(pattern)),
            *(partial(peer, x, out) for peer in peers),
        ]
        for call in calls:
            out.fill(-1)
            call()
            np.testing.assert_array_equal(out.get(), pattern * comm.size + sum(range(comm.size)))
        ours, host, *nccl = time_in_turns(calls, seconds)
        row = f"{size:12}{ours * 1e6:14.1f}{host * 1e6:16.1f}{host / ours:10.2f}"
        say(row + "".join(f"{raw * 1e6:12.1f}{ours / raw:13.2f}" for raw in nccl))
        if size >= MIB:
            met &= host / ours >= (5 if transport == "ipc" else 2) and all(ours <= 1.1 * raw for raw in nccl)
    return met


def kernel_table(size, seconds, say):
    """Bytes read and written a second, by a kernel that combines two inputs and by a copy."""
    say(f"\nkernels on inputs of {size} bytes\n{'op':>8}{'dtype':>10}{'GB/s':>10}{'copy GB/s':>12}{'share':>8}")
    met = True
    for op, dtype in [("sum", "float32"), ("mean", "float16"), ("max", "float32"), ("sum", "int8"), ("sum", "float64")]:
        reduction = reduction_for(OPS[op], np.dtype(dtype), np.dtype(dtype))
        kernel = GpuCombiner(reduction, 2).kernel((Form.RAW, Form.RAW), (Form.FINAL,))
        buffers = [cupy.zeros(size, np.uint8) for _ in range(3)]
        combine = partial(kernel, buffers, size // reduction.source.itemsize)
        copy = partial(runtime.copy, buffers[2].data.ptr, buffers[0].data.ptr, size)
        combining, copying = time_in_turns([combine, copy], seconds)
        ours, theirs = 3 * size / combining / 1e9, 2 * size / copying / 1e9
        say(f"{op:>8}{dtype:>10}{ours:10.1f}{theirs:12.1f}{ours / theirs:8.0%}")
        met &= ours >= 0.8 * theirs
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--max-bytes", type=int, default=256 * MIB)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each size and contestant")
    args = parser.parse_args()
    mc.bind_gpu()
    comm = mc.world()
    say = print if comm.rank == 0 else lambda line: None
    sizes = sorted(size for size in [*(16 << 2 * step for step in range(15)), 3_000_004] if size <= args.max_bytes)
    met = allreduce_table(comm, sizes, args.seconds, say) & kernel_table(args.max_bytes, args.seconds, say)
    say(f"\nthe goals are {'met' if met else 'not met'}")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
