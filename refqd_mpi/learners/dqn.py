"""Double DQN, for a Q-network that may have a shared trunk.

Van Hasselt, Guez and Silver, "Deep Reinforcement Learning with Double Q-learning" (AAAI 2016).
The shared trunk's loss is RefQD's.

A team shares a step's three forward passes. The gradient stays with one member: each part of a
split minibatch would write a gradient of all weights, and four parts took half as long again. A
frozen trunk's features depend on no training, so then each member computes another step's.
On a GPU, `DoubleDQN.piece` takes many steps in one call.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.common.accelerator import MOST_BYTES_A_CALL, Work, is_on_device
from refqd_mpi.common.memory import FLOAT, Need
from refqd_mpi.common.settings import Count
from refqd_mpi.common.team import MOST_MEMBERS, Member, Team, Training, Variant
from refqd_mpi.learners.adam import Trained
from refqd_mpi.learners.base import (
    Learner,
    LearnerSettings,
    floats,
    if_finite,
    is_worth_sharing,
    learner_needs,
    piece_length,
    td_loss,
)
from refqd_mpi.learners.replay import Minibatch, ReplayBuffer
from refqd_mpi.learners.trunk import Elites, TrunkSettings, TrunkTraining
from refqd_mpi.policies.network import Network, Params, Trainable
from refqd_mpi.policies.policy import Policy


class DoubleDQNSettings(LearnerSettings):
    """The settings of the DQN presets' learner."""

    replay_buffer_size: Count = 200_000
    num_dqn_training_steps: Count = 300
    target_policy_update_interval: Count = 10


class DQNState(NamedTuple):
    """The Q-network in training, as its head and its trunk. An unshared trunk is empty."""

    greedy: Trained
    trunk: Trained


class Outputs(NamedTuple):
    """What the Q-network makes of a minibatch's observations."""

    values: Array
    """(minibatch, actions)."""
    features: Array
    """The shared trunk's (minibatch, features). Without one, they are empty."""


class _Inputs(NamedTuple):
    state: DQNState
    batches: Iterator[Minibatch]
    heads: Iterator[Any]
    """Each step's (n, weights) elites, or None."""


class DoubleDQN(Learner[DQNState], Training):
    """The learner for discrete actions."""

    def __init__(
        self,
        policy: Policy[Trainable],
        settings: DoubleDQNSettings,
        trunk: TrunkSettings | None,
        observation_dtype: Any = np.float32,
    ) -> None:
        """`trunk` says how to train the shared trunk, and is None where policies share nothing."""
        self.policy, self.settings = policy, settings
        self.trunk = TrunkTraining(trunk, settings.num_dqn_training_steps)
        self.training, self.observation_dtype = self, np.dtype(observation_dtype)
        self._outputs = jax.jit(self.outputs)
        self._forward = jax.jit(self.forward, static_argnums=0)
        self._step = jax.jit(self.step, donate_argnums=(0, 1))
        self._piece = jax.jit(self.piece, static_argnames="trains_trunk")
        self.features = jax.jit(policy.trunk.apply)
        self.head_step = jax.jit(self.descend_head, static_argnums=0, donate_argnums=1)

    def networks(self) -> dict[str, Network]:
        return {"shared trunk": self.policy.trunk, "genotype": self.policy.head}

    def memory_needs(self) -> list[Need]:
        trunk, head = self.policy.trunk, self.policy.head
        activations = sum(trunk.widths) + (1 + self.trunk.n_elites) * sum(head.widths[1:])
        step = 6 * self.settings.batch_size * activations + self.trunk.n_elites * head.n_weights
        draws = self.settings.num_dqn_training_steps * self.settings.batch_size
        return learner_needs(trunk.n_weights + head.n_weights, FLOAT * step + 8 * draws)

    def work(self) -> Work:
        trunk, head, settings = self.policy.trunk.products, self.policy.head.products, self.settings
        step = 5 * (trunk + head) + 4 * self.trunk.n_elites * head
        steps = settings.num_dqn_training_steps
        return Work(steps, steps * settings.batch_size * step)

    def init(self, greedy: np.ndarray, rng: np.random.Generator) -> DQNState:
        trunk = self.policy.trunk.unflatten(self.policy.trunk.init(rng))
        return DQNState(Trained.start(self.policy.head.unflatten(greedy)), Trained.start(trunk))

    def train(
        self,
        state: DQNState,
        buffer: ReplayBuffer,
        elites: Elites,
        rng: np.random.Generator,
        team: Team,
    ) -> DQNState:
        settings = self.settings
        rows = buffer.draw(rng, (settings.num_dqn_training_steps, settings.batch_size))
        trains_trunk = self.trunk.is_training(state.trunk.adam.count)
        slots = self.trunk.draw(elites, rng) if trains_trunk else None
        # As published, only without a shared trunk does the step counter run on across phases.
        first = 0 if self.trunk.is_shared else int(state.greedy.adam.count)
        if is_on_device(state):
            trained = self._on_device(state, buffer, rows, elites, slots, first, trains_trunk)
            return if_finite(trained, otherwise=state)
        is_frozen = self.trunk.is_shared and not trains_trunk
        heads = (None if slots is None else elites.genotypes[slots[i]] for i in range(len(rows)))
        inputs = _Inputs(state, map(buffer.take, rows), heads)
        variant = (
            first % settings.target_policy_update_interval,
            int(trains_trunk),
            int(is_frozen),
        )
        greedy, trunk, *targets = jax.device_get(team.train(self, variant, inputs, None))
        trained = DQNState(greedy._replace(target=targets[0]), trunk._replace(target=targets[1]))
        return if_finite(trained, otherwise=state)

    def _on_device(
        self,
        state: DQNState,
        buffer: ReplayBuffer,
        rows: np.ndarray,
        elites: Elites,
        slots: np.ndarray | None,
        first: int,
        trains_trunk: bool,
    ) -> DQNState:
        """Take a step for each of the (steps, minibatch) `rows`. The first has that number."""
        frames = 2 * rows.shape[1] * self.policy.trunk.widths[0] * self.observation_dtype.itemsize
        size = frames + FLOAT * self.trunk.n_elites * self.policy.head.n_weights
        length = piece_length(len(rows), 1, size, MOST_BYTES_A_CALL)
        copies = (first + np.arange(len(rows))) % self.settings.target_policy_update_interval == 0
        for steps in (slice(start, start + length) for start in range(0, len(rows), length)):
            heads = None if slots is None else elites.genotypes[slots[steps]]
            state = self._piece(state, buffer.take(rows[steps]), heads, copies[steps], trains_trunk)
            jax.block_until_ready(state)  # Or the inputs of all pieces would queue up.
        return state

    def piece(
        self,
        state: DQNState,
        batches: Minibatch,
        elites: Array | None,
        copies: Array,
        trains_trunk: bool,
    ) -> DQNState:
        """Take one step per leading row of the inputs, and renew the targets after the `copies`."""

        def step(state: DQNState, inputs: Any) -> tuple[DQNState, None]:
            (greedy, trunk), (batch, heads, copies) = state, inputs
            passes = (
                self.forward(trains_trunk, trunk.params, greedy.params, batch.observation),
                self.outputs(trunk.params, greedy.params, batch.next_observation),
                self.outputs(trunk.target, greedy.target, batch.next_observation),
            )
            greedy, moved = self.step(
                greedy, trunk if trains_trunk else None, batch, heads, *passes
            )
            return DQNState(greedy.copy_target(copies), (moved or trunk).copy_target(copies)), None

        return jax.lax.scan(step, state, (batches, elites, copies))[0]

    def phase(self, member: Member, variant: Variant, inputs: _Inputs, genotypes: Any) -> Any:
        first, trains_trunk, is_frozen = variant
        if is_frozen:
            return self._phase_on_features(member, inputs)
        run, share, n_steps = member.run, member.share, self.settings.num_dqn_training_steps
        # Member 0 learns. The others apply the online and the target network to the next step.
        chooser, valuer = min(1, member.size - 1), min(2, member.size - 1)
        target_head = member.move("head", inputs.state.greedy.target, 0, valuer, _copy)
        target_trunk = member.move("trunk", inputs.state.trunk.target, 0, valuer, _copy)
        greedy, trunk = run(0, _copy, inputs.state.greedy), run(0, _copy, inputs.state.trunk)
        weights = [share("trunk", 0, trunk.params), share("head", 0, greedy.params)]

        def draw(index: int) -> tuple[Minibatch, Any]:
            batch = run(0, next, inputs.batches)
            return batch, share(f"next observations {index % 2}", 0, batch.next_observation)

        coming = draw(0)
        for index in range(n_steps):
            batch, following = coming
            if index + 1 < n_steps:  # A step ahead, so that the target network need not wait.
                coming = draw(index + 1)
            target = run(valuer, self._outputs, target_trunk, target_head, following)
            target = share("target", valuer, target)
            online = share("online", chooser, run(chooser, self._outputs, *weights, following))
            forward = run(0, self._forward, trains_trunk, *weights, batch.observation)
            passes, heads = (forward, online, target), run(0, next, inputs.heads)
            stepped = run(
                0, self._step, greedy, trunk if trains_trunk else None, batch, heads, *passes
            )
            greedy = stepped[0]
            weights[1] = share("head", 0, greedy.params)
            if trains_trunk:
                trunk = stepped[1]
                weights[0] = share("trunk", 0, trunk.params)
            if (first + index) % self.settings.target_policy_update_interval == 0:
                target_trunk, target_head = (run(valuer, _copy, part) for part in weights)
        target_head = member.move("head", target_head, valuer, 0, _copy)
        return greedy, trunk, target_head, member.move("trunk", target_trunk, valuer, 0, _copy)

    def _phase_on_features(self, member: Member, inputs: _Inputs) -> Any:
        """Train the head alone. From the second step on, the target trunk is the trunk."""
        run, share, settings, state = member.run, member.share, self.settings, inputs.state
        trunk = run(member.index, _copy, share("trunk", 0, state.trunk.params))
        greedy, n_steps = run(0, _copy, state.greedy), settings.num_dqn_training_steps

        def both_features(frames: list[np.ndarray]) -> list[Array]:
            return [self.features(trunk, observations) for observations in frames]

        def step(index: int, greedy: Trained, batch: Minibatch, both: list[Array]) -> Trained:
            target = both[1] if index else self.features(state.trunk.target, batch.next_observation)
            batch = batch._replace(observation=both[0], next_observation=both[1])
            copies = index % settings.target_policy_update_interval == 0
            return self.head_step(settings.greedy_learning_rate, greedy, batch, target, copies)

        for start in range(0, n_steps, member.size):
            members = range(min(member.size, n_steps - start))
            batches = [run(0, next, inputs.batches) for _ in members]
            frames = [
                share(f"frames {who}", 0, [batch.observation, batch.next_observation])
                for who, batch in enumerate(batches)
            ]
            found = [
                share(f"features {who}", who, run(who, both_features, frames[who]))
                for who in members
            ]
            for who in members:
                greedy = run(0, step, start + who, greedy, batches[who], found[who])
        return greedy, state.trunk, greedy.target, state.trunk.params

    def outputs(self, trunk: Params, head: Params, observations: Array) -> Outputs:
        """Apply the Q-network to (minibatch, observation size) observations."""
        features = self.policy.trunk.apply(trunk, observations)
        kept = features if self.trunk.is_shared else jnp.zeros(0)
        return Outputs(self.policy.head.apply(head, features), kept)

    def forward(
        self, trains_trunk: int, trunk: Params, head: Params, observations: Array
    ) -> tuple[Outputs, Any]:
        """Return the `outputs`, and their `jax.vjp` function for the networks in training."""
        if trains_trunk:
            return jax.vjp(lambda head, trunk: self.outputs(trunk, head, observations), head, trunk)
        return jax.vjp(partial(self.outputs, trunk, observations=observations), head)

    def step(
        self,
        greedy: Trained,
        trunk: Trained | None,
        batch: Minibatch,
        elites: Array | None,
        forward: tuple[Outputs, Any],
        online: Outputs,
        target: Outputs,
    ) -> tuple[Trained, Trained | None]:
        """Take one gradient step, which leaves the targets as they are.

        Args:
            trunk: None unless it is in training.
            elites: (n, weights) heads whose weighted losses also train the trunk.
            online, target: the two networks' outputs for the next observations.
        """

        def elite_loss(head: Params, features: Array) -> Array:
            seen = batch._replace(observation=features, next_observation=online.features)
            return self.head_loss(head, head, seen, target.features)

        def loss(now: Outputs) -> Array:
            own = self._td_loss(batch, now.values, online.values, target.values)
            if elites is None:
                return own
            heads = self.policy.head.unflatten(elites)
            losses = jax.vmap(elite_loss, (0, None))(heads, now.features)
            return own + self.trunk.elite_weight * losses.sum()

        now, vjp = forward
        gradients = vjp(jax.grad(loss)(now))
        if trunk is not None:
            trunk = trunk.descend(gradients[1], self.trunk.rate(trunk.adam.count))
        return greedy.descend(gradients[0], self.settings.greedy_learning_rate), trunk

    def head_loss(
        self, head: Params, target_head: Params, batch: Minibatch, target_features: Array
    ) -> Array:
        """Return a head's mean squared TD error.

        The batch holds the trunk's features in place of observations. `target_features` are the
        target trunk's features of the next observations.
        """
        apply = self.policy.head.apply
        now, online = apply(head, batch.observation), apply(head, batch.next_observation)
        return self._td_loss(batch, now, online, apply(target_head, target_features))

    def descend_head(
        self, rate: float, head: Trained, batch: Minibatch, target_features: Array, copies: Array
    ) -> Trained:
        """Take a step down `head_loss`, and then copy the target if it `copies`."""
        gradient = jax.grad(self.head_loss)(head.params, head.target, batch, target_features)
        return head.descend(gradient, rate).copy_target(copies)

    def shared_shapes(self) -> dict[str, Any]:
        trunk, head = (
            jax.eval_shape(network.unflatten, floats(network.n_weights))
            for network in (self.policy.trunk, self.policy.head)
        )
        shape = (self.settings.batch_size, self.policy.trunk.widths[0])
        observations = jax.ShapeDtypeStruct(shape, self.observation_dtype)
        outputs = jax.eval_shape(self.outputs, trunk, head, observations)
        drawn: dict[str, Any] = {f"next observations {turn}": observations for turn in range(2)}
        for who in range(MOST_MEMBERS * self.trunk.is_shared):
            drawn |= {
                f"frames {who}": [observations] * 2,
                f"features {who}": [outputs.features] * 2,
            }
        return {"trunk": trunk, "head": head, "online": outputs, "target": outputs, **drawn}

    def speedups(self, variant: Variant) -> dict[int, float]:
        weights = self.policy.trunk.n_weights + self.policy.head.n_weights
        if not is_worth_sharing(self.settings.batch_size * weights):
            return {1: 1.0}
        if variant[2]:
            return {size: size / (0.9 + 0.1 * size) for size in range(1, MOST_MEMBERS + 1)}
        return {1: 1.0, 2: 1.4}

    def _td_loss(self, batch: Minibatch, now: Array, online: Array, target: Array) -> Array:
        """The (minibatch, actions) values are this step's, and both networks' of the next one."""
        future = _of_actions(target, online.argmax(axis=1))
        return td_loss(self.settings, batch, _of_actions(now, batch.action), future)


def _copy(tree: Any) -> Any:
    return jax.tree.map(jnp.array, tree)


def _of_actions(values: Array, actions: Array) -> Array:
    """Pick (minibatch,) from (minibatch, actions). Indexing would make the gradient a scatter."""
    return jnp.where(actions[:, None] == jnp.arange(values.shape[1]), values, 0).sum(axis=1)
