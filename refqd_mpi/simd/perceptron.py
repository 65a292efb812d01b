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


def row_length(n_values: int, processor: Processor) -> int:
    """Return the length of a row of `n_values`, once it is padded to whole vectors."""
    return n_values + -n_values % processor.lanes


def write_layer(
    code: Routine, layer: Layer, weights: Callable[[Value], Value], x: Value, y: Value, rows: Value
) -> None:
    """Write code that applies the layer to `rows` rows at the address `x`, with results at `y`.

    `weights` maps a row's number to the address of that row's flat weights.
    """
    processor, lanes = code.processor, code.processor.lanes
    x_length, y_length = (row_length(n, processor) for n in (layer.n_inputs, layer.n_outputs))
    height, width = _tile(y_length // lanes, layer.is_shared, lanes)

    def tile(top: Value, left: Number, n_columns: int) -> None:
        """The sums of `height` rows of `n_columns` outputs stay in registers."""
        columns = range(0, n_columns, lanes)
        owners = [top] if layer.is_shared else [top + row for row in range(height)]
        kernels = [weights(owner) + 4 * layer.offset + left * 4 for owner in owners]

        def weights_of(term: Number) -> list[list[Value]]:
            starts = [kernel + term * (4 * layer.n_outputs) for kernel in kernels]
            vectors = [
                [code.load_floats(at + 4 * c, n_columns - c) for c in columns] for at in starts
            ]
            return vectors * (height // len(vectors))

        sums = [[code.variable(bias) for bias in row] for row in weights_of(layer.n_inputs)]
        with code.loop(layer.n_inputs) as term:
            for row, (row_sums, factors) in enumerate(zip(sums, weights_of(term), strict=True)):
                value = code.load_into_all_lanes(x + ((top + row) * x_length + term) * 4)
                for total, factor in zip(row_sums, factors, strict=True):
                    total.set(code.multiply_add(factor, value, total.get()))
        for row, row_sums in enumerate(sums):
            for column, total in zip(columns, row_sums, strict=True):
                code.store(total.get(), y + ((top + row) * y_length + left + column) * 4)

    n_full, rest = divmod(layer.n_outputs, width * lanes)
    with code.loop(rows, height) as top:
        if n_full:
            with code.loop(layer.n_outputs - rest, width * lanes) as left:
                tile(top, left, width * lanes)
        if rest:
            tile(top, layer.n_outputs - rest, rest)

    in_place = code.scratch(16)
    for slot in (0, 8):
        code.store(y, in_place + slot)
    code.call(_elementwise(layer.activation, processor), in_place, rows * y_length)


def _tile(n_vectors: int, is_shared: bool, lanes: int) -> tuple[int, int]:
    """Return a tile's rows and vectors. Unshared weights are read fastest from end to end."""
    n_sums = 16 if lanes == 16 else 12  # Only AVX-512 is sure to have 32 registers.
    if is_shared or n_vectors <= 2:
        return ROWS_AT_ONCE, min(n_vectors, n_sums // ROWS_AT_ONCE)
    return (2, n_vectors) if n_vectors <= 4 else (1, min(n_vectors, n_sums))


@functools.cache
def _elementwise(function: Callable[[Array], Array], processor: Processor) -> Kernel:
    return compile_function(function, [jax.ShapeDtypeStruct((), jnp.float32)], processor)
