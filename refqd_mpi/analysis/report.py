"""The tables of `report`: a row for each task and method."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from refqd_mpi.analysis.comparison import Standing, compare
from refqd_mpi.analysis.frameworks import Analysis, qualified
from refqd_mpi.analysis.groups import Group
from refqd_mpi.analysis.samples import Heading, Sample, own_samples, study_samples
from refqd_mpi.analysis.tables import Cell, Table, format_number

log = logging.getLogger(__name__)

_Column = dict[tuple[str, str], Cell]
"""By task and method."""


def build_report(
    groups: Sequence[Group],
    analysis: Analysis,
    studies: Any,
    metric: str,
    against: str | None,
    for_reading: bool,
) -> list[Table]:
    """Pool each group's finished runs.

    For reading, each study's further scores get a table of their own. Otherwise there is one
    table, in which every number has its own cell.
    """
    groups = [group._replace(runs=group.finished) for group in groups]
    cells: dict[Heading, dict[str, _Column]] = defaultdict(lambda: defaultdict(dict))
    for task, found in itertools.groupby(groups, lambda group: group.task):
        rivals = [group for group in found if group.runs]
        analysis.remark(rivals, metric)
        samples = own_samples(rivals, analysis, metric)
        samples |= study_samples(rivals, analysis, metric, studies)
        for heading, by_method in samples.items():
            columns, title = cells[heading], qualified(heading.title, heading.study)
            for method, standing in _compare_alike(task, by_method, against).items():
                if episodes := by_method[method].episodes:
                    columns[qualified("episodes", heading.study)][task, method] = episodes
                for end, cell in _cells(standing, for_reading).items():
                    columns[title + end][task, method] = cell

    tables: dict[str | None, dict[str, _Column]] = defaultdict(dict)
    tables[None] = {
        "seeds": {group[:2]: len(group.runs) for group in groups},
        analysis.BUDGET[1]: {group[:2]: _budget(group, analysis.BUDGET[0]) for group in groups},
    }
    for heading in sorted(cells, key=lambda h: (h.study is not None, h.study or "")):
        table = tables[heading.study if for_reading and not heading.is_headline else None]
        for title, column in cells[heading].items():
            table[title] = table.get(title, {}) | column
    return [_table(groups, columns, study is not None) for study, columns in tables.items()]


def _compare_alike(
    task: str, samples: Mapping[str, Sample], against: str | None
) -> dict[str, Standing]:
    alike: dict[str, dict[str, list[float]]] = defaultdict(dict)
    for method, sample in samples.items():
        alike[sample.terms][method] = sample.values
    if len(alike) > 1:
        kinds = (f"{' and '.join(alike[terms])} with {terms or 'the defaults'}" for terms in alike)
        note = "%s: scores that were measured in different ways are not tested across: %s"
        log.warning(note, task, "; ".join(kinds), extra={"once": True})
    return {
        name: standing
        for rivals in alike.values()
        for name, standing in compare(rivals, against).items()
    }


def _budget(group: Group, column: str) -> int | None:
    spent = [run.column(column)[-1] for run in group.runs]
    return round(np.median(spent)) if spent else None


def _table(groups: Sequence[Group], columns: Mapping[str, _Column], is_wide: bool) -> Table:
    listed = (
        group[:2] for group in groups if any(group[:2] in column for column in columns.values())
    )
    rows = [[*key, *(column.get(key) for column in columns.values())] for key in listed]
    titles = ("p" if is_wide and title.endswith(" p") else title for title in columns)
    return Table(["task", "method", *titles], rows)


def _cells(standing: Standing, for_reading: bool) -> dict[str, Cell]:
    """Return them by the ends of their titles."""
    low, median, high = standing.quartiles
    if not for_reading:
        return {" median": median, " q1": low, " q3": high, " p": standing.p}
    spread = f"{format_number(median)} [{format_number(low)}, {format_number(high)}]"
    return {"": spread, " p": None if standing.p is None else f"{standing.p:.2g}"}
