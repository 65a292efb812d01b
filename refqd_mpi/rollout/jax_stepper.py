"""Plays agents with memory on a JAX task, in one jitted call."""

from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.common.rows import padded
from refqd_mpi.policies.agent import Agent, forget
from refqd_mpi.rollout.engines import Engine
from refqd_mpi.rollout.stepper import AgentBatch, StepOptions, Stepper, Trajectories
from refqd_mpi.simd.interpreter import is_key
from refqd_mpi.tasks.base import JaxTask

Episodes = Any
"""An engine's `EpisodeStats` and its task's state."""


class _Loop(NamedTuple):
    time: Array
    live: Array
    finite: Array
    steps: Array
    memory: Array
    episodes: Episodes
    records: dict[str, Any]


class JaxStepper(Stepper):
    """Plays up to `size` agents, always in the same compiled shape."""

    def __init__(
        self, task: JaxTask, agent: Agent, options: StepOptions, engine: Engine, size: int
    ) -> None:
        self._task, self._agent, self._options, self._engine = task, agent, options, engine
        self._width = size + -size % engine.lanes
        self._jitted = jax.jit(self._trajectories, static_argnames="traces")

    @property
    def env_state_size(self) -> int:
        return self._state_dtype.itemsize if self._options.restarts else 0

    def play(self, batch: AgentBatch) -> Trajectories:
        return self._play(batch, traces=False)[0]

    def trace(self, batch: AgentBatch) -> tuple[Trajectories, list[np.ndarray]]:
        """Play, and also return the leaves of the first agent's task state, with time first."""
        trajectories, states = self._play(batch, traces=True)
        return trajectories, [leaf[: trajectories.steps[0] + 1] for leaf in states]

    def _play(self, batch: AgentBatch, traces: bool) -> tuple[Trajectories, list[np.ndarray]]:
        n = len(batch.start_keys)

        def widened(rows: np.ndarray | None, size: int = 0, dtype: type = np.float32) -> np.ndarray:
            rows = np.zeros((n, size), dtype) if rows is None else rows
            return padded(rows, self._width) if rows.ndim == 2 else rows

        loop, leaves = jax.device_get(
            self._jitted(
                batch.trunk,
                widened(batch.heads),
                widened(batch.start_keys),
                widened(batch.memory, self._agent.memory_size),
                self._from_bytes(widened(batch.env_states, self.env_state_size, np.uint8)),
                np.int32(n),
                traces,
            )
        )
        env_states = np.zeros((n, self.env_state_size), np.uint8)
        if self._options.restarts:
            saved, kept = env_states.view(self._state_dtype)[:, 0], loop.finite[:n]
            for name, values in zip(saved.dtype.names or (), [kept, *leaves], strict=True):
                saved[name][kept] = values[:n][kept]
        rewards, ends, next_observations = (
            loop.records[name].swapaxes(0, 1)[:n]
            for name in ("rewards", "ends", "next_observations")
        )
        trajectories = Trajectories(
            loop.steps[:n],
            loop.finite[:n],
            rewards.astype(np.float64),
            ends,
            next_observations,
            np.array(loop.memory[:n]),
            env_states,
        )
        return trajectories, loop.records["states"]

    def _trajectories(
        self,
        trunk: Array,
        heads: Array,
        keys: Array,
        memory: Array,
        env_states: list[Array],
        n_used: Array,
        traces: bool,
    ) -> tuple[_Loop, list[Array]]:
        agent, options, engine, width = self._agent, self._options, self._engine, self._width
        params, fresh = agent.unpack(trunk, heads), engine.start(keys)
        episodes = self._choose(env_states[0], env_states[1:], fresh) if options.restarts else fresh
        put = partial(jax.lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)

        def step(loop: _Loop) -> _Loop:
            (stats, state), live, time = loop.episodes, loop.live, loop.time
            move = agent.act(params, loop.memory, stats.observation, jnp.zeros(width))
            stats = stats._replace(running=stats.running & live)  # Spare lanes, and time limits.
            stats, state = episodes = engine.advance(stats, state, move.actions)
            sound = stats.finite & move.finite
            ended = ~stats.running | (stats.steps >= self._task.episode_len)
            now = {"rewards": jnp.where(live, stats.reward.T, 0).T, "ends": ended}
            now |= {"next_observations": stats.observation} if options.keeps_observations else {}
            records = loop.records | {k: put(loop.records[k], now[k], time) for k in now}
            pairs = zip(records["states"], self._first_lane(state), strict=False)
            records["states"] = [put(rows, leaf, time + 1) for rows, leaf in pairs]
            memory = jnp.where(live[:, None], move.memory, loop.memory)
            if options.restarts:
                memory = forget(agent, memory, ended)
                episodes = self._choose(ended, self._leaves(fresh), episodes)
            still_live = live & sound & (~ended | options.restarts)
            finite = loop.finite & (sound | ~live)
            return _Loop(time + 1, still_live, finite, loop.steps + live, memory, episodes, records)

        length, first = options.n_steps, self._first_lane(episodes[1]) if traces else []
        records = {
            "rewards": jnp.zeros((length, *fresh[0].reward.shape)),
            "ends": jnp.zeros((length, width), bool),
            "next_observations": jnp.zeros(
                (length * options.keeps_observations, *fresh[0].observation.shape)
            ),
            "states": [jnp.broadcast_to(x, (length + 1, *x.shape)) for x in first],
        }
        live, steps = jnp.arange(width) < n_used, jnp.zeros(width, jnp.int32)
        loop = _Loop(jnp.int32(0), live, jnp.ones(width, bool), steps, memory, episodes, records)
        loop = jax.lax.while_loop(lambda c: (c.time < length) & c.live.any(), step, loop)
        return loop._replace(episodes=None), self._leaves(loop.episodes) * options.restarts

    def _first_lane(self, state: Any) -> list[Array]:
        return [jnp.moveaxis(x, self._engine.batch_axis, 0)[0] for x in jax.tree.leaves(state)]

    def _leaves(self, episodes: Episodes) -> list[Array]:
        """Return plain arrays with the batch first."""
        plain = (
            jax.random.key_data(x) if is_key(x.dtype) else x for x in jax.tree.leaves(episodes)
        )
        return [jnp.moveaxis(x, a, 0) for x, a in zip(plain, self._axes(episodes), strict=True)]

    def _choose(self, where: Array, leaves: list[Array], otherwise: Episodes) -> Episodes:
        """Take the lanes `where` from `leaves`, which are as `_leaves` gives them."""
        likes, structure = jax.tree.flatten(otherwise)
        chosen = []
        for new, like, axis in zip(leaves, likes, self._axes(otherwise), strict=True):
            old = jax.random.key_data(like) if is_key(like.dtype) else like
            mask = where.reshape(-1, *[1] * (new.ndim - 1))
            leaf = jnp.where(jnp.moveaxis(mask, 0, axis), jnp.moveaxis(new, 0, axis), old)
            chosen.append(jax.random.wrap_key_data(leaf) if is_key(like.dtype) else leaf)
        return jax.tree.unflatten(structure, chosen)

    def _axes(self, episodes: Episodes) -> list[int]:
        stats, state = episodes
        return [0] * len(stats) + [self._engine.batch_axis] * len(jax.tree.leaves(state))

    def _from_bytes(self, env_states: np.ndarray) -> list[np.ndarray]:
        """Return whether each has begun, then the leaves."""
        if not self._options.restarts:
            return []
        saved = env_states.view(self._state_dtype)[:, 0]
        return [saved[name].copy() for name in saved.dtype.names or ()]

    @cached_property
    def _state_dtype(self) -> np.dtype[Any]:
        keys = jax.ShapeDtypeStruct((self._width, 2), jnp.uint32)
        leaves = jax.eval_shape(lambda keys: self._leaves(self._engine.start(keys)), keys)
        return np.dtype([("begun", bool), *(("", x.dtype, x.shape[1:]) for x in leaves)])
