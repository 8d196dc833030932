"""Under plain `pytest`: keep one job for each rank count, and feed it the tests that ask for that count."""

import os
import socket
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import recv_handle
from pathlib import Path
from subprocess import TimeoutExpired

import pytest

from mpicoll.errors import LaunchError
from mpicoll.launching.job import running
from mpicoll.launching.launcher import find_launcher
from mpicoll.testing.plugin import rank_count, time_limit
from mpicoll.testing.referee import Message, Record, Referee
from mpicoll.testing.reports import publish

# Starting includes importing the test modules, which a short limit on each test is not meant to cover.
_START_SECONDS = 120
_FINISH_SECONDS = 10


class FedJob:
    """Ranks that have each collected the given files, and wait to be told which test to run."""

    def __init__(self, config: pytest.Config, size: int) -> None:
        self._config = config
        self._size = size
        self._resources = ExitStack()
        self._connections: dict[int, Connection] = {}
        self._captures: dict[int, list[int]] = {}
        self._directory = config._tmp_path_factory.mktemp(f"{size}ranks-")  # type: ignore[attr-defined]
        self._log = self._directory / "job.log"

    def start(self, files: list[str], seconds: float) -> None:
        launcher = find_launcher()
        # Not among pytest's own directories, whose names are too long for a socket.
        address = os.path.join(self._resources.enter_context(tempfile.TemporaryDirectory()), "referee")
        server = self._resources.enter_context(socket.create_server(address, family=socket.AF_UNIX, backlog=self._size))
        program = [sys.executable, "-m", "mpicoll.testing.fed_rank", address]
        environment = {"PYTHONHASHSEED": "0"} | launcher.environment()  # so that sets iterate alike on all ranks
        log = self._resources.enter_context(self._log.open("wb")) if self._config.getoption("capture") != "no" else None
        command = launcher.command(self._size, program, options=launcher.options_for_this_host())
        directory = self._config.invocation_params.dir
        self._job = self._resources.enter_context(running(command, environment, stdout=log, stderr=log, cwd=directory))
        deadline = time.monotonic() + seconds
        arrived = []
        for _ in range(self._size):
            self._await(server, deadline)
            arrived.append(self._resources.enter_context(Connection(server.accept()[0].detach())))
            arrived[-1].send((list(map(str, self._config.invocation_params.args)), sys.path, files, self._directory))
        for connection in arrived:
            self._await(connection, deadline)
            try:
                rank = connection.recv()
                self._captures[rank] = [recv_handle(connection), recv_handle(connection)]
            except (EOFError, OSError):
                raise self._start_failure("ended while starting") from None
            self._connections[rank] = connection
            for descriptor in self._captures[rank]:
                self._resources.callback(os.close, descriptor)

    def run(self, item: pytest.Item, next_item: pytest.Item | None) -> Record:
        for rank in range(self._size):
            self.send(rank, ("test", item.nodeid, next_item and next_item.nodeid))
        record = Referee(item, self._size, self).follow()
        if record.lost:
            record.trouble += f"\n{self._last_words()}"
            if self._config.getoption("capture") == "fd":
                record.output = {rank: self._unreported_output(rank) for rank in range(self._size)}
        return record

    def send(self, rank: int, message: Message) -> None:
        with suppress(OSError):  # the next `receive` tells of the loss
            self._connections[rank].send(message)

    def receive(self, seconds: float) -> tuple[int, Message] | None:
        ready = wait(self._connections.values(), seconds)
        for rank, connection in self._connections.items():
            if connection in ready:
                try:
                    return rank, connection.recv()
                except (EOFError, OSError):
                    return rank, ("lost",)
        return None

    def finish(self) -> None:
        """Let the ranks tear down their fixtures and leave."""
        for rank in range(self._size):
            self.send(rank, ("finish",))
        with suppress(TimeoutExpired):
            self._job.wait(_FINISH_SECONDS)

    def end(self) -> None:
        self._resources.close()

    def _await(self, source: socket.socket | Connection, deadline: float) -> None:
        while not wait([source], 0.1):
            if self._job.poll() is not None:
                raise self._start_failure("ended while starting")
            if time.monotonic() > deadline:
                raise self._start_failure("took too long to start")

    def _start_failure(self, what: str) -> LaunchError:
        return LaunchError(f"the job of {self._size} ranks {what}\n{self._last_words()}")

    def _last_words(self) -> str:
        with suppress(TimeoutExpired):
            self._job.wait(1)
        return self._log.read_text(errors="replace").strip() if self._log.exists() else ""

    def _unreported_output(self, rank: int) -> list[tuple[str, str]]:
        """pytest's capture files outlive a rank that crashed, and often hold the reason."""
        texts = [os.pread(file, os.fstat(file).st_size, 0).decode(errors="replace") for file in self._captures[rank]]
        return list(zip(("Captured stdout", "Captured stderr"), texts, strict=True))


class Feeder:
    """A pytest plugin that takes over the tests marked `ranks`."""

    def __init__(self, items: list[pytest.Item]) -> None:
        self._jobs: dict[int, FedJob] = {}
        self._start_failures: dict[int, str] = {}
        self._next: dict[pytest.Item, pytest.Item | None] = {}  # among the tests with the same rank count
        self._files: dict[int, dict[Path, None]] = {}
        following: dict[int, pytest.Item] = {}
        for item in reversed(items):
            if (size := rank_count(item)) and not item.get_closest_marker("skip"):
                self._next[item] = following.get(size)
                self._files.setdefault(size, {})[item.path] = None
                following[size] = item

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        size = rank_count(item)
        if size is None or item.get_closest_marker("skip"):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        # Another plugin's time limit arrives here as an exception.
        call = pytest.CallInfo.from_call(lambda: self._run(item, size), "call", reraise=KeyboardInterrupt)
        record = Record(size, trouble=call.excinfo.exconly()) if call.excinfo else call.result
        # An earlier local test left its wider fixtures standing for this one.
        teardown = pytest.CallInfo.from_call(lambda: item.session._setupstate.teardown_exact(nextitem), "teardown")
        if teardown.excinfo:
            record.reports.append((0, pytest.TestReport.from_item_and_call(item, teardown)))
        publish(item, record)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        with ExitStack() as stack:
            for job in self._jobs.values():
                stack.callback(job.end)
            for job in self._jobs.values():
                job.finish()

    def _run(self, item: pytest.Item, size: int) -> Record:
        if size in self._start_failures:
            return Record(size, trouble=self._start_failures[size])
        with ExitStack() as stack:
            job = self._jobs.pop(size, None)
            fresh = job is None
            job = job or FedJob(item.config, size)
            stack.callback(job.end)
            if fresh:
                try:
                    job.start([str(path) for path in self._files[size]], max(_START_SECONDS, time_limit(item)))
                except LaunchError as error:
                    self._start_failures[size] = str(error)
                    return Record(size, trouble=str(error))
            record = job.run(item, self._next[item])
            if record.interrupted or record.lost or record.stop_reason:
                return record
            if self._next[item] is None:
                job.finish()
            else:
                self._jobs[size] = job
                stack.pop_all()
            return record
