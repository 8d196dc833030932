"""Built-ins that work on a whole list of arrays. Compiled by Numba, when a tree is first seen.

`reduce_leaves` is the driver's sliced reduction, reading and writing each leaf where it lies. So the node's shared
buffers are the only fused ones, and nothing is packed beforehand or unpacked afterwards.
"""

from typing import Any

import numba

from mpicoll.native import intrinsics as raw
from mpicoll.native.copies import copy
from mpicoll.native.driver import _buffer
from mpicoll.native.flags import acquire_gil, meet, release_gil
from mpicoll.native.intrinsics import array_at, compiled, mix
from mpicoll.native.layout import AGREED, FAILED, NODE
from mpicoll.native.tree_layout import CUT, KNOWN, NEW_LEAF, TREE_JOB

_CUT_BYTES, _NEW_LEAF_BYTES = CUT.itemsize, NEW_LEAF.itemsize
_MOST_NODES = 1 << 20  # which also ends the walk of a list that holds itself
_BYTES_WORTH_THE_GIL = 1 << 16
node_at, job_at, cut_at = raw.record_at(NODE), raw.record_at(TREE_JOB), raw.record_at(CUT)
known_at, new_leaf_at = raw.record_at(KNOWN), raw.record_at(NEW_LEAF)
_builtin = numba.cfunc("int64(int64, int64, int64)", **raw.OPTIONS)


@compiled
def _mix_keys(known: Any, signature: int, keys: int) -> int:
    """0 unless they are strings and integers."""
    for index in range(raw.list_at(keys).length):
        key = raw.load(raw.list_at(keys).items + 8 * index)
        kind = array_at(key).type
        if kind != known.str and kind != known.int:
            return 0
        # A string's hash is as good as this one. Integers' hashes collide, so they are known by identity as well.
        signature = mix(mix(signature, raw.hash_of(key)), key if kind == known.int else 0) | 1
    return signature


@_builtin
def walk(state: int, arguments: int, count: int) -> int:
    """`walk([tree])`: adds all that the tree's plain containers hold to the list, breadth first.

    Returns a hash of the structure, with the order of its keys and the classes of its leaves, or else 0.
    """
    known, nodes = known_at(array_at(state).data), raw.load(arguments)
    signature, index = 1, 0
    while signature != 0 and index < raw.list_at(nodes).length:
        node = raw.load(raw.list_at(nodes).items + 8 * index)
        kind, children = array_at(node).type, 0
        signature, index = mix(signature, kind) | 1, index + 1
        if kind == known.dict:
            keys = raw.keys_of(node)
            if keys == 0:
                return 0
            signature = _mix_keys(known, signature, keys)
            raw.decrease_references(keys)
            children = raw.values_of(node)
        elif kind == known.list or kind == known.tuple:
            raw.increase_references(node)
            children = node
        else:
            continue
        longer = raw.extend(nodes, children) if children else 0
        raw.decrease_references(children)
        raw.decrease_references(longer)
        if longer == 0:
            return 0
        length = raw.list_at(nodes).length
        signature = mix(signature, length) | 1 if signature != 0 and length < _MOST_NODES else 0
    return raw.new_integer(signature)


@_builtin
def new_leaves(state: int, arguments: int, count: int) -> int:
    """`new_leaves(table, buffer)`: a list of the arrays that the table of NEW_LEAF describes."""
    table, buffer = array_at(raw.load(arguments)), raw.load(arguments + 8)
    leaves = raw.new_list(raw.load(table.shape))
    for index in range(raw.load(table.shape) if leaves else 0):
        entry = new_leaf_at(table.data + index * _NEW_LEAF_BYTES)
        entry.data = 0 if entry.start < 0 else array_at(buffer).data + entry.start
        entry.flags = 0 if entry.start < 0 else raw.WRITEABLE
        raw.increase_references(entry.dtype)
        leaf = raw.call_with_eight(known_at(array_at(state).data).new_array, table.data + index * _NEW_LEAF_BYTES)
        if leaf == 0:
            raw.decrease_references(leaves)
            return 0
        if entry.start >= 0:
            raw.increase_references(buffer)
            array_at(leaf).base = buffer
        raw.store(raw.list_at(leaves).items + 8 * index, leaf)
    return leaves


@_builtin
def fill_leaves(state: int, arguments: int, count: int) -> int:
    """`fill_leaves(table, buffer, leaves)`: copies from the buffer into contiguous arrays like those of the table."""
    table, buffer = array_at(raw.load(arguments)), array_at(raw.load(arguments + 8))
    leaves = raw.list_at(raw.load(arguments + 16))
    for index in range(leaves.length):
        entry = new_leaf_at(table.data + index * _NEW_LEAF_BYTES)
        raw.move_bytes(array_at(raw.load(leaves.items + 8 * index)).data, buffer.data + entry.start, entry.bytes)
    return raw.new_integer(leaves.length)


@_builtin
def survey(state: int, arguments: int, count: int) -> int:
    """`survey(leaves, bounds)`: fills in each leaf's addresses, and returns a hash of all else about them.

    Returns 0 unless every leaf is a plain array.
    """
    leaves, bounds = raw.list_at(raw.load(arguments)), array_at(raw.load(arguments + 8)).data
    signature = 1
    for index in range(leaves.length):
        leaf = array_at(raw.load(leaves.items + 8 * index))
        if leaf.type != known_at(array_at(state).data).ndarray:
            return raw.new_integer(0)
        signature = mix(mix(signature, leaf.dtype), (leaf.ndim << 16) | (leaf.flags & raw.WRITEABLE))
        low, high, empty = leaf.data, leaf.data + raw.dtype_at(leaf.dtype).itemsize, False
        for axis in range(leaf.ndim):
            length, stride = raw.load(leaf.shape + 8 * axis), raw.load(leaf.strides + 8 * axis)
            signature = mix(mix(signature, length), stride)
            low, high = low + min(0, (length - 1) * stride), high + max(0, (length - 1) * stride)
            empty |= length == 0
        raw.store(bounds + 16 * index, 0 if empty else low)
        raw.store(bounds + 16 * index + 8, 0 if empty else high)
    return raw.new_integer(signature | 1)


@compiled
def _cuts(job: Any, piece: int) -> range:
    return range(raw.load(job.pieces + 8 * piece), raw.load(job.pieces + 8 * piece + 8), _CUT_BYTES)


@compiled
def _in_leaf(leaves: int, cut: Any, itemsize: int) -> int:
    return array_at(raw.load(leaves + 8 * cut.leaf)).data + cut.start * itemsize


@compiled
def _result_place(node: Any, job: Any, cut: Any, owner: int, step: int) -> int:
    return _buffer(node, job, owner, step + 1) + owner * job.slice_bytes + cut.place


@compiled
def _operand_offset(job: Any, cut: Any, owner: int) -> int:
    """Between two ranks a result goes over its operand. A narrower operand lies at the far end, to be read in time."""
    return owner * job.slice_bytes + cut.place + cut.count * max(0, cut.output_size - cut.source_size)


@compiled
def _publish(node: Any, job: Any, index: int, peer: int, sources: int) -> None:
    for entry in _cuts(job, index * node.size + peer):
        cut = cut_at(entry)
        place = _buffer(node, job, node.rank, node.step + 1) + _operand_offset(job, cut, peer)
        copy(node, _in_leaf(sources, cut, cut.source_size), place, cut.count * cut.source_size)


@compiled
def _combine(node: Any, job: Any, index: int, sources: int, outputs: int) -> None:
    for entry in _cuts(job, index * node.size + node.rank):
        cut = cut_at(entry)
        offset = _operand_offset(job, cut, node.rank)
        for rank in range(node.size):
            raw.store(node.addresses + 8 * rank, _buffer(node, job, rank, node.step) + offset)
        raw.store(node.addresses + 8 * node.rank, _in_leaf(sources, cut, cut.source_size))
        targets = node.addresses + 8 * node.size
        if job.shares:
            raw.store(targets, _result_place(node, job, cut, node.rank, node.step))
            targets += 8
        if job.collects:
            raw.store(targets, _in_leaf(outputs, cut, cut.output_size))
        raw.call_kernel(cut.kernel, node.addresses, cut.count)


@compiled
def _collect(node: Any, job: Any, index: int, peer: int, outputs: int) -> None:
    for entry in _cuts(job, index * node.size + peer):
        cut = cut_at(entry)
        place = _result_place(node, job, cut, peer, node.step - 1)
        copy(node, place, _in_leaf(outputs, cut, cut.output_size), cut.count * cut.output_size)


@compiled
def _reduce(node: Any, job: Any, sources: int, outputs: int) -> int:
    """A pipeline: pieces i go in before step i, are reduced after it, and come out after step i + 1."""
    for index in range(job.steps + 1):
        for peer in range(node.size):
            if peer != node.rank and index < job.steps:
                _publish(node, job, index, peer, sources)
        outcome = meet(node, job.digest)
        if outcome != AGREED:
            return outcome
        if index < job.steps:
            _combine(node, job, index, sources, outputs)
        for peer in range(node.size):
            if peer != node.rank and index > 0 and job.collects:
                _collect(node, job, index - 1, peer, outputs)
    return AGREED


@_builtin
def reduce_leaves(state: int, arguments: int, count: int) -> int:
    """`reduce_leaves(job, sources, outputs)`, on lists of contiguous arrays that nobody else has: AGREED or not."""
    node, job = node_at(array_at(state).data), job_at(array_at(raw.load(arguments)).data)
    sources, outputs = raw.list_at(raw.load(arguments + 8)).items, raw.list_at(raw.load(arguments + 16)).items
    node.rounds += 1
    if job.bytes > _BYTES_WORTH_THE_GIL:
        release_gil(node)
    outcome = _reduce(node, job, sources, outputs)
    acquire_gil(node)
    return 0 if outcome == FAILED else raw.new_integer(outcome)


EXPORTS = {
    "walk": walk,
    "new_leaves": new_leaves,
    "fill_leaves": fill_leaves,
    "survey": survey,
    "reduce_leaves": reduce_leaves,
}
