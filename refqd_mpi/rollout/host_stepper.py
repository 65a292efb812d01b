"""The one loop for environments outside JAX: it steps them, and calls the jitted agents."""

import contextlib
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from refqd_mpi.common.finite import finite_rows
from refqd_mpi.policies.agent import Agent
from refqd_mpi.rollout.stepper import AgentBatch, StepOptions, Stepper, Trajectories, action_noise
from refqd_mpi.tasks.base import HostTask


class StepLog(NamedTuple):
    """The caller's (n, n_steps, ...) arrays, which the stepper fills in."""

    actions: np.ndarray
    terminated: np.ndarray | None = None
    observations: np.ndarray | None = None
    """Before each step."""
    unrounded: np.ndarray | None = None
    """The same in float64."""
    journals: np.ndarray | None = None
    """(n,) objects: each environment's `Journal`."""


class HostStepper(Stepper):
    """The network's batch has `width` rows. When an agent is done, the next one takes its row.

    So a finished environment is never stepped again, and the compiled shape, which a score's bits
    could depend on, never changes.

    Args:
        threads: the threads that step the environments.
    """

    def __init__(
        self, task: HostTask, agent: Agent, options: StepOptions, width: int, threads: int = 1
    ) -> None:
        self._task, self._spec, self._agent, self._options = task, task.spec, agent, options
        self._width, self._threads = width, threads
        self._act = jax.jit(agent.act)

    @property
    def env_state_size(self) -> int:
        return self._state_dtype.itemsize if self._options.restarts else 0

    def play(self, batch: AgentBatch, step_log: StepLog | None = None) -> Trajectories:
        if self._task.side_by_side:
            return self._play(batch, step_log)
        rows = [slice(env, env + 1) for env in range(len(batch.start_keys))]
        parts = [
            self._play(_among(batch, row), step_log and StepLog(*_rows_of(step_log, row)))
            for row in rows
        ]
        return Trajectories(*map(np.concatenate, zip(*parts, strict=True)))

    def _play(self, batch: AgentBatch, step_log: StepLog | None) -> Trajectories:
        options, n = self._options, len(batch.start_keys)
        trajectories = self._blank(batch)
        steps, finite, memory = trajectories.steps, trajectories.finite, trajectories.memory
        noise = np.zeros((n, options.n_steps), np.float32)
        if self._agent.samples:
            assert batch.noise_keys is not None
            noise = action_noise(batch.noise_keys, options.n_steps)
        occupancy = _Occupancy(self._agent, batch, self._width)
        ages, done = np.zeros(n, np.int32), np.zeros(n, bool)

        with contextlib.closing(self._task.environments(batch.start_keys, self._threads)) as envs:
            observations = envs.reset().copy()
            if options.restarts and batch.env_states is not None:
                for env, saved in enumerate(batch.env_states.view(self._state_dtype)[:, 0]):
                    if saved["begun"]:
                        envs.load(env, saved["state"])
                        ages[env], observations[env] = saved["age"], saved["observation"]
            while len(live := occupancy.live):
                agents, now = occupancy.agents, (live, steps[live])
                chance = noise[agents, steps[agents] % options.n_steps]
                move = self._act(occupancy.params, memory[agents], observations[agents], chance)
                memory[live], actions, sound = (np.asarray(x)[occupancy.occupied] for x in move)
                if not sound.all():
                    actions[~sound] = 0
                if step_log and step_log.observations is not None:
                    step_log.observations[now] = observations[live]
                if step_log and step_log.unrounded is not None:
                    step_log.unrounded[now] = envs.unrounded(live)
                seen, rewards, terminated, truncated = envs.step(live, actions)
                observations[live], trajectories.rewards[now] = seen, rewards
                if step_log:
                    step_log.actions[now] = actions
                if step_log and step_log.terminated is not None:
                    step_log.terminated[now] = terminated
                if options.keeps_observations:
                    trajectories.next_observations[now] = seen
                steps[live] += 1
                ages[live] += 1
                finite[live] = sound & finite_rows(rewards) & finite_rows(seen)
                ended = terminated | truncated | (ages[live] >= self._task.episode_len)
                trajectories.ends[now] = ended
                if options.restarts:
                    for env in live[ended]:
                        observations[env], ages[env] = envs.restart(env), 0
                        memory[env, : self._agent.episodic_size] = 0
                over = (
                    ~finite[live]
                    | (steps[live] == options.n_steps)
                    | (ended & (not options.restarts))
                )
                if over.any():
                    done[live] = over
                    occupancy.replace(done)
            if step_log and step_log.journals is not None:
                for env in range(n):
                    step_log.journals[env] = envs.journal(env)
            if not options.restarts:
                envs.verify()
            else:
                for env in np.flatnonzero(finite).tolist():
                    saved = (1, ages[env], observations[env], envs.save(env))
                    trajectories.env_states.view(self._state_dtype)[env] = saved
        return trajectories

    @cached_property
    def _state_dtype(self) -> np.dtype[Any]:
        observation = (self._spec.observation_dtype, (self._spec.observation_size,))
        state = (np.uint8, (self._task.state_size(),))
        return np.dtype(
            [("begun", "u1"), ("age", "<i4"), ("observation", observation), ("state", state)]
        )

    def _blank(self, batch: AgentBatch) -> Trajectories:
        """The records take memory only where they are written."""
        spec, n, length = self._spec, len(batch.start_keys), self._options.n_steps
        memory = np.zeros((n, self._agent.memory_size), np.float32)
        if batch.memory is not None:
            memory[:] = batch.memory
        next_observations = (n, length * self._options.keeps_observations, spec.observation_size)
        return Trajectories(
            steps=np.zeros(n, np.int32),
            finite=np.ones(n, bool),
            rewards=np.zeros((n, length, *spec.reward_shape)),
            ends=np.zeros((n, length), bool),
            next_observations=np.zeros(next_observations, spec.observation_dtype),
            memory=memory,
            env_states=np.zeros((n, self.env_state_size), np.uint8),
        )


class _Occupancy:
    """Which agent has which row of the batch. An idle row keeps its last, and is ignored."""

    def __init__(self, agent: Agent, batch: AgentBatch, size: int) -> None:
        self._agent, self._heads, self._n = agent, batch.heads, len(batch.start_keys)
        self._trunk, self._next = batch.trunk, min(size, self._n)
        self.agents, self.occupied = np.arange(size) % self._n, np.arange(size) < self._n
        self.live = self.agents[self.occupied]
        self.params = jax.device_put(self._unpacked())

    def replace(self, done: np.ndarray) -> None:
        before = self._next
        for row in np.flatnonzero(self.occupied & done[self.agents]):
            self.occupied[row] = self._next < self._n
            if self.occupied[row]:
                self.agents[row], self._next = self._next, self._next + 1
        self.live = self.agents[self.occupied]
        if self._next > before and self._heads.ndim == 2:
            # The trunk may be megabytes, and stays on the device.
            self.params = jax.tree.map(self._unless_trunk, self.params, self._unpacked())

    def _unpacked(self) -> Any:
        heads = self._heads[self.agents] if self._heads.ndim == 2 else self._heads
        return self._agent.unpack(self._trunk, heads)

    def _unless_trunk(self, old: Any, new: np.ndarray) -> Any:
        return old if np.may_share_memory(new, self._trunk) else jax.device_put(new)


def _among(batch: AgentBatch, rows: slice) -> AgentBatch:
    trunk, heads, *others = batch
    return AgentBatch(trunk, heads[rows] if heads.ndim == 2 else heads, *_rows_of(others, rows))


def _rows_of(arrays: Iterable[np.ndarray | None], rows: slice) -> list[Any]:
    return [None if array is None else array[rows] for array in arrays]
