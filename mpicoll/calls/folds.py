"""Reductions by the user's own function, which gets whole arrays, in rank order."""

import zlib
from collections.abc import Sequence
from functools import partial, reduce
from math import prod
from types import CodeType
from typing import Any

import numpy as np

from mpicoll.calls.description import Call
from mpicoll.calls.refusal import failing_together
from mpicoll.errors import ArgumentTypeError, ArgumentValueError
from mpicoll.payloads.devices import namespace
from mpicoll.payloads.filling import copy_into
from mpicoll.payloads.foreign import OnOwnArrays
from mpicoll.reduction.kernels import Kernel
from mpicoll.reduction.ops import Fold
from mpicoll.reduction.types import Form
from mpicoll.transport.group import Group
from mpicoll.transport.task import Task


def name_function(function: Fold) -> str:
    """What ranks compare, since a function cannot be sent."""
    if isinstance(function, OnOwnArrays | partial):
        return name_function(function.function if isinstance(function, OnOwnArrays) else function.func)
    name = getattr(function, "__name__", type(function).__name__)
    code = getattr(function, "__code__", None)
    return f"function {name}" + (f" with checksum {_checksum(code):08x}" if code else "")


def _checksum(code: CodeType) -> int:
    """Of what the code does, wherever it was written. A set is left out, since its order differs between processes."""
    constants = [
        _checksum(each) if isinstance(each, CodeType) else each
        for each in code.co_consts
        if not isinstance(each, frozenset)
    ]
    return zlib.crc32(code.co_code + repr((code.co_names, constants)).encode())


class FoldPlan:
    """The plan, and its job's combiner. Its input is the array and the function."""

    def __init__(
        self, group: Group, call: Call, task: Task, source: np.dtype, shape: tuple[int, ...] | None, digest: int
    ) -> None:
        self._group, self._call, self._shape = group, call, shape
        self._dtype = source if call.option("dtype") is None else call.option("dtype")
        if self._dtype.hasobject:
            raise ArgumentTypeError("arrays of Python objects cannot be reduced")
        if call.out and not np.can_cast(self._dtype, call.out.dtype, "same_kind"):
            raise ArgumentTypeError(f"the result is {self._dtype}, which an out of {call.out.dtype} cannot hold")
        self._function: Fold | None = None
        self._failure: Exception | None = None
        # The function must see whole arrays, so every rank gets the whole result and keeps its part.
        self._scatters = task.collective == "reduce_scatter"
        whole = Task.of("allreduce" if self._scatters else task.collective, [prod(call.x.shape)])
        self._job = group.job(
            whole._replace(root=task.root, algorithm=task.algorithm, combiner=self, ordered=True, device=task.device),
            digest,
        )

    def itemsize(self, form: Form) -> int:
        return self._dtype.itemsize

    def address(self, sources: tuple[Form, ...], targets: tuple[Form, ...]) -> None:
        return None

    def kernel(self, sources: tuple[Form, ...], targets: tuple[Form, ...]) -> Kernel:
        return partial(self._combine, sources)

    def _combine(self, sources: tuple[Form, ...], buffers: Sequence[np.ndarray], count: int) -> None:
        *operands, target = (buffer.view(self._dtype).reshape(self._call.x.shape) for buffer in buffers)
        try:
            target[...] = reduce(self._apply, operands)
        except Exception as failure:  # the transfer goes on, so that the ranks stay in step and can all be told
            self._failure = self._failure or failure

    def _apply(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        assert self._function is not None
        value = namespace(left).asarray(self._function(left, right))
        if value.shape != left.shape:
            raise ArgumentValueError(f"op returned shape {value.shape} for arrays of shape {left.shape}")
        if not np.can_cast(value.dtype, self._dtype, "same_kind"):
            raise ArgumentTypeError(
                f"op returned {value.dtype} for {self._dtype} arrays: pass dtype=np.{value.dtype.name}"
            )
        return value

    def __call__(self, operand: tuple[np.ndarray, Fold], out: np.ndarray | None) -> Any:
        x, self._function = operand
        source = namespace(x).array(x, self._dtype, order="C")  # a copy, in case the function writes to its arguments
        result = None if self._shape is None else np.empty_like(source)
        try:
            self._job.run(source, result)
            with failing_together(self._group, self._call):
                if self._failure:
                    raise self._failure
        finally:
            self._function = self._failure = None
        if result is not None and self._scatters:
            result = np.array_split(result, self._group.size, self._call.option("axis"))[self._group.rank].copy()
        if result is None or out is None:
            return result[()] if result is not None and self._call.x.scalar else result
        copy_into(out, result)
        return out
