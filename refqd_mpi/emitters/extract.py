"""`emitter=Extract-ME`: iso-line variation on an archive that keeps replaying its entries."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from refqd_mpi.archives.base import Archive
from refqd_mpi.archives.cell_archive import CellArchive
from refqd_mpi.archives.cells import Cells
from refqd_mpi.archives.extract_archive import ExtractArchive
from refqd_mpi.common.settings import Count
from refqd_mpi.emitters.base import Emitter
from refqd_mpi.emitters.genetic import GeneticEmitter, IsoLineSettings
from refqd_mpi.emitters.settings import EmitterSettings, Samples
from refqd_mpi.policies.policy import Policy
from refqd_mpi.tasks.base import TaskSpec

_MOST_EXTRACTED = 2048


class ExtractSettings(IsoLineSettings, EmitterSettings):
    """Unless `n_extracted` is set, replays take a quarter of a generation's episodes."""

    task_defaults: ClassVar[Mapping[str, bool]] = {"random_starts": True}

    env_batch_size: Count = 384
    samples: Samples = 2
    depth: Annotated[Count, Field(le=1000)] = 8
    n_extracted: Count | None = None

    def build(self, spec: TaskSpec, policy: Policy) -> Emitter:
        return GeneticEmitter(self, self.env_batch_size, spec.genotype_scales)

    def archive(self, spec: TaskSpec, cells: Cells, dtype: np.dtype) -> Archive:
        deep = CellArchive.empty(cells, dtype, self.depth)
        n_slots = self.capacity(len(cells)) + self.env_batch_size
        return ExtractArchive.empty(deep, n_slots, self.extraction_cost, self.samples)

    def capacity(self, n_cells: int) -> int:
        return n_cells * self.depth

    @property
    def extraction_cost(self) -> int:
        a_third = max(1, self.env_batch_size * self.samples // 3)
        return self.n_extracted or min(a_third, _MOST_EXTRACTED)

    @property
    def replay_samples(self) -> int:
        return 1

    @property
    def capacity_settings(self) -> str:
        return "framework.n_centroids, emitter.depth"
