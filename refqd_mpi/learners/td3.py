"""A generation's TD3 training, as one jitted call: two critics, a greedy head and the trunk."""

import logging
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from refqd_mpi.common.memory import FLOAT, Need
from refqd_mpi.common.settings import Natural, NonNegative, Settings
from refqd_mpi.common.spare_cores import SpareCores
from refqd_mpi.learners.adam import Trained
from refqd_mpi.learners.replay import Minibatch, ReplayBuffer
from refqd_mpi.learners.td3_losses import TD3Losses

log = logging.getLogger(__name__)


class TrunkSettings(Settings):
    representation_learning_rate: NonNegative = 3e-4
    representation_lr_decay_rate: float = Field(1.0, gt=0, le=1)
    representation_lr_floor: NonNegative = 1e-9
    num_decision_updating_representation: Natural = 50
    decision_factor: NonNegative = 1.0


class TD3State(NamedTuple):
    critics: Trained
    greedy: Trained
    trunk: Trained
    steps_to_skip: Any
    """Critic steps that come before the next phase's first actor step."""


class Elites(NamedTuple):
    """The heads that the trunk must also serve, each sent to the device once."""

    heads: Any
    """(distinct, weights)"""
    draws: Any
    """(actor steps, heads per step) rows of `heads`."""


class TD3:
    def __init__(self, losses: TD3Losses, trunk: TrunkSettings | None) -> None:
        """`trunk` says how to train the shared trunk, and is None where policies share nothing."""
        self.losses = losses
        self._settings, self._trunk = losses.settings, trunk
        steps, delay = self._settings.num_critic_training_steps, self._settings.policy_delay
        self._actor_steps = -(-steps // delay)
        self._phase = jax.jit(self.phase, static_argnames="trains_trunk")

    def init(self, greedy: np.ndarray, rng: np.random.Generator) -> TD3State:
        """Start with the (weights,) genotype `greedy` and fresh other networks."""
        policy, critic = self.losses.policy, self.losses.critic
        return TD3State(
            critics=Trained.start(tuple(critic.unflatten(critic.init(rng)) for _ in range(2))),
            greedy=Trained.start(policy.head.unflatten(greedy)),
            trunk=Trained.start(policy.trunk.unflatten(policy.trunk.init(rng))),
            steps_to_skip=np.zeros((), np.int32),
        )

    def trunk_rate(self, updates: Any) -> Any:
        """Return the trunk's learning rate after so many updates of it."""
        assert self._trunk is not None
        decay = self._trunk.representation_lr_decay_rate ** (updates / self._actor_steps)
        return self._trunk.representation_learning_rate * decay

    def train(
        self,
        state: TD3State,
        buffer: ReplayBuffer,
        genotypes: np.ndarray,
        elite_slots: np.ndarray,
        rng: np.random.Generator,
        cores: SpareCores,
    ) -> TD3State:
        """Run one phase. (cells,) `elite_slots` index `genotypes`, or are -1 for an empty cell."""
        shape = (self._settings.num_critic_training_steps, self._settings.batch_size)
        batches = buffer.sample(rng, shape)
        noise = rng.standard_normal(batches.action.shape, np.float32)
        # Below the floor an update moves nothing that matters, yet is most of a phase's cost.
        trains_trunk = self._trunk is not None and (
            self.trunk_rate(int(state.trunk.adam.count)) >= self._trunk.representation_lr_floor
        )
        elites = self._draw_elites(genotypes, elite_slots, rng) if trains_trunk else None
        trained, finite = cores.call(
            self._phase, state, batches, noise, elites, trains_trunk=trains_trunk
        )
        if not finite:
            log.warning("the learner diverged, so this generation's training is discarded")
            return state
        return TD3State(*trained)

    def phase(
        self,
        state: TD3State,
        batches: Minibatch,
        noise: Array,
        elites: Elites | None,
        trains_trunk: bool,
    ) -> tuple[TD3State, Array]:
        """Take one step per leading row of `batches`; also return whether all stayed finite."""
        delay, first = self._settings.policy_delay, state.steps_to_skip
        shared = self._trunk is not None

        def step(state: TD3State, inputs: tuple[Array, Minibatch, Array]) -> tuple[TD3State, None]:
            index, batch, noise = inputs
            critics = self._critic_step(state, batch, noise)
            # As published: RefQD's actor sees the updated critic, PGA-ME's the one before.
            critic = (critics if shared else state.critics).params[0]

            def actor_step(greedy: Trained, trunk: Trained) -> tuple[Trained, Trained]:
                heads = None if elites is None else elites.heads[elites.draws[index // delay]]
                return self._actor_step(greedy, trunk, critic, batch, heads, trains_trunk)

            due = index % delay == first
            greedy, trunk = jax.lax.cond(due, actor_step, lambda *same: same, *state[1:3])
            return TD3State(critics, greedy, trunk, first), None

        state, _ = jax.lax.scan(step, state, (jnp.arange(len(noise)), batches, noise))
        if not shared:  # Also as published: only PGA-ME's step counter runs on across phases.
            state = state._replace(steps_to_skip=(first - len(noise)) % delay)
        return state, jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(state)]).all()

    def memory_needs(self, n_cells: int) -> list[Need]:
        settings, policy, critic = self._settings, self.losses.policy, self.losses.critic
        weights = 2 * critic.n_weights + policy.trunk.n_weights + policy.head.n_weights
        n_heads = self._trunk.num_decision_updating_representation if self._trunk else 0
        draws = n_heads * self._actor_steps
        widths = sum(critic.sizes) + sum(policy.head.sizes)
        activations = settings.batch_size * (n_heads + 4) * widths
        minibatches = settings.num_critic_training_steps * settings.batch_size * critic.sizes[0]
        elites = (min(n_cells, draws) + 2 * n_heads) * policy.head.n_weights + 4 * draws
        return [
            Need("the learner's networks", 10 * FLOAT * weights, "root", "their layer sizes"),
            Need(
                "a phase of training",
                FLOAT * (4 * minibatches + 3 * activations + elites),
                "root",
                "emitter.batch_size or the emitter's num_* settings",
            ),
        ]

    def _draw_elites(
        self, genotypes: np.ndarray, slots: np.ndarray, rng: np.random.Generator
    ) -> Elites | None:
        assert self._trunk is not None
        shape = (self._actor_steps, self._trunk.num_decision_updating_representation)
        if 0 in shape or (slots < 0).all():
            return None
        distinct, draws = np.unique(rng.choice(slots[slots >= 0], shape), return_inverse=True)
        # Padded to one size for the whole run, or the phase would be compiled again and again.
        heads = np.zeros((min(len(slots), draws.size), genotypes.shape[1]), np.float32)
        heads[: len(distinct)] = genotypes[distinct]
        return Elites(heads, draws.reshape(shape).astype(np.int32))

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
        weight = self._trunk.decision_factor if self._trunk else 0.0
        trunk_gradient, greedy_gradient = jax.grad(self.losses.actor_loss, argnums=(0, 1))(
            trunk.params, greedy.params, critic, batch.observation, heads, weight
        )
        if trains_trunk:
            trunk = trunk.descend(trunk_gradient, self.trunk_rate(trunk.adam.count))
        greedy = greedy.descend(greedy_gradient, self._settings.greedy_learning_rate)
        tau = self._settings.soft_tau_update
        return greedy.follow(tau), trunk.follow(tau)
