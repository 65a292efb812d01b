"""Archive maps: a score for each cell, with one colour scale for all the maps of a figure."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import Normalize
from scipy.spatial import KDTree, Voronoi

from refqd_mpi.analysis.figures.style import (
    LINE,
    PAGE_WIDTH,
    StyledFigure,
    panels,
    per_row,
    short_ticks,
    text_width,
    wrap,
)
from refqd_mpi.archives.cells import cells_of
from refqd_mpi.common.trees import Arrays

_MOST_DIMENSIONS = 4
_MOST_ASPECT = 4
_LEAST_SIDE, _MOST_SIDE, _GAP, _LABELS, _BAR = 1.3, 2.4, 0.2, 0.45, 0.7


class Map(NamedTuple):
    """One panel. All of a figure's are of one task, though their cells may differ."""

    title: str
    scores: np.ndarray
    """(cells,), with -inf where empty."""
    saved: Arrays
    """The arrays of reduced.npz, which describe the cells."""


def side_by_side(
    maps: Sequence[Map], dimensions: Sequence[str], quantity: str, title: str, width: float | None
) -> StyledFigure:
    """Draw a panel for each map. A third and a fourth dimension run within blocks."""
    painters, size = _painters(maps), len(dimensions)
    room = (width or PAGE_WIDTH) - _LABELS - _BAR * (size > 1)
    n_columns = per_row(len(maps), room, _LEAST_SIDE)
    n_rows, side = -(-len(maps) // n_columns), room / n_columns - _GAP
    side = side if width else min(side, _MOST_SIDE)
    height = side * painters[0].aspect if size > 1 else 0.7 * side
    if height > 2 * _MOST_SIDE:
        side, height = side * 2 * _MOST_SIDE / height, 2 * _MOST_SIDE
    inner = [f"\nin each block: {name}" for name in dimensions[2:4]] + ["", ""]
    outer = [*dimensions, quantity][:2]
    x, y = (wrap(a + b, n + _GAP) for a, b, n in zip(outer, inner, (side, height), strict=False))
    titles = [wrap(own.title, side + 0.1) for own in maps]
    above, below = (LINE * max(len(t.splitlines()) for t in texts) for texts in (titles, [x]))
    is_ragged = n_rows * n_columns > len(maps)
    across = width or n_columns * (side + _GAP) + PAGE_WIDTH - room
    down = n_rows * (height + above + 0.15) + (below + 0.25) * (1 + is_ragged)
    figure, grid = panels(n_rows, n_columns, title, (across, down), sharey=size == 1)
    for number, (axes, painter) in enumerate(zip(grid.flat, painters, strict=False)):
        (painter.bars, painter.cells, painter.blocks)[min(size, 3) - 1](axes)
        is_lowest, is_first = number + n_columns >= len(maps), number % n_columns == 0
        axes.set(title=titles[number], xlabel=x * is_lowest, ylabel=y * is_first)
        axes.tick_params(labelbottom=is_lowest, labelleft=is_first)
    for axes in grid.flat[len(maps) :]:
        axes.remove()
    return _with_bar(figure, painters[0].colours, quantity, n_rows * height) if size > 1 else figure


def in_pairs(
    maps: Sequence[Map], dimensions: Sequence[str], quantity: str, title: str, width: float | None
) -> StyledFigure:
    """Draw a row for each map, and a column for each pair of the first four dimensions."""
    pairs = list(itertools.combinations(range(min(len(dimensions), _MOST_DIMENSIONS)), 2))
    painters, width = _painters(maps), width or 1.6 * len(pairs) + _BAR
    side = max(0.5, (width - _BAR) / len(pairs) - _LABELS - 0.1)
    labels = [wrap(name, side + 0.1) for name in dimensions]
    row_height = side + 0.5 + LINE * max(len(label.splitlines()) for label in labels)
    figure, grid = panels(len(maps), len(pairs), title, (width, len(maps) * row_height))
    for row, own, painter in zip(grid, maps, painters, strict=True):
        row[0].set_title(own.title.replace("\n", ", "), loc="left")
        for axes, pair in zip(row, map(list, pairs), strict=True):
            painter.projection(axes, pair)
            axes.set(xlabel=labels[pair[0]], ylabel=labels[pair[1]])
    return _with_bar(figure, painters[0].colours, quantity, len(maps) * side)


def cell_outlines(centroids: np.ndarray, bounds: np.ndarray) -> list[np.ndarray]:
    """Return each cell's (corners, 2) polygon. Far points close those at the edge."""
    reach = 10 * np.linalg.norm(bounds[1] - bounds[0])
    far = bounds.mean(axis=0) + reach * np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]])
    diagram = Voronoi(np.concatenate([centroids, far]))
    return [diagram.vertices[diagram.regions[i]] for i in diagram.point_region[: len(centroids)]]


def _painters(maps: Sequence[Map]) -> list["_Painter"]:
    finite = np.concatenate([own.scores[np.isfinite(own.scores)] for own in maps])
    colours = ScalarMappable(
        Normalize(*(finite.min(), finite.max()) if len(finite) else (0, 1)), "viridis"
    )
    return [
        _Painter(scores, x["centroids"], x["descriptor_bounds"], cells_of(x).scale, colours)
        for _, scores, x in maps
    ]


def _with_bar(figure: StyledFigure, colours: Any, quantity: str, height: float) -> StyledFigure:
    # The usual layout can push a label off the page beside axes of fixed shape.
    figure.set_layout_engine("compressed")
    label = f"{quantity}; white where empty"
    label = label if text_width(label) < height else wrap(quantity, height + _GAP)
    bar = figure.colorbar(colours, ax=figure.axes, label=label, aspect=height / 0.1, pad=0.02)
    short_ticks(bar.ax.yaxis, 6)
    return figure


class _Painter(NamedTuple):
    """Draws (cells,) scores on one run's cells, with the colours that all panels share."""

    scores: np.ndarray
    centroids: np.ndarray
    bounds: np.ndarray
    scale: np.ndarray
    colours: Any

    @property
    def aspect(self) -> float:
        sides = (self.bounds[1] - self.bounds[0]) / self.scale
        ratio = sides[1] / sides[0] if len(sides) == 2 else 1
        return float(np.clip(ratio, 1 / _MOST_ASPECT, _MOST_ASPECT))

    def bars(self, axes: Any) -> None:
        scores, centroids, bounds, _, colours = self
        order = np.argsort(centroids[:, 0])
        centres, heights = centroids[order, 0], scores[order]
        edges = np.concatenate([bounds[0], (centres[1:] + centres[:-1]) / 2, bounds[1]])
        low, high, filled = colours.norm.vmin, colours.norm.vmax, np.isfinite(heights)
        floor = low - 0.05 * ((high - low) or 1)
        shape = (edges[:-1][filled], heights[filled] - floor, np.diff(edges)[filled], floor)
        axes.bar(*shape, align="edge", color=colours.to_rgba(heights[filled]))
        axes.set(xlim=bounds[:, 0])
        short_ticks(axes.xaxis, 3)
        short_ticks(axes.yaxis)

    def cells(self, axes: Any) -> None:
        scores, centroids, bounds, scale, colours = self
        faces = colours.to_rgba(np.ma.masked_invalid(scores))
        edges = np.where(faces[:, 3:] > 0, faces, (0.85, 0.85, 0.85, 1))
        outlines = [corners * scale for corners in cell_outlines(centroids / scale, bounds / scale)]
        axes.add_collection(
            PolyCollection(outlines, facecolors=faces, edgecolors=edges, linewidths=0.2)
        )
        self._frame(axes, [0, 1])

    def projection(self, axes: Any, pair: list[int]) -> None:
        """Each square shows the best cell behind it."""
        bins = max(2, round(len(self.centroids) ** (1 / 3)))
        self._squares(axes, self._best(pair, [bins, bins]), pair)

    def blocks(self, axes: Any) -> None:
        """The first two dimensions choose a block, and the next two a square in it."""
        shown = list(range(min(self.centroids.shape[1], _MOST_DIMENSIONS)))
        bins = [len(np.unique(self.centroids[:, n])) for n in range(self.centroids.shape[1])]
        if np.prod(bins, dtype=float) != len(self.centroids):  # They are no grid.
            bins = [max(2, round(len(self.centroids) ** (1 / len(shown))))] * len(shown)
        best = self._best(shown, bins[: len(shown)]).reshape(*bins[:3], -1).swapaxes(1, 2)
        self._squares(axes, best.reshape(bins[0] * bins[2], -1), [0, 1])
        for rule, dimension in ((axes.axvline, 0), (axes.axhline, 1)):
            for edge in self._edges(dimension, bins[dimension])[1:-1]:
                rule(edge, color="black", linewidth=0.4)

    def _best(self, dimensions: list[int], bins: Sequence[int]) -> np.ndarray:
        """Return each bin's best cell, by their centroids. A bin without one shows the nearest."""
        (low, high), centroids = self.bounds[:, dimensions], self.centroids[:, dimensions]
        places = ((centroids - low) / (high - low) * bins).astype(int).clip(0, np.subtract(bins, 1))
        best = np.full(bins, np.nan)
        np.fmax.at(best, tuple(places.T), self.scores)
        vacant = np.argwhere(np.isnan(best))
        middles = low + (vacant + 0.5) / bins * (high - low)
        scale = np.broadcast_to(self.scale, self.bounds[0].shape)[dimensions]
        best[tuple(vacant.T)] = self.scores[KDTree(centroids / scale).query(middles / scale)[1]]
        return best

    def _edges(self, dimension: int, count: int) -> np.ndarray:
        low, high = self.bounds[:, dimension]
        return np.linspace(float(low), float(high), count + 1)

    def _squares(self, axes: Any, best: np.ndarray, pair: list[int]) -> None:
        x, y = map(self._edges, pair, best.shape)
        look = {"norm": self.colours.norm, "cmap": self.colours.cmap}
        axes.pcolormesh(x, y, np.ma.masked_invalid(best.T), **look)
        self._frame(axes, pair)

    def _frame(self, axes: Any, pair: list[int]) -> None:
        axes.set(xlim=self.bounds[:, pair[0]], ylim=self.bounds[:, pair[1]], box_aspect=self.aspect)
        short_ticks(axes.xaxis, 4)
        short_ticks(axes.yaxis, 4)
        axes.spines[:].set_visible(True)
