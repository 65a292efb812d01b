"""MuJoCo in C, called from JAX. A simulation's float64 state passes through JAX as plain words."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback

from refqd_mpi.common.errors import Refusal
from refqd_mpi.tasks.mujoco.c_batch import Batch, columns_of, state_of
from refqd_mpi.tasks.mujoco.physics import (
    AFTER_CONSTRAINTS,
    SUBTREE_VELOCITIES,
    Physics,
    Reading,
    Reads,
    Simulation,
    Touch,
)


class CPhysics(Physics):
    """Steps with `mj_step`. `Simulation.rest` is all of `mjSTATE_INTEGRATION`, as uint32 words.

    Under `vmap`, the calls that equal the first cost nothing. So a lane whose episode has ended
    is skipped by letting it repeat a live one.
    """

    def __init__(self, model: Any, frame_skip: int, reads: Reads) -> None:
        import mujoco

        super().__init__(model, frame_skip, reads)
        model = _for_batches(model, senses="sensordata" in (*reads.at_reset, *reads.after_step))
        self._blank = simulation_of(model, mujoco.MjData(model)).rest
        self._reset = _Call(model, ["mj_forward"], ("qpos", "qvel", "act"), reads.at_reset)
        steps = ["mj_step"] * frame_skip
        steps += ["mj_rnePostConstraint"] * (
            not set(reads.after_step).isdisjoint(AFTER_CONSTRAINTS)
        )
        self._step = _Call(model, steps, ("ctrl",), reads.after_step)

    def reset(self, qpos: Array, qvel: Array, act: Array) -> tuple[Simulation, list[Array]]:
        simulation, values = self._reset(self._blank, jnp.concatenate([qpos, qvel, act]))
        pairs = zip(self.reads.at_reset, values, strict=True)
        return simulation, [jnp.zeros_like(x) if r in AFTER_CONSTRAINTS else x for r, x in pairs]

    def step(self, simulation: Simulation, ctrl: Array) -> tuple[Simulation, list[Array]]:
        return self._step(simulation.rest, ctrl)


def simulation_of(model: Any, data: Any) -> Simulation:
    """Return the state from which `CPhysics` goes on as `mj_step` would from this `MjData`."""
    motion: Any = (data.qpos.astype(np.float32), data.qvel.astype(np.float32))
    return Simulation(motion[0], motion[1], state_of(model, data).view(np.uint32))


class _Call:
    """Writes some fields of a state, runs MuJoCo's `functions` on it, and reads the results."""

    def __init__(
        self, model: Any, functions: list[str], written: Sequence[str], readings: Sequence[Reading]
    ) -> None:
        import mujoco

        data, self._readings = mujoco.MjData(model), readings
        self._touches = [reading for reading in readings if isinstance(reading, Touch)]
        fields = ("qpos", "qvel", *(reading for reading in readings if isinstance(reading, str)))
        self._shapes = {name: getattr(data, name).shape for name in fields}
        self._counts = {name: math.prod(shape) for name, shape in self._shapes.items()}
        functions = functions + ["mj_subtreeVel"] * bool({*readings} & {*SUBTREE_VELOCITIES})
        self._make_batch = partial(Batch, model, functions, self._counts, self._touches)
        self._written = np.r_[tuple(columns_of(model, name) for name in written)]
        self._largest = mujoco.mjMAXVAL
        self._idle: dict[int, list[Batch]] = {}
        """By their sizes. A thread takes one for the length of a call."""

    def __call__(self, words: Array, values: Array) -> tuple[Simulation, list[Array]]:
        given = jnp.concatenate([words, jax.lax.bitcast_convert_type(values, jnp.uint32)])
        ends = np.cumsum(list(self._counts.values()))
        like = (
            jax.ShapeDtypeStruct(words.shape, jnp.uint32),
            jax.ShapeDtypeStruct((int(ends[-1]) + len(self._touches),), jnp.float32),
        )
        # Unlike `pure_callback`, this starts no work in XLA, whose only thread is waiting for it.
        words, flat = buffer_callback(self._run, like, vmap_method="broadcast_all")(given)
        # MuJoCo checks a state only as its next step begins.
        motion = flat[: ends[1]]
        flat = jnp.where(jnp.all(jnp.abs(motion) <= self._largest), flat, jnp.nan)
        *parts, flags = jnp.split(flat, ends)
        known: dict[Reading, Array] = dict(zip(self._touches, flags > 0, strict=True))
        known |= {
            name: x.reshape(self._shapes[name]) for name, x in zip(self._shapes, parts, strict=True)
        }
        return Simulation(known["qpos"], known["qvel"], words), [known[x] for x in self._readings]

    def _run(self, _: Any, results: Any, buffer: Any) -> None:
        given, words, flat = (np.asarray(x).reshape(-1, x.shape[-1]) for x in (buffer, *results))
        repeats = (given == given[0]).all(axis=1)
        repeats[0] = False
        idle = self._idle.setdefault(len(given), [])
        try:
            batch = idle.pop()
        except IndexError:
            batch = self._make_batch(len(given))
        states, n_words = batch.states, words.shape[1]
        states.view(np.uint32)[:] = given[:, :n_words]
        states[:, self._written] = given[:, n_words:].view(np.float32)
        failed = batch.run(~repeats)
        words[:], flat[:] = states.view(np.uint32), batch.values
        idle.append(batch)
        flat[failed] = np.nan
        words[repeats], flat[repeats] = words[0], flat[0]


def _for_batches(model: Any, senses: bool) -> Any:
    """Return a copy that moves alike, and whose next step depends on its state vector alone."""
    import mujoco

    model, off, on = copy.copy(model), mujoco.mjtDisableBit, mujoco.mjtEnableBit
    if model.opt.enableflags & (int(on.mjENBL_SLEEP) | int(on.mjENBL_IPC)):
        raise Refusal(
            "with the flag sleep or ipc, MuJoCo keeps a state that cannot be saved, so one episode "
            "would change the next; remove that flag from the model's <option>"
        )
    # The reset keeps NaN out of MuJoCo's later stages, and its warning tells of the blow-up.
    model.opt.disableflags &= ~int(off.mjDSBL_AUTORESET)
    model.opt.disableflags |= 0 if senses else int(off.mjDSBL_SENSOR)
    return model
