"""A definition's functions on its model, and what they read of it. No physics is traced here."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi import definitions
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.spaces import Space
from refqd_mpi.tasks.base import unlike_objectives
from refqd_mpi.tasks.extras import Extra, StepExtras, of_step, packed
from refqd_mpi.tasks.jax_observations import joined
from refqd_mpi.tasks.mujoco import defaults
from refqd_mpi.tasks.mujoco.data import Data
from refqd_mpi.tasks.mujoco.model import home_of
from refqd_mpi.tasks.mujoco.physics import Reading, Touch

Values = Mapping[Reading, Array]


class Rules:
    """Pure JAX functions of one simulation's readings, with flat float32 results.

    Attributes:
        home: the `MjData` of the pose that episodes start from, without noise.
        averaged: (dimensions,) flags, for the descriptor.
        at_reset, after_step: all that is read then, sorted.
        observation_space: that of an observation that is a dictionary.
        kept: what is read through `data.before`, and so must outlast its step.
        extras: those that each step gives.
    """

    def __init__(self, definition: definitions.MujocoTask, model: Any, frame_skip: int) -> None:
        self.definition, self.model, self.frame_skip = definition, model, frame_skip
        self.dt = float(model.opt.timestep) * frame_skip
        self.averaged = np.full(len(definition.descriptor_bounds), definition.average, bool)
        self.home = home_of(model, definition.keyframe)
        self.observation_space: Space | None = None
        observed, observed_before, observation = self._noting_reads(self._observe)
        judged, judged_before, _ = self._noting_reads(self._judge)
        measured, measured_before, extras = self._noting_reads(self._extras)
        self.extras: tuple[Extra, ...] = tuple(extras)
        kept = observed_before | judged_before | measured_before
        self.observation_size: int = observation.size
        self.at_reset, self.after_step, self.kept = (
            tuple(sorted(readings, key=str))
            for readings in (observed | kept, observed | judged | measured | kept, kept)
        )

    def start(self, key: Array) -> tuple[Array, Array, Array]:
        """Return an episode's first (nq,) qpos, (nv,) qvel and (na,) act."""
        model, own = self.model, self.definition.start
        noise = self.definition.start_noise
        first = own(model, key) if own else defaults.noisy_start(model, self.home, noise, key)
        if not isinstance(first, tuple | list) or len(first) != 2:
            raise Refusal("start should return qpos, qvel")
        qpos, qvel = (
            _sized("first qpos", first[0], model.nq),
            _sized("first qvel", first[1], model.nv),
        )
        return qpos, qvel, jnp.array(self.home.act, jnp.float32)

    def observe(self, now: Values, before: Values) -> Array:
        """Return the (observation size,) observation."""
        return self._observe(self._data(now.__getitem__, before.__getitem__))

    def judge(self, now: Values, before: Values) -> tuple[Array, Array, Array]:
        """Return a step's scalar or (objectives,) reward, `done` and (dimensions,) descriptor."""
        return self._judge(self._data(now.__getitem__, before.__getitem__))

    def measure(self, now: Values, before: Values) -> Array | None:
        """Return a step's packed extras, if there are any."""
        return packed(self._extras(self._data(now.__getitem__, before.__getitem__)))

    def blank(self, reading: Reading) -> Array:
        """Return zeros with the reading's shape and type."""
        if isinstance(reading, Touch):
            return jnp.zeros((), bool)
        field = getattr(self.home, "ctrl" if reading == "action" else reading)
        return jnp.zeros(np.shape(field), jnp.float32)

    def trace(self) -> Any:
        """Return one jaxpr of all the functions, which take the readings as their arguments."""

        def everything(key: Array, *readings: list[Array]) -> Any:
            now, before = (dict(zip(self.after_step, x, strict=True)) for x in readings)
            of_data = (self.observe, self.judge, self.measure)
            return self.start(key), *(function(now, before) for function in of_data)

        like = jax.eval_shape(lambda: list(map(self.blank, self.after_step)))
        return jax.make_jaxpr(everything)(jax.eval_shape(jax.random.key, 0), like, like)

    def _observe(self, data: Data) -> Array:
        function = self.definition.observation or functools.partial(defaults.observation, self.home)
        if isinstance(observation := function(data), Mapping):
            observation, self.observation_space = joined(observation)
        if not (observation := _flat("observation", observation)).size:
            raise Refusal("the observation is empty")
        return observation

    def _judge(self, data: Data) -> tuple[Array, Array, Array]:
        task, objectives = self.definition, len(self.definition.reference_point) or 1
        if (reward := _flat("reward", task.reward(data))).size != objectives:
            raise Refusal(f"the reward has {reward.size} values, {unlike_objectives(objectives)}")
        done = _sized("done flag", task.done(data) if task.done else False, 1)[0] != 0
        descriptor = task.descriptor(data) if task.descriptor else ()
        descriptor = _sized("descriptor", descriptor, len(task.descriptor_bounds))
        return reward if objectives > 1 else reward[0], done, descriptor

    def _extras(self, data: Data) -> StepExtras:
        return of_step(self.definition.extras(data), traced=True) if self.definition.extras else {}

    def _data(self, now: Callable[[Reading], Array], before: Callable[[Reading], Array]) -> Data:
        make = functools.partial(Data, self.model, self.home, self.dt)
        return make(now, make(before))

    def _noting_reads(
        self, function: Callable[[Data], Any]
    ) -> tuple[set[Reading], set[Reading], Any]:
        """Return what the function reads now and from the step before, and its result's shapes."""
        now: set[Reading] = set()
        before: set[Reading] = set()

        def read(noted: set[Reading], reading: Reading) -> Array:
            noted.add(reading)
            return self.blank(reading)

        data = self._data(functools.partial(read, now), functools.partial(read, before))
        return now, before, jax.eval_shape(lambda: function(data))


def _flat(what: str, values: Any) -> Array:
    """A list may hold arrays of any shapes, which are joined."""
    if values is None or isinstance(values, Mapping):
        got = "None" if values is None else "a dictionary"
        raise Refusal(f"the {what} is {got}, and must be an array or a list of arrays")
    if isinstance(values, list | tuple) and values:
        return jnp.concatenate([_flat(what, part) for part in values])
    return jnp.asarray(values, jnp.float32).ravel()


def _sized(what: str, values: Any, size: int) -> Array:
    if (flat := _flat(what, values)).size != size:
        raise Refusal(f"the {what} has {flat.size} values, not {size}")
    return flat
