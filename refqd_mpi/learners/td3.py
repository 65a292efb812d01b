"""A generation's TD3 training: two critics, a greedy head and the trunk.

`TD3.piece` is the method in JAX, for a GPU or for any network. MLPs on CPUs go to `TeamTD3`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.common.accelerator import MOST_BYTES_A_CALL, Work, is_on_device
from refqd_mpi.common.memory import FLOAT, Need
from refqd_mpi.common.team import Team
from refqd_mpi.learners.adam import Trained
from refqd_mpi.learners.base import Learner, if_finite, learner_needs, piece_length
from refqd_mpi.learners.replay import Minibatch, ReplayBuffer
from refqd_mpi.learners.td3_losses import TD3Losses, TD3State
from refqd_mpi.learners.td3_team import TeamTD3
from refqd_mpi.learners.trunk import Elites, TrunkSettings, TrunkTraining
from refqd_mpi.policies.network import Network

_PIECE_BYTES = 1 << 21
"""On a CPU a phase runs as several jitted calls, each with about this many bytes of inputs."""


class TD3(Learner[TD3State]):
    """The learner for continuous actions."""

    def __init__(self, losses: TD3Losses, trunk: TrunkSettings | None) -> None:
        """`trunk` says how to train the shared trunk, and is None where policies share nothing."""
        self.losses = losses
        self._settings = losses.settings
        steps, delay = self._settings.num_critic_training_steps, self._settings.policy_delay
        self.trunk = TrunkTraining(trunk, updates_per_phase=-(-steps // delay))
        self._piece = jax.jit(self.piece, static_argnames="trains_trunk")
        self.training: TeamTD3 | None = None
        if losses.policy.is_perceptron:
            self.training = TeamTD3(losses, self.trunk)

    def networks(self) -> dict[str, Network]:
        policy, critic = self.losses.policy, self.losses.critic
        critics = {"first critic": critic, "second critic": critic}
        return {"shared trunk": policy.trunk, "genotype": policy.head, **critics}

    def work(self) -> Work:
        settings, policy, critic = self._settings, self.losses.policy, self.losses.critic.products
        actor = policy.trunk.products + policy.head.products
        elites = self.trunk.n_elites * 2 * (critic + policy.head.products)
        # A gradient for the weights costs two more passes, and one for the inputs alone one more.
        step = 8 * critic + actor + (2 * critic + 3 * actor + elites) // settings.policy_delay
        steps = settings.num_critic_training_steps
        return Work(steps, steps * settings.batch_size * step)

    def init(self, greedy: np.ndarray, rng: np.random.Generator) -> TD3State:
        policy, critic = self.losses.policy, self.losses.critic
        return TD3State(
            critics=Trained.start(tuple(critic.unflatten(critic.init(rng)) for _ in range(2))),
            greedy=Trained.start(policy.head.unflatten(greedy)),
            trunk=Trained.start(policy.trunk.unflatten(policy.trunk.init(rng))),
            steps_to_skip=np.zeros((), np.int32),
        )

    def train(
        self,
        state: TD3State,
        buffer: ReplayBuffer,
        elites: Elites,
        rng: np.random.Generator,
        team: Team,
    ) -> TD3State:
        settings, delay = self._settings, self._settings.policy_delay
        rows = buffer.draw(rng, (settings.num_critic_training_steps, settings.batch_size))
        noise = rng.standard_normal((*rows.shape, self.losses.policy.head.widths[-1]), np.float32)
        trains_trunk = self.trunk.is_training(state.trunk.adam.count)
        slots = self.trunk.draw(elites, rng) if trains_trunk else None
        stays = is_on_device(state)
        if self.training and not stays:
            draws = (rows, noise, trains_trunk, slots, elites.genotypes)
            trained = self.training.train(team, state, buffer, *draws)
        else:
            trained, most_bytes = state, MOST_BYTES_A_CALL if stays else _PIECE_BYTES
            length = piece_length(len(rows), delay, self._bytes_per_actor_step(), most_bytes)
            for first in range(0, len(rows), length):
                steps, updates = (
                    slice(first, first + length),
                    slice(first // delay, (first + length) // delay),
                )
                heads = None if slots is None else elites.genotypes[slots[updates]]
                trained = self._piece(
                    trained, buffer.take(rows[steps]), noise[steps], heads, trains_trunk
                )
                jax.block_until_ready(trained)  # Or the inputs of all pieces would queue up.
        skip = int(state.steps_to_skip)
        if not self.trunk.is_shared:  # As published, only PGA-ME's step counter runs on.
            skip = (skip - len(rows)) % delay
        trained = trained._replace(steps_to_skip=np.array(skip, np.int32))
        if stays:
            return if_finite(jax.device_put(trained, state.steps_to_skip.device), otherwise=state)
        return if_finite(jax.device_get(trained), otherwise=state)

    def piece(
        self,
        state: TD3State,
        batches: Minibatch,
        noise: Array,
        elites: Array | None,
        trains_trunk: bool,
    ) -> TD3State:
        """Take one step per leading row of `batches`. `elites` is (actor steps, n, weights)."""
        delay, first = self._settings.policy_delay, state.steps_to_skip
        shared = self.trunk.is_shared

        def step(state: TD3State, inputs: tuple[Array, Minibatch, Array]) -> tuple[TD3State, None]:
            index, batch, noise = inputs
            critics = self._critic_step(state, batch, noise)
            # As published: RefQD's actor sees the updated critic, PGA-ME's the one before.
            critic = (critics if shared else state.critics).params[0]

            def actor_step(greedy: Trained, trunk: Trained) -> tuple[Trained, Trained]:
                heads = None if elites is None else elites[index // delay]
                return self._actor_step(greedy, trunk, critic, batch, heads, trains_trunk)

            due = index % delay == first
            greedy, trunk = jax.lax.cond(due, actor_step, lambda *same: same, *state[1:3])
            return TD3State(critics, greedy, trunk, first), None

        return jax.lax.scan(step, state, (jnp.arange(len(noise)), batches, noise))[0]

    def memory_needs(self) -> list[Need]:
        settings, head, critic = self._settings, self.losses.policy.head, self.losses.critic
        weights = sum(network.n_weights for network in self.networks().values())
        activations = (self.trunk.n_elites + 4) * (sum(critic.widths) + sum(head.widths))
        draws = settings.num_critic_training_steps * (head.widths[-1] + 2)
        pieces = 2 * max(_PIECE_BYTES, self._bytes_per_actor_step())
        return learner_needs(weights, FLOAT * settings.batch_size * (activations + draws) + pieces)

    def _bytes_per_actor_step(self) -> int:
        settings, head = self._settings, self.losses.policy.head
        rows = min(settings.policy_delay, settings.num_critic_training_steps) * settings.batch_size
        minibatches = 2 * rows * self.losses.critic.widths[0]
        return FLOAT * (minibatches + self.trunk.n_elites * head.n_weights)

    def _critic_step(self, state: TD3State, batch: Minibatch, noise: Array) -> Trained:
        critics, targets = state.critics, (state.trunk.target, state.greedy.target)
        gradient = jax.grad(self.losses.critic_loss)(
            critics.params, critics.target, *targets, batch, noise
        )
        critics = critics.descend(gradient, self._settings.critic_learning_rate)
        return critics.follow(self._settings.soft_tau_update)

    def _actor_step(
        self,
        greedy: Trained,
        trunk: Trained,
        critic: Any,
        batch: Minibatch,
        heads: Array | None,
        trains_trunk: bool,
    ) -> tuple[Trained, Trained]:
        trunk_gradient, greedy_gradient = jax.grad(self.losses.actor_loss, argnums=(0, 1))(
            trunk.params, greedy.params, critic, batch.observation, heads, self.trunk.elite_weight
        )
        if trains_trunk:
            trunk = trunk.descend(trunk_gradient, self.trunk.rate(trunk.adam.count))
        greedy = greedy.descend(greedy_gradient, self._settings.greedy_learning_rate)
        tau = self._settings.soft_tau_update
        return greedy.follow(tau), trunk.follow(tau)
