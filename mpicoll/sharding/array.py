"""The array that holds data: this rank's piece, and the spec of the whole."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll.errors import ArgumentTypeError, ArgumentValueError
from mpicoll.payloads.devices import namespace, on_gpu, to_host
from mpicoll.sharding import strides
from mpicoll.sharding.agreement import Agreement
from mpicoll.sharding.base import ArrayBase, Clock
from mpicoll.sharding.execution import chosen_program, finished, natural_program, one_of
from mpicoll.sharding.layout import Layout, Spec, as_axes
from mpicoll.sharding.mesh import Mesh, remembered
from mpicoll.sharding.ops.indexing import in_index_order
from mpicoll.sharding.ops.shapes import Reshape, pin
from mpicoll.sharding.rule import Operand, Overwrite, Rule, Step, as_array, as_operand, describe
from mpicoll.sharding.transfer import move, move_to_new_memory


class ShardedArray(ArrayBase):
    """An array spread over a mesh. NumPy's functions, operators and methods work on it, called by all ranks."""

    _level = 0
    _in_place_of_input = False  # whether the op that made it moved nothing, so that a view can share memory
    _settled: tuple[Spec, Any] | None = None  # a pending reduction's last finished layout, and its piece

    def __init__(self, piece: Any, spec: Spec) -> None:
        self._piece, self._spec = piece, spec

    @property
    def layout(self) -> Layout:
        return self._spec.layout

    @property
    def mesh(self) -> Mesh:
        return self._spec.layout.mesh

    @property
    def spec(self) -> Spec:
        """The array without its data, as `mc.propagate` takes it."""
        return self._spec

    @property
    def local_slices(self) -> tuple[slice, ...]:
        """Where `local` lies in the whole array."""
        return self._spec.box(self.mesh.communicator().rank)

    @property
    def local(self) -> Any:
        """This rank's piece. It is read-only where a write to it could not reach the array that this is a view of."""
        self._refresh()
        if self.layout.pending:
            raise ArgumentValueError(
                f"{self!r} has only parts of its values until that is finished: use reshard({self.layout.spec}).local"
            )
        root = self
        while root._origin is not None and root._shares_memory:
            root = root._origin[0]
        if (self._writable and root._origin is None) or on_gpu(self._piece):
            return self._piece
        piece = self._piece.view()
        piece.flags.writeable = False
        return piece

    def __repr__(self) -> str:
        return f"{self._spec} = {self}" if self._is_number() else repr(self._spec)

    def __str__(self) -> str:
        return str(to_host(self._piece)[()]) if self._is_number() else repr(self._spec)

    def _is_number(self) -> bool:
        current = self._clock is None or self._origin is None or self._seen == self._clock.time
        return not self.ndim and not self.layout.pending and current

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        is_into_plain = "out" in options and not isinstance(options["out"][0], Operand | None)
        if is_into_plain and any(found := [isinstance(x, ShardedArray) and x._is_number() for x in inputs]):
            # As in `plain /= a.sum()`. Every rank has that number.
            numbers = (x._number() if is_number else x for x, is_number in zip(inputs, found, strict=True))
            return getattr(ufunc, method)(*numbers, **options)
        return super().__array_ufunc__(ufunc, method, *inputs, **options)

    def draw(self) -> str:
        """A grid of which ranks hold what."""
        return self._spec.draw()

    def __reduce__(self) -> Any:
        raise ArgumentTypeError(f"{self!r} cannot be pickled or sent: use gather(), local or mc.save")

    def _apply(self, rule: Rule, operands: Sequence[Any]) -> ShardedArray:
        specs, pieces = _unpacked(operands)
        program = natural_program(rule, *specs)
        if program.check:
            program.check(*operands)
        for position, spec in program.finishing:
            pieces[position] = operands[position]._finished_in(spec)
        result = ShardedArray(program.run(pieces, self._piece), program.output)
        result._in_place_of_input = program.stays
        return result

    def _finished_in(self, spec: Spec) -> Any:
        """Parts cannot change, so ops that use them one after another share one collective."""
        if self._settled is None or self._settled[0] != spec:
            self._settled = spec, move(self._piece, self._spec, spec)
        return self._settled[1]

    def _view(self, rule: Rule) -> ShardedArray:
        view = super()._view(rule)
        view._shares_memory = view._in_place_of_input and rule.aliases(self._piece)
        return view

    def _become(self, other: ShardedArray) -> None:
        assert self._origin is not None
        base, rule = self._origin
        self._piece, self._spec, self._settled = other._piece, other._spec, None
        self._shares_memory = other._in_place_of_input and rule.aliases(base._piece)

    def _overwrite(self, rule: Overwrite, operands: Sequence[Any]) -> None:
        specs, pieces = _unpacked((self, *operands))
        program = natural_program(rule, *specs)
        if program.check:
            program.check(self, *operands)
        for position, spec in program.finishing:
            pieces[position] = (
                operands[position - 1]._finished_in(spec) if position else move(pieces[0], specs[0], spec)
            )
        pieces = program.laid_out(pieces, self._piece)
        if self._clock is not None and self._clock.snapshots:
            for snapshot in list(self._clock.snapshots.values()):
                snapshot._piece = snapshot._piece.copy()
            self._clock.snapshots.clear()
        if self._spec.layout.pending:
            self._piece, self._spec, self._settled = pieces[0], program.output, None
        rule.write(program.place, *pieces)

    def _frozen(self) -> ShardedArray:
        """The value as it is now, which shares memory with this array until that is next written."""
        self._refresh()
        snapshot = ShardedArray(self._piece, self._spec)
        self._clock = snapshot._clock = clock = self._clock or Clock()
        clock.snapshots = clock.snapshots or weakref.WeakValueDictionary()
        clock.snapshots[id(snapshot)] = snapshot
        return snapshot

    def _holding(self, values: Any) -> Any:
        """A new array of these values, laid out like this one."""
        if isinstance(values, Operand) and not isinstance(values, ShardedArray):
            return values
        (spec,), (piece,), target = *_unpacked([as_array(values)]), finished(self._spec)
        return ShardedArray(namespace(self._piece).asarray(move_to_new_memory(piece, spec, target)), target)

    def _selected(self, mask: Any) -> Any:
        if isinstance(mask, Operand) and not isinstance(mask, ShardedArray):
            return super()._selected(mask)
        shape = (mask.size, *self.shape[mask.ndim :])
        self._refresh()
        # Flattening would undo the cuts of inner dimensions, so they pass to the first that can take them.
        cuts, outer = list(self.layout.axes), next((dim for dim in range(mask.ndim) if self.shape[dim] > 1), 0)
        spread = self
        if any(cuts[outer + 1 : mask.ndim]):
            cuts[: mask.ndim] = [sum(cuts[: mask.ndim], ()) if dim == outer else () for dim in range(mask.ndim)]
            spread = moved(self, self._spec.with_layout(Layout(self.mesh, cuts)))
            mask = moved(mask, Spec(mask.shape, Layout(self.mesh, cuts[: mask.ndim]), bool))
        rows = Reshape(shape)(spread)
        rows = moved(rows, finished(rows._spec))
        mesh, axes = self.mesh, rows.layout.axes
        marks = Spec(mask.size, Layout(mesh, axes[:1], bounds=rows.layout.bounds[:1]), bool)
        piece = rows._piece[namespace(rows._piece).asarray(moved(mask.reshape(-1), marks)._piece)]
        lengths = mesh.communicator().allgather(len(piece)) if axes[0] else np.array([len(piece)])
        counts = lengths[mesh.members(axes[0], 0)].tolist()
        layout = Layout(mesh, axes, bounds=(np.cumsum([0, *counts]).tolist(), *rows.layout.bounds[1:]))
        result = ShardedArray(piece, Spec((sum(counts), *shape[1:]), layout, self.dtype))
        return in_index_order(result, self, 0, mask.ndim)

    def reshard(self, spec: Any) -> ShardedArray:
        """Collective. A copy in another layout: a spec such as `(None, "x")`, or a `Layout`."""
        with Agreement(self.mesh.communicator(), "reshard") as agreement:
            target, agreement.about = _resharding(self._spec, spec if isinstance(spec, Layout) else as_axes(spec))
        self._refresh()
        result = ShardedArray(move_to_new_memory(self._piece, self._spec, target), target)
        return strides.like(result, self) if self._permuted or self._is_array else result

    def gather(self, root: int | None = None) -> Any:
        """Collective. The whole array as a new NumPy or CuPy array, on every rank, or on `root` with None elsewhere."""
        self._refresh()
        spec, comm = self._spec, self.mesh.communicator()
        if root is None and not (spec.layout.pending or any(spec.layout.axes)):
            return self._piece.copy()
        with Agreement(comm, "gather") as agreement:
            target, agreement.about = _gathering(spec, None if root is None else as_root(root, self.mesh))
        whole = move_to_new_memory(self._piece, spec, target)
        return whole if root is None or root == comm.rank else None

    def tolist(self) -> Any:
        return self.gather().tolist()

    def item(self, *index: Any) -> Any:
        if not index and self.size != 1:
            raise ArgumentValueError(f"can only convert an array of size 1 to a Python scalar, not {self!r}")
        where = index[0] if len(index) == 1 else index
        if index and not isinstance(where, tuple):
            where = np.unravel_index(range(self.size)[where], self.shape)
        return (self[where] if index else self).gather().item()

    def _number(self) -> Any:
        if self.ndim:
            raise ArgumentTypeError(f"only a 0-d array can be converted to a Python scalar, not {self!r}: see gather()")
        return to_host(self.gather())[()]

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ArgumentValueError(f"the truth value of {self!r} is ambiguous: use a.any() or a.all()")
        return bool(self.item())

    def __float__(self) -> float:
        return float(self._number())

    def __int__(self) -> int:
        return int(self._number())

    def __complex__(self) -> complex:
        return complex(self._number())

    def __index__(self) -> int:
        return operator.index(self._number())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._number(), digits)

    def __format__(self, form: str) -> str:
        return format(self._number(), form) if form else str(self)


def as_root(root: Any, mesh: Mesh) -> int:
    if not 0 <= operator.index(root) < mesh.size:
        raise ArgumentValueError(f"root must be from 0 to {mesh.size - 1}, not {root}")
    return operator.index(root)


def held_by(root: int, spec: Spec) -> Spec:
    """The whole array on one rank, as a cut in which all other pieces are empty."""
    mesh, rest = spec.layout.mesh, [None] * (spec.ndim - 1)
    if not spec.ndim:
        return spec.replicated(mesh)
    bounds = [0] * (root + 1) + [spec.shape[0]] * (mesh.size - root)
    return spec.with_layout(Layout(mesh, [mesh.names, *rest], bounds=[bounds, *rest]))


def full_text(spec: Spec) -> str:
    return f"{spec.dtype} {spec.shape} in {spec.layout}"


@remembered
def _resharding(source: Spec, spec: Any) -> tuple[Spec, str]:
    target = source.with_layout(pin(spec).on(source.layout.mesh))
    if target.layout.mesh.comm is not source.layout.mesh.comm:
        raise ArgumentValueError(f"{target.layout.mesh} was not made by the communicator of the array's own mesh")
    return one_of(target), f"{full_text(source)} to {target.layout}"


@remembered
def _gathering(source: Spec, root: int | None) -> tuple[Spec, str]:
    target = source.replicated(source.layout.mesh) if root is None else held_by(root, source)
    return target, f"{full_text(source)} with root={root}"


def _unpacked(operands: Sequence[Any]) -> tuple[list[Spec], list[Any]]:
    specs, pieces = [], []
    for operand in operands:
        if type(operand) is ShardedArray:
            if operand._origin is not None:
                operand._refresh()
            specs.append(operand._spec)
            pieces.append(operand._piece)
        else:
            pieces.append(as_operand(operand))
            specs.append(describe(pieces[-1]))
    return specs, pieces


def run_step(step: Step, operands: Sequence[Any], in_place: bool = False) -> ShardedArray:
    """Run an op under chosen layouts, on sharded arrays, plain arrays and numbers.

    A view shares its input's memory, and so does the result of an `Overwrite` that runs `in_place`.
    """
    specs, pieces = _unpacked(operands)
    like = next((piece for piece in pieces if on_gpu(piece)), None)
    program = chosen_program(step, *specs)
    if not (in_place and isinstance(step.rule, Overwrite)):
        return ShardedArray(program.run(pieces, like), program.output)
    step.rule.write(program.place, *program.laid_out(pieces, like))
    return ShardedArray(pieces[0], program.output)


def moved(array: Any, spec: Spec) -> ShardedArray:
    """A sharded or plain array in this spec's layout. It shares memory with `array` if nothing had to be sent."""
    (source,), (piece,) = _unpacked([as_array(array)])
    return ShardedArray(move(piece, source, spec), spec)
