"""Predicts a collective's time on a machine model, from the schedules that would really run.

Two things bound a pipeline: the longest chain of steps that one wave goes through, and the busiest link or core, which
every wave must pass. Both show in the schedules of a few ranks, so a price takes time in proportion to the ranks.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

from mpicoll.algorithms import doubling
from mpicoll.algorithms.choice import Algorithm, Hierarchical, Tree, builder_for
from mpicoll.algorithms.hierarchy import BRANCH, NETWORK, ONE_STEP, count_rails, scratch_of, stages_of
from mpicoll.algorithms.machine import Machine
from mpicoll.algorithms.schedule import LANES, PATTERNS, Round, Schedule, Transfer, Volume, wave_scale
from mpicoll.algorithms.topology import Topology
from mpicoll.reduction.types import Form

# What the executor itself spends, in seconds.
_A_ROUND, _A_MESSAGE, _A_PIECE = 2e-6, 1e-6, 0.5e-6
_ONE_WAY = ("broadcast", "reduce", "gather", "scatter", "scan", "exclusive_scan")
_MOST_SAMPLED = 4  # of the ranks in the middle of a node


class Price(NamedTuple):
    """Seconds. The stages of a collective add up, field by field."""

    latency: float = 0  # for an empty wave, along the longest chain
    overhead: float = 0  # for each wave, on the busiest core
    pieces: float = 0  # the same, if its blocks lie apart
    chain: float = 0  # for each element, along the longest chain
    core: float = 0  # for each element, on the busiest core
    link: float = 0  # for each element, on the busiest link

    def seconds(self, volume: Volume, waves: int) -> float:
        wave, pieces = volume.elements / waves, self.pieces * (waves > 1 or volume.collective == "alltoall")
        first = max(self.latency, self.overhead) + pieces + wave * max(self.chain, self.core, self.link)
        # Where data comes back to a rank, its lane is taken for the whole chain.
        lane = 0 if volume.collective in _ONE_WAY else first / LANES
        return first + (waves - 1) * max(lane, wave * self.link, self.overhead + pieces + wave * self.core)


class _Survey(NamedTuple):
    price: Price
    blocks: int
    scratch: float
    sends_partials: bool


class _Work(NamedTuple):
    """Of one round, in seconds: the first three for the round, the rest for each element of the data."""

    latency: float
    overhead: float
    pieces: float
    core: float
    outward: float
    inward: float


def price(volume: Volume, algorithm: Algorithm, topology: Topology, machine: Machine, shared: bool = False) -> float:
    """Seconds, after the ranks have agreed. `shared` says that the node engine takes the steps that it can."""
    if isinstance(algorithm, Hierarchical):
        survey = _survey_levels(volume, algorithm, topology, machine, shared)
    else:
        survey = _survey(volume.collective, algorithm, topology.size, topology.most, volume.itemsizes, machine, shared)
    return survey.price.seconds(volume, volume.waves(survey.blocks, survey.scratch, wave_scale(len(topology.nodes))))


def price_agreement(topology: Topology, machine: Machine, carried: int = 0, grows: bool = False) -> float:
    """Seconds for every call's first step, with `carried` bytes in each message or, if it `grows`, in the end."""
    nodes = len(topology.nodes)
    within = machine.node.seconds(1, carried) * min(2, nodes) * (topology.most > 1)
    return within + sum(
        machine.network.seconds(1, carried * (max(len(gives), len(gets)) / nodes if grows else 1))
        for _, gives, gets in doubling.exchanges(0, nodes)
    )


def sends_partials(volume: Volume, algorithm: str | Tree, size: int) -> bool:
    """Between `size` nodes of one rank each."""
    return _survey(volume.collective, algorithm, size, 1, volume.itemsizes, Machine(), False).sends_partials


def _survey_levels(
    volume: Volume, algorithm: Hierarchical, topology: Topology, machine: Machine, shared: bool
) -> _Survey:
    """Priced as if all nodes were as large as the largest."""
    collective, (raw, partial, final) = volume.collective, volume.itemsizes
    topology = topology.runs if collective.endswith("scan") else topology
    rails, free, stages = count_rails(collective, algorithm, topology), PATTERNS[collective].free_cut, []
    branch, nodes = topology.most / rails, len(topology.nodes)
    if collective.endswith("scan") and nodes > 1:  # all nodes but the last scan, and each hands its result on
        nodes, crossing = nodes - 1, partial / machine.network_bandwidth
        stages.append(Price(machine.network_latency + _A_ROUND, _A_ROUND, chain=crossing, link=crossing))
    for level, part, chosen in stages_of(collective, algorithm):
        if level == NETWORK:
            size, share = nodes, branch if collective == "alltoall" else 1 / rails
            link = replace(machine, network_bandwidth=machine.network_bandwidth / rails)
            itemsizes: tuple[int, ...] = partial if topology.most > 1 else raw, partial, final
            across = survey = _survey(part, chosen, size, 1, itemsizes, link, False)
        else:
            size = -(-topology.most // rails) if level == BRANCH else topology.most
            share = 1 if PATTERNS[part].free_cut or rails == 1 else branch
            if level == BRANCH and not free:
                share = branch if collective == "alltoall" else branch / topology.size
            if size == 1 or (rails == 1 and (collective, part) == ("reduce", "gather")):
                continue
            itemsizes = (raw, partial, partial) if PATTERNS[part].inputs else volume.itemsizes
            survey = _survey(part, chosen, size, size, itemsizes, machine, shared and free)
        latency, overhead, pieces, *rates = survey.price
        # A block of the stage stands for many of the collective's.
        pieces = 0 if free else (pieces or overhead) * share * topology.size / (1 if PATTERNS[part].free_cut else size)
        stages.append(Price(latency, overhead, pieces, *(rate * share for rate in rates)))
    scratch = scratch_of(collective, across.scratch, topology, rails)
    return _Survey(Price(*map(sum, zip(*stages, strict=True))), rails * across.blocks, scratch, True)


@lru_cache(maxsize=4096)
def _survey(
    collective: str,
    algorithm: str | Tree,
    size: int,
    per_node: int,
    itemsizes: tuple[int, ...],
    machine: Machine,
    shared: bool,
) -> _Survey:
    builder, itemsize = builder_for(collective, algorithm), dict(zip(Form, itemsizes, strict=True))
    schedule_of = cache(lambda rank: builder(rank, size, 0))
    blocks = size if collective == "alltoall" else schedule_of(0).blocks
    shared = shared and size <= per_node and algorithm in ONE_STEP

    def work(rank: int, step: Round) -> _Work:
        def bytes_of(transfers: Sequence[Transfer], crossing: bool) -> list[float]:
            return [
                len(moved) * itemsize[form] / blocks
                for peer, moved, form in transfers
                if (peer // per_node != rank // per_node) == crossing
            ]

        outward, inward = bytes_of(step.sends, True), bytes_of(step.receives, True)
        given, taken = bytes_of(step.sends, False), bytes_of(step.receives, False)
        # In shared memory a rank writes a thing once, however many read it.
        moved = max(sum(taken), max(given, default=0) if shared else sum(given))
        touched = sum(
            len(combine.blocks) * (itemsize[combine.form] + sum(itemsize[form] for _, form in combine.operands))
            for combine in step.combines
        )
        transfers = () if shared else (*step.sends, *step.receives)
        return _Work(
            machine.network_latency if outward or inward else machine.node_latency if given or taken else 0,
            0 if shared or not any(step) else _A_ROUND + _A_MESSAGE * len(transfers),
            0 if PATTERNS[collective].free_cut else _A_PIECE * sum(len(moved) for _, moved, _ in transfers),
            moved / machine.node_bandwidth + touched / blocks / machine.memory_bandwidth,
            sum(outward) / machine.network_bandwidth,
            sum(inward) / machine.network_bandwidth,
        )

    def total(works: Iterator[_Work]) -> _Work:
        return _Work(*map(sum, zip(_Work(0, 0, 0, 0, 0, 0), *works, strict=True)))

    latency = chain = link = 0.0
    for sides in _longest_chain(schedule_of):
        step = _Work(*map(max, zip(*(work(*side) for side in sides), strict=True)))
        latency += step.latency + step.overhead
        chain += step.core + max(step.outward, step.inward)
    busy = cache(lambda rank: total(work(rank, step) for step in schedule_of(rank).rounds))
    nodes = [_sample(range(first, min(first + per_node, size))) for first in (0, per_node) if first < size]
    for sample in nodes:
        node = total(_Work(*(weight * seconds for seconds in busy(rank))) for rank, weight in sample.items())
        link = max(link, node.outward, node.inward)
    ranks = [rank for sample in nodes for rank in sample]
    busiest = _Work(*map(max, zip(*map(busy, ranks), strict=True)))
    forms = {send.form for rank in ranks for step in schedule_of(rank).rounds for send in step.sends}
    found = Price(latency, busiest.overhead, busiest.pieces, chain, busiest.core, link)
    return _Survey(found, schedule_of(0).blocks, schedule_of(0).scratch, Form.PARTIAL in forms)


def _sample(node: range) -> dict[int, float]:
    """Some of a node's ranks, and how many each stands for. The two ends differ from the rest, in a ring."""
    middle = node[1:-1][:_MOST_SAMPLED]
    return {node[0]: 1, node[-1]: 1} | {rank: (len(node) - 2) / len(middle) for rank in middle}


def _longest_chain(schedule_of: Callable[[int], Schedule]) -> Iterator[list[tuple[int, Round]]]:
    """Its steps, last first, each as the round of one rank or of both ends.

    It ends where data that flows away from the root stops. From there it goes back through a rank's own rounds, and
    over to the sender wherever a rank does nothing but receive. Builders list their longest branch first.
    """
    rank, seen = 0, {0}
    while onward := [step.sends[0].peer for step in schedule_of(rank).rounds if step.sends and not step.receives]:
        if onward[-1] in seen:
            break
        rank = onward[-1]
        seen.add(rank)
    position = len(schedule_of(rank).rounds)
    while position:
        position -= 1
        step = schedule_of(rank).rounds[position]
        if step.sends or not step.receives:
            yield [(rank, step)]
            continue
        sender, awaited = step.receives[0].peer, step.receives[0]._replace(peer=rank)
        position = next(index for index, sent in enumerate(schedule_of(sender).rounds) if awaited in sent.sends)
        yield [(rank, step), (sender, schedule_of(sender).rounds[position])]
        rank = sender
