import gymnasium
import numpy as np
import pytest
from PIL import Image

from refqd_mpi.common.errors import Refusal
from refqd_mpi.rollout.stepper import action_noise
from tests.algorithms.test_ga import tiny
from tests.support import plain_ga
from tests.support.jobs import arrays, run_job, snapshot


@pytest.fixture
def run(train, tmp_path):
    words = tiny("CartPole-v1", "save_interval=2 mem_transfer=true", "task.episode_len=60")
    train(*words, f"out={tmp_path / 'run'}")
    return tmp_path / "run"


def plain_test(saved, slot, test, cap=60):
    hidden, (count,), mean, variance = np.split(saved["memories"][slot].astype(float), [4, 5, 9])
    agent = plain_ga.Agent(saved["genotypes"][slot], hidden, count, mean, variance * count)
    env, seed = gymnasium.make("CartPole-v1", cap), 2**31 - 1 - test
    observation, _ = env.reset(seed=seed)
    for steps, noise in enumerate(action_noise(np.array([[0, seed]]), cap)[0], start=1):
        observation, _, *ends, _ = env.step(agent.act(observation, env.action_space, noise))
        if any(ends):
            return steps
    raise AssertionError("the time limit did not end it")


@pytest.mark.parametrize(("cap", "name"), [(0, "test-3.npz"), (11, "test-3-11steps.npz")])
def test_each_test_starts_from_the_saved_agent(command, run, cap, name):
    assert command("reeval", run, "episodes=3", f"test_num_steps={cap}") == 0
    for folder in (run / "generations/2", run / "generations/4"):
        saved, tested = arrays(folder / "population.npz"), arrays(folder / name)
        slots = np.sort(np.argsort(saved["fitnesses"][:, 0], kind="stable")[5:])
        expected = [[plain_test(saved, slot, j, cap or 60) for j in range(3)] for slot in slots]
        assert tested["scores"].tolist() == expected
        assert tested["total_num_env_steps"] == saved["total_num_env_steps"]


@pytest.mark.slow
def test_stopped_tests_go_on_with_the_same_scores_on_three_ranks(command, run):
    assert command("reeval", run, "episodes=3") == 0
    whole = snapshot(run)
    for path in run.rglob("test-3.npz"):
        path.unlink()
    assert command("reeval", run, "episodes=3", "max_time=0.001") == 75
    assert [path.name for path in run.rglob("test-*")] == ["test-3.npz.unfinished"]
    run_job("reeval", run, "episodes=3", ranks=3, forked=True)
    assert snapshot(run).keys() == whole.keys()
    for path in run.rglob("test-3.npz"):
        scores = arrays(path)["scores"]
        path.write_bytes(whole[path])
        np.testing.assert_array_equal(scores, arrays(path)["scores"])


def test_the_other_commands(command, run, capsys):
    command("reeval", run)
    tested = arrays(run / "generations/4/test-2.npz")
    (scores,) = tested["scores"][tested["slots"] == tested["fittest"]]
    capsys.readouterr()
    for name, text in (
        ("status", "finished"),
        ("report", f"  {scores.mean():.4g}\n"),
        ("plot", "CartPole-v1-tests.png"),
        ("render", f"generation 4 slot {tested['fittest']}: return {scores[0]:g},"),
    ):
        assert command(name, run) == 0
        assert text in capsys.readouterr().out
    assert Image.open(next(run.glob("figures/*.gif"))).n_frames > 2
    for line in ("render cell=1", "render generation=3", "reeval mode=actor"):
        with pytest.raises(Refusal, match=line.split()[1].partition("=")[0]):
            command(*line.split(), run)


def test_a_jax_task_is_shown_as_it_was_tested(train, command, tmp_path, capsys):
    train(*tiny("pointmaze"), f"out={tmp_path}")
    command("reeval", tmp_path), command("render", tmp_path)
    tested = arrays(tmp_path / "generations/4/test-2.npz")
    ((score, _),) = tested["scores"][tested["slots"] == tested["fittest"]]
    assert f"return {score:.7g}," in capsys.readouterr().out


@pytest.mark.slow
def test_a_sweep(command, tmp_path):
    words = [*tiny("CartPole-v1"), "framework.fit_transfer=true,false", f"out={tmp_path}"]
    assert command("sweep", *words) == 0
    assert len(list(tmp_path.glob("CartPole-v1/GA/*/*fit_transfer=*/1/population.npz"))) == 2
