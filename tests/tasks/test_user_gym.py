"""Users' Gymnasium environments are scored rightly, or refused."""

import random

import numpy as np
import pytest
import yaml

import refqd_mpi
from refqd_mpi.common.errors import Refusal
from refqd_mpi.policies.control import MLPSettings
from refqd_mpi.policies.policy import Policy
from refqd_mpi.rollout.host import HostRollout
from refqd_mpi.tasks.gym import Gym
from tests.support.jobs import column, configure
from tests.support.unruly import walk

SMALL = ["network.mlp_hidden_layer_sizes=[2]"]
FEW = [*SMALL, "framework.grid_shape=[4]", "emitter.env_batch_size=2"]
pytestmark = pytest.mark.usefixtures("world")


def evaluator(name, *settings, **options):
    name = f"tests.support.unruly:{name}"
    return refqd_mpi.Evaluator(name, settings=[*SMALL, *settings], **options)


def scores(name, *settings, count=5, **options):
    with evaluator(name, *settings, **options) as evaluate:
        return evaluate(evaluate.random_genotypes(count))


@pytest.mark.parametrize(
    ("name", "fitness", "shares"),
    [
        ("clock", 1 + 2 + 3, True),
        ("goal", 2 + 2 + 2, True),
        ("one_client", 1 + 2 + 3, True),
        ("buffered", 1 + 2 + 3, False),
        ("legacy", 3, False),
        ("arrays", 3, False),
        ("scalarised", 3, False),
        ("far", 3e8 + 0.75, False),
        ("outside_at_the_end", 3, False),
    ],
)
def test_every_episode_of_a_batch_has_the_score_worked_out_on_paper(name, fitness, shares, caplog):
    found = scores(name, "task.random_starts=true")
    assert found.fitness.tolist() == [fitness] * 5
    assert found.descriptors.tolist() == [[2]] * 5
    assert ("plays one at a time" in caplog.text) == shares


def test_global_generators_belong_to_the_episode():
    alone, together = (scores("dice", "task.random_starts=true", chunk_size=n) for n in (1, 5))
    np.testing.assert_array_equal(alone.fitness, together.fitness)
    np.testing.assert_array_equal(alone.descriptors, together.descriptors)
    assert len(set(alone.fitness)) == len(set(alone.descriptors[:, 0])) == 5
    assert len(set(scores("dice").fitness)) == 1  # They have one start.


def test_an_environment_that_seeds_the_generators_gets_a_plain_scripts_numbers():
    pythons, numpys = random.Random(42), np.random.RandomState(42)
    expected = sum(pythons.random() + numpys.random() for _ in range(3))
    np.testing.assert_allclose(scores("fixed_dice").fitness, expected, rtol=1e-12)


def test_sharing_that_the_trial_misses_ends_the_evaluation_and_can_be_declared():
    with evaluator("rarely_shared", chunk_size=32) as evaluate:
        idle = 0 * evaluate.random_genotypes(32)
        with pytest.raises(RuntimeError, match="side_by_side=False"):
            evaluate(idle)
    with evaluator("declared", chunk_size=32) as evaluate:
        assert evaluate(idle).fitness.tolist() == [1 + 2 + 3] * 32


def test_rare_noise_is_not_taken_for_sharing(caplog):
    with evaluator("rarely_noisy", chunk_size=32) as evaluate:
        idle = 0 * evaluate.random_genotypes(32)
        assert {score for _ in range(30) for score in evaluate(idle).fitness} == {0, 1}
    assert "does not resume exactly" in caplog.text


def test_an_environment_need_not_bear_the_trials_random_actions(caplog):
    with evaluator("fragile") as evaluate:
        assert evaluate(0 * evaluate.random_genotypes(2)).fitness.tolist() == [3, 3]
    assert "failed under random actions" in caplog.text


def test_episodes_that_go_on_from_a_parents_state_are_not_replayed(train, tmp_path):
    words = ["framework=GA", "framework.env_transfer=true", "framework.eval_num_steps=30"]
    words += ["framework.population_size=32", "chunk_size=32", "generations=2", f"out={tmp_path}"]
    assert train("task=tests.support.unruly:plain_cart", *words) == 0


@pytest.mark.parametrize(
    ("name", "note"), [("remembers", "does not resume exactly"), ("endless", "after 1,000 steps")]
)
def test_what_cannot_be_mended_gets_a_note(name, note, caplog):
    evaluator(name).close()
    assert note in caplog.text


def test_a_descriptor_cannot_alter_the_transitions(catalog):
    config, algorithm = configure(catalog, "task=tests.support.unruly:destructive", *SMALL)
    policy: Policy = algorithm.workload.policy
    genotypes, context = np.zeros((1, policy.head.n_weights), "f4"), {"trunk": np.zeros(0, "f4")}
    rollout = HostRollout(config.task, policy, 1, on_gpu=False)
    (rows,) = rollout.play(genotypes, context, True, np.zeros((1, 2), np.uint32)).transitions
    assert rows["observation"].ravel().tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("outside", r"the observation 2 is not in its space, Discrete\(2\)"),
        ("longer_observation", r"has shape \(2,\), unlike Box"),
        ("grey", "float64 does not fit Box"),
        ("no_reward", "a reward should be a number, and is None"),
        ("two_flags", "terminated should be one truth value"),
        ("growing_reward", "a reward has 2 values, and the first had 1"),
        ("two_rewards", "has 2 objectives"),
        ("old_step", "step should return observation, reward, terminated, truncated, info"),
        ("old_reset", "reset should return observation, info"),
        ("cut_short", "should play 9 steps.*TimeLimit of 7.*max_episode_steps=9"),
        ("without_descriptor", "has no descriptor"),
    ],
)
def test_what_breaks_the_rules_is_refused(train, tmp_path, name, message):
    with pytest.raises(Refusal, match=message):
        train(f"task=tests.support.unruly:{name}", *FEW, "generations=0", f"out={tmp_path}")
    assert not (tmp_path / "metrics.csv").exists()


def test_a_time_limit_that_it_is_made_with_counts():
    assert scores("long_limit", count=1).steps == [1005]
    assert scores("short_limit", count=1).steps == [7]
    assert scores("short_limit", "task.episode_len=5", count=1).steps == [5]
    with pytest.raises(ValueError, match="should play 8 steps"):
        evaluator("short_limit", "task.episode_len=8")


def test_a_run_that_was_cut_at_1000_steps_goes_on_so(train, tmp_path):
    words = ["task=tests.support.unruly:long_limit", *FEW, f"out={tmp_path}"]
    train(*words, "task.episode_len=1000", "generations=0")
    train(*words, "generations=1")
    assert column(tmp_path, "live_steps").tolist() == [2000, 2000]
    assert yaml.safe_load((tmp_path / "cfg.yaml").read_text())["task"]["episode_len"] == 1000


def test_the_ga_needs_no_descriptor_and_plays_a_shared_simulator(train, tmp_path):
    for name, fitness in (("without_descriptor", 3), ("clock", 6)):
        words = ["framework=GA", "framework.population_size=4", "generations=1"]
        train(f"task=tests.support.unruly:{name}", *words, f"out={tmp_path / name}")
        assert column(tmp_path / name, "fitnesses_mean")[-1] == fitness


@pytest.mark.parametrize("name", ["deep-sea-treasure-v0", "minecart-v0"])
def test_the_presets_of_gpi_repeat_and_play_side_by_side(name):
    task = Gym(name=name, episode_len=50)
    assert task.side_by_side and task.notes() == []


@pytest.mark.parametrize(("name", "is_separable"), [("plain", False), ("declared", True)])
def test_no_timing_decides_how_children_are_dealt(name, is_separable, monkeypatch):
    """Each rank makes its own trial, and only some may find it slow."""
    monkeypatch.setattr("refqd_mpi.tasks.gym_trials._SLOW_SECONDS", 0)
    monkeypatch.setattr("tests.support.unruly.plain", walk(), raising=False)
    task = Gym(name=f"tests.support.unruly:{name}")
    policy = MLPSettings(name="").policy(task.spec.observation_shape, task.spec.action_size)
    assert not task.side_by_side
    assert HostRollout(task, policy, 16, on_gpu=False).is_separable == is_separable
