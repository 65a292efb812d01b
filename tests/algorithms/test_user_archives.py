"""The archive of a user's task: its cells, the type of its fitness, and the notes on both."""

import dataclasses
import random

import numpy as np
import pytest

from refqd_mpi.algorithms.precision import precision_note
from refqd_mpi.archives.cell_table import offset_note
from refqd_mpi.archives.cells import read_cells
from refqd_mpi.job.console import log, show_notes
from refqd_mpi.tasks.functions import VectorTask
from tests.support.jobs import arrays, assert_same_run, column, replace

OWN = "tests.support.own_functions"
CVT = ("framework.n_centroids=100", "framework.n_init_cvt_samples=2000")
ONE_CELL = ("framework.grid_shape=[1]", "emitter.iso_sigma=0.05")


@pytest.fixture
def run(train, tmp_path, monkeypatch):
    # The note on idle cores depends on the machine, and is not about the archive.
    monkeypatch.setattr(log, "filters", [lambda note: "steps in Python" not in note.msg])

    def run(task, *words, out=None):
        out = tmp_path / (out or task)
        usual = [f"task={OWN}:{task}", f"out={out}", "emitter.env_batch_size=50", "generations=2"]
        assert train(*replace(usual, "chunk_size=50", *words)) == 0
        return out

    return run


@pytest.mark.parametrize("cells", [CVT, ["framework.grid_shape=[10,10]"]], ids=["cvt", "grid"])
def test_the_same_elites_fill_the_same_cells_in_any_units(run, capsys, cells):
    wanted = arrays(run("metres", *cells) / "archive.npz")
    filled = np.flatnonzero(np.isfinite(wanted["fitnesses"]))
    assert len(filled) > 30
    for task in ("millimetres", "nanometres"):
        run(task, *cells, "generations=1")
        found = arrays((out := run(task, *cells)) / "archive.npz")
        np.testing.assert_array_equal(found["genotypes"], wanted["genotypes"])
        for name in ("archive.npz", "reduced.npz"):
            homes = read_cells(out / name).locate(found["descriptors"][filled])
            np.testing.assert_array_equal(homes, filled)
    assert capsys.readouterr().err == ""


def test_a_run_that_began_with_unscaled_distance_keeps_it_and_says_so(run, capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("refqd_mpi.tasks.base.Task.cells_ignore_units", False)
        unbroken = run("millimetres", *CVT, "generations=4", out="unbroken")
        run("millimetres", *CVT)
    capsys.readouterr()
    show_notes()  # As in a new process.
    assert_same_run(unbroken, run("millimetres", *CVT, "generations=4"))
    assert "counts 1000 times as much as the narrowest" in capsys.readouterr().err
    assert "descriptor_scale" not in arrays(unbroken / "archive.npz")


@pytest.mark.parametrize(
    ("task", "cells", "notes"), [("timestamps", 10, 1), ("dates", 100, 0), ("dates", 200, 1)]
)
def test_bounds_that_float32_cannot_divide_into_cells_get_a_note(run, capsys, task, cells, notes):
    run(task, f"framework.grid_shape=[2,{cells}]")
    assert capsys.readouterr().err.count("descriptors are float32") == notes


def test_elites_below_the_offset_get_one_note_with_the_cure(run, capsys):
    run("cost", "framework.grid_shape=[50]", "generations=5")
    (note,) = capsys.readouterr().err.splitlines()
    assert "below -qd_offset" in note and note.endswith("is 0, and should be 11 or more")
    cured = run("cost_with_offset", "framework.grid_shape=[50]", "generations=5")
    assert capsys.readouterr().err == "" and (np.diff(column(cured, "qd_score")) >= 0).all()


@pytest.mark.parametrize(
    ("lowest", "offset", "cure"),
    [(-3, 3, None), (0.0, 0, None), (-3, 2.9, "3"), (-1234.5, 0, "1300"), (2.57, -4, "-2.5")],
)
def test_the_cure_is_rounded_up(lowest, offset, cure):
    note = offset_note(lowest, offset)
    assert note is None if cure is None else note.endswith(f"should be {cure} or more")


@pytest.mark.parametrize("task", ["shifted_in_float32", "shifted_in_jax"])
def test_fitnesses_that_float32_has_made_equal_get_one_note(run, capsys, task):
    run(task, *ONE_CELL, "generations=5")
    assert capsys.readouterr().err.count("float32 cannot tell") == 1


SPREAD = np.random.default_rng(0).random(100)


@pytest.mark.parametrize(
    ("fitness", "is_noted"),
    [
        (np.float32(1e8 - SPREAD), True),
        (np.float32(-1e6 - SPREAD), True),
        (np.float32(1e4 + SPREAD / 100), True),
        (np.float32(np.where(SPREAD < 0.3, 0, 1e8 + SPREAD)), True),
        (1e8 - SPREAD, False),
        (1e9 + np.floor(3 * SPREAD), False),
        (np.float32(1e4 + SPREAD), False),
        (np.float32(1e8 * SPREAD), False),
        (np.float32(1 + 3e-7 * SPREAD), False),
        (np.float32(1e6 + np.floor(3 * SPREAD)), False),
        (np.float32(1e5 + np.floor(6 * SPREAD) / 2), False),
        (np.float32(np.where(SPREAD < 0.9, -1e9, SPREAD)), False),
        *((np.full(100, value, np.float32), False) for value in (0, 0.1, 500, -1e6, -np.inf)),
        (np.float32([1e8]), False),
    ],
)
def test_only_a_large_constant_part_is_noted(fitness, is_noted):
    assert (precision_note(fitness) is not None) == is_noted


def test_an_emitter_may_use_the_global_generators_and_reuse_an_array(run):
    words = [f"emitter={OWN}:careless", "framework.grid_shape=[20]", "chunk_size=5"]
    unbroken = run("plain", *words, "generations=4", out="unbroken")
    run("plain", *words)
    np.random.seed(7)
    random.seed(7)
    assert_same_run(unbroken, run("plain", *words, "generations=4"))
    assert (np.diff(column(unbroken, "qd_score")) > 0).all()


def test_a_constant_in_a_float64_fitness_changes_no_ranking(run, capsys):
    run("shifted", *ONE_CELL, "generations=5")
    plain, shifted = (run(task, *ONE_CELL, "generations=30") for task in ("plain", "shifted"))
    assert capsys.readouterr().err == ""
    elite = arrays(shifted / "archive.npz")
    np.testing.assert_array_equal(elite["genotypes"], arrays(plain / "archive.npz")["genotypes"])
    assert np.linalg.norm(elite["genotypes"][0] - 0.5) < 0.05
    best = 1e8 + column(plain, "max_fitness")
    np.testing.assert_array_equal(column(shifted, "max_fitness"), best)
    assert elite["fitnesses"].tolist() == [best[-1]]
    history = arrays(shifted / "reduced.npz")
    np.testing.assert_array_equal(history["history_fitnesses"][:, 0], best[::10])
    np.testing.assert_array_equal(history["reeval_history_fitnesses"][:, 0], best[:1])


def test_a_run_that_began_in_float32_goes_on_in_it(run, monkeypatch):
    spec, words = VectorTask.spec.fget, ["framework.grid_shape=[20]", "task.log_period=1"]
    with monkeypatch.context() as patch:
        narrow = property(lambda task: dataclasses.replace(spec(task), fitness_dtype=np.float32))
        patch.setattr(VectorTask, "spec", narrow)
        unbroken = run("plain", *words, "generations=6", out="unbroken")
        run("plain", *words)
    assert_same_run(unbroken, run("plain", *words, "generations=6"))
    assert arrays(unbroken / "archive.npz")["fitnesses"].dtype == np.float32
