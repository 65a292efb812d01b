"""The evolution strategies and their emitter, against pyribs and against values on paper."""

import numpy as np
import numpy_groupies
import pytest
from ribs.archives import GridArchive
from ribs.emitters import EvolutionStrategyEmitter, opt

from refqd_mpi.archives.base import AddInfo, Entries
from refqd_mpi.archives.cell_archive import CellArchive
from refqd_mpi.archives.cells import Tessellation
from refqd_mpi.archives.threshold_archive import ThresholdArchive
from refqd_mpi.common import randomness
from refqd_mpi.common.randomness import Streams
from refqd_mpi.emitters.base import Feedback
from refqd_mpi.emitters.cma_es import CMA
from refqd_mpi.emitters.cma_rules import Rules
from refqd_mpi.emitters.evolution_strategy import Parents, StrategyEmitter
from refqd_mpi.emitters.lm_ma_es import LMMA
from refqd_mpi.emitters.sep_cma_es import SepCMA
from refqd_mpi.evaluator.recipes import OperatorTable
from refqd_mpi.simd import stretch
from refqd_mpi.simd.machine import Processor

KINDS = {
    "cma_es": (CMA, opt.CMAEvolutionStrategy),
    "sep_cma_es": (SepCMA, opt.SeparableCMAEvolutionStrategy),
    "lm_ma_es": (lambda n, each, sigma: LMMA(n, each, sigma, each), opt.LMMAEvolutionStrategy),
}
CELLS = Tessellation(16, 0, (4, 4), ignores_units=True).cells((-2, -3), (2, 3), None, None)
WIDTHS = np.array([4.0, 6.0])


@pytest.fixture(autouse=True)
def without_numba(monkeypatch):
    """Compiling pyribs' functions would take most of a minute."""
    monkeypatch.setattr("ribs.archives._grid_archive.aggregate", numpy_groupies.aggregate_np)
    for _, theirs in KINDS.values():
        for name in vars(theirs).copy():
            if plain := getattr(getattr(theirs, name), "py_func", None):
                monkeypatch.setattr(theirs, name, staticmethod(plain))


def assert_same_state(state, theirs):
    if hasattr(state, "search"):
        ours = (*state.search[:4], state[1])
        expected = (theirs.mean, theirs.sigma, theirs.ps, theirs.pc, theirs.cov.cov)
    else:
        ours, expected = state[:4], (theirs.mean, theirs.sigma, theirs.ps, theirs.m)
    for array, value in zip(ours, expected, strict=True):
        assert array.dtype == np.float64
        np.testing.assert_allclose(array, value, rtol=1e-8, atol=1e-11)


def assert_same_distribution(strategy, state, theirs, samples):
    """pyribs has just drawn the `samples`."""
    distribution = strategy.distribution(state)
    if isinstance(strategy, LMMA):
        strategy.sample(distribution, rows := theirs._solution_z.astype(np.float32))
        np.testing.assert_allclose(rows, samples, atol=2e-6 * np.abs(samples).max())
        return
    np.testing.assert_allclose(distribution["mean"], theirs.mean, rtol=1e-6)
    steps = np.eye(strategy.size, dtype=np.float32)
    strategy.sample({**distribution, "mean": np.float32(0)}, steps)
    axes = getattr(theirs.cov, "eigenbasis", np.eye(strategy.size))
    covariance = theirs.sigma**2 * axes * theirs.cov.eigenvalues @ axes.T
    np.testing.assert_allclose(steps.T @ steps, covariance, atol=1e-5 * covariance.max())


@pytest.mark.parametrize(
    ("kind", "size", "n_children", "sigma0"),
    [
        *[(kind, 40, 7, 2.0) for kind in KINDS],
        *[(kind, *case) for kind in list(KINDS)[:2] for case in [(4, 12, 0.01), (1, 2, 1.0)]],
        ("lm_ma_es", 75, 30, 0.01),
    ],
)
def test_every_update_and_distribution_agrees_with_pyribs(kind, size, n_children, sigma0):
    """A small sigma far from the optimum grows fast, and so pauses the covariance's path."""
    strategy = KINDS[kind][0](size, n_children, sigma0)
    theirs = KINDS[kind][1](sigma0, size, n_children, seed=0)
    theirs.reset(np.ones(size))
    state = strategy.start(np.ones(size))
    for generation in range(40):
        samples = theirs.ask()
        assert_same_distribution(strategy, state, theirs, samples)
        costs = np.square(np.cumsum(samples, axis=1)).sum(axis=1)
        ranking = np.argsort(costs)
        best = ranking[: [n_children // 2, 1, n_children // 2, 0, n_children][generation % 5]]
        theirs.tell(ranking, -costs, len(best))
        normals = getattr(theirs, "_solution_z", samples)[best]
        state = strategy.update(state, Parents(samples[best], normals.copy))
        assert_same_state(state, theirs)
        assert not strategy.has_converged(state)
    if n_children == 30:  # The samples agreed, though most vectors were left out.
        assert 5 < len(strategy.distribution(state)["vectors"]) < 16


def generation_of(emitter, state, archive, store, number):
    """Return the children and the feedback of a generation on a bowl. `store` keeps them all."""
    batch, table = emitter.ask(state, archive, Streams(1, number)), OperatorTable(emitter.operators)
    seeds = randomness.keys(1, "children", number, n := emitter.n_children)
    x = table.build(table.recipes(batch.groups, seeds), store, batch.context)
    store[slots := number * n + np.arange(n, dtype=np.int32)] = x
    entries = Entries(10 - np.square(x.astype(float) - 0.5).sum(axis=1), x[:, :2], slots)
    archive, added = archive.add(entries)
    known = {"seeds": seeds, "entries": entries, "added": added, "archive": archive}
    return x, feedback_of(**known, rows=slice(0, n), fetch=x.__getitem__, store=store)


def feedback_of(**fields):
    return Feedback(*[None] * len(Feedback._fields))._replace(**fields)


def mean_of(state):
    return getattr(state, "search", state).mean


@pytest.mark.parametrize(
    ("kind", "rules", "anneals"),
    [
        ("cma_es", Rules("2imp", "filter", "no_improvement"), False),
        ("cma_es", Rules("2imp", "mu", "basic"), False),
        *[(kind, Rules("imp", "mu", "basic"), True) for kind in KINDS],
        ("cma_es", Rules("obj", "filter", "basic"), False),
        ("sep_cma_es", Rules("2obj", "mu", "basic", 7), True),
        ("sep_cma_es", Rules("rd", "mu", "no_improvement"), False),
        ("lm_ma_es", Rules("2rd", "filter", "no_improvement"), False),
    ],
)
def test_the_emitter_ranks_selects_and_restarts_as_pyribs_does(kind, rules, anneals):
    """pyribs gets our children and our random choices, and has an archive of its own."""
    size, sizes, generations = 14, [7, 6], 30
    annealing = {"learning_rate": 0.1, "threshold_min": 0.0} if anneals else {}
    grid = GridArchive(solution_dim=size, dims=(4, 4), ranges=[(-2, 2), (-3, 3)], **annealing)
    archive = (ThresholdArchive if anneals else CellArchive).empty(CELLS, np.float64, **annealing)
    options = {"x0": np.zeros(size), "sigma0": 0.3, "es": kind, "ranker": rules.ranker}
    options |= {"selection_rule": rules.selection_rule}
    options |= {"restart_rule": rules.restart_period or rules.restart_rule}
    peers = [EvolutionStrategyEmitter(grid, batch_size=each, **options) for each in sizes]
    strategies = [KINDS[kind][0](size, each, 0.3) for each in sizes]
    emitter = StrategyEmitter(strategies, rules, WIDTHS, start=np.zeros(size))
    state, store = emitter.init(None, Streams(1)), np.zeros((13 * generations, size), np.float32)
    for number in range(generations):
        x, feedback = generation_of(emitter, state, archive, store, number)
        before, archive = state, feedback.archive
        state, _ = emitter.tell(state, feedback, Streams(1, number))
        scored = (x.astype(float), feedback.entries.fitness, x[:, :2].astype(float))
        added = grid.add(*scored)
        for n, (peer, rows) in enumerate(zip(peers, [slice(0, 7), slice(7, 13)], strict=True)):
            peer.ask()
            peer._opt._solutions, restarts = scored[0][rows], peer.restarts
            peer._opt._solution_z = emitter._normals(feedback.seeds[rows])
            peer._ranker.target_measure_dir = before.directions[n]
            peer.tell(*(field[rows] for field in scored), {k: v[rows] for k, v in added.items()})
            assert (state.directions[n] != before.directions[n]).all() == (peer.restarts > restarts)
            if peer.restarts > restarts:
                assert (grid.data("solution") == mean_of(state.states[n])).all(axis=1).any()
                peer._opt.reset(mean_of(state.states[n]))
            assert_same_state(state.states[n], peer._opt)
    has_restarts = rules.restart_rule == "no_improvement" or rules.restart_period is not None
    assert any(peer.restarts for peer in peers) == has_restarts


@pytest.mark.parametrize("kind", KINDS)
def test_children_are_as_if_made_one_by_one_and_from_their_seeds(kind):
    size, rules = 37, Rules()
    strategies = [KINDS[kind][0](size, each, 0.3) for each in (15, 14)]
    emitter = StrategyEmitter(strategies, rules, WIDTHS, unit=3.0, start=np.zeros(size))
    state, store = emitter.init(None, Streams(1)), np.zeros((29 * 8, size), np.float32)
    archive = CellArchive.empty(CELLS, np.float64)
    for number in range(8):
        children, feedback = generation_of(emitter, state, archive, store, number)
        before, (state, _) = state, emitter.tell(state, feedback, Streams(1, number))
    batch, table = emitter.ask(before, archive, Streams(1)), OperatorTable(emitter.operators)
    recipes = table.recipes(batch.groups, feedback.seeds)
    for chosen in (np.random.default_rng(0).permutation(29), *np.arange(29)[:, None]):
        assert table.build(recipes[chosen], store, batch.context).tobytes() == (
            children[chosen].tobytes()
        )
    normals = emitter._normals(feedback.seeds[15:])
    assert 0.9 < normals.std() < 1.1
    strategies[1].sample(strategies[1].distribution(before.states[1]), normals)
    np.testing.assert_array_equal(3 * normals, children[15:])


def test_a_stretch_has_the_same_bits_in_narrower_registers(monkeypatch):
    host, rng = Processor.host(), np.random.default_rng(0)
    if host.lanes != 16:
        pytest.skip("needs AVX-512")
    wide, vectors = rng.normal(size=(2, 3, 59)).astype(np.float32)
    stretch.stretch(narrow := wide.copy(), vectors[:0])
    np.testing.assert_array_equal(narrow, wide)
    stretch.stretch(wide, vectors)
    monkeypatch.setattr(Processor, "host", lambda: Processor(host.triple, "haswell", "+avx,+fma"))
    monkeypatch.setattr(stretch, "_routine", stretch._routine.__wrapped__)
    stretch.stretch(narrow, vectors)
    np.testing.assert_array_equal(narrow, wide)


@pytest.mark.parametrize("kind", KINDS)
def test_a_collapsed_or_overflowed_search_has_converged(kind):
    least = 1e-12 if kind == "lm_ma_es" else 1e-11
    for sigma, has_converged in [(1.1 * least, False), (0.9 * least, True), (np.inf, True)]:
        strategy = KINDS[kind][0](8, 4, sigma)
        assert strategy.has_converged(strategy.start(np.zeros(8))) == has_converged
    strategy, parents = KINDS[kind][0](8, 4, 1.0), np.full((2, 8), np.inf)
    with np.errstate(all="ignore"):
        state = strategy.update(strategy.start(np.zeros(8)), Parents(parents, np.ones((2, 8)).copy))
    assert strategy.has_converged(state)


def test_a_search_has_converged_once_its_condition_is_too_large():
    search = CMA(2, 4, 1.0).start(np.zeros(2)).search
    assert not search.has_converged(2e-14, 1)
    assert search.has_converged(0.9e-14, 1)
    strategy, none = CMA(2, 4, 1.0), Parents(np.zeros((0, 2)), None)
    for covariance, has_converged in [([[1, 0.9], [0.9, 1]], False), ([[1.0, 1], [1, 1]], True)]:
        state = strategy.start(np.zeros(2))._replace(covariance=np.array(covariance))
        for _ in range(3):  # Until it is decomposed.
            state = strategy.update(state, none)
        assert strategy.has_converged(state) == has_converged


@pytest.mark.parametrize("ranker", ["imp", "2imp", "obj", "rd"])
@pytest.mark.parametrize(
    ("values", "parents"),
    [
        ([np.nan, -3, 5, -3, -4], [2, 1]),
        ([1e-20, 3e-20, 2e-20, 0], [1, 2]),
        ([1e9, 1e9 + 1e-6], [1]),
        ([7, 7, 7, 7 + 1e-13], None),
        ([np.inf] * 4, None),
    ],
)
def test_failures_come_last_and_children_that_are_alike_cause_a_restart(ranker, values, parents):
    values, blank = np.array(values), np.zeros(len(values), np.int8)
    children = Entries(values, values[:, None], blank)
    added = AddInfo(blank, np.where(children.finite, values, -np.inf), blank)
    (selected,) = Rules(ranker).select(children, added, np.array([len(values)]), np.ones((1, 1)))
    assert (selected if selected is None else selected.tolist()) == parents


def test_each_strategy_learns_from_its_own_children_or_restarts_at_an_elite():
    strategies = [CMA(1, 2, 1.0), CMA(1, 2, 1.0), CMA(1, 3, 1e-12)]
    emitter = StrategyEmitter(strategies, Rules(), WIDTHS, unit=2.0)
    elite = Entries(np.ones(1), np.zeros((1, 2), np.float32), np.array([1], np.int32))
    leads = np.array([9.0, 1, 2, 3, 3, 1, 2, 3])  # The first is another emitter's child.
    feedback = feedback_of(
        seeds=np.zeros((8, 2), np.uint32),
        entries=Entries(leads, np.zeros((8, 2)), leads),
        added=AddInfo(np.ones(8, np.int8), leads, leads),
        rows=slice(1, 8),
        archive=CellArchive.empty(CELLS, np.float64).add(elite)[0],
        fetch=lambda children: children[:, None].astype(np.float32),
        store=np.array([[0.0], [50.0]], np.float32),
    )

    def told(feedback):
        state, _ = emitter.tell(emitter.init(np.zeros(1), Streams(1)), feedback, Streams(1))
        return [(2 * each.search.mean[0], each.search.age) for each in state.states]

    # The second has no direction, and the third has too small a sigma.
    assert told(feedback) == [(2, 1), (50, 0), (50, 0)]
    assert told(feedback._replace(rows=slice(0, 0))) == [(50, 0)] * 3  # A random generation.


def test_restarts_are_at_the_starting_point_until_a_child_has_passed():
    emitter = StrategyEmitter([SepCMA(2, 4, 0.1)], Rules(restart_period=1), WIDTHS, 1.0, np.ones(2))
    state, store = emitter.init(None, Streams(1)), np.zeros((12, 2), np.float32)
    for number, (minimum, is_at_the_start) in enumerate([(99, True), (0, False), (99, False)]):
        archive = ThresholdArchive.empty(CELLS, np.float64, 0.1, minimum)
        _, feedback = generation_of(emitter, state, archive, store, number)
        state, _ = emitter.tell(state, feedback, Streams(1, number))
        state = emitter.restore(emitter.save(state))
        assert (mean_of(state.states[0]) == 1).all() == is_at_the_start
