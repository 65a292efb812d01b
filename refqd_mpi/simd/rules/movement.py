"""Primitives that only rearrange elements. They permute node ids and cost nothing at run time."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from refqd_mpi.simd.graph import Ids
from refqd_mpi.simd.interpreter import Interpreter, Rule


def _by_jax(_: Interpreter, equation: Any, *operands: Ids) -> Any:
    """Let JAX move the ids. It compiles each new shape, so the common cases use NumPy."""
    moved = equation.primitive.bind(*(x.astype(np.int32) for x in operands), **equation.params)
    if equation.primitive.multiple_results:
        return [np.asarray(ids, np.int64) for ids in moved]
    return np.asarray(moved, np.int64)


def _slice(_: Interpreter, equation: Any, x: Ids) -> Ids:
    params = equation.params
    strides = params["strides"] or [1] * x.ndim
    return x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]


def _broadcast(_: Interpreter, equation: Any, x: Ids) -> Ids:
    shape = equation.outvars[0].aval.shape
    sizes = dict(zip(equation.params["broadcast_dimensions"], x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _reshape(_: Interpreter, equation: Any, x: Ids) -> Ids:
    if equation.params.get("dimensions") and equation.primitive.name == "reshape":
        x = x.transpose(equation.params["dimensions"])
    return x.reshape(equation.outvars[0].aval.shape)


def _identity(_: Interpreter, equation: Any, *operands: Ids) -> Any:
    return operands if equation.primitive.multiple_results else operands[0]


RULES: Mapping[str, Rule] = {
    "slice": _slice,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": _reshape,
    "transpose": lambda _, equation, x: x.transpose(equation.params["permutation"]),
    "concatenate": lambda _, equation, *xs: np.concatenate(xs, equation.params["dimension"]),
    **dict.fromkeys(("pad", "rev", "split", "stack", "tile", "unstack"), _by_jax),
    **dict.fromkeys(("copy", "device_put", "optimization_barrier", "stop_gradient"), _identity),
}
