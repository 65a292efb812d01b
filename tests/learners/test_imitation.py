"""ASCII-ME's update, beside the paper's loss written plainly in JAX and Optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from refqd_mpi.learners.imitation import Imitation, ImitationSettings, Target
from refqd_mpi.policies.mlp import MLP
from refqd_mpi.simd import machine
from tests.support.leaky import Leaky

LENGTH = 70
TANH = MLP((5, 20, 7, 3), jnp.tanh, jnp.tanh)
NETWORKS = {
    "tanh": TANH,
    "relu": MLP((5, 20, 7, 3), jax.nn.relu, jnp.tanh),
    "no hidden layer": MLP((5, 3), jnp.tanh, jnp.tanh),
    "memory": Leaky(5, 3, 0.5),
}
BOTH = pytest.mark.parametrize("way", ["children", "children_in_jax"])


def actions_of(network, weights, observations):
    if isinstance(network, Leaky):
        lags = np.subtract.outer(*[np.arange(len(observations))] * 2)
        memory = np.tril(network.decay ** np.abs(lags)) @ observations.sum(axis=1, keepdims=True)
        return jnp.sin(weights[:3] * memory + weights[3:])
    return network.apply(network.unflatten(weights), observations)


def published(network, parent, target):
    """Return the child by the published settings."""
    adam = optax.adam(3e-3)

    def loss(weights):
        gaps = target.actions - actions_of(network, weights, target.observations)
        rho, gains = jnp.exp(-(gaps**2).sum(axis=1) / (2 * 2**2)), target.advantages
        return -jnp.minimum(rho * gains, jnp.maximum(rho, 0.8) * gains).sum() / LENGTH

    @jax.jit
    def step(weights, state):
        change, state = adam.update(jax.grad(loss)(weights), state)
        return optax.apply_updates(weights, change), state

    state = (parent, adam.init(parent))
    for _ in range(32):
        state = step(*state)
    return state[0]


def random_target(rng, steps):
    values = (rng.normal(size=(steps, 5)), rng.uniform(-1, 1, (steps, 3)), rng.normal(0, 9, steps))
    return Target(*map(np.float32, values))


@pytest.mark.hasty
@pytest.mark.parametrize("name", NETWORKS)
def test_both_ways_give_the_published_child(name):
    network, rng = NETWORKS[name], np.random.default_rng(0)
    parents = np.stack([network.init(rng) for _ in range(2)])
    targets = [random_target(rng, steps) for steps in (LENGTH, 9)]
    wanted = [published(network, *pair) for pair in zip(parents, targets, strict=True)]
    assert np.abs(wanted - parents).mean() > 0.02
    imitation = Imitation(ImitationSettings(), network, LENGTH)
    for way in (imitation.children, imitation.children_in_jax):
        np.testing.assert_allclose(way(parents, targets), wanted, atol=2e-5)


def test_the_kernel_is_the_papers():
    imitation = Imitation(ImitationSettings(), TANH, episode_len=1)
    target = Target(np.ones((1, 5)), np.array([[0, 2.0, 0]]), np.ones(1))
    loss = jax.jit(imitation.loss)(np.zeros(TANH.n_weights), target)
    assert -float(loss) == pytest.approx(0.606531, abs=1e-6)


@pytest.mark.hasty
@BOTH
def test_better_actions_attract_and_worse_ones_repel_only_from_nearby(way):
    """A policy whose weights are all zero acts with zeros, and only its last biases can move."""
    cases = [(1.337, 1), (1.335, -1), (1.337, -1), (1, 0)]
    targets = [Target(np.ones((1, 5)), np.array([[x, 0, 0]]), np.array([a])) for x, a in cases]
    imitation = Imitation(ImitationSettings(), TANH, LENGTH)
    children = getattr(imitation, way)(np.zeros((4, TANH.n_weights), np.float32), targets)
    np.testing.assert_array_equal(np.sign(children[:, -3]), [1, -1, 0, 0])
    assert not children[2:].any()


def test_no_length_needs_new_machine_code_and_padding_changes_no_bit(monkeypatch):
    rng, imitation = np.random.default_rng(1), Imitation(ImitationSettings(), TANH, 1000)
    parent, short = TANH.init(rng)[None], random_target(rng, 20)
    child = imitation.children(parent, [short])
    monkeypatch.setattr(machine, "load", None)
    imitation.children(parent, [random_target(rng, 1000)])  # This leaves its values behind.
    for length in (20, 33, 530, 1000):
        np.testing.assert_array_equal(imitation.children(parent, [short.padded_to(length)]), child)
