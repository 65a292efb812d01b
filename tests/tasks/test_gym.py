import random

import gymnasium
import numpy as np
import pytest

from refqd_mpi.results.stored import Result
from refqd_mpi.tasks.gym import Gym
from tests.run.test_stored_runs import STORED
from tests.support.jobs import configure

SAVABLE = [
    name
    for name, specification in gymnasium.registry.items()
    if any(
        str(specification.entry_point).startswith(f"gymnasium.envs.{family}.")
        for family in ("classic_control", "toy_text", "mujoco")
    )
    and not name.endswith("-v4")
]
ONE = np.zeros(1, int)


def actions_for(spec, count):
    rng = np.random.default_rng(0)
    if spec.discrete_actions:
        return rng.integers(spec.action_size, size=(count, 1))
    return rng.uniform(-1, 1, (count, 1, spec.action_size)).astype(np.float32)


@pytest.mark.filterwarnings("ignore:.*calling 'step")
@pytest.mark.parametrize("name", SAVABLE)
def test_a_saved_state_goes_on_as_if_unbroken(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo logs there what it dislikes in Gymnasium's half cheetah.
    task = Gym(name=name)
    unbroken, other = (task.environments(np.array([[0, seed]], np.uint32), 1) for seed in (1, 2))
    unbroken.reset(), other.reset()
    for time, action in enumerate(actions_for(task.spec, 8)):
        if time == 3:
            assert len(unbroken.save(0)) == task.state_size()
            other.load(0, unbroken.save(0))
        expected = unbroken.step(ONE, action)
        if time >= 3:
            for ours, theirs in zip(other.step(ONE, action), expected, strict=True):
                np.testing.assert_array_equal(ours, theirs)


def test_an_id_is_gymnasiums_before_it_is_an_atari_game(catalog):
    hopper, breakout = (
        configure(catalog, "framework=GA", f"task={name}")[0].task
        for name in ("Hopper-v5", "Breakout-v5")
    )
    assert (hopper.spec.observation_shape, hopper.episode_len) == ((11,), 1000)
    assert breakout.spec.observation_shape == (84, 84)


def test_every_jax_task_suits_the_ga(catalog):
    functions = ("arm", "sphere", "rastrigin", "arm_proj", "sphere_proj", "rastrigin_proj")
    for name in (n for n in catalog.choices("task") if "-" not in n and n not in functions):
        assert (
            configure(catalog, "framework=GA", f"task={name}")[1].workload.policy.head.hidden == 50
        )


def test_a_careless_environment_is_seeded_and_leaves_the_callers_generators_alone():
    task, rewards = Gym(name="tests.support.odd_envs:Careless-v0"), []
    for outer, seed in ((1, 7), (2, 7), (2, 8)):
        random.seed(outer), np.random.seed(outer)
        games = task.environments(np.array([[0, seed]], np.uint32), 1)
        games.reset()
        seen, reward, _, _ = games.step(ONE, ONE)
        games.close()
        rewards.append(reward[0])
        assert seen.tolist() == [[0, 0, 1]]
        assert random.random() == random.Random(outer).random()
        assert np.random.random() == np.random.RandomState(outer).random()
    assert rewards[0] == rewards[1] != rewards[2]


@pytest.mark.parametrize("name", ["ME", "Ref-PGA-ME", "DCRL-ME", "Ref-DQN-ME"])
def test_a_result_describes_its_own_network(catalog, name):
    _, algorithm = configure(catalog, f"config={STORED / 'v1' / name / 'cfg.yaml'}")
    ours, theirs = (
        Result.open(STORED / "v1" / name).policy().agent.policy,
        algorithm.workload.policy,
    )
    assert (ours.head, ours.trunk.widths) == (theirs.head, theirs.trunk.widths)
    assert ours.trunk == theirs.trunk or not ours.trunk.n_weights
