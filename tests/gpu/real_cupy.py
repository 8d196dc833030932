"""Checks that need the real CuPy and NVRTC, but no GPU. `test_real_names.py` runs each in a process of its own."""

import ast
import importlib
import inspect
import itertools
import json
import re
import subprocess
import sys
from functools import reduce
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))
MODULES = ["cupy", *(f"cupy.cuda{part}" for part in ("", ".runtime", ".driver", ".compiler", ".nccl"))]


def list_stand_in():
    """Each public name that the stand-in defines, with its constant's value or its function's parameters."""
    sys.path.insert(0, str(HERE / "stand_in"))
    found = {}

    def note(path, value):
        if inspect.isclass(value) and value.__module__.startswith("cupy"):
            for name, member in vars(value).items():
                if not name.startswith("_") or (name == "__init__" and not issubclass(value, Exception)):
                    note(path if name == "__init__" else f"{path}.{name}", member)
            found.setdefault(path, None)
        elif inspect.isfunction(value) and value.__module__.startswith("cupy") and value.__name__ != "<lambda>":
            found[path] = [name for name in inspect.signature(value).parameters if name not in ("self", "shape")]
        elif not (inspect.ismodule(value) or getattr(value, "__module__", "cupy")[:4] != "cupy"):
            found[path] = value if type(value) is int else None

    for module in MODULES:
        for name, value in vars(importlib.import_module(module)).items():
            if not name.startswith("_") and name not in ("FUNCTIONS", "UFUNCS", "defaultdict"):
                note(f"{module}.{name}", value)
    print(json.dumps(found))


def resolve(path):
    import cupy.cuda.nccl

    return reduce(getattr, path.split(".")[1:], cupy)


def parameters_of(real):
    """Cython keeps a signature only in the docstring's first line."""
    if listed := re.match(r"[\w.]+\((.*?)\)( ->.*)?$", (real.__doc__ or "\n").splitlines()[0]):
        names = [re.split(r"[:=]", word)[0].split()[-1] for word in listed[1].split(", ") if word]
    else:
        names = list(inspect.signature(real).parameters)
    return [name for name in names if name not in ("self", "*", "shape", "*shape")]


def stand_in_is_true():
    listing = subprocess.run([sys.executable, __file__, "list_stand_in"], capture_output=True, check=True)
    found, faults = json.loads(listing.stdout), []
    for path, ours in found.items():
        real = resolve(path)
        if isinstance(ours, list) and ours:
            theirs = parameters_of(real)
            if [name for name in theirs if name in ours] != ours and "args" not in theirs:
                faults.append(f"{path} takes {theirs}, not {ours}")
        elif isinstance(ours, int) and real != ours:
            faults.append(f"{path} is {real}, not {ours}")
    assert not faults, "\n".join(faults)
    print(len(found))


def our_names_exist():
    import mpicoll
    from mpicoll.gpu import nccl, runtime

    package = Path(mpicoll.__file__).parent
    paths = {f"cupy.cuda.nccl.{name}" for name in [*nccl.TYPES.values(), *nccl.OPS.values()]}
    for file in [*package.rglob("*.py"), *package.parent.glob("benchmarks/gpu.py")]:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute) and re.fullmatch(r"(cupy|cuda)(\.\w+)+", text := ast.unparse(node)):
                paths.add(text if text.startswith("cupy") else f"cupy.{text}")
    for path in paths:
        resolve(path)
    assert "cudaErrorNotReady" in str(resolve("cupy.cuda.runtime.CUDARuntimeError")(runtime._NOT_READY))
    print(len(paths))


def real_arrays_are_described():
    """CuPy makes views of an address without touching it, which is all that describing and cutting need."""
    import cupy

    from mpicoll.gpu.wire import pieces
    from mpicoll.payloads import arrays
    from mpicoll.transport.task import as_bytes

    memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(1 << 20, 1 << 20, None, 0), 0)
    x = cupy.ndarray((4, 6), np.float32, memory)
    assert arrays.describe(x) == ((4, 6), np.float32, False, True, None, "gpu")
    assert not arrays.describe(np.moveaxis(x, 1, 0)).dense
    pairs = [(x, x[...]), (x[:2], x[2:]), (x[1:], x[:3]), (x, np.ones(3))]
    imported = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(x[1].data.ptr, 24, None, 0), 0)  # as by DLPack
    pairs.append((x, cupy.ndarray(6, np.float32, imported)))
    assert [arrays.overlap(*pair) for pair in pairs] == ["same", "none", "partial", "none", "partial"]
    assert list(pieces([as_bytes(x[1]), as_bytes(x[2, 0])], 16)) == [
        (x.data.ptr + start, size) for start, size in [(24, 16), (40, 8), (48, 4)]
    ]
    print(1)


def sources():
    from oracle import DTYPES, ops_of

    from mpicoll.gpu.axis import pass_source
    from mpicoll.gpu.kernels import GpuCombiner, scaling
    from mpicoll.gpu.rows import rows_source
    from mpicoll.reduction import exact
    from mpicoll.reduction.accumulators import accumulator_for
    from mpicoll.reduction.ops import OPS
    from mpicoll.reduction.types import Form, reduction_for

    dtypes = [dtype for dtype in DTYPES if dtype != np.longdouble]
    reductions = [reduction_for(OPS[op], dtype) for dtype in dtypes for op in ops_of(dtype)]
    forms = (Form.RAW, Form.PARTIAL), (Form.PARTIAL, Form.FINAL)
    for reduction in reductions:
        yield GpuCombiner(reduction, 2).elementwise(*forms).source()
        yield pass_source(accumulator_for(exact.by_parts(reduction), 1 << 20), 2, 2, True, True, True)
    yield from map(rows_source, dtypes)
    for source, result in itertools.product(dtypes, dtypes):
        if source.kind != "c" or result.kind == "c":
            yield GpuCombiner(reduction_for(OPS["mean"], source, result), 2).elementwise(*forms).source()
    for dtype, shape in zip(dtypes[7:], itertools.cycle([(0, 1, True, False, False), (1, 0, False, True, True)])):
        yield pass_source(exact.certified(reduction_for(OPS["mean"], dtype)), *shape)
        yield GpuCombiner(reduction_for(OPS["mean"], dtype), 2, is_exact=True).elementwise(*forms).source()
        yield from (scaling(ufunc, dtype, dtype).source() for ufunc in (np.multiply, np.divide))


def compiled(source, form):
    """By the call that mpicoll makes. Only the question of which GPU this is gets a made-up answer."""
    import cupy

    from mpicoll.gpu.runtime import OPTIONS

    architecture = "sm_80" if form == "cubin" else "compute_80"
    cupy.cuda.compiler._get_arch_for_options_for_nvrtc = lambda arch: (f"-arch={architecture}", form)
    binary, _ = cupy.cuda.compiler.compile_using_nvrtc(source, OPTIONS, cache_in_memory=True)
    assert isinstance(binary, bytes) and b"kernel" in binary
    return binary


def kernels_compile():
    print(len([compiled(source, "cubin") for source in set(sources())]))


def a_kernel_loads_widely_and_rounds_as_numpy():
    from mpicoll.gpu.kernels import GpuCombiner
    from mpicoll.reduction.ops import OPS
    from mpicoll.reduction.types import Form, reduction_for

    for dtype in (np.float16, np.float32):
        combiner = GpuCombiner(reduction_for(OPS["sum_sqr"], np.dtype(dtype)), 2)
        ptx = compiled(combiner.elementwise((Form.RAW,) * 2, (Form.FINAL,)).source(), "ptx").decode()
        assert len(re.findall(r"(ld|st)\.global\.(v4\.\w32|v2\.\w64)", ptx)) == 3, ptx
        assert "mul.rn.f32" in ptx and not re.search(r"\.ftz|fma\.|\.local", ptx), ptx
    print(1)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
