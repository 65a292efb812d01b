"""Pareto fronts beside the true one: a panel for each pair of objectives."""

import itertools
from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from refqd_mpi.analysis.figures.style import line_styles, panels

_MOST_OBJECTIVES = 6


def front_figure(title: str, fronts: Mapping[str, np.ndarray], true_front: np.ndarray) -> Figure:
    """Three objectives get a view in space as well."""
    size = min(true_front.shape[1], _MOST_OBJECTIVES)
    views = [*itertools.combinations(range(size), 2), *[(0, 1, 2)] * (size == 3)]
    n_columns = min(len(views), 2 if size == 3 else 3)
    inches = (4.8, 3.2) if size == 2 else None
    figure, grid = panels(len(views) // n_columns, n_columns, title, inches)
    styles, lines = line_styles(fronts, in_order=True), {}
    for axes, view in zip(grid.flat, views, strict=True):
        if len(view) == 3:
            axes.remove()
            axes = figure.add_subplot(2, 2, 4, projection="3d")
            # Numbers would run into the labels, and the flat panels have them.
            axes.tick_params(labelcolor="none", pad=-12)
            axes.set_zlabel("objective 3")
            axes.set_box_aspect(None, zoom=0.85)
        if len(true_front):
            (lines["true front"],) = axes.plot(*true_front.T[list(view)], "+", c="#555555", ms=9)
        for name, front in fronts.items():
            look = styles[name] | {"linestyle": "", "fillstyle": "none", "markersize": 6}
            (lines[name],) = axes.plot(*front.T[list(view)], **look)
        axes.set(xlabel=f"objective {view[0] + 1}", ylabel=f"objective {view[1] + 1}")
        axes.grid(alpha=0.25)
    return figure.with_legend(lines)
