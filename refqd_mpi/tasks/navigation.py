"""Tasks described by where the robot ends up: in the open, before a trap, or in a maze.

They follow Flageat, Lim et al., "Benchmarking Quality-Diversity Algorithms on Neuroevolution
for Reinforcement Learning" (2022), and Chalumeau, Boige et al., "Neuroevolution is a
Competitive Alternative to Reinforcement Learning for Skill Discovery" (ICLR 2023).
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.tasks.base import Dynamics, Step, TaskSpec
from refqd_mpi.tasks.robots import ROBOTS, Robot, RobotStep, RobotTask
from refqd_mpi.tasks.walls import Wall

_NO_SPEED = "gives no reward for speed"


def position(physics: Any) -> Array:
    """Return the torso's (x, y)."""
    return physics.x.pos[0, :2]


def _trap(back: float) -> tuple[Wall, ...]:
    """Return three walls that open towards the start."""
    return (Wall(back, 0, "y", 5), Wall(back - 2.5, 3, "x", 6), Wall(back - 2.5, -3, "x", 6))


class Navigation(RobotTask):
    """A task whose descriptor is the torso's position, between `low` and `high`.

    By default it has no walls, and the robot's own reward and observation.
    """

    low: ClassVar[tuple[float, float]]
    high: ClassVar[tuple[float, float]]
    added_observations: ClassVar[int] = 0

    @property
    def own_spec(self) -> TaskSpec:
        facts, offset = ROBOTS[self.robot], self.offset_per_step * self.episode_len
        shape = (facts.observation_size + self.added_observations,)
        names = self.names_in("final_position")
        return TaskSpec(
            shape, facts.action_size, self.low, self.high, offset, descriptor_names=names
        )

    def own_dynamics(self, robot: Robot) -> Dynamics:
        return NavigationDynamics(self, robot)

    def reward(self, step: RobotStep) -> Array:
        """Return the task's reward for one step of the robot."""
        return step.reward

    def observe(self, robot: Robot, physics: Any, observation: Array) -> Array:
        """Return the task's observation, given the robot's own."""
        return observation


class NavigationDynamics(Dynamics):
    """Steps a robot. The descriptor is its position before the step, clipped to the bounds."""

    def __init__(self, task: Navigation, robot: Robot) -> None:
        self._task, self._robot = task, robot

    def reset(self, key: Array) -> tuple[Any, Array]:
        physics, observation = self._robot.reset(key)
        return physics, self._task.observe(self._robot, physics, observation)

    def step(self, state: Any, action: Array) -> Step:
        task, step = self._task, self._robot.step(state, action)
        observation = task.observe(self._robot, step.physics, step.observation)
        before = jnp.clip(position(state), jnp.array(task.low), jnp.array(task.high))
        return Step(step.physics, observation, task.reward(step), step.done, before)


class SeesPosition(Navigation):
    """The observation begins with the position, scaled so that the bounds are -1 and 1."""

    added_observations = 2

    def observe(self, robot: Robot, physics: Any, observation: Array) -> Array:
        middle, reach = np.add(self.high, self.low) / 2, np.subtract(self.high, self.low) / 2
        return jnp.concatenate([(position(physics) - middle) / reach, observation])


class AntOmni(Navigation):
    """`ant_omni`: the ant may go anywhere, and is rewarded for surviving with little effort."""

    low, high = (-30, -30), (30, 30)
    single_objective_reason = _NO_SPEED

    def reward(self, step: RobotStep) -> Array:
        return step.terms["reward_survive"] + step.terms["reward_ctrl"]


class HumanoidOmni(Navigation):
    """`humanoid_omni`: the humanoid may go anywhere, and gets no reward for its speed."""

    low, high = (-30, -30), (30, 30)
    brax_options: ClassVar[Mapping[str, Any]] = {"forward_reward_weight": 0.0}
    single_objective_reason = _NO_SPEED


class AntNoTrap(Navigation):
    """`antnotrap`: the ant runs forwards in the open."""

    low, high = (0, -8), (70, 8)


class AntTrap(SeesPosition):
    """`anttrap`: the ant runs forwards, and a trap of three walls lies in its way."""

    low, high = (0, -8), (30, 8)
    walls = _trap(back=12)


class HumanoidTrap(Navigation):
    """`humanoidtrap`: the humanoid observes its eleven links' contacts, but not its position."""

    low, high = (0, -8), (30, 8)
    walls = _trap(back=9)
    brax_options: ClassVar[Mapping[str, Any]] = {"ctrl_cost_weight": 0.01}
    added_observations = 2 * 11 * 3

    def observe(self, robot: Robot, physics: Any, observation: Array) -> Array:
        return jnp.concatenate(
            [observation, jnp.clip(robot.contact_impulses(physics), -1, 1).ravel()]
        )


class AntMaze(SeesPosition):
    """`antmaze`: the reward is minus the ant's distance from a goal behind walls."""

    low, high = (-5, -5), (40, 40)
    walls = (
        *(Wall(17.5, y, "x", 46) for y in (-5, 40)),
        *(Wall(x, 17.5, "y", 44) for x in (-5, 40)),
        Wall(20, 7.5, "y", 24),
        Wall(15, 7.5, "x", 9),
        Wall(10, 30, "y", 19.5),
    )
    brax_options: ClassVar[Mapping[str, Any]] = {"healthy_z_range": (0.2, 5.0)}
    goal: ClassVar[tuple[float, float]] = (35, 0)
    single_objective_reason = _NO_SPEED

    def reward(self, step: RobotStep) -> Array:
        return -jnp.linalg.norm(position(step.physics) - jnp.array(self.goal))
