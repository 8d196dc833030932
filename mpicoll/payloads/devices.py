"""Where an array lives. Nothing here imports CuPy before some rank has passed a GPU array."""

import sys
from importlib import import_module
from typing import Any

import numpy as np

from mpicoll.errors import ArgumentTypeError, ArgumentValueError

CPU, GPU = "cpu", "gpu"


def on_gpu(value: Any) -> bool:
    """Whether it is a CuPy array."""
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def device_of(array: Any) -> str:
    return GPU if on_gpu(array) else CPU


def namespace(array: Any) -> Any:
    """The module that works on this array: `cupy` or `numpy`."""
    return sys.modules["cupy"] if on_gpu(array) else np


def namespace_for(device: str) -> Any:
    """The module that makes arrays on a device, for a rank that is about to receive one."""
    try:
        return np if device == CPU else import_module("cupy")
    except ImportError as error:
        raise ArgumentTypeError(f"a GPU array needs CuPy (the extra mpicoll[cuda12] or [cuda13]): {error}") from None


def require_current_gpu(array: Any) -> Any:
    """The array, if it is where the current stream and any new array are."""
    current = namespace(array).cuda.runtime.getDevice()
    if array.device.id != current:
        raise ArgumentValueError(
            f"the array is on GPU {array.device.id}, but the current GPU is {current}: "
            f"call cupy.cuda.Device({array.device.id}).use() or torch.cuda.set_device({array.device.id}) first"
        )
    return array


def to_host(array: Any) -> Any:
    """A GPU array's values, once the current stream has made them. Anything else is returned as it is."""
    return array.get() if on_gpu(array) else array


def address(array: Any) -> int:
    """Of its first element."""
    return array.data.ptr if on_gpu(array) else array.ctypes.data
