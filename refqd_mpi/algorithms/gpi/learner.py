"""Q-learning for all preferences at once, with replay that is prioritised by GPI's error."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from refqd_mpi.algorithms.gpi.settings import GPISettings
from refqd_mpi.common import noise
from refqd_mpi.learners import priorities
from refqd_mpi.learners.adam import Trained
from refqd_mpi.policies.conditioned import ConditionedQ, utility
from refqd_mpi.policies.network import Params

_ENVELOPE = 5
_FIRST_PRIORITY = 1e-5
_BLOCK = 256


class Transitions(NamedTuple):
    """Transitions, with any leading axes. `done` is 1 where the task itself ended the episode."""

    observation: Any
    action: Any
    reward: Any
    next_observation: Any
    done: Any

    @staticmethod
    def blank(count: int, network: ConditionedQ) -> "Transitions":
        """Return `count` transitions of zeros, with the shapes and types that the network takes."""
        seen = ((count, network.widths[0] - network.n_objectives), "u1" if network.image else "f4")
        rewards = np.zeros((count, network.n_objectives), np.float32)
        actions, done = np.zeros(count, np.int32), np.zeros(count, np.float32)
        return Transitions(np.zeros(*seen), actions, rewards, np.zeros(*seen), done)

    def at(self, where: Any) -> "Transitions":
        """Return the transitions that an index, a slice or a mask picks."""
        return Transitions(*(field[where] for field in self))


class GPILearnerState(NamedTuple):
    """The learner's state: the Q-networks and the replay priorities."""

    nets: Trained
    """Its parameters are a list, with an entry for each Q-network."""
    tree: priorities.Tree
    highest_priority: Array


class Preferences(NamedTuple):
    """The (objectives,) preference in training, and the (members, objectives) support."""

    current: Array
    support: Array
    """Padded by `padded_support`."""
    n_support: Array


def huber(errors: Array, kappa: float) -> Array:
    """Return the published loss: Huber's gradient, but with a jump in value at `kappa`."""
    return jnp.where(errors < kappa, errors**2 / 2, kappa * errors)


def best_of(vectors: Array, scores: Array, axis: int) -> Array:
    """Return the (..., objectives) vectors whose `scores` are highest along an axis."""
    best = jnp.expand_dims(scores.argmax(axis=axis), (axis, -1))
    return jnp.take_along_axis(vectors, best, axis=axis).squeeze(axis)


def pessimistic(each: list[Array], preferences: Array) -> Array:
    """Return, entry by entry, the whole vector of that network whose utility is lowest."""
    lowest = each[0]
    for values in each[1:]:
        is_lower = utility(values, preferences) < utility(lowest, preferences)
        lowest = jnp.where(is_lower[..., None], values, lowest)
    return lowest


class GPILearner:
    """Trains the Q-networks. `store` and `train` reuse the memory of the arrays they replace."""

    def __init__(self, network: ConditionedQ, settings: GPISettings) -> None:
        self._q, self._settings = network, settings
        self.store = jax.jit(self._store, donate_argnums=(0, 1))
        self.train = jax.jit(self._train, donate_argnums=0)
        self.sample = jax.jit(priorities.sample, static_argnums=2)
        self._build, self._errors = jax.jit(priorities.build), jax.jit(self.scalar_errors)

    def start(self, nets: list[Params], capacity: int) -> GPILearnerState:
        """Return the state before any training, with priorities for `capacity` transitions."""
        tree = self._build(np.zeros(capacity, np.float32))
        return jax.tree.map(
            jnp.array, GPILearnerState(Trained.start(nets), tree, jnp.float32(_FIRST_PRIORITY))
        )

    def reprioritise(
        self,
        learnt: GPILearnerState,
        real: Transitions,
        count: int,
        preferences: Preferences,
        rng: np.random.Generator,
    ) -> GPILearnerState:
        """Give the first `count` steps the priorities that they have under a new preference."""
        values, rows = np.zeros(len(real.done), np.float32), jax.device_get(real)
        for start in range(0, count, _BLOCK):
            block = np.arange(start, start + _BLOCK).clip(max=count - 1)
            seed = rng.integers(2**32, dtype=np.uint32)
            values[block] = self._errors(learnt.nets, rows.at(block), preferences, seed)
        highest = jnp.maximum(learnt.highest_priority, values.max())
        return GPILearnerState(learnt.nets, self._build(values), highest)

    def target(
        self,
        nets: list[Params],
        steps: Transitions,
        preferences: Array,
        candidates: Array,
        seed: Array,
    ) -> Array:
        """Return the (batch, objectives) TD targets, from the best of the candidates' policies.

        `preferences` is (batch, objectives), and `candidates` is (batch or 1, any, objectives).
        """
        q, preferences = self._q, preferences[:, None, None]
        each = [
            q.values(
                net, q.embed(net, steps.next_observation)[:, None], candidates, noise.fold(seed, i)
            )
            for i, net in enumerate(nets)
        ]
        values = pessimistic(each, preferences).reshape(len(preferences), -1, q.n_objectives)
        return self._backup(steps, best_of(values, utility(values, preferences[:, 0]), axis=1))

    def scalar_errors(
        self, nets: Trained, steps: Transitions, preferences: Preferences, seed: Array
    ) -> Array:
        """Return the steps' (batch,) priorities under the current preference.

        Here, as published, the objectives' errors may cancel. In an update they cannot.
        """
        q, first, current = self._q, nets.params[0], preferences.current
        seeds = noise.bits(seed, (3,))
        if self._settings.gpi_pd:
            rows = jnp.broadcast_to(current, steps.reward.shape)
            target = self.target(nets.target, steps, rows, preferences.support[None], seeds[0])
        else:
            online, delayed = (
                q.values(net, q.embed(net, steps.next_observation), current, net_seed)
                for net, net_seed in ((first, seeds[0]), (nets.target[0], seeds[1]))
            )
            target = self._backup(steps, best_of(delayed, utility(online, current), axis=1))
        error = target - self._taken(first, steps, current, seeds[2])
        return self._priority(jnp.abs(utility(error, current)))

    def update(
        self,
        nets: Trained,
        batch: Transitions,
        n_real: int,
        preferences: Preferences,
        rate: Any,
        seed: Array,
    ) -> tuple[Trained, Array, Array]:
        """Take one gradient step; return the loss and the first `n_real` rows' priorities too."""
        settings, size, seeds = self._settings, len(batch.done), noise.bits(seed, (5,))
        current = jnp.broadcast_to(preferences.current, batch.reward.shape)
        drawn = preferences.support[noise.below(seeds[0], (size,), preferences.n_support)]
        twice = jax.tree.map(lambda x: jnp.concatenate([x, x]), batch)
        rows = jnp.vstack([current, drawn])
        target = self.target(nets.target, twice, rows, rows[:, None], seeds[1])

        def loss(params: list[Params]) -> tuple[Array, Array]:
            net_seeds = (noise.fold(seeds[2], i) for i in range(len(params)))
            taken = jnp.stack([self._taken(net, twice, rows, next(net_seeds)) for net in params])
            return huber(jnp.abs(taken - target), settings.min_priority).mean(), taken

        (value, taken), gradient = jax.value_and_grad(loss, has_aux=True)(nets.params)
        if settings.max_grad_norm is not None:
            clip = optax.clip_by_global_norm(settings.max_grad_norm)
            gradient = [clip.update(part, optax.EmptyState())[0] for part in gradient]
        priority_target = target[:n_real]
        if settings.gpi_pd:
            candidates, real = self._envelope(preferences, seeds[3])[None], batch.at(slice(n_real))
            priority_target = self.target(nets.target, real, current[:n_real], candidates, seeds[4])
        gaps = jnp.abs(taken[:, :n_real] - priority_target).max(axis=0)
        errors = utility(gaps, preferences.current)
        return nets.descend(gradient, rate), value, self._priority(errors)

    def _store(
        self,
        real: Transitions,
        tree: priorities.Tree,
        priority: Array,
        index: Array,
        step: Transitions,
    ) -> tuple[Transitions, priorities.Tree]:
        real = jax.tree.map(lambda rows, row: rows.at[index].set(row), real, step)
        return real, priorities.write(tree, index[None], priority[None])

    def _train(
        self,
        learnt: GPILearnerState,
        real: Transitions,
        imagined: Transitions | None,
        n_imagined: Array,
        preferences: Preferences,
        n_updates: Array,
        copies_target: Array,
        rate: Array,
        seed: Array,
    ) -> tuple[GPILearnerState, Array]:
        """Make the updates that follow one environment step. Also return the last one's loss."""
        settings = self._settings
        n_real = settings.batch_size if imagined is None else settings.real_batch_size

        def update(
            number: Array, carry: tuple[GPILearnerState, Array]
        ) -> tuple[GPILearnerState, Array]:
            (nets, tree, highest), seeds = carry[0], noise.bits(noise.fold(seed, number), (3,))
            indices = priorities.sample(tree, seeds[0], n_real)
            batch = real.at(indices)
            if imagined is not None:
                others = imagined.at(
                    noise.below(seeds[1], (settings.batch_size - n_real,), n_imagined)
                )
                batch = jax.tree.map(lambda *parts: jnp.concatenate(parts), batch, others)
            nets, loss, new = self.update(nets, batch, n_real, preferences, rate, seeds[2])
            if settings.per:  # Otherwise all keep the first priority, and sampling is uniform.
                tree = priorities.write(tree, indices, new)
                highest = jnp.maximum(highest, new.max())
            return GPILearnerState(nets, tree, highest), loss

        learnt, loss = jax.lax.fori_loop(0, n_updates, update, (learnt, jnp.float32(0)))
        nets = learnt.nets
        nets = nets.copy_target(copies_target) if settings.tau == 1 else nets.follow(settings.tau)
        return learnt._replace(nets=nets), loss

    def _envelope(self, preferences: Preferences, seed: Array) -> Array:
        """Return all of a small support, or else the current preference and four others."""
        length = len(preferences.support)
        chance = jnp.where(
            jnp.arange(length) < preferences.n_support, noise.uniform(seed, (length,)), -1
        )
        drawn = jnp.vstack(
            [preferences.current, preferences.support[jax.lax.top_k(chance, _ENVELOPE - 1)[1]]]
        )
        return jnp.where(preferences.n_support <= _ENVELOPE, preferences.support[:_ENVELOPE], drawn)

    def _taken(self, net: Params, steps: Transitions, preferences: Array, seed: Array) -> Array:
        values = self._q.values(net, self._q.embed(net, steps.observation), preferences, seed)
        return (values * jax.nn.one_hot(steps.action, self._q.n_actions)[..., None]).sum(axis=1)

    def _backup(self, steps: Transitions, later: Array) -> Array:
        return steps.reward + self._settings.gamma * (1 - steps.done[:, None]) * later

    def _priority(self, errors: Array) -> Array:
        return jnp.maximum(errors, self._settings.min_priority) ** self._settings.alpha_per
