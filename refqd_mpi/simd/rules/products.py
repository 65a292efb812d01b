"""Products of vectors and matrices."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from refqd_mpi.simd.graph import Graph, Ids
from refqd_mpi.simd.interpreter import Interpreter, Rule
from refqd_mpi.simd.rules.elementwise import convert, operation
from refqd_mpi.simd.rules.reductions import combine_run, from_zero

Terms = dict[int, int]
"""The nodes of a row or column by their positions, without any that are sure to add nothing."""


def as_matrices(x: Ids, equation: Any, side: int) -> Ids:
    """Return a product's left (0) or right (1) operand with the axes (batch, free, summed)."""
    summed, batched = (axes[side] for axes in equation.params["dimension_numbers"])
    groups = (batched, [axis for axis in range(x.ndim) if axis not in (*summed, *batched)], summed)
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return x.transpose(*itertools.chain(*groups)).reshape(sizes)


def _dot(interpreter: Interpreter, equation: Any, left: Ids, right: Ids) -> Ids:
    graph, result = interpreter.graph, equation.outvars[0].aval
    summed, _ = equation.params["dimension_numbers"]
    zero = graph.constant(0, result.dtype)
    nothing = -1 if graph.exact else zero

    def as_rows(x: Ids, side: int) -> list[list[Terms]]:
        """Return `x` nested as (batch, free, summed)."""
        x = as_matrices(convert(interpreter, x, result.dtype), equation, side)
        return [
            [{k: node for k, node in enumerate(row) if node != nothing} for row in matrix]
            for matrix in x.tolist()
        ]

    times, plus = ("and", "or") if result.dtype == bool else ("mul", "add")

    def inner(row: Terms, column: Terms) -> int:
        terms = [graph.apply(times, node, column[k]) for k, node in row.items() if k in column]
        return combine_run(graph, operation(plus), terms or [zero])

    products = []
    for rows, columns in zip(as_rows(left, 0), as_rows(right, 1), strict=True):
        pairs = list(itertools.product(range(len(rows)), range(len(columns))))
        if not graph.exact and _is_symmetric(graph, rows, columns):
            pairs = [(max(pair), min(pair)) for pair in pairs]
        sums = {(i, j): inner(rows[i], columns[j]) for i, j in dict.fromkeys(pairs)}
        products += [sums[pair] for pair in pairs]
    shaped = np.array(products, np.int64).reshape(result.shape)
    return from_zero(interpreter, shaped, math.prod(left.shape[axis] for axis in summed[0]))


def _is_symmetric(graph: Graph, rows: list[Terms], columns: list[Terms]) -> bool:
    """Return whether the product is J' W J for a diagonal W, as a solver's Hessian is."""
    if len(rows) != len(columns) or len(rows) < 2:
        return False
    weights: dict[int, list[int] | None] = {}
    for row, column in zip(rows, columns, strict=True):
        if row.keys() != column.keys():
            return False
        for k, node in row.items():
            factors = _other_factors(graph, node, column[k], depth=2)
            if factors is None or weights.setdefault(k, factors) != factors:
                return False
    return True


def _other_factors(graph: Graph, product: int, factor: int, depth: int) -> list[int] | None:
    """Return what `factor` was multiplied by to give `product`, or None if it was not."""
    if product == factor:
        return []
    op, _, args, _ = graph.nodes[product]
    for inner, other in (args, args[::-1]) if op == "mul" and depth else ():
        if (rest := _other_factors(graph, inner, factor, depth - 1)) is not None:
            return [*rest, other]
    return None


RULES: Mapping[str, Rule] = {"dot_general": _dot}
