"""How a run shows its archive on its cells: in the metrics, the history and the result files."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

import numpy as np

from refqd_mpi.archives.base import Archive, Entries
from refqd_mpi.archives.cell_archive import CellArchive, project
from refqd_mpi.archives.cell_table import CellTable, offset_note
from refqd_mpi.archives.cells import Cells, Grid
from refqd_mpi.archives.front_table import FrontRule, FrontTable, reference_note
from refqd_mpi.archives.pareto_archive import ParetoArchive
from refqd_mpi.common.memory import FLOAT
from refqd_mpi.common.trees import Arrays
from refqd_mpi.tasks.base import TaskSpec

Table = TypeVar("Table")


@dataclass(frozen=True)
class Reporting(ABC, Generic[Table]):
    """Turns an archive into a table of the run's cells, and says what is written of that."""

    headline: ClassVar[Sequence[str]]
    """The metrics that progress lines show."""
    history_columns: ClassVar[Sequence[str]]
    """The names of a `snapshot`'s arrays."""
    typed_array: ClassVar[str]
    """An array of a checkpoint that has the type of the run's fitnesses."""

    spec: TaskSpec

    @property
    @abstractmethod
    def rows_per_cell(self) -> int:
        """The most genotypes that archive.npz has for one cell."""

    @property
    @abstractmethod
    def snapshot_bytes(self) -> int:
        """The size of one cell in a `snapshot`."""

    @property
    def columns(self) -> list[str]:
        """The names of the `metrics`."""
        spec = self.spec
        bounds = np.array([[0], [1]]).repeat(spec.descriptor_size, axis=1)
        cell = Grid(bounds[:1], bounds[1], bounds)  # Other cells would have to import SciPy.
        scores = np.zeros((0, *spec.reward_shape)), np.zeros((0, spec.descriptor_size))
        return list(self.metrics(self.table_of(Entries(*scores, np.zeros(0, np.int32)), cell)))

    @abstractmethod
    def table(self, archive: Archive, cells: Cells) -> Table:
        """Return what is shown of the archive."""

    @abstractmethod
    def table_of(self, entries: Entries, cells: Cells) -> Table:
        """Return the table that starts empty, and is offered these entries."""

    @abstractmethod
    def metrics(self, table: Table) -> dict[str, float | None]:
        """Return its columns of metrics.csv, which are always the same."""

    @abstractmethod
    def snapshot(self, table: Table) -> Sequence[np.ndarray]:
        """Return the (cells, ...) arrays that the history keeps."""

    @abstractmethod
    def result(self, table: Table) -> tuple[Arrays, np.ndarray]:
        """Return the result files' scores, and the (rows,) slots of the genotypes that got them."""

    @abstractmethod
    def note(self, table: Table) -> str | None:
        """Return a warning if the task's floor for its scores lies too high."""


class BestOfCells(Reporting[CellTable]):
    """Shows the fittest elite in each cell, and the QD score."""

    headline = ("qd_score", "coverage", "max_fitness")
    history_columns = ("fitnesses", "descriptors")
    typed_array = "history_fitnesses"

    @property
    def rows_per_cell(self) -> int:
        return 1

    @property
    def snapshot_bytes(self) -> int:
        return np.dtype(self.spec.fitness_dtype).itemsize + FLOAT * self.spec.descriptor_size

    def table(self, archive: Archive, cells: Cells) -> CellTable:
        return project(archive, cells)

    def table_of(self, entries: Entries, cells: Cells) -> CellTable:
        return CellArchive.empty(cells, entries.fitness.dtype).add(entries)[0].table

    def metrics(self, table: CellTable) -> dict[str, float | None]:
        return table.metrics(self.spec.qd_offset)

    def snapshot(self, table: CellTable) -> Sequence[np.ndarray]:
        return table.fitness[:, 0], table.descriptors[:, 0]

    def result(self, table: CellTable) -> tuple[Arrays, np.ndarray]:
        scores = dict(zip(self.history_columns, self.snapshot(table), strict=True))
        return scores | {"qd_offset": np.array(self.spec.qd_offset)}, table.slots[:, 0]

    def note(self, table: CellTable) -> str | None:
        lowest = table.fitness[table.filled, 0].min(initial=np.inf)
        return offset_note(float(lowest), self.spec.qd_offset)


@dataclass(frozen=True)
class FrontsOfCells(Reporting[FrontTable]):
    """Shows every member of each cell's front, and the MOQD score."""

    headline = ("moqd_score", "coverage", "global_hypervolume")
    history_columns = ("hypervolumes", "front_sizes")
    typed_array = "archive/fitness"

    rule: FrontRule

    @property
    def rows_per_cell(self) -> int:
        return self.rule.max_length

    @property
    def snapshot_bytes(self) -> int:
        return 8 + 4

    def table(self, archive: Archive, cells: Cells) -> FrontTable:
        assert isinstance(archive, ParetoArchive) and archive.cells is cells
        return archive.table

    def table_of(self, entries: Entries, cells: Cells) -> FrontTable:
        return FrontTable.of(entries, cells, self.rule)

    def metrics(self, table: FrontTable) -> dict[str, float | None]:
        return table.metrics(self.rule)

    def snapshot(self, table: FrontTable) -> Sequence[np.ndarray]:
        return table.hypervolumes, table.sizes.astype(np.int32)

    def result(self, table: FrontTable) -> tuple[Arrays, np.ndarray]:
        members, cells = table.members, np.repeat(np.arange(len(table.slots)), table.sizes)
        members = members.take(np.lexsort((*members.fitness.T[::-1], cells)))
        return {
            # Not `fitnesses`, which scripts for other archives would read without an error.
            "objectives": members.fitness,
            "descriptors": members.descriptors,
            "cells": cells,
            **dict(zip(self.history_columns, self.snapshot(table), strict=True)),
            "objective_names": np.array(self.spec.objective_names),
            "reference_point": np.array(self.rule.reference_point, np.float64),
        }, members.slots

    def note(self, table: FrontTable) -> str | None:
        names, point = self.spec.objective_names, self.rule.reference_point
        return reference_note(table.members.fitness, point, names)
