"""A tree of arrays of any type as one float32 vector, from which it comes back exactly."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from refqd_mpi.policies.network import split


def pack(leaves: list[Array]) -> Array:
    """Return the (floats,) vector of these leaves."""
    return jnp.concatenate([jnp.zeros(0, jnp.float32), *(_to_floats(x).ravel() for x in leaves)])


def unpack(floats: Array, like: list[Any]) -> list[Array]:
    """Undo `pack`, for leaves with the shapes and types of `like`."""
    parts = split(floats, (jax.eval_shape(_to_floats, leaf).shape for leaf in like))
    return [_from_floats(part, leaf.dtype) for part, leaf in zip(parts, like, strict=True)]


def _to_floats(x: Array) -> Array:
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return jnp.stack([x.real, x.imag])
    if x.dtype in (jnp.int32, jnp.uint32):  # In halves, since a float32 has only 24 bits.
        x = jnp.stack([x >> 16, x & 0xFFFF])
    return x.astype(jnp.float32)


def _from_floats(floats: Array, dtype: Any) -> Array:
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(_from_floats(floats, jnp.uint32), dtype=dtype)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return jax.lax.complex(*floats)
    if dtype in (jnp.int32, jnp.uint32):
        high, low = floats.astype(jnp.int32).astype(dtype)
        return high << 16 | low
    return floats.astype(dtype)
