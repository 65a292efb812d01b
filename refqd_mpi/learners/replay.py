"""A first-in-first-out buffer of live steps, on the host, that keeps each observation once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from refqd_mpi.common.trees import Arrays


class Minibatch(NamedTuple):
    """Transitions with any leading axes. The flags are 0.0 or 1.0."""

    observation: Any
    action: Any
    reward: Any
    next_observation: Any
    """Where `done`, the step's own observation: never another episode's, and never to be used."""
    done: Any
    truncated: Any


class ReplayBuffer:
    """The newest transitions. The buffer changes in place, since it is too large to copy."""

    def __init__(self, capacity: int, dtype: np.dtype[Any]) -> None:
        """`dtype` is a `transition_dtype`."""
        self.capacity, self._rows = capacity, np.zeros(capacity, dtype)
        self._appended = 0

    def __len__(self) -> int:
        return min(self._appended, self.capacity)

    def append(self, episodes: Sequence[np.ndarray]) -> None:
        """Add whole episodes. The newest row is then `done`, so it never leads to the oldest."""
        capacity = self.capacity
        for episode in map(np.asarray, episodes):
            assert len(episode) == 0 or episode["done"][-1], "an episode must end with done"
            kept = episode[-capacity:]
            self._appended += len(episode)
            start = (self._appended - len(kept)) % capacity
            before_wrap = kept[: capacity - start]
            self._rows[start : start + len(before_wrap)] = before_wrap
            self._rows[: len(kept) - len(before_wrap)] = kept[len(before_wrap) :]

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """Return indices for `take`, drawn uniformly with replacement."""
        return rng.integers(len(self), size=shape)

    def take(self, indices: np.ndarray) -> Minibatch:
        """Return the transitions at these indices, with the indices' shape as leading axes."""
        rows = self._rows.take(indices)
        following = np.where(rows["done"], indices, (indices + 1) % self.capacity)
        return Minibatch(
            observation=np.ascontiguousarray(rows["observation"]),
            action=np.ascontiguousarray(rows["action"]),
            reward=np.ascontiguousarray(rows["reward"]),
            next_observation=self._rows["observation"][following],
            done=rows["done"].astype(np.float32),
            truncated=rows["truncated"].astype(np.float32),
        )

    def save(self, prefix: str) -> dict[str, np.ndarray]:
        """Return the buffer's arrays for a checkpoint, named under `prefix`. They are no copies."""
        return {
            f"{prefix}/rows": self._rows[: len(self)],
            f"{prefix}/appended": np.array(self._appended, np.int64),
        }

    def restore(self, prefix: str, arrays: Arrays) -> None:
        """Fill the buffer from the arrays that `save` returned."""
        self._appended = int(arrays[f"{prefix}/appended"])
        self._rows[: len(self)] = arrays[f"{prefix}/rows"]
