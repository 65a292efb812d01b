"""A chunk of genotypes through a task's function."""

import numpy as np

from refqd_mpi.common.trees import Arrays
from refqd_mpi.evaluator.rollout import Evaluations
from refqd_mpi.rollout.base import TaskRollout, starts_of
from refqd_mpi.tasks.functions import VectorTask
from refqd_mpi.tasks.scorer import Scorer


class FunctionRollout(TaskRollout):
    """Scores a task that is a function of a vector."""

    engine_name, chunks_at_once = "xla", 1

    def __init__(self, task: VectorTask, chunk_size: int) -> None:
        self.spec, self.chunk_size = task.spec, chunk_size
        self.is_separable = not (task.definition.jit or task.definition.batched)
        self._score: Scorer = task.scorer(chunk_size)

    def play(
        self,
        genotypes: np.ndarray,
        context: Arrays,
        transitions: bool = False,
        start_keys: np.ndarray | None = None,
        rows: np.ndarray | None = None,
    ) -> Evaluations:
        keys = starts_of(len(genotypes), context, start_keys)
        copies = genotypes.copy()  # The function may alter them.
        fitness, descriptors, steps = self._score(copies, keys, context.get("chunk_ends"))
        with np.errstate(over="ignore"):
            fitness = fitness.astype(self.spec.fitness_dtype)
            descriptors = descriptors.astype(np.float32)
        failed = ~(np.isfinite(fitness) & np.isfinite(descriptors).all(axis=1))
        fitness[failed], descriptors[failed] = -np.inf, 0
        return Evaluations(fitness, descriptors, steps.astype(np.int32), [])
