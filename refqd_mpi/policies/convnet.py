"""Convolutions over one grey frame, then dense layers.

The default sizes are those of Mnih et al., "Human-level control through deep reinforcement
learning" (Nature 2015).
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.policies.mlp import MLP, flax_tree
from refqd_mpi.policies.network import Activation, LayeredNetwork, Params, convolve

_TRUNCATED_STD = 0.87962566  # Of a standard normal that is cut off at -2 and 2.


class Convolution(NamedTuple):
    """The kernel's size, the output channels and the stride of one layer."""

    height: int
    width: int
    channels: int
    stride: int


@final
@dataclass(frozen=True)
class ConvNet(LayeredNetwork):
    """Its input is a frame's bytes, row by row. Padding is SAME, and activations leaky ReLU."""

    frame_shape: tuple[int, int]
    convolutions: tuple[Convolution, ...]
    dense_sizes: tuple[int, ...]
    final_activation: Activation

    @property
    def widths(self) -> tuple[int, ...]:
        return (*self._map_sizes(), *self.dense_sizes)

    @property
    def products(self) -> int:
        kernels = zip(self.kernel_shapes().values(), self._map_sizes()[1:], strict=False)
        return self.dense.products + sum(math.prod(shape[:-1]) * size for shape, size in kernels)

    def kernel_shapes(self) -> dict[str, tuple[int, ...]]:
        inputs = (1, *(layer.channels for layer in self.convolutions))
        return {
            f"convolution{i}": (layer.height, layer.width, inputs[i], layer.channels)
            for i, layer in enumerate(self.convolutions)
        } | self.dense.kernel_shapes()

    def init(self, rng: np.random.Generator) -> np.ndarray:
        """Return flat weights. The convolutions' kernels are LeCun normal, truncated."""
        parts = []
        for *inputs, outputs in list(self.kernel_shapes().values())[: len(self.convolutions)]:
            kernel = rng.standard_normal(math.prod(inputs) * outputs)
            while (outside := np.abs(kernel) > 2).any():
                kernel[outside] = rng.standard_normal(np.count_nonzero(outside))
            parts += [kernel / (_TRUNCATED_STD * math.sqrt(math.prod(inputs))), np.zeros(outputs)]
        return np.concatenate([*parts, self.dense.init(rng)], dtype=np.float32)

    def apply(self, params: Params, x: Array) -> Array:
        maps = x.reshape(-1, *self.frame_shape, 1).astype(jnp.float32) / 255
        for i, layer in enumerate(self.convolutions):
            sums = convolve(maps, params[f"convolution{i}"], layer.stride, "SAME")
            maps = jax.nn.leaky_relu(sums)
        return self.dense.apply(params, maps.reshape(*x.shape[:-1], -1))

    def as_tree(self, weights: np.ndarray) -> Params:
        return flax_tree(self.unflatten(weights).values())

    def layout(self, prefix: str) -> dict[str, np.ndarray]:
        return {
            "frame_shape": np.array(self.frame_shape, np.int64),
            "convolutions": np.array(self.convolutions, np.int64).reshape(-1, 4),
            **self.dense.layout(prefix),
        }

    def _map_sizes(self) -> list[int]:
        height, width = self.frame_shape
        sizes = [height * width]
        for layer in self.convolutions:
            height, width = -(-height // layer.stride), -(-width // layer.stride)
            sizes.append(height * width * layer.channels)
        return sizes

    @property
    def dense(self) -> MLP:
        """The layers that follow the convolutions."""
        sizes = (self._map_sizes()[-1], *self.dense_sizes)
        return MLP(sizes, jax.nn.leaky_relu, self.final_activation)
