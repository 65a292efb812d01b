"""What all networks share: their weights convert to and from one flat vector."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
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


class Layers(ABC):
    """The flat vector holds each layer in turn: its kernel in row-major order, then its bias.

    Stored genotypes have this layout.
    """

    @property
    @abstractmethod
    def widths(self) -> tuple[int, ...]:
        """The number of values in the input, then after each layer."""

    @abstractmethod
    def kernel_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return each layer's by its name. The last axis is the outputs'."""

    @abstractmethod
    def init(self, rng: np.random.Generator) -> np.ndarray:
        """Return random flat weights."""

    @abstractmethod
    def apply(self, params: Params, x: Array, dense: Callable[..., Array] = affine) -> Array:
        """Map (..., inputs) to (..., outputs), or as another `dense(x, kernel, bias)` lays out."""

    @abstractmethod
    def layout(self, prefix: str) -> dict[str, np.ndarray]:
        """Return what it takes to read stored weights."""

    @property
    def n_weights(self) -> int:
        return sum(math.prod(shape) + shape[-1] for shape in self.kernel_shapes().values())

    def flatten(self, params: Params, xp: Any = np) -> Any:
        """`xp` is `numpy`, or `jax.numpy` inside a jitted function."""
        layers = [params[name] for name in self.kernel_shapes()]
        parts = [xp.asarray(layer[part]).ravel() for layer in layers for part in ("kernel", "bias")]
        return xp.concatenate([xp.zeros(0, xp.float32), *parts])

    def unflatten(self, weights: Array | np.ndarray) -> Params:
        """Split (..., weights), keeping any leading axes. Parts of a NumPy vector are views."""
        params, start = {}, 0
        for name, shape in self.kernel_shapes().items():
            middle = start + math.prod(shape)
            kernel = weights[..., start:middle].reshape(*weights.shape[:-1], *shape)
            start = middle + shape[-1]
            params[name] = {"kernel": kernel, "bias": weights[..., middle:start]}
        return params
