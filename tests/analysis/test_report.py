"""`report` and `plot`."""

import itertools
import re
import shutil
from functools import partial
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.path import Path as Outline
from PIL import Image
from scipy.stats import mannwhitneyu

from refqd_mpi.analysis.comparison import compare, holm, mann_whitney
from refqd_mpi.analysis.figures.curves import quartile_curve
from refqd_mpi.analysis.figures.maps import cell_outlines
from refqd_mpi.analysis.study import Study
from refqd_mpi.analysis.tables import Table
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.storage import write_arrays
from tests.support.jobs import ROOT, arrays, column, run_job, small
from tests.support.tables import curve_ends, plotted, report_rows

ODD = r"<b>&50%_$x$|#"


@pytest.fixture(scope="module")
def trained(tmp_path_factory, world, catalog):
    from refqd_mpi.cli.train import run

    folder = tmp_path_factory.mktemp("trained")
    words = [*small("ME"), "generations=3", "seed=[1,2,3,4]", "task.random_starts=true"]
    run(world, [*words, f"out={folder / 'plain'}"], catalog)
    run(world, [*words, "emitter.iso_sigma=0.3", f"run={ODD}", f"out={folder / 'a,b=c'}"], catalog)
    return folder


@pytest.fixture
def runs(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "runs")


@pytest.fixture
def report(command, runs, capsys):
    return partial(report_rows, command, capsys, runs)


def test_holm_and_mann_whitney_on_paper():
    np.testing.assert_allclose(holm([0.01, 0.04, 0.03, 0.005]), [0.03, 0.06, 0.06, 0.02])
    # Samples of four that do not overlap are 2 of the 70 orders, and there are three pairs.
    standings = compare({"a": [1, 2, 3, 4], "b": [5, 6, 7, 8], "c": [0, 2.5, 2.6, 4.5]}, None)
    assert standings["b"] == ((5.75, 6.5, 7.25), None)
    assert standings["a"].p == standings["c"].p == pytest.approx(3 * 2 / 70)
    assert compare({"a": [1, 1], "b": [1, 1]}, "b")["a"].p == 1


def test_with_ties_p_is_that_of_counting_every_split():
    def u(one, other):
        return sum((a > b) + (a == b) / 2 for a in one for b in other)

    assert mann_whitney([1, 1, 1], [2, 2, 2]) == pytest.approx(2 / 20)
    rng = np.random.default_rng(0)
    for _ in range(100):
        one, other = (rng.integers(4, size=rng.integers(1, 6)).tolist() for _ in range(2))
        pool, places = np.array(one + other), range(len(one + other))
        splits = map(list, itertools.combinations(places, len(one)))
        us = np.array([u(pool[own], np.delete(pool, own)) for own in splits])
        tail = min((us <= u(one, other)).mean(), (us >= u(one, other)).mean())
        assert mann_whitney(one, other) == pytest.approx(min(1, 2 * tail))
    one, other = rng.normal(size=20), rng.normal(1, size=30)
    exact = mannwhitneyu(one, other, method="exact").pvalue
    assert mann_whitney(one, other) == pytest.approx(exact)


def test_the_table_has_the_quartiles_of_the_last_rows(report, command, runs):
    command("reeval", runs, "episodes=3")
    (odd, plain), notes = report("against=ME (run=normal)")
    assert (odd["method"], odd["seeds"], odd["evaluations"], notes) == (
        f"ME (run={ODD})",
        "4",
        "69",
        "",
    )
    trials = Study.read(runs / "study-archive-3.npz").trials[4:]
    for title, values in {
        "raw": [column(path, "qd_score")[-1] for path in (runs / "plain").iterdir()],
        "re-evaluated": [
            column(path, "reeval_qd_score")[-1] for path in (runs / "plain").iterdir()
        ],
        "corrected": [own.corrected()["qd_score"] for own in trials],
    }.items():
        found = [float(plain[f"{title} {part}"]) for part in ("q1", "median", "q3")]
        np.testing.assert_allclose(found, np.percentile(values, [25, 50, 75]))
        assert plain[f"{title} p"] == "" and 0 < float(odd[f"{title} p"]) <= 1


def test_a_title_has_one_number_in_every_table_and_figure(report, command, runs, capsys):
    shutil.rmtree(runs / "a,b=c")
    command("reeval", runs, "episodes=3")
    titles, *printed = (
        re.split("  +", line) for line in capsys.readouterr().out.splitlines()[-7:-2]
    )
    printed = dict(zip(titles, zip(*printed, strict=True), strict=True))
    (row,), figures = report()[0], plotted(command, capsys, runs)
    study = arrays(runs / "study-archive-3.npz")
    means = study["fitnesses"].astype(float).mean(axis=1)
    boxes = {axes.get_xlabel(): axes.lines[-1].get_xdata() for axes in figures["toy-study"].axes}
    expected = {
        "expected QD score": np.nansum(means, axis=1),
        "expected QD score with offset": np.nansum(means + 10, axis=1),
        "expected distance": np.nanmean(study["distances"], axis=(1, 2)),
        "expected max fitness": np.nanmax(means, axis=1),
    }
    assert list(boxes) == ["corrected QD score", *expected]
    assert np.median(boxes["corrected QD score"]) == pytest.approx(float(row["corrected median"]))
    for title, values in expected.items():
        np.testing.assert_allclose(list(map(float, printed[title])), values, rtol=1e-3)
        np.testing.assert_allclose(boxes[title], values, rtol=1e-5)
        assert float(row[f"{title} median"]) == pytest.approx(np.median(values), rel=1e-5)

    slowest = max(column(path, "total_time")[-1] for path in (runs / "plain").iterdir())
    ends = curve_ends(figures["toy-qd_score"])
    for title in ("raw", "re-evaluated"):
        median = float(row[f"{title} median"])
        np.testing.assert_allclose(ends[f"{title} QD score"], [[(69, median)], [(slowest, median)]])


def test_studies_of_different_sizes_are_neither_pooled_nor_tested_across(report, command, runs):
    command("reeval", runs / "a,b=c", "episodes=1")
    command("reeval", runs / "plain/1", "episodes=5")
    (_, plain), notes = report()
    assert plain["corrected median"] == "" and "only 1 of 4 seeds have a study" in notes
    command("reeval", runs / "plain", "episodes=2")
    command("reeval", runs / "a,b=c", "episodes=2", "starts=scored")
    table, notes = report()
    assert [(row["episodes"], row["corrected p"]) for row in table] == [("1", ""), ("2", "")]
    assert "not tested across" in notes
    command("reeval", runs / "plain", "episodes=1")
    table, notes = report()
    assert [row["episodes"] for row in table] == ["1", "1"] and notes == ""
    assert any(row["expected distance p"] for row in table)


def test_a_column_that_only_some_methods_have_is_blank_for_the_others(command, capsys):
    stored = [ROOT / "tests/stored/v1" / name for name in ("DCRL-ME", "ME")]
    table, _ = report_rows(command, capsys, *stored, "metric=dem_actor")
    found = {row["method"]: row["dem_actor median"] for row in table}
    assert (float(found["DCRL-ME"]), found["ME"]) == (column(stored[0], "dem_actor")[3], "")
    with pytest.raises(Refusal, match="has no column 'dem'"):
        command("report", *stored, "metric=dem")


def test_missing_unfinished_and_repeated_seeds_are_named_and_not_counted(report, train, runs):
    for seed in ("2", "3"):
        shutil.rmtree(runs / "plain" / seed)
    train(
        f"config={runs / 'plain/1/cfg.yaml'}", "seed=3", f"out={runs / 'plain/3'}", "max_time=1e-3"
    )
    shutil.copytree(runs / "plain/4", runs / "plain/4 copy")
    (runs / "queued").mkdir()
    shutil.copy(runs / "plain/4/cfg.yaml", runs / "queued")
    (_, plain), notes = report()
    assert plain["seeds"] == "2"
    for note in (
        "seed 2 missing; seed 3 unfinished, at generation 0 of 3",
        "4 copy repeats",
        "queued has saved nothing",
    ):
        assert note in notes


@pytest.mark.parametrize(
    ("change", "label"),
    [
        ("framework.n_centroids=20", "toy (n_centroids=20)"),
        ("task.episode_len=5", "toy (episode_len=5)"),
    ],
)
def test_runs_of_another_task_are_kept_apart(report, train, runs, change, label):
    train(f"config={runs / 'plain/1/cfg.yaml'}", "seed=5", change, f"out={runs / 'plain/5'}")
    rows, notes = report()
    assert {row["seeds"] for row in rows if row["task"] == label} == {"1"}
    assert len(rows) == 3 and f"kept apart: {label}" in notes


def test_names_stay_text():
    table = Table(["name", "n"], [[ODD, -1.5], ["=1+1,\n[a](b)", None]])
    assert table.csv().splitlines()[1:] == [f"{ODD},-1.5", '"\'=1+1,\\n[a](b)",']
    assert r"{}\textless{}b\textgreater{}\&50\%\_\$x\$\textbar{}\# & -1.5 \\" in table.latex()
    assert r"| &lt;b&gt;&amp;50%\_\$x\$\|# | -1.5 |" in table.markdown()
    assert r"[a]\(b)" in table.markdown() and len(table.text().splitlines()) == 3


def test_names_stay_text_in_figures_and_in_status(train, command, tmp_path, capsys):
    train(*small("ME"), "generations=0", "run=$a_b_c$", f"out={tmp_path}/a\x1b[2J")
    train(*small("ME"), "generations=0", "run=b\x01", f"out={tmp_path}/b")
    command("plot", tmp_path, "format=svg")
    pictures = [ElementTree.parse(path) and path.read_text() for path in tmp_path.glob("*/*.svg")]
    assert sum("ME (run=$a_b_c$)" in picture for picture in pictures) == 5
    capsys.readouterr()
    command("status", tmp_path)
    assert "a\\x1b[2J" in capsys.readouterr().out


def test_the_format_follows_the_files_name(command, runs, monkeypatch):
    monkeypatch.chdir(runs)
    for name, start in {
        "t.tex": "\\begin",
        "t.md": "| task",
        "t.csv": "task,",
        "t.txt": "coverage",
    }.items():
        command("report", "a,b=c", "plain", f"out={name}", "metric=coverage")
        assert (runs / name).read_text().startswith(start)


def cut(path):
    path.write_bytes(path.read_bytes()[:150])


@pytest.mark.parametrize("name", ["report", "plot"])
@pytest.mark.parametrize(
    ("file", "spoil", "cause"),
    [
        *((file, cut, "damaged") for file in ("reduced.npz", "metrics.csv", "runtime_env.json")),
        ("cfg.yaml", cut, "lacks"),
        ("cfg.yaml", lambda path: path.write_text("format_version: 99"), "format version 99"),
        ("reduced.npz", lambda path: np.savez(path, format_version=99), "format version 99"),
    ],
)
def test_a_damaged_or_newer_file_is_named(command, runs, name, file, spoil, cause):
    spoil(runs / "plain/3" / file)
    with pytest.raises(Refusal, match=f"plain/3/{file} .*{cause}"):
        command(name, runs)
    assert not (runs / "figures").exists()


def test_a_curve_interpolates_each_run_and_ends_with_the_slowest():
    slow = (np.array([0, 4, 8]), np.array([0.0, 40, 80]))
    quick = (np.array([0, 1, 2, 5]), np.array([10, np.nan, 20, 50]))
    places, (low, median, high) = quartile_curve([slow, quick], are_finished=False)
    assert (places.tolist(), median.tolist()) == ([0, 2, 5], [5, 20, 50])
    assert (low.tolist(), high.tolist()) == ([2.5, 20, 50], [7.5, 20, 50])
    places, (_, median, _) = quartile_curve([slow, quick], are_finished=True)
    assert (places.tolist(), median.tolist()) == ([0, 4, 5, 8], [5, 40, 50, 65])


def test_a_cells_outline_holds_the_points_nearest_to_its_centroid():
    bounds, rng = np.array([[0, -8], [30, 8]]), np.random.default_rng(0)
    centroids, points = (rng.uniform(*bounds, (n, 2)) for n in (40, 500))
    inside = [
        Outline(corners).contains_points(points) for corners in cell_outlines(centroids, bounds)
    ]
    nearest = np.linalg.norm(points - centroids[:, None], axis=2).argmin(axis=0)
    np.testing.assert_array_equal(inside, nearest == np.c_[:40])


@pytest.mark.parametrize(("size", "n_axes"), [(1, 2), (2, 3), (4, 13)])
def test_maps_show_the_fitnesses(command, capsys, runs, size, n_axes):
    path, centroids = runs / "plain/1/reduced.npz", np.random.default_rng(0).random((30, size))
    saved = arrays(path) | {"centroids": centroids, "descriptor_bounds": np.c_[:2] * np.ones(size)}
    write_arrays(path, saved)
    figure = plotted(command, capsys, path.parent)["toy-archive-ME"]
    raw, best = figure.axes[0], saved["fitnesses"].max()
    assert len(figure.axes) == n_axes
    if size == 1:
        assert max(bar.get_y() + bar.get_height() for bar in raw.patches) == pytest.approx(best)
    elif size == 2:
        opaque = raw.collections[0].get_facecolors()[:, 3] > 0
        np.testing.assert_array_equal(opaque, np.isfinite(saved["fitnesses"]))
    else:
        assert raw.collections[0].get_array().max() == best


@pytest.mark.slow
def test_plot_writes_every_figure_and_nothing_needs_mpi(command, runs, tmp_path):
    command("reeval", runs, "episodes=2")
    without_mpi = {"MPI4PY_LIBMPI": str(tmp_path / "libmpi.so")}
    assert run_job("plot", runs, "format=svg", env=without_mpi).stderr == ""
    assert "re-evaluated" in run_job("report", runs, env=without_mpi).stdout
    figures = sorted((runs / "figures").iterdir())
    assert [path.stem for path in figures] == [
        "grid",
        "toy-archive-ME_run=_b_50___x",
        "toy-archive-ME_run=normal",
        "toy-archives",
        "toy-qd_score",
        "toy-study",
        "toy-time",
    ]
    assert all(ElementTree.parse(path).getroot().tag.endswith("svg") for path in figures)
    for form in ("png", "pdf"):
        command("plot", runs / "plain/1", f"format={form}", f"out={tmp_path}")
    assert Image.open(tmp_path / "toy-qd_score.png").width > 1000
    assert (tmp_path / "toy-time.pdf").read_bytes().startswith(b"%PDF")
