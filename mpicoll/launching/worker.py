"""The process that `mpicoll run` starts for each rank. It runs the script as `python` would."""

import os
import runpy
import sys
from collections.abc import Sequence
from importlib import import_module
from urllib.parse import quote, unquote_to_bytes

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
    # Output goes to a pipe, where it would sit in a buffer while the job waits, or be lost when the job is ended.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    try:
        _run(arguments)
    except SystemExit as stop:
        if "mpicoll.failure.process" in sys.modules:
            import_module("mpicoll.failure.process").note_exit_status(stop.code)
        raise


def _run(arguments: list[str]) -> None:
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        if not sys.flags.safe_path:
            sys.path[0] = os.path.dirname(os.path.realpath(arguments[0]))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    main()
