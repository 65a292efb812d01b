"""The tables of `report`: a row for each task and method."""

import itertools
import logging
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from refqd_mpi.analysis.comparison import Standing, compare
from refqd_mpi.analysis.frameworks import Analysis, qualified
from refqd_mpi.analysis.groups import Group
from refqd_mpi.analysis.samples import Heading, Sample, own_samples, study_samples
from refqd_mpi.analysis.tables import Cell, Table, format_number
from refqd_mpi.analysis.versions import joined

log = logging.getLogger(__name__)

Column = dict[tuple[str, str], Cell]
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

    For reading, each study's further scores get a table of their own, and no column is blank or
    repeats another. Otherwise there is one table, in which every number has its own cell.
    """
    groups = [group._replace(runs=group.finished) for group in groups]
    cells: dict[Heading, dict[str, Column]] = defaultdict(lambda: defaultdict(dict))
    episodes: dict[Heading, Column] = defaultdict(dict)
    for task, found in itertools.groupby(groups, lambda group: group.task):
        rivals = [group for group in found if group.runs]
        analysis.remark(rivals, metric)
        samples = own_samples(rivals, analysis, metric)
        samples |= study_samples(rivals, analysis, metric, studies)
        for heading, by_method in samples.items():
            for method, standing in compare_alike(task, by_method, against).items():
                if count := by_method[method].episodes:
                    episodes[heading][task, method] = count
                is_pooled = len(by_method[method].values) > 1
                for end, cell in _cells(standing, is_pooled, for_reading).items():
                    cells[heading][end][task, method] = cell

    by_table: dict[str | None, list[Heading]] = defaultdict(list, {None: []})
    for heading in sorted(cells, key=lambda h: (h.study is not None, h.study or "")):
        by_table[heading.study if for_reading and not heading.is_headline else None].append(heading)
    tables = []
    for study, headings in by_table.items():
        columns: dict[str, Column] = {}
        if study is None:
            columns["seeds"] = {group[:2]: len(group.runs) for group in groups}
            columns[analysis.BUDGET[1]] = {
                group[:2]: budget_of(group, analysis) for group in groups
            }
        scores = {qualified(x.title, x.study): cells[x] for x in headings}
        distinct = without_repeats(scores) if for_reading else scores
        titles = {title.partition(" = ")[0]: title for title in distinct}
        for heading, first in zip(headings, scores, strict=True):
            if heading in episodes:
                columns.setdefault(qualified("episodes", heading.study), {}).update(
                    episodes[heading]
                )
            if title := titles.get(first):
                columns |= {title + end: column for end, column in distinct[title].items()}
        tables.append(_table(groups, columns, study is not None))
    return tables


def without_repeats(scores: Mapping[str, dict[str, Column]]) -> dict[str, dict[str, Column]]:
    """Join the titles of scores whose columns agree, in the place of the first."""
    return joined(list(scores.items()), operator.eq)


def stacked(by_metric: Mapping[str, Table]) -> Table:
    """Return one table with the rows of all. If there are several, a column names the metric."""
    if len(by_metric) == 1:
        return next(iter(by_metric.values()))
    rows = [
        {"metric": metric} | dict(zip(table.titles, row, strict=True))
        for metric, table in by_metric.items()
        for row in table.rows
    ]
    titles = list(dict.fromkeys(title for row in rows for title in row))
    return Table(titles, [[row.get(title) for title in titles] for row in rows])


def compare_alike(
    task: str, samples: Mapping[str, Sample], against: str | None
) -> dict[str, Standing]:
    """Test only those methods against each other whose scores are on the same terms."""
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


def budget_of(group: Group, analysis: Analysis) -> int | None:
    """Return the median of what its runs have spent."""
    spent = [run.column(analysis.BUDGET[0])[-1] for run in group.runs]
    return round(np.median(spent)) if spent else None


def _table(groups: Sequence[Group], columns: Mapping[str, Column], is_wide: bool) -> Table:
    listed = (
        group[:2] for group in groups if any(group[:2] in column for column in columns.values())
    )
    rows = [[*key, *(column.get(key) for column in columns.values())] for key in listed]
    titles = (
        "p" if (is_wide or " = " in title) and title.endswith(" p") else title for title in columns
    )
    return Table(["task", "method", *titles], rows)


def _cells(standing: Standing, is_pooled: bool, for_reading: bool) -> dict[str, Cell]:
    """Return them by the ends of their titles."""
    low, median, high = standing.quartiles
    if not for_reading:
        return {" median": median, " q1": low, " q3": high, " p": standing.p}
    spread = f" [{format_number(low)}, {format_number(high)}]" * is_pooled
    test = {} if standing.p is None else {" p": f"{standing.p:.2g}"}
    return {"": format_number(median) + spread, **test}
