"""A MuJoCo task's functions see on MJX what MuJoCo in C computes."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import refqd_mpi
from refqd_mpi.common.errors import Refusal
from refqd_mpi.tasks.mujoco.data import FIELDS, Data
from refqd_mpi.tasks.mujoco.dynamics import MujocoDynamics
from refqd_mpi.tasks.mujoco.mjx_physics import BeyondMjx, MjxPhysics
from refqd_mpi.tasks.mujoco.model import touch_of
from refqd_mpi.tasks.mujoco.physics import AFTER_CONSTRAINTS, Reads, Touch
from refqd_mpi.tasks.mujoco.rules import Rules
from tests.support.jobs import ROOT

POGO = (ROOT / "tests/support/pogo.xml").read_text()
# It has every kind of field, and its foot is in contact above the floor.
WIRED = POGO.replace('name="foot"', 'name="foot" margin="0.02"').replace(
    "</actuator>",
    """<general name="pull" tendon="cord" dyntype="filter" dynprm="0.05" ctrlrange="0 6"/>
    </actuator>
    <tendon><fixed name="cord"><joint joint="hip" coef="0.5"/></fixed></tendon>
    <sensor><jointpos joint="z"/><accelerometer name="jolt" site="toe"/></sensor>""",
)
# It lies on its side, and has a free joint, a ball, a foot in two parts and a box to kick.
ROVER = """<mujoco><worldbody>
  <geom name="floor" type="plane" size="1 1 1"/>
  <body name="wall" pos="9 0 0"><geom size="1"/></body>
  <body name="box" pos="2 0 1"><freejoint/><geom size=".1"/></body>
  <body name="torso" pos="3 4 1" euler="0 90 0"><freejoint name="root"/>
    <geom name="paint" size=".1" contype="0" conaffinity="0"/>
    <body name="foot"><joint name="hip" type="ball"/><geom name="heel" size=".1"/>
      <body><geom size=".1" pos="1 0 0"/></body>
      <body><joint name="claw"/><geom size=".1" pos="0 1 0"/></body>
    </body>
  </body>
</worldbody><actuator><motor joint="claw"/></actuator></mujoco>"""


def rules_of(xml, frame_skip=4, **parts):
    definition = refqd_mpi.MujocoTask(**{"model": "unread.xml", "reward": lambda _: 0} | parts)
    return Rules(definition, mujoco.MjModel.from_xml_string(xml), frame_skip)


def view(rules, now, before=None):
    """Return the task's view of MuJoCo's own data."""
    earlier = before and view(rules, before)
    return Data(rules.model, rules.home, rules.dt, lambda name: getattr(now, name), earlier)


def posed(rules, **joints):
    data = mujoco.MjData(rules.model)
    for name, qpos in joints.items():
        data.joint(name).qpos = qpos
    mujoco.mj_forward(rules.model, data)
    return data


@pytest.fixture(scope="module")
def wired():
    def observe(data):
        return [data.touching("foot"), *(getattr(data, field) for field in FIELDS)]

    rules = rules_of(
        WIRED,
        observation=observe,
        reward=lambda data: data.forward_speed("leg"),
        descriptor=lambda data: [data.touching("leg"), data.qpos[2]],
        descriptor_bounds=[(0, 1), (-1, 1)],
        average=[True, False],
        keyframe="high",
    )
    return MujocoDynamics(rules, MjxPhysics)


def assert_observes(observation, data, action, skipped=()):
    expected = {"touching": (data.contact.efc_address >= 0).any()}
    expected |= {name: action if name == "action" else getattr(data, name) for name in FIELDS}
    ends = np.cumsum([np.size(value) for value in expected.values()])
    assert ends[-1] == len(observation)
    for (name, value), seen in zip(expected.items(), np.split(observation, ends), strict=False):
        value = np.ravel(value) * (name not in skipped)
        np.testing.assert_allclose(
            seen, value, atol=2e-3 * np.abs(value).max() + 1e-5, err_msg=name
        )


@pytest.mark.hasty
def test_every_field_the_reward_and_the_descriptor_are_those_of_mujoco_in_c(wired):
    model = wired.rules.model
    state, observation = wired.reset(jax.random.key(1))
    data = mujoco.MjData(model)
    data.qpos, data.qvel = state.qpos, state.simulation.qvel
    mujoco.mj_forward(model, data)
    mujoco.mj_subtreeVel(model, data)
    assert_observes(np.asarray(observation), data, np.zeros(2), skipped=AFTER_CONSTRAINTS)

    heights = []
    for action in np.random.default_rng(0).uniform(-1, 1, (25, 2)).astype(np.float32):
        state, observation, reward, _, descriptor, _ = wired.step(state, action)
        x, data.ctrl = data.body("leg").xpos[0], [2 * action[0], 3 + 3 * action[1]]
        mujoco.mj_step(model, data, 4)
        mujoco.mj_rnePostConstraint(model, data)
        mujoco.mj_subtreeVel(model, data)
        assert_observes(np.asarray(observation), data, action)
        heights.append(data.contact.dist[0] if data.ncon else np.inf)
        assert reward == pytest.approx((data.body("leg").xpos[0] - x) / 0.02, abs=1e-3)
        assert descriptor == pytest.approx([np.isfinite(heights).mean(), data.qpos[2]], abs=1e-4)
    assert any(0 < height < 0.02 for height in heights) and np.inf in heights


@pytest.mark.hasty
@pytest.mark.parametrize(("speed", "blows_up"), [(1e9, False), (1e11, True)])
def test_a_huge_but_finite_velocity_is_a_blow_up(wired, speed, blows_up):
    state, _ = wired.reset(jax.random.key(1))
    flying = state.simulation._replace(qpos=jnp.array([0.0, 9, 0]), qvel=jnp.array([0, speed, 0]))
    after = wired.step(state._replace(simulation=flying), np.zeros(2, np.float32)).state
    assert np.isfinite(after.simulation.qvel).all()
    assert np.isnan(after.qpos).all() == blows_up


@pytest.mark.hasty
def test_a_reset_without_the_solver_gives_the_fields_that_need_none(monkeypatch):
    rules = rules_of(WIRED)
    late = ("time", "action", "ctrl", "qpos", "qvel", "qacc", "qfrc_constraint", "sensordata")
    fields = [field for field in FIELDS if field not in (*late, *AFTER_CONSTRAINTS)]
    physics = MjxPhysics(rules.model, 1, Reads((touch_of(rules.model, "foot", None), *fields), ()))
    monkeypatch.delattr("mujoco.mjx.forward")
    data = mujoco.MjData(rules.model)
    data.qpos, data.qvel, data.act = [0.3, -0.01, 0.2], [1, 2, 3], [0.5]
    mujoco.mj_forward(rules.model, data)
    mujoco.mj_subtreeVel(rules.model, data)
    _, (touches, *values) = jax.jit(physics.reset)(data.qpos, data.qvel, data.act)
    assert touches and data.ncon
    for field, value in zip(fields, values, strict=True):
        np.testing.assert_allclose(value, getattr(data, field), 1e-4, 1e-5, err_msg=field)


def test_only_what_is_read_leaves_the_physics():
    rules = rules_of(
        POGO,
        observation=lambda data: data.site("toe").xpos,
        reward=lambda data: data.cvel[1, 0] - data.before.body("leg").xipos[0],
        done=lambda data: data.touching("foot"),
    )
    assert rules.kept == ("xipos",)
    assert rules.at_reset == ("site_xpos", "xipos")
    assert rules.after_step == (Touch((2,), (0,)), "cvel", "site_xpos", "xipos")


@pytest.mark.parametrize(
    ("xml", "kind", "name", "fields"),
    [
        (WIRED, "body", "leg", "xpos xquat xmat xipos subtree_com cinert cvel cfrc_ext"),
        (WIRED, "geom", "foot", "xpos xmat"),
        (WIRED, "site", "toe", "xpos xmat"),
        (WIRED, "actuator", "pull", "ctrl force length velocity"),
        (WIRED, "tendon", "cord", "length velocity"),
        (WIRED, "sensor", "jolt", "data"),
        (ROVER, "joint", "root", "qpos qvel qacc xanchor xaxis qfrc_bias"),
        (ROVER, "joint", "hip", "qpos qvel"),
        (ROVER, "joint", "claw", "qpos qvel qfrc_actuator"),
    ],
    ids=lambda value: value[:8],
)
def test_access_by_name_is_that_of_the_python_bindings(xml, kind, name, fields):
    rules = rules_of(xml)
    data = mujoco.MjData(rules.model)
    data.qvel, data.ctrl = np.arange(rules.model.nv) + 1, np.arange(rules.model.nu) + 1
    mujoco.mj_step(rules.model, data, 3)
    for field in fields.split():
        ours, theirs = (getattr(getattr(x, kind)(name), field) for x in (view(rules, data), data))
        np.testing.assert_array_equal(ours, theirs, strict=True, err_msg=field)


def test_the_ready_made_parts_follow_the_main_body():
    rules = rules_of(ROVER, frame_skip=5)

    def turned(axis, degrees):
        turn, pose = np.zeros(4), np.zeros(4)
        mujoco.mju_axisAngle2Quat(turn, np.array(axis, float), np.radians(degrees))
        mujoco.mju_mulQuat(pose, turn, rules.model.body("torso").quat)
        return view(rules, posed(rules, root=[3.5, 3, 0.8, *pose]), posed(rules))

    leaning, spun = turned([1, 0, 0], 40), turned([0, 0, 1], 170)
    np.testing.assert_allclose(leaning.displacement(), [0.5, -1, -0.2])
    assert leaning.forward_speed() == pytest.approx(50) and leaning.forward_speed("box") == 0
    assert leaning.has_fallen(max_tilt=39) and not leaning.has_fallen(max_tilt=41)
    assert spun.has_fallen(min_height=0.81) and not spun.has_fallen(min_height=0.79, max_tilt=1)


def test_energy_counts_braking_too():
    rules = rules_of(WIRED)
    values = {"actuator_force": [2, -3], "actuator_velocity": [5, 1], "action": [0.5, -1]}
    data = Data(rules.model, rules.home, rules.dt, lambda name: jnp.array(values[name]))
    assert (data.power(), data.control_cost()) == (13, 1.25)


def test_a_body_touches_with_its_rigid_parts_and_the_ground_is_all_that_is_fixed():
    model = mujoco.MjModel.from_xml_string(ROVER)
    assert touch_of(model, "foot", None) == ((4, 5), (0, 1))
    assert touch_of(model, "heel", "box") == ((4,), (2,))
    with pytest.raises(Refusal, match="'paint' can never touch a geom that is fixed"):
        touch_of(model, "paint", None)
    paired = ROVER.replace(
        "<actuator>", '<contact><pair geom1="paint" geom2="floor"/></contact><actuator>'
    )
    assert touch_of(mujoco.MjModel.from_xml_string(paired), "paint", None) == ((3,), (0, 1))


@pytest.mark.hasty
def test_the_default_start_is_noisy_with_unit_quaternions():
    rules = rules_of(ROVER, start_noise=0.1)
    qpos, qvel, _ = jax.jit(jax.vmap(rules.start))(jax.random.split(jax.random.key(0), 50))
    for first in (3, 10, 14):
        np.testing.assert_allclose(np.linalg.norm(qpos[:, first : first + 4], axis=1), 1, 1e-6)
    assert (np.ptp(qpos, axis=0) > 0).all()
    for shifts in (qvel, qpos[:, :3] - rules.model.qpos0[:3]):
        assert -0.1001 < shifts.min() < -0.09 < 0.09 < shifts.max() < 0.1001
    qpos, _, _ = rules_of(POGO, keyframe="high", start_noise=0).start(jax.random.key(0))
    np.testing.assert_allclose(qpos, [0, 0.5, 0.3])


@pytest.mark.parametrize(
    ("xml", "hidden"),
    [(ROVER, [7, 8]), (WIRED, [0]), (POGO.replace('name="x"', 'name="x" range="-1 1"'), [])],
    ids=["free", "planar", "on a rail"],
)
def test_the_default_observation_lacks_the_place_on_an_endless_floor(xml, hidden):
    rules = rules_of(xml)
    model = rules.model
    now = {"qpos": np.arange(model.nq), "qvel": -np.arange(model.nv), "act": np.ones(model.na)}
    expected = np.concatenate([np.delete(now["qpos"], hidden), now["qvel"], now["act"]])
    np.testing.assert_array_equal(rules.observe(now, now), expected)


@pytest.mark.parametrize(
    ("old", "new", "obstacle"),
    [
        ("<option", '<option solver="PGS"', "PGS"),
        ("<option", '<option integrator="implicit"', "IMPLICIT"),
        ("<option", '<option noslip_iterations="3"', "noslip"),
        ("<option", '<option actuatorgroupdisable="0"', "actuatorgroupdisable"),
        ("<motor", '<motor nsample="3" delay="0.01"', "delayed actuators"),
        ("<motor", '<motor damping="1"', "own damping"),
        ("<motor", '<motor armature="1"', "own armature"),
        ("<motor", '<general dyntype="filter" actearly="true"', "actearly"),
        ('damping="0.5"', 'damping="0.5 1"', "polynomial"),
        ('name="foot"', 'name="foot" fluidshape="ellipsoid"', "ellipsoid"),
    ],
)
def test_what_mjx_would_leave_out_is_an_obstacle(old, new, obstacle):
    with pytest.raises(BeyondMjx, match=obstacle):
        MujocoDynamics(rules_of(POGO.replace(old, new)), MjxPhysics)


def test_a_sensor_that_mjx_lacks_is_an_obstacle_only_if_sensors_are_read():
    sensor = '<option><flag energy="enable"/></option><sensor><e_kinetic/></sensor><actuator>'
    xml = POGO.replace("<actuator>", sensor)
    MujocoDynamics(rules := rules_of(xml), MjxPhysics)
    assert rules.model.sensor_type[0] == mujoco.mjtSensor.mjSENS_E_KINETIC
    with pytest.raises(BeyondMjx, match="E_KINETIC"):
        MujocoDynamics(rules_of(xml, reward=lambda data: data.sensordata), MjxPhysics)
