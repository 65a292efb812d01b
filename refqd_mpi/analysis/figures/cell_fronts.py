"""One cell's Pareto front, beside the front of the whole archive."""

import itertools
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from refqd_mpi.analysis.figures.style import COLOURS, PAGE_WIDTH, panels, short_ticks
from refqd_mpi.analysis.tables import format_number
from refqd_mpi.archives.pareto import hypervolumes, nondominated
from refqd_mpi.common.text import plural
from refqd_mpi.common.trees import Arrays
from refqd_mpi.results.fronts import front_rows

_MOST_OBJECTIVES = 4
_NUMBERED = 6
_LABEL = {"textcoords": "offset points", "arrowprops": {"arrowstyle": "-", "lw": 0.5, "shrinkA": 0}}
_CELL = {"color": COLOURS[0], "marker": "o", "markersize": 3.5, "linestyle": ""}
_GLOBAL = {"color": COLOURS[1], "marker": "s", "markersize": 5, "linestyle": "", "mfc": "none"}
_OTHERS = {"color": "0.75", "marker": ".", "markersize": 2, "linestyle": "", "rasterized": True}


def cell_front(saved: Arrays, cell: int, title: str) -> Figure:
    """Draw a row for each pair of the first four objectives, from the arrays of reduced.npz.

    Some members bear the numbers by which `render` knows them. With two objectives, what each
    front dominates above the reference point is shaded.
    """
    everyone, reference = saved["objectives"], saved["reference_point"]
    own, overall = everyone[front_rows(saved, cell)], nondominated(everyone)
    pairs = list(itertools.combinations(range(min(len(reference), _MOST_OBJECTIVES)), 2))
    title = f"{title}, generation {saved['generation']}; reference point {_point(reference)}"
    figure, grid = panels(len(pairs), 2, title, (PAGE_WIDTH, 0.5 + 2.4 * len(pairs)))
    for (near, far), pair in zip(grid, map(list, pairs), strict=True):
        near.plot(*own.T[pair], **_CELL)
        for member in np.unique(np.linspace(0, len(own) - 1, _NUMBERED).round().astype(int)):
            near.annotate(str(member), own[member, pair], (7, 9), **_LABEL)
        lines = {
            "all members": far.plot(*everyone.T[pair], **_OTHERS)[0],
            "global front": far.plot(*overall.T[pair], **_GLOBAL)[0],
            f"front of cell {cell}, numbered by member": far.plot(*own.T[pair], **_CELL)[0],
        }
        for axes, front, look in ((near, own, _CELL), (far, overall, _GLOBAL)):
            axes.set(**dict(zip(("xlabel", "ylabel"), saved["objective_names"][pair], strict=True)))
            axes.margins(0.12)
            axes.grid(alpha=0.25)
            short_ticks(axes.xaxis)
            short_ticks(axes.yaxis)
            if len(reference) == 2:
                _shade(axes, front, reference, str(look["color"]))
    names = (f"cell {cell}, at {_point(saved['centroids'][cell])}", "the global front")
    for axes, name, front in zip(grid[0], names, (own, overall), strict=True):
        volume = format_number(hypervolumes(front[None], reference)[0])
        axes.set_title(f"{name}\n{plural(len(front), 'member')}, hypervolume {volume}")
    return figure.with_legend(lines)


def _shade(axes: Any, front: np.ndarray, reference: np.ndarray, colour: str) -> None:
    """The view stays on the members, since the reference point may lie far away."""
    axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())
    x, y = front[(front > reference).all(axis=1)].T
    if len(x):
        steps = (np.append(reference[0], x), np.append(y[0], y), reference[1])
        axes.fill_between(*steps, step="pre", color=colour, alpha=0.12, linewidth=0)


def _point(values: np.ndarray) -> str:
    return f"[{', '.join(f'{x:.4g}' for x in values)}]"
