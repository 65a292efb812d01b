"""One chunk's evaluation, on a worker: agents alone, or generators against discriminators."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.common.rows import padded
from refqd_mpi.common.trees import Arrays
from refqd_mpi.evaluator.rollout import Evaluations, Rollout, declare_fields
from refqd_mpi.policies.agent import forget
from refqd_mpi.policies.recurrent import Recurrent, RecurrentAgent
from refqd_mpi.results.stored import StoredPolicy
from refqd_mpi.rollout.factory import RolloutFactory
from refqd_mpi.rollout.stepper import AgentBatch, StepOptions, Stepper, Trajectories

TARGET = "target/"
"""How the names of the target's arrays begin, in the context and in a checkpoint."""
_NO_TRUNK = np.zeros(0, np.float32)


@dataclass(frozen=True)
class MatchOptions:
    """Says how agents are evaluated.

    Attributes:
        n_steps: an evaluation's length, or 0 for a whole episode.
        separate_starts: whether an agent's seed also starts its episode, as in tests.
    """

    network: Recurrent
    n_steps: int
    env_transfer: bool = False
    mem_transfer: bool = False
    imitates: bool = False
    merged: bool = False
    separate_starts: bool = False

    @property
    def inherited(self) -> slice:
        """The part of an agent's memory with which its inherited state begins, as float32."""
        hidden, size = self.network.hidden, self.network.hidden + 1 + 2 * self.network.inputs
        return slice(0 if self.mem_transfer else hidden, size)

    def step_options(self, episode_len: int) -> StepOptions:
        """Return how a stepper plays these evaluations, on a task with that time limit."""
        length = (
            self.n_steps if self.env_transfer else min(self.n_steps or episode_len, episode_len)
        )
        return StepOptions(length, restarts=self.env_transfer, keeps_observations=self.imitates)


class MatchRollout(Rollout):
    """Plays agents alone or, in imitation, as pairs of a generator and then its discriminator.

    The context holds a `start_key`, and `inherited`: a table of the parents' states as bytes, with
    a row for each recipe's `row`. The fitness is float64, and NaN for an agent that failed. The
    extras are the task's `score`, and as `inherited` the state that the agent's children get.
    """

    chunks_at_once = 1

    def __init__(self, options: MatchOptions, factory: RolloutFactory) -> None:
        spec, self.chunk_size = factory.task.spec, factory.chunk_size
        self._options, self._factory = options, factory
        self._step_options = options.step_options(factory.task.episode_len)
        self._agent = RecurrentAgent(
            options.network,
            spec.action_size,
            spec.discrete_actions,
            in_lanes=factory.engine_name == "simd",
            action_space=spec.action_space,
        )
        self._stepper = factory.stepper(self._agent, self._step_options)
        self._target_stepper: Stepper | None = None
        self._judge: Callable[..., Any] = jax.jit(self._verdicts)

    @property
    def fields(self) -> np.dtype[Any] | None:
        if self._options.imitates and self._options.env_transfer:
            return None  # The state includes the target's memory, which comes with the context.
        inherited = (np.uint8, (self._state_dtype(0).itemsize,))
        return declare_fields(np.float64, score=np.float64, inherited=inherited)

    def play(
        self,
        genotypes: np.ndarray,
        context: Arrays,
        transitions: bool,
        seeds: np.ndarray | None,
        rows: np.ndarray | None,
    ) -> Evaluations:
        assert seeds is not None and rows is not None
        options, n = self._options, len(genotypes)
        target = {k.removeprefix(TARGET): v for k, v in context.items() if k.startswith(TARGET)}
        states = np.zeros(n, self._state_dtype(len(target.get("memory", ()))))
        if context["inherited"].size:
            states[:] = context["inherited"][rows].view(states.dtype)[:, 0]
        memory = np.zeros((n, self._agent.memory_size), np.float32)
        memory[:, options.inherited] = states["memory"]
        starts = seeds if options.separate_starts else np.tile(context["start_key"], (n, 1))
        fitness, scores, steps = np.zeros(n), np.zeros(n), np.zeros(n, np.int32)

        def play(
            stepper: Stepper, who: slice, trunk: np.ndarray, heads: Any, memories: Any
        ) -> Trajectories:
            env_states = np.ascontiguousarray(states["env_state"][who])
            trajectories = stepper.play(
                AgentBatch(trunk, heads, starts[who], memories, seeds[who], env_states)
            )
            if trajectories.rewards.ndim == 3:  # Several objectives count as the target prefers.
                trajectories = trajectories._replace(
                    rewards=(trajectories.rewards * target["head"]).sum(axis=2)
                )
            states["env_state"][who], steps[who] = trajectories.env_states, trajectories.steps
            scores[who] = self._scores(trajectories, states["score"][who])
            return trajectories

        acting = slice(0, n, 1 + options.imitates)
        played = play(self._stepper, acting, _NO_TRUNK, genotypes[acting], memory[acting])
        memory[acting] = played.memory
        if options.imitates:
            judging, target_memory = slice(1, n, 2), states["target_memory"][1::2]
            memories = np.tile(target["memory"], (n // 2, 1))
            if options.env_transfer:
                memories = np.where(states["env_state"][judging, :1] > 0, target_memory, memories)
            if self._target_stepper is None:
                self._target_stepper = self._factory.stepper(
                    StoredPolicy(target).agent, self._step_options
                )
            shown = play(self._target_stepper, judging, target["trunk"], target["head"], memories)
            target_memory[:] = shown.memory[:, : target_memory.shape[1]]
            fake, memory[judging] = self._belief(genotypes[judging], memory[judging], played)
            real, memory[judging] = self._belief(genotypes[judging], memory[judging], shown)
            fitness[:] = imitation_fitness(fake, real, options.merged).ravel()
            # Each fails only by its own fault: a broken opponent counts as a draw.
            faults = np.stack([~played.finite, ~np.isfinite(memory[judging]).all(axis=1)], axis=1)
            fitness[faults.ravel()] = np.nan
        else:
            fitness[:] = np.where(played.finite, played.rewards.sum(axis=1), np.nan)

        sound = np.isfinite(fitness)  # The others' children get what their parents got.
        states["memory"][sound] = memory[sound, options.inherited]
        extras: Arrays = {"score": scores, "inherited": states[:, None].view(np.uint8)}
        return Evaluations(fitness, np.zeros((n, 0)), steps, [], extras)

    def _state_dtype(self, targets_memory: int) -> np.dtype[Any]:
        inherited, goes_on = self._options.inherited, self._options.env_transfer
        return np.dtype(
            [
                ("memory", "<f4", (inherited.stop - inherited.start,)),
                ("score", "<f8", (int(goes_on),)),
                ("target_memory", "<f4", (targets_memory * goes_on,)),
                ("env_state", "u1", (self._stepper.env_state_size,)),
            ]
        )

    def _scores(self, trajectories: Trajectories, running: np.ndarray) -> np.ndarray:
        """Return the evaluation's reward or, under `env_transfer`, the last finished episode's.

        Then (n, 1) `running` holds the unfinished episodes' rewards, and is updated.
        """
        if not self._options.env_transfer:
            return np.where(trajectories.finite, trajectories.rewards.sum(axis=1), np.nan)
        scores = np.full(len(running), np.nan)
        for agent, (rewards, ends) in enumerate(
            zip(trajectories.rewards, trajectories.ends, strict=True)
        ):
            episodes = [part.sum() for part in np.split(rewards, np.flatnonzero(ends) + 1)]
            episodes[0] += running[agent, 0]
            running[agent] = episodes[-1] if trajectories.finite[agent] else 0
            if len(episodes) > 1 and trajectories.finite[agent]:
                scores[agent] = episodes[-2]
        return scores

    def _belief(
        self, heads: np.ndarray, memory: np.ndarray, trajectories: Trajectories
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each discriminator's mean probability that it saw the target, and its memory."""
        n, steps = len(heads), trajectories.steps * trajectories.finite

        whole = partial(padded, length=self.chunk_size)

        judged = self._judge(
            *map(whole, (heads, memory, trajectories.next_observations, trajectories.ends, steps))
        )
        memory, verdicts = np.array(judged[0])[:n], np.asarray(judged[1], np.float64)[:, :n]
        if not self._options.mem_transfer:
            memory[:, : self._agent.episodic_size] = 0
        return np.where(steps, verdicts.sum(axis=0) / np.maximum(steps, 1), 0.5), memory

    def _verdicts(
        self, heads: Array, memory: Array, next_observations: Array, ends: Array, steps: Array
    ) -> tuple[Array, Array]:
        """Return the memory and (n_steps, n) probabilities, which are 0 past the `steps`."""
        params = self._agent.unpack(_NO_TRUNK, heads)

        def step(time: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (memory, verdicts), live = carry, time < steps
            later, outputs = self._agent.think(params, memory, next_observations[:, time])
            memory = jnp.where(live[:, None], forget(self._agent, later, ends[:, time]), memory)
            verdict = jnp.where(live, (jnp.tanh(outputs[:, -1]) + 1) / 2, 0)
            return memory, verdicts.at[time].set(verdict)

        return jax.lax.fori_loop(0, steps.max(), step, (memory, jnp.zeros(ends.shape[::-1])))


def imitation_fitness(fake: np.ndarray, real: np.ndarray, merged: bool) -> np.ndarray:
    """Return (n, 2) for generators and discriminators, from the beliefs in the two matches."""
    fitness = np.stack([np.where(np.isnan(fake), 0.5, fake), (real - fake + 1) / 2], axis=1)
    return fitness / 2 if merged else fitness
