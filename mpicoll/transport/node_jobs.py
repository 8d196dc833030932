"""Prepares a task for the compiled node driver. All ranks choose alike, from the task alone."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from mpicoll import native
from mpicoll.algorithms.auto import READ_WHOLE_BYTES
from mpicoll.algorithms.schedule import split_evenly
from mpicoll.native import layout
from mpicoll.reduction.kernels import Combiner, Kernel
from mpicoll.reduction.types import Form
from mpicoll.transport.node import Node, new_record
from mpicoll.transport.task import Disagreed, Task

_LINE = 64
_PIECE_BYTES = 128 << 10
_WHOLE_BYTES_FOR_TWO = 48 << 10  # two ranks move no fewer bytes by slicing, and only save arithmetic
_IN_OUTPUTS_BYTES = 64 << 10  # the least for which saving copies pays for the waits
# While a buffer is in its owner's cache, reading it from another core takes it away, and the owner pays to get it back.
# Sending a copy is then quicker. Past this size the buffer is in main memory anyway.
_IN_PLACE_BYTES = layout.UNCACHED_BYTES

Fields = dict[str, Any]


class NodeJob:
    def __init__(self, node: Node, table: Sequence[Any] = (), **fields: int) -> None:
        self._run, self._meter, self._table = node.run, node.meter, np.array(table, np.int64)
        self.traffic: Callable[[], tuple[str, Mapping[int, int]]] | None = None  # what a trace records of a run
        self.kept: object = None  # whatever else the record points at
        self.record = new_record(layout.JOB, table=native.address_of(self._table), entries=len(table), **fields)

    @classmethod
    def meeting(cls, node: Node) -> "NodeJob":
        """A job that only agrees."""
        return cls(node, method=layout.WHOLE, steps=1)

    def run(self, source: np.ndarray | None, output: np.ndarray | None) -> None:
        if self._run(self.record, source, output):
            raise Disagreed
        if self._meter.on and self.traffic:
            self._meter.add(*self.traffic())

    def agree(self, digest: int) -> None:
        """For a job that moves no data."""
        self.record["digest"] = digest
        self.run(None, None)

    def allocate_with(self, allocate: Callable[[], np.ndarray]) -> None:
        self._allocate = allocate
        self.record["allocate"] = id(allocate)


def node_job(node: Node, task: Task, digest: int) -> NodeJob | None:
    """None if the task's kernels cannot be compiled."""
    if task.combiner and not task.combiner.address((Form.RAW,) * node.size, (Form.FINAL,)):
        return None
    fields: Fields = {
        "digest": digest,
        "source_size": task.itemsize(Form.RAW),
        "output_size": task.itemsize(Form.FINAL),
        "source_bytes": task.length(task.holds(node.rank, node.size)) * task.itemsize(Form.RAW),
        "output_bytes": task.length(task.wants(node.rank, node.size)) * task.itemsize(Form.FINAL),
        "buffers": node.buffers,
        "buffer_bytes": node.buffer_bytes,
    }
    widest = task.widest * task.itemsize(Form.RAW)
    # A root's lone output has all ranks' share of the cache. A broadcast's copy does not read its target anyway.
    discount = {"reduce": node.size, "gather": node.size, "broadcast": 2}.get(task.collective, 1)
    fields["footprint"] = fields["source_bytes"] + fields["output_bytes"] // discount
    in_place = task.shared_sources is not None and widest >= _IN_PLACE_BYTES
    if task.combiner is None:
        fields |= _move_in_place(node, task) if in_place else _move(node, task)
    elif task.shared_outputs and widest >= _IN_OUTPUTS_BYTES and _outputs_can_hold_inputs(task, in_place):
        fields |= _reduce_in_outputs(node, task, task.combiner)
    elif in_place and (task.shared_outputs or task.collective != "allreduce"):
        fields |= _reduce_in_place(node, task, task.combiner)
    elif _slicing_pays(task, node.size, widest):
        fields |= _reduce_sliced(node, task, task.combiner)
    else:
        fields |= _reduce_whole(node, task, task.combiner)
    if widest <= layout.INLINE_BYTES and fields["method"] in (layout.WHOLE, layout.MOVE):
        fields |= {"buffers": node.flags + layout.FLAG.itemsize, "buffer_bytes": layout.FLAG_BYTES}
    job = NodeJob(node, **fields)
    job.traffic = cache(partial(_traffic, task, node.rank, node.size, fields["method"] == layout.WHOLE))
    return job


class _Unfinished(NamedTuple):
    """A combiner whose results are partial ones."""

    whole: Combiner

    def itemsize(self, form: Form) -> int:
        return self.whole.itemsize(Form.PARTIAL if form is Form.FINAL else form)

    def kernel(self, sources: tuple[Form, ...], targets: tuple[Form, ...]) -> Kernel:
        return self.whole.kernel(sources, (Form.PARTIAL,) * len(targets))

    def address(self, sources: tuple[Form, ...], targets: tuple[Form, ...]) -> int | None:
        return self.whole.address(sources, (Form.PARTIAL,) * len(targets))


def stage_job(node: Node, task: Task, digest: int) -> NodeJob:
    """This node's part in a call that spans nodes. The task's kernels must be compiled ones."""
    job = node_job(node, task._replace(combiner=task.combiner and _Unfinished(task.combiner)), digest)
    assert job is not None
    job.record["stage"], job.traffic = 1, None
    return job


def _traffic(task: Task, rank: int, size: int, whole: bool) -> tuple[str, dict[int, int]]:
    """The bytes that each other rank gets from this one."""

    def sent_to(peer: int) -> int:
        if task.combiner is None:
            return sum(
                task.lengths[b] for b in task.wants(peer, size) if task.pattern.origin(b, size, task.root) == rank
            )
        if whole or task.collective.endswith("scan"):
            return task.widest * task.itemsize(Form.RAW) * (_inputs(task, peer, size) > rank)
        result = (bounds[rank + 1] - bounds[rank]) * (task.pattern.free_cut and bool(task.wants(peer, size)))
        return (bounds[peer + 1] - bounds[peer]) * task.itemsize(Form.RAW) + result * task.itemsize(Form.FINAL)

    bounds = _slice_bounds(task, size) if task.combiner else []
    return "shared memory", {peer: sent_to(peer) for peer in range(size) if peer != rank}


def _pieces(length: int, piece: int) -> int:
    return max(1, -(-length // piece))


def _inputs(task: Task, rank: int, size: int) -> int:
    return task.pattern.inputs(rank, size) if task.pattern.inputs and task.wants(rank, size) else 0


def _kernel(combiner: Combiner, sources: int, targets: int = 1) -> int:
    return (combiner.address((Form.RAW,) * sources, (Form.FINAL,) * targets) or 0) if sources else 0


def _slicing_pays(task: Task, size: int, source_bytes: int) -> bool:
    if task.collective == "reduce_scatter":
        return True
    if size == 2:  # the result goes back over the operand, so it must be the same size
        return task.collective == "allreduce" and _keeps_size(task) and source_bytes > _WHOLE_BYTES_FOR_TWO
    return task.collective in ("allreduce", "reduce") and source_bytes * (size - 1) > READ_WHOLE_BYTES


def _keeps_size(task: Task) -> bool:
    return task.itemsize(Form.RAW) == task.itemsize(Form.FINAL)


def _outputs_can_hold_inputs(task: Task, sources_are_quicker: bool) -> bool:
    return _keeps_size(task) and (task.shared_sources == task.shared_outputs or not sources_are_quicker)


def _reduce_whole(node: Node, task: Task, combiner: Combiner) -> Fields:
    piece, sources = _PIECE_BYTES // task.itemsize(Form.RAW), _inputs(task, node.rank, node.size)
    readers = [peer for peer in range(node.size) if peer != node.rank and _inputs(task, peer, node.size) > node.rank]
    return {
        "method": layout.WHOLE,
        "steps": _pieces(task.widest, piece),
        "piece": piece,
        "count": task.widest,
        "kernel": _kernel(combiner, sources),
        "sources": sources,
        "shares": bool(readers),
    }


def _slice_bounds(task: Task, size: int) -> list[int]:
    if not task.pattern.free_cut:
        return [0, *accumulate(task.lengths)]
    # Whole cache lines, so that two ranks never write to the same one.
    return [
        min(lines * _LINE, task.widest) for lines in (0, *accumulate(split_evenly(_pieces(task.widest, _LINE), size)))
    ]


def _reduce_sliced(node: Node, task: Task, combiner: Combiner) -> Fields:
    bounds, collects = _slice_bounds(task, node.size), task.pattern.free_cut
    slice_bytes = min(_PIECE_BYTES, node.buffer_bytes // node.size) // _LINE * _LINE
    piece = slice_bytes // max(task.itemsize(Form.RAW), task.itemsize(Form.FINAL))
    wanted = bool(task.wants(node.rank, node.size))
    shares = collects and not (task.collective == "reduce" and wanted)
    writes_back = task.collective == "allreduce" and _keeps_size(task)
    return {
        "method": layout.SLICED,
        "table": bounds,
        "steps": _pieces(max(map(int.__sub__, bounds[1:], bounds)), piece) + collects,
        "piece": piece,
        "slice_bytes": slice_bytes if collects or node.size > 2 else 0,  # so that two ranks swap the very same lines
        "kernel": _kernel(combiner, node.size, node.size if writes_back else 2 if shares and wanted else 1),
        "sources": node.size,
        "shares": shares,
        "writes_back": writes_back,
        "collects": collects and wanted,
        "output_start": 0 if collects else bounds[node.rank],
    }


def _reduce_in_outputs(node: Node, task: Task, combiner: Combiner) -> Fields:
    bounds, copies = _slice_bounds(task, node.size), task.shared_sources != task.shared_outputs
    piece = max(_PIECE_BYTES // task.itemsize(Form.RAW), 0 if copies else task.widest)
    return {
        "method": layout.IN_OUTPUTS,
        "table": [*bounds, *(task.shared_outputs or ())],
        "steps": _pieces(bounds[1], piece),
        "piece": piece,
        "kernel": _kernel(combiner, node.size, node.size),
        "shares": copies,
    }


def _reduce_in_place(node: Node, task: Task, combiner: Combiner) -> Fields:
    inputs, sliced = _inputs(task, node.rank, node.size), task.shared_outputs or not task.pattern.free_cut
    start, stop = _slice_bounds(task, node.size)[node.rank : node.rank + 2] if sliced else (0, task.widest)
    sources = [source + start * task.itemsize(Form.RAW) for source in (task.shared_sources or ())[:inputs]]
    targets = [output + start * task.itemsize(Form.FINAL) for output in task.shared_outputs or ()]
    return {
        "method": layout.IN_PLACE,
        "table": sources + (targets or [0]),
        "count": stop - start if inputs else 0,
        "kernel": _kernel(combiner, inputs),
        "sources": inputs,
    }


def _window(task: Task, rank: int, size: int) -> tuple[int, int]:
    """The stretch of a rank's source that others read: where it starts, and its length."""
    holds = task.holds(rank, size)
    if len(holds) > 1:  # a block for each rank: starting after its own spreads the readers out
        own = holds[rank]
        return task.start_in_source(own + 1, rank, size), task.length(holds) - task.lengths[own]
    return 0, 0 if size == 1 or (task.collective == "gather" and rank == task.root) else task.length(holds)


def _move(node: Node, task: Task) -> Fields:
    windows = [_window(task, rank, node.size) for rank in range(node.size)]
    fields: Fields = {"table": []}
    for read in task.reads(node.rank, node.size):
        if read.peer == node.rank:
            fields |= {"own_from": read.start, "own_to": read.target, "own_bytes": read.length}
        else:
            start = (read.start - windows[read.peer][0]) % task.length(task.holds(read.peer, node.size))
            fields["table"].append(read._replace(start=start))
    return fields | {
        "method": layout.MOVE,
        "steps": _pieces(max(length for _, length in windows), _PIECE_BYTES),
        "piece": _PIECE_BYTES,
        "window_start": windows[node.rank][0],
        "window_bytes": windows[node.rank][1],
    }


def _move_in_place(node: Node, task: Task) -> Fields:
    sources = task.shared_sources or ()
    reads = [read._replace(start=sources[read.peer] + read.start) for read in task.reads(node.rank, node.size)]
    return {"method": layout.MOVE_IN_PLACE, "table": reads}
