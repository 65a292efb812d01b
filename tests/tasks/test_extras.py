"""The extras of each kind of task, against plain loops over the same episodes."""

import dataclasses
import re

import gymnasium
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import refqd_mpi
from refqd_mpi import Max, Mean, Min, Sum
from tests.support.jobs import ROOT
from tests.support.measuring import LARGE, glider
from tests.support.pogo import pogo

pytestmark = [pytest.mark.usefixtures("world", "one_core"), pytest.mark.hasty]
GENOTYPES = np.random.default_rng(0).random((5, 3), np.float32)


def play(task, *settings, count=5):
    """Return the scores of random linear policies, and each one's actions and start."""
    words = ["network.mlp_hidden_layer_sizes=[]", "task.random_starts=true", *settings]
    with refqd_mpi.Evaluator(task, settings=words, trajectories=True, chunk_size=3) as evaluate:
        shape = evaluate.random_genotypes(count).shape
        scores = evaluate(np.random.default_rng(1).normal(0, 0.6, shape).astype(np.float32))
    steps = scores.trajectories
    episodes = zip(steps.actions, steps.observations, scores.steps, strict=True)
    return scores, [(actions[: int(n)], seen[0]) for actions, seen, n in episodes]


def assert_extras(scores, expected, atol=1e-5):
    assert scores.extras.keys() == expected[0].keys()
    for name, rows in scores.extras.items():
        wanted = np.array([episode[name] for episode in expected], float)
        np.testing.assert_allclose(rows, wanted, 0, atol, err_msg=name, strict=True)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("jit", [False, True])
def test_a_functions_extras_are_its_own_and_blank_where_it_fails(jit, batched):
    numbers, reused = jnp if jit else np, {}

    def function(x):
        first = x[..., 0]
        reused.update(twice=2 * x, big=first > 0.6, tag=(first > 0.6) + LARGE)
        return numbers.where(first == GENOTYPES[3, 0], np.nan, first), x[..., :1], reused

    options = {"size": 3, "descriptor_bounds": [(0, 1)], "jit": jit, "batched": batched}
    task = refqd_mpi.FunctionTask(function=function, **options)
    with refqd_mpi.Evaluator(task, chunk_size=2) as evaluate:
        scores = evaluate(GENOTYPES)
    expected = [{"twice": 2 * x, "big": x[0] > 0.6, "tag": (x[0] > 0.6) + LARGE} for x in GENOTYPES]
    expected[3] = {"twice": [np.nan] * 3, "big": np.nan, "tag": np.nan}
    assert_extras(scores, expected, atol=0)


@pytest.mark.parametrize("engine", ["simd", "xla"])
def test_an_episode_keeps_what_each_extra_asks_for_over_its_live_steps(engine):
    scores, episodes = play(glider, f"engine={engine}", count=7)
    assert len(set(scores.steps)) > 2
    expected = []
    for actions, start in episodes:
        places = start + 0.3 * actions.cumsum(axis=0)
        reduced = {
            "fitness": (1 + places.prod(axis=1)).sum(),
            "place": places[-1],
            "spread": places.T @ actions / len(actions),
            "highest": places.max(axis=0) - 5,
            "lowest": places.min(axis=0) + 5,
            "rightwards": (actions[:, 0] > 0).sum(),
            "tag": LARGE - len(actions),
            "unknown": np.nan,
        }
        expected.append(reduced)
    assert_extras(scores, expected)


def test_a_brax_tasks_extras_are_of_the_state_after_each_step():
    from brax.envs.fast import Fast

    task = refqd_mpi.BraxTask(
        env=Fast,
        descriptor=lambda state: state.reward,
        descriptor_bounds=[(0, 1)],
        extras=lambda state, action: {"speed": Mean(state.obs[1]), "action": action},
        episode_len=6,
    )
    scores, episodes = play(task)
    speeds = [(0.02 * (actions[:, 0] > 0)).cumsum() for actions, _ in episodes]  # Brax's rule.
    assert np.ptp([speed[-1] for speed in speeds]) > 0
    pairs = zip(speeds, episodes, strict=True)
    assert_extras(scores, [{"speed": x.mean(), "action": actions[-1]} for x, (actions, _) in pairs])


@pytest.mark.parametrize("engine", ["mujoco", pytest.param("simd", marks=pytest.mark.slow)])
def test_a_mujoco_tasks_extras_are_those_of_mujoco_in_c(engine):
    def extras(data):
        swing = jnp.abs(data.qpos[2] - data.before.qpos[2])
        return {"toe": Max(data.site("toe").xpos), "swing": Sum(swing), "time": data.time}

    path = ROOT / "tests/support/pogo.xml"
    task = dataclasses.replace(pogo, model=path, extras=extras, start_noise=0, episode_len=12)
    (scores, episodes), expected = play(task, f"engine={engine}"), []
    for actions, _ in episodes:
        data = mujoco.MjData(model := mujoco.MjModel.from_xml_path(str(path)))
        toes, angles = [], [0]
        for action in actions:
            data.ctrl = 2 * action
            mujoco.mj_step(model, data, 4)
            toes.append(data.site("toe").xpos.copy())
            angles.append(data.qpos[2])
        swing = np.abs(np.diff(angles)).sum()
        expected.append({"toe": np.max(toes, axis=0), "swing": swing, "time": data.time})
    assert_extras(scores, expected, atol=1e-3)


class Walk(gymnasium.Env):
    """It reuses its `info`, and the array in that."""

    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.info = {"x": self.np_random.uniform(-0.5, 0.5, 1).astype(np.float32)}
        return self.info["x"], {}

    def step(self, action):
        self.info["x"] += 0.3 * action
        return self.info["x"], 2.0, abs(self.info["x"][0]) > 0.7, False, self.info


def walk(**options):
    defaults = {"descriptor": lambda seen, actions: seen.mean(), "descriptor_bounds": [(-1, 1)]}
    return refqd_mpi.GymTask(env=Walk, episode_len=8, **defaults | options)


def test_a_gymnasium_tasks_extras_and_descriptor_see_each_steps_info():
    def extras(observation, action, reward, info):
        return {"low": Min(info["x"]), "paid": Sum(reward), "push": Mean(action), "x": observation}

    def descriptor(observations, actions, infos):
        return np.mean([info["x"] for info in infos])

    scores, episodes = play(walk(extras=extras, descriptor=descriptor), count=7)
    assert len(set(scores.steps)) > 2
    paths = [(start + 0.3 * actions.cumsum(axis=0), actions) for actions, start in episodes]
    np.testing.assert_allclose(scores.descriptors[:, 0], [x.mean() for x, _ in paths], atol=1e-6)
    expected = [
        {"low": x.min(axis=0), "paid": 2 * len(x), "push": actions.mean(axis=0), "x": x[-1]}
        for x, actions in paths
    ]
    assert_extras(scores, expected)


def test_gymnasiums_own_environments_give_infos_too():
    def descriptor(observations, actions, infos):
        return sum(info["prob"] < 1 for info in infos)

    task = refqd_mpi.GymTask(env="FrozenLake-v1", descriptor=descriptor, descriptor_bounds=[(0, 9)])
    scores, _ = play(task)
    np.testing.assert_array_equal(scores.descriptors[:, 0], scores.steps)  # All ice is slippery.


def test_a_descriptors_third_argument_keeps_its_default():
    scores, _ = play(walk(descriptor=lambda seen, actions, constant=0.25: constant))
    assert (scores.descriptors == 0.25).all()


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        (lambda x: {"a": x[: 1 + int(x[0] > 0.7)]}, r"a has shape \(2,\) in .* has shape \(1,\)"),
        (lambda x: {"a": 1} if x[0] > 0.7 else {}, r"a (is missing .* has shape|has .* missing)"),
        (lambda x: {"a b": 1}, "an extra is called 'a b'"),
        (lambda x: {"a": "text"}, "the extra a should be a number or an array of them; got 'text'"),
        (lambda x: {"a": Sum(1)}, "there are no steps"),
        (lambda x: {"a": 2**60}, "float64 would round"),
        (lambda x: {"a": np.zeros((40, 40))}, r"1,600 values, .* a, of shape \(40, 40\)"),
    ],
)
def test_a_functions_bad_extras_are_refused(extras, message):
    with (
        refqd_mpi.Evaluator(lambda x: (x[0], x[:1], extras(x))) as evaluate,
        pytest.raises(ValueError, match=message),
    ):
        evaluate(GENOTYPES)


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        (lambda a: {"a": [0] * (1 + (a > 0))}, "a has shape (1,) in one step, and has shape (2,)"),
        (lambda a: {"a": Sum(1) if a > 0 else 1}, "last in one step, and for its sum in another"),
        (lambda a: [a], "extras should be a dictionary"),
    ],
)
def test_a_steps_bad_extras_are_refused(extras, message):
    class Counting(Walk):
        def reset(self, **options):
            self.steps = -1
            return super().reset(**options)

        def step(self, action):
            self.steps += 1
            return *super().step(0 * action)[:4], {"steps": self.steps}

    task = dataclasses.replace(walk(extras=lambda *step: extras(step[3]["steps"])), env=Counting)
    with pytest.raises(ValueError, match=re.escape(message)):
        play(task)
