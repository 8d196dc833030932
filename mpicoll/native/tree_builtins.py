"""The functions of `tree_entry.py`, once they are loaded. Until then, and without Numba, callers use NumPy."""

import ctypes
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from mpicoll import native
from mpicoll.native.tree_layout import KNOWN

_NEW_FROM_DESCR = 94  # its place in NumPy's C API

loaded: dict[str, Callable[..., Any]] = {}


def _numpy_function(place: int) -> int:
    pointer_in = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return pointer_in(import_module("numpy._core._multiarray_umath")._ARRAY_API, None)[place]


@cache
def load() -> dict[str, int]:
    """Their addresses. For planners to call, as all ranks do at once: one that compiled alone could time others out."""
    if native.why_unavailable():
        return {}
    from mpicoll.native import cpython, jit

    addresses = jit.load_cached("mpicoll.native.tree_entry")
    known = np.array((*map(id, (np.ndarray, dict, list, tuple, str, int)), _numpy_function(_NEW_FROM_DESCR)), KNOWN)
    loaded.update(
        {name: cpython.make_builtin(name, addresses[name], known) for name in addresses.keys() - {"reduce_leaves"}}
    )
    return addresses
