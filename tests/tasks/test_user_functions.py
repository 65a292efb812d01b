"""Users' functions are scored rightly, or refused."""

import random

import jax
import numpy as np
import pytest

import refqd_mpi
from refqd_mpi.common.errors import Refusal
from tests.support import unruly
from tests.support.jobs import arrays, assert_same_run, column, run_job

GENOTYPES = np.float32([[0.125, 0], [0.25, 0.75], [0.375, 0], [0.75, 0]])
pytestmark = pytest.mark.usefixtures("world")


def scores(subject, **options):
    subject = f"tests.support.unruly:{subject}" if isinstance(subject, str) else subject
    with refqd_mpi.Evaluator(subject, **options) as evaluate:
        return evaluate(GENOTYPES)


@pytest.mark.parametrize("subject", ["reusing", unruly.reuses_its_result])
def test_results_may_be_arrays_that_the_next_call_overwrites(subject):
    found = scores(subject, chunk_size=4)
    assert found.fitness.tolist() == found.descriptors.ravel().tolist() == GENOTYPES[:, 0].tolist()


@pytest.mark.parametrize("subject", ["noisy", unruly.noise])
def test_each_genotype_has_its_own_draws_from_the_global_generators(subject):
    found = []
    for size in (1, 4):
        random.seed(size), np.random.seed(size), np.random.normal()
        found.append(scores(subject, chunk_size=size).fitness.tolist())
        assert random.random() == random.Random(size).random()
        assert np.random.normal() == np.random.RandomState(size).normal(size=2)[1]
    assert found[0] == found[1] and len(set(found[0])) == 4


@pytest.mark.slow
def test_a_noisy_function_has_the_same_bits_on_two_ranks_and_fresh_noise_when_measured(
    train, tmp_path
):
    words = ["task=tests.support.unruly:noisy", "framework.grid_shape=[50]", "task.log_period=1"]
    words += ["emitter.reeval_factor=1", "generations=3"]
    train(*words, f"out={tmp_path / 'one'}")
    run_job(*words, f"out={tmp_path / 'two'}", ranks=2, forked=True)
    assert_same_run(tmp_path / "one", tmp_path / "two")
    lucky, honest = (column(tmp_path / "one", f"{x}mean_fitness")[-1] for x in ("", "reeval_"))
    assert honest == pytest.approx(0.5, abs=0.45) and lucky > 1.3  # 3 deviations of the mean.


def test_noise_that_compiling_would_freeze_is_refused(train, tmp_path):
    with pytest.raises(Refusal, match="becomes a constant"):
        train("task=tests.support.unruly:frozen_noise", f"out={tmp_path}")
    for function in (unruly.noise, jax.jit(unruly.noise)):
        with pytest.raises(RuntimeError, match="becomes a constant"):
            scores(function, jit=True)
    fixed = scores(lambda x: np.random.seed(0) or x[0] + np.random.rand(), jit=True)
    np.testing.assert_allclose(fixed.fitness, GENOTYPES[:, 0] + np.random.RandomState(0).rand())


@pytest.mark.parametrize(
    ("name", "note"), [("counting", "when it is called again"), ("narrow", "genotypes are float32")]
)
def test_what_cannot_be_mended_gets_a_note(name, note, caplog):
    scores(name)
    assert note in caplog.text


def test_a_function_need_not_take_the_trials_genotypes():
    assert scores("picky").fitness.tolist() == [1] * 4


def test_a_failed_evaluation_needs_no_descriptor():
    assert scores("failing").fitness.tolist() == [1, -np.inf, 1, -np.inf]
    with pytest.raises(RuntimeError, match="To mark a failure, return a NaN fitness"):
        scores(unruly.failing.function)


def test_a_large_constant_changes_no_ranking(train, tmp_path):
    assert (scores("shifted").fitness - 1e8).tolist() == GENOTYPES[:, 0].tolist()
    words = ["framework.grid_shape=[1]", "emitter.iso_sigma=0.1", "generations=5"]
    train("task=tests.support.unruly:shifted", *words, f"out={tmp_path}")
    archive = arrays(tmp_path / "archive.npz")
    assert archive["genotypes"][0, 0] == 1 and archive["fitnesses"][0] == 1e8 + 1
