"""Dense layers for a few rows of inputs, with a row's *outputs* side by side in the lanes.

So the weights are read in their stored order without a copy, and fewer rows take less time.
Each output adds its terms in order, whichever rows it is computed with.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from refqd_mpi.simd.kernel import Kernel, compile_function
from refqd_mpi.simd.machine import Processor
from refqd_mpi.simd.routine import Number, Routine, Value
from refqd_mpi.simd.rules import NETWORK_RULES

ROWS_AT_ONCE = 4
"""Buffers need room for the rows rounded up to a multiple of this, and valid weights for them."""


class Layer(NamedTuple):
    """A dense layer's sizes and activation, and where its weights lie."""

    n_inputs: int
    n_outputs: int
    activation: Callable[[Array], Array]
    offset: int
    """Where its weight matrix begins in the flat weights. Its bias follows."""
    is_shared: bool
    """Whether all rows have the same weights."""


class Operands(NamedTuple):
    """The addresses for one row's product. The outputs have room for whole vectors."""

    inputs: Value
    matrix: Value
    outputs: Value


def row_length(n_values: int, processor: Processor) -> int:
    """Return the length of a row of `n_values`, once it is padded to whole vectors."""
    return n_values + -n_values % processor.lanes


def write_layer(
    code: Routine, layer: Layer, weights: Callable[[Value], Value], x: Value, y: Value, rows: Value
) -> None:
    """Write code that applies the layer to `rows` rows at the address `x`, with results at `y`.

    `weights` maps a row's number to the address of that row's flat weights.
    """
    processor, shape = code.processor, (layer.n_inputs, layer.n_outputs)
    x_length, y_length = (row_length(n, processor) for n in shape)

    def operands(row: Value) -> Operands:
        matrix = weights(row) + 4 * layer.offset
        return Operands(x + row * (4 * x_length), matrix, y + row * (4 * y_length))

    write_products(code, shape, operands, rows, layer.is_shared, has_bias=True)
    code.call(_elementwise(layer.activation, processor).code, code.table(y, y), rows * y_length)


def write_products(
    code: Routine,
    shape: tuple[int, int],
    operands: Callable[[Value], Operands],
    rows: Value,
    is_shared: bool = False,
    has_bias: bool = False,
    inputs_apart: int = 1,
) -> None:
    """Write code that multiplies each of `rows` rows by its (inputs, outputs) matrix.

    Args:
        operands: maps a row's number to its addresses.
        has_bias: whether the sums begin with one more row of the matrix.
        inputs_apart: the floats from one of a row's inputs to the next.
    """
    (n_inputs, n_outputs), lanes = shape, code.processor.lanes
    height, width = _tile(row_length(n_outputs, code.processor) // lanes, is_shared, lanes)

    def tile(top: Value, left: Number, n_columns: int) -> None:
        """The sums of `height` rows of `n_columns` outputs stay in registers."""
        columns, places = range(0, n_columns, lanes), [operands(top + k) for k in range(height)]
        kernels = [place.matrix + left * 4 for place in (places[:1] if is_shared else places)]

        def weights_of(term: Number, count: int = n_columns) -> list[list[Value]]:
            starts = [kernel + term * (4 * n_outputs) for kernel in kernels]
            vectors = [[code.load_floats(at + 4 * c, count - c) for c in columns] for at in starts]
            return vectors * (height // len(vectors))

        first = weights_of(n_inputs, n_columns if has_bias else 0)
        sums = [[code.variable(value) for value in row] for row in first]
        with code.loop(n_inputs) as term:
            for place, row_sums, factors in zip(places, sums, weights_of(term), strict=True):
                value = code.load_into_all_lanes(place.inputs + term * (4 * inputs_apart))
                for total, factor in zip(row_sums, factors, strict=True):
                    total.set(code.multiply_add(factor, value, total.get()))
        for place, row_sums in zip(places, sums, strict=True):
            for column, total in zip(columns, row_sums, strict=True):
                code.store(total.get(), place.outputs + (left + column) * 4)

    n_full, rest = divmod(n_outputs, width * lanes)
    with code.loop(rows, height) as top:
        if n_full:
            with code.loop(n_outputs - rest, width * lanes) as left:
                tile(top, left, width * lanes)
        if rest:
            tile(top, n_outputs - rest, rest)


def _tile(n_vectors: int, is_shared: bool, lanes: int) -> tuple[int, int]:
    """Return a tile's rows and vectors. Unshared weights are read fastest from end to end."""
    n_sums = 16 if lanes == 16 else 12  # Only AVX-512 is sure to have 32 registers.
    if is_shared or n_vectors <= 2:
        return ROWS_AT_ONCE, min(n_vectors, n_sums // ROWS_AT_ONCE)
    return (2, n_vectors) if n_vectors <= 4 else (1, min(n_vectors, n_sums))


@functools.cache
def _elementwise(function: Callable[[Array], Array], processor: Processor) -> Kernel:
    scalar = jax.ShapeDtypeStruct((), jnp.float32)
    return compile_function(function, [scalar], processor, rules=NETWORK_RULES)
