"""What `report` and `plot` pool and test, for GPI and the GA. The runs are edited stored ones."""

import csv
import shutil
from functools import partial

import numpy as np
import pytest
import yaml

from refqd_mpi.common.storage import write_arrays
from tests.support.jobs import ROOT, arrays, rows
from tests.support.tables import curve_ends, plotted, report_rows


@pytest.fixture
def copy(tmp_path):
    def copy(stored, seed, columns=(), **settings):
        """Add a run with these framework settings, and these columns in its metrics.csv."""
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        shutil.copytree(ROOT / "tests/stored/v1" / stored, folder)
        shutil.rmtree(folder / "checkpoints")
        config = yaml.safe_load((folder / "cfg.yaml").read_text())
        config["framework"] |= settings
        (folder / "cfg.yaml").write_text(yaml.safe_dump(config | {"seed": seed}))
        table = rows(folder)
        for name, values in dict(columns).items():
            table = [row | {name: value} for row, value in zip(table, values, strict=True)]
        with open(folder / "metrics.csv", "w", newline="") as file:
            csv.writer(file).writerows([table[0], *(row.values() for row in table)])
        return folder

    return copy


@pytest.fixture
def report(command, capsys, tmp_path):
    return partial(report_rows, command, capsys, tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        {"gamma": 0.9},
        {"ref_point": [0.0, -50.0]},
        {"num_eval_weights_for_front": 9},
        {"num_eval_episodes_for_front": 3},
        {"num_eval_weights_for_eval": 9},
    ],
    ids=str,
)
def test_fronts_on_different_scales_are_of_different_tasks(copy, report, change):
    copy("GPI-PD", 1), copy("GPI-PD", 2, **change)
    table, notes = report()
    assert len({row["task"] for row in table}) == 2 and f"{next(iter(change))}=" in notes
    assert [(row["method"], row["hypervolume p"]) for row in table] == [("GPI-PD", "")] * 2


def test_the_true_front_counts_by_its_points_and_a_newer_setting_by_its_default(copy, report):
    copy("GPI-PD", 1), copy("GPI-PD", 2, true_front="front.csv", save_interval=0)
    path = copy("GPI-PD", 3, true_front="front.csv") / "reduced.npz"
    write_arrays(path, arrays(path) | {"true_front": arrays(path)["true_front"][1:]})
    old = copy("GPI-PD", 4) / "cfg.yaml"
    old.write_text(old.read_text().replace("  keep_best: false\n", ""))
    assert "keep_best" not in old.read_text()
    table, _ = report()
    assert sorted((row["method"], row["seeds"]) for row in table) == [
        ("GPI-PD", "1"),
        ("GPI-PD", "3"),
    ]


def test_with_keep_best_both_show_the_kept_and_the_last(copy, report, command, capsys, tmp_path):
    # front.npz is of step 80, so that any of these may be the kept one.
    measured = {"hypervolume": ["", 50, 301, "", 178], "expected_utility": ["", 9, 7, "", 8]}
    copy("GPI-PD", 1, measured, keep_best=True)
    (row,), _ = report()
    ends = curve_ends(plotted(command, capsys, tmp_path)["deep-sea-treasure-v0-expected_utility"])
    for title, value in {
        "hypervolume": 178,
        "hypervolume (kept best)": 301,
        "expected_utility": 8,
        "expected_utility (kept best)": 7,
    }.items():
        drawn = [own[0][1] for own in ends[title.replace("_", " ")]]
        assert [float(row[f"{title} median"]), *drawn] == [value] * 3


def test_an_early_measurement_is_not_tested_against_a_final_one(copy, report):
    copy("GPI-PD", 1), copy("GPI-PD", 1, {"hypervolume": ["", "", "", 5, 6]}, eval_mo_freq=20)
    table, notes = report()
    assert [row["hypervolume p"] for row in table] == ["", ""]
    assert "hypervolume score is of generation 3, and the run ended at 4" in notes
    assert sorted(row["expected_utility p"] for row in table) == ["", "1.0"]


def add_test(folder, episodes, score):
    arrays = {
        "scores": np.full((1, episodes), score),
        "slots": np.zeros(1),
        "fittest": np.zeros(()),
    }
    write_arrays(folder / f"generations/4/test-{episodes}.npz", arrays | {"numerics": np.array("")})


def test_an_inherited_fitness_is_not_tested_against_a_plain_one(copy, report):
    for seed in (1, 2):
        add_test(copy("GA", seed), 2, seed)
        add_test(copy("GA", seed, fit_transfer=True), 2, 10 * seed)
    table, notes = report()
    assert [row["fitnesses_max p"] for row in table] == ["", ""] and "not tested across" in notes
    assert sorted(row["score p"] for row in table) == ["", "1.0"]
    assert float(table[0]["tested p"]) == pytest.approx(2 / 6)


def test_the_gas_tests_are_pooled_at_one_number_of_episodes(
    copy, report, command, capsys, tmp_path
):
    first, second = copy("GA", 1), copy("GA", 2)
    add_test(first, 9, 100.0), add_test(second, 2, 3.0)
    (row,), notes = report()
    assert "tested median" not in row and "which have episodes=2, 9" in notes
    add_test(first, 2, 1.0)
    (row,), _ = report()
    assert (row["episodes"], row["tested median"]) == ("2", "2.0")
    (line,) = plotted(command, capsys, tmp_path)["Pendulum-v1-tests"].axes[0].lines
    assert line.get_ydata().tolist() == [2]
