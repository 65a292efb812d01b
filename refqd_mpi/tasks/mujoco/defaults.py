"""How a robot starts and what it observes, unless its definition says so."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.tasks.mujoco.data import Data
from refqd_mpi.tasks.mujoco.model import main_body

FREE, BALL, SLIDE = range(3)  # The values of mjtJoint.
_SECONDS_PER_STEP = 0.02


def frame_skip(model: Any) -> int:
    """Return the number of substeps with which a policy acts about 50 times a second."""
    return max(1, round(_SECONDS_PER_STEP / model.opt.timestep))


def noisy_start(model: Any, home: Any, noise: float, key: Array) -> tuple[Array, Array]:
    """Return the (nq,) qpos and (nv,) qvel of `home` with uniform noise, and unit quaternions."""
    shifts = jax.random.uniform(key, (model.nq + model.nv,), minval=-noise, maxval=noise)
    qpos = np.float32(home.qpos) + shifts[: model.nq]
    for kind, address in zip(model.jnt_type, model.jnt_qposadr.tolist(), strict=True):
        if kind in (FREE, BALL):
            first = address + (3 if kind == FREE else 0)
            quaternion = qpos[first : first + 4]
            qpos = qpos.at[first : first + 4].set(quaternion / jnp.linalg.norm(quaternion))
    return qpos, np.float32(home.qvel) + shifts[model.nq :]


def observation(home: Any, data: Data) -> Array:
    """Return qpos, qvel and act, without the main body's place on the floor, which has no bound."""
    model = data.model
    seen = np.ones(model.nq, bool)
    for joint in np.flatnonzero(model.jnt_bodyid == main_body(model)):
        kind, address = model.jnt_type[joint], model.jnt_qposadr[joint]
        if kind == FREE:
            seen[address : address + 2] = False
        elif kind == SLIDE and not model.jnt_limited[joint]:
            seen[address] = abs(home.xaxis[joint, 2]) > 1e-6
    activations = [data.act] if model.na else []
    return jnp.concatenate([data.qpos[np.flatnonzero(seen)], data.qvel, *activations])
