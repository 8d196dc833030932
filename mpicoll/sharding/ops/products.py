"""Sums of products. Cutting a dimension that is summed over leaves the sum pending."""

import math
import operator
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from mpicoll.errors import ArgumentValueError
from mpicoll.payloads.devices import namespace
from mpicoll.sharding.layout import Shape, Spec
from mpicoll.sharding.ops.elementwise import astype, deliver, fill, summed_to
from mpicoll.sharding.ops.shapes import Reshape, Transpose, moveaxis, ravel, view
from mpicoll.sharding.routes import working_dtype
from mpicoll.sharding.rule import Factors, Place, Rule, as_array, implements
from mpicoll.sharding.strides import like

_LETTERS = string.ascii_uppercase + string.ascii_lowercase  # in the order of einsum's sublist numbers
_WORTH_PLANNING = 20_000  # multiplications, below which finding the best order of a product costs more than it saves


@dataclass(frozen=True)
class Einsum(Rule):
    terms: tuple[str, ...]
    result: str
    follows_strides = True

    def _lengths(self, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
        lengths: dict[str, int] = {}
        for term, shape in zip(self.terms, shapes, strict=True):
            for letter, length in zip(term, shape, strict=True):
                if lengths.get(letter, 1) == 1:
                    lengths[letter] = length
                if length not in (1, lengths[letter]) or length != shape[term.index(letter)]:
                    listed = " and ".join(map(str, shapes))
                    raise ArgumentValueError(f"{self.name}: shapes {listed} do not fit {','.join(self.terms)}")
        return lengths

    def _dtype(self, inputs: Sequence[Spec]) -> np.dtype:
        return np.result_type(*(spec.dtype for spec in inputs))

    def factors(self, *inputs: Spec) -> Factors:
        lengths, dtype = self._lengths([spec.shape for spec in inputs]), self._dtype(inputs)
        diagonal = {letter for term in self.terms for letter in term if term.count(letter) > 1}
        dims = [
            tuple(c if n == lengths[c] and c not in diagonal else None for c, n in zip(term, spec.shape, strict=True))
            for term, spec in zip(self.terms, inputs, strict=True)
        ]
        return Factors(
            dims,
            tuple(None if letter in diagonal else letter for letter in self.result),
            tuple(lengths[letter] for letter in self.result),
            dtype,
            reduce="any" if dtype.kind == "b" else "sum",
            linear=(0,) if len(inputs) == 1 else (),  # another operand might hold an infinity
            order=tuple(letter for letter in self._order if letter not in diagonal),
            operations=len(inputs) * math.prod(lengths.values()),
        )

    @cached_property
    def _order(self) -> str:
        return "".join(self.terms)

    def kernel(self, place: Place, *pieces: Any) -> Any:
        xp = namespace(pieces[0])
        pieces = tuple(xp.asarray(piece, place.dtype) for piece in pieces)
        work = math.prod(self._lengths([piece.shape for piece in pieces]).values())
        result = xp.einsum(f"{','.join(self.terms)}->{self.result}", *pieces, optimize=work > _WORTH_PLANNING)
        return result.copy() if len(pieces) == 1 else result

    def derivative(self, position: int, grad: Any, result: Any, *inputs: Any) -> Any:
        term, x = self.terms[position], inputs[position]
        terms = [self.result, *self.terms[:position], *self.terms[position + 1 :]]
        operands = [grad, *inputs[:position], *inputs[position + 1 :]]
        found = "".join(letter for letter in term if letter in "".join(terms))
        part = Einsum(tuple(terms), found)(*operands)
        shape = tuple(part.shape[found.index(letter)] if letter in found else 1 for letter in term)
        part = as_array(part if found == term else Reshape(shape)(part))
        part = summed_to(part, tuple(1 if own == 1 else n for own, n in zip(x.shape, shape, strict=True)))
        return part if part.shape == x.shape else fill(x, part)


@dataclass(frozen=True)
class Matmul(Einsum):
    """Its letters are in the order batch, m, k, n."""

    def memory_order(self, iterated: list[int]) -> list[int]:
        batch = len(self.result.rstrip("xz"))
        return [*(dim for dim in iterated if dim < batch), *range(batch, len(self.result))]

    def _dtype(self, inputs: Sequence[Spec]) -> np.dtype:
        return np.matmul(*(np.empty((0, 0), spec.dtype) for spec in inputs)).dtype

    @cached_property
    def _order(self) -> str:
        return "".join(sorted("".join(self.terms)))

    def factors(self, *inputs: Spec) -> Factors:
        a, b = inputs
        if a.shape[-1] != b.shape[-min(b.ndim, 2)]:
            raise ArgumentValueError(f"matmul: shapes {a.shape} and {b.shape} are not aligned")
        return super().factors(a, b)

    def kernel(self, place: Place, *pieces: Any) -> Any:
        if place.dtype != place.step.output.dtype:
            pieces = tuple(piece.astype(place.dtype) for piece in pieces)
        return np.matmul(*pieces)

    def derivative(self, position: int, grad: Any, result: Any, *inputs: Any) -> Any:
        a, b = inputs
        if a.ndim != 2 or b.ndim != 2:
            return super().derivative(position, grad, result, a, b)
        return matmul(a.T, grad) if position else matmul(grad, b.T)


@lru_cache(maxsize=256)
def _matmul_rule(left: int, right: int) -> Matmul:
    if not (left and right):
        raise ArgumentValueError("matmul: a 0-d operand does not have enough dimensions")
    batch = _LETTERS[: max(left, right, 2) - 2]
    terms = (batch + "xy")[-left:], (batch + "yz")[-right:] if right > 1 else "y"
    return Matmul(terms, batch + "x" * (left > 1) + "z" * (right > 1))


@implements(np.matmul, np.linalg.matmul)
def matmul(a: Any, b: Any, dtype: Any = None) -> Any:
    a, b = as_array(a), as_array(b)
    if dtype is not None:
        a, b = (astype(x, dtype, casting="same_kind", copy=False) for x in (a, b))
    return _matmul_rule(a.ndim, b.ndim)(a, b)


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = as_array(a), as_array(b)
    pair = axes if np.iterable(axes) else (range(-operator.index(axes), 0), range(axes))
    left, right = (normalize_axis_tuple(chosen, x.ndim) for chosen, x in zip(pair, (a, b), strict=True))
    if [a.shape[dim] for dim in left] != [b.shape[dim] for dim in right]:
        raise ArgumentValueError(f"shape-mismatch for sum: axes {left} of {a.shape} and axes {right} of {b.shape}")
    first = _LETTERS[: a.ndim]
    second = "".join(first[left[right.index(d)]] if d in right else _LETTERS[a.ndim + d] for d in range(b.ndim))
    result = Einsum((first, second), "".join(c for c in first + second if (first + second).count(c) == 1))(a, b)
    return like(result, result, "C")


@implements(np.dot)
def dot(a: Any, b: Any, out: Any = None) -> Any:
    a, b = as_array(a), as_array(b)
    if not (a.ndim and b.ndim):
        return deliver(a * b, out)
    return deliver(like(result := matmul(a, b), result, "C") if b.ndim <= 2 else tensordot(a, b, (-1, -2)), out)


@implements(np.inner)
def inner(a: Any, b: Any) -> Any:
    return tensordot(a, b, (-1, -1)) if np.ndim(a) and np.ndim(b) else dot(a, b)


@implements(np.outer)
def outer(a: Any, b: Any, out: Any = None) -> Any:
    return deliver(ravel(a)[:, None] * ravel(b), out)


@implements("outer")
def ufunc_outer(ufunc: np.ufunc, a: Any, b: Any, **options: Any) -> Any:
    a, b = as_array(a), as_array(b)
    return ufunc(view(a, Reshape(a.shape + (1,) * b.ndim)), b, **options)


def _conjugated(x: Any) -> Any:
    return x.conj() if x.dtype.kind == "c" else x


@implements(np.vdot)
def vdot(a: Any, b: Any) -> Any:
    a, b = _conjugated(as_array(a)), as_array(b)
    if a.size != b.size:
        raise ArgumentValueError(f"vdot: arrays of shapes {a.shape} and {b.shape} differ in size")
    shape = max(a.shape, b.shape, key=len)
    return tensordot(*(x if x.shape == shape else x.reshape(shape) for x in (a, b)), len(shape))


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(a: Any, b: Any, *, axis: int = -1) -> Any:
    a, b = (moveaxis(as_array(x), axis, -1) for x in (a, b))
    if a.shape[-1] != b.shape[-1]:
        raise ArgumentValueError(f"vecdot: vectors of lengths {a.shape[-1]} and {b.shape[-1]}")
    return einsum("...i,...i", _conjugated(a), b)


if hasattr(np, "matvec"):  # from NumPy 2.2
    implements(np.matvec)(lambda a, v: matmul(a, as_array(v)[..., None])[..., 0])
    implements(np.vecmat)(lambda v, a: matmul(_conjugated(as_array(v))[..., None, :], a)[..., 0, :])


@lru_cache(maxsize=1024)
def einsum_rule(subscripts: str, ndims: tuple[int, ...]) -> Einsum:
    np.einsum(subscripts, *(np.ones((1,) * ndim) for ndim in ndims))  # for NumPy's own complaints
    left, arrow, result = subscripts.replace(" ", "").partition("->")
    spare = "".join(letter for letter in _LETTERS if letter not in subscripts)
    hidden = [ndim - len(term.replace("...", "")) for term, ndim in zip(left.split(","), ndims, strict=True)]
    dots = spare[: max(hidden)]
    terms = [
        term.replace("...", dots[len(dots) - count :]) for term, count in zip(left.split(","), hidden, strict=True)
    ]
    if not arrow:
        result = "..." + "".join(sorted(c for c, count in Counter(left).items() if count == 1 and c.isalpha()))
    return Einsum(tuple(terms), result.replace("...", dots))


def _without_repeats(term: str, x: Any) -> tuple[str, Any]:
    """Takes the diagonals first, for which no rank needs more than its piece."""
    while repeated := next((letter for letter in term if term.count(letter) > 1), None):
        first = term.index(repeated)
        x = np.diagonal(x, 0, first, term.index(repeated, first + 1))
        term = term.replace(repeated, "", 2) + repeated
    return term, x


@lru_cache(maxsize=256)
def _contractions(rule: Einsum, shapes: tuple[Shape, ...]) -> list[tuple[int, ...]]:
    """Which operands to multiply at each turn. Their product then joins the end of the list."""
    if len(shapes) < 3 or math.prod(rule._lengths(shapes).values()) <= _WORTH_PLANNING:
        return []
    stand_ins = (np.broadcast_to(False, shape) for shape in shapes)
    return np.einsum_path(f"{','.join(rule.terms)}->{rule.result}", *stand_ins, optimize="greedy")[0][1:-1]


def _in_turns(rule: Einsum, operands: Sequence[Any]) -> Any:
    """Each turn is an op, so it is cut and priced by the work that it really does."""
    left, dtype = list(zip(rule.terms, operands, strict=True)), rule._dtype(operands)
    for chosen in _contractions(rule, tuple(x.shape for x in operands)):
        terms, arrays = zip(*(left.pop(place) for place in sorted(chosen, reverse=True)), strict=True)
        later = rule.result + "".join(term for term, _ in left)
        kept = "".join(letter for letter in dict.fromkeys("".join(terms)) if letter in later)
        left.append(
            (kept, as_array(Einsum(terms, kept)(*(astype(x, working_dtype(dtype), copy=False) for x in arrays))))
        )
    terms, arrays = zip(*left, strict=True)
    return astype(as_array(Einsum(terms, rule.result)(*arrays)), dtype, copy=False)


def _spelled(sublist: Sequence[Any]) -> str:
    return "".join("..." if number is ... else _LETTERS[number] for number in sublist)


@implements(np.einsum)
def einsum(
    *arguments: Any, out: Any = None, optimize: Any = False, dtype: Any = None, order: Any = "K", casting: Any = "safe"
) -> Any:
    if isinstance(arguments[0], str):
        subscripts, operands = arguments[0], [as_array(x) for x in arguments[1:]]
    else:
        subscripts = ",".join(map(_spelled, arguments[1::2])) + (
            f"->{_spelled(arguments[-1])}" if len(arguments) % 2 else ""
        )
        operands = [as_array(x) for x in arguments[:-1:2]]
    if dtype is not None:
        operands = [astype(x, dtype, casting=casting, copy=False) for x in operands]
    rule = einsum_rule(subscripts, tuple(x.ndim for x in operands))
    rule._lengths([x.shape for x in operands])
    diagonals = list(map(_without_repeats, rule.terms, operands))
    operands = [x for _, x in diagonals]
    rule = Einsum(tuple(term for term, _ in diagonals), rule.result)
    if len(operands) == 1 and sorted(rule.terms[0]) == sorted(rule.result):
        return deliver(view(operands[0], Transpose(tuple(map(rule.terms[0].index, rule.result)))), out)
    result = rule.laid_out(_in_turns(rule, operands), operands)
    return deliver(like(result, result, order), out)
