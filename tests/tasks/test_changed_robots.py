"""Other gravity, friction, strengths and descriptors, against models that are edited as text."""

import re
from pathlib import Path

import gymnasium
import jax
import mujoco
import numpy as np
import pytest

from refqd_mpi.common.errors import Refusal
from refqd_mpi.config.catalog import Catalog
from refqd_mpi.config.composition import compose, validate
from refqd_mpi.rollout.engines import engine_alone
from refqd_mpi.tasks.robots import load_environment, without_notices
from tests.support.jobs import ROOT, arrays

pytestmark = pytest.mark.hasty

CHANGES = ["task.gravity=[1.5,0,-6]", "task.friction_scale=0.25"]
HOPPER = [*CHANGES, "task.strength.thigh_joint=0.5", "task.strength.2=0"]
POGO = ROOT / "tests/support/pogo.xml"
KEYS = np.arange(8, dtype=np.uint32).reshape(4, 2)
OWN = """
import refqd_mpi
lean = refqd_mpi.Descriptor(function=lambda x: FUNCTION, bounds=[(-1, 1)], average=AVERAGE)
"""


def task_of(*words):
    return validate(compose(words, Catalog())).task


def own(function, average=True):
    return OWN.replace("FUNCTION", function).replace("AVERAGE", str(average))


def edited_hopper(path):
    """Return either hopper's file with the changes of `HOPPER` written into it."""
    text = re.sub(r' gravity="[^"]*"', "", path.read_text())
    text = text.replace("<option", '<option gravity="1.5 0 -6"')
    text = text.replace('"200.0" joint="thigh_joint"', '"100" joint="thigh_joint"')
    text = text.replace('"200.0" joint="foot_joint"', '"0" joint="foot_joint"')

    def quartered(found):
        given = [*map(float, found[1].split()), 0.005, 0.0001][:3]
        return f'friction="{" ".join(str(x / 4) for x in given)}"'

    text = text.replace('name="floor"', 'name="floor" friction="1"')
    return re.sub(r'friction="([^"]*)"', quartered, text)


def brax_hopper(backend):
    env = load_environment("hopper", backend, debug=True)
    with without_notices():
        from brax.io import mjcf

        env.sys = mjcf.loads(edited_hopper(task_of("task=hopper_uni").model_file))
    return env


def play(task, engine, actions):
    """Return the statistics at the start and after each of (steps, 4, action size) actions."""
    engine = engine_alone(task, wanted := engine)
    assert engine.name == wanted
    advance, steps = jax.jit(engine.advance), [jax.jit(engine.start)(KEYS)]
    for action in actions:
        steps.append(advance(*steps[-1], action))
    return jax.device_get([stats for stats, _ in steps])


def random_actions(steps, size):
    return np.random.default_rng(0).uniform(-1, 1, (steps, len(KEYS), size)).astype(np.float32)


def test_braxs_system_is_that_of_the_edited_file_for_every_pipeline():
    """All four pipelines are functions of the system, so this holds for each on either engine."""
    ours, theirs = task_of("task=hopper_uni", *HOPPER).load_robot().env.sys, brax_hopper("mjx").sys
    pairs = zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(theirs), strict=True)
    other = {jax.tree_util.keystr(path) for (path, x), y in pairs if not np.allclose(x, y)}
    assert other <= {".actuator_acc0"}, "only muscles read that"


@pytest.mark.slow
def test_a_changed_hoppers_kernel_plays_and_describes_braxs_episodes(write):
    write("parts", own("x.pipeline_state.q[2] * x.info['action'][0]"))
    names = "task.descriptor=[feet,final_position,height,effort,actuators,parts:lean]"
    task, env = task_of("task=hopper_uni", *HOPPER, names), brax_hopper("spring")
    actions, step = 0.2 * random_actions(25, 3), jax.jit(jax.vmap(env.step))
    states = [jax.jit(jax.vmap(env.reset))(KEYS)]
    for action in actions:
        states.append(step(states[-1], action))
    ours, physics = play(task, "simd", actions), [state.pipeline_state for state in states]
    assert ours[-1].running.all()
    np.testing.assert_allclose(ours[-1].observation, states[-1].obs, atol=0.02)
    np.testing.assert_allclose(ours[-1].fitness, sum(state.reward for state in states), atol=0.02)

    contacts = np.mean([(x.contact.dist <= 0).any(axis=1) for x in physics[:-1]], axis=0)
    assert 0 < contacts.min() <= contacts.max() < 1
    expected = [
        contacts,
        physics[-2].x.pos[:, 0, 0],
        np.mean([x.x.pos[:, 0, 2] for x in physics[1:]], axis=0),
        np.square(actions).mean(axis=(0, 2)),
        np.abs(actions).mean(axis=0),
        np.mean([x.q[:, 2] * a[:, 0] for x, a in zip(physics[1:], actions, strict=True)], axis=0),
    ]
    np.testing.assert_allclose(ours[-1].descriptor, np.column_stack(expected), 1e-3, 1e-5)
    assert task.spec.descriptor_names[::7] == ("foot contact", "lean")


def test_a_changed_mj_hopper_steps_like_gymnasium_on_the_edited_file(tmp_path):
    task = task_of("task=mj_hopper_uni", *HOPPER, "task.descriptor=[final_position,height]")
    (path := tmp_path / "hopper.xml").write_text(edited_hopper(task.model_file))
    env, actions = gymnasium.make("Hopper-v5", xml_file=str(path)).unwrapped, random_actions(25, 3)
    ours = play(task, "mujoco", 0.2 * actions)[-1]
    env.reset(seed=0)
    env.set_state(*map(np.float64, task.rules().start(jax.random.wrap_key_data(KEYS[0]))[:2]))
    total, heights = 0.0, []
    for action in 0.2 * actions[: ours.steps[0], 0]:
        before = env.data.qpos[0]
        _, reward, *_ = env.step(action)
        total, heights = total + reward, [*heights, env.data.body("torso").xpos[2]]
    assert env.data.ncon, "friction must count"
    np.testing.assert_allclose(ours.fitness[0], total, 1e-4)
    np.testing.assert_allclose(ours.descriptor[0], [before, np.mean(heights)], 1e-4)


@pytest.mark.parametrize("engine", ["simd", "xla", "mujoco"])
def test_a_changed_model_file_moves_like_the_edited_one_on_every_engine(engine):
    words = [*CHANGES, "task.strength.hip=0.5", "task.start_noise=0", "task.descriptor=height"]
    text = POGO.read_text().replace('gear="4"', 'gear="2"')
    text = text.replace("<option", '<option gravity="1.5 0 -6"')
    model = mujoco.MjModel.from_xml_string(text.replace("<geom", '<geom friction="0.25"'))
    data, actions, heights = mujoco.MjData(model), random_actions(15, 1), []
    for action in actions[:, 0]:
        data.ctrl = 2 * action
        mujoco.mj_step(model, data, 4)
        heights.append(data.body("torso").xpos[2])
    ours = play(task_of(f"task={POGO}", *words), engine, actions)[-1]
    np.testing.assert_allclose(ours.observation[0], [*data.qpos[1:], *data.qvel], atol=2e-3)
    np.testing.assert_allclose(ours.descriptor[0], np.mean(heights), 1e-4)


@pytest.mark.parametrize(
    "actuator",
    [
        '<position joint="hip" kp="30" kv="2" gear="2"/>',
        '<velocity joint="hip" kv="30" forcerange="-1 1"/>',
        '<intvelocity joint="hip" kp="9" actrange="-1 1"/>',
        '<damper joint="hip" kv="3" ctrlrange="0 1"/>',
        '<muscle joint="hip" lengthrange="-1 1"/>',
        '<muscle joint="hip" lengthrange="-1 1" force="7"/>',
    ],
)
def test_a_strength_multiplies_the_force_of_any_actuator(actuator, tmp_path):
    (path := tmp_path / "robot.xml").write_text(re.sub("<motor.*/>", actuator, POGO.read_text()))

    def force(model):
        data = mujoco.MjData(model)
        data.qpos[2], data.qvel[2], data.ctrl, data.act = 0.9, -0.3, 0.6, 0.4
        mujoco.mj_forward(model, data)
        return data.qfrc_actuator[2]

    whole = force(mujoco.MjModel.from_xml_path(str(path)))
    assert abs(whole) > 0.1
    for factor in (0, 0.3):
        weak = task_of(f"task={path}", f"task.strength.all={factor}").model()
        assert force(weak) == pytest.approx(factor * whole)


@pytest.mark.parametrize("name", ["ant_uni", "mj_ant_uni", POGO])
def test_each_change_has_its_own_kernels_and_label(name):
    changes = ["strength.0=0", "strength.0=0.5", "strength.all=0", "gravity=3", "gravity=0"]
    changes += ["friction_scale=2", "descriptor=effort", "descriptor=height", "episode_len=250"]
    tasks = [task_of(f"task={name}", f"task.{change}") for change in changes]
    assert len({tuple(task.identity()) for task in tasks}) == len(tasks)
    assert len({task.label for task in tasks}) == len(tasks)
    assert tasks[-1].label == tasks[-1].name


def test_an_edited_descriptor_has_new_kernels_and_does_not_resume(train, write, one_core):
    words = ["task=mj_hopper_uni", "task.descriptor=parts:lean", "task.strength.0=0.5"]
    few = ["emitter=ME", "network.mlp_hidden_layer_sizes=[]", "emitter.env_batch_size=4"]
    few += ["framework.grid_shape=[4]", "task.episode_len=3", "engine=mujoco", "out=run"]
    identities = set()
    for parts in (("x.qpos[2]", False), ("x.qpos[3]", True), ("x.qpos[2]", True)):
        write("parts", own(*parts))
        identities.add(tuple(task_of(*words).identity()))
    assert len(identities) == 3
    train(*words, *few, "generations=0")
    assert arrays("run/archive.npz")["descriptor_names"].tolist() == ["lean"]
    assert train("config=run/cfg.yaml", "generations=1") == 0
    with pytest.raises(Refusal, match=r"task.strength.1 was null and is now 0"):
        train("config=run/cfg.yaml", "generations=2", "task.strength.1=0")
    write("parts", own("x.qpos[3]"))
    with pytest.raises(Refusal, match="the file of parts:lean was edited"):
        train("config=run/cfg.yaml", "generations=2")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("ant_uni strength.hip1=0", r"Did you mean hip_1\? .* hip_4 \(0\), ankle_4 \(1\), hip_1"),
        ("mj_hopper_uni strength.3=0", r"no actuator '3'.* foot_joint \(2\)$"),
        ("pogo.xml strength.knee=0", r"no actuator 'knee'.* are hip \(0\)$"),
        (
            "ant_uni strength.hip_1=0 strength.2=1",
            "strength.2 and task.strength.hip_1 are the same",
        ),
        ("ant_uni strength.hip_1=-1", "task.strength.hip_1 should be greater than or equal to 0"),
        ("ant_uni strength=0", "as task.strength.NAME=VALUE"),
        ("ant_uni gravity=-9.81", "the pull downwards"),
        ("ant_uni descriptor=hieght", "did you mean height"),
        ("ant_uni descriptor_bounds=[[0,1]]", "needs task.descriptor"),
        ("ant_uni descriptor=feet descriptor_bounds=[[0,1]]", "has 1 pairs, .* 4 dimensions"),
        ("pogo.xml descriptor=feet", "name them in task.feet"),
        ("mj_hopper_uni descriptor=parts:lean", "gives 6 values, and has bounds for 1"),
        ("mj_hopper_uni descriptor=parts:drawn", "computes something else each time"),
    ],
)
def test_what_cannot_work_is_refused(words, message, write):
    drawn = "drawn = refqd_mpi.Descriptor(function=lambda x: random.random(), bounds=[(0, 1)])"
    write("parts", f"import random\n{own('x.qpos')}\n{drawn}")
    Path("pogo.xml").write_text(POGO.read_text())
    name, *changes = words.split()
    with pytest.raises(Refusal, match=message):
        task = task_of(f"task={name}", *(f"task.{change}" for change in changes))
        assert task.spec
        task.check_new_run()
