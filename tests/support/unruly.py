"""Users' tasks that keep global state, reuse arrays or bend Gymnasium's rules."""

import random

import gymnasium
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.spaces import Box, Discrete

import refqd_mpi

SIMULATOR = {"time": 0, "clients": 0, "episodes": 0}
BUFFER = np.zeros(1)


class Walk(gymnasium.Env):
    """It observes its time, and earns 1 a step."""

    observation_space, action_space = Box(0, np.inf, (1,)), Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(), self.reward(action), self.ends(action), False, {}

    def observe(self):
        return np.float32([self.time])

    def reward(self, action):
        return 1.0

    def ends(self, action):
        return False


def walk(length=3, descriptor=lambda seen, actions: seen[-1], side_by_side=True, **parts):
    """Return the task of a `Walk` with some of its methods or spaces replaced."""
    return refqd_mpi.GymTask(
        env=type("Walk", (Walk,), parts),
        episode_len=length,
        descriptor=descriptor,
        descriptor_bounds=[(0, 9)],
        side_by_side=side_by_side,
    )


def _reset_the_clock(self, *, seed=None, options=None):
    SIMULATOR["time"] = 0
    return Walk.reset(self, seed=seed)


def _tick(self, action):
    SIMULATOR["time"] += 1
    return SIMULATOR["time"]


def _connect(self):
    assert not SIMULATOR["clients"], "one client at a time"
    SIMULATOR["clients"] += 1


def _disconnect(self):
    SIMULATOR["clients"] -= 1


def _into_the_buffer(self):
    BUFFER[:] = self.time
    return BUFFER


def _set_a_goal(self, *, seed=None, options=None):
    result = Walk.reset(self, seed=seed)
    SIMULATOR["goal"] = self.goal = self.np_random.random()
    return result


def _with_a_legacy_seed(self, *, seed=None, options=None):
    self.legacy = np.random.RandomState(seed)
    return Walk.reset(self, seed=seed)


def _with_fixed_seeds(self, *, seed=None, options=None):
    np.random.seed(42), random.seed(42)
    return Walk.reset(self, seed=seed)


def _count_episodes(self, *, seed=None, options=None):
    SIMULATOR["episodes"] += 1
    return Walk.reset(self, seed=seed)


def _zeroes_what_it_gets(seen, actions):
    last = seen[-1].copy()
    seen[:] = 0
    return last


def _ticks_when_idle(self, action):
    return _tick(self, action) if action[0] == 0 else 0.0


def _flips_when_idle(self, action):
    return 1.0 * (action[0] == 0 and np.random.default_rng().random() < 0.5)


def _noise(*_):
    return random.random() + np.random.normal()


clock = walk(reset=_reset_the_clock, reward=_tick)
goal = walk(reset=_set_a_goal, reward=lambda self, _: 2.0 * (self.goal == SIMULATOR["goal"]))
one_client = walk(__init__=_connect, close=_disconnect, reward=lambda self, _: self.time)
buffered = walk(observe=_into_the_buffer, reward=lambda self, _: BUFFER)
rarely_shared = walk(reset=_reset_the_clock, reward=_ticks_when_idle)
rarely_noisy = walk(length=1, reward=_flips_when_idle)
fragile = walk(reward=lambda self, action: 1 / float(self.time < 2 or action[0] == 0))
plain_cart = refqd_mpi.GymTask(env=CartPoleEnv)
declared = walk(reset=_reset_the_clock, reward=_ticks_when_idle, side_by_side=False)
dice = walk(reward=lambda self, _: _noise() + self.action_space.sample()[0], descriptor=_noise)
fixed_dice = walk(reset=_with_fixed_seeds, reward=lambda *_: random.random() + np.random.random())
legacy = walk(reset=_with_a_legacy_seed)
remembers = walk(reset=_count_episodes, reward=lambda *_: SIMULATOR["episodes"])
arrays = walk(reward=lambda _, a: 1 + 0 * a if a[0] > 0 else 1.0, ends=lambda _, a: a > 2)
far = walk(
    observe=lambda self: np.array([1.5e11 + self.time]),
    reward=lambda *_: 1e8 + 0.25,
    descriptor=lambda seen, actions: seen[-1] - seen[0],
)
destructive = walk(descriptor=_zeroes_what_it_gets)
endless = walk(length=None)

outside = walk(observation_space=Discrete(2), observe=lambda self: self.time)
outside_at_the_end = walk(
    observation_space=Discrete(3),
    observe=lambda self: self.time,
    ends=lambda self, _: self.time > 2,
)
longer_observation = walk(observe=lambda self: np.zeros(2))
grey = walk(observation_space=Box(0, 255, (2, 2), np.uint8), observe=lambda _: np.eye(2) / 2)
no_reward = walk(reward=lambda *_: None)
two_flags = walk(ends=lambda *_: [False, False])
growing_reward = walk(reward=lambda self, _: [1.0] * self.time)
two_rewards = walk(reward=lambda *_: [1.0, 2.0])
scalarised = walk(reward_space=Box(0, 1, (2,)))
old_step = walk(step=lambda self, _: (self.observe(), 1.0, False, {}))
old_reset = walk(reset=lambda self, seed=None: np.zeros(1))


def pendulum(limit=None, **more):
    return refqd_mpi.GymTask(
        env=lambda: gymnasium.make("Pendulum-v1", max_episode_steps=limit),
        descriptor=lambda seen, actions: actions.mean(),
        descriptor_bounds=[(-2, 2)],
        **more,
    )


long_limit, short_limit, cut_short = pendulum(1005), pendulum(7), pendulum(7, episode_len=9)
without_descriptor = refqd_mpi.GymTask(env=Walk, episode_len=3)


def function(body, **more):
    return refqd_mpi.FunctionTask(function=body, size=2, descriptor_bounds=[(0, 1)], **more)


def reuses_its_result(x):
    BUFFER[:] = x[0]
    return BUFFER, BUFFER


def noise(x):
    return _noise(), x[:1]


def _counts_calls(x):
    SIMULATOR["time"] += 1
    return SIMULATOR["time"], x[:1]


reusing, noisy, counting = function(reuses_its_result), function(noise), function(_counts_calls)
frozen_noise = function(noise, jit=True)
failing = function(lambda x: (-np.inf, None) if x[0] > 0.5 else np.nan if x[1] > 0.5 else (1, x[0]))
shifted = function(lambda x: (1e8 + float(x[0]), x[:1]))
picky = function(lambda x: (1 / float(x[0] * 8 % 1 == 0), x[:1]))
narrow = function(lambda x: (1.0, 0.5), bounds=(1e9, 1e9 + 1))
