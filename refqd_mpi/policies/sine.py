"""An open-loop controller: each actuator follows a sine wave, whatever the robot observes."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from refqd_mpi.policies.network import Network, Params, clip_actions, split
from refqd_mpi.policies.policy import NetworkSettings, Policy

Frequencies = Literal["fixed", "shared", "separate"]
_FIRST_RANGES = {"amplitude": (0, 1), "phase": (0, 1), "offset": (-0.5, 0.5), "octaves": (-1, 1)}


@dataclass(frozen=True)
class Sine(Network):
    """Its action at step t is amplitude * sin(2 pi (2^octaves t / period + phase)) + offset.

    Its memory is t. Phases are in turns, so that all weights suit the same size of mutation.
    """

    kind = "sine"

    inputs: int
    outputs: int
    period: float
    frequencies: Frequencies
    """Whether the weights hold no `octaves`, one for all outputs, or one for each."""

    @property
    def n_weights(self) -> int:
        return sum(self._sizes().values())

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.inputs, self.outputs)

    @property
    def memory_size(self) -> int:
        return 1

    def init(self, rng: np.random.Generator) -> np.ndarray:
        parts = [rng.uniform(*_FIRST_RANGES[name], size) for name, size in self._sizes().items()]
        return np.concatenate(parts, dtype=np.float32)

    def unflatten(self, weights: Array | np.ndarray) -> Params:
        sizes = self._sizes()
        return dict(zip(sizes, split(weights, zip(sizes.values())), strict=True))

    def step(self, params: Params, memory: Array, observation: Array) -> tuple[Array, Array]:
        turns = memory / self.period
        if "octaves" in params:
            turns = turns * jnp.exp2(params["octaves"])
        wave = jnp.sin(2 * math.pi * (turns + params["phase"]))
        return memory + 1, clip_actions(params["amplitude"] * wave + params["offset"])

    def _sizes(self) -> dict[str, int]:
        sizes = dict.fromkeys(("amplitude", "phase", "offset"), self.outputs)
        if self.frequencies != "fixed":
            sizes["octaves"] = 1 if self.frequencies == "shared" else self.outputs
        return sizes


class SineSettings(NetworkSettings):
    """A genotype is an amplitude, a phase and an offset for each action."""

    default_emitter: ClassVar[str] = "ME"

    period: float = Field(20.0, ge=2, le=1e9)
    """In steps."""
    frequencies: Frequencies = "fixed"

    def policy(self, observation_shape: tuple[int, ...], action_size: int) -> Policy:
        inputs = math.prod(observation_shape)
        return Policy.of(Sine(inputs, action_size, self.period, self.frequencies))
