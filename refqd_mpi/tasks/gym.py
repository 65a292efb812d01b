"""Any environment of Gymnasium or MO-Gymnasium whose spaces are Box or Discrete.

Towers et al., "Gymnasium" (2024). Felten et al., "A Toolkit for Reliable Benchmarking and Research
in Multi-Objective Reinforcement Learning" (NeurIPS 2023).
"""

import contextlib
import functools
import importlib
import os
import warnings
from importlib.util import find_spec
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from refqd_mpi.common.errors import Refusal, missing_extra, nearest
from refqd_mpi.common.own_code import blaming, find, is_import_path
from refqd_mpi.common.settings import Count, Size2D
from refqd_mpi.definitions import GymTask
from refqd_mpi.tasks.base import Film, HostTask, TaskSpec
from refqd_mpi.tasks.gym_games import GymGames, Spaces
from refqd_mpi.tasks.gym_states import saver_for
from refqd_mpi.tasks.terminations import Termination, termination_of

_WITHOUT_A_LIMIT = 1000


def registry(name: str) -> dict[str, Any]:
    """Return Gymnasium's, after importing whatever might register `name`."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")  # It would swallow SIGTERM.
    import gymnasium  # Imported late: robots do not need it.

    module, _, own = name.rpartition(":")
    if module:
        try:
            importlib.import_module(module)
        except Exception as error:
            raise Refusal(f"task={name}: cannot import {module}: {error}") from None
    elif own and own not in gymnasium.registry and find_spec("mo_gymnasium"):
        importlib.import_module("mo_gymnasium")
    return gymnasium.registry


def make(name: str, **options: Any) -> Any:
    """Return a new environment, without a time limit: that is the rollout's."""
    source = _source(name)
    known = registry(source if isinstance(source, str) else "")
    import gymnasium

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About old versions and the spaces' precision.
        if not isinstance(source, str):
            return source(**options)
        return gymnasium.make(
            known[source.rpartition(":")[2]],
            max_episode_steps=-1,
            disable_env_checker=True,
            **options,
        )


def _source(name: str) -> Any:
    """Return an id, or what makes the environment."""
    return find(name, GymTask).env if is_import_path(name) else name


class _Facts(NamedTuple):
    spaces: Spaces
    time_limit: int | None
    n_objectives: int
    termination: Termination | None


def _time_limit(name: str) -> int | None:
    """Refuses an unknown id."""
    limit = find(name, GymTask).episode_len if is_import_path(name) else None
    if not isinstance(source := _source(name), str):
        return limit
    known, own = registry(source), source.rpartition(":")[2]
    if own not in known:
        guess = nearest(own, known)
        hints = [f"Did you mean {guess}?"] if guess else []
        if not find_spec("mo_gymnasium"):
            hints.append(missing_extra("Multi-objective tasks", "morl"))
        raise Refusal(" ".join([f"unknown task {source!r}: Gymnasium has no such id.", *hints]))
    return limit or known[own].max_episode_steps


@functools.cache
def _facts(name: str) -> _Facts:
    time_limit = _time_limit(name)
    with blaming(f"task={name} cannot be made"):
        env = make(name)
    with contextlib.closing(env):
        rewards = (
            env.get_wrapper_attr("reward_space") if env.has_wrapper_attr("reward_space") else None
        )
        n_objectives = rewards.shape[0] if rewards is not None and rewards.shape else 1
        return _Facts(
            Spaces.of(env, name),
            time_limit,
            n_objectives,
            termination_of(env.unwrapped),
        )


class Gym(HostTask):
    """The task's name is the id. `module:Id` first imports a module that registers it."""

    family: ClassVar[str] = "QDaxBrax"
    default_emitter: ClassVar[str] = "ME"

    episode_len: Count = Field(_WITHOUT_A_LIMIT, le=1_000_000)
    obs_shape: Size2D | None = None
    """The height and width that images are resized to."""

    @model_validator(mode="before")
    @classmethod
    def _with_its_own_time_limit(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"episode_len": _facts(values["name"]).time_limit or _WITHOUT_A_LIMIT, **values}

    @model_validator(mode="after")
    def _has_images_to_resize(self) -> Self:
        space = _facts(self.name).spaces.observation
        if self.obs_shape and not (self.spec.sees_images and space.shape[2:] in ((), (3,))):
            raise ValueError(f"task.obs_shape resizes grey or RGB images, and {self.name} has none")
        return self

    @property
    def holds_interpreter(self) -> bool:
        return True

    def layout(self) -> dict[str, np.ndarray]:
        return super().layout() | self._spaces().layout()

    @property
    def libraries(self) -> tuple[str, ...]:
        several = self.spec.n_objectives > 1 and find_spec("mo_gymnasium")
        return ("gymnasium", "mo-gymnasium") if several else ("gymnasium",)

    @property
    def spec(self) -> TaskSpec:
        spaces, n_objectives = self._spaces(), _facts(self.name).n_objectives
        return TaskSpec(
            observation_shape=spaces.observation_shape,
            action_size=spaces.action_size,
            descriptor_low=(),
            descriptor_high=(),
            qd_offset=0.0,
            discrete_actions=spaces.discrete_actions,
            observation_dtype=spaces.observation_dtype,
            n_objectives=n_objectives,
        )

    def games(self, start_keys: np.ndarray, threads: int) -> GymGames:
        return GymGames(functools.partial(make, self.name), self._spaces(), start_keys)

    def state_size(self) -> int:
        with contextlib.closing(self.games(np.zeros((1, 2), np.uint32), 1)) as games:
            games.reset()
            return len(games.save(0)) if saver_for(games.envs[0]) else super().state_size()

    def termination(self) -> Termination | None:
        return _facts(self.name).termination

    def true_front(self, discount: float) -> np.ndarray:
        with contextlib.closing(self.games(np.zeros((1, 2), np.uint32), 1)) as games:
            front = getattr(games.envs[0].unwrapped, "pareto_front", None)
            return np.array(front(discount), float) if front else super().true_front(discount)

    def film(self, start_key: np.ndarray, actions: np.ndarray) -> Film | None:
        from PIL import Image

        with contextlib.closing(make(self.name)) as env:
            if "rgb_array" not in env.metadata.get("render_modes", ()):
                return None
            seconds = 1 / env.metadata.get("render_fps", 25)
        maker = functools.partial(make, self.name, render_mode="rgb_array")
        try:
            games = GymGames(maker, self._spaces(), start_key[None])
            with contextlib.closing(games):
                games.reset()
                screens = [Image.fromarray(games.envs[0].render())]
                for action in actions:
                    games.step(np.zeros(1, int), action[None])
                    screens.append(Image.fromarray(games.envs[0].render()))
        except Exception as error:
            raise Refusal(f"{self.name} cannot draw here: {error}") from None
        return Film(len(screens), seconds, screens.__getitem__)

    def _spaces(self) -> Spaces:
        return _facts(self.name).spaces._replace(resized=self.obs_shape)
