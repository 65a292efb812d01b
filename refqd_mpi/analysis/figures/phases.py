"""Where a generation's time goes."""

from collections.abc import Sequence

import numpy as np

from refqd_mpi.analysis.figures.style import (
    COLOURS,
    PAGE_WIDTH,
    StyledFigure,
    labelled_rows,
    panels,
)
from refqd_mpi.analysis.groups import Group
from refqd_mpi.analysis.saved import SavedRun

_SUMS = ("total_time", "elapsed_time")
_HATCHES = ("", "///", "...", "xxx", "\\\\\\", "---")


def time_split(groups: Sequence[Group], width: float | None) -> StyledFigure:
    """Draw a bar for each method, of the seconds that each phase of a generation takes."""
    title, width = (
        f"{groups[0].task}: time by phase on rank 0, median over seeds",
        width or PAGE_WIDTH,
    )
    labels, height = labelled_rows([group.method for group in groups], width)
    figure, ((axes,),) = panels(1, 1, title, (width, height))
    names = (name for group in groups for name in group.runs[0].metrics)
    phases = dict.fromkeys(n for n in names if n.endswith("_time") and n not in _SUMS)
    starts, legend = np.zeros(len(groups)), {}
    for number, phase in enumerate(phases):
        seconds = [np.median([_each(run, phase) for run in group.runs]) for group in groups]
        look = {"color": COLOURS[number % 6], "hatch": _HATCHES[number % 6], "edgecolor": "white"}
        if any(seconds):
            bars = axes.barh(range(len(groups)), seconds, left=starts, linewidth=0, **look)
            legend[phase.removesuffix("_time")] = bars
        starts += seconds
    axes.set_yticks(range(len(groups)), labels)
    axes.set(xlabel="seconds a generation", xlim=(0, 1.05 * starts.max() or 1))
    axes.locator_params("x", nbins=max(2, int(width)))
    axes.invert_yaxis()
    return figure.with_legend(legend)


def _each(run: SavedRun, phase: str) -> float:
    """Return the mean seconds, without the generations that compile if there are others."""
    seconds = np.nan_to_num(run.metrics.get(phase, np.zeros(1)))
    return float((seconds[2:] if len(seconds) > 2 else seconds).mean())
