"""Atari games on EnvPool, described by how often kinds of action are taken.

Bellemare et al., "The Arcade Learning Environment" (JAIR 2013). Weng et al., "EnvPool"
(NeurIPS 2022 Datasets and Benchmarks).
"""

import functools
from importlib.util import find_spec
from types import ModuleType
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from refqd_mpi.common.errors import Refusal, missing_extra, nearest
from refqd_mpi.common.settings import AS_TUPLE, Count, Natural, Size2D
from refqd_mpi.tasks.base import Environments, HostTask, TaskSpec, Video

_SCREEN = (210, 160)
_LARGEST_SEED = 2**31 - 1
_NO_OP = 0
_SECONDS_PER_STEP = 4 / 60
_MEANINGS = {
    ("Pong-v5", (2, 3, 4, 5)): "steps that move",
    ("Boxing-v5", (1, *range(10, 18))): "steps that punch",
    ("Boxing-v5", tuple(range(2, 18))): "steps that move",
}

Actions = Annotated[tuple[Natural, ...], AS_TUPLE]


def _envpool() -> ModuleType:
    if not getattr(find_spec("envpool"), "origin", None):
        raise Refusal(missing_extra("Atari tasks", "atari"))
    import envpool  # Imported late: it is optional, and takes seconds.

    return envpool


def game_names() -> list[str]:
    """Return the names of EnvPool's Atari games."""
    specs = _envpool().registration.registry.specs
    return [name for name, (module, *_) in specs.items() if module == "envpool.atari"]


@functools.cache
def _count_actions(game: str) -> int:
    envpool, games = _envpool(), game_names()
    if game not in games:
        guess = nearest(game, games)
        hint = f"Did you mean {guess}?" if guess else f"Its games are {', '.join(games)}"
        raise Refusal(f"unknown task {game!r}: EnvPool has no such Atari game. {hint}")
    return int(envpool.make_spec(game).action_spec().num_values)


class Atari(HostTask):
    """An Atari game, named as in EnvPool."""

    family: ClassVar[str] = "Atari"
    process_bytes: ClassVar[int] = 370_000_000

    episode_len: Count = Field(2000, le=1_000_000)
    log_period: Count = 2
    reeval_period: Count = 5
    obs_shape: Size2D = (84, 84)
    episodic_life: bool = True
    descriptor: Annotated[tuple[Actions, ...], AS_TUPLE, Field(max_length=32)] = ()
    """For each dimension, the actions whose share of the steps it is."""
    qd_offset: float = 0.0

    @model_validator(mode="after")
    def _suits_the_game(self) -> Self:
        n_actions = _count_actions(self.name)
        if any(size > most for size, most in zip(self.obs_shape, _SCREEN, strict=True)):
            raise ValueError(f"task.obs_shape must fit in the screen's {list(_SCREEN)}")
        offered = f"{self.name} has the actions 0 to {n_actions - 1}"
        for actions in self.descriptor:
            if not set() < set(actions) < set(range(n_actions)):
                raise ValueError(
                    f"task.descriptor has {list(actions)}, but each of its lists needs some of the "
                    f"game's actions and not all. {offered}"
                )
        return self

    @property
    def spec(self) -> TaskSpec:
        return TaskSpec(
            observation_shape=self.obs_shape,
            action_size=_count_actions(self.name),
            descriptor_low=(0.0,) * len(self.descriptor),
            descriptor_high=(1.0,) * len(self.descriptor),
            descriptor_names=tuple(map(self._name_of, self.descriptor)),
            qd_offset=self.qd_offset,
            discrete_actions=True,
            observation_dtype=np.uint8,
        )

    def _name_of(self, actions: tuple[int, ...]) -> str:
        listed = f"actions {','.join(map(str, actions))}"
        return f"share of {_MEANINGS.get((self.name, actions), listed)}"

    @property
    def libraries(self) -> tuple[str, ...]:
        return ("envpool",)

    def require_descriptor(self) -> None:
        if not self.descriptor:
            raise Refusal(
                "task.descriptor is needed: for each dimension, the actions whose share of the "
                f"steps it is, such as [[1],[2,3]]. {self.name} has the actions 0 to "
                f"{self.spec.action_size - 1}"
            )

    def start_key(self, seed: int) -> np.ndarray:
        """Return a key that holds the run's seed, so that no two runs share a game's seed."""
        if seed > _LARGEST_SEED:
            raise Refusal(f"seed={seed} is more than EnvPool takes; the most is {_LARGEST_SEED}")
        return np.array([0, seed], np.uint32)

    def environments(self, start_keys: np.ndarray, threads: int) -> "AtariEnvironments":
        return AtariEnvironments(self._pool(start_keys, threads, self.obs_shape))

    def video(self, start_key: np.ndarray, actions: np.ndarray) -> Video:
        from PIL import Image

        pool = self._pool(start_key[None], 1, _SCREEN, gray_scale=False)
        screens = [pool.reset()[0][0], *(pool.step(action[None])[0][0] for action in actions)]

        def draw(step: int) -> Image.Image:
            screen = Image.fromarray(screens[step].transpose(1, 2, 0))
            return screen.resize((2 * screen.width, 2 * screen.height), Image.Resampling.NEAREST)

        return Video(len(screens), _SECONDS_PER_STEP, draw)

    def _pool(self, keys: np.ndarray, threads: int, shape: tuple[int, int], **options: Any) -> Any:
        # Always a new pool. A used one draws another number of no-ops at each reset, which
        # would make a score depend on the policies before it.
        return _envpool().make(
            self.name,
            env_type="gymnasium",
            num_envs=len(keys),
            num_threads=min(threads, len(keys)),
            env_seed=(keys[:, 1] & _LARGEST_SEED).tolist(),
            max_episode_steps=self.episode_len + 1,  # The time limit is the rollout's.
            episodic_life=self.episodic_life,
            stack_num=1,
            img_height=shape[0],
            img_width=shape[1],
            **options,
        )

    def describe(
        self, observations: np.ndarray, actions: np.ndarray, infos: Any = ()
    ) -> np.ndarray:
        # As in RefQD, each step counts the action before it.
        counted = np.append(_NO_OP, actions[:-1])
        return np.array([np.isin(counted, kind).mean() for kind in self.descriptor], np.float32)


class AtariEnvironments(Environments):
    """A batch of games in one EnvPool pool, whose frames are returned flat."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool

    def reset(self) -> np.ndarray:
        frames, _ = self._pool.reset()
        return frames.reshape(len(frames), -1)

    def step(self, indices: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        frames, rewards, terminated, truncated, _ = self._pool.step(
            actions, indices.astype(np.int32)
        )
        return frames.reshape(len(frames), -1), rewards, terminated, truncated

    def close(self) -> None:
        self._pool.close()
