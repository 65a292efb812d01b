"""`init=RUN`: another run's elites as generation 0."""

import json
import shutil

import numpy as np
import pytest

from refqd_mpi.common.errors import Refusal
from refqd_mpi.run import loop
from tests.support.contract import tiny
from tests.support.jobs import (
    TWO_NODES,
    arrays,
    assert_same_run,
    column,
    replace,
    run_job,
    small,
    snapshot,
)

pytestmark = [pytest.mark.usefixtures("one_core", "write"), pytest.mark.hasty]
FUNCTIONS = """
from refqd_mpi import FunctionTask

def bowl(centre: float = 0.0, reach: float = 1.0, first: int = 0, size: int = 4):
    return FunctionTask(
        function=lambda x: (-((x - centre) ** 2).sum(), x[first : first + 2]),
        size=size,
        bounds=(-reach, reach),
        descriptor_bounds=[(-1, 1), (-1, 1)],
        qd_offset=20,
    )

far = FunctionTask(
    function=lambda x: (-(x**2).sum(), x[:2]),
    size=4,
    bounds=None,
    start=50.0,
    descriptor_bounds=[(-1, 1), (-1, 1)],
    qd_offset=1e5,
)
"""
BOWL = ["task=functions:bowl", "emitter=ME", "emitter.env_batch_size=7"]


def elites(path, name="genotypes"):
    saved = arrays(path)
    return saved[name][np.isfinite(saved["fitnesses"])]


@pytest.fixture
def old(train, write):
    """A run on a function, with several batches' worth of elites."""
    write("functions", FUNCTIONS)
    train(*BOWL, "framework.grid_shape=[6,6]", "generations=30", "emitter.iso_sigma=0.3", "out=old")
    genotypes = elites("old/archive.npz")
    assert len(genotypes) > 21
    return genotypes


def test_generation_0_is_the_elites_on_the_new_task_descriptor_and_cells(train, old, capsys):
    task = ["task.centre=0.5", "task.first=2", "task.reach=0.75"]
    train(*BOWL, *task, "framework.grid_shape=[2,2]", "init=old", "generations=0", "out=new")
    clipped = old.clip(-0.75, 0.75)
    fitness, cells = -((clipped - 0.5) ** 2).sum(axis=1), (clipped[:, 2:] > 0) @ [2, 1]
    best = [np.where(cells == cell, fitness, -np.inf).argmax() for cell in np.unique(cells)]
    np.testing.assert_array_equal(elites("new/archive.npz"), clipped[best])
    np.testing.assert_allclose(elites("new/archive.npz", "fitnesses"), fitness[best], rtol=1e-6)
    assert "elites of init are clipped" in capsys.readouterr().err


def test_the_evaluations_count_against_the_budget(train, command, old, capsys):
    """A period is 2 generations of 7 children with 2 samples each, and an episode is one step."""
    words = [*BOWL, "emitter.samples=2", "task.log_period=1", "emitter.reeval_factor=2"]
    train(*words, f"task.total_steps={2 * len(old) + 56}", "init=old", "out=runs/new")
    assert column("runs/new", "n_evals").tolist() == [2 * len(old) + 14 * g for g in range(5)]
    shutil.rmtree("old")
    capsys.readouterr()
    command("status", "runs")
    assert "finished  4/4" in capsys.readouterr().out


def test_a_resume_needs_the_other_run_no_longer(train, old, monkeypatch):
    words = [*BOWL, "framework.grid_shape=[5,5]", "init=old"]
    train(*words, "generations=9", "out=unbroken")
    append = loop.MetricsFile.append

    def dying(file, row):
        if row["n_iters"] == 3:
            raise InterruptedError
        append(file, row)

    with monkeypatch.context() as patch, pytest.raises(Exception, match="cannot write"):
        patch.setattr(loop.MetricsFile, "append", dying)
        train(*words, "generations=9", "out=broken")
    shutil.copytree("old", "moved")
    train("config=old/cfg.yaml", "generations=60")
    train(*words, "generations=5", "out=broken")
    shutil.move("old", "longer")
    train(*words, "generations=7", "out=broken")
    before = snapshot("broken")
    for other in (["init=longer"], ["init=absent"], ["init=null"]):
        with pytest.raises(Refusal, match=r'init was ".*/old" and is now'):
            train(*replace(words, *other), "generations=9", "out=broken")
    assert snapshot("broken") == before
    train(*replace(words, "init=moved"), "generations=9", "out=broken")
    assert_same_run("unbroken", "broken")


def test_each_seed_starts_from_the_run_of_the_same_seed(train, command, old, tmp_path, capsys):
    words = [*BOWL, "framework.grid_shape=[6,6]", "seed=[1,2]"]
    train(*words, "generations=3", "out=runs/first")
    train(*words, "generations=0", "init=runs/first", "out=runs/second")
    for seed in (1, 2):
        then, now = (elites(f"runs/{name}/{seed}/archive.npz") for name in ("first", "second"))
        np.testing.assert_array_equal(then, now)
    record = json.loads((tmp_path / "runs/second/2/runtime_env.json").read_text())["numerics"]
    assert record["init"]["file"] == str(tmp_path / "runs/first/2/archive.npz")
    capsys.readouterr()
    command("report", "runs/second", "format=csv")
    assert capsys.readouterr().out.splitlines()[1].split(",")[1:3] == ["ME", "2"]
    with pytest.raises(Refusal, match="no folder 3 with one for this seed"):
        train(*replace(words, "seed=[1,3]"), "init=runs/first", "out=third")
    assert not (tmp_path / "third").exists()


@pytest.mark.slow
@pytest.mark.parametrize("emitter", ["ASCII-ME", "DNS", "Extract-ME", "MEMES", "MOME"])
def test_other_methods_go_on_from_the_elites_and_hand_theirs_on(train, catalog, emitter):
    plain, words = small("ME"), replace(tiny(emitter, catalog), "emitter.env_batch_size=6")
    words = replace(words, plain[-1], "task.poison=none", "task.random_starts=false")
    train(*plain, "task.clips=true", "generations=6", "out=old")
    assert (n := len(elites("old/archive.npz"))) > 6
    train(*words, "init=old", "generations=3", "out=new")
    assert column("new", "n_evals")[0] == n * (2 if emitter == "Extract-ME" else 1)
    train(*plain, "task.clips=true", "init=new", "generations=0", "out=last")
    assert column("last", "max_fitness")[0] >= column("old", "max_fitness")[-1]


@pytest.mark.slow
def test_a_shared_trunk_is_taken_over_or_joined_to_each_head(train):
    shared, whole = small("Ref-PGA-ME"), small("ME")
    train(*shared, "generations=3", "out=old")
    old = arrays("old/measured.npz")
    train(*shared, "init=old/measured.npz", "generations=0", "out=kept")
    for name in ("trunk", "genotypes", "fitnesses"):
        np.testing.assert_array_equal(arrays("kept/archive.npz")[name], old[name])
    train(*whole, "init=old/measured.npz", "generations=0", "out=joined")
    np.testing.assert_allclose(arrays("joined/archive.npz")["fitnesses"], old["fitnesses"], 1e-4)
    with pytest.raises(Refusal, match=r"share their first 2 layers, and the elites .* share none"):
        train(*shared, "init=joined", "out=refused")


@pytest.mark.slow
@pytest.mark.hasty(False)
def test_three_ranks_on_two_nodes_give_the_bits_of_one(train, old, tmp_path):
    words = [*replace(BOWL, "emitter=Extract-ME"), "framework.grid_shape=[3,3]", "init=old"]
    words += ["task.reach=0.8", "emitter.depth=2", "generations=3"]
    train(*words, "out=one")
    run_job(*words, "out=three", ranks=3, env=TWO_NODES, cwd=tmp_path, forked=True)
    assert_same_run("one", "three")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("network.mlp_hidden_layer_sizes=[8,9]", "3 > 8 > 8 > 2 with tanh, .* 3 > 8 > 9 > 2 with"),
        ("network.activation=relu", "2 with tanh, and this run's policy is .* with relu and tanh"),
        ("task=hopper_uni", r"toy, with .* \[3\] and 2 cont.* task=hopper_uni has .* 3 continuous"),
        ("init=old/reduced.npz", "holds no genotypes"),
        ("init=old/metrics.csv", "is damaged"),
        ("init=absent", "init: there is no folder or file .*absent"),
    ],
)
def test_a_run_that_does_not_fit_is_refused_with_both_sides(train, tmp_path, change, message):
    train(*small("ME"), "generations=0", "out=old")
    with pytest.raises(Refusal, match=message):
        train(*replace([*small("ME"), "init=old"], change), "out=new")
    assert not (tmp_path / "new").exists()


def test_other_kinds_of_genotype_are_refused(train, old):
    with pytest.raises(Refusal, match=r"vectors of 4 values, and .* has vectors of 5 values"):
        train(*BOWL, "task.size=5", "init=old")
    with pytest.raises(Refusal, match="init means nothing to framework=GA"):
        train("framework=GA", "task=toy", "init=old")
    sine = [*small("ME")[:-1], "network=Sine", "generations=0"]
    train(*sine, "out=sine")
    train(*sine, "init=sine", "out=same")
    with pytest.raises(Refusal, match=r"are Sine\(.*period=20.* is Sine\(.*period=10"):
        train(*sine, "network.period=10", "init=sine")


def test_a_users_network_must_compute_the_same(train):
    own = [*small("ME")[:-1], "network=tests.support.own_networks:wave", "generations=0"]
    train(*own, "out=old")
    train(*own, "init=old", "out=same")
    np.testing.assert_array_equal(elites("old/archive.npz"), elites("same/archive.npz"))
    with pytest.raises(Refusal, match=r"computes something else than the network of .*old"):
        train(*own, "network.period=5", "init=old")
    with pytest.raises(Refusal, match=r"are .*:wave, with \d+ weights, and .* is dense layers"):
        train(*small("ME"), "init=old")
