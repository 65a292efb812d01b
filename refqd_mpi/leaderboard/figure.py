"""The leaderboard's figure: a column for each task, against CPU time and against evaluations."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from refqd_mpi.analysis.figures.style import StyledFigure, line_styles, panels, short_ticks, wrap
from refqd_mpi.analysis.names import Names
from refqd_mpi.common.text import plural
from refqd_mpi.leaderboard.rows import Row, distinct, select


def draw(rows: list[Row], names: Names, width: float | None) -> StyledFigure | None:
    """Draw each method's median and every seed, or return None if no run has finished."""
    board = select(rows, stage="board")
    if not (points := select(board, status="finished")):
        return None
    tasks, emitters = names.in_order(distinct(points, "task")), distinct(board, "emitter")
    labels = [*distinct(board, "task"), *emitters]
    names.require_among(labels, labels)
    names.require_distinct(emitters)
    styles = line_styles(names.in_order(sorted(emitters)), in_order=True)
    title = (
        f"Each elite is corrected with {plural(points[0]['episodes'], 'fresh episode')}. Lines are "
        f"medians over {plural(len(distinct(points, 'seed')), 'seed')}, bands their range and dots "
        "single seeds."
    )
    if missing := len(select(board, status="missing")):
        title += f" {plural(missing, 'run')} missing."
    width = width or max(4.5, 3.0 * len(tasks) + 0.4)
    across = width / len(tasks)
    figure, grid = panels(
        2, len(tasks), title, (width, 2 * min(2.5, 0.6 * across + 0.6)), sharey="col"
    )
    legend = {}
    for (by_time, by_evaluations), task in zip(grid.T, tasks, strict=True):
        of_task = select(points, task=task)
        for emitter in names.in_order(distinct(of_task, "emitter")):
            runs = select(of_task, emitter=emitter)
            legend[names.of(emitter)] = _method(by_time, by_evaluations, runs, styles[emitter])
        by_time.set(title=wrap(names.of(task), across - 0.5), xlabel="CPU time (s)", xlim=(0, None))
        by_time.set_xticks([0, *sorted(distinct(of_task, "cpu_time"))[-4:]])
        by_time.xaxis.set_major_formatter("{x:g}")
        by_evaluations.set(xlabel="evaluations", xscale="log")
        low, high = by_evaluations.get_xlim()
        room = across / np.log10(high / low)  # Inches for each power of ten.
        steps = (1,) if room < 1.1 else (1, 3) if room < 2 else (1, 2, 5)
        by_evaluations.xaxis.set_major_locator(LogLocator(subs=steps))
        by_evaluations.xaxis.set_major_formatter(EngFormatter(sep=""))
        by_evaluations.xaxis.set_minor_formatter(NullFormatter())
        for axes in (by_time, by_evaluations):
            axes.grid(alpha=0.25)
            short_ticks(axes.yaxis)
    for axes in grid[:, 0]:
        axes.set_ylabel("corrected QD score")
    return figure.with_legend(legend)


def _method(by_time: Any, by_evaluations: Any, runs: list[Row], style: Mapping[str, Any]) -> Any:
    """Draw one method on one task, and return a line for the legend."""
    budgets = sorted(distinct(runs, "cpu_time"))
    scores, counts = (
        [[run[name] for run in select(runs, cpu_time=budget)] for budget in budgets]
        for name in ("qd_score", "evaluations")
    )
    middle, spent = (np.array([np.median(seeds) for seeds in x]) for x in (scores, counts))
    faint = {"color": style["color"], "linewidth": 0}
    by_time.fill_between(budgets, [*map(min, scores)], [*map(max, scores)], alpha=0.15, **faint)
    started = [run for run in runs if run["evaluations"]]  # The axis is logarithmic.
    dots = ([run[name] for run in started] for name in ("evaluations", "qd_score"))
    by_evaluations.scatter(*dots, s=9, alpha=0.45, **faint)
    line = {"linewidth": 1.4, "markersize": 4, **style}
    by_evaluations.plot(spent[spent > 0], middle[spent > 0], **line)
    return by_time.plot(budgets, middle, **line)[0]
