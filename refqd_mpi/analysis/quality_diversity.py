"""The `Analysis` of MAP-Elites."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from refqd_mpi.algorithms.config import Config, EmitterConfig
from refqd_mpi.analysis.archive_study import ArchiveStudy, study_workload
from refqd_mpi.analysis.archives import archive_file, point_to_the_other
from refqd_mpi.analysis.frameworks import CORRECTED, MEASURED, RAW, Curve, StudyScore
from refqd_mpi.analysis.groups import Group
from refqd_mpi.analysis.replay import Replay, Shown
from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.analysis.settings.render import Choice
from refqd_mpi.analysis.studies import Studies
from refqd_mpi.archives.cell_table import offset_note
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.trees import Arrays
from refqd_mpi.results.stored import Result

log = logging.getLogger(__name__)

METRIC = "qd_score"
METRICS = (METRIC, "coverage", "max_fitness")
CELLS = "fitness"
CHOICES = ("cell", "descriptor", "archive")
BUDGET = ("n_evals", "evaluations")
TASK_SETTINGS = ("framework.n_centroids", "framework.grid_shape")
TASK_ARRAYS = ("qd_offset", "descriptor_bounds", "descriptor_scale")
FIGURE_CHOICES = ()
reevaluation, reevaluation_workload = ArchiveStudy, study_workload
_MEASURED = ("qd_score", "coverage", "max_fitness", "min_fitness", "mean_fitness")


def curves(run: SavedRun, metric: str) -> Mapping[str, Curve]:
    """Return the metric's raw curve, and its re-evaluated one if it has that."""
    names = {metric: metric}
    if metric in _MEASURED:
        names = {RAW: metric, MEASURED: f"reeval_{metric}"}
    return {title: Curve(run.metrics[name]) for title, name in names.items() if name in run.metrics}


def study_scores(run: SavedRun, metric: str, studies: Studies) -> Iterator[StudyScore]:
    """Yield the expected and the corrected scores of each study of the run's archives."""
    if metric not in _MEASURED:
        return
    for study, trials in studies.of(run):
        kind = (study.repetitions, study.label)
        if metric in (METRIC, "max_fitness"):
            for title, value in trials.expected(with_offset=bool(trials.qd_offset)).items():
                if metric == METRIC or title.endswith("max fitness"):
                    yield StudyScore(title, value, *kind, is_headline=False)
        yield StudyScore(CORRECTED, trials.corrected()[metric], *kind, study.is_of_results)


def remark(groups: Sequence[Group], metric: str) -> None:
    """Log a warning if filling a cell can lower the QD score."""
    if "qd_score" not in metric or not groups:
        return
    runs = [run for group in groups for run in group.runs]
    lowest = np.inf
    for run in runs:
        saved = run.arrays("reduced.npz", ["fitnesses", "reeval_history_fitnesses", "qd_offset"])
        scores = np.append(saved["fitnesses"], saved["reeval_history_fitnesses"][-1])
        lowest = scores.min(initial=lowest, where=np.isfinite(scores))
    if np.isfinite(lowest) and (note := offset_note(float(lowest), float(saved["qd_offset"]))):
        log.warning("%s: %s", groups[0].task, note, extra={"once": True})


def cell_scores(saved: Arrays) -> Mapping[str, np.ndarray]:
    """Return each cell's best fitness, as stored and as last measured."""
    return {RAW: saved["fitnesses"], MEASURED: saved["reeval_history_fitnesses"][-1]}


def figures(groups: Sequence[Group]) -> Iterator[tuple[str, Any]]:
    """It has none but its curves and maps."""
    return iter(())


def perform(run: SavedRun, config: Config, choice: Choice, replay: Replay) -> tuple[str, Shown]:
    """Play the chosen elite and print its score. Return its name and its drawn episode."""
    which = choice.archive or "stored"
    archive = run.arrays(file := archive_file(run, which))
    if not np.isfinite(archive["fitnesses"]).any():
        raise Refusal(f"{run.path / file} has no elite")
    point_to_the_other(run, which)
    print(f"{file}, generation {archive['generation']}")
    assert isinstance(config, EmitterConfig)
    policy = config.policy()
    if other := replay.other:
        archive = other.recast(archive)

    def rescore(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        on = other.label if other else "the saved trunk"
        print(f"scoring {len(cells)} elites on {on}", flush=True)
        return replay.score(policy, archive, cells)

    may_be_stale = bool(other) or (which == "stored" and len(archive["trunk"]) > 0)
    cell = Result(archive).elite(choice.cell, choice.descriptor, rescore if may_be_stale else None)
    played, shown = replay.show_elite(policy, archive, cell)
    stored, (descriptor,), (steps,) = archive["fitnesses"][cell], played.descriptors, played.steps
    # A run that was stored in float32 stays so, also where the task now gives float64.
    fitness, digits = stored.dtype.type(played.fitness[0]), 7 if stored.itemsize == 4 else 15
    place = ",".join(f"{x:.4g}" for x in descriptor)
    print(f"cell {cell}: fitness {fitness:.{digits}g}, descriptor [{place}], {steps} steps")
    if other:
        print(f"on the run's own task it had the fitness {stored:.{digits}g}")
    elif fitness != stored:
        moved = "it was scored on an older trunk; this episode is on the saved one"
        cause = moved if may_be_stale else why_scores_differ(config, which)
        log.warning("its stored fitness is %.*g: %s", digits, stored, cause)
    return f"{'measured ' * (which == 'measured')}cell {cell}", shown


def why_scores_differ(config: EmitterConfig, which: str = "stored") -> str:
    """Return why an elite's episode, played again, may not earn its score in that archive."""
    averages = config.emitter.samples > 1 or config.emitter.extraction_cost
    if averages and which == "stored" and config.task.separate_starts:
        return "that is the mean of several episodes, and this is the last of them"
    return "the task has changed, or this machine rounds otherwise than the one that scored it"
