"""For each cell, a Pareto front of bounded length, and the volume that it dominates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from refqd_mpi.archives import pareto
from refqd_mpi.archives.base import Entries
from refqd_mpi.archives.cell_table import EMPTY
from refqd_mpi.archives.cells import Cells

_WINDOW = 1024
"""How many waiting candidates a round compares with their fronts."""


class FrontRule(NamedTuple):
    """How fronts are kept and scored."""

    reference_point: tuple[float, ...]
    max_length: int
    crowding: bool
    """Whether a front that overflows loses its most crowded member, and not the newcomer."""


class FrontTable(NamedTuple):
    """Each cell's front, oldest member first.

    Empty places come last, with fitness -inf, descriptor 0 and slot `EMPTY`.
    """

    fitness: np.ndarray
    """(cells, length, objectives)"""
    descriptors: np.ndarray
    """(cells, length, descriptor size)"""
    slots: np.ndarray
    """(cells, length)"""
    hypervolumes: np.ndarray
    """(cells,) float64, and 0 where empty."""

    @staticmethod
    def empty(cells: Cells, rule: FrontRule, dtype: DTypeLike) -> "FrontTable":
        """Return a table without members, whose fitnesses are of that `dtype`."""
        places = (len(cells), rule.max_length)
        return FrontTable(
            np.full((*places, len(rule.reference_point)), -np.inf, dtype),
            np.zeros((*places, cells.centroids.shape[1]), np.float32),
            np.full(places, EMPTY, np.int32),
            np.zeros(len(cells)),
        )

    @staticmethod
    def of(members: Entries, cells: Cells, rule: FrontRule) -> "FrontTable":
        """Return the table that starts empty, and is offered those that did not fail."""
        usable, empty = members.take(members.finite), FrontTable.empty
        return empty(cells, rule, usable.fitness.dtype).insert_at(
            cells.locate(usable.descriptors), usable, rule
        )

    @property
    def sizes(self) -> np.ndarray:
        """The (cells,) numbers of members."""
        return np.asarray(np.count_nonzero(self.slots != EMPTY, axis=1))

    @property
    def members(self) -> Entries:
        """All members, cell by cell."""
        return _flat(self[:3]).take(self.slots.ravel() != EMPTY)

    def insert_at(self, homes: np.ndarray, candidates: Entries, rule: FrontRule) -> "FrontTable":
        """Return the table after finite candidates were offered, one at a time, to (n,) cells.

        A candidate that a member dominates is rejected. Any other joins, and those that it
        dominates leave. Equal fitnesses do not dominate each other.
        """
        touched, homes = np.unique(homes, return_inverse=True)
        n_old = len(touched) * rule.max_length
        nobody = Entries(
            np.full((1, self.fitness.shape[2]), -np.inf),
            np.zeros((1, self.descriptors.shape[2])),
            np.array([EMPTY]),
        )
        old = _flat([field[touched] for field in self[:3]])
        parts = zip(old, candidates, nobody, strict=True)
        pool = Entries(*(np.concatenate(x, dtype=x[0].dtype, casting="unsafe") for x in parts))
        before = np.where(old.slots == EMPTY, EMPTY, np.arange(n_old)).reshape(-1, rule.max_length)
        after = _offer(before.copy(), homes, pool.fitness, n_old, rule.crowding)

        changed = np.flatnonzero((after != before).any(axis=1))
        table, fronts = FrontTable(*(field.copy() for field in self)), pool.take(after[changed])
        volumes = pareto.hypervolumes(fronts.fitness, np.array(rule.reference_point))
        for field, values in zip(table, (*fronts, volumes), strict=True):
            field[touched[changed]] = values
        return table

    def metrics(self, rule: FrontRule) -> dict[str, float | None]:
        """Score the fronts. An empty table has no best values."""
        fitness, reference = self.members.fitness, np.array(rule.reference_point)
        best = [float(values.max()) if len(values) else None for values in fitness.T]
        return {
            "moqd_score": float(self.hypervolumes.sum()),
            "coverage": 100 * int(np.count_nonzero(self.sizes)) / len(self.slots),
            "global_hypervolume": float(pareto.hypervolumes(fitness[None], reference)[0]),
            "max_hypervolume": float(self.hypervolumes.max()),
            "n_members": len(fitness),
            **{f"max_objective_{number}": value for number, value in enumerate(best, 1)},
        }


def reference_note(
    fitness: np.ndarray, reference: Sequence[float], names: Sequence[str]
) -> str | None:
    """Return what to tell the user if (members, objectives) do not all exceed the reference."""
    for name, values, least in zip(names, fitness.T, reference, strict=True):
        if (lowest := values.min(initial=np.inf)) <= least:
            return (
                f"a member's {name} of {lowest:.7g} is not above the task's reference point, "
                f"which has {least:g} there; such members add nothing to the MOQD score"
            )
    return None


def _flat(fields: Sequence[np.ndarray]) -> Entries:
    return Entries(*(field.reshape(-1, *field.shape[2:]) for field in fields))


def _offer(
    fronts: np.ndarray, homes: np.ndarray, pool: np.ndarray, first: int, crowding: bool
) -> np.ndarray:
    """Change and return (cells, length) `fronts`, which are rows of the `pool` of fitnesses.

    The candidates are its rows from `first` on, and its last row stands for `EMPTY`. In each round,
    every cell rejects candidates until one joins. So the rounds are as many as join one cell.
    """
    scores, length = np.ascontiguousarray(pool.T), fronts.shape[1]  # Short rows are slow.
    by_cell = np.argsort(homes, kind="stable")
    turns = np.arange(len(homes)) - np.searchsorted(homes[by_cell], homes[by_cell])
    waiting = by_cell[np.argsort(turns, kind="stable")]
    while len(waiting):
        window = waiting[:_WINDOW]
        theirs, own = scores.take(fronts[homes[window]], axis=1), scores[:, first + window, None]
        hopeful = np.flatnonzero(~_dominates(theirs, own).any(axis=1))
        cells, earliest = np.unique(homes[window[hopeful]], return_index=True)
        joining = hopeful[earliest]

        crowd = np.column_stack([fronts[cells], first + window[joining]])
        crowd[:, :length][_dominates(own[:, joining], theirs[:, joining])] = EMPTY
        if crowding and len(full := np.flatnonzero((crowd != EMPTY).all(axis=1))):
            crowd[full, pareto.most_crowded(pool.take(crowd[full], axis=0))] = EMPTY
        staying = np.argsort(crowd == EMPTY, kind="stable")[:, :length]
        fronts[cells] = np.take_along_axis(crowd, staying, 1)

        last_judged = np.full(len(fronts), len(homes))
        last_judged[cells] = window[joining]
        waiting = np.concatenate([window[window > last_judged[homes[window]]], waiting[_WINDOW:]])
    return fronts


def _dominates(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Compare (objectives, ...) fitnesses."""
    return np.asarray((one >= other).all(axis=0) & (one > other).any(axis=0))
