"""Networks that are compiled with a task's step, against Flax and NumPy, and those that are not."""

import functools
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from refqd_mpi.policies.gru import GRU
from refqd_mpi.policies.network import split
from refqd_mpi.policies.policy import Policy
from refqd_mpi.rollout import network_kernels
from refqd_mpi.rollout.factory import RolloutFactory
from refqd_mpi.rollout.network_kernels import cached_network_kernel, network_kernel
from refqd_mpi.rollout.simd_rollout import SimdRollout
from refqd_mpi.simd import Unsupported, compile_network
from refqd_mpi.simd import network as compiler
from refqd_mpi.simd.network import Sizes
from tests.support.lanes import FUSE, HOST, PROCESSORS, engine_for
from tests.support.leaky import Leaky

pytestmark = pytest.mark.hasty
on_each_width = pytest.mark.parametrize("processor", PROCESSORS, ids=lambda x: f"{x.lanes} lanes")

# Some end just as their turn does, some last several turns, and some are cut off.
LENGTHS = np.array([1, 49, 50, 51, 100, 130, 131, *np.random.default_rng(0).integers(1, 160, 30)])
CELL = GRU(7, 6, 3)


class FlaxGRU(nn.Module):
    @nn.compact
    def __call__(self, carry, x):
        carry, x = nn.GRUCell(6)(carry, x)
        return carry, nn.tanh(nn.Dense(3)(x))


@functools.cache
def cell_rollout(processor):
    kernel, engine = network_kernel(CELL, processor), engine_for(processor)
    return SimdRollout(FUSE, Policy.of(CELL), engine, 16, True, True, processor, kernel)


def normal(*shape):
    return np.random.default_rng(shape).normal(0, 0.4, shape).astype(np.float32)


def play(rollout, heads, lengths):
    keys = np.uint32([[0, length] for length in lengths])
    return rollout.play(heads, {"trunk": np.zeros(0, np.float32)}, True, keys)


@jax.jit
def in_flax(tree, observations):
    return jax.lax.scan(functools.partial(FlaxGRU().apply, tree), jnp.zeros(6), observations)[1]


@on_each_width
def test_a_gru_acts_as_flaxs_through_all_of_its_turns(processor):
    heads = normal(len(LENGTHS), CELL.n_weights)
    played = play(cell_rollout(processor), heads, LENGTHS)
    assert played.steps.tolist() == np.minimum(LENGTHS, 130).tolist()
    for head, rows in zip(heads, played.transitions, strict=True):
        wanted = in_flax(CELL.as_tree(head), np.resize(rows["observation"], (130, 7)))
        np.testing.assert_allclose(rows["action"], wanted[: len(rows)], atol=2e-5)


@on_each_width
def test_an_episode_is_the_same_whoever_had_its_lane_and_whatever_they_left(processor):
    heads, rollout = normal(len(LENGTHS), CELL.n_weights), cell_rollout(processor)
    together, spoilt = play(rollout, heads, LENGTHS), np.arange(len(heads)) % 3 == 0
    heads[spoilt] = np.nan
    for order in ([5], [4, 5, 7], range(len(heads))[::-1]):
        apart = play(rollout, heads[order], LENGTHS[order])
        np.testing.assert_array_equal(apart.sound, ~spoilt[order])
        for rows, index in zip(apart.transitions, order, strict=True):
            assert spoilt[index] or rows.tobytes() == together.transitions[index].tobytes()


def products(xp, weights, memory, x):
    """Matrices on either side, transposed, used twice, batched, scaled and at the weights' end."""
    a, b, c, d = split(weights, [(17, 5), (2, 4, 9), (3, 4), (5, 19)])
    rows = xp.stack([x, x * x])
    parts = [
        a @ x,
        a @ rows.T,
        rows @ d,
        xp.tanh(x @ d) @ d.T,
        xp.einsum("bi,bio->bo", rows[:, :4], b),
        x @ (d * memory[0]),
        c @ d[:4],
    ]
    return xp.roll(memory, 1), xp.concatenate([part.ravel() for part in parts])


def settling(weights, memory, x):
    """Each lane repeats its product for as long as its memory says."""
    kernel = weights[:81].reshape(9, 9)
    state = (memory[1] * 10, jnp.resize(x, 9))
    _, y = jax.lax.while_loop(lambda s: s[0] > 0, lambda s: (s[0] - 1, s[1] @ kernel / 2), state)
    return memory, jax.lax.fori_loop(0, 3, lambda _, y: jnp.tanh(kernel @ y), y)


def settling_in_numpy(weights, memory, x):
    kernel, y = weights[:81].reshape(9, 9), np.resize(x, 9)
    for _ in range(int(np.ceil(memory[1] * 10))):
        y = y @ kernel / 2
    return memory, np.tanh(kernel @ np.tanh(kernel @ np.tanh(kernel @ y)))


@pytest.mark.parametrize("processor", dict.fromkeys([HOST, PROCESSORS[-1]]), ids=lambda x: x.lanes)
@pytest.mark.parametrize(
    ("step", "reference"),
    [[functools.partial(products, xp) for xp in (jnp, np)], [settling, settling_in_numpy]],
    ids=["products", "loops"],
)
def test_products_with_weights_equal_numpys(step, reference, processor):
    given = [normal(19, size) for size in (264, 3, 5)]
    wanted = [reference(*(x.astype(float) for x in row)) for row in zip(*given, strict=True)]
    kernel = compile_network(step, Sizes(264, 3, 5, len(wanted[0][1])), processor)
    assert kernel.matrix_floats > 0
    for ours, theirs in zip(kernel(*given), zip(*wanted, strict=True), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


@dataclass(frozen=True)
class Bessel(Leaky):
    kind = "bessel"

    def step(self, params, memory, observation):
        return memory, jnp.i0(params[:3])


@pytest.mark.parametrize(
    ("network", "limit", "obstacle"),
    [
        (Bessel(7, 3, 0.5), None, f"jax.numpy.i0 ({__file__}, line"),
        (GRU(7, 408, 3), None, "more than 500,000 weights, of which it has 510,819"),
        (CELL, "MOST_OPERATIONS", "more than 40 scalar operations"),
        (CELL, "MOST_ACTIVATIONS", "more than 40 values in the memory and the dense layers"),
    ],
    ids=["unsupported", "weights", "operations", "activations"],
)
def test_another_network_stays_in_xla_with_a_note(
    network, limit, obstacle, monkeypatch, caplog, tmp_path
):
    monkeypatch.setenv("REFQD_MPI_CACHE", str(tmp_path))
    if limit:
        monkeypatch.setattr(compiler, limit, 40)
    factory, policy = RolloutFactory(FUSE, engine_for(HOST), 2), Policy.of(network)
    assert not factory.rollout(policy, False).is_separable
    assert factory.network_numerics(policy) == {"network_engine": "xla"}
    (note,) = caplog.messages
    assert note.startswith("the network runs in XLA") and obstacle in note


def test_a_kernel_that_differs_from_xla_is_refused(monkeypatch):
    def forgetful(step, *others):
        return compile_network(lambda weights, memory, x: step(weights, 0 * memory, x), *others)

    monkeypatch.setattr(network_kernels, "compile_network", forgetful)
    with pytest.raises(Unsupported, match=r"its kernel gives \S+ where XLA gives \S+, in the act"):
        network_kernel(Leaky(7, 3, 0.5))


def test_a_kernel_is_cached_under_what_the_network_computes(monkeypatch):
    kernel = cached_network_kernel(Policy.of(Leaky(7, 3, 0.5)))
    monkeypatch.setattr(network_kernels, "compile_network", None)
    assert cached_network_kernel(Policy.of(Leaky(7, 3, 0.5))) == kernel
    with pytest.raises(Unsupported, match="'NoneType' object is not callable"):
        cached_network_kernel(Policy.of(Leaky(7, 3, 0.51)))
