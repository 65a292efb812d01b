"""`plot DIR`: the figures of every task under a folder, or of a file that `bench` has saved."""

import io
import itertools
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from refqd_mpi.analysis.figures.curves import learning_curves, time_split
from refqd_mpi.analysis.figures.style import house_style, line_styles
from refqd_mpi.analysis.frameworks import Analysis
from refqd_mpi.analysis.groups import Group
from refqd_mpi.analysis.study import Studies
from refqd_mpi.bench.figures import bench_figures
from refqd_mpi.bench.results import Results
from refqd_mpi.cli.catalog import Catalog
from refqd_mpi.cli.reading import groups_by_framework, places_and_settings, write_output
from refqd_mpi.common.errors import Exit
from refqd_mpi.common.settings import Settings


class PlotSettings(Settings):
    metric: str | None = None
    format: Literal["png", "pdf", "svg"] = "png"
    out: str | None = None


def run(words: Sequence[str], catalog: Catalog) -> Exit:
    places, settings = places_and_settings(words, PlotSettings, catalog)
    timings = [place for place in places if place.suffix.lower() == ".json" and not place.is_dir()]
    figures: Iterable[tuple[str, Any]] = (
        (f"{path.stem}-{name}", figure)
        for path in timings
        for name, figure in bench_figures(Results.read(path))
    )
    root = timings[0].parent if timings else Path()
    if folders := [place for place in places if place not in timings]:
        root, frameworks = groups_by_framework(folders, catalog)
        studies = Studies(root)
        of_runs = (_figures(*framework, studies, settings.metric) for framework in frameworks)
        figures = itertools.chain(figures, *of_runs)
    files: dict[str, bytes] = {}  # All are made first, so that a refusal leaves nothing written.
    with house_style(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for name, figure in figures:
            figure.savefig(picture := io.BytesIO(), format=settings.format)
            stem = re.sub(r"[^\w.=-]+", "_", name).strip("_")[:100]
            stems = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
            files[next(stem for stem in stems if stem not in files)] = picture.getvalue()
    folder = Path(os.path.expanduser(settings.out)) if settings.out else root / "figures"
    for stem, data in files.items():
        write_output(path := folder / f"{stem}.{settings.format}", data)
        print(path)
    return Exit.FINISHED


def _figures(
    analysis: Analysis, groups: Sequence[Group], studies: Studies, metric: str | None
) -> Iterator[tuple[str, Any]]:
    metric, styles = metric or analysis.METRIC, line_styles(group.method for group in groups)
    for task, found in itertools.groupby(groups, lambda group: group.task):
        rivals = list(found)
        columns = analysis.columns(metric)
        yield f"{task}-{metric}", learning_curves(rivals, metric, columns, styles, analysis.BUDGET)
        yield f"{task}-time", time_split(rivals)
        yield from ((f"{task}-{name}", own) for name, own in analysis.figures(rivals, studies))
