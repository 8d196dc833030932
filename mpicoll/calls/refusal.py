"""Turns a problem on any rank into the same error on every rank."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from mpicoll import errors
from mpicoll.calls.description import Call, Finished
from mpicoll.errors import Error, MismatchError, name_ranks
from mpicoll.failure.location import locate
from mpicoll.transport.task import Disagreed

if TYPE_CHECKING:
    from mpicoll.transport.group import Group

_ALL_WELL = -2
_MOST_GROUPS_SHOWN = 16
# The error for a kind of problem when all ranks have it, and when only some do.
_KINDS: dict[type[Exception], tuple[type[Error], type[Error]]] = {
    MismatchError: (MismatchError, MismatchError),
    MemoryError: (errors.OutOfMemoryError, errors.OutOfMemoryError),
    TypeError: (errors.ArgumentTypeError, errors.TypeMismatchError),
    ValueError: (errors.ArgumentValueError, errors.ValueMismatchError),
    Exception: (Error, MismatchError),
}


class _Story(NamedTuple):
    call: str
    place: str
    kind: type[Exception] | None
    problem: str


def shared_error(group: "Group", call: Call | None, problem: Exception | None) -> Error:
    """Collective, once all ranks know that some rank has a problem."""
    location = locate()
    kind = next((kind for kind in _KINDS if isinstance(problem, kind)), None)
    text = (
        ""
        if problem is None
        else str(problem)
        if isinstance(problem, Error)
        else f"{type(problem).__name__}: {problem}"
    )
    stories: list[_Story] = group.exchange(_Story(str(call or f"{location.call}(...)"), location.place, kind, text))
    first = next(story for story in stories if story.kind)
    everywhere = all((story.kind, story.problem) == (first.kind, first.problem) for story in stories)
    culprits = name_ranks(rank for rank, story in enumerate(stories) if story.problem == first.problem)
    ranks: dict[_Story, list[int]] = defaultdict(list)
    for rank, story in enumerate(stories):
        ranks[story].append(rank)
    lines = [first.problem if everywhere else f"on {culprits}: {first.problem}"]
    for story, members in list(ranks.items())[:_MOST_GROUPS_SHOWN]:
        other = f": {story.problem}" if story.problem not in ("", first.problem) else ""
        lines.append(f"  {name_ranks(members)}: {story.call} at {story.place}{other}")
    if len(ranks) > _MOST_GROUPS_SHOWN:
        lines.append(f"  and {len(ranks) - _MOST_GROUPS_SHOWN} more groups of ranks")
    on_all, on_some = _KINDS[first.kind or Exception]
    error = (on_all if everywhere else on_some)("\n".join(lines))
    error.__cause__ = None if isinstance(problem, Error) else problem
    return error


@contextmanager
def failing_together(group: "Group", call: Call) -> Iterator[None]:
    """Collective, for local work between or after a plan's jobs: if it raises on any rank, the call fails on all."""
    problem = None
    try:
        yield
    except Exception as error:
        problem = error
    try:
        group.agree(0 if problem else _ALL_WELL)
    except Disagreed:
        raise Finished(shared_error(group, call, problem)) from None
