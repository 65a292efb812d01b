"""The archive of MAP-Elites, in which each cell keeps its fittest entries.

Mouret and Clune, "Illuminating Search Spaces by Mapping Elites" (2015). Cells of several entries,
and their refresh, are RefQD's.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from refqd_mpi.archives.base import AddInfo, Archive, Entries, status_of
from refqd_mpi.archives.cell_table import EMPTY, CellTable
from refqd_mpi.archives.cells import Cells
from refqd_mpi.common.randomness import Streams
from refqd_mpi.common.trees import Arrays, from_arrays, to_arrays


@dataclass(frozen=True)
class CellArchive(Archive):
    """A cell's first entry is its elite. The top `n_refreshed` are extracted once a period.

    A candidate's improvement is its lead over its cell's elite, or its fitness in an empty cell.
    """

    cells: Cells
    table: CellTable
    n_refreshed: int = 0

    @staticmethod
    def empty(cells: Cells, dtype: np.dtype, depth: int = 1, n_refreshed: int = 0) -> "CellArchive":
        """Return one without entries, whose fitnesses are of that `dtype`."""
        table = CellTable.empty(len(cells), depth, cells.centroids.shape[1], dtype)
        return CellArchive(cells, table, n_refreshed)

    @cached_property
    def elites(self) -> Entries:
        return Entries(*(field[:, 0] for field in self.table)).take(self.table.filled)

    @cached_property
    def elite_slots(self) -> np.ndarray:
        return self.table.top_slots(1)

    @cached_property
    def slots(self) -> np.ndarray:
        depth = self.table.depth
        return self.elite_slots if depth == 1 else self.table.top_slots(depth)

    def add(self, candidates: Entries) -> tuple[Self, AddInfo]:
        usable, finite = candidates.sound()
        homes = self.cells.locate(usable.descriptors)
        table, is_new = self.table.insert_at(homes, usable), self.table.slots[:, 0][homes] == EMPTY
        lead = usable.fitness.astype(float) - np.where(is_new, 0, self.table.fitness[:, 0][homes])
        is_elite = table.slots[:, 0][homes] == usable.slots
        info = AddInfo(status_of(is_new | (lead > 0), is_new), lead, is_elite)
        return replace(self, table=table), info.among(finite)

    def extract(self, ends_period: bool, streams: Streams) -> tuple[Self, np.ndarray]:
        if not (ends_period and self.n_refreshed):
            return super().extract(ends_period, streams)
        depths, cells = np.nonzero(self.table.slots[:, : self.n_refreshed].T != EMPTY)
        rest = replace(self, table=self.table.without(cells, depths))
        return rest, self.table.slots[cells, depths]

    def save(self) -> dict[str, np.ndarray]:
        return to_arrays("archive", self.table)

    def restore(self, arrays: Arrays) -> Self:
        return replace(self, table=from_arrays("archive", self.table, arrays))


def project(archive: Archive, cells: Cells) -> CellTable:
    """Return the elites that any archive reports, as the best of each of the run's cells."""
    reported = archive.reported
    if isinstance(reported, CellArchive) and reported.cells is cells:
        return reported.table
    return CellArchive.empty(cells, reported.elites.fitness.dtype).add(reported.elites)[0].table
