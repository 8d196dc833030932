"""NumPy's interface, shared by sharded arrays, traced arrays and arrays whose gradient is being taken.

A view remembers how it was made from its base, and all views of one array share a clock that each write advances. A
view that is behind the clock is made again before it is read, and a write to a view that has its own memory is carried
back to the base. So views behave as NumPy's do even where making them moved data between ranks.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import numpy as np

from mpicoll.errors import ArgumentTypeError, ArgumentValueError
from mpicoll.sharding.layout import Shape
from mpicoll.sharding.ops import elementwise, indexing, reductions, shapes
from mpicoll.sharding.rule import FUNCTIONS, Operand, Overwrite, Rule
from mpicoll.sharding.strides import like, viewed

levels = itertools.count(1)


class Clock:
    """Counts the writes to an array and its views."""

    time = 0
    snapshots: MutableMapping[int, Any] | None = None  # arrays that must copy their piece before the next write


def _method(function: Any) -> Callable[..., Any]:
    return FUNCTIONS[function]


def _ruleless(name: str) -> Callable[..., Any]:
    def method(self: ArrayBase, *arguments: Any, **options: Any) -> Any:
        raise elementwise.no_rule(f"ndarray.{name}")

    return method


def _operators(ufunc: np.ufunc) -> tuple[Callable[..., Any], ...]:
    """An operator, its reflected form and its in-place form."""
    call = FUNCTIONS.get(ufunc) or elementwise.rule_for(ufunc)

    def forward(self: ArrayBase, other: Any) -> Any:
        return NotImplemented if _opts_out(other) else call(self, other)

    def reflected(self: ArrayBase, other: Any) -> Any:
        return call(other, self)

    def in_place(self: ArrayBase, other: Any) -> Any:
        if not (self._spec.ndim or self._is_array):  # NumPy would have a scalar here, and those never change
            return call(self, other)
        return elementwise.call_ufunc(ufunc, self, other, out=(self,))

    return forward, reflected, in_place


def _opts_out(other: Any) -> bool:
    return getattr(other, "__array_ufunc__", True) is None


def _equality(ufunc: np.ufunc, otherwise: bool) -> Callable[..., Any]:
    rule = elementwise.rule_for(ufunc)

    def compare(self: ArrayBase, other: Any) -> Any:
        if other is None or (isinstance(other, str) and self.dtype.kind not in "SUT"):
            return np.full_like(self, otherwise, bool)  # type: ignore[call-overload]
        return NotImplemented if _opts_out(other) else rule(self, other)

    return compare


class ArrayBase(Operand):
    __array_priority__ = 1000
    _origin: tuple[Any, Rule] | None = None
    _clock: Clock | None = None
    _seen = 0
    _writable = True
    _shares_memory = False  # with its base

    def _become(self, other: Any) -> None:
        """Take on another array's value."""
        raise NotImplementedError

    def _overwrite(self, rule: Overwrite, operands: Sequence[Any]) -> None:
        self._become(rule(self, *operands))

    def _view(self, rule: Rule) -> Any:
        view = rule(self)
        if self._clock is None:
            self._clock = Clock()
        view._origin, view._clock, view._seen, view._writable = (
            (self, rule),
            self._clock,
            self._clock.time,
            self._writable,
        )
        view._is_array = True
        if rule.strided:
            view._strides, view._permuted = viewed(rule, self._spec.shape, self._strides)
        return view

    def _selected(self, mask: Any) -> Any:
        """`self[mask]`, for a mask over the leading dimensions."""
        return self[indexing.true_places(mask)]

    def _refresh(self) -> None:
        stale, array = [], self
        while array._origin is not None and array._seen != array._clock.time:  # type: ignore[union-attr]
            stale.append(array)
            array = array._origin[0]
        for view in reversed(stale):
            base, rule = view._origin  # type: ignore[misc]
            view._become(rule(base))
            view._seen = view._clock.time  # type: ignore[union-attr]

    def _mutate(self, rule: Overwrite, *operands: Any) -> None:
        if not self._writable:
            raise ArgumentValueError("assignment destination is read-only")
        if any(isinstance(operand, Operand) and operand._level > self._level for operand in operands):
            raise ArgumentTypeError(
                "a traced value cannot be written into an array from outside the trace: "
                "make that array with np.zeros_like of a traced one"
            )
        self._refresh()
        self._overwrite(rule, operands)
        self._written()

    def _written(self) -> None:
        chain = [self]
        while chain[-1]._origin is not None and chain[-1]._shares_memory:
            chain.append(chain[-1]._origin[0])
        if chain[-1]._origin is not None:
            base, rule = chain[-1]._origin
            rule.write_back(base, chain[-1])
        elif self._clock is not None:
            self._clock.time += 1
        if self._clock is not None:
            for view in chain:
                view._seen = self._clock.time

    @property
    def shape(self) -> Shape:
        return self._spec.shape

    @property
    def dtype(self) -> np.dtype:
        return self._spec.dtype

    @property
    def ndim(self) -> int:
        return self._spec.ndim

    @property
    def size(self) -> int:
        return self._spec.size

    @property
    def itemsize(self) -> int:
        return self._spec.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self._spec.nbytes

    def __len__(self) -> int:
        if not self.ndim:
            raise ArgumentTypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        advice = "for the whole of it" if self.ndim else "or float() for its value"
        raise ArgumentTypeError(f"{self!r} does not become a NumPy array by itself: call gather() {advice}")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__":
            return elementwise.call_ufunc(ufunc, *inputs, **options)
        if method not in FUNCTIONS:
            raise elementwise.no_rule(f"{ufunc.__name__}.{method}")
        return FUNCTIONS[method](ufunc, *inputs, **options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function not in FUNCTIONS:
            raise elementwise.no_rule(f"{function.__module__}.{function.__name__}")
        return FUNCTIONS[function](*arguments, **options)

    __mpicoll_reduce_axis__ = reductions.reduce_any
    __getitem__, __setitem__ = indexing.getitem, indexing.setitem
    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    _power, __rpow__, __ipow__ = _operators(np.power)
    __lt__, __le__, __gt__, __ge__ = (_operators(f)[0] for f in (np.less, np.less_equal, np.greater, np.greater_equal))
    __eq__, __ne__ = _equality(np.equal, False), _equality(np.not_equal, True)
    __hash__ = None  # type: ignore[assignment]

    def __pow__(self, exponent: Any) -> Any:
        # NumPy's operator takes these short cuts, and they can round differently from `np.power`.
        if type(exponent) is int and exponent == 2:
            return np.square(self)
        if type(exponent) is float and exponent == 0.5 and self.dtype.kind in "fc":
            return np.sqrt(self)
        return self._power(exponent)

    def __divmod__(self, other: Any) -> Any:
        return np.divmod(self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return np.divmod(other, self)

    def __neg__(self) -> Any:
        return np.negative(self)

    def __pos__(self) -> Any:
        return np.positive(self)

    def __abs__(self) -> Any:
        return np.absolute(self)

    def __invert__(self) -> Any:
        return np.invert(self)

    sum, mean, prod, min, max = map(_method, (np.sum, np.mean, np.prod, np.min, np.max))
    any, all, var, std, argmin, argmax = map(_method, (np.any, np.all, np.var, np.std, np.argmin, np.argmax))
    cumsum, cumprod, dot, trace, diagonal = map(_method, (np.cumsum, np.cumprod, np.dot, np.trace, np.diagonal))
    ravel, squeeze, swapaxes, repeat, take = map(_method, (np.ravel, np.squeeze, np.swapaxes, np.repeat, np.take))
    clip, round = map(_method, (np.clip, np.round))
    sort, argsort, partition, nonzero, view = map(_ruleless, ("sort", "argsort", "partition", "nonzero", "view"))
    astype, __copy__ = elementwise.astype, _method(np.copy)
    T, mT = property(_method(np.transpose)), property(_method(np.matrix_transpose))
    real, imag = property(_method(np.real)), property(_method(np.imag))

    def copy(self, order: str = "C") -> Any:
        return elementwise.copy(self, order)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy("K")

    def conjugate(self) -> Any:
        return np.conjugate(self) if self.dtype.kind == "c" else self

    conj = conjugate

    def transpose(self, *axes: Any) -> Any:
        return shapes.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> Any:
        return shapes.reshape(self, shape[0] if len(shape) == 1 else shape, order, copy=copy)

    def flatten(self, order: str = "C") -> Any:
        return shapes.reshape(shapes.in_order(self, order), -1, copy=True)

    def fill(self, value: Any) -> None:
        self[...] = value

    def reshard(self, spec: Any) -> Any:
        """The same values in another layout: a spec such as `(None, "x")`, or a `Layout`."""
        return like(shapes.pin(spec)(self), self)
