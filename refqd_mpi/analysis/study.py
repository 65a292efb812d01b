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
from refqd_mpi.analysis.study_files import IN_C
from refqd_mpi.archives.base import Entries
from refqd_mpi.archives.cell_table import CellTable
from refqd_mpi.archives.cells import Cells, cells_of, read_cells
from refqd_mpi.archives.front_table import FrontRule, FrontTable
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.extras import extras_in, require_alike, shapes_of, stored
from refqd_mpi.common.finite import finite_rows
from refqd_mpi.common.storage import Damaged, pack_json, read_arrays, unpack_json
from refqd_mpi.common.trees import Arrays
from refqd_mpi.evaluator.recipes import digest
from refqd_mpi.evaluator.rollout import Evaluations
from refqd_mpi.tasks.base import Task

SCORES = ("generation", "fitnesses", "objectives", "descriptors", "centroids")
"""An archive has either `fitnesses` or `objectives`."""


def fingerprint(archive: Arrays) -> str:
    """Return what tells an archive from its own earlier or later ones, and from other runs'."""
    return "-".join(f"{digest(archive[name].ravel()):x}" for name in SCORES if name in archive)


def front_rule(run: SavedRun, archive: Arrays) -> dict[str, Any]:
    """Return the fields of the `FrontRule` by which a run made this archive, as JSON."""
    settings = (run.config[f"emitter.{key}"] for key in ("pareto_front_max_length", "crowding"))
    return FrontRule(archive["reference_point"].tolist(), *settings)._asdict()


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
    extra_sums: dict[str, np.ndarray] = field(default_factory=dict)
    """The (cells, ...) sums of the task's extras, over the episodes that did not fail."""
    task: str = ""
    """The task that it was played on, unless that is the run's own."""
    has_distances: bool = True
    """It has none where the task has another descriptor than the run, and so other cells."""

    @staticmethod
    def empty(run: SavedRun, file: str, repetitions: int, numerics: str) -> "Trials":
        """Return the unplayed trials of the archive in one of a run's files."""
        saved = run.arrays(file, ["fitnesses", "qd_offset"], optional=SCORES)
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

    def move_to(self, task: Task, cells: Cells | None) -> None:
        """Make unplayed trials those of another task, which has these cells or else the run's."""
        self.task, self.qd_offset = task.label, float(task.spec.qd_offset)
        if cells:
            self.centroids, self.has_distances = cells.centroids, False
            self.cell_rule = {name: array.tolist() for name, array in cells.rule().items()}
            self.descriptor_sums = np.zeros((len(self.failures), cells.centroids.shape[1]))

    @property
    def scale(self) -> object:
        """What decides the scores besides the episodes."""
        return self.qd_offset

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
        cells = self.filled[positions]
        sound = finite_rows(episodes.fitness)
        at, descriptors = (repetitions[sound], cells[sound]), episodes.descriptors[sound]
        if sound.any():
            self._add_extras(at[1], {name: x[sound] for name, x in episodes.extras.items()})
        self.fitnesses[at] = episodes.fitness[sound]
        if self.has_distances:
            self.distances[at] = np.linalg.norm(descriptors - self._aims(at[1]), axis=1)
        np.add.at(self.descriptor_sums, at[1], descriptors)  # In order, however they are batched.
        np.add.at(self.failures, cells[~sound], 1)
        self.played += len(cells)
        self.live_steps += int(episodes.steps.sum())

    @property
    def extras(self) -> dict[str, np.ndarray]:
        """The (cells, ...) means of the task's extras; NaN where no episode was sound."""
        cells, counts = self._sound_cells()
        divisors = np.full(len(self.failures), np.nan)
        divisors[cells] = counts
        return {name: (sums.T / divisors).T for name, sums in self.extra_sums.items()}

    def expected(self, with_offset: bool = True) -> dict[str, float | None]:
        """Average each cell's episodes that did not fail, then sum up the cells, by title."""
        cells, counts = self._sound_cells()
        fitness, distance = (_sums(x)[cells] / counts for x in (self.fitnesses, self.distances))
        scores: dict[str, float | None] = {"expected QD score": float(fitness.sum())}
        if with_offset:
            scores["expected QD score with offset"] = float((fitness + self.qd_offset).sum())
        if self.has_distances:
            scores["expected distance"] = float(distance.mean()) if len(cells) else None
        scores["expected max fitness"] = float(fitness.max()) if len(cells) else None
        return scores

    def recovery(self) -> dict[str, float | None]:
        """Return the cell of the best mean, and the mean of the run's own best elite, by title."""
        cells, counts = self._sound_cells()
        means = dict(zip(cells.tolist(), _sums(self.fitnesses)[cells] / counts, strict=True))
        return {
            "best cell": max(means, key=means.__getitem__, default=None),
            "expected fitness of the run's best": means.get(int(self.stored_fitnesses.argmax())),
        }

    def corrected(self) -> dict[str, float | None]:
        """Return the metrics of an archive that has each policy at its mean descriptor."""
        return self._corrected_table().metrics(self.qd_offset)

    def corrected_cells(self) -> np.ndarray:
        """Return the (cells,) scores of that archive, with -inf where it is empty."""
        return self._corrected_table().fitness[:, 0]

    def _corrected_table(self) -> CellTable:
        cells, counts = self._sound_cells()
        fitness, descriptors = _sums(self.fitnesses)[cells], self.descriptor_sums[cells]
        entries = Entries(fitness / counts, descriptors / counts[:, None], cells)
        empty = CellTable.empty(len(self.centroids), 1, self.centroids.shape[1], np.float64)
        return empty.insert(self._cells(), entries)

    def raw(self) -> dict[str, float | None]:
        """Return the archive's metrics by its stored fitnesses, for comparison."""
        slots = np.where(np.isfinite(self.stored_fitnesses), 0, -1)
        archive = CellTable(self.stored_fitnesses[:, None], self.centroids[:, None], slots[:, None])
        return archive.metrics(self.qd_offset)

    def _add_extras(self, cells: np.ndarray, extras: Arrays) -> None:
        shapes = shapes_of(extras)
        if self.played == self.failures.sum():
            self.extra_sums = {
                name: np.zeros((len(self.failures), *shapes[name])) for name in shapes
            }
        cure = "Undo that, or choose another out"
        require_alike(shapes_of(self.extra_sums), shapes, "in the study so far", "now", cure)
        for name, sums in self.extra_sums.items():
            with np.errstate(invalid="ignore", over="ignore"):
                np.add.at(sums, cells, extras[name])

    def _sound_cells(self) -> tuple[np.ndarray, np.ndarray]:
        counts = np.isfinite(self.fitnesses).sum(axis=0)
        return np.flatnonzero(counts), counts[counts > 0]

    def _aims(self, columns: np.ndarray) -> np.ndarray:
        """Return the centroids of the cells in which these policies are stored."""
        return self.centroids[columns]

    def _cells(self) -> Cells:
        rule = {name: np.array(values) for name, values in self.cell_rule.items()}
        return cells_of({"centroids": self.centroids, **rule})


@dataclass(kw_only=True)
class FrontTrials(Trials):
    """The trials of an archive of fronts. Where others have a cell, these have a member.

    So `stored_fitnesses` is (members, objectives), and `fitnesses` (repetitions, members,
    objectives). The members are in the order of archive.npz. There is no QD offset.
    """

    cells: np.ndarray
    """(members,): where each is stored."""
    front_rule: dict[str, Any]
    """The fields of the run's `FrontRule`."""

    @staticmethod
    def empty(run: SavedRun, file: str, repetitions: int, numerics: str) -> "FrontTrials":
        saved = run.arrays(file, ["objectives", "cells", "reference_point"], optional=SCORES)
        objectives, rule = saved["objectives"], read_cells(run.path / file).rule()
        return FrontTrials(
            name=run.name,
            fingerprint=fingerprint(saved),
            numerics=numerics,
            qd_offset=0.0,
            stored_fitnesses=objectives,
            centroids=saved["centroids"],
            fitnesses=np.full((repetitions, *objectives.shape), np.nan, objectives.dtype),
            distances=np.full((repetitions, len(objectives)), np.nan, np.float32),
            descriptor_sums=np.zeros(saved["descriptors"].shape),
            failures=np.zeros(len(objectives), np.int64),
            cell_rule={name: array.tolist() for name, array in rule.items()},
            cells=saved["cells"],
            front_rule=front_rule(run, saved),
        )

    def move_to(self, task: Task, cells: Cells | None) -> None:
        super().move_to(task, cells)
        self.qd_offset = 0.0
        self.front_rule |= {"reference_point": list(task.spec.reference_point)}

    def recovery(self) -> dict[str, float | None]:
        """Return nothing, since no one member is the best."""
        return {}

    @property
    def scale(self) -> object:
        return self.front_rule

    @property
    def filled(self) -> np.ndarray:
        """The indices of all members."""
        return np.arange(len(self.cells))

    def expected(self, with_offset: bool = True) -> dict[str, float | None]:
        """Score the members' means in the cells that store them, by title."""
        means = self._means()
        _, counts = self._sound_cells()
        distances = _sums(self.distances)[means.slots] / counts
        scores = {"expected MOQD score": self._metrics_in_place(means)["moqd_score"]}
        if self.has_distances:
            scores["expected distance"] = float(distances.mean()) if len(distances) else None
        return scores

    def corrected(self) -> dict[str, float | None]:
        rule = FrontRule(**self.front_rule)
        return FrontTable.of(self._means(), self._cells(), rule).metrics(rule)

    def corrected_cells(self) -> np.ndarray:
        table = FrontTable.of(self._means(), self._cells(), FrontRule(**self.front_rule))
        return np.where(table.sizes, table.hypervolumes, -np.inf)

    def raw(self) -> dict[str, float | None]:
        stored = Entries(self.stored_fitnesses, self._aims(self.filled), self.filled)
        return self._metrics_in_place(stored)

    def _metrics_in_place(self, members: Entries) -> dict[str, float | None]:
        rule = FrontRule(**self.front_rule)
        empty = FrontTable.empty(self._cells(), rule, np.float64)
        return empty.insert_at(self.cells[members.slots], members, rule).metrics(rule)

    def _means(self) -> Entries:
        """Return the means of the members with an episode that did not fail, as their slots."""
        members, counts = self._sound_cells()
        sums = (_sums(self.fitnesses), self.descriptor_sums)
        fitness, descriptors = (x[members] / counts[:, None] for x in sums)
        return Entries(fitness, descriptors, members)

    def _sound_cells(self) -> tuple[np.ndarray, np.ndarray]:
        counts = np.isfinite(self.fitnesses[:, :, 0]).sum(axis=0)
        return np.flatnonzero(counts), counts[counts > 0]

    def _aims(self, columns: np.ndarray) -> np.ndarray:
        return self.centroids[self.cells[columns]]


def _sums(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.sum(values, axis=0, dtype=np.float64, where=np.isfinite(values)))


_PADDING = {
    "stored_fitnesses": -np.inf,
    "centroids": np.nan,
    "fitnesses": np.nan,
    "distances": np.nan,
    "descriptor_sums": np.nan,
    "failures": 0,
    "cells": -1,
}
_SUMS = "sums/"


@dataclass
class Study:
    """The trials of several runs, and the settings that they were all played with."""

    mode: str
    starts: str
    repetitions: int
    trials: list[Trials]
    archive: str = "stored"
    in_c: bool = False
    """Whether it was played on MuJoCo in C, whichever engines trained its runs."""
    task: str = ""
    """The words that made another task of each run's own, if any."""

    @property
    def label(self) -> str:
        """The words that tell its scores from those of the default study."""
        marks = {"actor": "actor", "measured": "measured", "scored": "scored starts"}
        words = [marks[x] for x in (self.mode, self.archive, self.starts) if x in marks]
        return ", ".join([self.task] * bool(self.task) + words + [IN_C] * self.in_c)

    @property
    def is_of_results(self) -> bool:
        """Whether it played the runs' own archives from random starts, on any task and engine."""
        return (self.mode, self.archive, self.starts) == ("archive", "stored", "random")

    def arrays(self) -> Arrays:
        """Return the contents of its file, padding runs that have fewer cells or dimensions."""
        arrays = {
            name: _stack([getattr(run, name) for run in self.trials], blank)
            for name, blank in _PADDING.items()
            if hasattr(self.trials[0], name)
        }
        facts = [{k: v for k, v in vars(run).items() if k not in _PADDING} for run in self.trials]
        for of_run in facts:
            if sums := of_run.pop("extra_sums"):
                of_run["extra_shapes"] = {name: x.shape for name, x in sums.items()}
        arrays |= stored(_stack_by_name([run.extras for run in self.trials]))
        arrays |= stored(_stack_by_name([run.extra_sums for run in self.trials]), _SUMS)
        arrays["names"] = np.array([run.name for run in self.trials])
        arrays["sizes"] = np.array([run.centroids.shape for run in self.trials])
        if "cells" in arrays:
            arrays["front_shapes"] = np.array([run.stored_fitnesses.shape for run in self.trials])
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
    (n_cells, size), has_fronts = arrays["sizes"][row], "cells" in arrays
    scores = arrays["front_shapes"][row].tolist() if has_fronts else [n_cells]
    shapes = {
        "stored_fitnesses": scores,
        "centroids": [n_cells, size],
        "fitnesses": [None, *scores],
        "distances": [None, scores[0]],
        "descriptor_sums": [scores[0], size],
        "failures": scores[:1],
    }
    if has_fronts:
        shapes["cells"] = scores[:1]
    own = {name: arrays[name][row][tuple(map(slice, x))].copy() for name, x in shapes.items()}
    sums = {}
    for name, shape in facts.pop("extra_shapes", {}).items():
        padded = extras_in(arrays, _SUMS)[name][row]
        sums[name] = padded[(*map(slice, shape), *[0] * (padded.ndim - len(shape)))].copy()
    return (FrontTrials if has_fronts else Trials)(**facts | own, extra_sums=sums)


def _stack_by_name(runs: Sequence[Arrays]) -> dict[str, np.ndarray]:
    """Runs of different tasks may lack an extra, or give it fewer axes."""
    stacks = {}
    for name in sorted({name for run in runs for name in run}):
        found = [run.get(name, np.zeros(0)) for run in runs]
        axes = max(x.ndim for x in found)
        stacks[name] = _stack([x.reshape(*x.shape, *[1] * (axes - x.ndim)) for x in found], np.nan)
    return stacks


def _stack(arrays: Sequence[np.ndarray], blank: float) -> np.ndarray:
    shape = np.max([array.shape for array in arrays], axis=0)
    stacked = np.full((len(arrays), *shape), blank, np.result_type(*{x.dtype for x in arrays}))
    for row, array in zip(stacked, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return stacked
