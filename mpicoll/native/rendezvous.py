"""Sends an array that is too large for the ring, if sender and receiver come at about the same time. Compiled by Numba.

Both make a ticket from the message's number and kind. The first to come leaves it in the ring's header, and the second
marks it matched. If the first tires of waiting it marks it declined, and both leave the message to Python. Each mark is
one compare-and-swap, so they always conclude alike.

Equal numbers mean that every earlier message has been taken, so the ring is empty. The array goes through two slots of
it in turn. Each side counts the pieces that it is done with, storing with release order and loading with acquire.
"""

from typing import Any

from mpicoll.native import intrinsics as raw
from mpicoll.native.channels import channel_at
from mpicoll.native.copies import READ_AHEAD, copy, deliver
from mpicoll.native.flags import release_gil, wait, wait_briefly
from mpicoll.native.intrinsics import compiled, mix
from mpicoll.native.layout import NOBODY, RING_DATA, RING_EMPTIED, RING_FILLED, RING_TICKET, UNCACHED_BYTES

_WAITING, _MATCHED, _DECLINED = range(3)
_BYTES_PER_WAIT, _MOST_WAITS = 4 << 20, 32  # ranks come further apart after working on more, and have more to gain
_PIECE_BITS = 24  # counts start from the message's number, above these bits, so that none is ever reset


@compiled
def _arrive(ring: int, number: int, digest: int) -> int:
    ticket, word = mix(number, digest) & ~3, ring + RING_TICKET
    while True:
        seen = raw.load_acquire(word)
        mark = _MATCHED if seen == ticket + _WAITING else _WAITING
        if seen == ticket + _DECLINED or raw.swap_if(word, seen, ticket + mark):
            return ticket


@compiled
def _is_matched(node: Any, ring: int, ticket: int, length: int) -> bool:
    word = ring + RING_TICKET
    for _ in range(min(1 + length // _BYTES_PER_WAIT, _MOST_WAITS)):
        if wait_briefly(node, word, ticket + _MATCHED):
            break
    raw.swap_if(word, ticket + _WAITING, ticket + _DECLINED)
    return raw.load_acquire(word) == ticket + _MATCHED


@compiled
def match(node: Any, job: Any, sends: bool, receives: bool) -> tuple[bool, bool]:
    """Of the halves asked for, those whose other rank is here too. `stream` must follow."""
    to, origin = channel_at(job.to), channel_at(job.origin)
    sent = _arrive(to.outgoing, to.sent, job.digest) if sends else 0
    expected = _arrive(origin.incoming, origin.taken, job.expected) if receives else 0
    sends = sends and _is_matched(node, to.outgoing, sent, job.source_bytes)
    receives = receives and _is_matched(node, origin.incoming, expected, job.output_bytes)
    if sends:
        to.sent += 1
    if receives:
        origin.sorted += 1
        origin.taken += 1
    return sends, receives


@compiled
def _reached(node: Any, rank: int, counter: int, count: int) -> bool:
    node.idles, node.partner = 0, rank
    has_reached = wait(node, counter, count)
    node.partner = NOBODY
    return has_reached


@compiled
def stream(node: Any, job: Any, sends: bool, receives: bool, source: int, output: int) -> bool:
    """Move the matched halves, a piece of each in turn. False if a wait raised."""
    to, origin = channel_at(job.to), channel_at(job.origin)
    to_send, to_receive = job.source_bytes if sends else 0, job.output_bytes if receives else 0
    filled, emptied = to.sent << _PIECE_BITS if sends else 0, origin.taken << _PIECE_BITS if receives else 0
    node.streams = to_send + to_receive >= UNCACHED_BYTES
    release_gil(node)
    start = 0
    while start < max(to_send, to_receive):
        slot = RING_DATA + start % (2 * job.piece)
        if start < to_send:
            if start > job.piece and not _reached(node, job.dest, to.outgoing + RING_EMPTIED, filled - 1):
                return False
            copy(node, source + start, to.outgoing + slot, min(job.piece, to_send - start))
            filled += 1
            raw.store_release(to.outgoing + RING_FILLED, filled)
        if start < to_receive:
            emptied += 1
            if not _reached(node, job.source, origin.incoming + RING_FILLED, emptied):
                return False
            place = origin.incoming + slot
            upcoming = source + start + job.piece if sends else place + READ_AHEAD
            deliver(node, place, output + start, min(job.piece, to_receive - start), upcoming)
            raw.store_release(origin.incoming + RING_EMPTIED, emptied)
        start += job.piece
    raw.finish_streaming()
    return not sends or _reached(node, job.dest, to.outgoing + RING_EMPTIED, filled)  # the ring is then free again
