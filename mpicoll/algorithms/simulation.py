"""The predicted time of a whole call, agreement included, on a machine that need not exist."""

from typing import NamedTuple

import numpy as np

from mpicoll.algorithms.auto import UNKNOWN_MACHINE, Models, Ride, choose, ride_for, uses_node_engine
from mpicoll.algorithms.choice import Algorithm
from mpicoll.algorithms.machine import Machine
from mpicoll.algorithms.pricing import price, price_agreement
from mpicoll.algorithms.schedule import PATTERNS, Volume
from mpicoll.algorithms.topology import Topology
from mpicoll.reduction.ops import OPS
from mpicoll.reduction.types import reduction_for


class Prediction(NamedTuple):
    algorithm: Algorithm  # what runs, as a trace would name it
    seconds: float


def volume_of(collective: str, nbytes: int, dtype: np.dtype, ranks: int) -> Volume:
    """For inputs of `nbytes` each. A reduction is a sum."""
    pattern, elements, itemsizes = PATTERNS[collective], nbytes, (1, 1, 1)
    if pattern.inputs:
        _, source, accumulator, result = reduction_for(OPS["sum"], dtype)
        elements, itemsizes = -(-nbytes // dtype.itemsize), (source.itemsize, accumulator.itemsize, result.itemsize)
    if collective in ("gather", "allgather"):
        return Volume(collective, elements * ranks, elements)
    return Volume(collective, elements, elements if pattern.free_cut else -(-elements // ranks), itemsizes)


def predict(
    volume: Volume, wanted: Algorithm, topology: Topology, machine: Machine, assumed: Models = UNKNOWN_MACHINE
) -> Prediction:
    """`assumed` is what `auto` goes by."""
    shared, on_one_node = uses_node_engine(wanted), len(topology.nodes) == 1
    if wanted == "auto" and not on_one_node and (ride := ride_for(volume, topology)):
        grows = ride[0] is Ride.LISTED and volume.collective not in ("broadcast", "scatter")
        return Prediction("doubling", price_agreement(topology, machine, ride[1], grows))
    chosen = choose(volume, wanted, topology, assumed, shared)
    seconds = price(volume, chosen, topology, machine, shared)
    if wanted == "auto" and on_one_node:  # its first step is the agreement
        return Prediction("shared memory", seconds)
    return Prediction(chosen, price_agreement(topology, machine) + seconds)
