"""The DQN-ME presets: double DQN learns, and a mutation lowers a parent's own Bellman error."""

from typing import Any, ClassVar

import jax
import numpy as np

from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.last_result import LastResult
from refqd_mpi.common.memory import FLOAT, Need
from refqd_mpi.common.settings import Count, NonNegative
from refqd_mpi.common.trees import Arrays
from refqd_mpi.emitters.base import Emitter
from refqd_mpi.emitters.gradient import (
    GradientEmitter,
    GradientSettings,
    Mutation,
    SharingSettings,
)
from refqd_mpi.emitters.settings import Actions
from refqd_mpi.evaluator.recipes import Operator
from refqd_mpi.learners.adam import Trained
from refqd_mpi.learners.dqn import DoubleDQN, DoubleDQNSettings, DQNState
from refqd_mpi.learners.replay import Minibatch, ReplayBuffer
from refqd_mpi.policies.mlp import MLP
from refqd_mpi.policies.network import Trainable, linear
from refqd_mpi.policies.policy import Policy
from refqd_mpi.tasks.base import TaskSpec


class _Settings(DoubleDQNSettings, GradientSettings):
    needs_actions: ClassVar[Actions | None] = "discrete"

    num_mutation_steps: Count = 100

    def trainable(self, policy: Policy) -> Policy[Trainable]:
        if isinstance(policy.head, MLP) and policy.head.final_activation is not linear:
            raise Refusal(
                f"emitter={self.name} has no learner for this network: its outputs end in tanh, so "
                "they cannot be Q-values; use emitter=ME, or a network of your own"
            )
        return super().trainable(policy.unclipped())


class DQNSettings(_Settings):
    """DQN-ME, in which each genotype is a whole Q-network."""

    learning_rate: NonNegative = 1e-3
    using_greedy: bool = True

    @property
    def has_greedy_child(self) -> bool:
        return self.using_greedy

    def build(self, spec: TaskSpec, policy: Policy) -> Emitter:
        dqn = DoubleDQN(self.trainable(policy), self, None, spec.observation_dtype)
        mutation = BellmanDescent(dqn, self.num_mutation_steps, self.learning_rate)
        learner = dqn if self.using_greedy else None
        return self.with_genetic_children(GradientEmitter(self, spec, policy, learner, mutation))


class RefDQNSettings(_Settings, SharingSettings):
    """DQN-ME with a shared trunk."""

    def build(self, spec: TaskSpec, policy: Policy) -> Emitter:
        dqn = DoubleDQN(self.trainable(policy), self, self, spec.observation_dtype)
        mutation = BellmanDescent(dqn, self.num_mutation_steps, self.decision_learning_rate)
        return self.with_genetic_children(GradientEmitter(self, spec, policy, dqn, mutation))


class BellmanDescent(Mutation):
    """The minibatches travel as a shared trunk's features, and without one as the frames' bytes."""

    def __init__(self, dqn: DoubleDQN, steps: int, rate: float) -> None:
        self._dqn, self._rate, self._shape = dqn, rate, (steps, dqn.settings.batch_size)
        self._batches = LastResult(_on_device)  # The same for all children.
        self.operator = Operator(self._build, n_parents=1, costly=True)
        head, value_size = (
            dqn.policy.head,
            FLOAT if dqn.trunk.is_shared else dqn.observation_dtype.itemsize,
        )
        row = 2 * value_size * head.widths[0] + 4 * FLOAT
        self.context_bytes = steps * dqn.settings.batch_size * row
        working = 6 * head.n_weights + 6 * dqn.settings.batch_size * sum(head.widths)
        self.memory_need = Need(
            "gradient mutation",
            FLOAT * working + 3 * self.context_bytes,
            "rank",
            "emitter.num_mutation_steps, emitter.batch_size or the layer sizes",
        )

    def context(
        self, learner: DQNState | None, buffer: ReplayBuffer, rng: np.random.Generator
    ) -> Arrays:
        batches = buffer.take(buffer.draw(rng, self._shape))
        if learner is not None and self._dqn.trunk.is_shared:
            trunk = jax.device_put(learner.trunk.params)

            def features(frames: np.ndarray) -> np.ndarray:
                return np.stack([self._dqn.features(trunk, minibatch) for minibatch in frames])

            batches = batches._replace(
                observation=features(batches.observation),
                next_observation=features(batches.next_observation),
            )
        return {f"mutation_{name}": field for name, field in batches._asdict().items()}

    def _build(self, parents: Any, _recipes: np.ndarray, context: Arrays) -> list[np.ndarray]:
        batches = self._batches(*(context[f"mutation_{name}"] for name in Minibatch._fields))
        layers, interval = self._dqn.policy.head, self._dqn.settings.target_policy_update_interval

        def child(parent: Any) -> np.ndarray:
            head = Trained.start(layers.unflatten(np.asarray(parent)))
            for count, batch in enumerate(batches, start=1):
                copies = count % interval == 0
                head = self._dqn.head_step(self._rate, head, batch, batch.next_observation, copies)
            return layers.flatten(head.params)

        return [child(parent) for parent in parents[:, 0]]


def _on_device(*fields: np.ndarray) -> list[Minibatch]:
    return [jax.device_put(Minibatch(*batch)) for batch in zip(*fields, strict=True)]
