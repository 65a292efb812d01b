"""MuJoCo as it is used without this project, for `bench` to compare with."""

import copy
from typing import Any

import numpy as np

from refqd_mpi.tasks.mujoco.built_in import BuiltIn
from refqd_mpi.tasks.mujoco.gymnasium_robots import ROBOTS
from refqd_mpi.tasks.mujoco.model import set_options
from refqd_mpi.tasks.mujoco.physics import Simulation
from refqd_mpi.tasks.mujoco.task import MujocoTask
from refqd_mpi.tasks.robots import without_notices


def bare_environment(task: BuiltIn) -> Any:
    """Return the task's Gymnasium environment without wrappers, and with the task's settings."""
    with without_notices():
        import gymnasium

        env: Any = gymnasium.make(ROBOTS[task.robot].env_id, disable_env_checker=True).unwrapped
    env.frame_skip = task.frame_skip or env.frame_skip
    set_options(env.model, task.options)
    task.change_physics(env.model)
    return env


class PlainSteps:
    """`mujoco.rollout` on this thread, for one step of the task from each of n states.

    Args:
        before: MJX's states, whose arrays have n rows.
        controls: (n, nu) values.
    """

    def __init__(self, task: MujocoTask, before: Simulation, controls: np.ndarray) -> None:
        import mujoco
        from mujoco import rollout

        rules, model, flags = task.rules(), copy.copy(task.model()), mujoco.mjtEnableBit
        # The kernel leaves out what nothing reads, so its peer does too.
        model.opt.enableflags &= ~(int(flags.mjENBL_ENERGY) | int(flags.mjENBL_FWDINV))
        if "sensordata" not in rules.after_step:
            model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_SENSOR)
        activations = [before.rest["act"]] if model.na else []
        parts = [before.rest["time"], before.qpos, before.qvel, *activations]
        self._first = np.ascontiguousarray(np.column_stack(parts), float)
        self._model, self._rollout = model, rollout.Rollout(nthread=0).rollout
        self._arguments = ([model] * len(controls), [mujoco.MjData(model)], self._first)
        self._options: dict[str, Any] = {
            "control": np.repeat(controls.astype(float)[:, None], rules.frame_skip, axis=1),
            "initial_warmstart": np.ascontiguousarray(before.rest["qacc_warmstart"], float),
            "nstep": rules.frame_skip,
            "skip_checks": True,
        }

    def run(self, states: np.ndarray | None = None) -> None:
        """Take the steps. Nothing is copied out, unless there is room for the `states`."""
        with without_notices():
            self._rollout(*self._arguments, **self._options, state=states)

    def outcomes(self) -> np.ndarray:
        """Take the steps, and return the (n, nq + nv) qpos and qvel that they lead to."""
        n, size = self._first.shape
        self.run(states := np.empty((n, self._options["nstep"], size)))
        return states[:, -1, 1 : 1 + self._model.nq + self._model.nv]
