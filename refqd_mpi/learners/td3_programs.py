"""The parts of a TD3 step, for MLPs on a CPU. `TD3Losses` says the same in JAX.

Each method writes one `simd.program`. A `step` is a minibatch and its noise, as `stack_steps`
lays them out, a `table` is a network in training, and other networks are rows of flat weights.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.learners.backpropagation import Pass, descend, first_sums, follow, layers_of
from refqd_mpi.learners.base import td_loss
from refqd_mpi.learners.replay import Minibatch
from refqd_mpi.learners.td3_losses import TD3Losses
from refqd_mpi.learners.trunk import TrunkTraining
from refqd_mpi.policies.mlp import MLP
from refqd_mpi.simd.program import ONE, Matrix, Programs, Writer


class _Step(NamedTuple):
    """The fields of a minibatch, each as (size, minibatch)."""

    observation: Matrix
    action: Matrix
    reward: Matrix
    next_observation: Matrix
    done: Matrix
    truncated: Matrix
    noise: Matrix


def stack_steps(batches: Minibatch, noise: np.ndarray) -> np.ndarray:
    """Return (steps, minibatch, ...) transitions and noise as (steps, values, minibatch)."""
    return np.ascontiguousarray(np.dstack([*batches, noise]).transpose(0, 2, 1))


class TD3Programs:
    """Writes the programs for one learner's networks and settings, which `call` runs."""

    def __init__(self, losses: TD3Losses, training: TrunkTraining) -> None:
        trunk, head, settings = losses.policy.trunk, losses.policy.head, losses.settings
        assert isinstance(trunk, MLP) and isinstance(head, MLP)
        self._trunk, self._head, self._critic = trunk, head, losses.critic
        self._losses, self._tau, self._elite_weight = (
            losses,
            settings.soft_tau_update,
            training.elite_weight,
        )
        observation, action = trunk.widths[0], head.widths[-1]
        self.step_sizes = (observation, action, 1, observation, 1, 1, action)
        self.has_trunk, self.n_elites = training.is_shared, training.n_elites
        self.policy_delay, self.head_widths = settings.policy_delay, head.widths
        self.call = Programs().call

    def next_features(self, code: Writer, trunk: Matrix, step: Matrix) -> Matrix:
        """Return the target trunk's features of the next observations."""
        return Pass(code, self._trunk, trunk, self._fields(step).next_observation).output

    def next_actions(self, code: Writer, head: Matrix, step: Matrix, features: Matrix) -> Matrix:
        """Return the target head's noisy actions on those features."""
        actions = Pass(code, self._head, head, features).output
        return code.map(self._noisy, actions, self._fields(step).noise)

    def next_values(self, code: Writer, critic: Matrix, step: Matrix, actions: Matrix) -> Matrix:
        """Return a target critic's values of those actions."""
        observed = first_sums(code, self._critic, critic, self._fields(step).next_observation)
        return Pass(code, self._critic, critic, actions, observed).output

    def critic_step(
        self, code: Writer, table: Matrix, scalars: Matrix, step: Matrix, *futures: Matrix
    ) -> None:
        """Train one critic, given both target critics' next values."""
        fields, gradient = self._fields(step), code.empty(1, table.shape[1])
        values = Pass(code, self._critic, table.rows(0), step.rows(0, self._critic.widths[0]))
        given = (fields.reward, fields.done, fields.truncated, *futures)
        values.to_first_sums(code.map(self._td_slope, values.output, *given), gradient)
        descend(code, table, gradient, scalars, self._tau)

    def trunk_pass(self, code: Writer, trunk: Matrix, step: Matrix) -> Matrix:
        """Return what the trunk's pass on the observations keeps, with the features last."""
        return Pass(code, self._trunk, trunk, self._fields(step).observation).keep()

    def elites_gradients(
        self, code: Writer, heads: Matrix, critic: Matrix, step: Matrix, features: Matrix
    ) -> Matrix:
        """Return the gradient of each head's loss at its first layer's sums, one below another."""
        n_heads, width = heads.shape[0], self._head.widths[1]
        observed = first_sums(code, self._critic, critic, self._fields(step).observation)
        gradients = code.empty(n_heads * width, step.shape[1])
        for i in range(n_heads):
            with code.temporaries():
                head = Pass(code, self._head, heads.rows(i), features)
                behind = self._ascent(code, critic, observed, head.output)
                code.copy(head.to_first_sums(behind), gradients.rows(i * width, width))
        return gradients

    def first_kernels(self, code: Writer, heads: Matrix) -> Matrix:
        """Return the heads' first kernels, transposed and one below another."""
        firsts = (layers_of(self._head, heads.rows(i))[0] for i in range(heads.shape[0]))
        return code.stack([kernel.T for kernel, _ in firsts])

    def greedy_step(
        self,
        code: Writer,
        table: Matrix,
        scalars: Matrix,
        critic: Matrix,
        step: Matrix,
        features: Matrix,
    ) -> Matrix | None:
        """Train the greedy head. If there is a trunk, return the gradient at its features."""
        observed = first_sums(code, self._critic, critic, self._fields(step).observation)
        head, gradient = (
            Pass(code, self._head, table.rows(0), features),
            code.empty(1, table.shape[1]),
        )
        behind = head.to_first_sums(self._ascent(code, critic, observed, head.output), gradient)
        at_features = head.to_inputs(behind) if self.has_trunk else None
        descend(code, table, gradient, scalars, self._tau)
        return at_features

    def trunk_step(
        self,
        code: Writer,
        table: Matrix,
        scalars: Matrix,
        step: Matrix,
        kept: Matrix,
        behind: Matrix,
        *elites: Matrix,
    ) -> None:
        """Train the trunk, given its `trunk_pass` and the greedy head's gradient at its features.

        If there are `elites`, these are their `first_kernels` and their `elites_gradients`.
        """
        if elites:  # One product adds all of them in their order, whoever has computed them.
            behind = code.product(elites[0].T, code.map(self._weighted, elites[1]), behind)
        trunk = Pass(code, self._trunk, table.rows(0), self._fields(step).observation, kept=kept)
        gradient = code.empty(1, table.shape[1])
        trunk.to_first_sums(behind, gradient)
        descend(code, table, gradient, scalars, self._tau)

    def trunk_follows(self, code: Writer, table: Matrix) -> None:
        """Move the target of a trunk that is no longer trained."""
        follow(code, table, self._tau)

    def _ascent(self, code: Writer, critic: Matrix, observed: Matrix, actions: Matrix) -> Matrix:
        """Return the gradient of minus the mean value, with respect to the actions."""
        values = Pass(code, self._critic, critic, actions, observed)
        slope = code.map(self._mean_slope, ONE.repeated(*values.output.shape))
        return values.to_inputs(values.to_first_sums(slope))

    def _fields(self, step: Matrix) -> _Step:
        starts = np.cumsum([0, *self.step_sizes[:-1]]).tolist()
        return _Step(*map(step.rows, starts, self.step_sizes))

    def _noisy(self, action: Array, noise: Array) -> Array:
        return self._losses.noisy(action, noise)

    def _td_slope(self, value: Array, *given: Array) -> Array:
        reward, done, truncated, *futures = given
        settings, row = self._losses.settings, Minibatch(None, None, reward, None, done, truncated)
        slope = jax.grad(td_loss, 2)(settings, row, value, jnp.minimum(*futures))
        return slope / settings.batch_size

    def _mean_slope(self, one: Array) -> Array:
        return -one / self._losses.settings.batch_size

    def _weighted(self, gradient: Array) -> Array:
        return self._elite_weight * gradient
