"""`emitter=MOME` as a user runs it, and the commands that read its runs."""

import csv
import io
import re
import shutil

import numpy as np
import pytest

import refqd_mpi
from refqd_mpi.cli import train as train_command
from refqd_mpi.common.errors import Refusal
from refqd_mpi.emitters import mome
from tests.support.jobs import arrays, column, configure, replace, small
from tests.support.tables import plotted

pytestmark = [pytest.mark.hasty, pytest.mark.usefixtures("one_core")]

TOY = replace(small("MOME"), "task.random_starts=true", "emitter.pareto_front_max_length=4")
FUNCTIONS = """
import numpy as np
import refqd_mpi

def corners(n, least, noise=0.0, fails_above=0.95):
    def function(x, rng):
        fitness = -np.square(x[2:] - np.eye(3)[:n]).sum(axis=1) + noise * rng.normal(size=n)
        return fitness * (np.nan if x[0] > fails_above else 1), x[:2]

    return refqd_mpi.FunctionTask(
        function=function,
        size=5,
        descriptor_bounds=[(0, 1)] * 2,
        reference_point=[least] * n,
        stochastic=True,
    )

two, three, high, noisy = corners(2, -4), corners(3, -4), corners(2, -1), corners(2, -9, 0.5)
failing = corners(2, -4, fails_above=-1)
"""
OWN = ("emitter=MOME", "emitter.env_batch_size=30", "framework.grid_shape=[2,3]", "generations=4")
OWN += ("emitter.pareto_front_max_length=5", "task.log_period=2", "emitter.reeval_factor=1")


@pytest.fixture(scope="module")
def trained(world, catalog, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mome")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.sched_getaffinity", lambda _: {0}, raising=False)
        assert train_command.run(world, [*TOY, "generations=6", f"out={folder}"], catalog) == 0
    return folder


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "runs" / "mome")


def volume(points, reference):
    """Add up the boxes, between all the points' coordinates, that some point dominates."""
    points = np.maximum(np.float64(points), reference)
    edges = [np.unique([low, *x]) for low, x in zip(reference, points.T, strict=True)]
    corners = np.stack(np.meshgrid(*(x[1:] for x in edges)), axis=-1)
    boxes = np.prod(np.meshgrid(*map(np.diff, edges)), axis=0)
    return boxes[(corners[..., None, :] <= points).all(axis=-1).any(axis=-1)].sum()


def volumes(objectives, cells, saved):
    every = range(len(saved["centroids"]))
    return np.array([volume(objectives[cells == n], saved["reference_point"]) for n in every])


def nearest(descriptors, saved):
    return np.linalg.norm(descriptors[:, None] - saved["centroids"], axis=2).argmin(axis=1)


@pytest.mark.parametrize(("name", "n"), [("two", 2), ("three", 3), ("high", 2)])
def test_each_member_has_the_objectives_that_it_earned(train, write, tmp_path, capsys, name, n):
    write("mine", FUNCTIONS)
    train(f"task=mine:{name}", *OWN, "out=run")
    said, folder = capsys.readouterr(), tmp_path / "run"
    saved = arrays(folder / "archive.npz")
    objectives, cells, genotypes = saved["objectives"], saved["cells"], saved["genotypes"]
    earned = -np.square(genotypes[:, None, 2:] - np.eye(3)[:n]).sum(axis=2)
    np.testing.assert_allclose(objectives, earned, rtol=1e-6)
    np.testing.assert_array_equal(saved["descriptors"], genotypes[:, :2])
    np.testing.assert_array_equal(cells, nearest(genotypes[:, :2], saved))
    np.testing.assert_array_equal(saved["front_sizes"], np.bincount(cells, minlength=6))
    assert sorted(order := list(zip(cells, objectives[:, 0], strict=True))) == order
    assert saved["front_sizes"].max() == 5 and column(folder, "nonfinite").any()

    expected = volumes(objectives, cells, saved)
    np.testing.assert_allclose(saved["hypervolumes"], expected)
    for title, value in {
        "moqd_score": expected.sum(),
        "reeval_moqd_score": expected.sum(),
        "global_hypervolume": volume(objectives, saved["reference_point"]),
        f"max_objective_{n}": objectives[:, -1].max(),
        "n_members": len(cells),
    }.items():
        assert column(folder, title)[-1] == pytest.approx(value)
    assert "generation 4/4: moqd_score" in said.out
    assert said.err.count("add nothing to the MOQD score") == (name == "high")
    names = [*saved, *arrays(folder / "reduced.npz"), *refqd_mpi.load(folder).metrics]
    assert not [name for name in names if re.search("fitness|(?<!mo)qd_", name)]


def test_samples_average_each_objective(train, write, tmp_path):
    write("mine", FUNCTIONS)
    errors = []
    for samples in (1, 25):
        train("task=mine:noisy", *OWN, f"emitter.samples={samples}", f"out={samples}")
        saved = arrays(tmp_path / f"{samples}/archive.npz")
        truth = -np.square(saved["genotypes"][:, None, 2:] - np.eye(3)[:2]).sum(axis=2)
        errors.append(np.abs(saved["objectives"] - truth).mean(axis=0))
        assert column(tmp_path / str(samples), "n_evals")[-1] == 4 * 30 * samples
    assert (errors[0] > 0.35).all() and (errors[1] < 0.15).all()


def test_an_archive_without_members_is_reported_as_such(train, command, write, tmp_path):
    write("mine", FUNCTIONS)
    train("task=mine:failing", *OWN, "out=run")
    assert not column(tmp_path / "run", "moqd_score").any()
    assert command("reeval", "run", "episodes=2") == command("report", "run") == 0
    with pytest.raises(Refusal, match="has no member"):
        command("render", "run")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["emitter=MOME", "task=sphere"], "needs several objectives, and task=sphere has one"),
        (["emitter=MOME", "task.multi_objective=false"], "set task.multi_objective=true"),
        (["emitter=MOME", "task=minecart-v0"], "has no reference point"),
        (["emitter=ME", "task=mine:two"], "emitter=ME maximises one; use .*emitter=MOME"),
        (["emitter=MOME", "task=mine:three"], "pip install moocore"),
    ],
)
def test_a_task_that_does_not_suit_is_refused(catalog, write, monkeypatch, words, message):
    write("mine", FUNCTIONS)
    monkeypatch.setattr(mome, "find_spec", lambda _: None)
    with pytest.raises(Refusal, match=message):
        configure(catalog, *words)


@pytest.mark.parametrize(
    ("words", "cells"),
    [([], 128), (["framework.n_centroids=1000"], 1000), (["framework.grid_shape=[4,5]"], 20)],
)
def test_it_has_fewer_cells_by_default(catalog, words, cells):
    assert configure(catalog, "emitter=MOME", *words)[0].framework.n_centroids == cells


def reported(command, capsys, *words):
    capsys.readouterr()
    assert command("report", *words, "format=csv") == 0
    return next(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def test_the_corrected_score_is_that_of_the_members_means(command, run, capsys):
    saved = arrays(run / "archive.npz")
    assert command("reeval", run, "episodes=1", "starts=scored") == 0
    again = arrays(run / "study-fronts-1-scored.npz")["fitnesses"][0, 0]
    np.testing.assert_array_equal(again, saved["objectives"])

    assert command("reeval", run, "episodes=3") == 0
    study = arrays(run / "study-fronts-3.npz")
    means = study["fitnesses"][0].astype(float).mean(axis=0)
    homes = nearest(study["descriptor_sums"][0] / 3, saved)
    assert (homes != saved["cells"]).any()
    beaten = ((means > means[:, None]).all(axis=2) & (homes == homes[:, None])).any(axis=1)
    roomy = np.bincount(homes[~beaten], minlength=30) <= 4
    unbounded = volumes(means, homes, saved)

    row = reported(command, capsys, run)
    corrected = float(row["corrected median"])
    assert unbounded[roomy].sum() < corrected * (1 + 1e-9)
    assert corrected == pytest.approx(unbounded.sum(), rel=1e-9 if roomy.all() else 0.01)
    expected = volumes(means, saved["cells"], saved).sum()
    assert float(row["expected MOQD score median"]) == pytest.approx(expected)
    assert float(row["raw median"]) == pytest.approx(saved["hypervolumes"].sum())
    measured = arrays(run / "reduced.npz")["reeval_history_hypervolumes"][-1].sum()
    assert float(row["re-evaluated median"]) == pytest.approx(measured)
    coverage = reported(command, capsys, run, "metric=coverage")["corrected median"]
    assert float(coverage) == pytest.approx(100 * len(set(homes)) / 30)


def test_runs_of_other_sizes_and_kinds_share_a_folder(command, train, write, run, capsys):
    write("mine", FUNCTIONS)
    train("task=mine:three", *OWN, "out=runs/three")
    train("task=sphere", "framework.grid_shape=[2,2]", "generations=1", "out=runs/sphere")
    with pytest.raises(Refusal, match="one study for MOME and one for the other"):
        command("reeval", "runs", "out=study-all.npz")
    assert command("reeval", "runs", "episodes=2") == 0
    capsys.readouterr()
    assert command("report", "runs") == command("status", "runs") == 0
    text = capsys.readouterr().out
    assert len(re.findall(r"(?m)^(mo)?qd_score: median", text)) == 2
    assert len(re.findall(r"finished +\S+ +moqd_score \d", text)) == 2
    # Without noise, the raw, the re-evaluated and the corrected score are one.
    assert command("report", "runs/three") == 0
    assert "raw = re-evaluated = corrected" in capsys.readouterr().out


def test_render_and_load_choose_the_same_member(command, run, capsys):
    loaded = refqd_mpi.load(run)
    objectives, cells = loaded.archive["objectives"], loaded.archive["cells"]
    cell = int(loaded.archive["front_sizes"].argmax())
    rows = np.flatnonzero(cells == cell)
    near = loaded.archive["descriptors"][rows[1]].tolist()
    for choice, row in (
        ({}, objectives.sum(axis=1).argmax()),
        ({"cell": cell, "member": 1}, rows[1]),
        ({"descriptor": near, "weight": [0, 1]}, rows[0]),
    ):
        assert loaded.policy(**choice).index == row
        with pytest.raises(Refusal, match="cannot draw"):  # The toy has no picture.
            command("render", run, *(f"{key}={value}" for key, value in choice.items()))
        said = capsys.readouterr()
        place = row - np.searchsorted(cells, cells[row])
        calm, up = objectives[row]
        assert f"cell {cells[row]} member {place} " in said.out and not said.err
        assert f"calm {calm:.7g}, up {up:.7g}," in said.out

    assert loaded.policy(weight=[0, 1]).index == objectives[:, 1].argmax()
    assert loaded.policy(cell=cell, weight=[3, 0]).index == rows[-1]

    weights, seen = loaded.archive["genotypes"][rows[1]], np.float32([0.1, -0.2, 0.5])
    action = seen
    for inputs, outputs in ((3, 8), (8, 8), (8, 2)):
        kernel, bias, weights = np.split(weights, [inputs * outputs, (inputs + 1) * outputs])
        action = np.tanh(action @ kernel.reshape(inputs, outputs) + bias)
    np.testing.assert_allclose(loaded.policy(cell=cell, member=1)(seen), action, atol=1e-6)

    repertoire = loaded.to_qdax()
    assert repertoire.fitnesses.shape == (30, 4, 2)
    filled = np.isfinite(repertoire.fitnesses).all(axis=2)
    np.testing.assert_array_equal(filled.nonzero()[0], cells)
    np.testing.assert_array_equal(np.asarray(repertoire.fitnesses)[filled], objectives)
    genotypes = np.asarray(repertoire.genotypes)[filled]
    np.testing.assert_array_equal(genotypes, loaded.archive["genotypes"])


def test_a_choice_that_names_no_member_is_refused(command, run):
    loaded = refqd_mpi.load(run)
    sizes = loaded.archive["front_sizes"]
    full, vacant = int(sizes.argmax()), int(sizes.argmin())
    for choice, message in (
        ({"cell": vacant}, "is empty"),
        ({"cell": 30}, "is not among 0 to 29"),
        ({"member": 0}, "give cell or descriptor too"),
        ({"cell": full, "member": 4}, "there is no member=4"),
        ({"cell": full, "member": 0, "weight": [1, 1]}, "member or weight"),
        ({"weight": [1, 2, 3]}, "weight has 3 values"),
        ({"descriptor": [1]}, "descriptor"),
    ):
        with pytest.raises(ValueError, match=message):
            loaded.policy(**choice)
    with pytest.raises(Refusal, match="descriptor has 1 values"):
        command("render", run, "descriptor=1")
    with pytest.raises(Refusal, match="is empty"):
        command("plot", run, f"cell={vacant}", "format=svg")


def test_the_figures_show_the_cells_front_and_the_hypervolumes(command, run, capsys):
    saved = arrays(run / "reduced.npz")
    cell, everyone = int(saved["front_sizes"].argmax()), saved["objectives"]
    command("reeval", run, "episodes=2")
    figures = plotted(command, capsys, run, f"cell={cell}")
    names = {"moqd_score", "time", "archive-MOME", "archives", "study", f"front-MOME-cell-{cell}"}
    assert set(figures) == {"grid", *(f"toy-{x}" for x in names)}
    figures["grid"].draw_without_rendering()

    near, far = figures[f"toy-front-MOME-cell-{cell}"].axes
    np.testing.assert_array_equal(near.lines[0].get_xydata(), everyone[saved["cells"] == cell])
    unbeaten = everyone[~(everyone > everyone[:, None]).all(axis=2).any(axis=1)]
    assert sorted(unbeaten.tolist()) == far.lines[1].get_xydata().tolist()
    assert (near.get_xlabel(), far.get_ylabel()) == ("calm", "up")

    raw, _, corrected, bar = figures["toy-archive-MOME"].axes
    opacity = raw.collections[0].get_facecolors()[:, 3]
    np.testing.assert_array_equal(opacity, saved["front_sizes"] > 0)
    assert bar.get_ylabel().startswith("hypervolume")
    coverage = reported(command, capsys, run, "metric=coverage")["corrected median"]
    assert 100 * corrected.collections[0].get_facecolors()[:, 3].mean() == pytest.approx(
        float(coverage)
    )
