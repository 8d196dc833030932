"""What each rank of `mpicoll bench` runs. Its one argument is the command's settings, as JSON."""

import json
import sys
from statistics import geometric_mean

from mpicoll.bench.cases import Case, prepare_contest
from mpicoll.bench.timing import Result, measure
from mpicoll.communicator import world
from mpicoll.launching.library import describe_library
from mpicoll.launching.startup import start_mpi


def _bus_share(collective: str, ranks: int) -> float:
    """The bytes that the busiest rank must send or receive, as a multiple of its input."""
    others = (ranks - 1) / ranks
    shares = {"allreduce": 2 * others, "allgather": ranks - 1, "gather": ranks - 1}
    return shares.get(collective, others if collective.endswith(("scatter", "alltoall")) else 1)


def _print_table(title: str, results: list[Result], bus_share: float) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    headings = ("bytes", "mpicoll µs", "MPI µs", "speed-up", "GB/s", "bus GB/s", "wrong")
    mean = geometric_mean(result.theirs / result.ours for result in results)
    columns = (Column(heading, justify="right") for heading in headings)
    table = Table(*columns, title=title, caption=f"geometric mean: {mean:.2f}x", box=box.SIMPLE)
    for size, ours, theirs, wrong in results:
        times, rate = (f"{ours * 1e6:,.2f}", f"{theirs * 1e6:,.2f}", f"{theirs / ours:.2f}x"), size / ours / 1e9
        table.add_row(f"{size:,}", *times, f"{rate:.2f}", f"{rate * bus_share:.2f}", str(wrong))
    Console(markup=False).print(table)


def main(cases: list[str], sizes: list[int], seconds: float, as_json: bool) -> int:
    comm, library, wrong = world(), describe_library(start_mpi()), 0
    for text in cases:
        case = Case.parse(text)
        chosen = sizes[:1] if case.buffers == "scalar" else sizes
        results = [measure(prepare_contest(case, comm, size), seconds) for size in chosen]
        wrong += sum(result.wrong for result in results)
        if comm.rank == 0 and as_json:
            rows = [result._asdict() for result in results]
            print(json.dumps({"case": text, "ranks": comm.size, "mpi": library.vendor, "results": rows}))
        elif comm.rank == 0:
            title = f"{text} on {comm.size} ranks by {comm.engine}, beside {library.vendor}"
            _print_table(title, results, _bus_share(case.collective, comm.size))
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main(**json.loads(sys.argv[1])))
