"""`reeval` and `render` on another task than the run's."""

import re
from pathlib import Path

import numpy as np
import pytest

from refqd_mpi.analysis.study import Study
from refqd_mpi.common.errors import Refusal
from tests.support.jobs import TWO_NODES, arrays, run_job, small, snapshot
from tests.support.tables import plotted, report_rows

pytestmark = [pytest.mark.usefixtures("one_core", "functions"), pytest.mark.hasty]
FUNCTIONS = """
import numpy as np
from refqd_mpi import FunctionTask

def bowl(centre: float = 0.0, reach: float = 1.0, dimensions: int = 2, size: int = 4):
    return FunctionTask(
        function=lambda x: (-((x - centre) ** 2).sum(), x[:dimensions]),
        size=size,
        bounds=(-reach, reach),
        descriptor_bounds=[(-1, 1)] * dimensions,
        qd_offset=20 + centre,
    )

slope = FunctionTask(
    function=lambda x: (1 * x.sum(), x[:2]), size=4, bounds=(-1, 1), descriptor_bounds=[(-1, 1)] * 2
)

def torn(shift: float = 0.0):
    return FunctionTask(
        function=lambda x: ([x[2] + shift * x[3], -x[2]], x[:2]),
        size=4,
        bounds=(-1, 1),
        descriptor_bounds=[(-1, 1)] * 2,
        reference_point=(-9 - shift, -9),
    )
"""
SMALL = ["emitter.env_batch_size=40", "generations=3", "framework.n_init_cvt_samples=500"]
BOWL = ["task=functions:bowl", "framework.grid_shape=[2,2]", *SMALL]


@pytest.fixture
def functions(write):
    write("functions", FUNCTIONS)


@pytest.fixture
def genotypes(train):
    train(*BOWL, "out=runs/1")
    return arrays("runs/1/archive.npz")["genotypes"]


def test_scores_offset_and_tables_are_those_of_the_changed_task(genotypes, command, capsys):
    before = snapshot(Path("runs/1"))
    command("reeval", "runs", "episodes=2")
    capsys.readouterr()
    command("reeval", "runs", "episodes=2", "task.reach=0.125", "task.centre=-0.5")
    wanted = -((genotypes.clip(-0.125, 0.125) + 0.5) ** 2).sum(axis=1)
    saved = arrays("runs/study-archive-2-centre=-0.5,reach=0.125.npz")
    np.testing.assert_allclose(saved["fitnesses"][0], [wanted] * 2, rtol=1e-6)
    titles, values = (re.split("  +", x) for x in capsys.readouterr().out.splitlines()[-4:-2])
    printed, champion = dict(zip(titles, values, strict=True)), saved["stored_fitnesses"].argmax()
    assert int(printed["best cell"]) == wanted.argmax() != champion
    assert float(printed["expected fitness of the run's best"]) == pytest.approx(
        wanted[champion], 1e-3
    )

    (row,), _ = report_rows(command, capsys, "runs")
    own, changed = (float(row[f"corrected{x} median"]) for x in ("", " (centre=-0.5, reach=0.125)"))
    assert own == pytest.approx(80 - (genotypes**2).sum())
    assert changed == pytest.approx(78 + wanted.sum())
    assert snapshot(Path("runs/1")) == before
    figures = plotted(command, capsys, "runs", "names={'centre=-0.5, reach=0.125': moved}")
    maps = figures["functions_bowl-archive-ME"].axes
    assert [axes.get_title() for axes in maps if "moved" in axes.get_title()] == [
        "corrected\nmoved"
    ]


def test_another_descriptor_gets_cells_of_its_own_and_no_distance(genotypes, command):
    command("reeval", "runs", "episodes=1", "task.dimensions=1")
    (trials,) = Study.read(Path("runs/study-archive-1-dimensions=1.npz")).trials
    assert sorted(trials.centroids[:, 0]) == pytest.approx([-0.75, -0.25, 0.25, 0.75], abs=0.1)
    cells = np.abs(genotypes[:, :1] - trials.centroids.T).argmin(axis=1)
    fitness = -(genotypes**2).sum(axis=1)
    wanted = sum(20 + fitness[cells == cell].max() for cell in set(cells))
    assert trials.corrected()["qd_score"] == pytest.approx(wanted)
    assert "expected distance" not in trials.expected()


def test_render_chooses_by_the_other_tasks_scores(genotypes, command, capsys):
    command("render", "runs/1", "task=functions:slope")
    cell, fitness = re.search(r"cell (\d+): fitness (\S+),", capsys.readouterr().out).groups()
    assert int(cell) == genotypes.sum(axis=1).argmax()
    assert float(fitness) == pytest.approx(genotypes.sum(axis=1).max())
    assert len(list(Path("runs/1/figures").glob(f"cell-{cell}-functions_slope*.gif"))) == 1
    command("render", "runs/1", "task.dimensions=3", "descriptor=[0,0,1]")
    nearest = np.linalg.norm(genotypes[:, :3] - [0, 0, 1], axis=1).argmin()
    assert f"cell {nearest}: " in capsys.readouterr().out


def test_momes_members_get_the_other_reference_point_and_are_chosen_anew(train, command, capsys):
    train("task=functions:torn", "emitter=MOME", "framework.grid_shape=[1,1]", *SMALL, "out=mome")
    x = arrays("mome/archive.npz")["genotypes"].astype(float)
    first, second = x[:, 2] + 5 * x[:, 3], -x[:, 2]
    command("reeval", "mome", "episodes=1", "task.shift=5")
    (trials,) = Study.read(Path("mome/study-fronts-1-shift=5.npz")).trials
    order = np.argsort(-first)
    heights = np.diff(np.maximum.accumulate(second[order]), prepend=-9)
    assert trials.corrected()["moqd_score"] == pytest.approx((first[order] + 14) @ heights)
    command("render", "mome", "task.shift=5", "weight=[1,0]")
    assert f"cell 0 member {first.argmax()} " in capsys.readouterr().out


def test_an_edit_to_the_other_task_is_neither_reused_nor_pooled(train, command, write, capsys):
    train(*BOWL, "seed=[1,2]", "out=runs")
    write("other", FUNCTIONS)
    words = ["episodes=1", "task=other:slope"]
    command("reeval", "runs/1", *words)
    write("other", FUNCTIONS.replace("1 * x", "2 * x"))
    with pytest.raises(Refusal, match="computed something else"):
        command("reeval", "runs/1", *words)
    command("reeval", "runs/2", *words)
    (row,), notes = report_rows(command, capsys, "runs")
    assert not any("slope" in title for title in row)
    assert notes.count("only 1 of 2 seeds have a study (other:slope, version") == 2


@pytest.mark.slow
def test_a_shared_trunk_plays_a_longer_episode_alike_on_three_ranks(train, command):
    train(*small("Ref-PGA-ME"), "task.episode_len=5", "generations=1", "out=ref")
    words = ["ref", "episodes=3", "task.episode_len=9"]
    command("reeval", *words, "out=one.npz")
    run_job("reeval", *words, "out=three.npz", ranks=3, env=TWO_NODES, forked=True, cwd=Path.cwd())
    (one,), (three,) = (Study.read(Path(name)).trials for name in ("one.npz", "three.npz"))
    np.testing.assert_array_equal(one.fitnesses, three.fitnesses)
    assert one.live_steps > 5 * one.played


@pytest.mark.parametrize("name", ["reeval", "render"])
def test_what_does_not_fit_is_refused_with_both_sides(genotypes, train, command, name):
    cases = {
        "task.size=5": "with vectors of 4 values, and task=functions:bowl has vectors of 5",
        "task=hopper_uni": "are for functions:bowl, .* task=hopper_uni",
        "task=functions:torn": "have 1 objective, and task=functions:torn has 2",
        "task.center=1": "Did you mean task.centre",
    }
    before = snapshot(Path("runs"))
    for word, message in cases.items():
        with pytest.raises(Refusal, match=message):
            command(name, "runs/1", word)
    assert snapshot(Path("runs")) == before
    with pytest.raises(Refusal, match="is a run of framework=GA; leave out task"):
        command(name, Path(__file__).parents[1] / "stored/v1/GA", "task.episode_len=3")
