"""Makes one rank's mistake in a call on a mesh the same error on every rank."""

from __future__ import annotations

import hashlib
import itertools
import json
import zlib
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from types import TracebackType
from typing import TYPE_CHECKING, Any

import numpy as np

from mpicoll import errors
from mpicoll.payloads.devices import to_host
from mpicoll.sharding.mesh import Mesh, forget, remembered
from mpicoll.sharding.routes import Leg

if TYPE_CHECKING:
    from mpicoll.communicator import Communicator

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
    (Exception, errors.Error, errors.MismatchError),
]
_MESHES_REMEMBERED = 16
_new_meshes = itertools.count(1)


@lru_cache(maxsize=1024)
def _token(text: str) -> np.ndarray:
    """An empty array whose length is a fingerprint, so that comparing fingerprints sends no data."""
    return np.empty((int.from_bytes(hashlib.blake2b(text.encode(), digest_size=5).digest()) + 1, 0), np.uint8)


_FAILED = np.empty((0, 0), np.uint8)


class Agreement:
    """Collective, around local work. The block must succeed on all ranks and leave `about` equal, or all raise."""

    def __init__(self, comm: Communicator, call: str) -> None:
        self.comm, self.call, self.about = comm, call, ""

    def __enter__(self) -> Agreement:
        return self

    def __exit__(self, kind: Any, problem: BaseException | None, trace: TracebackType | None) -> None:
        if problem is not None and not isinstance(problem, Exception):
            return
        token = _FAILED if problem else _token(self.call + self.about)
        if len(self.comm.allgather(token)) != len(token) * self.comm.size or problem:
            raise self._shared_error(problem) from (None if isinstance(problem, errors.Error) else problem)

    def _shared_error(self, problem: Exception | None) -> errors.Error:
        kind = next((number for number, row in enumerate(_KINDS) if isinstance(problem, row[0])), None)
        line = json.dumps([kind, f"{self.call}: {problem}" if problem else f"{self.call} of {self.about}"]) + "\n"
        ranks: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        for rank, story in enumerate(
            self.comm.allgather(np.frombuffer(line.encode(), np.uint8)).tobytes().splitlines()
        ):
            ranks[tuple(json.loads(story))].append(rank)
        failed = {story: members for story, members in ranks.items() if story[0] is not None}
        lines = [f"{errors.name_ranks(members)}: {text}" for (_, text), members in (failed or ranks).items()]
        if not failed:
            return errors.MismatchError("\n  ".join(["the ranks made different calls:", *lines]))
        kind, text = next(iter(failed))
        return _KINDS[kind][1](text) if len(ranks) == 1 else _KINDS[kind][2]("on " + "\non ".join(lines))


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
