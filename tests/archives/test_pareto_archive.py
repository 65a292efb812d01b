"""MOME's archive, against values on paper, plain Python, brute force and QDax."""

import itertools
import warnings

import jax
import numpy as np
import pytest

from refqd_mpi.archives import front_table, pareto
from refqd_mpi.archives.base import Entries, Status
from refqd_mpi.archives.cells import Cells
from refqd_mpi.archives.front_table import FrontRule, FrontTable
from refqd_mpi.archives.pareto_archive import ParetoArchive

LINE = Cells(np.arange(4, dtype=np.float32)[:, None])
FRONT = [(0, 4), (1, 3), (2, 2), (4, 0)]


def empty(length, crowding=True, n_objectives=2):
    rule = FrontRule((-1.0,) * n_objectives, length, crowding)
    return ParetoArchive(LINE, rule, FrontTable.empty(LINE, rule, np.float32))


def entries(fitness, homes=None, first=0):
    homes = np.zeros(len(fitness)) if homes is None else homes
    slots = first + np.arange(len(fitness), dtype=np.int32)
    return Entries(np.float32(fitness), np.float32(homes)[:, None], slots)


def batches(n_objectives, count=8, size=40):
    """Whole numbers near a rising plane: many trade off, and some tie or dominate."""
    rng = np.random.default_rng(n_objectives)
    for number in range(count):
        fitness = rng.integers(0, 17, (size, n_objectives))
        fitness[:, -1] = 14 - fitness[:, :-1].sum(axis=1) // (n_objectives - 1)
        fitness[:, -1] += rng.integers(0, 2 + number // 3, size)
        yield entries(fitness, rng.choice(4, size, p=[0.6, 0.3, 0.1, 0]), number * size)


def counted_volume(points, reference):
    """Count the unit cubes that some point with whole coordinates dominates."""
    corners = np.array(list(itertools.product(*(range(low + 1, 20) for low in reference))))
    return (np.asarray(points)[:, None] >= corners).all(axis=2).any(axis=0).sum()


def test_the_values_on_paper():
    archive = empty(4).add(entries(FRONT))[0]
    assert archive.table.hypervolumes.tolist() == [14, 0, 0, 0]
    odds = pareto.crowding_distances(np.float32([FRONT]), np.array([4]))[0]
    np.testing.assert_allclose(odds / odds[0] * 2, [2, 2, 3, 4])
    for order in itertools.permutations(FRONT):
        kept = empty(3).add(entries(order))[0].elites.fitness.tolist()
        assert sorted(kept) == [[0, 4], [2, 2], [4, 0]]
    assert empty(3, crowding=False).add(entries(FRONT))[0].slots.tolist() == [0, 1, 2]


def test_the_metrics_and_what_a_child_is_told():
    archive = empty(4).add(entries([*FRONT, (3, 3), (-2, 9)], [0, 0, 0, 0, 1, 2]))[0]
    assert archive.table.metrics(archive.rule) == {
        "moqd_score": 14 + 16 + 0,
        "coverage": 75,
        "global_hypervolume": 16 + 1 + 1,
        "max_hypervolume": 16,
        "n_members": 6,
        "max_objective_1": 4,
        "max_objective_2": 9,
    }
    children = entries([(0, 1), (3, 2.5), (1, 1), (9, -np.inf)], [0, 0, 3, 3], 6)
    info = archive.add(children)[1]
    assert info.status.tolist() == [Status.NOT_ADDED, Status.IMPROVED, Status.NEW, Status.NOT_ADDED]
    assert info.improvement.tolist() == [-1, 1, 2, -np.inf]
    assert info.is_elite.tolist() == [False, True, True, False]
    assert empty(4).table.metrics(archive.rule)["max_objective_2"] is None


@pytest.mark.parametrize("n_objectives", [2, 3, 4])
def test_hypervolumes_count_only_what_lies_above_the_reference(n_objectives):
    rng, reference = np.random.default_rng(0), (5, 8, 12, 14)[:n_objectives]
    fronts = rng.integers(np.subtract(reference, 3), 20, (6, 9, n_objectives)).astype(np.float32)
    fronts[0], fronts[1, 4:], fronts[2, :, 1] = -np.inf, -np.inf, 8
    expected = [counted_volume(front, reference) for front in fronts]
    assert pareto.hypervolumes(fronts, np.array(reference)).tolist() == expected
    assert expected[0] == expected[2] == 0 < expected[3]


@pytest.mark.parametrize("n_objectives", [2, 3])
def test_the_global_front(n_objectives):
    points = next(batches(n_objectives)).fitness
    unbeaten = {tuple(x) for x in points if not any(dominates(y, x) for y in points)}
    assert list(map(tuple, pareto.nondominated(points))) == sorted(unbeaten)


def dominates(one, other):
    return all(one >= other) and any(one > other)


def most_crowded(points):
    room = [0.0] * len(points)
    for values in np.float64(points).T.tolist():
        order = sorted(range(len(values)), key=values.__getitem__)
        if span := max(values) - min(values):
            gaps = [(values[b] - values[a]) / span for a, b in itertools.pairwise(order)]
            gaps = [gaps[0], *gaps, gaps[-1]]
            for rank, member in enumerate(order):
                room[member] += gaps[rank] + gaps[rank + 1]
            room[values.index(min(values))] = room[values.index(max(values))] = np.inf
    return min(reversed(range(len(points))), key=lambda member: room[member] / len(points[0]))


@pytest.mark.parametrize(("n_objectives", "length"), [(2, 1), (2, 2), (2, 6), (3, 9)])
@pytest.mark.parametrize("window", [7, 1024])
def test_a_batch_is_inserted_as_if_one_at_a_time(monkeypatch, n_objectives, length, window):
    monkeypatch.setattr(front_table, "_WINDOW", window)
    archive, fronts, evictions = empty(length, True, n_objectives), [{}, {}, {}, {}], 0
    for batch in batches(n_objectives):
        archive = archive.add(batch)[0]
        for fitness, (home,), slot in zip(*batch, strict=True):
            front = fronts[int(home)]
            if not any(dominates(member, fitness) for member in front.values()):
                front = {s: x for s, x in front.items() if not dominates(fitness, x)}
                fronts[int(home)] = front = front | {slot: fitness}
                if len(front) > length:
                    del front[list(front)[most_crowded(list(front.values()))]]
                    evictions += 1
        assert archive.slots.tolist() == [slot for front in fronts for slot in front]
    points = [list(front.values()) for front in fronts[:3]]
    volumes = [counted_volume(front, (-1,) * n_objectives) for front in points]
    assert archive.table.hypervolumes.tolist() == [*volumes, 0] and evictions > 20


@pytest.mark.hasty
def test_without_crowding_it_is_the_repertoire_of_qdax():
    from qdax.core.containers.mome_repertoire import MOMERepertoire
    from qdax.utils.metrics import default_moqd_metrics

    ours, theirs, add = empty(6, crowding=False), None, jax.jit(MOMERepertoire.add)
    for batch in batches(2):
        fitness, descriptors, genotypes = batch.fitness, batch.descriptors, batch.slots[:, None]
        ours, genotypes = ours.add(batch)[0], np.float32(genotypes)
        if theirs is None:
            with warnings.catch_warnings(action="ignore"):
                theirs = MOMERepertoire.init(genotypes, fitness, descriptors, LINE.centroids, 6)
        else:
            theirs = add(theirs, genotypes, descriptors, fitness)
        np.testing.assert_array_equal(ours.table.fitness, theirs.fitnesses)
        filled = ours.table.slots >= 0
        np.testing.assert_array_equal(ours.slots, np.asarray(theirs.genotypes)[filled, 0])
    assert ours.table.sizes.max() == 6

    # QDax's hypervolume is wrong for a point below the reference.
    rule = ours.rule._replace(reference_point=(-9.0, -9.0))
    table = FrontTable.of(ours.elites, LINE, rule)
    expected = jax.jit(default_moqd_metrics)(theirs, np.float32(rule.reference_point))
    np.testing.assert_array_equal(table.hypervolumes[:3], expected["moqd_score"][:3])
    for name in ("coverage", "global_hypervolume", "max_hypervolume"):
        assert table.metrics(rule)[name] == expected[name]


@pytest.mark.parametrize(("crowding", "odds"), [(True, [2, 2, 3, 4]), (False, [1, 1, 1, 1])])
def test_parents_come_from_a_uniform_cell_and_then_by_crowding(crowding, odds):
    members = entries([*FRONT, (1, 1), (5, 5), (5, 5), (5, 5)], [0, 0, 0, 0, 2, 3, 3, 3])
    archive = empty(6, crowding).add(members)[0]
    chosen = archive.sample(np.random.default_rng(0), (30_000, 2))
    expected = np.array([*np.divide(odds, sum(odds)), 1, *[1 / 3] * 3]) / 3
    assert chosen.shape == (30_000, 2)
    shares = np.bincount(archive.elites.slots[chosen].ravel()) / chosen.size
    np.testing.assert_allclose(shares, expected, atol=0.005)
