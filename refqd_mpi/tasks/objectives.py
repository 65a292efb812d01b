"""The robots' two objectives, speed against energy, and their reference points.

The objectives follow Janmohamed, Pierrot and Cully, "Improving the Data Efficiency of
Multi-Objective Quality-Diversity through Gradient Assistance and Crowding Exploration" (2023).
"""

from collections.abc import Mapping
from typing import NamedTuple

OBJECTIVE_NAMES = ("forward reward", "minus control cost")
_MARGIN = 1.1
"""Keeps the reference point strictly below a policy whose actions are all at their limits."""


class _Worst(NamedTuple):
    """The worst that a robot does in an episode, as a mean over `episode_len` steps."""

    forward_reward: float
    """Physics sets no exact limit. This lies well below what random policies reach."""
    squared_actions: float
    cost_weight: float


_WORST: Mapping[str, _Worst] = {
    "hopper": _Worst(-3.0, 3, 0.001),
    "walker2d": _Worst(-3.0, 6, 0.001),
    "halfcheetah": _Worst(-3.0, 6, 0.1),
    "ant": _Worst(-3.0, 8, 0.5),
    "humanoid": _Worst(-3.0, 17 * 0.4**2, 0.1),  # Brax scales its actions to ±0.4.
}


def reference_point(robot: str, episode_len: int, cost_weight: float | None) -> tuple[float, ...]:
    """Return a point below a robot's two returns. Without a `cost_weight`, it has Brax's."""
    worst = _WORST[robot]
    cost = _MARGIN * (cost_weight or worst.cost_weight) * worst.squared_actions
    return worst.forward_reward * episode_len, -round(cost * episode_len, 9)
