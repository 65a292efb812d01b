"""The five tasks on the SIMD engine, against Brax's own environments."""

import functools
import math
import platform
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from refqd_mpi.config.catalog import Catalog
from refqd_mpi.rollout.engines import SimdEngine, XlaEngine, cached_kernels, compile_kernels
from refqd_mpi.rollout.episode import EpisodeStats
from refqd_mpi.rollout.factory import RolloutFactory
from refqd_mpi.simd import Processor
from refqd_mpi.tasks.locomotion import LocomotionState
from refqd_mpi.tasks.robots import load_environment
from refqd_mpi.tasks.user_jax import UserBrax
from tests.support.jobs import UNOPTIMISED, configure
from tests.support.requirements import needs

pytestmark = pytest.mark.slow

FOOT_LINKS = {
    "hopper": [3],
    "walker2d": [3, 6],
    "halfcheetah": [3, 6],
    "ant": [2, 4, 6, 8],
    "humanoid": [4, 6],
}
N_EPISODES, N_STEPS = 8, 240
KEYS = np.arange(2 * N_EPISODES, dtype=np.uint32).reshape(-1, 2)


REWARDS = {
    "hopper": (1, 0.001),
    "walker2d": (1, 0.001),
    "halfcheetah": (0, 0.1),
    "ant": (1, 0.5),
    "humanoid": (5, 0.1 * 0.4**2),
}
"""From Brax's documentation: the bonus for survival, and the cost of a squared action of 1."""


@functools.cache
def setup(robot):
    config, algorithm = configure(Catalog(), f"task={robot}_uni")
    return config.task, algorithm.workload.policy, SimdEngine(cached_kernels(config.task))


@functools.cache
def brax(robot):
    env = load_environment(robot, debug=True)  # It then reports contacts itself.
    return env, jax.jit(jax.vmap(env.step), compiler_options=UNOPTIMISED)


@functools.cache
def brax_trajectories(robot):
    """Return Brax's first states, then (before, action, after) for every step of every episode.

    Actions are random and held for a while, and go on after a fall.
    """
    env, step = brax(robot)
    states = [jax.jit(jax.vmap(env.reset), compiler_options=UNOPTIMISED)(KEYS)]
    held = np.random.default_rng(0).uniform(-1, 1, (N_STEPS // 4, N_EPISODES, env.action_size))
    actions = held.repeat(4, axis=0).astype(np.float32)
    for action in actions:
        states.append(step(states[-1], action))

    def joined(part):
        return jax.tree.map(lambda *xs: np.concatenate(xs), *part)

    return states[0], joined(states[:-1]), np.concatenate(actions), joined(states[1:])


def brax_contacts(robot, state):
    contact = state.pipeline_state.contact
    touching = [(contact.link_idx[1] == link) & (contact.dist <= 0) for link in FOOT_LINKS[robot]]
    return np.stack([pairs.any(axis=1) for pairs in touching], axis=1)


def physics_of(state):
    return state.pipeline_state.replace(contact=None)


def engine_inputs(robot, state):
    """Return Brax's batch of states as the SIMD engine's tally and state."""
    n, contacts = len(state.obs), brax_contacts(robot, state)
    zeros, yes = np.zeros(n, np.float32), np.ones(n, bool)
    counts, steps = np.zeros(contacts.shape, np.int32), np.zeros(n, np.int32)
    scores, no_extras = (zeros, contacts.astype(np.float32), zeros), np.zeros((n, 0), np.float32)
    stats = EpisodeStats(state.obs, *scores, steps, yes, yes, no_extras)
    leaves = jax.tree.leaves(LocomotionState(physics_of(state), contacts, counts, steps))
    return stats, [np.moveaxis(leaf, 0, -1) for leaf in leaves]


def side_by_side(*arrays):
    return np.concatenate([np.reshape(x, (len(x), -1)) for x in arrays], axis=1, dtype=np.float32)


def engine_outputs(stats, state):
    *physics, contacts, _, _ = (np.moveaxis(leaf, -1, 0) for leaf in state)
    return side_by_side(*physics, stats.observation, stats.reward, ~stats.running, contacts)


def agrees(robot, ours, state):
    """Return for each row whether state, observation, reward, done and contacts are Brax's."""
    physics, contacts = jax.tree.leaves(physics_of(state)), brax_contacts(robot, state)
    theirs = side_by_side(*physics, state.obs, state.reward, state.done, contacts)
    return (np.abs(ours - theirs) <= 1e-3 * (1 + np.abs(theirs))).all(axis=1)


def assert_steps_like_brax(robot, advance):
    """Every step agrees with Brax's, from the same state or, rarely, from a rounding error away.

    Brax's step jumps where a contact or a joint limit sets in. From about one state in 3,000,
    Brax itself lands on the other side if the last two bits of its input change.
    """
    _, before, actions, after = brax_trajectories(robot)
    stats, state = advance(*engine_inputs(robot, before), actions)
    np.testing.assert_array_equal(stats.descriptor, brax_contacts(robot, before))
    ours, rng = engine_outputs(stats, state), np.random.default_rng(0)
    on_an_edge = np.flatnonzero(~agrees(robot, ours, after))
    assert len(on_an_edge) <= 0.005 * len(ours)

    def nudged(x):
        return x + rng.integers(-2, 3, x.shape).astype("f") * np.spacing(x) if x.dtype == "f" else x

    for row in on_an_edge:
        copies, action = jax.tree.map(lambda x, row=row: x[[row] * N_EPISODES], (before, actions))
        starts = (
            copies.replace(pipeline_state=jax.tree.map(nudged, copies.pipeline_state))
            for _ in range(100)
        )
        assert any(agrees(robot, ours[row], brax(robot)[1](s, action)).any() for s in starts)


@pytest.mark.parametrize("robot", FOOT_LINKS)
def test_reset_and_step_equal_braxs_along_real_trajectories(robot):
    engine = setup(robot)[2]
    first, _, _, after = brax_trajectories(robot)
    contacts = brax_contacts(robot, after)
    assert contacts.any(axis=0).all() and not contacts.all(axis=0).any()
    assert after.done.any() != (robot == "halfcheetah"), "the states must include falls"

    assert agrees(robot, engine_outputs(*jax.jit(engine.start)(KEYS)), first).all()
    assert_steps_like_brax(robot, jax.jit(engine.advance))


def with_objectives(robot):
    return setup(robot)[0].model_copy(update={"multi_objective": True})


@pytest.mark.parametrize("robot", REWARDS)
def test_speed_and_energy_are_braxs_reward_without_its_bonus(robot):
    (bonus, weight), task = REWARDS[robot], with_objectives(robot)
    _, _, actions, after = brax_trajectories(robot)
    loaded = task.load_robot()
    loaded.env.step = lambda *_: after  # Its physics takes long to compile once more.
    speed, energy = loaded.step(None, actions).reward
    np.testing.assert_allclose(energy, -weight * np.square(actions).sum(axis=1), rtol=1e-4)
    np.testing.assert_allclose(speed + energy + bonus, after.reward, atol=1e-5)
    dearest = -weight * actions.shape[1] * task.episode_len
    assert 1.2 * dearest < task.spec.reference_point[1] < dearest


def test_a_kernel_with_two_objectives_plays_the_scalar_tasks_episodes():
    (task, policy, engine), vector = setup("hopper"), with_objectives("hopper")
    rng = np.random.default_rng(0)
    context = {"trunk": policy.trunk.init(rng), "start_key": KEYS[0]}
    heads = np.stack([policy.head.init(rng) for _ in range(32)])
    one, two = (
        RolloutFactory(*each, len(heads)).rollout(policy, records=True).play(heads, context, True)
        for each in ((task, engine), (vector, SimdEngine(cached_kernels(vector))))
    )
    np.testing.assert_array_equal(two.descriptors, one.descriptors)
    np.testing.assert_allclose(two.fitness.sum(axis=1) + two.steps, one.fitness, rtol=1e-4)
    costs = [0.001 * np.square(rows["action"]).sum() for rows in one.transitions]
    np.testing.assert_allclose(-two.fitness[:, 1], costs, rtol=1e-4)
    assert (two.fitness > vector.spec.reference_point).all()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86 code")
def test_the_step_for_avx2_equals_braxs():
    haswell = Processor(Processor.host().triple, "haswell", "+avx,+avx2")
    engine = SimdEngine(compile_kernels(setup("walker2d")[0], haswell))
    assert_steps_like_brax("walker2d", jax.jit(engine.advance))


@needs("aarch64-linux-gnu-gcc", "qemu-aarch64")
def test_the_step_for_arm_equals_braxs_in_an_emulator(tmp_path):
    graviton = Processor("aarch64-unknown-linux-gnu", "neoverse-n1")
    engine = SimdEngine(compile_kernels(setup("walker2d")[0], graviton))
    kernel, program = engine.advance_kernel, tmp_path / "step"
    (tmp_path / "kernel.o").write_bytes(kernel.code)
    sources = [Path(__file__).parents[1] / "support" / "arm_main.c", tmp_path / "kernel.o"]
    link = ["aarch64-linux-gnu-gcc", "-static", *sources, "-lm", "-o", program]
    subprocess.run(link, check=True, timeout=120)

    def emulated(*arrays):
        batch = arrays[0].shape[-1]
        layout = [("", dtype, (*shape, batch)) for shape, dtype in kernel.outputs]
        sizes = [x.nbytes for x in arrays] + [
            np.dtype(t).itemsize * math.prod(s) for _, t, s in layout
        ]
        command = ["qemu-aarch64", program, *map(str, (batch, len(arrays), *sizes))]
        given = b"".join(x.tobytes() for x in arrays)
        output = subprocess.run(command, input=given, capture_output=True, check=True, timeout=120)
        (record,) = np.frombuffer(output.stdout, np.dtype(layout))
        return list(record)

    engine.advance_kernel = emulated
    assert_steps_like_brax("walker2d", engine.advance)


def test_a_users_robot_takes_about_as_much_code_as_a_built_in_one():
    """For one processor, since LLVM's spills differ by some percent from one to the next."""
    haswell = Processor("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2")
    tasks = UserBrax(name="tests.support.awkward:hopper"), setup("hopper")[0]
    own, built_in = (SimdEngine(compile_kernels(x, haswell)).advance_kernel.code for x in tasks)
    assert len(own) < 1.1 * len(built_in)


def play_random_policies(robot, engine, n):
    task, policy, _ = setup(robot)
    rng = np.random.default_rng(0)
    context = {"trunk": policy.trunk.init(rng), "start_key": KEYS[0]}
    heads = np.stack([policy.head.init(rng) for _ in range(n)])
    return RolloutFactory(task, engine, n).rollout(policy, records=False).play(heads, context)


@pytest.mark.parametrize(("robot", "length"), list(zip(FOOT_LINKS, (1, 2, 2, 4, 2), strict=True)))
def test_each_descriptor_has_its_length_and_every_dimension_varies(robot, length):
    episodes = play_random_policies(robot, setup(robot)[2], 64)
    assert np.isfinite(episodes.fitness).all()
    assert episodes.descriptors.shape == (64, length)
    assert episodes.descriptors.min() >= 0 and episodes.descriptors.max() <= 1
    assert (np.ptp(episodes.descriptors, axis=0) > 0.1).all()
    assert len({tuple(dimension) for dimension in episodes.descriptors.T}) == length


def test_an_ant_that_has_settled_reports_four_contacts():
    """Spring contacts never quite come to rest, so a foot still lifts by microns now and then."""
    engine = setup("ant")[2]

    def idle(carry, _):
        stats, state = engine.advance(*carry, jnp.zeros((N_EPISODES, 8)))
        return (stats, state), state[-3]

    _, contacts = jax.lax.scan(idle, engine.start(KEYS), length=300)
    assert np.median(contacts[100:].sum(axis=1), axis=0).tolist() == [4] * N_EPISODES


def test_both_engines_give_the_same_returns():
    """Contacts are chaotic, so only most episodes agree, and the distribution."""
    task, _, simd = setup("hopper")
    ours, theirs = (play_random_policies("hopper", e, 128) for e in (simd, XlaEngine(task)))
    assert np.median(np.abs(ours.fitness - theirs.fitness)) < 0.01
    assert abs(ours.fitness.mean() - theirs.fitness.mean()) < 0.05 * theirs.fitness.std()
    assert np.abs(ours.descriptors.mean(0) - theirs.descriptors.mean(0)).max() < 0.01
