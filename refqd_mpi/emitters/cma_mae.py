"""`emitter=CMA-MAE` and its variants for networks: CMA-ME against rising thresholds.

Fontaine and Nikolaidis, "Covariance Matrix Adaptation MAP-Annealing" (GECCO 2023). Tjanaka,
Fontaine, Lee, Kalkar and Nikolaidis, "Training Diverse High-Dimensional Controllers by Scaling
Covariance Matrix Adaptation MAP-Annealing" (IEEE RA-L 2023).
"""

from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from refqd_mpi.archives.base import Archive
from refqd_mpi.archives.cells import Cells
from refqd_mpi.archives.threshold_archive import ThresholdArchive
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.settings import Count, Fraction
from refqd_mpi.emitters.cma_me import CMAMESettings
from refqd_mpi.emitters.cma_rules import Ranker, RestartRule, SelectionRule
from refqd_mpi.emitters.evolution_strategy import Strategy
from refqd_mpi.emitters.lm_ma_es import LMMA
from refqd_mpi.emitters.sep_cma_es import SepCMA
from refqd_mpi.tasks.base import TaskSpec

_MOST_VECTORS = 200
"""Each vector of LM-MA-ES learns a quarter as fast as the one before, so more would do nothing."""


class CMAMAESettings(CMAMESettings):
    """Without a `threshold_min`, it is the fitness at which a cell adds nothing to the QD score."""

    ranker: Ranker = "imp"
    selection_rule: SelectionRule = "mu"
    restart_rule: RestartRule = "basic"
    archive_learning_rate: Fraction = 0.01
    threshold_min: Annotated[float, Field(ge=-1e30, le=1e30)] | None = None

    def archive(self, spec: TaskSpec, cells: Cells, dtype: np.dtype) -> Archive:
        # Not -qd_offset, which a message would print as -0.
        minimum = 0 - spec.qd_offset if self.threshold_min is None else self.threshold_min
        return ThresholdArchive.empty(cells, dtype, self.archive_learning_rate, minimum)

    def capacity(self, n_cells: int) -> int:
        return 2 * n_cells  # A cell's occupant need not be its fittest.


class SepCMAMAESettings(CMAMAESettings):
    """`emitter=sep-CMA-MAE`, with its paper's settings for the robots."""

    children_each: ClassVar[int] = 40

    env_batch_size: Count = 5 * children_each
    archive_learning_rate: Fraction = 0.001

    def strategy(self, size: int, n_children: int, sigma0: float) -> Strategy:
        return SepCMA(size, n_children, sigma0)


class LMMAMAESettings(SepCMAMAESettings):
    """`emitter=LM-MA-MAE`. Without `n_vectors`, a strategy keeps one for each of its children."""

    n_vectors: Annotated[Count, Field(le=_MOST_VECTORS)] | None = None

    def strategy(self, size: int, n_children: int, sigma0: float) -> Strategy:
        if size < 2 * n_children:
            raise Refusal(
                f"emitter={self.name} needs genotypes with twice as many values as an evolution "
                f"strategy has children, which is {n_children}, and these have {size}; use "
                "emitter=CMA-MAE, which is made for short ones"
            )
        return LMMA(size, n_children, sigma0, self.n_vectors or min(n_children, _MOST_VECTORS))
