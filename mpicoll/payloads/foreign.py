"""Other libraries' arrays, seen without a copy as NumPy's or, on a GPU, as CuPy's.

Only a rank that is sent one imports its library.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache, partial
from importlib import import_module
from typing import Any

import numpy as np

from mpicoll.errors import ArgumentTypeError
from mpicoll.payloads.devices import GPU, namespace_for, on_gpu

_IN_MAIN_MEMORY = (1, 3)  # DLPack's plain and pinned host memory
_ON_GPU = (2, 13)  # and its CUDA and managed memory
_borrowers: set[int] = set()  # the threads whose calls are working on another library's GPU array


@lru_cache(maxsize=256)
def _library_of_type(kind: type) -> str | None:
    if issubclass(kind, np.ndarray) or not (hasattr(kind, "__dlpack__") and hasattr(kind, "__dlpack_device__")):
        return None
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        return "torch"
    return kind.__module__.partition(".")[0]


def library_of(value: Any) -> str | None:
    """The module that makes arrays of this kind, if it is another library's array, in main memory or on a GPU."""
    library = _library_of_type(type(value))  # type: ignore[arg-type]
    if library == "torch":
        return library if value.is_cpu or value.is_cuda else None
    if library is None or on_gpu(value) or value.__dlpack_device__()[0] not in _IN_MAIN_MEMORY + _ON_GPU:
        return None
    return value.__array_namespace__().__name__ if hasattr(value, "__array_namespace__") else library


def to_numpy(value: Any, library: str, written: bool = False) -> np.ndarray:
    """A view of its memory. If it is to be `written`, nothing less will do."""
    try:
        if value.is_cuda if library == "torch" else value.__dlpack_device__()[0] in _ON_GPU:
            return _to_cupy(value, library, written)
        if library == "torch":
            return _from_torch(value, written)
        try:
            return np.from_dlpack(value)
        except (RuntimeError, BufferError):  # NumPy's DLPack has no bfloat16
            if not hasattr(value, "__array__"):
                raise
            return np.asarray(value, copy=False)
    except (RuntimeError, BufferError, TypeError, ValueError, AttributeError) as error:
        raise ArgumentTypeError(
            f"this {type(value).__name__} cannot be viewed as a NumPy or CuPy array: {error}"
        ) from None


def _to_cupy(value: Any, library: str, written: bool) -> Any:
    """DLPack makes CuPy's current stream wait for the work that the library has begun."""
    if library == "torch":
        if written and (value.is_conj() or value.is_neg()):
            raise ValueError("it is a lazy conjugate or negation")
        value = value.detach().resolve_conj().resolve_neg()
    array = namespace_for(GPU).from_dlpack(value)
    _borrowers.add(threading.get_ident())
    return array


def hand_back() -> None:
    """Ends a call. Nothing makes another library's stream wait for our last writes to its arrays, so the host does."""
    if _borrowers and threading.get_ident() in _borrowers:
        _borrowers.remove(threading.get_ident())
        namespace_for(GPU).cuda.get_current_stream().synchronize()


def _from_torch(tensor: Any, written: bool) -> np.ndarray:
    narrow = _narrow_dtypes()[0].get(tensor.dtype)
    if narrow is not None:
        return (tensor if written else tensor.resolve_neg()).view(narrow[0]).numpy().view(narrow[1])
    # `force` detaches, and also copies a lazy conjugate, into which nothing could then be written.
    return tensor.detach().numpy() if written else tensor.numpy(force=True)


@cache
def _narrow_dtypes() -> tuple[dict[Any, tuple[Any, np.dtype]], dict[np.dtype, tuple[np.dtype, Any]]]:
    """PyTorch's floats that NumPy has only through `ml_dtypes`, each with the integer type that carries it across."""
    import ml_dtypes

    torch = import_module("torch")
    names = [name for name in dir(ml_dtypes) if name.startswith(("bfloat16", "float8")) and hasattr(torch, name)]
    rows = [(getattr(torch, name), np.dtype(getattr(ml_dtypes, name))) for name in names]
    return (
        {theirs: (getattr(torch, f"int{8 * ours.itemsize}"), ours) for theirs, ours in rows},
        {ours: (np.dtype(f"i{ours.itemsize}"), theirs) for theirs, ours in rows},
    )


@cache
def maker(library: str) -> Callable[[np.ndarray], Any] | None:
    """What turns a NumPy array into the library's. None if the library offers no way."""
    try:
        module = import_module(library)
    except ImportError as error:
        raise ArgumentTypeError(f"what arrives is an array of {library}, which cannot be imported: {error}") from None
    if library != "torch":
        if not hasattr(module, "from_dlpack"):
            return None
        return lambda array: module.from_dlpack(array) if array.dtype.isbuiltin == 1 else module.asarray(array)
    from_numpy, narrow_dtypes = module.from_numpy, _narrow_dtypes()[1]

    def to_torch(array: np.ndarray) -> Any:
        narrow = narrow_dtypes.get(array.dtype)
        return from_numpy(array) if narrow is None else from_numpy(array.view(narrow[0])).view(narrow[1])

    return to_torch


def from_numpy(array: Any, library: str | None) -> Any:
    """The array as the library's. Anything else, and any array without a library, is returned as it is."""
    if library and on_gpu(array) and maker(library):
        return import_module(library).from_dlpack(array)
    make = maker(library) if library and type(array) is np.ndarray else None
    return make(array) if make else array


def unwrap(value: Any, written: bool = False) -> tuple[Any, str | None]:
    """A NumPy view of another library's array, and the library. Anything else comes back as it is, with None."""
    library = library_of(value)
    return to_numpy(value, library, written) if library else value, library


def numpy_dtype(dtype: Any) -> Any:
    """PyTorch's dtype as NumPy's. Anything else is returned as it is."""
    torch = sys.modules.get("torch")
    return (
        to_numpy(torch.empty(0, dtype=dtype, device="cpu"), "torch").dtype
        if torch and isinstance(dtype, torch.dtype)
        else dtype
    )


def view_tensors(values: list[Any]) -> list[np.ndarray] | None:
    """Views of them all, in a third of the time, if they are all PyTorch tensors that can be written."""
    if (torch := sys.modules.get("torch")) is None or not all(
        issubclass(kind, torch.Tensor) for kind in set(map(type, values))
    ):
        return None
    for view in (torch.Tensor.numpy, partial(_from_torch, written=True)):
        with suppress(TypeError, RuntimeError):
            return list(map(view, values))
    return None


def unwrap_to_send(value: Any) -> tuple[Any, str | None]:
    """As `unwrap`, but leaves alone an array that only its own pickle would bring back as it was."""
    try:
        array, library = unwrap(value)
    except ArgumentTypeError:
        return value, None
    pickles_itself = type(value).__reduce__ is not object.__reduce__
    return (value, None) if library and pickles_itself and not maker(library) else (array, library)


class OnOwnArrays:
    """A user's function op, which is given arrays of the kind that the user passed."""

    def __init__(self, function: Callable[[Any, Any], Any], library: str) -> None:
        self.function, self._library = function, library

    def __call__(self, left: np.ndarray, right: np.ndarray) -> Any:
        return unwrap(self.function(from_numpy(left, self._library), from_numpy(right, self._library)))[0]
