"""What the commands that read runs need to know of a framework.

A framework's settings class names a module in `analysis`, which has these attributes. So a new
framework gets its tables and figures with no change to a command. An emitter whose archive is
reported in another way names a module of its own.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Protocol

import numpy as np
from pydantic import BeforeValidator

from refqd_mpi.algorithms.config import Config
from refqd_mpi.algorithms.workload import TaskWorkload
from refqd_mpi.analysis.groups import Group
from refqd_mpi.analysis.replay import Replay, Shown
from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.settings import Count, Natural, Settings
from refqd_mpi.evaluator.evaluator import Evaluator

Point = Annotated[
    tuple[float, ...], BeforeValidator(lambda x: tuple(x) if isinstance(x, list) else (x,))
]
ArchiveName = Literal["stored", "measured"]


class Choice(Settings):
    """Which of a run's policies is meant. A framework knows only its `CHOICES`."""

    cell: Natural | None = None
    descriptor: Point | None = None
    member: Natural | None = None
    generation: Natural | None = None
    iteration: Count | None = None
    weight: Point | None = None
    archive: ArchiveName | None = None

    def require_among(self, choices: Sequence[str], framework: str) -> None:
        """Raise a `Refusal` for two choices that conflict, or for one that `choices` lacks."""
        given = [name for name in Choice.model_fields if getattr(self, name) is not None]
        for pair in ({"cell", "descriptor"}, {"generation", "iteration"}):
            if pair <= set(given):
                raise Refusal(f"give {' or '.join(sorted(pair))}, but not both")
        for name in given:
            if name not in choices:
                raise Refusal(f"a {framework} run takes {' or '.join(choices)}, not {name}")


class ReevalSettings(Settings):
    """What `reeval` is asked."""

    episodes: Count | None = None
    mode: Literal["archive", "actor"] = "archive"
    archive: ArchiveName = "stored"
    starts: Literal["random", "scored"] = "random"
    test_num_steps: Natural = 0
    out: str | None = None
    engine: Literal["auto", "simd", "xla", "mujoco"] = "auto"

    @property
    def in_c(self) -> bool:
        """Whether it checks the runs on MuJoCo in C, which is kept apart from their own study."""
        return self.engine == "mujoco"

    def require_only(self, names: Sequence[str], run: SavedRun) -> None:
        """Refuse any other question, as meaningless to the run's framework."""
        for name, field in ReevalSettings.model_fields.items():
            if name not in (*names, "engine") and getattr(self, name) != field.default:
                framework = run.config["framework.name"]
                raise Refusal(f"{name} means nothing to a {framework} run, such as {run.path}")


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

    def figures(self, groups: Sequence[Group]) -> Iterator[tuple[str, Any]]:
        """Yield its own Matplotlib figures of one task's drawn groups, each with a name."""

    def reevaluation(
        self, runs: Sequence[SavedRun], folder: Path, asked: ReevalSettings
    ) -> Reevaluation | None:
        """Return None if the framework has nothing to play again."""

    def reevaluation_workload(self, config: Config, **options: Any) -> TaskWorkload:
        """Return what the ranks evaluate for `reeval`, given a `Reevaluation`'s options."""

    def perform(
        self, run: SavedRun, config: Config, choice: Choice, replay: Replay
    ) -> tuple[str, Shown]:
        """Play the chosen policy for `render`, print its score, and return its name too."""
