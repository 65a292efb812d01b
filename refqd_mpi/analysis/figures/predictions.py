"""A model's predictions beside the real episode: a panel for each reward and observed value."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from refqd_mpi.analysis.figures.style import COLOURS, panels
from refqd_mpi.common.trees import Arrays

_MOST_VALUES = 19
_MOST_MARKED_STEPS = 60


def prediction_figure(name: str, saved: Arrays) -> Figure:
    """Draw a result's `model_*` arrays. Of many observed values, it shows the worst predicted."""
    real, means, deviations = (saved[f"model_{x}"] for x in ("real", "means", "deviations"))
    m, size = saved["weights"].shape[1], real.shape[1]
    errors = np.nansum(np.square(means - real), axis=0)
    errors[:m] = np.inf
    shown = np.sort(np.argsort(-errors, kind="stable")[:_MOST_VALUES])
    title = f"{name}: the model after {int(saved['model_steps']):,} steps, on a fresh episode"
    if len(shown) < size:
        title += f"\nthe {len(shown)} of {size} values with the largest errors, rewards first"
    n_columns = min(int(np.ceil(np.sqrt(len(shown) + 1))), 4)
    n_rows = len(shown) // n_columns + 1
    figure, grid = panels(n_rows, n_columns, title, (2.3 * n_columns + 0.1, 1.6 * n_rows))
    steps = np.arange(1, len(real) + 1)
    marks = {"markersize": 4 * (len(steps) <= _MOST_MARKED_STEPS), "linewidth": 1.2}
    for axes, value in zip(grid.flat, shown, strict=False):
        mean, spread = means[:, value], 2 * deviations[:, value]
        band = axes.fill_between(steps, mean - spread, mean + spread, color=COLOURS[1], alpha=0.2)
        (truth,) = axes.plot(steps, real[:, value], "-o", color="black", **marks)
        (guess,) = axes.plot(steps, mean, "--x", color=COLOURS[1], **marks)
        axes.set_ylabel(f"reward {value + 1}" if value < m else f"observation {value - m + 1}")
        axes.ticklabel_format(axis="y", useOffset=False)
    last = grid.flat[len(shown)]
    last.plot(steps, saved["model_actions"], ".", color="black")
    last.set_ylabel("action")
    last.yaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    for axes in grid.flat[: len(shown) + 1]:
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        axes.set_xlabel("step")
        axes.grid(alpha=0.25)
    for axes in grid.flat[len(shown) + 1 :]:
        axes.remove()
    labels = ["real", "predicted from the real step before", "± 2 deviations"]
    return figure.with_legend(dict(zip(labels, (truth, guess, band), strict=True)))
