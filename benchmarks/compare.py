"""Runs `mpicoll bench` under Intel MPI, Open MPI and MPICH, and holds mpicoll to the best of them at each size.

    make bench BENCH_ARGS="allreduce broadcast"

A size's speed-up is the lowest of the three, each measured beside mpicoll in the same processes.
"""

import argparse
import json
import subprocess
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

KIB, MIB = 1 << 10, 1 << 20


class Goal(NamedTuple):
    mean: float | None
    mean_from: int = 0
    floor_from: int = 0  # no size from here up may be under 0.9x


# An MPI's senders do not wait for the other ranks, so its small reduce and broadcast are no round trip.
GOALS = {
    **{
        f"allreduce,{dtype},{op},{buffers}": Goal(2.0)
        for dtype in ("float32", "float64")
        for op in ("sum", "mean", "max")
        for buffers in ("out", "in-place")
    },
    "allreduce,shared": Goal(3.0, mean_from=256 * KIB),
    "allreduce,shared-in-place": Goal(3.0, mean_from=256 * KIB),
    "allreduce,float16": Goal(4.0),
    "allreduce,bfloat16": Goal(4.0),
    "allreduce,new": Goal(1.5),
    "allreduce,scalar": Goal(2.0),
    "allreduce,strided": Goal(None),
    "reduce": Goal(1.5, floor_from=16 * KIB),
    "reduce_scatter": Goal(1.5),
    "broadcast": Goal(1.2, floor_from=16 * KIB),
    "allgather": Goal(1.2),
    "alltoall": Goal(1.2),
    **dict.fromkeys(("scan", "gather", "scatter", "sendrecv"), Goal(None)),
}


class Point(NamedTuple):
    speed_up: float
    ours: float
    theirs: float
    mpi: str


def measure(pythons: list[str], cases: list[str], options: list[str]) -> dict[str, dict[int, list[Point]]]:
    points: dict[str, dict[int, list[Point]]] = defaultdict(lambda: defaultdict(list))
    for python in pythons:
        command = [python, "-m", "mpicoll", "bench", "--json", "--allow-root", *options, *cases]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=3600).stdout
        for report in map(json.loads, output.splitlines()):
            for row in report["results"]:
                point = Point(row["theirs"] / row["ours"], row["ours"], row["theirs"], report["mpi"])
                points[report["case"]][row["bytes"]].append(point)
    return points


def print_sizes(case: str, sizes: dict[int, list[Point]]) -> None:
    print(f"\n{case}\n\n| bytes | mpicoll, µs | closest MPI, µs | which | speed-up |\n|--:|--:|--:|---|--:|")
    for size, points in sizes.items():
        speed_up, ours, theirs, mpi = min(points)
        print(f"| {size:,} | {ours * 1e6:,.2f} | {theirs * 1e6:,.2f} | {mpi} | {speed_up:.2f} |")


def print_summary(points: dict[str, dict[int, list[Point]]]) -> None:
    print("\n| case | goal | geometric mean | lowest | at bytes |\n|---|--:|--:|--:|--:|")
    for case, sizes in points.items():
        goal, worst = GOALS.get(case, Goal(None)), {size: min(each).speed_up for size, each in sizes.items()}
        counted = {size: ratio for size, ratio in worst.items() if size >= goal.mean_from} or worst
        floored = {size: ratio for size, ratio in counted.items() if size >= goal.floor_from} or counted
        lowest = min(floored, key=floored.__getitem__)
        mean = geometric_mean(counted.values())
        print(f"| {case} | {goal.mean or ''} | {mean:.2f} | {floored[lowest]:.2f} | {lowest:,} |")


def plot(case: str, sizes: dict[int, list[Point]], path: Path) -> None:
    from matplotlib.figure import Figure

    axes = (figure := Figure(figsize=(7.5, 3.6), layout="constrained")).subplots()
    for mpi in dict.fromkeys(point.mpi for points in sizes.values() for point in points):
        ratios = [point.speed_up for points in sizes.values() for point in points if point.mpi == mpi]
        axes.loglog(list(sizes), ratios, ".-", label=f"against {mpi}", base=2)
    axes.axhline(1, color="grey", linewidth=1)
    axes.set_xticks([16, KIB, 64 * KIB, 4 * MIB, 128 * MIB], ["16 B", "1 KiB", "64 KiB", "4 MiB", "128 MiB"])
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.set(title=f"mpicoll's speed-up, with its checks on: {case.replace(',', ' ')}", xlabel="message size")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to mpicoll bench, as --ranks=4.")
    parser.add_argument("cases", nargs="*", default=list(GOALS))
    parser.add_argument("--python", action="append", required=True, help="of an environment with one MPI; repeat it")
    parser.add_argument("--plot", type=Path, help="draw the first case to this file")
    parser.add_argument("--each-size", action="store_true", help="print a table for every case, not only the first")
    arguments, passed_on = parser.parse_known_args()
    measured = measure(arguments.python, arguments.cases, passed_on)
    for name in arguments.cases if arguments.each_size else arguments.cases[:1]:
        print_sizes(name, measured[name])
    print_summary(measured)
    if arguments.plot:
        plot(arguments.cases[0], measured[arguments.cases[0]], arguments.plot)
