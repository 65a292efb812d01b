"""`plot DIR`: the figures of every task under a folder, or of a file that `bench` has saved."""

from collections.abc import Sequence

from refqd_mpi.analysis.plots import as_asked, by_stem, figures_of_runs
from refqd_mpi.analysis.reading import places_and_settings, write_output
from refqd_mpi.analysis.settings.plot import PlotSettings
from refqd_mpi.bench.figures import bench_figures
from refqd_mpi.bench.results import Results
from refqd_mpi.common.errors import Exit
from refqd_mpi.common.paths import anchored
from refqd_mpi.config.catalog import Catalog


def run(words: Sequence[str], catalog: Catalog) -> Exit:
    """Write the figures of the folders and files that `words` name, and print their paths."""
    places, settings = places_and_settings(words, PlotSettings, catalog)
    timings = [place for place in places if place.suffix.lower() == ".json" and not place.is_dir()]
    if folders := [place for place in places if place not in timings]:
        root, of_runs = figures_of_runs(folders, settings, catalog)
    else:
        settings.choice([])
        root, of_runs = timings[0].parent, {}
    of_timings = (
        (f"{path.stem}-{name}", figure)
        for path in timings
        for name, figure in bench_figures(Results.read(path))
    )
    figures = by_stem(as_asked(of_timings, settings))
    files: dict[str, bytes] = {}  # All are made first, so that a refusal leaves nothing written.
    for stem, figure in by_stem([*figures.items(), *of_runs.items()]).items():
        files[stem] = figure.to_bytes(settings.format)
    folder = anchored(settings.out) if settings.out else root / "figures"
    for stem, data in files.items():
        write_output(path := folder / f"{stem}.{settings.format}", data)
        print(f"{path}")
    return Exit.FINISHED
