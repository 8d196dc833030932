"""Keeps the solver's debugging lines, which no option turns off, out of the program's output."""

import ctypes
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_STDOUT = 1
_SOLVERS_LINE = re.compile(rb"Highs\w+::.*\n")
_redirecting = threading.Lock()


@contextmanager
def without_solver_lines() -> Iterator[None]:
    """HiGHS prints from C, so the descriptor is redirected. What other threads print meanwhile is passed on after."""
    with _redirecting, tempfile.TemporaryFile() as caught, open(os.dup(_STDOUT), "wb") as stdout:
        os.dup2(caught.fileno(), _STDOUT)
        try:
            yield
        finally:
            ctypes.CDLL(None).fflush(None)
            os.dup2(stdout.fileno(), _STDOUT)
            caught.seek(0)
            stdout.write(_SOLVERS_LINE.sub(b"", caught.read()))
