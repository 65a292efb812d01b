"""DCRL's variants of the tasks: the time left is observed, and no reward is negative.

Faldor, Chalumeau, Flageat and Cully, "Synergizing Quality-Diversity with Descriptor-Conditioned
Reinforcement Learning" (ACM TELO 2025).
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from refqd_mpi.tasks.base import Dynamics, Step, TaskSpec
from refqd_mpi.tasks.locomotion import Locomotion
from refqd_mpi.tasks.navigation import AntOmni, AntTrap, HumanoidOmni, SeesPosition, position
from refqd_mpi.tasks.robots import Robot, RobotStep, RobotTask

VARIANTS = {
    **{f"{name}_uni": f"dcrl_{name}_uni" for name in ("hopper", "walker2d", "halfcheetah", "ant")},
    **{name: f"dcrl_{name}" for name in ("humanoid_uni", "ant_omni", "humanoid_omni")},
    "anttrap": "dcrl_anttrap_omni",
}
"""The variants' names, by the name of the plain task that each is nearest to."""
_ANT_SHIFT = 3.03


class _Timed(Dynamics):
    def __init__(self, inner: Dynamics, length: int) -> None:
        self._inner, self._length = inner, length

    def reset(self, key: Array) -> tuple[Any, Array]:
        state, observation = self._inner.reset(key)
        return (state, jnp.int32(self._length)), jnp.append(observation, 1.0)

    def step(self, state: Any, action: Array) -> Step:
        step, left = self._inner.step(state[0], action), state[1] - 1
        return step._replace(
            state=(step.state, left),
            observation=jnp.append(step.observation, left / self._length),
            # Not `maximum`: a reward that is NaN must stay so.
            reward=jnp.where(step.reward < 0, 0, step.reward),
        )


class _Variant(RobotTask):
    """A mixin that makes DCRL's variant of the task that follows it among a class's bases."""

    single_objective_reason = "clips its rewards at 0"

    random_starts: bool = True

    @property
    def own_spec(self) -> TaskSpec:
        spec = super().own_spec  # type: ignore[safe-super]
        shape = (spec.observation_size + 1,)
        return dataclasses.replace(spec, observation_shape=shape, rewards_can_be_negative=False)

    def own_dynamics(self, robot: Robot) -> Dynamics:
        return _Timed(super().own_dynamics(robot), self.episode_len)  # type: ignore[safe-super]

    def identity(self) -> list[str]:
        return [*super().identity(), str(self.episode_len)]

    def own_physics(self, state: Any) -> Any:
        return super().own_physics(state[0])


class DcrlLocomotion(_Variant, Locomotion):
    """DCRL's variant of a `*_uni` task."""


class DcrlAntOmni(_Variant, SeesPosition, AntOmni):
    """DCRL's `ant_omni`, which observes its position and gets a constant extra reward."""

    def reward(self, step: RobotStep) -> Array:
        return super().reward(step) + _ANT_SHIFT


class DcrlAntTrapOmni(DcrlAntOmni):
    """DCRL's `ant_omni`, with the walls of `anttrap`."""

    walls = AntTrap.walls


class DcrlHumanoidOmni(_Variant, HumanoidOmni):
    """DCRL's `humanoid_omni`, which has narrower bounds and observes its position unscaled."""

    low, high = (-10, -10), (10, 10)
    added_observations = 2

    def observe(self, robot: Robot, physics: Any, observation: Array) -> Array:
        return jnp.concatenate([position(physics), observation])
