"""For each cell, the scores and slots of its fittest entries."""

import decimal
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from refqd_mpi.archives.base import Entries
from refqd_mpi.archives.cells import Cells

EMPTY = -1


class CellTable(NamedTuple):
    """Each cell's entries, fittest first. A flat table is one of depth 1.

    Empty places come last, with fitness -inf, descriptor 0 and slot `EMPTY`.
    """

    fitness: np.ndarray
    """(cells, depth)"""
    descriptors: np.ndarray
    """(cells, depth, descriptor size)"""
    slots: np.ndarray
    """(cells, depth)"""

    @staticmethod
    def empty(
        n_cells: int, depth: int, descriptor_size: int, dtype: DTypeLike = np.float32
    ) -> "CellTable":
        """Return a table without entries, whose fitnesses are of that `dtype`."""
        return CellTable(
            np.full((n_cells, depth), -np.inf, dtype),
            np.zeros((n_cells, depth, descriptor_size), np.float32),
            np.full((n_cells, depth), EMPTY, np.int32),
        )

    @property
    def depth(self) -> int:
        """The most entries that a cell holds."""
        return int(self.slots.shape[1])

    @property
    def filled(self) -> np.ndarray:
        """The cells that have an entry."""
        return (self.slots[:, 0] != EMPTY).nonzero()[0]

    def top_slots(self, depth: int) -> np.ndarray:
        """Return the slots of each cell's top `depth`: all first-ranked, then all second, ..."""
        slots = self.slots[:, :depth].T.ravel()
        return slots.compress(slots != EMPTY)

    def without(self, cells: np.ndarray, depths: np.ndarray) -> "CellTable":
        """Return the table in which those (n,) places are vacated and the rest move up."""
        rest = CellTable(*(field.copy() for field in self))
        for field, vacant in zip(rest, (-np.inf, 0, EMPTY), strict=True):
            field[cells, depths] = vacant
        order = np.argsort(rest.slots[cells] == EMPTY, axis=1, kind="stable")
        for field in rest:
            field[cells] = field[cells[:, None], order]
        return rest

    def insert(self, cells: Cells, candidates: Entries) -> "CellTable":
        """Return the table in which each cell keeps its fittest, old or new.

        Ties favour the incumbent, then the earlier candidate: the result is that of
        inserting one at a time. A candidate with any value that is not finite is ignored.
        """
        usable, _ = candidates.sound()
        return self.insert_at(cells.locate(usable.descriptors), usable)

    def insert_at(self, targets: np.ndarray, candidates: Entries) -> "CellTable":
        """Like `insert`, for finite candidates whose (n,) cells are known."""
        # Most beat nobody, and need no sorting.
        hopeful = (candidates.fitness > self.fitness[:, -1][targets]).nonzero()[0]
        if self.depth == 1:  # Each has beaten the incumbent, so they only compete with each other.
            ranked = hopeful[np.lexsort((-candidates.fitness[hopeful], targets[hopeful]))]
            homes, is_first = targets[ranked], np.ones(len(ranked), bool)
            is_first[1:] = homes[1:] != homes[:-1]
            winners = candidates.take(ranked[is_first])
            return self._with(homes[is_first], (field[:, None] for field in winners))
        targets, candidates = targets[hopeful], candidates.take(hopeful)
        touched = np.bincount(targets).nonzero()[0]
        incumbents = (field[touched].reshape(-1, *field.shape[2:]) for field in self)
        pool = Entries(*map(np.concatenate, zip(incumbents, candidates, strict=True)))
        homes = np.concatenate([touched.repeat(self.depth), targets])

        order = np.lexsort((-pool.fitness, homes))  # Stable, which is the rule for ties.
        firsts = np.searchsorted(homes[order], touched)
        kept = order[firsts[:, None] + np.arange(self.depth)]
        return self._with(touched, (field[kept] for field in pool))

    def _with(self, cells: np.ndarray, fields: Iterable[np.ndarray]) -> "CellTable":
        """Return a copy in which the (n,) cells have these (n, depth, ...) fields."""
        updated = CellTable(*(field.copy() for field in self))
        for field, rows in zip(updated, fields, strict=True):
            field[cells] = rows
        return updated

    def metrics(self, qd_offset: float) -> dict[str, float | None]:
        """Score each cell's best entry. An empty archive has no fitness statistics."""
        best = self.fitness[:, 0].take(self.filled).astype(np.float64)
        filled = len(best) > 0
        return {
            "qd_score": float((best + qd_offset).sum()),
            "max_fitness": float(best.max()) if filled else None,
            "coverage": 100 * len(best) / len(self.slots),
            "min_fitness": float(best.min()) if filled else None,
            "mean_fitness": float(best.sum()) / len(best) if filled else None,
        }


def offset_note(lowest_fitness: float, qd_offset: float) -> str | None:
    """Return what to tell the user if an elite of that fitness takes from the QD score."""
    if lowest_fitness >= -qd_offset:
        return None
    rounding_up = decimal.Context(prec=2, rounding=decimal.ROUND_CEILING)
    cure = float(rounding_up.create_decimal(repr(-float(lowest_fitness))))
    return (
        f"an elite's fitness of {lowest_fitness:.7g} lies below -qd_offset, so filling a cell can "
        f"lower the QD score; the task's qd_offset is {qd_offset:g}, and should be {cure:g} or more"
    )
