"""Results of users' own tasks: descriptors in any units, float64, and costs without an offset."""

import json
import shutil

import numpy as np
import pytest
from matplotlib.path import Path as Outline

import refqd_mpi
from refqd_mpi.analysis.study import Study
from refqd_mpi.common.errors import Refusal
from refqd_mpi.tasks.identity import fingerprint_of
from tests.support.jobs import arrays, configure
from tests.support.tables import plotted, report_rows

WIDTHS = np.array([1, 1000])
task = refqd_mpi.FunctionTask(
    function=lambda x: (-1e9 - float(x[2]), x[:2] * WIDTHS),
    size=3,
    descriptor_bounds=[(0, 1), (0, 1000)],
)


@pytest.fixture(scope="module")
def run(tmp_path_factory, world, catalog):
    from refqd_mpi.cli.train import run

    folder = tmp_path_factory.mktemp("own")
    words = ["framework.n_centroids=30", "framework.n_init_cvt_samples=600", "generations=1"]
    run(world, [f"task={__name__}:task", *words, f"out={folder}"], catalog)
    return folder


def copy_of(run, folder, seed=1, **numerics):
    shutil.copytree(run, folder, ignore=shutil.ignore_patterns("*study*"))
    config, runtime = folder / "cfg.yaml", json.loads((folder / "runtime_env.json").read_text())
    config.write_text(config.read_text().replace("seed: 1\n", f"seed: {seed}\n"))
    runtime["numerics"] |= numerics
    (folder / "runtime_env.json").write_text(json.dumps(runtime))
    return folder


@pytest.mark.parametrize(
    ("records", "seeds"),
    [
        ([("a", "here", "x"), (None, None, None), ("b", "elsewhere", "x")], ["3"]),
        ([("a", "here", "x"), ("a", "here", "x"), ("b", "here", "x")], ["1", "2"]),
        ([("a", "here", "x"), ("a", "here", "x"), ("a", "here", "y")], ["1", "2"]),
        ([("a", "here", "x"), (None, None, None), ("b", "here", "x")], ["1", "1", "1"]),
    ],
)
def test_seeds_pool_unless_the_task_is_known_to_have_changed(
    command, run, tmp_path, capsys, records, seeds
):
    for seed, (digest, conditions, module) in enumerate(records):
        fingerprint = digest and {"digest": digest, "conditions": conditions}
        versions = {"module physics": module} if module else {}
        copy_of(run, tmp_path / str(seed), seed, fingerprint=fingerprint, versions=versions)
    table, _ = report_rows(command, capsys, tmp_path)
    assert sorted(row["seeds"] for row in table) == seeds
    assert len({row["task"] for row in table}) == len(seeds)


def test_a_study_of_a_changed_task_is_not_the_runs(command, catalog, run, tmp_path, capsys):
    now = fingerprint_of(configure(catalog, f"task={__name__}:task")[0].task)
    folder = copy_of(run, tmp_path / "run", fingerprint=now | {"digest": "another"})
    command("reeval", copy_of(run, tmp_path / "same/run", fingerprint=now), "episodes=1")
    shutil.copy(tmp_path / "same/run/study-archive-1.npz", folder)
    with pytest.raises(Refusal, match="was played when the task computed something else"):
        command("reeval", folder, "episodes=1")
    assert capsys.readouterr().err.count("computes something else than it did") == 1
    command("reeval", folder, "episodes=3")
    (row,), notes = report_rows(command, capsys, folder)
    assert row["episodes"] == "1" and "study-archive-3.npz was played after the task" in notes


def test_a_study_keeps_every_digit_and_every_cell(command, run):
    command("reeval", run, "episodes=2")
    (trials,), saved = Study.read(run / "study-archive-2.npz").trials, arrays(run / "archive.npz")
    stored = saved["fitnesses"][trials.filled]
    assert len(set(stored)) > 20 and len(set(stored.astype(np.float32))) == 1
    np.testing.assert_array_equal(trials.fitnesses[:, trials.filled], [stored] * 2)
    assert trials.corrected() == trials.raw() and trials.raw()["max_fitness"] == stored.max()


def test_the_nearest_elite_and_the_map_ignore_the_units(command, run, capsys):
    saved, points = arrays(run / "archive.npz"), np.random.default_rng(0).random((200, 2))
    (figure,) = (x for name, x in plotted(command, capsys, run).items() if "archive-" in name)
    outlines = figure.axes[0].collections[0].get_paths()
    inside = [Outline(own.vertices).contains_points(points * WIDTHS) for own in outlines]
    nearest = np.linalg.norm(points - saved["centroids"][:, None] / WIDTHS, axis=2).argmin(axis=0)
    np.testing.assert_array_equal(inside, nearest == np.c_[:30])

    cell = np.where(np.isfinite(saved["fitnesses"]), saved["descriptors"][:, 0], -1).argmax()
    loaded, aim = refqd_mpi.load(run), saved["descriptors"][cell] + [0, 20]
    assert np.linalg.norm(saved["descriptors"] - aim, axis=1).argmin() != cell
    assert loaded._nearest(aim) == cell
    loaded.to_qdax()
    notes = capsys.readouterr().err
    assert "QDax rounds" in notes and "other cells" in notes


def test_report_remarks_on_elites_below_the_offset(command, run, capsys):
    assert "lies below -qd_offset" in report_rows(command, capsys, run)[1]
    assert "qd_offset" not in report_rows(command, capsys, run, "metric=coverage")[1]
