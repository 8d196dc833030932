"""Dicts, lists and tuples of arrays: taking one apart into its leaves, and describing those."""

import pickle
from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from types import NoneType
from typing import Any, NamedTuple

import numpy as np

from mpicoll.errors import ArgumentTypeError, Error
from mpicoll.native.tree_builtins import loaded
from mpicoll.payloads import arrays, foreign
from mpicoll.payloads.devices import on_gpu
from mpicoll.payloads.leaf_memory import Survey, survey
from mpicoll.payloads.outlines import CONTAINERS, Outline, TreeSpec, outline_of, rebuild
from mpicoll.payloads.structured import Structured

_MOST_KEPT = 256


class Leaves(NamedTuple):
    """A tree taken apart. Arrays of other libraries are seen as NumPy's, and scalars as 0-d arrays."""

    tree: Any
    treespec: Any
    outline: Outline
    items: list[Any]
    libraries: tuple[str | None, ...] | None
    spec: TreeSpec
    survey: Survey | None  # if all items are NumPy arrays, and Numba is at hand
    views: bool  # whether writing to the items is sure to reach the leaves


def is_tree(value: Any) -> bool:
    """Unlike a dict, list or tuple of a class that optree does not know, which is a leaf."""
    if type(value) in CONTAINERS or not isinstance(value, CONTAINERS):
        return type(value) in CONTAINERS
    import optree

    return not optree.tree_is_leaf(value)  # type: ignore[arg-type]


def is_buffer(value: Any) -> bool:
    if type(value) is not np.ndarray:
        value = foreign.unwrap_to_send(value)[0]
    return on_gpu(value) or (type(value) is np.ndarray and not value.dtype.hasobject)


def holds_only_buffers(tree: Any) -> bool:
    if (known := _recall(tree)[1]) and set(map(type, known[2])) == {np.ndarray}:
        return not any(dtype.hasobject for dtype in set(map(attrgetter("dtype"), known[2])))
    import optree

    try:
        leaves = iter(optree.tree_iter(tree))
        return is_buffer(next(leaves, None)) and all(map(is_buffer, leaves))
    except RecursionError:  # it holds itself, which pickle can deal with
        return False


_structures: dict[int, tuple[Any, Outline, Callable[[list[Any]], tuple[Any, ...]], object]] = {}
_specs: dict[tuple[Any, ...], tuple[TreeSpec, object]] = {}


def _keep(cache: dict[Any, Any], key: Any, value: Any) -> None:
    if len(cache) >= _MOST_KEPT:
        cache.clear()
    cache[key] = value


def _recall(tree: Any) -> tuple[int, tuple[Any, Outline, list[Any]] | None]:
    nodes = [tree]
    signature = loaded["walk"](nodes) if loaded else 0
    known = _structures.get(signature)
    return signature, known and (known[0], known[1], list(known[2](nodes)))


def _split(tree: Any) -> tuple[Any, Outline, list[Any]]:
    """optree finds a structure once. Compiled code knows it again in a tenth of the time."""
    signature, known = _recall(tree)
    if known:
        return known
    import optree

    items, treespec = optree.tree_flatten(tree)
    outline = outline_of(treespec)
    if signature and len(items) > 1:
        mirror = [rebuild(treespec, outline, range(len(items)))]
        loaded["walk"](mirror)
        places = {number: place for place, number in enumerate(mirror) if type(number) is int}
        if len(places) == len(items) and all(type(node) in (*CONTAINERS, int, NoneType) for node in mirror):
            pick = itemgetter(*map(places.get, range(len(items))))
            _keep(_structures, signature, (treespec, outline, pick, set(map(type, items))))
    return treespec, outline, [items[place] for place in outline.order] if outline.order else items


def flatten(tree: Any, written: bool = False, reduced: bool = False, taken: Leaves | None = None) -> Leaves:
    """`written` is for an `out`. `reduced` asks for all that a reduction compares. `taken` may be this tree already."""
    found: Survey | None
    if taken and taken.tree is tree and taken.survey and taken.views:
        treespec, outline, items, libraries, found = *taken[1:3], taken.items.copy(), taken.libraries, taken.survey
    else:
        treespec, outline, items = _split(tree)
        libraries, found = None, survey(items)
    views = True
    if found is None:
        if tensors := foreign.view_tensors(items):
            items, libraries = tensors, ("torch",) * len(items)
        elif any(each := tuple(map(foreign.library_of, items))):
            items = _each_leaf(
                outline, lambda item, by: foreign.to_numpy(item, by, written) if by else item, items, each
            )
            libraries, views = each, written
        found = survey(items) if libraries else None
    key = id(outline), written, found and found.signature
    if found and key in _specs:
        return Leaves(tree, treespec, outline, items, libraries, _specs[key][0], found, views)
    described = _each_leaf(outline, lambda item: _describe(item, written, reduced), items)
    spec = TreeSpec(outline.names, outline.containers, tuple(spec for _, spec in described))
    if found:  # the key holds these objects' addresses, which must not pass to others
        _keep(_specs, key, (spec, (outline, [item.dtype for item in items])))
    return Leaves(tree, treespec, outline, [item for item, _ in described], libraries, spec, found, views)


def blueprint(leaves: Leaves) -> bytes:
    """What a rank that passed no tree needs to build one like this."""
    try:
        return pickle.dumps((leaves.treespec, leaves.libraries))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise ArgumentTypeError(f"cannot send the structure of this {type(leaves.tree).__name__}: {error}") from error


def read_blueprint(pickled: bytes) -> tuple[Any, Outline, tuple[str | None, ...] | None]:
    treespec, libraries = pickle.loads(pickled)
    for library in set(libraries or ()) - {None}:
        foreign.maker(library)  # which fails now if the library is missing
    return treespec, outline_of(treespec), libraries


def _each_leaf(outline: Outline, action: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
    done: list[Any] = []
    try:
        done.extend(map(action, *columns))
    except Error as error:
        raise at_leaf(outline.names[len(done)], error) from None
    return done


def at_leaf(name: str, error: Error) -> Error:
    return type(error)(f"at leaf {name}: {error}")


def _describe(item: Any, written: bool, reduced: bool) -> tuple[Any, Any]:
    if isinstance(item, Structured):
        return item, item._describe(reduced and not written)
    scalar = isinstance(item, arrays.SCALAR_TYPES)
    array = None if written and scalar else arrays.as_array(item)
    if array is None:
        return item, f"a {type(item).__name__}"
    if written:
        arrays.as_output(array)
    return array, arrays.describe(array, scalar)._replace(shared=None)


def require_arrays(spec: TreeSpec, what: str) -> None:
    for name, leaf in zip(spec.names, spec.leaves, strict=True):
        if isinstance(leaf, str):
            raise ArgumentTypeError(
                f"{what} must hold only arrays, but leaf {name} is {leaf}. "
                "Convert a container of another class, as by dict(x), and text by np.array(text)"
            )
