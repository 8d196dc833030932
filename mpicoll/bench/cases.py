"""What is timed: a call as a user of mpicoll writes it, the same job as a user of mpi4py writes it, and the answer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from mpicoll.algorithms.choice import ALGORITHMS
from mpicoll.communicator import Communicator
from mpicoll.errors import ArgumentValueError
from mpicoll.reduction.ops import OPS
from mpicoll.transport.mpi import MPI

_MPI_CALLS = {
    "allreduce": "world.Allreduce({x}, {out}, op)",
    "reduce": "world.Reduce({x}, {out}, op)",
    "reduce_scatter": "world.Reduce_scatter_block({x}, {out}, op)",
    "scan": "world.Scan({x}, {out}, op)",
    "broadcast": "world.Bcast({out})",
    "allgather": "world.Allgather({x}, {out})",
    "gather": "world.Gather({x}, {out})",
    "scatter": "world.Scatter({x}, {out})",
    "alltoall": "world.Alltoall({x}, {out})",
    "sendrecv": "world.Sendrecv({x}, right, recvbuf={out}, source=left)",
}
_MPI_OPS = {"sum": "SUM", "mean": "SUM", "prod": "PROD", "min": "MIN", "max": "MAX"}
_REDUCTIONS = ("allreduce", "reduce", "reduce_scatter", "scan")
_PERIOD = 61


@dataclass(frozen=True)
class Case:
    collective: str = "allreduce"
    op: str = "sum"
    dtype: str = "float32"
    buffers: str = "out"
    algorithm: str = "auto"

    @classmethod
    def parse(cls, text: str) -> "Case":
        """From words joined by commas, in any order, such as `allreduce,max,float64,in-place`."""
        fields = {}
        for word in text.split(","):
            name = next((name for name, words in _WORDS.items() if word in words), None)
            if name is None:
                known = "; ".join(f"{name}: {', '.join(words)}" for name, words in _WORDS.items())
                raise ArgumentValueError(f"unknown word {word!r} in {text!r}. The words are {known}")
            fields[name] = word
        case = cls(**fields)
        if case.collective != "allreduce" and (case.buffers not in ("out", "new") or "16" in case.dtype):
            raise ArgumentValueError(f"{text!r}: only allreduce is timed with those buffers or that dtype")
        return case


_WORDS = {
    "collective": list(_MPI_CALLS),
    "op": list(_MPI_OPS),
    "dtype": ["float32", "float64", "float16", "bfloat16", "int64"],
    "buffers": ["out", "in-place", "new", "shared", "shared-in-place", "strided", "scalar"],
    "algorithm": ["auto", *ALGORITHMS],
}


class Side(NamedTuple):
    """A statement that reads `x` and leaves its result in `out`, with the names that it uses."""

    statement: str
    names: dict[str, Any]


class Contest(NamedTuple):
    ours: Side
    theirs: Side
    values: Any  # this rank's input
    answer: np.ndarray | None


def prepare_contest(case: Case, comm: Communicator, nbytes: int) -> Contest:
    """`nbytes` is the size of each rank's input, rounded up so that the MPI's equal blocks can cut it."""
    if case.dtype == "bfloat16":
        import ml_dtypes  # noqa: F401 - teaches NumPy the name
    dtype, cut = np.dtype(case.dtype), case.collective in ("reduce_scatter", "scatter", "alltoall")
    length = max(1, nbytes // dtype.itemsize) if case.buffers != "scalar" else 1
    length += -length % comm.size if cut else 0

    def values_of(rank: int) -> np.ndarray:
        return np.resize(((np.arange(_PERIOD) * (rank + 1) + rank) % 23).astype(dtype), length)

    answer = _answer(case, [values_of(rank) for rank in range(comm.size)], comm.rank)
    return Contest(
        _ours(case, comm, _buffers(case, length, dtype, answer, comm.empty if "shared" in case.buffers else np.empty)),
        _theirs(case, comm, _buffers(case, length, dtype, answer, np.empty)),
        values_of(comm.rank),
        answer,
    )


def _answer(case: Case, xs: list[np.ndarray], rank: int) -> np.ndarray | None:
    name, size = case.collective, len(xs)
    if name in ("reduce", "gather") and rank:
        return None
    if name in _REDUCTIONS:
        xs = xs[: rank + 1] if name == "scan" else xs
        whole = (reduce(OPS[case.op].combine, xs) / (len(xs) if case.op == "mean" else 1)).astype(xs[0].dtype)
    elif name == "alltoall":
        whole = np.concatenate([np.split(x, size)[rank] for x in xs])
    else:
        whole = np.concatenate(xs) if name.endswith("gather") else xs[rank - 1 if name == "sendrecv" else 0]
    return np.split(whole, size)[rank].copy() if name.endswith("scatter") else whole


def _buffers(
    case: Case, length: int, dtype: np.dtype, answer: np.ndarray | None, empty: Callable[..., np.ndarray]
) -> dict[str, Any]:
    x = empty(2 * length, dtype)[::2] if case.buffers == "strided" else empty(length, dtype)
    in_place = "in-place" in case.buffers or (case.collective == "broadcast" and case.buffers == "out")
    return {"x": x, "out": x if in_place else None if answer is None else empty(answer.shape, dtype), "np": np}


def _ours(case: Case, comm: Communicator, names: dict[str, Any]) -> Side:
    arguments = ["number" if case.buffers == "scalar" else "x"]
    arguments += [repr(case.op)] if case.collective in _REDUCTIONS and case.op != "sum" else []
    arguments += ["right", "left"] if case.collective == "sendrecv" else []
    arguments += [f"algorithm={case.algorithm!r}"] if case.algorithm != "auto" else []
    fresh = case.buffers in ("new", "scalar")
    call = f"comm.{case.collective}({', '.join(arguments if fresh else [*arguments, 'out=out'])})"
    return Side(f"out = {call}" if fresh else call, names | _neighbours(comm) | {"comm": comm})


def _theirs(case: Case, comm: Communicator, names: dict[str, Any]) -> Side:
    x, out, before, after = "x", "out", [], []
    if case.buffers == "new" and names["out"] is not None:
        before = [
            "out = x.copy()" if case.collective == "broadcast" and comm.rank == 0 else "out = np.empty(shape, dtype)"
        ]
        names |= {"shape": names["out"].shape, "dtype": names["out"].dtype}
    if names["x"].itemsize == 2:  # MPI has no half precision
        x, out, names["wide"] = "MPI.IN_PLACE", "wide", np.empty(names["x"].shape, np.float32)
        before, after = [*before, "wide[:] = x"], ["out[:] = wide"]
    elif "in-place" in case.buffers:
        x = "MPI.IN_PLACE"
    elif case.buffers == "strided":
        x = "np.ascontiguousarray(x)"
    call = _MPI_CALLS[case.collective].format(x=x, out=out)
    if case.buffers == "scalar":
        call = "out = world.allreduce(number, op)"
    if case.op == "mean" and names["out"] is not None:
        after.insert(0, f"{out} /= {comm.rank + 1 if case.collective == 'scan' else comm.size}")
    extra = {"world": MPI.COMM_WORLD, "MPI": MPI, "op": getattr(MPI, _MPI_OPS[case.op])}
    return Side("; ".join([*before, call, *after]), names | _neighbours(comm) | extra)


def _neighbours(comm: Communicator) -> dict[str, Any]:
    return {"left": (comm.rank - 1) % comm.size, "right": (comm.rank + 1) % comm.size, "number": float(comm.rank)}
