"""Double DQN, against tables worked out on paper and a plain loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from refqd_mpi.common.team import Team
from refqd_mpi.emitters.dqn import BellmanDescent
from refqd_mpi.learners.dqn import DoubleDQN, DoubleDQNSettings
from refqd_mpi.learners.replay import Minibatch, ReplayBuffer
from refqd_mpi.learners.trunk import Elites, TrunkSettings
from refqd_mpi.policies.mlp import MLP
from refqd_mpi.policies.network import linear
from refqd_mpi.policies.policy import Policy
from refqd_mpi.rollout.transitions import transition_dtype
from refqd_mpi.tasks.base import TaskSpec
from tests.learners.test_td3 import assert_close

STATES = np.eye(3, dtype=np.float32)
TABLE = Policy(MLP((3,), linear, linear), MLP((3, 2), linear, linear))
SHARED = Policy(MLP((3, 8), jnp.tanh, jnp.tanh), MLP((8, 2), linear, linear))
# A corridor: action 1 moves right, and pays 1 for leaving the last state. Action 0 pays 0.1
# and goes back to the first. At discount 0.5 the states are worth 0.25, 0.5 and 1.
TRUE_VALUES = [[0.225, 0.25], [0.225, 0.5], [0.225, 1.0]]


def make(policy, trunk=None, **settings):
    trunk = TrunkSettings(**trunk or {}) if policy is SHARED else None
    dqn = DoubleDQN(policy, DoubleDQNSettings(discount=0.5, **settings), trunk)
    rng = np.random.default_rng(0)
    return dqn, dqn.init(policy.head.init(rng), rng)


def heads(policy):
    return np.stack([policy.head.init(np.random.default_rng(seed)) for seed in (5, 6, 7)])


def corridor():
    """Random walks, cut off after 6 steps."""
    dtype, rng = transition_dtype(TaskSpec((3,), 2, (), (), 0, True)), np.random.default_rng(1)
    buffer = ReplayBuffer(3000, dtype)
    for _ in range(500):
        place, rows = 0, []
        while place < 3 and len(rows) < 6:
            action, before = int(rng.random() < 0.6), place
            place = place + 1 if action else 0
            reward, cut = float(place == 3) if action else 0.1, len(rows) == 5 and place < 3
            rows.append((STATES[before], action, reward, place == 3 or cut, cut))
        buffer.append([np.array(rows, dtype)])
    return buffer


def train(dqn, state, buffer):
    elites = Elites(heads(dqn.policy), np.array([0, 2]))
    return dqn.train(state, buffer, elites, np.random.default_rng(3), Team())


@pytest.mark.parametrize("policy", [TABLE, SHARED])
def test_the_learner_and_a_mutation_reach_the_known_values(policy):
    trunk = {"representation_learning_rate": 3e-3, "decision_factor": 0.0}
    dqn, state = make(policy, trunk, num_dqn_training_steps=4000, greedy_learning_rate=3e-3)
    buffer = corridor()
    state = train(dqn, state, buffer)
    features = policy.trunk.apply(state.trunk.params, STATES)
    learned = policy.head.apply(state.greedy.params, features)
    np.testing.assert_allclose(learned, TRUE_VALUES, atol=0.01)

    mutation = BellmanDescent(dqn, steps=3000, rate=3e-3)
    context = mutation.context(state, buffer, np.random.default_rng(4))
    (child,) = mutation.operator.build(heads(policy)[:1, None], None, context)
    mutated = policy.head.apply(policy.head.unflatten(child), features)
    np.testing.assert_allclose(mutated, TRUE_VALUES, atol=0.01)


def test_the_online_head_chooses_and_the_target_head_values():
    def table(*rows):
        return {"layer0": {"kernel": np.float32(rows), "bias": np.zeros(2, np.float32)}}

    dqn, _ = make(TABLE, reward_scaling=2.0)
    online, target = table([1, 2], [5, 3], [0, 0]), table([0, 0], [4, 9], [0, 0])
    flags = {"done": np.float32([0, 1, 1]), "truncated": np.float32([0, 0, 1])}
    batch = Minibatch(STATES[[0] * 3], np.int32([1, 0, 0]), np.ones(3), STATES[[1] * 3], **flags)
    # The errors: 2 - (2 + 0.5 * 4) going on, 1 - 2 at the end, and none when truncated.
    loss, gradient = jax.value_and_grad(dqn.head_loss)(online, target, batch, STATES[[1] * 3])
    assert loss == pytest.approx(5 / 3)
    assert_close(gradient["layer0"]["kernel"], np.array([[-2, -4], [0, 0], [0, 0]]) / 3)


def plain_loss(policy, trunk, head, target_trunk, target_head, batch):
    def values(trunk, head, states):
        return policy.head.apply(head, policy.trunk.apply(trunk, states))

    rows = np.arange(len(batch.action))
    best = values(trunk, head, batch.next_observation).argmax(axis=1)
    future = values(target_trunk, target_head, batch.next_observation)[rows, best]
    target = jax.lax.stop_gradient(batch.reward + 0.5 * (1 - batch.done) * future)
    error = values(trunk, head, batch.observation)[rows, batch.action] - target
    return jnp.mean(jnp.where(batch.truncated, 0, error) ** 2)


@pytest.mark.parametrize(("policy", "freezes"), [(TABLE, False), (SHARED, False), (SHARED, True)])
def test_two_phases_equal_a_plain_loop_with_optax(policy, freezes):
    trunk = {
        "representation_lr_floor": 0.015 * freezes,  # Between the two phases' first rates.
        "representation_learning_rate": 0.02,
        "representation_lr_decay_rate": 0.5,
        "decision_factor": 0.7,
        "num_decision_updating_representation": 2,
    }
    settings = {"greedy_learning_rate": 0.05, "target_policy_update_interval": 3}
    dqn, state = make(policy, trunk, num_dqn_training_steps=5, **settings)
    buffer, rng = corridor(), np.random.default_rng(3)
    rows, slots = buffer.draw(rng, (5, 32)), rng.choice([0, 2], (5, 2))

    def loss(now, target, batch, elites):
        own = (plain_loss(policy, now[0], head, target[0], head, batch) for head in elites)
        return plain_loss(policy, *now, *target, batch) + 0.7 * sum(own)

    optimisers = (optax.adam(optax.exponential_decay(0.02, 5, 0.5)), optax.adam(0.05))
    now = target = (state.trunk.params, state.greedy.params)
    moments = [optimiser.init(part) for optimiser, part in zip(optimisers, now, strict=True)]
    gradient, rules = jax.jit(jax.grad(loss)), [jax.jit(o.update) for o in optimisers]
    for count in range(10):
        i = count % 5
        elites = [policy.head.unflatten(h) for h in heads(policy)[slots[i]]] * (policy is SHARED)
        gradients = gradient(now, target, buffer.take(rows[i]), elites)
        updates = (rule(*pair) for rule, *pair in zip(rules, gradients, moments, strict=True))
        steps, moments = zip(*updates, strict=True)
        stepped = optax.apply_updates(now, steps)
        now = (now[0], stepped[1]) if freezes and count >= 5 else stepped
        if (i if policy is SHARED else count) % 3 == 0:
            target = now

    state = train(dqn, train(dqn, state, buffer), buffer)
    assert_close((state.trunk.params, state.greedy.params), now, atol=2e-5)
    assert_close((state.trunk.target, state.greedy.target), target, atol=2e-5)


def test_a_mutation_equals_a_plain_loop_with_optax():
    dqn, state = make(SHARED, target_policy_update_interval=3)
    buffer, trunk, mutation = corridor(), state.trunk.params, BellmanDescent(dqn, 7, 0.05)
    context = mutation.context(state, buffer, np.random.default_rng(4))
    assert sum(array.nbytes for array in context.values()) == mutation.context_bytes
    children = mutation.operator.build(heads(SHARED)[:, None], None, context)

    optimiser, gradient = optax.adam(0.05), jax.jit(jax.grad(plain_loss, 2), static_argnums=0)
    for parent, child in zip(heads(SHARED), children, strict=True):
        head = target = SHARED.head.unflatten(parent)
        moments = optimiser.init(head)
        for count, rows in enumerate(buffer.draw(np.random.default_rng(4), (7, 32)), start=1):
            slope = gradient(SHARED, trunk, head, trunk, target, buffer.take(rows))
            step, moments = optimiser.update(slope, moments)
            head = optax.apply_updates(head, step)
            target = head if count in (3, 6) else target
        assert_close(child, SHARED.head.flatten(head), atol=2e-5)
