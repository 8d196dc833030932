"""Writes one function of machine code: its integers, loops, loads and stores."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from mpicoll.native import jit
from mpicoll.native.lanes import element_type
from mpicoll.native.vector import Vector, intrinsic

WORD = ir.IntType(64)
_UNALIGNED = ir.IntType(32)(1)
_PAGE = 4096  # or a multiple of it
_serial = itertools.count()

Carried = tuple[Vector, ...]


def _has_masks() -> bool:
    """Whether the CPU loads and stores parts of vectors. If not, LLVM tests each lane, and takes seconds to compile."""
    return "+avx512bw" in jit.cpu_features()


def _operator(instruction: str) -> Callable[["Word", "Word | int"], "Word"]:
    return lambda self, other: Word(self.builder, getattr(self.builder, instruction)(self.value, _plain(other)))


class Word:
    """A 64-bit integer or an address."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value

    __add__, __sub__, __mul__, __floordiv__ = _operator("add"), _operator("sub"), _operator("mul"), _operator("sdiv")
    __and__, __rshift__, __lshift__ = _operator("and_"), _operator("ashr"), _operator("shl")

    def __lt__(self, other: "Word | int") -> ir.Value:
        return self.builder.icmp_signed("<", self.value, _plain(other))

    def __gt__(self, other: "Word | int") -> ir.Value:
        return self.builder.icmp_signed(">", self.value, _plain(other))

    def at_most(self, other: "Word | int") -> "Word":
        return Word(self.builder, self.builder.select(self < other, self.value, _plain(other)))

    def pointer_to(self, pointee: ir.Type) -> ir.Value:
        return self.builder.inttoptr(self.value, pointee.as_pointer())

    def load(self) -> "Word":
        return Word(self.builder, self.builder.load(self.pointer_to(WORD)))

    def store(self, word: "Word | int") -> None:
        self.builder.store(_plain(word), self.pointer_to(WORD))


def _plain(number: Word | int) -> ir.Value:
    return number.value if isinstance(number, Word) else WORD(number)


class Emitter:
    """A function from words to a word."""

    def __init__(self, arguments: int) -> None:
        self.module = ir.Module()
        self.module.triple = jit.llvm.get_process_triple()
        self.function = ir.Function(self.module, ir.FunctionType(WORD, [WORD] * arguments), f"emitted{next(_serial)}")
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self.arguments = [Word(self.builder, argument) for argument in self.function.args]

    def compile(self, result: Word | int = 0) -> int:
        self.builder.ret(_plain(result))
        return jit.compile_function(str(self.module), self.function.name)

    def word(self, number: Word | int) -> Word:
        return Word(self.builder, _plain(number))

    def stack(self, size: int) -> Word:
        """Scratch memory, which starts on a cache line."""
        with self.builder.goto_entry_block():
            memory = self.builder.alloca(ir.ArrayType(ir.IntType(8), size))
        memory.align = 64
        return Word(self.builder, self.builder.ptrtoint(memory, WORD))

    def call(self, function: str | int, *arguments: Word | int) -> Word:
        """Call a C function, by name or address, that takes words."""
        signature = ir.FunctionType(WORD, [WORD] * len(arguments))
        if isinstance(function, str):
            callee = self.module.globals.get(function) or ir.Function(self.module, signature, function)
        else:
            callee = self.word(function).pointer_to(signature)
        return Word(self.builder, self.builder.call(callee, [*map(_plain, arguments)]))

    def loop(
        self,
        start: Word | int,
        stop: Word | int,
        step: Word | int,
        body: Callable[[Word, Carried], Carried | None],
        carried: Carried = (),
    ) -> tuple[Word, Carried]:
        """`for index in range(start, stop, step): carried = body(index, carried)`. Returns the next index as well."""
        builder = self.builder
        before, (test, inside, after) = builder.block, (self.function.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        initial = [_plain(start), *(vector.value for vector in carried)]
        phis = [builder.phi(value.type) for value in initial]
        index = Word(builder, phis[0])
        current = tuple(Vector(builder, phi, vector.dtype) for phi, vector in zip(phis[1:], carried, strict=True))
        builder.cbranch(index < stop, inside, after)
        builder.position_at_end(inside)
        following = [vector.value for vector in body(index, current) or ()]
        for phi, first, later in zip(phis, initial, [(index + step).value, *following], strict=True):
            phi.add_incoming(first, before)
            phi.add_incoming(later, builder.block)
        builder.branch(test)
        builder.position_at_end(after)
        return index, current

    def each_vector(self, count: Word, width: int, body: Callable[[Word, Word | None], None]) -> None:
        """Calls `body(index, lanes)`, where `lanes` is how many are in use, or None for all."""
        done, _ = self.loop(0, count - (width - 1), width, lambda index, _: body(index, None))
        self.loop(done, count, width, lambda index, _: body(index, count - index))

    def first_lanes(self, width: int, count: Word) -> Vector:
        """A mask. `count` lies between 0 and `width`."""
        dtype = np.dtype(np.uint8 if width < 256 else np.uint16)
        lanes = Vector(self.builder, ir.VectorType(element_type(dtype), width)([*range(width)]), dtype)
        return lanes < Vector.full(self.builder, width, count.value, dtype)

    def load(
        self, address: Word, dtype: np.dtype, width: int, count: Word | None = None, fill: Any = 0, last: bool = False
    ) -> Vector:
        """With a `count`, only the first so many lanes, or the last, need exist. The others are set to `fill`."""
        vector_type = ir.VectorType(element_type(dtype), width)
        pointer = address.pointer_to(vector_type)
        if count is None:
            return Vector(self.builder, self.builder.load(pointer, align=1), dtype)
        mask, rest = self.first_lanes(width, count), Vector.full(self.builder, width, fill, dtype)
        mask = mask.pick(range(width)[::-1]) if last else mask
        if _has_masks():
            arguments = pointer, _UNALIGNED, mask.value, rest.value
            return Vector(self.builder, intrinsic(self.builder, "masked.load", *arguments, result=vector_type), dtype)
        # Reading too much cannot fault within one page. Across two, the lanes that exist are first copied aside.
        size, length = width * dtype.itemsize, count * dtype.itemsize
        aside, start = self.stack(size), self.word(size) - length if last else 0
        crosses = (address & (_PAGE - 1)) > _PAGE - size
        with self.builder.if_then(crosses, likely=False):
            self.call("memcpy", aside + start, address + start, length)
        place = Word(self.builder, self.builder.select(crosses, aside.value, address.value))
        return mask.choose(self.load(place, dtype, width), rest)

    def gather(self, addresses: Sequence[Word], dtype: np.dtype) -> Vector:
        element = element_type(dtype)
        value = ir.VectorType(element, len(addresses))(None)
        for lane, address in enumerate(addresses):
            loaded = self.builder.load(address.pointer_to(element), align=1)
            value = self.builder.insert_element(value, loaded, WORD(lane))
        return Vector(self.builder, value, dtype)

    def store(self, vector: Vector, address: Word, count: Word | None = None) -> None:
        """With a `count`, only the first so many lanes."""
        pointer = address.pointer_to(vector.value.type)
        if count is None:
            self.builder.store(vector.value, pointer, align=1)
        elif _has_masks():
            mask = self.first_lanes(vector.width, count)
            intrinsic(self.builder, "masked.store", vector.value, pointer, _UNALIGNED, mask.value, result=ir.VoidType())
        else:
            aside = self.stack(vector.width * vector.dtype.itemsize)
            self.store(vector, aside)
            self.call("memcpy", address, aside, count * vector.dtype.itemsize)

    def prefetch(self, address: Word) -> None:
        read, keep, data = map(ir.IntType(32), (0, 3, 1))
        intrinsic(self.builder, "prefetch", address.pointer_to(WORD), read, keep, data, result=ir.VoidType())
