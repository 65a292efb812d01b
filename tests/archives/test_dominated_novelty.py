"""Dominated Novelty Search, against examples worked out on paper and against pyribs."""

import numpy as np
import pytest
from ribs.archives import DNSArchive

from refqd_mpi.archives import dominated_novelty
from refqd_mpi.archives.base import Entries, Status
from refqd_mpi.archives.dominated_novelty import DominatedNoveltyArchive


def empty(capacity, n_neighbors, size=1, dtype=np.float32):
    return DominatedNoveltyArchive.empty(capacity, n_neighbors, np.ones(size), dtype)


def entries(fitness, descriptors, first_slot=0, dtype=np.float32):
    descriptors = np.array(descriptors, np.float32).reshape(len(fitness), -1)
    slots = first_slot + np.arange(len(fitness), dtype=np.int32)
    return Entries(np.array(fitness, dtype), descriptors, slots)


def test_the_second_fittest_dies_beside_the_fittest():
    archive, added = empty(3, 2).add(entries([2, 4, 1, 3], [3, 0, 7, 1]))
    assert added.improvement.tolist() == [2.5, np.inf, 5, 1]
    assert added.status.tolist() == [Status.NEW] * 3 + [Status.NOT_ADDED]
    assert archive.elites.fitness.tolist() == [4, 2, 1]
    assert archive.slots.tolist() == [1, 0, 2]


def test_of_two_copies_of_the_best_the_older_survives():
    archive, _ = empty(2, 1).add(entries([5, 1], [0, 1]))
    archive, added = archive.add(entries([5, 2], [0, 9], first_slot=2))
    assert added.improvement.tolist() == [0, 9]
    assert archive.slots.tolist() == [0, 3]


def test_failures_are_left_out_although_there_is_room():
    archive, _ = empty(9, 3).add(entries([np.nan], [0]))
    archive, added = archive.add(entries([np.inf, 1, 2, -np.inf], [0, 1, np.nan, 3]))
    assert added.improvement.tolist() == [-np.inf, np.inf, -np.inf, -np.inf]
    assert archive.slots.tolist() == [1]


def test_float64_fitnesses_stay_apart():
    close = entries([1e9, 1e9 + 1e-3], [0, 1], dtype=np.float64)
    archive, _ = empty(1, 1, dtype=np.float64).add(close)
    assert archive.elites.fitness.tolist() == [1e9 + 1e-3]


@pytest.mark.parametrize(("capacity", "n_neighbors"), [(40, 3), (7, 1), (5, 100)])
@pytest.mark.parametrize("tree_from", [0, 1000])
def test_every_generation_agrees_with_pyribs(monkeypatch, tree_from, capacity, n_neighbors):
    monkeypatch.setattr(dominated_novelty, "_TREE_FROM", tree_from)
    monkeypatch.setattr(dominated_novelty, "_TREE_ROWS", 5)
    monkeypatch.setattr(dominated_novelty, "_BLOCK_SIZE", 400)
    rng, archive = np.random.default_rng(0), empty(capacity, n_neighbors, size=3)
    theirs = DNSArchive(solution_dim=1, measure_dim=3, capacity=capacity, k_neighbors=n_neighbors)
    for generation in range(12):
        batch = entries(rng.normal(size=17), rng.normal(size=(17, 3)), 17 * generation)
        archive, added = archive.add(batch)
        expected = theirs.add(batch.slots[:, None], batch.fitness, batch.descriptors)
        np.testing.assert_allclose(added.improvement, expected["dns"], rtol=1e-12)
        np.testing.assert_array_equal(added.status, expected["status"])
        assert sorted(archive.slots) == sorted(theirs.data("solution")[:, 0])
