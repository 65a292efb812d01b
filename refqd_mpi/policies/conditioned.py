"""A Q-network that is told a preference, and has one value for each action and objective."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.common import noise
from refqd_mpi.common.spaces import Space
from refqd_mpi.common.trees import Arrays
from refqd_mpi.policies.agent import Agent, Move
from refqd_mpi.policies.network import LayeredNetwork, Params, affine, convolve, orthogonal

_CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
"""Channels, size and stride, from Mnih et al. (Nature 2015)."""
SMALLEST_IMAGE = 36


@dataclass(frozen=True)
class ConditionedQ(LayeredNetwork):
    """The observation's and the preference's embeddings are multiplied, and dense blocks follow.

    Attributes:
        image: whether observations are bytes of shape (height, width) or (height, width, channels).
        sizes: the embeddings' width, then each block's.
        levels: if not 0, each observed value is one-hot over the whole numbers below this.
    """

    observation_shape: tuple[int, ...]
    image: bool
    n_actions: int
    n_objectives: int
    sizes: tuple[int, ...]
    layer_norm: bool = True
    drop_rate: float = 0.0
    levels: int = 0

    @property
    def widths(self) -> tuple[int, ...]:
        inputs = math.prod(self.observation_shape) + self.n_objectives
        return (inputs, *self.sizes, self.n_actions * self.n_objectives)

    def kernel_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        maps = (*self.observation_shape, 1)[:3] if self.image else self.observation_shape
        for i, (channels, size, stride) in enumerate(_CONVOLUTIONS if self.image else ()):
            shapes[f"convolution{i}"] = (size, size, maps[2], channels)
            maps = (*((side - size) // stride + 1 for side in maps[:2]), channels)
        shapes["observation"] = (math.prod(maps) * (self.levels or 1), self.sizes[0])
        shapes["preference"] = (self.n_objectives, self.sizes[0])
        for i, shape in enumerate(itertools.pairwise(self.sizes)):
            shapes[f"block{i}"] = shape
            if self.layer_norm:
                shapes[f"norm{i}"] = (1, shape[1])
        return shapes | {"output": (self.sizes[-1], self.widths[-1])}

    def init(self, rng: np.random.Generator) -> np.ndarray:
        weights = np.zeros(self.n_weights, np.float32)
        for name, layer in self.unflatten(weights).items():
            kernel = layer["kernel"]
            kernel[:] = 1 if name.startswith("norm") else orthogonal(kernel.shape, rng)
        return weights

    def embed(self, params: Params, observations: Array) -> Array:
        """Map flat (batch, size) observations to (batch, width)."""
        x = observations.astype(jnp.float32)
        if self.image:
            x = x.reshape(len(x), *self.observation_shape[:2], -1) / 255
            for i, (_, _, stride) in enumerate(_CONVOLUTIONS):
                x = jax.nn.relu(convolve(x, params[f"convolution{i}"], stride, "VALID"))
        if self.levels:  # A model's prediction lies between two levels, and gets some of each.
            offsets = x.clip(0, self.levels - 1)[..., None] - jnp.arange(self.levels)
            x = jax.nn.relu(1 - jnp.abs(offsets))
        return jax.nn.relu(affine(x.reshape(len(x), -1), **params["observation"]))

    def values(
        self, params: Params, embedded: Array, preferences: Array, seed: Array | None = None
    ) -> Array:
        """Return (..., actions, objectives), broadcast from both inputs. A `seed` drops units."""
        x = embedded * jax.nn.relu(affine(preferences, **params["preference"]))
        leading, x = x.shape[:-1], x.reshape(-1, x.shape[-1])
        for i in range(len(self.sizes) - 1):
            x = affine(x, **params[f"block{i}"])
            if seed is not None and self.drop_rate:
                kept = noise.bits(noise.fold(seed, i), x.shape) >= np.uint32(self.drop_rate * 2**32)
                x = jnp.where(kept, x * (1 / (1 - self.drop_rate)), 0)
            if self.layer_norm:
                x -= x.mean(axis=1, keepdims=True)
                x *= jax.lax.rsqrt(jnp.square(x).mean(axis=1, keepdims=True) + 1e-5)
                x = x * params[f"norm{i}"]["kernel"] + params[f"norm{i}"]["bias"]
            x = jax.nn.relu(x)
        return affine(x, **params["output"]).reshape(*leading, self.n_actions, self.n_objectives)

    def apply(self, params: Params, x: Array) -> Array:
        """Map (batch, observation size + objectives) to (batch, actions * objectives)."""
        observations, preferences = jnp.split(x, [x.shape[1] - self.n_objectives], axis=1)
        values = self.values(params, self.embed(params, observations), preferences)
        return values.reshape(len(x), -1)

    def layout(self, prefix: str) -> dict[str, np.ndarray]:
        return {
            "q_sizes": np.array(self.sizes, np.int64),
            "q_objectives": np.array(self.n_objectives),
            "q_image": np.array(self.image),
            "q_layer_norm": np.array(self.layer_norm),
            "q_levels": np.array(self.levels),
        }


def utility(values: Array, preferences: Array) -> Array:
    """Return the sums of (..., objectives) values, weighted by the preferences."""
    return (values * preferences).sum(axis=-1)


@dataclass(frozen=True)
class PreferenceAgent(Agent):
    """Its head is a preference. Its trunk is `n_nets` flat networks, then the support's rows.

    With `use_gpi` it takes the best action of any of the support's policies, by the first network.
    Otherwise it goes by the preference's own policy, and the networks' lowest values.

    Where an action has several parts, the networks' actions are its space's `combinations`.
    """

    network: ConditionedQ
    n_nets: int
    use_gpi: bool
    action_space: Space | None = None

    @staticmethod
    def of(arrays: Arrays) -> "PreferenceAgent":
        """Rebuild the agent from its `layout` and its task's."""
        space = Space.stored(arrays, "action_space")
        network = ConditionedQ(
            tuple(arrays["observation_shape"].tolist()),
            bool(arrays["q_image"]),
            space.n_combinations if space else int(arrays["action_size"]),
            int(arrays["q_objectives"]),
            tuple(arrays["q_sizes"].tolist()),
            bool(arrays["q_layer_norm"]),
            levels=int(arrays["q_levels"]),
        )
        return PreferenceAgent(network, int(arrays["q_nets"]), bool(arrays["q_uses_gpi"]), space)

    def layout(self) -> dict[str, np.ndarray]:
        """Return the arrays from which a result's reader rebuilds it."""
        agent = {"q_nets": np.array(self.n_nets), "q_uses_gpi": np.array(self.use_gpi)}
        return self.network.layout("q") | agent

    def trunk(self, nets: list[Params], support: np.ndarray) -> np.ndarray:
        """Return the flat trunk of these networks and this (weights, objectives) support."""
        return np.concatenate([*map(self.network.flatten, nets), padded_support(support).ravel()])

    def unpack(self, trunk: Any, heads: Any) -> Any:
        size = self.network.n_weights
        nets = [
            self.network.unflatten(trunk[i * size : (i + 1) * size]) for i in range(self.n_nets)
        ]
        support = trunk[self.n_nets * size :].reshape(-1, self.network.n_objectives)
        return nets[:1] if self.use_gpi else nets, support, heads

    def act(self, params: Any, memory: Array, observations: Array, noise: Array) -> Move:
        nets, support, preferences = params
        utilities = self.utilities(nets, support, preferences, observations)
        actions = utilities.argmax(axis=1)
        if self.action_space:
            actions = jnp.asarray(self.action_space.combinations)[actions]
        return Move(memory, actions, jnp.isfinite(utilities).all(axis=1))

    def as_played(self, numbers: Any) -> np.ndarray:
        """Turn (n,) numbers of the networks' actions into the actions that `act` gives."""
        return self.action_space.combinations[numbers] if self.action_space else np.array(numbers)

    def as_numbers(self, played: np.ndarray) -> np.ndarray:
        """Undo `as_played`."""
        if not self.action_space:
            return played
        matches = (played[:, None] == self.action_space.combinations).all(axis=2)
        return matches.argmax(axis=1).astype(np.int32)

    def utilities(
        self,
        nets: list[Params],
        support: Array,
        preferences: Array,
        observations: Array,
        seed: Array | None = None,
    ) -> Array:
        """Return (batch, actions), for one preference or one for each observation."""
        q, wanted = self.network, preferences.reshape(-1, 1, self.network.n_objectives)
        if self.use_gpi:
            values = q.values(nets[0], q.embed(nets[0], observations)[:, None], support, seed)
            return utility(values, wanted[:, None]).max(axis=1)
        seeds = [None if seed is None else noise.fold(seed, i) for i in range(len(nets))]
        pairs = zip(nets, seeds, strict=True)
        each = [q.values(net, q.embed(net, observations), wanted[:, 0], key) for net, key in pairs]
        return utility(jnp.stack(each).min(axis=0), wanted)


def padded_support(support: np.ndarray) -> np.ndarray:
    """Repeat the rows up to a power of two. That changes no maximum, and spares compilations."""
    length = max(8, 1 << (len(support) - 1).bit_length())
    return np.resize(support, (length, support.shape[1])).astype(np.float32)
