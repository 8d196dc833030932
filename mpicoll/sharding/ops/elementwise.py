"""Ops that work element by element, with broadcasting."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from mpicoll.errors import ArgumentTypeError, ArgumentValueError
from mpicoll.payloads.devices import namespace
from mpicoll.sharding.layout import Scalar, Shape, Spec, as_shape
from mpicoll.sharding.ops.slopes import SLOPES, at_least, at_most
from mpicoll.sharding.rule import (
    FUNCTIONS,
    Dims,
    Factors,
    Operand,
    Overwrite,
    Place,
    Rule,
    as_array,
    ghost,
    implements,
    sample,
)
from mpicoll.sharding.strides import as_zero_d_array, flags_of, iterated, like, strides_of, with_order

_CONTIGUITY = {"C": "c_contiguous", "F": "f_contiguous", "A": "forc"}


def no_rule(name: str) -> ArgumentTypeError:
    return ArgumentTypeError(
        f"{name} has no sharding rule: call gather() to get a NumPy array, or add a rule with mc.register_rule"
    )


def common_shape(shapes: Sequence[Shape]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " ".join(map(str, shapes))
        raise ArgumentValueError(f"operands could not be broadcast together with shapes {listed}") from None


def aligned(own: Shape, shape: Shape, names: Sequence[Any] | None = None) -> Dims:
    """The factors of an operand that is broadcast to `shape`, whose own factors are `names` or 0, 1, 2 and so on."""
    if len(own) > len(shape) or any(a not in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False)):
        raise ArgumentValueError(f"could not broadcast input array from shape {own} into shape {shape}")
    names, skipped = names or range(len(shape)), len(shape) - len(own)
    return tuple(names[skipped + d] if length == shape[skipped + d] else None for d, length in enumerate(own))


def summed_to(grad: Any, shape: Shape) -> Any:
    """Undo broadcasting in a gradient."""
    if added := grad.ndim - len(shape):
        grad = grad.sum(tuple(range(added)))
    stretched = tuple(dim for dim, length in enumerate(shape) if length != grad.shape[dim])
    return grad.sum(stretched, keepdims=True) if stretched else grad


def _refuse_negative_powers(*operands: Any) -> None:
    if as_array(operands[-1]).min() < 0:
        raise ArgumentValueError("Integers to negative integer powers are not allowed.")


@dataclass(frozen=True)
class Elementwise(Rule):
    function: Callable[..., Any]
    options: tuple[tuple[str, Any], ...] = ()
    pick: int | None = None  # which result, of a function that has several
    follows_strides = True

    @property
    def name(self) -> str:
        return self.function.__name__

    @cached_property
    def _compute(self) -> Callable[..., Any]:
        if self.pick is not None:
            return lambda *pieces: self.function(*pieces, **dict(self.options))[self.pick]
        return (lambda *pieces: self.function(*pieces, **dict(self.options))) if self.options else self.function

    def factors(self, *inputs: Spec) -> Factors:
        shape = common_shape([spec.shape for spec in inputs])
        dims = [aligned(spec.shape, shape) for spec in inputs]
        with np.errstate(all="ignore"):
            dtype = self._compute(*map(sample, inputs)).dtype
        return Factors(dims, tuple(range(len(shape))), shape, dtype, linear=self._linear(inputs))

    def _linear(self, inputs: Sequence[Spec]) -> tuple[int, ...]:
        if self.function in (np.add, np.subtract, np.negative, np.positive, np.conjugate, np.copy):
            return tuple(range(len(inputs)))
        # An array might hold an infinity, which would turn parts of opposite sign into NaN.
        scales = [isinstance(spec, Scalar) and spec.ordinary for spec in inputs]
        if self.function in (np.multiply, np.divide) and scales[1] and inputs[0].dtype.kind != "m":
            return (0,)
        return (1,) if self.function is np.multiply and scales[0] and inputs[1].dtype.kind != "m" else ()

    def values_check(self, *inputs: Spec) -> Callable[..., None] | None:
        if self.function is not np.power or isinstance(inputs[1], Scalar) or inputs[1].dtype.kind != "i":
            return None
        return (
            _refuse_negative_powers
            if (factors := self.factors(*inputs)).dtype.kind == "i" and all(factors.shape)
            else None
        )

    def kernel(self, place: Place, *pieces: Any) -> Any:
        return self._compute(*pieces)

    def derivative(self, position: int, grad: Any, result: Any, *inputs: Any) -> Any:
        key = self.function if self.pick is None else (self.function, self.pick)
        if key not in SLOPES:
            return super().derivative(position, grad, result, *inputs)
        slope = SLOPES[key][position]
        return slope and summed_to(as_array(slope(grad, result, *inputs)), inputs[position].shape)


@dataclass(frozen=True)
class Into(Overwrite):
    """A ufunc with `out=`. The inputs are that array and then the ufunc's own."""

    op: Elementwise

    def factors(self, target: Spec, *inputs: Spec) -> Factors:
        dims = [aligned(spec.shape, target.shape) for spec in (target, *inputs)]
        with np.errstate(all="ignore"):
            self.op.function(
                *map(sample, inputs), out=np.ones(min(target.size, 1), target.dtype), **dict(self.op.options)
            )
        return Factors(dims, dims[0], target.shape, target.dtype)

    def values_check(self, target: Spec, *inputs: Spec) -> Callable[..., None] | None:
        return self.op.values_check(*inputs)

    def write(self, place: Place, target: Any, *pieces: Any) -> None:
        self.op.function(*pieces, out=target, **dict(self.op.options))

    def derivative(self, position: int, grad: Any, result: Any, *inputs: Any) -> Any:
        return self.op.derivative(position - 1, grad, result, *inputs[1:]) if position else None


@dataclass(frozen=True)
class Cast(Rule):
    dtype: np.dtype

    def factors(self, x: Spec) -> Factors:
        dims = tuple(range(x.ndim))
        return Factors([dims], dims, x.shape, np.empty(0, x.dtype).astype(self.dtype).dtype, linear=(0,))

    def kernel(self, place: Place, *pieces: Any) -> Any:
        return pieces[0].astype(self.dtype)

    def derivative(self, position: int, grad: Any, result: Any, *inputs: Any) -> Any:
        return grad


@dataclass(frozen=True)
class Fill(Rule):
    """The second input, broadcast to a new array that is cut like the first."""

    shape: Shape
    dtype: np.dtype

    def factors(self, like: Spec, value: Spec) -> Factors:
        lent = tuple(
            d if like.ndim == len(self.shape) and n == self.shape[d] else None for d, n in enumerate(like.shape)
        )
        dims = aligned(self.shape, self.shape)
        return Factors([lent, aligned(value.shape, self.shape)], dims, self.shape, self.dtype, unread=(0,))

    def kernel(self, place: Place, *pieces: Any) -> Any:
        filled = namespace(pieces[0]).empty(place.shape, self.dtype)
        filled[...] = pieces[1]
        return filled

    def derivative(self, position: int, grad: Any, result: Any, *inputs: Any) -> Any:
        return summed_to(grad, inputs[1].shape) if position else None


@lru_cache(maxsize=1024)
def rule_for(function: Callable[..., Any]) -> Elementwise:
    return Elementwise(function)


def deliver(result: Any, out: Any, casting: Any = "same_kind") -> Any:
    """What NumPy does with `out=`."""
    if isinstance(out, tuple):
        (out,) = out
    if out is None:
        return result
    if _writable(out).shape != result.shape:
        raise ArgumentValueError(f"out has shape {out.shape}, but the result has shape {result.shape}")
    _require_castable(result.dtype, out.dtype, casting)
    out[...] = result
    return out


def _writable(out: Any) -> Any:
    if not isinstance(out, Operand):
        raise ArgumentTypeError(
            "a sharded result cannot be written into a plain array: shard that array, or call gather() on the operand"
        )
    return out


def _require_castable(source: np.dtype, target: np.dtype, casting: Any) -> None:
    if not np.can_cast(source, target, casting):
        raise ArgumentTypeError(f"cannot cast array data from {source} to {target} according to the rule {casting!r}")


def call_ufunc(ufunc: np.ufunc, *inputs: Any, out: Any = None, where: Any = True, **options: Any) -> Any:
    if ufunc in FUNCTIONS:
        return deliver(FUNCTIONS[ufunc](*inputs, **options), out)
    if ufunc.signature:
        raise no_rule(ufunc.__name__)
    chosen = tuple(item for item in options.items() if item[0] not in ("order", "subok"))
    if ufunc.nout == 1 and where is True:
        rule = Elementwise(ufunc, chosen) if chosen else rule_for(ufunc)
        if out is None:
            order = options.get("order")
            return like(result := rule(*inputs), result, order) if order else rule(*inputs)
        _writable(out[0])._mutate(Into(rule), *inputs)
        return out[0]
    picks = range(ufunc.nout) if ufunc.nout > 1 else [None]
    with np.errstate(**({} if where is True else {"all": "ignore"})):  # type: ignore[arg-type]
        results = [Elementwise(ufunc, chosen, pick)(*inputs) for pick in picks]
    for number, target in enumerate(out or ()):
        if target is not None:
            copyto(target, results[number], options.get("casting", "same_kind"), where)
            results[number] = target
    return tuple(results) if ufunc.nout > 1 else results[0]


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    if type(src) in (int, float, complex):
        checked = np.empty((), _writable(dst).dtype)
        np.copyto(checked, src, casting)
        src = checked
    src = as_array(src)
    _require_castable(src.dtype, _writable(dst).dtype, casting)
    dst[...] = src if where is True else np.where(where, astype(src, dst.dtype, copy=False), dst)


@implements(np.astype)
def astype(x: Any, dtype: Any, order: Any = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True) -> Any:
    _require_castable(x.dtype, dtype := np.dtype(dtype), casting)
    if dtype.hasobject:
        raise ArgumentTypeError(f"a sharded array cannot have dtype {dtype}: call gather() first")
    if dtype == x.dtype and not copy and (order in ("K", "k") or getattr(flags_of(x), _CONTIGUITY[order.upper()])):
        return x
    return like(Cast(dtype)(x), x, order)


@implements(np.copy)
def copy(a: Any, order: Any = "K", subok: bool = False) -> Any:
    return like(rule_for(np.copy)(a), a, order)


@implements(np.full_like)
def fill(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    device: Any = None,
) -> Any:
    rule = Fill(a.shape if shape is None else as_shape(shape), np.dtype(a.dtype if dtype is None else dtype))
    return as_zero_d_array(like(rule(a, fill_value), a, order))


@implements(np.zeros_like, np.empty_like)
def zeros_like(a: Any, dtype: Any = None, *arguments: Any, **options: Any) -> Any:
    return fill(a, np.zeros((), a.dtype if dtype is None else dtype), dtype, *arguments, **options)


@implements(np.ones_like)
def ones_like(a: Any, *arguments: Any, **options: Any) -> Any:
    return fill(a, 1, *arguments, **options)


@implements(np.where)
def where(condition: Any, *choices: Any) -> Any:
    if not choices:
        raise no_rule("numpy.where with one argument")
    return rule_for(np.where)(condition, *choices)


def _triangle(keeps: np.ufunc, m: Any, k: int = 0) -> Any:
    m = m if m.ndim > 1 else np.broadcast_to(m, m.shape * 2)
    rows, columns = (  # cut like the matrix, so that no rank makes the whole mask
        fill(m, places, np.intp, shape=(1,) * (m.ndim - 2) + places.shape)
        for places in np.indices(m.shape[-2:], sparse=True)
    )
    kept = np.where(keeps(rows + k, columns), m, np.zeros((), m.dtype))
    dims = range(m.ndim)
    return with_order(
        kept, iterated(dict(enumerate(m.shape)), [(dims[-2:], m.shape[-2:], None), (dims, m.shape, strides_of(m))])
    )


implements(np.tril)(partial(_triangle, np.greater_equal))
implements(np.triu)(partial(_triangle, np.less_equal))


@implements(np.clip)
def clip(
    a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None, **options: Any
) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    casting, dtype = options.pop("casting", "same_kind"), options.pop("dtype", None)
    if options:
        raise no_rule(f"numpy.clip with {', '.join(options)}")
    if low is None:
        result = copy(a) if high is None else rule_for(at_most)(a, high)
    else:
        result = rule_for(at_least)(a, low) if high is None else rule_for(np.clip)(a, low, high)
    return deliver(result if dtype is None else astype(result, dtype, casting=casting, copy=False), out, casting)


@implements(np.round, np.around)
def round(a: Any, decimals: int = 0, out: Any = None) -> Any:
    exact = a.dtype.kind in "iu" and decimals >= 0  # where NumPy may return its argument
    result = copy(a) if exact else Elementwise(np.round, (("decimals", decimals),))(a)
    return deliver(like(result, a, "A") if decimals and not exact and a.ndim else result, out)


@implements(np.nan_to_num)
def nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    return deliver(
        Elementwise(np.nan_to_num, (("nan", nan), ("posinf", posinf), ("neginf", neginf)))(x), None if copy else x
    )


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return Elementwise(np.isclose, (("equal_nan", equal_nan),))(a, b, rtol, atol)


def read_only_view(x: Any, rule: Rule) -> Any:
    view = x._view(rule)
    view._writable = False
    return view


@implements(np.real)
def real(val: Any) -> Any:
    return read_only_view(val, rule_for(np.real)) if val.dtype.kind == "c" else val


@implements(np.imag)
def imag(val: Any) -> Any:
    return read_only_view(val, rule_for(np.imag))


def _with_options(function: Any) -> Callable[..., Any]:
    return lambda x, **options: Elementwise(function, tuple(options.items()))(x)


def _asking(function: Any, stand_in: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda *arguments, **options: function(
        *(stand_in(x) if isinstance(x, Operand) else x for x in arguments), **options
    )


_function: Any
for _function in (np.angle, np.sinc, np.i0, np.fix, np.isposinf, np.isneginf, np.isreal, np.iscomplex):
    FUNCTIONS[_function] = _with_options(_function)
for _function in (np.shape, np.ndim, np.size):
    FUNCTIONS[_function] = _asking(_function, ghost)
for _function in (np.result_type, np.can_cast, np.iscomplexobj, np.isrealobj):
    FUNCTIONS[_function] = _asking(_function, lambda x: np.empty(0, x.dtype))
