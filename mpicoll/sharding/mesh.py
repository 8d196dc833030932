"""A grid of devices with named axes."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from mpicoll.errors import ArgumentTypeError, ArgumentValueError

if TYPE_CHECKING:
    from mpicoll.communicator import Communicator

Axes = tuple[str, ...]
_Function = TypeVar("_Function", bound=Callable[..., Any])
_caches: list[Any] = []


def remembered(function: _Function, most: int = 8192) -> _Function:
    """Caches a function of specs or meshes, which `forget` can empty because they keep communicators alive."""
    _caches.append(lru_cache(maxsize=most)(function))
    return _caches[-1]


def forget() -> None:
    for cache in _caches:
        cache.cache_clear()


class Mesh:
    """Devices in row-major order. `Mesh(x=32, y=32)` needs no MPI; `comm.mesh(x=2, y=2)` can also hold data."""

    comm: Communicator | None = None

    def __init__(self, /, **sizes: int) -> None:
        if not sizes:
            raise ArgumentValueError("a mesh needs at least one axis, as in x=4")
        for name, size in sizes.items():
            if isinstance(size, bool) or not isinstance(size, numbers.Integral):
                raise ArgumentTypeError(f"the size of mesh axis {name!r} must be an integer, not {size!r}")
            if size < 1:
                raise ArgumentValueError(f"the size of mesh axis {name!r} must be at least 1, not {size}")
        self.sizes = {name: int(size) for name, size in sizes.items()}
        self.names, self.shape = tuple(self.sizes), tuple(self.sizes.values())
        self.size = math.prod(self.shape)
        self._hash = hash((self.names, self.shape))
        self._groups: dict[Axes, Communicator] = {}

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Mesh) and self.comm is other.comm and self.has_grid_of(other))

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"Mesh({', '.join(f'{name}={size}' for name, size in self.sizes.items())})"

    def __getstate__(self) -> dict[str, int]:
        """A communicator belongs to its process, so a pickled mesh is only the grid."""
        return self.sizes

    def __setstate__(self, sizes: dict[str, int]) -> None:
        Mesh.__init__(self, **sizes)

    def __deepcopy__(self, memo: Any) -> Mesh:
        return self

    def has_grid_of(self, other: Mesh) -> bool:
        return (self.names, self.shape) == (other.names, other.shape)

    @cached_property
    def coordinates(self) -> dict[str, np.ndarray]:
        """For each axis, every rank's place along it."""
        return dict(zip(self.names, np.unravel_index(np.arange(self.size), self.shape), strict=True))

    def count(self, axes: Iterable[str]) -> int:
        """Into how many pieces these axes together cut."""
        return math.prod(self.sizes[axis] for axis in axes)

    def index(self, axes: Iterable[str]) -> np.ndarray:
        """Every rank's piece number, when these axes cut one dimension, the outermost first."""
        index = np.zeros(self.size, np.int64)
        for axis in axes:
            index = index * self.sizes[axis] + self.coordinates[axis]
        return index

    def members(self, axes: Axes, rank: int) -> np.ndarray:
        """The ranks that differ from `rank` only along `axes`, in the order of their piece numbers."""
        others = self.index(name for name in self.names if name not in axes)
        ranks = np.flatnonzero(others == others[rank])
        return ranks[np.argsort(self.index(axes)[ranks])]

    def is_in_order(self, axes: Axes) -> bool:
        """Whether the `members` along these axes are all the ranks, in their own order."""
        return np.array_equal(self.index(axes), np.arange(self.size))

    def group(self, axes: str | Axes) -> Communicator:
        """The communicator of this rank's `members`. Collective on the whole mesh, the first time."""
        axes = (axes,) if isinstance(axes, str) else axes
        if axes not in self._groups:
            comm, place = self.communicator(), self.index(axes)
            if self.is_in_order(axes):
                self._groups[axes] = comm
            else:
                others = self.index(name for name in self.names if name not in axes)
                group = comm.split(int(others[comm.rank]), int(place[comm.rank]))
                assert group is not None
                self._groups[axes] = group
        return self._groups[axes]

    def communicator(self) -> Communicator:
        if self.comm is None:
            raise ArgumentValueError(f"{self} has no ranks to hold data: make it with comm.mesh(...)")
        return self.comm
