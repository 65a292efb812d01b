"""LU factors with partial pivoting, on which JAX builds `solve`, `inv` and `det`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from refqd_mpi.simd.graph import Ids
from refqd_mpi.simd.interpreter import Interpreter, Rule
from refqd_mpi.simd.scalars import F32, I32


def _swap(interpreter: Interpreter, rows: Ids, first: int, other: int, lowest: int) -> None:
    """Exchange row `first` with the row whose number, at least `lowest`, is the node `other`."""
    graph, old = interpreter.graph, rows[first].copy()
    for row in range(lowest, len(rows)):
        if row != first:
            is_chosen = graph.apply("eq", other, graph.constant(row, I32))
            rows[first] = interpreter.select(is_chosen, rows[row], rows[first])
            rows[row] = interpreter.select(is_chosen, old, rows[row])


def _permutation(interpreter: Interpreter, pivots: Ids, size: int) -> Ids:
    """Return the (..., size) order of the rows after the exchanges in (..., k) `pivots`."""
    unmoved = interpreter.constants(np.arange(size, dtype=I32))
    orders = np.tile(unmoved, (*pivots.shape[:-1], 1))
    for index in np.ndindex(pivots.shape):
        _swap(interpreter, orders[index[:-1]], index[-1], int(pivots[index]), 0)
    return orders


def _eliminate(interpreter: Interpreter, matrix: Ids, k: int) -> int:
    """Clear column `k` below the diagonal in place, and return the number of the pivot's row."""
    graph, apply = interpreter.graph, interpreter.apply
    pivot, (largest, *others) = graph.constant(k, I32), apply("abs", matrix[k:, k]).tolist()
    for row, size in enumerate(others, start=k + 1):
        is_larger = graph.apply("lt", largest, size)
        largest = graph.select(is_larger, size, largest)
        pivot = graph.select(is_larger, graph.constant(row, I32), pivot)
    _swap(interpreter, matrix, k, pivot, k)

    # As in LAPACK, a column of zeros stays as it is, so a singular matrix has the determinant 0.
    is_zero, rest = graph.apply("eq", largest, graph.constant(0, F32)), slice(k + 1, None)
    divisor = graph.select(is_zero, graph.constant(1, F32), int(matrix[k, k]))
    matrix[rest, k] = apply("div", matrix[rest, k], divisor)
    products = apply("mul", matrix[rest, k, None], matrix[k, rest])
    matrix[rest, rest] = apply("sub", matrix[rest, rest], products)
    return pivot


def _lu(interpreter: Interpreter, equation: Any, matrices: Ids) -> Sequence[Any]:
    if (constants := interpreter.evaluate(equation, [matrices])) is not None:
        return constants
    factors, pivots = matrices.copy(), np.empty(equation.outvars[1].aval.shape, np.int64)
    for index in np.ndindex(pivots.shape):
        pivots[index] = _eliminate(interpreter, factors[index[:-1]], index[-1])
    return [factors, pivots, _permutation(interpreter, pivots, matrices.shape[-2])]


def _custom_linear_solve(interpreter: Interpreter, equation: Any, *operands: Ids) -> list[Ids]:
    """Run the jaxpr that solves. The other three serve only derivatives."""
    lengths = equation.params["const_lengths"]
    constants = operands[lengths.matvec + lengths.vecmat :][: lengths.solve]
    return interpreter.run(equation.params["jaxprs"].solve, *constants, *operands[sum(lengths) :])


RULES: Mapping[str, Rule] = {
    "lu": _lu,
    "lu_pivots_to_permutation": lambda interpreter, equation, pivots: _permutation(
        interpreter, pivots, equation.params["permutation_size"]
    ),
    "custom_linear_solve": _custom_linear_solve,
}
