"""A `Routine` that computes with vectors of float64. A scalar is a vector whose lanes are equal."""

import struct
from collections.abc import Callable, Iterator
from typing import Any

from refqd_mpi.simd.machine import Processor
from refqd_mpi.simd.routine import Routine, Value

LANES = 16
"""More than a register holds. LLVM splits them, and the parts hide each other's latency."""
BYTES = 8 * LANES
_VECTOR = f"<{LANES} x double>"


def _operator(instruction: str) -> Callable[[Value, Any], Any]:
    return lambda a, b: a.routine.compute(_VECTOR, f"{instruction} contract {a}, {b.name}")


class _Vector(Value):
    __add__, __sub__ = _operator("fadd"), _operator("fsub")
    __mul__, __truediv__ = _operator("fmul"), _operator("fdiv")


class Doubles(Routine):
    """Its vectors have the operators `+`, `-`, `*` and `/`. Addresses count in bytes."""

    def __init__(self, n_arguments: int) -> None:
        super().__init__(Processor.host(), n_arguments)

    def compute(self, type: str, expression: str) -> Any:
        value = super().compute(type, expression)
        return _Vector(self, type, value.name) if type == _VECTOR else value

    def constant(self, number: float) -> Any:
        """Return a vector whose lanes all hold that number."""
        return self._repeated(Value(self, "double", f"0x{struct.pack('>d', number).hex()}"))

    def vector(self, address: Value) -> Any:
        """Return the vector that begins at an address."""
        return self.load(_VECTOR, address)

    def scalar(self, address: Value) -> Any:
        """Return a vector whose lanes all hold the number at an address."""
        return self._repeated(self.load("double", address))

    def store_scalar(self, vector: Value, address: Value) -> None:
        """Store a vector's first lane."""
        self.store(self.compute("double", f"extractelement {vector}, i32 0"), address)

    def function(self, name: str, *vectors: Value) -> Any:
        """Apply one of LLVM's functions, such as `sqrt`, to each lane."""
        return self._intrinsic(_VECTOR, f"{name}.v{LANES}f64", *vectors)

    def where_above(self, tested: Value, least: float, vector: Value) -> Any:
        """Return the `vector`, with zeros where `tested` does not exceed `least`."""
        above = self.compute(f"<{LANES} x i1>", f"fcmp ogt {tested}, {self.constant(least).name}")
        return self.compute(_VECTOR, f"select {above}, {vector}, {_VECTOR} zeroinitializer")

    def total(self, vector: Any) -> Any:
        """Return a vector whose lanes all hold the sum of this one's."""
        for bit in range(LANES.bit_length() - 1):
            partners = ", ".join(f"i32 {lane ^ 1 << bit}" for lane in range(LANES))
            vector = vector + self._shuffled(vector, f"<{partners}>")
        return vector

    def offsets(self, first: Value, end: Value) -> Iterator[Value]:
        """Yield, inside a loop, the offset of each vector from the one that holds byte `first`."""
        start = first & -BYTES
        with self.loop(end + start * -1, BYTES) as offset:
            yield start + offset

    def dot(self, a: Value, b: Value, first: Value, end: Value) -> Any:
        """Return the scalar product of the rows at two addresses, over those `offsets`."""
        sums: Any = self.variable(self.constant(0))
        for offset in self.offsets(first, end):
            sums.set(sums.get() + self.vector(a + offset) * self.vector(b + offset))
        return self.total(sums.get())

    def _repeated(self, one: Value) -> Any:
        low = self.compute(_VECTOR, f"insertelement {_VECTOR} poison, {one}, i32 0")
        return self._shuffled(low, "zeroinitializer")

    def _shuffled(self, vector: Value, lanes: str) -> Any:
        operands = f"{vector}, {_VECTOR} poison, <{LANES} x i32> {lanes}"
        return self.compute(_VECTOR, f"shufflevector {operands}")
