"""A recurrent policy: one gated recurrent unit, and a dense layer that ends in tanh.

Cho et al., "Learning Phrase Representations using RNN Encoder-Decoder for Statistical Machine
Translation" (EMNLP 2014). As in Flax's `GRUCell`, the reset gate follows the recurrent product.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.common.settings import Count
from refqd_mpi.policies.network import Network, Params, affine, lecun_uniform, split
from refqd_mpi.policies.policy import NetworkSettings, Policy


@dataclass(frozen=True)
class GRU(Network):
    """Its memory is the hidden state. A kernel's columns are the reset, update and new gates'."""

    kind = "gru"

    inputs: int
    hidden: int
    outputs: int

    @property
    def n_weights(self) -> int:
        return sum(map(math.prod, self._shapes().values()))

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.inputs, self.hidden, self.outputs)

    @property
    def memory_size(self) -> int:
        return self.hidden

    def init(self, rng: np.random.Generator) -> np.ndarray:
        """Return flat weights: LeCun-uniform kernels and zero biases."""
        weights = np.zeros(self.n_weights, np.float32)
        for part in self.unflatten(weights).values():
            if part.ndim == 2:
                part[:] = lecun_uniform(part.shape, rng)
        return weights

    def unflatten(self, weights: Array | np.ndarray) -> Params:
        shapes = self._shapes()
        return dict(zip(shapes, split(weights, shapes.values()), strict=True))

    def step(self, params: Params, memory: Array, observation: Array) -> tuple[Array, Array]:
        seen = jnp.split(affine(observation, params["input"], params["input_bias"]), 3)
        kept = jnp.split(jnp.dot(memory, params["recurrent"]), 3)
        reset, update = (jax.nn.sigmoid(seen[gate] + kept[gate]) for gate in range(2))
        new = jnp.tanh(seen[2] + reset * (kept[2] + params["recurrent_bias"]))
        memory = (1 - update) * new + update * memory
        return memory, jnp.tanh(affine(memory, params["output"], params["output_bias"]))

    def as_tree(self, weights: np.ndarray) -> Params:
        params = self.unflatten(weights)
        thirds = (np.split(params[name], 3, -1) for name in ("input", "input_bias", "recurrent"))
        cell = {}
        for gate, kernel, bias, recurrent in zip("rzn", *thirds, strict=True):
            cell[f"i{gate}"] = {"kernel": kernel, "bias": bias}
            cell[f"h{gate}"] = {"kernel": recurrent}
        cell["hn"]["bias"] = params["recurrent_bias"]
        output = {"kernel": params["output"], "bias": params["output_bias"]}
        return {"params": {"GRUCell_0": cell, "Dense_0": output}}

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            "input": (self.inputs, 3 * self.hidden),
            "input_bias": (3 * self.hidden,),
            "recurrent": (self.hidden, 3 * self.hidden),
            "recurrent_bias": (self.hidden,),  # The new gate's. The others' would only add up.
            "output": (self.hidden, self.outputs),
            "output_bias": (self.outputs,),
        }


class GRUSettings(NetworkSettings):
    """Each genotype is a whole network."""

    default_emitter: ClassVar[str] = "ME"

    hidden_size: Count = 32

    def policy(self, observation_shape: tuple[int, ...], action_size: int) -> Policy:
        return Policy.of(GRU(math.prod(observation_shape), self.hidden_size, action_size))
