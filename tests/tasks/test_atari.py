"""Atari games on the real EnvPool."""

import envpool
import numpy as np
import pytest
from flax import linen

from refqd_mpi.common.errors import Refusal
from refqd_mpi.config.catalog import Catalog
from refqd_mpi.rollout.host import HostRollout
from refqd_mpi.rollout.transitions import transition_dtype
from refqd_mpi.tasks import atari
from tests.support.jobs import (
    TWO_NODES,
    arrays,
    assert_same_run,
    column,
    configure,
    replace,
    run_job,
    small,
)
from tests.support.midway import train_and_copy


def setup(game, *changes, emitter="Ref-DQN-ME"):
    workload = configure(Catalog(), *replace(small(emitter, game), *changes))[1].workload
    task, policy = workload.task, workload.policy
    context = {"trunk": policy.trunk.init(np.random.default_rng(0)), "start_key": task.start_key(1)}
    return task, policy, HostRollout(task, policy, 8, on_gpu=False), context


def always(policy, *actions):
    """Return heads that each prefer one action, whatever they see."""
    heads = np.zeros((len(actions), policy.head.n_weights), np.float32)
    heads[np.arange(len(actions)), np.subtract(actions, policy.head.widths[-1])] = 1
    return heads


@pytest.mark.parametrize(("game", "head", "offset"), [("Pong", 3078, 22), ("Boxing", 9234, 100)])
def test_the_papers_sizes(game, head, offset):
    def workload(emitter):
        return configure(Catalog(), f"task={game}-v5", f"emitter={emitter}")[1].workload

    shared, spec = workload("Ref-DQN-ME").policy, workload("DQN-ME").task.spec
    assert (shared.trunk.n_weights, shared.head.n_weights) == (4_037_280, head)
    assert shared.trunk.widths == (84 * 84, 21 * 21 * 32, 11 * 11 * 64, 7744, 512)
    assert workload("DQN-ME").policy.head.n_weights == 4_037_280 + head
    assert spec.qd_offset == offset
    assert 200_000 * transition_dtype(spec).itemsize < 1.6e9


@pytest.mark.parametrize("emitter", ["DQN-ME", "Ref-DQN-ME"])
def test_the_network_equals_one_made_of_flax_layers(emitter):
    policy, rng = setup("Pong-v5", emitter=emitter)[1], np.random.default_rng(0)
    trunk, head = (
        part.unflatten(rng.normal(0, 0.3, part.n_weights)) for part in vars(policy).values()
    )
    frames = rng.integers(256, size=(5, 21, 16, 1), dtype=np.uint8)
    first, second, *dense, last = ({"params": p} for p in (*trunk.values(), *head.values()))
    x = linen.leaky_relu(linen.Conv(3, (4, 4), 2).apply(first, frames / 255))
    x = linen.leaky_relu(linen.Conv(4, (3, 3), 2).apply(second, x)).reshape(5, -1)
    for layer in dense:
        x = linen.leaky_relu(linen.Dense(8).apply(layer, x))
    ours = policy.head.apply(head, policy.trunk.apply(trunk, frames.reshape(5, -1)))
    np.testing.assert_allclose(ours, linen.Dense(6).apply(last, x), atol=1e-4)


def test_a_convolutions_first_weights_are_truncated_lecun_normal():
    trunk = configure(Catalog(), "task=Pong-v5", "emitter=Ref-DQN-ME")[1].workload.policy.trunk
    layer = trunk.unflatten(trunk.init(np.random.default_rng(0)))["convolution1"]
    assert layer["kernel"].var() == pytest.approx(1 / (4 * 4 * 32), rel=0.03)
    assert 2.2 < np.abs(layer["kernel"]).max() / layer["kernel"].std() < 2.32
    assert not layer["bias"].any()


def test_descriptors_count_the_action_before_each_step():
    for game, actions, flags in (
        ("Pong-v5", (1, 2), [[0], [1]]),
        ("Boxing-v5", (0, 1, 5, 10), [[0, 0], [1, 0], [0, 1], [1, 1]]),
    ):
        _, policy, rollout, context = setup(game)
        played = rollout.play(always(policy, *actions), context)
        np.testing.assert_allclose(played.descriptors, np.multiply(flags, 24 / 25))


def test_episodes_equal_a_plain_loop_and_finished_games_take_no_step(monkeypatch):
    task, policy, rollout, context = setup(
        "Breakout-v5", "task.descriptor=[[1],[2,3]]", "task.episode_len=60"
    )
    stepped, step = [], atari.AtariEnvironments.step
    monkeypatch.setattr(
        atari.AtariEnvironments, "step", lambda *a: stepped.extend(a[1]) or step(*a)
    )
    actions = (0, 1, 2, 3, 1, 3)
    played = rollout.play(always(policy, *actions), context, transitions=True)
    assert played.steps.min() < played.steps.max() and len(stepped) == played.steps.sum()

    options = {"stack_num": 1, "img_height": 21, "img_width": 16, "episodic_life": True}
    for action, fitness, _, _, rows in zip(actions, *played[:4], strict=True):
        game = envpool.make_gymnasium(task.name, num_envs=1, seed=1, **options)
        frames, rewards, over = [game.reset()[0].ravel()], [], False
        while not over and len(rewards) < 60:
            frame, (reward,), (over,), _, _ = game.step(np.int32([action]))
            frames, rewards = [*frames, frame.ravel()], [*rewards, reward]
        np.testing.assert_array_equal(rows["observation"], frames[:-1], strict=True)
        assert (rows["reward"].tolist(), fitness) == (rewards, sum(rewards))
        assert set(rows["action"]) == {action}
        assert rows["done"].sum() == rows["done"][-1] == 1
        assert rows["truncated"].sum() == rows["truncated"][-1] == (not over)


def test_doing_nothing_loses_pong_by_21_points():
    _, policy, rollout, context = setup("Pong-v5", "task.episode_len=2000")
    played = rollout.play(always(policy, 0), context, transitions=True)
    assert played.fitness[0] == -21 and played.transitions[0]["reward"][-1] == -1


@pytest.mark.parametrize("emitter", ["DQN-ME", "Ref-DQN-ME"])
def test_an_episode_depends_neither_on_its_place_nor_on_what_ran_before(emitter):
    _, policy, rollout, context = setup("Boxing-v5", "task.episode_len=40", emitter=emitter)
    heads = np.stack([policy.head.init(np.random.default_rng(seed)) for seed in range(6)])

    def episodes(heads):
        return [rows.tobytes() for rows in rollout.play(heads, context, True).transitions]

    first = episodes(heads)
    assert len(set(first)) > 2
    assert episodes(heads[::-1])[::-1] == first
    assert episodes(heads[5:]) == first[5:]


def test_runs_with_different_seeds_share_no_game_seed(monkeypatch):
    task, seeds, make = setup("Pong-v5")[0], [], envpool.make
    monkeypatch.setattr(
        envpool, "make", lambda *a, **k: seeds.append(k["env_seed"]) or make(*a, **k)
    )
    starts = set()
    for seed in (1, 2, 3):
        games = task.environments(np.tile(task.start_key(seed), (2, 1)), threads=1)
        games.reset()
        for _ in range(20):  # Until the ball is in play, all starts look alike.
            (one, other), *_ = games.step(np.arange(2), np.zeros(2, np.int32))
        starts.add(one.tobytes())
        assert one.tobytes() == other.tobytes()
    assert seeds == [[1, 1], [2, 2], [3, 3]] and len(starts) > 1


def test_values_that_are_not_finite_spoil_their_own_game_alone():
    _, policy, rollout, context = setup("Pong-v5")
    heads = always(policy, 2, 2, 2)
    heads[1, -1] = np.nan
    played = rollout.play(heads, context, transitions=True)
    assert played.fitness.tolist() == [0, -np.inf, 0]
    assert list(map(len, played.transitions)) == [25, 0, 25]


def test_without_the_package_the_extra_is_named(monkeypatch):
    monkeypatch.setattr(atari, "find_spec", lambda name: None)
    with pytest.raises(Refusal, match=r"\[atari\]"):
        setup("Qbert-v5")


@pytest.mark.slow
def test_another_game_trains_and_its_cfg_yaml_resumes_it(train, tmp_path):
    words = [*small("ME", "Breakout-v5"), "task.descriptor=[[1],[2,3]]", f"out={tmp_path}"]
    assert train(*words, "generations=1") == 0
    assert train(f"config={tmp_path / 'cfg.yaml'}", "generations=2") == 0
    saved = arrays(tmp_path / "archive.npz")
    assert (saved["task"], saved["generation"], saved["centroids"].shape) == (
        "Breakout-v5",
        2,
        (30, 2),
    )


@pytest.mark.slow
def test_the_same_bits_on_1_and_3_ranks_and_after_resuming(train, tmp_path):
    variants = {
        "plain": small("DQN-ME", "Pong-v5"),
        "shared": [*small("Ref-DQN-ME", "Boxing-v5"), "overlap=true"],
    }
    second_parts = []
    for name, settings in variants.items():
        # A chunk for each rank, and no more: a game takes long to start.
        words = replace(settings, "emitter.env_batch_size=5", "chunk_size=2", "generations=4")
        train_and_copy(train, words, tmp_path / name / "alone", 1, tmp_path / name / "resumed")
        second_parts += [*words, f"out={tmp_path / name / 'resumed'}", "::"]
    assert run_job(*second_parts, ranks=3, env=TWO_NODES, forked=True).stderr == ""
    for name in variants:
        assert (column(tmp_path / name / "resumed", "bytes_results")[2:] > 0).all()
        assert_same_run(tmp_path / name / "alone", tmp_path / name / "resumed")
