"""`emitter=DNS`: iso-line variation on the population of Dominated Novelty Search."""

import numpy as np

from refqd_mpi.archives.base import Archive
from refqd_mpi.archives.cells import Cells
from refqd_mpi.archives.dominated_novelty import DominatedNoveltyArchive
from refqd_mpi.common.settings import Count
from refqd_mpi.emitters.base import Emitter
from refqd_mpi.emitters.genetic import GeneticEmitter, IsoLineSettings
from refqd_mpi.emitters.settings import EmitterSettings
from refqd_mpi.policies.policy import Policy
from refqd_mpi.tasks.base import TaskSpec


class DominatedNoveltySettings(IsoLineSettings, EmitterSettings):
    """Unless `population_size` is set, the population is as large as the run has cells."""

    env_batch_size: Count = 256
    population_size: Count | None = None
    n_neighbors: Count = 3

    def build(self, spec: TaskSpec, policy: Policy) -> Emitter:
        return GeneticEmitter(self, self.env_batch_size, spec.genotype_scales)

    def archive(self, spec: TaskSpec, cells: Cells, dtype: np.dtype) -> Archive:
        capacity = self.capacity(len(cells))
        return DominatedNoveltyArchive.empty(capacity, self.n_neighbors, cells.scale, dtype)

    def capacity(self, n_cells: int) -> int:
        return self.population_size or n_cells

    @property
    def capacity_settings(self) -> str:
        return "emitter.population_size"
