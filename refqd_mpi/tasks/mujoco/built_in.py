"""The `mj_*` tasks: Gymnasium's robots, with the descriptors of their namesakes on Brax."""

import dataclasses
from abc import abstractmethod
from pathlib import Path
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import model_validator

from refqd_mpi import definitions
from refqd_mpi.tasks import objectives
from refqd_mpi.tasks.base import TaskSpec
from refqd_mpi.tasks.descriptors import Readers, ready_made, spec_fields
from refqd_mpi.tasks.mujoco import changes, gymnasium_robots
from refqd_mpi.tasks.mujoco.data import Data
from refqd_mpi.tasks.mujoco.gymnasium_robots import ROBOTS
from refqd_mpi.tasks.mujoco.task import MujocoTask
from refqd_mpi.tasks.objectives import StandardRobotTask


class BuiltIn(StandardRobotTask, MujocoTask):
    """A task on one of Gymnasium's robots. Its sizes are known without loading the model."""

    clip_rewards: bool = False

    @model_validator(mode="after")
    def _clips_one_objective(self) -> Self:
        if self.clip_rewards and self.multi_objective:
            raise ValueError(
                "task.clip_rewards=true would make every control cost 0, so it cannot go with "
                "emitter=MOME or task.multi_objective=true"
            )
        return self

    @abstractmethod
    def own_descriptor(self) -> definitions.Descriptor:
        """Return the descriptor that it has unless `task.descriptor` names another."""

    @abstractmethod
    def reward(self, data: Data) -> Array:
        """Return a step's reward before any clipping."""

    @property
    def model_file(self) -> Path:
        return ROBOTS[self.robot].path

    @property
    def own_spec(self) -> TaskSpec:
        robot = ROBOTS[self.robot]
        return TaskSpec(
            observation_shape=(robot.observation_size,),
            action_size=robot.action_size,
            qd_offset=0.0 if self.clip_rewards else self.offset_per_step * self.episode_len,
            rewards_can_be_negative=not self.clip_rewards,
            **spec_fields(self.own_descriptor()),
        )

    def readers(self) -> Readers:
        """As on Brax, the feet and the position are those from before the action."""
        feet, n_axes = ROBOTS[self.robot].feet, len(self.anatomy().axes)
        return {
            **changes.readers("torso", feet),
            "feet": lambda data: data.before.touching(*feet),
            "final_position": lambda data: data.before.qpos[:n_axes],
        }

    @property
    def marks(self) -> list[str]:
        options = self.options | {"frame_skip": self.frame_skip}
        changed = [f"{name}={value}" for name, value in options.items() if value is not None]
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
        sources = (__file__, gymnasium_robots.__file__, objectives.__file__, self.model_file)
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
        task = definitions.MujocoTask(
            model=robot.path,
            frame_skip=robot.frame_skip,
            start=robot.start,
            observation=robot.observe,
            reward=self._reward_as_set,
            reference_point=self.spec.reference_point,
            done=lambda data: ~robot.is_healthy(data),
        )
        return changes.described(task, self.own_descriptor())

    def _reward_as_set(self, data: Data) -> Any:
        if self.multi_objective:
            robot = ROBOTS[self.robot]
            return [robot.forward_reward(data), -robot.control_cost(data)]
        reward = self.reward(data)
        # Not `maximum`: a reward that is NaN must stay so.
        return jnp.where(reward < 0, 0, reward) if self.clip_rewards else reward


class Locomotion(BuiltIn):
    """A `mj_*_uni` task: Gymnasium's reward, and the share of time each foot is on the floor."""

    def own_descriptor(self) -> definitions.Descriptor:
        return ready_made("feet", self.anatomy(), self.readers())

    def reward(self, data: Data) -> Array:
        robot = ROBOTS[self.robot]
        return robot.forward_reward(data) + robot.reward_without_speed(data)


class AntOmni(BuiltIn):
    """`mj_ant_omni`: the ant may go anywhere, and is rewarded for surviving with little effort."""

    single_objective_reason = "gives no reward for speed"

    def own_descriptor(self) -> definitions.Descriptor:
        place = ready_made("final_position", self.anatomy(), self.readers())
        return dataclasses.replace(
            place, function=lambda data: jnp.clip(place.function(data), *place.bounds[0])
        )

    def reward(self, data: Data) -> Array:
        return ROBOTS[self.robot].reward_without_speed(data)
