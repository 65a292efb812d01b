"""A measurement's winners, kept with the trunk that they were scored on."""

from typing import NamedTuple

import numpy as np

from refqd_mpi.algorithms.map_elites.slot_extras import SlotExtras
from refqd_mpi.archives.cell_table import CellTable
from refqd_mpi.common.extras import extras_in, stored
from refqd_mpi.common.trees import Arrays, Rows, Storable, to_arrays

MEASURED = "measured.npz"
_PREFIX = "measured"


class Measured(NamedTuple):
    """Holds copies of the winners, since their slots may go to others before the next save."""

    generation: np.ndarray
    fitnesses: np.ndarray
    """(cells,)"""
    descriptors: np.ndarray
    """(cells, descriptor size)"""
    genotypes: np.ndarray
    """(filled cells, weights)"""
    start_keys: np.ndarray
    """(filled cells, 2)"""
    trunk: np.ndarray
    extras: dict[str, np.ndarray]
    """(cells, ...) each"""

    @staticmethod
    def of(
        generation: int,
        fresh: CellTable,
        store: np.ndarray,
        starts: np.ndarray,
        trunk: np.ndarray,
        extras: SlotExtras,
    ) -> "Measured":
        """Copy the winners of `fresh`, whose slots are rows of `store`, `starts` and `extras`."""
        winners, scores = fresh.top_slots(1), (fresh.fitness[:, 0], fresh.descriptors[:, 0])
        policies = (store[winners], starts[winners], np.asarray(trunk))
        return Measured(np.array(generation), *scores, *policies, extras.of(fresh.slots[:, 0]))

    def result(self) -> Storable:
        """Return the arrays in which it differs from archive.npz."""
        filled = np.isfinite(self.fitnesses)
        rows = np.where(filled, np.cumsum(filled) - 1, -1)
        by_cell = {name: Rows(getattr(self, name), rows) for name in ("genotypes", "start_keys")}
        return {name: getattr(self, name) for name in _ARRAYS} | by_cell | stored(self.extras)

    def save(self) -> dict[str, np.ndarray]:
        """Return its arrays under the names that they have in a checkpoint."""
        return to_arrays(_PREFIX, self)

    @staticmethod
    def restore(arrays: Arrays) -> "Measured | None":
        """Return what `save` stored, or None if the checkpoint has no measurement."""
        if f"{_PREFIX}/generation" not in arrays:
            return None
        fields = {name: np.array(arrays[f"{_PREFIX}/{name}"]) for name in _ARRAYS}
        extras = extras_in(arrays, f"{_PREFIX}/")
        return Measured(**fields, extras={name: np.array(x) for name, x in extras.items()})


_ARRAYS = [name for name in Measured._fields if name != "extras"]
