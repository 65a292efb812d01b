"""The `*_uni` tasks: run forwards, described by the share of time each foot is on the floor.

The tasks are those of Nilsson and Cully, "Policy Gradient Assisted MAP-Elites" (GECCO 2021),
on the robots of Freeman et al., "Brax" (NeurIPS 2021 Datasets and Benchmarks).
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from refqd_mpi.tasks.base import Dynamics, Step, TaskSpec
from refqd_mpi.tasks.robots import ROBOTS, Robot, RobotTask


class LocomotionState(NamedTuple):
    """Brax's state, and the counts that the descriptor is made from."""

    physics: Any
    contacts: Array
    """(feet,) flags: whether each foot touches the floor in this state."""
    contact_steps: Array
    """(feet,) counts of the earlier states in which each foot touched the floor."""
    steps: Array


class LocomotionDynamics(Dynamics):
    """Steps a robot, and counts the steps on which each foot touches the floor."""

    def __init__(self, robot: Robot) -> None:
        self._robot = robot

    def reset(self, key: Array) -> tuple[LocomotionState, Array]:
        physics, observation = self._robot.reset(key)
        contacts = self._robot.foot_contacts(physics)
        zeros = jnp.zeros_like(contacts, jnp.int32)
        return LocomotionState(physics, contacts, zeros, jnp.int32(0)), observation

    def step(self, state: LocomotionState, action: Array) -> Step:
        physics, observation, reward, done, _ = self._robot.step(state.physics, action)
        # The descriptor counts the state before each action, so never the last one reached.
        contact_steps, steps = state.contact_steps + state.contacts, state.steps + 1
        state = LocomotionState(physics, self._robot.foot_contacts(physics), contact_steps, steps)
        return Step(state, observation, reward, done, contact_steps / steps)


class Locomotion(RobotTask):
    """A `*_uni` task, with the robot's own reward and observation."""

    @property
    def own_spec(self) -> TaskSpec:
        facts = ROBOTS[self.robot]
        return TaskSpec(
            observation_shape=(facts.observation_size,),
            action_size=facts.action_size,
            descriptor_low=(0.0,) * len(facts.foot_geoms),
            descriptor_high=(1.0,) * len(facts.foot_geoms),
            descriptor_names=self.names_in("feet"),
            qd_offset=self.offset_per_step * self.episode_len,
        )

    def own_dynamics(self, robot: Robot) -> Dynamics:
        return LocomotionDynamics(robot)

    def own_physics(self, state: LocomotionState) -> Any:
        return state.physics
