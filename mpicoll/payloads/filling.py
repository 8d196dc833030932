"""Copies a value that has arrived into the caller's `out`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mpicoll.errors import ArgumentTypeError, ArgumentValueError, Error
from mpicoll.payloads import arrays, foreign, outlines, trees
from mpicoll.payloads.devices import namespace, on_gpu, to_host
from mpicoll.payloads.structured import Structured
from mpicoll.reduction.types import native


def filler(out: Any, value: Any, casts: bool = False) -> Callable[[], Any]:
    """Check that the value fits, touching nothing. The function that is returned copies it, and gives the result.

    `out` may be None, an array, a `Structured`, a tree or its `Leaves`. If it `casts`, it may have another dtype of
    the same kind.
    """
    if out is None:
        return lambda: value
    if isinstance(out, trees.Leaves):
        return _tree_filler(out, value, casts)
    if trees.is_tree(out):
        return _tree_filler(trees.flatten(out, written=True), value, casts)
    if isinstance(out, Structured):
        same_kind = type(value) is type(out) and value._describe(False).extent == out._describe(False).extent
        if not (same_kind and all(map(np.array_equal, value._index(), out._index()))):
            raise ArgumentValueError(f"out is a {type(out).__name__} whose offsets or rows are not those of the result")
        return partial(_then, filler(out.values, value.values, casts), out)
    target, source = arrays.as_output(foreign.unwrap(out, written=True)[0]), arrays.as_array(foreign.unwrap(value)[0])
    assert target is not None
    if source is None or source.shape != target.shape:
        found = f"a {type(value).__name__}" if source is None else f"shape {source.shape}, dtype {source.dtype}"
        raise ArgumentValueError(f"out has shape {target.shape}, dtype {target.dtype}, but what arrives is {found}")
    if native(source.dtype) != native(target.dtype) and not (
        casts and np.can_cast(source.dtype, target.dtype, "same_kind")
    ):
        raise ArgumentTypeError(f"out has dtype {target.dtype}, but what arrives is {source.dtype}")
    source = source if on_gpu(target) else to_host(source)
    return partial(_then, partial(copy_into, target, source), out)


def copy_into(target: Any, source: Any) -> None:
    if on_gpu(target) and not on_gpu(source) and target.flags.c_contiguous and target.dtype == source.dtype:
        target.set(source)  # which needs no more GPU memory
    else:
        with np.errstate(all="ignore"):  # the call is over, so no other rank could be told
            target[...] = namespace(target).asarray(source) if on_gpu(target) else source


def _then(action: Callable[[], Any], result: Any) -> Any:
    action()
    return result


def _tree_filler(out: trees.Leaves, value: Any, casts: bool) -> Callable[[], Any]:
    """If `out` has leaves that are not arrays, and so cannot be written, the result is a new tree of its arrays."""
    import optree

    if not trees.is_tree(value):
        raise ArgumentValueError(f"out is {out.spec}, but what arrives is a {type(value).__name__}")
    arrived = trees.flatten(value)
    if difference := out.spec.difference(arrived.spec, "out", "what arrives"):
        raise ArgumentValueError(f"out has another structure: {difference}")
    targets, sources = (
        [items[place] for place in leaves.outline.order or range(len(items))]
        for leaves, items in ((out, optree.tree_leaves(out.tree)), (arrived, optree.tree_leaves(value)))
    )
    fillers = []
    for name, spec, target, source in zip(out.spec.names, out.spec.leaves, targets, sources, strict=True):
        try:
            fillers.append(filler(None if isinstance(spec, str) else target, source, casts))
        except Error as error:
            raise trees.at_leaf(name, error) from None

    def fill() -> Any:
        filled = [each() for each in fillers]
        all_written = not any(isinstance(spec, str) for spec in out.spec.leaves)
        return out.tree if all_written else outlines.rebuild(out.treespec, out.outline, filled)

    return fill
