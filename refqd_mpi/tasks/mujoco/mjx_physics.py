"""MuJoCo's physics in JAX, for the SIMD engine and XLA. No physics is rewritten here.

In a kernel, 0 * x with a constant 0 is 0 in this file and all that it calls, so it must call
none of a user's code.
"""

import copy
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.common.errors import Refusal
from refqd_mpi.tasks.mujoco.physics import (
    AFTER_CONSTRAINTS,
    SUBTREE_VELOCITIES,
    Physics,
    Reading,
    Reads,
    Simulation,
    Touch,
)
from refqd_mpi.tasks.robots import without_notices

_CARRIED = ("time", "act", "qacc_warmstart")
_STAGES = {
    "kinematics": (
        *("xpos", "xquat", "xmat", "xipos", "ximat", "xanchor", "xaxis"),
        *("geom_xpos", "geom_xmat", "site_xpos", "site_xmat"),
    ),
    "com_pos": ("subtree_com", "cinert"),
    "com_vel": ("cvel",),
    "tendon": ("ten_length",),
    "transmission": ("actuator_length",),
    "fwd_velocity": ("actuator_velocity", "ten_velocity", "qfrc_bias", "qfrc_passive"),
    "fwd_actuation": ("actuator_force", "qfrc_actuator"),
}
"""The first parts of `mjx.forward`, and the fields that are known after each."""


class BeyondMjx(Refusal):
    """The model has an `obstacle`, which MJX refuses or would silently leave out."""

    def __init__(self, obstacle: str) -> None:
        super().__init__(f"MJX does not support {obstacle}; use engine=mujoco")
        self.obstacle = obstacle


class MjxPhysics(Physics):
    """Steps with `mjx.step`.

    Raises:
        BeyondMjx: if MJX cannot take the model.
    """

    def __init__(self, model: Any, frame_skip: int, reads: Reads) -> None:
        super().__init__(model, frame_skip, reads)
        with without_notices():
            import mujoco
            from mujoco import mjx

            senses = "sensordata" in (*reads.at_reset, *reads.after_step)
            model = _without_extras(model, senses)
            try:
                self._model = mjx.put_model(model, impl="jax")
                self._blank = mjx.make_data(model, impl="jax")
            except NotImplementedError as error:
                raise BeyondMjx(f"this model ({str(error).rstrip('.')})") from None
        if obstacle := _left_out(model, senses, self._blank._impl.nefc):
            raise BeyondMjx(obstacle)
        self._mjx, self._largest, self._shapes = mjx, mujoco.mjMAXVAL, mujoco.MjData(model)

    def reset(self, qpos: Array, qvel: Array, act: Array) -> tuple[Simulation, list[Array]]:
        wanted, first = self.reads.at_reset, self._blank.replace(qpos=qpos, qvel=qvel, act=act)
        data = self._forward(first, wanted)
        values = [self._zeros(x) if x in AFTER_CONSTRAINTS else self._read(data, x) for x in wanted]
        return _simulation(first), values

    def step(self, simulation: Simulation, ctrl: Array) -> tuple[Simulation, list[Array]]:
        mjx, wanted = self._mjx, self.reads.after_step
        derived = [reading for reading in wanted if reading not in simulation.rest]

        def substep(carry: Any, _: None) -> tuple[Any, None]:
            (qpos, qvel, rest), is_sound, _values = carry
            data = self._blank.replace(qpos=qpos, qvel=qvel, ctrl=ctrl, **rest)
            data = mjx.step(self._model, data)
            if not set(wanted).isdisjoint(AFTER_CONSTRAINTS):
                data = mjx.rne_postconstraint(self._model, data)
            if not set(wanted).isdisjoint(SUBTREE_VELOCITIES):
                data = mjx.subtree_vel(self._model, data)
            for values in (data.qpos, data.qvel, data.qacc):
                is_sound &= jnp.all(jnp.abs(values) <= self._largest)
            return (_simulation(data), is_sound, [self._read(data, x) for x in derived]), None

        first = (simulation, jnp.array(True), list(map(self._zeros, derived)))
        with np.errstate(over="ignore"):  # MJX casts float64's largest values to float32.
            (after, is_sound, last), _ = jax.lax.scan(substep, first, length=self.frame_skip)
        known = after.rest | dict(zip(derived, last, strict=True))
        after = after._replace(qpos=jnp.where(is_sound, after.qpos, jnp.nan))
        return after, [known[reading] for reading in wanted]

    def _forward(self, data: Any, wanted: Sequence[Reading]) -> Any:
        """Trace no more of `mjx.forward` than is needed, since all of it takes seconds."""
        mjx, model = self._mjx, self._model
        has_touches = any(isinstance(reading, Touch) for reading in wanted)
        has_subtrees = not set(wanted).isdisjoint(SUBTREE_VELOCITIES)
        missing = {x for x in wanted if isinstance(x, str)} | set(["xpos"] * has_touches)
        missing -= {*_CARRIED, *AFTER_CONSTRAINTS, *SUBTREE_VELOCITIES}
        missing |= set(["cvel"] * has_subtrees)
        with np.errstate(over="ignore"):
            if missing.difference(*_STAGES.values()):
                data = mjx.forward(model, data)
            else:
                for stage, fields in _STAGES.items():
                    data = getattr(mjx, stage)(model, data) if missing else data
                    missing -= set(fields)
                data = mjx.collision(model, data) if has_touches else data
        return mjx.subtree_vel(model, data) if has_subtrees else data

    def _read(self, data: Any, reading: Reading) -> Array:
        if isinstance(reading, Touch):
            contact = data._impl.contact
            # Comparisons fold away where the pairs are constants, as they are without a cap.
            ours, theirs = (jnp.any(contact.geom[..., None] == np.array(x), -1) for x in reading)
            is_pair = jnp.any(ours & theirs[:, ::-1], axis=1)
            return jnp.any(is_pair & (contact.dist < contact.includemargin))
        owner = data._impl if hasattr(data._impl, reading) else data
        return jnp.reshape(getattr(owner, reading), np.shape(getattr(self._shapes, reading)))

    def _zeros(self, reading: Reading) -> Array:
        if isinstance(reading, Touch):
            return jnp.array(False)
        return jnp.zeros(np.shape(getattr(self._shapes, reading)), jnp.float32)


def _simulation(data: Any) -> Simulation:
    rest = {name: getattr(data, name) for name in _CARRIED if getattr(data, name).size}
    return Simulation(data.qpos, data.qvel, rest)


def _without_extras(model: Any, senses: bool) -> Any:
    """Return a copy that moves alike, without the diagnostics and sensors that nothing reads."""
    import mujoco

    model, flags = copy.copy(model), mujoco.mjtEnableBit
    model.opt.enableflags &= ~(int(flags.mjENBL_ENERGY) | int(flags.mjENBL_FWDINV))
    if not senses:
        model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_SENSOR)
        model.sensor_type[:] = mujoco.mjtSensor.mjSENS_CLOCK  # MJX refuses some even when off.
    return model


def _left_out(model: Any, senses: bool, n_constraints: int) -> str | None:
    """Name a feature of the model that MJX accepts and then ignores."""
    import mujoco

    polynomials = ("jnt_stiffness", "dof_damping", "tendon_stiffness", "tendon_damping")
    accelerations = model.sensor_needstage == mujoco.mjtStage.mjSTAGE_ACC
    passive = (int(mujoco.mjtDisableBit.mjDSBL_SPRING), int(mujoco.mjtDisableBit.mjDSBL_DAMPER))
    features = {
        "the noslip solver": model.opt.noslip_iterations,
        "plugins": model.nplugin,
        "the discrete integrator": model.opt.integrator == mujoco.mjtIntegrator.mjINT_DISCRETE,
        "disabling only one of springs and dampers": model.opt.disableflags & sum(passive)
        in passive,
        "actuatorgroupdisable": model.opt.disableactuator,
        "actearly": model.actuator_actearly,
        "delayed actuators": model.actuator_history[:, 0],
        "an actuator's own damping": np.append(model.actuator_damping, model.actuator_dampingpoly),
        "an actuator's own armature": model.actuator_armature,
        "actuators with several controls": model.actuator_ctrlnum != 1,
        "polynomial springs and dampers": [getattr(model, f"{x}poly").any() for x in polynomials],
        "adhesive geoms": np.append(model.geom_adhesion, model.pair_adhesion),
        "moving surfaces": model.geom_surfacevel,
        "the ellipsoid model of fluids": model.geom_fluid[:, 0],
        "delayed or sampled sensors": senses and model.sensor_history[:, 0],
        "force sensors without constraints": senses and not n_constraints and accelerations,
    }
    return next((name for name, used in features.items() if np.any(used)), None)
