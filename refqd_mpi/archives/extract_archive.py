"""The archive of Extract-ME, which keeps playing its entries to learn their mean scores.

Flageat et al., "Extract-QD Framework: A Generic Approach for Quality-Diversity in Noisy, Stochastic
or Uncertain Domains" (GECCO 2025).
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from refqd_mpi.archives.base import AddInfo, Archive, Entries
from refqd_mpi.archives.cell_archive import CellArchive
from refqd_mpi.archives.cell_table import EMPTY, CellTable
from refqd_mpi.common.randomness import Streams
from refqd_mpi.common.trees import Arrays


@dataclass(frozen=True)
class ExtractArchive(Archive):
    """Cells of several entries, of which some are taken out each generation and played again.

    An entry's scores are the means over all its episodes, so a lucky one sinks or changes cells.

    Attributes:
        counts: (slots,), the episodes behind the scores of each slot's entry.
        extracted: those that were last taken out. A candidate in one of their slots is one more
            episode of that entry.
        n_extracted: the most that are taken out at once.
        samples: the episodes behind a new candidate's scores.
    """

    deep: CellArchive
    counts: np.ndarray
    extracted: Entries
    n_extracted: int
    samples: int

    @classmethod
    def empty(cls, deep: CellArchive, n_slots: int, n_extracted: int, samples: int) -> Self:
        """Return one that fills the empty `deep` archive, with slots below `n_slots`."""
        return cls(deep, np.zeros(n_slots, np.int64), deep.elites, n_extracted, samples)

    @property
    def elites(self) -> Entries:
        return self.deep.elites

    @property
    def slots(self) -> np.ndarray:
        return self.deep.slots

    @cached_property
    def reported(self) -> Archive:
        return CellArchive(self.deep.cells, CellTable(*(x[:, :1] for x in self.deep.table)))

    def add(self, candidates: Entries) -> tuple[Self, AddInfo]:
        slots, counts = candidates.slots, self.counts.copy()
        _, again, before = np.intersect1d(slots, self.extracted.slots, return_indices=True)
        counts[slots] = self.samples
        counts[slots[again]] = self.counts[slots[again]] + 1
        shares = self.shares_of_replays(slots[again])
        means = self.extracted.take(before).pooled(candidates.take(again), shares)
        offered = Entries(candidates.fitness.copy(), candidates.descriptors.copy(), slots)
        offered.fitness[again], offered.descriptors[again] = means.fitness, means.descriptors
        deep, info = self.deep.add(offered)
        return replace(self, deep=deep, counts=counts), info

    def extract(self, ends_period: bool, streams: Streams) -> tuple[Self, np.ndarray]:
        table = self.deep.table
        places = cells, depths = np.nonzero(table.slots != EMPTY)
        # The largest of these keys are a draw without replacement, with the odds exp(-depth).
        keys = streams.generator("extraction").gumbel(size=len(cells)) - depths
        chosen = np.argsort(-keys)[: self.n_extracted]
        extracted = Entries(*(field[places] for field in table)).take(chosen)
        rest = replace(self.deep, table=table.without(cells[chosen], depths[chosen]))
        return replace(self, deep=rest, extracted=extracted), extracted.slots

    def shares_of_replays(self, slots: np.ndarray) -> np.ndarray:
        return 1 / (self.counts[slots] + 1)

    def result(self) -> dict[str, np.ndarray]:
        return {"sample_counts": self._counts_by_place()[:, 0]}

    def save(self) -> dict[str, np.ndarray]:
        return self.deep.save() | {"archive/counts": self._counts_by_place()}

    def restore(self, arrays: Arrays) -> Self:
        deep, counts = self.deep.restore(arrays), self.counts.copy()
        filled = deep.table.slots != EMPTY
        counts[deep.table.slots[filled]] = arrays["archive/counts"][filled]
        return replace(self, deep=deep, counts=counts)

    def _counts_by_place(self) -> np.ndarray:
        slots = self.deep.table.slots
        return np.where(slots == EMPTY, 0, self.counts[slots])
