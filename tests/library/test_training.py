"""`train`, `table` and `plot`, against the commands."""

import signal
import sys

import jax
import numpy as np
import pytest

import refqd_mpi
from tests.support import notebook
from tests.support.jobs import run_job
from tests.support.manual import examples
from tests.support.notebook import CELLS
from tests.support.walker import bowl

pytestmark = pytest.mark.usefixtures("world", "one_core")
held_by_a_module = bowl()
target = [0.0]
aimed = refqd_mpi.FunctionTask(
    function=lambda x: (-abs(x[0] - target[0]), x), size=2, descriptor_bounds=[(0, 1)] * 2
)


def assert_same_archives(one, other):
    for name in ("fitnesses", "genotypes", "extras/first"):
        np.testing.assert_array_equal(refqd_mpi.load(one).archive[name], other.archive[name])


def test_a_definition_trains_and_resumes_as_under_the_command(train, tmp_path):
    words = [f"task={__name__}:held_by_a_module", "framework.grid_shape=[6,5]", "generations=4"]
    train(*words, f"out={tmp_path / 'command'}")
    np.random.seed(1)
    with jax.enable_x64(True):
        refqd_mpi.train(bowl(), settings=CELLS, generations=2, out=tmp_path / "a")
        run = refqd_mpi.train(bowl(), settings=CELLS, generations=4, out=tmp_path / "a")
    assert np.random.random() == np.random.RandomState(1).random_sample()
    assert jax.default_device.value is None and not hasattr(sys.modules["in_memory"], "score")
    assert_same_archives(tmp_path / "command", run)
    with pytest.raises(ValueError, match="in_memory:score computes something else"):
        refqd_mpi.train(bowl(height=1), settings=CELLS, generations=4, out=tmp_path / "a")
    with pytest.raises(ValueError, match=r"load\(folder, task="):
        refqd_mpi.load(run.path).evaluator()
    with refqd_mpi.load(run.path, task=bowl()).evaluator() as evaluate:
        assert evaluate(run.archive["genotypes"]).fitness.max() == run.archive["fitnesses"].max()


def test_a_finished_run_does_not_pass_for_that_of_a_changed_task(tmp_path, monkeypatch):
    options = {"settings": CELLS, "generations": 1, "out": tmp_path}
    assert refqd_mpi.train(aimed, **options).config["task.name"] == f"{__name__}:aimed"
    assert refqd_mpi.train(aimed, **options).is_finished
    monkeypatch.setattr(sys.modules[__name__], "target", [1.0])
    with pytest.raises(ValueError, match="computes something else"):
        refqd_mpi.train(aimed, **options)


@pytest.mark.parametrize(
    ("trouble", "error", "saved"),
    [
        (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt, 2),
        (lambda: signal.raise_signal(signal.SIGTERM), SystemExit, 2),
        (lambda: 1 / 0, ZeroDivisionError, 1),
    ],
)
def test_a_run_that_is_cut_short_goes_on_in_the_same_process(trouble, error, saved, tmp_path):
    calls, handler = [], signal.getsignal(signal.SIGINT)

    def mutate(parents, rng):
        calls.append(None)
        if len(calls) == 150:
            trouble()
        return parents[0] + rng.normal(0, 0.1, 3)

    parts = {"task": bowl(), "emitter": refqd_mpi.Emitter(mutate=mutate, n_parents=1)}
    options = {"settings": CELLS, "generations": 4, "checkpoint_generations": 1, **parts}
    with pytest.raises(error):
        refqd_mpi.train(**options, out=tmp_path / "cut")
    assert signal.getsignal(signal.SIGINT) is handler
    cut = refqd_mpi.load(tmp_path / "cut")
    assert (cut.is_finished, cut.archive["generation"]) == (False, saved)
    refqd_mpi.train(**options, out=tmp_path / "cut")
    assert_same_archives(tmp_path / "cut", refqd_mpi.train(**options, out=tmp_path / "whole"))


@pytest.mark.slow
def test_three_ranks_train_and_record_what_one_does(tmp_path):
    run_job(tmp_path / "three", ranks=3, program=("-m", notebook.__name__), forked=True)
    notebook.main(tmp_path / "one")
    for name in ("trained", "recorded"):
        assert_same_archives(tmp_path / "three" / name, refqd_mpi.load(tmp_path / "one" / name))
    assert refqd_mpi.load(tmp_path / "three/recorded").metrics["n_evals"][-1] == 300


@pytest.mark.slow
def test_the_manuals_notebook_and_recorder(world, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    notebook, recorder = examples("library")[4:]
    exec(notebook, names := {})
    assert len(refqd_mpi.table("bowl")) == 4 and "grid" in names["figures"]
    exec(recorder, {})
    (row,) = refqd_mpi.table("random").itertuples()
    assert (row.method, row.n_evals, row.finished) == ("random (recorded)", 2000, True)


def test_a_sweeps_table_and_figures(command, tmp_path):
    runs = []
    for sigma in (0.01, 0.1):
        settings = CELLS | {"emitter.iso_sigma": sigma, "task.log_period": 2}
        options = {"seed": [1, 2], "generations": 3, "out": tmp_path / str(sigma)}
        runs += refqd_mpi.train(held_by_a_module, settings=settings, **options)
    command("reeval", tmp_path, "episodes=2")
    frame = refqd_mpi.table(tmp_path)
    assert frame[["emitter.iso_sigma", "seed"]].values.tolist() == [
        [run.config["emitter.iso_sigma"], run.config["seed"]] for run in runs
    ]
    assert "emitter.line_sigma" not in frame and frame.method.nunique() == 2
    scores = [run.metrics["qd_score"] for run in runs]
    assert frame.qd_score.tolist() == [x[3] for x in scores]
    assert frame.reeval_qd_score.tolist() == [x[2] for x in scores]
    assert set(frame.reeval_n_iters) == {2}
    np.testing.assert_allclose(frame["corrected qd_score (2 episodes)"], frame.qd_score)
    assert refqd_mpi.table(runs, rows="generations").qd_score.tolist() == [*np.ravel(scores)]
    elites = refqd_mpi.table(tmp_path, rows="elites")
    np.testing.assert_allclose((elites.fitness + 3).groupby(elites.path).sum(), frame.qd_score)

    figures = refqd_mpi.plot(runs[:2], metric="coverage")
    medians = np.median([run.metrics["coverage"] for run in runs[:2]], axis=0).tolist()
    lines = (line for figure in figures.values() for axes in figure.axes for line in axes.lines)
    assert medians in [list(line.get_ydata()) for line in lines]
    assert not list(tmp_path.rglob("*.png"))


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda: refqd_mpi.train("arm", generatons=3), ValueError, "Did you mean generations"),
        (lambda: refqd_mpi.train("arm", settings="seed=1"), TypeError, "list of words"),
        (lambda: refqd_mpi.train(3), ValueError, "of type int"),
        (lambda: refqd_mpi.table(), ValueError, "name a run's folder"),
        (lambda: refqd_mpi.table(".", rows="cells"), ValueError, "rows should be"),
        (lambda: refqd_mpi.plot(".", metrc="coverage"), TypeError, "no setting 'metrc'"),
        (lambda: refqd_mpi.plot(".", format="gif"), ValueError, "format should be"),
    ],
)
def test_bad_input(use, error, message):
    with pytest.raises(error, match=message):
        use()
