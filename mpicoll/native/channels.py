"""Sends a small array from one rank of a node to another, through a ring buffer that only those two use.

The sender writes a frame and then stores the ring's head with release order. The receiver loads the head with acquire
order, and stores the tail with release order once it is done with the frame. A frame is never split: it may run past
the ring's end, into room that is kept for that. Compiled by Numba.
"""

from typing import Any

from mpicoll.native import intrinsics as raw
from mpicoll.native.copies import copy
from mpicoll.native.flags import acquire_gil, wait_briefly
from mpicoll.native.intrinsics import compiled
from mpicoll.native.layout import CHANNEL, FRAME, FRAME_BYTES, RING_DATA, RING_TAIL

channel_at, frame_at = raw.record_at(CHANNEL), raw.record_at(FRAME)


@compiled
def put(node: Any, job: Any, source: int) -> bool:
    """False if the ring has no room."""
    channel = channel_at(job.to)
    head = channel.head + job.frame_bytes
    if head - channel.known_tail > channel.capacity:
        channel.known_tail = raw.load_acquire(channel.outgoing + RING_TAIL)
        if head - channel.known_tail > channel.capacity:
            return False
    address = channel.outgoing + RING_DATA + channel.head % channel.capacity
    frame = frame_at(address)
    frame.length, frame.payload_bytes, frame.label_bytes = job.frame_bytes, job.source_bytes, job.label_bytes
    frame.digest, frame.number, frame.clock = job.digest, channel.sent, raw.load(job.clock)
    copy(node, source, address + FRAME_BYTES, job.source_bytes)
    copy(node, job.label, address + FRAME_BYTES + job.source_bytes, job.label_bytes)
    channel.head = head
    channel.sent += 1
    raw.store_release(channel.outgoing, head)
    return True


@compiled
def next_frame(channel: Any) -> int:
    """The address of the oldest frame, or 0."""
    if raw.load_acquire(channel.incoming) == channel.tail:
        return 0
    return channel.incoming + RING_DATA + channel.tail % channel.capacity


@compiled
def drop_frame(channel: Any) -> None:
    channel.tail += frame_at(next_frame(channel)).length
    raw.store_release(channel.incoming + RING_TAIL, channel.tail)


@compiled
def take(node: Any, job: Any, output: int) -> bool:
    """False unless the sender's oldest unreceived message comes soon, is in the ring, and is of the expected kind."""
    channel = channel_at(job.origin)
    if channel.taken != channel.sorted or not wait_briefly(node, channel.incoming, channel.tail + 1):
        acquire_gil(node)
        return False
    acquire_gil(node)
    address = next_frame(channel)
    if frame_at(address).number != channel.taken or frame_at(address).digest != job.expected:
        return False
    copy(node, address + FRAME_BYTES, output, frame_at(address).payload_bytes)
    drop_frame(channel)
    channel.sorted += 1
    channel.taken += 1
    return True
