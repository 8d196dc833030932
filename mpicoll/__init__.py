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
    "prepare": "prepared",
    "Ragged": "payloads.structured",
    "SparseRows": "payloads.structured",
    "world": "communicator",
    "Tree": "algorithms.choice",
    "bind_gpu": "gpu.binding",
    "Hierarchical": "algorithms.choice",
    "Machine": "algorithms.machine",
    "Mesh": "sharding.mesh",
    "ShardedArray": "sharding.array",
    "register_rule": "sharding.ops.custom",
    **dict.fromkeys(["Layout", "Spec"], "sharding.layout"),
    **dict.fromkeys(["arange", "from_local", "full", "ones", "random", "shard", "zeros"], "sharding.creation"),
    **dict.fromkeys(["load", "save"], "sharding.files"),
    **dict.fromkeys(["grad", "value_and_grad"], "sharding.gradients"),
    **dict.fromkeys(["propagate", "propagate_grad"], "sharding.propagation"),
    **dict.fromkeys(["Strategy", "stages", "strategies"], "planning.strategy"),
    **dict.fromkeys(["Plan", "plan"], "planning.plan"),
}

if TYPE_CHECKING:
    from mpicoll.algorithms.choice import Hierarchical as Hierarchical
    from mpicoll.algorithms.choice import Tree as Tree
    from mpicoll.algorithms.machine import Machine as Machine
    from mpicoll.communicator import Communicator as Communicator
    from mpicoll.communicator import world as world
    from mpicoll.gpu.binding import bind_gpu as bind_gpu
    from mpicoll.payloads.structured import Ragged as Ragged
    from mpicoll.payloads.structured import SparseRows as SparseRows
    from mpicoll.planning.plan import Plan as Plan
    from mpicoll.planning.plan import plan as plan
    from mpicoll.planning.strategy import Strategy as Strategy
    from mpicoll.planning.strategy import stages as stages
    from mpicoll.planning.strategy import strategies as strategies
    from mpicoll.prepared import prepare as prepare
    from mpicoll.reduction.axis import reduce_axis as reduce_axis
    from mpicoll.sharding.array import ShardedArray as ShardedArray
    from mpicoll.sharding.creation import arange as arange
    from mpicoll.sharding.creation import from_local as from_local
    from mpicoll.sharding.creation import full as full
    from mpicoll.sharding.creation import ones as ones
    from mpicoll.sharding.creation import random as random
    from mpicoll.sharding.creation import shard as shard
    from mpicoll.sharding.creation import zeros as zeros
    from mpicoll.sharding.files import load as load
    from mpicoll.sharding.files import save as save
    from mpicoll.sharding.gradients import grad as grad
    from mpicoll.sharding.gradients import value_and_grad as value_and_grad
    from mpicoll.sharding.layout import Layout as Layout
    from mpicoll.sharding.layout import Spec as Spec
    from mpicoll.sharding.mesh import Mesh as Mesh
    from mpicoll.sharding.ops.custom import register_rule as register_rule
    from mpicoll.sharding.propagation import propagate as propagate
    from mpicoll.sharding.propagation import propagate_grad as propagate_grad

__all__ = ["CollectiveTimeout", "Error", "LaunchError", "MismatchError", "RankError", "StrategyError"]
__all__ += _HOMES


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mpicoll' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"mpicoll.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
