"""A multilayer perceptron."""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.policies.network import (
    Activation,
    LayeredNetwork,
    Params,
    affine,
    lecun_uniform,
    linear,
)

ActivationName = Literal["tanh", "relu", "leaky_relu", "elu", "gelu", "silu", "sigmoid", "linear"]
ACTIVATIONS: dict[str, Activation] = {
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "leaky_relu": jax.nn.leaky_relu,
    "elu": jax.nn.elu,
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
    "sigmoid": jax.nn.sigmoid,
    "linear": linear,
}
"""By the names that settings and results have for them."""


@final  # Its machine code and its stored form would ignore what a subclass changed.
@dataclass(frozen=True)
class MLP(LayeredNetwork):
    """Dense layers in a row. With only an input size it has no weights, and is the identity."""

    sizes: tuple[int, ...]
    """The input's size, then each layer's."""
    activation: Activation
    final_activation: Activation

    @property
    def widths(self) -> tuple[int, ...]:
        return self.sizes

    def kernel_shapes(self) -> dict[str, tuple[int, ...]]:
        return {f"layer{i}": shape for i, shape in enumerate(itertools.pairwise(self.sizes))}

    def init(self, rng: np.random.Generator) -> np.ndarray:
        """Return flat weights: LeCun-uniform kernels and zero biases."""
        weights = np.zeros(self.n_weights, np.float32)
        for layer in self.unflatten(weights).values():
            layer["kernel"][:] = lecun_uniform(layer["kernel"].shape, rng)
        return weights

    def apply(self, params: Params, x: Array) -> Array:
        layers = [params[name] for name in self.kernel_shapes()]
        for layer in layers:
            x = affine(x, layer["kernel"], layer["bias"])
            x = self.final_activation(x) if layer is layers[-1] else self.activation(x)
        return x

    def as_tree(self, weights: np.ndarray) -> Params:
        return flax_tree(self.unflatten(weights).values())

    def layout(self, prefix: str) -> dict[str, np.ndarray]:
        names = [self.activation.__name__, self.final_activation.__name__]
        return {
            f"{prefix}_sizes": np.array(self.sizes, np.int64),
            f"{prefix}_activations": np.array(names),
        }


def flax_tree(layers: Iterable[Params]) -> Params:
    """Return dense layers and convolutions in a row under the names that Flax would give them."""
    named, counts = {}, Counter[str]()
    for layer in layers:
        kind = "Dense" if layer["kernel"].ndim - layer["bias"].ndim == 1 else "Conv"
        named[f"{kind}_{counts[kind]}"] = layer
        counts[kind] += 1
    return {"params": named}
