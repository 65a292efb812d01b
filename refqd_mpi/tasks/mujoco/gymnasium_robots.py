"""What Gymnasium's v5 robots observe and earn, as JAX functions of MuJoCo's data.

The models are read from the installed package, which is not imported. Towers et al., "Gymnasium:
A Standard Interface for Reinforcement Learning Environments" (2024).
"""

import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.tasks.mujoco.data import Data
from refqd_mpi.tasks.objectives import RobotName


@dataclass(frozen=True, kw_only=True)
class Robot:
    """One of Gymnasium's environments with its default arguments."""

    env_id: str
    file: str
    frame_skip: int
    observation_size: int
    action_size: int
    control_limit: float = 1.0
    feet: tuple[str, ...]
    """They are named by geom, since the ant's lower legs have no names."""
    start_noise: float
    has_normal_speeds: bool = False
    """Whether the first qvel is normal with that deviation. Otherwise it is uniform, like qpos."""
    observe: Callable[[Data], list[Array]]
    x: Callable[[Data], Array]
    """The coordinate whose speed is rewarded."""
    speed_weight: float = 1.0
    control_weight: float
    contact_cost: Callable[[Data], Array | float] = lambda data: 0.0
    is_healthy: Callable[[Data], Array]
    healthy_reward: float

    @property
    def path(self) -> Path:
        """The model's file."""
        spec = importlib.util.find_spec("gymnasium")
        assert spec is not None and spec.origin is not None
        return Path(spec.origin).parent / "envs" / "mujoco" / "assets" / self.file

    def start(self, model: Any, key: Array) -> tuple[Array, Array]:
        """Return a first (nq,) qpos, whose quaternion is left unnormalised, and (nv,) qvel."""
        pose_key, speed_key = jax.random.split(key)
        pose = jax.random.uniform(pose_key, (model.nq,), minval=-1)
        if self.has_normal_speeds:
            speeds = jax.random.normal(speed_key, (model.nv,))
        else:
            speeds = jax.random.uniform(speed_key, (model.nv,), minval=-1)
        return np.float32(model.qpos0) + self.start_noise * pose, self.start_noise * speeds

    def forward_reward(self, data: Data) -> Array:
        """Return the reward for the last step's mean speed along x."""
        return self.speed_weight * (self.x(data) - self.x(data.before)) / data.dt

    def control_cost(self, data: Data) -> Array:
        """Return the cost of the last step's controls."""
        return self.control_weight * jnp.sum(data.ctrl**2)

    def reward_without_speed(self, data: Data) -> Array:
        """Return the bonus for being healthy after the last step, less that step's costs."""
        bonus = jnp.where(self.is_healthy(data), self.healthy_reward, 0.0)
        return bonus - self.control_cost(data) - self.contact_cost(data)


def _inside(values: Array, low: float, high: float) -> Array:
    return jnp.all((low < values) & (values < high))


def _with_clipped_speeds(data: Data) -> list[Array]:
    return [data.qpos[1:], jnp.clip(data.qvel, -10, 10)]


def _hopper_is_healthy(data: Data) -> Array:
    is_calm = _inside(data.qpos[2:], -100, 100) & _inside(data.qvel, -100, 100)
    return is_calm & (data.qpos[1] > 0.7) & _inside(data.qpos[2], -0.2, 0.2)


def _clipped_forces(data: Data) -> Array:
    return jnp.clip(data.cfrc_ext[1:], -1, 1)


def _humanoid_observation(data: Data) -> list[Array]:
    of_bodies = [data.cinert[1:], data.cvel[1:]]
    return [data.qpos[2:], data.qvel, *of_bodies, data.qfrc_actuator[6:], data.cfrc_ext[1:]]


ROBOTS: Mapping[RobotName, Robot] = {
    "hopper": Robot(
        env_id="Hopper-v5",
        file="hopper.xml",
        frame_skip=4,
        observation_size=11,
        action_size=3,
        feet=("foot_geom",),
        start_noise=0.005,
        observe=_with_clipped_speeds,
        x=lambda data: data.qpos[0],
        control_weight=0.001,
        is_healthy=_hopper_is_healthy,
        healthy_reward=1.0,
    ),
    "walker2d": Robot(
        env_id="Walker2d-v5",
        file="walker2d_v5.xml",
        frame_skip=4,
        observation_size=17,
        action_size=6,
        feet=("foot_geom", "foot_left_geom"),
        start_noise=0.005,
        observe=_with_clipped_speeds,
        x=lambda data: data.qpos[0],
        control_weight=0.001,
        is_healthy=lambda data: _inside(data.qpos[1], 0.8, 2) & _inside(data.qpos[2], -1, 1),
        healthy_reward=1.0,
    ),
    "halfcheetah": Robot(
        env_id="HalfCheetah-v5",
        file="half_cheetah.xml",
        frame_skip=5,
        observation_size=17,
        action_size=6,
        feet=("bfoot", "ffoot"),
        start_noise=0.1,
        has_normal_speeds=True,
        observe=lambda data: [data.qpos[1:], data.qvel],
        x=lambda data: data.qpos[0],
        control_weight=0.1,
        is_healthy=lambda data: jnp.array(True),
        healthy_reward=0.0,
    ),
    "ant": Robot(
        env_id="Ant-v5",
        file="ant.xml",
        frame_skip=5,
        observation_size=105,
        action_size=8,
        feet=tuple(f"{leg}_ankle_geom" for leg in ("left", "right", "third", "fourth")),
        start_noise=0.1,
        has_normal_speeds=True,
        observe=lambda data: [data.qpos[2:], data.qvel, _clipped_forces(data)],
        x=lambda data: data.body("torso").xpos[0],
        control_weight=0.5,
        contact_cost=lambda data: 5e-4 * jnp.sum(_clipped_forces(data) ** 2),
        is_healthy=lambda data: (data.qpos[2] >= 0.2) & (data.qpos[2] <= 1),
        healthy_reward=1.0,
    ),
    "humanoid": Robot(
        env_id="Humanoid-v5",
        file="humanoid.xml",
        frame_skip=5,
        observation_size=348,
        action_size=17,
        control_limit=0.4,
        feet=("right_foot", "left_foot"),
        start_noise=0.01,
        observe=_humanoid_observation,
        x=lambda data: data.body("torso").subtree_com[0],
        speed_weight=1.25,
        control_weight=0.1,
        contact_cost=lambda data: jnp.minimum(5e-7 * jnp.sum(data.cfrc_ext[1:] ** 2), 10),
        is_healthy=lambda data: _inside(data.qpos[2], 1, 2),
        healthy_reward=5.0,
    ),
}
