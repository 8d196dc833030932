"""The `ranks` marker and the `comm` fixture. Every pytest run loads this file, so it imports the rest on demand."""

import atexit
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

from mpicoll.failure.process import leave_early

if TYPE_CHECKING:
    from mpicoll.communicator import Communicator

RANK_PLUGIN = "mpicoll-rank"
_COUNT = "_rank_count"


def pytest_addoption(parser: pytest.Parser) -> None:
    limit = "seconds after which a test that runs on several ranks is failed; 0 for no limit"
    parser.getgroup("mpicoll").addoption("--ranks-timeout", type=float, metavar="SECONDS", help=limit)
    parser.addini("ranks_timeout", limit, default="60")
    parser.addini(
        "ranks_grace", "seconds that the other ranks get to finish a test that has failed on one", default="2"
    )


def pytest_configure(config: pytest.Config) -> None:
    atexit.unregister(leave_early)  # loading this plugin is no sign that the suite uses MPI
    config.addinivalue_line("markers", "ranks(*counts, timeout=None): run the test on each of these numbers of ranks")


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    if session.config.getoption("with_mpi", False) or session.config.getoption("only_mpi", False):
        _join_launch(session.config)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker := metafunc.definition.get_closest_marker("ranks"):
        metafunc.fixturenames.append(_COUNT)
        metafunc.parametrize(_COUNT, _counts(marker), ids=lambda count: f"{count}ranks")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    marked = any(item.get_closest_marker("ranks") for item in session.items)
    if marked or any(map(uses_our_comm, session.items)):
        _join_launch(session.config)
    if marked and not session.config.pluginmanager.has_plugin(RANK_PLUGIN):
        from mpicoll.testing.feeder import Feeder

        session.config.pluginmanager.register(Feeder(session.items))


@pytest.fixture
def comm(request: pytest.FixtureRequest) -> Iterator["Communicator"]:
    """A new mpicoll communicator over the ranks that run this test."""
    from mpicoll.communicator import Communicator
    from mpicoll.launching.startup import start_mpi

    rank: Any = request.config.pluginmanager.get_plugin(RANK_PLUGIN)
    communicator = Communicator(rank.mpi_comm if rank else start_mpi().COMM_WORLD)
    yield communicator
    # Closing is collective, and an interrupted test may have left ranks anywhere.
    if not (rank and rank.interrupted):
        communicator.timeout = None  # the test's own limit covers this wait
        communicator.close()


def rank_count(item: pytest.Item) -> int | None:
    """How many ranks the test asks for."""
    marker = item.get_closest_marker("ranks")
    if marker is None:
        return None
    if count := getattr(item, "callspec", None) and item.callspec.params.get(_COUNT):  # type: ignore[attr-defined]
        return count
    if len(counts := _counts(marker)) > 1:
        raise pytest.UsageError(f"{item.nodeid}: on a unittest method or in pytest.param, `ranks` takes one count")
    return counts[0]


def time_limit(item: pytest.Item) -> float:
    marker = item.get_closest_marker("ranks")
    choices = (marker and marker.kwargs.get("timeout"), item.config.getoption("ranks_timeout"))
    seconds = next((choice for choice in choices if choice is not None), item.config.getini("ranks_timeout"))
    return float(seconds) or float("inf")


def _counts(marker: pytest.Mark) -> list[int]:
    whole = all(hasattr(count, "__index__") and count >= 1 for count in marker.args)
    if not (marker.args and whole) or marker.kwargs.keys() - {"timeout"}:
        raise pytest.UsageError(
            "`ranks` takes rank counts from 1 and a time limit, as in ranks(2, 3, timeout=10), "
            f"not {marker.args} and {marker.kwargs}"
        )
    return [int(count) for count in marker.args]


def uses_our_comm(item: pytest.Item) -> bool:
    """A suite may have a `comm` fixture of its own, which is no reason to start MPI."""
    if "comm" not in getattr(item, "fixturenames", ()):
        return False
    definitions = item._fixtureinfo.name2fixturedefs.get("comm")  # type: ignore[attr-defined]
    return bool(definitions) and definitions[-1].func.__module__ == __name__


def _join_launch(config: pytest.Config) -> None:
    """Work with the other copies of pytest, if a launcher started several."""
    from mpicoll.launching.task import current_task

    if not config.pluginmanager.has_plugin(RANK_PLUGIN) and (task := current_task()) and task.size > 1:
        from mpicoll.testing.launched import LaunchedSession

        config.pluginmanager.register(LaunchedSession(config))
