"""A multilayer perceptron whose weights convert to and from one flat vector."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from flax import linen
from jax import Array

Params = dict[str, Any]
Activation = Callable[[Array], Array]


def linear(x: Array) -> Array:
    return x


class _Layers(linen.Module):
    widths: tuple[int, ...]
    activation: Activation
    final_activation: Activation

    @linen.compact
    def __call__(self, x: Array) -> Array:
        kernel_init = linen.initializers.lecun_uniform()
        for index, width in enumerate(self.widths):
            x = linen.Dense(width, kernel_init=kernel_init, name=f"layer{index}")(x)
            x = self.final_activation(x) if index == len(self.widths) - 1 else self.activation(x)
        return x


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
        return sum((inputs + 1) * outputs for _, inputs, outputs in self._shapes())

    def init(self, key: Array) -> Params:
        variables = self._module().init(key, jnp.zeros(self.sizes[0]))
        return dict(variables.get("params", {}))

    def apply(self, params: Params, x: Array) -> Array:
        """Map (..., inputs) to (..., outputs)."""
        return jnp.asarray(self._module().apply({"params": params}, x))

    def flatten(self, params: Params) -> Array:
        layers = [params[name] for name, _, _ in self._shapes()]
        parts = [layer[part].ravel() for layer in layers for part in ("kernel", "bias")]
        return jnp.concatenate([jnp.zeros(0), *parts])

    def unflatten(self, weights: Array) -> Params:
        params, start = {}, 0
        for name, inputs, outputs in self._shapes():
            middle = start + inputs * outputs
            kernel = weights[start:middle].reshape(inputs, outputs)
            params[name] = {"kernel": kernel, "bias": weights[middle : middle + outputs]}
            start = middle + outputs
        return params

    def _shapes(self) -> Iterator[tuple[str, int, int]]:
        for index, (inputs, outputs) in enumerate(itertools.pairwise(self.sizes)):
            yield f"layer{index}", inputs, outputs

    def _module(self) -> _Layers:
        return _Layers(self.sizes[1:], self.activation, self.final_activation)
