"""Times collectives across test hosts with 1 Gbit/s links, beside MPICH's own, the wire limit and the simulator.

    python benchmarks/network.py                      # everything, in about two minutes
    python benchmarks/network.py --slots 2,2 --sizes 16M allreduce,ring

Goals: from 16 MiB, 90% of the wire limit and a prediction within 25%; up to 16 KiB, at most 1.5 times MPICH's time.
"""

import argparse
import subprocess
import sys
import timeit
from pathlib import Path
from statistics import median

import numpy as np

import mpicoll as mc
from mpicoll.algorithms.simulation import predict, volume_of
from mpicoll.bench.cases import Case, prepare_contest
from mpicoll.cli.quantities import byte_sizes

HOSTS = Path(__file__).parents[1] / "tests" / "cluster" / "hosts.py"
LINK_BYTES_A_SECOND = 1e9 / 8
BLOCK_SECONDS = 0.01


def wire_limit(collective, nbytes, hosts):
    """The seconds that the busiest link needs for the payload alone."""
    crossings = {"allreduce": 2 * (hosts - 1) / hosts, "broadcast": 1, "reduce": 1}.get(collective, np.nan)
    return crossings * nbytes / LINK_BYTES_A_SECOND


def time_both(comm, contest, seconds):
    """Alternating blocks of back-to-back calls: the median of the slowest rank's time for one."""
    timers = [timeit.Timer(side.statement, globals=side.names) for side in (contest.ours, contest.theirs)]

    def block(timer, calls):
        comm.barrier()
        return float(comm.allreduce(timer.timeit(calls), "max")) / calls

    for side in (contest.ours, contest.theirs):
        side.names["x"][...] = contest.values
    once = [block(timer, 1) for timer in timers]
    assert contest.answer is None or np.array_equal(contest.ours.names["out"], contest.answer)
    if max(once) < 10 * BLOCK_SECONDS:  # the first call had plans and connections to make
        once = [block(timer, 3) for timer in timers]
    calls = [max(1, int(BLOCK_SECONDS / first)) for first in once]
    repeats = max(3, int(seconds / np.dot(calls, once)))
    blocks = [[block(*side) for side in zip(timers, calls, strict=True)] for _ in range(repeats)]
    return map(median, zip(*blocks, strict=True))


def as_rank(args):
    comm = mc.world()
    machine, topology = mc.Machine.measure(comm), comm._group.topology
    say = print if comm.rank == 0 else lambda text: None
    say(f"\n{len(topology.nodes)} hosts, {comm.size} ranks\n{machine}")
    say(f"{'':24}{'bytes':>12}{'mpicoll µs':>13}{'MPICH µs':>13}{'ratio':>7}{'of wire':>9}{'simulated':>11}  algorithm")
    for text in args.cases:
        case = Case.parse(text)
        for nbytes in args.sizes:
            ours, theirs = time_both(comm, prepare_contest(case, comm, nbytes), args.seconds)
            volume = volume_of(case.collective, nbytes, np.dtype(case.dtype), comm.size)
            name, simulated = predict(volume, case.algorithm, topology, machine)
            share = wire_limit(case.collective, nbytes, len(topology.nodes)) / ours
            figures = f"{ours * 1e6:13,.1f}{theirs * 1e6:13,.1f}{ours / theirs:7.2f}{share:9.1%}"
            say(f"{text:24}{nbytes:12,}{figures}{simulated / ours - 1:+11.0%}  {name}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["allreduce", "broadcast"], help="as `mpicoll bench` takes them")
    parser.add_argument("--slots", action="append", help="ranks on each host; may be given several times")
    parser.add_argument("--sizes", type=byte_sizes, default="16,1000,4K,16K,100000,1M,16M,50000000")
    parser.add_argument("--seconds", type=float, default=0.3, help="roughly how long to spend on each size")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_rank:
        return as_rank(args)
    for slots in args.slots or ["2,2", "1,1,1,1", "1,1"]:
        ranks = sum(map(int, slots.split(",")))
        job = [sys.executable, "-m", "mpicoll", "run", "-n", str(ranks), __file__, "--as-rank", *sys.argv[1:]]
        subprocess.run([sys.executable, HOSTS, "--slots", slots, "--rate", "1gbit", *job], check=True)


if __name__ == "__main__":
    main()
