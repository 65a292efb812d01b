"""Users' networks act as their own `apply` does, and those that cannot be played say why."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.flatten_util import ravel_pytree

from refqd_mpi import Network
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.source import Source
from refqd_mpi.policies.own.network import OwnNetwork
from tests.support import own_networks as nets

pytestmark = pytest.mark.hasty


def network_of(definition):
    return OwnNetwork.of(Source("mine:net"), (3,), 2, definition)


def without_memory(module):
    return lambda params, memory, x: (memory, module.apply(params, x))


def nnx_apply(params, carry, x):
    module = nnx.eval_shape(lambda: nets.NnxCell(3, 2, nnx.Rngs(0)))
    return nnx.merge(nnx.graphdef(module), params)(carry, x)


def wave_formula(params, t, _):
    return t + 1, params.amplitude * jnp.sin(2 * np.pi * (t / 5 + params.phase))


CASES = {
    "GRU": (nets.gru(), nets.GRU(3, 2).apply, lambda _: jnp.zeros(3)),
    "LSTM": (nets.lstm(), nets.LSTM(2, 2).apply, lambda _: (jnp.ones(2), jnp.ones(2))),
    "LayerNorm": (nets.normed, without_memory(nets.Normed(2)), lambda _: None),
    "twelve layers": (nets.deep, without_memory(nets.Deep(2)), lambda _: None),
    "NNX": (nets.nnx_cell, nnx_apply, lambda _: jnp.full(2, 0.5)),
    "sine": (nets.wave(5), wave_formula, lambda _: 0.0),
    "integers and keys in the memory": (nets.plain, nets.apply, nets.first_memory),
}


@pytest.mark.parametrize("case", CASES)
def test_its_actions_are_those_of_its_own_apply(case):
    (definition, apply, first_memory), rng = CASES[case], np.random.default_rng(0)
    network = network_of(definition)
    weights, seen = (rng.standard_normal(n, np.float32) for n in (network.n_weights, (6, 3)))
    if case == "twelve layers":  # Under weights like these, it would forget its input.
        weights = network.init(rng)
    params = jax.tree.map(jnp.asarray, network.as_tree(weights))

    @jax.jit
    def both():
        step = functools.partial(network.step, network.unflatten(weights))
        first = jax.tree.map(jnp.asarray, first_memory(params))
        return (
            jax.lax.scan(step, jnp.zeros(network.memory_size), seen)[1],
            jax.lax.scan(functools.partial(apply, params), first, seen)[1],
            ravel_pytree(params)[0],
        )

    actions, wanted, flat = both()
    assert np.ptp(actions, axis=0).max() > 0.01
    np.testing.assert_allclose(actions, wanted.clip(-1, 1), atol=1e-5)
    np.testing.assert_array_equal(flat, weights)


def of_functions(apply, memory=None, init=lambda key: jnp.ones(2)):
    return Network(init=init, apply=apply, memory=memory)


def sequential(*layers):
    return Network(lambda: nn.Sequential([make() for make in layers]))


def called_back(params, memory, x):
    return memory, jax.pure_callback(np.tanh, params, params)


DENSE = functools.partial(nn.Dense, 2)
UNFIT = [
    (Network(nn.Dense(5)), r"shape \[5\], and the task needs 2 values"),
    (
        of_functions(lambda p, m, x: (m, x @ p), init=lambda key: jnp.ones((4, 2))),
        r"observations of shape \[3\] and 2 actions, .*test_own_network.py, line .*\(3,\) and \(4,",
    ),
    (
        of_functions(lambda p, m, x: (x, p), memory=np.zeros(2)),
        r"the memory is float32\[2\] at first and float32\[3\] after a step",
    ),
    (of_functions(lambda p, m, x: p), "should return a pair"),
    (of_functions(lambda p, x: p), r"a function of \(params, memory, observation\)"),
    (of_functions(lambda p, m, x: (m, p), init=lambda key, n: 0), "may take a key, and then"),
    (of_functions(lambda p, m, x: (m, x), init=lambda key: {"n": 1}), r"\['n'\] is int32"),
    (of_functions(lambda p, m, x: (m, x), init=lambda key: ()), "nothing to evolve"),
    (of_functions(lambda p, m, x: (m, p * np.random.default_rng().random())), "each time"),
    (of_functions(called_back), "calls back into Python"),
    (of_functions(lambda p, m, x: exit(0)), r"sys.exit\(0\)"),
    (Network(nets.GRU(3, 2)), "give the Network a memory"),
    (sequential(DENSE, lambda: nn.BatchNorm(True)), "the collection 'batch_stats'"),
    (sequential(DENSE, lambda: nn.Dropout(0.5, deterministic=False)), "draws random numbers"),
]


@pytest.mark.parametrize(("definition", "message"), UNFIT)
def test_what_cannot_be_played_is_refused_with_its_cause(definition, message):
    with pytest.raises(Refusal, match=message):
        network_of(definition)


def test_an_edit_to_a_function_or_to_a_constant_gives_other_compiled_code():
    table = np.ones(2, np.float32)

    def made(activation):
        return network_of(of_functions(lambda p, m, x: (m, activation(p * table))))

    first, again, other_function = made(jnp.tanh), made(jnp.tanh), made(jnp.sin)
    identity = first.identity()
    table[0] = 2
    assert first == again and identity == again.identity() == first.identity()
    for edited in (other_function, made(jnp.tanh)):
        assert edited != first and edited.identity() != identity
