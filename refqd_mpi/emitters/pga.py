"""The PGA-ME presets: TD3 learns, and a mutation moves a parent up its critic's gradient."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.common.accelerator import Work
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
from refqd_mpi.learners.adam import adam_init, adam_step
from refqd_mpi.learners.base import flat_weights
from refqd_mpi.learners.replay import ReplayBuffer
from refqd_mpi.learners.td3 import TD3
from refqd_mpi.learners.td3_losses import TD3Losses, TD3Settings, TD3State
from refqd_mpi.policies.network import Activation, Params
from refqd_mpi.policies.policy import Policy
from refqd_mpi.tasks.base import TaskSpec

_HEADS_TOGETHER = 8
_CONTEXT = ("critic", "mutation_observations")


class _Settings(TD3Settings, GradientSettings):
    needs_actions: ClassVar[Actions | None] = "continuous"

    num_pg_training_steps: Count = 100


class PGASettings(_Settings):
    """PGA-ME, in which each genotype is a whole policy."""

    critic_activation: ClassVar[Activation] = jax.nn.leaky_relu

    policy_learning_rate: NonNegative = 1e-3

    def build(self, spec: TaskSpec, policy: Policy) -> Emitter:
        losses = TD3Losses(self.trainable(policy), self, type(self).critic_activation)
        mutation = CriticAscent(losses, self.num_pg_training_steps, self.policy_learning_rate)
        emitter = GradientEmitter(self, spec, policy, TD3(losses, trunk=None), mutation)
        return self.with_genetic_children(emitter)


class FaldorPGASettings(PGASettings):
    """TD3 as DCRL's paper has it, for its own methods and for its baseline."""

    critic_activation: ClassVar[Activation] = jax.nn.relu
    network_kind: ClassVar[str] = "DCRL"

    env_batch_size: Count = 256
    reeval_factor: Count = 1
    batch_size: Count = 100
    num_critic_training_steps: Count = 3000
    num_pg_training_steps: Count = 150
    policy_learning_rate: NonNegative = 5e-3


class RefPGASettings(_Settings, SharingSettings):
    """PGA-ME with a shared trunk."""

    def build(self, spec: TaskSpec, policy: Policy) -> Emitter:
        losses = TD3Losses(self.trainable(policy), self)
        mutation = CriticAscent(losses, self.num_pg_training_steps, self.decision_learning_rate)
        emitter = GradientEmitter(self, spec, policy, TD3(losses, trunk=self), mutation)
        return self.with_genetic_children(emitter)


class CriticAscent(Mutation):
    """Moves a parent towards the actions that the critic values most.

    If the critic's observations are longer than the `children`'s, the rest is the descriptor that
    a child aims at.
    """

    def __init__(
        self, losses: TD3Losses, steps: int, rate: float, children: Policy | None = None
    ) -> None:
        self._losses, self._rate, self._policy = losses, rate, children or losses.policy
        self._shape = (steps, losses.settings.batch_size)
        self._children = jax.jit(self._ascend)
        trunk = self._policy.trunk
        self._features = LastResult(jax.jit(lambda flat, x: trunk.apply(trunk.unflatten(flat), x)))
        # Small heads go together, as one large product with the critic. Large ones go in
        # turn on a CPU, so that a head and its moments stay in the cache.
        self._together = self._policy.head.n_weights < losses.critic.n_weights / 4
        group_size = _HEADS_TOGETHER if self._together else 1
        on_device = DeviceOperator(self._arguments, self._build_on_device, _CONTEXT)
        self.operator = Operator(self._build, 1, True, group_size, on_device=on_device)
        rows, widths = steps * losses.settings.batch_size, self._policy.trunk.widths
        self.work = Work(
            steps, rows * (2 * losses.critic.products + 3 * self._policy.head.products)
        )
        self.context_bytes = FLOAT * (rows * widths[0] + losses.critic.n_weights)
        self.memory_need = Need(
            "gradient mutation",
            FLOAT * rows * sum(widths) + 3 * self.context_bytes,
            "rank",
            "emitter.num_pg_training_steps, emitter.batch_size or the layer sizes",
        )

    def context(self, learner: TD3State, buffer: ReplayBuffer, rng: np.random.Generator) -> Arrays:
        observations = buffer.take(buffer.draw(rng, self._shape)).observation
        return {
            "critic": flat_weights(self._losses.critic, learner.critics.params[0]),
            "mutation_observations": observations[..., : self._policy.trunk.widths[0]],
        }

    def _arguments(self, recipes: np.ndarray, context: Arrays, _size: int) -> tuple[Any, ...]:
        aims = np.zeros((len(recipes), 0), np.float32)
        if self._policy is not self._losses.policy:
            aims = context["aims"][recipes["row"]]
        return aims, context["trunk"], *(context[name] for name in _CONTEXT)

    def _build(self, parents: Any, recipes: np.ndarray, context: Arrays) -> Any:
        aims, trunk, critic, observations = self._arguments(recipes, context, parents.shape[-1])
        features = self._features(trunk, observations)  # The same for all chunks.
        given = (critic, observations, features)
        if self._together:
            return self._children(parents[:, 0], aims, *given)
        alone = zip(parents, aims[:, None], strict=True)
        return np.concatenate([self._children(parent, aim, *given) for parent, aim in alone])

    def _build_on_device(self, parents: Array, arguments: tuple[Array, ...]) -> Array:
        aims, trunk, critic, observations = arguments
        features = self._policy.trunk.apply(self._policy.trunk.unflatten(trunk), observations)
        return mutate_together(self._child(critic, observations, features), parents[:, 0], aims)

    def _ascend(self, parents: Array, aims: Array, *given: Array) -> Array:
        child = self._child(*given)
        if len(parents) == 1:  # Products with a batch axis are slower.
            return child(parents[0], aims[0])[None]
        return jax.vmap(child)(parents, aims)

    def _child(self, critic: Array, observations: Array, features: Array) -> Callable[..., Array]:
        """`observations` and `features` are (steps, minibatch, size); the weights are flat."""
        losses, policy = self._losses, self._policy
        critic_params = losses.critic.unflatten(critic)

        def child(parent: Array, aim: Array) -> Array:
            def loss(head: Params, observations: Array, features: Array) -> Array:
                if aim.size:  # Even an empty aim would give each child its own observations.
                    observations = jnp.hstack([observations, jnp.tile(aim, (len(observations), 1))])
                return losses.head_loss(head, critic_params, observations, features)

            def step(state: Any, minibatch: tuple[Array, Array]) -> tuple[Any, None]:
                head, moments = state
                return adam_step(head, moments, jax.grad(loss)(head, *minibatch), self._rate), None

            head = policy.head.unflatten(parent)
            (head, _), _ = jax.lax.scan(step, (head, adam_init(head)), (observations, features))
            return policy.head.flatten(head, jnp)

        return child
