"""Environments whose observations and actions are more than one array."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import refqd_mpi

# Keywords keep their order, and the keys of a plain dictionary are sorted.
SEEN = Dict(
    where=Box(-1, 1, (2, 2), np.float64),
    gear=Discrete(3, start=-1),
    inner=Dict({"z": Tuple([MultiBinary(2), Box(0, 2**40, (), np.int64)]), "a": Discrete(2)}),
    dials=MultiDiscrete([[2, 3]], start=[[5, -2]]),
)
CHOICES = Tuple([MultiDiscrete([2, 3], start=[1, -1], dtype=np.int16), MultiBinary(1)])
MIXED = Dict(push=Box(2, 6, (2,)), gear=Discrete(3, start=4), rest=CHOICES)
SMOOTH = Dict(push=Box(2, 6, (2,)), turn=Box(-3, 0, ()))


class Echo(gymnasium.Env):
    """It shows random observations in arrays that it reuses, and rewards a sum over the action."""

    metadata = {"render_modes": ("rgb_array",)}  # noqa: RUF012

    def __init__(self, seen=SEEN, acted=MIXED, objectives=1, render_mode=None):
        self.observation_space, self.action_space, self.objectives = seen, acted, objectives
        self.total = 0

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(0)
        self.shown = self.observation_space.sample()
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action)
        flat = gymnasium.spaces.flatten(self.action_space, action).astype(float)
        reward = float(flat @ np.arange(1, len(flat) + 1))
        self.total += reward
        later = self.observation_space.sample()
        if isinstance(later, dict) and "where" in later:
            self.shown["where"][:] = later.pop("where")
            self.shown.update(later)
        else:
            self.shown = later
        return self.shown, reward if self.objectives == 1 else [reward, -(reward**2) / 20], 0, 0, {}

    def render(self):
        return np.full((8, 8, 3), self.total % 256, np.uint8)


def echo(seen=SEEN, acted=MIXED, objectives=1, **options):
    def descriptor(observations, actions):
        first = next(iter(actions.values())) if isinstance(actions, dict) else actions[0]
        return np.mean(first)

    return refqd_mpi.GymTask(
        env=lambda **how: Echo(seen, acted, objectives, **how),
        episode_len=4,
        **{"descriptor": descriptor, "descriptor_bounds": [(-1, 6)]} | options,
    )


mixed, smooth = echo(), echo(acted=SMOOTH)
torn = echo(Dict(gear=Discrete(3), where=Box(0, 1, (2,))), CHOICES, objectives=2)
torn_mixed, torn_wide = echo(objectives=2), echo(acted=MultiBinary(11), objectives=2)
