"""Machine code made at run time, by Numba and by its code generator, llvmlite.

Control flow is written for Numba, and cached on disk as object code, and a rank never imports Numba. Arithmetic
is emitted as explicit vectors, which takes milliseconds for each op and dtype and needs no cache.
"""

import os
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np


@cache
def why_unavailable() -> str | None:
    """Why this process cannot run compiled kernels, or None if it can."""
    if sys.platform != "linux":
        return "compiled kernels need Linux"
    if os.environ.get("NUMBA_DISABLE_JIT", "") not in ("", "0"):
        return "NUMBA_DISABLE_JIT is set"
    try:
        builtin("address")
    except ImportError as error:
        return f"Numba cannot be imported ({error})"
    except Exception as error:  # the build failed, or llvmlite has no LLVM
        return f"Numba does not work ({str(error).strip().partition(os.linesep)[0]})"
    return None


def builtin(name: str, state: np.ndarray | None = None) -> Callable[..., Any]:
    """A function of `entry.py` as a Python built-in, with `state` as its first argument."""
    from mpicoll.native import cpython, jit

    return cpython.make_builtin(name, jit.load_cached("mpicoll.native.entry")[name], state)


@cache
def _address_function() -> Callable[[np.ndarray], int]:
    return (lambda array: array.ctypes.data) if why_unavailable() else builtin("address")


def address_of(array: np.ndarray) -> int:
    return _address_function()(array)
