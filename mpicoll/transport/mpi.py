"""`mpi4py.MPI`, imported at first use, because importing it starts MPI."""

import sys
from typing import TYPE_CHECKING, Any

from mpicoll.launching.startup import start_mpi


class _OnFirstUse:
    def __getattr__(self, name: str) -> Any:
        value = vars(self)[name] = getattr(sys.modules.get("mpi4py.MPI") or start_mpi(), name)
        return value


if TYPE_CHECKING:
    from mpi4py import MPI as MPI
else:
    MPI = _OnFirstUse()
