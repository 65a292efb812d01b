"""Sorting by a network of comparisons, which is the same in every lane."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from refqd_mpi.simd.graph import Graph, Ids, each
from refqd_mpi.simd.interpreter import Interpreter, Rule
from refqd_mpi.simd.rules.elementwise import is_number, less, total_order_rank
from refqd_mpi.simd.scalars import F32, I32

_Item = list[int]
"""The nodes that move together: the keys, the first position, and whatever else is sorted."""
_Exchange = Callable[[_Item, _Item], list[_Item]]


def _exchange(graph: Graph, n_keys: int, a: _Item, b: _Item) -> list[_Item]:
    """Return both items in order. Their positions decide a tie, which makes the sort stable."""
    swaps = less(graph, b[n_keys], a[n_keys])
    for key in reversed(range(n_keys)):
        on_a_tie = graph.apply("and", graph.apply("eq", a[key], b[key]), swaps)
        swaps = graph.apply("or", less(graph, b[key], a[key]), on_a_tie)
    return [list(map(partial(graph.select, swaps), *pair)) for pair in ((b, a), (a, b))]


def _merge(exchange: _Exchange, a: list[_Item], b: list[_Item]) -> list[_Item]:
    """Merge sorted runs of any lengths (Batcher, "Sorting networks and their applications")."""
    if not a or not b:
        return a + b
    if len(a) == len(b) == 1:
        return exchange(*a, *b)
    (first, *even), odd = _merge(exchange, a[::2], b[::2]), _merge(exchange, a[1::2], b[1::2])
    pairs = itertools.chain.from_iterable(map(exchange, odd, even))
    return [first, *pairs, *odd[len(even) :], *even[len(odd) :]]


def _first_items(exchange: _Exchange, items: list[_Item], count: int) -> list[_Item]:
    if len(items) < 2:
        return items[:count]
    halves = items[: len(items) // 2], items[len(items) // 2 :]
    return _merge(exchange, *(_first_items(exchange, half, count) for half in halves))[:count]


def _sorted(
    interpreter: Interpreter, keys: Sequence[Ids], arrays: Sequence[Ids], axis: int, count: int
) -> list[Ids]:
    """Return where the `count` least keys along an axis lie, and then each array's values there."""
    positions = interpreter.constants(np.indices(keys[0].shape, I32)[axis])
    runs = np.stack([np.moveaxis(x, axis, -1) for x in (*keys, positions, *arrays)], axis=-1)
    exchange, ordered = partial(_exchange, interpreter.graph, len(keys)), runs[..., :count, :]
    for index in np.ndindex(runs.shape[:-2]) if count else ():
        ordered[index] = _first_items(exchange, runs[index].tolist(), count)
    return [np.moveaxis(x, -1, axis) for x in np.moveaxis(ordered, -1, 0)[len(keys) :]]


def _sort_key(graph: Graph, x: int) -> int:
    """`sort` takes both zeros as equal, and puts every NaN last."""
    if graph.dtype(x) == F32:
        zero, nan = graph.constant(0, F32), graph.constant(np.nan, F32)
        number = graph.select(graph.apply("eq", x, zero), zero, x)
        x = graph.select(is_number(graph, x), number, nan)
    return total_order_rank(graph, x)


def _sort(interpreter: Interpreter, equation: Any, *operands: Ids) -> Sequence[Any]:
    if (constants := interpreter.evaluate(equation, operands)) is not None:
        return constants
    axis, n_keys = equation.params["dimension"], equation.params["num_keys"]
    keys = [each(partial(_sort_key, interpreter.graph), x) for x in operands[:n_keys]]
    return _sorted(interpreter, keys, operands, axis, operands[0].shape[axis])[1:]


def _top_k(interpreter: Interpreter, equation: Any, x: Ids) -> Sequence[Any]:
    if (constants := interpreter.evaluate(equation, [x])) is not None:
        return constants
    descending = interpreter.apply("not", each(partial(total_order_rank, interpreter.graph), x))
    axis, count = equation.params["axis"], equation.params["k"]
    return _sorted(interpreter, [descending], [x], axis, count)[::-1]


RULES: Mapping[str, Rule] = {"sort": _sort, "top_k": _top_k}
