"""`emitter.samples` and Extract-ME, against values on paper and a plain list of episodes."""

from collections import defaultdict

import numpy as np
import pytest

from refqd_mpi.archives.base import Entries
from refqd_mpi.archives.cell_archive import CellArchive
from refqd_mpi.archives.cells import Cells
from refqd_mpi.archives.extract_archive import ExtractArchive
from refqd_mpi.cli import train
from refqd_mpi.common.randomness import Streams
from tests.support import noisy
from tests.support.jobs import TWO_NODES, assert_same_run, column, configure, run_job

NOISY = ["task=tests.support.noisy:task", "framework.grid_shape=[4]", "emitter.env_batch_size=6"]


def archive_of(centroids, depth, n_extracted, samples=1):
    deep = CellArchive.empty(Cells(np.float32(centroids)[:, None]), np.dtype(np.float32), depth)
    return ExtractArchive.empty(deep, 100, n_extracted, samples)


def entries(fitness, descriptors, slots):
    return Entries(np.float32(fitness), np.float32(descriptors)[:, None], np.int32(slots))


def test_three_episodes_that_average_10_and_then_a_2_give_8_in_the_cell_of_the_mean():
    archive = archive_of([0, 1], 2, 1, samples=3).add(entries([10], [0.4], [7]))[0]
    archive, slots = archive.extract(False, Streams(0))
    archive = archive.add(entries([2], [1.2], slots))[0]
    assert archive.deep.table.slots.tolist() == [[-1, -1], [7, -1]]
    assert archive.elites.fitness.tolist() == [8]
    assert archive.elites.descriptors[0, 0] == pytest.approx(0.6)
    assert archive.result()["sample_counts"].tolist() == [0, 4]


def test_the_odds_of_extraction_fall_by_e_at_each_depth():
    archive = archive_of([0], 3, 1).add(entries([3, 2, 1], [0, 0, 0], [0, 1, 2]))[0]
    drawn = [archive.extract(False, Streams(0, number))[1][0] for number in range(3000)]
    odds = np.exp(-np.arange(3))
    assert np.bincount(drawn) / 3000 == pytest.approx(odds / odds.sum(), abs=0.025)


def test_each_cell_keeps_the_best_means_of_a_plain_list_of_episodes():
    rng, archive, episodes = np.random.default_rng(0), archive_of([0, 1, 2], 3, 4), {}
    for number in range(40):
        free = np.setdiff1d(np.arange(100), archive.slots)[:3]
        archive, extracted = archive.extract(False, Streams(1, number))
        assert len(extracted) == min(4, len(episodes))
        for slots in (free, extracted):
            played = np.float32(rng.uniform(0, 2, (len(slots), 2)))
            archive = archive.add(entries(*played.T, slots))[0]
            for slot, episode in zip(slots.tolist(), played, strict=True):
                episodes.setdefault(slot, []).append(episode)
        means, cells = {s: np.mean(e, axis=0) for s, e in episodes.items()}, defaultdict(list)
        for slot in sorted(means, key=lambda slot: -means[slot][0]):
            cells[round(means[slot][1])].append(slot)
        for cell, (slots, fitness) in enumerate(zip(*archive.deep.table[::-2], strict=True)):
            best = cells[cell][:3]
            assert slots[slots >= 0].tolist() == best
            assert fitness[: len(best)] == pytest.approx([means[slot][0] for slot in best])
        episodes = {slot: episodes[slot] for slot in archive.slots.tolist()}


def test_of_1024_episodes_256_are_replays_and_all_are_charged(catalog):
    config = configure(catalog, "emitter=Extract-ME")[0]
    assert (config.emitter.env_batch_size, config.emitter.extraction_cost) == (384, 256)
    assert config.task.random_starts
    algorithm = config.framework.algorithm(config)
    assert algorithm.schedule.counts(3)["n_evals"] == 3 * 1024
    assert algorithm.workload.n_extra == 1024 - 384


@pytest.mark.parametrize(
    ("method", "charged"),
    [
        (["emitter=ME", "emitter.samples=5"], 30),
        (["emitter=Extract-ME", "emitter.n_extracted=3"], 15),
    ],
)
def test_stored_scores_are_the_means_of_the_calls_that_were_charged(
    world, catalog, tmp_path, monkeypatch, method, charged
):
    monkeypatch.setattr(noisy, "CALLS", calls := [])
    assert train.run(world, [*NOISY, *method, "generations=9", f"out={tmp_path}"], catalog) == 0
    assert column(tmp_path, "n_evals").tolist() == [charged * number for number in range(10)]
    assert column(tmp_path, "live_steps")[1:].tolist() == [charged] * 9
    saved = np.load(tmp_path / "archive.npz")
    of_generation_0 = {genotype for genotype, *_ in calls[: -9 * charged]}  # Measured once more.
    checked = 0
    for cell in np.flatnonzero(np.isfinite(saved["fitnesses"])):
        if (genotype := saved["genotypes"][cell].tobytes()) not in of_generation_0:
            own = [scores for other, *scores in calls if other == genotype]
            counts = saved["sample_counts"][cell] if "sample_counts" in saved else 5
            assert len({fitness for fitness, _ in own}) == len(own) == counts
            stored = (saved["fitnesses"][cell], *saved["descriptors"][cell])
            assert stored == pytest.approx(np.mean(own, axis=0), rel=1e-5)
            checked += 1
    assert checked


def test_one_failed_episode_fails_the_mean():
    first, second = (
        entries([1, -np.inf, 1], [0] * 3, range(3)),
        entries([3, 1, -np.inf], [0] * 3, range(3)),
    )
    assert first.pooled(second, np.full(3, 0.5)).fitness.tolist() == [2, -np.inf, -np.inf]


def test_samples_from_one_start_get_a_note(catalog):
    for starts, is_noted in (("false", True), ("true", False)):
        words = ("emitter=ME", "emitter.samples=2", f"task.random_starts={starts}")
        config = configure(catalog, *words)[0]
        assert bool(config.emitter.samples_note(config.task)) == is_noted


@pytest.mark.parametrize("method", [["emitter=ME", "emitter.samples=2"], ["emitter=Extract-ME"]])
def test_a_function_without_noise_gets_a_note_that_advises_no_random_starts(catalog, method):
    config = configure(catalog, "task=sphere_proj", *method)[0]
    assert config.emitter.samples_note(config.task).endswith("without noise, so they only repeat")
    config = configure(catalog, *NOISY, *method)[0]
    assert config.emitter.samples_note(config.task) is None


@pytest.mark.slow
def test_a_noisy_run_resumes_on_two_nodes_with_the_same_bits(world, catalog, tmp_path):
    words = [*NOISY, "emitter=Extract-ME", "emitter.samples=3"]
    for name, generations in (("whole", 8), ("parts", 3)):
        length = [f"generations={generations}", f"out={tmp_path / name}"]
        assert train.run(world, [*words, *length], catalog) == 0
    rest = ("generations=8", f"out={tmp_path / 'parts'}")
    run_job(*words, *rest, ranks=3, env=TWO_NODES, forked=True)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
