"""Chunks of genotypes through a task's function."""

import numpy as np

from refqd_mpi.common.extras import only_where
from refqd_mpi.common.trees import Arrays
from refqd_mpi.evaluator.rollout import CHUNK_ENDS, Evaluations
from refqd_mpi.rollout.base import TaskRollout, mark_failures, starts_of
from refqd_mpi.tasks.functions import VectorTask
from refqd_mpi.tasks.scorer import Scorer

_POOL_VALUES = 2**17
"""The values of the genotypes in one call of `play`, which then stay in the processor's cache."""


class FunctionRollout(TaskRollout):
    """Scores a task that is a function of a vector."""

    engine_name = "xla"

    def __init__(self, task: VectorTask, chunk_size: int) -> None:
        self.spec, self.chunk_size = task.spec, chunk_size
        self.chunks_at_once = max(1, _POOL_VALUES // (chunk_size * task.definition.size))
        self.is_separable = task.is_separable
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
        given = genotypes.copy() if self._score.may_alter_genotypes else genotypes
        fitness, descriptors, steps, _, extras = self._score(given, keys, context.get(CHUNK_ENDS))
        with np.errstate(over="ignore"):
            fitness = fitness.astype(self.spec.fitness_dtype)
            descriptors = descriptors.astype(np.float32)
        if not (np.isfinite(fitness).all() and np.isfinite(descriptors).all()):
            extras = only_where(mark_failures(fitness, descriptors), extras)
        return Evaluations(fitness, descriptors, steps.astype(np.int32), [], extras)
