"""A MuJoCo task's reset and step, over either kind of physics."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.tasks import speeds
from refqd_mpi.tasks.base import Step
from refqd_mpi.tasks.mujoco.model import control_range
from refqd_mpi.tasks.mujoco.physics import MakePhysics, Reading, Reads, Simulation
from refqd_mpi.tasks.mujoco.rules import Rules, Values

_KNOWN_HERE = ("qpos", "qvel", "time", "action", "ctrl")


class MujocoState(NamedTuple):
    """The state of one episode."""

    simulation: Simulation
    kept: list[Array]
    """The values that the next step reads through `data.before`."""
    total: Array
    """The (dimensions,) sum of the steps' descriptors, where they are averaged."""
    steps: Array

    @property
    def qpos(self) -> Array:
        """The (nq,) pose, which is all that a picture needs."""
        return self.simulation.qpos


class MujocoDynamics:
    """Maps actions to controls, steps the physics, and applies the rules to what it reports."""

    def __init__(self, rules: Rules, make_physics: MakePhysics) -> None:
        reads = Reads(_of_physics(rules.at_reset), _of_physics(rules.after_step))
        self.rules, self.physics = rules, make_physics(rules.model, rules.frame_skip, reads)
        low, high = control_range(rules.model)
        self._centre, self._reach = np.float32((high + low) / 2), np.float32((high - low) / 2)
        self._fastest = speeds.of_joints(rules.model).limit
        self.reset, self.step = jax.jit(self._reset), jax.jit(self._step)  # To trace them once.

    def _reset(self, key: Array) -> tuple[MujocoState, Array]:
        rules, steps, idle = self.rules, jnp.int32(0), self.rules.blank("ctrl")
        simulation, values = self.physics.reset(*rules.start(key))
        now = dict(zip(self.physics.reads.at_reset, values, strict=True))
        now |= self._known(simulation, steps, idle, idle)
        total = jnp.zeros(len(rules.averaged))
        return MujocoState(simulation, self._keep(now), total, steps), rules.observe(now, now)

    def _step(self, state: MujocoState, action: Array) -> Step:
        rules, steps, total = self.rules, state.steps + 1, state.total
        ctrl = self._centre + self._reach * action
        simulation, values = self.physics.step(state.simulation, ctrl)
        now = dict(zip(self.physics.reads.after_step, values, strict=True))
        now |= self._known(simulation, steps, action, ctrl)
        before = dict(zip(rules.kept, state.kept, strict=True))
        reward, done, descriptor = rules.judge(now, before)
        # Far below mjMAXVAL, an exploding robot would already earn more than any gait.
        reward = jnp.where(jnp.all(jnp.abs(simulation.qvel) <= self._fastest), reward, jnp.nan)
        if rules.averaged.any():
            total += jnp.where(rules.averaged, descriptor, 0)
            descriptor = jnp.where(rules.averaged, total / steps, descriptor)
        state = MujocoState(simulation, self._keep(now), total, steps)
        observation, extras = rules.observe(now, before), rules.measure(now, before)
        return Step(state, observation, reward, done, descriptor, extras)

    def _known(self, simulation: Simulation, steps: Array, action: Array, ctrl: Array) -> Values:
        """The time is counted, since a sum of float32 timesteps would drift away from C's."""
        values = (simulation.qpos, simulation.qvel, steps * np.float32(self.rules.dt), action, ctrl)
        return dict(zip(_KNOWN_HERE, values, strict=True))

    def _keep(self, now: Values) -> list[Array]:
        return [now[reading] for reading in self.rules.kept]


def _of_physics(readings: Sequence[Reading]) -> tuple[Reading, ...]:
    return tuple(reading for reading in readings if reading not in _KNOWN_HERE)
