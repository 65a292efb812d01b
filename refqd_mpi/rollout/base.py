"""What all rollouts of a task share."""

from typing import Any, Protocol

import numpy as np

from refqd_mpi.common.trees import Arrays
from refqd_mpi.evaluator.rollout import Rollout, declare_fields
from refqd_mpi.rollout.transitions import transition_dtype
from refqd_mpi.tasks.base import TaskSpec


class TaskRollout(Rollout, Protocol):
    """Plays one episode of a task for each genotype, as a head on `context["trunk"]`.

    The fitness is the sum of the live rewards, for each objective. Where anything in an episode was
    not finite, all of the fitness is -inf and the descriptor is zero.
    """

    spec: TaskSpec
    engine_name: str

    @property
    def fields(self) -> np.dtype[Any]:
        spec = self.spec
        return declare_fields((spec.fitness_dtype, spec.reward_shape), spec.descriptor_size)

    @property
    def transition_dtype(self) -> np.dtype[Any]:
        return transition_dtype(self.spec)


def mark_failures(fitness: np.ndarray, descriptors: np.ndarray, sound: Any = True) -> np.ndarray:
    """Overwrite the scores that are not finite, or not `sound`. Return (n,) flags for the rest."""
    sound = sound & np.isfinite(np.column_stack([fitness, descriptors])).all(axis=1)
    fitness[~sound], descriptors[~sound] = -np.inf, 0
    return sound


def count_of(genotypes: Any, rows: np.ndarray | None) -> int:
    """Return how many genotypes `play` was given. A chunk on a GPU has spare ones."""
    return len(genotypes if rows is None else rows)


def starts_of(n: int, context: Arrays, start_keys: np.ndarray | None) -> np.ndarray:
    """Return the (n, 2) `start_keys` or, if there are none, n copies of the context's key."""
    return context["start_key"][None].repeat(n, axis=0) if start_keys is None else start_keys
