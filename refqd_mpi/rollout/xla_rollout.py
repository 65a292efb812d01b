"""Whole episodes of a chunk of policies in one jitted call: any network, on any engine."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.common.accelerator import is_on_device
from refqd_mpi.common.rows import padded
from refqd_mpi.common.trees import Arrays
from refqd_mpi.evaluator.rollout import Evaluations
from refqd_mpi.policies.agent import PolicyAgent
from refqd_mpi.policies.policy import Policy
from refqd_mpi.rollout.base import TaskRollout, count_of, starts_of
from refqd_mpi.rollout.engines import Engine
from refqd_mpi.rollout.episode import EpisodeStats
from refqd_mpi.rollout.jax_stepper import JaxStepper
from refqd_mpi.rollout.stepper import AgentBatch, StepOptions
from refqd_mpi.rollout.transitions import RECORDED, device_episodes, episodes_of, transition_dtype
from refqd_mpi.tasks.base import JaxTask


class XlaRollout(TaskRollout):
    """Plays up to `chunk_size` policies, always in the same compiled shape.

    Args:
        records: whether transitions can be asked for.
        stops_early: whether to stop once every episode has ended. It changes no result.
    """

    chunks_at_once = 1

    def __init__(
        self,
        task: JaxTask,
        policy: Policy,
        engine: Engine,
        chunk_size: int,
        records: bool,
        stops_early: bool = True,
    ) -> None:
        self.spec, self.chunk_size, self.engine_name = task.spec, chunk_size, engine.name
        self._agent, self._engine = PolicyAgent(policy, discrete=False), engine
        self._length, self._width = task.episode_len, chunk_size + -chunk_size % engine.lanes
        self.device_width = self._width
        self._records, self._stops_early = records, stops_early
        self._jitted = jax.jit(self._episodes)
        self._tracer = JaxStepper(task, self._agent, StepOptions(self._length), engine, chunk_size)

    def play(
        self,
        genotypes: np.ndarray,
        context: Arrays,
        transitions: bool = False,
        start_keys: np.ndarray | None = None,
        rows: np.ndarray | None = None,
    ) -> Evaluations:
        assert self._records or not transitions, "this rollout was built without a record"
        n, stays = count_of(genotypes, rows), is_on_device(genotypes)
        keys = padded(starts_of(n, context, start_keys), self._width)
        if len(genotypes) < self._width:
            genotypes = padded(genotypes, self._width)
        stats, record = self._jitted(genotypes, np.int32(n), context["trunk"], keys)
        stats, records = jax.tree.map(lambda field: field[:n], jax.device_get(stats)), None
        if transitions and stays:
            found = episodes_of(stats, None, self.spec)
            return found._replace(transitions=device_episodes(stats, record, self.spec))
        if transitions:
            records = np.zeros((n, self._length), transition_dtype(self.spec))
            for name, values in record.items():
                records[name] = np.asarray(values)[:, :n].swapaxes(0, 1)
        return episodes_of(stats, records, self.spec)

    def trace(self, genotype: np.ndarray, context: Arrays) -> list[np.ndarray]:
        """Play one head, and return the leaves of its task's state, with time first."""
        batch = AgentBatch(context["trunk"], genotype[None], context["start_key"][None])
        return self._tracer.trace(batch)[1]

    def _episodes(
        self, genotypes: Array, n_used: Array, trunk: Array, start_keys: Array
    ) -> tuple[EpisodeStats, dict[str, Array]]:
        size, agent = self._width, self._agent
        params, memory = agent.unpack(trunk, genotypes), jnp.zeros((size, agent.memory_size))
        stats, state = self._engine.start(start_keys)
        stats = stats._replace(running=stats.running & (jnp.arange(size) < n_used))
        fields = transition_dtype(self.spec)
        record = {
            name: jnp.zeros((self._length, size, *fields[name].shape), fields[name].base)
            for name in (RECORDED if self._records else ())
        }
        put = partial(jax.lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)

        def unfinished(loop: Any) -> Array:
            time, stats, *_ = loop
            return (time < self._length) & (stats.running.any() | (not self._stops_early))

        def step(loop: Any) -> Any:
            time, stats, state, memory, record = loop
            observations = stats.observation
            memory, actions, _ = agent.act(params, memory, observations, jnp.zeros(size))
            stats, state = self._engine.advance(stats, state, actions)
            now = {"observation": observations, "action": actions, "reward": stats.reward}
            record = {name: put(rows, now[name], time) for name, rows in record.items()}
            return time + 1, stats, state, memory, record

        _, stats, *_, record = jax.lax.while_loop(
            unfinished, step, (0, stats, state, memory, record)
        )
        return stats, record
