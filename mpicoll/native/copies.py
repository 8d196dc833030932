"""Copying bytes into and out of shared memory, where the instructions matter. Compiled by Numba."""

from typing import Any

from mpicoll.native import intrinsics as raw
from mpicoll.native.intrinsics import HAS_STRING_COPY, compiled

_LINE, _PAGE = 64, 4096
_STRING_COPY_BYTES = 2048
_RUN_BYTES = 512
READ_AHEAD = 2048


@compiled
def vector_copy(node: Any, source: int, target: int, length: int) -> None:
    if length > 0:
        raw.store(node.addresses, source)
        raw.store(node.addresses + 8, target)
        raw.call_kernel(node.copy, node.addresses, length)


@compiled
def copy(node: Any, source: int, target: int, length: int) -> None:
    """x86's string copy does not first fetch the lines that it overwrites, which another core may be holding.

    It is slow to start, though, and on AMD it crawls when the target lies just ahead of the source within a page.
    """
    if source == target:
        return
    if HAS_STRING_COPY and length >= _STRING_COPY_BYTES and not 0 < (target - source) & (_PAGE - 1) < _LINE:
        raw.string_copy(source, target, length)
    else:
        vector_copy(node, source, target, length)


@compiled
def deliver(node: Any, source: int, target: int, length: int, upcoming: int) -> None:
    """Copy to an output. One too large for the caches is written past them, which saves reading it first.

    Meanwhile as many bytes are fetched from `upcoming`, so that main memory is read and written at once.
    """
    if not node.streams or source == target:
        copy(node, source, target, length)
        return
    done = min(-target & (_LINE - 1), length)
    vector_copy(node, source, target, done)
    while done + _LINE <= length:
        raw.prefetch(upcoming + done)
        raw.stream_line(source + done, target + done)
        done += _LINE
    vector_copy(node, source + done, target + done, length - done)


@compiled
def deliver_and_refill(node: Any, place: int, target: int, source: int, buffer: int, length: int) -> None:
    """Stream `place` to `target` and copy `source` to `buffer`, which may be `place`, in one pass."""
    done = min(-target & (_LINE - 1), length)
    vector_copy(node, place, target, done)
    vector_copy(node, source, buffer, done)
    while done + _LINE <= length:
        raw.prefetch(source + done + READ_AHEAD)
        raw.stream_line(place + done, target + done)
        raw.copy_line(source + done, buffer + done)
        done += _LINE
    vector_copy(node, place + done, target + done, length - done)
    vector_copy(node, source + done, buffer + done, length - done)


@compiled
def next_run(target: int, itemsize: int, left: int) -> int:
    """How many elements to reduce before delivering them: to a line's end, and so few that memory is never idle."""
    return min(max(1, (_RUN_BYTES - (target & (_LINE - 1))) // itemsize), left)
