"""The settings, state and losses of TD3, for a policy that may have a shared trunk.

Fujimoto, van Hoof and Meger, "Addressing Function Approximation Error in Actor-Critic
Methods" (ICML 2018). The shared trunk's loss is RefQD's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from refqd_mpi.common.settings import Count, Fraction, LayerSizes, NonNegative, Settings
from refqd_mpi.learners.adam import Trained
from refqd_mpi.learners.base import LearnerSettings, td_loss
from refqd_mpi.learners.replay import Minibatch
from refqd_mpi.policies.mlp import MLP
from refqd_mpi.policies.network import Activation, Params, Trainable, affine, linear
from refqd_mpi.policies.policy import Policy


class CriticSettings(Settings):
    """The shape of each critic."""

    mlp_hidden_layer_sizes: LayerSizes = (256, 256)


class TD3Settings(LearnerSettings):
    """The settings of the learner of the PGA presets and of DCRL."""

    critic_net: CriticSettings = CriticSettings()
    num_critic_training_steps: Count = 300
    critic_learning_rate: NonNegative = 3e-4
    policy_noise: NonNegative = 0.2
    noise_clip: NonNegative = 0.5
    soft_tau_update: Fraction = 0.005
    policy_delay: Count = 2


class TD3State(NamedTuple):
    """The pair of critics, the greedy head and the trunk, in training."""

    critics: Trained
    greedy: Trained
    trunk: Trained
    steps_to_skip: Any
    """Critic steps that come before the next phase's first actor step."""


@dataclass(frozen=True)
class TD3Losses:
    """The critics' and the actor's losses. Observations are (minibatch, observation size)."""

    policy: Policy[Trainable]
    settings: TD3Settings
    critic_activation: Activation = jax.nn.leaky_relu

    @property
    def critic(self) -> MLP:
        """The network of each critic. It reads raw observations, never the trunk's features."""
        inputs = self.policy.trunk.widths[0] + self.policy.head.widths[-1]
        sizes = (inputs, *self.settings.critic_net.mlp_hidden_layer_sizes, 1)
        return MLP(sizes, self.critic_activation, linear)

    def value(self, critic: Params, observations: Array, actions: Array) -> Array:
        """Return one critic's (minibatch,) values of the (minibatch, action size) `actions`."""
        # The observations enter as a bias, so that heads on one minibatch share that product
        # and their gradients flow back to the actions alone.
        first, size = critic["layer0"], observations.shape[-1]
        bias = affine(observations, first["kernel"][:size], first["bias"])
        given = critic | {"layer0": {"kernel": first["kernel"][size:], "bias": bias}}
        return self.critic.apply(given, actions)[..., 0]

    def noisy(self, actions: Array, noise: Array) -> Array:
        """Return the target policy's actions, smoothed by standard normal `noise`."""
        limit = self.settings.noise_clip
        return jnp.clip(
            actions + jnp.clip(self.settings.policy_noise * noise, -limit, limit), -1, 1
        )

    def critic_loss(
        self,
        critics: Sequence[Params],
        target_critics: Sequence[Params],
        target_trunk: Params,
        target_head: Params,
        batch: Minibatch,
        noise: Array,
    ) -> Array:
        """Return both critics' TD loss. `noise` is standard normal, shaped like the actions."""
        observations = batch.next_observation
        features = self.policy.trunk.apply(target_trunk, observations)
        actions = self.noisy(self.policy.head.apply(target_head, features), noise)
        future = jnp.minimum(
            *(self.value(critic, observations, actions) for critic in target_critics)
        )
        values = jnp.stack([self.value(c, batch.observation, batch.action) for c in critics])
        return len(critics) * td_loss(self.settings, batch, values, future)

    def head_loss(
        self, head: Params, critic: Params, observations: Array, features: Array
    ) -> Array:
        """Return minus the mean value of a head's actions. `features` are the trunk's outputs."""
        return -self.value(critic, observations, self.policy.head.apply(head, features)).mean()

    def actor_loss(
        self,
        trunk: Params,
        greedy: Params,
        critic: Params,
        observations: Array,
        elites: Array | None = None,
        elite_weight: float = 1.0,
    ) -> Array:
        """Return the greedy head's loss plus the weighted losses of the (n, weights) `elites`."""
        features = self.policy.trunk.apply(trunk, observations)
        loss = self.head_loss(greedy, critic, observations, features)
        if elites is None:
            return loss

        def elite_loss(weights: Array) -> Array:
            head = self.policy.head.unflatten(weights)
            return self.head_loss(head, critic, observations, features)

        return loss + elite_weight * jax.vmap(elite_loss)(elites).sum()
