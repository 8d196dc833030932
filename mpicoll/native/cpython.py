"""Turns machine code into a Python built-in function, which costs a tenth of a ctypes or Numba call."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

_METH_FASTCALL = 0x80


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


@cache
def _definition(name: str, address: int) -> _MethodDefinition:
    definition = _MethodDefinition(name.encode(), address, _METH_FASTCALL, None)
    # CPython reads the definition when it frees a function, which may be after this module is gone.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))
    return definition


def make_builtin(name: str, address: int, state: object) -> Callable[..., Any]:
    """Wrap `PyObject *f(PyObject *state, PyObject **args, Py_ssize_t count)`."""
    return _new_function(ctypes.addressof(_definition(name, address)), state, None)
