"""Each archive keeps, for each elite, the extras of the very evaluations that its scores are of."""

import itertools
import re

import numpy as np
import pytest

import refqd_mpi
from refqd_mpi.common.errors import Refusal
from tests.support.jobs import TWO_NODES, arrays, assert_same_run, replace, run_job, small

pytestmark = pytest.mark.usefixtures("one_core")
OWN = "tests.support.measuring"
FEW = ["framework.grid_shape=[3,3]", "emitter.env_batch_size=11", "task.log_period=1"]
NOISY = [f"task={OWN}:noisy", *FEW]
RUNS = {
    "plain": NOISY,
    "samples": [*NOISY, "emitter.samples=3", "emitter.repertoire_kwargs.depth=2"],
    "thresholds": [*NOISY, "emitter=CMA-MAE"],
    "strategies": [*NOISY, "emitter=MEMES", "emitter.n_pairs=2"],
    "novelty": [*NOISY, "emitter=DNS"],
    "extracted": [*NOISY, "emitter=Extract-ME", "emitter.depth=3"],
    "fronts": [*NOISY, "emitter=MOME", "task.objectives=2", "emitter.pareto_front_max_length=3"],
}


def assert_extras_repeat_the_scores(saved, atol=0.0):
    fitness = saved["objectives"] if "objectives" in saved else saved["fitnesses"]
    filled = np.isfinite(fitness.reshape(len(fitness), -1)[:, 0])
    assert filled.sum() > 3
    np.testing.assert_allclose(saved["extras/fitness"][filled], fitness[filled], 1e-12, atol)
    np.testing.assert_allclose(saved["extras/place"][filled], saved["descriptors"][filled], 0, 1e-6)
    assert np.isnan(saved["extras/place"][~filled]).all()
    return filled


@pytest.mark.parametrize("name", RUNS)
def test_an_elites_extras_are_averaged_and_replaced_as_its_scores_are(name, train, tmp_path):
    train(*RUNS[name], "generations=8", f"out={tmp_path}")
    saved = refqd_mpi.load(tmp_path).archive
    filled = assert_extras_repeat_the_scores(saved)
    np.testing.assert_array_equal(saved["extras/genotype"][filled], saved["genotypes"][filled])
    assert name != "extracted" or saved["sample_counts"].max() > 2


@pytest.mark.slow
def test_they_have_the_same_bits_when_resumed_on_three_ranks(train, tmp_path):
    glider = replace(small("ME", f"{OWN}:glider"), "task.random_starts=true", "emitter.samples=2")
    runs = RUNS | {"glider": glider}
    for name, words in runs.items():
        train(*words, "generations=6", f"out={tmp_path}/whole/{name}")
        train(*words, "generations=2", f"out={tmp_path}/resumed/{name}")
    resumed = [(f"config=resumed/{name}/cfg.yaml", "generations=6", "::") for name in runs]
    run_job(*itertools.chain(*resumed), ranks=3, env=TWO_NODES, cwd=tmp_path, forked=True)
    for name in runs:
        assert_same_run(tmp_path / "whole" / name, tmp_path / "resumed" / name)


@pytest.mark.slow
@pytest.mark.hasty
def test_a_refresh_and_a_measurement_each_keep_their_own(train, command, tmp_path):
    words = [*small("Ref-PGA-ME", f"{OWN}:glider"), "task.random_starts=true", f"out={tmp_path}"]
    train(*words, "generations=3")
    train(*words, "generations=4")
    stored, measured = (refqd_mpi.load(tmp_path, archive=x).archive for x in ("stored", "measured"))
    assert_extras_repeat_the_scores(stored, 1e-5)
    assert_extras_repeat_the_scores(measured, 1e-5)
    assert not np.array_equal(stored["fitnesses"], measured["fitnesses"])


def test_a_study_has_their_means_over_the_episodes_that_did_not_fail(train, command, tmp_path):
    train(*NOISY, "generations=2", f"out={tmp_path}")
    command("reeval", tmp_path, "episodes=12")
    (study,) = map(arrays, tmp_path.glob("study-*.npz"))
    filled = np.isfinite(study["stored_fitnesses"][0])
    fitnesses = study["fitnesses"][0][:, filled]
    assert study["failures"].any()
    means = np.mean(fitnesses, axis=0, where=np.isfinite(fitnesses))
    np.testing.assert_allclose(study["extras/fitness"][0][filled], means, 1e-6)


def test_an_emitter_is_told_its_childrens(train, command, write, capsys):
    write(
        "told",
        "import numpy as np, refqd_mpi\n"
        "def tell(state, children, elites, rng):\n"
        "    some = children[np.isfinite(children.fitnesses)][::-1]\n"
        "    return {'gap': abs(some.extras['genotype'] - some.genotypes).max()}\n"
        "ask = lambda state, elites, n, rng: (state, rng.random((n, 3)))\n"
        "it = refqd_mpi.StatefulEmitter(\n"
        "    init=lambda *_: {'gap': None}, ask=ask, tell=tell, columns=['gap'])\n",
    )
    train(*NOISY, "emitter=told:it", "generations=3", "out=run")
    assert refqd_mpi.load("run").metrics["emitter/gap"][1:].tolist() == [0, 0, 0]
    command("doctor", *NOISY, "emitter=told:it")
    report = capsys.readouterr().out
    assert re.search(r"^ok +extra +place\[2\], from ", report, re.MULTILINE)
    assert re.search(r"^ok +emitter", report, re.MULTILINE)


@pytest.mark.slow
def test_an_extra_that_changes_shape_stops_all_ranks_with_one_message(tmp_path):
    words = [f"task={OWN}:growing", "framework.grid_shape=[3]", "emitter.iso_sigma=0.05"]
    words += ["generations=99", "checkpoint_generations=1", f"out={tmp_path}"]
    job = run_job(*words, ranks=3, status=2, forked=True)
    (message,) = job.stderr.splitlines()
    assert re.search(r"the extra gaps has shape \(2,\) in .*, and has shape \(3,\) in", message)
    assert refqd_mpi.load(tmp_path).archive["extras/gaps"].shape == (3, 2)


def test_a_run_does_not_resume_with_other_extras(train, write):
    source = "import refqd_mpi\ntask = refqd_mpi.FunctionTask(function=lambda x: (x[0], x, EXTRAS),"
    source += " size=2, descriptor_bounds=[(0, 1)] * 2)"
    write("mine", source.replace("EXTRAS", "{'a': x}"))
    train("task=mine:task", *FEW, "generations=1", "out=run")
    for extras, now in (("{'a': 1}", r"has shape \(\)"), ("{}", "is missing")):
        write("mine", source.replace("EXTRAS", extras))
        with pytest.raises(
            Refusal, match=rf"a has shape \(2,\) in the run's checkpoint, and {now}"
        ):
            train("config=run/cfg.yaml", "generations=2", "resume=force-allow")
