"""Primitives that combine elements along axes: sums, extremes and running totals."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from refqd_mpi.simd.graph import Graph, Ids
from refqd_mpi.simd.interpreter import Interpreter, Rule
from refqd_mpi.simd.rules.elementwise import (
    ScalarRule,
    is_number,
    less,
    maximum,
    minimum,
    operation,
)
from refqd_mpi.simd.scalars import F32


def _along(x: Ids, axes: Sequence[int], function: Callable[[list[int]], int]) -> Ids:
    """Replace each run of elements along `axes` by `function` of it."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [x.shape[axis] for axis in kept]
    runs = x.transpose(*kept, *axes).reshape(math.prod(shape), math.prod(x.shape[a] for a in axes))
    return np.array([function(run) for run in runs.tolist()], np.int64).reshape(shape)


def combine_run(graph: Graph, rule: ScalarRule, run: list[int]) -> int:
    """Combine in short chains joined as a tree, so that the processor can overlap them."""
    if len(run) <= 8:
        return reduce(partial(rule, graph), run)
    half = len(run) // 2
    return rule(graph, combine_run(graph, rule, run[:half]), combine_run(graph, rule, run[half:]))


def from_zero(interpreter: Interpreter, sums: Ids, n_terms: int) -> Ids:
    """XLA's sums of several floats start from +0, and so never give -0."""
    graph = interpreter.graph
    if n_terms < 2 or not sums.size or graph.dtype(int(sums.flat[0])) != F32:
        return sums
    return interpreter.apply("add", sums, graph.constant(0, F32)) if graph.exact else sums


def _total(interpreter: Interpreter, equation: Any, x: Ids) -> Ids:
    sums = np.asarray(_reduction(operation("add"))(interpreter, equation, x))
    return from_zero(interpreter, sums, math.prod(x.shape[a] for a in equation.params["axes"]))


def _running_total(interpreter: Interpreter, equation: Any, x: Ids) -> Ids:
    sums = np.asarray(_cumulative(operation("add"))(interpreter, equation, x))
    return from_zero(interpreter, sums, x.shape[equation.params["axis"]])


def _reduction(rule: ScalarRule) -> Rule:
    def reduce_axes(interpreter: Interpreter, equation: Any, x: Ids) -> Ids:
        if x.size == 0:
            empty = np.zeros(x.shape, equation.invars[0].aval.dtype)
            return interpreter.constants(equation.primitive.bind(empty, **equation.params))
        return _along(x, equation.params["axes"], partial(combine_run, interpreter.graph, rule))

    return reduce_axes


def _cumulative(rule: ScalarRule) -> Rule:
    def accumulate(interpreter: Interpreter, equation: Any, x: Ids) -> Ids:
        step = -1 if equation.params["reverse"] else 1
        combine = partial(rule, interpreter.graph)

        def running(run: Ids) -> Ids:
            return np.array(list(itertools.accumulate(run[::step].tolist(), combine))[::step])

        return np.apply_along_axis(running, equation.params["axis"], x) if x.size else x

    return accumulate


def _position_of_extreme(interpreter: Interpreter, equation: Any, x: Ids, largest: bool) -> Ids:
    """Find the first extreme element or, as JAX does, the first NaN."""
    graph, dtype = interpreter.graph, np.dtype(equation.params["index_dtype"])

    def position(run: list[int]) -> int:
        best, where = run[0], graph.constant(0, dtype)
        for index, node in enumerate(run[1:], start=1):
            loses = less(graph, node, best, "le") if largest else less(graph, best, node, "le")
            wins = graph.apply("and", graph.apply("not", loses), is_number(graph, best))
            best = graph.select(wins, node, best)
            where = graph.select(wins, graph.constant(index, dtype), where)
        return where

    return _along(x, equation.params["axes"], position)


RULES: Mapping[str, Rule] = {
    "reduce_sum": _total,
    "reduce_prod": _reduction(operation("mul")),
    "reduce_and": _reduction(operation("and")),
    "reduce_or": _reduction(operation("or")),
    "reduce_xor": _reduction(operation("xor")),
    "reduce_max": _reduction(maximum),
    "reduce_min": _reduction(minimum),
    "cumsum": _running_total,
    "cumprod": _cumulative(operation("mul")),
    "cummax": _cumulative(maximum),
    "cummin": _cumulative(minimum),
    "argmax": partial(_position_of_extreme, largest=True),
    "argmin": partial(_position_of_extreme, largest=False),
}
