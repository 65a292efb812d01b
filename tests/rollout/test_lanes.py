"""The SIMD engine's own loop: its layers against NumPy, and episodes that share a few lanes."""

import functools
import itertools

import numpy as np
import pytest

from refqd_mpi.policies.control import MLPSettings, ReluMLPSettings, SharedMLPSettings
from refqd_mpi.rollout.simd_rollout import SimdRollout
from tests.support.lanes import FUSE, HOST, PROCESSORS, engine_for


@functools.cache
def rollout_of(network, processor, stops_early):
    policy, engine = network.policy((7,), 3), engine_for(processor)
    return SimdRollout(FUSE, policy, engine, 16, True, stops_early, processor)


def play(network, processor, lengths, order=slice(None), stops_early=True):
    policy, rng = network.policy((7,), 3), np.random.default_rng(0)
    trunk, heads = (
        rng.normal(0, 0.15, shape).astype(np.float32)
        for shape in (policy.trunk.n_weights, (len(lengths), policy.head.n_weights))
    )
    rollout = rollout_of(network, processor, stops_early)
    keys = np.uint32([[0, length] for length in lengths])
    context = {"trunk": trunk, "start_key": keys[0]}
    return trunk, heads, rollout.play(heads[order], context, True, keys[order])


def in_numpy(weights, sizes, x, hidden):
    for n_inputs, n_outputs in itertools.pairwise(sizes):
        kernel, bias, weights = np.split(weights, np.cumsum([n_inputs * n_outputs, n_outputs]))
        x = x @ kernel.reshape(n_inputs, n_outputs) + bias
        x = hidden(x) if len(weights) else np.tanh(x)
    return x


def shared(trunk, head):
    return SharedMLPSettings(
        name="", representation_mlp_hidden_layer_sizes=trunk, mlp_hidden_layer_sizes=head
    )


@pytest.mark.parametrize("processor", PROCESSORS, ids=lambda own: f"{own.lanes} lanes")
@pytest.mark.parametrize(
    ("network", "sizes", "hidden"),
    [
        (MLPSettings(name="", mlp_hidden_layer_sizes=(300, 1, 50)), (300, 1, 50), np.tanh),
        (
            ReluMLPSettings(name="", mlp_hidden_layer_sizes=(32, 17)),
            (32, 17),
            lambda x: x * (x > 0),
        ),
        (shared((67, 5), (19,)), (67, 5, 19), np.tanh),
    ],
    ids=["own", "relu", "shared"],
)
def test_layers_that_fill_no_whole_vector_equal_numpys(network, sizes, hidden, processor):
    trunk, heads, played = play(network, processor, [3] * 21)
    for head, rows in zip(heads, played.transitions, strict=True):
        weights, seen = np.concatenate([trunk, head]), rows["observation"].astype(float)
        expected = in_numpy(weights, (7, *sizes, 3), seen, hidden)
        np.testing.assert_allclose(rows["action"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("activation", "hidden"),
    [("elu", lambda x: np.where(x > 0, x, np.expm1(x))), ("silu", lambda x: x / (1 + np.exp(-x)))],
)
def test_other_activations_equal_numpys(activation, hidden):
    network = MLPSettings(name="", mlp_hidden_layer_sizes=(5,), activation=activation)
    _, heads, played = play(network, HOST, [3] * 5)
    for head, rows in zip(heads, played.transitions, strict=True):
        expected = in_numpy(head, (7, 5, 3), rows["observation"].astype(float), hidden)
        np.testing.assert_allclose(rows["action"], expected, atol=1e-6)


@pytest.mark.parametrize("processor", PROCESSORS, ids=lambda own: f"{own.lanes} lanes")
def test_an_episode_is_the_same_whoever_shares_the_lanes(processor):
    """Some end just as their turn does, some last several turns, and some are cut off."""
    lengths = [1, 49, 50, 51, 100, 130, 131, *np.random.default_rng(0).integers(1, 160, 46)]
    network = shared((9,), ())
    *_, together = play(network, processor, lengths)
    assert together.steps.tolist() == np.minimum(lengths, 130).tolist()
    for rows, fitness in zip(together.transitions, together.fitness, strict=True):
        np.testing.assert_array_equal(rows["observation"][1:, :3], rows["action"][:-1])
        assert fitness == pytest.approx(rows["action"].sum(), abs=1e-3)
    for order, stops_early in (([5], True), (range(52, -1, -2), True), (range(53), False)):
        *_, apart = play(network, processor, lengths, list(order), stops_early=stops_early)
        np.testing.assert_array_equal(apart.fitness, together.fitness[order])
        np.testing.assert_array_equal(apart.descriptors, together.descriptors[order])
        for rows, index in zip(apart.transitions, order, strict=True):
            assert rows.tobytes() == together.transitions[index].tobytes()


def test_the_callers_tiny_numbers_survive_a_rollout():
    """It flushes subnormal numbers to zero while it runs, as XLA does."""
    play(shared((9,), ()), HOST, [2])
    assert np.float32(1e-38) * np.float32(0.01) > 0
