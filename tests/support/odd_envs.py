"""Gymnasium environments with odd habits, for `task=tests.support.odd_envs:Name-v0`."""

import random

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


class Careless(gymnasium.Env):
    """It draws from the global generators, and its spaces start at 5."""

    observation_space, action_space = Discrete(3, start=5), Discrete(2, start=5)

    def reset(self, *, seed=None, options=None):
        return 5 + random.randrange(3), {}

    def step(self, action):
        assert action in (5, 6)
        return 7, np.random.random() + random.random(), False, False, {}


class Brittle(gymnasium.Env):
    """Its reward is the action, but NaN above 11."""

    observation_space, action_space = Box(-1, 1, (2, 2)), Box(8, 12, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros((2, 2), np.float32), {}

    def step(self, action):
        return self.reset()[0], np.nan if action[0] > 11 else float(action[0]), False, False, {}


class Unbounded(Brittle):
    action_space = Box(-np.inf, np.inf, (1,))


for kind in (Careless, Brittle, Unbounded):
    gymnasium.register(f"{kind.__name__}-v0", kind, max_episode_steps=4)
