"""Which GPUs are found, who gets them, and when `device=auto` takes one, on made-up machines."""

import json
import os

import pytest

from refqd_mpi.analysis.replay import Replay
from refqd_mpi.cluster import gpus
from refqd_mpi.cluster.placement import place
from refqd_mpi.cluster.resources import survey
from refqd_mpi.common.errors import Refusal
from refqd_mpi.job.numerics import DEVICE_REASON
from refqd_mpi.job.plan import plan_run, run_of
from tests.cluster.test_placement import GB, cards, machine, one_node
from tests.support import gpu
from tests.support.jobs import configure, run_job
from tests.support.requirements import needs

LARGE = ["task=hopper_uni", "emitter=ME", "network.mlp_hidden_layer_sizes=[64,64]"]
LARGE += ["emitter.env_batch_size=16384"]


@pytest.fixture
def numerics(catalog, monkeypatch):
    def settle(words, *machines):
        run = run_of(configure(catalog, *words)[0])
        return plan_run(run, machines or [machine(gpus=cards("a"))]).numerics

    monkeypatch.setattr(gpus, "trial_start", lambda _: None)
    return settle


@pytest.mark.parametrize(
    ("granted", "expected"),
    [
        (["ab"] * 2, ["a", "b"]),
        (["ab"] * 3, ["a", "b", "a"]),
        (["abcd"] * 2, ["ac", "bd"]),
        (["b", "a"], ["b", "a"]),
        (["ab", "cd"], ["ab", "cd"]),  # With --gpus-per-task=2, each calls its own 0 and 1.
        (["ab", "ba"], ["a", "b"]),
    ],
)
def test_ranks_deal_out_the_cards_that_they_were_granted(granted, expected):
    placements = one_node("gpu", [machine(gpus=cards(names)) for names in granted])
    pairs = zip(granted, placements, strict=True)
    assert ["".join(names[n] for n in placement.gpus) for names, placement in pairs] == expected


def test_gpus_go_by_the_rank_on_the_node_and_sharers_split_the_memory():
    placements = place("gpu", [[0, 2, 4], [1, 3]], [machine(gpus=cards("ab"))] * 5)
    assert [placement.gpus for placement in placements] == [[0], [0], [1], [1], [0]]
    assert [placement.gpu_memory >> 30 for placement in placements] == [6, 12, 12, 12, 6]


def test_the_learner_alone_may_have_a_gpu():
    placements = one_node("learner_gpu", [machine(gpus=cards("ab")), machine()])
    assert [(p.gpus, p.evaluates_on_gpu) for p in placements] == [([0], False), ([], False)]


UNFIT = [
    (machine(gpus=cards("a"), cuda_version=0), r"no CUDA support.*\[cuda\]"),
    (machine(gpus=cards("a", driver=12.4)), r"CUDA 13, and the driver.* 12\.4.*\[cuda12\]"),
    (machine(gpus=cards("a", model="V100", capability=7.0)), r"V100.* 7\.0, not 7\.5.*\[cuda12\]"),
    (machine(gpus=cards("a", driver=11.8)), "No build of JAX fits"),
    (machine(driver_error="cuInit gave 803"), "driver on a does not work: cuInit gave 803"),
]


@pytest.mark.parametrize(("found", "message"), [*UNFIT, (machine(), "rank 1 on a sees no GPU")])
def test_asking_for_a_gpu_that_cannot_be_used_is_refused(found, message):
    with pytest.raises(Refusal, match=f"{message}.*device=cpu"):
        one_node("gpu", [machine(gpus=cards("b")), found])


@pytest.mark.parametrize(("found", "message"), UNFIT)
def test_auto_falls_back_to_cpus_and_says_why(numerics, found, message):
    chosen = numerics(LARGE, found)
    assert (chosen["device"], chosen["engine"], chosen["chunk_size"]) == ("cpu", "simd", 16)
    with pytest.raises(Refusal, match=message):
        raise Refusal(chosen[DEVICE_REASON])


def test_auto_falls_back_if_jax_cannot_start_or_the_run_cannot_fit(numerics, monkeypatch):
    small_card = machine(gpus=cards("a", memory=2 * GB), memory=64 * GB)
    assert "GPU and room" in numerics(["task=Pong-v5", "emitter=DQN-ME"], small_card)[DEVICE_REASON]
    monkeypatch.setattr(gpus, "trial_start", lambda _: "RuntimeError: cuDNN is too old")
    chosen = numerics(LARGE)
    assert chosen["device"] == "cpu" and "cuDNN is too old" in chosen[DEVICE_REASON]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["task=hopper_uni", "emitter=ME"], "cpu simd 16"),
        (["task=sphere", "emitter.env_batch_size=100000"], "cpu xla"),
        (["task=Pong-v5", "emitter=ME"], "cpu xla 16"),
        (["framework=GA", "task=CartPole-v1"], "cpu xla"),
        (["emitter.critic_net.mlp_hidden_layer_sizes=[16]"], "cpu simd 16"),
        ([], "learner_gpu simd 16"),
        (["emitter=PGA-ME"], "learner_gpu simd 16"),
        (["task=Pong-v5", "emitter=Ref-DQN-ME"], "learner_gpu xla 16"),
        (LARGE, "gpu xla 8192"),  # Half of it is what this card has room for.
        ([*LARGE, "engine=simd"], "cpu simd 16"),
        (["emitter=ME", "emitter.env_batch_size=600", "engine=xla"], "gpu xla 640"),
    ],
    ids=str,
)
def test_auto_takes_a_gpu_only_for_work_that_should_gain(numerics, words, expected):
    chosen = numerics(words, machine(gpus=cards("a", memory=8 << 30)))
    assert f"{chosen['device']} {chosen['engine']} {chosen['chunk_size']}".startswith(expected)
    assert chosen[DEVICE_REASON] and ("gpus" in chosen) == (chosen["device"] != "cpu")


def test_auto_counts_the_cores_and_wants_a_gpu_for_every_rank(numerics):
    nodes = [machine(host=host, gpus=cards(host)) for host in "abc"]
    assert numerics(LARGE, *nodes[:2], *nodes[:2])["device"] == "gpu"
    assert "from a batch of 24,576" in numerics(LARGE, *nodes)[DEVICE_REASON]
    assert "rank 1 on a sees no GPU" in numerics(LARGE, nodes[0], machine())[DEVICE_REASON]
    assert DEVICE_REASON not in numerics(LARGE, machine())
    assert DEVICE_REASON not in numerics([*LARGE, "device=cpu"])


@pytest.mark.parametrize(("batch", "chunk"), [(100, 128), (2048, 2048), (40_000, 20_096)])
def test_a_gpus_chunk_is_the_batch_on_any_ranks(numerics, batch, chunk):
    words = [*LARGE[:-1], f"emitter.env_batch_size={batch}", "engine=cuda"]
    for ranks in (1, 4):
        chosen = numerics(words, *[machine(gpus=cards("abcd", memory=80 << 30))] * ranks)
        assert (chosen["device"], chosen["chunk_size"]) == ("gpu", chunk)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["device=cpu"], "engine=cuda runs on GPUs"),
        (["device=learner_gpu"], "engine=cuda runs on GPUs"),
        (["task=CartPole-v1", "framework=GA"], "written in JAX, and task=CartPole-v1 is not"),
    ],
)
def test_the_cuda_engine_is_refused_where_it_cannot_run(numerics, words, message):
    with pytest.raises(Refusal, match=message):
        numerics([*words, "engine=cuda"])


@needs("gcc")
def test_the_driver_is_asked_for_the_cards(monkeypatch):
    with gpu.only_the_driver():
        os.environ.update(DRIVER_GPUS="ab", DRIVER_VERSION="12040", DRIVER_CAPABILITY="75")
        uuids = [f"{x * 4}-{x * 2}-{x * 2}-{x * 2}-{x * 6}" for x in ("61", "62")]
        assert survey().gpus == [(n, uuids[n], "Stand-in", 16 << 30, 7.5, 12.4) for n in range(2)]
        os.environ.update(DRIVER_GPUS="")
        assert (survey().gpus, survey().driver_error) == ([], None)
        os.environ.update(DRIVER_INIT="803")
        assert survey().driver_error == "cuInit gave CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"


SET_UP = """
import json, os, sys
from refqd_mpi.cluster.environment import prepare_environment
{first}
import jax
jax.devices()  # As a user's task does, while it is checked.
from refqd_mpi.cluster import devices
from refqd_mpi.cluster.placement import Placement
devices.trial_start = lambda _: print("tried")
jax.local_devices = lambda backend: [backend]
try:
    devices.start_jax(Placement(1, [1, 3], True))
except Exception as error:
    print(error)
names = "jax_platforms", "jax_cuda_visible_devices"
print(json.dumps([json.load(open("seen")), *map(jax.config.values.get, names)]))
"""
PLUGIN = """
import json, os
def initialize():
    json.dump(dict(os.environ), open("seen", "w"))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "first",
    [
        "prepare_environment()",
        "import refqd_mpi\ntry: refqd_mpi.Evaluator(sum, device='gpu')\nexcept ValueError: pass",
    ],
    ids=["command", "Evaluator"],
)
def test_the_plugin_finds_its_settings_however_early_jax_starts(tmp_path, first):
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins/watcher.py").write_text(PLUGIN)
    env = {"XLA_FLAGS": "--xla_gpu_autotune_level=2", "CUDA_VISIBLE_DEVICES": ""}
    program = ("-c", SET_UP.format(first=first))
    tried, miscount, found = run_job(program=program, cwd=tmp_path, env=env).stdout.splitlines()
    seen, *options = json.loads(found)
    assert seen["XLA_FLAGS"] == "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=2"
    assert (seen["XLA_PYTHON_CLIENT_PREALLOCATE"], seen["CUDA_VISIBLE_DEVICES"]) == ("false", "")
    assert (tried, miscount) == ("tried", "JAX found 1 GPU for gpu 1,3")
    assert options == ["cpu,cuda", "1,3"]


def test_a_gpus_chunk_is_no_burden_to_cpus(catalog, numerics):
    """Only one rank holds the chunk, and `render` plays one episode."""
    words = ["task=toy", "emitter=ME", "emitter.env_batch_size=8000", "device=gpu"]
    ranks = [machine(gpus=cards("a", memory=80 << 30))] * 8
    plan = plan_run(run_of(config := configure(catalog, *words)[0]), ranks)
    assert plan.numerics["chunk_size"] == 8064
    plan.check_memory([range(8)], ranks)
    assert Replay(config.task, plan.numerics).factory.chunk_size == 1
