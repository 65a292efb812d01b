"""The `mj_*` tasks: Gymnasium's robots, with the descriptors of their namesakes on Brax."""

from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import model_validator

from refqd_mpi import definitions
from refqd_mpi.tasks.base import JaxTask, TaskSpec
from refqd_mpi.tasks.mujoco import gymnasium_robots
from refqd_mpi.tasks.mujoco.data import Data
from refqd_mpi.tasks.mujoco.gymnasium_robots import ROBOTS
from refqd_mpi.tasks.mujoco.task import MujocoTask
from refqd_mpi.tasks.objectives import StandardRobotTask


class BuiltIn(StandardRobotTask, MujocoTask):
    """A task on one of Gymnasium's robots. Its sizes are known without loading the model."""

    averages_descriptor: ClassVar[bool]

    clip_rewards: bool = False

    @model_validator(mode="after")
    def _clips_one_objective(self) -> Self:
        if self.clip_rewards and self.multi_objective:
            raise ValueError(
                "task.clip_rewards=true would make every control cost 0, so it cannot go with "
                "emitter=MOME or task.multi_objective=true"
            )
        return self

    @property
    @abstractmethod
    def descriptor_bounds(self) -> list[tuple[float, float]]:
        """The (lowest, highest) value of each dimension."""

    @abstractmethod
    def describe(self, data: Data) -> Array:
        """Return the (dimensions,) descriptor of the state in which an action is chosen."""

    @abstractmethod
    def reward(self, data: Data) -> Array:
        """Return a step's reward before any clipping."""

    @property
    def spec(self) -> TaskSpec:
        robot, (low, high) = ROBOTS[self.robot], zip(*self.descriptor_bounds, strict=True)
        spec = TaskSpec(
            observation_shape=(robot.observation_size,),
            action_size=robot.action_size,
            descriptor_low=low,
            descriptor_high=high,
            qd_offset=0.0 if self.clip_rewards else self.offset_per_step * self.episode_len,
            rewards_can_be_negative=not self.clip_rewards,
        )
        return self.with_objectives(spec)

    @property
    def marks(self) -> list[str]:
        options = (name for name in MujocoTask.model_fields if name not in JaxTask.model_fields)
        changed = [f"{name}={x}" for name in options if (x := getattr(self, name)) is not None]
        return changed + ["clipped rewards"] * self.clip_rewards + super().marks

    @property
    def libraries(self) -> tuple[str, ...]:
        return ("gymnasium",)

    def notes(self) -> list[str]:
        if self.robot != "humanoid" or self.solver:
            return []
        return [
            f"{self.name} uses the Newton solver in place of Gymnasium's PGS, which MJX lacks; "
            "task.solver=PGS keeps that, on engine=mujoco"
        ]

    def identity(self) -> list[str]:
        sources = (__file__, gymnasium_robots.__file__, ROBOTS[self.robot].path)
        return [
            *super().identity(),
            f"{type(self).__name__} {self.robot} {self.multi_objective} {self.clip_rewards}",
            *(Path(source).read_text(encoding="utf-8") for source in sources),
        ]

    def control_range(self) -> tuple[np.ndarray, np.ndarray]:
        robot = ROBOTS[self.robot]
        high = np.full(robot.action_size, robot.control_limit)
        return -high, high

    def definition(self) -> definitions.MujocoTask:
        robot = ROBOTS[self.robot]
        return definitions.MujocoTask(
            model=robot.path,
            frame_skip=robot.frame_skip,
            start=robot.start,
            observation=robot.observe,
            reward=self._reward_as_set,
            reference_point=self.spec.reference_point,
            done=lambda data: ~robot.is_healthy(data),
            descriptor=lambda data: self.describe(data.before),
            descriptor_bounds=self.descriptor_bounds,
            average=self.averages_descriptor,
        )

    def _reward_as_set(self, data: Data) -> Any:
        if self.multi_objective:
            robot = ROBOTS[self.robot]
            return [robot.forward_reward(data), -robot.control_cost(data)]
        reward = self.reward(data)
        # Not `maximum`: a reward that is NaN must stay so.
        return jnp.where(reward < 0, 0, reward) if self.clip_rewards else reward


class Locomotion(BuiltIn):
    """A `mj_*_uni` task: Gymnasium's reward, and the share of time each foot is on the floor."""

    averages_descriptor = True

    @property
    def descriptor_bounds(self) -> list[tuple[float, float]]:
        return [(0.0, 1.0)] * len(ROBOTS[self.robot].feet)

    def describe(self, data: Data) -> Array:
        return data.touching(*ROBOTS[self.robot].feet)

    def reward(self, data: Data) -> Array:
        robot = ROBOTS[self.robot]
        return robot.forward_reward(data) + robot.reward_without_speed(data)


class AntOmni(BuiltIn):
    """`mj_ant_omni`: the ant may go anywhere, and is rewarded for surviving with little effort."""

    averages_descriptor = False
    single_objective_reason = "gives no reward for speed"

    @property
    def descriptor_bounds(self) -> list[tuple[float, float]]:
        return [(-30.0, 30.0)] * 2

    def describe(self, data: Data) -> Array:
        return jnp.clip(data.qpos[:2], *self.descriptor_bounds[0])

    def reward(self, data: Data) -> Array:
        return ROBOTS[self.robot].reward_without_speed(data)
