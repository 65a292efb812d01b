"""The six mj_* tasks, against Gymnasium's own environments."""

import functools
import re

import gymnasium
import jax
import mujoco
import numpy as np
import pytest
from scipy.stats import ks_2samp

import refqd_mpi
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.spaces import to_bounds
from refqd_mpi.config.catalog import Catalog
from refqd_mpi.config.composition import compose, validate
from refqd_mpi.rollout.engines import SimdEngine, cached_kernels
from refqd_mpi.tasks.mujoco.c_physics import CPhysics
from tests.support.jobs import assert_same_run, column, configure, replace, run_job, small

pytestmark = pytest.mark.hasty

ENVIRONMENTS = {
    "mj_hopper_uni": ("Hopper-v5", [4]),
    "mj_walker2d_uni": ("Walker2d-v5", [4, 7]),
    "mj_halfcheetah_uni": ("HalfCheetah-v5", [4, 7]),
    "mj_ant_uni": ("Ant-v5", [4, 7, 10, 13]),
    "mj_ant_omni": ("Ant-v5", []),
    "mj_humanoid_uni": ("Humanoid-v5", [6, 9]),
}
"""Gymnasium's id, and the numbers of the feet's bodies."""
UNI = [name for name in ENVIRONMENTS if name.endswith("_uni")]


@functools.cache
def task_of(name, *words):
    """The humanoid gets Gymnasium's solver, so that the two simulations stay the same."""
    words += ("task.solver=PGS",) * ("humanoid" in name)
    return validate(compose([f"task={name}", *words], Catalog())).task


def environment(name):
    options = {"forward_reward_weight": 0} if "omni" in name else {}
    return gymnasium.make(ENVIRONMENTS[name][0], **options).unwrapped


def place(env, qpos, qvel):
    env.reset(seed=0)
    env.set_state(np.float64(qpos), np.float64(qvel))
    return env._get_obs()


def feet_on_floor(name, env):
    """A contact counts if MuJoCo has made a constraint of it."""
    pairs = [set(env.model.geom_bodyid[c.geom]) for c in env.data.contact if c.efc_address >= 0]
    return np.array([{0, foot} in pairs for foot in ENVIRONMENTS[name][1]])


def held_actions(steps, *shape):
    return np.random.default_rng(0).uniform(-1, 1, (steps // 4, *shape)).repeat(4, 0).astype("f")


def side_by_side(task):
    """Yield our step, Gymnasium's and its descriptor, in episodes that go on after a fall."""
    env, dynamics, layout = environment(task.name), task.dynamics(CPhysics), task.layout()
    for seed, actions in enumerate(held_actions(240, env.model.nu).reshape(2, 120, -1)):
        state, observation = dynamics.reset(jax.random.key(seed))
        first = place(env, state.qpos, state.simulation.qvel)
        np.testing.assert_allclose(observation, first, rtol=1e-6, atol=1e-9)
        controls, contacts = to_bounds(actions, layout["action_low"], layout["action_high"]), []
        for action, control in zip(actions, controls, strict=True):
            contacts.append(feet_on_floor(task.name, env))
            descriptor = env.data.qpos[:2].copy() if "omni" in task.name else np.mean(contacts, 0)
            step = dynamics.step(state, action)
            state = step.state
            yield jax.device_get(step), env.step(control), descriptor


@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_every_step_in_c_is_gymnasiums(name):
    task, ends, descriptors = task_of(name), set(), []
    for ours, (observation, reward, terminated, _, _), descriptor in side_by_side(task):
        np.testing.assert_allclose(ours.observation, observation, rtol=1e-6, atol=1e-9)
        np.testing.assert_allclose(ours.reward, reward, rtol=1e-6, atol=3e-5)
        np.testing.assert_allclose(ours.descriptor, descriptor, rtol=1e-6)
        assert ours.done == terminated
        ends.add(bool(terminated))
        descriptors.append(descriptor)
    assert ends == {False, "cheetah" not in name} and (np.ptp(descriptors, axis=0) > 0.05).all()
    assert task.spec.observation_shape == observation.shape
    space = environment(name).action_space
    np.testing.assert_array_equal(task.layout()["action_low"], space.low, strict=True)
    np.testing.assert_array_equal(task.layout()["action_high"], space.high, strict=True)


@pytest.mark.parametrize("name", UNI)
def test_starts_are_distributed_as_gymnasiums(name):
    task, env = task_of(name), environment(name)
    keys = jax.random.split(jax.random.key(0), 300)
    ours = jax.jit(jax.vmap(task.rules().start))(keys)
    theirs = [(env.reset(seed=seed), env.state_vector())[1] for seed in range(300)]
    qpos, qvel = np.split(np.array(theirs), [env.model.nq], axis=1)
    for one, other in ((ours[0] - env.init_qpos, qpos - env.init_qpos), (ours[1], qvel)):
        assert ks_2samp(np.ravel(one), np.ravel(other)).pvalue > 0.001


def test_speed_against_energy_are_gymnasiums_two_terms():
    task = task_of("mj_humanoid_uni", "emitter=MOME")
    assert task.spec.reference_point == (-750, -74.8)
    for ours, (*_, info), _ in side_by_side(task):
        terms = [info["reward_forward"], info["reward_ctrl"]]
        np.testing.assert_allclose(ours.reward, terms, rtol=1e-6, atol=3e-5)


def test_clipped_rewards_suit_dcrl(catalog):
    with pytest.raises(Refusal, match=r"set task\.clip_rewards=true"):
        configure(catalog, "task=mj_halfcheetah_uni", "emitter=DCRL-ME")
    words = ("task=mj_halfcheetah_uni", "emitter=DCRL-ME", "task.clip_rewards=true")
    task = configure(catalog, *words)[0].task
    ours, theirs = np.array([(ours.reward, step[1]) for ours, step, _ in side_by_side(task)]).T
    assert theirs.min() < 0 < theirs.max() and task.spec.qd_offset == 0
    np.testing.assert_allclose(ours, theirs.clip(0), atol=3e-5)


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("task=mj_ant_omni", "no reward for speed"),
        ("task=mj_ant_uni task.clip_rewards=true", "cost"),
    ],
)
def test_speed_against_energy_is_refused_where_it_has_no_meaning(catalog, words, reason):
    with pytest.raises(Refusal, match=reason):
        configure(catalog, "emitter=MOME", *words.split())


@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_the_qd_offset_makes_up_for_the_worst_step(name):
    env = environment(name)
    costs = env._ctrl_cost_weight * np.sum(env.action_space.high**2)
    costs += env._contact_cost_weight * env.data.cfrc_ext[1:].size if "ant" in name else 0
    worst = getattr(env, "_healthy_reward", 0) - costs - 3 * ("uni" in name)
    assert task_of(name).spec.qd_offset == pytest.approx(max(-250 * worst, 0))


@pytest.mark.parametrize("name", UNI)
def test_no_option_differs_from_gymnasiums_but_the_humanoids_solver(name):
    task, theirs = task_of(name).model_copy(update={"solver": None}), environment(name).model
    is_changed = theirs.opt.solver == mujoco.mjtSolver.mjSOL_PGS
    assert is_changed == ("humanoid" in name) == any("PGS" in note for note in task.notes())
    theirs.opt.solver = mujoco.mjtSolver.mjSOL_NEWTON
    assert task.model().opt == theirs.opt


def test_each_variant_has_its_own_kernels_and_label():
    changes = [{"integrator": "Euler"}, {"clip_rewards": True}, {"multi_objective": True}]
    tasks = [*map(task_of, ENVIRONMENTS)]
    tasks += [tasks[0].model_copy(update=change) for change in changes]
    assert len({tuple(task.identity()) for task in tasks}) == len(tasks)
    assert len({task.label for task in tasks}) == len(tasks)


@pytest.mark.slow
def test_the_hoppers_kernel_steps_like_gymnasium_along_its_own_episodes():
    name, n = "mj_hopper_uni", 32
    engine, env = SimdEngine(cached_kernels(task_of(name))), environment(name)
    stats, state = jax.jit(engine.start)(np.arange(2 * n, dtype=np.uint32).reshape(n, 2))
    advance, errors, contacts = jax.jit(engine.advance), [], [[] for _ in range(n)]
    for actions in held_actions(200, n, 3) * np.linspace(0.1, 1, n, dtype="f")[:, None]:
        qpos, qvel, live = np.array(state[0]).T, np.array(state[1]).T, np.flatnonzero(stats.running)
        stats, state = jax.device_get(advance(stats, state, actions))
        for lane in live:
            place(env, qpos[lane], qvel[lane])
            contacts[lane] = contacts[lane] or [feet_on_floor(name, env)]
            observation, reward, terminated, _, _ = env.step(actions[lane])
            contacts[lane].append(feet_on_floor(name, env))
            theirs = np.append(observation, reward)
            ours = np.append(stats.observation[lane], stats.reward[lane])
            errors.append(np.max(np.abs(ours - theirs) / (1 + np.abs(theirs))))
            assert stats.running[lane] != terminated
    assert len(errors) > 500 and not stats.running.all() and stats.finite.all()
    assert np.percentile(errors, 99) < 1e-4
    shares = np.array([np.mean(flags[:-1], axis=0) for flags in contacts])
    assert np.ptp(shares) > 0.2
    np.testing.assert_allclose(stats.descriptor, shares, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.hasty(False)
def test_pga_me_has_the_same_bits_on_one_rank_and_resumed_on_three(train, one_core, tmp_path):
    words = replace(small("PGA-ME", "mj_hopper_uni"), "engine=simd", "task.episode_len=80")
    assert train(*words, "generations=6", f"out={tmp_path / 'whole'}") == 0
    assert train(*words, "generations=3", f"out={tmp_path / 'split'}") == 0
    job = run_job(*words, "generations=6", f"out={tmp_path / 'split'}", ranks=3, forked=True)
    assert "resum" in job.stdout
    assert_same_run(tmp_path / "whole", tmp_path / "split")
    scores = column(tmp_path / "whole", "qd_score")
    assert scores[-1] > scores[0]


@pytest.mark.slow
def test_the_ga_runs_and_a_warm_cache_needs_no_physics_library(tmp_path):
    cached_kernels(task_of("mj_hopper_uni"))
    words = ["framework=GA", "task=mj_hopper_uni", "task.episode_len=60", "generations=4"]
    words += ["framework.population_size=16", "framework.hidden_size=4", f"out={tmp_path}"]
    job = run_job(*words, "framework.mutation_std=0.3", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = set(re.findall(r"^import time:.*\| +(\w+)$", job.stderr, re.MULTILINE))
    assert "jax" in imported and not imported & {"mujoco", "gymnasium", "brax"}
    means = column(tmp_path, "score")[1:]  # Generation 0 plays nothing.
    assert means[-1] > means[0] > 0


@pytest.mark.slow
def test_a_loaded_humanoid_earns_its_fitness_in_gymnasium(train, one_core, tmp_path):
    name, words = "mj_humanoid_uni", ["task.solver=PGS", "engine=mujoco", "task.episode_len=12"]
    assert train(*small("ME", name), *words, "generations=1", f"out={tmp_path}") == 0
    run, task, env = refqd_mpi.load(tmp_path), task_of(name), environment(name)
    start = task.rules().start(jax.random.wrap_key_data(task.start_key(1)))
    policy, observation, total, controls = run.policy(), place(env, *start[:2]), 0, []
    for _ in range(12):
        controls.append(policy(observation))
        observation, reward, *_ = env.step(controls[-1])
        total += reward
    assert all(map(env.action_space.contains, controls)) and np.abs(controls).max() > 0.3
    assert total == pytest.approx(run.archive["fitnesses"].max(), rel=1e-4)
