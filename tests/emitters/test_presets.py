"""RefQD's twelve presets."""

import jax
import numpy as np
import pytest

from refqd_mpi.common.errors import Refusal
from refqd_mpi.emitters.gradient import GradientEmitter
from refqd_mpi.job.plan import plan_run, run_of
from refqd_mpi.learners.dqn import DoubleDQN
from refqd_mpi.learners.td3_losses import TD3Losses
from refqd_mpi.run.settings import flatten
from tests.cluster.test_placement import GB, cards, machine
from tests.support.jobs import (
    arrays,
    column,
    configure,
    newest_checkpoint,
    replace,
    small,
)

pytestmark = pytest.mark.usefixtures("one_core")

# Whether it shares a trunk, its store, batch, learner steps, reeval_factor and refresh depth.
PRESETS = {
    "*-ME-G": (False, "GPU", 100, 300, 5, 0),
    "*-ME": (False, "CPU", 100, 300, 5, 0),
    "*-ME-S": (False, "CPU", 8, 24, 60, 0),
    "V-Ref-*-ME-G": (True, "GPU", 100, 300, 5, 0),
    "V-Ref-*-ME": (True, "CPU", 100, 300, 5, 0),
    "Ref-*-ME": (True, "CPU-Depth", 100, 300, 5, 1),
}
BUDGETS = {
    "ant_uni": {"": (6000, 600_000), "S": (75_000, 600_000), "Ref": (5000, 600_000)},
    "Pong-v5": {"": (750, 75_000), "S": (9600, 76_800), "Ref": (650, 78_000)},
    "Boxing-v5": {"": (850, 85_000), "S": (10_800, 86_400), "Ref": (700, 84_000)},
}


@pytest.mark.parametrize("task", BUDGETS)
@pytest.mark.parametrize("preset", PRESETS)
def test_the_published_settings_and_budgets(catalog, preset, task):
    family, steps = ("DQN", "dqn") if task.endswith("v5") else ("PGA", "critic")
    config, algorithm = configure(catalog, f"task={task}", f"emitter={preset.replace('*', family)}")
    own, kind = flatten(config.emitter.model_dump()), "Ref" * preset.startswith("Ref")
    names = ("repertoire_type", "env_batch_size", f"num_{steps}_training_steps", "reeval_factor")
    shared = config.network.name.endswith("-Share")
    assert (shared, *map(own.get, names), own["refresh_depth"]) == PRESETS[preset]
    assert own["repertoire_kwargs.depth"] == ({"PGA": 4, "DQN": 2}[family] if kind else 1)
    assert own.get("representation_lr_decay_rate", 1) == (0.98 if kind else 1)
    assert own["replay_buffer_size"] == {"PGA": 1_000_000, "DQN": 200_000}[family]
    spent = algorithm.generations, algorithm.schedule.counts(algorithm.generations)["n_evals"]
    assert spent == BUDGETS[task]["S" if preset.endswith("S") else kind]


def assert_trains(train, folder, words):
    assert train(*words, "generations=0", f"out={folder}") == 0
    before = arrays(newest_checkpoint(folder))
    assert train(*words, "generations=3", f"out={folder}") == 0
    after = arrays(newest_checkpoint(folder))
    moved = {name for name in before if not np.array_equal(before[name], after[name])}
    assert {"state/genotypes", "state/learner/greedy/params/layer0/kernel"} <= moved
    assert ("state/trunk" in moved) == any("Ref" in word for word in words)
    assert column(folder, "qd_score")[-1] > column(folder, "qd_score")[0]
    assert not column(folder, "nonfinite").any()


def mutation_losses(settings, policy, state, parents, heads):
    """Return what a gradient mutation should lower, for (n, weights) heads, on all transitions."""
    batch = state.buffer.take(state.buffer.draw(np.random.default_rng(0), (1000,)))

    def loss(learner, batch, parent, head):
        parent, head = map(policy.head.unflatten, (parent, head))
        now, then = (
            policy.trunk.apply(learner.trunk.params, observations)
            for observations in (batch.observation, batch.next_observation)
        )
        if settings.needs_actions == "continuous":
            critic = learner.critics.params[0]
            return TD3Losses(policy, settings).head_loss(head, critic, batch.observation, now)
        features = batch._replace(observation=now, next_observation=then)
        return DoubleDQN(policy, settings, trunk=None).head_loss(head, parent, features, then)

    return jax.jit(jax.vmap(loss, (None, None, 0, 0)))(state.learner, batch, parents, heads)


each_family = pytest.mark.parametrize(("family", "task"), [("PGA", "toy"), ("DQN", "toy-v5")])
TWINS = {"*-ME-G": "*-ME", "*-ME-S": "*-ME", "V-Ref-*-ME-G": "V-Ref-*-ME"}


@each_family
@pytest.mark.parametrize("preset", TWINS)
def test_when_small_some_differ_from_another_only_in_their_store(catalog, preset, family, task):
    """So the next test leaves them out. Without a GPU, the kind of store changes nothing."""
    one, other = (
        flatten(configure(catalog, *small(name.replace("*", family), task))[0].model_dump())
        for name in (preset, TWINS[preset])
    )
    differing = {key for key in one | other if one.get(key) != other.get(key)}
    assert differing - {"emitter.repertoire_type"} == {"emitter.name"}


@pytest.mark.slow
@each_family
@pytest.mark.parametrize("preset", [name for name in PRESETS if name not in TWINS])
def test_each_trains(train, catalog, tmp_path, monkeypatch, preset, family, task):
    """Genetic children alone raise the QD score, so the other two kinds are looked at too."""
    words, tell, seen = small(preset.replace("*", family), task), GradientEmitter.tell, {}
    config, algorithm = configure(catalog, *words)
    policy = algorithm.workload.policy

    def watched(emitter, state, feedback, streams):
        if streams.generation == 3:
            mutated, greedy = (feedback.batch.made_by(name) for name in ("gradient", "greedy"))
            children = feedback.fetch(np.flatnonzero(mutated))
            parents = feedback.store[feedback.batch.groups[0].parents[:, 0]]
            before, after = (
                mutation_losses(config.emitter, policy, state, parents, heads)
                for heads in (parents, children)
            )
            seen.update(gains=before - after, moves=np.abs(children - parents).max(axis=1))
            seen["greedy child"] = feedback.fetch(np.flatnonzero(greedy))
            seen["greedy"] = [policy.head.flatten(state.learner.greedy.params)]
        return tell(emitter, state, feedback, streams)

    monkeypatch.setattr(GradientEmitter, "tell", watched)
    monkeypatch.setattr(GradientEmitter, "stays_on_device", False)  # This `tell` reads the store.
    assert_trains(train, tmp_path, words)
    assert len(seen["gains"]) == {"PGA": 11, "DQN": 3}[family] and (seen["gains"] > 0).all()
    # Each of Adam's 4 steps moves a weight whose gradient is steady by the rate, which is 0.001.
    np.testing.assert_allclose(seen["moves"], 0.004, rtol=0.1)
    np.testing.assert_array_equal(seen["greedy child"], seen["greedy"])


@pytest.mark.slow
def test_refqd_trains_on_a_real_game(train, tmp_path):
    # Trained for longer, a Q-network's values come close, so that its actions begin to vary.
    words = replace(small("Ref-DQN-ME", "Pong-v5"), "emitter.num_mutation_steps=300")
    assert_trains(train, tmp_path, words)


@pytest.mark.slow
def test_without_the_greedy_policy_there_is_no_learner(train, tmp_path):
    words = [*small("DQN-ME", "toy-v5"), "emitter.using_greedy=false", f"out={tmp_path}"]
    assert train(*words, "generations=1") == train(*words, "generations=2") == 0
    state = arrays(newest_checkpoint(tmp_path))
    assert len(state["state/buffer/rows"]) == 3 * 7 * 25
    assert not [name for name in state if "learner" in name]


@pytest.mark.parametrize(
    ("emitter", "typed", "meant"),
    [
        ("Ref-DQN-ME", "emitter.learning_rate", "emitter.decision_learning_rate"),
        ("V-Ref-PGA-ME", "emitter.policy_learning_rate", "emitter.decision_learning_rate"),
        ("PGA-ME", "emitter.decision_learning_rate", "emitter.policy_learning_rate"),
        ("DCRL-ME", "emitter.learning_rate", "emitter.policy_learning_rate"),
        ("DQN-ME", "emitter.policy_learning_rate", "emitter.learning_rate"),
        ("DQN-ME", "emitter.num_pg_training_steps", "emitter.num_mutation_steps"),
        ("PGA-ME", "emitter.num_dqn_training_steps", "emitter.num_critic_training_steps"),
        ("Ref-DQN-ME", "network.conv_strides", "network.representation_conv_strides"),
    ],
)
def test_another_presets_setting_is_refused_with_its_counterpart(catalog, emitter, typed, meant):
    task = "Pong-v5" if "DQN" in emitter else "dcrl_ant_uni"
    with pytest.raises(Refusal, match=rf"Did you mean {meant}\?"):
        configure(catalog, f"task={task}", f"emitter={emitter}", f"{typed}=1")


def check_memory(catalog, node, *words):
    config, _ = configure(catalog, "task=Pong-v5", *words)
    plan_run(run_of(config), [node]).check_memory([[0]], [node])


def test_a_store_that_cannot_fit_is_refused_with_the_sizes_and_the_ways_out(catalog):
    with pytest.raises(Refusal) as refusal:
        check_memory(catalog, machine(memory=16 * GB), "emitter=DQN-ME")
    for part in ("has 16 GB", "17.8 GB for the store", "lower framework.n_centroids", "Ref"):
        assert part in str(refusal.value)
    check_memory(catalog, machine(memory=16 * GB), "emitter=DQN-ME", "framework.n_centroids=300")
    check_memory(catalog, machine(memory=16 * GB), "emitter=Ref-DQN-ME")


def test_a_store_that_cannot_fit_on_the_gpu_is_refused(catalog):
    node = machine(memory=64 * GB, gpus=cards("a"))
    with pytest.raises(Refusal, match=r"gpu 0, which has 12\.9 GB.*repertoire_type=CPU"):
        check_memory(catalog, node, "emitter=DQN-ME-G", "device=learner_gpu")
    check_memory(catalog, node, "emitter=DQN-ME", "device=learner_gpu")
