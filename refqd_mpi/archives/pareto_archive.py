"""The archive of MOME, in which each cell keeps a Pareto front.

Pierrot, Richard, Beguir and Cully, "Multi-Objective Quality Diversity Optimization" (GECCO 2022).
Crowding is from Janmohamed, Pierrot and Cully, "Improving the Data Efficiency of Multi-Objective
Quality-Diversity through Gradient Assistance and Crowding Exploration" (GECCO 2023).
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from refqd_mpi.archives.base import AddInfo, Archive, Entries, Status
from refqd_mpi.archives.cell_table import EMPTY
from refqd_mpi.archives.cells import Cells
from refqd_mpi.archives.front_table import FrontRule, FrontTable
from refqd_mpi.archives.pareto import crowding_distances
from refqd_mpi.common.trees import Arrays, from_arrays, to_arrays


@dataclass(frozen=True)
class ParetoArchive(Archive):
    """Every member of a front is an elite, and its fitness is a vector.

    A candidate's improvement is the most that each of its objectives could lose before a member of
    its cell is nowhere worse. In an empty cell, the reference point stands in for the members.
    """

    cells: Cells
    rule: FrontRule
    table: FrontTable

    @cached_property
    def elites(self) -> Entries:
        return self.table.members

    def add(self, candidates: Entries) -> tuple[Self, AddInfo]:
        finite = candidates.finite
        usable = candidates.take(finite)
        homes = self.cells.locate(usable.descriptors)
        table, is_new = self.table.insert_at(homes, usable, self.rule), self._sizes[homes] == 0
        rivals = np.ascontiguousarray(self.table.fitness[homes].transpose(2, 0, 1), np.float64)
        rivals[:, is_new, 0] = np.array(self.rule.reference_point)[:, None]
        lead = (usable.fitness.T[:, :, None] - rivals).max(axis=0).min(axis=1)

        n = len(finite)
        info = AddInfo(np.zeros(n, np.int8), np.full(n, -np.inf), np.zeros(n, bool))
        info.status[finite] = np.where(is_new, Status.NEW, Status.IMPROVED * (lead > 0))
        info.improvement[finite] = lead
        info.is_elite[finite] = (table.slots[homes] == usable.slots[:, None]).any(axis=1)
        return replace(self, table=table), info

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """Draw filled cells uniformly, and then a member: by crowding distance, or uniformly."""
        sizes, count = self._sizes, math.prod(shape)
        homes = rng.choice(np.flatnonzero(sizes), count)
        cells, rows = np.unique(homes, return_inverse=True)
        odds = (self.table.slots[cells] != EMPTY).astype(np.float64)
        if self.rule.crowding:
            room = crowding_distances(self.table.fitness[cells], sizes[cells])
            odds = np.where(room.any(axis=1, keepdims=True), room, odds)  # Copies have no room.
        sums = np.cumsum(odds, axis=1)
        members = (rng.random((count, 1)) < (sums / sums[:, -1:])[rows]).argmax(axis=1)
        return np.reshape((np.cumsum(sizes) - sizes)[homes] + members, shape)

    def save(self) -> dict[str, np.ndarray]:
        return to_arrays("archive", self.table)

    def restore(self, arrays: Arrays) -> Self:
        return replace(self, table=from_arrays("archive", self.table, arrays))

    @cached_property
    def _sizes(self) -> np.ndarray:
        return self.table.sizes
