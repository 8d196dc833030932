"""Gives each rank of a node its own GPU. Importing this does not import CuPy.

It sets CUDA's current device and leaves CUDA_VISIBLE_DEVICES alone. So GPUs keep the numbers that a script expects,
and the choice is among those that the scheduler gave the rank.
"""

import os
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from mpicoll.errors import LaunchError
from mpicoll.launching.task import current_task

# By the variable that gave the job's size, which says whose launch this is.
_LOCAL_RANK = {"OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_LOCAL_RANK", "PMI_SIZE": "MPI_LOCALRANKID"}


def _announced_local_rank() -> int | None:
    task = current_task()
    text = os.environ.get(_LOCAL_RANK.get(task.variable, "SLURM_LOCALID"), "") if task else ""
    return int(text) if text.isdecimal() else None


def bind_gpu() -> int:
    """Make this rank's GPU, by its rank on its node, the calling thread's current one, and return its number.

    Call it on every rank, before making any GPU array. A GPU other than 0 that is already current stays so.
    """
    from mpicoll.communicator import world
    from mpicoll.payloads.devices import GPU, namespace_for

    local_rank = _announced_local_rank()
    if local_rank is None:
        local_rank = world().local_rank
    cuda = namespace_for(GPU).cuda
    try:
        if cuda.runtime.getDevice() == 0:
            cuda.Device(local_rank % cuda.runtime.getDeviceCount()).use()
        return cuda.runtime.getDevice()
    except cuda.runtime.CUDARuntimeError as error:
        raise LaunchError(f"this rank has no GPU that it can use: {error}") from None


def bind_when_cupy_is_imported() -> None:
    """For `mpicoll run`. A script that never imports CuPy pays nothing, and never starts CUDA."""
    if os.environ.get("MPICOLL_BIND_GPU") != "0" and _announced_local_rank():
        sys.meta_path.insert(0, _BindingImporter())


class _BindingImporter:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "cupy":
            return None
        position = sys.meta_path.index(self)
        del sys.meta_path[position]
        try:
            spec = find_spec(name)
        finally:
            sys.meta_path.insert(position, self)  # the caller may only be looking, and import it later
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_bind(cupy: ModuleType) -> None:
                execute(cupy)
                with suppress(cupy.cuda.runtime.CUDARuntimeError):  # with no GPU, the script's own first use says so
                    # A context means that another library, such as PyTorch, has already settled on a GPU.
                    if cupy.cuda.runtime.getDeviceCount() > 1 and not cupy.cuda.driver.ctxGetCurrent():
                        bind_gpu()

            spec.loader.exec_module = execute_and_bind  # type: ignore[method-assign,assignment]
        return spec
