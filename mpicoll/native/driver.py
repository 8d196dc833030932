"""Moves data through a node's shared memory, in pieces. Compiled by Numba, once: only the kernels know dtypes."""

from typing import Any

from mpicoll.native import intrinsics as raw
from mpicoll.native.copies import READ_AHEAD, copy, deliver, deliver_and_refill, next_run
from mpicoll.native.flags import acquire_gil, meet, release_gil, turn
from mpicoll.native.intrinsics import compiled
from mpicoll.native.layout import AGREED, IN_OUTPUTS, IN_PLACE, MOVE, READ, SLICED, UNCACHED_BYTES, WHOLE

_BYTES_WORTH_THE_GIL = 1 << 16
_READ_BYTES = READ.itemsize
read_at = raw.record_at(READ)


@compiled
def _buffer(node: Any, job: Any, rank: int, step: int) -> int:
    return job.buffers + turn(node, rank, step) * job.buffer_bytes


@compiled
def _list_sources(node: Any, job: Any, offset: int, own: int) -> int:
    """Point the kernel at the buffers of the step just taken, in rank order. Returns where its targets go."""
    for rank in range(job.sources):
        raw.store(node.addresses + 8 * rank, own if rank == node.rank else _buffer(node, job, rank, node.step) + offset)
    return node.addresses + 8 * job.sources


@compiled
def _reduce_piece(node: Any, job: Any, offset: int, own: int, place: int, target: int, left: int) -> None:
    """Leave the result at a `place` in shared memory and a `target` in the output. Either may be 0, for none."""
    streams, done = node.streams and target != 0, 0
    while done < left:
        read, written = done * job.source_size, done * job.output_size
        count = next_run(target + written, job.output_size, left - done) if streams else left
        first = place + written if place else node.scratch if streams else target
        targets = _list_sources(node, job, offset + read, own + read)
        if job.writes_back:
            for rank in range(job.sources):
                raw.store(targets + 8 * rank, first if rank == node.rank else raw.load(node.addresses + 8 * rank))
        else:
            raw.store(targets, first)
            raw.store(targets + 8, first if streams else target)
        raw.call_kernel(job.kernel, node.addresses, count)
        if streams:
            deliver(node, first, target + written, count * job.output_size, own + read + READ_AHEAD)
        done += count


@compiled
def _reduce_whole(node: Any, job: Any, source: int, output: int) -> int:
    for index in range(job.steps):
        start = index * job.piece
        count = min(job.piece, job.count - start)
        own = source + start * job.source_size
        if job.shares:
            copy(node, own, _buffer(node, job, node.rank, node.step + 1), count * job.source_size)
        outcome = meet(node, job.digest)
        if outcome != AGREED:
            return outcome
        if job.kernel:
            _reduce_piece(node, job, 0, own, 0, output + start * job.output_size, count)
    return AGREED


@compiled
def _piece_of(job: Any, rank: int, index: int) -> tuple[int, int]:
    """The start and length of a piece of a rank's slice. The job's table holds the slices' bounds."""
    start = raw.load(job.table + 8 * rank) + index * job.piece
    return start, min(job.piece, raw.load(job.table + 8 * rank + 8) - start)


@compiled
def _result_place(node: Any, job: Any, owner: int, step: int) -> int:
    """Where `owner` leaves the piece that it reduces after `step`, for this rank to read after the next.

    Where it fits, that is over this rank's operand, so those lines carry data each time they change cores.
    """
    buffer = _buffer(node, job, node.rank, step) if job.writes_back else _buffer(node, job, owner, step + 1)
    return buffer + owner * job.slice_bytes


@compiled
def _goes_in_early(node: Any, job: Any, peer: int, index: int) -> bool:
    """Whether a piece goes in as the result of the last but one comes out, and not just before its own step."""
    return node.streams and job.writes_back and index >= 2 and _piece_of(job, peer, index)[1] == job.piece


@compiled
def _reduce_sliced(node: Any, job: Any, source: int, output: int) -> int:
    """A pipeline: piece i goes in before step i, is reduced after it, and comes out after step i + 1."""
    for index in range(job.steps):
        for peer in range(node.size):
            if peer != node.rank and not _goes_in_early(node, job, peer, index):
                start, count = _piece_of(job, peer, index)
                buffer = _buffer(node, job, node.rank, node.step + 1) + peer * job.slice_bytes
                copy(node, source + start * job.source_size, buffer, count * job.source_size)
        outcome = meet(node, job.digest)
        if outcome != AGREED:
            return outcome
        start, count = _piece_of(job, node.rank, index)
        place = _result_place(node, job, node.rank, node.step) if job.shares and not job.writes_back else 0
        target = output + (start - job.output_start) * job.output_size if job.output_bytes else 0
        _reduce_piece(node, job, node.rank * job.slice_bytes, source + start * job.source_size, place, target, count)
        for peer in range(node.size if job.collects and index > 0 else 0):
            if peer != node.rank:
                start, count = _piece_of(job, peer, index - 1)
                place, target = _result_place(node, job, peer, node.step - 1), output + start * job.output_size
                upcoming = source + (start + 2 * job.piece) * job.source_size
                if _goes_in_early(node, job, peer, index + 1):
                    buffer = _buffer(node, job, node.rank, node.step + 1) + peer * job.slice_bytes
                    deliver_and_refill(node, place, target, upcoming, buffer, count * job.output_size)
                else:
                    deliver(node, place, target, count * job.output_size, upcoming)
    return AGREED


@compiled
def _reduce_in_outputs(node: Any, job: Any, source: int, output: int) -> int:
    """Each rank puts in its output the slices that others reduce. They overwrite them there with the result.

    The job's table holds the slices' bounds, then the outputs' addresses.
    """
    size, outputs = node.size, job.table + 8 * (node.size + 1)
    outcome = meet(node, job.digest)
    for index in range(job.steps):
        if outcome == AGREED and job.shares:
            for peer in range(size):
                start, count = _piece_of(job, peer, index)
                start *= job.source_size
                copy(node, source + start, output + start, count * job.source_size if peer != node.rank else 0)
            outcome = meet(node, job.digest)
        if outcome != AGREED:
            return outcome
        start, count = _piece_of(job, node.rank, index)
        for peer in range(size):
            theirs = raw.load(outputs + 8 * peer) + start * job.source_size
            raw.store(node.addresses + 8 * peer, source + start * job.source_size if peer == node.rank else theirs)
            raw.store(node.addresses + 8 * (size + peer), theirs)
        raw.call_kernel(job.kernel, node.addresses, count)
    return meet(node, job.digest)


@compiled
def _reduce_in_place(node: Any, job: Any, output: int) -> int:
    """The job's table lists the sources' addresses and then the targets', where 0 stands for this rank's output."""
    outcome = meet(node, job.digest)
    if outcome != AGREED:
        return outcome
    start = 0
    while start < job.count:
        count = next_run(output + start * job.output_size, job.output_size, job.count - start)
        for entry in range(job.sources):
            raw.store(node.addresses + 8 * entry, raw.load(job.table + 8 * entry) + start * job.source_size)
        raw.store(node.addresses + 8 * job.sources, node.scratch)
        raw.call_kernel(job.kernel, node.addresses, count)
        for entry in range(job.sources, job.entries):
            target = (raw.load(job.table + 8 * entry) or output) + start * job.output_size
            upcoming = raw.load(job.table + 8 * (entry - job.sources)) + start * job.source_size + READ_AHEAD
            deliver(node, node.scratch, target, count * job.output_size, upcoming)
        start += count
    raw.finish_streaming()
    return meet(node, job.digest)


@compiled
def _move(node: Any, job: Any, source: int, output: int) -> int:
    """Every rank streams its window through its buffers, and copies what it needs from the others' streams."""
    is_filled = False
    for index in range(job.steps):
        low = index * job.piece
        length = min(job.piece, job.window_bytes - low)
        if length > 0 and not is_filled:
            start = job.window_start + low
            start -= job.source_bytes if start >= job.source_bytes else 0
            ahead = min(length, job.source_bytes - start)
            buffer = _buffer(node, job, node.rank, node.step + 1)
            copy(node, source + start, buffer, ahead)
            copy(node, source, buffer + ahead, length - ahead)
        outcome = meet(node, job.digest)
        if outcome != AGREED:
            return outcome
        # This rank's own part goes in step with the rest, while it is still in the cache.
        own = job.own_bytes - low if index == job.steps - 1 else min(job.piece, job.own_bytes - low)
        kept = source + job.own_from + low
        deliver(node, kept, output + job.own_to + low, own, kept + READ_AHEAD)
        upcoming = job.window_start + low + job.piece
        upcoming += source - job.source_bytes if upcoming >= job.source_bytes else source
        is_next_whole = low + 2 * job.piece <= job.window_bytes and upcoming + job.piece <= source + job.source_bytes
        is_filled = False
        for entry in range(job.entries):
            read = read_at(job.table + entry * _READ_BYTES)
            start, stop = max(read.start, low), min(read.start + read.length, low + job.piece)
            place = _buffer(node, job, read.peer, node.step) + start - low
            target = output + read.target + start - read.start
            if node.streams and is_next_whole and not is_filled and stop - start == job.piece:
                buffer, is_filled = _buffer(node, job, node.rank, node.step + 1), True
                deliver_and_refill(node, place, target, upcoming, buffer, job.piece)
            else:
                deliver(node, place, target, stop - start, upcoming if length > 0 else place)
    return AGREED


@compiled
def _move_in_place(node: Any, job: Any, output: int) -> int:
    """Here a read's start is an address in shared memory."""
    outcome = meet(node, job.digest)
    if outcome != AGREED:
        return outcome
    for entry in range(job.entries):
        read = read_at(job.table + entry * _READ_BYTES)
        deliver(node, read.start, output + read.target, read.length, read.start + READ_AHEAD)
    return meet(node, job.digest)


@compiled
def run(node: Any, job: Any, source: int, output: int) -> int:
    """Agree and move. Nothing is written to the output unless all ranks hold the job's digest."""
    node.rounds += 1 - job.stage
    node.streams = job.footprint - (job.source_bytes if source == output else 0) >= UNCACHED_BYTES
    if job.source_bytes + job.output_bytes > _BYTES_WORTH_THE_GIL:
        release_gil(node)
    if job.method == WHOLE:
        outcome = _reduce_whole(node, job, source, output)
    elif job.method == SLICED:
        outcome = _reduce_sliced(node, job, source, output)
    elif job.method == IN_PLACE:
        outcome = _reduce_in_place(node, job, output)
    elif job.method == IN_OUTPUTS:
        outcome = _reduce_in_outputs(node, job, source, output)
    elif job.method == MOVE:
        outcome = _move(node, job, source, output)
    else:
        outcome = _move_in_place(node, job, output)
    if node.streams:
        raw.finish_streaming()
    acquire_gil(node)
    return outcome
