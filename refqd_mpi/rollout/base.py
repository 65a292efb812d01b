"""What a worker needs of a rollout."""

from typing import NamedTuple, Protocol

import numpy as np

from refqd_mpi.common.trees import Arrays
from refqd_mpi.tasks.base import TaskSpec


class Episodes(NamedTuple):
    """One episode for each of n policies."""

    fitness: np.ndarray
    """(n,) sums of live rewards; -inf where anything in the episode was not finite."""
    descriptors: np.ndarray
    """(n, descriptor size); zero where the fitness is -inf."""
    steps: np.ndarray
    """(n,) live steps."""
    transitions: list[np.ndarray]
    """Each episode's live steps, if asked for. An episode whose fitness is -inf has none."""


class Player(Protocol):
    spec: TaskSpec
    chunk_size: int
    engine_name: str

    def play(self, genotypes: np.ndarray, context: Arrays, transitions: bool = False) -> Episodes:
        """Play (n, weights) heads on `context["trunk"]`, all from `context["start_key"]`."""
