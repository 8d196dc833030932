"""The calls that move no user data: barrier, split, empty, close, and leaving a guard."""

import hashlib
from functools import partial
from typing import Any

import numpy as np

from mpicoll.algorithms.choice import normalize
from mpicoll.algorithms.machine import Machine
from mpicoll.calls.array_plan import ArrayPlan
from mpicoll.calls.description import Call, Finished, Plan, Request, as_integer
from mpicoll.errors import ArgumentTypeError, OutOfMemoryError
from mpicoll.reduction.kernels import TableCombiner
from mpicoll.reduction.ops import OPS
from mpicoll.reduction.types import reduction_for
from mpicoll.transport.fabric import all_groups
from mpicoll.transport.group import Group
from mpicoll.transport.segment import share
from mpicoll.transport.task import Task

_BYTE = np.dtype(np.uint8)


def describe_barrier(group: Group, x: None, out: None, name: str, algorithm: Any = None) -> Request:
    return Request(Call(name, () if algorithm is None else (("algorithm", normalize(algorithm)),)), plan_barrier)


def plan_barrier(group: Group, calls: list[Call], digest: int) -> Plan:
    algorithm = dict(calls[0].options).get("algorithm", "auto")
    if algorithm == "auto":  # agreeing is a barrier already
        return ArrayPlan(group.job(Task.of("broadcast", [0]), digest), _BYTE, None, _BYTE)
    combiner = TableCombiner(reduction_for(OPS["max"], _BYTE), group.size)
    job = group.job(Task.of("allreduce", [group.size])._replace(algorithm=algorithm, combiner=combiner), digest)
    return lambda x, out: job.run(*np.zeros((2, group.size), _BYTE))


def _agreeing_first(action: Any, group: Group, calls: list[Call], digest: int) -> Plan:
    def plan(x: Any, out: None) -> Any:
        group.agree(digest)
        return action(group, x)

    return plan


def describe_split(group: Group, color: Any, key: Any) -> Request:
    color = None if color is None else as_integer("color", color)
    key = group.rank if key is None else as_integer("key", key)
    return Request(Call("split"), partial(_agreeing_first, _split), (color, key))


def describe_tuned(group: Group, machine: Any) -> Request:
    if not isinstance(machine, Machine):
        raise ArgumentTypeError(f"tuned takes an mc.Machine, not {machine!r}")
    return Request(Call("tuned", (("machine", machine),)), partial(_agreeing_first, _split), (0, group.rank))


def _split(group: Group, choice: tuple[int | None, int]) -> Group | None:
    choices = group.exchange((*choice, group.fabric.new_tags()))
    if choice[0] is None:
        return None
    chosen = sorted((key, rank, tags) for rank, (color, key, tags) in enumerate(choices) if color == choice[0])
    identity = repr((group.context, group.resets, group.rounds, choice[0])).encode()
    context = int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest())
    members, tags = [group.members[rank] for _, rank, _ in chosen], [tags for _, _, tags in chosen]
    return Group(group.fabric, (*group.lineage, context), members, tags)


def describe_empty(group: Group, shape: Any, dtype: Any) -> Request:
    probe = np.empty(shape, dtype)  # NumPy checks the arguments, and touches no page
    if probe.dtype.hasobject:
        raise ArgumentTypeError(f"shared memory cannot hold dtype {probe.dtype}")
    return Request(Call("empty"), partial(_agreeing_first, _empty), probe)


def _empty(group: Group, probe: np.ndarray) -> np.ndarray:
    if group.node is None:
        return probe
    try:
        segment = share(group.rank, group.exchange(probe.nbytes), group.exchange)
    except OSError as error:
        raise Finished(OutOfMemoryError(str(error))) from None
    # The new segment may lie where an old one did, and replays know a shared buffer by its address.
    for other in all_groups():
        if other.local:
            other.local.forget()
    return np.ndarray(probe.shape, probe.dtype, segment.part(group.rank))
