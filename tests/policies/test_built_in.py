"""The sine controller, the GRU and the MLPs' activations, against formulas and Flax."""

import flax.linen as nn
import jax
import numpy as np
import pytest

from refqd_mpi.policies.gru import GRU
from refqd_mpi.policies.sine import Sine

pytestmark = pytest.mark.hasty


class FlaxGRU(nn.Module):
    hidden: int
    action_size: int

    @nn.compact
    def __call__(self, carry, x):
        carry, x = nn.GRUCell(self.hidden)(carry, x)
        return carry, nn.tanh(nn.Dense(self.action_size)(x))


def play(network, weights, observations):
    step = jax.jit(lambda memory, x: network.step(network.unflatten(weights), memory, x))
    return jax.lax.scan(step, np.zeros(network.memory_size, np.float32), observations)[1]


def test_the_gru_acts_as_flaxs_cell_does_with_its_tree():
    network, module, rng = GRU(3, 5, 2), FlaxGRU(5, 2), np.random.default_rng(0)
    weights, seen = (rng.standard_normal(n, np.float32) for n in (network.n_weights, (6, 3)))
    tree, carry = network.as_tree(weights), np.zeros(5, np.float32)
    like = jax.eval_shape(module.init, jax.random.key(0), carry, seen[0])
    assert jax.tree.map(np.shape, tree) == jax.tree.map(np.shape, like)
    _, wanted = jax.lax.scan(lambda carry, x: module.apply(tree, carry, x), carry, seen)
    np.testing.assert_allclose(play(network, weights, seen), wanted, atol=1e-6)


@pytest.mark.parametrize(("frequencies", "size"), [("fixed", 24), ("shared", 25), ("separate", 32)])
def test_the_sine_controller_follows_its_formula_whatever_it_sees(frequencies, size):
    network = Sine(27, 8, 12.5, frequencies)
    weights = network.init(np.random.default_rng(0))
    amplitude, phase, offset, octaves = np.split(weights.astype(float), [8, 16, 24])
    turns = np.arange(40)[:, None] / 12.5 * (2**octaves if len(octaves) else 1)
    wanted = amplitude * np.sin(2 * np.pi * (turns + phase)) + offset
    assert len(weights) == size and np.abs(wanted).max() > 1
    actions = play(network, weights, np.full((40, 27), np.nan, np.float32))
    np.testing.assert_allclose(actions, wanted.clip(-1, 1), atol=2e-5)


def test_networks_have_the_same_identity_only_if_they_compute_the_same():
    identities = [Sine(3, 2, period, "fixed").identity() for period in (20.0, 20.0, 21.0)]
    assert identities[0] == identities[1] != identities[2]
