"""Strings matrix products and elementwise kernels into one call on NumPy arrays.

On a minibatch of 32 rows, XLA spends more time around its products than in them, and it cannot
write to shared memory. A program costs a few microseconds to call, and works in place.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from refqd_mpi.simd import machine, matrices
from refqd_mpi.simd.codegen import ENTRY
from refqd_mpi.simd.kernel import compile_function
from refqd_mpi.simd.machine import Processor
from refqd_mpi.simd.matrices import Layout
from refqd_mpi.simd.routine import Routine, address_of, aligned

LINE = 16
"""The floats in a cache line, and in the widest vector."""
_CODE, _SCRATCH, _CONSTANTS, _RESULT, _FIRST_ARGUMENT = range(5)
"""The buffers that an address can be relative to. The first is at address 0."""
_WORDS_A_CALL = 14
"""A routine's address, its batch, and its operands' addresses."""
_STRETCH = 2048
"""The elements of one call of a kernel that is given a scalar, which is repeated so often."""


class Matrix(NamedTuple):
    """Stands for a float32 matrix while a program is written. Indexing gives views."""

    buffer: int
    offset: int
    layout: Layout

    @property
    def shape(self) -> tuple[int, int]:
        """Its rows and columns."""
        return self.layout.rows, self.layout.columns

    @property
    def T(self) -> "Matrix":
        """Its transpose."""
        rows, columns, down, across = self.layout
        return self._replace(layout=Layout(columns, rows, across, down))

    def rows(self, start: int, count: int = 1) -> "Matrix":
        """Return `count` of its rows."""
        assert 0 <= start <= start + count <= self.layout.rows
        offset = self.offset + start * self.layout.down
        return Matrix(self.buffer, offset, self.layout._replace(rows=count))

    def part(self, start: int, rows: int, columns: int) -> "Matrix":
        """Return a run of its elements, which must be adjacent, as a matrix of that shape."""
        assert self.is_contiguous and start + rows * columns <= self.shape[0] * self.shape[1]
        return Matrix(self.buffer, self.offset + start, Layout(rows, columns, columns, 1))

    def repeated(self, rows: int, columns: int) -> "Matrix":
        """Return it broadcast to a shape."""
        assert self.shape[0] in (1, rows) and self.shape[1] in (1, columns)
        down, across = (self.layout[2 + i] * (self.shape[i] > 1) for i in range(2))
        return self._replace(layout=Layout(rows, columns, down, across))

    @property
    def is_contiguous(self) -> bool:
        """Whether its elements are adjacent, row after row."""
        rows, columns, down, across = self.layout
        return (across == 1 or columns == 1) and (down == columns or rows == 1)


ZERO, ONE = (Matrix(_CONSTANTS, value, Layout(1, 1, 0, 0)) for value in range(2))


class Writer:
    """Records a program's operations in order."""

    def __init__(self) -> None:
        self.calls: list[list[tuple[int, int]]] = []
        """Each call's words, as a buffer and the bytes from its start."""
        self.scratch_size = self._used = 0

    def empty(self, rows: int, columns: int, padding: int = 0) -> Matrix:
        """Return room for a matrix, with `padding` elements after each row."""
        matrix = Matrix(_SCRATCH, self._used, Layout(rows, columns, columns + padding, 1))
        self._used += padded(rows * (columns + padding))
        self.scratch_size = max(self.scratch_size, self._used + LINE)
        return matrix

    @contextlib.contextmanager
    def temporaries(self) -> Iterator[None]:
        """Reuse the room that is taken inside, so that it stays in the cache."""
        used = self._used
        yield
        self._used = used

    def copy(self, source: Matrix, out: Matrix | None = None) -> Matrix:
        """Copy a matrix to `out` or to a new one, broadcasting it. `out`'s rows are contiguous."""
        out = out or self.empty(*source.shape)
        source = source.repeated(*out.shape)
        self._call(matrices.copy(source.layout, out.layout), 0, source, out)
        return out

    def stack(self, parts: Sequence[Matrix]) -> Matrix:
        """Return equally wide matrices, one below another."""
        out, start = self.empty(sum(part.shape[0] for part in parts), parts[0].shape[1]), 0
        for part in parts:
            self.copy(part, out.rows(start, part.shape[0]))
            start += part.shape[0]
        return out

    def product(
        self, a: Matrix, b: Matrix, initial: Matrix = ZERO, out: Matrix | None = None
    ) -> Matrix:
        """Return `initial + a @ b`, in `out` or in a new matrix. `initial` is broadcast."""
        out = out or self.empty(a.shape[0], b.shape[1])
        assert a.shape[1] == b.shape[0] and out.shape == (a.shape[0], b.shape[1])
        operands = (a, self.with_contiguous_rows(b), initial.repeated(*out.shape), out)
        self._call(matrices.product(*(x.layout for x in operands)), 0, *operands)
        return out

    def with_contiguous_rows(self, matrix: Matrix) -> Matrix:
        """Return the matrix, or a copy if the elements of its rows lie apart."""
        if matrix.layout.across == 1 or matrix.shape[1] == 1:
            return matrix
        # Rows a power of two apart would compete for the same few sets of the cache.
        return self.copy(matrix, self.empty(*matrix.shape, padding=LINE))

    def map(self, function: Callable[..., Any], *operands: Matrix) -> Matrix:
        """Apply a JAX function of scalars to each element of equally shaped matrices."""
        shape, size = operands[0].shape, operands[0].shape[0] * operands[0].shape[1]
        assert all(x.shape == shape for x in operands)

        def is_usable(x: Matrix) -> bool:
            """A kernel reads whole vectors, which may end beyond the matrix."""
            return x.is_contiguous and (x.buffer == _SCRATCH or size % LINE == 0)

        out, usable = self.empty(*shape), [x if is_usable(x) else self.copy(x) for x in operands]
        self._call(_kernel(function, len(operands)), padded(size), *usable, out)
        return out

    def update(
        self, function: Callable[..., Any], rows: Matrix, other: Matrix, *scalars: Matrix
    ) -> None:
        """Replace the `rows` with `function(*rows, other, *scalars)`, element by element.

        Their length, which is that of `other`, must be a multiple of `LINE`.
        """
        n_rows, size = rows.shape
        assert size % LINE == 0 and other.shape == (1, size)
        repeats = [self.copy(scalar, self.empty(1, _STRETCH)) for scalar in scalars]
        kernel = _kernel(function, n_rows + 1 + len(scalars))
        for start in range(0, size, _STRETCH):
            count = min(_STRETCH, size - start)
            parts = [rows.rows(i).part(start, 1, count) for i in range(n_rows)]
            self._call(kernel, count, *parts, other.part(start, 1, count), *repeats, *parts)

    def _call(self, routine: int, batch: int, *operands: Matrix) -> None:
        words = [(_CODE, routine), (_CODE, batch), *((x.buffer, 4 * x.offset) for x in operands)]
        assert len(words) <= _WORDS_A_CALL
        self.calls.append(words + [(_CODE, 0)] * (_WORDS_A_CALL - len(words)))


class Programs:
    """Compiles functions for the shapes that they are called with. Threads may share it."""

    def __init__(self) -> None:
        self._written: dict[Any, _Written] = {}
        self._local, self._constants = threading.local(), np.array([0, 1], np.float32)

    def call(self, write: Callable[..., Matrix | None], *arrays: np.ndarray) -> Any:
        """Run the program that `write` records, given a `Writer` and a `Matrix` for each array.

        The arrays are two-dimensional, contiguous and float32, and the program may change them.
        Return the matrix that `write` returned as a new array, which is otherwise empty.
        """
        key = (write, *[x.shape for x in arrays], *[x.dtype for x in arrays])
        written = self._written.get(key) or self._written.setdefault(key, _write(write, arrays))
        if len(scratch := getattr(self._local, "scratch", self._constants)) < written.scratch_size:
            scratch = self._local.scratch = aligned((written.scratch_size,))
        result = np.empty(written.result_shape, np.float32)
        buffers: tuple[Any, ...] = (written.calls, scratch, self._constants, result, *arrays)
        written.run(list(map(address_of, buffers)), written.calls.nbytes)
        return result


def padded(size: int) -> int:
    """Round a number of floats up to whole cache lines."""
    return size + -size % LINE


class _Written(NamedTuple):
    run: Callable[[Sequence[int], int], None]
    calls: np.ndarray
    """(calls, words, 2), as the `Writer` has them."""
    scratch_size: int
    result_shape: tuple[int, int]


def _write(write: Callable[..., Matrix | None], arrays: Sequence[np.ndarray]) -> _Written:
    def whole(buffer: int, shape: tuple[int, int]) -> Matrix:
        return Matrix(buffer, 0, Layout(*shape, shape[1], 1))

    if any(x.dtype != np.float32 for x in arrays):
        raise TypeError("a program takes float32 arrays")
    writer = Writer()
    result = write(writer, *(whole(_FIRST_ARGUMENT + i, x.shape) for i, x in enumerate(arrays)))
    if result:
        writer.copy(result, whole(_RESULT, result.shape))
    run, calls = _runner(_FIRST_ARGUMENT + len(arrays)), np.array(writer.calls, np.int64)
    return _Written(run, calls, writer.scratch_size, result.shape if result else (0, 0))


@functools.cache
def _kernel(function: Callable[..., Any], n_inputs: int) -> int:
    scalars = [jax.ShapeDtypeStruct((), np.float32)] * n_inputs
    return machine.load(compile_function(function, scalars, exact=True).code, ENTRY)


@functools.cache
def _runner(n_buffers: int) -> Callable[[Sequence[int], int], None]:
    """Return the routine that makes a table's calls. The table stands in for the first buffer."""
    code = Routine(Processor.host(), n_buffers)
    table, starts, words = (
        code.arguments[0],
        code.scratch(8 * n_buffers),
        code.scratch(8 * _WORDS_A_CALL),
    )
    for number, start in enumerate(code.arguments):
        code.store(start if number else 0, starts + 8 * number)
    with code.loop(code.batch, 16 * _WORDS_A_CALL) as call:
        for word in range(_WORDS_A_CALL):
            buffer, offset = (code.load("i64", table + call + 16 * word + i) for i in (0, 8))
            code.store(code.load("i64", starts + buffer * 8) + offset, words + 8 * word)
        code.call_address(code.load("i64", words), words + 16, code.load("i64", words + 8))
    return code.compile()
