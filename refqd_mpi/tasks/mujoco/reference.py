"""Repeats steps of MJX in plain MuJoCo, to see how far the two are apart on a model."""

import jax
import numpy as np

from refqd_mpi.tasks.mujoco.dynamics import MujocoState
from refqd_mpi.tasks.mujoco.model import control_range
from refqd_mpi.tasks.mujoco.rules import Rules
from refqd_mpi.tasks.robots import without_notices


def errors_against_c(
    rules: Rules, before: MujocoState, actions: np.ndarray, after: MujocoState
) -> np.ndarray:
    """Return the (n,) errors of MJX's steps with (n, nu) actions, between batches of states.

    A step's error is the largest difference in `qpos` or `qvel`, over 1 + the size of C's value.
    It is 1 where MJX blew up.
    """
    import mujoco

    model, (low, high) = rules.model, control_range(rules.model)
    first, data, results = jax.device_get(before.simulation), mujoco.MjData(model), []
    with without_notices():
        for row, action in enumerate(actions):
            mujoco.mj_resetData(model, data)
            for name, values in {"qpos": first.qpos, "qvel": first.qvel, **first.rest}.items():
                setattr(data, name, values[row])
            data.ctrl = (high + low) / 2 + (high - low) / 2 * action
            mujoco.mj_step(model, data, rules.frame_skip)
            results.append(np.concatenate([data.qpos, data.qvel]))
    ours, theirs = np.hstack([after.qpos, after.simulation.qvel]), np.array(results)
    return np.nan_to_num(np.abs(ours - theirs) / (1 + np.abs(theirs)), nan=1).max(axis=1)
