"""The cells of the descriptor space: a centroidal Voronoi tessellation, or a grid.

Vassiliades, Chatzilygeroudis and Mouret, "Using Centroidal Voronoi Tessellations to Scale Up
the Multi-dimensional Archive of Phenotypic Elites Algorithm" (IEEE TEVC 2018).
"""

import hashlib
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np

from refqd_mpi.common.cache import cached
from refqd_mpi.common.processor import host_name_and_features

_TOLERANCE = 1e-4
"""Lloyd's steps end when the centres' summed squared movement in the unit cube is this small."""


class Cells:
    def __init__(self, centroids: np.ndarray) -> None:
        """`centroids` is (cells, descriptor size)."""
        from scipy.spatial import KDTree  # Imported late: only rank 0 needs it.

        self.centroids = centroids
        self._tree = KDTree(centroids)

    def __len__(self) -> int:
        return len(self.centroids)

    def locate(self, descriptors: np.ndarray) -> np.ndarray:
        """Return the (n,) cells whose centroids are nearest to (n, size) finite descriptors."""
        return np.asarray(self._tree.query(descriptors)[1], np.int64)


class Tessellation(NamedTuple):
    n_cells: int
    n_samples: int
    grid_shape: tuple[int, ...] | None = None

    def centroids(
        self, low: Sequence[float], high: Sequence[float], rng: np.random.Generator
    ) -> np.ndarray:
        """A grid's cells are those nearest to their centres. The last dimension varies fastest."""
        if self.grid_shape is None:
            return cvt_centroids(self.n_cells, self.n_samples, low, high, rng)
        centres = (np.indices(self.grid_shape).reshape(len(low), -1).T + 0.5) / self.grid_shape
        return (np.asarray(low) + centres * np.subtract(high, low)).astype(np.float32)


def cvt_centroids(
    n_cells: int,
    n_samples: int,
    low: Sequence[float],
    high: Sequence[float],
    rng: np.random.Generator,
) -> np.ndarray:
    """Return (cells, size) float32 centroids, by k-means on uniform samples of the unit cube."""
    samples, seed = rng.random((n_samples, len(low))), int(rng.integers(2**32))
    identity = [
        f"{n_cells} {samples.shape} {seed} {hashlib.sha256(samples.data).hexdigest()}",
        *(f"{package} {version(package)}" for package in ("scikit-learn", "scipy", "numpy")),
        *host_name_and_features(),
        Path(__file__).read_text(encoding="utf-8"),
    ]
    stored = cached("cells/centroids", identity, lambda: _k_means(samples, n_cells, seed).tobytes())
    centres = np.frombuffer(stored).reshape(n_cells, len(low))
    return (np.asarray(low) + centres * np.subtract(high, low)).astype(np.float32)


def _k_means(samples: np.ndarray, n_cells: int, seed: int) -> np.ndarray:
    from sklearn.cluster import KMeans  # Imported late: only rank 0 of a new run needs it.

    k_means = KMeans(
        n_cells,
        init="k-means++",
        n_init=1,
        max_iter=300,
        tol=_TOLERANCE / max(samples.var(axis=0).mean(), 1e-9),  # Its own is relative to this.
        random_state=seed,
    )
    return np.asarray(k_means.fit(samples).cluster_centers_, np.float64)
