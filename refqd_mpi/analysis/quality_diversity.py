"""The `Analysis` of MAP-Elites."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from refqd_mpi.analysis import elites
from refqd_mpi.analysis.groups import Group
from refqd_mpi.analysis.rollouts import ArchiveStudy, study_workload
from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.analysis.study import Studies

METRIC = "qd_score"
CHOICES = ("cell", "descriptor")
BUDGET = ("n_evals", "evaluations")
perform, examination, examination_workload = elites.perform, ArchiveStudy, study_workload
_MEASURED = ("qd_score", "coverage", "max_fitness", "min_fitness", "mean_fitness")


def columns(metric: str) -> Mapping[str, str]:
    if metric not in _MEASURED:
        return {metric: metric}
    return {"raw": metric, "re-evaluated": f"reeval_{metric}"}


def study_scores(run: SavedRun, metric: str, studies: Studies) -> Mapping[str, float]:
    trials = studies.of(run).get("archive")
    score = trials.corrected().get(metric) if trials else None
    return {} if score is None else {"corrected": score}


def figures(groups: Sequence[Group], studies: Studies) -> Iterator[tuple[str, Any]]:
    # Imported late: Matplotlib takes a second, and tables do not need it.
    from refqd_mpi.analysis.figures.boxes import study_boxes
    from refqd_mpi.analysis.figures.maps import archive_maps

    for group in groups:
        runs = sorted(group.finished or group.runs, key=lambda run: run.column(METRIC)[-1])
        median = runs[(len(runs) - 1) // 2]
        yield f"archive-{group.method}", archive_maps(median, f"{group.method} on {group.task}")
    if any(studies.of(run) for group in groups for run in group.runs):
        yield "study", study_boxes(groups, studies)
