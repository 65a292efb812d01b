"""Gives a MuJoCo model other gravity, friction and strengths, and its task another descriptor."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from refqd_mpi import definitions
from refqd_mpi.common.errors import Refusal
from refqd_mpi.tasks.actuators import Actuator, names_of
from refqd_mpi.tasks.descriptors import Readers

_FORCE_PARAMETERS = {"NONE": [], "FIXED": [0], "AFFINE": [0, 1, 2], "MUSCLE": [2, 3]}
"""For each type of gain or bias, the parameters in proportion to which it grows."""


def actuators_of(model: Any) -> list[Actuator]:
    """Return a model's actuators, each with its joint if it drives one directly."""
    import mujoco

    direct = (int(mujoco.mjtTrn.mjTRN_JOINT), int(mujoco.mjtTrn.mjTRN_JOINTINPARENT))
    targets = zip(model.actuator_trntype, model.actuator_trnid[:, 0], strict=True)
    return [
        Actuator(model.actuator(n).name, model.joint(target).name if kind in direct else "")
        for n, (kind, target) in enumerate(targets)
    ]


def change_model(
    model: Any, gravity: Sequence[float] | None, friction_scale: float, strengths: np.ndarray
) -> None:
    """Change a model in place. `strengths` is (actuators,)."""
    if gravity is not None:
        model.opt.gravity[:] = gravity
    for coefficients in (model.geom_friction, model.pair_friction, model.flex_friction):
        coefficients *= friction_scale
    for number in np.flatnonzero(strengths != 1).tolist():
        _scale_force(model, number, strengths[number])


def _scale_force(model: Any, number: int, factor: float) -> None:
    """Not by its gear, which would also move the position that a servo aims at."""
    import mujoco

    gain = mujoco.mjtGain(model.actuator_gaintype[number]).name.partition("_")[2]
    bias = mujoco.mjtBias(model.actuator_biastype[number]).name.partition("_")[2]
    if model.actuator_plugin[number] >= 0 or not {gain, bias} <= _FORCE_PARAMETERS.keys():
        raise Refusal(
            f"task.strength cannot scale the actuator {names_of(actuators_of(model))[number]}: it "
            "knows motors, servos, cylinders, dampers, adhesion and muscles. Change a copy of "
            "the model instead"
        )
    model.actuator_gainprm[number, _FORCE_PARAMETERS[gain]] *= factor
    model.actuator_biasprm[number, _FORCE_PARAMETERS[bias]] *= factor
    model.actuator_forcerange[number] *= factor


def readers(body: str | None, feet: Sequence[str]) -> Readers:
    """Return the ready-made descriptors, which follow that body or else the main one."""
    return {
        "feet": lambda data: data.touching(*feet),
        "final_position": lambda data: data.displacement(body)[:2],
        "height": lambda data: data.body(body).xpos[2],
        "effort": lambda data: jnp.mean(data.action**2),
        "actuators": lambda data: jnp.abs(data.action),
    }


def described(
    task: definitions.MujocoTask, descriptor: definitions.Descriptor
) -> definitions.MujocoTask:
    """Return the definition with that descriptor in place of its own."""
    return dataclasses.replace(
        task,
        descriptor=descriptor.function,
        descriptor_bounds=descriptor.bounds,
        descriptor_names=descriptor.names,
        average=descriptor.average,
    )
