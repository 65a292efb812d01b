"""`bench` on MuJoCo tasks: all contenders do the same work, and count it truly."""

import re

import numpy as np
import pytest

from refqd_mpi.bench import mujoco_contenders, mujoco_rollouts, rollouts, tables
from refqd_mpi.bench.live_steps import Episodes, record_steps
from refqd_mpi.bench.results import PHYSICS, MujocoRate, Results
from refqd_mpi.bench.rollouts import NETWORKS
from refqd_mpi.rollout.engines import SimdEngine, cached_kernels
from refqd_mpi.rollout.factory import RolloutFactory
from refqd_mpi.tasks.mujoco.peers import bare_environment
from tests.support.jobs import configure, small

POGO = "tests.support.pogo:pogo"
BRIEF = """
import jax.numpy as jnp, refqd_mpi
task = refqd_mpi.JaxTask(
    reset=lambda key: (jnp.zeros(1), jnp.zeros(1)),
    step=lambda x, action: (x + 1, x, action[0], x[0] == 2, action),
    action_size=1,
    descriptor_bounds=[(-1, 1)],
)
"""
pytestmark = pytest.mark.hasty


@pytest.fixture
def bench(command, tmp_path, monkeypatch):
    monkeypatch.setattr(mujoco_rollouts, "_TURN_SECONDS", 1e-9)

    def run(*words):
        assert command("bench", *words, "rounds=1", f"json={tmp_path / 'b.json'}") == 0
        return Results.read(tmp_path / "b.json")

    return run


@pytest.mark.slow
def test_a_users_model_is_timed_beside_peers_that_take_the_same_steps(bench, command, tmp_path):
    found = bench("rollouts", *small("ME", POGO), "mjx_batches=[3]")
    simd, in_c, kernel, plain, mjx = found.mujoco
    assert [(x.contender, x.policy == PHYSICS, x.is_peer) for x in found.mujoco] == [
        ("simd", False, False),
        ("mujoco", False, False),
        ("simd", True, False),
        ("mujoco.rollout", True, True),
        ("MJX", False, True),
    ]
    assert not found.rollouts and (simd.batch, in_c.batch, mjx.batch) == (23, 23, 3)
    assert in_c.live_steps == pytest.approx(simd.live_steps, rel=0.02)
    assert kernel.live_steps == plain.live_steps == pytest.approx(simd.live_steps, rel=0.02)
    assert 0 < plain.step_difference < 1e-3 and mjx.step_difference < 1e-3
    assert command("plot", tmp_path / "b.json") == 0
    assert [path.stem for path in (tmp_path / "figures").iterdir()] == ["b-mujoco"]


def test_the_recorded_steps_are_the_live_ones_and_each_lane_gets_other_episodes(catalog):
    task = configure(catalog, f"task={POGO}", "emitter=ME")[0].task
    engine = SimdEngine(cached_kernels(task))
    episodes = Episodes.draw(task, NETWORKS["own 64-64"], 40)
    rollout = RolloutFactory(task, engine, 40).rollout(episodes.policy, records=False)
    lengths = rollout.play(episodes.heads, {"trunk": []}, False, episodes.keys).steps
    steps = record_steps(task, engine, episodes)
    assert lengths.min() < task.episode_len and steps.stats.running.all()
    assert np.abs(np.bincount(steps.episodes) - lengths).mean() < 0.2
    goes_on = steps.left[:-1] > 1
    assert np.array_equal(goes_on, np.diff(steps.episodes) == 0)
    assert np.array_equal(steps.outcomes[:-1, :3][goes_on], steps.state.qpos[1:][goes_on])
    in_lanes = steps.in_lanes(engine.lanes).episodes.reshape(-1, engine.lanes)
    assert all(len(set(together)) == engine.lanes for together in in_lanes)


def test_gymnasium_plays_the_same_episodes_as_the_engine(bench, monkeypatch):
    monkeypatch.setattr(mujoco_rollouts, "_ENOUGH_STEPS", 400)
    found = bench("rollouts", *small("ME", "mj_hopper_uni"), "engine=mujoco", "task.frame_skip=2")
    ours, theirs = found.mujoco
    assert (ours.contender, theirs.contender) == ("mujoco", "Gymnasium")
    assert ours.batch == theirs.batch in (5, 10, 15) and 400 <= ours.live_steps < 250 * ours.batch
    assert theirs.live_steps == pytest.approx(ours.live_steps, rel=0.15)  # The starts differ.


def test_gymnasium_gets_the_tasks_settings_and_the_policies_whole_range(catalog, monkeypatch):
    words = ("task=mj_humanoid_uni", "emitter=ME", "task.integrator=Euler", "task.episode_len=1")
    task = configure(catalog, *words)[0].task
    env, episodes = bare_environment(task), Episodes.draw(task, NETWORKS["own 64-64"], 1)
    assert env is env.unwrapped and env.model.opt.integrator == task.model().opt.integrator == 0
    monkeypatch.setattr(
        mujoco_contenders, "bare_environment", lambda x: bare_environment(x) if x.solver else env
    )
    head, (observation, _) = episodes.policy.head, env.reset(seed=0)
    stock, newton = mujoco_contenders.gymnasium_rollouts(task, episodes)
    assert (stock.work(), newton.work(), newton.name) == (1, 1, "Gymnasium, Newton")
    action = head.apply(head.unflatten(episodes.heads[0]), observation)
    np.testing.assert_allclose(env.data.ctrl, 0.4 * action, atol=1e-5)


def test_a_model_that_mjx_cannot_take_is_timed_in_c(bench, caplog):
    words = [*small("ME", POGO), "task.solver=PGS", "task.episode_len=5", "warmup=1"]
    found = bench("rollouts", "generations", *words)
    assert [rate.contender for rate in found.mujoco] == ["mujoco"]
    assert re.search("no figure for simd.*PGS", caplog.text)
    assert found.generations[0].live_steps == found.mujoco[0].live_steps == 23 * 5


def test_a_users_jax_task_counts_only_the_steps_that_it_takes(catalog, write, monkeypatch):
    write("brief", BRIEF)
    monkeypatch.setattr(rollouts, "NETWORKS", {"own 64-64": NETWORKS["own 64-64"]})
    monkeypatch.setattr(rollouts, "seconds_of", lambda work: 2.0)
    task = configure(catalog, "task=brief:task", "emitter=ME")[0].task
    ((rate,),) = rollouts.measure_rollouts(task, ["xla"], 4, (), 1)
    assert (rate.live_steps, rate.steps_per_second) == (4 * 3, 4 * 3 / 2)


def test_ratios_are_to_the_peers_fastest_form_and_their_means_are_geometric():
    def rate(task, contender, speed, policy="own 64-64"):
        sizes = {"batch": 1, "compile_seconds": 0, "live_steps": 7, "frame_skip": 5}
        names = {"task": task, "policy": policy, "contender": contender}
        return MujocoRate(**names, **sizes, is_peer=contender != "simd", steps_per_second=speed)

    rates = [rate("a", "MJX", 1), rate("a", "MJX", 5), rate("b", "MJX", 1)]
    rates += [
        rate("a", "Gymnasium", 30),
        rate("a", "Gymnasium, Newton", 40),
        rate("a", "simd", 100),
        rate("b", "simd", 80),
    ]
    for task, speed in (("a", 20), ("b", 80)):
        rates += [rate(task, "simd", speed, PHYSICS), rate(task, "mujoco.rollout", 10, PHYSICS)]
    text = tables.text_of(Results(command=[], machine={}, mujoco=rates), "rollouts")
    assert re.search(r"a +simd +7 +100 +2\n", text) and re.search(r"simd .* 100 +2.5 +20 ", text)
    assert "simd to mujoco.rollout: 4\n" in text and "simd to MJX: 40\n" in text
