"""A multilayer perceptron whose weights convert to and from one flat vector."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

Params = dict[str, Any]
Activation = Callable[[Array], Array]


def linear(x: Array) -> Array:
    return x


def affine(x: Array, kernel: Array, bias: Array) -> Array:
    return jnp.dot(x, kernel) + bias


@dataclass(frozen=True)
class MLP:
    """With only an input size it has no weights and is the identity.

    The flat vector holds each layer in turn: its (inputs, outputs) kernel row by row,
    then its bias. Stored genotypes have this layout.
    """

    sizes: tuple[int, ...]
    """The input's size, then each layer's."""
    activation: Activation
    final_activation: Activation

    @property
    def n_weights(self) -> int:
        return sum((inputs + 1) * outputs for _, inputs, outputs in self._layers())

    def init(self, rng: np.random.Generator) -> np.ndarray:
        """Return flat weights: LeCun-uniform kernels and zero biases."""
        weights = np.zeros(self.n_weights, np.float32)
        for layer in self.unflatten(weights).values():
            limit = math.sqrt(3 / len(layer["kernel"]))
            layer["kernel"][:] = rng.uniform(-limit, limit, layer["kernel"].shape)
        return weights

    def apply(self, params: Params, x: Array, dense: Callable[..., Array] = affine) -> Array:
        """Map (..., inputs) to (..., outputs), or as another `dense(x, kernel, bias)` lays out."""
        layers = [params[name] for name, _, _ in self._layers()]
        for layer in layers:
            x = dense(x, layer["kernel"], layer["bias"])
            x = self.final_activation(x) if layer is layers[-1] else self.activation(x)
        return x

    def flatten(self, params: Params, xp: Any = np) -> Any:
        """`xp` is `numpy`, or `jax.numpy` inside a jitted function."""
        layers = [params[name] for name, _, _ in self._layers()]
        parts = [xp.asarray(layer[part]).ravel() for layer in layers for part in ("kernel", "bias")]
        return xp.concatenate([xp.zeros(0, xp.float32), *parts])

    def unflatten(self, weights: Array | np.ndarray) -> Params:
        """The parts of a NumPy vector are views of it."""
        params, start = {}, 0
        for name, inputs, outputs in self._layers():
            middle = start + inputs * outputs
            kernel = weights[start:middle].reshape(inputs, outputs)
            params[name] = {"kernel": kernel, "bias": weights[middle : middle + outputs]}
            start = middle + outputs
        return params

    def _layers(self) -> Iterator[tuple[str, int, int]]:
        for index, (inputs, outputs) in enumerate(itertools.pairwise(self.sizes)):
            yield f"layer{index}", inputs, outputs
