"""Makes sharded arrays. Every function here is collective, and no rank builds more than its own piece."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mpicoll.errors import ArgumentTypeError, ArgumentValueError, ValueMismatchError, name_ranks
from mpicoll.payloads.devices import namespace
from mpicoll.reduction.types import kind
from mpicoll.sharding.agreement import Agreement, checksum
from mpicoll.sharding.array import ShardedArray, as_root, full_text, held_by
from mpicoll.sharding.layout import Box, Layout, Shape, Spec, as_shape, box_shape
from mpicoll.sharding.mesh import Mesh
from mpicoll.sharding.ops.shapes import pin
from mpicoll.sharding.routes import carrier
from mpicoll.sharding.rule import as_array
from mpicoll.sharding.strides import as_zero_d_array
from mpicoll.sharding.transfer import move, move_to_new_memory

Source = Callable[[int, int], np.ndarray]  # given a place in the flattened array and a count, those elements
_BLOCK = 1 << 16  # elements asked of a source at a time
_SKIPPED = 512  # elements that it is quicker to take and drop than to ask again after them


def agreement_on(mesh: Any, call: str) -> Agreement:
    if not isinstance(mesh, Mesh):
        raise ArgumentTypeError(f"{call} needs a mesh, such as comm.mesh(x=4), not {type(mesh).__name__}")
    return Agreement(mesh.communicator(), call)


def layout_on(mesh: Mesh, spec: Any) -> Layout:
    layout = pin(spec).on(mesh)
    if layout.mesh != mesh:
        raise ArgumentValueError(f"{layout} is not on the given mesh, {mesh}")
    return layout


def spec_on(mesh: Mesh, spec: Any, shape: Any, dtype: Any) -> Spec:
    if np.dtype(dtype).hasobject or not np.dtype(dtype).itemsize:
        raise ArgumentTypeError(f"a sharded array cannot have dtype {np.dtype(dtype)}")
    return Spec(shape, layout_on(mesh, spec), dtype)


def created(call: Agreement, spec: Spec, make: Callable[[Box], Any], like: Any) -> ShardedArray:
    """Inside the agreement: the array whose pieces `make` gives. Beginning a pending reduction sends nothing."""
    call.about += f" {full_text(spec)}"
    whole = spec.finished()
    return as_zero_d_array(
        ShardedArray(move(namespace(like).asarray(make(whole.box(call.comm.rank))), whole, spec), spec)
    )


def fill_box(piece: np.ndarray, box: Box, shape: Shape, source: Source, start: int = 0) -> np.ndarray:
    """Fill a piece from a source of the whole array's elements in C order, asking for little beyond the box."""
    if not shape or not piece.size:
        piece[...] = source(start, piece.size).reshape(piece.shape)
        return piece
    row = math.prod(shape[1:])
    if row > _BLOCK or row - piece[0].size > _SKIPPED:
        for index in range(len(piece)):
            fill_box(piece[index], box[1:], shape[1:], source, start + (box[0].start + index) * row)
        return piece
    for first in range(0, len(piece), _BLOCK // row):
        rows = piece[first : first + _BLOCK // row]
        block = source(start + (box[0].start + first) * row, len(rows) * row)
        rows[...] = block.reshape(len(rows), *shape[1:])[(slice(None), *box[1:])]
    return piece


def _from_source(call: Agreement, spec: Spec, source: Source, like: Any) -> ShardedArray:
    return created(
        call, spec, lambda box: fill_box(np.empty(box_shape(box), spec.dtype), box, spec.shape, source), like
    )


def _require_equal(checksums: np.ndarray, groups: np.ndarray, problem: str) -> None:
    """Ranks in the same group must have the same checksum."""
    for group in np.unique(groups) if len(set(zip(groups, checksums, strict=True))) > len(set(groups)) else ():
        versions = [
            np.flatnonzero((groups == group) & (checksums == one)) for one in dict.fromkeys(checksums[groups == group])
        ]
        if len(versions) > 1:
            raise ValueMismatchError(problem.format(" against ".join(name_ranks(ranks.tolist()) for ranks in versions)))


def shard(data: Any, mesh: Mesh, spec: Any, *, root: int | None = None) -> ShardedArray:
    """A copy of `data`, cut as `spec` says. Every rank must hold the same data, unless `root` names one that does."""
    if isinstance(data, ShardedArray) and root is None:
        return data.reshard(layout_on(mesh, spec))
    with agreement_on(mesh, "shard") as call:
        comm, call.about = (
            call.comm,
            f"{layout_on(mesh, spec)} with root={root if root is None else as_root(root, mesh)}",
        )
        if root is None or root == comm.rank:
            data = as_array(np.asarray(data) if isinstance(data, ShardedArray) else data)
            target = spec_on(mesh, spec, data.shape, data.dtype)
        if root is None:
            result = created(call, target, lambda box: data[(*box, ...)].copy(), data)
            own = checksum(data) if comm.size > 1 else 0
    if root is None:
        advice = "shard was given different data: {}. Pass root= to take one rank's, or use mc.from_local"
        _require_equal(comm.allgather(own), np.zeros(comm.size), advice)
        return result
    # An empty array brings the other ranks the dtype, and puts them on the root's kind of device.
    shape, empty = comm.broadcast(
        (data.shape, namespace(data).empty(0, data.dtype)) if comm.rank == root else None, root=root
    )
    target = spec_on(mesh, spec, tuple(shape), empty.dtype)
    source = held_by(root, target)
    if not target.ndim:
        data = comm.broadcast(data, root=root)
    elif comm.rank != root:
        data = empty.reshape(box_shape(source.box(comm.rank)))
    return as_zero_d_array(ShardedArray(move_to_new_memory(data, source, target), target))


def from_local(piece: Any, mesh: Mesh, spec: Any) -> ShardedArray:
    """The array made of each rank's piece, which is not copied. Pieces may have any length along a cut dimension.

    With a `Layout` that has a reduction pending, the pieces along those mesh axes are its parts, and are copied.
    """
    with agreement_on(mesh, "from_local") as call:
        piece, layout = as_array(piece), layout_on(mesh, spec)
        spec_on(mesh, layout.axes, piece.shape, piece.dtype)
        call.about = f"a {piece.ndim}-d {namespace(piece).__name__} piece of {piece.dtype} in {layout}"
        owners = mesh.index((*layout.cutting, *layout.pending))
        own = checksum(piece) if len(set(owners)) < mesh.size else 0
    reports = call.comm.allgather(np.array([[*piece.shape, own]], np.int64))
    bounds = []
    for dim, axes in enumerate(layout.axes):
        lengths, index = np.zeros(mesh.count(axes), np.int64), mesh.index(axes)
        lengths[index] = reports[:, dim]
        if len(odd := np.flatnonzero(lengths[index] != reports[:, dim])):
            one, other = odd[0], np.flatnonzero(index == index[odd[0]])[-1]
            raise ValueMismatchError(
                f"from_local: under spec {layout.spec}, rank {one} and rank {other} need the same length in dimension "
                f"{dim}, but have shapes {tuple(reports[one, :-1].tolist())} and {tuple(reports[other, :-1].tolist())}"
            )
        bounds.append(np.cumsum([0, *lengths]).tolist())
    _require_equal(reports[:, -1], owners, f"from_local: pieces that spec {layout.spec} makes copies differ: {{}}")
    layout = Layout(mesh, layout.axes, layout.partial, bounds=bounds, divisor=layout.divisor)
    whole = Spec([ends[-1] for ends in bounds], layout, piece.dtype)
    copies = bool(layout.pending) or not getattr(piece.flags, "writeable", True)
    return as_zero_d_array(ShardedArray(piece.astype(carrier(whole), copy=copies), whole))


def _around_mesh(arguments: tuple[Any, ...], mesh: Any, spec: Any) -> tuple[list[Any], Any, Any]:
    """The other arguments, the mesh and the spec, wherever the pair stands among them."""
    at = next((position for position, item in enumerate(arguments) if isinstance(item, Mesh)), None)
    if at is None:
        return list(arguments), mesh, spec
    return [*arguments[:at], *arguments[at + 2 :]], arguments[at], (*arguments, spec)[at + 1]


def full(
    shape: Any,
    *arguments: Any,
    fill_value: Any = None,
    mesh: Mesh | None = None,
    spec: Any = None,
    dtype: DTypeLike | None = None,
    like: Any = None,
) -> ShardedArray:
    """`full(shape, fill_value, mesh, spec)`. With a CuPy array as `like`, the pieces are on the GPU."""
    values, grid, spec = _around_mesh(arguments, mesh, spec)
    with agreement_on(grid, "full") as call:
        if len(values) + (fill_value is not None) != 1:
            raise ArgumentTypeError("the arguments are shape, fill_value, mesh and spec")
        value = np.array(values[0] if values else fill_value, dtype)
        target = spec_on(grid, spec, shape, value.dtype)
        call.about = f"{value if not value.ndim else checksum(value)} as"
        whole: Any = np.broadcast_to(value, target.shape)
        return created(call, target, lambda box: whole[(*box, ...)].copy(), like)


def zeros(shape: Any, mesh: Mesh, spec: Any, dtype: DTypeLike | None = float, *, like: Any = None) -> ShardedArray:
    with agreement_on(mesh, "zeros") as call:
        target = spec_on(mesh, spec, shape, dtype)
        return created(call, target, lambda box: namespace(like).zeros(box_shape(box), target.dtype), like)


def ones(shape: Any, mesh: Mesh, spec: Any, dtype: DTypeLike | None = float, *, like: Any = None) -> ShardedArray:
    return full(shape, 1, mesh, spec, dtype=float if dtype is None else dtype, like=like)


def arange(
    *arguments: Any, mesh: Mesh | None = None, spec: Any = None, dtype: DTypeLike | None = None, like: Any = None
) -> ShardedArray:
    """`arange([start,] stop[, step], mesh, spec)`. Given a shape instead, it counts through that in C order."""
    limits, grid, spec = _around_mesh(arguments, mesh, spec)
    with agreement_on(grid, "arange") as call:
        if not 1 <= len(limits) <= 3:
            raise ArgumentTypeError("the arguments are [start,] stop[, step], mesh and spec")
        shape = as_shape(limits[0]) if len(limits) == 1 and isinstance(limits[0], tuple | list) else None
        limits = limits if shape is None else [math.prod(shape)]
        start, stop, step = (0, limits[0], 1) if len(limits) == 1 else (*limits, 1)[:3]
        if step == 0:
            raise ArgumentValueError("the step cannot be zero")
        dtype = np.result_type(np.intp, *map(np.asarray, limits)) if dtype is None else dtype
        target = spec_on(grid, spec, max(math.ceil((stop - start) / step), 0) if shape is None else shape, dtype)
        # As NumPy does: convert the first two values, and go on by their difference.
        ends = np.array([start, start + step]).astype(target.dtype)
        first, second = ends.astype(np.float32) if target.dtype == np.float16 else ends
        call.about = f"{start}, {stop}, {step} as"

        def values(place: int, count: int) -> np.ndarray:
            block = first + np.arange(place, place + count).astype(first.dtype) * np.subtract(second, first)
            block[max(1 - place, 0) : max(2 - place, 0)] = second
            return block

        return _from_source(call, target, values, like)


def random(
    shape: Any, mesh: Mesh, spec: Any, dtype: DTypeLike | None = float, *, seed: Any = None, like: Any = None
) -> ShardedArray:
    """`np.random.default_rng(seed).random(shape)` under any sharding. A narrower dtype gets them rounded down."""
    with agreement_on(mesh, "random") as call:
        call.about = f"seed={seed}"
        np.random.SeedSequence(seed)
    if seed is None:
        seed = call.comm.broadcast(np.random.SeedSequence().generate_state(4)).tolist()
    with call:
        target = spec_on(mesh, spec, shape, dtype)
        if kind(target.dtype) != "f":
            raise ArgumentTypeError(f"random gives floating-point numbers, not {target.dtype}")
        call.about = ""
        bits, position = np.random.PCG64(seed), 0
        generator = np.random.Generator(bits)
        steps = 1 / float(1 - np.nextafter(*np.array([1, 0], target.dtype))) if target.dtype.itemsize < 8 else 0

        def values(place: int, count: int) -> np.ndarray:
            nonlocal position
            bits.advance(place - position)
            position, block = place + count, generator.random(count)
            return np.floor(block * steps) / steps if steps else block  # rounding to the nearest could give 1

        return _from_source(call, target, values, like)
