"""The public Evaluator."""

import os
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import refqd_mpi
from tests.support.jobs import arrays, run_job, small
from tests.support.manual import examples


@pytest.fixture(autouse=True)
def mpi_is_running(world):
    pass


def test_the_public_names():
    assert all(getattr(refqd_mpi, name) for name in refqd_mpi.__all__)
    assert not hasattr(refqd_mpi, "Worker")


@pytest.mark.slow
def test_qdax_and_pyribs_give_on_three_ranks_the_archives_that_they_give_alone(tmp_path):
    from qdax.tasks.standard_functions import rastrigin_scoring_function

    from tests.support import library_job as job

    run_job(tmp_path / "found.npz", ranks=3, program=("-m", job.__name__), forked=True)
    found = arrays(tmp_path / "found.npz")
    assert np.isfinite(found["qdax"][:, 6]).sum() > 50 and len(found["ribs"]) > 50
    np.testing.assert_allclose(found["qdax"], job.qdax_archive(rastrigin_scoring_function), 1e-6)
    np.testing.assert_array_equal(found["ribs"], job.ribs_archive(job.sphere))
    assert found["after errors"].tolist() == list(range(9))
    fitness, chance, steps = found["tree"].T
    np.testing.assert_array_equal(fitness, np.arange(40) / 3 * 6)
    with refqd_mpi.Evaluator(lambda _, rng: rng.random(), stochastic=True, chunk_size=7) as alone:
        np.testing.assert_array_equal(chance, alone(np.zeros(40), seed=5).fitness)
    assert len(set(chance)) == 40 and set(steps) == {7}


@pytest.mark.slow
@pytest.mark.parametrize("number", range(3))
def test_the_manuals_scripts_print_the_same_on_one_and_three_ranks(number):
    program = ("-c", examples("library")[number])
    alone, together = (run_job(program=program, ranks=ranks).stdout for ranks in (None, 3))
    assert alone == together and alone.count("\n") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("", 0, ""),
        ("raise KeyError('mine')", 1, "KeyError: 'mine'"),
        ("Evaluator(sum)", 1, "still work for an Evaluator"),
        ("evaluate.close(); Evaluator(sum)", 1, "exit_workers=False"),
        ("evaluate(np.full((40, 1), 60))", 1, "no answer from the other ranks for 9 s: rank 1 on"),
        ("evaluate(np.full((40, 1), -1))", 1, "a library called C's exit()"),
    ],
)
def test_workers_leave_when_rank_0_does(ending, status, message):
    script = f"""
import ctypes, os, time, numpy as np
from refqd_mpi import Evaluator
def score(x):
    if (seconds := x[0] * int(os.environ["PMI_RANK"])) < 0:
        ctypes.CDLL(None).exit(0)
    time.sleep(seconds)
    return 1
evaluate = Evaluator(score, timeout=9)
print(evaluate(np.zeros((40, 1))).fitness.sum(), flush=True)
{ending}"""
    result = run_job(program=("-c", script), ranks=2, status=status, timeout=90)
    assert result.stdout == "40.0\n"
    assert message in result.stderr and result.stderr.count("Traceback") <= 1
    assert bool(result.stderr) == bool(status)


@pytest.mark.slow
def test_an_error_on_rank_0_also_ends_workers_that_stayed():
    script = """
from refqd_mpi import Evaluator
for _ in range(2):
    with Evaluator(sum, exit_workers=False) as evaluate:
        assert not evaluate.is_root, 'mine'"""
    assert "mine" in run_job(program=("-c", script), ranks=2, status=1, timeout=60).stderr


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("batched", [False, True])
def test_every_form_of_function(jit, batched):
    def score(x):
        return x["a"].sum(axis=-1), x["b"] if batched else [x["b"][0], x["b"][1]]

    genotypes = {"a": np.arange(15.0).reshape(5, 3), "b": jnp.arange(10).reshape(5, 2)}
    with refqd_mpi.Evaluator(score, jit=jit, batched=batched, chunk_size=3) as evaluate:
        fitness, descriptors, steps = evaluate(genotypes)
        assert evaluate(jax.tree.map(lambda x: x[:0], genotypes)).descriptors.shape == (0, 2)
    assert (fitness.tolist(), steps.tolist()) == ([3, 12, 21, 30, 39], [1] * 5)
    np.testing.assert_array_equal(descriptors, genotypes["b"])
    with pytest.raises(RuntimeError, match="closed"):
        evaluate(genotypes)


def test_chance_follows_the_seed_or_else_the_call():
    with refqd_mpi.Evaluator(lambda _, k: jax.random.uniform(k), jit=True, stochastic=True) as draw:
        first, second, again = (draw(np.zeros(20), seed).fitness for seed in (None, None, 0))
    assert len({*first, *second}) == 40 and first.tolist() == again.tolist()


@pytest.mark.parametrize(
    ("function", "genotypes", "error", "message"),
    [
        (sum, (np.zeros(3), np.zeros(4)), ValueError, "with the batch first"),
        (sum, list(np.eye(3)), ValueError, "np.stack"),
        (lambda x: (0, *x), np.full((3, 2), 0.7), RuntimeError, "in one array"),
        (sum, np.array(["a"]), ValueError, "should hold numbers"),
        (abs, np.zeros((3, 2)), RuntimeError, "2 values as a fitness"),
        (lambda x: None, np.zeros(3), RuntimeError, "should return a fitness"),
        (lambda x: sys.exit(0), np.zeros(3), RuntimeError, r"(?s)test_library.py.*SystemExit: 0"),
        ("arm", np.zeros((3, 99)), ValueError, r"should be \(n, 100\)"),
    ],
)
def test_bad_genotypes_and_results(function, genotypes, error, message):
    with refqd_mpi.Evaluator(function) as evaluate, pytest.raises(error, match=message):
        evaluate(genotypes)


def test_a_scripts_own_signal_handler_may_exit_during_an_evaluation():
    real_exit, before = os._exit, signal.signal(signal.SIGUSR2, lambda *_: sys.exit(3))
    try:
        evaluate = refqd_mpi.Evaluator(lambda _: signal.raise_signal(signal.SIGUSR2))
        with evaluate, pytest.raises(SystemExit):
            evaluate(np.zeros(3))
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert os._exit is real_exit


@pytest.mark.parametrize(
    ("subject", "options", "message"),
    [
        ("arm", {"jit": True}, "are for a function"),
        ("arm", {"settings": ["generations=3"]}, "not generations"),
        ("ant_uni", {"settings": ["network=QDaxBrax-Share"]}, "does not suit"),
        ("arm", {"n_objectives": 2}, "are for a function"),
        (sum, {"n_objectives": 0}, "n_objectives should be"),
        (sum, {"chunk_size": 0}, "chunk_size"),
        (sum, {"comm": 3}, "intracommunicator"),
    ],
)
def test_bad_arguments(subject, options, message):
    with pytest.raises(ValueError, match=message):
        refqd_mpi.Evaluator(subject, **options)


@pytest.mark.slow
def test_a_task_scores_a_runs_elites_as_the_run_did_also_from_flax_under_x64(train, tmp_path):
    from qdax.core.neuroevolution.networks.networks import MLP

    train(*small("ME", "hopper_uni"), "generations=2", f"out={tmp_path}")
    run = refqd_mpi.load(tmp_path)
    filled = np.isfinite(run.archive["fitnesses"])
    genotypes, fitnesses = (run.archive[name][filled] for name in ("genotypes", "fitnesses"))
    parts = np.split(genotypes, np.cumsum([88, 8, 64, 8, 24]), axis=1)
    layers = {
        f"Dense_{i}": {"kernel": kernel.reshape(len(bias), -1, bias.shape[1]), "bias": bias}
        for i, (kernel, bias) in enumerate(zip(parts[::2], parts[1::2], strict=True))
    }
    flax = MLP((8, 8, 3), activation=jnp.tanh, final_activation=jnp.tanh)
    first = {"params": jax.tree.map(lambda x: x[0], layers)}
    policy = run.policy(cell=int(filled.argmax()))
    np.testing.assert_allclose(flax.apply(first, np.ones(11)), policy(np.ones(11)), atol=1e-6)
    settings = ["network.mlp_hidden_layer_sizes=[8,8]"]
    with jax.enable_x64(True), refqd_mpi.Evaluator("Hopper-Uni", settings=settings) as evaluate:
        np.testing.assert_array_equal(evaluate(genotypes).fitness, fitnesses)
        np.testing.assert_array_equal(evaluate({"params": layers}).fitness, fitnesses)
        with pytest.raises(ValueError, match="layers should be"):
            evaluate({"Dense_0": layers["Dense_0"]})
