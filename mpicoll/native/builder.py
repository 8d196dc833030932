"""`python -m mpicoll.native.builder MODULE FILE` writes a line of the names in MODULE's `EXPORTS`, and object code."""

import sys
from importlib import import_module
from pathlib import Path

import llvmlite.binding as llvm

from mpicoll.native.jit import machine

_MOST_ROUNDS = 8


def build(module: str) -> bytes:
    llvm.initialize_native_asmparser()  # for inline assembly
    exports, linked = import_module(module).EXPORTS, llvm.parse_assembly("")
    for name, function in exports.items():
        part = llvm.parse_assembly(function.inspect_llvm())
        for symbol in (*part.functions, *part.global_variables):
            if symbol.name == function.native_name:
                symbol.name = f"{module}.{name}"
            elif not symbol.is_declaration:
                symbol.linkage = "internal"
        linked.link_in(part)
    # With everything else internal, LLVM sees that nothing raises and drops the calls into Numba's run time.
    for _ in range(_MOST_ROUNDS):
        passes = llvm.create_pass_builder(machine(), llvm.create_pipeline_tuning_options(speed_level=3))
        passes.getModulePassManager().run(linked, passes)
        if not (needed := [symbol.name for symbol in linked.functions if symbol.name.startswith(("numba_", "NRT_"))]):
            return " ".join(exports).encode() + b"\n" + machine().emit_object(linked)
    raise RuntimeError(f"this version makes code that needs its run time: {', '.join(needed)}")


if __name__ == "__main__":
    try:
        Path(sys.argv[2]).write_bytes(build(sys.argv[1]))
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
