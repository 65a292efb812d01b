"""An archive's scores come in three versions. This chooses the one to show where only one fits."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from refqd_mpi.analysis.frameworks import CORRECTED, MEASURED, RAW, Analysis
from refqd_mpi.analysis.groups import Group
from refqd_mpi.analysis.samples import Heading, study_samples
from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.common.errors import Refusal

log = logging.getLogger(__name__)

OWN_STUDY = Heading(CORRECTED, "")
"""That of the run's own archive, on its own task and engine."""
_RECENT = 0.9
Item = TypeVar("Item")


def are_same(one: Any, other: Any) -> bool:
    """Return whether two arrays of scores agree in the ten digits that metrics.csv keeps."""
    is_alike = np.shape(one) == np.shape(other)
    return is_alike and bool(np.allclose(one, other, rtol=1e-9, atol=0, equal_nan=True))


def joined(
    titled: Sequence[tuple[str, Item]], agree: Callable[[Item, Item], bool]
) -> dict[str, Item]:
    """Return one of each set of items that agree, under all of their titles."""
    return {
        " = ".join(dict.fromkeys(title for title, other in titled if agree(item, other))): item
        for _, item in titled
    }


def measuring_changes(run: SavedRun, analysis: Analysis, metric: str) -> bool:
    """Return whether any measurement gave another score than the raw one."""
    curves = analysis.curves(run, metric)
    if MEASURED not in curves:
        return False
    taken = ~np.isnan(curves[MEASURED].values)
    return not are_same(curves[MEASURED].values[taken], curves[RAW].values[taken])


def is_measured(run: SavedRun, analysis: Analysis) -> bool:
    """Return whether its last measurement is recent enough to stand for the run."""
    curve = analysis.curves(run, analysis.METRIC).get(MEASURED)
    if curve is None:
        return False
    taken = np.flatnonzero(~np.isnan(curve.values))
    return bool(taken.max(initial=-1) >= _RECENT * (len(curve.values) - 1))


def own_version(groups: Sequence[Group], analysis: Analysis) -> str:
    """Return the most trustworthy version that all the runs have without a study."""
    runs = [run for group in groups for run in group.runs]
    return MEASURED if all(is_measured(run, analysis) for run in runs) else RAW


def best_version(groups: Sequence[Group], analysis: Analysis, studies: Any) -> str:
    """Return the most trustworthy version that all of one task's methods have."""
    studied = study_samples(groups, analysis, analysis.METRIC, studies).get(OWN_STUDY, {})
    lacking = [group.method for group in groups if group.method not in studied]
    version = own_version(groups, analysis) if lacking else CORRECTED
    if studied and lacking:
        note = "%s: %s scores are compared, since there is no study of %s; or give score=corrected"
        log.warning(note, groups[0].task, version, "; ".join(lacking), extra={"once": True})
    return version


def require_version(
    frameworks: Sequence[tuple[Analysis, Sequence[Group]]], studies: Any, asked: str | None
) -> None:
    """Refuse a version that no run has."""

    def has_it(run: SavedRun, analysis: Analysis) -> bool:
        if asked != CORRECTED:
            return asked in analysis.curves(run, analysis.METRIC)
        scores = analysis.study_scores(run, analysis.METRIC, studies)
        return any((score.title, score.study) == OWN_STUDY[:2] for score in scores)

    runs = ((run, analysis) for analysis, groups in frameworks for g in groups for run in g.runs)
    if asked and not any(has_it(*pair) for pair in runs):
        cure = "; reeval makes it for an archive" * (asked == CORRECTED)
        raise Refusal(f"score={asked}, but no run here has that score{cure}")
