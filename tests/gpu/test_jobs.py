"""Whole jobs on a GPU. Each test runs on the stand-in, and on a real card if there is one."""

import json
import os

import numpy as np
import pytest

from tests.support.jobs import (
    TWO_NODES,
    arrays,
    assert_same_run,
    column,
    newest_checkpoint,
    replace,
    run_job,
    small,
)
from tests.support.requirements import needs

pytestmark = pytest.mark.slow
REAL = {"env": {"CUDA_VISIBLE_DEVICES": os.environ["TEST_GPUS"]}}
STAND_IN = {"env": {"TEST_HASTY": "1"}, "program": ("-m", "tests.support.gpu")}
NEEDS_ONE = pytest.mark.skipif(not os.environ["TEST_GPUS"], reason="needs a GPU and the cuda extra")
ON_A_GPU = [pytest.mark.gpu, NEEDS_ONE]
SMALL = {
    "ME": [*small("ME"), "engine=cuda"],
    "PGA-ME": [*small("PGA-ME-G"), "device=gpu"],
    # These children are too large to be broadcast, so each goes to its player alone.
    "large": replace(
        small("PGA-ME"), "device=learner_gpu", "network.mlp_hidden_layer_sizes=[99,99]"
    ),
    "overlap": [*small("Ref-PGA-ME"), "engine=cuda", "overlap=true"],
    "ahead": [*small("Ref-PGA-ME"), "device=learner_gpu"],
    "DCRL-ME": [*small("DCRL-ME"), "device=gpu"],
    "DQN-ME": [*small("DQN-ME", "toy-v5"), "device=gpu"],
    "Ref-DQN-ME": [*small("Ref-DQN-ME", "toy-v5"), "device=learner_gpu"],
}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(STAND_IN, id="stand-in", marks=needs("gcc")),
        pytest.param(REAL, id="real", marks=[*ON_A_GPU, pytest.mark.xdist_group("small")]),
    ],
)
def card(request):
    return request.param


def run_all(card, jobs, **options):
    """Run several jobs in one start."""
    words = [word for job in jobs for word in ("::", *job)][1:]
    return run_job(*words, **card | {"env": card["env"] | options.pop("env", {})}, **options)


def alone_and_resumed(card, folder, jobs, generations):
    """Run each job in one process, and again with all but two generations on two nodes."""
    first = [
        [*words, "generations=2", f"out={folder / name}-resumed"] for name, words in jobs.items()
    ]
    whole = f"generations={generations}"
    alone = [[*words, whole, f"out={folder / name}"] for name, words in jobs.items()]
    run_all(card, alone + first)
    result = run_all(card, [replace(words, whole) for words in first], ranks=3, env=TWO_NODES)
    assert all("experimental" in line for line in result.stderr.splitlines()), result.stderr


def assert_alike_on_gpus(folder, name, words):
    runtime = json.loads((folder / f"{name}-resumed/runtime_env.json").read_text())
    on_gpu = ["gpu" in devices for devices in runtime["devices"]]
    assert on_gpu == [True, *2 * ["device=learner_gpu" not in words]]
    assert len(runtime["numerics"]["gpus"]) == 1
    assert column(folder / name, "qd_score")[-1] > column(folder / name, "qd_score")[0]
    assert not column(folder / f"{name}-resumed", "digest_repairs").any()
    assert_same_run(folder / name, folder / f"{name}-resumed")


@pytest.fixture(scope="module")
def small_runs(card, tmp_path_factory):
    alone_and_resumed(card, folder := tmp_path_factory.mktemp("gpu"), SMALL, 4)
    return folder


@pytest.mark.parametrize("name", SMALL)
def test_the_same_bits_in_one_process_and_resumed_on_two_nodes(small_runs, name):
    assert_alike_on_gpus(small_runs, name, SMALL[name])


@pytest.mark.hasty
@pytest.mark.parametrize("name", SMALL)
def test_a_gpu_trains_as_a_cpu_does(small_runs, train, one_core, tmp_path, name):
    """The toy tasks are smooth, so rounding differences stay small."""
    train(*replace(SMALL[name], "device=cpu", "engine=auto"), "generations=4", f"out={tmp_path}")
    expected, found = (arrays(newest_checkpoint(run)) for run in (tmp_path, small_runs / name))
    assert found.keys() == expected.keys()
    for key in found.keys() - {"run", "state/total_time"}:
        for field in found[key].dtype.names or [...]:
            ours, theirs = (np.float64(stored[key][field]) for stored in (found, expected))
            np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4, err_msg=key)


def test_the_other_commands_take_a_gpu(card, small_runs):
    run, study, figures = (small_runs / name for name in ("ME", "study.npz", "bench.json"))
    batches = replace(SMALL["ME"], "emitter.env_batch_size=9,1000", "chunk_size=null")
    jobs = [
        ["doctor", *SMALL["ME"]],
        ["reeval", run, "starts=scored", "episodes=1", f"out={study}"],
        ["bench", "generations", *batches, "rounds=1", "warmup=1", f"json={figures}"],
    ]
    assert "on the GPU, the task's kernels give XLA's" in run_all(card, jobs, ranks=2).stdout
    found = arrays(study)
    assert b"engine=cuda" in found["study"].tobytes()
    filled = np.isfinite(stored := found["stored_fitnesses"])
    np.testing.assert_array_equal(found["fitnesses"][0][filled], stored[filled])
    timed = json.loads(figures.read_text())
    names = [generation["job"] for generation in timed["generations"]]
    assert names == ["ME on toy, batch 9", "ME on toy, batch 1,000"] and timed["machine"]["gpus"]


@pytest.mark.parametrize(
    "words",
    [
        pytest.param(words, id=" ".join(words), marks=ON_A_GPU)
        for words in (
            ["emitter=ME", "chunk_size=34", "device=gpu"],
            ["emitter=PGA-ME-G", "chunk_size=34", "engine=cuda"],
            ["emitter=Ref-PGA-ME", "chunk_size=34", "engine=cuda", "overlap=true"],
            ["emitter=V-Ref-PGA-ME-G", "device=learner_gpu"],
        )
    ],
)
def test_the_same_bits_at_full_size(tmp_path, words):
    """Here the GPU's libraries have the most algorithms to choose from."""
    words = [*words, "task=hopper_uni", "task.log_period=1", "emitter.reeval_factor=3"]
    alone_and_resumed(REAL, tmp_path, {"run": words}, 7)
    assert_alike_on_gpus(tmp_path, "run", words)


@pytest.mark.parametrize("task", [pytest.param("mj_hopper_uni", marks=ON_A_GPU)])
def test_mujocos_kernels_pass_their_check_and_train(tmp_path, task):
    run_job(*small("ME", task), "engine=cuda", "generations=5", f"out={tmp_path}", **REAL)
    assert column(tmp_path, "qd_score")[-1] > column(tmp_path, "qd_score")[0]


@pytest.mark.parametrize("missing", [pytest.param("99", marks=ON_A_GPU)])
def test_a_gpu_that_is_not_there_is_refused(tmp_path, missing):
    env = {"CUDA_VISIBLE_DEVICES": missing}
    words = [*small("ME"), "device=gpu", "generations=0", f"out={tmp_path}"]
    result = run_job(*words, env=env, status=2)
    (message,) = result.stderr.splitlines()
    assert "sees no GPU" in message
