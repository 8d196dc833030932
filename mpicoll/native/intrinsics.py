"""Raw memory, atomics and foreign calls for Numba code. An address is a plain 64-bit integer."""

import platform
import time
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

_WORD = ir.IntType(64)
HAS_STRING_COPY = _IS_X86 = platform.machine() == "x86_64"

# Without reference counting or exceptions, the machine code needs nothing of Numba at run time.
OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}
_WITHOUT_WRAPPERS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
compiled = numba.njit(**OPTIONS, **_WITHOUT_WRAPPERS)


@compiled
def mix(state: int, word: int) -> int:
    """One step of a 64-bit hash."""
    state = (state ^ word) * 0x2545F4914F6CDD1D
    return state ^ ((state >> 32) & 0xFFFFFFFF)


def _of_words(count: int, result: Any, emit: Callable[..., Any]) -> Any:
    """An intrinsic that takes `count` integers. `emit` gets the IR builder and their values."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        value = emit(builder, *values)
        return context.get_dummy_value() if result is types.void else value

    typed = result(*[types.int64] * count), generate
    return intrinsic([lambda _: typed, lambda _, a: typed, lambda _, a, b: typed, lambda _, a, b, c: typed][count])


def _word_at(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, _WORD.as_pointer())


load = _of_words(1, types.int64, lambda builder, address: builder.load(_word_at(builder, address)))
store = _of_words(2, types.void, lambda builder, address, value: builder.store(value, _word_at(builder, address)))
load_acquire = _of_words(1, types.int64, lambda builder, at: builder.load_atomic(_word_at(builder, at), "acquire", 8))
store_release = _of_words(
    2, types.void, lambda builder, at, value: builder.store_atomic(value, _word_at(builder, at), "release", 8)
)


def _swap_if(builder: ir.IRBuilder, address: ir.Value, old: ir.Value, new: ir.Value) -> ir.Value:
    return builder.extract_value(builder.cmpxchg(_word_at(builder, address), old, new, "acq_rel", "acquire"), 1)


swap_if = _of_words(3, types.boolean, _swap_if)


def numbers_at(number: Any) -> Any:
    """An intrinsic that views the memory at an address as a C array of a Numba type."""
    pointer = numba.core.registry.cpu_target.target_context.get_value_type(number).as_pointer()
    return _of_words(1, types.CPointer(number), lambda builder, address: builder.inttoptr(address, pointer))


def record_at(dtype: np.dtype) -> Any:
    """An intrinsic that views the memory at an address as a record with named fields."""
    record = numba.from_dtype(dtype)
    pointer = numba.core.registry.cpu_target.target_context.get_value_type(record)
    return _of_words(1, record, lambda builder, address: builder.inttoptr(address, pointer))


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def foreign(name: str, count: int, returns: bool = True) -> Any:
    """A function of libc or CPython whose `count` arguments, and whose result, are pointers or 64-bit integers."""
    result, llvm_result = (types.int64, _WORD) if returns else (types.void, ir.VoidType())
    return _of_words(count, result, lambda builder, *values: _call(builder, name, llvm_result, *values))


def _call_kernel(builder: ir.IRBuilder, kernel: ir.Value, addresses: ir.Value, count: ir.Value) -> None:
    signature = ir.FunctionType(ir.VoidType(), [_WORD, _WORD])
    builder.call(builder.inttoptr(kernel, signature.as_pointer()), [addresses, count])


def _relax(builder: ir.IRBuilder) -> None:
    if _IS_X86:
        _call(builder, "llvm.x86.sse2.pause", ir.VoidType())


def _string_copy(builder: ir.IRBuilder, source: ir.Value, target: ir.Value, length: ir.Value) -> None:
    if HAS_STRING_COPY:
        signature = ir.FunctionType(ir.LiteralStructType([_WORD] * 3), [_WORD] * 3)
        builder.asm(signature, "rep movsb", "={si},={di},={cx},0,1,2,~{memory}", [source, target, length], True)


def _copy_line(builder: ir.IRBuilder, source: ir.Value, target: ir.Value, alignment: int = 1) -> ir.StoreInstr:
    line = ir.VectorType(_WORD, 8).as_pointer()
    value = builder.load(builder.inttoptr(source, line), align=1)
    return builder.store(value, builder.inttoptr(target, line), align=alignment)


def _stream_line(builder: ir.IRBuilder, source: ir.Value, target: ir.Value) -> None:
    stored = _copy_line(builder, source, target, 64)
    stored.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))


def _prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    for_reading, into_level_two, data = map(ir.IntType(32), (0, 2, 1))
    pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, into_level_two, data)


def _finish_streaming(builder: ir.IRBuilder) -> None:
    _call(builder, "llvm.x86.sse.sfence", ir.VoidType()) if _IS_X86 else builder.fence("seq_cst")


call_kernel = _of_words(3, types.void, _call_kernel)
string_copy = _of_words(3, types.void, _string_copy)
copy_line = _of_words(2, types.void, _copy_line)
stream_line = _of_words(2, types.void, _stream_line)  # 64 bytes, to an aligned target, bypassing the caches
finish_streaming = _of_words(0, types.void, _finish_streaming)  # a release store does not order streamed lines
prefetch = _of_words(1, types.void, _prefetch)  # harmless at any address
relax = _of_words(0, types.void, _relax)
yield_core = foreign("sched_yield", 0, returns=False)


def _call_listed(builder: ir.IRBuilder, listed: ir.Value) -> ir.Value:
    """Call a C function that returns an `int`. Eight words give its address and up to seven arguments."""
    function, *arguments = (builder.load(builder.gep(_word_at(builder, listed), [_WORD(at)])) for at in range(8))
    signature = ir.FunctionType(ir.IntType(32), [_WORD] * len(arguments))
    return builder.sext(builder.call(builder.inttoptr(function, signature.as_pointer()), arguments), _WORD)


def _call_with_eight(builder: ir.IRBuilder, function: ir.Value, listed: ir.Value) -> ir.Value:
    """Call a C function that returns a pointer, on eight words."""
    arguments = [builder.load(builder.gep(_word_at(builder, listed), [_WORD(at)])) for at in range(8)]
    return builder.call(builder.inttoptr(function, ir.FunctionType(_WORD, [_WORD] * 8).as_pointer()), arguments)


def _nanoseconds(builder: ir.IRBuilder) -> ir.Value:
    now = cgutils.alloca_once(builder, _WORD, size=2)
    _call(builder, "clock_gettime", ir.IntType(32), ir.IntType(32)(time.CLOCK_MONOTONIC), now)
    seconds, rest = (builder.load(builder.gep(now, [_WORD(at)])) for at in range(2))
    return builder.add(builder.mul(seconds, _WORD(10**9)), rest)


call_listed = _of_words(1, types.int64, _call_listed)
call_with_eight = _of_words(2, types.int64, _call_with_eight)
nanoseconds = _of_words(0, types.int64, _nanoseconds)

call_object = foreign("PyObject_CallNoArgs", 1)
call_with = foreign("PyObject_CallOneArg", 2)
new_integer = foreign("PyLong_FromLongLong", 1)
move_bytes = foreign("memmove", 3)
new_list = foreign("PyList_New", 1)
extend = foreign("PySequence_InPlaceConcat", 2)
keys_of, values_of, hash_of = foreign("PyDict_Keys", 1), foreign("PyDict_Values", 1), foreign("PyObject_Hash", 1)
increase_references = foreign("Py_IncRef", 1, returns=False)
decrease_references = foreign("Py_DecRef", 1, returns=False)
clear_exception = foreign("PyErr_Clear", 0, returns=False)
save_thread = foreign("PyEval_SaveThread", 0)
restore_thread = foreign("PyEval_RestoreThread", 1, returns=False)

# The head of a NumPy array object. It is part of NumPy's ABI, since every extension reads these fields directly.
array_at = record_at(
    np.dtype(
        [
            ("references", f"S{object.__basicsize__ - 8}"),
            ("type", np.int64),
            ("data", np.int64),
            ("ndim", np.int32),
            ("shape", np.int64),
            ("strides", np.int64),
            ("base", np.int64),
            ("dtype", np.int64),
            ("flags", np.int32),
        ],
        align=True,
    )
)
C_CONTIGUOUS, WRITEABLE = 0x1, 0x400

# The heads of a list, and of a NumPy 2 dtype.
_OBJECT = ("head", f"S{object.__basicsize__}")
list_at = record_at(np.dtype([_OBJECT, ("length", np.int64), ("items", np.int64)], align=True))
dtype_at = record_at(np.dtype([_OBJECT, ("scalar_type_to_flags", "S24"), ("itemsize", np.int64)], align=True))
