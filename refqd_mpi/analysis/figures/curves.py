"""Learning curves, and where the time goes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from refqd_mpi.analysis.figures.style import COLOURS, line_styles, panels, short_ticks
from refqd_mpi.analysis.frameworks import Curve
from refqd_mpi.analysis.groups import Group
from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.common.text import plural

_SUMS = ("total_time", "elapsed_time")
_HATCHES = ("", "///", "...", "xxx", "\\\\\\", "---")


def quartile_curve(
    runs: Sequence[tuple[np.ndarray, np.ndarray]], are_finished: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return (points,) positions and (3, points) quartiles, from each run's positions and values.

    Between its values a run is interpolated: held at the earlier one, it would lag by up to a whole
    period. A finished run keeps its last value while slower ones go on, so the curve ends with the
    quartiles of the final scores. Unfinished runs are shown as far as all of them reach.
    """
    known = [(x[~np.isnan(y)], y[~np.isnan(y)]) for x, y in runs]
    if min(len(x) for x, _ in known) == 0:
        return np.zeros(0), np.zeros((3, 0))
    guide = (max if are_finished else min)((x for x, _ in known), key=lambda x: x[-1])
    positions = np.union1d(guide, [x[end] for x, _ in known for end in (0, -1)])
    positions = positions[(positions >= max(x[0] for x, _ in known)) & (positions <= guide[-1])]
    return positions, np.percentile(
        [np.interp(positions, *run) for run in known], [25, 50, 75], axis=0
    )


def learning_curves(
    groups: Sequence[Group],
    metric: str,
    curves: Mapping[SavedRun, Mapping[str, Curve]],
    styles: Mapping[str, Any],
    budget: tuple[str, str],
) -> Figure | None:
    """Draw a row for each title that all of some method's seeds have, if there is any.

    Curves on different terms get rows of their own.
    """
    xs = [budget, ("total_time", "wall time (s)")]
    kinds: dict[tuple[str, str], list[Group]] = {}
    for group in groups:
        for title, curve in curves[group.runs[0]].items():
            if all(title in curves[run] for run in group.runs):
                kinds.setdefault((title, curve.terms), []).append(group)
    if not kinds:
        return None
    # Titles that are no columns' names are versions of the one metric, and share its scale.
    columns = {name for run in curves for name in run.metrics}
    are_versions = not any(title in columns for title, _ in kinds)
    heading = f"{groups[0].task}: median and quartiles over seeds"
    shared = "all" if are_versions else "row"
    figure, grid = panels(len(kinds), len(xs), heading, sharex="col", sharey=shared)
    legend = {}
    for row, ((title, terms), rivals) in zip(grid, kinds.items(), strict=True):
        row[0].set_ylabel(f"{metric}, {title}" if are_versions else title)
        row[0].set_title(terms, loc="left")
        for axes, (x, name) in zip(row, xs, strict=True):
            for group in rivals:
                runs = [(run.column(x), curves[run][title].values) for run in group.runs]
                line = _band(
                    axes, *quartile_curve(runs, bool(group.finished)), styles[group.method]
                )
                seeds = plural(len(runs), "seed" if group.finished else "unfinished seed")
                legend[f"{group.method}, {seeds}"] = line
            axes.set_xlabel(name)
            axes.label_outer()
    return with_legend(figure, legend)


def seed_curves(
    task: str, curves: Mapping[str, tuple[np.ndarray, np.ndarray]], x: str, y: str
) -> Figure:
    """Draw quartiles, given (points,) positions and (seeds, points) values for each method."""
    figure, grid = panels(1, 1, f"{task}: median and quartiles over seeds", (4.8, 3.4))
    styles, legend = line_styles(curves), {}
    for method, (positions, values) in curves.items():
        line = _band(
            grid[0, 0], positions, np.percentile(values, [25, 50, 75], axis=0), styles[method]
        )
        legend[f"{method}, {plural(len(values), 'seed')}"] = line
    grid[0, 0].set(xlabel=x, ylabel=y)
    return with_legend(figure, legend)


def _band(axes: Any, positions: np.ndarray, quartiles: np.ndarray, style: Mapping[str, Any]) -> Any:
    low, median, high = quartiles
    marks = {"markevery": max(1, len(positions) // 6), "markersize": 4}
    axes.fill_between(positions, low, high, color=style["color"], alpha=0.2, linewidth=0)
    axes.grid(alpha=0.25)
    short_ticks(axes.xaxis)
    short_ticks(axes.yaxis)
    return axes.plot(positions, median, linewidth=1.4, **marks, **style)[0]


def with_legend(figure: Figure, legend: Mapping[str, Any]) -> Figure:
    """Put one legend below all panels, given a line for each label, and return the figure."""
    n_columns = max(1, int(12.5 * figure.get_figwidth()) // (8 + max(map(len, legend))))
    figure.legend(
        legend.values(), legend, loc="outside lower center", ncols=n_columns, handlelength=3
    )
    return figure


def time_split(groups: Sequence[Group]) -> Figure:
    """Draw a bar for each method, of the seconds that each phase of a generation takes."""
    title = f"{groups[0].task}: time by phase on rank 0, median over seeds"
    figure, grid = panels(1, 1, title, (7.2, 1.6 + 0.35 * len(groups)))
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
