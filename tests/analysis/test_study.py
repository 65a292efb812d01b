"""`reeval`."""

import itertools
import shutil

import jax
import numpy as np
import pytest

from refqd_mpi.analysis.study import Study, Trials
from refqd_mpi.cli import reeval
from refqd_mpi.common import randomness
from refqd_mpi.common.errors import Refusal
from refqd_mpi.evaluator.rollout import Evaluations
from refqd_mpi.run.lock import WriterLock
from tests.support.jobs import TWO_NODES, arrays, column, replace, run_job, small, snapshot
from tests.support.tables import report_rows
from tests.support.toy import Toy

RESULTS = ("names", "fitnesses", "distances", "descriptor_sums", "failures")


@pytest.fixture(scope="module")
def trained(tmp_path_factory, world, catalog):
    from refqd_mpi.cli.train import run

    folder = tmp_path_factory.mktemp("trained")
    for name, words in {
        "me/10": replace(small("ME"), "seed=10", "framework.n_centroids=20"),
        # Half of the starts lie above the line, so an elite fails from some of them.
        "me/2": [*small("ME"), "seed=2", "task.poison=reward", "task.poisoned_above=0"],
        "dcrl": small("DCRL-ME"),
    }.items():
        run(world, [*words, "generations=3", f"out={folder / name}"], catalog)
    return folder


@pytest.fixture
def runs(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "runs")


def assert_same_study(one, other):
    for name in RESULTS:
        np.testing.assert_array_equal(arrays(one)[name], arrays(other)[name], strict=True)


def test_the_summaries_on_paper():
    centroids, blank = np.float32([[0], [5], [10]]), np.full((3, 3), np.nan)
    stored, sums, failures = np.float32([9, -np.inf, 8]), np.zeros((3, 1)), np.zeros(3, int)
    trials = Trials("", "", "", 100, stored, centroids, blank, blank.copy(), sums, failures)
    fitness, descriptors = np.array([1, 6, 5, 2, -np.inf, -np.inf]), np.c_[[0, 8, 2, 6, 0, 0]]
    for part in (slice(3), slice(3, 6)):
        trials.record(Evaluations(fitness[part], descriptors[part], np.ones(3), []))
    np.testing.assert_array_equal(trials.fitnesses[:2], [[1, np.nan, 6], [5, np.nan, 2]])
    np.testing.assert_array_equal(trials.distances[:2], [[0, np.nan, 2], [2, np.nan, 4]])
    assert (trials.failures.tolist(), trials.remaining) == ([1, 0, 1], 0)
    assert list(trials.expected().values()) == [7, 207, 2, 4]
    assert (trials.raw()["qd_score"], trials.corrected()["qd_score"]) == (217, 207)
    trials.descriptor_sums[0] = 2 * 6  # Both now land in the middle cell.
    assert trials.corrected()["qd_score"] == 104


def plain_episode(task, weights, sizes, key, aim=()):
    (state, observation), total = task.reset(jax.random.wrap_key_data(key)), 0.0
    for _ in range(12):
        x, rest = np.append(observation, aim), weights
        for n, (inputs, outputs) in enumerate(itertools.pairwise(sizes), start=2):
            kernel, bias, rest = np.split(rest, [inputs * outputs, (inputs + 1) * outputs])
            x = x @ kernel.reshape(inputs, outputs) + bias
            x = np.tanh(x) if n == len(sizes) else np.maximum(x, 0)
        state, observation, reward, done, descriptor, _ = task.step(state, np.float32(x))
        total += float(reward)
        if done:
            break
    return total, descriptor


@pytest.mark.parametrize("mode", ["archive", "actor"])
def test_episodes_equal_a_plain_loop_and_empty_cells_are_nan(command, runs, mode):
    assert command("reeval", runs / "dcrl", "episodes=3", f"mode={mode}") == 0
    study, saved = arrays(runs / f"dcrl/study-{mode}-3.npz"), arrays(runs / "dcrl/archive.npz")
    filled = np.isfinite(saved["fitnesses"])
    assert study["fitnesses"].shape == study["distances"].shape == (1, 3, 30) and not filled.all()
    assert (np.isnan(study["fitnesses"]) == ~filled).all()
    assert (np.isnan(study["distances"]) == ~filled).all()
    assert Study.read(runs / f"dcrl/study-{mode}-3.npz").trials[0].played == 3 * filled.sum()
    for repetition, cell in enumerate(np.flatnonzero(filled)[[0, -1, 2]]):
        key, centroid = randomness.keys(1, "study", repetition, 30)[cell], saved["centroids"][cell]
        policy = (saved["genotypes"][cell], saved["head_sizes"], key)
        if mode == "actor":
            policy = (saved["actor"], saved["actor_sizes"], key, centroid / [0.5, 1])
        fitness, descriptor = plain_episode(Toy(name="", clips=True), *policy)
        assert study["fitnesses"][0, repetition, cell] == pytest.approx(fitness, abs=1e-4)
        distance = np.linalg.norm(descriptor - centroid)
        assert study["distances"][0, repetition, cell] == pytest.approx(distance, abs=1e-4)


def test_report_gives_the_actors_scores_apart_from_the_archives(command, runs, capsys):
    marks = {"archive": "", "actor": " (actor)"}
    for episodes, mode in enumerate(marks, start=1):
        command("reeval", runs / "dcrl", f"episodes={episodes}", f"mode={mode}")
        assert f"expected distance{marks[mode]}  " in capsys.readouterr().out
    (row,), _ = report_rows(command, capsys, runs / "dcrl")
    for episodes, (mode, mark) in enumerate(marks.items(), start=1):
        distances = arrays(runs / f"dcrl/study-{mode}-{episodes}.npz")["distances"]
        assert float(row[f"expected distance{mark} median"]) == pytest.approx(np.nanmean(distances))
        assert row[f"episodes{mark}"] == str(episodes)


def test_from_the_scored_starts_it_returns_the_stored_fitnesses(command, runs, capsys):
    command("reeval", runs, "episodes=2", "starts=scored")
    study = arrays(runs / "study-archive-2-scored.npz")
    assert study["names"].tolist() == ["dcrl", "me/2", "me/10"]
    for name, fitnesses in zip(study["names"], study["fitnesses"], strict=True):
        stored = arrays(runs / name / "archive.npz")["fitnesses"]
        padded = np.append(np.where(np.isfinite(stored), stored, np.nan), [np.nan] * 10)[:30]
        np.testing.assert_array_equal(fitnesses, [padded] * 2)
    for trials in Study.read(runs / "study-archive-2-scored.npz").trials:
        assert trials.corrected() == trials.raw()
        assert trials.raw()["qd_score"] == pytest.approx(column(runs / trials.name, "qd_score")[-1])
    assert "expected QD score" in capsys.readouterr().out


def test_failures_are_counted_apart_from_empty_cells(command, runs):
    command("reeval", runs / "me/2", "episodes=50")
    study = arrays(runs / "me/2/study-archive-50.npz")
    filled = np.isfinite(study["stored_fitnesses"][0])
    assert 0 < study["failures"].sum() < 50 * filled.sum()
    np.testing.assert_array_equal(
        study["failures"][0], np.isnan(study["fitnesses"][0]).sum(0) * filled
    )


def test_it_goes_on_where_it_stopped_whatever_the_chunks(command, runs, monkeypatch):
    command("reeval", runs, "episodes=7", f"out={runs / 'unbroken.npz'}")
    monkeypatch.setattr(reeval, "_CHUNKS_PER_THREAD", 7)
    words, stops = [runs, "episodes=7", "max_time=0.001"], 0
    while command("reeval", *words, f"chunk_size={3 + stops % 2}") == 75:
        assert not (runs / "study-archive-7.npz").exists()
        stops += 1
    assert 3 < stops < 20 and not list(runs.glob("*.unfinished"))
    assert_same_study(runs / "unbroken.npz", runs / "study-archive-7.npz")


def test_only_a_run_that_has_changed_is_studied_again(command, train, runs, capsys):
    def seconds():
        command("reeval", runs, "episodes=2")
        return [trials.seconds for trials in Study.read(runs / "study-archive-2.npz").trials]

    before = seconds()
    train(f"config={runs / 'me/2/cfg.yaml'}", "generations=4")
    assert np.equal(seconds(), before).tolist() == [True, False, True]
    assert "me/2 has changed" in capsys.readouterr().err


@pytest.mark.slow
def test_the_same_bits_on_three_ranks(command, runs):
    for words in ([runs, "episodes=9"], [runs / "dcrl", "episodes=9", "mode=actor"]):
        command("reeval", *words, f"out={runs / 'alone.npz'}")
        run_job("reeval", *words, f"out={runs / 'three.npz'}", ranks=3, env=TWO_NODES, forked=True)
        assert_same_study(runs / "alone.npz", runs / "three.npz")
        for name in ("alone.npz", "three.npz"):
            (runs / name).unlink()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "name a run's folder"),
        ("nowhere", "nowhere is not a folder"),
        ("dcrl/checkpoints", "no folder has a cfg.yaml"),
        (". mode=actor", "me/2/archive.npz has no actor"),
        (". episodes=0", "episodes should be greater than or equal to 1"),
        (". episodes=2e9", "lower episodes"),
        (". episode=3", "Did you mean episodes?"),
        (". episodes=3 out=study-archive-2.npz", "holds a study with mode=archive"),
        ("dcrl episodes=2 out=study-archive-2.npz", "also holds me/2, which would be lost"),
        (". out=dcrl/archive.npz", "dcrl/archive.npz is damaged or is no study"),
        (". out=busy.npz", "busy.npz is in use"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(command, runs, monkeypatch, line, message):
    monkeypatch.chdir(runs)
    if "study-" in line:
        command("reeval", ".", "episodes=2")
    lock = WriterLock(runs / ".busy.npz.lock")
    assert lock.acquire()
    before = snapshot(runs)
    with pytest.raises(Refusal) as refusal:
        command("reeval", *line.split())
    lock.release()
    assert message in str(refusal.value) and snapshot(runs) == before
