"""The elites and the children, as a user's `ask` and `tell` see them."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np


class Solutions:
    """Some solutions. Each array is a copy, which the user may change. An index selects some.

    Attributes:
        fitnesses: (n,), with -inf for a failed evaluation.
        descriptors: (n, dimensions).
        status: (n,), of children only: 0 for not added, 1 for better than its cell's elite, and 2
            for in an empty cell, all by the archive as it was before the batch.
        improvement: (n,), of children only: the lead over the cell's elite, or the fitness in an
            empty cell.
        extras: of children only: the task's (n, ...) extras by name, with NaN for a failure.
    """

    def __init__(
        self, scores: Mapping[str, Any], fetch: Callable[[np.ndarray], np.ndarray], rows: np.ndarray
    ) -> None:
        """Hold those `rows` of the `scores`. `fetch` maps (n,) rows to new (n, size) genotypes."""
        self._scores, self._fetch, self._rows = scores, fetch, rows
        vars(self).update(jax.tree.map(lambda values: values.take(rows, axis=0), scores))

    @cached_property
    def genotypes(self) -> np.ndarray:
        """The (n, size) float32 genotypes. They are fetched when first read: select first."""
        genotypes = self._fetch(np.ravel(self._rows))
        return genotypes.reshape(*np.shape(self._rows), genotypes.shape[1])

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Self:
        return type(self)(self._scores, self._fetch, self._rows[index])
