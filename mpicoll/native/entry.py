"""The functions that Python calls, as built-ins. Compiled by Numba.

`replay` is the whole cost of a repeated call. It hashes what the arguments are (an array's dtype, shape and flags;
anything else's identity), and if the same kind of call was prepared before, runs that job at once.
"""

from typing import Any

import numba

from mpicoll.native import driver, relay
from mpicoll.native import intrinsics as raw
from mpicoll.native.intrinsics import array_at, compiled, mix
from mpicoll.native.layout import AGREED, DISAGREED, FAILED, JOB, NODE, RELAY, REPLAY, REPLAY_SLOTS

_REPLAY_BYTES = REPLAY.itemsize
node_at, job_at, replay_at = raw.record_at(NODE), raw.record_at(JOB), raw.record_at(REPLAY)
_builtin = numba.cfunc("int64(int64, int64, int64)", **raw.OPTIONS)


@compiled
def _data(node: Any, value: int) -> int:
    return array_at(value).data if array_at(value).type == node.ndarray else 0


@compiled
def _signature(node: Any, arguments: int, count: int) -> int:
    """The arguments are the input, the output, and any options."""
    state = 1 + (_data(node, raw.load(arguments)) == _data(node, raw.load(arguments + 8)))
    for position in range(count):
        value = raw.load(arguments + 8 * position)
        array = array_at(value)
        if position > 1 or array.type != node.ndarray:
            state = mix(state, value)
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
def _replay_job(node: Any, job: Any, x: int, result: int) -> int:
    source, output = _data(node, x), _data(node, result)
    if source != output and source < output + job.output_bytes and output < source + job.source_bytes:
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


@_builtin
def replay(state: int, arguments: int, count: int) -> int:
    """`replay(x, out, *options)`: the call's result, or `NotImplemented` if it must go through Python."""
    node = node_at(array_at(state).data)
    found = 0 if node.busy or node.held or node.outcome else _find(node, _signature(node, arguments, count))
    if found == 0:
        return _share(node.missed)
    x, out = raw.load(arguments), raw.load(arguments + 8)
    if x == node.none or array_at(x).flags & raw.C_CONTIGUOUS:
        return _replay_job(node, job_at(found), x, out)
    packed = raw.call_with(node.pack, x)
    if packed == 0:
        return _out_of_memory(node)
    # NumPy may have let another thread in while it copied.
    result = _share(node.missed) if node.busy or node.held else _replay_job(node, job_at(found), packed, out)
    raw.decrease_references(packed)
    return result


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


EXPORTS = {"replay": replay, "run": run, "signature": signature, "address": address}
