"""The interface of all networks, whose weights are stored and varied as one flat vector."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from pydantic import TypeAdapter

from refqd_mpi.tasks.fingerprint import fingerprint
from refqd_mpi.tasks.numerics import fixed_numerics

Params = dict[str, Any]
Activation = Callable[[Array], Array]


def linear(x: Array) -> Array:
    """Return `x` as it is, for a layer that has no activation."""
    return x


def clip_actions(x: Array) -> Array:
    """Clip to [-1, 1]. What is not finite stays so, and still fails its episode."""
    return jnp.where(jnp.isfinite(x), jnp.clip(x, -1, 1), x)


def split(weights: Any, shapes: Iterable[tuple[int, ...]]) -> list[Any]:
    """Cut (..., weights) into these shapes, after any leading axes. NumPy's parts are views."""
    parts, start = [], 0
    for shape in shapes:
        end = start + math.prod(shape)
        parts.append(weights[..., start:end].reshape((*weights.shape[:-1], *shape)))
        start = end
    return parts


def lecun_uniform(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Draw an (inputs, outputs) kernel whose variance is 1 / inputs."""
    limit = math.sqrt(3 / shape[0])
    return rng.uniform(-limit, limit, shape)


def affine(x: Array, kernel: Array, bias: Array) -> Array:
    """Apply an (inputs, outputs) kernel and its bias to (..., inputs)."""
    return jnp.dot(x, kernel) + bias


def convolve(maps: Array, layer: Params, stride: int, padding: str) -> Array:
    """Apply a layer's kernel and bias to (batch, height, width, channels) maps."""
    kernel, strides, axes = layer["kernel"], (stride, stride), ("NHWC", "HWIO", "NHWC")
    sums = lax.conv_general_dilated(maps, kernel, strides, padding, dimension_numbers=axes)
    return sums + layer["bias"]


def orthogonal(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Draw an orthogonal kernel, outputs last: Saxe, McClelland and Ganguli (ICLR 2014)."""
    rows, columns = math.prod(shape[:-1]), shape[-1]
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))
    return (q if rows >= columns else q.T).reshape(shape)


class Network(ABC):
    """A function of flat weights, which may remember something from step to step.

    A new network is a frozen dataclass in this package, with a `NetworkSettings` class that a
    file in `configs/network/` names. Its fields must be such as JSON can hold.
    """

    kind: ClassVar[str]
    """The name under which results store it. It must never change."""
    is_users: ClassVar[bool] = False

    @property
    @abstractmethod
    def n_weights(self) -> int:
        """The length of the flat weights."""

    @property
    @abstractmethod
    def widths(self) -> tuple[int, ...]:
        """The number of values in the input, after any hidden layers, and in the output."""

    @property
    def products(self) -> int:
        """About how many multiplications one input takes."""
        return self.n_weights

    @property
    def memory_size(self) -> int:
        """The floats that it keeps from step to step. They are 0 when an episode begins."""
        return 0

    @abstractmethod
    def init(self, rng: np.random.Generator) -> np.ndarray:
        """Return random (weights,) float32 weights."""

    def unflatten(self, weights: Array | np.ndarray) -> Any:
        """Split (..., weights) into the tree that `step` takes, keeping any leading axes."""
        return weights

    @abstractmethod
    def step(self, params: Any, memory: Array, observation: Array) -> tuple[Array, Array]:
        """Return one individual's next (memory size,) memory and its (outputs,), in pure JAX.

        Continuous actions are the outputs, which must lie in [-1, 1].
        """

    def unclipped(self) -> "Network":
        """Return it without any clipping of its outputs, which would tie discrete actions."""
        return self

    def clipping_note(self) -> str | None:
        """Return a note for a task with continuous actions, if clipping may come as a surprise."""
        return None

    @property
    def gradient_obstacle(self) -> str | None:
        """Why JAX cannot take the gradient of its outputs by its weights, if it cannot."""
        return None

    def as_tree(self, weights: np.ndarray) -> Any:
        """Return (..., weights) as the tree that users see: Flax's, for a network that Flax has."""
        return self.unflatten(weights)

    def identity(self) -> list[str]:
        """Return all that `unflatten` and `step` depend on, as a key for compiled code."""

        def step(weights: Array, memory: Array, observation: Array) -> tuple[Array, Array]:
            return self.step(self.unflatten(weights), memory, observation)

        sizes = (self.n_weights, self.memory_size, self.widths[0])
        with fixed_numerics():
            arguments = (jax.ShapeDtypeStruct((size,), jnp.float32) for size in sizes)
            return [fingerprint(jax.make_jaxpr(step)(*arguments))]

    def layout(self, prefix: str) -> dict[str, np.ndarray]:
        """Return the arrays from which a result's reader rebuilds it."""
        fields = TypeAdapter(type(self)).dump_json(self).decode()
        return {f"{prefix}_kind": np.array(self.kind), f"{prefix}_fields": np.array(fields)}


class Trainable(Network):
    """A network that a learner can apply to whole minibatches, provided that it has no memory."""

    @abstractmethod
    def apply(self, params: Any, x: Array) -> Array:
        """Map (..., inputs) to (..., outputs)."""

    @abstractmethod
    def flatten(self, params: Any, xp: Any = np) -> Any:
        """Return the (weights,) vector. Inside a jitted function, pass `jax.numpy` as `xp`."""


class LayeredNetwork(Trainable):
    """A network of kernels and biases.

    The flat vector holds each layer in turn: its kernel in row-major order, then its bias.
    """

    @abstractmethod
    def kernel_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return each kernel's shape by its layer's name. The last axis is the outputs'."""

    def step(self, params: Params, memory: Array, observation: Array) -> tuple[Array, Array]:
        return memory, self.apply(params, observation)

    @property
    def n_weights(self) -> int:
        return sum(math.prod(shape) + shape[-1] for shape in self.kernel_shapes().values())

    def flatten(self, params: Params, xp: Any = np) -> Any:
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


@dataclass(frozen=True)
class Vector(LayeredNetwork):
    """A genotype that is no network: one layer without inputs, which is all bias."""

    size: int

    @property
    def widths(self) -> tuple[int, ...]:
        return (0, self.size)

    def kernel_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"layer0": self.widths}

    def init(self, rng: np.random.Generator) -> np.ndarray:
        return rng.random(self.size, np.float32)

    def apply(self, params: Params, x: Array) -> Array:
        return affine(x, **params["layer0"])

    def layout(self, prefix: str) -> dict[str, np.ndarray]:
        return {}
