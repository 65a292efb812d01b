"""The table of `report`: a row for each task and method."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from refqd_mpi.analysis.comparison import Standing, compare
from refqd_mpi.analysis.frameworks import Analysis
from refqd_mpi.analysis.groups import Group
from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.analysis.study import Studies, Study
from refqd_mpi.analysis.tables import Cell, Table, format_number

log = logging.getLogger(__name__)


def build_report(
    groups: Sequence[Group],
    analysis: Analysis,
    studies: Studies,
    metric: str,
    against: str | None,
    for_reading: bool,
) -> Table:
    """Pool each group's finished runs. Unless `for_reading`, every number has its own cell."""
    standings: dict[str, dict[tuple[str, str], Standing]] = defaultdict(dict)
    for task, rivals in itertools.groupby(groups, lambda group: group.task):
        samples: dict[str, dict[str, list[float]]] = defaultdict(dict)
        for group in rivals:
            for title, values in _samples(group, analysis, studies, metric).items():
                samples[title][group.method] = values
        for title, by_method in samples.items():
            for method, standing in compare(by_method, against).items():
                standings[title][task, method] = standing

    ends = ("", " p") if for_reading else (" median", " q1", " q3", " p")
    titles = [f"{title}{end}" for title in standings for end in ends]
    rows: list[list[Cell]] = []
    for group in groups:
        budget = int(group.finished[0].column(analysis.BUDGET[0])[-1]) if group.finished else None
        rows.append([group.task, group.method, len(group.finished), budget])
        for by_group in standings.values():
            found = by_group.get(group[:2])
            rows[-1] += _cells(found, for_reading) if found else [None] * len(ends)
    return Table(["task", "method", "seeds", analysis.BUDGET[1], *titles], rows)


def study_summary(study: Study) -> Table:
    """Return a row for each run. Only the expected QD score lacks the task's offset."""
    rows: list[dict[str, Cell]] = []
    for trials in study.trials:
        expected, raw, corrected = trials.expected(), trials.raw(), trials.corrected()
        rows.append(
            {
                "run": trials.name,
                "expected QD score": expected["qd_score"],
                "with offset": expected["qd_score_with_offset"],
                "expected distance": expected["distance"],
                "expected max fitness": expected["max_fitness"],
                "raw QD score": raw["qd_score"],
                "corrected QD score": corrected["qd_score"],
                "raw coverage": raw["coverage"],
                "corrected coverage": corrected["coverage"],
                "failed": int(trials.failures.sum()),
            }
        )
    has_offset = any(trials.qd_offset for trials in study.trials)
    titles = [title for title in rows[0] if has_offset or title != "with offset"]
    return Table(titles, [[row[title] for title in titles] for row in rows])


def _samples(
    group: Group, analysis: Analysis, studies: Studies, metric: str
) -> dict[str, list[float]]:
    """Return each title's values. One that only some seeds have is left out, not pooled."""
    samples = defaultdict(list)
    for run in group.finished:
        own = {title: _last(run, group, name) for title, name in analysis.columns(metric).items()}
        for title, value in (own | dict(analysis.study_scores(run, metric, studies))).items():
            if value is not None:
                samples[title].append(value)
    for title in [title for title in samples if len(samples[title]) < len(group.finished)]:
        count = len(samples.pop(title))
        log.warning(
            "%s on %s: only %d seeds have a %s score", group.method, group.task, count, title
        )
    return samples


def _last(run: SavedRun, group: Group, name: str) -> float | None:
    values = run.column(name)
    if len(known := np.flatnonzero(~np.isnan(values))) == 0:
        return None
    if known[-1] < len(values) - 1:
        log.warning(
            "%s on %s: the last %s is of generation %d, and the run ended at %d",
            *(group.method, group.task, name, known[-1], len(values) - 1),
            extra={"once": True},
        )
    return float(values[known[-1]])


def _cells(standing: Standing, for_reading: bool) -> list[Cell]:
    low, median, high = standing.quartiles
    if not for_reading:
        return [median, low, high, standing.p]
    spread = f"{format_number(median)} [{format_number(low)}, {format_number(high)}]"
    return [spread, None if standing.p is None else f"{standing.p:.2g}"]
