"""The steps of episodes, as they travel and as a replay buffer keeps them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array

from refqd_mpi.common.extras import only_where
from refqd_mpi.evaluator.rollout import Evaluations
from refqd_mpi.rollout.episode import EpisodeStats
from refqd_mpi.tasks.base import TaskSpec
from refqd_mpi.tasks.extras import unpacked

RECORDED = ("observation", "action", "reward")
"""The fields of a transition that a rollout writes as it goes. The flags follow from its end."""


def transition_dtype(spec: TaskSpec) -> np.dtype[Any]:
    """Return the record of one live step.

    An episode is a run of these, of which only the last is `done`. A step's next
    observation is the next record's; nothing may bootstrap from a `done` step, so it needs
    none. `truncated` says that the time limit, not the task, ended the episode.
    """
    return np.dtype(
        [
            ("observation", spec.observation_dtype, (spec.observation_size,)),
            ("action", np.int32 if spec.discrete_actions else (np.float32, (spec.action_size,))),
            ("reward", np.float32, spec.reward_shape),
            ("done", np.bool_),
            ("truncated", np.bool_),
        ]
    )


@dataclass(frozen=True, eq=False)
class DeviceEpisode:
    """An episode's transitions, while they are on a GPU. `np.asarray` downloads them."""

    record: dict[str, Array]
    """The (episode length, episodes, ...) values of its whole chunk."""
    column: int
    length: int
    is_truncated: bool
    dtype: np.dtype[Any]

    def __len__(self) -> int:
        return self.length

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        rows = np.zeros(self.length, self.dtype)
        for name, values in self.record.items():  # JAX keeps what it has downloaded.
            rows[name] = np.asarray(values)[: self.length, self.column]
        rows["done"][-1:], rows["truncated"][-1:] = True, self.is_truncated
        return rows


def device_episodes(stats: EpisodeStats, record: dict[str, Array], spec: TaskSpec) -> list[Any]:
    """Return a `DeviceEpisode` for each of n finished episodes."""
    ends = zip((stats.steps * stats.finite).tolist(), stats.running.tolist(), strict=True)
    dtype = transition_dtype(spec)
    return [DeviceEpisode(record, column, *end, dtype) for column, end in enumerate(ends)]


def episodes_of(stats: EpisodeStats, records: np.ndarray | None, spec: TaskSpec) -> Evaluations:
    """Return the results of n finished episodes, and set the flags in their (n, length) records."""
    finite, steps = np.asarray(stats.finite), np.asarray(stats.steps)
    transitions = []
    if records is not None:
        lengths = np.where(finite, steps, 0)
        transitions = [rows[:length] for rows, length in zip(records, lengths, strict=True)]
        for rows, running in zip(transitions, stats.running, strict=True):
            rows["done"][-1:], rows["truncated"][-1:] = True, running
    return Evaluations(
        fitness=np.where(finite, stats.fitness.T, np.float32(-np.inf)).T,
        descriptors=np.where(finite[:, None], stats.descriptor, np.float32(0)),
        steps=steps,
        transitions=transitions,
        extras=only_where(finite, unpacked(spec.extras, np.asarray(stats.extras), steps)),
    )
