"""`comm.submit`: a thread that makes one communicator's calls, in order, while the caller goes on."""

import contextvars
import copy
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from queue import SimpleQueue
from time import monotonic
from typing import Any

from mpicoll.errors import Error, RankError
from mpicoll.failure import guard, process
from mpicoll.failure.location import calling_from, locate
from mpicoll.transport.group import Group
from mpicoll.transport.mpi import MPI

_SECONDS_BETWEEN_CHECKS = 0.05
_PER_THREAD_STREAM = 2  # cudaStreamPerThread
_busy: set["Background"] = set()
_unread: dict["Future", BaseException] = {}  # oldest first; kept here, since exit must raise what is left


class Future(futures.Future):
    """It cannot be cancelled, since the other ranks count on the call."""

    def __init__(self, background: "Background") -> None:
        super().__init__()
        self.background = background
        self.set_running_or_notify_cancel()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.done():
            self.background.check_may_wait()
            _wait(lambda seconds: futures.wait([self], seconds).done, timeout)
        error = super().exception(0)
        _unread.pop(self, None)
        return error

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()


def _wait(done_within: Callable[[float], object], timeout: float | None = None) -> None:
    """Like every wait, this one ends when a guard around it fails."""
    deadline = monotonic() + (float("inf") if timeout is None else timeout)
    while not done_within(min(_SECONDS_BETWEEN_CHECKS, deadline - monotonic())) and monotonic() < deadline:
        guard.raise_if_guard_failed(None)


@contextmanager
def _moved_to(device: Any, stream: Any) -> Iterator[None]:
    """The thread stays on the device. Going back to GPU 0, as `with device` does, would start a context there."""
    if type(device)() != device:
        device.use()
    with stream:
        yield


def _cuda_state() -> list[AbstractContextManager[Any]]:
    """The caller's current device and stream, which belong to its thread."""
    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    state: list[AbstractContextManager[Any]] = []
    if cupy:
        try:
            device, stream = cupy.cuda.Device(), cupy.cuda.get_current_stream()
        except RuntimeError:  # CuPy is imported, but there is no GPU
            return []
        if stream.ptr == _PER_THREAD_STREAM:
            raise Error("submit cannot hand CUDA's per-thread default stream to another thread: use a cupy.cuda.Stream")
        state.append(_moved_to(device, stream))
    if torch and torch.cuda.is_initialized():
        state += [torch.cuda.device(torch.cuda.current_device()), torch.cuda.stream(torch.cuda.current_stream())]
    return state


class Background:
    def __init__(self, group: Group, threads_allowed: bool) -> None:
        self.group, self._threads_allowed = group, threads_allowed
        self.pending = 0
        self._changed = threading.Condition()
        self._queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def submit(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Future:
        if self.group.closed:
            self.group.check_unbroken()
        _hook_into_process()
        future, started = Future(self), threading.Event()
        if args and isinstance(args[0], list | dict) and hasattr(function, "__self__"):
            args = copy.copy(args[0]), *args[1:]  # so that the caller may refill its bucket
        call = partial(function, *args, **kwargs)
        surroundings = [calling_from(locate().place), *_cuda_state()]
        work = partial(contextvars.copy_context().run, partial(self._run, future, [call], surroundings, started))
        with self._changed:
            if self._thread is None and self._threads_allowed:
                thread = threading.Thread(target=self._serve, name="mpicoll-submit", daemon=True)
                thread.start()
                self._thread = thread
            self.pending += 1
            is_next = self.pending == 1
            _busy.add(self)
            self.group.hold_replays(1)
            if self._thread:
                self._queue.put(work)
        if not self._thread:
            work()
        elif is_next:
            started.wait()  # hands over the GIL, for which the thread might otherwise wait 5 ms
        return future

    def _serve(self) -> None:
        while work := self._queue.get():
            work()
            del work

    def _run(self, future: Future, call: list[Callable[[], Any]], surroundings: list[Any], started: Any) -> None:
        """The call comes in a list so that its arguments can be let go of before anybody hears that it is done."""
        try:
            started.set()
            with ExitStack() as stack:
                for manager in surroundings:
                    stack.enter_context(manager)
                result = call.pop()()
        except BaseException as error:
            _unread[future] = error
            future.set_exception(error)
        else:
            future.set_result(result)
        finally:
            with self._changed:
                self.group.hold_replays(-1)
                self.pending -= 1
                if not self.pending:
                    _busy.discard(self)
                    self._changed.notify_all()

    def check_may_wait(self) -> None:
        if process.forked:
            raise Error("this process was forked from a rank, and only the rank itself can wait for its calls")
        if self._thread is threading.current_thread():
            raise Error("a submitted call, or a future's callback, cannot wait for a call that is queued behind it")

    def _is_idle_within(self, seconds: float | None) -> bool:
        if not self.pending or self._thread in (None, threading.current_thread()) or process.forked:
            return True
        with self._changed:
            return self._changed.wait_for(lambda: not self.pending, seconds)

    def wait(self) -> None:
        """Return once all that was submitted is done. The thread itself is at the head of the queue already."""
        _wait(self._is_idle_within)

    def take_unread(self, kind: type[BaseException] = BaseException) -> BaseException | None:
        """Wait for all calls. Returns the first error that nobody has read, and counts all such errors as read."""
        self._is_idle_within(None)
        mine = [one for one, error in list(_unread.items()) if one.background is self and isinstance(error, kind)]
        errors = [] if process.forked else [_unread.pop(future) for future in mine]
        if not errors:
            return None
        more = f", nor {len(errors) - 1} more after it" if len(errors) > 1 else ""
        errors[0].add_note(f"This is from a submitted call. Nobody read its future{more}.")
        return errors[0]

    def stop(self) -> None:
        self._queue.put(None)


def _with_work() -> set[Background]:
    return _busy | {future.background for future in list(_unread)}


def _settle(groups: list[Group]) -> None:
    """A guard has failed, which interrupts the calls on these groups. It reports that itself."""
    for background in _with_work():
        if background.group in groups:
            background.take_unread(RankError)


def _finish() -> None:
    """The process is ending, so see its calls through, unless it is ending in failure anyway."""
    failing = process.is_failing()
    for background in list(_busy) if failing else ():
        rank, status = background.group.rank, process.exit_status
        background.group.break_off(RankError(f"rank {rank} exited with submitted calls unfinished", rank, status))
    errors = [error for background in _with_work() if (error := background.take_unread())]
    if errors and not failing:
        process.fail_at_exit(errors[0])


@cache
def _hook_into_process() -> None:
    guard.before_reset.append(_settle)
    process.at_exit.insert(0, _finish)
    # MPI_Finalize deletes the latest attribute first, so this comes before the fabrics are retired.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda comm, key, value: _finish()), None)
