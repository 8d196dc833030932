"""`exact=True` in a collective: sums that partial results left in doubt are taken again, from the inputs."""

import numpy as np

from mpicoll.payloads.arrays import overlap
from mpicoll.payloads.devices import namespace, to_host
from mpicoll.reduction import exact
from mpicoll.reduction.exact_kernels import ExactCombiner
from mpicoll.reduction.types import Form
from mpicoll.transport.group import Group
from mpicoll.transport.node_jobs import NodeJob
from mpicoll.transport.task import Disagreed, Job, Task, as_bytes

_GATHERED_BYTES = 1 << 20  # at one time, from all ranks together
_MOST_ROWS_IN_A_KERNEL = 8  # one for more takes too long to compile


def exact_job(group: Group, task: Task, digest: int) -> Job:
    job = group.job(task, digest)
    sees_every_input = group.node and isinstance(job, NodeJob)
    return job if sees_every_input else SettledJob(group, task, job, digest)


class SettledJob:
    def __init__(self, group: Group, task: Task, job: Job, digest: int) -> None:
        assert isinstance(task.combiner, ExactCombiner)
        self._group, self._task, self._job, self._digest = group, task, job, digest
        self._reduction, self._inputs = exact.by_parts(task.combiner.reduction), task.combiner.inputs
        wants = task.wants(group.rank, group.size)
        self._start = task.start_in_source(wants.start, group.rank, group.size) * task.combiner.parts if wants else 0

    def run(self, source: np.ndarray | None, output: np.ndarray | None) -> None:
        if source is not None and overlap(source, output) != "none":
            source = source.copy()
        self._job.run(source, output)
        values, results = as_bytes(source).view(self._reduction.source), as_bytes(output).view(self._reduction.result)
        places = self._places_in_doubt(results)
        step = max(1, _GATHERED_BYTES // (values.itemsize * self._group.size))
        for start in range(0, len(places), step):
            chosen = places[start : start + step]
            gathered = self._allgather(to_host(values[chosen]))
            own = slice(*np.searchsorted(chosen, [self._start, self._start + len(results)]))
            if own.stop > own.start:
                again = self._sum_again(gathered[: self._inputs, own])
                results[chosen[own] - self._start] = namespace(results).asarray(again)

    def _sum_again(self, rows: np.ndarray) -> np.ndarray:
        if len(rows) > _MOST_ROWS_IN_A_KERNEL:
            return exact.round_digits(exact.exact_partial(rows, self._reduction, (0,)), self._reduction, len(rows))
        again = np.empty(rows.shape[1], self._reduction.result)
        kernel = ExactCombiner(self._reduction, len(rows)).kernel((Form.RAW,) * len(rows), (Form.FINAL,))
        kernel([*map(as_bytes, rows), as_bytes(again)], len(again))
        return again

    def _places_in_doubt(self, results: np.ndarray) -> np.ndarray:
        """In the source, on any rank."""
        doubtful = exact.unsettled(results)
        places = np.empty(0, np.intp) if doubtful is None else to_host(np.flatnonzero(doubtful)) + self._start
        if self._task.collective == "allreduce":  # all ranks have the same result
            return places
        try:
            self._group.agree(0 if len(places) else self._digest)
        except Disagreed:
            return np.unique(np.concatenate(self._group.exchange(places)))
        return places

    def _allgather(self, values: np.ndarray) -> np.ndarray:
        gathered = np.empty((self._group.size, len(values)), values.dtype)
        task = Task.of("allgather", [values.nbytes] * self._group.size)._replace(algorithm=self._task.algorithm)
        self._group.job(task, self._digest).run(values, gathered)
        return gathered
