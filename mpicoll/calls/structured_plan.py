"""Gathering and reducing `Ragged` and `SparseRows`. To be broadcast, sent or dealt, they go as parcels."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mpicoll.calls.description import Call, Plan, require_equal
from mpicoll.calls.inner import Operand, is_reduction, like, on_own_arrays, op_of
from mpicoll.calls.movement import describe_movement
from mpicoll.calls.refusal import failing_together
from mpicoll.calls.session import inner_calls
from mpicoll.errors import ArgumentTypeError
from mpicoll.payloads import foreign
from mpicoll.payloads.filling import filler
from mpicoll.payloads.structured import Ragged, SparseRows, StructuredSpec, spread
from mpicoll.reduction.ops import Op
from mpicoll.transport.group import Group


def check_structured(call: Call, specs: list[StructuredSpec]) -> None:
    kind, options = specs[0].kind, dict(call.options)
    require_equal("the kind of value that they pass", (spec.kind for spec in specs))
    require_equal("the number of levels" if kind == "Ragged" else "height", (spec.extent for spec in specs))
    for field, what in [("row_shape", "row shape"), ("dtype", "dtype"), ("device", "device"), ("offsets", "offsets")]:
        require_equal(what, (getattr(spec, field) for spec in specs))
    if call.name == "reduce_scatter":
        raise ArgumentTypeError(f"reduce_scatter cannot take a {kind}: use reduce, and then scatter")
    specs[0].require_row_axis(options.get("axis", 0))


def plan_structured(group: Group, calls: list[Call], digest: int) -> Plan:
    own = calls[group.rank]
    check_structured(own, [call.x for call in calls])
    return _StructuredPlan(group, own, digest)


class _StructuredPlan:
    def __init__(self, group: Group, call: Call, digest: int) -> None:
        self._group, self._call, self._digest, self._inner = group, call, digest, inner_calls(group)

    def __call__(self, x: Operand, out: Any) -> Any:
        if not is_reduction(self._call):
            finish = self._gather(x)
        else:
            finish = self._reduce_ragged(x) if isinstance(x.value, Ragged) else self._reduce_rows(x)
        with failing_together(self._group, self._call):
            result = finish()
            fill = filler(None if result is None else out, result, casts=is_reduction(self._call))
        return fill()

    def _on_values(self, x: Operand, values: Callable[[], Any]) -> Any:
        """The same call, on an array that may fail to be made."""
        library, (describe, options) = foreign.library_of(x.value.values), like(self._call, x, axis=0)
        options = on_own_arrays(describe, options, library)
        result = self._inner(lambda group: describe(group, foreign.unwrap(values())[0], None, *options))
        return foreign.from_numpy(result, library)

    def _gather(self, x: Operand) -> Callable[[], Any]:
        own, options = x.value._index(), like(self._call, x, axis=0)[1]
        self._group.agree(self._digest)
        index = [self._inner(describe_movement, part, None, *options) for part in own]
        values = self._on_values(x, lambda: x.value.values)
        return lambda: None if values is None else x.value._rebuilt(values, index)

    def _reduce_ragged(self, x: Operand) -> Callable[[], Any]:
        self._group.agree(self._digest)
        values = self._on_values(x, lambda: x.value.values)
        return lambda: None if values is None else Ragged(values, x.value.levels)

    def _reduce_rows(self, x: Operand) -> Callable[[], Any]:
        """Reduces the dense forms, less the rows that no rank has. Every op that is allowed leaves those zero."""
        _require_zeros_to_stay(op_of(x), self._call.x.dtype)
        own = x.value.coalesce()
        self._group.agree(self._digest)
        everyones = self._inner(describe_movement, own.rows, None, "allgather", self._call.option("algorithm"))
        rows = everyones[:0]

        def spread_over_all_rows() -> Any:
            nonlocal rows
            merged = np.sort(everyones, kind="stable")  # which merges the ranks' sorted runs
            rows = merged[np.diff(merged, prepend=-1) > 0]
            return spread(foreign.unwrap(own.values)[0], np.searchsorted(rows, own.rows), len(rows))

        values = self._on_values(x, spread_over_all_rows)
        return lambda: None if values is None else SparseRows(values, rows, own.height)


def _require_zeros_to_stay(op: Any, dtype: np.dtype) -> None:
    if isinstance(op, Op):
        return
    zero = np.zeros(1, dtype)
    with np.errstate(all="ignore"):
        if not isinstance(op, np.ufunc) or op.signature or op(zero, zero).any():
            raise ArgumentTypeError(
                "SparseRows need a named op, or an elementwise ufunc that makes 0 of two zeros: any other function "
                "may depend on the absent rows, or fill them, so give it x.to_dense()"
            )
