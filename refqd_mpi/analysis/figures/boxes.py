"""The studies' box plots."""

from collections.abc import Mapping
from typing import Any

from refqd_mpi.analysis.figures.style import (
    PAGE_WIDTH,
    StyledFigure,
    labelled_rows,
    panels,
    per_row,
    short_ticks,
    text_width,
    wrap,
)
from refqd_mpi.analysis.frameworks import qualified
from refqd_mpi.analysis.samples import Samples
from refqd_mpi.analysis.versions import are_same, joined

_LEAST_WIDTH = 1.5
_LEAST_FOR_A_BOX = 3

_Boxes = dict[tuple[str, str, str], list[float]]
"""The seeds' values by method, study and terms."""


def study_boxes(
    task: str, samples: Samples, styles: Mapping[str, Mapping[str, Any]], width: float | None
) -> StyledFigure:
    """Draw a panel for each title, and in it a box for each method and study."""
    titles = _panels(samples)
    keys = {key for boxes in titles.values() for key in boxes}
    rows = sorted(keys, key=lambda key: (list(styles).index(key[0]), key))
    terms = {key[2] for key in rows}
    names = [qualified(method, study) + f", {x}" * (len(terms) > 1) for method, study, x in rows]
    heading = f"{task}: a point for each seed" + f"; {rows[0][2]}" * (len(terms) == 1)
    width = width or (PAGE_WIDTH if len(titles) > 1 else 0.6 * PAGE_WIDTH)
    labels, height = labelled_rows(names, width)
    room = width - max(map(text_width, labels)) - 0.2
    n_columns = per_row(len(titles), room, _LEAST_WIDTH)
    n_rows = -(-len(titles) // n_columns)
    figure, grid = panels(n_rows, n_columns, heading, (width, n_rows * (height + 0.1)), sharey=True)
    for axes, (title, boxes) in zip(grid.flat, titles.items(), strict=False):
        for place, key in enumerate(rows):
            if len(values := boxes.get(key, [])) >= _LEAST_FOR_A_BOX:
                look = {"widths": 0.6, "showfliers": False, "medianprops": {"color": "black"}}
                axes.boxplot(values, positions=[place], orientation="horizontal", **look)
            dots = {**styles[key[0]], "linestyle": "", "markersize": 4, "alpha": 0.75}
            axes.plot(values, [place] * len(values), **dots)
        axes.set_yticks(range(len(rows)), labels)
        axes.set(xlabel=wrap(title, room / n_columns - 0.15), ylim=(len(rows) - 0.4, -0.6))
        axes.margins(x=0.08)
        axes.grid(axis="x", alpha=0.25)
        short_ticks(axes.xaxis, 3 if room / n_columns < 2.5 else 5)
    for axes in grid.flat[len(titles) :]:
        axes.remove()
    return figure


def _panels(samples: Samples) -> dict[str, _Boxes]:
    """Put the headline scores first, and those that agree into one panel."""
    titles: dict[str, _Boxes] = {}
    for heading in sorted(samples, key=lambda heading: not heading.is_headline):
        for method, sample in samples[heading].items():
            key = method, heading.study or "", sample.terms
            titles.setdefault(heading.title, {})[key] = sample.values

    def agree(one: _Boxes, other: _Boxes) -> bool:
        return one.keys() == other.keys() and all(are_same(one[key], other[key]) for key in one)

    return joined(list(titles.items()), agree)
