"""MuJoCo in C, called from JAX. A simulation's float64 state passes through JAX as plain words."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap

from refqd_mpi.common.errors import Refusal
from refqd_mpi.tasks.mujoco.c_handler import Job, register
from refqd_mpi.tasks.mujoco.digests import digest_of_model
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
        data, digest = mujoco.MjData(model), digest_of_model(model)
        self._data, self._largest = data, mujoco.mjMAXVAL
        self._blank = simulation_of(model, data).rest

        def job(written: Sequence[str], functions: list[str], readings: Sequence[Reading]) -> Job:
            read = ("qpos", "qvel", *(x for x in readings if isinstance(x, str)))
            inputs, outputs = (
                tuple((x, getattr(data, x).size) for x in f) for f in (written, read)
            )
            functions += ["mj_subtreeVel"] * (not set(read).isdisjoint(SUBTREE_VELOCITIES))
            touches = tuple(x for x in readings if isinstance(x, Touch))
            return Job(
                model, digest, self._blank.nbytes, inputs, tuple(functions), outputs, touches
            )

        steps = ["mj_step"] * frame_skip
        if not set(reads.after_step).isdisjoint(AFTER_CONSTRAINTS):
            steps.append("mj_rnePostConstraint")
        self._reset = job(("qpos", "qvel", "act"), ["mj_forward"], reads.at_reset)
        self._step = job(("ctrl",), steps, reads.after_step)
        self._advance = {x: _advance(x) for x in (self._reset, self._step)}

    def reset(self, qpos: Array, qvel: Array, act: Array) -> tuple[Simulation, list[Array]]:
        simulation, known = self._run(self._reset, self._blank, jnp.concatenate([qpos, qvel, act]))
        known |= {name: jnp.zeros_like(known[name]) for name in AFTER_CONSTRAINTS if name in known}
        return simulation, [known[reading] for reading in self.reads.at_reset]

    def step(self, simulation: Simulation, ctrl: Array) -> tuple[Simulation, list[Array]]:
        simulation, known = self._run(self._step, simulation.rest, ctrl)
        return simulation, [known[reading] for reading in self.reads.after_step]

    def _run(self, job: Job, words: Any, values: Array) -> tuple[Simulation, dict[Reading, Array]]:
        words, results = self._advance[job](jnp.asarray(words), jnp.asarray(values, jnp.float32))
        ends = np.cumsum([size for _, size in job.read])
        *parts, flags = jnp.split(results, ends)
        known: dict[Reading, Array] = dict(zip(job.touches, flags > 0, strict=True))
        for (name, _), part in zip(job.read, parts, strict=True):
            known[name] = part.reshape(getattr(self._data, name).shape)
        # MuJoCo checks qpos and qvel only as its next step begins.
        is_sound = jnp.all(jnp.abs(results[: ends[1]]) <= self._largest)
        return Simulation(jnp.where(is_sound, known["qpos"], jnp.nan), known["qvel"], words), known


def simulation_of(model: Any, data: Any) -> Simulation:
    """Return the state from which `CPhysics` goes on as `mj_step` would from this `MjData`."""
    import mujoco

    everything = int(mujoco.mjtState.mjSTATE_INTEGRATION)
    state = np.zeros(mujoco.mj_stateSize(model, everything))
    mujoco.mj_getState(model, data, state, everything)
    qpos, qvel = data.qpos.astype(np.float32), data.qvel.astype(np.float32)
    return Simulation(qpos, qvel, state.view(np.uint32))


def _advance(job: Job) -> Callable[[Array, Array], list[Array]]:
    """Return the job as a function of states and values, with any batch axes first."""
    target = register(job)

    @custom_vmap
    def advance(words: Array, values: Array) -> list[Array]:
        n = math.prod(batch := words.shape[:-1])
        results = jax.ShapeDtypeStruct((*batch, job.n_values), jnp.float32)
        call = jax.ffi.ffi_call(target, [jax.ShapeDtypeStruct(words.shape, words.dtype), results])
        return list(call(jnp.zeros(n, bool), words, values))

    @advance.def_vmap
    def _(size: int, is_batched: list[bool], *arrays: Array) -> tuple[list[Array], list[bool]]:
        pairs = zip(arrays, is_batched, strict=True)
        whole = (x if has_axis else jnp.broadcast_to(x, (size, *x.shape)) for x, has_axis in pairs)
        return advance(*whole), [True, True]

    return advance


def _for_batches(model: Any, senses: bool) -> Any:
    """Return a copy that moves alike, and whose next step depends on its state vector alone."""
    import mujoco

    model, off = copy.copy(model), mujoco.mjtDisableBit
    if model.opt.enableflags & int(mujoco.mjtEnableBit.mjENBL_IPC):
        raise Refusal(
            "with the flag ipc, MuJoCo keeps a state that cannot be saved, so one episode "
            "would change the next; remove that flag from the model's <option>"
        )
    # The reset keeps NaN out of MuJoCo's later stages, and its warning tells of the blow-up.
    model.opt.disableflags &= ~int(off.mjDSBL_AUTORESET)
    model.opt.disableflags |= 0 if senses else int(off.mjDSBL_SENSOR)
    return model
