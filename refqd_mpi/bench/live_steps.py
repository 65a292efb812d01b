"""The episodes that all contenders on a MuJoCo task play, and a record of their live steps.

What a step costs depends on its contacts, so nothing is timed on states that no episode reaches.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.common import randomness
from refqd_mpi.policies.control import MLPSettings
from refqd_mpi.policies.policy import Policy
from refqd_mpi.rollout.engines import SimdEngine
from refqd_mpi.rollout.episode import EpisodeStats
from refqd_mpi.tasks.mujoco.dynamics import MujocoState
from refqd_mpi.tasks.mujoco.task import MujocoTask


class Episodes(NamedTuple):
    """Random policies without a trunk, each with a start of its own."""

    policy: Policy
    heads: np.ndarray
    """(episodes, weights)"""
    keys: np.ndarray
    """(episodes, 2)"""

    @staticmethod
    def draw(task: MujocoTask, network: MLPSettings, count: int) -> "Episodes":
        """Return policies such as a run begins with. They are the same in every call."""
        policy = network.policy(task.spec.observation_shape, task.spec.action_size)
        rng = np.random.default_rng(0)
        heads = np.stack([policy.head.init(rng) for _ in range(count)])
        return Episodes(policy, heads, randomness.keys(0, "start", 0, count))

    def part(self, start: int, stop: int) -> "Episodes":
        """Return those from `start` up to `stop`."""
        return Episodes(self.policy, self.heads[start:stop], self.keys[start:stop])


class LiveSteps(NamedTuple):
    """Steps in the order of their episodes. Every array has a row for each."""

    stats: EpisodeStats
    state: MujocoState
    actions: np.ndarray
    outcomes: np.ndarray
    """The qpos and then the qvel that the kernel came to."""
    episodes: np.ndarray
    left: np.ndarray
    """The live steps from this one to the end of its episode."""

    def rows(self, chosen: np.ndarray) -> "LiveSteps":
        """Return the steps with these (n,) numbers."""
        return jax.tree.map(lambda values: values[chosen], self)

    def in_lanes(self, lanes: int) -> "LiveSteps":
        """Interleave them, so that each lane has consecutive steps, and its neighbours others.

        The first few steps come twice, if that is needed to fill the lanes.
        """
        n = len(self.actions)
        return self.rows(np.arange(n + -n % lanes).reshape(lanes, -1).T.ravel() % n)

    def differences(self, outcomes: Any) -> np.ndarray:
        """Return each step's largest difference from these outcomes, over 1 + their magnitude."""
        return (np.abs(self.outcomes - outcomes) / (1 + np.abs(outcomes))).max(axis=1)


def record_steps(task: MujocoTask, engine: SimdEngine, episodes: Episodes) -> LiveSteps:
    """Play the episodes, and return their live steps, apart from any that blew up."""
    head: Any = episodes.policy.head

    def play(heads: Array, keys: Array) -> Any:
        def step(now: Any, _: None) -> tuple[Any, Any]:
            stats, leaves = now
            actions = jax.vmap(head.apply)(head.unflatten(heads), stats.observation)
            batch_first = [jnp.moveaxis(leaf, -1, 0) for leaf in leaves]
            return engine.advance(stats, leaves, actions), (stats, batch_first, actions)

        return jax.lax.scan(step, engine.start(keys), length=task.episode_len + 1)[1]

    played = jax.jit(play)(episodes.heads, episodes.keys)
    stats, leaves, actions = jax.tree.map(lambda x: np.asarray(x).swapaxes(0, 1), played)
    like, _ = jax.eval_shape(task.dynamics().reset, jax.random.key(0))
    state = jax.tree.unflatten(jax.tree.structure(like), leaves)
    live = stats.running[:, :-1] & stats.finite[:, 1:]
    numbers, times = np.nonzero(live)
    stats, before, actions = jax.tree.map(lambda x: x[numbers, times], (stats, state, actions))
    outcomes = np.hstack([x[numbers, times + 1] for x in (state.qpos, state.simulation.qvel)])
    return LiveSteps(stats, before, actions, outcomes, numbers, live.sum(axis=1)[numbers] - times)
