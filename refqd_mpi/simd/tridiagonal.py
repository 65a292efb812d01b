"""Multiplies vectors by a symmetric matrix's inverse square root, without its eigenvectors.

Those would take most of CMA-ES's time. Householder's reflections make the matrix tridiagonal, as
`T`. Then `T^(-1/2)` is 2/pi times the integral of `t (T + t^2)^-1` over `log t`, for which the
trapezoidal rule converges geometrically, and each of its terms is a tridiagonal system.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from refqd_mpi.simd.doubles import BYTES, LANES, Doubles
from refqd_mpi.simd.routine import Value, address_of, aligned

_LARGEST_IN_CACHE = 256
"""Above this size, LAPACK's reduction in blocks is the faster."""
_STEP, _FIRST_NODE, _N_NODES = 0.35, -23.75, 6 * LANES
"""In `log t`, for eigenvalues from 1e-14 to 1. The rule's error is then 1e-10 at most."""

Compiled = Callable[[Sequence[int], int], None]


class Tridiagonal(NamedTuple):
    """A symmetric float64 matrix, as reflections and the tridiagonal matrix that they lead to."""

    reflections: np.ndarray
    """(size, padded size). A row `v` stands for `I - v v^T`."""
    diagonal: np.ndarray
    couplings: np.ndarray
    """(size + 1,): the elements beside the diagonal, between two zeros."""
    extremes: np.ndarray
    """The least and the greatest eigenvalue."""

    @staticmethod
    def identity(size: int) -> "Tridiagonal":
        """Return the form of the identity matrix."""
        reflections = np.zeros((size, size + -size % LANES))
        return Tridiagonal(reflections, np.ones(size), np.zeros(size + 1), np.ones(2))

    @staticmethod
    def of(matrix: np.ndarray) -> "Tridiagonal":
        """Return the form of a finite (size, size) matrix."""
        from scipy.linalg import lapack  # Imported late: only rank 0 needs it.

        size = len(matrix)
        reflections, diagonal, couplings, extremes = form = Tridiagonal.identity(size)
        if size <= _LARGEST_IN_CACHE:
            work = aligned((size + 1, reflections.shape[1]), np.float64)
            work[:size, :size] = matrix
            _call(_reduction(), reflections, diagonal, couplings, work)
        else:
            packed, diagonal[:], couplings[1:-1], scales, _ = lapack.dsytrd(matrix, 1, 32 * size)
            np.fill_diagonal(packed[1:], 1)
            reflections[:-1, :size] = np.triu(packed.T[:-1], 1) * np.sqrt(scales)[:, None]
        beside = couplings[1 : max(2, size)]  # SciPy wants one even where there is none.
        extremes[:] = [
            lapack.dstebz(diagonal, beside, 2, 0, 0, place, place, 0, "E")[1][0]
            for place in (1, size)
        ]
        return form

    def whiten(self, vector: np.ndarray) -> np.ndarray:
        """Return the inverse square root times a (size,) vector. All eigenvalues must exceed 0."""
        (size, padded), most = self.reflections.shape, float(self.extremes[1])
        work = np.zeros((2 + 2 * LANES, padded))
        work[0, :size] = vector
        rule = _rule() * [[most], [math.sqrt(most)]]
        _call(_whitening(), self.reflections, self.diagonal, self.couplings, work, rule)
        return work[1, :size]


def _call(routine: Compiled, *arrays: np.ndarray) -> None:
    assert all(x.dtype.char == "d" for x in arrays)
    size, padded = arrays[0].shape
    routine([8 * padded, *map(address_of, arrays)], size)


@functools.cache
def _rule() -> np.ndarray:
    """Return the (2, nodes) shifts and weights. The end nodes stand for all those beyond them."""
    nodes = np.exp(_FIRST_NODE + _STEP * np.arange(_N_NODES))
    weights = 2 / math.pi * _STEP * nodes
    weights[[0, -1]] /= 1 - math.exp(-_STEP)
    return np.array([nodes**2, weights])


@functools.cache
def _reduction() -> Compiled:
    """The work array holds the matrix, and one spare row."""
    code = Doubles(5)
    (width, reflections, diagonal, couplings, matrix), size = code.arguments, code.batch
    w = matrix + size * width
    with code.loop(size) as step:
        row, v, first = matrix + step * width, reflections + step * width, step * 8 + 8
        code.store_scalar(code.scalar(row + step * 8), diagonal + step * 8)
        n_left = size + step * -1 + -1
        with code.when(n_left > 0):
            with code.loop(n_left * 8, 8) as place:
                code.store(code.load("double", row + first + place), v + first + place)
            square, head = code.dot(v, v, first, width), code.scalar(v + first)
            length = code.function("copysign", code.function("sqrt", square), head)
            code.store_scalar(code.constant(0) - length, couplings + first)
            code.store_scalar(head + length, v + first)
            half = square + length * head  # Of v's squared length, which has to become 2.
            scale = code.where_above(half, 1e-280, code.constant(1) / code.function("sqrt", half))
            for offset in code.offsets(first, width):
                code.store(code.vector(v + offset) * scale, v + offset)

            # With w = A v - (v A v / 2) v, reflecting A on both sides gives A - v w^T - w v^T.
            for offset in code.offsets(first, width):
                sums: Any = code.variable(code.constant(0))
                with code.loop(n_left) as i:
                    part = code.vector(row + (i + 1) * width + offset)
                    sums.set(sums.get() + code.scalar(v + first + i * 8) * part)
                code.store(sums.get(), w + offset)
            _subtract(code, w, code.dot(v, w, first, width) * code.constant(0.5), v, first, width)
            with code.loop(n_left) as i:
                v_i, w_i = (code.scalar(x + first + i * 8) for x in (v, w))
                for offset in code.offsets(first, width):
                    at = row + (i + 1) * width + offset
                    change = v_i * code.vector(w + offset) + w_i * code.vector(v + offset)
                    code.store(code.vector(at) - change, at)
    return code.compile()


@functools.cache
def _whitening() -> Compiled:
    """The work array's rows hold the vector, the result, and then what the elimination keeps."""
    code = Doubles(6)
    (width, reflections, diagonal, couplings, vector, rule), size = code.arguments, code.batch
    result, kept = vector + width, vector + width * 2

    def reflect(x: Value, step: Value) -> None:
        v, first = reflections + step * width, step * 8
        _subtract(code, x, code.dot(v, x, first, width), v, first, width)

    with code.loop(size) as step:
        reflect(vector, step)
    with code.loop(8 * _N_NODES, BYTES) as node:  # Each lane solves the system of one node.
        shifts, weights = code.vector(rule + node), code.vector(rule + 8 * _N_NODES + node)
        carried: list[Any] = [code.variable(code.constant(0)) for _ in range(3)]
        inverse, right, solution = carried
        with code.loop(size) as i:
            coupling = code.scalar(couplings + i * 8)
            factor = coupling * inverse.get()
            pivot = code.scalar(diagonal + i * 8) + shifts - factor * coupling
            inverse.set(code.constant(1) / pivot)
            right.set(code.scalar(vector + i * 8) - factor * right.get())
            code.store(inverse.get(), kept + i * (2 * BYTES))
            code.store(right.get(), kept + i * (2 * BYTES) + BYTES)
        with code.loop(size) as back:
            i = size + back * -1 + -1
            at, coupling = kept + i * (2 * BYTES), code.scalar(couplings + i * 8 + 8)
            solution.set((code.vector(at + BYTES) - coupling * solution.get()) * code.vector(at))
            total = code.scalar(result + i * 8) + code.total(weights * solution.get())
            code.store_scalar(total, result + i * 8)
    with code.loop(size) as back:
        reflect(result, size + back * -1 + -1)
    return code.compile()


def _subtract(code: Doubles, x: Value, factor: Any, v: Value, first: Value, end: Value) -> None:
    for offset in code.offsets(first, end):
        code.store(code.vector(x + offset) - factor * code.vector(v + offset), x + offset)
