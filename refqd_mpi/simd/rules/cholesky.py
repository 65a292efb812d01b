"""Cholesky factors and triangular solves, unrolled, so that constant zeros cost nothing."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from refqd_mpi.simd.graph import Graph, Ids
from refqd_mpi.simd.interpreter import Interpreter, Rule
from refqd_mpi.simd.scalars import BOOL, F32


def _minus_products(graph: Graph, total: int, pairs: Iterable[tuple[int, int]]) -> int:
    for a, b in pairs:
        total = graph.apply("sub", total, graph.apply("mul", a, b))
    return total


def _inverse(graph: Graph, node: int) -> int:
    return graph.apply("div", graph.constant(1, F32), node)


def _factor(interpreter: Interpreter, matrix: Ids) -> Ids:
    """Return L for the lower triangle of an (n, n) matrix."""
    graph, rows = interpreter.graph, np.full(matrix.shape, interpreter.graph.constant(0, F32))
    factor, is_positive = rows.tolist(), graph.constant(True, BOOL)
    for j, above in enumerate(factor):
        square = _minus_products(graph, int(matrix[j, j]), ((x, x) for x in above[:j]))
        is_positive = graph.apply(
            "and", is_positive, graph.apply("lt", graph.constant(0, F32), square)
        )
        above[j] = graph.apply("sqrt", square)
        for i in range(j + 1, len(factor)):
            pairs = zip(factor[i][:j], above[:j], strict=True)
            rest = _minus_products(graph, int(matrix[i, j]), pairs)
            factor[i][j] = graph.apply("mul", rest, _inverse(graph, above[j]))
    rows[:] = np.reshape(factor, rows.shape)
    if graph.exact:  # XLA gives NaN throughout for a matrix that is not positive definite.
        return interpreter.select(is_positive, rows, graph.constant(np.nan, F32))
    interpreter.factored[np.tril(rows).tobytes()] = matrix
    return rows


def _cholesky(interpreter: Interpreter, _: Any, matrices: Ids) -> Ids:
    factors = np.empty_like(matrices)
    for index in np.ndindex(matrices.shape[:-2]):
        factors[index] = _factor(interpreter, matrices[index])
    return factors


def _substitute(graph: Graph, lower: Ids, column: list[int], has_unit_diagonal: bool) -> list[int]:
    """Solve a lower-triangular system."""
    solution: list[int] = []
    for i, row in enumerate(lower.tolist()):
        rest = _minus_products(graph, column[i], zip(row[:i], solution, strict=True))
        solution.append(rest if has_unit_diagonal else graph.apply("div", rest, row[i]))
    return solution


def _solve_symmetric(graph: Graph, matrix: Ids, column: list[int]) -> list[int]:
    """Solve a positive definite system by L'DL, eliminating the last unknown first.

    A robot's matrices follow its tree of bodies, and in this order their zeros stay zero
    (Featherstone, "Efficient Factorization of the Joint-Space Inertia Matrix for Branched
    Kinematic Trees", 2005). It also needs no square root.
    """
    rows, rest, n = matrix.tolist(), list(column), len(column)
    inverses = [0] * n
    for k in reversed(range(n)):
        inverses[k] = _inverse(graph, rows[k][k])
        for i in reversed(range(k)):
            ratio = graph.apply("mul", rows[k][i], inverses[k])
            if graph.value(ratio) != 0:
                for j in range(i + 1):
                    rows[i][j] = _minus_products(graph, rows[i][j], [(ratio, rows[k][j])])
                rest[i] = _minus_products(graph, rest[i], [(ratio, rest[k])])
            rows[k][i] = ratio
    solution: list[int] = []
    for i in range(n):
        scaled = graph.apply("mul", rest[i], inverses[i])
        solution.append(_minus_products(graph, scaled, zip(rows[i][:i], solution, strict=True)))
    return solution


def _solve(interpreter: Interpreter, matrix: Ids, column: Ids, lower: bool, unit: bool) -> Ids:
    """Solve one triangular system. The second half of `cho_solve` goes back to the whole."""
    graph, known = interpreter.graph, interpreter.factored
    factor = np.tril(matrix if lower else matrix.T).tobytes()
    is_factor = factor in known and not (unit or graph.exact)
    if lower:
        solution = np.array(_substitute(graph, matrix, column.tolist(), unit), np.int64)
        if is_factor:
            known[factor + solution.tobytes()] = column
        return solution
    if is_factor and (original := known.get(factor + column.tobytes())) is not None:
        return np.array(_solve_symmetric(graph, known[factor], original.tolist()))
    return np.array(_substitute(graph, matrix[::-1, ::-1], column[::-1].tolist(), unit)[::-1])


def _triangular_solve(interpreter: Interpreter, equation: Any, a: Ids, b: Ids) -> Ids:
    params = equation.params
    # x A = b is A' x' = b', in which the rows of b are the right-hand sides.
    is_transposed = params["transpose_a"] == params["left_side"]
    matrices = a.mT if is_transposed else a
    options = params["lower"] != is_transposed, params["unit_diagonal"]
    columns = np.array(b.mT if params["left_side"] else b)
    for index in np.ndindex(columns.shape[:-1]):
        columns[index] = _solve(interpreter, matrices[index[:-1]], columns[index].copy(), *options)
    return columns.mT if params["left_side"] else columns


RULES: Mapping[str, Rule] = {"cholesky": _cholesky, "triangular_solve": _triangular_solve}
