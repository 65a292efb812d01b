"""The GA's agent: one recurrent layer, on observations that it standardises as it goes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi import simd
from refqd_mpi.common.noise import bits
from refqd_mpi.common.spaces import Space
from refqd_mpi.policies.agent import Agent, Move
from refqd_mpi.policies.network import LayeredNetwork, Params, affine


@dataclass(frozen=True)
class Recurrent(LayeredNetwork):
    """A tanh layer that also reads its own last values, and a linear output."""

    inputs: int
    hidden: int
    outputs: int

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.inputs, self.hidden, self.outputs)

    def kernel_shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            "input": (self.inputs, self.hidden),
            "recurrent": (self.hidden, self.hidden),
            "output": (self.hidden, self.outputs),
        }

    def init(self, rng: np.random.Generator) -> np.ndarray:
        return np.zeros(self.n_weights, np.float32)

    def apply(self, params: Params, x: Array, dense: Callable[..., Array] = affine) -> Array:
        """Map (..., hidden + inputs) to (..., hidden + outputs), by `dense(x, kernel, bias)`."""

        def layer(name: str, values: Array) -> Array:
            return dense(values, params[name]["kernel"], params[name]["bias"])

        hidden, inputs = x[..., : self.hidden], x[..., self.hidden :]
        hidden = jnp.tanh(layer("input", inputs) + layer("recurrent", hidden))
        return jnp.concatenate([hidden, layer("output", hidden)], axis=-1)

    def layout(self, prefix: str) -> dict[str, np.ndarray]:
        return {"recurrent_sizes": np.array(self.widths, np.int64)}


def standardise(statistics: Array, x: Array) -> tuple[Array, Array]:
    """Update (batch, 1 + 2 * size) counts, means and variances with `x`, then apply them to it.

    Welford's method, but on the variance and not the sum of squares: late in a long lineage
    that sum would stop growing in float32 while the count went on.
    """
    count, mean, variance = jnp.split(statistics, [1, 1 + x.shape[1]], axis=1)
    count, deviation = count + 1, x - mean
    mean += deviation / count
    variance += (deviation * (x - mean) - variance) / count
    scaled = (x - mean) / jnp.where(variance == 0, 1, jnp.sqrt(variance))
    return jnp.concatenate([count, mean, variance], axis=1), scaled


def _with_choices(space: Space, outputs: Array, noise: Array) -> Array:
    """Return (batch, size) outputs from which `space` decodes an independent sample of each choice.

    With Gumbel noise the highest output is a sample of their softmax, and with logistic noise one
    is positive with the probability of its sigmoid. The (batch,) `noise` seeds both.
    """
    drawn = jax.vmap(lambda seed: bits(seed, (space.size,)))((noise * 2**24).astype(jnp.uint32))
    uniform = ((drawn >> 9).astype(jnp.float32) + 0.5) * 2.0**-23  # Never 0 or 1.
    logistic, gumbel = jnp.log(uniform / (1 - uniform)), -jnp.log(-jnp.log(uniform))
    noisy = outputs + jnp.where(space.is_in("MultiBinary"), logistic, gumbel)
    return jnp.where(space.is_in("Box"), jnp.tanh(outputs), noisy)


@dataclass(frozen=True)
class RecurrentAgent(Agent):
    """Its memory is the hidden state, then the statistics of `standardise`.

    Attributes:
        action_size: how many of the first outputs it acts with.
        in_lanes: whether to use the SIMD engine's layers.
        action_space: that of an action with several parts.
    """

    network: Recurrent
    action_size: int
    discrete: bool
    in_lanes: bool = False
    action_space: Space | None = None

    @property
    def memory_size(self) -> int:
        return self.network.hidden + 1 + 2 * self.network.inputs

    @property
    def episodic_size(self) -> int:
        return self.network.hidden

    @property
    def samples(self) -> bool:
        return not self.action_space.is_continuous if self.action_space else self.discrete

    def unpack(self, trunk: Any, heads: Any) -> Params:
        unflatten = self.network.unflatten
        return jax.vmap(unflatten, out_axes=-1)(heads) if self.in_lanes else unflatten(heads)

    def think(self, params: Params, memory: Array, observations: Array) -> tuple[Array, Array]:
        """Return the new memory, and the (batch, outputs) outputs."""
        size = self.network.hidden
        statistics, scaled = standardise(memory[:, size:], observations.astype(jnp.float32))
        both = self.network.apply(params, jnp.hstack([memory[:, :size], scaled]), self._dense)
        return jnp.hstack([both[:, :size], statistics]), both[:, size:]

    def act(self, params: Params, memory: Array, observations: Array, noise: Array) -> Move:
        memory, outputs = self.think(params, memory, observations)
        outputs = outputs[:, : self.action_size]
        finite = jnp.isfinite(outputs).all(axis=1) & jnp.isfinite(memory).all(axis=1)
        if self.action_space and self.samples:
            return Move(memory, _with_choices(self.action_space, outputs, noise), finite)
        if not self.discrete:
            return Move(memory, jnp.tanh(outputs), finite)
        thresholds = jnp.cumsum(jax.nn.softmax(outputs), axis=1)[:, :-1]
        return Move(memory, (thresholds <= noise[:, None]).sum(axis=1), finite)

    def _dense(self, x: Array, kernel: Array, bias: Array) -> Array:
        if self.in_lanes:
            return simd.dense(x.T, kernel, bias).T
        return (affine if bias.ndim == 1 else jax.vmap(affine))(x, kernel, bias)
