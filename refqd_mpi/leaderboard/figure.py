"""The leaderboard's figure: a column for each task, against CPU time and against evaluations."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from refqd_mpi.analysis.figures.curves import with_legend
from refqd_mpi.analysis.figures.style import line_styles, panels, short_ticks
from refqd_mpi.common.text import plural
from refqd_mpi.leaderboard.rows import Row, distinct, select


def draw(rows: list[Row]) -> Figure | None:
    """Draw each method's median and every seed, or return None if no run has finished."""
    board = select(rows, stage="board")
    if not (points := select(board, status="finished")):
        return None
    tasks, styles = distinct(points, "task"), line_styles(distinct(board, "emitter"))
    title = (
        f"Each elite is corrected with {plural(points[0]['episodes'], 'fresh episode')}. Lines are "
        f"medians over {plural(len(distinct(points, 'seed')), 'seed')}, bands their range and dots "
        "single seeds."
    )
    if missing := len(select(board, status="missing")):
        title += f" {plural(missing, 'run')} missing."
    inches = (max(6.0, 3.5 * len(tasks) + 0.4), 6.8)
    figure, grid = panels(2, len(tasks), title, inches, sharey="col")
    legend = {}
    for (by_time, by_evaluations), task in zip(grid.T, tasks, strict=True):
        of_task = select(points, task=task)
        for emitter in distinct(of_task, "emitter"):
            runs = select(of_task, emitter=emitter)
            legend[emitter] = _method(by_time, by_evaluations, runs, styles[emitter])
        by_time.set(title=task, xlabel="CPU time (s)", xlim=(0, None))
        by_time.set_xticks([0, *sorted(distinct(of_task, "cpu_time"))[-4:]])
        by_time.xaxis.set_major_formatter("{x:g}")
        by_evaluations.set(xlabel="evaluations", xscale="log")
        low, high = by_evaluations.get_xlim()
        steps = (1,) if high > 1000 * low else (1, 3) if high > 30 * low else (1, 2, 5)
        by_evaluations.xaxis.set_major_locator(LogLocator(subs=steps))
        by_evaluations.xaxis.set_major_formatter(EngFormatter(sep=""))
        by_evaluations.xaxis.set_minor_formatter(NullFormatter())
        for axes in (by_time, by_evaluations):
            axes.grid(alpha=0.25)
            short_ticks(axes.yaxis)
    for axes in grid[:, 0]:
        axes.set_ylabel("corrected QD score")
    return with_legend(figure, legend)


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
