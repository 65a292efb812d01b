"""What the learners share. A phase is the training that a learner does in one generation."""

import logging
from functools import partial
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.common.accelerator import Work, is_on_device
from refqd_mpi.common.memory import FLOAT, Need
from refqd_mpi.common.settings import Count, Fraction, NonNegative, Settings
from refqd_mpi.common.team import Team
from refqd_mpi.learners.replay import Minibatch, ReplayBuffer
from refqd_mpi.learners.trunk import Elites
from refqd_mpi.policies.network import Network, Trainable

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

    Its state is a tree of arrays, whose fields `greedy` and `trunk` are `Trained`. They are
    NumPy's, unless they have been put on a GPU. Then it trains there, and they stay there.
    """

    training: Any
    """The `Training` that `train` passes to its team, or None."""

    def networks(self) -> dict[str, Network]:
        """Return the networks that it trains, by the names that users see."""

    def memory_needs(self) -> list[Need]:
        """Return estimates of the memory that it takes on rank 0, without the replay buffer."""

    def work(self) -> Work:
        """Return about what a phase takes, while any trunk is in training."""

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


def flat_weights(network: Trainable, params: Any) -> Any:
    """Return a network's (weights,) vector where its `params` are: on the host, or on a GPU."""
    return _flat_on_device(network, params) if is_on_device(params) else network.flatten(params)


def piece_length(steps: int, multiple: int, size: int, most_bytes: int) -> int:
    """Return the steps for one call of a phase, if each `multiple` of them has inputs of that size.

    If possible it divides the steps, so that only one shape is compiled.
    """
    most = multiple * max(1, most_bytes // size)
    if most >= steps:
        return most
    return next((length for length in range(most, 0, -multiple) if steps % length == 0), most)


def if_finite(trained: State, otherwise: State) -> State:
    """Return a phase's result, unless it has diverged."""
    if _all_finite_on_device(trained) if is_on_device(trained) else _all_finite(trained, np):
        return trained
    log.warning("the learner diverged, so this generation's training is discarded")
    return otherwise


def _all_finite(tree: Any, xp: Any) -> Any:
    return xp.array([xp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


_all_finite_on_device = jax.jit(partial(_all_finite, xp=jnp))


@partial(jax.jit, static_argnums=0)
def _flat_on_device(network: Trainable, params: Any) -> Array:
    return network.flatten(params, jnp)
