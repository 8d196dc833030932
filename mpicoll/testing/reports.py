"""Turn every rank's reports on a test into the one set that pytest, and so its JUnit file, expects."""

import copy
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import pytest

from mpicoll.errors import name_ranks
from mpicoll.testing.referee import Record

_PHASES = ("setup", "call", "teardown")


class _Crash(NamedTuple):
    """What pytest shows where it has one line for a failure."""

    path: str
    lineno: int
    message: str

    def __str__(self) -> str:
        return f"{self.path}:{self.lineno}: {self.message}"


class RankFailures:
    """A report's `longrepr`: pytest's own tracebacks, each under the ranks that it came from."""

    def __init__(self, crash: _Crash, trouble: str, parts: list[tuple[str, Any]]) -> None:
        self.reprcrash = crash
        self._trouble = trouble
        self._parts = parts

    def toterminal(self, writer: Any) -> None:
        if self._trouble:
            writer.line(self._trouble, red=True, bold=True)
        for title, text in self._parts:
            writer.sep("-", title, bold=True)
            if hasattr(text, "toterminal"):
                text.toterminal(writer)
            else:
                writer.line(str(text))

    def __str__(self) -> str:
        return "\n".join([self._trouble, *(f"----- {title} -----\n{text}" for title, text in self._parts)]).strip()


def is_strict_xpass(report: pytest.TestReport) -> bool:
    return isinstance(report.longrepr, str) and report.longrepr.startswith("[XPASS(strict)]")


def publish(item: pytest.Item, record: Record, *, own_rank: int | None = None) -> None:
    """Log the test as if it had run here. The warnings of `own_rank` are in this process's report already."""
    for (category, text, filename, line), ranks in record.warnings.items():
        if own_rank not in ranks:
            message = warnings.WarningMessage(text, type(category, (Warning,), {}), filename, line)
            details = {"warning_message": message, "when": "runtest", "nodeid": item.nodeid, "location": None}
            item.ihook.pytest_warning_recorded.call_historic(kwargs=details)
    for report in _merged(item, record):
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    if record.stop_reason:
        item.session.shouldstop = record.stop_reason


def _merged(item: pytest.Item, record: Record) -> Iterator[pytest.TestReport]:
    # A test fails if it fails anywhere, so one expected failure answers for the ranks on which it passed.
    expected = any(_xfailed(report) and not _is_echo(report) for _, report in record.reports)
    failures = [
        (rank, report)
        for rank, report in record.reports
        if (report.failed or _is_echo(report)) and not (expected and (is_strict_xpass(report) or _is_echo(report)))
    ]
    failures.sort(key=lambda failure: (_is_echo(failure[1]), failure[0]))
    failed = failures or record.trouble or (record.stuck and not expected)
    own_phases = [report.when for _, report in failures if not _is_echo(report)]
    failed_phase = min(own_phases, key=_PHASES.index, default="call") if failed else None
    sections = _sections(record)
    run_call = True
    for phase in _PHASES:
        reports = [report for _, report in sorted(record.reports, key=lambda pair: pair[0]) if report.when == phase]
        if phase == "call" and not (run_call and (reports or failed)):
            continue
        merged = _representative(item, phase, reports, may_skip=not failed)
        merged.sections = sections if phase != "setup" or phase == failed_phase else []
        if phase == failed_phase:
            merged.outcome, merged.longrepr = "failed", _explain(item, record, failures)
            merged.duration = merged.duration or record.seconds
            vars(merged).pop("wasxfail", None)
        run_call = merged.passed
        yield merged


def _representative(item: pytest.Item, phase: Any, reports: list[pytest.TestReport], may_skip: bool) -> Any:
    """An expected failure on any rank, or else a skip on any rank, or else a pass."""
    usable = [report for report in reports if report.passed or (report.skipped and may_skip)]
    if usable:
        merged = copy.copy(min(usable, key=lambda report: (not _xfailed(report), not report.skipped)))
    else:
        keywords: Any = dict.fromkeys(item.keywords, 1)
        merged = pytest.TestReport(item.nodeid, item.location, keywords, "passed", None, phase)
    merged.duration = max((report.duration for report in reports), default=0)
    return merged


def _xfailed(report: pytest.TestReport) -> bool:
    return report.skipped and hasattr(report, "wasxfail")


def _is_echo(report: pytest.TestReport) -> bool:
    """The rank was made to fail, because of another rank or the time limit."""
    return getattr(report, "echo", False)


def _explain(item: pytest.Item, record: Record, failures: list[tuple[int, pytest.TestReport]]) -> RankFailures:
    alike: dict[tuple[str, str], tuple[Any, list[int]]] = {}
    for rank, report in failures:
        what = "was stopped" if _is_echo(report) else "failed" if report.when == "call" else f"failed in {report.when}"
        alike.setdefault((what, str(report.longrepr)), (report.longrepr, []))[1].append(rank)
    for rank, stack in record.stuck.items():
        alike.setdefault(("was stuck", stack), (stack, []))[1].append(rank)
    parts = [(f"{name_ranks(ranks)} {what}", text) for (what, _), (text, ranks) in alike.items()]
    crash = _Crash(item.location[0], (item.location[1] or 0) + 1, record.trouble.partition("\n")[0])
    if own := [(rank, report) for rank, report in failures if not _is_echo(report)]:
        longrepr = own[0][1].longrepr
        first = getattr(longrepr, "reprcrash", None) or crash._replace(message=str(longrepr))
        crash = _Crash(first.path, first.lineno, f"rank {own[0][0]}: {first.message}")
    return RankFailures(crash, record.trouble, parts)


def _sections(record: Record) -> list[tuple[str, str]]:
    # Each of a rank's reports repeats the output of those before it.
    latest = {rank: report.sections for rank, report in record.reports}
    return [
        (f"{title} (rank {rank})", text)
        for rank in range(record.size)
        for title, text in [*latest.get(rank, []), *record.output.get(rank, [])]
        if text
    ]
