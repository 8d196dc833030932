"""Collectives and sharded arrays over MPI. Importing this package starts neither MPI, Numba nor CUDA."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mpicoll.errors import CollectiveTimeout as CollectiveTimeout
from mpicoll.errors import Error as Error
from mpicoll.errors import LaunchError as LaunchError
from mpicoll.errors import MismatchError as MismatchError
from mpicoll.errors import RankError as RankError
from mpicoll.errors import StrategyError as StrategyError
from mpicoll.failure.process import install_hooks

install_hooks()  # now, because a rank can fail before it makes its first communicator

__version__ = "0.1.0"

# Loaded on first use, so that the commands and the pytest plugin start without NumPy.
_HOMES = {
    "Communicator": "communicator",
    "reduce_axis": "reduction.axis",
    "world": "communicator",
    "Tree": "algorithms.choice",
    "bind_gpu": "gpu.binding",
    "Hierarchical": "algorithms.choice",
    "Machine": "algorithms.machine",
}

if TYPE_CHECKING:
    from mpicoll.algorithms.choice import Hierarchical as Hierarchical
    from mpicoll.algorithms.choice import Tree as Tree
    from mpicoll.algorithms.machine import Machine as Machine
    from mpicoll.communicator import Communicator as Communicator
    from mpicoll.communicator import world as world
    from mpicoll.gpu.binding import bind_gpu as bind_gpu
    from mpicoll.reduction.axis import reduce_axis as reduce_axis

__all__ = ["CollectiveTimeout", "Error", "LaunchError", "MismatchError", "RankError", "StrategyError"]
__all__ += _HOMES


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mpicoll' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"mpicoll.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
