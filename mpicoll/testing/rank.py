"""One rank's side of a test: run it, tell the referee, and stay reachable from a second thread."""

import io
import os
import queue
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any

import pytest
from _pytest.junitxml import LogXML
from _pytest.runner import runtestprotocol

from mpicoll.launching.segments import unlink_mpich_segments
from mpicoll.testing.plugin import uses_our_comm
from mpicoll.testing.referee import Message
from mpicoll.testing.reports import is_strict_xpass

_TEARDOWN = "teardown"


class Interrupted(BaseException):
    """Ends a test on one rank. It is no `Exception`, so neither the test nor hypothesis will catch it and go on."""


class FailedElsewhere(Exception):
    """A hypothesis example passed on this rank and failed on another."""


class Rank:
    """A pytest plugin. `send` reaches the referee, and `receive` waits for its next message."""

    def __init__(self, mpi_comm: Any, send: Callable[[Message], None], receive: Callable[[], Message]) -> None:
        mpi_comm.Barrier()
        unlink_mpich_segments()  # a test may crash before any communicator is made
        self.mpi_comm = mpi_comm
        self.send = send
        self.interrupted = ""  # the reason
        self.orders: queue.SimpleQueue[Message] = queue.SimpleQueue()  # what to do between tests
        self._answers: queue.SimpleQueue[list[Message] | None] = queue.SimpleQueue()
        self._interruptible = False
        self._item: pytest.Item | None = None
        signal.signal(signal.SIGUSR2, self._on_signal)
        self.listener = threading.Thread(target=self._listen, args=(receive,), name="mpicoll-pytest", daemon=True)
        self.listener.start()

    def run(self, item: pytest.Item, next_item: pytest.Item | None) -> None:
        self._item = item
        try:
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=next_item)
        except (pytest.exit.Exception, KeyboardInterrupt) as stop:
            self.send(("stop", str(stop) or type(stop).__name__))
        self._item = None
        self.send(("done",))

    def meet(self, place: str, outcome: str = "") -> list[Message] | None:
        """Wait for all ranks, and return each one's place and outcome. None if the test is interrupted first."""
        interruptible, self._interruptible = self._interruptible, False
        try:
            if self.interrupted:
                return None
            self.send(("meet", place, outcome))
            return self._answers.get()
        finally:
            self._interruptible = interruptible

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        # The test that was announced as the next one may not have come to this rank.
        item.session._setupstate.teardown_exact(item)
        if "hypothesis" in sys.modules:
            from mpicoll.testing.examples import keep_in_step

            keep_in_step(item, self)
        runtestprotocol(item, log=False, nextitem=nextitem)
        return True

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        return (yield from self._allow_interrupt())

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        if self.interrupted:
            raise Interrupted(self.interrupted)
        return (yield from self._allow_interrupt())

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        # A collective in a fixture's teardown must not pair with one that another rank is making in the test.
        while (ranks := self.meet(_TEARDOWN)) and any(place != _TEARDOWN for place, _ in ranks):
            pass
        return (yield from self._allow_interrupt())

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo) -> Generator[None, Any, Any]:
        report = yield
        report.echo = call.excinfo is not None and call.excinfo.errisinstance((Interrupted, FailedElsewhere))
        raised = (report.failed and not is_strict_xpass(report)) or (report.skipped and hasattr(report, "wasxfail"))
        self.send(("report", item.config.hook.pytest_report_to_serializable(config=item.config, report=report), raised))
        return report

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        if self._item is not None:
            category, text = warning_message.category.__name__, str(warning_message.message)
            self.send(("warning", category, text, warning_message.filename, warning_message.lineno))

    def pytest_internalerror(self, excrepr: object) -> None:
        print(excrepr, file=sys.stderr, flush=True)  # pytest's own account may be silenced

    def _allow_interrupt(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        self._interruptible = True
        try:
            return (yield)
        finally:
            self._interruptible = False

    def _on_signal(self, *_: object) -> None:
        __tracebackhide__ = True
        if self._interruptible and self.interrupted:
            raise Interrupted(self.interrupted)

    def _listen(self, receive: Callable[[], Message]) -> None:
        main_thread = threading.main_thread().ident or 0
        while True:
            match message := receive():
                case ("met", ranks):
                    self._answers.put(ranks)
                case ("interrupt", reason):
                    self.interrupted = reason
                    self._answers.put(None)
                    signal.pthread_kill(main_thread, signal.SIGUSR2)
                case ("where",):
                    self.send(("stack", *self._whereabouts(main_thread)))
                case _:
                    self.interrupted, self._answers = "", queue.SimpleQueue()
                    self.orders.put(message)
                    if message == ("finish",):
                        return

    def _whereabouts(self, thread: int) -> tuple[str, list[tuple[str, str]]]:
        frames = traceback.extract_stack(sys._current_frames()[thread])
        # Everything up to pytest's last frame is the same for every test.
        start = max((index + 1 for index, frame in enumerate(frames) if "_pytest" in frame.filename), default=0)
        stack = "".join(traceback.format_list(frames[start:] or frames))
        capture: Any = self._item and self._item.config.pluginmanager.get_plugin("capturemanager")
        if not capture:
            return stack, []
        out, err = capture.read_global_capture()
        return stack, [("Captured stdout", out), ("Captured stderr", err)]


def load_kernels(items: list[pytest.Item]) -> None:
    """A machine's first run compiles them, which is no fault of whichever test comes first."""
    if any(map(uses_our_comm, items)):
        with suppress(Exception):  # the fixture will meet it again, and report it
            from mpicoll import native

            native.why_unavailable()


def silence(config: pytest.Config) -> None:
    """Keep this process out of the report."""
    terminal: Any = config.pluginmanager.get_plugin("terminalreporter")
    if terminal is not None:
        terminal._tw._file = io.StringIO()
    for plugin in config.pluginmanager.get_plugins():
        if isinstance(plugin, LogXML):
            plugin.logfile = os.devnull
