"""Learning curves, and where the time goes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from refqd_mpi.analysis.figures.style import COLOURS, line_styles, panels, short_ticks
from refqd_mpi.analysis.groups import Group
from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.common.text import plural

_SUMS = ("total_time", "elapsed_time")
_HATCHES = ("", "///", "...", "xxx", "\\\\\\", "---")


def quartile_curve(runs: Sequence[SavedRun], x: str, y: str) -> tuple[np.ndarray, np.ndarray]:
    """Return (points,) places and (3, points) quartiles, as far as all runs reach.

    A run is interpolated. Held at its last value, it would lag by up to a whole period.
    """
    known = [np.flatnonzero(~np.isnan(run.column(y))) for run in runs]
    if min(map(len, known)) == 0:
        return np.zeros(0), np.zeros((3, 0))
    xs = [run.column(x)[rows] for run, rows in zip(runs, known, strict=True)]
    places = min(xs, key=lambda own: own[-1])
    places = places[places >= max(own[0] for own in xs)]
    values = [
        np.interp(places, own, run.column(y)[rows])
        for run, rows, own in zip(runs, known, xs, strict=True)
    ]
    return places, np.percentile(values, [25, 50, 75], axis=0)


def learning_curves(
    groups: Sequence[Group],
    metric: str,
    columns: Mapping[str, str],
    styles: Mapping[str, Any],
    budget: tuple[str, str],
) -> Figure:
    xs = [budget, ("total_time", "wall time (s)")]
    title = f"{groups[0].task}: median and quartiles over seeds"
    shared = "row" if set(columns) == set(columns.values()) else "all"  # Unless all are one metric.
    figure, grid = panels(len(columns), len(xs), title, sharex="col", sharey=shared)
    legend = {}
    for row, (kind, column) in zip(grid, columns.items(), strict=True):
        row[0].set_ylabel(kind if kind == column else f"{metric}, {kind}")
        for axes, (x, name) in zip(row, xs, strict=True):
            for group in groups:
                runs, style = group.finished or group.runs, styles[group.method]
                line = _band(axes, *quartile_curve(runs, x, column), style)
                legend[f"{group.method}, {plural(len(runs), 'seed')}"] = line
            axes.set_xlabel(name)
            axes.label_outer()
    return _with_legend(figure, legend)


def seed_curves(
    task: str, curves: Mapping[str, tuple[np.ndarray, np.ndarray]], x: str, y: str
) -> Figure:
    """Each method has (points,) places and (seeds, points) values."""
    figure, grid = panels(1, 1, f"{task}: median and quartiles over seeds")
    figure.set_size_inches(4.8, 3.4)
    styles, legend = line_styles(curves), {}
    for method, (places, values) in curves.items():
        line = _band(
            grid[0, 0], places, np.percentile(values, [25, 50, 75], axis=0), styles[method]
        )
        legend[f"{method}, {plural(len(values), 'seed')}"] = line
    grid[0, 0].set(xlabel=x, ylabel=y)
    return _with_legend(figure, legend)


def _band(axes: Any, places: np.ndarray, quartiles: np.ndarray, style: Mapping[str, Any]) -> Any:
    low, median, high = quartiles
    marks = {"markevery": max(1, len(places) // 6), "markersize": 4}
    axes.fill_between(places, low, high, color=style["color"], alpha=0.2, linewidth=0)
    axes.grid(alpha=0.25)
    short_ticks(axes.xaxis)
    short_ticks(axes.yaxis)
    return axes.plot(places, median, linewidth=1.4, **marks, **style)[0]


def _with_legend(figure: Figure, legend: Mapping[str, Any]) -> Figure:
    n_columns = max(1, int(12.5 * figure.get_figwidth()) // (8 + max(map(len, legend))))
    figure.legend(
        legend.values(), legend, loc="outside lower center", ncols=n_columns, handlelength=3
    )
    return figure


def time_split(groups: Sequence[Group]) -> Figure:
    figure, grid = panels(1, 1, f"{groups[0].task}: time by phase on rank 0, median over seeds")
    figure.set_size_inches(7.2, 1.6 + 0.35 * len(groups))
    axes, names = grid[0, 0], (name for group in groups for name in group.runs[0].metrics)
    phases = dict.fromkeys(n for n in names if n.endswith("_time") and n not in _SUMS)
    starts = np.zeros(len(groups))
    for number, phase in enumerate(phases):
        seconds = [np.median([_each(run, phase) for run in group.runs]) for group in groups]
        look = {"color": COLOURS[number % 6], "hatch": _HATCHES[number % 6], "edgecolor": "white"}
        axes.barh(
            range(len(groups)), seconds, left=starts, label=phase.removesuffix("_time"), **look
        )
        starts += seconds
    axes.set_yticks(range(len(groups)), [group.method for group in groups])
    axes.set(xlabel="seconds a generation", xlim=(0, 1.05 * starts.max() or 1))
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=6)
    return figure


def _each(run: SavedRun, phase: str) -> float:
    """Return the mean seconds, without the generations that compile if there are others."""
    seconds = np.nan_to_num(run.metrics.get(phase, np.zeros(1)))
    return float((seconds[2:] if len(seconds) > 2 else seconds).mean())
