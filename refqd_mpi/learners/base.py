"""What the learners share. A phase is the training that a learner does in one generation."""

import logging
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.common.memory import FLOAT, Need
from refqd_mpi.common.settings import Count, Fraction, NonNegative, Settings
from refqd_mpi.common.team import Team
from refqd_mpi.learners.replay import Minibatch, ReplayBuffer
from refqd_mpi.learners.trunk import Elites
from refqd_mpi.policies.network import Network

log = logging.getLogger(__name__)
State = TypeVar("State")


class LearnerSettings(Settings):
    """The settings that TD3 and double DQN have in common."""

    replay_buffer_size: Count = 1_000_000
    batch_size: Count = 32
    greedy_learning_rate: NonNegative = 3e-4
    discount: Fraction = 0.99
    reward_scaling: NonNegative = 1.0


class Learner(Protocol[State]):
    """Trains a policy, called the greedy one, on the children's transitions.

    Its state is a tree of NumPy arrays, whose fields `greedy` and `trunk` are `Trained`.
    """

    training: Any
    """The `Training` that `train` passes to its team, or None."""

    def networks(self) -> dict[str, Network]:
        """Return the networks that it trains, by the names that users see."""

    def memory_needs(self) -> list[Need]:
        """Return estimates of the memory that it takes on rank 0, without the replay buffer."""

    def init(self, greedy: np.ndarray, rng: np.random.Generator) -> State:
        """Start with the (weights,) genotype `greedy` and fresh other networks."""

    def train(
        self,
        state: State,
        buffer: ReplayBuffer,
        elites: Elites,
        rng: np.random.Generator,
        team: Team,
    ) -> State:
        """Return the state after one phase of training on minibatches from `buffer`."""


def learner_needs(n_weights: int, phase_bytes: int) -> list[Need]:
    """Return the memory needs of a learner with so many weights, and such a phase."""
    remedy = "emitter.batch_size or the emitter's num_* settings"
    return [
        Need("the learner's networks", 10 * FLOAT * n_weights, "root", "their layer sizes"),
        Need("a phase of training", phase_bytes, "root", remedy),
    ]


def td_loss(settings: LearnerSettings, batch: Minibatch, values: Array, future: Array) -> Array:
    """Return the mean squared TD error of (minibatch,) `values`, given the next step's."""
    target = settings.reward_scaling * batch.reward + settings.discount * (1 - batch.done) * future
    # A truncated row has no true target: its error is zero, though it counts in the mean.
    return jnp.square((1 - batch.truncated) * (values - jax.lax.stop_gradient(target))).mean()


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    """Return the description of a float32 array."""
    return jax.ShapeDtypeStruct(shape, np.float32)


def is_worth_sharing(products: int) -> bool:
    """Return whether a pass with so many multiplications takes longer than handing it over."""
    return products >= 1_000_000


def if_finite(trained: State, otherwise: State) -> State:
    """Return a phase's result, unless it has diverged."""
    if all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(trained)):
        return trained
    log.warning("the learner diverged, so this generation's training is discarded")
    return otherwise
