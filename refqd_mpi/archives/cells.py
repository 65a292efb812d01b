"""The cells of the descriptor space: a centroidal Voronoi tessellation, or a grid.

Vassiliades, Chatzilygeroudis and Mouret, "Using Centroidal Voronoi Tessellations to Scale Up
the Multi-dimensional Archive of Phenotypic Elites Algorithm" (IEEE TEVC 2018).
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np

from refqd_mpi.archives import lloyd
from refqd_mpi.archives.shortlists import Shortlists
from refqd_mpi.common.cache import cached
from refqd_mpi.common.processor import host_name_and_features
from refqd_mpi.common.storage import read_arrays
from refqd_mpi.common.trees import Arrays

_TOLERANCE = 1e-4
"""Lloyd's steps end when the centres' summed squared movement in the unit cube is this small."""
_SLOW_PAIRS, _MOST_PAIRS = 150_000_000, 1_000_000_000
"""Cells times samples, above which a fit shows progress, and above which it skips k-means++."""
_LARGE_BATCH, _SHORTLISTED_CELLS = 256, range(16, 5000)
"""Only for these do `Shortlists` repay their making, which is 16 queries for each cell."""

Report = Callable[[str], None]


class Cells:
    """A descriptor belongs to the nearest centroid, once both are divided by `scale`."""

    def __init__(self, centroids: np.ndarray, scale: np.ndarray | None = None) -> None:
        """`centroids` is (cells, descriptor size), and `scale` (descriptor size,)."""
        from scipy.spatial import KDTree  # Imported late: only rank 0 needs it.

        self.centroids = centroids
        self.scale = np.ones(centroids.shape[1]) if scale is None else scale
        self._tree = KDTree(centroids / self.scale)

    def __len__(self) -> int:
        return len(self.centroids)

    def locate(self, descriptors: np.ndarray) -> np.ndarray:
        """Return the (n,) cells of (n, size) finite descriptors."""
        places = descriptors / self.scale
        if len(places) >= _LARGE_BATCH and self._shortlists:
            return self._shortlists.nearest(places)
        return np.asarray(self._tree.query(places)[1], np.int64)

    def rule(self) -> dict[str, np.ndarray]:
        """Return what `cells_of` needs besides the centroids."""
        return {"descriptor_scale": self.scale} if (self.scale != 1).any() else {}

    @cached_property
    def _shortlists(self) -> Shortlists | None:
        tree = self._tree
        suits = tree.m == 2 and tree.n in _SHORTLISTED_CELLS and (tree.mins < tree.maxes).all()
        return Shortlists(tree) if suits else None


class Grid(Cells):
    """A descriptor on a border goes to the upper cell. By distance, rounding would decide that."""

    def __init__(self, centroids: np.ndarray, shape: np.ndarray, bounds: np.ndarray) -> None:
        """`shape` is (descriptor size,), and `bounds` (2, descriptor size)."""
        self.centroids, self.scale = centroids, bounds[1] - bounds[0]
        self._shape, self._bounds = shape, bounds
        self._by_dimension = np.array([bounds[0], self.scale, shape, shape - 1], float)[..., None]

    def locate(self, descriptors: np.ndarray) -> np.ndarray:
        low, width, count, last = self._by_dimension
        values = descriptors.T.astype(float, order="C")  # Short rows are slow.
        # As float32, 0.7 lies just below the border that 700 lies on.
        places = (values + np.abs(values) * 2.0**-24 - low) / width * count + 1e-9
        cells, *others = np.minimum(np.maximum(places, 0), last).astype(np.int64)
        for indices, size in zip(others, self._shape[1:].tolist(), strict=True):
            cells = cells * size + indices
        return np.asarray(cells)

    def rule(self) -> dict[str, np.ndarray]:
        return {"grid_shape": self._shape, "grid_bounds": self._bounds}


_RULES = ("descriptor_scale", "grid_shape", "grid_bounds")


def cells_of(arrays: Arrays) -> Cells:
    """Return the cells of a result's or a checkpoint's arrays, as its run located them."""
    scale, shape, bounds = (np.array(arrays[name]) if name in arrays else None for name in _RULES)
    if shape is not None and bounds is not None:
        return Grid(np.array(arrays["centroids"]), shape, bounds)
    return Cells(np.array(arrays["centroids"]), scale)


def read_cells(path: Path) -> Cells:
    """Return the cells of archive.npz, measured.npz or reduced.npz, or raise `Damaged`."""
    return cells_of(read_arrays(path, ["centroids"], optional=_RULES))


class Tessellation(NamedTuple):
    """How a run's cells are made: as a grid, or by k-means on `n_samples` random points."""

    n_cells: int
    n_samples: int
    grid_shape: tuple[int, ...] | None = None
    ignores_units: bool = False
    """Whether each dimension counts by its share of its bounds. The papers' tasks' do not."""

    def cells(
        self, low: Sequence[float], high: Sequence[float], rng: np.random.Generator, report: Report
    ) -> Cells:
        """Return the cells between these bounds. In a grid, the last dimension varies fastest."""
        widths = np.subtract(high, low, dtype=np.float64)
        if self.grid_shape is None:
            centroids = cvt_centroids(self.n_cells, self.n_samples, low, high, rng, report)
            return Cells(centroids, widths if self.ignores_units and np.ptp(widths) else None)
        centres = (np.indices(self.grid_shape).reshape(len(low), -1).T + 0.5) / self.grid_shape
        centroids = (np.asarray(low) + centres * widths).astype(np.float32)
        if self.ignores_units:
            return Grid(centroids, np.array(self.grid_shape), np.array([low, high], np.float64))
        return Cells(centroids)


def cvt_centroids(
    n_cells: int,
    n_samples: int,
    low: Sequence[float],
    high: Sequence[float],
    rng: np.random.Generator,
    report: Report = lambda _: None,
) -> np.ndarray:
    """Return (cells, size) float32 centroids, by k-means on uniform samples of the unit cube.

    `report` hears what is being done, if that may take long.
    """
    samples, seed = rng.random((n_samples, len(low))), int(rng.integers(2**32))
    identity = [
        f"{n_cells} {samples.shape} {seed} {hashlib.sha256(samples.data).hexdigest()}",
        *(f"{package} {version(package)}" for package in ("scikit-learn", "scipy", "numpy")),
        *host_name_and_features(),
        *(Path(file).read_text(encoding="utf-8") for file in (__file__, lloyd.__file__)),
    ]
    stored = cached("cells/centroids", identity, lambda: _fit(samples, n_cells, seed, report))
    centres = np.frombuffer(stored).reshape(n_cells, len(low))
    return (np.asarray(low) + centres * np.subtract(high, low)).astype(np.float32)


def _fit(samples: np.ndarray, n_cells: int, seed: int, report: Report) -> bytes:
    pairs = n_cells * len(samples)
    doing = f"fitting {n_cells:,} cells to {len(samples):,} samples"
    if pairs > _SLOW_PAIRS:
        report(f"{doing} (framework.grid_shape needs no fitting)")
        report(doing)
    if pairs <= _MOST_PAIRS:
        return _k_means(samples, n_cells, seed).tobytes()

    def on_step(step: int) -> None:
        report(f"{doing}, step {step} of at most {lloyd.MOST_STEPS}")

    return lloyd.lloyd(samples, n_cells, _TOLERANCE, on_step).tobytes()


def _k_means(samples: np.ndarray, n_cells: int, seed: int) -> np.ndarray:
    from sklearn.cluster import KMeans  # Imported late: only rank 0 of a new run needs it.
    from threadpoolctl import threadpool_limits

    k_means = KMeans(
        n_cells,
        init="k-means++",
        n_init=1,
        max_iter=300,
        tol=_TOLERANCE / max(samples.var(axis=0).mean(), 1e-9),  # Its own is relative to this.
        random_state=seed,
    )
    with threadpool_limits(1):  # A program that uses the library may have more.
        return np.asarray(k_means.fit(samples).cluster_centers_, np.float64)
