"""The population of Dominated Novelty Search, which needs no cells.

Bahlous-Boldi, Faldor et al., "Dominated Novelty Search: Rethinking Local Competition in
Quality-Diversity" (2025).
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from refqd_mpi.archives.base import AddInfo, Archive, Entries, Status
from refqd_mpi.common.trees import Arrays, to_arrays

_BLOCK_SIZE = 2**17
"""How many distances are held at once, so that memory does not grow as the population squared."""
_TREE_FROM, _TREE_ROWS, _TREE_SIZES = 1500, 256, range(1, 7)
"""Above so many solutions, with descriptors of these sizes, a k-d tree searches earlier blocks."""


@dataclass(frozen=True)
class DominatedNoveltyArchive(Archive):
    """Keeps the `capacity` solutions that lie farthest from fitter ones.

    A candidate's improvement is its dominated novelty, and its status is `NEW` if it survives.

    Attributes:
        population: the fittest first. Of two equally fit ones, the older counts as the fitter.
        scale: the (descriptor size,) units in which distances are measured.
    """

    population: Entries
    capacity: int
    n_neighbors: int
    scale: np.ndarray

    @classmethod
    def empty(cls, capacity: int, n_neighbors: int, scale: np.ndarray, dtype: np.dtype) -> Self:
        """Return an archive without entries, whose fitnesses are of that `dtype`."""
        descriptors = np.zeros((0, len(scale)), np.float32)
        nobody = Entries(np.zeros(0, dtype), descriptors, np.zeros(0, np.int32))
        return cls(nobody, capacity, n_neighbors, scale)

    @property
    def elites(self) -> Entries:
        return self.population

    def add(self, candidates: Entries) -> tuple[Self, AddInfo]:
        finite = candidates.finite
        pairs = zip(self.population, candidates.take(finite), strict=True)
        pool = Entries(*(np.concatenate([old, new], dtype=old.dtype) for old, new in pairs))
        by_fitness = np.argsort(-pool.fitness, kind="stable")
        pool = pool.take(by_fitness)
        novelty = dominated_novelty(pool.descriptors / self.scale, self.n_neighbors)
        survivors = pool.take(np.sort(np.argsort(-novelty, kind="stable")[: self.capacity]))

        survives = np.isin(candidates.slots, survivors.slots)
        improvement = np.full(len(finite), -np.inf)
        improvement[finite] = novelty[np.argsort(by_fitness)[len(self.population.slots) :]]
        status = np.where(survives, Status.NEW, Status.NOT_ADDED).astype(np.int8)
        return replace(self, population=survivors), AddInfo(status, improvement, survives)

    def save(self) -> dict[str, np.ndarray]:
        return to_arrays("archive", self.population)

    def restore(self, arrays: Arrays) -> Self:
        fields = (np.array(arrays[f"archive/{name}"]) for name in Entries._fields)
        return replace(self, population=Entries(*fields))


def dominated_novelty(descriptors: np.ndarray, n_neighbors: int) -> np.ndarray:
    """Return each solution's mean distance to the `n_neighbors` nearest of the fitter ones.

    The (n, size) `descriptors` come fittest first, and the result is (n,). A solution with fewer
    fitter ones averages over those that it has, and the fittest scores infinity.
    """
    from scipy.spatial import KDTree  # Imported late: only rank 0 needs these.
    from scipy.spatial.distance import cdist

    n, size = descriptors.shape
    novelty, uses_tree = np.full(n, np.inf), n > _TREE_FROM and size in _TREE_SIZES
    block_rows = _TREE_ROWS if uses_tree else max(1, _BLOCK_SIZE // max(n, 1))
    for start in range(1, n, block_rows):
        rows = np.arange(start, min(start + block_rows, n))
        k, first = min(n_neighbors, rows[-1]), start if uses_tree else 0
        distances = cdist(descriptors[rows], descriptors[first : rows[-1]])
        distances[np.arange(first, rows[-1]) >= rows[:, None]] = np.inf
        if uses_tree:
            tree = KDTree(descriptors[:first], compact_nodes=False, balanced_tree=False)
            distances = np.column_stack([tree.query(descriptors[rows], k)[0], distances])
        # Sorted, because the order that a partition leaves depends on the processor.
        nearest = np.sort(np.partition(distances, k - 1)[:, :k])
        novelty[rows] = np.where(np.isinf(nearest), 0, nearest).sum(axis=1) / np.minimum(rows, k)
    return novelty
