"""The functions that Python calls, as built-ins. Compiled by Numba.

`replay` is the whole cost of a repeated call. It hashes what the arguments are (an array's dtype, shape and flags;
anything else's identity), and if the same kind of call was prepared before, runs that job at once.
"""

from typing import Any

import numba

from mpicoll.native import channels, driver, relay, rendezvous
from mpicoll.native import intrinsics as raw
from mpicoll.native.flags import acquire_gil
from mpicoll.native.intrinsics import array_at, compiled, mix
from mpicoll.native.layout import AGREED, DISAGREED, EXCHANGE, FAILED, JOB, NODE, RELAY, REPLAY, REPLAY_SLOTS

_REPLAY_BYTES, _OBJECT_HEADER_BYTES = REPLAY.itemsize, object.__basicsize__
node_at, job_at, replay_at = raw.record_at(NODE), raw.record_at(JOB), raw.record_at(REPLAY)
exchange_at = raw.record_at(EXCHANGE)
_builtin = numba.cfunc("int64(int64, int64, int64)", **raw.OPTIONS)


@compiled
def _is_scalar(node: Any, value: int) -> bool:
    kind = array_at(value).type
    return kind == node.float or kind == node.float64 or kind == node.float32


@compiled
def _data(node: Any, value: int) -> int:
    if _is_scalar(node, value):
        return value + _OBJECT_HEADER_BYTES
    return array_at(value).data if array_at(value).type == node.ndarray else 0


@compiled
def _signature(node: Any, arguments: int, count: int) -> int:
    """The arguments are the input, the output, and any options."""
    state = 1 + (_data(node, raw.load(arguments)) == _data(node, raw.load(arguments + 8)))
    for position in range(count):
        value = raw.load(arguments + 8 * position)
        array = array_at(value)
        if position > 1 or array.type != node.ndarray:
            state = mix(state, array.type if position == 0 and _is_scalar(node, value) else value)
            continue
        state = mix(mix(state, array.dtype), (array.ndim << 16) | (array.flags & (raw.C_CONTIGUOUS | raw.WRITEABLE)))
        for axis in range(array.ndim):
            state = mix(state, raw.load(array.shape + 8 * axis))
        owner = array.base
        while owner != 0 and array_at(owner).type == node.ndarray:
            owner = array_at(owner).base
        if owner != 0 and array_at(owner).type == node.segment:  # its job holds its address
            state = mix(state, array.data)
    return state | 1


@compiled
def _find(node: Any, signature: int) -> int:
    slot = signature >> 1
    while True:
        entry = replay_at(node.replays + (slot & (REPLAY_SLOTS - 1)) * _REPLAY_BYTES)
        if entry.signature == signature or entry.signature == 0:
            return entry.job
        slot += 1


@compiled
def _run(node: Any, job: Any, source: int, output: int) -> int:
    return relay.run(node, job, source, output) if job.method == RELAY else driver.run(node, job, source, output)


@compiled
def _share(value: int) -> int:
    raw.increase_references(value)
    return value


@compiled
def _out_of_memory(node: Any) -> int:
    raw.clear_exception()  # Python will run out again, and tell the other ranks
    return _share(node.missed)


@compiled
def _overlap(job: Any, source: int, output: int) -> bool:
    return source < output + job.output_bytes and output < source + job.source_bytes


@compiled
def _replay_job(node: Any, job: Any, x: int, result: int) -> int:
    source, output = _data(node, x), _data(node, result)
    if source != output and _overlap(job, source, output):
        return _share(node.missed)
    node.busy = 1
    if job.allocate == 0:
        result = _share(node.none)
    elif result != node.none:
        _share(result)
    else:
        result = raw.call_object(job.allocate)
        if result == 0:
            node.busy = 0
            return _out_of_memory(node)
        output = array_at(result).data
    outcome = _run(node, job, source, output)
    node.busy = 0
    if outcome == AGREED:
        return result
    raw.decrease_references(result)
    node.outcome = outcome
    return _share(node.missed) if outcome == DISAGREED else 0


@compiled
def _look_up(node: Any, arguments: int, count: int) -> int:
    return 0 if node.busy or node.held or node.outcome else _find(node, _signature(node, arguments, count))


@compiled
def _packed(node: Any, x: int) -> int:
    """A new reference to `x`, or to a contiguous copy of it. 0 if the call must go through Python after all."""
    if array_at(x).type != node.ndarray or array_at(x).flags & raw.C_CONTIGUOUS:
        return _share(x)
    node.busy = 1  # NumPy may let another thread in while it copies
    packed = raw.call_with(node.pack, x)
    node.busy = 0
    return packed


@_builtin
def replay(state: int, arguments: int, count: int) -> int:
    """`replay(x, out, *options)`: the call's result, or `NotImplemented` if it must go through Python."""
    node = node_at(array_at(state).data)
    found = _look_up(node, arguments, count)
    if found == 0:
        return _share(node.missed)
    x = _packed(node, raw.load(arguments))
    if x == 0:
        return _out_of_memory(node)
    result = _replay_job(node, job_at(found), x, raw.load(arguments + 8))
    if result != 0 and _is_scalar(node, x) and array_at(result).type == node.ndarray and array_at(result).ndim == 0:
        wrapped, result = result, raw.call_with(node.unwrap, result)
        raw.decrease_references(wrapped)
    raw.decrease_references(x)
    return result


@compiled
def _exchange(node: Any, job: Any, source: int, result: int) -> int:
    output = _data(node, result)
    is_sent = job.to == 0 or (job.source_bytes < job.large and channels.put(node, job, source))
    is_received = job.origin == 0
    if not is_sent and (job.source_bytes < job.large or _overlap(job, source, output)):
        return _share(node.missed)
    if max(job.source_bytes, job.output_bytes) >= job.large:
        sends, receives = rendezvous.match(node, job, not is_sent, job.output_bytes >= job.large)
        is_whole = rendezvous.stream(node, job, sends, receives, source, output)
        acquire_gil(node)
        if not is_whole:
            return 0
        if receives and not (is_sent or sends):
            return raw.call_with(job.unsent, result)
        is_sent, is_received = is_sent or sends, is_received or receives
    if not is_sent:
        return _share(node.missed)
    is_received = is_received or (job.output_bytes < job.large and channels.take(node, job, output))
    return _share(result if is_received else node.half_done)


@_builtin
def exchange(state: int, arguments: int, count: int) -> int:
    """`replay` for sendrecv. It returns `...` if only the receiving is left to Python, or `Unsent` for the sending."""
    node = node_at(array_at(state).data)
    found = _look_up(node, arguments, count)
    if found == 0 or raw.load_acquire(node.given_up) > node.first_step:
        return _share(node.missed)
    job, x, out = exchange_at(found), _packed(node, raw.load(arguments)), raw.load(arguments + 8)
    if x == 0:
        return _out_of_memory(node)
    node.busy = 1
    result = (
        _share(node.none) if job.origin == 0 else raw.call_object(job.allocate) if out == node.none else _share(out)
    )
    outcome = _exchange(node, job, _data(node, x), result) if result else _out_of_memory(node)
    node.busy = 0
    raw.decrease_references(result)
    raw.decrease_references(x)
    return outcome


@_builtin
def next_frame(state: int, arguments: int, count: int) -> int:
    """`next_frame(channel)`"""
    return raw.new_integer(channels.next_frame(channels.channel_at(array_at(raw.load(arguments)).data)))


@_builtin
def drop_frame(state: int, arguments: int, count: int) -> int:
    """`drop_frame(channel)`"""
    channels.drop_frame(channels.channel_at(array_at(raw.load(arguments)).data))
    return _share(state)  # None


@_builtin
def run(state: int, arguments: int, count: int) -> int:
    """`run(job, source, output)`: AGREED or DISAGREED."""
    node, job = node_at(array_at(state).data), job_at(array_at(raw.load(arguments)).data)
    outcome = _run(node, job, _data(node, raw.load(arguments + 8)), _data(node, raw.load(arguments + 16)))
    return 0 if outcome == FAILED else raw.new_integer(outcome)


@_builtin
def signature(state: int, arguments: int, count: int) -> int:
    """`signature(x, out, *options)`: the key under which `replay` looks for this call."""
    return raw.new_integer(_signature(node_at(array_at(state).data), arguments, count))


@_builtin
def address(state: int, arguments: int, count: int) -> int:
    """`address(array)`: where its data starts."""
    return raw.new_integer(array_at(raw.load(arguments)).data)


EXPORTS = {entry.__name__: entry for entry in (replay, exchange, next_frame, drop_frame, run, signature, address)}
