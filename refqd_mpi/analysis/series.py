"""Which curves are drawn for a metric. None repeats another."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from refqd_mpi.analysis.figures.curves import Series
from refqd_mpi.analysis.frameworks import CORRECTED, MEASURED, RAW, VERSIONS, Analysis
from refqd_mpi.analysis.groups import Group
from refqd_mpi.analysis.names import Names
from refqd_mpi.analysis.samples import Sample, study_samples
from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.analysis.studies import Studies
from refqd_mpi.analysis.versions import OWN_STUDY, are_same, joined, measuring_changes, own_version

Tasks = Mapping[str, Sequence[Group]]


class Curves(NamedTuple):
    """Gathers the curves of one framework's runs."""

    analysis: Analysis
    studies: Studies
    names: Names

    def in_all_versions(self, tasks: Tasks, metric: str) -> list[Series]:
        """Return a series for each title that all of some method's seeds have.

        Curves on different terms get series of their own. The last version has the studies' scores.
        """
        kinds = self._kinds(tasks, metric)
        if not self._measuring_matters(tasks, metric):
            kinds.pop((MEASURED, ""), None)
        last = MEASURED if (MEASURED, "") in kinds else RAW
        studied = {last: self._corrected(tasks, metric)}
        return _distinct(
            [
                Series(self._label(tasks, metric, title, terms), values, studied.get(title, {}))
                for (title, terms), values in kinds.items()
            ]
        )

    def in_one_version(
        self, tasks: Tasks, metrics: Sequence[str], version: str | None
    ) -> list[Series]:
        """Return the metrics in that version, or in the best with the studies' scores beside it."""
        found, groups = [], [group for rivals in tasks.values() for group in rivals]
        is_open = version in (None, CORRECTED)
        for metric in metrics:
            shown = version
            if is_open:
                matters = self._measuring_matters(tasks, metric)
                shown = own_version(groups, self.analysis) if matters else RAW
            corrected = self._corrected(tasks, metric) if is_open else {}
            for (title, terms), values in self._kinds(tasks, metric).items():
                if title == shown or title not in VERSIONS:
                    label = self._label(tasks, metric, title, terms)
                    found.append(Series(label, values, corrected if title == shown else {}))
        return _distinct(found)

    def _kinds(
        self, tasks: Tasks, metric: str
    ) -> dict[tuple[str, str], dict[SavedRun, np.ndarray]]:
        kinds: dict[tuple[str, str], dict[SavedRun, np.ndarray]] = {}
        for group in (group for rivals in tasks.values() for group in rivals):
            curves = {run: self.analysis.curves(run, metric) for run in group.runs}
            for title, curve in curves[group.runs[0]].items():
                if all(title in own for own in curves.values()):
                    values = {run: own[title].values for run, own in curves.items()}
                    kinds.setdefault((title, curve.terms), {}).update(values)
        return kinds

    def _measuring_matters(self, tasks: Tasks, metric: str) -> bool:
        runs = (run for rivals in tasks.values() for group in rivals for run in group.runs)
        return any(measuring_changes(run, self.analysis, metric) for run in runs)

    def _corrected(self, tasks: Tasks, metric: str) -> dict[tuple[str, str], Sample]:
        found: dict[tuple[str, str], Sample] = {}
        for task, rivals in tasks.items():
            samples = study_samples(rivals, self.analysis, metric, self.studies).get(OWN_STUDY, {})
            found |= {(task, method): sample for method, sample in samples.items()}
        return found

    def _label(self, tasks: Tasks, metric: str, title: str, terms: str) -> str:
        """A raw score that recent measurements bear out needs no such word."""
        if title not in VERSIONS:
            return self.names.of_score(title) + f" ({terms})" * bool(terms)
        is_borne_out = not self._measuring_matters(tasks, metric) and all(
            own_version(rivals, self.analysis) == MEASURED for rivals in tasks.values()
        )
        return f"{title} " * (not is_borne_out) + self.names.of_score(metric)


def _distinct(found: Sequence[Series]) -> list[Series]:
    """Join the labels of those that agree."""

    def agree(one: Series, other: Series) -> bool:
        is_alike = one.values.keys() == other.values.keys() and one.corrected == other.corrected
        return is_alike and all(are_same(one.values[x], other.values[x]) for x in one.values)

    distinct = joined([(series.label, series) for series in found], agree)
    return [series._replace(label=label) for label, series in distinct.items()]
