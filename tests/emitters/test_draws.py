"""Children made together have the bits that NumPy's own generator gives each of them alone."""

import ctypes

import numpy as np
import pytest
from scipy import stats

from refqd_mpi.common import randomness
from refqd_mpi.emitters import draws
from refqd_mpi.emitters.draws import draw, normal_table
from refqd_mpi.emitters.operators import iso_line, within
from refqd_mpi.evaluator.recipes import Offspring, Operator, OperatorTable

EDGES = np.uint32([[0, 0], [1, 0], [0, 1], [2**32 - 1] * 2, [2**31, 2**31]])


def seeds_for(n):
    return np.vstack([EDGES, randomness.keys(0, "test", 0, n - len(EDGES))])


def generator(seed):
    return np.random.Generator(np.random.SFC64(seed))


def picks(rng, table, count):
    return table[rng.bit_generator.random_raw(count // 4 + 1).view(np.uint16)[:count]]


def assert_same_bits(found, wanted):
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    assert found.tobytes() == wanted.tobytes()


@pytest.fixture(params=["routine", "hidden sampler"])
def either_way(request, monkeypatch):
    if request.param == "routine":
        assert draws._fastest() is not draws._by_numpy
        return
    with monkeypatch.context() as patch:
        patch.setattr(ctypes, "CDLL", lambda _: object())
        chosen = draws._fastest.__wrapped__()
    monkeypatch.setattr(draws, "_fastest", lambda: chosen)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(("n_normals", "n_picks"), [(1, 4), (1, 1), (0, 6), (3, 103), (100, 0)])
def test_draws_are_those_of_numpys_generator(n_normals, n_picks):
    seeds, table = seeds_for(600), normal_table(1.0)  # One normal in 140 takes further bits.
    normals, picked = draw(seeds, n_normals, n_picks, table)
    for child, rng in enumerate(map(generator, seeds)):
        assert_same_bits(normals[child], rng.standard_normal(n_normals))
        assert_same_bits(picked[child], picks(rng, table, n_picks))


@pytest.mark.parametrize(("weights", "scale"), [(1, 1), (101, 1), (40_001, 1), (7, 1e-39)])
def test_iso_line_children_are_as_if_made_one_by_one(weights, scale):
    n, rng = min(700, 400_000 // weights), np.random.default_rng(0)  # Several blocks.
    store = (scale * rng.uniform(-1, 1, (5, weights))).astype(np.float32)
    table = OperatorTable(within(-0.9, 0.9, {"iso_line": iso_line(0.1 * scale, 0.3)}))
    recipes = table.recipes([Offspring("iso_line", rng.integers(5, size=(n, 2)))], seeds_for(n))
    for child, recipe in zip(table.build(recipes, store, {}), recipes, strict=True):
        rng, (first, second) = generator(recipe["seed"]), store[recipe["parents"]]
        line = 0.3 * rng.standard_normal() * (second - first)
        noise = picks(rng, normal_table(0.1 * scale), weights)
        assert_same_bits(child, np.clip(noise + first + line, -0.9, 0.9))


def test_only_an_operator_that_says_so_gets_several_children():
    def counting(parents, recipes, context):
        return np.full((len(recipes), 1), len(recipes))

    kinds = {"plain": {}, "vectorised": {"vectorised": True}, "costly": {"costly": True}}
    table = OperatorTable({name: Operator(counting, 0, **kind) for name, kind in kinds.items()})
    recipes = table.recipes([Offspring.without_parents(x, 1) for x in [*kinds] * 2], seeds_for(6))
    assert table.build(recipes, np.zeros((1, 1)), {}).ravel().tolist() == [1, 2, 2] * 2


def test_tabled_noise_is_normal_and_independent():
    _, (noise,) = draw(EDGES[:1], 0, 1_000_001, normal_table(3.0))
    assert (noise.shape, noise.dtype) == ((1_000_001,), np.float32)
    assert stats.kstest(noise, stats.norm(scale=3).cdf).pvalue > 0.01
    assert noise.max() == -noise.min() == pytest.approx(3 * stats.norm.isf(2**-17))
    for lag in range(1, 5):  # Four neighbours share one draw of 64 bits.
        assert abs(np.corrcoef(noise[lag:], noise[:-lag])[0, 1]) < 0.004
