"""A user's JAX or Brax environment. The task's name is its import path."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import model_validator

from refqd_mpi import definitions
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.own_code import blaming, find
from refqd_mpi.tasks.base import Dynamics, Film, JaxTask, Step, TaskSpec, descriptor_fields
from refqd_mpi.tasks.fingerprint import fingerprint
from refqd_mpi.tasks.robots import film_of, page_of

_SECONDS_PER_STEP = 1 / 25


class _State(NamedTuple):
    own: Any
    observation: Array


class _Checked:
    """The definition's functions, with flat float32 results, or a `Refusal` as they are traced."""

    def __init__(self, name: str, definition: definitions.JaxTask) -> None:
        self.name, self.definition = name, definition
        self.observation_shape: tuple[int, ...] = ()
        """Known once `reset` has been traced."""
        self.reset, self.step = jax.jit(self._reset), jax.jit(self._step)  # To trace them once.

    def _reset(self, key: Array) -> tuple[_State, Array]:
        own, observation = self._parts("reset", self.definition.reset(key), "state observation")
        state, self.observation_shape = (
            self._state(own, observation),
            jnp.asarray(observation).shape,
        )
        return state, state.observation

    def _step(self, before: _State, action: Array) -> Step:
        result = self.definition.step(before.own, action)
        *parts, reward, done, descriptor = self._parts(
            "step", result, "state observation reward done descriptor"
        )
        after, size = self._state(*parts), len(self.definition.descriptor_bounds)
        old, new = _layout(before), _layout(after)
        for path in (path for path in old | new if old.get(path) != new.get(path)):
            raise Refusal(
                f"task={self.name}: {path} is {old.get(path, 'missing')} after reset and "
                f"{new.get(path, 'missing')} after step; they must agree"
            )
        return Step(
            after,
            after.observation,
            self._sized("reward", reward, 1)[0],
            self._sized("done flag", done, 1)[0] != 0,
            self._sized("descriptor", descriptor, size),
        )

    def _parts(self, function: str, result: Any, names: str) -> Any:
        if not isinstance(result, tuple | list) or len(result) != len(names.split()):
            raise Refusal(f"task={self.name}: {function} should return {', '.join(names.split())}")
        return result

    def _sized(self, what: str, values: Any, size: int) -> Array:
        if (flat := jnp.asarray(values, jnp.float32).ravel()).size != size:
            raise Refusal(f"task={self.name}: the {what} has {flat.size} values, not {size}")
        return flat

    @staticmethod
    def _state(own: Any, observation: Any) -> _State:
        return _State(jax.tree.map(_strong, own), jnp.asarray(observation, jnp.float32).ravel())


def _strong(leaf: Any) -> Array:
    """A Python number's type could change from step to step."""
    array = jnp.asarray(leaf)
    return array.astype(array.dtype) if getattr(array, "weak_type", False) else array


def _layout(state: _State) -> dict[str, str]:
    leaves = jax.tree.leaves_with_path(state.own)
    named = {f"the state{jax.tree_util.keystr(path)}": leaf for path, leaf in leaves}
    named["the observation"] = state.observation
    return {name: f"{leaf.dtype}{list(leaf.shape)}" for name, leaf in named.items()}


def _from_brax(env: Any, task: definitions.BraxTask) -> definitions.JaxTask:
    """The state is Brax's, the descriptors' sum and the steps."""

    def reset(key: Array) -> tuple[Any, Array]:
        state = env.reset(key)
        return (state, jnp.zeros(len(task.descriptor_bounds)), 0.0), state.obs

    def step(carry: Any, action: Array) -> tuple[Any, Any, Any, Any, Any]:
        old, total, steps = carry
        state = env.step(jax.tree.map(lambda x: x, old), action)  # It alters dictionaries in place.
        descriptor = jnp.asarray(task.descriptor(state), jnp.float32).ravel()
        if task.average and descriptor.shape == total.shape:
            total, steps = total + descriptor, steps + 1
            descriptor = total / steps
        # Brax's own environments may begin with a float flag and go on with another type.
        state = state.replace(done=jnp.asarray(state.done, old.done.dtype))
        return (state, total, steps), state.obs, state.reward, state.done, descriptor

    return definitions.JaxTask(
        reset=reset,
        step=step,
        action_size=env.action_size,
        descriptor_bounds=task.descriptor_bounds,
        qd_offset=task.qd_offset,
    )


class _Loaded(NamedTuple):
    dynamics: _Checked
    spec: TaskSpec
    program: Any
    """The jaxpr of a reset and a step."""
    brax: Any


@functools.cache
def _load(name: str) -> _Loaded:
    own, env = find(name, definitions.JaxTask, definitions.BraxTask), None
    with blaming(name):
        if isinstance(own, definitions.BraxTask):
            own = _from_brax(env := own.env(), own)
        dynamics, action = _Checked(name, own), np.zeros(own.action_size, np.float32)
        program = jax.make_jaxpr(lambda key, action: dynamics.step(dynamics.reset(key)[0], action))(
            jax.eval_shape(jax.random.key, 0), action
        )
    spec = TaskSpec(dynamics.observation_shape or (1,), len(action), **descriptor_fields(own))
    return _Loaded(dynamics, spec, program, env)


class OwnJax(JaxTask):
    @model_validator(mode="before")
    @classmethod
    def _with_its_own_length(cls, values: dict[str, Any]) -> dict[str, Any]:
        own = find(values["name"], definitions.JaxTask, definitions.BraxTask)
        return {"episode_len": own.episode_len, **values}

    @property
    def spec(self) -> TaskSpec:
        return _load(self.name).spec

    def dynamics(self) -> Dynamics:
        return _load(self.name).dynamics

    def identity(self) -> list[str]:
        return [fingerprint(_load(self.name).program)]

    def traces_alike(self) -> bool:
        """A number that NumPy drew while it was traced would be another one the next time."""
        return [fingerprint(_load.__wrapped__(self.name).program)] == self.identity()

    def film(self, states: _State) -> Film:
        """Without a robot or a `draw`, it shows the observations."""
        from refqd_mpi.tasks.pictures import as_picture, draw_values

        dynamics, _, _, env = _load(self.name)
        if hasattr(env, "sys"):
            return film_of(env, states.own[0].pipeline_state)
        seen, own = np.asarray(states.observation), dynamics.definition.draw
        reach = float(np.abs(seen).max(where=np.isfinite(seen), initial=1e-9))

        def draw(step: int) -> Any:
            if own:
                return as_picture(own(jax.tree.map(lambda x: x[step], states.own)))
            return draw_values(seen[step], -reach, reach)

        return Film(len(seen), _SECONDS_PER_STEP, draw)


class OwnBrax(OwnJax):
    def page(self, states: _State) -> str | None:
        env = _load(self.name).brax
        return page_of(env, states.own[0].pipeline_state) if hasattr(env, "sys") else None
