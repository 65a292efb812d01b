"""Archive maps: each cell's best fitness or its hypervolume, as stored and as last measured."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from scipy.spatial import Voronoi

from refqd_mpi.analysis.figures.style import panels
from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.archives.cells import cells_of
from refqd_mpi.common.trees import Arrays

_MOST_DIMENSIONS = 4
_MOST_ASPECT = 4


def archive_maps(run: SavedRun, title: str) -> Figure:
    """Draw each cell's best fitness."""
    saved = run.arrays("reduced.npz")
    raw, measured = saved["fitnesses"], saved["reeval_history_fitnesses"][-1]
    return _maps(saved, raw, measured, "fitness", f"{title}, seed {run.config['seed']}")


def hypervolume_maps(run: SavedRun, title: str) -> Figure:
    """Draw the hypervolume of each cell's front."""
    saved = run.arrays("reduced.npz")
    raw = np.where(saved["front_sizes"], saved["hypervolumes"], -np.inf)
    sizes, volumes = (saved[f"reeval_history_{x}"][-1] for x in ("front_sizes", "hypervolumes"))
    measured = np.where(sizes, volumes, -np.inf)
    return _maps(saved, raw, measured, "hypervolume", f"{title}, seed {run.config['seed']}")


def _maps(
    saved: Arrays, raw: np.ndarray, measured: np.ndarray, quantity: str, title: str
) -> Figure:
    """With more than two dimensions, each pair of the first four shows the best cell behind it."""
    centroids, bounds = saved["centroids"], saved["descriptor_bounds"]
    versions = {
        f"raw, generation {saved['generation']}": raw,
        f"re-evaluated, generation {saved['reeval_history_generations'][-1]}": measured,
    }
    finite = np.concatenate([scores[np.isfinite(scores)] for scores in versions.values()])
    colours = ScalarMappable(
        Normalize(*(finite.min(), finite.max()) if len(finite) else (0, 1)), "viridis"
    )
    painter, size = _Painter(centroids, bounds, colours), centroids.shape[1]
    pairs = list(itertools.combinations(range(min(size, _MOST_DIMENSIONS)), 2))
    if size <= 2:
        figure, grid = panels(1, 2, title, sharey=True)
        if size == 2:  # The usual layout can push a label off the page beside axes of fixed shape.
            figure.set_layout_engine("compressed")
        for axes, (name, fitnesses) in zip(grid[0], versions.items(), strict=True):
            if size == 1:
                painter.bars(axes, fitnesses, quantity)
            else:
                painter.cells(axes, fitnesses, cells_of(saved).scale)
            axes.set_title(name)
            axes.label_outer()
    else:
        figure, grid = panels(2, len(pairs), title, (1.75 * len(pairs) + 1, 4.2))
        for row, (name, fitnesses) in zip(grid, versions.items(), strict=True):
            row[0].set_title(name, loc="left").set_in_layout(True)
            for axes, pair in zip(row, map(list, pairs), strict=True):
                painter.projection(axes, fitnesses, pair)
    if size > 1:
        figure.colorbar(colours, ax=grid, label=f"{quantity}; white where empty", shrink=0.85)
    return figure


def cell_outlines(centroids: np.ndarray, bounds: np.ndarray) -> list[np.ndarray]:
    """Return each cell's (corners, 2) polygon. Far points close those at the edge."""
    reach = 10 * np.linalg.norm(bounds[1] - bounds[0])
    far = bounds.mean(axis=0) + reach * np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]])
    diagram = Voronoi(np.concatenate([centroids, far]))
    return [diagram.vertices[diagram.regions[i]] for i in diagram.point_region[: len(centroids)]]


class _Painter(NamedTuple):
    """Draws (cells,) scores on one run's cells, with the colours that all panels share."""

    centroids: np.ndarray
    bounds: np.ndarray
    colours: Any

    def bars(self, axes: Any, fitnesses: np.ndarray, quantity: str) -> None:
        centroids, bounds, colours = self
        order = np.argsort(centroids[:, 0])
        centres, heights = centroids[order, 0], fitnesses[order]
        edges = np.concatenate([bounds[0], (centres[1:] + centres[:-1]) / 2, bounds[1]])
        low, high, filled = colours.norm.vmin, colours.norm.vmax, np.isfinite(heights)
        floor = low - 0.05 * ((high - low) or 1)
        shape = (edges[:-1][filled], heights[filled] - floor, np.diff(edges)[filled], floor)
        axes.bar(*shape, align="edge", color=colours.to_rgba(heights[filled]))
        axes.set(xlim=bounds[:, 0], xlabel="descriptor", ylabel=quantity)

    def cells(self, axes: Any, fitnesses: np.ndarray, scale: np.ndarray) -> None:
        centroids, bounds, colours = self
        faces = colours.to_rgba(np.ma.masked_invalid(fitnesses))
        outlines = [corners * scale for corners in cell_outlines(centroids / scale, bounds / scale)]
        axes.add_collection(
            PolyCollection(outlines, facecolors=faces, edgecolors="0.75", linewidths=0.2)
        )
        _frame(axes, bounds, [0, 1])
        width, height = (bounds[1] - bounds[0]) / scale
        axes.set_box_aspect(np.clip(height / width, 1 / _MOST_ASPECT, _MOST_ASPECT))

    def projection(self, axes: Any, fitnesses: np.ndarray, pair: list[int]) -> None:
        centroids, bounds, colours = self
        bins = max(2, round(len(centroids) ** (1 / 3)))
        positions = (centroids[:, pair] - bounds[0, pair]) / (bounds[1, pair] - bounds[0, pair])
        best = np.full((bins, bins), -np.inf)
        np.maximum.at(best, tuple((positions * bins).astype(int).clip(0, bins - 1).T), fitnesses)
        edges = np.linspace(bounds[0, pair], bounds[1, pair], bins + 1).T
        axes.pcolormesh(*edges, np.ma.masked_invalid(best.T), norm=colours.norm, cmap=colours.cmap)
        _frame(axes, bounds, pair)
        axes.set_box_aspect(1)


def _frame(axes: Any, bounds: np.ndarray, pair: list[int]) -> None:
    axes.set(xlim=bounds[:, pair[0]], ylim=bounds[:, pair[1]])
    axes.set(xlabel=f"descriptor {pair[0] + 1}", ylabel=f"descriptor {pair[1] + 1}")
    axes.spines[:].set_visible(True)
