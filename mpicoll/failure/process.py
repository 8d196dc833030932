"""The ends of a rank's process: an uncaught exception, an exit, a fork. The hooks do nothing on a lone process."""

import atexit
import gc
import io
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import FrameType, TracebackType
from typing import Any, NoReturn

from mpicoll.errors import RankError
from mpicoll.launching.task import current_task, is_surely_a_rank

_SECONDS_FOR_OUTPUT = 0.25  # for the launcher to pass on what was printed, and for waiting ranks to flush theirs
_SECONDS_FOR_OTHERS = 1  # often every rank is failing alike, and each should get to say so

at_exit: list[Callable[[], None]] = []  # run while MPI still works, and never in a forked child
at_fork: list[Callable[[], None]] = []  # run in a forked child
this_thread = threading.local()  # `.communicates` is set once a thread has made a call
forked = False
exit_status: int | None = None


def note_exit_status(code: object) -> None:
    """Record the argument of the `SystemExit` that is ending this process, which Python shows to no exit handler."""
    global exit_status
    exit_status = 0 if code is None else code if isinstance(code, int) else 1


class _ExitWitness:
    """Lives as long as a `SystemExit`'s traceback. If no Python code is running when it dies, nobody caught that."""

    def __init__(self, code: object) -> None:
        self.code = code

    def __del__(self, frame: Callable[[], FrameType] = sys._getframe) -> None:
        if frame().f_back is None and threading.current_thread() is threading.main_thread():
            note_exit_status(self.code)


@cache
def watch_exit_status() -> None:
    plain_exit = sys.exit

    def exit(code: Any = None, /) -> NoReturn:
        _witness = _ExitWitness(code)
        plain_exit(code)

    sys.exit = exit


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()


def say(text: str) -> None:
    """Write to standard error in one piece, so that ranks' lines do not mingle."""
    with suppress(AttributeError, OSError, ValueError):
        sys.stderr.write(f"mpicoll: {text}\n")
    flush_output()


def _running_mpi() -> Any:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else None


def _job() -> Any:
    """The world, if this process is one of several ranks."""
    mpi = None if forked else _running_mpi()
    return mpi.COMM_WORLD if mpi and mpi.COMM_WORLD.size > 1 else None


def _flush_files() -> None:
    """Do what the interpreter's shutdown, which is about to be skipped, would do for open files."""
    for candidate in gc.get_objects():
        if issubclass(type(candidate), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with suppress(Exception):
                candidate.flush()


def _end_job(error: BaseException | None) -> NoReturn:
    status = 130 if isinstance(error, KeyboardInterrupt) else 1
    if isinstance(error, RankError) and error.exit_status:
        status = error.exit_status % 256 or 1
    try:
        from mpicoll.launching.segments import unlink_segments_of

        _flush_files()
        time.sleep(_SECONDS_FOR_OUTPUT)
        unlink_segments_of([os.getpid()])
    finally:
        _job().Abort(status)
        os._exit(status)


def _report(error: BaseException | None, where: str = "") -> None:
    import traceback

    text = "".join(traceback.format_exception(error)).rstrip()
    say(f"uncaught exception on rank {_job().rank} of {_job().size}{where}, so the job is ending\n{text}")


def is_failing() -> bool:
    return bool(exit_status or _uncaught_exception())


def fail_at_exit(error: BaseException) -> NoReturn:
    """Raise an error from an exit handler, where Python would only print it and report success."""
    if _job():
        _report(error)
        _end_job(error)
    sys.__excepthook__(type(error), error, error.__traceback__)
    _flush_files()
    os._exit(1)


def _before_exit() -> None:
    if forked:
        if _running_mpi():  # mpi4py would now finalize MPI on the parent's behalf
            _flush_files()
            os._exit(1 if _uncaught_exception() else exit_status or 0)
    elif _job() and (error := _uncaught_exception()):  # another hook replaced ours, and has printed it
        say(f"uncaught exception on rank {_job().rank} of {_job().size}, so the job is ending")
        _end_job(error)
    elif _job() and not at_exit and (exit_status or 0) % 256:  # with no communicator yet, no rank can be told
        say(f"rank {_job().rank} of {_job().size} exited with status {exit_status}, so the job is ending")
        time.sleep(_SECONDS_FOR_OTHERS)
        _end_job(RankError("", _job().rank, exit_status))
    elif _running_mpi():
        for callback in at_exit:
            callback()


def _uncaught_exception() -> BaseException | None:
    trace = getattr(sys, "last_traceback", None)
    # pytest and interactive sessions set these too, for exceptions that they went on from.
    reached_the_top = trace is not None and trace.tb_frame.f_back is None and not hasattr(sys, "ps1")
    return sys.last_value if reached_the_top else None


def _after_fork() -> None:
    global forked
    if not _running_mpi():
        return
    forked = True
    watch_exit_status()
    for callback in at_fork:
        callback()


def watch_hard_exits() -> None:
    """After `os._exit(0)` on one rank, MPICH's launcher would kill the others without a word, and report success."""
    hard_exit = os._exit

    def exit_in_order(status: int) -> NoReturn:
        os._exit = hard_exit
        try:
            if _job() and status:
                say(f"rank {_job().rank} exited with status {status}")
                _end_job(RankError("", _job().rank, status))  # alone on its host, it would leave the others waiting
            elif _job():
                note_exit_status(status)
                _before_exit()
        finally:
            hard_exit(status)

    os._exit = exit_in_order


def leave_early() -> None:
    from mpicoll.launching.early_exit import leave_before_mpi

    if is_surely_a_rank():
        leave_before_mpi((exit_status or 0) % 256)


def install_hooks() -> None:
    earlier_hook, earlier_thread_hook = sys.excepthook, threading.excepthook

    def on_exception(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not _job():
            from mpicoll.launching.early_exit import leave_before_mpi

            atexit.unregister(leave_early)
            earlier_hook(kind, error, trace)
            return leave_before_mpi(1)
        try:
            _report(error)
            if earlier_hook is not sys.__excepthook__:
                earlier_hook(kind, error, trace)
        finally:
            _end_job(error)

    def on_thread_exception(event: threading.ExceptHookArgs) -> None:
        if _job() and hasattr(this_thread, "communicates") and event.exc_type is not SystemExit:
            _report(event.exc_value, f", in thread {threading.current_thread().name}")
            _end_job(event.exc_value)
        earlier_thread_hook(event)

    sys.excepthook, threading.excepthook = on_exception, on_thread_exception
    atexit.register(_before_exit)
    if (task := current_task()) and task.size > 1:
        watch_exit_status()
        atexit.register(leave_early)
    os.register_at_fork(after_in_child=_after_fork)
