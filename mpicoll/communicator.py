"""The public collectives.

Each first offers its arguments to `_replay`, which is compiled, and runs a call like an earlier one with no more
Python. Anything else takes the path in `mpicoll.calls`.
"""

from __future__ import annotations

import numbers
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import DTypeLike

from mpicoll.algorithms.choice import Algorithm
from mpicoll.algorithms.machine import Machine
from mpicoll.calls import replay
from mpicoll.calls.description import Request
from mpicoll.calls.movement import describe_movement
from mpicoll.calls.point_to_point import send_and_receive
from mpicoll.calls.reductions import describe_reduction
from mpicoll.calls.session import Session
from mpicoll.calls.structure import describe_barrier, describe_empty, describe_split, describe_tuned
from mpicoll.errors import ArgumentTypeError, ArgumentValueError, Error, RankError
from mpicoll.failure import process
from mpicoll.failure.guard import guarded
from mpicoll.launching.startup import start_mpi
from mpicoll.reduction.ops import Fold
from mpicoll.tracing.trace import Trace
from mpicoll.transport.express import Unsent
from mpicoll.transport.fabric import retire_unused
from mpicoll.transport.group import Group, first_group
from mpicoll.transport.mpi import MPI

if TYPE_CHECKING:
    from mpicoll.sharding.mesh import Mesh


class Communicator:
    """Ranks that make calls together. Every call is checked: ranks that disagree all get a `MismatchError`.

    Below, `xs` is the list of all ranks' `x`. Inputs are never changed. `out` receives the result and is returned; it
    may overlap `x` in any way, and is ignored on a rank that gets no result.
    """

    def __init__(self, mpi_comm: MPI.Intracomm, timeout: float | None = None) -> None:
        """Collective. Works on its own duplicate of an mpi4py communicator."""
        timeout = _as_timeout(timeout)
        if not isinstance(mpi_comm, start_mpi().Comm) or not mpi_comm or mpi_comm.Is_inter():
            raise ArgumentTypeError(f"Communicator takes a live mpi4py intracommunicator, not {mpi_comm!r}")
        self._adopt(first_group(mpi_comm, timeout), timeout)

    def _adopt(self, group: Group, timeout: float | None) -> None:
        self._group, self._session = group, Session(group)
        weakref.finalize(self, self._session.release).atexit = False
        group.start_node_engine()
        group.timeout = timeout  # only now: a first run compiles kernels, which no timeout should count
        self._replay = group.local.replay if group.local else replay.never
        self._exchange = group.local.exchange if group.local else replay.never
        self.rank, self.size = group.rank, group.size
        self.local_rank, self.local_size = group.neighbours.index(group.rank), len(group.neighbours)

    def __repr__(self) -> str:
        return f"<mpicoll.Communicator: rank {self.rank} of {self.size}, by {self.engine}>"

    def __reduce__(self) -> Any:
        raise ArgumentTypeError("a communicator belongs to its process, and cannot be pickled or copied")

    @property
    def engine(self) -> str:
        """How `auto` moves data, and the reason if that is not shared memory."""
        return self._group.engine

    @property
    def gpu_transport(self) -> str | None:
        """How GPU arrays move, and why not by a better way. None until the first collective on them has chosen."""
        return self._group.gpu_transport

    @property
    def timeout(self) -> float | None:
        """Seconds that a wait may last before it raises `CollectiveTimeout`."""
        return self._group.timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self._group.timeout = _as_timeout(seconds)

    def _call(self, describe: Callable[..., Request], x: Any, out: Any, *options: Any) -> Any:
        return replay.call(self._session, self._replay, describe, x, out, *options)

    def allreduce(
        self,
        x: Any,
        op: str | Fold = "sum",
        *,
        dtype: DTypeLike | None = None,
        exact: bool = False,
        weight: float | None = None,
        out: Any = None,
        algorithm: Algorithm = "auto",
    ) -> Any:
        """`np.sum(np.stack(xs), axis=0)`, and likewise for each op.

        With `exact=True` a sum is correctly rounded. With op "mean", `weight` is this rank's, such as its sample count.
        """
        result = self._replay(x, out, "allreduce", algorithm, op, dtype, None, exact, weight)
        if result is NotImplemented:
            return self._call(describe_reduction, x, out, "allreduce", algorithm, op, dtype, None, exact, weight)
        return result

    def reduce(
        self,
        x: Any,
        op: str | Fold = "sum",
        *,
        root: int = 0,
        dtype: DTypeLike | None = None,
        exact: bool = False,
        weight: float | None = None,
        out: Any = None,
        algorithm: Algorithm = "auto",
    ) -> Any:
        """`allreduce`'s result on `root`, and None elsewhere."""
        result = self._replay(x, out, "reduce", algorithm, op, dtype, root, exact, weight)
        if result is NotImplemented:
            return self._call(describe_reduction, x, out, "reduce", algorithm, op, dtype, root, exact, weight)
        return result

    def reduce_scatter(
        self,
        x: Any,
        op: str | Fold = "sum",
        *,
        axis: int = 0,
        dtype: DTypeLike | None = None,
        exact: bool = False,
        weight: float | None = None,
        out: Any = None,
        algorithm: Algorithm = "auto",
    ) -> Any:
        """This rank's part of `allreduce`'s result, cut as `np.array_split` cuts."""
        result = self._replay(x, out, "reduce_scatter", algorithm, op, dtype, axis, exact, weight)
        if result is NotImplemented:
            return self._call(describe_reduction, x, out, "reduce_scatter", algorithm, op, dtype, axis, exact, weight)
        return result

    def scan(
        self,
        x: Any,
        op: str | Fold = "sum",
        *,
        exclusive: bool = False,
        dtype: DTypeLike | None = None,
        exact: bool = False,
        weight: float | None = None,
        out: Any = None,
        algorithm: Algorithm = "auto",
    ) -> Any:
        """The reduction of `xs[:rank + 1]`. If exclusive, of `xs[:rank]`, and None on rank 0."""
        result = self._replay(x, out, "scan", algorithm, op, dtype, exclusive, exact, weight)
        if result is NotImplemented:
            return self._call(describe_reduction, x, out, "scan", algorithm, op, dtype, exclusive, exact, weight)
        return result

    def broadcast(self, x: Any = None, *, root: int = 0, out: Any = None, algorithm: Algorithm = "auto") -> Any:
        """Root's `x`, which may be anything that pickles. The other ranks need pass nothing."""
        result = self._replay(x, out, "broadcast", algorithm, root)
        if result is NotImplemented:
            return self._call(describe_movement, x, out, "broadcast", algorithm, root)
        return result

    def allgather(self, x: Any, *, axis: int = 0, out: Any = None, algorithm: Algorithm = "auto") -> Any:
        """`np.concatenate(xs, axis)`. Lengths along the axis may differ, and a scalar counts as length 1."""
        result = self._replay(x, out, "allgather", algorithm, None, axis)
        if result is NotImplemented:
            return self._call(describe_movement, x, out, "allgather", algorithm, None, axis)
        return result

    def gather(self, x: Any, *, root: int = 0, axis: int = 0, out: Any = None, algorithm: Algorithm = "auto") -> Any:
        """`allgather`'s result on `root`, and None elsewhere."""
        result = self._replay(x, out, "gather", algorithm, root, axis)
        if result is NotImplemented:
            return self._call(describe_movement, x, out, "gather", algorithm, root, axis)
        return result

    def scatter(
        self, x: Any = None, *, root: int = 0, axis: int = 0, out: Any = None, algorithm: Algorithm = "auto"
    ) -> Any:
        """This rank's `np.array_split` part of root's array, or its item of root's list."""
        result = self._replay(x, out, "scatter", algorithm, root, axis)
        if result is NotImplemented:
            return self._call(describe_movement, x, out, "scatter", algorithm, root, axis)
        return result

    def alltoall(self, x: Any, *, out: Any = None, algorithm: Algorithm = "auto") -> Any:
        """Splits an array on axis 0 and concatenates what arrives. A list, of one item for each rank, gives a list."""
        result = self._replay(x, out, "alltoall", algorithm)
        if result is NotImplemented:
            return self._call(describe_movement, x, out, "alltoall", algorithm)
        return result

    def alltoallv(self, x: Any, counts: Sequence[int], *, out: Any = None, algorithm: Algorithm = "auto") -> Any:
        """`alltoall`, where rank r is sent the next `counts[r]` rows of the array."""
        result = self._replay(x, out, "alltoallv", algorithm, None, None, counts)
        if result is NotImplemented:
            return self._call(describe_movement, x, out, "alltoallv", algorithm, None, None, counts)
        return result

    def barrier(self, *, algorithm: Algorithm = "auto") -> None:
        """Return once every rank has called it."""
        if self._replay(None, None, "barrier", algorithm) is NotImplemented:
            self._call(describe_barrier, None, None, "barrier", algorithm)

    def send(self, x: Any, dest: int | None, tag: int = 0) -> None:
        """Send an array, or anything that pickles. `x` may be changed as soon as this returns."""
        self.sendrecv(x, dest, None, tag)

    def recv(self, source: int | None, tag: int = 0, *, out: Any = None) -> Any:
        """The oldest message from `source` with this tag."""
        return self.sendrecv(None, None, source, tag, out=out)

    def sendrecv(self, x: Any, dest: int | None, source: int | None, tag: int = 0, *, out: Any = None) -> Any:
        """Send and receive at once. A `dest` or `source` of None skips that half."""
        result = self._exchange(x, out, "sendrecv", dest, source, tag)
        if result is NotImplemented or result is ...:
            with self._session:
                return send_and_receive(self._group, x, dest, source, tag, out, already_sent=result is ...)
        if type(result) is Unsent:
            with self._session:
                send_and_receive(self._group, x, dest, None, tag, None, already_sent=False)
            return result.received
        return result

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = np.float64) -> np.ndarray:
        """Collective. This rank's own array, which the ranks of its node read without a copy. It outlives `close`."""
        return self._session.perform(describe_empty, shape, dtype)[0]

    def split(self, color: int | None, key: int | None = None) -> Communicator | None:
        """Collective. The ranks that give this color, ordered by key and then by rank. A color of None gets None."""
        group = self._session.perform(describe_split, color, key)[0]
        return None if group is None else self._derive(group, self._group.models)

    def tuned(self, machine: Machine) -> Communicator:
        """Collective. The same ranks, for which `auto` picks what is quickest on `machine`, as it does in all parts."""
        return self._derive(self._session.perform(describe_tuned, machine)[0], (machine,))

    def _derive(self, group: Group, models: tuple[Machine, ...]) -> Communicator:
        part, group.models = object.__new__(Communicator), models
        part._adopt(group, self.timeout)
        return part

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Call `function`, one of this communicator's calls or a prepared step, while the caller goes on.

        Calls run in the order submitted, and blocking calls queue behind them. Leave the arrays alone until the future
        is done. It cannot be cancelled, and an error that nobody reads from it is raised by `close`, or at exit.
        """
        owner = getattr(function, "__self__", self)
        if not callable(function):
            raise ArgumentTypeError(f"submit takes a call, such as comm.allreduce, not {type(function).__name__}")
        if isinstance(owner, Communicator) and owner is not self:
            raise ArgumentValueError("this call belongs to another communicator: use that one's submit")
        return self._session.background.submit(function, args, kwargs)

    def trace(self) -> AbstractContextManager[Trace]:
        """Records this rank's calls inside the block. Only the trace's `save` and `summary` are collective."""
        return Trace(self).recording()

    def mesh(self, /, **sizes: int) -> Mesh:
        """Collective. The ranks as a grid with named axes, in row-major order, for sharded arrays."""
        from mpicoll.sharding.agreement import mesh_on

        return mesh_on(self, sizes)

    def guard(self) -> AbstractContextManager[None]:
        """Collective. An exception that leaves the block on one rank is a `RankError` on the others."""
        self._session.background.wait()
        return guarded(self._group, lambda: self._meet("the end of guard"))

    def _meet(self, name: Any, describe: Callable[..., Request] = describe_barrier) -> Any:
        result = self._replay(None, None, name)
        return self._call(describe, None, None, name) if result is NotImplemented else result

    def close(self) -> None:
        """Collective, unless the communicator is unusable. Communicators split from this one stay open."""
        self._session.background.wait()
        if self._group.is_usable():
            try:
                self._meet("close")
                self._group.close_gpu()
            except Error as error:
                if not self._group.was_broken_elsewhere(error):  # a rank that had heard sooner would just close too
                    raise
        self._release()
        if unread := self._session.background.take_unread():
            raise unread

    def _release(self) -> None:
        self._replay = self._exchange = replay.never
        self._session.release()
        if not (process.forked or MPI.Is_finalized()):
            retire_unused()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None:
            return self.close()
        if isinstance(error, SystemExit) and not error.code:  # the exit will fail the waits that need this rank
            self._session.background.wait()
            return self._release()
        # The others may be anywhere, so tell them instead of waiting for them.
        cause = "".join(traceback.format_exception_only(error)).strip()
        self._group.break_off(RankError(f"rank {self.rank} closed the communicator after {cause}", self.rank))
        if (unread := self._session.background.take_unread()) and not isinstance(unread, RankError):
            error.add_note(f"A submitted call had failed too: {unread}")
        self._release()


def _as_timeout(seconds: Any) -> float | None:
    if seconds is not None and not isinstance(seconds, numbers.Real):
        raise ArgumentTypeError(f"timeout must be a number of seconds or None, not {seconds!r}")
    if seconds is not None and not float(seconds) > 0:
        raise ArgumentValueError(f"timeout must be more than 0 seconds, not {seconds!r}")
    return None if seconds is None else float(seconds)


_world: Communicator | None = None
_world_lock = threading.Lock()


def world(timeout: float | None = None) -> Communicator:
    """All ranks of the job, or just this process under plain `python`. Starts MPI if needed.

    There is one such communicator, until it is closed. Giving a timeout changes its timeout.
    """
    global _world
    with _world_lock:
        if _world is None or (_world._group.closed and not process.forked):
            _world = Communicator(start_mpi().COMM_WORLD, timeout)
        elif timeout is not None:
            _world.timeout = timeout
        return _world
