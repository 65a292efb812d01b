"""The Evaluator plays a tree of parameters as its module would, or refuses it."""

import logging

import flax.linen as nn
import jax
import numpy as np
import pytest

import refqd_mpi
from refqd_mpi.library.weights import Flattener
from refqd_mpi.policies.gru import GRU
from refqd_mpi.policies.mlp import MLP
from tests.support import own_networks as nets

pytestmark = pytest.mark.hasty
TASK = "tests.policies.test_new_network:picking"


def layers(**sizes):
    rng = np.random.default_rng(0)
    return {
        name: {"kernel": rng.standard_normal((4, *pair)), "bias": rng.standard_normal((4, pair[1]))}
        for name, pair in sizes.items()
    }


def in_order(tree, names):
    return np.hstack([tree[n][part].reshape(4, -1) for n in names for part in ("kernel", "bias")])


@pytest.mark.parametrize(
    "sizes",
    [
        {"stem": (3, 4), "middle": (4, 5), "head": (5, 2)},
        {f"Dense_{number}": (2, 2) for number in range(12)},
        {"stem": (3, 4), "hidden_9": (4, 4), "hidden_10": (4, 4), "head": (4, 2)},
    ],
)
def test_an_mlps_layers_go_by_their_shapes_and_numbers_and_not_by_the_alphabet(sizes):
    widths = (next(iter(sizes.values()))[0], *(outputs for _, outputs in sizes.values()))
    flat = Flattener(MLP(widths, nn.relu, nn.tanh), is_stated=True)({"params": layers(**sizes)})
    np.testing.assert_array_equal(flat, in_order(layers(**sizes), sizes).astype(np.float32))


def test_layers_whose_order_cannot_be_told_are_refused():
    with pytest.raises(ValueError, match=r"action and stem have the same shapes.*network=module"):
        Flattener(MLP((2, 2, 2), nn.relu, nn.tanh), True)(layers(stem=(2, 2), action=(2, 2)))


def test_the_built_in_gru_takes_back_its_flax_tree():
    network, weights = GRU(3, 4, 2), np.random.default_rng(0).random((5, 110), np.float32)
    np.testing.assert_array_equal(Flattener(network, True)(network.as_tree(weights)), weights)


@pytest.mark.parametrize(("words", "count"), [([], 1), (["network.activation=tanh"], 0)])
def test_a_tree_for_the_default_network_gets_a_note_on_its_activations(caplog, words, count):
    settings = ["network.mlp_hidden_layer_sizes=[3]", *words]
    with caplog.at_level(logging.WARNING), refqd_mpi.Evaluator(TASK, settings=settings) as evaluate:
        for _ in range(2):
            evaluate(layers(Dense_0=(2, 3), Dense_1=(3, 2)))
    assert caplog.text.count("played with tanh between the layers") == count


def test_a_modules_parameters_score_as_under_its_own_apply():
    module, seen = nets.Normed(2), np.float32([[-1, 0.25], [0, 0.25], [1, 0.25]])
    like, rng = jax.eval_shape(module.init, jax.random.key(0), seen), np.random.default_rng(0)
    params = jax.tree.map(lambda x: rng.standard_normal((20, *x.shape), np.float32), like)
    outputs = jax.jit(jax.vmap(module.apply, (0, None)))(params, seen)
    wanted = np.argmax(outputs, axis=2) @ np.array([1, 2, 3])
    assert len(set(wanted.tolist())) > 2
    with refqd_mpi.Evaluator(TASK, network=refqd_mpi.Network(module)) as evaluate:
        np.testing.assert_array_equal(evaluate(params).fitness, wanted)
        params["params"]["stem"]["bias"] = np.zeros((20, 5))
        with pytest.raises(ValueError, match=r"stem/bias, the network has \[4\], and each.*\[5\]"):
            evaluate(params)
