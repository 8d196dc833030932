"""Runs the agreement between nodes, and the small call that rides on it, with no Python. Compiled by Numba."""

from typing import Any

from mpicoll.native import driver
from mpicoll.native import intrinsics as raw
from mpicoll.native.flags import acquire_gil, idle, release_gil, start_waiting, stop_waiting
from mpicoll.native.intrinsics import compiled
from mpicoll.native.layout import (
    AGREED,
    CALL,
    COMPUTE,
    DIGEST_BYTES,
    DISAGREED,
    FAILED,
    INSTRUCTION,
    JOB,
    LINK,
    MEET,
    TALK,
)

_TESTS_BEFORE_IDLING = 500
# A rank times out only after this one has answered its question, or has been silent for far longer than this.
_NANOSECONDS_OF_ABSENCE = 20_000_000
_CALL_BYTES, _INSTRUCTION_BYTES = CALL.itemsize, INSTRUCTION.itemsize
call_at, instruction_at, job_at, link_at = map(raw.record_at, (CALL, INSTRUCTION, JOB, LINK))


@compiled
def _verify(node: Any, link: Any) -> bool:
    """False if Python raised."""
    acquire_gil(node)
    result = raw.call_object(link.verify)
    raw.decrease_references(result)
    return result != 0


@compiled
def _call(node: Any, link: Any, call: int) -> bool:
    link.error = raw.call_listed(call)
    return link.error == 0 or _verify(node, link)


@compiled
def _finish(node: Any, link: Any, test: int) -> bool:
    tests = 0
    while _call(node, link, test):
        if raw.load(link.done) != 0:
            return True
        tests += 1
        if tests > _TESTS_BEFORE_IDLING and not idle(node):
            return False
        release_gil(node)
        raw.yield_core()  # it costs little beside a test, and the peer may be waiting for this very core
    return False


@compiled
def _talk(node: Any, link: Any, exchange: int, length: int, digest: int) -> int:
    receive, send = call_at(exchange), call_at(exchange + _CALL_BYTES)
    if receive.function and not _call(node, link, exchange):
        return FAILED
    if send.function:
        raw.store(send.buffer, digest)
        send.count = DIGEST_BYTES + (length if digest else 0)
        if not _call(node, link, exchange + _CALL_BYTES):
            return FAILED
    node.idles = 0
    start_waiting(node)
    finished = _finish(node, link, link.tests) and _finish(node, link, link.tests + _CALL_BYTES)
    stop_waiting(node)
    if not finished:
        return FAILED
    return DISAGREED if receive.function and raw.load(receive.buffer) != digest else AGREED


@compiled
def _look_after_absence(node: Any, link: Any) -> int:
    """A rank that has timed out has left its messages behind, and they must not pass for agreement."""
    earlier, link.verified = link.verified, raw.nanoseconds()
    return AGREED if link.verified - earlier < _NANOSECONDS_OF_ABSENCE or _verify(node, link) else FAILED


@compiled
def run(node: Any, job: Any, source: int, output: int) -> int:
    """The job's table is a list of instructions, each followed by its places: a buffer's number and an offset."""
    link, digest, at = link_at(job.buffers), job.digest, job.table
    node.rounds += 1
    raw.store(link.buffers, source)
    raw.store(link.buffers + 8, output)
    outcome = AGREED
    while at < job.table + 8 * job.entries and outcome != FAILED:
        instruction = instruction_at(at)
        at += _INSTRUCTION_BYTES
        for place in range(instruction.places):
            raw.store(link.addresses + 8 * place, raw.load(link.buffers + 8 * raw.load(at)) + raw.load(at + 8))
            at += 16
        if instruction.kind == COMPUTE:
            if digest:
                raw.call_kernel(instruction.what, link.addresses, instruction.amount)
        elif instruction.kind == MEET:
            stage = job_at(instruction.what)
            stage.digest = digest
            outcome = driver.run(node, stage, raw.load(link.addresses), raw.load(link.addresses + 8))
        elif instruction.kind == TALK:
            outcome = _talk(node, link, link.exchanges + 2 * _CALL_BYTES * instruction.what, instruction.amount, digest)
        else:
            outcome = _look_after_absence(node, link)
        if outcome != AGREED:
            digest = 0
    acquire_gil(node)
    return FAILED if outcome == FAILED else AGREED if digest else DISAGREED
