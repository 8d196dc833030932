"""`mpicoll bench`: start the ranks that time collectives beside the MPI library's own."""

import argparse
import json

from mpicoll.bench.cases import Case
from mpicoll.cli import run as run_command
from mpicoll.cli.quantities import byte_sizes

# 16 B to 128 MiB: every second power of two, and between each pair a size that is round in no base.
SIZES = sorted(
    {*(16 << shift for shift in range(0, 23, 2)), *(int(9.3 * 4**step) * 4 for step in range(11)), 128 << 20}
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "cases",
        nargs="*",
        default=["allreduce"],
        help="a collective, op, dtype, kind of buffers or algorithm, joined by commas: allreduce,max,float64,in-place",
    )
    parser.add_argument("-n", "--ranks", type=run_command.rank_count, default=2, help="how many ranks (default: 2)")
    parser.add_argument("--sizes", type=byte_sizes, default=SIZES, help="bytes of each rank's input, as in 16,3000,1M")
    parser.add_argument("--seconds", type=float, default=0.15, help="roughly how long to spend on each size")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each case")
    run_command.add_launch_arguments(parser)


def run(args: argparse.Namespace) -> int:
    for case in args.cases:
        Case.parse(case)
    settings = {"cases": args.cases, "sizes": args.sizes, "seconds": args.seconds, "as_json": args.json}
    return run_command.launch(args, ["-m", "mpicoll.bench", json.dumps(settings)])
