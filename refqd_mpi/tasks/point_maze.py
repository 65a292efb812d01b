"""`pointmaze`: a point that must go round two walls to a goal.

From Pierrot et al., "Diversity Policy Gradient for Sample Efficient Quality-Diversity
Optimization" (GECCO 2022).
"""

from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from refqd_mpi.tasks.base import JaxTask, Step, TaskSpec, Video

_GOAL, _GOAL_REACH = (-0.5, 0.8), 0.05
_START_LOW, _START_HIGH = (-0.1, -1.0), (0.1, -0.7)


class _Wall(NamedTuple):
    left: float
    right: float
    bottom: float
    top: float

    def stop(self, old: Array, new: Array) -> Array:
        """Return where a move ends. A point that hits the wall slides along it."""
        across, rise = new - old
        # Both faces are tested where the line of motion meets the lower one, as published.
        x = old[0] + (self.bottom - old[1]) / jnp.where(rise == 0, 1, rise) * across
        meets = (self.left <= x) & (x <= self.right)
        y = jnp.where(meets & (old[1] <= self.bottom) & (new[1] > self.bottom), self.bottom, new[1])
        y = jnp.where(meets & (old[1] >= self.top) & (new[1] < self.top), self.top, y)
        return jnp.stack([new[0], y])


_WALLS = (_Wall(-0.5, jnp.inf, -0.5, -0.49), _Wall(-jnp.inf, 0.5, 0.2, 0.21))


class PointMaze(JaxTask):
    """The task, which is its own `Dynamics`. The state is the point's (2,) position."""

    offset_per_step: float = Field(frozen=True)

    @property
    def spec(self) -> TaskSpec:
        offset, names = self.offset_per_step * self.episode_len, ("final x", "final y")
        return TaskSpec((2,), 2, (-1, -1), (1, 1), offset, descriptor_names=names)

    def identity(self) -> list[str]:
        return [Path(__file__).read_text(encoding="utf-8")]

    def dynamics(self) -> Self:
        return self

    def reset(self, key: Array) -> tuple[Array, Array]:
        """Return a random point below the first wall, as both state and observation."""
        low, high = jnp.array(_START_LOW), jnp.array(_START_HIGH)
        point = jax.random.uniform(key, (2,), minval=low, maxval=high)
        return point, point

    def step(self, state: Array, action: Array) -> Step:
        """Move the point by a tenth of the (2,) action. Reaching the goal ends the episode."""
        point = state + jnp.clip(action, -1, 1) / 10
        for wall in _WALLS:
            point = wall.stop(state, point)
        point = jnp.clip(point, -1, 1)
        to_goal = point - jnp.array(_GOAL)
        arrived = (jnp.abs(to_goal) <= _GOAL_REACH).all()
        return Step(point, point, -jnp.linalg.norm(to_goal), arrived, descriptor=state)

    def video(self, states: np.ndarray) -> Video:
        from PIL import Image, ImageDraw

        def pixels(*points: Any) -> list[float]:
            return (200 + np.clip(points, -1, 1) * [200, -200]).ravel().tolist()

        def draw(step: int) -> Image.Image:
            image = Image.new("RGB", (400, 400), "#f2f2f2")
            pen, reach = ImageDraw.Draw(image), np.array([-_GOAL_REACH, _GOAL_REACH])
            pen.rectangle(pixels(_GOAL + reach, _GOAL - reach), "#009e73")
            for wall in _WALLS:
                pen.rectangle(pixels((wall.left, wall.top), (wall.right, wall.bottom)), "#222222")
            pen.line(pixels(*states[: step + 1]), "#56b4e9", 2)
            pen.circle(pixels(states[step]), 6, "#e69f00")
            return image

        return Video(len(states), 0.04, draw)
