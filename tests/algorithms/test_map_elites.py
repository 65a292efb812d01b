"""Whole runs in this process, on the toy task."""

import numpy as np
import pytest

from refqd_mpi.rollout.engines import SimdEngine, cached_kernels
from refqd_mpi.rollout.factory import RolloutFactory
from tests.support.jobs import (
    ROOT,
    arrays,
    assert_same_run,
    column,
    configure,
    newest_checkpoint,
    replace,
    rows,
    small,
)

pytestmark = [pytest.mark.hasty, pytest.mark.usefixtures("one_core")]

EMITTERS = ["ME", "PGA-ME", "Ref-PGA-ME"]


@pytest.fixture
def run(train, tmp_path):
    def run(emitter, *changes):
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        assert train(*replace(small(emitter), "generations=6", f"out={out}", *changes)) == 0
        return out

    return run


def test_the_budget_of_ref_pga_me(catalog):
    algorithm = configure(catalog)[1]
    assert [algorithm.schedule.counts(g)["n_evals"] for g in (0, 49, 50, 51)] == [
        0,
        4900,
        6000,
        6100,
    ]
    assert algorithm.generations == 5000
    assert algorithm.schedule.counts(5000) == {
        "n_loops": 500,
        "n_iters": 5000,
        "n_evals": 600_000,
        "n_steps": 150_000_000,
    }
    assert algorithm.budget_note() is None


@pytest.mark.parametrize(
    ("settings", "generations", "evaluations"),
    [
        ("emitter.refresh_depth=-1", 3350, 603_000),
        ("emitter.refresh_depth=9", 3350, 603_000),
        ("emitter=PGA-ME emitter.refresh_depth=2", 5000, 600_000),
    ],
)
def test_a_deeper_refresh_costs_more(catalog, settings, generations, evaluations):
    config, algorithm = configure(catalog, *settings.split())
    assert algorithm.generations == generations
    assert algorithm.schedule.counts(generations)["n_evals"] == evaluations
    exact = evaluations * config.task.episode_len == 150_000_000
    assert (algorithm.budget_note() is None) == exact


def test_the_budget_ends_a_run_that_has_no_generations(run, capsys):
    out = run("ME", "generations=null", f"task.total_steps={4 * 23 * 12}")
    assert column(out, "n_iters").tolist() == list(range(7))
    assert "not a whole number of periods" in capsys.readouterr().err


@pytest.mark.parametrize("emitter", EMITTERS)
def test_it_improves_and_the_saved_policies_earn_their_scores(run, catalog, emitter):
    # With the whole archive refreshed at the end, every score is of the saved trunk.
    out = run(emitter, "emitter.refresh_depth=-1", "emitter.iso_sigma=0.2", "generations=12")
    assert column(out, "qd_score")[-1] > 1.1 * column(out, "qd_score")[0]
    saved = arrays(out / "archive.npz")
    filled = np.isfinite(saved["fitnesses"])
    assert not saved["genotypes"][~filled].any()
    score = (saved["fitnesses"][filled] + saved["qd_offset"]).sum()
    assert column(out, "qd_score")[-1] == pytest.approx(score)

    workload = configure(catalog, *small(emitter))[1].workload
    engine = SimdEngine(cached_kernels(workload.task))
    again = (
        RolloutFactory(workload.task, engine, 30)
        .rollout(workload.policy, False)
        .play(saved["genotypes"], saved, start_keys=saved["start_keys"])
    )
    np.testing.assert_allclose(again.fitness[filled], saved["fitnesses"][filled], atol=1e-4)
    distances = np.linalg.norm(again.descriptors[:, None] - saved["centroids"], axis=2)
    np.testing.assert_array_equal(distances.argmin(axis=1)[filled], np.flatnonzero(filled))


@pytest.mark.parametrize(
    "settings", ["ME", "PGA-ME", "Ref-PGA-ME emitter.representation_learning_rate=0"]
)
def test_without_a_moving_trunk_a_measurement_repeats_the_score(run, settings):
    out = run(*settings.split())
    measured = column(out, "reeval_qd_score")
    assert np.flatnonzero(~np.isnan(measured)).tolist() == [0, 3, 6]
    np.testing.assert_allclose(measured[::3], column(out, "qd_score")[::3], rtol=1e-6)


def test_a_measurement_uses_the_trunk_of_the_last_evaluation(run):
    def gaps(*changes):
        out = run("Ref-PGA-ME", "emitter.representation_learning_rate=0.02", *changes)
        return np.abs(column(out, "reeval_qd_score") - column(out, "qd_score"))[::3]

    assert gaps("emitter.refresh_depth=-1").max() < 1e-3
    assert gaps("emitter.refresh_depth=0")[1:].min() > 0.1
    newest = "emitter.save_emitted_representation_params=false"
    assert gaps("emitter.refresh_depth=-1", newest).min() > 0.1


def test_measuring_more_often_does_not_change_training(run):
    often, seldom = (
        run("Ref-PGA-ME", "emitter.refresh_depth=0", f"emitter.reeval_factor={n}") for n in (1, 5)
    )
    np.testing.assert_equal(arrays(often / "archive.npz"), arrays(seldom / "archive.npz"))


def test_overlap_lags_one_generation_and_needs_a_learner_to_matter(run):
    def trunk(*changes):
        return arrays(run("Ref-PGA-ME", *changes) / "archive.npz")["trunk"]

    untrained, once = trunk("generations=0"), trunk("generations=1")
    assert not np.array_equal(untrained, once)
    np.testing.assert_array_equal(trunk("generations=1", "overlap=true"), untrained)
    np.testing.assert_array_equal(trunk("generations=2", "overlap=true"), once)
    assert_same_run(run("ME"), run("ME", "overlap=true"))


def test_seeds_give_different_runs(run):
    one, other = (arrays(run("ME", f"seed={seed}") / "archive.npz") for seed in (1, 2))
    for name in ("centroids", "start_keys", "genotypes"):
        assert not np.array_equal(one[name], other[name])


def test_the_buffer_holds_the_childrens_live_steps_as_whole_episodes(run):
    out = run("PGA-ME", "emitter.replay_buffer_size=10000")
    steps = arrays(newest_checkpoint(out))["state/buffer/rows"]
    assert len(steps) == column(out, "live_steps").sum() < 7 * 23 * 12
    assert steps["done"].sum() == 7 * 23
    time = 4 * steps["observation"][:, 2]
    np.testing.assert_array_equal(time[1:], np.where(steps["done"], 0, time + 1)[:-1])
    assert (time[steps["truncated"]] == 11).all()


@pytest.mark.parametrize("poison", ["reward", "observation", "descriptor"])
def test_what_is_not_finite_is_counted_and_reaches_neither_archive_nor_buffer(run, poison):
    out = run("PGA-ME", f"task.poison={poison}", "emitter.replay_buffer_size=10000")
    failed, state = column(out, "nonfinite").sum(), arrays(newest_checkpoint(out))
    steps, filled = state["state/buffer/rows"], state["state/archive/slots"] >= 0
    assert 0 < failed == 7 * 23 - steps["done"].sum()
    assert all(np.isfinite(steps[name]).all() for name in ("observation", "action", "reward"))
    assert filled.any() and np.isfinite(state["state/archive/fitness"][filled]).all()
    assert (state["state/archive/descriptors"][filled][:, 1] <= 0.2).all()


def test_a_run_in_which_every_child_fails_goes_on_and_says_so(run, capsys):
    out = run("Ref-PGA-ME", "task.poison=reward", "task.poisoned_above=-9", "generations=3")
    assert column(out, "nonfinite").tolist() == [23] * 4
    assert (rows(out)[-1]["qd_score"], rows(out)[-1]["max_fitness"]) == ("0", "")
    assert capsys.readouterr().err.count("not finite") == 1
    measured = arrays(out / "measured.npz")
    assert np.isneginf(measured["fitnesses"]).all() and not measured["genotypes"].any()


@pytest.mark.parametrize("engine", ["auto", "simd"])
def test_an_unsupported_primitive_falls_back_with_one_line(train, tmp_path, capsys, engine):
    words = [*small("ME"), "task.bessel=true", f"engine={engine}", f"out={tmp_path}"]
    assert train(*words, "generations=1") == 0
    output = capsys.readouterr()
    assert output.err == (
        "note: toy runs on engine=xla: simd does not support jax.numpy.i0 "
        f"({ROOT / 'tests/support/toy.py'}, line 50)\n"
    )
    assert " xla\n" in output.out
    assert train(*words, "generations=2") == 0
    assert len(rows(tmp_path)) == 3
