"""A task that compiles at once, and that can be made to misbehave."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import jax
import jax.numpy as jnp

from refqd_mpi.tasks.base import JaxTask, Step, TaskSpec


class Toy(JaxTask):
    """A point that moves in a plane, sees (x, y, time), and falls off where |x| > 0.3."""

    poison: Literal["none", "reward", "observation", "descriptor", "state"] = "none"
    poisoned_above: float = 0.2
    """Where y is higher, the chosen value is not finite."""
    clips: bool = False
    """Whether rewards are clipped at 0."""
    bessel: bool = False
    """Uses a primitive that simd lacks."""
    multi_objective: bool = False
    """Adds a second objective, which wants the second action high."""

    @property
    def spec(self):
        spec = TaskSpec(
            (3,), 2, (-0.5, -1.0), (0.5, 1.0), 10.0, rewards_can_be_negative=not self.clips
        )
        if not self.multi_objective:
            return spec
        point = (-1.5 * self.episode_len, -1.1 * self.episode_len)
        return replace(spec, n_objectives=2, reference_point=point, objective_names=("calm", "up"))

    def identity(self):
        return [
            Path(__file__).read_text(),
            repr((self.poison, self.poisoned_above, self.bessel, self.clips)),
        ]

    def dynamics(self):
        return self

    def reset(self, key):
        point = jax.random.uniform(key, (2,), minval=-0.05, maxval=0.05)
        return (point, jnp.float32(0), jnp.float32(0)), jnp.append(point, 0.0)

    def step(self, state, action):
        point, time = state[0] + 0.1 * (jnp.i0(action) if self.bessel else action), state[1] + 0.25

        reward = 1 - jnp.square(action - 0.1).sum()

        def value(name, clean, bad):
            poisoned = (self.poison == name) & (point[1] > self.poisoned_above)
            return jnp.where(poisoned, bad, clean)

        reward = value("reward", jnp.maximum(reward, 0) if self.clips else reward, jnp.inf)
        return Step(
            state=(point, time, value("state", jnp.float32(0), jnp.nan)),
            observation=value("observation", jnp.append(point, time), jnp.nan),
            reward=jnp.stack([reward, action[1]]) if self.multi_objective else reward,
            done=jnp.abs(point[0]) > 0.3,
            descriptor=value("descriptor", point, jnp.nan),
        )
