"""What the commands that read runs need to know of a framework.

A framework's settings class names a module in `analysis`, which has these attributes. So a new
framework gets its tables and figures with no change to a command. An emitter whose archive is
reported in another way names a module of its own.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from refqd_mpi.algorithms.config import Config
from refqd_mpi.algorithms.workload import TaskWorkload
from refqd_mpi.analysis.groups import Group
from refqd_mpi.analysis.replay import Replay, Shown
from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.analysis.settings.reeval import ReevalSettings
from refqd_mpi.analysis.settings.render import Choice
from refqd_mpi.common.trees import Arrays
from refqd_mpi.evaluator.evaluator import Evaluator

RAW, MEASURED, CORRECTED = VERSIONS = ("raw", "re-evaluated", "corrected")
"""The titles of an archive's scores: as stored, as the run last measured them, and by a study."""


class Reevaluation(Protocol):
    """`reeval`'s work on one framework's runs, on rank 0. Making one writes nothing."""

    def options(self, run: SavedRun) -> dict[str, Any]:
        """Return what `reevaluation_workload` needs besides the run's settings, as JSON."""
        return {}

    def result_bytes(self, run: SavedRun) -> int:
        """Return the memory that the results of that run take."""

    def begin(self, numerics: Mapping[SavedRun, str]) -> None:
        """Take up what an earlier start has played. `numerics` says what each run's bits need."""

    @property
    def played(self) -> int:
        """The episodes that are done, over all runs."""

    def remaining(self, run: SavedRun) -> int:
        """Return how many episodes a run still lacks."""

    def play(
        self, run: SavedRun, evaluator: Evaluator, workload: TaskWorkload, batch_size: int
    ) -> Iterator[None]:
        """Play them, yielding after each batch."""

    def save(self) -> None:
        """Write what has been played, so that another start can go on from it."""

    def summary(self) -> str:
        """Return the text to print once all is played."""

    def close(self) -> None:
        """Release its locks."""


class Curve(NamedTuple):
    """A score over the course of a run. `plot` draws it, and `report` gives its last value."""

    values: np.ndarray
    """(rows of metrics.csv,), NaN where it was not measured."""
    terms: str = ""
    """The settings that say what it measures, if methods may differ in those."""


class StudyScore(NamedTuple):
    """A score from one finished study of a run."""

    title: str
    value: float | None
    episodes: int
    study: str = ""
    """What was played, unless that is the run's result."""
    is_headline: bool = True
    """Whether it stands beside the run's own scores, and not in a table of its study."""


def qualified(title: str, study: str | None) -> str:
    """Return a title that no other study's score has."""
    return f"{title} ({study})" if study else title


class Analysis(Protocol):
    """The attributes of a framework's analysis module."""

    METRIC: str
    """The column of metrics.csv that sums up a run."""
    METRICS: tuple[str, ...]
    """The columns that a paper's grid and table show."""
    CELLS: str
    """What the colours of an archive's map show; empty if it has no archive."""
    CHOICES: tuple[str, ...]
    FIGURE_CHOICES: tuple[str, ...]
    """The settings of `plot` that its `figures` take as keywords."""
    BUDGET: tuple[str, str]
    """The column that measures what a run has spent, and its title."""
    TASK_SETTINGS: tuple[str, ...]
    TASK_ARRAYS: tuple[str, ...]
    """What sets the scale of its scores besides the task: settings, and arrays of reduced.npz."""

    def curves(self, run: SavedRun, metric: str) -> Mapping[str, Curve]:
        """Return the run's own versions of a metric by their titles; none if it lacks that."""

    def study_scores(self, run: SavedRun, metric: str, studies: Any) -> Iterable[StudyScore]:
        """Yield further versions of the metric, from every finished study of the run's result."""

    def remark(self, groups: Sequence[Group], metric: str) -> None:
        """Log what a reader must know of one task's scores."""

    def cell_scores(self, saved: Arrays) -> Mapping[str, np.ndarray]:
        """Given `CELLS`, return each version's (cells,) scores from reduced.npz; -inf if empty."""

    def figures(self, groups: Sequence[Group]) -> Iterator[tuple[str, Any]]:
        """Yield its own Matplotlib figures of one task's drawn groups, each with a name."""

    def reevaluation(
        self, runs: Sequence[SavedRun], folder: Path, asked: ReevalSettings, **options: Any
    ) -> Reevaluation | None:
        """Return None if the framework has nothing to play again.

        One with archives also takes `others`: the task on which to play each run.
        """

    def reevaluation_workload(self, config: Config, **options: Any) -> TaskWorkload:
        """Return what the ranks evaluate for `reeval`, given a `Reevaluation`'s options."""

    def perform(
        self, run: SavedRun, config: Config, choice: Choice, replay: Replay
    ) -> tuple[str, Shown]:
        """Play the chosen policy for `render`, print its score, and return its name too."""
