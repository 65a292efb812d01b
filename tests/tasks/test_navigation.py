"""The tasks that are described by a position, on the SIMD engine; and Brax's other physics."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from refqd_mpi.common.errors import Refusal
from refqd_mpi.config.catalog import Catalog
from refqd_mpi.rollout.engines import SimdEngine, cached_kernels
from refqd_mpi.tasks.robots import Robot
from tests.support.jobs import arrays, column, configure, replace, small

pytestmark = pytest.mark.usefixtures("one_core")

# Observation size, descriptor bounds, and the QD offset of a cell.
FACTS = {
    "hopper_uni": (11, (0,), (1,), 225),
    "walker2d_uni": (17, (0, 0), (1, 1), 353.25),
    "halfcheetah_uni": (17, (0, 0), (1, 1), 2307.75),
    "ant_uni": (27, (0,) * 4, (1,) * 4, 810),
    "humanoid_uni": (244, (0, 0), (1, 1), 0),
    "ant_omni": (27, (-30, -30), (30, 30), 750),
    "humanoid_omni": (244, (-30, -30), (30, 30), 0),
    "antnotrap": (27, (0, -8), (70, 8), 845),
    "anttrap": (29, (0, -8), (30, 8), 845),
    "humanoidtrap": (310, (0, -8), (30, 8), 0),
    "antmaze": (29, (-5, -5), (40, 40), 10_080),
    "pointmaze": (2, (-1, -1), (1, 1), 585.775),
}
KEYS = np.arange(32, dtype=np.uint32).reshape(-1, 2)


def task_of(name):
    return configure(Catalog(), f"task={name}")[0].task


@functools.cache
def engine_of(name):
    return SimdEngine(cached_kernels(task_of(name)))


def first_step(name, action):
    stats, state = engine_of(name).start(KEYS)
    actions = jnp.full((len(KEYS), task_of(name).spec.action_size), action, jnp.float32)
    return stats, engine_of(name).advance(stats, state, actions)[0]


@pytest.mark.parametrize("name", FACTS)
def test_sizes_bounds_and_offsets(name):
    spec = task_of(name).spec
    assert (spec.observation_size, spec.descriptor_low, spec.descriptor_high) == FACTS[name][:3]
    assert spec.qd_offset == pytest.approx(FACTS[name][3])


@pytest.mark.slow
@pytest.mark.parametrize("name", FACTS)
def test_each_trains_on_the_simd_engine(train, tmp_path, name):
    words = [*small("ME", name), "emitter.iso_sigma=0.1", "generations=6", "task.episode_len=100"]
    cells = ["framework.n_centroids=300", "framework.n_init_cvt_samples=3000"]
    assert train(*replace(words, *cells), f"out={tmp_path}") == 0
    assert json.loads((tmp_path / "runtime_env.json").read_text())["numerics"]["engine"] == "simd"
    first, *_, last = arrays(tmp_path / "reduced.npz")["history_fitnesses"]
    assert (last >= first).all() and (last > first)[np.isfinite(first)].any()
    assert not column(tmp_path, "nonfinite").any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "action", "reward"),
    [("ant_omni", 0, 1), ("ant_omni", 1, -3), ("humanoid_omni", 1, 5 - 0.1 * 17 * 0.16)],
)
def test_the_omni_tasks_pay_nothing_for_speed(name, action, reward):
    np.testing.assert_allclose(first_step(name, action)[1].reward, reward, atol=1e-5)


@pytest.mark.slow
def test_the_humanoid_trap_has_a_tenth_of_the_control_cost():
    trap, plain = (first_step(name, 1)[1].reward for name in ("humanoidtrap", "humanoid_uni"))
    np.testing.assert_allclose(trap - plain, 0.09 * 17 * 0.16, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "origin", "reach"), [("anttrap", (-1, 0), (15, 8)), ("antmaze", -7 / 9, 22.5)]
)
def test_the_position_is_seen_scaled_and_described_before_the_action(name, origin, reach):
    start, after = first_step(name, 0.5)
    assert 0.05 < np.abs(after.descriptor).max() <= 0.1  # The noise of the first state.
    position = (start.observation[:, :2] - np.array(origin)) * np.array(reach)
    clipped = np.maximum(position, task_of(name).spec.descriptor_low)
    np.testing.assert_allclose(after.descriptor, clipped, atol=1e-4)
    if name == "antmaze":
        moved = (after.observation[:, :2] - origin) * reach
        np.testing.assert_allclose(
            after.reward, -np.linalg.norm(moved - np.array([35, 0]), axis=1), rtol=1e-5
        )


def slide(name, starts, velocities, steps):
    """Push limp robots from (n, 2) `starts` at (n, 2) `velocities`; return where their feet go."""
    task, engine = task_of(name), engine_of(name)
    stats, leaves = engine.start(KEYS[: len(starts)])
    robot = Robot(task.robot, "spring", task.walls)
    structure = jax.tree.structure(jax.eval_shape(robot.reset, KEYS[0])[0])
    shift, push = (np.pad(np.float32(x), ((0, 0), (0, 1))).T for x in (starts, velocities))
    state = jax.tree.unflatten(structure, leaves)
    state = state.replace(
        x=state.x.replace(pos=state.x.pos + shift), x_i=state.x_i.replace(pos=state.x_i.pos + shift)
    )
    along = np.abs(np.sign(push))

    def step(carry, _):
        state = jax.tree.unflatten(structure, carry[1])
        velocity = state.xd_i.vel + 0.5 * along * (push - state.xd_i.vel)
        state = state.replace(xd_i=state.xd_i.replace(vel=velocity))
        idle = jnp.zeros((len(starts), task.spec.action_size))
        return engine.advance(carry[0], jax.tree.leaves(state), idle), None

    (_, leaves), _ = jax.lax.scan(step, (stats, jax.tree.leaves(state)), length=steps)
    return np.asarray(jax.tree.unflatten(structure, leaves).x.pos)[robot._feet, :2].mean(axis=0).T


EAST, WEST, NORTH, SOUTH = (1, 0), (-1, 0), (0, 1), (0, -1)
# A point on a wall's axis and a heading into it; then the same for a place with no wall.
WALLS = {
    "anttrap": ([((12, 0), EAST), ((9, 3), NORTH), ((9, -3), SOUTH)], ((12, 6), EAST)),
    "humanoidtrap": ([((9, 0), EAST), ((6, 3), NORTH), ((6, -3), SOUTH)], ((9, 6), EAST)),
    "antmaze": (
        [
            *[((0, -5), SOUTH), ((30, 40), NORTH), ((-5, 0), WEST), ((40, 0), EAST)],
            *[((20, 0), EAST), ((15, 7.5), NORTH), ((10, 30), EAST)],
        ],
        ((20, 25), EAST),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WALLS)
def test_walls_stop_the_robots(name):
    places, headings = map(np.array, zip(*WALLS[name][0], WALLS[name][1], strict=True))
    steps = 250 if name == "humanoidtrap" else 120
    ends = slide(name, places - 2 * headings, 2 * headings, steps)
    *stopped, free = ((ends - places) * headings).sum(axis=1)
    assert all(-1.6 < beyond < 0 for beyond in stopped), stopped
    assert free > 1


@pytest.mark.parametrize(
    ("start", "action", "end"),
    [
        ((0, -0.55), (0, 1), (0, -0.5)),
        ((0, -0.5), (1, 1), (0.1, -0.5)),
        ((-0.8, -0.55), (0, 1), (-0.8, -0.45)),
        ((0, 0.25), (0, -1), (0, 0.21)),
        ((0.8, 0.25), (0, -7), (0.8, 0.15)),
        ((0, 0), (1, 0), (0.1, 0)),
        ((0.95, -0.95), (1, -1), (1, -1)),
        ((-0.5, 0.66), (0, 1), (-0.5, 0.76)),
    ],
)
def test_the_point_maze(start, action, end):
    engine = engine_of("pointmaze")
    stats, _ = engine.start(KEYS)
    assert (np.abs(stats.observation - np.array([0, -0.85])) <= [0.1, 0.15]).all()
    stats = jax.tree.map(lambda x: x[:1], stats)
    after, _ = engine.advance(stats, [jnp.float32([start]).T], jnp.float32([action]))
    np.testing.assert_allclose([after.observation[0], after.descriptor[0]], [end, start], atol=1e-6)
    assert after.reward[0] == pytest.approx(-np.hypot(end[0] + 0.5, end[1] - 0.8), abs=1e-6)
    assert after.finite[0] and after.running[0] == (end != (-0.5, 0.76))


@pytest.mark.slow
@pytest.mark.hasty
@pytest.mark.parametrize("backend", ["positional", "generalized", "mjx"])
def test_another_back_end_trains_and_is_another_task(train, tmp_path, tmp_path_factory, backend):
    short = [*small("ME", "hopper_uni"), "task.episode_len=30", "generations=2"]
    words, spring = [*short, f"out={tmp_path}"], tmp_path_factory.mktemp("spring")
    assert train(*words, f"task.backend={backend}") == 0
    assert json.loads((tmp_path / "runtime_env.json").read_text())["numerics"]["engine"] == "simd"
    # The first policies are the same, so only other physics can change their scores so much.
    train(*short, f"out={spring}")
    ours, springs = (column(folder, "max_fitness")[0] for folder in (tmp_path, spring))
    assert abs(ours - springs) > 0.01 * abs(springs)
    assert arrays(tmp_path / "archive.npz")["task"] == f"hopper_uni ({backend})"
    assert arrays(tmp_path / "archive.npz")["descriptors"].max() > 0.5
    assert column(tmp_path, "coverage")[-1] > 10 and not column(tmp_path, "nonfinite").any()
    with pytest.raises(Refusal, match=f'task.backend was "{backend}" and is now "spring"'):
        train(*words)
