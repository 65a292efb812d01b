"""`emitter=CMA-ME`, `CMA-MAE` and its variants, as a user runs them."""

import numpy as np
import pytest

from refqd_mpi.algorithms.map_elites.generation import Generation
from refqd_mpi.archives.cell_table import EMPTY
from refqd_mpi.archives.cells import Cells
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.randomness import Streams
from refqd_mpi.emitters.cma_rules import Rules
from tests.support.jobs import arrays, column, configure, newest_checkpoint, replace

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
FAR = """
import refqd_mpi

far = refqd_mpi.FunctionTask(
    function=lambda x: (100 - ((x.astype(float) - 1001) ** 2).sum(), x[:2] - 1000),
    size=30,
    bounds=None,
    start=1000.0,
    start_sigma=0.25,
    descriptor_bounds=[(-2, 2)] * 2,
)
"""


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


@pytest.mark.parametrize("preset", ["CMA-ME", "CMA-MAE", "sep-CMA-MAE", "LM-MA-MAE"])
def test_from_a_starting_point_each_climbs_an_unbounded_function(train, write, preset):
    write("far", FAR)
    train("task=far:far", *replace(SMALL, f"emitter={preset}", "generations=80"), "out=run")
    best = column("run", "max_fitness")
    assert 65 < best[0] < 80 and best[-1] > 90  # The start has 70, and the summit 100.


def built(catalog, *words):
    config, _ = configure(catalog, *words)
    spec = config.task.spec
    policy = config.network.policy(spec.observation_shape, spec.action_size)
    emitter = config.emitter.build(spec, policy)
    archive = config.emitter.archive(spec, Cells(np.zeros((1, 2))), np.float32)
    state = emitter.init(np.zeros(policy.head.n_weights), Streams(1))
    return emitter, state, archive, emitter.ask(state, archive, Streams(1))


def test_the_settings_reach_the_strategies_and_the_archive(catalog, write):
    write("far", FAR)
    given = ("emitter.sigma0=0.3", "emitter.threshold_min=-7", "emitter.archive_learning_rate=1")
    for preset, words, sizes, sigma, minimum, rate in [
        ("CMA-MAE", ("task=sphere",), [36] * 15, 0.05, -2500, 0.01),
        ("CMA-MAE", ("task=toy", "network.mlp_hidden_layer_sizes=[4]"), [36] * 15, 0.02, -10, 0.01),
        ("CMA-MAE", ("task=arm", "emitter.env_batch_size=101", *given), [51, 50], 0.3, -7, 1),
        ("CMA-MAE", ("task=far:far",), [36] * 15, 0.25, 0, 0.01),
        ("sep-CMA-MAE", ("task=toy",), [40] * 5, 0.02, -10, 0.001),
    ]:
        emitter, state, archive, batch = built(catalog, f"emitter={preset}", *words)
        assert np.bincount(batch.groups[0].rows).tolist() == sizes
        assert (state.states[0].search.sigma, archive.threshold_min) == (sigma, minimum)
        assert (archive.learning_rate, emitter._rules) == (rate, Rules("imp", "mu", "basic"))
        assert emitter.needs_parents == ("task=far:far" not in words)


def test_the_rules_and_the_vectors_can_be_set(catalog):
    emitter, *_ = built(catalog, "emitter=CMA-ME", "task=arm")
    assert emitter._rules == Rules("2imp", "filter", "no_improvement")
    words = ("emitter.ranker=2rd", "emitter.selection_rule=mu", "emitter.restart_rule=basic")
    emitter, *_ = built(catalog, "emitter=CMA-ME", "task=arm", *words, "emitter.restart_period=9")
    assert emitter._rules == Rules("2rd", "mu", "basic", 9)
    for words, n_vectors in [((), 40), (("emitter.n_vectors=3",), 3)]:
        _, state, *_ = built(catalog, "emitter=LM-MA-MAE", "task=arm", *words)
        assert [each.vectors.shape for each in state.states] == [(n_vectors, 100)] * 5


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("task=walker2d_uni", "at most 5,000 values.*sep-CMA-MAE or emitter=LM-MA-MAE"),
        ("task.size=5001 emitter=CMA-ME", "emitter=CMA-ME adapts.*these have 5,001"),
        ("task.size=79 emitter=LM-MA-MAE", "which is 40, and these have 79; use emitter=CMA-MAE"),
        ("emitter.env_batch_size=1", "at least 2 children"),
        ("emitter.n_emitters=271", "emitter.n_emitters is 271"),
        ("emitter.archive_learning_rate=2", "archive_learning_rate should be less"),
        ("emitter.sigma0=0", "emitter.sigma0 should be greater"),
        ("emitter.ranker=best", "emitter.ranker should be 'imp', '2imp'"),
    ],
)
def test_what_cannot_work_is_refused(catalog, words, message):
    with pytest.raises(Refusal, match=message):
        configure(catalog, *replace(["emitter=CMA-MAE", "task=arm"], *words.split()))
