"""MuJoCo in C as JAX calls it, against `mj_step` itself."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import jax
import mujoco
import numpy as np
import pytest

from refqd_mpi.cluster.devices import cpu_device
from refqd_mpi.common.errors import Refusal
from refqd_mpi.tasks.mujoco.c_physics import CPhysics, simulation_of
from refqd_mpi.tasks.mujoco.physics import Reads, Touch

pytestmark = pytest.mark.hasty

# It has each kind of state: a warm start, an activation, a delay, a mocap body and a plugin.
XML = """
<mujoco>
  <size memory="{memory}"/>
  <option timestep="0.004" integrator="{integrator}" noslip_iterations="2">{flag}</option>
  <extension><plugin plugin="mujoco.pid">
    <instance name="pid"><config key="kp" value="3"/><config key="ki" value="2"/></instance>
  </plugin></extension>
  <worldbody>
    <geom name="floor" type="plane" size="5 5 .1"/>
    <body mocap="true" pos=".25 0 .1"><geom name="post" size=".1"/></body>
    <body pos="0 0 .13">
      <freejoint/><geom name="trunk" type="box" size=".1 .1 .1"/><site name="imu"/>
      <body><joint name="a" axis="0 1 0" damping=".1"/><geom name="foot" pos="-.2 0 0" size=".05"/>
      </body>
      <body><joint name="b" axis="1 0 0" damping=".1"/><geom pos="0 .2 0" size=".05"/></body>
    </body>
  </worldbody>
  <actuator>
    <general joint="a" dyntype="filter" dynprm=".02" gear="4"/>
    <motor joint="b" gear="2" delay=".01" nsample="4"/>
    <plugin joint="b" plugin="mujoco.pid" instance="pid" actdim="1"/>
  </actuator>
  <sensor><accelerometer site="imu"/></sensor>
</mujoco>"""
FIELDS = ("qacc", "act", "xpos", "cfrc_ext", "subtree_linvel", "sensordata", "ten_length")
TOUCHES = (Touch((3,), (0,)), Touch((0, 1), (2, 4)), Touch((3,), (4,)))
SKIP, STEPS, LANES = 3, 30, 5


def model_of(integrator="Euler", memory="1M", flag=""):
    return mujoco.MjModel.from_xml_string(XML.format(**locals()))


def player(model, readings=(*FIELDS, *TOUCHES)):
    """Return what plays (lanes, steps, nu) controls, each lane from its own height."""
    physics = CPhysics(model, SKIP, Reads(("xpos",), readings))

    def episode(height, controls):
        qpos = jax.numpy.array(model.qpos0).at[2].set(height)
        first, _ = physics.reset(qpos, np.zeros(model.nv, "f4"), np.zeros(model.na, "f4"))

        def step(simulation, ctrl):
            simulation, values = physics.step(simulation, ctrl)
            return simulation, (simulation, values)

        return jax.lax.scan(step, first, controls)[1]

    return jax.jit(jax.vmap(episode))


@pytest.fixture(scope="module")
def play():
    return player(model_of(flag='<flag autoreset="disable"/>'))


def inputs(lanes=LANES):
    rng = np.random.default_rng(0)
    controls = rng.uniform(-1, 1, (lanes, STEPS // 10, 3)).repeat(10, axis=1)
    return np.float32(rng.uniform(0.11, 0.15, lanes)), np.float32(controls)


def touches(data, touch):
    pairs = data.contact.geom[data.contact.dist < data.contact.includemargin].tolist()
    return any(a in touch.geoms and b in touch.others for x in pairs for a, b in (x, x[::-1]))


@pytest.mark.parametrize("integrator", ["RK4", "implicit"])
def test_every_lane_has_the_bits_of_an_mjdata_of_its_own(integrator):
    model, (heights, controls) = model_of(integrator), inputs()
    simulations, values = jax.device_get(player(model)(heights, controls))
    for lane, height in enumerate(heights):
        data = mujoco.MjData(model)
        data.qpos[2] = height
        mujoco.mj_forward(model, data)
        for time, data.ctrl in enumerate(controls[lane]):
            mujoco.mj_step(model, data, SKIP)
            mujoco.mj_rnePostConstraint(model, data)
            mujoco.mj_subtreeVel(model, data)
            expected = [
                *simulation_of(model, data),
                *(np.float32(getattr(data, x)) for x in FIELDS),
            ]
            expected += [touches(data, touch) for touch in TOUCHES]
            for ours, theirs in zip([*simulations, *values], expected, strict=True):
                np.testing.assert_array_equal(ours[lane, time], theirs, strict=True)
    assert [0 < flags.mean() < 1 for flags in values[-3:]] == [True, True, False]


def test_lanes_that_repeat_the_first_are_not_simulated(play):
    calls, (heights, controls), lanes = [], inputs(2), [0, 0, 1, 0, 0]
    count = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(lambda *_: calls.append(1))
    mujoco.set_mjcb_passive(count)
    try:
        qpos = np.asarray(play(heights[lanes], controls[lanes])[0].qpos)
    finally:
        mujoco.set_mjcb_passive(None)
    assert len(calls) == 2 * (1 + STEPS * SKIP)
    assert [(row == qpos[0]).all() for row in qpos] == [True, True, False, True, True]


def test_threads_with_a_device_each_get_the_same_bits(play):
    arguments = inputs()
    expected = np.asarray(play(*arguments)[0].rest)

    def on(device):
        return [np.asarray(play(*jax.device_put(arguments, device))[0].rest) for _ in range(5)]

    with ThreadPoolExecutor(3) as pool:
        for words in pool.map(on, [jax.devices()[0], cpu_device(), cpu_device()]):
            assert (np.array(words) == expected).all()


@pytest.mark.parametrize("ctrl", [1e9, 1e11, np.nan])
def test_a_blow_up_fails_its_own_lane_in_silence(ctrl, play, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    heights, controls = inputs()
    sound = np.asarray(play(heights, controls)[0].qpos)
    controls[1, 4, 0] = ctrl
    qpos = np.asarray(play(heights, controls)[0].qpos)
    assert np.isnan(qpos[1, 4]).all()
    np.testing.assert_array_equal(qpos[::2], sound[::2])
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())


def test_too_little_memory_for_the_contacts_fails_only_the_lanes_that_have_some(play, capfd):
    heights, controls = np.float32([3, 0.09, 4, 0.09, 5]), inputs()[1]
    qpos = np.asarray(player(model_of(memory="8K"), ())(heights, controls)[0].qpos)
    roomy = np.asarray(play(heights, controls)[0].qpos)
    assert np.isnan(qpos[1, 0]).all()
    np.testing.assert_array_equal(qpos[::2], roomy[::2])
    assert capfd.readouterr() == ("", "")


def test_a_state_that_cannot_be_saved_is_refused():
    (model := model_of()).opt.enableflags |= int(mujoco.mjtEnableBit.mjENBL_IPC)
    with pytest.raises(Refusal, match="with the flag ipc"):
        player(model)
