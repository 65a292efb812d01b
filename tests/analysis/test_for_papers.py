"""The grid, the archives side by side and the table of several metrics, against the runs' files."""

import re
import shutil
import subprocess
from functools import partial

import numpy as np
import pytest
from matplotlib import colormaps
from matplotlib.text import Text

from refqd_mpi.analysis.figures.maps import Map, side_by_side
from refqd_mpi.analysis.figures.style import house_style
from refqd_mpi.analysis.names import Names
from refqd_mpi.analysis.samples import Sample
from refqd_mpi.analysis.summary import _cells, _sign
from refqd_mpi.analysis.tables import Score, Table
from refqd_mpi.common.errors import Refusal
from tests.support.jobs import ROOT, arrays, column, small
from tests.support.requirements import needs
from tests.support.tables import plotted, report_rows

pytestmark = pytest.mark.hasty
NOISY, EXACT = "toy (random_starts=true)", "toy (random_starts=false)"
NAMES = f"names={{ME (run=b): Ours, ME (run=a): Theirs, {NOISY}: Noisy, {EXACT}: Exact}}"
METRICS = ("qd_score", "coverage", "max_fitness")
SEEDS = ("1", "2", "3")


@pytest.fixture(scope="module")
def trained(tmp_path_factory, world, catalog):
    from refqd_mpi.cli.train import run

    folder = tmp_path_factory.mktemp("papers")
    for task, starts in (("Noisy", "true"), ("Exact", "false")):
        for method, label, sigma in (("Theirs", "a", 0.01), ("Ours", "b", 0.5)):
            words = [f"task.random_starts={starts}", f"run={label}", f"emitter.iso_sigma={sigma}"]
            out = f"out={folder / task / method}"
            run(world, [*small("ME"), *words, "generations=3", "seed=[1,2,3]", out], catalog)
    return folder


@pytest.fixture
def runs(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "runs")


@pytest.fixture
def plot(command, capsys):
    return partial(plotted, command, capsys)


@pytest.fixture
def report(command, capsys):
    def report(*words):
        capsys.readouterr()
        assert command("report", *words) == 0
        return capsys.readouterr()

    return report


def final(folder, name):
    return [column(folder / seed, name)[-1] for seed in SEEDS]


def corrected_cells(folder, seed):
    """Each elite's mean fitness, in the cell nearest to its mean descriptor, by brute force."""
    study, row = arrays(folder / "study-archive-2.npz"), SEEDS.index(seed)
    means, best = study["fitnesses"][row].astype(float).mean(axis=0), np.full(30, -np.inf)
    for elite in np.flatnonzero(np.isfinite(means)):
        offsets = study["centroids"][row] - study["descriptor_sums"][row, elite] / 2
        cell = np.linalg.norm(offsets, axis=1).argmin()
        best[cell] = max(best[cell], means[elite])
    return best


def qd_score(cells):
    return (cells[np.isfinite(cells)] + 10).sum()


def study(command, *folders):
    for folder in folders:
        command("reeval", folder, "episodes=2")


def test_the_grid_has_tasks_by_metrics_one_legend_and_the_corrected_scores(plot, command, runs):
    study(command, runs / "Noisy/Ours")
    figure = plot(runs, NAMES)["grid"]
    grid, (legend,) = np.reshape(figure.axes, (3, 2)), figure.legends
    assert [text.get_text() for text in legend.texts] == ["Ours", "Theirs"]
    assert [axes.get_title() for axes in grid[0]] == ["Noisy", "Exact"]
    assert grid[1, 0].get_ylabel().split() == ["re-evaluated", "coverage", "(%)"]
    for (row, place), axes in np.ndenumerate(grid):
        for line, key, method in zip(
            axes.lines, legend.get_lines(), ("Ours", "Theirs"), strict=True
        ):
            ends = final(runs / ("Noisy", "Exact")[place] / method, f"reeval_{METRICS[row]}")
            assert (line.get_ydata()[-1], line.get_color()) == (np.median(ends), key.get_color())
    assert [len(axes.child_axes) for axes in grid[0]] == [1, 0]
    (mark,) = grid[0, 0].child_axes[0].lines
    scores = [qd_score(corrected_cells(runs / "Noisy/Ours", seed)) for seed in SEEDS]
    assert mark.get_ydata() == pytest.approx([np.median(scores)])


def test_nothing_repeats_on_a_task_without_noise(plot, report, command, train, runs):
    cells = ["framework.n_centroids=30", "framework.n_init_cvt_samples=600"]
    length = ["task.log_period=1", "emitter.reeval_factor=3", "generations=3"]
    train("task=arm", *cells, *length, "seed=[1,2]", f"out={runs / 'arm'}")
    study(command, runs)  # Its file lies above the folder that is shown.
    figures = plot(runs / "arm")
    assert [axes.get_ylabel() for axes in figures["arm-qd_score"].axes] == ["QD score", ""]
    archive, _bar = figures["arm-archive-ME"].axes
    assert archive.get_title().startswith("raw = corrected")
    assert len(figures["arm-study"].axes) == 4
    titles, row = report(runs / "arm/1").out.splitlines()[3:5]
    assert titles.endswith("  raw = re-evaluated = corrected  episodes") and "[" not in row
    assert len(plot(runs / "Noisy/Ours")["toy-archive-ME"].axes) == 4


def test_a_stale_measurement_does_not_stand_for_the_run(plot, train, runs):
    train(f"config={runs / 'Noisy/Ours/1/cfg.yaml'}", "generations=5")
    axes = plot(runs / "Noisy/Ours/1", "x=n_iters")["grid"].axes[0]
    assert (axes.get_ylabel(), axes.lines[0].get_xdata()[-1]) == ("raw QD score", 5)


def test_archives_share_a_scale_and_are_corrected_once_all_are_studied(plot, command, runs):
    folder, words = runs / "Noisy", ["names={ME (run=b): Ours, descriptor 2: height}"]
    study(command, folder / "Ours")
    assert "re-evaluated fitness" in plot(folder)["toy-archives"].axes[-1].get_ylabel()
    assert len(plot(folder, "score=corrected")["toy-archives"].axes) == 2
    study(command, folder / "Theirs")
    *maps, bar = plot(folder, *words)["toy-archives"].axes
    assert [axes.get_title() for axes in maps] == ["Ours", "ME (run=a)"]
    assert (maps[0].get_xlabel(), maps[0].get_ylabel()) == ("descriptor 1", "height")
    medians = np.ma.masked_invalid(
        [
            sorted((corrected_cells(folder / method, seed) for seed in SEEDS), key=qd_score)[1]
            for method in ("Ours", "Theirs")
        ]
    )
    assert bar.get_ylim() == pytest.approx((medians.min(), medians.max()))
    expected = colormaps["viridis"]((medians - medians.min()) / np.ma.ptp(medians))
    drawn = [axes.collections[0].get_facecolors() for axes in maps]
    np.testing.assert_allclose(drawn, expected, atol=0.02)


def test_each_cell_of_a_grid_of_four_dimensions_has_its_square():
    shape = np.array([2, 3, 4, 5])
    places = np.indices(shape).reshape(4, -1).T
    saved = {"centroids": (places + 0.5) / shape, "descriptor_bounds": np.c_[:2] * np.ones(4)}
    scores = places @ [1000.0, 100, 10, 1]
    axes, _ = side_by_side([Map("", scores, saved)], "abcd", "", "", None).axes
    squares = axes.collections[0].get_array()
    assert squares.shape == (3 * 5, 2 * 4) and squares[2 * 5 + 4, 1 * 4 + 3] == 1234
    assert sorted(squares.flat) == sorted(scores) and axes.get_xlabel() == "a\nin each block: c"


@pytest.mark.slow
def test_long_names_stay_on_a_narrow_page_and_titles_can_go(plot, command, runs):
    study(command, runs / "Noisy")
    long = "names={ME (run=a): Policy gradient assisted MAP-Elites with a shared trunk and $more$}"
    for name, figure in plot(runs / "Noisy", long, "titles=false", "width=3.4").items():
        with house_style():
            figure.draw_without_rendering()
            box = figure.get_tightbbox()
        assert figure.get_figwidth() == 3.4, name
        assert min(*box.min, *(figure.get_size_inches() - box.max)) > -0.01, name
        texts = (text.get_text() for text in figure.findobj(Text) if text.get_visible())
        assert not any("toy" in text for text in texts), name


def test_the_table_has_the_best_of_each_task_and_metric_in_bold(report, command, runs):
    study(command, runs / "Noisy/Ours", runs / "Noisy/Theirs")
    lines = report(runs, NAMES, "format=markdown", f"metric={','.join(METRICS)}").out.splitlines()
    titles, _, *rows = (line[2:-2].split(" | ") for line in lines)
    assert titles == ["task", "method", "score", "QD score", "coverage (%)", "max fitness"]
    assert [row[:3] for row in rows[::3]] == [
        ["Noisy", "Ours", "corrected"],
        ["Exact", "Theirs", "re-evaluated"],
    ]
    methods = ("Ours", "Theirs")
    noisy = [[qd_score(corrected_cells(runs / "Noisy" / x, s)) for s in SEEDS] for x in methods]
    checks = [(rows[:2], 3, noisy)] + [
        (rows[2:], 3 + number, [final(runs / "Exact" / x, metric) for x in methods])
        for number, metric in enumerate(METRICS)
    ]
    for rivals, place, values in checks:
        quartiles = np.percentile(values, [50, 25, 75], axis=1).T
        found = [list(map(float, re.findall(r"-?[\d.]+", row[place]))) for row in rivals]
        np.testing.assert_allclose(found, quartiles, atol=1e-3 * np.abs(quartiles).max())
        is_best = quartiles[:, 0] == quartiles[:, 0].max()
        assert [row[place].startswith("**") for row in rivals] == is_best.tolist()


@pytest.mark.parametrize(
    ("metric", "terms", "bold"),
    [
        ("reeval_qd_score", "", [False, True]),
        ("dem_actor", "", [True, False]),
        ("emitter/sigma", "", [False, False]),
        ("qd_score", "9 episodes", [False, False]),
    ],
)
def test_bold_needs_a_direction_and_equal_terms(metric, terms, bold):
    samples = {"a": Sample([1, 2, 9], ""), "b": Sample([3, 3, 3], terms)}
    assert [x.is_best for x in _cells("", samples, _sign(metric), None)[""].values()] == bold


def test_a_csv_of_several_metrics_has_each_ones_rows(command, capsys, runs):
    rows = partial(report_rows, command, capsys, runs, NAMES, "against=ME (run=a)")
    assert rows("metric=[qd_score,coverage]")[0] == [
        {"metric": metric} | row for metric in METRICS[:2] for row in rows(f"metric={metric}")[0]
    ]
    assert [bool(row["raw p"]) for row in rows()[0]] == [True, False] * 2


def test_booktabs_on_paper():
    rows = [
        ["a_b", "[x]", Score("-1,200", "[-1,300, 5]", True)],
        ["a_b", "y", None],
        ["c", "y", Score("2", "", False)],
    ]
    assert Table(["task", "method", "%"], rows).booktabs().splitlines() == [
        r"\begin{tabular}{llr@{\,}l}",
        r"\toprule",
        r"{}task & method & \multicolumn{2}{c}{\%} \\",
        r"\midrule",
        r"{}a\_b & [x] & \textbf{$-$1\,200} & {\scriptsize [$-$1\,300, 5]} \\",
        r"{} & y &  & \\",
        r"\midrule",
        r"{}c & y & 2 & {\scriptsize } \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


@needs("pdflatex")
def test_latex_sets_the_table_of_every_framework(command, runs, tmp_path):
    stored = [ROOT / "tests/stored/v1" / name for name in ("GA", "GPI-PD")]
    for folder in stored:
        shutil.copytree(folder, runs / folder.name)
    words = [r"names={ME (run=a): '[\%$&_#{'}", "against=ME (run=b)", "format=booktabs"]
    command("report", runs, *words, f"out={tmp_path / 'table.tex'}")
    page = (
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    )
    program = ["pdflatex", "-halt-on-error", "-draftmode", page]
    subprocess.run(program, cwd=tmp_path, check=True, stdin=subprocess.DEVNULL, timeout=60)
    assert (tmp_path / "table.tex").read_text().count(r"\toprule") == 3


def test_names_are_read_as_yaml_as_hydra_writes_them_or_from_a_file(tmp_path):
    (tmp_path / "names.yaml").write_text("my.file:one: no\nME (sigma=0.1): 1e3\n")
    for text in (
        "{my.file:one: no, ME (sigma=0.1): 1e3}",
        "{my.file:one:no,ME (sigma=0.1):1e3}",
        str(tmp_path / "names.yaml"),
    ):
        assert Names.read(text).given == {"my.file:one": "no", "ME (sigma=0.1)": "1e3"}


@pytest.mark.parametrize("name", ["report", "plot"])
@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("names={ME (run=c): x}", r"'ME \(run=c\)', which is nothing .* Did you mean ME \(run="),
        ("names={ME (run=a): x, ME (run=b): x}", r"both ME \(run=a\) and ME \(run=b\) 'x'"),
        ("names={toy}", "should give 'toy' a name"),
        ("names={toy: [", "cannot be read"),
        ("names=absent.yaml", "cannot read .*absent.yaml"),
        ("score=corrected", "no run here has that score; reeval"),
        ("metric=qd_score,covrage", "no column 'covrage'"),
    ],
)
def test_bad_input(command, trained, name, word, message):
    with pytest.raises(Refusal, match=message):
        command(name, trained / "Noisy", word)
    assert not (trained / "Noisy/figures").exists()
