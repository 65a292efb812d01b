"""The reproducibility study's results: many episodes for each filled cell, and their summaries.

Faldor, Chalumeau, Flageat and Cully (ACM TELO 2025) define the expected scores. The corrected
archive is from Flageat and Cully, "Uncertain Quality-Diversity" (IEEE TEVC 2023).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.archives.base import Entries
from refqd_mpi.archives.cell_table import CellTable
from refqd_mpi.archives.cells import cells_of, read_cells
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.storage import Damaged, pack_json, read_arrays, unpack_json
from refqd_mpi.common.trees import Arrays
from refqd_mpi.evaluator.recipes import digest
from refqd_mpi.evaluator.rollout import Evaluations

SCORES = ("generation", "fitnesses", "descriptors", "centroids")


def fingerprint(archive: Arrays) -> str:
    """Return what tells an archive from its own earlier or later ones, and from other runs'."""
    return "-".join(f"{digest(archive[name].ravel()):x}" for name in SCORES)


@dataclass
class Trials:
    """One run's part of a study. Episodes go repetition by repetition, over the filled cells."""

    name: str
    fingerprint: str
    numerics: str
    """What else the bits depend on."""
    qd_offset: float
    stored_fitnesses: np.ndarray
    """(cells,), -inf where empty."""
    centroids: np.ndarray
    fitnesses: np.ndarray
    distances: np.ndarray
    """(repetitions, cells) each; NaN for empty cells, failures and what is not yet played."""
    descriptor_sums: np.ndarray
    failures: np.ndarray
    """(cells,) counts of episodes with a value that was not finite."""
    played: int = 0
    live_steps: int = 0
    seconds: float = 0.0
    cell_rule: dict[str, Any] = field(default_factory=dict)
    """What else than the centroids says in which cell a descriptor lies."""

    @staticmethod
    def empty(run: SavedRun, file: str, repetitions: int, numerics: str) -> "Trials":
        """Return the unplayed trials of the archive in one of a run's files."""
        saved = run.arrays(file, [*SCORES, "qd_offset"])
        return Trials.of(
            run.name, saved | read_cells(run.path / file).rule(), repetitions, numerics
        )

    @staticmethod
    def of(name: str, saved: Arrays, repetitions: int, numerics: str) -> "Trials":
        """Return the unplayed trials of an archive, given the arrays of its result file."""
        rule, n_cells = cells_of(saved).rule(), len(saved["centroids"])
        return Trials(
            name=name,
            fingerprint=fingerprint(saved),
            numerics=numerics,
            qd_offset=float(saved["qd_offset"]),
            stored_fitnesses=saved["fitnesses"],
            centroids=saved["centroids"],
            fitnesses=np.full((repetitions, n_cells), np.nan, saved["fitnesses"].dtype),
            distances=np.full((repetitions, n_cells), np.nan, np.float32),
            descriptor_sums=np.zeros(saved["centroids"].shape),
            failures=np.zeros(n_cells, np.int64),
            cell_rule={name: array.tolist() for name, array in rule.items()},
        )

    @property
    def filled(self) -> np.ndarray:
        """The indices of the cells that hold an elite."""
        return np.flatnonzero(np.isfinite(self.stored_fitnesses))

    @property
    def remaining(self) -> int:
        """The number of episodes that are still to be played."""
        return len(self.fitnesses) * len(self.filled) - self.played

    def upcoming(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the next episodes' repetitions, and their positions in `filled`."""
        return np.divmod(self.played + np.arange(min(count, self.remaining)), len(self.filled))

    def record(self, episodes: Evaluations) -> None:
        """Take in the next episodes."""
        repetitions, positions = self.upcoming(len(episodes.fitness))
        cells, sound = self.filled[positions], np.isfinite(episodes.fitness)
        at, descriptors = (repetitions[sound], cells[sound]), episodes.descriptors[sound]
        self.fitnesses[at] = episodes.fitness[sound]
        self.distances[at] = np.linalg.norm(descriptors - self.centroids[at[1]], axis=1)
        np.add.at(self.descriptor_sums, at[1], descriptors)  # In order, however they are batched.
        np.add.at(self.failures, cells[~sound], 1)
        self.played += len(cells)
        self.live_steps += int(episodes.steps.sum())

    def expected(self, with_offset: bool = True) -> dict[str, float | None]:
        """Average each cell's episodes that did not fail, then sum up the cells, by title."""
        cells, counts = self._sound_cells()
        fitness, distance = (_sums(x)[cells] / counts for x in (self.fitnesses, self.distances))
        scores: dict[str, float | None] = {"expected QD score": float(fitness.sum())}
        if with_offset:
            scores["expected QD score with offset"] = float((fitness + self.qd_offset).sum())
        scores["expected distance"] = float(distance.mean()) if len(cells) else None
        scores["expected max fitness"] = float(fitness.max()) if len(cells) else None
        return scores

    def corrected(self) -> dict[str, float | None]:
        """Return the metrics of an archive that has each policy at its mean descriptor."""
        cells, counts = self._sound_cells()
        fitness, descriptors = _sums(self.fitnesses)[cells], self.descriptor_sums[cells]
        entries = Entries(fitness / counts, descriptors / counts[:, None], cells)
        empty = CellTable.empty(len(self.centroids), 1, self.centroids.shape[1], np.float64)
        rule = {name: np.array(values) for name, values in self.cell_rule.items()}
        homes = cells_of({"centroids": self.centroids, **rule})
        return empty.insert(homes, entries).metrics(self.qd_offset)

    def raw(self) -> dict[str, float | None]:
        """Return the archive's metrics by its stored fitnesses, for comparison."""
        slots = np.where(np.isfinite(self.stored_fitnesses), 0, -1)
        archive = CellTable(self.stored_fitnesses[:, None], self.centroids[:, None], slots[:, None])
        return archive.metrics(self.qd_offset)

    def _sound_cells(self) -> tuple[np.ndarray, np.ndarray]:
        counts = np.isfinite(self.fitnesses).sum(axis=0)
        return np.flatnonzero(counts), counts[counts > 0]


def _sums(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.sum(values, axis=0, dtype=np.float64, where=np.isfinite(values)))


_PADDING = {
    "stored_fitnesses": -np.inf,
    "centroids": np.nan,
    "fitnesses": np.nan,
    "distances": np.nan,
    "descriptor_sums": np.nan,
    "failures": 0,
}


@dataclass
class Study:
    """The trials of several runs, and the settings that they were all played with."""

    mode: str
    starts: str
    repetitions: int
    trials: list[Trials]
    archive: str = "stored"

    @property
    def label(self) -> str:
        """The words that tell its scores from those of the default study."""
        marks = {"actor": "actor", "measured": "measured", "scored": "scored starts"}
        return ", ".join(marks[x] for x in (self.mode, self.archive, self.starts) if x in marks)

    def arrays(self) -> Arrays:
        """Return the contents of its file, padding runs that have fewer cells or dimensions."""
        arrays = {
            name: _stack([getattr(run, name) for run in self.trials], blank)
            for name, blank in _PADDING.items()
        }
        facts = [{k: v for k, v in vars(run).items() if k not in _PADDING} for run in self.trials]
        arrays["names"] = np.array([run.name for run in self.trials])
        arrays["sizes"] = np.array([run.centroids.shape for run in self.trials])
        arrays["study"] = pack_json({**vars(self), "trials": facts})
        return arrays

    @staticmethod
    def read(path: Path) -> "Study":
        """Return the study in a file, or raise a `Refusal` if the file is damaged."""
        try:
            arrays = read_arrays(path)
            facts = unpack_json(arrays["study"])
            trials = [_trials(arrays, row, of_run) for row, of_run in enumerate(facts["trials"])]
            return Study(**facts | {"trials": trials})
        except (Damaged, KeyError) as error:
            raise Refusal(f"{path} is damaged or is no study ({error}); move it away") from None


def _trials(arrays: Arrays, row: int, facts: Any) -> Trials:
    """Return one run's part of a study's file, without the padding."""
    n_cells, size = arrays["sizes"][row]
    return Trials(
        stored_fitnesses=arrays["stored_fitnesses"][row, :n_cells].copy(),
        centroids=arrays["centroids"][row, :n_cells, :size].copy(),
        fitnesses=arrays["fitnesses"][row, :, :n_cells].copy(),
        distances=arrays["distances"][row, :, :n_cells].copy(),
        descriptor_sums=arrays["descriptor_sums"][row, :n_cells, :size].copy(),
        failures=arrays["failures"][row, :n_cells].copy(),
        **facts,
    )


def _stack(arrays: Sequence[np.ndarray], blank: float) -> np.ndarray:
    shape = np.max([array.shape for array in arrays], axis=0)
    stacked = np.full((len(arrays), *shape), blank, np.result_type(*{x.dtype for x in arrays}))
    for row, array in zip(stacked, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return stacked
