"""The standard benchmarks of CMA-ME and its kin: sphere, Rastrigin and arm, on unbounded genotypes.

They are as in Fontaine and Nikolaidis, "Covariance Matrix Adaptation MAP-Annealing" (GECCO 2023).
Each maps (n, size) genotypes to (n,) fitnesses of at most 100 and (n, 2) descriptors. They are in
NumPy, whose float32 cosine is several times as fast as XLA's.
"""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from pydantic import Field

from refqd_mpi.common.settings import Count, NonNegative
from refqd_mpi.definitions import FunctionTask
from refqd_mpi.tasks.functions import VectorTask

_EDGE = 5.12
_OPTIMUM = 0.4 * _EDGE

Scores = tuple[np.ndarray, np.ndarray]


def sphere(x: np.ndarray) -> Scores:
    """Return the scaled sum of squares, and the linear projection."""
    return _fitness(np.square, x), _projection(x)


def rastrigin(x: np.ndarray) -> Scores:
    """Return Rastrigin's function, scaled, and the linear projection."""
    return _fitness(lambda u: 10 - 10 * np.cos(2 * np.pi * u) + np.square(u), x), _projection(x)


def arm(x: np.ndarray) -> Scores:
    """Return how alike the joints' angles are, and the position of the tip."""
    return 100 * (1 - x.var(axis=1).astype(float)), _links(x).sum(axis=2).T


def _fitness(cost: Callable[[Any], Any], x: np.ndarray) -> np.ndarray:
    """Return 100 where all values are the optimum, and 0 where all are at the far edge."""
    worst = x.shape[1] * cost(-_EDGE - _OPTIMUM)
    return np.asarray(100 * (1 - cost(x - _OPTIMUM).sum(axis=1).astype(float) / worst))


def _projection(x: np.ndarray) -> np.ndarray:
    """Return the sum of each half of the values. One beyond the edge counts as edge / value."""
    with np.errstate(divide="ignore", over="ignore"):
        inside = np.where(np.abs(x) <= _EDGE, x, _EDGE / x)
    return np.add.reduceat(inside, [0, x.shape[1] // 2], axis=1)


def _links(x: np.ndarray) -> np.ndarray:
    """Return the (2, ..., size) steps along the links, which have length 1."""
    headings = x.cumsum(axis=-1)
    return np.array([np.cos(headings), np.sin(headings)])


def _draw_arm(x: np.ndarray) -> Any:
    from refqd_mpi.tasks.pictures import draw_path

    return draw_path(0.5 + np.vstack([[0, 0], _links(x).T.cumsum(axis=0)]) / (2 * len(x)))


_FUNCTIONS = {"sphere_proj": sphere, "rastrigin_proj": rastrigin, "arm_proj": arm}


class Projection(VectorTask):
    """One of the three benchmarks, on `size` values that start at 0."""

    name: Literal["sphere_proj", "rastrigin_proj", "arm_proj"] = Field(frozen=True)
    size: Count = Field(100, ge=2)
    start_sigma: NonNegative = Field(0.5, le=1e6)

    @property
    def definition(self) -> FunctionTask:
        is_arm = self.name == "arm_proj"
        reach = self.size if is_arm else self.size / 2 * _EDGE
        return FunctionTask(
            function=_FUNCTIONS[self.name],
            batched=True,
            size=self.size,
            bounds=None,
            start=0.0,
            start_sigma=self.start_sigma,
            descriptor_bounds=[(-reach, reach)] * 2,
            draw=_draw_arm if is_arm else None,
        )

    @property
    def cells_ignore_units(self) -> bool:
        """This changes no cell, but lets a grid find them by division and not by distance."""
        return True
