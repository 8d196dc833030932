"""Makes one rank's mistake in a call on a mesh the same error on every rank."""

from __future__ import annotations

import itertools
import zlib
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mpicoll import errors
from mpicoll.calls.description import Call, Plan, Request, require_equal
from mpicoll.payloads.devices import to_host
from mpicoll.sharding.mesh import Mesh, forget, remembered
from mpicoll.sharding.routes import Leg

if TYPE_CHECKING:
    from mpicoll.communicator import Communicator
    from mpicoll.transport.group import Group

# The error for a kind of problem when all ranks have it, and when only some do.
_KINDS: list[tuple[type[Exception], type[errors.Error], type[errors.Error]]] = [
    (errors.MismatchError, errors.MismatchError, errors.MismatchError),
    (MemoryError, errors.OutOfMemoryError, errors.OutOfMemoryError),
    (FileNotFoundError, errors.MissingFileError, errors.MissingFileError),
    (OSError, errors.FileError, errors.FileError),
    (errors.NeedsDataError, errors.NeedsDataError, errors.TypeMismatchError),
    (errors.StrategyError, errors.StrategyError, errors.ValueMismatchError),
    (TypeError, errors.ArgumentTypeError, errors.TypeMismatchError),
    (ValueError, errors.ArgumentValueError, errors.ValueMismatchError),
    (IndexError, errors.ArgumentIndexError, errors.ValueMismatchError),
    (Exception, errors.Error, errors.MismatchError),
]
_MESHES_REMEMBERED = 16
_new_meshes = itertools.count(1)


class _Story(NamedTuple):
    """What one rank brings to a meeting."""

    call: str
    about: str
    kind: int | None = None  # of its problem, as a row of `_KINDS`
    problem: str = ""


_all_well = lru_cache(maxsize=1024)(_Story)  # the communicator replays a meeting whose name is the same object


def _describe(group: Group, x: None, out: None, story: _Story) -> Request:
    return Request(Call(f"the start of {story.call}", x=story.about.strip(), detail=story), _plan)


def _plan(group: Group, calls: list[Call], digest: int) -> Plan:
    """A barrier, or where some rank has a problem, a plan that returns every rank's story."""
    from mpicoll.calls.structure import plan_barrier  # here, since the rest of sharding loads without MPI

    stories: list[Any] = [call.detail for call in calls]
    if all(story.kind is None for story in stories):
        require_equal("their arguments", stories)
        return plan_barrier(group, calls, digest)

    def tell(x: None, out: None) -> list[_Story]:
        group.agree(digest)
        return stories

    return tell


class Agreement:
    """Collective, around local work. The block must succeed on all ranks and leave `about` equal, or all raise."""

    def __init__(self, comm: Communicator, call: str) -> None:
        self.comm, self.call, self.about = comm, call, ""

    def __enter__(self) -> Agreement:
        return self

    def __exit__(self, kind: Any, problem: BaseException | None, trace: TracebackType | None) -> None:
        if problem is None:
            story = _all_well(self.call, self.about)
        elif isinstance(problem, Exception):
            row = next(number for number, row in enumerate(_KINDS) if isinstance(problem, row[0]))
            lost = f"{type(problem).__name__}: " if _KINDS[row][0] is Exception else ""
            story = _Story(self.call, "...", row, f"{self.call}: {lost}{problem}")
        else:
            return
        if stories := self.comm._meet(story, _describe):
            if isinstance(problem, errors.Error):  # said once, but with the line of the user's function that caused it
                raise _shared_error(stories).with_traceback(trace) from None
            raise _shared_error(stories) from problem


def _shared_error(stories: list[_Story]) -> errors.Error:
    failed: dict[tuple[int, str], list[int]] = defaultdict(list)
    for rank, story in enumerate(stories):
        if story.kind is not None:
            failed[story.kind, story.problem].append(rank)
    (kind, text), ranks = next(iter(failed.items()))
    if len(ranks) == len(stories):
        return _KINDS[kind][1](text)
    return _KINDS[kind][2]("\n".join(f"on {errors.name_ranks(ranks)}: {text}" for (_, text), ranks in failed.items()))


@remembered
def group_for(leg: Leg) -> Callable[[], Communicator]:
    """A function that returns the communicator on which a leg runs, to be called once each time that it does.

    Where that is part of the mesh, the whole mesh first agrees on the leg. Otherwise ranks that ran different ops could
    wait for each other in different groups, where no check can see it.
    """
    mesh, axes = leg.source.layout.mesh, leg.axes
    comm = mesh.communicator()
    if leg.ranks == 1 or mesh.is_in_order(axes):
        return partial(mesh.group, axes)
    agreement = Agreement(comm, leg.collective)
    agreement.about = f"{leg.source} to {leg.target}"

    def agreed() -> Communicator:
        with agreement:
            pass
        return mesh.group(axes)

    return agreed


def mesh_on(comm: Communicator, sizes: dict[str, int]) -> Mesh:
    with Agreement(comm, "mesh") as agreement:
        mesh = Mesh(**sizes)
        agreement.about = repr(mesh)
        if mesh.size != comm.size:
            raise errors.ArgumentValueError(f"{mesh} needs {mesh.size} ranks, but the communicator has {comm.size}")
    # One object for each grid, so that all ranks agree on which of its groups have been made.
    known: dict[str, Mesh] = vars(comm).setdefault("_meshes", {})
    if agreement.about not in known:
        mesh.comm, known[agreement.about] = comm, mesh
        if next(_new_meshes) % _MESHES_REMEMBERED == 0:
            forget()
    return known[agreement.about]


def checksum(array: Any) -> int:
    """Of the values in index order, whatever the strides, and leaving out padding bytes."""
    array, total = to_host(array), 0
    if array.dtype.names:
        return zlib.crc32(np.array([checksum(array[name]) for name in array.dtype.names]).data)
    padded: Any = {"g": np.float64, "G": np.complex128}.get(array.dtype.char)
    flags: Any = ["external_loop", "buffered", "zerosize_ok"], ["readonly", "contig"], padded, "C", "same_kind"
    for block in np.nditer(array, *flags, buffersize=1 << 16):  # type: ignore[call-overload]
        total = zlib.crc32(block.view(np.uint8), total)
    return total
