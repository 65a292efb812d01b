"""The studies' box plots."""

from matplotlib.figure import Figure

from refqd_mpi.analysis.figures.style import COLOURS, panels, short_ticks
from refqd_mpi.analysis.frameworks import qualified
from refqd_mpi.analysis.samples import Samples

_MOST_COLUMNS = 3


def study_boxes(task: str, samples: Samples) -> Figure:
    """Draw a panel for each title, and in it a box for each method and study."""
    headlines = {heading.title for heading in samples if heading.is_headline}
    titles = list(dict.fromkeys(heading.title for heading in samples))
    titles = [title for title in titles if title not in headlines] or titles
    boxes = {
        (heading.title, f"{qualified(method, heading.study)}, {sample.terms}"): sample.values
        for heading, by_method in samples.items()
        for method, sample in by_method.items()
    }
    names = sorted({name for _, name in boxes})
    n_rows = -(-len(titles) // _MOST_COLUMNS)
    n_columns = -(-len(titles) // n_rows)
    width = 0.5 + 2.4 * n_columns + 0.07 * max(map(len, names))
    inches = (width, 0.5 + n_rows * (0.8 + 0.4 * len(names)))
    figure, grid = panels(n_rows, n_columns, f"{task}: a point for each seed", inches, sharey=True)
    for axes, title in zip(grid.flat, titles, strict=False):
        for place, name in enumerate(names):
            values = boxes.get((title, name), [])
            look = {"widths": 0.6, "showfliers": False, "medianprops": {"color": "black"}}
            axes.boxplot(values, positions=[place], orientation="horizontal", **look)
            axes.plot(values, [place] * len(values), "o", color=COLOURS[0], markersize=4, alpha=0.7)
        axes.set_yticks(range(len(names)), names)
        axes.set(xlabel=title, ylim=(len(names) - 0.4, -0.6))
        axes.grid(axis="x", alpha=0.25)
        short_ticks(axes.xaxis)
    for axes in grid.flat[len(titles) :]:
        axes.remove()
    return figure
