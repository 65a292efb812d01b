"""A network that is one file and one config, against plain loops in NumPy."""

import re
import sys

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import refqd_mpi
from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.common.errors import Refusal
from tests.support.jobs import arrays, assert_same_run, configure, replace, run_job, small

DECAY = 0.75  # Not the default, so that a reader must take it from the result.
JOBS = {
    "simd": ["task=toy", "engine=simd"],
    "xla": ["task=toy", "engine=xla"],
    "gym": [f"task={__name__}:picking"],
}


class Picking(gymnasium.Env):
    """Each of three steps picks one of two fruits, and the second is worth the step's number."""

    observation_space, action_space = Box(-2, 2, (2,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([-1, 0.25]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time - 1, 0.25]), action * self.time, self.time == 3, False, {}


picking = refqd_mpi.GymTask(
    env=Picking, episode_len=5, descriptor=lambda _, a: a.mean(), descriptor_bounds=[(0, 1)]
)


def settings(job, emitter="ME"):
    words = [word for word in small(emitter) if not word.startswith("network.")]
    return replace(words, "network=Leaky", f"network.decay={DECAY}", *JOBS[job])


class Plain:
    def __init__(self, weights):
        (self.gains, self.phases), self.total = np.split(weights.astype(float), 2), 0.0

    def __call__(self, observation):
        self.total = DECAY * self.total + observation.sum()
        return np.sin(self.gains * self.total + self.phases)


def toy_episode(act, key):
    """Return the fitness and the descriptor."""
    point = jax.random.uniform(jax.random.wrap_key_data(key), (2,), minval=-0.05, maxval=0.05)
    point, fitness = np.array(point, float), 0
    for step in range(12):
        action = act(np.append(point, step / 4))
        point, fitness = point + 0.1 * action, fitness + 1 - np.square(action - 0.1).sum()
        if abs(point[0]) > 0.3:
            break
    return fitness, point


@pytest.fixture
def trained(train, tmp_path):
    def trained(job):
        words = [*settings(job), "task.random_starts=true", "generations=3"]
        assert train(*words, f"out={tmp_path / job}") == 0
        archive = arrays(tmp_path / job / "archive.npz")
        filled = np.flatnonzero(np.isfinite(archive["fitnesses"]))
        assert len(filled) >= 3
        return words, tmp_path / job, archive, filled

    return trained


@pytest.mark.parametrize("engine", ["simd", "xla"])
def test_on_a_jax_task_it_is_scored_loaded_and_reevaluated_as_by_a_plain_loop(
    trained, command, engine
):
    _, out, archive, filled = trained(engine)
    assert SavedRun(out, "").runtime["numerics"]["engine"] == engine
    for cell in filled:
        key, stored = archive["start_keys"][cell], archive["fitnesses"][cell]
        fitness, descriptor = toy_episode(Plain(archive["genotypes"][cell]), key)
        assert stored == pytest.approx(fitness, abs=1e-3)
        assert archive["descriptors"][cell] == pytest.approx(descriptor, abs=1e-4)
    policy = refqd_mpi.load(out).policy(cell=cell)
    for _ in range(2):
        assert toy_episode(policy, key)[0] == pytest.approx(fitness, abs=1e-3)
        policy.reset()
    assert command("reeval", out, "episodes=1", "starts=scored") == 0
    replayed = arrays(out / "study-archive-1-scored.npz")["fitnesses"]
    np.testing.assert_array_equal(replayed.ravel()[filled], archive["fitnesses"][filled])


def test_on_a_gymnasium_task_each_episode_begins_with_an_empty_memory(trained):
    _, out, archive, filled = trained("gym")
    run, observations = refqd_mpi.load(out), np.float32([[-1, 0.25], [0, 0.25], [1, 0.25]])
    for cell in filled:
        plain, loaded = Plain(archive["genotypes"][cell]), run.policy(cell=cell)
        actions = [plain(observation).argmax() for observation in observations]
        assert actions == list(map(loaded, observations))
        assert archive["descriptors"][cell] == pytest.approx(np.mean(actions))
        assert archive["fitnesses"][cell] == np.dot(actions, [1, 2, 3])


def test_render_shows_the_scored_episode(train, command, capsys, tmp_path):
    words = replace(settings("simd"), "task=pointmaze", "task.episode_len=10")
    train(*words, "generations=1", f"out={tmp_path / 'maze'}")
    capsys.readouterr()
    assert command("render", tmp_path / "maze") == 0
    output, stored = capsys.readouterr(), arrays(tmp_path / "maze/archive.npz")["fitnesses"]
    cell, fitness = re.findall(r"cell (\d+): fitness (\S+),", output.out)[0]
    assert (int(cell), float(fitness)) == (stored.argmax(), pytest.approx(stored.max(), rel=1e-6))
    assert output.err == "" and (tmp_path / f"maze/figures/cell-{cell}.gif").exists()


@pytest.mark.parametrize(
    "job", [pytest.param(job, marks=pytest.mark.slow) for job in ("simd", "gym")]
)
def test_a_run_that_goes_on_with_other_ranks_has_the_same_bits(trained, train, tmp_path, job):
    words, unbroken, *_ = trained(job)
    train(*replace(words, "generations=1"), f"out={tmp_path / 'resumed'}")
    run_job(*words, f"out={tmp_path / 'resumed'}", ranks=2, forked=True)
    assert_same_run(unbroken, tmp_path / "resumed")


@pytest.mark.parametrize("emitter", ["PGA-ME", "DCRL-ME"])
def test_an_emitter_with_a_learner_says_why_it_cannot(catalog, emitter):
    with pytest.raises(Refusal, match=f"emitter={emitter} learns from single transitions"):
        configure(catalog, *settings("xla", emitter))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("head_kind", "trap.Leaky", "no such network"),
        ("head_kind", "trap", "no such network"),
        ("head_fields", '{"inputs": 2, "_target_": "trap.Leaky"}', "describes no network"),
        ("trunk_activations", ["trap", "trap"], "activation 'trap'"),
    ],
)
def test_a_result_cannot_make_its_reader_import_anything(trained, write, name, value, message):
    _, out, archive, _ = trained("gym")
    write("trap", "")
    sys.path.insert(0, ".")
    np.savez(out / "archive.npz", **archive | {name: np.array(value)})
    with pytest.raises(ValueError, match=message):
        refqd_mpi.load(out).policy()
    assert "trap" not in sys.modules
