import itertools

import mo_gymnasium
import numpy as np
import pytest

from refqd_mpi.cli import train as train_command
from refqd_mpi.common.errors import Refusal
from refqd_mpi.results.stored import Result
from tests.algorithms import test_ga
from tests.support.jobs import (
    TWO_NODES,
    arrays,
    assert_same_run,
    column,
    newest_checkpoint,
    replace,
    run_job,
)
from tests.support.midway import train_and_copy

pytestmark = pytest.mark.usefixtures("one_core")

_TINY = """steps_per_generation=20 timesteps_per_iter=50 eval_mo_freq=60 net_arch=[8,8]
    drop_rate=0.1 batch_size=8 buffer_size=70 learning_starts=10 gradient_updates=2 warmup_steps=30
    target_net_update_freq=7 initial_epsilon=0.5 epsilon_decay_steps=99 dynamics_net_arch=[8]
    dynamics_train_freq=35 dynamics_rollout_starts=40 dynamics_rollout_freq=15
    dynamics_rollout_batch_size=33 dynamics_buffer_size=50 dynamics_uncertainty_threshold=1e9
    num_eval_weights_for_front=7 num_eval_episodes_for_front=2 keep_best=false
    one_hot_levels=0 num_nets=2 dynamics_ensemble_size=3"""


def tiny(task="deep-sea-treasure-v0", framework="GPI-PD", *words):
    common = [f"framework={framework}", f"task={task}", "generations=7", "chunk_size=4"]
    own = (f"framework.{word}" for word in _TINY.split())
    return replace([*common, "task.episode_len=30", *own], *words)


@pytest.fixture(scope="module")
def run(world, catalog, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sea")
    assert train_command.run(world, [*tiny(), f"out={folder}"], catalog) == 0
    return folder


def test_the_saved_front_is_what_the_saved_policy_gets_in_the_real_sea(run):
    saved, env = (
        arrays(run / "front.npz"),
        mo_gymnasium.make("deep-sea-treasure-v0", max_episode_steps=30),
    )
    assert (saved["n_steps"], saved["history_steps"].tolist()) == (140, [60, 120])
    assert np.flatnonzero(np.isfinite(column(run, "hypervolume"))).tolist() == [3, 6]
    assert column(run, "imagined_steps")[-1] == 33 * len(range(45, 141, 15))
    for weight, value in zip(saved["weights"], saved["values"], strict=True):
        policy, (seen, _), total = Result(saved).policy(weight=weight), env.reset(), 0
        params = policy.agent.unpack(policy.arrays["trunk"], policy.arrays["head"])
        for time in range(30):
            action = policy.agent.act(params, None, seen[None], None).actions[0]
            seen, reward, *ends, _ = env.step(int(action))
            total += 0.99**time * reward.astype(float)
            if any(ends):
                break
        np.testing.assert_allclose(value, total)


@pytest.mark.slow
def test_the_same_bits_on_three_ranks_after_a_resume_in_mid_iteration(train, run, tmp_path):
    train(*replace(tiny(), "generations=4"), f"out={tmp_path}")
    run_job(*tiny(), f"out={tmp_path}", ranks=3, env=TWO_NODES, forked=True)
    assert_same_run(run, tmp_path)


@pytest.mark.slow
@pytest.mark.hasty
def test_so_too_without_a_model_and_without_gpi(train, tmp_path):
    """Minecart has three objectives, and draws from NumPy's global generator."""
    jobs = {
        1: tiny("minecart-v0", "GPI-LS", "framework.num_eval_weights_for_front=3"),
        3: tiny("fishwood-v0", "GPI-PD", "framework.use_gpi=false"),
    }
    for stop, words in jobs.items():
        train_and_copy(train, words, tmp_path / f"whole{stop}", stop, tmp_path / str(stop))
    first = arrays(newest_checkpoint(tmp_path / "1"))
    assert first["state/support"].tolist() == [[0, 1, 0], [0, 0, 1], [1, 0, 0]]
    assert len(first["state/actions"]) > 0
    resumed = [[*words, f"out={tmp_path / str(stop)}", "::"] for stop, words in jobs.items()]
    run_job(*itertools.chain(*resumed), ranks=3, env=TWO_NODES | {"TEST_HASTY": "1"}, forked=True)
    for stop in jobs:
        assert_same_run(tmp_path / f"whole{stop}", tmp_path / str(stop))


@pytest.mark.hasty
def test_the_best_measurement_is_kept_across_a_resume(train, tmp_path, monkeypatch):
    volumes = iter([1, 3, 9, 2, 8, 4, 5])
    monkeypatch.setattr("refqd_mpi.algorithms.gpi.fronts.hypervolume", lambda *_: next(volumes))
    own = ["framework.keep_best=true", "framework.eval_mo_freq=20", "framework.one_hot_levels=11"]
    words = [*replace(tiny(), *own), f"out={tmp_path}"]
    train(*replace(words, "generations=6"))
    train(*words)
    saved = arrays(tmp_path / "front.npz")
    assert saved["n_steps"] == 60
    np.testing.assert_array_equal(saved["values"], saved["history_values"][2])


@pytest.mark.slow
def test_it_learns_the_near_treasures(train, tmp_path):
    words = ["framework=GPI-LS", "task.episode_len=4", "task.total_steps=2000"]
    faster = ["timesteps_per_iter=500", "epsilon_decay_steps=1000", "eval_mo_freq=2000"]
    train(*words, *(f"framework.{word}" for word in faster), f"out={tmp_path}")
    front = arrays(tmp_path / "front.npz")["front"]
    np.testing.assert_allclose(front, [[0.7, -1], [8.2 * 0.99**2, -2.9701]], rtol=1e-6)


@pytest.mark.hasty
def test_ols_ends_when_no_weight_is_left(train, tmp_path, capfd):
    own = ["weight_selection_algo=ols", "timesteps_per_iter=10", "learning_starts=999"]
    train(
        *tiny("deep-sea-treasure-v0", "GPI-LS", *(f"framework.{w}" for w in own)), f"out={tmp_path}"
    )
    assert 20 <= column(tmp_path, "n_steps")[-1] < 140
    assert capfd.readouterr().err.count("OLS has no weight left") == 1


@pytest.mark.slow
@pytest.mark.hasty
def test_images(train, tmp_path):
    words = ["task.obs_shape=[36,40]", "task.episode_len=3", "generations=1"]
    train(*tiny("minecart-rgb-v0", "GPI-PD", "framework.dyna=false", *words), f"out={tmp_path}")
    stored = arrays(newest_checkpoint(tmp_path))["state/real/observation"]
    assert (stored.shape, stored.dtype) == ((20, 36 * 40 * 3), np.uint8) and stored.std() > 5
    assert column(tmp_path, "loss")[-1] > 0


def test_the_other_commands(train, command, run, capsys, tmp_path):
    value = ",".join(f"{x:.6g}" for x in arrays(run / "front.npz")["values"][2])
    for line, text in (
        ("status", "hypervolume"),
        ("report", "hypervolume"),
        ("plot", "deep-sea-treasure-v0-front.png"),
        ("render weight=[2,1]", f"discounted return [{value}]"),
    ):
        assert command(*line.split(), run) == 0
        assert text in capsys.readouterr().out
    for line, message in (
        ("render weight=[1,2,3]", "weight has 3 values, and the task has 2"),
        ("render weight=[1,-2]", "no negative"),
        ("render cell=1", "takes weight"),
        ("render iteration=1", "it has none; framework.save_interval"),
        ("reeval mode=actor", "anything to play again"),
    ):
        with pytest.raises(Refusal, match=message):
            command(*line.split(), run)
    imitation = test_ga.tiny("deep-sea-treasure-v0", f"target={run} target_weight=[0,1]")
    assert train(*imitation, f"out={tmp_path / 'ga'}") == command("reeval", tmp_path / "ga") == 0
    assert (column(tmp_path / "ga", "score_target")[1:] <= -1).all()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("framework.ref_point=[0,0,0]", "has 3 values"),
        ("task=CartPole-v1", "needs several objectives"),
        ("task=hopper_uni", "needs several objectives"),
        ("task=mo-mountaincarcontinuous-v0", "needs discrete actions"),
        ("framework.per=false", "needs framework.per=true"),
        ("task=minecart-rgb-v0", "set framework.dyna=false"),
        ("task=minecart-rgb-v0 framework.dyna=false", "task.obs_shape"),
        ("task.obs_shape=[40,40]", "has none"),
        ("framework.real_ratio=0", "no real step"),
        ("framework.save_interval=1 framework.timesteps_per_iter=300", "must be a multiple of"),
        ("framework.true_front=nowhere.csv", "nowhere.csv: cannot read it"),
    ],
)
def test_bad_input_is_refused(train, tmp_path, words, message):
    with pytest.raises(Refusal, match=message):
        train("framework=GPI-PD", *words.split(), f"out={tmp_path / 'run'}")
    assert list(tmp_path.iterdir()) == []
