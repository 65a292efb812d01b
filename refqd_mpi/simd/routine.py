"""Writes a function with loops and branches as LLVM IR, for what straight-line code cannot do."""

import contextlib
import ctypes
import itertools
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refqd_mpi.simd import machine
from refqd_mpi.simd.codegen import ENTRY, function_attributes
from refqd_mpi.simd.machine import Processor

_NO_BYTES = ctypes.c_char * 0
_X86_FLUSH, _ARM_FLUSH = 0x8040, 1 << 24


def _operator(instruction: str) -> Callable[["Value", "Number"], "Value"]:
    def write(self: "Value", other: "Number") -> "Value":
        type = "i1" if instruction.startswith("icmp") else self.type
        operand = other.name if isinstance(other, Value) else other
        return self.routine.compute(type, f"{instruction} {self}, {operand}")

    return write


@dataclass(frozen=True)
class Value:
    """An integer or a condition, unless its `type` says otherwise. Addresses are integers too."""

    routine: "Routine"
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__ = _operator("add")
    __mul__ = _operator("mul")
    __mod__ = _operator("urem")
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lt__ = _operator("icmp slt")
    __gt__ = _operator("icmp sgt")
    equals = _operator("icmp eq")


Number = Value | int


@dataclass(frozen=True)
class Variable:
    """A value on the routine's stack, which loops and branches can change."""

    _place: Value
    _type: str

    def get(self) -> Value:
        """Write a load of the variable, and return the loaded value."""
        return self._place.routine.compute(self._type, f"load {self._type}, {self._place}")

    def set(self, value: Number) -> None:
        """Write a store of `value` into the variable."""
        self._place.routine.emit(f"store {_typed(value)}, {self._place}")


class Routine:
    """Builds `void kernel(int64_t *arguments, int64_t batch)`. Each method appends to it."""

    def __init__(self, processor: Processor, n_arguments: int) -> None:
        self.processor, self.batch = processor, Value(self, "i64", "%batch")
        self._frame: list[str] = []
        self._lines: list[str] = []
        self._declarations: set[str] = set()
        self._numbers = itertools.count()
        self._kernels: list[int] = []
        self.arguments = [self._argument(index) for index in range(n_arguments)]

    def emit(self, line: str) -> None:
        """Append a line of IR."""
        self._lines.append(line)

    def compute(self, type: str, expression: str) -> Value:
        """Append an instruction, and return its result, which has the LLVM `type`."""
        value = Value(self, type, f"%v{next(self._numbers)}")
        self.emit(f"{value.name} = {expression}")
        return value

    def scratch(self, n_bytes: int) -> Value:
        """Return the address of a little room on the stack."""
        return self._integer(str(self._allocate(f"[{n_bytes} x i8]")))

    def table(self, *words: Number) -> Value:
        """Return the address of some 64-bit words, such as a kernel's table of buffers."""
        table = self.scratch(8 * len(words))
        for position, word in enumerate(words):
            self.store(word, table + 8 * position)
        return table

    def variable(self, initial: Number) -> Variable:
        """Return a new variable, with the type and value of `initial`."""
        type = initial.type if isinstance(initial, Value) else "i64"
        variable = Variable(self._allocate(type), type)
        variable.set(initial)
        return variable

    def load(self, type: str, address: Value) -> Value:
        """Return the value of this LLVM `type` at an address, which need not be aligned."""
        return self.compute(type, f"load {type}, {self._pointer(address)}, align 1")

    def store(self, value: Number, address: Value) -> None:
        """Store a value at an address, which need not be aligned."""
        self.emit(f"store {_typed(value)}, {self._pointer(address)}, align 1")

    def move(self, count: int, source: Value, apart: int, target: Value, spacing: int) -> None:
        """Copy floats that are so many `apart` to places with this `spacing`."""
        with self.loop(count) as index:
            value = self.load("i32", source + index * (4 * apart))
            self.store(value, target + index * (4 * spacing))

    def load_floats(self, address: Value, count: int) -> Value:
        """Return a vector of `count` floats and then zeros, without reading past them."""
        lanes = self.processor.lanes
        zeros = Value(self, f"<{lanes} x float>", "zeroinitializer")
        if count >= lanes:
            return self.load(zeros.type, address)
        masked = self._masked(address, count)
        return self._intrinsic(zeros.type, f"masked.load.v{lanes}f32.p0", *masked, zeros)

    def store_floats(self, vector: Value, address: Value, count: int) -> None:
        """Store at most the first `count` floats of a vector."""
        lanes = self.processor.lanes
        if count >= lanes:
            self.store(vector, address)
        else:
            masked = self._masked(address, count)
            self._intrinsic("void", f"masked.store.v{lanes}f32.p0", vector, *masked)

    def gather_floats(self, address: Value, count: int, stride: int) -> Value:
        """Return a vector that begins with `count` floats which lie `stride` floats apart."""
        vector = Value(self, f"<{self.processor.lanes} x float>", "zeroinitializer")
        for lane in range(count):
            one = self.load("float", address + 4 * stride * lane)
            vector = self.compute(vector.type, f"insertelement {vector}, {one}, i32 {lane}")
        return vector

    def prefetch(self, address: Value) -> None:
        """Ask for the cache line at an address, which need not be valid."""
        read_soon = (Value(self, "i32", option) for option in ("0", "2", "1"))
        self._intrinsic("void", "prefetch.p0", self._pointer(address), *read_soon)

    def load_into_all_lanes(self, address: Value) -> Value:
        """Return a vector whose lanes all hold the float at this address."""
        lanes, one = self.processor.lanes, self.load("float", address)
        vector = f"<{lanes} x float>"
        low = self.compute(vector, f"insertelement {vector} poison, {one}, i32 0")
        mask = f"<{lanes} x i32> zeroinitializer"
        return self.compute(vector, f"shufflevector {low}, {vector} poison, {mask}")

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        """Return `a * b + c` for vectors of floats, fused where the processor can."""
        return self._intrinsic(c.type, f"fmuladd.v{self.processor.lanes}f32", a, b, c)

    def transposed(self, vectors: Sequence[Value]) -> Sequence[Value]:
        """Return the columns of a square matrix. Each round interleaves its two halves."""
        lanes, half = self.processor.lanes, self.processor.lanes // 2
        masks = [
            ", ".join(f"i32 {first + lane // 2 + lane % 2 * lanes}" for lane in range(lanes))
            for first in (0, half)
        ]
        for _ in range(half.bit_length()):
            vectors = [
                self.compute(a.type, f"shufflevector {a}, {b}, <{lanes} x i32> <{mask}>")
                for a, b in zip(vectors[:half], vectors[half:], strict=True)
                for mask in masks
            ]
        return vectors

    def choose(self, condition: Value, yes: Number, no: Number) -> Value:
        """Return the integer `yes` if the condition holds, and otherwise `no`."""
        return self.compute("i64", f"select {condition}, {_typed(yes)}, {_typed(no)}")

    def call(self, kernel: bytes, buffers: Value, batch: Number) -> None:
        """Run a kernel's code on a table of its buffers' addresses."""
        # Its address follows the arguments, so that the code is the same in every process.
        address = self._argument(len(self.arguments) + len(self._kernels))
        self._kernels.append(machine.load(kernel, ENTRY))
        self.call_address(address, buffers, batch)

    def call_address(self, address: Value, buffers: Value, batch: Number) -> None:
        """Run the kernel or routine at an address."""
        function, table = self._pointer(address), self._pointer(buffers)
        self.emit(f"call void {function.name}({table}, {_typed(batch)})")

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Run the block only if the condition holds."""
        label = f"if{next(self._numbers)}"
        self.emit(f"br {condition}, label %{label}, label %{label}.end\n{label}:")
        yield
        self.emit(f"br label %{label}.end\n{label}.end:")

    @contextlib.contextmanager
    def as_long_as(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Repeat the block while a test holds. `condition` writes that test."""
        label = f"while{next(self._numbers)}"
        self.emit(f"br label %{label}\n{label}:")
        self.emit(f"br {condition()}, label %{label}.body, label %{label}.end\n{label}.body:")
        yield
        self.emit(f"br label %{label}\n{label}.end:")

    @contextlib.contextmanager
    def loop(self, end: Number, step: int = 1) -> Iterator[Value]:
        """Repeat the block for each of `range(0, end, step)`."""
        counter = self.variable(0)
        with self.as_long_as(lambda: counter.get() < end):
            yield counter.get()
            counter.set(counter.get() + step)

    def ir(self, name: str = ENTRY) -> str:
        """Return the function's text."""
        head = f"define dso_local void @{name}(ptr %arguments, i64 %batch) #0 {{"
        tail = [*sorted(self._declarations), function_attributes(self.processor.lanes)]
        return "\n".join([head, *self._frame, *self._lines, "ret void\n}", *tail])

    def compile(self) -> Callable[[Sequence[int], int], None]:
        """Return the routine as a Python function of its arguments and its batch.

        It releases the GIL while it runs, and flushes subnormal floats to zero as XLA does.
        """
        body, self._lines = self._lines, []
        with self._flushing_subnormals():
            self._lines += body
        address = machine.load(machine.optimised(self.ir(), self.processor), ENTRY)
        function = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64)(address)
        kernels, layout = self._kernels, f"{len(self.arguments) + len(self._kernels)}q"
        return lambda arguments, batch: function(struct.pack(layout, *arguments, *kernels), batch)

    @contextlib.contextmanager
    def _flushing_subnormals(self) -> Iterator[None]:
        if self.processor.triple.startswith("x86_64"):
            before, during = self._allocate("i32"), self._allocate("i32")
            self._intrinsic("void", "x86.sse.stmxcsr", before)
            Variable(during, "i32").set(Variable(before, "i32").get() | _X86_FLUSH)
            self._intrinsic("void", "x86.sse.ldmxcsr", during)
            yield
            self._intrinsic("void", "x86.sse.ldmxcsr", before)
        elif self.processor.triple.startswith("aarch64"):
            before = self._intrinsic("i64", "aarch64.get.fpcr")
            self._intrinsic("void", "aarch64.set.fpcr", before | _ARM_FLUSH)
            yield
            self._intrinsic("void", "aarch64.set.fpcr", before)
        else:
            yield

    def _intrinsic(self, result: str, name: str, *arguments: Value) -> Value:
        types = ", ".join(argument.type for argument in arguments)
        self._declarations.add(f"declare {result} @llvm.{name}({types})")
        call = f"call {result} @llvm.{name}({', '.join(map(str, arguments))})"
        if result != "void":
            return self.compute(result, call)
        self.emit(call)
        return Value(self, result, "")

    def _masked(self, address: Value, count: int) -> tuple[Value, Value, Value]:
        """Return the pointer, alignment and mask for the first `count` lanes."""
        lanes = self.processor.lanes
        bits = ", ".join(f"i1 {int(lane < count)}" for lane in range(lanes))
        mask = Value(self, f"<{lanes} x i1>", f"<{bits}>")
        return self._pointer(address), Value(self, "i32", "1"), mask

    def _argument(self, index: int) -> Value:
        return self.load("i64", self._integer("ptr %arguments") + 8 * index)

    def _allocate(self, type: str) -> Value:
        place = Value(self, "ptr", f"%v{next(self._numbers)}")
        self._frame.append(f"{place.name} = alloca {type}, align 64")
        return place

    def _pointer(self, address: Value) -> Value:
        return self.compute("ptr", f"inttoptr {address} to ptr")

    def _integer(self, pointer: str) -> Value:
        return self.compute("i64", f"ptrtoint {pointer} to i64")


def address_of(array: np.ndarray) -> int:
    """Return where a contiguous, writable array begins, or raise a `TypeError` for any other.

    It takes a fraction of the time of `array.ctypes.data`.
    """
    return ctypes.addressof(_NO_BYTES.from_buffer(array))  # type: ignore[arg-type]


def aligned(shape: tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
    """Return zeros that start on a cache line, so that no vector straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = np.zeros(size + 64, np.uint8)
    return room[-address_of(room) % 64 :][:size].view(dtype).reshape(shape)


def _typed(number: Number) -> str:
    return str(number) if isinstance(number, Value) else f"i64 {number}"
