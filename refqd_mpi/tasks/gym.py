"""Any environment of Gymnasium or MO-Gymnasium whose spaces have a fixed size.

Towers et al., "Gymnasium" (2024). Felten et al., "A Toolkit for Reliable Benchmarking and Research
in Multi-Objective Reinforcement Learning" (NeurIPS 2023).
"""

import contextlib
import copy
import functools
import importlib
import os
import warnings
from importlib.util import find_spec
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from refqd_mpi.common import global_generators
from refqd_mpi.common.errors import Failure, Refusal, missing_extra, nearest
from refqd_mpi.common.parameters import Signature, loose_signature_of
from refqd_mpi.common.settings import Count, Size2D
from refqd_mpi.common.source import Source
from refqd_mpi.common.user_code import blaming, import_module_of, is_import_path
from refqd_mpi.definitions import GymTask
from refqd_mpi.tasks.base import HostTask, TaskSpec, Video, unlike_objectives
from refqd_mpi.tasks.fingerprint import digest_of, with_extras
from refqd_mpi.tasks.gym_envs import GymEnvironments
from refqd_mpi.tasks.gym_guard import UNREPEATABLE, Traits
from refqd_mpi.tasks.gym_spaces import Spaces
from refqd_mpi.tasks.gym_states import saver_for
from refqd_mpi.tasks.gym_trials import EnvFactory, Trial, first_step, try_episodes
from refqd_mpi.tasks.numerics import float64_is_on
from refqd_mpi.tasks.terminations import Termination, termination_of

WITHOUT_A_LIMIT = 1000
_NOT_KWARGS = {
    "max_episode_steps": "give task.episode_len",
    "render_mode": "the command render sets it",
    "disable_env_checker": "the checker is always off",
}


def registry(name: str) -> dict[str, Any]:
    """Return Gymnasium's registry, after importing whatever might register `name`."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")  # It would swallow SIGTERM.
    import gymnasium  # Imported late: robots do not need it.

    module, _, env_id = name.rpartition(":")
    if module:
        import_module_of(name)
    elif env_id and env_id not in gymnasium.registry and find_spec("mo_gymnasium"):
        importlib.import_module("mo_gymnasium")
    return gymnasium.registry


def make(source: Source, **options: Any) -> Any:
    """Return a new environment, without a time limit: that is the rollout's."""
    env = _definition(source).env
    known = registry(env if isinstance(env, str) else "")
    import gymnasium

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About old versions and the spaces' precision.
        if not isinstance(env, str):
            return env(**options)
        return gymnasium.make(
            known[env.rpartition(":")[2]],
            max_episode_steps=-1,
            disable_env_checker=True,
            **({} if is_import_path(source.name) else source.kwargs),
            **options,
        )


def _definition(source: Source) -> GymTask:
    """Return a user's definition, or the one that a bare id stands for."""
    return source.find(GymTask) if is_import_path(source.name) else GymTask(env=source.name)


class _Facts(NamedTuple):
    factory: EnvFactory
    asked_len: int | None
    """The episodes' length by the definition or the registry."""
    wrapped_len: int | None
    """The limit of any `TimeLimit` that the environment is made with."""
    n_objectives: int
    observes_float32: bool
    termination: Termination | None

    @property
    def default_len(self) -> int:
        """A shorter `wrapped_len` ends the episodes by itself."""
        return self.asked_len or max(self.wrapped_len or 0, WITHOUT_A_LIMIT)


def _registered(source: Source) -> Any:
    """Return Gymnasium's record of the id, or None if a function makes the environment."""
    if not isinstance(env := _definition(source).env, str):
        return None
    known, env_id = registry(env), env.rpartition(":")[2]
    if env_id not in known:
        guess = nearest(env_id, known)
        hints = [f"Did you mean {guess}?"] if guess else []
        if not find_spec("mo_gymnasium"):
            hints.append(missing_extra("Multi-objective tasks", "morl"))
        raise Refusal(" ".join([f"unknown task {env!r}: Gymnasium has no such id.", *hints]))
    return known[env_id]


def _wrapped_len(env: Any) -> int | None:
    from gymnasium import Wrapper
    from gymnasium.wrappers import TimeLimit

    limits = []
    while isinstance(env, Wrapper):
        limits += [env._max_episode_steps] if isinstance(env, TimeLimit) else []
        env = env.env
    return min(limits, default=None)


def _first_traits(name: str, definition: GymTask) -> Traits:
    return Traits(
        name,
        float64=float64_is_on(name),
        reward=definition.reward,
        extras=definition.extras,
        keeps_infos=definition.describes_infos,
    )


@functools.cache
def _facts(source: Source) -> _Facts:
    name, record, definition = source.name, _registered(source), _definition(source)
    with blaming(f"task={name} cannot be made"), contextlib.closing(make(source)) as env:
        spaces, wrapped_len = Spaces.of(env, name), _wrapped_len(env)
        termination = termination_of(env.unwrapped)
    is_gymnasiums = (
        record is not None
        and str(record.entry_point).startswith("gymnasium.envs.")
        and not record.additional_wrappers
        and not (definition.reward or definition.extras or definition.describes_infos)
        and not source.kwargs  # With some, FrozenLake draws a new map each time it is made.
        and not spaces.composite_observation  # The guard flattens those.
    )
    traits = None if is_gymnasiums else _first_traits(name, definition)
    with blaming(f"task={name}"):
        try:
            factory, n_objectives, observes_float32 = first_step(
                EnvFactory(functools.partial(make, source), spaces, traits)
            )
        except Failure as failure:
            raise Refusal(str(failure)) from None
    if (declared := len(definition.reference_point)) not in (0, n_objectives):
        raise Refusal(
            f"task={name}: the reward has {n_objectives} values, {unlike_objectives(declared)}"
        )
    asked_len = definition.episode_len or (record and record.max_episode_steps)
    return _Facts(factory, asked_len, wrapped_len, n_objectives, observes_float32, termination)


@functools.cache
def _trial(task: "Gym") -> Trial:
    return try_episodes(task.factory, task.episode_len, may_share=not task.is_declared_alone)


class Gym(HostTask):
    """A Gymnasium environment, named by its id. `module:Id` first imports that module."""

    family: ClassVar[str] = "QDaxBrax"
    default_emitter: ClassVar[str] = "ME"

    episode_len: Count = Field(WITHOUT_A_LIMIT, le=1_000_000)
    obs_shape: Size2D | None = None
    """The height and width that images are resized to."""

    @model_validator(mode="before")
    @classmethod
    def _with_its_own_time_limit(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"episode_len": _facts(Source.of(values)).default_len, **values}

    @model_validator(mode="after")
    def _has_images_to_resize(self) -> Self:
        space = self.factory.spaces.observation
        if self.obs_shape and not (self.spec.sees_images and space.shape[2:] in ((), (3,))):
            raise ValueError(f"task.obs_shape resizes grey or RGB images, and {self.name} has none")
        return self

    @classmethod
    def signature(cls, name: str) -> Signature | None:
        if is_import_path(name):
            return None
        creator = _registered(Source(name)).entry_point
        from gymnasium.envs.registration import load_env_creator

        with blaming(f"task={name} cannot be made"):
            found = loose_signature_of(creator if callable(creator) else load_env_creator(creator))
        offered = {key: kind for key, kind in found.parameters.items() if key not in _NOT_KWARGS}
        return found._replace(parameters=offered, fixed=_NOT_KWARGS)

    @property
    def holds_interpreter(self) -> bool:
        return True

    @property
    def factory(self) -> EnvFactory:
        """What makes this task's environments, with any resizing of images."""
        factory = _facts(self.source).factory
        return factory._replace(spaces=factory.spaces._replace(resized=self.obs_shape))

    @property
    def has_its_wrappers_length(self) -> bool:
        """Whether the episodes' length comes only from a `TimeLimit` around the environment."""
        facts = _facts(self.source)
        return not facts.asked_len and facts.wrapped_len == self.episode_len

    @property
    def is_declared_alone(self) -> bool:
        return not _definition(self.source).side_by_side

    @property
    def side_by_side(self) -> bool:
        return _facts(self.source).factory.traits is None or _trial(self).side_by_side

    @property
    def describes_in_float64(self) -> bool:
        is_vector = not (self.spec.sees_images or self.factory.spaces.discrete_observations)
        return (
            self.describes_observations and is_vector and not _facts(self.source).observes_float32
        )

    def check_new_run(self) -> None:
        facts = _facts(self.source)
        is_asked = facts.asked_len or self.episode_len != facts.default_len
        if is_asked and facts.wrapped_len and facts.wrapped_len < self.episode_len:
            raise Refusal(
                f"task={self.name} should play {self.episode_len:,} steps, but it is made with a "
                f"TimeLimit of {facts.wrapped_len:,}. Lower episode_len, or make it with "
                f"max_episode_steps={self.episode_len}"
            )

    def notes(self) -> list[str]:
        if (facts := _facts(self.source)).factory.traits is None:
            return []
        trial, notes = _trial(self), []
        if trial.episode is None:
            return [f"{self.name} failed under random actions, so each rank plays one at a time"]
        if not trial.repeats:
            notes.append(UNREPEATABLE % self.name)
        if trial.shares:
            notes.append(
                f"the environments of {self.name} share a simulator or a generator, so each rank "
                "plays one at a time, which is slower"
            )
        was_cut = len(trial.episode.actions) == self.episode_len == WITHOUT_A_LIMIT
        if was_cut and not (facts.asked_len or trial.episode.outcomes[-1][-2:].any()):
            notes.append(
                f"{self.name} has not ended after {WITHOUT_A_LIMIT:,} steps, where episodes are "
                "cut; for another length, set task.episode_len"
            )
        return notes

    def correction(self) -> str | None:
        if (traits := self.factory.traits) and traits.seeds_generators:
            return "the seed that it gives the global generators led to other numbers"
        return "its episodes disturbed one another" if traits and _trial(self).shares else None

    def fingerprint(self) -> str | None:
        is_stock = ":" not in self.name and not self.kwargs
        if is_stock or not ((trial := _trial(self)).repeats and trial.episode):
            return None
        observations, actions, outcomes, journal = trial.episode
        results = [*observations, *outcomes]
        if np.isfinite(observations[-1]).all() and np.isfinite(outcomes[-1]).all():
            global_generators.seed(self.start_key(0))
            seen = np.stack(observations[:-1])
            results.append(self.describe(seen, np.stack(actions), copy.deepcopy(journal.infos)))
        return with_extras(digest_of(results), [tuple(step) for step in journal.extras[:1]])

    def layout(self) -> dict[str, np.ndarray]:
        return super().layout() | self.factory.spaces.layout()

    @property
    def libraries(self) -> tuple[str, ...]:
        several = self.spec.n_objectives > 1 and find_spec("mo_gymnasium")
        return ("gymnasium", "mo-gymnasium") if several else ("gymnasium",)

    @property
    def spec(self) -> TaskSpec:
        spaces, n_objectives = self.factory.spaces, _facts(self.source).n_objectives
        return TaskSpec(
            observation_shape=spaces.observation_shape,
            action_size=spaces.action_size,
            descriptor_low=(),
            descriptor_high=(),
            qd_offset=0.0,
            discrete_actions=spaces.discrete_actions,
            observation_dtype=spaces.observation_dtype,
            n_objectives=n_objectives,
            observation_space=spaces.composite_observation,
            action_space=spaces.composite_action,
        )

    def environments(self, start_keys: np.ndarray, threads: int) -> GymEnvironments:
        return self.factory.open(start_keys)

    def state_size(self) -> int:
        with contextlib.closing(self.environments(np.zeros((1, 2), np.uint32), 1)) as batch:
            batch.reset()
            return len(batch.save(0)) if saver_for(batch.envs[0]) else super().state_size()

    def termination(self) -> Termination | None:
        return _facts(self.source).termination

    def true_front(self, discount: float) -> np.ndarray:
        with contextlib.closing(self.environments(np.zeros((1, 2), np.uint32), 1)) as batch:
            front = getattr(batch.envs[0].unwrapped, "pareto_front", None)
            if not front or _definition(self.source).reward:  # It is of the environment's own.
                return super().true_front(discount)
            return np.array(front(discount), float)

    def video(self, start_key: np.ndarray, actions: np.ndarray) -> Video | None:
        from PIL import Image

        with contextlib.closing(make(self.source)) as env:
            if "rgb_array" not in env.metadata.get("render_modes", ()):
                return None
            seconds = 1 / env.metadata.get("render_fps", 25)
        maker = functools.partial(make, self.source, render_mode="rgb_array")
        try:
            batch = self.factory._replace(make=maker).open(start_key[None])
            with contextlib.closing(batch):
                batch.reset()
                screens = [Image.fromarray(batch.envs[0].render())]
                for action in actions:
                    batch.step(np.zeros(1, int), action[None])
                    screens.append(Image.fromarray(batch.envs[0].render()))
        except Exception as error:
            raise Refusal(f"{self.name} cannot draw here: {error}") from None
        return Video(len(screens), seconds, screens.__getitem__)
