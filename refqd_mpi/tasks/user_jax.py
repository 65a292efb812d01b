"""A user's JAX or Brax environment. The task's name is its import path."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import model_validator

from refqd_mpi import definitions
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.source import Source
from refqd_mpi.common.spaces import Space
from refqd_mpi.common.user_code import blaming
from refqd_mpi.common.user_files import user_sources
from refqd_mpi.tasks import speeds, user_brax
from refqd_mpi.tasks.base import (
    Dynamics,
    JaxTask,
    Step,
    TaskSpec,
    Video,
    descriptor_fields,
    unlike_objectives,
)
from refqd_mpi.tasks.extras import Extra, of_step, packed
from refqd_mpi.tasks.fingerprint import fingerprint, require_pure, with_extras
from refqd_mpi.tasks.jax_observations import is_one_array, joined
from refqd_mpi.tasks.numerics import fixed_numerics, float64_is_on, narrow_bounds
from refqd_mpi.tasks.robots import page_of, video_of

_SECONDS_PER_STEP = 1 / 25


class _State(NamedTuple):
    inner: Any
    observation: Array


class _Checked:
    """The definition's functions, with flat float32 results, or a `Refusal` as they are traced."""

    def __init__(self, name: str, definition: definitions.JaxTask) -> None:
        self.name, self.definition = name, definition
        self.observation_shape: tuple[int, ...] = ()
        self.observation_space: Space | None = None
        """These two are known once `reset` has been traced."""
        self.extras: tuple[Extra, ...] = ()
        """Known once `step` has been traced."""
        self.reset, self.step = jax.jit(self._reset), jax.jit(self._step)  # To trace them once.

    def _reset(self, key: Array) -> tuple[_State, Array]:
        inner, observation = self._parts("reset", self.definition.reset(key), "state observation")
        observation, self.observation_space = self._observed(observation)
        state, self.observation_shape = _state(inner, observation), observation.shape
        return state, state.observation

    def _step(self, before: _State, action: Array) -> Step:
        result = self.definition.step(before.inner, action)
        has_extras = isinstance(result, tuple | list) and len(result) == 6
        result, extras = (result[:5], of_step(result[5], True)) if has_extras else (result, {})
        self.extras = tuple(extras)
        inner, observation, reward, done, descriptor = self._parts(
            "step", result, "state observation reward done descriptor"
        )
        observation, space = self._observed(observation)
        after, size = _state(inner, observation), len(self.definition.descriptor_bounds)
        old, new = _layout(before, self.observation_space), _layout(after, space)
        for path in (path for path in old | new if old.get(path) != new.get(path)):
            raise Refusal(
                f"task={self.name}: {path} is {old.get(path, 'missing')} after reset and "
                f"{new.get(path, 'missing')} after step; they must agree"
            )
        return Step(
            after,
            after.observation,
            self._reward(reward),
            self._sized("done flag", done, 1)[0] != 0,
            self._sized("descriptor", descriptor, size),
            packed(extras),
        )

    def _parts(self, function: str, result: Any, names: str) -> Any:
        if not isinstance(result, tuple | list) or len(result) != len(names.split()):
            wanted = ", ".join(names.split()) + ", and perhaps extras" * (function == "step")
            raise Refusal(f"task={self.name}: {function} should return {wanted}")
        return result

    def _reward(self, values: Any) -> Array:
        size = len(self.definition.reference_point) or 1
        if (flat := jnp.asarray(values, jnp.float32).ravel()).size != size:
            raise Refusal(
                f"task={self.name}: the reward has {flat.size} values, {unlike_objectives(size)}"
            )
        return flat if size > 1 else flat[0]

    def _sized(self, what: str, values: Any, size: int) -> Array:
        if (flat := jnp.asarray(values, jnp.float32).ravel()).size != size:
            raise Refusal(f"task={self.name}: the {what} has {flat.size} values, not {size}")
        return flat

    def _observed(self, observation: Any) -> tuple[Array, Space | None]:
        if is_one_array(observation):
            return jnp.asarray(observation, jnp.float32), None
        try:
            return joined(observation)
        except Refusal as refusal:
            raise Refusal(f"task={self.name}: {refusal}") from None


def _state(inner: Any, observation: Array) -> _State:
    return _State(jax.tree.map(_strong, inner), observation.ravel())


def _strong(leaf: Any) -> Array:
    """A Python number's type could change from step to step."""
    array = jnp.asarray(leaf)
    return array.astype(array.dtype) if getattr(array, "weak_type", False) else array


def _layout(state: _State, space: Space | None) -> dict[str, str]:
    leaves = jax.tree.leaves_with_path(state.inner)
    named = {f"the state{jax.tree_util.keystr(path)}": leaf for path, leaf in leaves}
    named["the observation"] = state.observation
    layout = {name: f"{leaf.dtype}{list(leaf.shape)}" for name, leaf in named.items()}
    return layout | ({"the observation": str(space)} if space else {})


class _FailingOnBlowUp:
    """Dynamics whose reward is NaN once the physics has blown up, which fails the episode."""

    def __init__(self, dynamics: Dynamics, speedometer: speeds.Speedometer) -> None:
        self.reset, self._step, self._speedometer = dynamics.reset, dynamics.step, speedometer

    def step(self, state: _State, action: Array) -> Step:
        step = self._step(state, action)
        is_sound = jnp.all(self._speedometer.read(step.state) <= self._speedometer.limit)
        return step._replace(reward=jnp.where(is_sound, step.reward, jnp.nan))


class _Loaded(NamedTuple):
    dynamics: _Checked
    spec: TaskSpec
    fingerprint: str
    """The fingerprint of one reset and one step."""
    brax: Any
    float64: bool
    """Whether JAX's float64 was turned on."""
    reset_itself: bool
    """Whether an automatic reset was taken off."""


@functools.cache
def _load(source: Source) -> _Loaded:
    name, definition = source.name, source.find(definitions.JaxTask, definitions.BraxTask)
    env, reset_itself = None, False
    with blaming(name), fixed_numerics():
        if isinstance(definition, definitions.BraxTask):
            env, reset_itself = user_brax.make(name, definition)
            definition = user_brax.as_jax_task(name, env, definition)
        traced = fingerprint(_trace(dynamics := _Checked(name, definition)))
    shape, size = dynamics.observation_shape or (1,), int(definition.action_size)
    fields, space = descriptor_fields(definition), dynamics.observation_space
    spec = TaskSpec(shape, size, extras=dynamics.extras, observation_space=space, **fields)
    return _Loaded(dynamics, spec, traced, env, float64_is_on(name), reset_itself)


def _trace(dynamics: _Checked) -> Any:
    action = np.zeros(dynamics.definition.action_size, np.float32)
    return jax.make_jaxpr(lambda key, action: dynamics.step(dynamics.reset(key)[0], action))(
        jax.eval_shape(jax.random.key, 0), action
    )


def _computes_in_float64(definition: definitions.JaxTask) -> bool:
    """Return whether its state or reward would be float64. A constant reward does not count."""
    with jax.enable_x64(True):
        first, _ = jax.eval_shape(definition.reset, jax.eval_shape(jax.random.key, 0))
        action = np.zeros(definition.action_size, np.float32)
        state, _, reward, *_ = jax.eval_shape(definition.step, first, action)
    computed = [x for x in jax.tree.leaves(reward) if not x.weak_type]
    return any(x.dtype == np.float64 for x in (*jax.tree.leaves((first, state)), *computed))


class UserJax(JaxTask):
    """A user's `JaxTask`, which is loaded and traced once in each process."""

    @model_validator(mode="before")
    @classmethod
    def _with_its_own_length(cls, values: dict[str, Any]) -> dict[str, Any]:
        definition = Source.of(values).find(definitions.JaxTask, definitions.BraxTask)
        return {"episode_len": definition.episode_len, **values}

    @property
    def spec(self) -> TaskSpec:
        return _load(self.source).spec

    def dynamics(self) -> Dynamics:
        return _load(self.source).dynamics

    def identity(self) -> list[str]:
        return [self.fingerprint()]

    def fingerprint(self) -> str:
        loaded = _load(self.source)
        return with_extras(loaded.fingerprint, loaded.spec.extras)

    def check_new_run(self) -> None:
        loaded, sources = _load(self.source), user_sources(self.name.partition(":")[0])
        definition = loaded.dynamics.definition
        # A script may also have float64 on for the sake of something else, such as its optimiser.
        mentions = [b"x64" in text.lower() for text in sources.values()] or [True]  # A notebook's.
        with blaming(self.name), fixed_numerics():
            if loaded.float64 and any(mentions) and _computes_in_float64(definition):
                raise Refusal(
                    f"task={self.name} turns on JAX's float64 (jax_enable_x64), but JAX "
                    "environments are played in float32. If that is enough for it, leave float64 "
                    "off; if not, define it as a refqd_mpi.GymTask or FunctionTask, which keep it"
                )
            again = _Checked(self.name, definition)
            require_pure(f"task={self.name}", loaded.fingerprint, lambda: _trace(again))

    def notes(self) -> list[str]:
        loaded = _load(self.source)
        notes = narrow_bounds(
            self.name, "descriptors", loaded.dynamics.definition.descriptor_bounds
        )
        float32 = f"JAX's float64 is turned on, but {self.name} is played in float32"
        return notes + [float32] * loaded.float64

    def video(self, states: _State) -> Video:
        """Without a robot or a `draw`, it shows the observations."""
        from refqd_mpi.tasks.pictures import as_picture, draw_values

        dynamics, _, _, env, *_ = _load(self.source)
        if hasattr(env, "sys"):
            return video_of(env, states.inner[0].pipeline_state)
        seen, users_draw = np.asarray(states.observation), dynamics.definition.draw
        reach = float(np.abs(seen).max(where=np.isfinite(seen), initial=1e-9))

        def draw(step: int) -> Any:
            if users_draw:
                return as_picture(users_draw(jax.tree.map(lambda x: x[step], states.inner)))
            return draw_values(seen[step], -reach, reach)

        return Video(len(seen), _SECONDS_PER_STEP, draw)


class UserBrax(UserJax):
    """A user's `BraxTask`, whose wrappers are checked for resets and time limits."""

    def dynamics(self) -> Dynamics:
        dynamics, speedometer = super().dynamics(), self.speedometer()
        return _FailingOnBlowUp(dynamics, speedometer) if speedometer else dynamics

    def identity(self) -> list[str]:
        speedometer, source = self.speedometer(), Path(speeds.__file__).read_text(encoding="utf-8")
        return super().identity() + ([repr(speedometer.limit), source] if speedometer else [])

    def speedometer(self) -> speeds.Speedometer | None:
        env = _load(self.source).brax
        if not (hasattr(env, "sys") and hasattr(self._first().pipeline_state, "xd")):
            return None
        return speeds.of_links(env, lambda state: state.inner[0].pipeline_state)

    def _first(self) -> Any:
        """Return the shapes of Brax's first state."""
        with fixed_numerics():
            key = jax.eval_shape(jax.random.key, 0)
            return jax.eval_shape(_load(self.source).dynamics.reset, key)[0].inner[0]

    def check_new_run(self) -> None:
        super().check_new_run()
        if any("first_obs" in name for name in self._first().info):
            raise Refusal(
                f"task={self.name} resets by itself in an AutoResetWrapper that cannot be taken "
                "off, so the descriptor would see the first state. Make it with auto_reset=False"
            )
        limit = user_brax.time_limit(_load(self.source).brax)
        if limit and limit < self.episode_len != definitions.BraxTask.episode_len:
            raise Refusal(
                f"task={self.name} should play {self.episode_len:,} steps, but its EpisodeWrapper "
                f"ends after {limit:,}. Lower episode_len, or raise the wrapper's episode_length"
            )

    def notes(self) -> list[str]:
        notes, limit = super().notes(), user_brax.time_limit(_load(self.source).brax)
        if limit and limit > self.episode_len == definitions.BraxTask.episode_len:
            notes.append(
                f"episodes of {self.name} are cut after {self.episode_len} steps, although its "
                f"EpisodeWrapper allows {limit:,}; for more, set episode_len"
            )
        keys = space.keys if (space := self.spec.observation_space) else ()
        privileged = [key for key in keys if str(key).startswith("privileged")]
        if privileged and not self.source.find(definitions.BraxTask).observation_keys:
            notes.append(
                f"the policies of {self.name} see all of its observation, {privileged[0]} too; "
                "observation_keys chooses what they see"
            )
        return notes

    def correction(self) -> str | None:
        was_wrapped = _load(self.source).reset_itself
        return "its descriptor saw the state that Brax had reset" if was_wrapped else None

    def page(self, states: _State) -> str | None:
        env = _load(self.source).brax
        return page_of(env, states.inner[0].pipeline_state) if hasattr(env, "sys") else None
