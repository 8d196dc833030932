"""`mpicoll simulate`: price the collectives' schedules on a machine model. It starts no MPI."""

import argparse
import json
from dataclasses import asdict, fields
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from mpicoll.algorithms.auto import UNKNOWN_MACHINE
from mpicoll.algorithms.choice import Algorithm, Hierarchical, Tree, names_for, normalize
from mpicoll.algorithms.machine import Machine
from mpicoll.algorithms.schedule import PATTERNS
from mpicoll.algorithms.simulation import Prediction, predict, volume_of
from mpicoll.algorithms.topology import Topology
from mpicoll.cli.quantities import byte_sizes, bytes_a_second, seconds
from mpicoll.cli.run import rank_count
from mpicoll.errors import ArgumentValueError, Error

MOST_RANKS = 16384
_MOST_BYTES = 1 << 50
_MODEL_OPTIONS = {
    "ranks_per_node": (rank_count, "N", "ranks fill one node after another"),
    "node_latency": (seconds, "TIME", "of one step within a node, as in 1us"),
    "node_bandwidth": (bytes_a_second, "RATE", "for each rank within a node, as in 8GB/s"),
    "network_latency": (seconds, "TIME", "of one step between nodes"),
    "network_bandwidth": (bytes_a_second, "RATE", "of each node's link, as in 100Gbit/s"),
    "memory_bandwidth": (bytes_a_second, "RATE", "of one rank"),
}


class Sweep(NamedTuple):
    """One collective on one number of ranks."""

    collective: str
    ranks: int
    sizes: list[int]
    columns: dict[str, list[Prediction]]  # by the algorithm asked for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("collectives", nargs="*", default=["allreduce"], help=f"any of {', '.join(PATTERNS)}")
    parser.add_argument("-n", "--ranks", type=_rank_counts, default="64", help="counts joined by commas (default: 64)")
    sizes = "bytes of each rank's input, as in 16,3000,1M"
    parser.add_argument("--sizes", type=byte_sizes, default="16,1K,16K,256K,4M,64M,1G", help=sizes)
    parser.add_argument("--dtype", type=_dtype, default="float32", help="of a reduction, which is a sum")
    names = "names joined by commas; tree:4 is Tree(4), and tree/ring is a tree in each node and a ring between them"
    parser.add_argument("--algorithms", type=_algorithms, help=names)
    parser.add_argument("--tuned", action="store_true", help="let auto know the model, as comm.tuned(machine) does")
    parser.add_argument("--plot", metavar="FILE", help="also draw the times, as .png, .svg or .pdf")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each time, in place of tables")
    model = parser.add_argument_group("the machine model")
    for field in fields(Machine):
        if field.name in _MODEL_OPTIONS:
            kind, metavar, text = _MODEL_OPTIONS[field.name]
            option, text = "--" + field.name.replace("_", "-"), f"{text} (default: {field.default:g})"
            model.add_argument(option, type=kind, default=field.default, metavar=metavar, help=text)


def _rank_counts(text: str) -> list[int]:
    counts = [rank_count(word.strip()) for word in text.split(",")]
    if max(counts) > MOST_RANKS:
        raise argparse.ArgumentTypeError(f"at most {MOST_RANKS} ranks can be simulated, not {max(counts)}")
    return counts


def _dtype(text: str) -> np.dtype:
    import ml_dtypes  # noqa: F401 - teaches NumPy the name bfloat16

    try:
        return np.dtype(text)
    except TypeError:
        raise argparse.ArgumentTypeError(f"a dtype is a name such as float32 or bfloat16, not {text!r}") from None


def _algorithms(text: str) -> dict[str, Algorithm]:
    def level(word: str) -> str | Tree:
        name, _, children = word.partition(":")
        return Tree(int(children)) if name == "tree" and children.isdecimal() else word

    def algorithm(word: str) -> Algorithm:
        node, slash, network = word.partition("/")
        return normalize(Hierarchical(level(node), level(network)) if slash else level(word))

    try:
        return {word: algorithm(word) for word in map(str.strip, text.split(","))}
    except Error as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def run(args: argparse.Namespace) -> int:
    machine = Machine(**{name: getattr(args, name) for name in _MODEL_OPTIONS})
    if unknown := [name for name in args.collectives if name not in PATTERNS]:
        raise ArgumentValueError(f"unknown collective {unknown[0]!r}: use {', '.join(PATTERNS)}")
    if max(args.sizes) > _MOST_BYTES:
        raise ArgumentValueError(f"sizes of at most {_MOST_BYTES} bytes can be simulated, not {max(args.sizes)}")
    if args.plot and not find_spec("matplotlib"):
        raise Error("--plot needs matplotlib: pip install matplotlib")
    sweeps = [_sweep(args, machine, collective, ranks) for collective in args.collectives for ranks in args.ranks]
    for sweep in sweeps:
        _print_json(sweep, machine) if args.json else _print_table(sweep, machine)
    if args.plot:
        _plot(sweeps, machine, args.plot)
    return 0


def _sweep(args: argparse.Namespace, machine: Machine, collective: str, ranks: int) -> Sweep:
    topology, assumed = Topology.filled(ranks, machine.ranks_per_node), (machine,) if args.tuned else UNKNOWN_MACHINE
    volumes = [volume_of(collective, size, args.dtype, ranks) for size in args.sizes]
    algorithms = (args.algorithms or {name: name for name in names_for(collective)}) | {"auto": "auto"}
    columns = {
        name: [predict(volume, algorithm, topology, machine, assumed) for volume in volumes]
        for name, algorithm in algorithms.items()
    }
    return Sweep(collective, ranks, args.sizes, columns)


def _title(sweep: Sweep, machine: Machine) -> str:
    return f"Simulated {sweep.collective}: {sweep.ranks:,} ranks, {min(sweep.ranks, machine.ranks_per_node)} a node"


def _describe(machine: Machine) -> str:
    return (
        f"Predicted, not measured. Between nodes: {machine.network_latency * 1e6:g} µs and "
        f"{machine.network_bandwidth * 8e-9:g} Gbit/s. Within: {machine.node_latency * 1e6:g} µs and "
        f"{machine.node_bandwidth / 1e9:g} GB/s. Memory: {machine.memory_bandwidth / 1e9:g} GB/s."
    )


def _print_json(sweep: Sweep, machine: Machine) -> None:
    for name, column in sweep.columns.items():
        for size, (runs, time) in zip(sweep.sizes, column, strict=True):
            case = {"collective": sweep.collective, "ranks": sweep.ranks, "bytes": size, "algorithm": name}
            print(json.dumps({**case, "runs": str(runs), "simulated_seconds": time, "machine": asdict(machine)}))


def _print_table(sweep: Sweep, machine: Machine) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    def time(seconds: float) -> str:
        scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
        return f"{seconds * scale:,.{1 if seconds * scale >= 10 else 2}f} {unit}"

    def name(chosen: Algorithm) -> str:
        return f"{chosen.node}/{chosen.network}" if isinstance(chosen, Hierarchical) else str(chosen)

    figures = (Column(heading, justify="right") for heading in ("bytes", *sweep.columns))
    table = Table(*figures, "auto chooses", title=_title(sweep, machine), caption=_describe(machine), box=box.SIMPLE)
    for size, auto, *row in zip(sweep.sizes, sweep.columns["auto"], *sweep.columns.values(), strict=True):
        table.add_row(f"{size:,}", *(time(prediction.seconds) for prediction in row), name(auto.algorithm))
    Console(markup=False, width=1000).print(table)  # never cut a figure short to fit


def _plot(sweeps: list[Sweep], machine: Machine, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5 * len(sweeps)), layout="constrained")
    for axes, sweep in zip(figure.subplots(len(sweeps), squeeze=False).flat, sweeps, strict=True):
        for name, column in sweep.columns.items():
            sizes, times = zip(*sorted(zip(sweep.sizes, (time for _, time in column), strict=True)), strict=True)
            axes.loglog(sizes, times, "k.--" if name == "auto" else ".-", label=name)
        axes.set(title=_title(sweep, machine), xlabel="bytes of each rank's input", ylabel="simulated seconds")
        axes.grid(alpha=0.3)
        axes.legend()
    figure.supxlabel(_describe(machine), fontsize="small")
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise Error(f"cannot write the plot {path}: {error}") from None
