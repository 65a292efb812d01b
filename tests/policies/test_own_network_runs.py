"""Runs with a network of the user's: their scores, their bits, their readers and edits."""

import json
import re
import sys
from functools import partial

import jax
import numpy as np
import pytest

import refqd_mpi
from refqd_mpi.common.errors import Refusal
from refqd_mpi.job import start
from refqd_mpi.simd import Unsupported
from tests.policies.test_new_network import toy_episode
from tests.support import own_networks as nets
from tests.support.jobs import (
    arrays,
    assert_same_run,
    configure,
    replace,
    run_job,
    small,
    snapshot,
)
from tests.support.manual import examples

pytestmark = pytest.mark.usefixtures("one_core")
NETS, PICKING = nets.__name__, "task=tests.policies.test_new_network:picking"
MINE = """
import os
import jax, jax.numpy as jnp, refqd_mpi

def init(key, observation_size, action_size):
    return {"w": jax.random.uniform(key, (observation_size, action_size), minval=-1)}

def apply(params, memory, x):
    return memory, 5 + GAIN * jnp.tanh(x @ params["w"])

GAIN = float(os.environ.get("GAIN", 1))
net = refqd_mpi.Network(init=init, apply=apply)
"""


def settings(network, *others, emitter="ME"):
    words = [word for word in small(emitter) if not word.startswith("network.")]
    return replace(words, f"network={network}", *others)


def filled(archive):
    cells = np.flatnonzero(np.isfinite(archive["fitnesses"]))
    assert len(cells) >= 3
    return cells


@pytest.mark.hasty
def test_a_network_that_began_in_xla_stays_there(train, tmp_path, monkeypatch):
    def engine_after(out, generations):
        train(*settings(f"{NETS}:wave", f"generations={generations}", f"out={tmp_path / out}"))
        runtime = json.loads((tmp_path / out / "runtime_env.json").read_text())
        return runtime["numerics"]["network_engine"]

    def refuse(policy):
        raise Unsupported("this machine")

    with monkeypatch.context() as patch:
        patch.setattr(start, "cached_network_kernel", refuse)
        assert engine_after("old", 0) == "xla"
    assert (engine_after("old", 1), engine_after("new", 0)) == ("xla", "simd")


@pytest.mark.slow
def test_a_flax_gru_earns_its_scores_under_flax_and_the_same_bits_on_three_ranks(
    train, command, tmp_path
):
    words = settings(f"{NETS}:gru", "network.hidden=2", "task.random_starts=true", "generations=3")
    out = tmp_path / "one"
    assert train(*words, f"out={out}") == 0
    run, apply = refqd_mpi.load(out), jax.jit(nets.GRU(2, 2).apply)
    archive, cells = run.archive, filled(run.archive)
    assert run.config["network.kwargs.hidden"] == 2

    def in_flax(params, carry, observation):
        carry[:], action = apply(params, carry, observation)
        return np.array(action)

    for cell in cells[:4]:
        policy, key = run.policy(cell=cell), archive["start_keys"][cell]
        for act in [partial(in_flax, policy.params, np.zeros(2)), policy][: 1 + (cell == cells[0])]:
            fitness, descriptor = toy_episode(act, key)
            assert archive["fitnesses"][cell] == pytest.approx(fitness, abs=1e-3)
            assert archive["descriptors"][cell] == pytest.approx(descriptor, abs=1e-4)
    assert command("reeval", out, "episodes=1", "starts=scored") == 0
    replayed = arrays(out / "study-archive-1-scored.npz")["fitnesses"]
    np.testing.assert_array_equal(replayed.ravel()[cells], archive["fitnesses"][cells])

    train(*replace(words, "generations=1"), f"out={tmp_path / 'resumed'}")
    run_job(*words, f"out={tmp_path / 'resumed'}", ranks=3, forked=True)
    assert_same_run(out, tmp_path / "resumed")


@pytest.mark.hasty
@pytest.mark.parametrize(
    ("emitter", "task"), [("PGA-ME", "task=toy"), ("DQN-ME", PICKING), ("ASCII-ME", "task=toy")]
)
def test_the_emitters_with_gradients_train_it(train, write, tmp_path, emitter, task):
    write("mine", MINE.replace("5 + ", ""))
    words = settings("mine:net", task, "engine=xla", "generations=2", emitter=emitter)
    words += ["emitter.proportion_mutation_ga=0"]
    train(*replace(words, "generations=0"), "out=run")
    before = arrays("run/archive.npz")["genotypes"]
    assert train(*words, "out=run") == 0
    after = arrays("run/archive.npz")
    is_new = ~(after["genotypes"][:, None] == before).all(axis=2).any(axis=1)
    assert is_new[np.isfinite(after["fitnesses"])].any() or emitter == "DQN-ME"
    if emitter == "DQN-ME":  # Its few cells have their best elites from the start.
        state = arrays(max((tmp_path / "run/checkpoints").iterdir()))
        (moments,) = (x for name, x in state.items() if re.search("greedy/adam/(mu|first)", name))
        assert moments.shape == (2, 2) and moments.any()


@pytest.mark.hasty
def test_the_manuals_networks_fit_a_task_and_are_kept_apart_by_their_parameters(catalog, write):
    write("my_nets", "\n".join(examples("own-policy")))
    runs = [
        configure(catalog, "task=toy", *f"network=my_nets:{words}".split())
        for words in ("normed", "gru network.hidden=1", "gait", "gait network.period=5")
    ]
    heads = [algorithm.workload.policy.head for _, algorithm in runs]
    assert [head.n_weights for head in heads] == [256 + 4160 + 130 + 256, 12 + 4 + 4, 4, 4]
    assert heads[2].identity() != heads[3].identity()
    assert runs[3][0].network.folder_name == "my_nets:gait,period=5.0"


@pytest.mark.hasty
def test_an_open_loop_policy_gives_back_its_own_class_and_begins_again_on_reset(train, tmp_path):
    train(*settings(f"{NETS}:wave", PICKING, "generations=0", f"out={tmp_path / 'run'}"))
    policy = refqd_mpi.load(tmp_path / "run").policy()
    assert isinstance(policy.params, nets.Wave)
    amplitude, phase = policy.params
    wanted = (amplitude * np.sin(2 * np.pi * (np.arange(11)[:, None] / 8 + phase))).argmax(axis=1)
    for _ in range(2):
        assert [policy(np.zeros(2)) for _ in wanted] == wanted.tolist()
        policy.reset()


@pytest.fixture
def picked(train, write):
    """A run whose network's outputs all lie above 1."""
    write("mine", MINE)
    words = settings("mine:net", PICKING, "generations=1", "out=run")
    assert train(*words) == 0
    return replace(words, "generations=2")


@pytest.mark.hasty
def test_a_discrete_action_is_the_highest_output_before_any_clipping(picked):
    run, seen = refqd_mpi.load("run"), np.float32([[-1, 0.25], [0, 0.25], [1, 0.25]])
    for cell in filled(run.archive):
        policy = run.policy(cell=cell)
        actions = (seen @ policy.params["w"]).argmax(axis=1)
        assert run.archive["fitnesses"][cell] == actions @ [1, 2, 3]
        assert policy(seen).tolist() == actions.tolist()


@pytest.mark.hasty
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("jnp.tanh", "jnp.sin", "computes something else than"),
        ('"GAIN", 1', '"GAIN", 2', "computes something else than"),
        ('"w"', '"v"', r"has w of shape \[2, 2\], where network=mine:net has v of shape \[2, 2\]"),
    ],
)
def test_after_an_edit_nothing_plays_the_genotypes_as_another_network(
    picked, train, command, write, old, new, message
):
    write("mine", MINE.replace(old, new))
    before = snapshot("run")
    with pytest.raises(Refusal, match="the file of mine:net was edited"):
        train(*picked)
    for use in (
        partial(train, *picked, "resume=force-allow"),
        partial(command, "reeval", "run", "episodes=1"),
        partial(command, "render", "run"),
    ):
        with pytest.raises(Refusal, match=message):
            use()
    policy = refqd_mpi.load("run").policy()
    with pytest.raises(ValueError, match=message):
        policy(np.zeros(2))
    assert policy.params["w"].shape == (2, 2)
    assert before.items() <= snapshot("run").items()


@pytest.mark.hasty
def test_a_change_outside_its_file_is_noticed_too(picked, train, write, monkeypatch):
    for gain, message in [("3", "computes something else"), ("1.000001", "is not traced as it")]:
        monkeypatch.setenv("GAIN", gain)
        write("mine", MINE)
        with pytest.raises(Refusal, match=message):
            train(*picked)
    assert train(*picked, "resume=force-allow") == 0


@pytest.mark.hasty
def test_a_policy_imports_only_to_act_and_never_a_librarys_function(picked, write, tmp_path):
    definition, run = sys.modules.pop("mine").net, refqd_mpi.load("run")
    (tmp_path / "mine.py").unlink()
    wanted = (np.ones(2) @ run.policy().params["w"]).argmax()
    assert run.policy(network=definition)(np.ones(2)) == wanted
    with pytest.raises(ValueError, match="there is no module mine"):
        run.policy()(np.ones(2))
    fields = json.loads(str(run.result["head_fields"])) | {"name": "uuid:uuid4"}
    run.result["head_fields"] = np.array(json.dumps(fields))
    with pytest.raises(ValueError, match="not trusted to name the code of an installed package"):
        run.policy()(np.ones(2))


@pytest.mark.slow
def test_ranks_whose_networks_differ_are_refused(write, tmp_path):
    write("mine", MINE.replace('float(os.environ.get("GAIN", 1))', "os.getpid()"))
    words = settings("mine:net", PICKING, "out=run")
    job = run_job(*words, ranks=2, forked=True, cwd=tmp_path, status=2)
    assert job.stderr.count("network=mine:net on rank 1") == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("emitter=PGA-ME network=mine:counting", "needs a network that has no memory"),
        ("emitter=ASCII-ME network=mine:looping", "takes gradients of the network, which JAX can"),
        ("emitter=DCRL-ME task.clips=true", "folds a descriptor into the first layer of an MLP"),
        ("emitter=Ref-PGA-ME", "needs a network with a shared trunk"),
        ("framework=GA", "has no network to choose.*recurrent layer"),
        ("framework=GPI-PD", "has no network to choose.*preference"),
        ("task=arm", "does not suit task=arm"),
        ("network.width=3", "unknown setting 'network.width' for network=mine:net"),
        ("network=mine:nett", "Did you mean mine:net?"),
    ],
)
def test_what_cannot_use_it_says_why(catalog, write, words, message):
    others = """
counting = refqd_mpi.Network(init=init, apply=apply, memory=0)
halved = lambda w: jax.lax.while_loop(lambda w: w.max() > 1, lambda w: w / 2, w)
looping = refqd_mpi.Network(init=init, apply=lambda p, m, x: (m, halved(x @ p["w"])))
"""
    write("mine", MINE + others)
    with pytest.raises(Refusal, match=message):
        configure(catalog, *replace(["task=toy", "network=mine:net"], *words.split()))


def test_q_learning_on_a_built_in_network_that_ends_in_tanh_says_why_not(catalog):
    with pytest.raises(Refusal, match="its outputs end in tanh"):
        configure(catalog, PICKING, "emitter=DQN-ME")
