"""Tells from the speeds of a robot's parts whether its simulation has blown up.

A fitness cannot tell, since it may be large by design. Positions need no test of their own, as
they only get far at a great speed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

_FASTEST = 1e4
"""In metres or radians a second."""


class Speedometer(NamedTuple):
    """Reads the speeds of a robot's parts from its task's state."""

    parts: list[str]
    read: Callable[[Any], Array]
    """Gives (..., parts) speeds, for one state or for a batch. They may be NaN."""
    limit: float
    """Any speed beyond it means that the simulation has blown up."""
    cure: str


def of_links(env: Any, physics_of: Callable[[Any], Any]) -> Speedometer:
    """Return one for a Brax environment. Its joints can tear, so it reads the links."""

    def read(state: Any) -> Array:
        motion = physics_of(state).xd
        return jnp.maximum(jnp.abs(motion.vel), jnp.abs(motion.ang)).max(axis=-1)

    cure = (
        "lower the model's timestep and raise n_frames, lower its gears or Brax's stiffnesses, or "
        "use backend='generalized'"
    )
    names = [_called("link", name, number) for number, name in enumerate(env.sys.link_names)]
    return Speedometer(names, read, _limit(env.sys.mj_model), cure)


def of_joints(model: Any) -> Speedometer:
    """Return one for a MuJoCo task on this `MjModel`, with a part for each degree of freedom."""

    def read(state: Any) -> Array:
        has_failed = jnp.isnan(state.qpos).any(axis=-1, keepdims=True)
        return jnp.where(has_failed, jnp.nan, jnp.abs(state.simulation.qvel))

    cure = (
        f"try task.timestep={model.opt.timestep / 4:g} or task.integrator=implicitfast, or give "
        "the joints more armature or damping, or the actuators lower gears or gains"
    )
    names = [_called("joint", model.joint(joint).name, joint) for joint in model.dof_jntid]
    return Speedometer(names, read, _limit(model), cure)


def _called(kind: str, name: str, number: int) -> str:
    return f"the {kind} {name!r}" if name else f"{kind} number {number}"


def _limit(model: Any) -> float:
    """It grows with bodies that are larger than a metre, or measured in millimetres."""
    return _FASTEST * max(1.0, 0.0 if model is None else float(model.stat.meansize))
