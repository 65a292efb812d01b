"""The standard benchmarks of CMA-ME and its kin: sphere, Rastrigin and arm, on unbounded genotypes.

They are as in Fontaine and Nikolaidis, "Covariance Matrix Adaptation MAP-Annealing" (GECCO 2023).
Each maps (size,) values to a fitness of at most 100 and a (2,) descriptor.
"""

import math
from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from refqd_mpi.common.settings import Count, NonNegative
from refqd_mpi.definitions import FunctionTask
from refqd_mpi.tasks.functions import VectorTask
from refqd_mpi.tasks.kernel_scorer import KernelScorer
from refqd_mpi.tasks.scorer import Scorer

_EDGE = 5.12
_OPTIMUM = 0.4 * _EDGE
_SINE_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]
_LARGEST_KERNEL = 300
"""A kernel has code for each value, so longer genotypes are quicker to compile with XLA."""


def sphere(x: Array) -> tuple[Array, Array]:
    """Return the sum of squares, scaled, and the linear projection."""
    return _fitness(jnp.square, x), _projection(x)


def rastrigin(x: Array) -> tuple[Array, Array]:
    """Return Rastrigin's function, scaled, and the linear projection."""
    return _fitness(lambda u: u * u + 10 - 10 * _cosine(u), x), _projection(x)


def arm(x: Array) -> tuple[Array, Array]:
    """Return how alike the joints' angles are, and the position of the tip."""
    turns = jnp.cumsum(x) / (2 * np.pi)
    return 100 * (1 - x.var()), jnp.stack([_cosine(turns).sum(), _cosine(turns - 0.25).sum()])


def _fitness(cost: Callable[[Array], Array], x: Array) -> Array:
    """Return 100 if all values are the optimum, and 0 if all are at the far edge."""
    return 100 * (1 - cost(x - _OPTIMUM).mean() / cost(jnp.float32(-_EDGE - _OPTIMUM)))


def _projection(x: Array) -> Array:
    """Return the sum of each half of the values. One beyond the edge counts as edge / value."""
    inside, half = jnp.where(jnp.abs(x) <= _EDGE, x, _EDGE / x), len(x) // 2
    return jnp.stack([inside[:half].sum(), inside[half:].sum()])


def _cosine(turns: Array) -> Array:
    """Return cos(2π turns) to float32's precision. XLA's own takes one value at a time."""
    angle = 2 * np.pi * (0.25 - jnp.abs(turns - jnp.floor(turns + 0.5)))  # Within ±π/2.
    total = jnp.zeros_like(angle)
    for coefficient in reversed(_SINE_SERIES):
        total = total * (angle * angle) + coefficient
    return total * angle


def _draw_arm(x: np.ndarray) -> Any:
    from refqd_mpi.tasks.pictures import draw_path

    links = np.column_stack([np.cos(x.cumsum()), np.sin(x.cumsum())])
    return draw_path(0.5 + np.vstack([[0, 0], links.cumsum(axis=0)]) / (2 * len(x)))


_FUNCTIONS = {"sphere_proj": sphere, "rastrigin_proj": rastrigin, "arm_proj": arm}
_HALVES = ("sum of first half", "sum of second half")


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
            jit=True,
            size=self.size,
            bounds=None,
            start=0.0,
            start_sigma=self.start_sigma,
            descriptor_bounds=[(-reach, reach)] * 2,
            descriptor_names=("hand x", "hand y") if is_arm else _HALVES,
            draw=_draw_arm if is_arm else None,
        )

    @property
    def is_separable(self) -> bool:
        return self.size <= _LARGEST_KERNEL

    @property
    def cells_ignore_units(self) -> bool:
        """This changes no cell, but lets a grid find them by division and not by distance."""
        return True

    def scorer(self, chunk_size: int) -> Scorer:
        if self.size > _LARGEST_KERNEL:
            return super().scorer(chunk_size)
        return KernelScorer(_FUNCTIONS[self.name], self.size)
