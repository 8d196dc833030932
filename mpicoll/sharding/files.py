"""Plain .npy files, of which each rank writes and reads only its part."""

import contextlib
import fcntl
import math
import os
import secrets
import shutil
import time
import tokenize
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from mpicoll.errors import ArgumentTypeError, ArgumentValueError
from mpicoll.payloads.devices import to_host
from mpicoll.sharding.array import ShardedArray, full_text, moved
from mpicoll.sharding.creation import agreement_on, created, fill_box, spec_on
from mpicoll.sharding.layout import Box, Layout, Shape, Spec, box_shape
from mpicoll.sharding.mesh import Mesh
from mpicoll.sharding.strides import with_order

_SHORT_RUN = 4096  # bytes; file systems write less than this slowly, by reading the block around it
_MANY_RUNS = 1024
_BLOCK_BYTES = 1 << 20
_DRAFT_SUFFIX = ".mpicoll-part"
_QUIET_SECONDS = 3600  # for which nobody has written to an abandoned draft of another file


def save(path: str | os.PathLike[str], array: ShardedArray) -> None:
    """Collective. Writes a file that `np.load` reads. It replaces an old one only once all ranks have finished."""
    if not isinstance(array, ShardedArray):
        raise ArgumentTypeError(f"save takes a path and a sharded array, not {type(array).__name__}")
    with agreement_on(array.mesh, "save") as call:
        final = Path(path).resolve()
        call.about = f"{full_text(array.spec)} to {final.name}"
        if array.dtype.type.__module__ == "ml_dtypes":
            raise ArgumentTypeError(f"a .npy file cannot record dtype {array.dtype}: convert it with astype first")
    comm, array = call.comm, moved(array, _in_long_runs(array.spec))
    draft = final.with_name(f".{final.name[:50]}.{comm.broadcast(secrets.randbits(48)):012x}{_DRAFT_SUFFIX}")
    with contextlib.ExitStack() as ending:
        ending.callback(_remove, draft)
        with call:
            if comm.rank == 0:
                _begin(draft, final, array.spec, ending)
        with call:
            copies = [axis for axis in array.mesh.names if axis not in array.layout.cutting]
            if not array.mesh.index(copies)[comm.rank] and array.local.size:
                _write_piece(draft, to_host(array.local), array.local_slices, array.shape)
        with call:
            if comm.rank == 0:
                draft.replace(final)


def _remove(draft: Path) -> None:
    with contextlib.suppress(OSError):
        draft.unlink()


def _lock(file: BinaryIO) -> bool:
    """False if a running save has this draft. A lock ends with its process, however that ends."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # anything else is a file system without locks
    return True


def _remove_abandoned(draft: Path) -> None:
    """What killed saves have left. Some file systems show a lock only to its own host, so other files' drafts wait."""
    for other in draft.parent.glob(f".*{_DRAFT_SUFFIX}"):
        with contextlib.suppress(OSError), other.open("rb+") as file:
            is_replaced = other.name.rsplit(".", 2)[0] == draft.name.rsplit(".", 2)[0]
            if (is_replaced or time.time() - other.stat().st_mtime > _QUIET_SECONDS) and _lock(file):
                other.unlink()


def _in_long_runs(spec: Spec) -> Spec:
    """Where pieces are narrow columns, a layout that cuts a longer, outer dimension instead."""
    spec = spec.finished()
    while cut := [dim for dim, axes in enumerate(spec.layout.axes) if axes]:
        dim, axes = cut[-1], list(spec.layout.axes)
        run = math.prod(spec.shape[dim:]) * spec.dtype.itemsize // spec.layout.mesh.count(axes[dim])
        if run >= _SHORT_RUN or math.prod(spec.shape[:dim]) <= _MANY_RUNS:
            break
        outer = spec.shape.index(max(spec.shape[:dim]))
        axes[outer], axes[dim] = axes[outer] + axes[dim], ()
        spec = spec.with_layout(Layout(spec.layout.mesh, axes))
    return spec


def _begin(draft: Path, final: Path, spec: Spec, ending: contextlib.ExitStack) -> None:
    if final.exists() and not final.is_file():
        raise ArgumentValueError(f"{final} is not a regular file")
    if final.exists() and not os.access(final, os.W_OK):
        raise PermissionError(f"{final} is read-only")
    if not final.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {final.parent} for {final.name}")
    _remove_abandoned(draft)
    file = ending.enter_context(draft.open("xb+"))
    _lock(file)
    npy.open_memmap(draft, "w+", spec.dtype, spec.shape)  # writes the header and sets the length
    if final.exists():
        shutil.copymode(final, draft)
    os.fsync(file.fileno())


def _write_piece(draft: Path, piece: np.ndarray, box: Box, shape: Shape) -> None:
    # Not through a memory map: hosts that share a page of the file would overwrite each other's bytes.
    with draft.open("rb+") as file:
        start = _read_header(file)[3]
        split = max((dim for dim, length in enumerate(shape) if piece.shape[dim] != length), default=0)
        strides = [math.prod(shape[dim + 1 :]) * piece.itemsize for dim in range(len(shape))]
        start += sum(side.start * stride for side, stride in zip(box, strides, strict=True))
        for index in np.ndindex(piece.shape[:split]):
            file.seek(start + sum(i * stride for i, stride in zip(index, strides, strict=False)))
            run, step = piece[(*index, ...)], _BLOCK_BYTES // piece.itemsize + 1
            flat = run.reshape(-1) if run.flags.c_contiguous else run.flat
            for first in range(0, run.size, step):
                file.write(flat[first : first + step].view(np.uint8).data)
        file.flush()
        os.fsync(file.fileno())


def _read_header(file: BinaryIO) -> tuple[Shape, bool, np.dtype, int]:
    """The shape, whether the order is Fortran's, the dtype, and where the data starts."""
    try:
        mapped = npy.open_memmap(file.name, "r")  # the one public reader of every version of the header
    except (ValueError, TypeError, SyntaxError, OverflowError, tokenize.TokenError) as error:
        problem = (
            "is truncated"
            if "greater than file size" in str(error)
            else f"is not a .npy file of plain values ({error})"
        )
        raise ArgumentValueError(f"{file.name} {problem}") from None
    return mapped.shape, mapped.flags.fnc, mapped.dtype, mapped.offset


def load(path: str | os.PathLike[str], mesh: Mesh, spec: Any, *, like: Any = None) -> ShardedArray:
    """Collective. The array in a .npy file, in any layout. With a CuPy array as `like`, the pieces are on the GPU."""
    with agreement_on(mesh, "load") as call, open(os.fspath(path), "rb") as file:
        shape, fortran, dtype, start = _read_header(file)
        call.about = f"{Path(path).name} as"

        def values(place: int, count: int) -> np.ndarray:
            file.seek(start + place * dtype.itemsize)
            if len(data := file.read(count * dtype.itemsize)) != count * dtype.itemsize:
                raise ArgumentValueError(f"{file.name} is truncated")
            return np.frombuffer(data, dtype)

        def read(box: Box) -> np.ndarray:
            piece = np.empty(box_shape(box), dtype)
            fill_box(*((piece.T, box[::-1], shape[::-1]) if fortran else (piece, box, shape)), values)
            return piece

        array = created(call, spec_on(mesh, spec, shape, dtype), read, like)
        return with_order(array, range(len(shape))[::-1]) if fortran else array
