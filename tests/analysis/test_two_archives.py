"""`load`, `reeval`, `render` and `report` on archive.npz and measured.npz."""

import re
import shutil

import numpy as np
import pytest

import refqd_mpi
from refqd_mpi.analysis.study import Study
from refqd_mpi.common.errors import Refusal
from refqd_mpi.tasks.base import Video
from tests.support.jobs import ROOT, arrays, column, small
from tests.support.tables import report_rows
from tests.support.toy import Toy

pytestmark = [pytest.mark.hasty, pytest.mark.usefixtures("one_core")]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, world, catalog):
    """The last measurement is of generation 3, and the trunk has moved on since."""
    from refqd_mpi.cli.train import run

    folder, words = tmp_path_factory.mktemp("trained"), ["generations=4", "task.random_starts=true"]
    rate = "emitter.representation_learning_rate=0.05"
    run(world, [*small("Ref-PGA-ME"), *words, rate, f"out={folder / 'shared'}"], catalog)
    run(world, [*small("ME"), *words, f"out={folder / 'plain'}"], catalog)
    return folder


@pytest.fixture
def runs(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "runs")


def test_the_measured_elites_earn_the_reported_scores(command, runs, capsys):
    command("reeval", runs, "episodes=1", "starts=scored", "archive=measured")
    output = capsys.readouterr()
    command("reeval", runs / "shared", "episodes=1", "starts=scored")
    (measured,) = Study.read(runs / "study-archive-1-measured-scored.npz").trials
    (stored,) = Study.read(runs / "shared/study-archive-1-scored.npz").trials
    titles = {"qd_score": "expected QD score with offset", "max_fitness": "expected max fitness"}
    for name, own in titles.items():
        reported = column(runs / "shared", f"reeval_{name}")[3]
        assert measured.expected()[own] == pytest.approx(reported, rel=1e-9)
        assert measured.corrected()[name] == pytest.approx(reported, rel=1e-9)
        assert stored.expected()[own] != pytest.approx(reported, rel=1e-4)
    assert "each elite in measured.npz" in output.out and "re-evaluated QD score" in output.out
    assert "raw" not in output.out
    for note in ("measured.npz: plain", "is of generation 3", "archive=stored"):
        assert note in output.err
    output = capsys.readouterr()
    assert "each elite in archive.npz" in output.out and "archive=measured" in output.err


def test_the_studies_of_the_two_are_kept_apart(command, runs, capsys):
    command("reeval", runs, "episodes=2")
    with pytest.raises(Refusal, match="holds a study with mode=archive archive=stored"):
        command("reeval", runs, "episodes=2", "archive=measured", f"out={runs}/study-archive-2.npz")
    command("reeval", runs, "episodes=2", "archive=measured")
    (plain, shared), _ = report_rows(command, capsys, runs)
    for mark, name in (("", "study-archive-2"), (" (measured)", "study-archive-2-measured")):
        fitnesses = arrays(runs / f"{name}.npz")["fitnesses"][-1].astype(float)
        expected = np.nansum(fitnesses.mean(axis=0))
        assert float(shared[f"expected QD score{mark} median"]) == pytest.approx(expected)
    assert plain["expected QD score (measured) median"] == shared["corrected (measured) p"] == ""


def test_render_shows_the_best_reported_policy(command, runs, capsys, monkeypatch):
    from PIL import Image

    monkeypatch.setattr(Toy, "video", lambda *_: Video(1, 1.0, lambda _: Image.new("RGB", (2, 2))))
    command("render", runs / "shared", "archive=measured")
    output = capsys.readouterr()
    cell, fitness = re.search(
        r"measured.npz, generation 3\ncell (\d+): fitness (\S+),", output.out
    ).groups()
    assert float(fitness) == pytest.approx(column(runs / "shared", "reeval_max_fitness")[3], 1e-6)
    assert "stored fitness" not in output.err
    assert (runs / f"shared/figures/measured-cell-{cell}.gif").exists()
    command("render", runs / "shared")
    output = capsys.readouterr()
    assert "archive.npz, generation 4" in output.out and "archive=measured" in output.err


def test_load_says_which_it_has_unless_one_was_named(command, runs, capsys):
    for choice, file in (
        (None, "archive.npz"),
        ("stored", "archive.npz"),
        ("measured", "measured.npz"),
    ):
        run, saved = refqd_mpi.load(runs / "shared", archive=choice), arrays(runs / "shared" / file)
        assert run.file == file and file in repr(run)
        assert run.policy().index == saved["fitnesses"].argmax()
        np.testing.assert_equal(run.archive, saved)
    assert capsys.readouterr().err.count("load(..., archive='measured')") == 1
    assert run.archive["fitnesses"].max() == pytest.approx(run.metrics["reeval_max_fitness"][3])


@pytest.mark.parametrize(
    ("stored", "cause"),
    [("Ref-PGA-ME", "an earlier release stored never had one"), ("ME", "only a run with a shared")],
)
def test_a_run_without_the_file_is_refused(command, stored, cause):
    folder = ROOT / "tests/stored/v1" / stored
    for name in ("reeval", "render"):
        with pytest.raises(Refusal, match=cause):
            command(name, folder, "archive=measured")
    with pytest.raises(ValueError, match=cause):
        refqd_mpi.load(folder, archive="measured")
