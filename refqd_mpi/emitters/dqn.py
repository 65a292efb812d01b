"""The DQN-ME presets: double DQN learns, and a mutation lowers a parent's own Bellman error."""

from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.common.accelerator import Work, is_on_device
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
    mutate_together,
)
from refqd_mpi.emitters.settings import Actions
from refqd_mpi.evaluator.recipes import DeviceOperator, Operator
from refqd_mpi.learners.adam import Trained
from refqd_mpi.learners.dqn import DoubleDQN, DoubleDQNSettings, DQNState
from refqd_mpi.learners.replay import Minibatch, ReplayBuffer
from refqd_mpi.policies.mlp import MLP
from refqd_mpi.policies.network import Params, Trainable, linear
from refqd_mpi.policies.policy import Policy
from refqd_mpi.tasks.base import TaskSpec

_CONTEXT = tuple(f"mutation_{name}" for name in Minibatch._fields)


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
        self._batches = LastResult(_each_step)  # The same for all children.
        self._all_features = jax.jit(self._features_on_device)
        on_device = DeviceOperator(
            lambda _recipes, context, _size: _minibatches(context), self._build_on_device, _CONTEXT
        )
        self.operator = Operator(self._build, n_parents=1, costly=True, on_device=on_device)
        self.work = Work(steps, steps * dqn.settings.batch_size * 5 * dqn.policy.head.products)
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
            features = self._all_features if is_on_device(learner) else self._features_on_host
            now, then = features(
                learner.trunk.params, batches.observation, batches.next_observation
            )
            batches = batches._replace(observation=now, next_observation=then)
        return dict(zip(_CONTEXT, batches, strict=True))

    def _features_on_host(self, trunk: Params, *frames: np.ndarray) -> list[np.ndarray]:
        trunk = jax.device_put(trunk)
        return [np.stack([self._dqn.features(trunk, batch) for batch in x]) for x in frames]

    def _features_on_device(self, trunk: Params, *frames: Array) -> list[Array]:
        return [jax.lax.map(partial(self._dqn.policy.trunk.apply, trunk), x) for x in frames]

    def _build(self, parents: Any, _recipes: np.ndarray, context: Arrays) -> list[np.ndarray]:
        """On a CPU each step is a call, since XLA's convolutions are slow inside its loops."""
        batches = self._batches(*_minibatches(context))
        layers, interval = self._dqn.policy.head, self._dqn.settings.target_policy_update_interval

        def child(parent: Any) -> np.ndarray:
            head = Trained.start(layers.unflatten(parent))
            for count, batch in enumerate(batches, start=1):
                copies = count % interval == 0
                head = self._dqn.head_step(self._rate, head, batch, batch.next_observation, copies)
            return layers.flatten(head.params)

        return [child(parent) for parent in parents[:, 0]]

    def _build_on_device(self, parents: Array, batches: Minibatch) -> Array:
        layers, interval = self._dqn.policy.head, self._dqn.settings.target_policy_update_interval
        copies = np.arange(1, self._shape[0] + 1) % interval == 0

        def step(head: Trained, inputs: tuple[Minibatch, Array]) -> tuple[Trained, None]:
            batch, due = inputs
            return self._dqn.descend_head(
                self._rate, head, batch, batch.next_observation, due
            ), None

        def child(parent: Array) -> Array:
            head, _ = jax.lax.scan(step, Trained.start(layers.unflatten(parent)), (batches, copies))
            return layers.flatten(head.params, jnp)

        return mutate_together(child, parents[:, 0])


def _minibatches(context: Arrays) -> Minibatch:
    return Minibatch(*(context[name] for name in _CONTEXT))


def _each_step(*fields: np.ndarray) -> list[Minibatch]:
    return [jax.device_put(Minibatch(*batch)) for batch in zip(*fields, strict=True)]
