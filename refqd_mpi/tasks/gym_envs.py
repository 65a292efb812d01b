"""A batch of Gymnasium's environments, with flat observations and a policy's actions."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refqd_mpi.tasks.base import Environments
from refqd_mpi.tasks.gym_spaces import Spaces
from refqd_mpi.tasks.gym_states import load_state, save_state


class GymEnvironments(Environments):
    """A batch of environments, which are always new, so that none remembers an earlier policy.

    This class trusts them to follow Gymnasium's rules, as Gymnasium's own do.
    """

    def __init__(self, make: Callable[[], Any], spaces: Spaces, seeds: Sequence[int]) -> None:
        self._make, self._spaces, self._seeds = make, spaces, seeds
        self._latest: list[Any] = [None] * len(seeds)
        self.envs: list[Any] = []
        with self._calling(), contextlib.ExitStack() as if_one_fails:
            for index in range(len(seeds)):
                self.envs.append(self._new(index))
                if_one_fails.callback(self.envs[-1].close)
            if_one_fails.pop_all()

    def reset(self) -> np.ndarray:
        return np.stack([self.restart(index) for index in range(len(self.envs))])

    def restart(self, index: int) -> np.ndarray:
        with self._calling():
            self._latest[index] = self._reset(index)
        return self._spaces.flatten_observations([self._latest[index]])[0]

    def step(self, indices: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        chosen = indices.tolist()
        with self._calling():
            outcomes = list(map(self._step, chosen, self._spaces.env_actions(actions)))
        observations, rewards, terminated, truncated, _ = zip(*outcomes, strict=True)
        for index, observation in zip(chosen, observations, strict=True):
            self._latest[index] = observation
        return (
            self._spaces.flatten_observations(observations),
            np.array(rewards, np.float64),
            np.array(terminated, bool),
            np.array(truncated, bool),
        )

    def unrounded(self, indices: np.ndarray) -> np.ndarray:
        return np.array([self._latest[index] for index in indices], float).reshape(len(indices), -1)

    def observation_dtype(self, index: int) -> np.dtype[Any]:
        """Return the type of the latest observation, which need not be that of its space."""
        return np.asarray(self._latest[index]).dtype

    def save(self, index: int) -> np.ndarray:
        return save_state(self.envs[index])

    def load(self, index: int, state: np.ndarray) -> None:
        load_state(self.envs[index], state)

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _calling(self) -> contextlib.AbstractContextManager[None]:
        """Encloses the three methods below."""
        return contextlib.nullcontext()

    def _new(self, index: int) -> Any:
        return self._make()

    def _reset(self, index: int) -> Any:
        return self.envs[index].reset(seed=self._seeds[index])[0]

    def _step(self, index: int, action: Any) -> tuple[Any, ...]:
        return self.envs[index].step(action)
