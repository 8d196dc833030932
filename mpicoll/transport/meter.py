"""Counts what a traced call does. Off, it costs each job that runs through Python one test of a flag."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


class Meter:
    def __init__(self) -> None:
        self.on, self.collective = False, ""
        self.algorithms: dict[str, None] = {}  # in the order first used
        self.sent: Counter[int] = Counter()
        self.waiting = 0.0

    def start(self) -> None:
        self.on, self.collective, self.algorithms, self.sent, self.waiting = True, "refused", {}, Counter(), 0.0

    def add(self, algorithm: str, sent: Mapping[int, int]) -> None:
        self.algorithms[algorithm] = None
        self.sent.update(sent)

    @contextmanager
    def without_traffic(self) -> Iterator[None]:
        """For the ranks' own talk, which is not the call's data."""
        kept = self.algorithms, self.sent
        self.algorithms, self.sent = {}, Counter()
        try:
            yield
        finally:
            self.algorithms, self.sent = kept
