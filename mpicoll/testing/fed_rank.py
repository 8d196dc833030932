"""The program of each rank in a job that plain `pytest` feeds: pytest again, taking its tests from a socket."""

import os
import sys
import threading
from multiprocessing.connection import Client, Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

import pytest

from mpicoll.launching.startup import start_mpi
from mpicoll.testing.plugin import RANK_PLUGIN
from mpicoll.testing.rank import Rank, load_kernels, silence
from mpicoll.testing.referee import Message

# The ranks get the user's whole command line. Choosing tests and reporting on them is not their business.
_OVERRIDES = {
    "keyword": "",
    "markexpr": "",
    "deselect": None,
    "lf": False,
    "stepwise": False,
    "stepwise_skip": False,
    "stepwise_reset": False,
    "cacheclear": False,
    "maxfail": 0,
    "xmlpath": None,
    "usepdb": False,
    "trace": False,
    "numprocesses": 0,
    "dist": "no",
}


class FedSession:
    """A pytest plugin."""

    def __init__(self, connection: Connection, files: list[str], directory: Path) -> None:
        self._connection = connection
        self._files = files
        self._world = start_mpi().COMM_WORLD
        self._directory = directory / f"rank{self._world.rank}"
        self._sending = threading.Lock()
        self._collection_errors: list[str] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Any:
        vars(config.option).update(_OVERRIDES, basetemp=self._directory, log_file=f"{self._directory}.log")
        self._rank = Rank(self._world, self._send, self._receive)
        config.pluginmanager.register(self._rank, RANK_PLUGIN)
        return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        silence(config)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        session.perform_collect(self._files)
        return True

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._collection_errors.append(report.longreprtext)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {item.nodeid: item for item in session.items}
        load_kernels(session.items)
        self._introduce(session.config)
        while (order := self._rank.orders.get()) != ("finish",):
            _, name, next_name = order
            if name in items:
                self._rank.run(items[name], items.get(next_name))
            else:
                reasons = self._collection_errors or ["Test names and parameters must be the same in every process."]
                self._send(("trouble", "\n".join([f"rank {self._world.rank} did not collect this test", *reasons])))
                self._send(("done",))
        return True

    def _introduce(self, config: pytest.Config) -> None:
        """Give this rank's number, and the files that its output is captured in."""
        capture: Any = config.pluginmanager.get_plugin("capturemanager")
        self._connection.send(self._world.rank)
        capture.resume_global_capture()
        for descriptor in (1, 2):
            send_handle(self._connection, descriptor, 0)
        capture.suspend_global_capture()

    def _send(self, message: Message) -> None:
        with self._sending:
            self._connection.send(message)

    def _receive(self) -> Message:
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            os._exit(1)  # pytest is gone, or has given up on this job


def main() -> None:
    connection = Client(sys.argv[1])
    arguments, sys.path[:], files, directory = connection.recv()
    status = pytest.main(arguments, plugins=[FedSession(connection, files, directory)])
    if status in (pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.USAGE_ERROR):
        os._exit(status)  # finalizing MPI would wait for the other ranks


if __name__ == "__main__":
    main()
