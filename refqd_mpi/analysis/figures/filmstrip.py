"""An episode as a row of pictures."""

import numpy as np

from refqd_mpi.analysis.figures.style import LINE, PAGE_WIDTH, StyledFigure, house_style, per_row
from refqd_mpi.tasks.base import Video

_FRAMES = 8
_LEAST_SIDE, _MOST_HEIGHT, _GAP = 0.8, 3.0, 0.04
_LEAST_WIDTH = 0.75
"""In inches, like those above. A label needs this much."""


def filmstrip(
    video: Video, start: int, end: int, frames: int | None, width: float | None
) -> StyledFigure:
    """Draw steps at equal intervals, from `start` to `end`, in as many rows as they need."""
    steps = np.unique(np.linspace(start, end, frames or _FRAMES).round()).astype(int).tolist()
    if video.stills:
        stills = video.stills(steps)
    else:
        stills = [(video.draw(step), f"step {step}" * (video.length > 1)) for step in steps]
    aspect, width = stills[0][0].width / stills[0][0].height, width or PAGE_WIDTH
    n_columns = per_row(len(stills), width, max(_LEAST_WIDTH, _LEAST_SIDE * aspect))
    across = min((width + _GAP) / n_columns - _GAP, _MOST_HEIGHT * aspect)
    high, n_lines = across / aspect, len(stills[0][1].splitlines())
    row_height = high + LINE * n_lines + 2 * _GAP * bool(n_lines)
    size = np.array([n_columns * (across + _GAP) - _GAP, -(-len(stills) // n_columns) * row_height])
    with house_style():
        figure = StyledFigure(figsize=tuple(size))
        for number, (picture, label) in enumerate(stills):
            row, column = divmod(number, n_columns)
            corner = np.array([column * (across + _GAP), size[1] - row * row_height - high])
            axes = figure.add_axes((*corner / size, across / size[0], high / size[1]))
            axes.imshow(np.asarray(picture), aspect="auto")
            axes.set(xticks=[], yticks=[])
            axes.set_xlabel(label.replace("-", "\N{MINUS SIGN}"), labelpad=2)
            axes.spines[:].set(visible=True, color="0.7", linewidth=0.5)
    return figure
