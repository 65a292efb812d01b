"""Reading and writing at indices.

Constant indices only permute node ids. An index that depends on the data is compared
with every value it can take, and the matching case is selected. But where the array is constant
and the cases are many, the kernel reads it from memory.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from jax import lax

from refqd_mpi.simd.graph import Graph, Ids, each
from refqd_mpi.simd.interpreter import Interpreter, Rule
from refqd_mpi.simd.rules.elementwise import ScalarRule, clamp, maximum, minimum, operation
from refqd_mpi.simd.scalars import BOOL, I32, U32
from refqd_mpi.simd.table import Table
from refqd_mpi.simd.unsupported import Unsupported

MAX_CASES = 1024
_MOST_TO_COMPARE = 16
"""Reading a vector from scattered places costs about as much as selecting among so many."""
_CLIP, _DROP = lax.GatherScatterMode.CLIP, lax.GatherScatterMode.FILL_OR_DROP


def _signed(graph: Graph, index: int) -> int:
    """An unsigned index of 2**31 or more lies past the end, not before the start."""
    if graph.dtype(index) == U32:
        index = minimum(graph, index, graph.constant(2**31 - 1, U32))
    return graph.convert(index, I32)


def _cases(
    interpreter: Interpreter, indices: Ids, last_starts: Sequence[int], clip: bool
) -> Iterator[tuple[np.ndarray, Ids]]:
    """Yield values that (..., n) `indices` may take, with the (...) condition that they do.

    `last_starts` is the highest index in range on each of the n axes.
    """
    graph = interpreter.graph
    always = np.full(indices.shape[:-1], graph.constant(1, BOOL))
    indices = each(partial(_signed, graph), indices)
    if clip:
        limits = interpreter.constants(np.array(last_starts, I32))
        indices = each(partial(clamp, graph), graph.constant(0, I32), indices, limits)
    if (known := interpreter.known(indices, I32)) is not None:
        yield known, always
        return
    if math.prod(last + 1 for last in last_starts) > MAX_CASES:
        raise Unsupported(f"an index that can take more than {MAX_CASES:,} values")
    for start in itertools.product(*(range(last + 1) for last in last_starts)):
        matches = always
        for axis, value in enumerate(start):
            equal = interpreter.apply("eq", indices[..., axis], graph.constant(value, I32))
            matches = interpreter.apply("and", matches, equal)
        yield np.broadcast_to(np.array(start, I32), indices.shape), matches


def _windows(
    interpreter: Interpreter, shape: Sequence[int], sizes: Sequence[int], starts: Sequence[Ids]
) -> Iterator[tuple[tuple[slice, ...], Ids]]:
    """Yield each place where a dynamic slice may lie, with the condition that it does."""
    # An axis that the window fills has one place whatever its index says.
    last_starts = [length - size for length, size in zip(shape, sizes, strict=True)]
    for start, matches in _cases(interpreter, np.array(starts, np.int64), last_starts, clip=True):
        yield tuple(map(slice, start, start + sizes)), matches


def _table_if_cheaper(
    interpreter: Interpreter, equation: Any, x: Ids | Table, indices: Ids, axes: Sequence[int]
) -> Ids | Table:
    """Return the array that is read, as a table if it can and should be one.

    The (..., n) `indices` are for its n `axes`.
    """
    if isinstance(x, Table):
        return x
    sizes = equation.params["slice_sizes"]
    n_cases = math.prod(x.shape[axis] - sizes[axis] + 1 for axis in axes)
    if n_cases <= _MOST_TO_COMPARE or interpreter.known(indices, np.int64) is not None:
        return x
    values = interpreter.known(x, equation.invars[0].aval.dtype)
    return x if values is None else Table(values)


def _look_up(
    graph: Graph, table: Table, starts: Ids, sizes: Sequence[int], fill: int | None = None
) -> Ids:
    """Return the (..., *sizes) windows at (..., axes) starts, clipped unless there is a `fill`."""
    windows = np.empty((*starts.shape[:-1], *sizes), np.int64)
    limits = [graph.constant(last, I32) for last in np.subtract(table.values.shape, sizes)]
    for index in np.ndindex(starts.shape[:-1]):
        wanted = [_signed(graph, start) for start in starts[index].tolist()]
        clipped = list(map(partial(clamp, graph, graph.constant(0, I32)), wanted, limits))
        windows[index] = table.window(graph, clipped, sizes)
        if fill is not None:
            unmoved = map(partial(graph.apply, "eq"), wanted, clipped)
            fits = reduce(partial(graph.apply, "and"), unmoved)
            windows[index] = each(graph.select, fits, windows[index], fill)
    return windows


def _dynamic_slice(interpreter: Interpreter, equation: Any, x: Ids | Table, *starts: Ids) -> Ids:
    sizes, corner = equation.params["slice_sizes"], np.array(starts, np.int64)
    x = _table_if_cheaper(interpreter, equation, x, corner, range(len(starts)))
    if isinstance(x, Table):
        return _look_up(interpreter.graph, x, corner, sizes)
    result = x[tuple(map(slice, sizes))]
    for window, matches in _windows(interpreter, x.shape, sizes, starts):
        result = interpreter.select(matches, x[window], result)
    return result


def _dynamic_update(interpreter: Interpreter, _: Any, x: Ids, update: Ids, *starts: Ids) -> Ids:
    result = x.copy()
    for window, matches in _windows(interpreter, x.shape, update.shape, starts):
        result[window] = interpreter.select(matches, update, result[window])
    return result


def _positions(
    interpreter: Interpreter, equation: Any, indices: Ids, sizes: Sequence[int], clip: bool
) -> Iterator[tuple[np.ndarray, Ids]]:
    """Yield each case of a gather or scatter whose windows have these `sizes`.

    A case is the flat position in the operand of every element that is read or written, and the
    condition for it, in the same shape. A window that does not fit has the position -1 throughout.
    """
    window_axes, dropped, indexed, batched, batched_by = equation.params["dimension_numbers"]
    shape = equation.invars[0].aval.shape
    last_corner = np.subtract(shape, sizes)
    strides = np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], int)
    kept = [axis for axis in range(len(shape)) if axis not in (*dropped, *batched)]
    window = np.tensordot(strides[kept], np.indices([sizes[axis] for axis in kept]), 1)
    others = [axis for axis in range(window.ndim + indices.ndim - 1) if axis not in window_axes]
    for start, matches in _cases(interpreter, indices, last_corner[list(indexed)].tolist(), clip):
        corners = np.zeros((*matches.shape, len(shape)), int)
        corners[..., list(indexed)] = start
        for axis, by in zip(batched, batched_by, strict=True):
            corners[..., axis] = np.indices(matches.shape)[by]
        fits = ((corners >= 0) & (corners <= last_corner)).all(axis=-1)
        first, fits, matches = (
            np.expand_dims(x, window_axes) for x in (corners @ strides, fits, matches)
        )
        positions = np.where(fits, first + np.expand_dims(window, others), -1)
        yield positions, np.broadcast_to(matches, positions.shape)


def _gather_from_table(
    interpreter: Interpreter, equation: Any, table: Table, indices: Ids, fill: int | None
) -> Ids:
    window_axes, dropped, indexed, batched, batched_by = equation.params["dimension_numbers"]
    graph, sizes, batch = interpreter.graph, equation.params["slice_sizes"], indices.shape[:-1]
    starts = np.full((*batch, len(sizes)), graph.constant(0, I32))
    starts[..., list(indexed)] = indices
    for axis, by in zip(batched, batched_by, strict=True):
        starts[..., axis] = interpreter.constants(np.indices(batch, I32)[by])
    kept = [size for axis, size in enumerate(sizes) if axis not in (*dropped, *batched)]
    windows = _look_up(graph, table, starts, sizes, fill).reshape((*batch, *kept))
    return np.moveaxis(windows, range(len(batch), windows.ndim), window_axes)


def _gather(interpreter: Interpreter, equation: Any, x: Ids | Table, indices: Ids) -> Ids:
    params, aval = equation.params, equation.outvars[0].aval
    fills = params["mode"] == _DROP
    fill = interpreter.graph.constant(params["fill_value"], aval.dtype) if fills else -1
    indexed = params["dimension_numbers"].start_index_map
    x = _table_if_cheaper(interpreter, equation, x, indices, indexed)
    if isinstance(x, Table):
        return _gather_from_table(interpreter, equation, x, indices, fill if fills else None)
    elements, result = np.append(x, fill), np.full(aval.shape, fill) if fills else None
    for at, matches in _positions(interpreter, equation, indices, params["slice_sizes"], not fills):
        case = elements[at]
        result = interpreter.select(matches, case, case if result is None else result)
    assert result is not None
    return result


def _scatter(combine: ScalarRule) -> Rule:
    def rule(interpreter: Interpreter, equation: Any, x: Ids, indices: Ids, updates: Ids) -> Ids:
        if equation.primitive.name == "scatter" and _has_own_update(equation):
            raise Unsupported(".at[].apply")
        graph, numbers = interpreter.graph, equation.params["dimension_numbers"]
        single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        window = iter(updates.shape[axis] for axis in numbers.update_window_dims)
        sizes = [1 if axis in single else next(window) for axis in range(x.ndim)]
        clip = equation.params["mode"] == _CLIP
        cases = list(_positions(interpreter, equation, indices, sizes, clip))
        result = x.ravel().tolist()
        for element in np.ndindex(updates.shape):  # In order: of two writes, the later stays.
            for targets, matches in cases:
                if (target := targets[element]) >= 0:
                    old = result[target]
                    written = combine(graph, old, int(updates[element]))
                    result[target] = int(interpreter.select(matches[element], written, old))
        return np.array(result, np.int64).reshape(x.shape)

    return rule


def _has_own_update(equation: Any) -> bool:
    update = equation.params["update_jaxpr"]
    return update is not None and list(update.outvars) != [update.invars[1]]


RULES: Mapping[str, Rule] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "gather": _gather,
    "scatter": _scatter(lambda _graph, _old, new: new),
    "scatter-add": _scatter(operation("add")),
    "scatter-sub": _scatter(operation("sub")),
    "scatter-mul": _scatter(operation("mul")),
    "scatter-max": _scatter(maximum),
    "scatter-min": _scatter(minimum),
}
