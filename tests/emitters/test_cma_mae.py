"""CMA-ES against pyribs, the emitter's restarts, and `emitter=CMA-MAE` as a user runs it."""

import numpy as np
import pytest
from ribs.emitters.opt import CMAEvolutionStrategy

from refqd_mpi.algorithms.map_elites.generation import Generation
from refqd_mpi.archives.base import AddInfo, Entries
from refqd_mpi.archives.cell_archive import CellArchive
from refqd_mpi.archives.cell_table import EMPTY
from refqd_mpi.archives.cells import Cells
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.randomness import Streams
from refqd_mpi.emitters.base import Feedback
from refqd_mpi.emitters.cma_es import CMA
from refqd_mpi.emitters.evolution_strategy import StrategyEmitter
from tests.support.jobs import arrays, column, configure, newest_checkpoint

SMALL = (
    "emitter=CMA-MAE",
    "emitter.env_batch_size=25",
    "emitter.n_emitters=2",
    "framework.grid_shape=[4,4]",
    "generations=40",
)
BOWL = """
import refqd_mpi

def task(unit, offset=4):
    def bowl(x):
        x = x.astype(float) / unit
        return -((x - 0.3) ** 2).sum() if x[3] < 0.7 else float("nan"), x[:2]

    return refqd_mpi.FunctionTask(
        function=bowl, size=4, bounds=(0, unit), descriptor_bounds=[(0, 1)] * 2, qd_offset=offset
    )

narrow, wide, negative = task(1), task(2**20), task(1, offset=0)
"""


@pytest.mark.parametrize(("size", "n_children", "sigma0"), [(4, 12, 0.01), (40, 7, 2.0), (1, 2, 1)])
def test_every_update_agrees_with_pyribs(monkeypatch, size, n_children, sigma0):
    """A small sigma far from the optimum grows fast, and so pauses the covariance's path."""
    for name in ("_transform_and_check_sol", "_calc_cov_update"):  # Spares Numba's compiling.
        plain = staticmethod(getattr(CMAEvolutionStrategy, name).py_func)
        monkeypatch.setattr(CMAEvolutionStrategy, name, plain)
    theirs = CMAEvolutionStrategy(sigma0, size, n_children, seed=0)
    theirs.reset(np.ones(size))
    strategy = CMA(size, n_children, sigma0)
    state = strategy.start(np.ones(size))
    for _ in range(30):
        samples = theirs.ask()
        transform = strategy.distribution(state)["transform"]
        stale = theirs.cov.eigenbasis * theirs.cov.eigenvalues @ theirs.cov.eigenbasis.T
        np.testing.assert_allclose(transform @ transform.T, stale, atol=1e-5 * stale.max())

        costs = np.square(np.cumsum(samples, axis=1)).sum(axis=1)
        ranking = np.argsort(costs)
        theirs.tell(ranking, -costs, n_children // 2)
        state = strategy.update(state, samples[ranking[: n_children // 2]])
        expected = (theirs.mean, theirs.sigma, theirs.ps, theirs.pc, theirs.cov.cov)
        for ours, value in zip(state, expected, strict=False):
            np.testing.assert_allclose(ours, value, rtol=1e-8, atol=1e-11)
        assert not strategy.has_converged(state)
    assert state.decomposed_at > 20


def test_samples_have_the_mean_and_the_covariance():
    strategy, rng = CMA(3, 4, 0.5), np.random.default_rng(0)
    covariance = np.array([[4, 1.5, 0], [1.5, 1, -0.2], [0, -0.2, 0.5]])
    values, vectors = np.linalg.eigh(covariance)
    state = strategy.start(np.array([1.0, 2, 3]))._replace(eigenvalues=values, eigenvectors=vectors)
    distribution = strategy.distribution(state)
    samples = strategy.sample(distribution, rng.standard_normal((10_000, 3)))
    np.testing.assert_allclose(samples.mean(axis=0), [1, 2, 3], atol=0.03)
    np.testing.assert_allclose(np.cov(samples.T), 0.25 * covariance, atol=0.03)


def test_a_collapsed_or_overflowed_search_has_converged():
    strategy = CMA(2, 4, 1.0)
    state = strategy.start(np.zeros(2))
    assert not strategy.has_converged(state._replace(sigma=2e-11, eigenvalues=np.array([1, 2e-14])))
    assert strategy.has_converged(state._replace(sigma=0.9e-11))
    assert strategy.has_converged(state._replace(eigenvalues=np.array([1, 0.9e-14])))
    assert strategy.has_converged(strategy.update(state, np.full((2, 2), np.inf)))


@pytest.mark.parametrize(
    ("improvement", "parents"),
    [
        ([-np.inf, -3, 5, -3, -4], [2, 1]),
        ([1e-20, 3e-20, 2e-20, 0], [1, 2]),
        ([1e9, 1e9 + 1e-6], [1]),
        ([7, 7, 7, 7 + 1e-13], []),
        ([-np.inf] * 4, []),
    ],
)
def test_the_better_half_are_parents_unless_all_are_alike(improvement, parents):
    blank = np.zeros(len(improvement))
    selected = StrategyEmitter([], 1.0).select(AddInfo(blank, np.array(improvement), blank))
    assert selected.tolist() == parents


def test_each_strategy_learns_from_its_own_children_or_restarts_at_an_elite():
    emitter = StrategyEmitter([CMA(1, 2, 1.0), CMA(1, 2, 1.0), CMA(1, 3, 1e-12)], unit=2.0)
    elite = Entries(np.ones(1), np.zeros((1, 1), np.float32), np.array([1], np.int32))
    archive, _ = CellArchive.empty(Cells(np.zeros((1, 1))), np.float64).add(elite)
    improvement = np.array([9.0, 1, 2, 3, 3, 1, 2, 3])  # The first is another emitter's child.
    feedback = Feedback(*[None] * len(Feedback._fields))._replace(
        added=AddInfo(improvement, improvement, improvement),
        rows=slice(1, 8),
        archive=archive,
        rebuild=lambda children: children[:, None].astype(np.float32),
        store=np.array([[0.0], [50.0]], np.float32),
    )
    states, _ = emitter.tell(emitter.init(np.zeros(1), Streams(1)), feedback, Streams(1))
    # The second has no direction, and the third has too small a sigma.
    assert [(2 * state.mean[0], state.age) for state in states] == [(2, 1), (50, 0), (50, 0)]


def test_it_learns_among_failures_and_alike_in_any_units(train, write, tmp_path):
    write("bowl", BOWL)
    for name in ("narrow", "wide"):
        train(f"task=bowl:{name}", *SMALL, f"out={name}")
    narrow, wide = (arrays(tmp_path / name / "archive.npz") for name in ("narrow", "wide"))
    np.testing.assert_array_equal(narrow["genotypes"] * 2**20, wide["genotypes"])
    assert narrow["fitnesses"].dtype == np.float64
    assert narrow["genotypes"].min() >= 0 and narrow["genotypes"].max() <= 1

    scores, best = (column(tmp_path / "narrow", name) for name in ("qd_score", "max_fitness"))
    assert column(tmp_path / "narrow", "nonfinite").sum() > 0
    assert (np.diff(scores) >= 0).all() and scores[-1] > scores[0]
    assert best[-1] > best[0] / 5
    thresholds = arrays(newest_checkpoint(tmp_path / "narrow"))["state/archive/thresholds"]
    assert thresholds.min() >= -4 and -4 < thresholds.max() < 0


def test_a_minimum_above_every_fitness_is_pointed_out_and_still_climbs(train, write, capsys):
    write("bowl", BOWL)
    train("task=bowl:negative", *SMALL, "out=run")
    assert "".join(capsys.readouterr()).count("emitter.threshold_min is 0.") == 1
    assert column("run", "max_fitness")[-1] > -1e-5


def test_a_measurement_scores_only_the_reported_elites(train, tmp_path, monkeypatch):
    replayed, replay = [], Generation.replay

    def recording(self, slots, purpose):
        replayed.append(set(slots))
        return replay(self, slots, purpose)

    monkeypatch.setattr(Generation, "replay", recording)
    train("task=sphere", "task.size=4", *SMALL, "emitter.reeval_factor=4", f"out={tmp_path}")
    state = arrays(newest_checkpoint(tmp_path))
    best, occupants = (set(state[f"state/archive/{n}"].flat) for n in ("slots", "occupants/slots"))
    assert occupants - best
    assert replayed[-1] == best - {EMPTY}


def test_the_settings_reach_the_strategies_and_the_archive(catalog):
    given = ("emitter.sigma0=0.3", "emitter.threshold_min=-7", "emitter.archive_learning_rate=1")
    for words, sizes, sigma, minimum, rate in [
        (("task=sphere",), [36] * 15, 0.05, -2500, 0.01),
        (("task=toy", "network.mlp_hidden_layer_sizes=[4]"), [36] * 15, 0.02, -10, 0.01),
        (("task=arm", "emitter.env_batch_size=101", *given), [51, 50], 0.3, -7, 1),
    ]:
        config, _ = configure(catalog, "emitter=CMA-MAE", *words)
        spec = config.task.spec
        policy = config.network.policy(spec.observation_shape, spec.action_size)
        emitter = config.emitter.build(spec, policy)
        archive = config.emitter.archive(spec, Cells(np.zeros((1, 2))), np.float32)
        states = emitter.init(np.zeros(policy.head.n_weights), Streams(1))
        (children,) = emitter.ask(states, archive, Streams(1)).groups
        assert np.bincount(children.rows).tolist() == sizes
        assert (states[0].sigma, archive.threshold_min) == (sigma, minimum)
        assert archive.learning_rate == rate


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("task=walker2d_uni",), r"at most 5,000 values.*mlp_hidden_layer_sizes=\[16\]"),
        (("task=arm", "task.size=5001"), "these have 5,001; use a shorter genotype or emitter=ME"),
        (("task=arm", "emitter.env_batch_size=1"), "at least 2 children"),
        (("task=arm", "emitter.n_emitters=271"), "emitter.n_emitters is 271"),
        (("task=arm", "emitter.archive_learning_rate=2"), "archive_learning_rate should be less"),
        (("task=arm", "emitter.sigma0=0"), "emitter.sigma0 should be greater"),
    ],
)
def test_what_cannot_work_is_refused(catalog, words, message):
    with pytest.raises(Refusal, match=message):
        configure(catalog, "emitter=CMA-MAE", *words)
