"""The Flax module that `benchmarks.policies` times, defined as a user would."""

import flax.linen as nn
from jax import Array

import refqd_mpi


class LayerNormMLP(nn.Module):
    action_size: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(2):
            x = nn.tanh(nn.LayerNorm()(nn.Dense(64)(x)))
        return nn.tanh(nn.Dense(self.action_size)(x))


network = refqd_mpi.Network(LayerNormMLP)
