"""A function that scores many genotypes at once is given whole chunks, on any number of ranks."""

import numpy as np
import pytest

import refqd_mpi
from refqd_mpi.common import randomness
from refqd_mpi.common.errors import Failure
from refqd_mpi.tasks.scorer import Scorer
from tests.support.jobs import arrays, assert_same_run, run_job

OWN = "tests.tasks.test_batched_functions"
SETTINGS = ("framework.grid_shape=[6,6]", "emitter.env_batch_size=50", "generations=3")
GENOTYPES, KEYS = np.float32(np.arange(14).reshape(7, 2)), randomness.keys(0, "test", 0, 7)


def _task(function, **options):
    return refqd_mpi.FunctionTask(
        function=function, size=4, descriptor_bounds=[(0, 1)] * 2, **options
    )


def _noisy(x, rngs):
    return x[:, 2] + np.array([rng.random() for rng in rngs]), x[:, :2]


one_by_one = _task(lambda x, rng: (np.float64(x[2]) + rng.random(), x[:2]), stochastic=True)
together = _task(_noisy, stochastic=True, batched=True)
by_company = _task(lambda x: (x[:, 2].cumsum() + np.random.rand(len(x)), x[:, :2]), batched=True)
by_company_in_jax = _task(lambda x: (x[:, 2].cumsum(), x[:, :2]), batched=True, jit=True)


@pytest.mark.usefixtures("world")
def test_a_batched_function_gives_the_run_of_its_unbatched_twin(train, tmp_path):
    for name in ("one_by_one", "together"):
        assert train(f"task={OWN}:{name}", *SETTINGS, f"out={tmp_path / name}") == 0
    wanted, found = (arrays(tmp_path / name / "archive.npz") for name in ("one_by_one", "together"))
    assert np.isfinite(wanted["fitnesses"]).sum() > 20
    for name in ("fitnesses", "descriptors", "genotypes"):
        np.testing.assert_array_equal(found[name], wanted[name])


@pytest.mark.slow
@pytest.mark.usefixtures("world")
@pytest.mark.parametrize("name", ["by_company", "by_company_in_jax"])
def test_a_result_that_depends_on_its_chunk_does_not_depend_on_the_ranks(train, tmp_path, name):
    assert train(f"task={OWN}:{name}", *SETTINGS, f"out={tmp_path / 'one'}") == 0
    run_job(f"task={OWN}:{name}", *SETTINGS, f"out={tmp_path / 'three'}", ranks=3, forked=True)
    assert_same_run(tmp_path / "one", tmp_path / "three")


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    ("ends", "firsts"),
    [(None, [0, 0, 0, 6, 6, 6, 12]), (np.array([2, 5, 7]), [0, 0, 4, 4, 4, 10, 10])],
)
def test_each_call_gets_one_chunk(jit, ends, firsts):
    score = Scorer(lambda x: (0 * x[:, 0] + x[0, 0], x), 3, jit, batched=True)
    fitness, descriptors, steps, *_ = score(GENOTYPES, KEYS, ends)
    assert (fitness.tolist(), steps.tolist()) == (firsts, [1] * 7)
    np.testing.assert_array_equal(descriptors, GENOTYPES)


@pytest.mark.parametrize("jit", [False, True])
def test_fitnesses_and_steps_in_lists_keep_their_order(jit):
    score = Scorer(lambda x: ([r[0] for r in x], x, [r[1] for r in x]), 3, jit, batched=True)
    fitness, _, steps, *_ = score(GENOTYPES, KEYS)
    np.testing.assert_array_equal(np.column_stack([fitness, steps]), GENOTYPES)


def test_results_may_be_arrays_that_the_next_chunk_overwrites():
    kept = np.zeros((1, 2))
    score = Scorer(lambda x: (np.add(x, 0, out=kept)[:, 0], kept), 1, False, batched=True)
    fitness, descriptors, *_ = score(GENOTYPES, KEYS)
    np.testing.assert_array_equal(np.c_[fitness, descriptors], GENOTYPES[:, [0, 0, 1]])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (x.sum(), x), "values as a fitness"),
        (lambda x: (x[:, 0], x.T), r"descriptors of 7 genotypes have shape \(2, 7\)"),
        (lambda x: (x[:, 0], x[:, :1]), "the descriptor has 1 values, not 2"),
    ],
)
def test_results_of_the_wrong_shape_are_refused(function, message):
    with pytest.raises(Failure, match=message):
        Scorer(function, 7, False, batched=True, descriptor_size=2)(GENOTYPES, KEYS)
