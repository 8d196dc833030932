"""Arrays, and the functions on them. Each is NumPy's, run when its stream gets to it."""

import operator
from types import SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from cupy._device import Device, MemoryPointer, Pooled, get_current_stream

_KERNEL_TYPES = {np.dtype(code).name for code in "?bhilBHILefdFD"} | {"bfloat16"}


class ndarray(NDArrayOperatorsMixin):
    __array_priority__ = 100

    def __init__(self, shape, dtype=float, memptr=None):
        shape, dtype = tuple(np.atleast_1d(shape).astype(int).tolist()), np.dtype(dtype)
        if dtype.hasobject or not (memptr or dtype.name in _KERNEL_TYPES or dtype.type is np.void):
            raise ValueError(f"Unsupported dtype {dtype}")
        memptr = memptr or MemoryPointer(Pooled(int(np.prod(shape)) * dtype.itemsize), 0)
        self._memory = memptr.mem
        self._cells = np.ndarray(shape, dtype, memptr.mem._cells, memptr.ptr - memptr.mem.ptr)

    def _viewing(self, cells):
        view = object.__new__(ndarray)
        view._memory, view._cells = self._memory, cells
        return view

    @property
    def data(self):
        return MemoryPointer(self._memory, self._cells.ctypes.data - self._memory.ptr)

    @property
    def device(self):
        return Device(self._memory.device_id)

    @property
    def flags(self):
        return SimpleNamespace(c_contiguous=self._cells.flags.c_contiguous, f_contiguous=self._cells.flags.f_contiguous)

    def get(self, out=None):
        get_current_stream().synchronize()
        out = np.empty(self.shape, self.dtype) if out is None else out
        np.copyto(out, self._cells, "no")
        return out

    def set(self, arr):
        if not (isinstance(arr, np.ndarray) and (arr.shape, arr.dtype) == (self.shape, self.dtype)):
            raise TypeError("set takes a NumPy array of the same shape and dtype")
        if not (self.flags.c_contiguous or self.flags.f_contiguous):
            raise RuntimeError("Cannot set to non-contiguous array")
        values = arr.copy()
        get_current_stream()._enqueue(lambda: np.copyto(self._cells, values))

    def copy(self, order="C"):
        return _later(np.ndarray.copy, self, order)

    def astype(self, dtype, order="K", copy=True):
        return self if not copy and self.dtype == dtype else _later(np.ndarray.astype, self, dtype, order)

    def reshape(self, *shape):
        cells = self._cells.reshape(*shape)
        in_place = not self.size or np.may_share_memory(cells, self._cells)
        return self._viewing(cells) if in_place else self.copy().reshape(*shape)

    def ravel(self):
        return (self if self.flags.c_contiguous else self.copy()).reshape(-1)

    def fill(self, value):
        self[...] = value

    def __getitem__(self, index):
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, (ndarray, np.ndarray, list)) for part in parts):
            return _now(operator.getitem, self, _each(_uploaded, parts))
        return self._viewing(self._cells[parts if any(part is ... for part in parts) else (*parts, ...)])

    def __setitem__(self, index, value):
        if isinstance(value, np.ndarray) and value.ndim:
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        _write(operator.setitem, self, _each(_uploaded, index), value[()] if isinstance(value, np.ndarray) else value)

    def __len__(self):
        return len(self._cells)

    def __iter__(self):
        return (self[row] for row in range(len(self)))

    def __repr__(self):
        return repr(self.get())

    def __reduce__(self):
        return array, (self.get(),)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return getattr(UFUNCS[ufunc.__name__], method)(*inputs, **options)

    def __array_function__(self, function, types, arguments, options):
        if function.__name__ not in FUNCTIONS or not all(issubclass(kind, ndarray) for kind in types):
            return NotImplemented
        return FUNCTIONS[function.__name__](*arguments, **options)

    def __dlpack_device__(self):
        return 2, self._memory.device_id

    def __dlpack__(self, *, stream=None, **options):
        return self, get_current_stream().record()


def _each(convert, value):
    if isinstance(value, (list, tuple)):
        return type(value)(_each(convert, item) for item in value)
    if isinstance(value, dict):
        return {name: _each(convert, item) for name, item in value.items()}
    return convert(value)


def _uploaded(index):
    return asarray(index) if isinstance(index, np.ndarray) else index


def _cells_of(value):
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if not isinstance(value, ndarray):
        return value
    if value.device != Device():
        raise ValueError(f"The array is on device {value.device.id}, but the current device is {Device().id}")
    if value.dtype.name not in _KERNEL_TYPES or not value.dtype.isnative:
        raise TypeError(f"Unsupported dtype {value.dtype}")
    return value._cells


def _like(sample):
    """Uninitialized, with the sample's order."""
    if not isinstance(sample, (np.ndarray, np.generic)):
        return sample
    fortran = sample.flags.f_contiguous and not sample.flags.c_contiguous
    return ndarray(sample.shape[::-1], sample.dtype).T if fortran else ndarray(sample.shape, sample.dtype)


def _rehearse(function, arguments, options):
    """The call on zeros, which raises what it would raise and shows the result's shape."""
    blank = _each(lambda cells: np.zeros_like(cells) if isinstance(cells, np.ndarray) else cells, (arguments, options))
    with np.errstate(all="ignore"):
        return function(*blank[0], **blank[1])


def _write(function, *arguments, **options):
    arguments, options = _each(_cells_of, (arguments, options))
    get_current_stream()._enqueue(lambda: function(*arguments, **options))


def _later(function, *arguments, out=None, **options):
    arguments, options = _each(_cells_of, (arguments, options))
    out = out[0] if isinstance(out, tuple) else out
    result = _like(_rehearse(function, arguments, options)) if out is None else out
    get_current_stream()._enqueue(lambda: np.copyto(result._cells, function(*arguments, **options)))
    return result


def _now(function, *arguments, **options):
    """For a result whose shape depends on values, where CuPy waits for the stream too."""
    arguments, options = _each(_cells_of, (arguments, options))
    get_current_stream().synchronize()
    result = function(*arguments, **options)
    return _each(lambda value: array(value) if isinstance(value, (np.ndarray, np.generic)) else value, result)


def _view(function, base, *arguments, **options):
    return _each(base._viewing, function(base._cells, *arguments, **options))


def array(obj, dtype=None, copy=True, order="K"):
    if isinstance(obj, ndarray):
        ready = (dtype is None or obj.dtype == dtype) and (order != "C" or obj.flags.c_contiguous)
        return obj if ready and not copy else obj.astype(obj.dtype if dtype is None else dtype, order)
    values = np.array(obj, dtype, order=order)
    result = _like(values.astype(values.dtype.newbyteorder("=")))
    _cells_of(result)
    result.set(values.astype(result.dtype))
    return result


def asarray(a, dtype=None, order=None):
    return array(a, dtype, False, order or "K")


def from_dlpack(array):
    assert array.__dlpack_device__()[0] == 2, "not a CUDA array"
    shared, made = array.__dlpack__(stream=get_current_stream().ptr or 1)
    get_current_stream().wait_event(made)
    return shared._viewing(shared._cells)


class _Ufunc:
    def __init__(self, ufunc):
        self._ufunc = ufunc

    def __call__(self, *inputs, **options):
        return _later(self._ufunc, *inputs, **options)

    def at(self, a, indices, b):
        if a.dtype.char not in "ilILefd":
            raise TypeError(f"cupy.add.at does not support {a.dtype}")
        _write(self._ufunc.at, a, indices, b)


def _through(way, function):
    return lambda *arguments, **options: way(function, *arguments, **options)


UFUNCS = {
    name: _Ufunc(getattr(np, name))
    for name in """add subtract multiply divide floor_divide remainder power negative absolute square sqrt minimum
    maximum logical_and logical_or logical_not bitwise_and bitwise_or bitwise_xor invert left_shift right_shift equal
    not_equal less less_equal greater greater_equal isnan isfinite matmul positive conjugate sign exp log tanh
    fmod""".split()  # noqa: SIM905
}
FUNCTIONS = {
    "array": array,
    "asarray": asarray,
    "from_dlpack": from_dlpack,
    "empty": lambda shape, dtype=float: ndarray(shape, dtype),
    "empty_like": lambda a, dtype=None: ndarray(a.shape, a.dtype if dtype is None else dtype),
    "asnumpy": lambda a: a.get() if isinstance(a, ndarray) else np.asarray(a),
    "ascontiguousarray": lambda a, dtype=None: asarray(a, dtype, "C"),
    "copyto": _through(_write, np.copyto),
}
for _way, _names in {
    _view: "moveaxis transpose swapaxes array_split split broadcast_to expand_dims squeeze atleast_1d",
    _later: """zeros ones full arange zeros_like ones_like concatenate stack where take argsort sort cumsum diff
    searchsorted sum prod min max any all mean array_equal argmin argmax clip copy cumprod einsum imag isclose
    nan_to_num real round tile""",
    _now: "unique flatnonzero nonzero repeat",
}.items():
    FUNCTIONS |= {name: _through(_way, getattr(np, name)) for name in _names.split()}

for _name in ("shape", "dtype", "strides", "size", "ndim", "itemsize", "nbytes"):
    setattr(ndarray, _name, property(operator.attrgetter(f"_cells.{_name}")))
ndarray.T = property(_through(_view, np.transpose))
for _name in ("view", "transpose", "swapaxes", "squeeze"):
    setattr(ndarray, _name, _through(_view, getattr(np.ndarray, _name)))
for _name in (
    "sum",
    "prod",
    "min",
    "max",
    "any",
    "all",
    "mean",
    "cumsum",
    "argsort",
    "take",
    "argmin",
    "argmax",
    "repeat",
    "nonzero",
):
    setattr(ndarray, _name, FUNCTIONS[_name])
for _name in ("item", "tolist", "__bool__", "__int__", "__float__", "__complex__"):
    setattr(ndarray, _name, lambda self, name=_name: getattr(self.get(), name)())
