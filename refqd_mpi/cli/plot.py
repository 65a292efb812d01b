"""`plot DIR`: the figures of every task under a folder, or of a file that `bench` has saved."""

import io
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from refqd_mpi.analysis.figures.boxes import study_boxes
from refqd_mpi.analysis.figures.curves import learning_curves, time_split
from refqd_mpi.analysis.figures.style import house_style, line_styles
from refqd_mpi.analysis.frameworks import Analysis, Point
from refqd_mpi.analysis.groups import Group
from refqd_mpi.analysis.reading import groups_by_framework, places_and_settings, write_output
from refqd_mpi.analysis.samples import require_metric, study_samples
from refqd_mpi.analysis.studies import Studies
from refqd_mpi.bench.figures import bench_figures
from refqd_mpi.bench.results import Results
from refqd_mpi.common.errors import Exit, Refusal
from refqd_mpi.common.paths import anchored
from refqd_mpi.common.settings import Natural, Settings
from refqd_mpi.config.catalog import Catalog


class PlotSettings(Settings):
    """The settings of `plot`, which docs/results.md explains."""

    metric: str | None = None
    format: Literal["png", "pdf", "svg"] = "png"
    out: str | None = None
    cell: Natural | None = None
    descriptor: Point | None = None


def run(words: Sequence[str], catalog: Catalog) -> Exit:
    """Write the figures of the folders and files that `words` name, and print their paths."""
    places, settings = places_and_settings(words, PlotSettings, catalog)
    choice = settings.model_dump(include={"cell", "descriptor"}, exclude_none=True)
    if len(choice) > 1:
        raise Refusal("give cell or descriptor, but not both")
    timings = [place for place in places if place.suffix.lower() == ".json" and not place.is_dir()]
    figures: Iterable[tuple[str, Any]] = (
        (f"{path.stem}-{name}", figure)
        for path in timings
        for name, figure in bench_figures(Results.read(path))
    )
    root = timings[0].parent if timings else anchored(".")
    if folders := [place for place in places if place not in timings]:
        root, frameworks = groups_by_framework(folders, catalog)
        studies = Studies(root)
        of_runs = (_figures(*kind, studies, settings.metric, choice) for kind in frameworks)
        figures = itertools.chain(figures, *of_runs)
    for name in choice:
        if not (folders and any(name in analysis.FIGURE_CHOICES for analysis, _ in frameworks)):
            raise Refusal(f"{name} chooses the front to draw, and no run here has fronts in cells")
    files: dict[str, bytes] = {}  # All are made first, so that a refusal leaves nothing written.
    with house_style(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for name, figure in figures:
            figure.savefig(picture := io.BytesIO(), format=settings.format)
            stem = re.sub(r"[^\w.=-]+", "_", name).strip("_")[:100]
            stems = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
            files[next(stem for stem in stems if stem not in files)] = picture.getvalue()
    folder = anchored(settings.out) if settings.out else root / "figures"
    for stem, data in files.items():
        write_output(path := folder / f"{stem}.{settings.format}", data)
        print(f"{path}")
    return Exit.FINISHED


def _figures(
    analysis: Analysis,
    groups: Sequence[Group],
    studies: Studies,
    metric: str | None,
    choice: Mapping[str, Any],
) -> Iterator[tuple[str, Any]]:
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
