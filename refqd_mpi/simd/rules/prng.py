"""JAX's default random numbers, with the same bits as JAX draws."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.random import threefry_prng_impl as threefry

from refqd_mpi.simd.graph import Ids
from refqd_mpi.simd.interpreter import Interpreter, Rule
from refqd_mpi.simd.scalars import U32
from refqd_mpi.simd.unsupported import Unsupported

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA


def _threefry(interpreter: Interpreter, _: Any, *operands: Ids) -> list[Ids]:
    """Threefry-2x32 with 20 rounds (Salmon et al., "Parallel random numbers", SC 2011)."""
    apply = interpreter.apply

    def word(value: int) -> int:
        return interpreter.graph.constant(value, U32)

    key0, key1, left, right = operands
    schedule = (key0, key1, apply("xor", apply("xor", key0, key1), word(_KEY_PARITY)))
    for block in range(6):
        left = apply("add", left, schedule[block % 3])
        right = apply("add", right, apply("add", schedule[(block + 1) % 3], word(block)))
        for bits in _ROTATIONS[block % 2] if block < 5 else ():
            left = apply("add", left, right)
            high, low = apply("shl", right, word(bits)), apply("lshr", right, word(32 - bits))
            right = apply("xor", left, apply("or", high, low))
    return [left, right]


def _per_key(
    interpreter: Interpreter, axes: int, function: Callable[..., Any], *operands: Ids
) -> Ids:
    """Trace one of threefry's functions of a single key over `axes` leading axes."""
    for _ in range(axes):
        function = jax.vmap(function)
    return interpreter.call(function, *operands)[0]


def _wrap(interpreter: Interpreter, equation: Any, words: Ids) -> Ids:
    if equation.params["impl"].name != threefry.name:
        raise Unsupported("random keys other than threefry2x32")
    return interpreter.wrap_keys(words)


def _seed(interpreter: Interpreter, equation: Any, seeds: Ids) -> Ids:
    return _wrap(interpreter, equation, _per_key(interpreter, seeds.ndim, threefry.seed, seeds))


def _split(interpreter: Interpreter, equation: Any, keys: Ids) -> Ids:
    def split(key: jax.Array) -> Any:
        return threefry.split(key, equation.params["shape"])

    words = interpreter.unwrap_keys(keys)
    return interpreter.wrap_keys(_per_key(interpreter, keys.ndim, split, words))


def _fold_in(interpreter: Interpreter, _: Any, keys: Ids, data: Ids) -> Ids:
    keys, data = np.broadcast_arrays(keys, data)
    words = interpreter.unwrap_keys(keys)
    return interpreter.wrap_keys(_per_key(interpreter, keys.ndim, threefry.fold_in, words, data))


def _bits(interpreter: Interpreter, equation: Any, keys: Ids) -> Ids | list[Ids]:
    params = equation.params
    if params.get("num_streams", 1) != 1:
        raise Unsupported("random bits drawn in several streams")

    def draw(key: jax.Array) -> Any:
        return threefry.random_bits(key, params["bit_width"], params["shape"])

    bits = _per_key(interpreter, keys.ndim, draw, interpreter.unwrap_keys(keys))
    return [bits] if equation.primitive.multiple_results else bits  # It is, from JAX 0.12.


RULES: Mapping[str, Rule] = {
    "threefry2x32": _threefry,
    "random_wrap": _wrap,
    "random_unwrap": lambda interpreter, _, keys: interpreter.unwrap_keys(keys),
    "random_clone": lambda _interpreter, _equation, keys: keys,
    "random_seed": _seed,
    "random_split": _split,
    "random_fold_in": _fold_in,
    "random_bits": _bits,
}
