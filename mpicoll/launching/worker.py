"""The process that `mpicoll run` starts for each rank. It runs the script as `python` would."""

import os
import runpy
import sys
from collections.abc import Sequence
from types import ModuleType, TracebackType
from urllib.parse import quote, unquote_to_bytes

from mpicoll.failure import process
from mpicoll.gpu.binding import bind_when_cupy_is_imported
from mpicoll.launching.startup import settle_as_rank
from mpicoll.launching.task import current_task

_MODULE = "mpicoll.launching.worker"


def worker_program(python_arguments: Sequence[str]) -> list[str]:
    """The program that stands for `python script.py ...` or `python -m module ...` on a launcher's command line.

    Launchers act on a lone `:`, drop empty arguments and pick out their own options, so each is wrapped.
    """
    return [sys.executable, "-m", _MODULE, *(f"+{quote(os.fsencode(word))}" for word in python_arguments)]


def main() -> None:
    arguments = [os.fsdecode(unquote_to_bytes(word[1:])) for word in sys.argv[1:]]
    if task := current_task():
        settle_as_rank(task)
        bind_when_cupy_is_imported()
    # Whole lines, at once: nothing sits in a buffer while the job waits, and ranks do not split each other's lines.
    sys.stdout.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    try:
        _run(arguments)
    except SystemExit as stop:
        process.note_exit_status(stop.code)
        raise
    except BaseException:
        _hide_own_frames()
        raise


def _run(arguments: list[str]) -> None:
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        return
    sys.argv = arguments
    path = os.path.abspath(arguments[0])
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    if not path.endswith(".py"):
        runpy.run_path(path, run_name="__main__")
        return
    # runpy would change argv[0], and take the script's module away from its threads and exit handlers.
    script = sys.modules["__main__"] = ModuleType("__main__")
    script.__file__ = path
    with open(path, "rb") as source:
        code = compile(source.read(), path, "exec")
    exec(code, vars(script))


def _hide_own_frames() -> None:
    hook = sys.excepthook

    def from_script_down(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        while trace and any(trace.tb_frame.f_globals is ours for ours in (globals(), vars(runpy))):
            trace = trace.tb_next
        hook(kind, error.with_traceback(trace), trace)

    sys.excepthook = from_script_down


if __name__ == "__main__":
    main()
