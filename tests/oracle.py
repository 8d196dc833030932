"""Inputs that differ by rank and position, and NumPy's answer to each collective."""

import ml_dtypes
import numpy as np

from mpicoll.algorithms.choice import ALGORITHMS, Tree

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DTYPES = [
    *map(np.dtype, ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "g", "c8", "c16"]),
    BFLOAT16,
]
REDUCERS = {
    "sum": np.sum,
    "mean": np.mean,
    "sum_sqr": lambda stack, axis: np.sum(np.square(stack.astype(np.sum(stack[:0]).dtype)), axis),
    "prod": np.prod,
    "min": np.min,
    "max": np.max,
    "any": np.any,
    "all": np.all,
    "bitwise_and": np.bitwise_and.reduce,
    "bitwise_or": np.bitwise_or.reduce,
    "bitwise_xor": np.bitwise_xor.reduce,
}
REDUCTIONS = ["allreduce", "reduce", "reduce_scatter", "scan"]
MOVEMENTS = ["broadcast", "allgather", "gather", "scatter", "alltoall"]
LAYOUTS = ["c", "fortran", "strided", "reversed", "swapped"]


def algorithms_of(collective):
    named = [name for name, table in ALGORITHMS.items() if collective in table]
    return ["auto", *named, *([Tree(3)] if "tree" in named else [])]


def ops_of(dtype):
    return [op for op in REDUCERS if dtype.kind in "biu" or not op.startswith("bitwise")]


def data(rank, shape, dtype=np.float32, seed=0):
    """Integers of their whole range. Floats are small whole numbers, so that any order of combining gives the same."""
    rng, dtype = np.random.default_rng([seed, rank]), np.dtype(dtype)
    if dtype.kind in "iu":
        limit = np.iinfo(dtype if dtype.itemsize < 8 else dtype.kind + "4")
        return np.asarray(rng.integers(limit.min, limit.max, shape, endpoint=True)).astype(dtype)
    values = np.asarray(rng.integers(0 if dtype.kind == "b" else -5, 2 if dtype.kind == "b" else 6, shape))
    return np.asarray(values + 1j * rng.integers(-2, 3, shape) if dtype.kind == "c" else values).astype(dtype)


def inputs(size, shape, dtype=np.float32, seed=0):
    return [data(rank, shape, dtype, seed) for rank in range(size)]


def laid_out(array, layout):
    """The same values, otherwise arranged in memory."""
    if layout == "swapped" and array.dtype != BFLOAT16:
        return array.astype(array.dtype.newbyteorder())
    if layout == "c" or array.ndim == 0:
        return array.copy()
    if layout == "strided":
        return np.repeat(array, 2, axis=-1)[..., ::2]
    return array[::-1].copy()[::-1] if layout == "reversed" else array.copy(order="F")


def reduced(xs, op="sum"):
    stack = np.stack(xs)
    is_half = stack.dtype in (np.float16, BFLOAT16)
    with np.errstate(all="ignore"):
        result = np.asarray(REDUCERS[op](stack.astype(np.float32) if is_half else stack, axis=0))
        return result.astype(stack.dtype) if is_half and result.dtype != bool else result


def expected(collective, xs, rank, op="sum", root=0, axis=0, exclusive=False):
    size = len(xs)
    if (collective in ("reduce", "gather") and rank != root) or (exclusive and rank == 0):
        return None
    return {
        "allreduce": lambda: reduced(xs, op),
        "reduce": lambda: reduced(xs, op),
        "reduce_scatter": lambda: np.array_split(reduced(xs, op), size, axis)[rank],
        "scan": lambda: reduced(xs[: rank + (not exclusive)], op),
        "broadcast": lambda: xs[root],
        "allgather": lambda: np.concatenate([np.atleast_1d(x) for x in xs], axis),
        "gather": lambda: np.concatenate([np.atleast_1d(x) for x in xs], axis),
        "scatter": lambda: np.array_split(xs[root], size, axis)[rank],
        "alltoall": lambda: np.concatenate([np.array_split(x, size)[rank] for x in xs]),
    }[collective]()


def assert_same(result, wanted):
    if wanted is None:
        assert result is None
        return
    assert (result.shape, result.dtype.name) == (wanted.shape, wanted.dtype.name)
    if wanted.dtype.kind == "c":  # NumPy's complex mean multiplies by a rounded reciprocal
        np.testing.assert_allclose(result, wanted, rtol=4 * np.finfo(wanted.dtype).eps)
    elif wanted.dtype == BFLOAT16:
        np.testing.assert_array_equal(result.astype(np.float32), wanted.astype(np.float32))
    elif not np.array_equal(result, wanted):
        np.testing.assert_array_equal(result, wanted)
