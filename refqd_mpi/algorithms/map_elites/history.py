"""Each cell's scores, over time."""

from collections.abc import Sequence

import numpy as np

from refqd_mpi.common.trees import Arrays


class History:
    """A series of snapshots that grows in place. `name` begins the names of its stored arrays."""

    def __init__(self, name: str, columns: Sequence[str]) -> None:
        self._columns: dict[str, list[np.ndarray]] = {
            f"{name}_{column}": [] for column in ("generations", *columns)
        }

    def append(self, generation: int, snapshot: Sequence[np.ndarray]) -> None:
        """Add a copy of a (cells, ...) array for each column."""
        entry = (np.int64(generation), *snapshot)
        for column, values in zip(self._columns.values(), entry, strict=True):
            column.append(np.array(values))

    def save(self) -> dict[str, np.ndarray]:
        """Return the generations and the columns as (snapshots, ...) arrays."""
        return {name: np.array(column) for name, column in self._columns.items()}

    def restore(self, arrays: Arrays) -> "History":
        """Replace the snapshots by those that `save` stored, and return this history."""
        self._columns = {name: list(np.array(arrays[name])) for name in self._columns}
        return self
