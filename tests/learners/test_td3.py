import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

from refqd_mpi.common.team import Team
from refqd_mpi.emitters.pga import CriticAscent
from refqd_mpi.evaluator.recipes import RECIPE
from refqd_mpi.learners import td3, td3_team
from refqd_mpi.learners.replay import Minibatch, ReplayBuffer
from refqd_mpi.learners.td3 import TD3
from refqd_mpi.learners.td3_losses import CriticSettings, TD3Losses, TD3Settings
from refqd_mpi.learners.trunk import Elites, TrunkSettings
from refqd_mpi.policies.control import MLPSettings, ReluMLPSettings, SharedMLPSettings
from refqd_mpi.rollout.transitions import transition_dtype
from refqd_mpi.tasks.base import TaskSpec

OBSERVATION, ACTION = 5, 2
SHARED = SharedMLPSettings(name="", representation_mlp_hidden_layer_sizes=(8, 6))
PLAIN = MLPSettings(name="", mlp_hidden_layer_sizes=(8, 6))


def make(network=SHARED, trunk=None, **settings):
    settings = TD3Settings(critic_net=CriticSettings(mlp_hidden_layer_sizes=(16, 16)), **settings)
    losses = TD3Losses(network.policy((OBSERVATION,), ACTION), settings)
    learner = TD3(losses, TrunkSettings(**trunk or {}) if network is SHARED else None)
    rng = np.random.default_rng(0)
    return learner, losses, learner.init(losses.policy.head.init(rng), rng)


def minibatch(*shape):
    rng = np.random.default_rng(1)
    done = np.float32(rng.random(shape) < 0.4)
    return Minibatch(
        observation=rng.standard_normal((*shape, OBSERVATION), np.float32),
        action=np.tanh(rng.standard_normal((*shape, ACTION), np.float32)),
        reward=rng.standard_normal(shape, np.float32),
        next_observation=rng.standard_normal((*shape, OBSERVATION), np.float32),
        done=done,
        truncated=done * (rng.random(shape) < 0.5),
    )


def assert_close(one, other, atol=2e-6):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=atol), one, other)


def qdax_losses(settings):
    """QDax's losses, on QDax's networks given our weights."""
    from qdax.core.neuroevolution.losses.td3_loss import make_td3_loss_fn
    from qdax.core.neuroevolution.networks.networks import MLP

    def variables(*parts):
        layers = [layer for part in parts for layer in part.values()]
        return {"params": {f"Dense_{i}": layer for i, layer in enumerate(layers)}}

    def policy(parts, observations):
        network = MLP((8, 6, ACTION), activation=jnp.tanh, final_activation=jnp.tanh)
        return network.apply(variables(*parts), observations)

    def critic(critics, obs, actions):
        network, inputs = MLP((16, 16, 1), linen.leaky_relu), jnp.concatenate([obs, actions], -1)
        return jnp.concatenate([network.apply(variables(one), inputs) for one in critics], -1)

    names = ("reward_scaling", "discount", "noise_clip", "policy_noise")
    return make_td3_loss_fn(policy, critic, *(getattr(settings, name) for name in names))


def qdax_transitions(batch):
    from qdax.core.neuroevolution.buffers.buffer import Transition

    fields = ("obs", "actions", "rewards", "next_obs", "dones", "truncations")
    return Transition(**dict(zip(fields, batch, strict=True)))


@pytest.mark.parametrize("network", [SHARED, PLAIN])
def test_losses_and_gradients_agree_with_qdax(network):
    _, losses, state = make(network, reward_scaling=2.0, discount=0.9, policy_noise=0.6)
    policy_loss, critic_loss = qdax_losses(losses.settings)
    batch, key = minibatch(32), jax.random.key(0)
    critics, trunk, head = state.critics.params, state.trunk.params, state.greedy.params
    targets = jax.tree.map(lambda x: 1.3 * x + 0.05, critics)
    noise = jax.random.normal(key, batch.action.shape)
    assert_close(
        jax.jit(jax.value_and_grad(losses.critic_loss))(
            critics, targets, trunk, head, batch, noise
        ),
        jax.jit(jax.value_and_grad(critic_loss))(
            critics, (trunk, head), targets, qdax_transitions(batch), key
        ),
    )
    assert_close(
        jax.jit(jax.value_and_grad(losses.actor_loss, (0, 1)))(
            trunk, head, critics[0], batch.observation
        ),
        jax.jit(jax.value_and_grad(policy_loss))((trunk, head), critics, qdax_transitions(batch)),
    )


@pytest.mark.parametrize("truncated", [[1, 1, 1, 1], [0, 0, 0, 0], [0, 1, 1, 0]])
def test_of_last_steps_only_the_truncated_give_no_loss(truncated):
    """Critics of zero weights say 0, so a last step's error is its reward, for each of the two."""
    _, losses, state = make()
    rewards, truncated = np.float32([1, 2, 3, 4]), np.float32(truncated)
    batch = minibatch(4)._replace(reward=rewards, done=np.ones(4), truncated=truncated)
    critics = jax.tree.map(np.zeros_like, state.critics.params)
    targets = (state.critics.target, state.trunk.target, state.greedy.target)
    loss = losses.critic_loss(critics, *targets, batch, batch.action)
    assert loss == 2 * np.square(rewards[truncated == 0]).sum() / 4


def test_the_elites_weight_reaches_the_trunk_and_never_the_greedy_head():
    _, losses, state = make()
    arguments = (state.trunk.params, state.greedy.params, state.critics.params[0])

    both = jax.jit(jax.grad(losses.actor_loss, (0, 1)))

    def gradients(*elites):
        return both(*arguments, minibatch(16).observation, *elites)

    trunk_alone, greedy_alone = gradients()
    others = np.stack([losses.policy.head.init(np.random.default_rng(s)) for s in (5, 6, 7)])
    assert_close(gradients(others, 0.0), (trunk_alone, greedy_alone))
    assert_close(gradients(others, 2.5)[1], greedy_alone)
    copies = np.stack([losses.policy.head.flatten(state.greedy.params)] * 3)
    assert_close(gradients(copies, 1.0)[0], jax.tree.map(lambda x: 4 * x, trunk_alone))


def test_the_trunks_rate_decays_as_published():
    learner, _, _ = make(trunk={"representation_lr_decay_rate": 0.98})
    assert learner.trunk.rate(150) == pytest.approx(2.94e-4)
    assert learner.trunk.rate(15_000) == pytest.approx(3.97859e-5, rel=1e-5)


@pytest.mark.parametrize("network", [SHARED, PLAIN])
def test_two_phases_equal_a_plain_loop_with_optax(network):
    shared, rate, tau = network is SHARED, 0.01, 0.1
    trunk_settings = {
        "representation_learning_rate": 0.02,
        "representation_lr_decay_rate": 0.5,
        "decision_factor": 0.7,
        "num_decision_updating_representation": 2,
    }
    learner, losses, state = make(
        network,
        trunk_settings,
        num_critic_training_steps=3,
        critic_learning_rate=rate,
        greedy_learning_rate=rate / 2,
        soft_tau_update=tau,
        batch_size=16,
    )
    batches, noise = minibatch(3, 16), minibatch(3, 16).action[::-1]
    heads = np.stack([losses.policy.head.init(np.random.default_rng(s)) for s in (5, 6, 7)])
    slots = np.array([[0, 2], [1, 1]])

    optimisers = {
        "critics": optax.adam(rate),
        "greedy": optax.adam(rate / 2),
        "trunk": optax.adam(optax.exponential_decay(0.02, transition_steps=2, decay_rate=0.5)),
    }
    now = {name: getattr(state, name).params for name in optimisers}
    target, moments = dict(now), {name: optimisers[name].init(now[name]) for name in now}

    @functools.partial(jax.jit, static_argnums=0)  # Or each operation compiles for each shape.
    def stepped(name, gradient, moments, now, target):
        step, moments = optimisers[name].update(gradient, moments)
        now = optax.apply_updates(now, step)
        return moments, now, jax.tree.map(lambda t, p: (1 - tau) * t + tau * p, target, now)

    def update(name, gradient):
        before = moments[name], now[name], target[name]
        moments[name], now[name], target[name] = stepped(name, gradient, *before)

    critics_gradient = jax.jit(jax.grad(losses.critic_loss))
    actor_gradients = jax.jit(jax.grad(losses.actor_loss, (0, 1)))
    for count in range(6):
        i, old_critic = count % 3, now["critics"][0]
        batch = Minibatch(*(field[i] for field in batches))
        targets = (target["critics"], target["trunk"], target["greedy"])
        update("critics", critics_gradient(now["critics"], *targets, batch, noise[i]))
        if (i if shared else count) % 2 == 0:
            critic = now["critics"][0] if shared else old_critic
            sampled = heads[slots[i // 2]] if shared else None
            trunk_gradient, greedy_gradient = actor_gradients(
                now["trunk"], now["greedy"], critic, batch.observation, sampled, 0.7
            )
            update("trunk", trunk_gradient)
            update("greedy", greedy_gradient)

    # The learner is handed the same draws.
    buffer = SimpleNamespace(draw=lambda *_: np.arange(3)[:, None], take=lambda _: batches)
    rng = SimpleNamespace(standard_normal=lambda *_: noise, choice=lambda *_: slots)
    for training in (learner.training, None):  # As machine code, and in JAX.
        learner.training, after = training, state
        for _ in range(2):
            after = learner.train(after, buffer, Elites(heads, np.arange(3)), rng, Team())
        for name in now:
            assert_close(getattr(after, name)[:2], (now[name], target[name]), atol=2e-5)


def bandit():
    """One-step episodes whose best action is (0.5, 0.5), whatever is observed."""
    dtype = transition_dtype(TaskSpec((OBSERVATION,), ACTION, (), (), 0))
    rows, rng = np.zeros(2000, dtype), np.random.default_rng(2)
    rows["observation"] = 0.3 * rng.standard_normal((2000, OBSERVATION))
    rows["action"] = rng.uniform(-1, 1, (2000, ACTION))
    rows["reward"], rows["done"] = -np.square(rows["action"] - 0.5).sum(axis=1), True
    buffer = ReplayBuffer(2000, dtype)
    buffer.append(rows[:, None])
    return buffer


def train(learner, state, buffer):
    head = learner.losses.policy.head
    heads = np.stack([head.init(np.random.default_rng(seed)) for seed in range(3)])
    elites = Elites(heads, np.array([2, 0]))
    return learner.train(state, buffer, elites, np.random.default_rng(3), Team())


@pytest.mark.parametrize("network", [SHARED, PLAIN])
@pytest.mark.parametrize("steps", [12, 13])
def test_a_phase_in_pieces_equals_the_whole(network, steps, monkeypatch):
    learner, _, state = make(network, num_critic_training_steps=steps, policy_delay=3)
    whole = train(learner, state, bandit())
    for module in (td3, td3_team):
        monkeypatch.setattr(module, "_PIECE_BYTES", 1)
    jax.tree.map(np.testing.assert_array_equal, train(learner, state, bandit()), whole)
    learner.training = None
    assert_close(train(learner, state, bandit()), whole)


@pytest.mark.parametrize(
    ("network", "critic", "batch_size"),
    [
        (SHARED.model_copy(update={"mlp_hidden_layer_sizes": (7,)}), (33, 5, 18), 37),
        (ReluMLPSettings(name="", mlp_hidden_layer_sizes=(70,)), (), 1),
    ],
)
def test_the_machine_code_trains_as_jax_does_whatever_the_sizes(network, critic, batch_size):
    settings = TD3Settings(
        critic_net=CriticSettings(mlp_hidden_layer_sizes=critic),
        batch_size=batch_size,
        num_critic_training_steps=5,
        reward_scaling=2.0,
        policy_noise=0.6,
    )
    losses = TD3Losses(network.policy((OBSERVATION,), ACTION), settings, jax.nn.relu)
    learner, rng = (
        TD3(losses, TrunkSettings() if network.shares_trunk else None),
        np.random.default_rng(0),
    )
    state, buffer = learner.init(losses.policy.head.init(rng), rng), bandit()
    buffer._rows["done"][:-1], buffer._rows["truncated"] = (
        rng.random(1999) < 0.3,
        rng.random(2000) < 0.1,
    )
    compiled, learner.training = train(learner, state, buffer), None
    assert_close(compiled, train(learner, state, buffer))  # Adam's moments hold the gradients.


@pytest.mark.parametrize("network", [SHARED, PLAIN])
def test_the_greedy_head_and_a_mutated_parent_find_the_best_action(network):
    learner, losses, state = make(
        network,
        num_critic_training_steps=3000,
        critic_learning_rate=3e-3,
        greedy_learning_rate=3e-3,
    )
    buffer, policy = bandit(), losses.policy
    state = train(learner, state, buffer)
    observations = buffer.take(buffer.draw(np.random.default_rng(4), (200, 32))).observation
    context = {
        "trunk": policy.trunk.flatten(state.trunk.params),
        "critic": losses.critic.flatten(state.critics.params[0]),
        "mutation_observations": observations,
    }
    parents = np.stack([policy.head.init(np.random.default_rng(s)) for s in (8, 9)])
    ascent = CriticAscent(losses, 200, rate=0.02).operator
    children = ascent.build(parents[:, None], np.zeros(2, RECIPE), context)

    def error(head):
        actions = policy.head.apply(head, policy.trunk.apply(state.trunk.params, observations[0]))
        return np.abs(actions - 0.5).mean()

    assert error(state.greedy.params) < 0.15
    for parent, child in zip(parents, children, strict=True):
        assert (
            error(policy.head.unflatten(child)) < 0.15 < 0.3 < error(policy.head.unflatten(parent))
        )


def test_below_the_floor_the_trunk_rests_and_the_rest_trains_on():
    trunk = {"representation_lr_decay_rate": 0.01, "representation_lr_floor": 1e-5}
    learner, _, start = make(trunk=trunk, num_critic_training_steps=4)
    first = train(learner, start, bandit())
    second = train(learner, first, bandit())

    def moved(name, before, after):
        kernels = (getattr(state, name).params["layer0"]["kernel"] for state in (before, after))
        return not np.array_equal(*kernels)

    assert moved("trunk", start, first)
    assert not moved("trunk", first, second)
    assert moved("greedy", first, second)


def test_a_phase_that_diverges_is_discarded_aloud(caplog):
    learner, _, state = make(num_critic_training_steps=6, critic_learning_rate=1e30)
    before = jax.tree.map(np.copy, state)
    assert train(learner, state, bandit()) is state
    jax.tree.map(np.testing.assert_array_equal, state, before)
    assert "diverged" in caplog.text
