import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from refqd_mpi.archives.base import Entries, Status
from refqd_mpi.archives.cell_archive import CellArchive
from refqd_mpi.archives.cell_table import CellTable
from refqd_mpi.archives.cells import Cells, cvt_centroids
from refqd_mpi.common.randomness import Streams

LINE = Cells(np.float32([[0], [1], [2], [3]]))


def entries(fitness, positions, first_slot=0):
    slots = np.arange(first_slot, first_slot + len(fitness), dtype=np.int32)
    return Entries(np.float32(fitness), np.float32(positions).reshape(-1, 1), slots)


def one_cell(depth, *batches):
    archive = CellTable.empty(4, depth, 1)
    for number, fitness in enumerate(batches):
        archive = archive.insert(LINE, entries(fitness, [0] * len(fitness), 10 * number))
    return archive


candidates = st.tuples(
    st.sampled_from([0.0, -0.0, 1.0, 2.0, -3.0, np.nan, np.inf, -np.inf]),
    st.sampled_from([-5.0, 0.25, 0.75, 1.25, 2.0, 9.0, np.nan, np.inf]),
)


@given(st.integers(1, 4), st.lists(st.lists(candidates, max_size=12), min_size=1, max_size=4))
def test_batch_insertion_equals_one_at_a_time(depth, batches):
    archive, reference, slot = CellTable.empty(4, depth, 1), [[] for _ in range(4)], 0
    for batch in batches:
        archive = archive.insert(LINE, entries([f for f, _ in batch], [x for _, x in batch], slot))
        for fitness, position in batch:
            if np.isfinite(fitness) and np.isfinite(position):
                cell = reference[min(range(4), key=lambda c: abs(c - position))]
                cell.insert(sum(kept >= fitness for kept, _, _ in cell), (fitness, position, slot))
                del cell[depth:]
            slot += 1
    for number, cell in enumerate(reference):
        got = zip(*(field[number].ravel().tolist() for field in archive), strict=True)
        assert list(got) == cell + [(-np.inf, 0.0, -1)] * (depth - len(cell))


def test_a_deep_cell_on_paper():
    assert one_cell(2, [5, 3], [4]).fitness[0].tolist() == [5, 4]
    assert one_cell(2, [5, 3], [3]).slots[0].tolist() == [0, 1]
    assert one_cell(2, [1, 1, 1]).slots[0].tolist() == [0, 1]


def test_a_refresh_that_scores_the_best_lower_promotes_the_runner_up():
    archive = one_cell(2, [5, 3])
    rest, slots = CellArchive(LINE, archive, n_refreshed=1).extract(True, Streams(0))
    assert slots.tolist() == [0]
    refreshed = rest.table.insert(LINE, entries([2], [0]))
    assert (refreshed.fitness[0].tolist(), refreshed.slots[0].tolist()) == ([3, 2], [1, 0])
    assert archive.fitness[0].tolist() == [5, 3], "the old archive must stay as it was"


def test_all_first_ranked_entries_come_before_any_second_ranked():
    archive = CellTable.empty(4, 2, 1).insert(LINE, entries([1, 2, 3, 4, 5], [0, 0, 2, 3, 3]))
    assert archive.top_slots(2).tolist() == [1, 2, 4, 0, 3]
    rest, slots = CellArchive(LINE, archive, n_refreshed=2).extract(True, Streams(0))
    assert (slots.tolist(), rest.slots.tolist()) == ([1, 2, 4, 0, 3], [])


def test_sampling_is_uniform_over_filled_cells_and_takes_their_best():
    archive, _ = CellArchive.empty(LINE, np.float32, depth=2).add(entries([1, 2, 3], [0, 0, 2]))
    chosen = archive.sample(np.random.default_rng(0), (4000,))
    slots, counts = np.unique(archive.elites.slots[chosen], return_counts=True)
    assert slots.tolist() == [1, 2]
    assert abs(counts[0] - 2000) < 150


def test_status_and_improvement_are_those_of_pyribs():
    from ribs.archives import GridArchive

    ours, rng = CellArchive.empty(LINE, np.float32), np.random.default_rng(0)
    theirs, seen = GridArchive(solution_dim=1, dims=[4], ranges=[(-0.5, 3.5)]), set()
    for first in range(0, 30, 5):
        batch = entries(rng.integers(-3, 4, 5), rng.integers(4, size=5), first)
        ours, added = ours.add(batch)
        expected = theirs.add(batch.slots[:, None], batch.fitness, batch.descriptors)
        np.testing.assert_array_equal(added.status, expected["status"])
        np.testing.assert_array_equal(added.improvement, expected["value"])
        assert (added.is_elite == np.isin(batch.slots, theirs.data("solution"))).all()
        seen.update(added.status)
    assert seen == set(Status)


def test_metrics_on_paper():
    archive = CellTable.empty(4, 2, 1).insert(LINE, entries([1, 2, -6], [0, 0, 2]))
    assert archive.metrics(qd_offset=10) == {
        "qd_score": 16,
        "max_fitness": 2,
        "coverage": 50,
        "min_fitness": -6,
        "mean_fitness": -2,
    }
    assert CellTable.empty(4, 1, 1).metrics(10)["max_fitness"] is None


def test_flat_insertion_and_metrics_agree_with_qdax():
    from qdax.core.containers.mapelites_repertoire import MapElitesRepertoire
    from qdax.utils.metrics import default_qd_metrics

    rng = np.random.default_rng(0)
    centroids = rng.random((200, 2), np.float32)
    ours = CellTable.empty(200, 1, 2)
    theirs = MapElitesRepertoire.init_default(np.zeros(1, np.float32), centroids)
    for first in range(0, 400, 80):
        slots = np.arange(first, first + 80, dtype=np.int32)
        batch = Entries(rng.standard_normal(80, np.float32), rng.random((80, 2), np.float32), slots)
        ours = ours.insert(Cells(centroids), batch)
        theirs = theirs.add(np.float32(slots)[:, None], batch.descriptors, batch.fitness)
    filled = ours.slots[:, 0] >= 0
    assert 100 < filled.sum() < 200
    np.testing.assert_array_equal(ours.fitness, theirs.fitnesses)
    np.testing.assert_array_equal(ours.descriptors[filled, 0], theirs.descriptors[filled])
    np.testing.assert_array_equal(ours.slots[filled], theirs.genotypes[filled])
    for name, value in default_qd_metrics(theirs, qd_offset=3.5).items():
        assert ours.metrics(3.5)[name] == pytest.approx(float(value), rel=1e-6)


def test_the_tessellation_is_centroidal_within_its_bounds_and_follows_its_seed():
    def centroids(seed):
        return cvt_centroids(20, 20_000, (0, -8), (16, 8), np.random.default_rng(seed))

    points = np.random.default_rng(9).uniform((0, -8), (16, 8), (100_000, 2))
    homes = Cells(centroids(0)).locate(points)
    means = [points[homes == cell].mean(axis=0) for cell in range(20)]
    np.testing.assert_allclose(centroids(0), means, atol=0.2)
    assert not np.array_equal(centroids(0), centroids(1))
