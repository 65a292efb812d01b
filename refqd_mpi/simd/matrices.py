"""Machine code for the product and the copy of small matrices whose shapes are known.

Operands are read where they lie, with none of the packing that pays off for large matrices. Each
element of a product adds its terms in order, whatever else is computed with it.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from refqd_mpi.simd import machine
from refqd_mpi.simd.codegen import ENTRY
from refqd_mpi.simd.machine import Processor
from refqd_mpi.simd.routine import Number, Routine, Value


class Layout(NamedTuple):
    """A float32 matrix's shape, and its strides in elements. A stride of 0 repeats."""

    rows: int
    columns: int
    down: int
    across: int

    def at(self, address: Value, row: Number, column: Number) -> Value:
        """Return the address of an element, given that of the first."""
        return address + row * (4 * self.down) + column * (4 * self.across)


@functools.cache
def product(a: Layout, b: Layout, initial: Layout, out: Layout) -> int:
    """Return the address of a routine for `out = initial + a @ b`, given those four's addresses.

    The elements of a row are adjacent in `b` and `out`, and adjacent or repeated in `initial`.
    """
    code = Routine(Processor.host(), 4)
    lanes, (a_at, b_at, initial_at, out_at) = code.processor.lanes, code.arguments
    n_sums, most = (12, 2) if lanes == 8 else (24, 4)  # AVX2 has 16 registers, the others 32.
    width = min(most, -(-out.columns // lanes))

    def tile(top: Number, height: int, left: Number, n_columns: int) -> None:
        """The sums of one tile stay in registers."""
        places = [(left + c, n_columns - c) for c in range(0, n_columns, lanes)]

        def first(row: Number, column: Number, count: int) -> Value:
            address = initial.at(initial_at, row, column)
            if initial.across:
                return code.load_floats(address, count)
            return code.load_into_all_lanes(address)

        sums = [[code.variable(first(top + r, *place)) for place in places] for r in range(height)]
        with code.loop(a.columns) as term:
            if a.across == 1:  # The rows are too short for the processor to guess the next ones.
                code.prefetch(a.at(a_at, top + height, term * height))
            factors = [code.load_floats(b.at(b_at, term, c), count) for c, count in places]
            for row, totals in enumerate(sums):
                value = code.load_into_all_lanes(a.at(a_at, top + row, term))
                for total, factor in zip(totals, factors, strict=True):
                    total.set(code.multiply_add(factor, value, total.get()))
        for row, totals in enumerate(sums):
            for total, (column, count) in zip(totals, places, strict=True):
                code.store_floats(total.get(), out.at(out_at, top + row, column), count)

    for top, height in _blocks(code, out.rows, min(n_sums // width, 12)):
        for left, n_columns in _blocks(code, out.columns, width * lanes):
            tile(top, height, left, n_columns)
    return _load(code)


@functools.cache
def copy(source: Layout, out: Layout) -> int:
    """Return the address of a routine for `out = source`, given those two's addresses."""
    code = Routine(Processor.host(), 2)
    lanes, (source_at, out_at) = code.processor.lanes, code.arguments
    readers: dict[int, Callable[[Value, int], Value]] = {
        0: lambda address, _: code.load_into_all_lanes(address),
        1: code.load_floats,
    }

    def gather(address: Value, count: int) -> Value:
        return code.gather_floats(address, count, source.across)

    for left, count in _blocks(code, out.columns, lanes):
        with code.loop(out.rows) as row:
            values = readers.get(source.across, gather)(source.at(source_at, row, left), count)
            code.store_floats(values, out.at(out_at, row, left), count)
    return _load(code)


def _blocks(code: Routine, size: int, block: int) -> Iterator[tuple[Number, int]]:
    """Yield the start and size of the whole blocks, inside a loop, and then of the rest."""
    n_whole, rest = divmod(size, block)
    if n_whole:
        with code.loop(size - rest, block) as start:
            yield start, block
    if rest:
        yield size - rest, rest


def _load(code: Routine) -> int:
    return machine.load(machine.optimised(code.ir(), code.processor), ENTRY)
