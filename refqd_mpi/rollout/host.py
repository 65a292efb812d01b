"""Whole episodes of a chunk of Q-networks, on games that run outside JAX."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.common.trees import Arrays
from refqd_mpi.policies.layers import Params
from refqd_mpi.policies.policy import Policy
from refqd_mpi.rollout.base import Episodes, starts_of
from refqd_mpi.rollout.transitions import transition_dtype
from refqd_mpi.tasks.base import HostTask

_CPU_SEATS = 4  # A shared trunk then costs half as much a frame as with one, and more gain little.
_NOT_FINITE = -1


class HostRollout:
    """The network's batch is a fixed number of seats. When a game ends, the next takes its seat.

    So a finished game is never stepped again, and the compiled shape, which a score's bits
    could depend on, never changes.

    Args:
        threads: those that step the games.
    """

    engine_name = "xla"

    def __init__(
        self, task: HostTask, policy: Policy, chunk_size: int, on_gpu: bool, threads: int = 1
    ) -> None:
        self.spec, self.chunk_size = task.spec, chunk_size
        self._task, self._policy, self._threads = task, policy, threads
        # On a CPU a whole network plays alone, so that its weights stay in the cache.
        self._seats = chunk_size if on_gpu else _CPU_SEATS if policy.trunk.n_weights else 1
        self._act = jax.jit(self._best_actions)

    def play(
        self,
        genotypes: np.ndarray,
        context: Arrays,
        transitions: bool = False,
        start_keys: np.ndarray | None = None,
    ) -> Episodes:
        n, length, fields = len(genotypes), self._task.episode_len, transition_dtype(self.spec)
        record = np.zeros((n, length), fields)  # Takes memory only where it is written.
        actions_taken, rewards = np.zeros((n, length), np.int32), np.zeros((n, length), np.float32)
        steps, ended, failed = np.zeros(n, np.int32), np.zeros(n, bool), np.zeros(n, bool)
        trunk = jax.device_put(self._policy.trunk.unflatten(context["trunk"]))

        seated, occupied = np.arange(self._seats) % n, np.arange(self._seats) < n
        n_started, heads = min(self._seats, n), None
        games = self._task.games(starts_of(n, context, start_keys), self._threads)
        with contextlib.closing(games):
            observations = games.reset().copy()
            while occupied.any():
                if heads is None:
                    heads = jax.device_put(self._policy.head.unflatten(genotypes[seated]))
                actions = np.asarray(self._act(trunk, heads, observations[seated]))[occupied]
                live = seated[occupied]
                now = (live, steps[live])
                if transitions:
                    record["observation"][now] = observations[live]
                failed[live], actions_taken[now] = actions == _NOT_FINITE, actions
                observations[live], rewards[now], ended[live] = games.step(live, actions.clip(0))
                steps[live] += 1

                over = ended | failed | (steps == length)
                for seat in np.flatnonzero(occupied & over[seated]):
                    occupied[seat] = n_started < n
                    if occupied[seat]:
                        seated[seat], n_started, heads = n_started, n_started + 1, None

        episodes = Episodes(
            np.where(failed, np.float32(-np.inf), rewards.sum(axis=1)),
            np.zeros((n, self.spec.descriptor_size), np.float32),
            steps,
            [],
        )
        for game, count in enumerate(np.where(failed, 0, steps)):
            if count:
                episodes.descriptors[game] = self._task.describe(actions_taken[game, :count])
            if transitions:
                rows = record[game, :count]
                rows["action"], rows["reward"] = actions_taken[game, :count], rewards[game, :count]
                rows["done"][-1:], rows["truncated"][-1:] = True, not ended[game]
                episodes.transitions.append(rows)
        return episodes

    def _best_actions(self, trunk: Params, heads: Params, observations: Array) -> Array:
        """Return the (seats,) actions of highest value, or `_NOT_FINITE`."""
        features = self._policy.trunk.apply(trunk, observations)
        values = jax.vmap(self._policy.head.apply)(heads, features)
        return jnp.where(jnp.isfinite(values).all(axis=1), values.argmax(axis=1), _NOT_FINITE)
