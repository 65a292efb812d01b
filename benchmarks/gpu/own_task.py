"""A task of a user's own, with a loop, a table and functions that only libdevice has."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import refqd_mpi

_HEIGHTS = np.sin(np.arange(20_000.0, dtype=np.float32) / 300)


def reset(key: Array) -> tuple[Array, Array]:
    position = jax.random.uniform(key, (2,), minval=-0.1, maxval=0.1)
    return position, position


def step(position: Array, action: Array) -> tuple[Any, ...]:
    position = position + 0.1 * jnp.tan(action) * abs(action) ** 0.3
    position = jax.lax.while_loop(lambda x: abs(x).max() > 1, lambda x: x / 2, position)
    height = jnp.asarray(_HEIGHTS)[jnp.int32(9_999 * (position[0] + 1))]
    return position, position, 1 + height, False, position


hiker = refqd_mpi.JaxTask(
    reset=reset, step=step, action_size=2, episode_len=100, descriptor_bounds=[(-1, 1)] * 2
)
