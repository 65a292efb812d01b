"""MEMES' step against pyribs, QDax and values on paper, and `emitter=MEMES` as a user runs it."""

import dataclasses

import jax
import numpy as np
import pytest
from ribs.emitters.opt import OpenAIEvolutionStrategy

from refqd_mpi.algorithms.map_elites.generation import recipes_of
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.randomness import Streams
from refqd_mpi.emitters import mirrored_sampling
from refqd_mpi.emitters.memes import MEMES, MEMESSettings, novelty
from refqd_mpi.emitters.mirrored_sampling import MirroredSampling, centred_ranks
from refqd_mpi.emitters.mixture import Mixture, Part
from refqd_mpi.emitters.operators import within
from refqd_mpi.evaluator.recipes import OperatorTable
from refqd_mpi.evaluator.rollout import Evaluations
from refqd_mpi.tasks.base import TaskSpec
from tests.support.emitters import archive_of, feedback_on
from tests.support.jobs import arrays, column, configure

SPEC = TaskSpec((0,), 0, (0.0, 0.0), (1.0, 1.0), qd_offset=0.0)
SMALL = ("emitter=MEMES", "emitter.env_batch_size=4", "emitter.n_pairs=8", "generations=60")
BOWL = """
import refqd_mpi

def task(unit):
    def bowl(x):
        x = x.astype(float) / unit
        return -((x[2:] - 0.3) ** 2).sum() if x[3] < 0.7 else float("nan"), x[:2] * [1, unit]

    bounds = [(0, 1), (0, unit)]
    return refqd_mpi.FunctionTask(
        function=bowl, size=5, bounds=(0, unit), descriptor_bounds=bounds, qd_offset=4
    )

narrow, wide = task(1), task(2**20)
"""


def memes(size, spec=SPEC, **settings):
    settings = {"env_batch_size": 1, "proportion_explore": 0.0} | settings
    return MEMES(MEMESSettings(name="MEMES", **settings), spec, size)


class Driver:
    """Runs an emitter on `score(genotypes)`, beside an archive whose elites never change."""

    def __init__(self, emitter, elites, score, bounds=None):
        operators = within(*bounds, emitter.operators) if bounds else emitter.operators
        self.emitter, self.table, self.score = emitter, OperatorTable(operators), score
        self.store, self.streams = np.array(elites, np.float32), Streams(1)
        self.archive = archive_of(np.zeros((len(elites), 2)), np.arange(len(elites)))
        self.state = emitter.init(np.zeros_like(self.store[0]), self.streams)
        self._tell(feedback_on(Evaluations(*score(self.store), None, []), self.archive))

    def build(self, batch, purpose):
        recipes = recipes_of(batch, self.table, self.streams, purpose)
        return self.table.build(recipes, self.store, batch.context)

    def evaluate(self, batch, purpose, transitions=False):
        self.played = self.build(batch, purpose)
        self.seeds = recipes_of(batch, self.table, self.streams, purpose)["seed"]
        return Evaluations(*self.score(self.played), np.ones(len(self.played)), [])

    def step(self, accepted=True):
        self.streams = self.streams._replace(generation=self.streams.generation + 1)
        batch = self.emitter.ask(self.state, self.archive, self.streams)
        feedback = feedback_on(self.evaluate(batch, "children"), self.archive, batch)
        feedback.added.is_elite[:] = accepted
        return self._tell(feedback)

    def _tell(self, feedback):
        told = feedback._replace(store=self.store, evaluate=self.evaluate, build=self.build)
        self.state, _ = self.emitter.tell(self.state, told, self.streams)
        return self.state


def hill(x):
    return -((x.astype(float) - np.arange(x.shape[1])) ** 2).sum(axis=1), x[:, :2]


def test_the_step_on_paper(monkeypatch):
    """With noise (1, 0) and (0, 1), and the pairs' scores (4, 1) and (2, 3)."""
    monkeypatch.setattr(MirroredSampling, "seeds", lambda *_: np.uint32([[[1, 0], [0, 1]]]))
    monkeypatch.setattr(MirroredSampling, "_noise", lambda _, seeds: seeds.astype(np.float32))
    scores = {(0, 0): 0, (1, 0): 4, (-1, 0): 1, (0, 1): 2, (0, -1): 3}
    emitter = memes(2, n_pairs=2, sample_sigma=1.0)
    state = Driver(emitter, [[0, 0]], lambda x: (np.array([scores[*row] for row in x]), x)).step()
    np.testing.assert_allclose(state.moments[0, 0] / 0.1, [1 / 4, -1 / 12], rtol=1e-6)
    np.testing.assert_allclose(state.means, [[0.01, -0.01]], rtol=1e-6)


@pytest.mark.parametrize(("size", "n_pairs"), [(3, 5), (2500, 70)])
def test_steps_agree_with_pyribs(size, n_pairs):
    """Its gradient is twice the paper's, which Adam ignores once the penalty is doubled too."""
    starts = np.random.default_rng(0).standard_normal((50, size))
    settings = {"sample_sigma": 0.5, "learning_rate": 0.05, "l2_coefficient": 0.01}
    driver = Driver(memes(size, env_batch_size=2, n_pairs=n_pairs, **settings), starts, hill)
    theirs = [
        OpenAIEvolutionStrategy(0.5, size, 2 * n_pairs, lr=0.05, l2_coeff=0.02, epsilon=1e-12)
        for _ in range(2)
    ]
    for strategy, mean in zip(theirs, driver.state.means, strict=True):
        strategy.reset(mean.astype(float))
    for _ in range(5):
        before, state = driver.state.means, driver.step()
        for number, samples in enumerate(np.split(driver.played, 2)):
            samples = np.concatenate([samples[::2], samples[1::2]])
            strategy, fitness = theirs[number], hill(samples)[0]
            strategy.noise = (samples.astype(float) - before[number]) / 0.5
            strategy.tell(np.argsort(-fitness), fitness, n_pairs)
            np.testing.assert_allclose(state.means[number], strategy.adam_opt.theta, atol=1e-4)
            momentum = -strategy.adam_opt._m / 2
            np.testing.assert_allclose(state.moments[number, 0], momentum, atol=1e-6)


@pytest.mark.slow
def test_a_step_towards_novelty_agrees_with_qdax(monkeypatch):
    from qdax.core.emitters.mees_emitter import MEESConfig, MEESEmitter, NoveltyArchive

    spec, units = dataclasses.replace(SPEC, descriptor_high=(1.0, 100.0)), np.float32([1, 100])
    settings = {"n_pairs": 6, "sample_sigma": 0.5, "n_neighbors": 3, "proportion_explore": 1.0}
    driver = Driver(memes(4, spec, **settings), [[0.5] * 4], lambda x: (x[:, 3], x[:, :2] * units))
    visited = np.random.default_rng(0).random((7, 2), np.float32)
    driver.state = driver.state._replace(visited=visited * units)
    before, state = driver.state.means, driver.step()

    noise = (driver.played[::2] - before) / 0.5
    monkeypatch.setattr(jax.random, "normal", lambda **_: noise)
    config = MEESConfig(sample_number=12, sample_sigma=0.5, learning_rate=0.01, l2_coefficient=0)
    theirs = MEESEmitter(config, 1, lambda x, _: (x[:, 3], x[:, :2], {}), 2)
    archive = NoveltyArchive(np.concatenate([visited, before[:, :2]]), 8, np.array(7))
    adam, key = theirs._optimizer.init(before), jax.random.key(0)
    after, adam = theirs._es_emitter(before, adam, key, lambda _, at: archive.novelty(at, 3))
    np.testing.assert_allclose(state.means, after, atol=1e-6)
    np.testing.assert_allclose(state.moments[:, 0], -adam[0].mu, atol=1e-6)


def test_samples_are_mirrored_normal_pairs_that_share_only_their_own_seed():
    driver = Driver(memes(300, env_batch_size=3, n_pairs=20), 10 * np.eye(300), hill)
    before, _ = driver.state.means, driver.step()
    noise = driver.played - before.repeat(40, axis=0)
    np.testing.assert_allclose(noise[::2], -noise[1::2], atol=2e-6)
    assert noise.std() == pytest.approx(0.02, rel=0.02) and len(noise) == driver.emitter.n_extra
    assert (driver.seeds[::2] == driver.seeds[1::2]).all()
    earlier, _ = driver.seeds, driver.step()
    assert len(np.unique([*earlier, *driver.seeds], axis=0)) == 120


def test_the_bits_do_not_depend_on_how_many_blocks_are_asked_for_at_once(monkeypatch):
    def step():
        return Driver(memes(5, env_batch_size=3, n_pairs=70), np.eye(5), hill).step().moments

    whole = step()
    monkeypatch.setattr(mirrored_sampling, "_ROUND_VALUES", 10)
    np.testing.assert_array_equal(step(), whole)


def test_ties_share_their_ranks():
    ranks = centred_ranks(np.array([3, -np.inf, 7, 3, -np.inf]))
    np.testing.assert_allclose(ranks, np.array([2.5, 0.5, 4, 2.5, 0.5]) / 4 - 0.5)


@pytest.mark.parametrize("explore", [0.0, 1.0])
@pytest.mark.parametrize("failure", [(np.nan, 0), (np.inf, 0), (0, np.nan)])
def test_a_mean_moves_away_from_failures_and_stays_where_all_is_flat(explore, failure):
    def cliff(x):
        scores = np.where(x[:, :1] > 0, failure, 0.0)
        return scores[:, 0], scores[:, [1, 1]]

    for start, end in [(0, -0.01), (-1, -1), (1, 1)]:
        state = Driver(memes(1, proportion_explore=explore), [[start]], cliff).step()
        assert state.means[0, 0] == pytest.approx(end) and np.isfinite(state.visited).all()


def test_the_first_strategies_climb_fitness_and_the_last_leave_what_is_visited():
    emitter = memes(2, env_batch_size=5, proportion_explore=0.5, novelty_archive_size=12)
    driver = Driver(emitter, [[0, 0]], lambda x: (x[:, 0], x * [1, 0]))
    driver.state = driver.state._replace(visited=np.float32([[1, 0]] * 10))
    first = driver.step()
    np.testing.assert_allclose(first.means[:, 0], [0.01] * 3 + [-0.01] * 2, rtol=1e-6)
    assert driver.step().visited[:, 0].tolist() == [1] * 2 + [0] * 5 + first.means[:, 0].tolist()


@pytest.mark.parametrize("n_neighbors", [1, 10, 500])
def test_novelty_agrees_with_brute_force(n_neighbors):
    rng = np.random.default_rng(0)
    descriptors, visited = rng.random((30, 3)), rng.integers(3, size=(200, 3)) / 2
    distances = np.sort(np.linalg.norm(descriptors[:, None] - visited, axis=2))
    wanted = distances[:, :n_neighbors].mean(axis=1)
    np.testing.assert_allclose(novelty(descriptors, visited, n_neighbors), wanted)


def test_only_too_many_rejections_in_a_row_restart_a_strategy():
    emitter = memes(1, env_batch_size=3, max_rejections=2)
    driver = Driver(emitter, [[5]], lambda x: (x[:, 0], x[:, [0, 0]]))
    for accepted in ([0, 0, 1], [0, 1, 0], [0, 0, 0]):
        state = driver.step(accepted)
    assert (state.steps.tolist(), state.rejections.tolist()) == ([1, 3, 3], [0, 1, 2])
    np.testing.assert_allclose(state.means[:, 0], [5.01, 5.03, 5.03], atol=2e-3)
    assert state.moments[0, 1] == pytest.approx(state.moments[0, 0] ** 2 / 10)


def test_bounds_hold_the_samples_and_the_means_but_not_the_gradient():
    spec = dataclasses.replace(SPEC, genotype_bounds=(2.0, 4.0))
    driver = Driver(memes(2, spec), [[3, 4]], lambda x: (x[:, 1] - x[:, 0], x), bounds=(2, 4))
    np.testing.assert_allclose(driver.step().means, [[2.98, 4]])
    assert driver.played.max() == 4 and driver.played[:, 0].std() == pytest.approx(0.04, rel=0.3)


def test_two_in_a_mixture_each_follow_their_own_samples():
    def pulled_apart(x):
        return np.where(x[:, 1] > 0, x[:, 0], -x[:, 0]), x

    parts = [Part(memes(2, n_pairs=40), "a_"), Part(memes(2, env_batch_size=2), "b_")]
    driver = Driver(Mixture(parts), [[0, 0]], pulled_apart)
    sides = zip(driver.state, ([[0, 1]], [[0, -1], [0, 1]]), strict=True)
    driver.state = tuple(state._replace(means=np.float32(means)) for state, means in sides)
    means = np.concatenate([state.means for state in driver.step()])
    np.testing.assert_allclose(means[:, 0], [0.01, -0.01, 0.01], rtol=1e-6)
    assert (driver.seeds[::2] == driver.seeds[1::2]).all() and driver.emitter.n_extra == 208


def test_it_learns_among_failures_and_alike_in_any_units(train, write, tmp_path):
    write("bowl", BOWL)
    for name in ("narrow", "wide"):
        train(f"task=bowl:{name}", *SMALL, "framework.grid_shape=[8,8]", f"out={name}")
    narrow, wide = (arrays(tmp_path / name / "archive.npz") for name in ("narrow", "wide"))
    np.testing.assert_array_equal(narrow["genotypes"] * 2**20, wide["genotypes"])
    assert narrow["genotypes"].min() >= 0 and narrow["genotypes"].max() <= 1
    best, coverage = (column("narrow", name) for name in ("max_fitness", "coverage"))
    assert best[-1] > best[0] / 50 and coverage[-1] > 3 * coverage[0]
    assert column("narrow", "nonfinite").sum() > 0
    # A function's call is one live step, so every sample is charged, and none is free.
    assert column("narrow", "live_steps").tolist() == [4] + [68] * 60
    assert column("narrow", "n_evals").tolist() == list(range(0, 61 * 68, 68))


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("emitter.n_pairs=0", "emitter.n_pairs should be greater"),
        ("emitter.sample_sigma=0", "emitter.sample_sigma should be greater"),
        ("emitter.proportion_explore=2", "emitter.proportion_explore should be less"),
    ],
)
def test_what_cannot_work_is_refused(catalog, word, message):
    with pytest.raises(Refusal, match=message):
        configure(catalog, "emitter=MEMES", "task=arm", word)


def test_too_many_samples_for_the_memory_are_refused(train, tmp_path):
    with pytest.raises(Refusal, match=r"emitter\.n_pairs"):
        train("emitter=MEMES", "task=arm", "emitter.n_pairs=2e9", f"out={tmp_path}")
