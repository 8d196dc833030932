"""What a trace adds to the quickest call, and that it leaves nothing behind: mpicoll run -n 2 benchmarks/tracing.py"""

import timeit

import numpy as np

import mpicoll as mc

comm, x, out = mc.world(), np.ones(4, np.float32), np.empty(4, np.float32)


def report(when, calls):
    seconds = min(timeit.repeat(lambda: comm.allreduce(x, out=out), number=calls, repeat=5)) / calls
    if comm.rank == 0:
        print(f"{when} a trace: {seconds * 1e6:.2f} µs")


report("before", 20_000)
with comm.trace():
    report("in", 2_000)
report("after", 20_000)
