"""Gives one of Brax's robots other gravity, friction and strengths, or another descriptor."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.definitions import Descriptor
from refqd_mpi.tasks.base import Dynamics, Step
from refqd_mpi.tasks.descriptors import Readers


def changed_system(
    system: Any, gravity: Sequence[float] | None, friction_scale: float, strengths: np.ndarray
) -> Any:
    """Return a `System` of motors, changed alike for Brax's own pipelines and for MJX's.

    `strengths` is (actuators,).
    """
    factors = strengths.astype(np.float32)
    changes = {
        "geom_friction": system.geom_friction * friction_scale,
        "pair_friction": system.pair_friction * friction_scale,
        "actuator.gear": system.actuator.gear * factors,
        "actuator_gear": system.actuator_gear * factors[:, None],
    }
    if gravity is not None:
        changes |= dict.fromkeys(("gravity", "opt.gravity"), jnp.array(gravity, jnp.float32))
    return system.tree_replace(changes)


def readers(n_axes: int) -> Readers:
    """Return the ready-made descriptors. Feet and position count as in the tasks that have them."""
    return {
        "feet": lambda state: state.info["contacts_before"],
        "final_position": lambda state: state.info["before"].x.pos[0, :n_axes],
        "height": lambda state: state.pipeline_state.x.pos[0, 2],
        "effort": lambda state: jnp.mean(state.info["action"] ** 2),
        "actuators": lambda state: jnp.abs(state.info["action"]),
    }


class DescribedState(NamedTuple):
    """The task's own state, and what the other descriptor is made from."""

    inner: Any
    contacts: Array
    """(feet,) flags: whether each foot touches the floor in this state."""
    total: Array
    """The (dimensions,) sum of the steps' descriptors, where they are averaged."""
    steps: Array


class Described(Dynamics):
    """A task's dynamics with another descriptor, which sees Brax's `State` after each step."""

    def __init__(
        self,
        inner: Dynamics,
        descriptor: Descriptor,
        physics_of: Callable[[Any], Any],
        foot_contacts: Callable[[Any], Array],
    ) -> None:
        self._inner, self._descriptor = inner, descriptor
        self._physics_of, self._foot_contacts = physics_of, foot_contacts

    def reset(self, key: Array) -> tuple[DescribedState, Array]:
        inner, observation = self._inner.reset(key)
        contacts = self._foot_contacts(self._physics_of(inner))
        total = jnp.zeros(len(self._descriptor.bounds))
        return DescribedState(inner, contacts, total, jnp.int32(0)), observation

    def step(self, state: DescribedState, action: Array) -> Step:
        step, averaged = self._inner.step(state.inner, action), np.array(self._descriptor.averaged)
        contacts = self._foot_contacts(self._physics_of(step.state))
        values = self._describe(state, action, step, contacts)
        total, steps = state.total + jnp.where(averaged, values, 0), state.steps + 1
        return step._replace(
            state=DescribedState(step.state, contacts, total, steps),
            descriptor=jnp.where(averaged, total / steps, values),
        )

    def trace(self, action_size: int, reward_shape: tuple[int, ...]) -> Any:
        """Return a jaxpr of the descriptor alone, since that of a whole step takes seconds."""
        state, observation = jax.eval_shape(self.reset, jax.eval_shape(jax.random.key, 0))
        action, reward = np.zeros(action_size, np.float32), np.zeros(reward_shape, np.float32)
        step = Step(state.inner, observation, reward, np.False_, state.total)  # type: ignore[arg-type]
        return jax.make_jaxpr(lambda *x: self._describe(*x))(state, action, step, state.contacts)

    def _describe(self, before: DescribedState, action: Array, step: Step, contacts: Array) -> Any:
        from brax.envs import State

        info = {"action": action, "contacts": contacts, "contacts_before": before.contacts}
        info["before"] = self._physics_of(before.inner)
        scores = (step.observation, step.reward, step.done)
        return self._descriptor.function(State(self._physics_of(step.state), *scores, info=info))
