"""The planar arm, sphere and Rastrigin, as QDax defines them (Chalumeau et al., JMLR 2024).

The arm is from Cully, Clune, Tarapore and Mouret (Nature 2015).
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from refqd_mpi.common.settings import Count
from refqd_mpi.definitions import FunctionTask
from refqd_mpi.tasks.functions import VectorTask


def _joints(x: Any, xp: Any) -> Any:
    """Return the (size, 2) ends of the links, for an arm of length 1/2 in the unit square."""
    headings = xp.cumsum(2 * xp.pi * x - xp.pi)
    links = xp.stack([xp.cos(headings), xp.sin(headings)], axis=1)
    return 0.5 + xp.cumsum(links, axis=0) / (2 * len(x))


def arm(x: Array) -> tuple[Array, Array]:
    """Return minus the deviation of the (size,) joint angles, and the (2,) position of the tip."""
    return -x.std(), _joints(x, jnp)[-1]


def sphere(x: Array) -> tuple[Array, Array]:
    """Return minus the sum of squares of (size,) values scaled to ±5, and the first two values."""
    return -jnp.square(10 * x - 5).sum(), x[:2]


def rastrigin(x: Array) -> tuple[Array, Array]:
    """Return minus Rastrigin's function of (size,) values scaled to ±5, and the first two."""
    z = 10 * x - 5
    return -(10 + z**2 - 10 * jnp.cos(2 * jnp.pi * z)).sum(), x[:2]


def _draw_arm(x: np.ndarray) -> Any:
    from refqd_mpi.tasks.pictures import draw_path

    return draw_path(np.vstack([[0.5, 0.5], _joints(x, np)]))


class _Problem(NamedTuple):
    function: Callable[[Array], tuple[Array, Array]]
    offset: Callable[[int], float]
    """Maps a size to a QD offset that keeps every fitness at or above 0."""
    draw: Callable[[np.ndarray], Any] | None = None
    descriptor_names: tuple[str, str] = ("first value", "second value")


_PROBLEMS = {
    "arm": _Problem(arm, lambda size: 0.5, _draw_arm, ("hand x", "hand y")),
    "sphere": _Problem(sphere, lambda size: 25.0 * size),
    "rastrigin": _Problem(rastrigin, lambda size: 41.0 * size),
}


class Standard(VectorTask):
    """One of the three built-in functions, on `size` values in [0, 1]."""

    name: Literal["arm", "sphere", "rastrigin"] = Field(frozen=True)
    size: Count = Field(100, ge=2)

    @property
    def definition(self) -> FunctionTask:
        function, offset, draw, names = _PROBLEMS[self.name]
        return FunctionTask(
            function=function,
            size=self.size,
            descriptor_bounds=[(0, 1), (0, 1)],
            descriptor_names=names,
            qd_offset=offset(self.size),
            jit=True,
            draw=draw,
        )
