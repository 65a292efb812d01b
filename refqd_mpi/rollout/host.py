"""Whole episodes of a chunk of policies, in environments that run outside JAX."""

import numpy as np

from refqd_mpi.common import global_generators
from refqd_mpi.common.extras import joined
from refqd_mpi.common.trees import Arrays
from refqd_mpi.evaluator.rollout import Evaluations
from refqd_mpi.policies.agent import PolicyAgent
from refqd_mpi.policies.policy import Policy
from refqd_mpi.rollout.base import TaskRollout, count_of, mark_failures, starts_of
from refqd_mpi.rollout.host_stepper import HostStepper, StepLog
from refqd_mpi.rollout.stepper import AgentBatch, StepOptions
from refqd_mpi.rollout.transitions import transition_dtype
from refqd_mpi.tasks.base import HostTask
from refqd_mpi.tasks.extras import of_episode

_CPU_WIDTH = 4  # A shared trunk then costs half as much a frame as with one, and more gain little.
_CACHED_WEIGHTS = 250_000


class HostRollout(TaskRollout):
    """Plays each policy through a `HostStepper`, and has the task describe its episode."""

    engine_name, chunks_at_once = "xla", 1

    def __init__(
        self, task: HostTask, policy: Policy, chunk_size: int, on_gpu: bool, threads: int = 1
    ) -> None:
        self.spec, self.chunk_size, self._task = task.spec, chunk_size, task
        # On a CPU a large network plays alone, so that its weights stay in the cache.
        width = _CPU_WIDTH if policy.trunk.n_weights else 1
        if on_gpu or task.family != "Atari":
            width = chunk_size if on_gpu else _CACHED_WEIGHTS // policy.head.n_weights
        policy = policy.unclipped() if self.spec.makes_choices else policy
        agent = PolicyAgent(policy, self.spec.discrete_actions)
        options = StepOptions(task.episode_len)
        width = min(max(width, 1), chunk_size)
        self._stepper = HostStepper(task, agent, options, width, threads)
        plays_alone = task.is_declared_alone or (task.family == "Atari" and width == 1)
        self.is_separable = plays_alone and not on_gpu
        self.device_width = chunk_size * on_gpu

    def play(
        self,
        genotypes: np.ndarray,
        context: Arrays,
        transitions: bool = False,
        start_keys: np.ndarray | None = None,
        rows: np.ndarray | None = None,
    ) -> Evaluations:
        n = count_of(genotypes, rows)
        # Takes memory only where it is written.
        record = np.zeros((n, self._task.episode_len), transition_dtype(self.spec))
        actions = np.zeros(record["action"].shape, record["action"].dtype)
        seen, unrounded = record["observation"], self._task.describes_in_float64
        sees = transitions or (self._task.describes_observations and not unrounded)
        described = np.zeros(seen.shape) if unrounded else seen
        step_log = StepLog(
            actions,
            np.zeros(record.shape, bool),
            seen if sees else None,
            described if unrounded else None,
            journals := np.empty(n, object),
        )
        batch = AgentBatch(context["trunk"], genotypes, starts_of(n, context, start_keys))
        trajectories = self._stepper.play(batch, step_log)
        assert step_log.terminated is not None

        fitness = trajectories.rewards.sum(axis=1).astype(self.spec.fitness_dtype)
        descriptors = np.zeros((n, self.spec.descriptor_size), np.float32)
        for env in np.flatnonzero(trajectories.finite).tolist():
            played = (env, slice(trajectories.steps[env]))
            if self._task.describes_observations:  # By a user's function.
                global_generators.seed(batch.start_keys[env])
            descriptors[env] = self._task.describe(
                described[played], actions[played], journals[env].infos
            )
        sound = mark_failures(fitness, descriptors, trajectories.finite)
        each = [of_episode(x.extras) if ok else None for x, ok in zip(journals, sound, strict=True)]
        episodes = Evaluations(
            fitness, descriptors, trajectories.steps, [], joined(each, [1] * n, sound)
        )
        for env, count in enumerate(trajectories.steps * sound if transitions else ()):
            kept = record[env, :count]
            kept["action"], kept["reward"] = (
                actions[env, :count],
                trajectories.rewards[env, :count],
            )
            kept["done"][-1:], kept["truncated"][-1:] = True, not step_log.terminated[env].any()
            episodes.transitions.append(kept)
        return episodes
