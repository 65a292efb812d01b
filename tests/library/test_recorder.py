"""The Recorder, against the archives of the loops that it records."""

import functools
import signal
from unittest import mock

import jax
import numpy as np
import pytest

import refqd_mpi
from tests.support.notebook import CELLS
from tests.support.walker import bowl

pytestmark = [pytest.mark.hasty, pytest.mark.usefixtures("one_core")]
task = bowl()
BATCHES = np.random.default_rng(0).random((12, 130, 3))


@pytest.fixture(scope="module")
def evaluate(world):
    with refqd_mpi.Evaluator(task, settings={"task.log_period": 2}) as evaluate:
        yield evaluate


@pytest.mark.slow
def test_the_commands_take_a_run_of_pyribs(evaluate, command, train, tmp_path, capsys):
    from numpy_groupies import aggregate_np
    from ribs.archives import GridArchive
    from ribs.emitters import GaussianEmitter
    from ribs.schedulers import Scheduler

    theirs = GridArchive(solution_dim=3, dims=[6, 5], ranges=[(0, 1), (0, 100)], qd_score_offset=-3)
    emitter = GaussianEmitter(theirs, sigma=0.1, x0=np.full(3, 0.5), batch_size=130, seed=0)
    scheduler, curve = Scheduler(theirs, [emitter]), []
    with (
        refqd_mpi.Recorder(evaluate, "pyribs ME", settings=CELLS, out=tmp_path) as record,
        mock.patch("ribs.archives._grid_archive.aggregate", aggregate_np),
    ):
        for _ in range(5):
            scores = evaluate(solutions := scheduler.ask())
            scheduler.tell(scores.fitness, scores.descriptors)
            record(solutions, scores)
            curve.append(theirs.stats.qd_score)
    run, elites = refqd_mpi.load(tmp_path), theirs.data()
    np.testing.assert_allclose(run.metrics["qd_score"], curve)
    np.testing.assert_allclose(run.metrics["reeval_qd_score"][::2], curve[::2])
    assert run.is_finished and run.metrics["n_evals"].tolist() == [130, 260, 390, 520, 650]
    for name, size in (("genotypes", 3), ("extras/first", 2)):
        np.testing.assert_allclose(
            run.archive[name][elites["index"]], elites["solution"][:, :size], 1e-6
        )
    command("reeval", tmp_path, "episodes=2")
    corrected = refqd_mpi.table(tmp_path)["corrected qd_score (2 episodes)"]
    assert corrected.item() == pytest.approx(curve[-1])
    for name, expected in (("report", "pyribs ME (recorded)"), ("status", "1 finished")):
        capsys.readouterr()
        command(name, tmp_path)
        assert expected in capsys.readouterr().out
    assert any("archive" in name for name in refqd_mpi.plot(run))
    with pytest.raises(refqd_mpi.common.errors.Refusal, match="only its own program"):
        train(f"config={tmp_path / 'cfg.yaml'}", "generations=9")


def test_qdax_is_recorded_from_inside_scan(evaluate, tmp_path):
    from qdax.core.containers.mapelites_repertoire import compute_euclidean_centroids
    from qdax.core.emitters.standard_emitters import MixingEmitter
    from qdax.core.map_elites import MAPElites
    from qdax.utils.metrics import default_qd_metrics

    cells = compute_euclidean_centroids((6, 5), np.zeros(2), np.array([1, 100]))
    emitter = MixingEmitter(lambda x, key: jax.random.uniform(key, x.shape), None, 0.0, 8)
    options = {"settings": CELLS, "checkpoint_generations": 2, "out": tmp_path}
    with refqd_mpi.Recorder(evaluate, "QDax", **options) as record:
        score = functools.partial(evaluate.scoring_function, then=record)
        search = MAPElites(score, emitter, lambda r: default_qd_metrics(r, 3))

        @jax.jit
        def run(key):
            repertoire, state, _ = search.init(BATCHES[0, :5], cells, key)
            return jax.lax.scan(search.scan_update, (repertoire, state, key), length=6)[1]

        theirs = run(jax.random.key(0))
    ours = refqd_mpi.load(tmp_path).metrics
    np.testing.assert_allclose(ours["qd_score"][1:], theirs["qd_score"], 1e-6)
    assert ours["n_evals"][-1] == 5 + 6 * 8


def test_several_objectives_give_each_cells_pareto_front(world, tmp_path):
    def score(x):
        return np.array([x[1], x[2] - x[1]], float), x[:1]

    two = refqd_mpi.FunctionTask(
        function=score, size=3, descriptor_bounds=[(0, 1)], reference_point=[0, -1]
    )
    cells, batch = {"framework.grid_shape": [2]}, BATCHES[0].astype(np.float32)
    with (
        refqd_mpi.Evaluator(two) as evaluate,
        refqd_mpi.Recorder(evaluate, "random", settings=cells, out=tmp_path) as record,
    ):
        record(batch, scores := evaluate(batch))
    fitness, cell = scores.fitness, batch[:, 0] > 0.5
    is_beaten = ((fitness > fitness[:, None]).all(axis=2) & (cell == cell[:, None])).any(axis=1)
    run = refqd_mpi.load(tmp_path)
    assert sorted(run.to_pandas()["objective 1"]) == sorted(fitness[~is_beaten, 0])
    assert np.isfinite(run.to_qdax().fitnesses[..., 0]).sum() == (~is_beaten).sum()
    assert refqd_mpi.table(run).moqd_score.item() == run.metrics["moqd_score"][0]


def test_an_interrupted_recording_is_unfinished_and_goes_on_exactly(evaluate, tmp_path):
    def recorder(name, **options):
        return refqd_mpi.Recorder(
            evaluate, "random", settings=CELLS, out=tmp_path / name, **options
        )

    def go_on(record):
        for batch in BATCHES[record.generation + 1 : 5]:
            record(batch, evaluate(batch)[:2])

    with recorder("whole") as record:
        go_on(record)
    with pytest.raises(KeyboardInterrupt), recorder("cut") as record:
        record(BATCHES[0], evaluate(BATCHES[0])[:2])
        load = record._store.load
        record._store.load = lambda *x: (load(*x), signal.raise_signal(signal.SIGINT))
        go_on(record)
    cut = refqd_mpi.load(tmp_path / "cut")
    assert (cut.is_finished, cut.archive["generation"]) == (False, 1)
    with pytest.raises(ValueError, match="already holds a run"):
        recorder("cut")
    with recorder("cut", resume="must") as record:
        go_on(record)
    cut, whole = (refqd_mpi.load(tmp_path / name) for name in ("cut", "whole"))
    np.testing.assert_equal(cut.archive, whole.archive)
    for name in ("n_evals", "qd_score", "reeval_qd_score"):
        np.testing.assert_array_equal(cut.metrics[name], whole.metrics[name])


def test_a_bad_batch_or_a_failed_measurement_loses_nothing(evaluate, tmp_path):
    batch, scores = BATCHES[0], evaluate(BATCHES[0])
    with refqd_mpi.Recorder(evaluate, "random", settings=CELLS, out=tmp_path) as record:
        record(batch, scores)
        with pytest.raises(ValueError, match=r"\(9,\) and \(9, 2\), and are \(130,\)"):
            record(batch[:9], scores)
        with pytest.raises(ValueError, match="extra first has shape"):
            record(batch, scores[:2])
        record(batch[:0], evaluate(batch[:0]))
        with mock.patch("numpy.square", None), pytest.raises(RuntimeError, match="not callable"):
            record(batch, scores)
    metrics = refqd_mpi.load(tmp_path).metrics
    assert metrics["n_evals"].tolist() == [130, 130, 260]
    assert np.isnan(metrics["reeval_qd_score"]).tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("../up", {}, "without / or :"),
        ("mine", {"overlap": True}, "and not overlap"),
        ("mine", {"seed": [1, 2]}, "one seed"),
        ("mine", {"settings": ["framework.grid_shape=[3]"]}, "has 1 sizes"),
    ],
)
def test_bad_arguments(evaluate, method, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        refqd_mpi.Recorder(evaluate, method, out=tmp_path / "run", **options)
    assert not list(tmp_path.iterdir())
