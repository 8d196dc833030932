"""What `auto` runs: the cheapest way by the machine models. All ranks choose alike, since no timing comes into it."""

from contextlib import suppress
from enum import Enum
from itertools import product
from math import prod

from mpicoll.algorithms.choice import ALGORITHMS, Algorithm, Hierarchical, builder_for, names_for
from mpicoll.algorithms.hierarchy import compose, stages_of
from mpicoll.algorithms.machine import Machine
from mpicoll.algorithms.pricing import price, sends_partials
from mpicoll.algorithms.schedule import PATTERNS, Schedule, Volume
from mpicoll.algorithms.topology import Topology
from mpicoll.errors import ArgumentValueError

RIDING_BYTES = 16 << 10  # the most that a message of the agreement carries
READ_WHOLE_BYTES = 16 << 10  # the most that a rank reads from its node before slicing, with its second wait, pays
MOST_LISTED_INPUTS = 64  # that one kernel reads
# These cross the network no more than they must even without levels, which then only save steps and messages.
_AS_LEAN_FLAT = {"alltoall": ["pairwise"], "scan": ["ring"], "exclusive_scan": ["ring"]}

Models = tuple[Machine, ...]
# Told nothing, `auto` takes what is least bad on both a fast network and a slow one.
UNKNOWN_MACHINE: Models = Machine(), Machine(network_latency=20e-6, network_bandwidth=1e9 / 8)


class Ride(Enum):
    """How a small call's data travels on the agreement."""

    COMBINED = "reduced on the way"
    LISTED = "every rank's input side by side"


def ride_for(volume: Volume, topology: Topology) -> tuple[Ride, int] | None:
    """How the data can ride, if it can, and the bytes that all end up with."""
    collective, size = volume.collective, topology.size
    reduces = PATTERNS[collective].inputs is not None
    if reduces and not collective.endswith("scan") and len(topology.nodes) > 1 and not _stays_narrow(volume, topology):
        ride, carried = Ride.COMBINED, volume.elements * max(volume.itemsizes)
    elif reduces and size > MOST_LISTED_INPUTS:
        return None
    else:
        copies = size if reduces or collective == "alltoall" else 1
        ride, carried = Ride.LISTED, copies * volume.elements * volume.itemsizes[0]
    is_long_to_list = collective == "alltoall" and size * size > RIDING_BYTES
    return (ride, carried) if carried <= RIDING_BYTES and not is_long_to_list else None


def _stays_narrow(volume: Volume, topology: Topology) -> bool:
    return volume.widens and topology.most == 1


def choose(volume: Volume, wanted: Algorithm, topology: Topology, models: Models, shared: bool = False) -> Algorithm:
    """`wanted`, with each `auto` in it settled. `shared` says that the node engine is at hand."""
    if volume.collective.endswith("scan") and wanted == "auto":
        topology = topology.runs
    if wanted == "auto" and (topology.most == 1 or len(topology.nodes) == 1):
        candidates: list[Algorithm] = [*_flat(volume, topology)]
    elif wanted == "auto":
        candidates = _hierarchies(volume, Hierarchical(), topology)
        candidates += _AS_LEAN_FLAT.get(volume.collective, [])
    elif isinstance(wanted, Hierarchical):
        candidates = _hierarchies(volume, wanted, topology)
    else:
        return wanted
    return min(candidates, key=lambda way: prod(price(volume, way, topology, model, shared) for model in models))


def _flat(volume: Volume, topology: Topology) -> list[str]:
    names = names_for(volume.collective)
    if not _stays_narrow(volume, topology):
        return names
    return [name for name in names if not sends_partials(volume, name, topology.size)] or names


def _hierarchies(volume: Volume, wanted: Hierarchical, topology: Topology) -> list[Algorithm]:
    nodes = list(ALGORITHMS) if wanted.node == "auto" else [wanted.node]
    networks = _flat(volume, topology) if wanted.network == "auto" else [wanted.network]
    candidates, usable = [Hierarchical(*levels) for levels in product(nodes, networks)], []
    for candidate in candidates:
        with suppress(ArgumentValueError):
            stages_of(volume.collective, candidate)
            usable.append(candidate)
    if not usable:  # say so of a level that the user named
        builder_for(volume.collective, candidates[0].network)
        stages_of(volume.collective, candidates[0])
    return [*usable]


def uses_node_engine(wanted: Algorithm) -> bool:
    """A named algorithm really runs its own pattern, by messages."""
    return (wanted.node if isinstance(wanted, Hierarchical) else wanted) == "auto"


def schedule_for(
    volume: Volume, wanted: Algorithm, topology: Topology, models: Models, rank: int, root: int, shared: bool
) -> Schedule:
    shared = shared and uses_node_engine(wanted)
    chosen = choose(volume, wanted, topology, models, shared)
    if isinstance(chosen, Hierarchical):
        schedule = compose(volume.collective, chosen, topology, rank, root, shared)
    else:
        schedule = builder_for(volume.collective, chosen)(rank, topology.size, root)
    return schedule._replace(name=str(chosen))


def ordered_schedule_for(collective: str, wanted: Algorithm, rank: int, size: int, root: int) -> Schedule:
    """For an op that needs whole arrays in rank order. With no waves to overlap, the fewest steps win."""
    if isinstance(wanted, Hierarchical):
        usable = ", ".join(["auto", *names_for(collective, ordered=True)])
        raise ArgumentValueError(f"{wanted} cannot keep the rank order that a function op needs: use {usable}")
    if wanted == "auto":
        wanted = "doubling" if collective.endswith("scan") else "tree"
    return builder_for(collective, wanted, ordered=True)(rank, size, root)._replace(name=str(wanted))
