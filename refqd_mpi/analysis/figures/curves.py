"""Learning curves: one task's against its budget and the time, or a grid of tasks by metrics."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.lines import Line2D

from refqd_mpi.analysis.figures.style import (
    LINE,
    PAGE_WIDTH,
    StyledFigure,
    line_styles,
    panels,
    per_row,
    short_ticks,
    wrap,
)
from refqd_mpi.analysis.frameworks import CORRECTED
from refqd_mpi.analysis.groups import Group
from refqd_mpi.analysis.samples import Sample
from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.common.text import plural

Styles = Mapping[str, Mapping[str, Any]]
"""By method, in the legend's order."""
_LEAST_WIDTH, _MARGIN = 1.7, 0.55
_LINE: Any = {"linewidth": 1.2, "markersize": 3.5}


class Series(NamedTuple):
    """One score over the course of some runs."""

    label: str
    values: Mapping[SavedRun, np.ndarray]
    """(rows of metrics.csv,) for all of a method's seeds, or for none of them."""
    corrected: Mapping[tuple[str, str], Sample]
    """What studies make of its last value, by task and method."""


class _Panel(NamedTuple):
    groups: Sequence[Group]
    series: Series
    column: str
    """That of metrics.csv which runs from left to right."""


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
    rows: Sequence[Series],
    xs: Mapping[str, str],
    styles: Styles,
    share_a_scale: bool,
    width: float | None,
) -> StyledFigure:
    """Draw one task: a row for each series, and a column for each of `xs`, which have titles."""
    width = width or PAGE_WIDTH
    height = 0.62 * width / max(2, len(xs)) + 0.1
    figure, grid = panels(
        len(rows),
        len(xs),
        f"{groups[0].task}: {_heading(groups, rows)}",
        (width, height * len(rows) + 0.3),
        sharex="col",
        sharey="all" if share_a_scale else "row",
    )
    for row, series in zip(grid, rows, strict=True):
        row[0].set_ylabel(wrap(series.label, height - 0.1))
        for axes, (column, title) in zip(row, xs.items(), strict=True):
            _draw(axes, _Panel(groups, series, column), styles, width / len(xs))
            axes.set_xlabel(title)
            axes.label_outer()
        _add_corrected(row[-1], groups, series, styles, width / len(xs))
    _label_strips(grid)
    return figure.with_legend(_legend(groups, rows, styles))


def curve_grid(
    tasks: Mapping[str, Sequence[Group]],
    rows: Sequence[Series],
    x: tuple[str, str],
    styles: Styles,
    width: float | None,
) -> StyledFigure:
    """Draw a column for each task and a row for each series; many tasks get several such blocks.

    The series of a single task lie side by side.
    """
    groups = [group for rivals in tasks.values() for group in rivals]
    stacks = [[_Panel(rivals, series, x[0]) for series in rows] for rivals in tasks.values()]
    heading = _heading(groups, rows)
    if is_alone := len(tasks) == 1:
        stacks, heading = [[panel] for panel in stacks[0]], f"{groups[0].task}: {heading}"
    width = width or (PAGE_WIDTH if len(stacks) > 1 else PAGE_WIDTH / 2)
    n_columns = per_row(len(stacks), width, _LEAST_WIDTH)
    depth, n_blocks, across = len(stacks[0]), -(-len(stacks) // n_columns), width / n_columns
    height = min(max(0.62 * across, 1.15), 2.0 if depth == 1 else 1.5)
    titles = [
        "" if is_alone else wrap(stack[0].groups[0].task, across - _MARGIN) for stack in stacks
    ]
    trim = 0.4 + LINE * max(len(title.splitlines()) for title in titles)
    size = (width, n_blocks * (depth * height + trim))
    figure, grid = panels(n_blocks * depth, n_columns, heading, size)
    places = grid.reshape(n_blocks, depth, n_columns).swapaxes(1, 2).reshape(-1, depth)
    for number, (column, stack) in enumerate(zip(places, stacks, strict=False)):
        for axes, panel in zip(column, stack, strict=True):
            if axes is not column[0]:
                axes.sharex(column[0])
            _draw(axes, panel, styles, across)
            is_lowest = axes is column[-1]
            _add_corrected(axes, panel.groups, panel.series, styles, across)
            axes.tick_params(labelbottom=is_lowest)
            if is_alone or number % n_columns == 0:
                axes.set_ylabel(wrap(panel.series.label, height - 0.1))
        column[0].set_title(titles[number])
        column[-1].set_xlabel(x[1])
    for axes in places[len(stacks) :].flat:
        axes.remove()
    figure.align_ylabels()
    _label_strips(grid)
    return figure.with_legend(_legend(groups, rows, styles))


def seed_curves(
    task: str, curves: Mapping[str, tuple[np.ndarray, np.ndarray]], x: str, y: str
) -> StyledFigure:
    """Draw quartiles, given (points,) positions and (seeds, points) values for each method."""
    figure, ((axes,),) = panels(1, 1, f"{task}: median and quartiles over seeds", (4.8, 2.9))
    styles, legend = line_styles(curves, in_order=True), {}
    for method, (positions, values) in curves.items():
        line = _band(axes, positions, np.percentile(values, [25, 50, 75], axis=0), styles[method])
        legend[f"{method}, {plural(len(values), 'seed')}"] = line
    _rule(axes, 4.8)
    axes.set(xlabel=x, ylabel=y)
    return figure.with_legend(legend)


def _draw(axes: Any, panel: _Panel, styles: Styles, width: float) -> None:
    values = panel.series.values
    drawn = [group for group in panel.groups if group.runs[0] in values]
    for number, group in enumerate(drawn):
        runs = [(run.column(panel.column), values[run]) for run in group.runs]
        curve = quartile_curve(runs, bool(group.finished))
        _band(axes, *curve, styles[group.method], (number + 0.5) / len(drawn))
    _rule(axes, width)
    if not any(len(line.get_xdata()) for line in axes.lines):
        axes.text(0.5, 0.5, "not measured", ha="center", color="0.4", transform=axes.transAxes)
        axes.tick_params(left=False, labelleft=False)


def _band(
    axes: Any,
    positions: np.ndarray,
    quartiles: np.ndarray,
    style: Mapping[str, Any],
    phase: float = 0.5,
) -> Any:
    """Each line has its markers at another `phase`, so that none hides another's."""
    low, median, high = quartiles
    marks = np.unique(((np.arange(5) + phase) / 5 * len(positions)).astype(int))[: len(positions)]
    axes.fill_between(positions, low, high, color=style["color"], alpha=0.2, linewidth=0)
    return axes.plot(positions, median, markevery=marks.tolist(), **_LINE, **style)[0]


def _rule(axes: Any, width: float) -> None:
    axes.grid(alpha=0.25)
    short_ticks(axes.xaxis, 5 if width > 3 else 4 if width > 2.2 else 3)
    short_ticks(axes.yaxis, 6)


def _add_corrected(
    axes: Any, groups: Sequence[Group], series: Series, styles: Styles, width: float
) -> None:
    """Mark the corrected scores' medians and quartiles in a strip on the right, at one scale."""
    samples = {g.method: series.corrected[g[:2]] for g in groups if g[:2] in series.corrected}
    if not samples:
        return
    share = min(0.3, (0.1 + 0.055 * len(samples)) / (width - _MARGIN))
    strip = axes.inset_axes((1.03, 0, share, 1), sharey=axes, facecolor="0.95")
    for place, (method, sample) in enumerate(samples.items()):
        low, median, high = np.percentile(sample.values, [25, 50, 75])
        look = {**_LINE, **styles[method], "linestyle": ""}
        strip.plot([place], [median], **look)
        strip.vlines(place, low, high, color=look["color"], linewidth=1)
    strip.set(xlim=(-1, len(samples)), xticks=[])
    strip.tick_params(left=False, labelleft=False)
    strip.spines[:].set_visible(False)
    strip.grid(axis="y", alpha=0.25)


def _label_strips(grid: np.ndarray) -> None:
    """The last of each row says what they are."""
    for row in grid:
        if strips := [strip for axes in row for strip in axes.child_axes]:
            strips[-1].set_ylabel(CORRECTED, labelpad=2)
            strips[-1].yaxis.set_label_position("right")


def _seeds(groups: Sequence[Group]) -> str:
    noun = "seed" if all(group.finished for group in groups) else "unfinished seed"
    fewest, *_, most = sorted([len(group.runs) for group in groups] * 2)
    return f"{fewest} to " * (fewest < most) + plural(most, noun)


def _episodes(groups: Sequence[Group], rows: Sequence[Series]) -> list[str]:
    found = (x.corrected[g[:2]].terms for x in rows for g in groups if g[:2] in x.corrected)
    return list(dict.fromkeys(found))


def _heading(groups: Sequence[Group], rows: Sequence[Series]) -> str:
    is_pooled, episodes = any(len(group.runs) > 1 for group in groups), _episodes(groups, rows)
    seeds = _seeds([group for group in groups if group.finished] or groups)
    studies = f"; corrected with {' or '.join(episodes)}" * bool(episodes)
    return "median and quartiles over " * is_pooled + seeds + studies


def _legend(groups: Sequence[Group], rows: Sequence[Series], styles: Styles) -> dict[str, Any]:
    """A label adds what is not so for all methods, since the title may be left off."""
    drawn = [group for group in groups if any(group.runs[0] in x.values for x in rows)]
    by_method = {method: [g for g in drawn if g.method == method] for method in styles}
    by_method = {method: own for method, own in by_method.items() if own}
    seeds_differ = len(set(map(_seeds, by_method.values()))) > 1
    studies_differ = len(_episodes(drawn, rows)) > 1
    legend = {}
    for method, own in by_method.items():
        is_special = seeds_differ or not all(group.finished for group in own)
        facts = [_seeds(own)] * is_special + _episodes(own, rows) * studies_differ
        legend[", ".join([method, *facts])] = Line2D([], [], **_LINE, **styles[method])
    return legend
