"""`Machine.measure`: times the running job through mpicoll's own calls, so the model includes their overheads."""

import time
from collections.abc import Callable
from statistics import median

import numpy as np

from mpicoll.algorithms.machine import Link, Machine
from mpicoll.communicator import Communicator
from mpicoll.errors import ArgumentTypeError

_BLOCKS = 5
_SECONDS_A_BLOCK = 0.02
_LINK_BYTES = 4 << 20
_MEMORY_BYTES = 32 << 20  # more than one rank's share of most caches
_MATRIX_SIDE = 512


def measure(comm: Communicator) -> Machine:
    if not isinstance(comm, Communicator):
        raise ArgumentTypeError(f"Machine.measure takes an mpicoll communicator, such as mc.world(), not {comm!r}")
    default, nodes = Machine(), comm._group.topology.nodes
    own_node = next(ranks for ranks in nodes if comm.rank in ranks)
    node = _link_between(comm, own_node[:2], default.node, max(nodes, key=len)[0])
    network = _link_between(comm, [ranks[0] for ranks in nodes[:2]], default.network, 0)
    source, target = np.ones((2, _MEMORY_BYTES), np.uint8)
    left, right, product = np.ones((3, _MATRIX_SIDE, _MATRIX_SIDE), np.float32)
    return Machine(
        node_latency=node.latency,
        node_bandwidth=node.bandwidth,
        network_latency=network.latency,
        network_bandwidth=network.bandwidth,
        ranks_per_node=max(map(len, nodes)),
        memory_bandwidth=2 * _MEMORY_BYTES / _seconds(comm, lambda: np.copyto(target, source)),
        flops=2 * _MATRIX_SIDE**3 / _seconds(comm, lambda: np.matmul(left, right, out=product)),
    )


def _link_between(comm: Communicator, pair: list[int], default: Link, reporter: int) -> Link:
    """What `reporter` finds between the ranks of its pair, when both send at once."""
    link, two = default, comm.split(pair[0] if len(pair) == 2 and comm.rank in pair else None)
    if two is not None:
        with two:
            sent, received = np.ones(_LINK_BYTES, np.uint8), np.empty(2 * _LINK_BYTES, np.uint8)
            latency = _seconds(two, two.barrier)
            link = Link(latency, _LINK_BYTES / _seconds(two, lambda: two.allgather(sent, out=received)))
    return Link(*comm.broadcast(np.array(link), root=reporter).tolist())


def _seconds(comm: Communicator, action: Callable[[], object]) -> float:
    """The slowest rank's time, in the median of a few blocks. All ranks repeat the action equally often."""

    def block(repeats: int) -> float:
        comm.barrier()
        started = time.perf_counter()
        for _ in range(repeats):
            action()
        return float(comm.allreduce(time.perf_counter() - started, "max")) / repeats

    action()
    repeats = max(1, int(_SECONDS_A_BLOCK / block(2)))
    return median(block(repeats) for _ in range(_BLOCKS))
