"""Builds a schedule in two levels, from any algorithm within the nodes and any between them.

The ranks that cross the network form rails: rail j is the j-th rank of every node, and carries its share of the data.
A tree has one leader, so it gives one rail. Other algorithms give as many as the smallest node has ranks. The ranks of
a node that a rail's rank acts for, itself first, are its branch. The network carries what it would if each node were
a single rank, and for a scan one step more.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from mpicoll.algorithms.choice import Hierarchical, Tree, builder_for, builders_of
from mpicoll.algorithms.schedule import PATTERNS, Combine, NodeRound, Operand, Round, Schedule, Transfer
from mpicoll.algorithms.topology import Topology
from mpicoll.errors import ArgumentValueError
from mpicoll.reduction.types import Form

NODE, BRANCH, NETWORK = "node", "branch", "network"
ONE_STEP = ("centralized", "pairwise")  # the patterns that the node engine has

_STAGES = {
    "allreduce": [(NODE, "reduce_scatter"), (NETWORK, "allreduce"), (NODE, "allgather")],
    "reduce": [(NODE, "reduce_scatter"), (NETWORK, "reduce"), (NODE, "gather")],
    "reduce_scatter": [(NODE, "reduce_scatter"), (NETWORK, "reduce_scatter"), (BRANCH, "scatter")],
    "allgather": [(BRANCH, "gather"), (NETWORK, "allgather"), (NODE, "allgather")],
    "alltoall": [(NODE, "alltoall"), (NETWORK, "alltoall"), (BRANCH, "scatter")],
    "broadcast": [(NETWORK, "broadcast"), (NODE, "broadcast")],
    "gather": [(BRANCH, "gather"), (NETWORK, "gather")],
    "scatter": [(NETWORK, "scatter"), (BRANCH, "scatter")],
    "scan": [(BRANCH, "reduce"), (NETWORK, "scan"), (NODE, "scan")],
    "exclusive_scan": [(BRANCH, "reduce"), (NETWORK, "scan"), (NODE, "exclusive_scan")],
}
_WITH_ONE_LEADER = {"reduce_scatter": "reduce", "allgather": "broadcast"}
_ON_MANY_RAILS = ("allreduce", "reduce", "reduce_scatter", "allgather", "alltoall")

Expansion = Callable[[Sequence[int]], Sequence[int]]  # from a stage's own blocks to the collective's


class Stage(NamedTuple):
    level: str
    collective: str
    algorithm: str | Tree


def _has_leader(algorithm: str | Tree) -> bool:
    return isinstance(algorithm, Tree) or algorithm in ("tree", "centralized")


def stages_of(collective: str, algorithm: Hierarchical) -> list[Stage]:
    """Raises if either level's algorithm does not apply."""
    stages = []
    for level, part in _STAGES[collective]:
        chosen = algorithm.network if level == NETWORK else algorithm.node
        if level == NODE and _has_leader(chosen):
            part = _WITH_ONE_LEADER.get(part, part)
        # Only on the way to or from the network is a part optional: an algorithm that lacks it does it directly.
        if part != collective and part in ("gather", "scatter", "reduce") and part not in builders_of(chosen):
            chosen = "centralized"
        try:
            builder_for(part, chosen)
        except ArgumentValueError as error:
            where = "between nodes" if level == NETWORK else "within a node"
            raise ArgumentValueError(f"a hierarchical {collective} needs {part} {where}, and {error}") from None
        stages.append(Stage(level, part, chosen))
    return stages


def count_rails(collective: str, algorithm: Hierarchical, topology: Topology) -> int:
    return topology.fewest if collective in _ON_MANY_RAILS and not _has_leader(algorithm.node) else 1


def scratch_of(collective: str, network_scratch: float, topology: Topology, rails: int) -> float:
    """As a multiple of the data: what a rank may take in from its whole node, and what it needs between nodes."""
    branch = -(-topology.most // rails)
    if PATTERNS[collective].inputs:
        return 1 + max(branch, network_scratch / rails)
    return {"alltoall": 3 * branch, "gather": 1, "scatter": 1}.get(collective, 0)


def compose(
    collective: str, algorithm: Hierarchical, topology: Topology, rank: int, root: int, shared: bool = False
) -> Schedule:
    """`shared` lets the node engine take the steps within nodes that it can."""
    if collective.endswith("scan"):
        return _scan(collective, algorithm, topology.runs, rank)
    levels = _Levels(collective, algorithm, topology, rank, root)
    rounds = [step for stage in levels.stages for step in levels.rounds_of(stage, shared)]
    return Schedule(levels.blocks, rounds, scratch_of(collective, levels.across.scratch, topology, levels.rails))


class _Levels:
    def __init__(self, collective: str, algorithm: Hierarchical, topology: Topology, rank: int, root: int) -> None:
        self._collective, self._rank, self._root, self._size = collective, rank, root, topology.size
        self._free = PATTERNS[collective].free_cut
        self.stages, self.rails = stages_of(collective, algorithm), count_rails(collective, algorithm, topology)
        self._nodes, self._home, roots_home = list(topology.nodes), topology.node_of[rank], topology.node_of[root]
        if self.rails == 1:  # the root leads its node
            self._nodes[roots_home] = sorted(self._nodes[roots_home], key=lambda member: member != root)
        self._node = self._nodes[self._home]
        self._rail = self._node.index(rank) % self.rails
        self.across = builder_for(collective, algorithm.network)(self._home, len(self._nodes), roots_home)
        self.blocks = self.rails * self.across.blocks if self._free else self._size ** (1 + (collective == "alltoall"))

    def rounds_of(self, stage: Stage, shared: bool) -> list[Round]:
        if stage.level == NETWORK:
            rail = [node[self._rail] for node in self._nodes]
            combined = {node[self._rail] for node in self._nodes if len(node) > 1}
            return _embed(self.across, self._rank, rail, self._between_nodes, combined) if self._rank in rail else []
        members = self._node if stage.level == NODE else self._branch(self._home, self._rail)
        is_collecting = stage.level == NODE and stage.collective == "gather"  # a reduce's shares, at its root
        if len(members) == 1 or (is_collecting and (self.rails == 1 or self._root not in members)):
            return []
        top = members.index(self._root) if is_collecting else 0
        schedule = builder_for(stage.collective, stage.algorithm)(members.index(self._rank), len(members), top)
        expand = self._within_node if stage.level == NODE else self._within_branch
        reduces = PATTERNS[stage.collective].inputs is not None
        rounds = _embed(schedule, self._rank, members, expand, unfinished=reduces)
        if not (shared and self._free and stage.algorithm in ONE_STEP):
            return rounds
        in_order = sorted(members)
        shares = [self._shares(members.index(member), members.index(member) + 1) for member in in_order]
        whole = NodeRound(stage.collective, in_order.index(self._rank), in_order.index(members[top]), shares)
        sends = [send for step in rounds for send in step.sends]
        receives = [receive for step in rounds for receive in step.receives]
        return [Round(sends, receives, [combine for step in rounds for combine in step.combines], whole)]

    def _branch(self, node: int, rail: int) -> list[int]:
        return self._nodes[node][rail :: self.rails] if rail < self.rails else []

    def _shares(self, first_rail: int, stop: int) -> range:
        return range(min(first_rail, self.rails) * self.across.blocks, min(stop, self.rails) * self.across.blocks)

    def _on_rail(self, rail: int) -> list[int]:
        return [member for node in range(len(self._nodes)) for member in self._branch(node, rail)]

    def _pairs(self, senders: Iterable[int], receivers: Sequence[int]) -> list[int]:
        return [sender * self._size + receiver for sender in senders for receiver in receivers]

    def _within_node(self, blocks: Sequence[int]) -> Sequence[int]:
        if self._free:
            return self._shares(blocks[0], blocks[-1] + 1)
        if self._collective == "alltoall":
            sender, rail = divmod(blocks[0], len(self._node))
            return tuple(self._pairs([self._node[sender]], self._on_rail(rail)))
        return tuple(member for rail in blocks for member in self._on_rail(rail))

    def _between_nodes(self, blocks: Sequence[int]) -> Sequence[int]:
        if self._free:
            start = self._rail * self.across.blocks
            return range(start + blocks[0], start + blocks[-1] + 1)
        if self._collective == "alltoall":
            sender, receiver = divmod(blocks[0], len(self._nodes))
            return tuple(self._pairs(self._nodes[sender], self._branch(receiver, self._rail)))
        return tuple(member for node in blocks for member in self._branch(node, self._rail))

    def _within_branch(self, blocks: Sequence[int]) -> Sequence[int]:
        members = self._branch(self._home, self._rail)[blocks[0] : blocks[-1] + 1]
        return tuple(self._pairs(range(self._size), members) if self._collective == "alltoall" else members)


def _scan(collective: str, algorithm: Hierarchical, runs: Topology, rank: int) -> Schedule:
    """The last ranks of the nodes scan the nodes' totals. Each hands its result on, for the next node to start from."""
    home, data, rounds = runs.node_of[rank], range(1), []
    node, totals = runs.nodes[home], runs.nodes[:-1]
    summing, across, within = (builder_for(*stage[1:]) for stage in stages_of(collective, algorithm))
    passing = Round()
    if home < len(totals) and len(node) > 1:
        rounds += _embed(summing(node.index(rank), len(node), len(node) - 1), rank, node, unfinished=True)
    if home < len(totals) and rank == node[-1]:
        lasts, combined = [ranks[-1] for ranks in totals], {ranks[-1] for ranks in totals if len(ranks) > 1}
        rounds += _embed(across(home, len(lasts), 0), rank, lasts, combined=combined, unfinished=True)
        passing = Round([Transfer(rank + 1, data, Form.PARTIAL)])
    if home and rank == node[0]:
        before = Operand(rank - 1, Form.PARTIAL)
        combines = [Combine(data, (before, Operand(rank, Form.RAW)), Form.PARTIAL)]
        combines += [Combine(data, (before,), Form.FINAL)] if collective == "exclusive_scan" else []
        passing = Round(passing.sends, [Transfer(rank - 1, data, Form.PARTIAL)], combines)
    last_stage = _embed(within(node.index(rank), len(node), 0), rank, node, combined=node[:1] if home else ())
    return Schedule(1, [*rounds, passing, *last_stage], scratch_of(collective, 2, runs, 1))


def _embed(
    schedule: Schedule,
    rank: int,
    members: Sequence[int],
    expand: Expansion = lambda blocks: blocks,
    combined: Container[int] = (),
    unfinished: bool = False,
) -> list[Round]:
    """A stage's rounds, in the terms of the whole collective.

    The inputs of the `combined` ranks are partial results already, and an `unfinished` stage's results are partial too.
    """
    expand = cache(expand)

    def form_of(form: Form, holder: int) -> Form:
        return Form.PARTIAL if (unfinished if form is Form.FINAL else holder in combined) else form

    def transfers(listed: Sequence[Transfer], sent: bool) -> list[Transfer]:
        return [
            Transfer(members[peer], expand(blocks), form_of(form, rank if sent else members[peer]))
            for peer, blocks, form in listed
            if expand(blocks)
        ]

    def combine(blocks: Sequence[int], operands: Sequence[Operand], form: Form) -> Combine:
        renamed = tuple(Operand(members[holder], form_of(held, members[holder])) for holder, held in operands)
        return Combine(expand(blocks), renamed, form_of(form, rank))

    rounds = (
        Round(
            transfers(step.sends, sent=True),
            transfers(step.receives, sent=False),
            [combine(*listed) for listed in step.combines if expand(listed.blocks)],
        )
        for step in schedule.rounds
    )
    return list(filter(any, rounds))
