"""Runs all ranks' schedules on symbols, to prove that every input arrives exactly once and that nothing deadlocks."""

from collections import defaultdict, deque

from mpicoll.algorithms.schedule import PATTERNS, Builder, Round, Transfer
from mpicoll.reduction.types import Form

Value = tuple[int, ...]  # the ranks whose inputs it holds, in the order combined


class Flaw(Exception):
    """A schedule is wrong."""


class _Rank:
    def __init__(self, rank: int, rounds: list[Round], inputs: dict[tuple[int, Form], Value], in_place: bool) -> None:
        self.rank, self.rounds, self.held, self._in_place = rank, deque(rounds), inputs, in_place
        self.arrived: dict[tuple[int, int, Form], Value] = {}
        self.pending = 0

    def value(self, rank: int, block: int, form: Form) -> Value:
        found = self.held.get((block, form)) if rank == self.rank else self.arrived.get((rank, block, form))
        if found is None:
            raise Flaw(f"rank {self.rank} uses block {block} of rank {rank} as {form.name}, and does not have it")
        return found

    def store(self, block: int, form: Form, value: Value) -> None:
        self.held[block, form] = value
        if self._in_place and form is Form.FINAL:  # the output may be the input's own memory
            self.held.pop((block, Form.RAW), None)

    def finish_round(self) -> None:
        for combine in self.rounds.popleft().combines:
            for block in combine.blocks:
                values = [self.value(operand.rank, block, operand.form) for operand in combine.operands]
                self.store(block, combine.form, sum(values, ()))
        self.arrived.clear()


def prove(collective: str, builder: Builder, size: int, root: int, ordered: bool = False) -> None:
    """Raise `Flaw` unless the schedules are right even when no send completes before its receive is posted."""
    pattern, schedules = PATTERNS[collective], [builder(rank, size, root) for rank in range(size)]
    if len({(schedule.blocks, schedule.scratch) for schedule in schedules}) > 1:
        raise Flaw("the ranks would cut the data differently")
    blocks, start = schedules[0].blocks, Form.RAW if pattern.inputs else Form.FINAL
    holdings = [pattern.holds(rank, size, root, blocks) for rank in range(size)]
    ranks = [
        _Rank(rank, list(schedule.rounds), {(block, start): (rank,) for block in holdings[rank]}, pattern.free_cut)
        for rank, schedule in enumerate(schedules)
    ]
    _run(ranks)
    for state in ranks:
        for block in pattern.wants(state.rank, size, root, blocks):
            value = state.value(state.rank, block, Form.FINAL)
            expected = (
                tuple(range(pattern.inputs(state.rank, size)))
                if pattern.inputs
                else (pattern.origin(block, size, root),)
            )
            if (value if ordered else tuple(sorted(value))) != expected:
                raise Flaw(f"rank {state.rank} ends with {value} in block {block}, not {expected}")


def _run(ranks: list[_Rank]) -> None:
    sends: dict[tuple[int, int], deque[Transfer]] = defaultdict(deque)
    receives: dict[tuple[int, int], deque[Transfer]] = defaultdict(deque)
    ready = deque(state for state in ranks if state.rounds)

    def complete_one(state: _Rank) -> None:
        state.pending -= 1
        if state.pending == 0:
            state.finish_round()
            ready.extend([state] if state.rounds else [])

    def match(sender: _Rank, receiver: _Rank) -> None:
        link = sender.rank, receiver.rank
        while sends[link] and receives[link]:
            sent, received = sends[link].popleft(), receives[link].popleft()
            if sent[1:] != received[1:]:
                raise Flaw(f"rank {sender.rank} sends {sent} where rank {receiver.rank} expects {received}")
            for block in sent.blocks:
                value = sender.value(sender.rank, block, sent.form)
                if sent.form is Form.FINAL:
                    receiver.store(block, Form.FINAL, value)
                receiver.arrived[sender.rank, block, sent.form] = value
            complete_one(sender)
            complete_one(receiver)

    while ready:
        state = ready.popleft()
        step = state.rounds[0]
        state.pending = len(step.sends) + len(step.receives) + 1
        for transfer in step.sends:
            sends[state.rank, transfer.peer].append(transfer)
            match(state, ranks[transfer.peer])
        for transfer in step.receives:
            receives[transfer.peer, state.rank].append(transfer)
            match(ranks[transfer.peer], state)
        complete_one(state)
    if stuck := [state.rank for state in ranks if state.rounds]:
        raise Flaw(f"ranks {stuck} deadlock")
