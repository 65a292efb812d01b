"""The figures of the runs under some folders, for the command `plot` and for notebooks."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from refqd_mpi.analysis.archive_maps import ArchiveMaps
from refqd_mpi.analysis.figures.boxes import study_boxes
from refqd_mpi.analysis.figures.curves import curve_grid, learning_curves
from refqd_mpi.analysis.figures.phases import time_split
from refqd_mpi.analysis.figures.style import StyledFigure, house_style, line_styles
from refqd_mpi.analysis.frameworks import CORRECTED, RAW, Analysis
from refqd_mpi.analysis.groups import Group
from refqd_mpi.analysis.names import Names, read_names
from refqd_mpi.analysis.reading import groups_by_framework
from refqd_mpi.analysis.samples import require_metric, study_samples
from refqd_mpi.analysis.series import Curves
from refqd_mpi.analysis.settings.plot import PlotSettings
from refqd_mpi.analysis.studies import Studies
from refqd_mpi.analysis.versions import require_version
from refqd_mpi.config.catalog import Catalog

Named = tuple[str, StyledFigure]
_LONGEST_STEM = 100


def figures_of_runs(
    places: Sequence[Path], settings: PlotSettings, catalog: Catalog
) -> tuple[Path, dict[str, StyledFigure]]:
    """Return the folder that holds the runs, and their figures by the stems of their files."""
    root, frameworks = groups_by_framework(places, catalog)
    settings.choice([analysis for analysis, _ in frameworks])
    everyone, studies = [group for _, groups in frameworks for group in groups], Studies(root)
    names = read_names(settings.names, everyone, studies.tasks)
    require_version(frameworks, studies, settings.score)
    figures = (
        # Each framework has a grid of its own.
        (f"{name}-{analysis.METRIC}" if name == "grid" and len(frameworks) > 1 else name, figure)
        for analysis, groups in frameworks
        for name, figure in _figures(analysis, groups, studies, names, settings)
    )
    return root, by_stem(as_asked(figures, settings))


def as_asked(figures: Iterable[Named], settings: PlotSettings) -> Iterator[Named]:
    """Give the figures the width that was asked for, and take off their titles if so asked."""
    for name, figure in figures:
        yield name, figure.adjusted(settings.width, settings.titles)


def by_stem(figures: Iterable[Named]) -> dict[str, StyledFigure]:
    """Make the figures, and give each a stem that is safe for a file and that no other has."""
    found: dict[str, StyledFigure] = {}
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
    names: Names,
    settings: PlotSettings,
) -> Iterator[Named]:
    for metric in settings.metric or [analysis.METRIC]:
        require_metric(groups, metric)
    choice = settings.model_dump(include=set(analysis.FIGURE_CHOICES), exclude_none=True)
    styles, width = line_styles(names.methods(groups), in_order=True), settings.width
    by_task = itertools.groupby(names.applied(groups), lambda group: group.task)
    tasks = {task: [group.drawn for group in found] for task, found in by_task}
    curves, x = Curves(analysis, studies, names), settings.x or analysis.BUDGET[0]
    xs = {column: names.of_score(column) for column in (x, "total_time")}

    if rows := curves.in_one_version(tasks, settings.metric or analysis.METRICS, settings.score):
        yield "grid", curve_grid(tasks, rows, (x, xs[x]), styles, width)
    for task, rivals in tasks.items():
        for metric in settings.metric or [analysis.METRIC]:
            analysis.remark(rivals, metric)
            if rows := curves.in_all_versions({task: rivals}, metric):
                are_versions = RAW in analysis.curves(rivals[0].runs[0], metric)
                figure = learning_curves(rivals, rows, xs, styles, are_versions, width)
                yield f"{task}-{metric}", figure
        yield f"{task}-time", time_split(rivals, width)
        maps = ArchiveMaps(analysis, studies, names, width).figures(rivals, settings.score)
        own = itertools.chain(maps if analysis.CELLS else (), analysis.figures(rivals, **choice))
        yield from ((f"{task}-{name}", figure) for name, figure in own)
        if samples := study_samples(rivals, analysis, analysis.METRIC, studies):
            in_full = {CORRECTED: f"{CORRECTED} {analysis.METRIC}"}
            titled = {
                key._replace(
                    title=names.of_score(in_full.get(key.title, key.title)),
                    study=key.study and names.of(key.study),
                ): by_method
                for key, by_method in samples.items()
            }
            yield f"{task}-study", study_boxes(task, titled, styles, width)
