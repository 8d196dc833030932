"""Small NumPy programs. Each takes a `Draw` and returns a function and the arrays to call it on."""

import numpy as np
from layouts import pick

import mpicoll as mc

ANY = ("f8", "f8", "f4", "i8", "i4", "u1", "?", "c16", "f2")
REAL = ("f8", "f4", "i8", "i2", "u1", "?")
UFUNCS = sorted(
    {f for f in vars(np).values() if isinstance(f, np.ufunc) and not f.signature and f is not np.isnat},
    key=lambda f: f.__name__,
)
PROGRAMS = {}


class Draw:
    """With `smooth`, arrays are `float64` with no ties or zeros, so that finite differences mean something."""

    def __init__(self, rng, smooth=False):
        self.rng, self.smooth = rng, smooth

    def int(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def one(self, *items):
        return pick(self.rng, items)

    def length(self, least=0):
        return max(least, int(self.smooth), self.one(0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 7) // (1 + self.smooth))

    def shape(self, fewest=0, most=3, least=0):
        return tuple(self.length(least) for _ in range(self.int(fewest, most)))

    def array(self, shape=None, dtypes=ANY):
        shape = self.shape() if shape is None else shape
        if self.smooth:
            return np.asarray(self.rng.uniform(0.2, 0.9, shape) * self.rng.choice([-1, 1, 1], shape))
        dtype = np.dtype(self.one(*dtypes))
        values = self.rng.integers(0 if dtype.kind in "ub" else -4, 2 if dtype.kind == "b" else 5, shape)
        if dtype.kind == "c":
            values = values + 1j * self.rng.integers(-3, 4, shape)
        return np.array(values / 2 if dtype.kind == "f" else values, dtype)

    def broadcastable(self, shape):
        return tuple(self.one(n, n, n, 1) for n in shape[self.one(0, 0, self.int(0, len(shape))) :])

    def axis(self, x):
        return self.int(-x.ndim, x.ndim - 1)

    def axes(self, x):
        some = tuple(int(d) - self.one(0, x.ndim) for d in self.rng.permutation(x.ndim)[: self.int(0, x.ndim)])
        return self.one(None, some, self.axis(x)) if x.ndim else None

    def indices(self, length, shape):
        return self.rng.integers(-length, length, shape)

    def slice(self, n):
        ends = [self.one(None, self.int(-n - 1, n + 1)) for _ in range(2)]
        return slice(*ends, self.one(None, None, None, 2, 3, -1, -2))

    def key(self, shape, arrays=False):
        common, key = self.shape(1, 2), []
        for n in shape:
            key += [None] * (self.rng.random() < 0.15)
            choices = [self.slice(n), self.slice(n)] + ([self.int(-n, n - 1)] if n else [])
            if arrays and n:
                choices += [self.indices(n, self.broadcastable(common)) for _ in range(2)]
            key.append(self.one(*choices))
        start = self.int(0, len(key))
        return tuple(self.one(key, key[:start], [*key[:start], ...], [*key, ...]))

    def factored(self, size):
        if not size:
            return (0, *self.shape(0, 2))
        shape = []
        for _ in range(self.int(0, 3)):
            shape.append(self.one(*(d for d in range(1, size + 1) if size % d == 0)))
            size //= shape[-1]
        shape.insert(self.int(0, len(shape)), self.one(size, -1))
        return tuple(shape)


def program(function):
    PROGRAMS[function.__name__] = function
    return function


@program
def ufunc(d):
    f, shape = d.one(*UFUNCS), d.shape()
    dtypes = ("u1", "f4", "f8") if f is np.power else ANY  # a negative integer power raises only where it occurs
    return f, *(d.array(d.broadcastable(shape), dtypes) for _ in range(f.nin))


@program
def arithmetic(d):
    shape, number = d.shape(), d.one(2, -0.5, 0, np.float32(3), np.int8(2), np.array(1.5), np.inf, True)
    number = 1.5 if d.smooth else number
    f = d.one(
        lambda a, b: a + b,
        lambda a, b: -a - b + number,
        lambda a, b: number * a + b * number,
        lambda a, b: a / number - b**2,
        lambda a, b: np.where(a > b, a, number),
        lambda a, b: np.clip(a, -0.5, b) + a.clip(max=0.1) + np.clip(b, 0, None),
        lambda a, b: a.astype("f8") * b.copy(),
        lambda a, b: (np.isclose(a, b), np.round(a, 1), np.nan_to_num(a / b), a.real, a.imag, abs(a), a != b),
    )
    return f, d.array(shape), d.array(d.one(shape, d.broadcastable(shape)))


@program
def in_place(d):
    shape, f = d.shape(1), d.one(np.add, np.multiply, np.maximum)

    def run(a, b):
        a = a.copy()
        a -= 1
        f(a, b, out=a)
        np.multiply(a, 3, out=a, where=b > 0)
        return a

    return run, d.array(shape, ("f8", "f4", "i8")), d.array(d.broadcastable(shape), REAL)


@program
def like(d):
    dtype = d.one(None, "i4", "f4")
    return lambda a: (
        np.zeros_like(a, dtype),
        np.ones_like(a),
        np.full_like(a, 7, dtype),
        np.full_like(a, a.sum()),
    ), d.array(None, ("f8", "i8"))


@program
def reduction(d):
    x = d.array()
    f = d.one(np.sum, np.mean, np.prod, np.min, np.max, np.any, np.all, np.count_nonzero, np.ptp)
    axis, keepdims = d.axes(x), d.one(False, True)
    return lambda a: f(a, axis=axis, keepdims=keepdims), x


@program
def reduction_options(d):
    x = d.array(d.shape(1), REAL)
    axis, dtype = d.axes(x), "f8" if d.smooth else d.one("f8", "f4", "i8", "i1", "?")
    f = d.one(
        lambda a: a.sum(axis, dtype),
        lambda a: a.mean(axis, "f8"),
        lambda a: a.sum(axis, initial=3, where=a > 0),
        lambda a: a.max(axis, initial=1, where=a < 2),
        lambda a: np.add.reduce(a),
        lambda a: np.bitwise_xor.reduce(a, axis),
        lambda a: a.sum(0).sum() + a.mean(-1).mean(),
        lambda a: a.max(0).max(),
        lambda a: (a.mean(0) * 2 - a.mean(0)).T,
    )
    return f, x


@program
def table_reduction(d):
    x = d.array(d.one(d.shape(1), (90, 2)), ("f4", "f8", "i2"))
    op, exact = d.one("sum", "mean", "sum_sqr", "max", "prod"), d.one(False, True, True)
    options = {"axis": d.axes(x), "keepdims": d.one(False, True), "exact": exact}
    options["dtype"] = d.one(None, x.dtype)
    return lambda a: mc.reduce_axis(a, op, **options), x[:4] if op == "prod" else x


@program
def statistic(d):
    x = d.array(d.shape(1, least=2), ("f8", "f4", "i4", "c16"))
    axis, keepdims, order = d.axis(x), d.one(False, True), d.one(None, 1, 2, 3, np.inf, -np.inf, 0)
    axes = d.one(axis, None)
    f = d.one(
        lambda a: a.var(axes, keepdims=keepdims),
        lambda a: np.std(a, axes, ddof=1, keepdims=keepdims),
        lambda a: np.linalg.norm(a, order, axis, keepdims),
        lambda a: np.linalg.norm(a, keepdims=keepdims),
        lambda a: np.linalg.norm(a, 1 if order in (2, 3, 0) else order, (0, -1), keepdims),
        lambda a: np.average(a, axis, np.arange(1, 1 + x.shape[axis])),
        lambda a: [f(np.where(a.real > 0.6, np.nan, a.real), axes) for f in (np.nansum, np.nanmean, np.nanmax)],
    )
    return f, x


@program
def position(d):
    x = d.array(d.shape(1))
    if x.dtype.kind == "f" and not d.smooth and d.one(False, True):
        x[x == 1] = np.nan
    f, axis, keepdims = d.one(np.argmin, np.argmax), d.one(None, d.axis(x)), d.one(False, True)
    return lambda a: f(a, axis, keepdims=keepdims), x


@program
def running(d):
    x = d.array(d.shape(1), ANY[:-1])
    axis = d.one(None, d.axis(x), d.axis(x))
    others = [] if d.smooth else [lambda a: a.cumprod(axis or 0), lambda a: np.maximum.accumulate(a, axis or 0)]
    return d.one(lambda a: a.cumsum(axis), lambda a: np.cumsum(a, axis), *others), x


@program
def matmul(d):
    batch, m, k, n = d.shape(0, 2), d.length(), d.length(), d.length()
    left = d.one((k,), (m, k), (*d.broadcastable(batch), m, k))
    right = d.one((k,), (k, n), (*d.broadcastable(batch), k, n))
    return d.one(np.matmul, np.dot, lambda a, b: a @ b), d.array(left), d.array(right)


@program
def contraction(d):
    subscripts = d.one(
        *[
            "ij,jk",
            "ij,kj->ik",
            "bij,bjk->bik",
            "ij->",
            "ii",
            "ii->i",
            "ij->ji",
            "i,j",
            "ijk,k,j->i",
            "...i,...i",
            "ij,ij->j",
            "iij,j->i",
            "ij,k->i",
        ]
    )
    lengths = {letter: d.length() for letter in "bijk."}
    terms = subscripts.split("->")[0].replace("...", ".").split(",")
    dtypes = (d.one(*ANY[:-1]),)
    return lambda *xs: np.einsum(subscripts, *xs), *(d.array(tuple(map(lengths.get, term)), dtypes) for term in terms)


@program
def other_products(d):
    i, j, k = (d.length() for _ in range(3))
    f = d.one(
        lambda a, b: np.tensordot(a, b, ([0, 2], [1, 0])),
        lambda a, b: np.tensordot(a, b, 1),
        lambda a, b: np.tensordot(a, b, 0),
        lambda a, b: np.inner(a, b.T),
        lambda a, b: (np.outer(a, b), np.subtract.outer(b, a)),
        lambda a, b: (np.vdot(a, a), np.vecdot(a, b.T[:, None])),
        lambda a, b: (np.trace(a, 1, 0, 2), np.diagonal(a, -1)),
    )
    return f, d.array((i, j, k), ANY[:6]), d.array((k, i), ANY[:5])


@program
def rearrangement(d):
    x = d.array(d.shape(1, 4))
    order, one, two, axes = d.rng.permutation(x.ndim), d.axis(x), d.axis(x), d.axes(x)
    wider = (d.length(), *(d.length() if n == 1 else n for n in x.shape))
    f = d.one(
        lambda a: (a.T, a.transpose(order), a.transpose(*order)),
        lambda a: (a.swapaxes(one, two), np.moveaxis(a, one, two)),
        lambda a: (np.squeeze(a), np.expand_dims(a, one), np.atleast_3d(a)),
        lambda a: (np.flip(a, axes), np.tril(a, one), np.triu(a)),
        lambda a: np.broadcast_to(a, wider),
        lambda a: (a.ravel(), a.flatten("F"), a.T.ravel()),
    )
    return f, x


@program
def reshape(d):
    x = d.array(d.shape(0, 4))
    shape, order = d.factored(x.size), d.one("C", "C", "F")
    return lambda a: a.reshape(shape, order=order), x


@program
def reshard(d):
    x = d.array(d.shape(1))
    return lambda a: (a.reshard(("x",) + (None,) * (x.ndim - 1)) if hasattr(a, "reshard") else a) * 2, x


@program
def joining(d):
    shape = d.shape(1)
    axis = d.int(-len(shape), len(shape) - 1)
    if d.one(False, True):
        shapes = [tuple(d.length() if i == axis % len(shape) else n for i, n in enumerate(shape)) for _ in range(3)]
        return lambda *xs: np.concatenate(xs, axis), *(d.array(one) for one in shapes[: d.int(1, 3)])
    f = d.one(np.vstack, np.hstack, np.dstack, np.column_stack)
    return lambda *xs: (np.stack(xs, axis), f(xs)), d.array(shape), d.array(shape)


@program
def repetition(d):
    x = d.array(d.shape(1))
    axis, reps, count = d.axis(x), tuple(d.one(0, 1, 1, 1, 2, 3) for _ in range(d.int(0, 4))), d.int(0, 3)
    counts = d.rng.integers(0, 3, x.shape[axis])
    return d.one(lambda a: np.tile(a, reps), lambda a: (a.repeat(count), a.repeat(counts, axis))), x


@program
def shifting(d):
    x = d.array(d.shape(1))
    axis, shift, n, cuts = d.axis(x), d.int(-8, 8), d.int(1, 3), sorted([d.int(0, 6), d.int(0, 6)])
    f = d.one(
        lambda a: (np.roll(a, shift, axis), np.roll(a, shift), np.roll(a, (shift, 1), (0, -1))),
        lambda a: (np.diff(a, n, axis), np.diff(a, axis=axis, prepend=0)),
        lambda a: (np.array_split(a, n, axis), np.split(a, cuts, axis)),
        lambda a: np.split(a, n, axis),
    )
    return f, x


@program
def padding(d):
    x = d.array(d.shape(1), ANY[:-1])
    widths = d.one(d.int(0, 2), (1, 2), [(d.int(0, 5), d.int(0, 5)) for _ in x.shape])
    mode = d.one("constant", "constant", "edge", "wrap", "reflect", "symmetric", "maximum")
    options = d.one({}, {"constant_values": (1, 2)}) if mode == "constant" else {}
    return lambda a: np.pad(a, widths, mode, **options), x


@program
def subscript(d):
    x = d.array()
    key = d.key(x.shape, arrays=d.one(False, False, True))
    return lambda a: a[key], x


@program
def assignment(d):
    x = d.array(None, ("f8", "f4", "i8"))
    key, adds = d.key(x.shape, arrays=d.one(False, False, True)), d.one(False, True)

    def run(a, value):
        a = np.copy(a)
        if adds:
            a[key] += value
        else:
            a[key] = value
        return a

    return run, x, d.array(d.broadcastable(x[key].shape), ("f8", "i4"))


@program
def masked_assignment(d):
    x = d.array(d.shape(2, least=1), ("f8", "i8"))
    rest = d.one((0,), (slice(None, None, -2),), (..., -1), (None, slice(1, None)))

    def run(a, marks):
        a = a.copy()
        a[marks > 0, *rest] = 3
        return a

    return run, x, d.array(x.shape[:1], ("i8",))


@program
def taking(d):
    x = d.array(d.shape(1, least=1))
    axis, mode = d.axis(x), d.one("raise", "wrap", "clip")
    if d.one(False, True, True):
        return lambda a, i: np.take(a, i, axis, mode=mode), x, d.indices(x.shape[axis], d.shape(0, 2))
    return lambda a, i: np.take_along_axis(a, i, axis), x, d.indices(x.shape[axis], x.shape)


@program
def adding_at(d):
    x, count = d.array(d.shape(1, least=1), ("f8", "i8")), d.length() * d.one(1, 4)

    def run(a, where, value):
        a = a.copy()
        np.add.at(a, where, value)
        return a

    return run, x, d.indices(len(x), count), d.array((count, *x.shape[1:]), (x.dtype,))


def _softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True, initial=0))
    return e / e.sum(-1, keepdims=True)


softmax = mc.register_rule(
    _softmax, "...i->...i", whole="i", derivative=lambda g, y, x: y * (g - (g * y).sum(-1, keepdims=True))
)
row_energy = mc.register_rule(
    lambda x, w: (x * x * w).sum(1),
    "ij,j->i",
    reduce="sum",
    derivative=lambda g, y, x, w: (2 * g[:, None] * x * w, g @ (x * x)),
)


@program
def users_rule(d):
    m, n = d.length(), d.length()
    return lambda a, w: (softmax(a), row_energy(a, w)), d.array((m, n), ("f8",)), d.array((n,), ("f8",))
