"""`emitter=CMA-ME`: several CMA-ES that seek new cells, and then their children's lead over elites.

Fontaine, Togelius, Nikolaidis and Hoover, "Covariance Matrix Adaptation for the Rapid Illumination
of Behavior Space" (GECCO 2020).
"""

import math
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from refqd_mpi.archives.base import Archive
from refqd_mpi.archives.cell_archive import CellArchive
from refqd_mpi.archives.cells import Cells
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.settings import Count, Positive
from refqd_mpi.emitters.base import Emitter
from refqd_mpi.emitters.cma_es import CMA
from refqd_mpi.emitters.cma_rules import Ranker, RestartRule, Rules, SelectionRule
from refqd_mpi.emitters.evolution_strategy import Strategy, StrategyEmitter
from refqd_mpi.emitters.settings import EmitterSettings
from refqd_mpi.policies.policy import Policy
from refqd_mpi.tasks.base import START_SHARE, TaskSpec

_MOST_EMITTERS = 10_000
_MOST_VALUES = 5_000
"""The longest genotype. One sample of it takes 25 million products, and one strategy 500 MB."""


class CMAMESettings(EmitterSettings):
    """The settings that are None follow from the batch or the task."""

    children_each: ClassVar[int] = 36
    """What decides the number of strategies, unless that is given."""

    env_batch_size: Count = 15 * children_each
    n_emitters: Annotated[Count, Field(le=_MOST_EMITTERS)] | None = None
    sigma0: Positive | None = None
    ranker: Ranker = "2imp"
    selection_rule: SelectionRule = "filter"
    restart_rule: RestartRule = "no_improvement"
    restart_period: Count | None = None

    def build(self, spec: TaskSpec, policy: Policy) -> Emitter:
        size = policy.head.n_weights
        start = None if spec.genotype_start is None else np.array(spec.genotype_start)
        (unit, sigma0), shares = self._unit_and_sigma0(spec), self._shares()
        strategies = {share: self.strategy(size, share, sigma0) for share in sorted(set(shares))}
        rules = Rules(self.ranker, self.selection_rule, self.restart_rule, self.restart_period)
        widths = np.subtract(spec.descriptor_high, spec.descriptor_low, dtype=np.float64)
        return StrategyEmitter([strategies[share] for share in shares], rules, widths, unit, start)

    def strategy(self, size: int, n_children: int, sigma0: float) -> Strategy:
        """Return one evolution strategy, or raise a `Refusal` if it does not suit that `size`."""
        if size > _MOST_VALUES:
            raise Refusal(
                f"emitter={self.name} adapts a full covariance matrix, so it takes genotypes of at "
                f"most {_MOST_VALUES:,} values, and these have {size:,}; use emitter=sep-CMA-MAE "
                "or emitter=LM-MA-MAE, which are made for long ones"
            )
        return CMA(size, n_children, sigma0)

    def archive(self, spec: TaskSpec, cells: Cells, dtype: np.dtype) -> Archive:
        return CellArchive.empty(cells, dtype)

    def capacity(self, n_cells: int) -> int:
        return n_cells

    def _unit_and_sigma0(self, spec: TaskSpec) -> tuple[float | np.ndarray, float]:
        """Return what the strategies divide genotypes by, and their first deviation after that.

        Children are float32, so a unit that float32 would round would shift them all.
        """
        if spec.genotype_scales:
            spreads = np.divide(spec.start_sigma, START_SHARE) * (self.sigma0 is None)
            units = np.where(spreads, spreads, spec.genotype_scales).astype(np.float32)
            return units, self.sigma0 or START_SHARE
        width = float(np.ptp(spec.genotype_bounds or (-math.inf, math.inf)))
        unit = float(np.float32(width)) if spec.genotype_start is None and width < 1e38 else 1.0
        default_sigma: Any = (spec.genotype_bounds and spec.start_sigma) or 0.02
        return unit, (self.sigma0 or default_sigma) / unit

    def _shares(self) -> list[int]:
        """Return each strategy's number of children."""
        batch = self.env_batch_size
        count = self.n_emitters or min(max(1, batch // self.children_each), _MOST_EMITTERS)
        if batch < 2 * count:
            raise Refusal(
                f"emitter.env_batch_size={batch} is too small: each evolution strategy needs at "
                f"least 2 children, and emitter.n_emitters is {count}"
            )
        return [batch // count + (number < batch % count) for number in range(count)]
