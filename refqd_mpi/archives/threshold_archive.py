"""The archive of CMA-MAE, in which a candidate competes with its cell's rising threshold.

Fontaine and Nikolaidis, "Covariance Matrix Adaptation MAP-Annealing" (GECCO 2023). The rule for a
whole batch is that of pyribs (Tjanaka et al., GECCO 2023).
"""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from refqd_mpi.archives.base import AddInfo, Archive, Entries, status_of
from refqd_mpi.archives.cell_archive import CellArchive
from refqd_mpi.archives.cell_table import EMPTY, CellTable
from refqd_mpi.archives.cells import Cells
from refqd_mpi.common.trees import Arrays, from_arrays, to_arrays

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ThresholdArchive(Archive):
    """A candidate's improvement is its lead over its cell's threshold, and it passes if positive.

    The fittest of a batch to pass replaces the cell's occupant, even a fitter one. The occupants
    are the `elites`; until one has passed, the `fittest` stand in for them.

    Attributes:
        fittest: the best that each cell was ever offered. It may share slots with `occupants`.
        thresholds: (cells,) float64. A cell without an occupant has `threshold_min` instead.
        learning_rate: how far a threshold moves towards each fitness that passes it.
    """

    fittest: CellArchive
    occupants: CellTable
    thresholds: np.ndarray
    learning_rate: float
    threshold_min: float

    @classmethod
    def empty(
        cls, cells: Cells, dtype: np.dtype, learning_rate: float, threshold_min: float
    ) -> Self:
        """Return an archive without entries, whose fitnesses are of that `dtype`."""
        result = CellArchive.empty(cells, dtype)
        return cls(result, result.table, np.zeros(len(cells)), learning_rate, threshold_min)

    @cached_property
    def elites(self) -> Entries:
        return CellArchive(self.fittest.cells, self._leaders).elites

    @cached_property
    def elite_slots(self) -> np.ndarray:
        return self._leaders.top_slots(1)

    @cached_property
    def slots(self) -> np.ndarray:
        leaders, best = self._leaders.slots[:, 0], self.fittest.table.slots[:, 0]
        return np.concatenate([self.elite_slots, best.compress(best != leaders)])

    @cached_property
    def _leaders(self) -> CellTable:
        """The table of the `elites`."""
        return self.fittest.table if self._empty_cells().all() else self.occupants

    @property
    def reported(self) -> Archive:
        return self.fittest

    def add(self, candidates: Entries) -> tuple[Self, AddInfo]:
        usable, finite = candidates.sound()
        homes, is_empty = self.fittest.cells.locate(usable.descriptors), self._empty_cells()
        thresholds = np.where(is_empty, self.threshold_min, self.thresholds)
        lead = usable.fitness - thresholds[homes]
        passes = lead > 0
        if len(homes) and not passes.any() and not len(self.fittest.slots):
            self._warn_of_the_minimum(float(usable.fitness.max()))
        passed_in = homes[passes]
        self._raise(thresholds, passed_in, lead[passes])
        archive = replace(
            self,
            fittest=replace(self.fittest, table=self.fittest.table.insert_at(homes, usable)),
            occupants=self._occupied_by(passed_in, usable.take(passes)),
            thresholds=thresholds,
        )
        is_elite = archive._leaders.slots[:, 0][homes] == usable.slots
        return archive, AddInfo(status_of(passes, is_empty[homes]), lead, is_elite).among(finite)

    def save(self) -> dict[str, np.ndarray]:
        return self.fittest.save() | to_arrays("archive", self._annealed())

    def restore(self, arrays: Arrays) -> Self:
        annealed = from_arrays("archive", self._annealed(), arrays)
        return replace(self, fittest=self.fittest.restore(arrays), **annealed)

    def _annealed(self) -> dict[str, Any]:
        return {"occupants": self.occupants, "thresholds": self.thresholds}

    def _empty_cells(self) -> np.ndarray:
        return self.occupants.slots[:, 0] == EMPTY

    def _occupied_by(self, homes: np.ndarray, passed: Entries) -> CellTable:
        """Return the occupants once the fittest of those that passed have taken their cells."""
        fitness = self.occupants.fitness.copy()
        fitness[homes] = -np.inf
        return self.occupants._replace(fitness=fitness).insert_at(homes, passed)

    def _raise(self, thresholds: np.ndarray, homes: np.ndarray, leads: np.ndarray) -> None:
        """Raise thresholds in place, as if all that passed one had had their mean lead."""
        counts = np.bincount(homes)[homes]
        mean_leads = np.bincount(homes, leads)[homes] / counts
        # A cell that is listed several times still rises once.
        thresholds[homes] += (1 - (1 - self.learning_rate) ** counts) * mean_leads

    def _warn_of_the_minimum(self, best: float) -> None:
        log.warning(
            "the first generation's best fitness is %.7g, and emitter.threshold_min is %.7g. Until "
            "a child exceeds that, CMA-MAE seeks fitness alone and no diversity; set it to the "
            "lowest fitness of interest",
            best,
            self.threshold_min,
            extra={"once": True},
        )
