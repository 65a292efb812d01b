"""Networks as users would define them."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import refqd_mpi


class Normed(nn.Module):
    """Its layers' names are not in the order of their use, and nothing bounds its outputs."""

    action_size: int

    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.LayerNorm()(nn.Dense(4, name="stem")(x)))
        return nn.Dense(self.action_size, name="head")(nn.Dropout(0.5, deterministic=True)(x))


class Deep(nn.Module):
    """ReLU layers of one shape, of which Dense_10 sorts before Dense_2."""

    action_size: int

    @nn.compact
    def __call__(self, x):
        for _ in range(11):
            x = nn.relu(nn.Dense(3, kernel_init=near_identity, bias_init=nn.initializers.ones)(x))
        return nn.tanh(nn.Dense(self.action_size, kernel_init=near_identity)(x) / 10)


def near_identity(key, shape, dtype):
    return jnp.eye(*shape, dtype=dtype) + jax.random.uniform(key, shape, dtype, -0.2, 0.2)


class LSTM(nn.Module):
    hidden: int
    action_size: int

    def setup(self):
        self.cell = nn.LSTMCell(
            self.hidden,
            carry_init=nn.initializers.ones,
            kernel_init=nn.initializers.normal(1),
            recurrent_kernel_init=nn.initializers.normal(1),
        )
        self.output = nn.Dense(self.action_size, kernel_init=nn.initializers.normal(1))

    def __call__(self, carry, x):
        carry, x = self.cell(carry, x)
        return carry, nn.tanh(self.output(x))

    def initialize_carry(self, key, input_shape):
        return self.cell.initialize_carry(key, input_shape)


class GRU(nn.Module):
    hidden: int
    action_size: int

    @nn.compact
    def __call__(self, carry, x):
        carry, x = nn.GRUCell(self.hidden, recurrent_kernel_init=near_identity)(carry, x)
        return carry, nn.tanh(nn.Dense(self.action_size, kernel_init=near_identity)(x))


class NnxCell(nnx.Module):
    def __init__(self, observation_size, action_size, rngs):
        self.layers = nnx.List(
            [nnx.Linear(size, action_size, rngs=rngs) for size in (observation_size, action_size)]
        )

    def __call__(self, carry, x):
        carry = jnp.tanh(self.layers[0](x) + self.layers[1](carry))
        return carry, carry


def init(key, observation_size, action_size):
    kernel = jax.random.uniform(key, (observation_size, action_size), minval=-1)
    return [(kernel, jnp.zeros(action_size)), (), {"start": jnp.ones(())}]


def first_memory(params):
    """It holds what float32 cannot."""
    counts = {"odd": -(2**30) - 1, "large": jnp.uint32(2**32 - 3), "flag": True, "turn": 1j}
    return {"sum": params[2]["start"], "key": jax.random.key(7), "least": jnp.inf, **counts}


def apply(params, memory, x):
    (kernel, bias), (key, mine) = params[0], jax.random.split(memory["key"])
    counts = memory["odd"] % 3 + (memory["large"] % 5).astype(int) + memory["flag"]
    drive = memory["sum"] + counts + memory["turn"].real + jax.random.uniform(mine)
    memory = {
        "sum": memory["sum"] + x.sum(),
        "key": key,
        "least": jnp.minimum(memory["least"], x.min()),
        "odd": memory["odd"] + 1,
        "large": memory["large"] + 1,
        "flag": ~memory["flag"],
        "turn": memory["turn"] * 1j,
    }
    return memory, jnp.sin(x @ kernel + bias + drive + memory["least"])


class Wave(NamedTuple):
    amplitude: jax.Array
    phase: jax.Array


def wave(period: float = 8.0):
    """It is open-loop, and counts the steps in an integer."""
    return refqd_mpi.Network(
        init=lambda key, action_size: Wave(*jax.random.uniform(key, (2, action_size))),
        apply=lambda p, t, _: (t + 1, p.amplitude * jnp.sin(2 * jnp.pi * (t / period + p.phase))),
        memory=0,
    )


def gru(hidden: int = 3):
    return refqd_mpi.Network(lambda action_size: GRU(hidden, action_size), memory=np.zeros(hidden))


def lstm(hidden: int = 2):
    return refqd_mpi.Network(lambda action_size: LSTM(hidden, action_size))


normed = refqd_mpi.Network(Normed)
deep = refqd_mpi.Network(Deep)
nnx_cell = refqd_mpi.Network(NnxCell, memory=lambda action_size: jnp.full(action_size, 0.5))
plain = refqd_mpi.Network(init=init, apply=apply, memory=first_memory)
