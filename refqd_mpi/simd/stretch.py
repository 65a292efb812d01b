"""Machine code that stretches long float32 rows along a few directions, one after another."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from refqd_mpi.simd.machine import Processor
from refqd_mpi.simd.routine import Number, Routine

_SUMS = 16
"""The partial sums of a dot product, which are as many in narrow registers as in wide ones."""


def stretch(rows: np.ndarray, vectors: np.ndarray) -> None:
    """For each of (k, size) vectors in order, add `(vector @ row) * vector` to (n, size) rows.

    A row's bits depend neither on the other rows nor on the width of the processor's registers.
    """
    assert all(x.dtype == np.float32 and x.flags.c_contiguous for x in (rows, vectors))
    assert rows.shape[1] == vectors.shape[1] and rows.flags.writeable
    _routine(rows.shape[1])([rows.ctypes.data, vectors.ctypes.data, len(vectors)], len(rows))


@functools.cache
def _routine(size: int) -> Callable[[Sequence[int], int], None]:
    code = Routine(Processor.host(), 3)
    lanes = code.processor.lanes
    (rows, vectors, n_vectors), partial_sums = code.arguments, code.scratch(4 * _SUMS)

    def registers() -> Iterator[tuple[int, Number, int]]:
        """Yield each register's place among the sums, its offset in bytes, and its floats."""
        rest = size % _SUMS
        with code.loop(4 * (size - rest), 4 * _SUMS) as start:
            for first in range(0, _SUMS, lanes):
                yield first // lanes, start + 4 * first, lanes
        for first in range(0, rest, lanes):
            yield first // lanes, 4 * (size - rest + first), rest - first

    with code.loop(code.batch) as row_number, code.loop(n_vectors) as vector_number:
        row, vector = rows + row_number * (4 * size), vectors + vector_number * (4 * size)
        zeros = code.load_floats(row, 0)
        sums = [code.variable(zeros) for _ in range(_SUMS // lanes)]
        for place, offset, count in registers():
            along, values = (code.load_floats(x + offset, count) for x in (vector, row))
            sums[place].set(code.multiply_add(along, values, sums[place].get()))

        for place, part in enumerate(sums):
            code.store(part.get(), partial_sums + 4 * lanes * place)
        dot = zeros
        for place in range(_SUMS):
            term = code.load_into_all_lanes(partial_sums + 4 * place)
            dot = code.compute(dot.type, f"fadd {dot}, {term.name}")

        for _, offset, count in registers():
            along, values = (code.load_floats(x + offset, count) for x in (vector, row))
            code.store_floats(code.multiply_add(along, dot, values), row + offset, count)
    return code.compile()
