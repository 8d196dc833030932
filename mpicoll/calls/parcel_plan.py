"""Moving values that are not plain buffers: lists of items, arrays of Python objects, and anything that pickles."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from mpicoll.calls.description import Call, Plan, Request, as_axis, require_equal
from mpicoll.calls.refusal import failing_together
from mpicoll.errors import ArgumentTypeError, ArgumentValueError
from mpicoll.payloads import parcels
from mpicoll.payloads.filling import filler
from mpicoll.payloads.parcels import Parcel, ParcelSpec
from mpicoll.payloads.structured import Structured, concatenate
from mpicoll.transport.group import Group
from mpicoll.transport.task import Matrix, Task

_LIST = "a list"
_LONGEST_MESSAGE = 1 << 30
_LANE = 0


def describe_parcels(group: Group, request: Request) -> Request:
    call, x, options = request.call, request.x, dict(request.call.options)
    deals = call.name in ("scatter", "alltoall")
    if isinstance(x, np.ndarray) and call.name != "alltoallv":
        kind, items = f"an array of {x.dtype}", [x]
        if deals:
            items = np.array_split(x, group.size, as_axis(options.get("axis", 0), x.shape))
    elif deals and isinstance(x, list):
        if len(x) != group.size:
            raise ArgumentValueError(
                f"{call.name} takes a list of one item for each of {group.size} ranks, not {len(x)}"
            )
        kind, items = _LIST, x
    elif deals and isinstance(x, Structured):
        x._describe(reduced=False).require_row_axis(options.get("axis", 0))
        kind, items = str(x._describe(reduced=False)), x._deal(group.size)
    elif call.name == "broadcast":
        kind, items = f"a {type(x).__name__}", [x]
    else:
        advice = "a list of one item for each rank" if deals else "an array, or use alltoall([x] * comm.size)"
        raise ArgumentTypeError(f"{call.name} cannot take a {type(x).__name__}: pass {advice}")
    packed = [parcels.pack(item) for item in items]
    if call.name == "broadcast":
        sizes = tuple(map(len, packed[0]))
    else:
        sizes = () if _goes_directly(call) else tuple(map(parcels.size_of, packed))
    return request._replace(call=call._replace(x=ParcelSpec(sizes, kind)), x=packed)


def _goes_directly(call: Call) -> bool:
    return call.name == "alltoall" or (call.name == "scatter" and call.option("algorithm") == "auto")


def plan_parcels(group: Group, calls: list[Call], digest: int) -> Plan:
    own, options = calls[group.rank], dict(calls[0].options)
    has_one_sender = own.name in ("broadcast", "scatter")
    specs = [calls[options["root"]].x] if has_one_sender else [call.x for call in calls]
    require_equal("the kind of value that they pass", (spec.kind for spec in specs))
    way = _directly if _goes_directly(own) else _by_segments if own.name == "broadcast" else _joined
    move = way(group, own, [size for spec in specs for size in spec.sizes], digest)

    def finish(values: list[Any]) -> Any:
        if has_one_sender:
            return values[0]
        if not values or specs[0].kind == _LIST:
            return values or None
        if isinstance(values[0], Structured):
            return concatenate(values)
        return np.concatenate([np.atleast_1d(value) for value in values], options.get("axis", 0))

    def plan(packed: list[Parcel] | None, out: Any) -> Any:
        landed = move(packed, None)
        with failing_together(group, own):
            fill = filler(out, finish([parcels.unpack(each) for each in landed]))
        return fill()

    return plan


def _for(call: Call, task: Task) -> Task:
    return task._replace(root=dict(call.options).get("root", 0), algorithm=call.option("algorithm"))


def _by_segments(group: Group, call: Call, lengths: list[int], digest: int) -> Plan:
    """A broadcast of each segment, so that a large array is read where it lies."""
    jobs = {length: group.job(_for(call, Task.of("broadcast", [length])), digest) for length in set(lengths)}

    def move(packed: list[Parcel] | None, out: None) -> list[np.ndarray]:
        landing = np.empty(parcels.starts_of(lengths)[-1], np.uint8)
        for index, place in enumerate(parcels.places_in(landing, lengths)):
            jobs[len(place)].run(packed[0][index] if packed else None, place)
        return [landing]

    return move


def _joined(group: Group, call: Call, sizes: list[int], digest: int) -> Plan:
    """One job, whose algorithm may pass parcels on through other ranks."""
    task = _for(call, Task.of(call.name, sizes))
    job, starts = (
        group.job(task, digest),
        parcels.starts_of(sizes[block] for block in task.wants(group.rank, group.size)),
    )

    def move(packed: list[Parcel] | None, out: None) -> list[np.ndarray]:
        landing = np.empty(starts[-1], np.uint8)
        job.run(parcels.join([segment for parcel in packed for segment in parcel]) if packed else None, landing)
        return [landing[start:stop] for start, stop in pairwise(starts)]

    return move


def _directly(group: Group, call: Call, sizes: list[int], digest: int) -> Plan:
    """Each segment is a message from its sender to its receiver, and only those two learn its length."""
    size, rank, label_bytes = group.size, group.rank, 16
    if call.name == "alltoall":
        senders, task = list(range(size)), Matrix([[label_bytes] * size] * size).task()
    else:
        senders, task = [call.option("root")], Task.of("scatter", [label_bytes] * size)
    announce = group.job(_for(call, task), digest)

    def move(packed: list[Parcel] | None, out: None) -> list[np.ndarray]:
        labels = (
            np.array([(len(parcel[0]), parcels.size_of(parcel)) for parcel in packed], np.int64) if packed else None
        )
        arriving = np.empty((len(senders), 2), np.int64)
        with group.meter.without_traffic():
            announce.run(labels, arriving)
        with failing_together(group, call):
            landings = {
                sender: parcels.join(packed[rank]) if packed and sender == rank else np.empty(total, np.uint8)
                for sender, total in zip(senders, arriving[:, 1].tolist(), strict=True)
            }
        heads = {
            sender: length for sender, length in zip(senders, arriving[:, 0].tolist(), strict=True) if sender != rank
        }
        # Starting from the next rank spreads the senders over the receivers.
        outgoing = {peer % size: packed[peer % size] for peer in range(rank + 1, rank + size)} if packed else {}
        group.wire.drive({_LANE: _exchange(group, outgoing, heads, landings)})
        if group.meter.on:
            group.meter.add("direct", {peer: sum(map(len, parcel)) for peer, parcel in outgoing.items()})
        return list(landings.values())

    return move


def _exchange(
    group: Group, outgoing: dict[int, Parcel], heads: dict[int, int], landings: dict[int, np.ndarray]
) -> Iterator[None]:
    """The heads go first, since they hold the lengths of the other segments."""

    def start(action: Any, peer: int, segments: list[np.ndarray]) -> None:
        for segment in segments:
            for done in range(0, len(segment), _LONGEST_MESSAGE):
                action(segment[done : done + _LONGEST_MESSAGE], peer, _LANE)

    for peer, length in heads.items():
        start(group.wire.receive, peer, [landings[peer][:length]])
    for peer, parcel in outgoing.items():
        start(group.wire.send, peer, parcel[:1])
    yield
    for peer, length in heads.items():
        start(
            group.wire.receive,
            peer,
            parcels.places_in(landings[peer], [length, *parcels.large_lengths(landings[peer])])[1:],
        )
    for peer, parcel in outgoing.items():
        start(group.wire.send, peer, parcel[1:])
    yield
