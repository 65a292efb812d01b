"""Gymnasium's environments as `Games`: flat observations, and actions in [-1, 1] or from 0."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from refqd_mpi.common.errors import Refusal
from refqd_mpi.tasks.base import Games
from refqd_mpi.tasks.gym_states import load_state, save_state


class Spaces(NamedTuple):
    """A Discrete observation is one-hot. Images stay bytes."""

    observation: Any
    action: Any
    resized: tuple[int, int] | None = None

    @staticmethod
    def of(env: Any, name: str) -> "Spaces":
        from gymnasium.spaces import Box, Discrete

        spaces = Spaces(env.observation_space, env.action_space)
        for kind, space in zip(("observation", "action"), spaces, strict=False):
            if not isinstance(space, Box | Discrete):
                raise Refusal(
                    f"task={name} has a {type(space).__name__} {kind} space; only Box and "
                    "Discrete are supported"
                )
        action = spaces.action
        if isinstance(action, Box) and not (action.is_bounded() and action.dtype.kind == "f"):
            raise Refusal(
                f"task={name} has the action space {action}; a Box must be bounded floats"
            )
        return spaces

    @property
    def observation_shape(self) -> tuple[int, ...]:
        space = self.observation
        if self.resized:
            return (*self.resized, *space.shape[2:])
        return (int(space.n),) if hasattr(space, "n") else tuple(space.shape) or (1,)

    @property
    def observation_dtype(self) -> type:
        is_image = self.observation.dtype == np.uint8 and len(self.observation.shape) > 1
        return np.uint8 if is_image else np.float32

    @property
    def discrete_actions(self) -> bool:
        return hasattr(self.action, "n")

    @property
    def action_size(self) -> int:
        return int(self.action.n) if self.discrete_actions else self.action.low.size

    def observed(self, observations: Any) -> np.ndarray:
        space = self.observation
        if hasattr(space, "n"):
            places = np.array(observations)[:, None] - space.start
            return (places == np.arange(space.n)).astype(np.float32)
        if self.resized:
            from PIL import Image

            size, method = self.resized[::-1], Image.Resampling.BOX
            observations = [Image.fromarray(x).resize(size, method) for x in observations]
        return np.array(observations, self.observation_dtype).reshape(len(observations), -1)

    def as_given(self, observed: np.ndarray) -> np.ndarray:
        """Undo `observed`, but for any resizing."""
        if hasattr(self.observation, "n"):
            return observed.argmax(axis=1) + self.observation.start
        return observed.reshape(-1, *self.observation_shape)

    def layout(self) -> dict[str, np.ndarray]:
        """Return what it takes to do without the spaces, and only plain arrays."""
        spaces = {"observation": self.observation, "action": self.action}
        starts = {f"{k}_start": np.array(x.start) for k, x in spaces.items() if hasattr(x, "n")}
        if self.discrete_actions:
            return starts
        return starts | {"action_low": self.action.low, "action_high": self.action.high}

    def taken(self, actions: np.ndarray) -> Any:
        space = self.action
        if self.discrete_actions:
            return (actions + space.start).tolist()
        return to_bounds(actions, space.low, space.high)


def to_bounds(actions: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Scale (n, size) actions in [-1, 1] to a Box's bounds, shape and type."""
    middle, reach = (high.astype(float) + low) / 2, (high.astype(float) - low) / 2
    return (middle + actions.reshape(-1, *low.shape) * reach).clip(low, high).astype(low.dtype)


def seed_of(key: np.ndarray) -> int:
    return int(key[0]) << 32 | int(key[1])


class GymGames(Games):
    """Always new environments, so that none can remember an earlier policy.

    Some, such as Minecart, draw from NumPy's or Python's global generator. For the time of a call
    NumPy's is the game's own, and Python's is seeded by the call.
    """

    def __init__(self, make: Callable[[], Any], spaces: Spaces, start_keys: np.ndarray) -> None:
        self._spaces, self._seeds, self._calls = spaces, list(map(seed_of, start_keys)), 0
        self._generators = [np.random.SFC64(seed) for seed in self._seeds]
        self._callers_randomness, self.envs = random.getstate(), []
        with self._own_randomness():
            for generator in self._generators:
                set_bit_generator(generator)
                self.envs.append(make())

    def reset(self) -> np.ndarray:
        return np.stack([self.restart(game) for game in range(len(self.envs))])

    def restart(self, game: int) -> np.ndarray:
        with self._own_randomness():
            set_bit_generator(self._generators[game])
            random.seed(self._seeds[game])
            return self._spaces.observed([self.envs[game].reset(seed=self._seeds[game])[0]])[0]

    def step(self, games: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        outcomes, self._calls = [], self._calls + 1
        with self._own_randomness():
            for game, action in zip(games.tolist(), self._spaces.taken(actions), strict=True):
                set_bit_generator(self._generators[game])
                outcomes.append(self.envs[game].step(action))
        observations, rewards, terminated, truncated, _ = zip(*outcomes, strict=True)
        return (
            self._spaces.observed(observations),
            np.array(rewards, np.float64),
            np.array(terminated, bool),
            np.array(truncated, bool),
        )

    def save(self, game: int) -> np.ndarray:
        return save_state(self.envs[game])

    def load(self, game: int, state: np.ndarray) -> None:
        load_state(self.envs[game], state)

    def close(self) -> None:
        for env in self.envs:
            env.close()
        random.setstate(self._callers_randomness)

    @contextlib.contextmanager
    def _own_randomness(self) -> Iterator[None]:
        numpys = get_bit_generator()
        random.seed(self._seeds[0] + (self._calls << 64))
        try:
            yield
        finally:
            set_bit_generator(numpys)
