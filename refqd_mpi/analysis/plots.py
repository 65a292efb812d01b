"""The figures of the runs under some folders, for the command `plot` and for notebooks."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from refqd_mpi.analysis.figures.boxes import study_boxes
from refqd_mpi.analysis.figures.curves import learning_curves, time_split
from refqd_mpi.analysis.figures.style import house_style, line_styles
from refqd_mpi.analysis.frameworks import Analysis
from refqd_mpi.analysis.groups import Group
from refqd_mpi.analysis.reading import groups_by_framework
from refqd_mpi.analysis.samples import require_metric, study_samples
from refqd_mpi.analysis.settings.plot import PlotSettings
from refqd_mpi.analysis.studies import Studies
from refqd_mpi.config.catalog import Catalog

Named = tuple[str, Figure]
_LONGEST_STEM = 100


def figures_of_runs(
    places: Sequence[Path], settings: PlotSettings, catalog: Catalog
) -> tuple[Path, dict[str, Figure]]:
    """Return the folder that holds the runs, and their figures by the stems of their files."""
    root, frameworks = groups_by_framework(places, catalog)
    choice, studies = settings.choice([analysis for analysis, _ in frameworks]), Studies(root)
    kinds = (_figures(*kind, studies, settings.metric, choice) for kind in frameworks)
    return root, by_stem(itertools.chain.from_iterable(kinds))


def by_stem(figures: Iterable[Named]) -> dict[str, Figure]:
    """Make the figures, and give each a stem that is safe for a file and that no other has."""
    found: dict[str, Figure] = {}
    with house_style():
        for name, figure in figures:
            stem = re.sub(r"[^\w.=-]+", "_", name).strip("_")[:_LONGEST_STEM]
            stems = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
            found[next(stem for stem in stems if stem not in found)] = figure
    return found


def _figures(
    analysis: Analysis,
    groups: Sequence[Group],
    studies: Studies,
    metric: str | None,
    choice: dict[str, Any],
) -> Iterator[Named]:
    choice = {name: value for name, value in choice.items() if name in analysis.FIGURE_CHOICES}
    metric, styles = metric or analysis.METRIC, line_styles(group.method for group in groups)
    require_metric(groups, metric)
    for task, found in itertools.groupby(groups, lambda group: group.task):
        rivals = [group.drawn for group in found]
        analysis.remark(rivals, metric)
        curves = {run: analysis.curves(run, metric) for group in rivals for run in group.runs}
        if figure := learning_curves(rivals, metric, curves, styles, analysis.BUDGET):
            yield f"{task}-{metric}", figure
        yield f"{task}-time", time_split(rivals)
        yield from ((f"{task}-{name}", fig) for name, fig in analysis.figures(rivals, **choice))
        if samples := study_samples(rivals, analysis, analysis.METRIC, studies):
            yield f"{task}-study", study_boxes(task, samples)
