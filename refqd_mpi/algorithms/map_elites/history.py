"""Each cell's best fitness and descriptor, over time."""

import numpy as np

from refqd_mpi.archives.cell_table import CellTable
from refqd_mpi.common.memory import FLOAT
from refqd_mpi.common.trees import Arrays
from refqd_mpi.tasks.base import TaskSpec


class History:
    """A series of snapshots that grows in place. `name` begins the names of its stored arrays."""

    def __init__(self, name: str) -> None:
        self._columns: dict[str, list[np.ndarray]] = {
            f"{name}_{column}": [] for column in ("generations", "fitnesses", "descriptors")
        }

    @staticmethod
    def bytes_per_entry(n_cells: int, spec: TaskSpec) -> int:
        """Return the size of one snapshot of all cells."""
        return n_cells * (np.dtype(spec.fitness_dtype).itemsize + FLOAT * spec.descriptor_size)

    def append(self, generation: int, archive: CellTable) -> None:
        """Add a copy of each cell's best fitness and descriptor."""
        entry = (np.int64(generation), archive.fitness[:, 0], archive.descriptors[:, 0])
        for column, values in zip(self._columns.values(), entry, strict=True):
            column.append(np.array(values))

    def save(self) -> dict[str, np.ndarray]:
        """Return the generations, fitnesses and descriptors as (snapshots, ...) arrays."""
        return {name: np.array(column) for name, column in self._columns.items()}

    def restore(self, arrays: Arrays) -> "History":
        """Replace the snapshots by those that `save` stored, and return this history."""
        self._columns = {name: list(np.array(arrays[name])) for name in self._columns}
        return self
