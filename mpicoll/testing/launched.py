"""Under `mpirun pytest`: every rank runs every test in step, and rank 0 reports for all."""

import faulthandler
import itertools
import math
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from mpicoll.errors import LaunchError
from mpicoll.launching.startup import start_mpi
from mpicoll.testing.plugin import RANK_PLUGIN, rank_count, time_limit
from mpicoll.testing.rank import Rank, load_kernels, silence
from mpicoll.testing.referee import Message, Record, Referee
from mpicoll.testing.reports import publish

_TO_REFEREE, _TO_RANK = 0, 1
_LONGEST_NAP = 0.01
# For a rank 0 that holds the interpreter lock, and so keeps the referee from acting on the time limit.
_BACKSTOP_SECONDS = 20


class MpiLinks:
    """Messages between the referee and the ranks. Waits sleep, since the test needs the cores."""

    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self.comm = mpi.COMM_WORLD.Dup()

    def send(self, rank: int, message: Message) -> None:
        self.comm.send(message, rank, _TO_RANK)

    def receive(self, seconds: float, tag: int = _TO_REFEREE) -> tuple[int, Message] | None:
        started, status = time.monotonic(), self._mpi.Status()
        while (message := self.comm.improbe(tag=tag, status=status)) is None:
            waited = time.monotonic() - started
            if waited > seconds:
                return None
            time.sleep(min(_LONGEST_NAP, 1e-4 + waited / 8))
        return status.source, message.recv()

    def tell_referee(self, message: Message) -> None:
        self.comm.send(message, 0, _TO_REFEREE)

    def hear_referee(self) -> Message:
        event = self.receive(math.inf, _TO_RANK)
        assert event is not None
        return event[1]


class LaunchedSession:
    """A pytest plugin."""

    def __init__(self, config: pytest.Config) -> None:
        try:
            mpi = start_mpi()
        except LaunchError as error:
            raise pytest.UsageError(str(error)) from None
        if mpi.Query_thread() < mpi.THREAD_MULTIPLE:
            raise pytest.UsageError("mpicoll's pytest plugin needs MPI_THREAD_MULTIPLE to watch over tests")
        self._world = mpi.COMM_WORLD
        self._links = MpiLinks(mpi)
        self._rank = Rank(self._world, self._links.tell_referee, self._links.hear_referee)
        self._collection_errors: list[str] = []
        self._in_step = False
        self._stderr = os.dup(sys.__stderr__.fileno() if sys.__stderr__ else 2)
        config.pluginmanager.register(self._rank, RANK_PLUGIN)
        if self._world.rank > 0:
            silence(config)
            if basetemp := config.option.basetemp:  # pytest empties the one it is given
                factory = config._tmp_path_factory  # type: ignore[attr-defined]
                factory._given_basetemp = factory._given_basetemp.with_name(
                    f"{os.path.basename(os.path.abspath(basetemp))}-rank{self._world.rank}"
                )

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._collection_errors.append(report.longreprtext)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        load_kernels(session.items)
        self._compare_collections(session)
        options = session.config.option
        if options.collectonly or (session.testsfailed and not options.continue_on_collection_errors):
            return None  # pytest's own loop deals with these, and runs nothing
        groups = self._make_groups(session.items)
        self._in_step = False
        with ThreadPoolExecutor(1, "mpicoll-referee") as self._referee_thread:
            for item, next_item in itertools.zip_longest(session.items, session.items[1:]):
                size = min(rank_count(item) or self._world.size, self._world.size)
                self._rank.mpi_comm = groups[size]
                if self._world.rank == 0:
                    self._lead(item, next_item, size)
                elif self._rank.orders.get() == ("finish",):
                    break
                elif self._world.rank < size:
                    self._rank.run(item, next_item)
                if session.shouldfail or session.shouldstop:
                    break
        self._in_step = True
        if session.shouldfail:
            raise session.Failed(session.shouldfail)
        if session.shouldstop:
            raise session.Interrupted(session.shouldstop)
        return True

    def pytest_unconfigure(self) -> None:
        if not self._in_step:  # the other ranks may be anywhere, and finalizing MPI would wait for them
            self._abort(pytest.ExitCode.INTERRUPTED)
        if self._world.rank == 0:
            self._tell_all(("finish",))
        self._rank.listener.join()

    def _compare_collections(self, session: pytest.Session) -> None:
        mine = [item.nodeid for item in session.items]
        first, errors_there = self._links.comm.bcast((mine, bool(session.testsfailed)))
        complaint = ""
        if self._collection_errors and not errors_there:
            complaint = "\n".join([f"rank {self._world.rank} failed to collect tests", *self._collection_errors])
        elif mine != first and not errors_there:
            there, here = next(pair for pair in itertools.zip_longest(first, mine) if pair[0] != pair[1])
            complaint = (
                f"the ranks collected different tests: where rank 0 has {there}, rank {self._world.rank} has {here}. "
                "Sort any parameters that come from a set, and seed those that are random."
            )
        complaint = next(filter(None, self._links.comm.allgather(complaint)), "")
        self._in_step = True
        if complaint:
            raise session.Interrupted(complaint)
        if errors_there and not session.config.option.continue_on_collection_errors:
            session.testsfailed = session.testsfailed or 1

    def _make_groups(self, items: list[pytest.Item]) -> dict[int, Any]:
        """A test that asks for fewer ranks than were started runs on the first ones."""
        groups = {self._world.size: self._world}
        for item in items:
            size = rank_count(item) or self._world.size
            if size > self._world.size:
                item.add_marker(pytest.mark.skip(reason=f"needs {size} ranks, and the job has {self._world.size}"))
            elif size not in groups:
                groups[size] = self._world.Split(int(self._world.rank < size))
        return groups

    def _lead(self, item: pytest.Item, next_item: pytest.Item | None, size: int) -> None:
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        self._tell_all(("test",))
        self._rank.orders.get()
        if (limit := time_limit(item)) < math.inf:
            faulthandler.dump_traceback_later(limit + _BACKSTOP_SECONDS, file=self._stderr, exit=True)
        verdict = self._referee_thread.submit(self._referee, item, size)
        self._rank.run(item, next_item)
        publish(item, verdict.result(), own_rank=0)
        faulthandler.cancel_dump_traceback_later()

    def _referee(self, item: pytest.Item, size: int) -> Record:
        record = Referee(item, size, self._links).follow()
        if record.stuck:
            self._report_and_abort(item, record)
        return record

    def _report_and_abort(self, item: pytest.Item, record: Record) -> None:
        """Nothing frees a rank that waits inside MPI. It may be this one, so the referee's thread ends the session."""
        session, config = item.session, item.config
        try:
            if capture := config.pluginmanager.get_plugin("capturemanager"):
                capture.suspend_global_capture(in_=True)
            publish(item, record, own_rank=0)
            session.shouldfail = "the remaining tests were not run, because a rank is stuck"
            # Fixtures stay as they are: tearing them down might wait for the same rank.
            config.pluginmanager.unregister(name="runner")
            config.hook.pytest_sessionfinish(session=session, exitstatus=pytest.ExitCode.TESTS_FAILED)
        finally:
            self._abort(pytest.ExitCode.TESTS_FAILED)

    def _tell_all(self, message: Message) -> None:
        for rank in range(self._world.size):
            self._links.send(rank, message)

    def _abort(self, status: int) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.2)  # a launcher drops the output that it has not yet passed on
        self._world.Abort(status)
