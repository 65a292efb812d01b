"""A multilayer perceptron."""

import itertools
import math
from dataclasses import dataclass
from typing import final

import numpy as np
from jax import Array

from refqd_mpi.policies.network import Activation, LayeredNetwork, Params, affine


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
            limit = math.sqrt(3 / len(layer["kernel"]))
            layer["kernel"][:] = rng.uniform(-limit, limit, layer["kernel"].shape)
        return weights

    def apply(self, params: Params, x: Array) -> Array:
        layers = [params[name] for name in self.kernel_shapes()]
        for layer in layers:
            x = affine(x, layer["kernel"], layer["bias"])
            x = self.final_activation(x) if layer is layers[-1] else self.activation(x)
        return x

    def layout(self, prefix: str) -> dict[str, np.ndarray]:
        names = [self.activation.__name__, self.final_activation.__name__]
        return {
            f"{prefix}_sizes": np.array(self.sizes, np.int64),
            f"{prefix}_activations": np.array(names),
        }
