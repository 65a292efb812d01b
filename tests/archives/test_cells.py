"""Grids, and tessellations that are large enough to be slow."""

import contextlib
import signal
import time
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial import KDTree
from sklearn.cluster import KMeans

from refqd_mpi.archives import cells, lloyd
from refqd_mpi.archives.cells import Cells, Tessellation, cvt_centroids
from refqd_mpi.run import preparation
from tests.support.jobs import configure, finish, ranks_of, started


def test_a_grid_on_paper():
    grid = Tessellation(20, 0, (2, 10), True).cells((-1, 0), (1, 1), None, print)
    places = np.float32([[-1, 0], [-0.1, 0.69], [0, 0.7], [1, 1], [-9, 3e38], [9, -3e38]])
    assert grid.locate(places).tolist() == [0, 6, 17, 19, 9, 10]
    assert grid.locate(grid.centroids).tolist() == list(range(20))
    assert grid.locate(np.zeros((0, 2))).tolist() == []


@pytest.mark.parametrize("size", [2, 20], ids=["by tree", "by all pairs"])
def test_lloyds_steps_agree_with_scikit_learn(monkeypatch, size):
    monkeypatch.setattr(lloyd, "_PAIRS_PIECE", 70_000)
    samples, steps = np.random.default_rng(0).random((4500, size)), []
    found = lloyd.lloyd(samples, 50, 0, steps.append)
    k_means = KMeans(50, init=samples[:50], n_init=1, max_iter=lloyd.MOST_STEPS, tol=0)
    np.testing.assert_allclose(found, k_means.fit(samples).cluster_centers_, atol=1e-12)
    assert steps[:3] == [1, 2, 3]


def test_only_sizes_that_would_take_minutes_skip_k_means_plus_plus(monkeypatch):
    fitted = []
    monkeypatch.setattr(cells, "cached", lambda _label, _identity, make: make())
    monkeypatch.setattr(cells, "_k_means", lambda samples, n, _: fitted.append(n) or samples[:n])
    for n_cells, n_samples in ((1024, 50_000), (10_000, 100_000), (100_000, 100_000)):
        reports, rng = [], np.random.default_rng(0)
        centroids = cvt_centroids(n_cells, n_samples, (0, 0), (1, 1), rng, reports.append)
        assert len(np.unique(centroids, axis=0)) == n_cells
        assert bool(reports) == (n_cells > 1024)
    assert fitted == [1024, 10_000]


@pytest.mark.parametrize("n_samples", [100_000, 1_000_000], ids=["k-means++", "lloyd"])
def test_a_slow_fit_shows_progress_until_a_signal_ends_it(catalog, capsys, monkeypatch, n_samples):
    monkeypatch.setattr(preparation, "SECONDS_BETWEEN_LINES", 0)
    sizes = ["framework.n_centroids=10000", f"framework.n_init_cvt_samples={n_samples}"]
    answers, handler = iter([False, False, True]), signal.getsignal(signal.SIGVTALRM)
    assert not preparation.prepare(configure(catalog, "task=arm", *sizes)[1], answers.__next__)
    first, *later = capsys.readouterr().out.splitlines()
    assert first.startswith("fitting 10,000 cells") and "framework.grid_shape" in first
    assert [line.endswith(" so far") for line in later] == [True, True]
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)
    assert signal.getsignal(signal.SIGVTALRM) == handler


def test_a_stop_that_a_callback_swallows_comes_again():
    def work(report):
        report("fitting")
        end = time.process_time() + 20
        with contextlib.suppress(BaseException):
            while time.process_time() < end:
                pass
        while time.process_time() < end:
            pass

    assert not preparation.prepare(SimpleNamespace(prepare=work), lambda: True)


@pytest.mark.slow
def test_term_to_a_worker_ends_a_slow_fit_and_the_folder_can_start_again(train, tmp_path):
    words = ["task=sphere", "task.size=4", "generations=1", f"out={tmp_path}"]
    slow = ["framework.n_centroids=10000", "framework.n_init_cvt_samples=100000"]
    with started(*words, *slow, ranks=2) as job:
        assert any(line.startswith("fitting") for line in job.stdout)
        ranks_of(job)[1].send_signal(signal.SIGTERM)
        result = finish(job)
    assert result.returncode == 75 and "stopped before generation 0" in result.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == [".lock", "cfg.yaml"]
    assert train(*words, "framework.grid_shape=[100,100]") == 0


@pytest.mark.parametrize("layout", ["uniform", "grid", "clustered", "stretched", "line"])
def test_a_large_batch_finds_the_cells_that_small_ones_do(layout):
    rng = np.random.default_rng(0)
    centroids = {
        "uniform": rng.random((400, 2)),
        "grid": (np.indices((20, 20)).reshape(2, -1).T + 0.5) / 20,
        "clustered": rng.random((400, 2)) ** 6,
        "stretched": rng.random((400, 2)) * [1, 1e-3],
        "line": rng.random((400, 2)) * [1, 0],
    }[layout].astype(np.float32)
    borders = np.indices((41, 41)).reshape(2, -1).T / 40  # In the grid, these are ties.
    places = [rng.uniform(-0.2, 1.2, (3000, 2)), rng.random((3000, 2)) ** 6, borders, centroids]
    descriptors = np.vstack([*places, [[3e38, -3e38]]]).astype(np.float32)
    found = Cells(centroids).locate(descriptors)
    np.testing.assert_array_equal(found, KDTree(centroids).query(descriptors)[1], strict=True)
