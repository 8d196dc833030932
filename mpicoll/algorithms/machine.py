"""The machine model, from which the simulator, `auto` and the planner all take their prices."""

import math
import numbers
import operator
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, NamedTuple

from mpicoll.errors import ArgumentTypeError, ArgumentValueError

if TYPE_CHECKING:
    from mpicoll.communicator import Communicator


class Link(NamedTuple):
    latency: float
    bandwidth: float

    def seconds(self, steps: float, nbytes: float) -> float:
        """For so many messages one after another, which carry `nbytes` in all."""
        return steps * self.latency + nbytes / self.bandwidth


@dataclass(frozen=True, kw_only=True)
class Machine:
    """Times are in seconds, and bandwidths in bytes a second, each way. `math.inf` makes a rate free.

    The default is a cluster of 8-rank nodes on 100 Gbit/s links. Ranks fill one node after another.
    """

    node_latency: float = 1e-6  # of one step between two ranks of a node
    node_bandwidth: float = 8e9  # for each rank
    network_latency: float = 5e-6  # of one step between two nodes
    network_bandwidth: float = 12.5e9  # for each node: its ranks share the link
    ranks_per_node: int = 8
    memory_bandwidth: float = 20e9  # at which one rank reads or writes its own memory
    flops: float = 50e9  # operations a second of one rank, in a float32 matrix product

    def __post_init__(self) -> None:
        for field in fields(self):
            check = _as_count if field.type is int else _as_latency if "latency" in field.name else _as_rate
            object.__setattr__(self, field.name, check(field.name, getattr(self, field.name)))

    @property
    def node(self) -> Link:
        return Link(self.node_latency, self.node_bandwidth)

    @property
    def network(self) -> Link:
        return Link(self.network_latency, self.network_bandwidth)

    def nodes(self, ranks: int) -> int:
        """How many nodes so many ranks fill."""
        return -(-ranks // self.ranks_per_node)

    def compute_seconds(self, operations: float, nbytes: float) -> float:
        """For one rank to read and write `nbytes` of its memory, and to do so much arithmetic."""
        return operations / self.flops + nbytes / self.memory_bandwidth

    @classmethod
    def measure(cls, comm: "Communicator") -> "Machine":
        """Collective. Times the running job for about a second, and gives every rank the same model.

        What the job cannot show, such as the network when it has one node, keeps its default.
        """
        from mpicoll.calibration import measure

        return measure(comm)


def _as_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ArgumentTypeError(f"Machine's {name} must be a number, not {value!r}")
    return float(value)


def _as_latency(name: str, value: object) -> float:
    seconds = _as_number(name, value)
    if not 0 <= seconds < math.inf:
        raise ArgumentValueError(f"Machine's {name} must be 0 or more seconds, and finite, not {value!r}")
    return seconds


def _as_rate(name: str, value: object) -> float:
    rate = _as_number(name, value)
    if not rate > 0:
        raise ArgumentValueError(f"Machine's {name} must be more than 0 a second, not {value!r}")
    return rate


def _as_count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentTypeError(f"Machine's {name} must be a whole number, not {value!r}")
    if value < 1:
        raise ArgumentValueError(f"Machine's {name} must be at least 1, not {value!r}")
    return operator.index(value)
