"""A paper's table: a row for each task and method, a column for each metric, the best in bold."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from refqd_mpi.analysis.frameworks import VERSIONS, Analysis, qualified
from refqd_mpi.analysis.groups import Group
from refqd_mpi.analysis.names import Names
from refqd_mpi.analysis.report import Column, budget_of, compare_alike, without_repeats
from refqd_mpi.analysis.samples import Sample, own_samples, study_samples
from refqd_mpi.analysis.tables import Score, Table, format_number
from refqd_mpi.analysis.versions import best_version
from refqd_mpi.common.text import plural

_HIGHER = re.compile(
    r"(reeval_)?((mo)?qd_score\w*|coverage|(max|min|mean)_fitness|fitnesses_\w+|score|tested"
    r"|(\w+_)?hypervolume|max_objective_\d+|(expected|mean)_utility)"
)
_LOWER = re.compile(r"dem_\w+|max_utility_loss|igd|sparsity|model_error|\w+_time")


class Summary(NamedTuple):
    """The table, and a sentence with what all of its rows have in common."""

    table: Table
    caption: str


def build_summary(
    groups: Sequence[Group],
    analysis: Analysis,
    studies: Any,
    metrics: Sequence[str],
    names: Names,
    version: str | None,
    against: str | None,
) -> Summary:
    """Pool each group's finished runs. Each task shows that `version`, or else its best."""
    groups = [group._replace(runs=group.finished) for group in groups]
    scores: dict[str, dict[str, Column]] = defaultdict(lambda: defaultdict(dict))
    versions: Column = {}
    episodes: Column = {}
    has_versions, budgets_differ = set(), False
    for task, found in itertools.groupby(groups, lambda group: group.task):
        if not (rivals := [group for group in found if group.runs]):
            continue
        shown = version or best_version(rivals, analysis, studies)
        budgets_differ |= len({budget_of(group, analysis) for group in rivals}) > 1
        for metric in metrics:
            analysis.remark(rivals, metric)
            samples = own_samples(rivals, analysis, metric)
            samples |= study_samples(rivals, analysis, metric, studies)
            for (title, study, is_headline), by_method in samples.items():
                is_version = title in VERSIONS and not study
                if not is_headline or (is_version and title != shown):
                    continue
                if is_version:
                    has_versions.add(title := metric)
                    versions |= {(task, method): shown for method in by_method}
                elif title in VERSIONS:
                    title = f"{title} {metric}"
                for end, cells in _cells(task, by_method, _sign(title), against).items():
                    scores[qualified(title, study)][end] |= cells
                episodes |= {(task, m): x.episodes for m, x in by_method.items() if x.episodes}

    seeds: Column = {group[:2]: len(group.runs) for group in groups}
    facts = {"score": versions, "seeds": seeds, "episodes": episodes}
    common = {title: _only(column) for title, column in facts.items()}
    columns = {title: facts[title] for title in facts if facts[title] and common[title] is None}
    if budgets_differ:
        columns[analysis.BUDGET[1]] = {group[:2]: budget_of(group, analysis) for group in groups}
    prefix = f"{common['score']} " if common["score"] else ""
    titled = {prefix * (x in has_versions) + names.of_score(x): scores[x] for x in scores}
    shown_columns = [*columns.items()] + [
        ("p" if end else title, cells)
        for title, parts in without_repeats(titled).items()
        for end, cells in parts.items()
    ]
    rows = [[*group[:2], *(cells.get(group[:2]) for _, cells in shown_columns)] for group in groups]
    table = Table(["task", "method", *(title for title, _ in shown_columns)], rows)
    return Summary(table, _caption(common["seeds"], common["episodes"]))


def _sign(title: str) -> int:
    """Return 1 if higher is better, -1 if lower is, and 0 if nobody can say."""
    words = title.split()
    return any(map(_HIGHER.fullmatch, words)) - any(map(_LOWER.fullmatch, words))


def _cells(
    task: str, samples: Mapping[str, Sample], sign: int, against: str | None
) -> dict[str, Column]:
    """Return the scores, and the tests if there is a method to test against."""
    standings = compare_alike(task, samples, against)
    medians = {method: standing.quartiles[1] for method, standing in standings.items()}
    largest = max(map(abs, medians.values()))

    def written(value: float) -> str:
        """All get the decimals that give the largest median four digits."""
        if not 1e-3 <= largest < 1e15:
            return format_number(value)
        return f"{value:z,.{max(0, 3 - math.floor(math.log10(largest)))}f}"

    is_contest = sign and len(samples) > 1 and len({x.terms for x in samples.values()}) == 1
    best = written(sign * max(sign * x for x in medians.values())) if is_contest else None
    cells: dict[str, Column] = defaultdict(dict)
    for method, ((low, median, high), p) in standings.items():
        spread = f"[{written(low)}, {written(high)}]" * (len(samples[method].values) > 1)
        cells[""][task, method] = Score(written(median), spread, written(median) == best)
        if against and p is not None:
            cells[" p"][task, method] = f"{p:.2g}"
    return cells


def _only(column: Column) -> Any:
    """Return the one value of a column, or None if it has several."""
    return next(iter(column.values())) if len(set(column.values())) == 1 else None


def _caption(seeds: int | None, episodes: int | None) -> str:
    over = plural(seeds, "seed") if seeds else "finished seeds"
    pooled = "one seed" if seeds == 1 else f"median [quartiles] over {over}"
    return pooled + (f"; studies of {plural(episodes, 'episode')}" if episodes else "")
