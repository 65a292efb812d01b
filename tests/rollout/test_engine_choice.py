"""Which engine a MuJoCo task gets, and what the user is told of it."""

import json
from pathlib import Path

import mujoco
import pytest
from mujoco import mjx

from refqd_mpi.common.errors import Refusal
from refqd_mpi.job import start
from refqd_mpi.job.numerics import settle_numerics
from refqd_mpi.rollout import choice
from refqd_mpi.rollout.choice import choose_engine
from refqd_mpi.simd import Unsupported
from refqd_mpi.tasks.mujoco import sizing
from refqd_mpi.tasks.mujoco.gymnasium_robots import ROBOTS
from tests.support.jobs import ROOT, configure, small

pytestmark = pytest.mark.hasty

POGO = (ROOT / "tests/support/pogo.xml").read_text()
OPTION, FLOOR, LEG = '<option timestep="0.005"', "<worldbody>", '<body name="leg">'
EDITS = {
    "plain": ("", ""),
    "noslip": (OPTION, f'{OPTION} noslip_iterations="3"'),
    "implicit": (OPTION, f'{OPTION} integrator="implicit"'),
    "no springs": (f"{OPTION}/>", f'{OPTION}><flag spring="disable"/></option>'),
    "sleep": (f"{OPTION}/>", f'{OPTION}><flag sleep="enable"/></option>'),
    "cylinder": (FLOOR, f'{FLOOR}<geom type="cylinder" size=".1 .1" pos="2 0 0"/>'),
    "mesh": (
        FLOOR,
        f'<asset><mesh name="rock" builtin="sphere" params="2"/></asset>{FLOOR}'
        '<geom type="mesh" mesh="rock" pos="9 0 0"/>',
    ),
    "boxes": (FLOOR, FLOOR + '<geom type="box" size=".1 .1 .1" pos="2 0 0"/>' * 50),
    "joints": (LEG, '<body><joint/><geom size=".1" contype="0"/></body>' * 50 + LEG),
}
CROWD = """
<mujoco>
  <option cone="{cone}"/>
  <custom>{caps}</custom>
  <worldbody>
    <geom type="plane" size="1 1 1" condim="4"/><geom name="wall" type="box" size="1 1 1"/>
    <body name="a"><freejoint/><geom name="a" size="1" priority="1"/>
      <body><geom type="capsule" size="1 1" condim="6"/>
        <body name="b"><joint name="j" range="0 1" frictionloss="1"/><geom size="1"/>
          <body><joint/><geom type="box" size="1 1 1"/><geom size="1" contype="2" conaffinity="2"/>
    </body></body></body></body>
    <body name="c"><freejoint/><geom type="capsule" size="1 1"/><geom size="1"/></body>
  </worldbody>
  <contact><exclude body1="c" body2="b"/><pair geom1="a" geom2="wall" condim="6"/></contact>
  <equality><connect body1="a" anchor="0 0 0"/><weld body1="c"/><joint joint1="j"/></equality>
</mujoco>"""
CAPS = '<numeric name="max_contact_points" data="5"/><numeric name="max_geom_pairs" data="1"/>'


@pytest.fixture
def words(tmp_path):
    def edited(name):
        path = tmp_path / f"{name.replace(' ', '_')}.xml"
        path.write_text(POGO.replace(*EDITS[name], 1))
        return [*small("ME", str(path)), "task.feet=[foot]", "task.episode_len=5"]

    return edited


@pytest.mark.parametrize(
    ("edit", "engines", "reason"),
    [
        ("plain", "simd xla simd xla", "MJX can take the model, with its 3 degrees of freedom"),
        ("noslip", "mujoco mujoco mujoco mujoco", "MJX does not support the noslip solver"),
        ("implicit", "mujoco mujoco mujoco mujoco", "mjINT_IMPLICIT"),
        ("no springs", "mujoco mujoco mujoco mujoco", "only one of springs and dampers"),
        ("cylinder", "mujoco mujoco simd xla", "between the geom types sphere and cylinder"),
        ("mesh", "mujoco mujoco simd xla", "the mesh 'rock' collides with 162 vertices"),
        ("boxes", "mujoco xla simd xla", "operations to find contacts, and C is expected"),
        ("joints", "mujoco xla mujoco xla", "53 degrees of freedom, and simd compiles at most"),
    ],
)
def test_the_model_decides_and_overrules_the_user_only_if_it_must(
    words, catalog, edit, engines, reason
):
    task = configure(catalog, *words(edit))[0].task
    asked = [(None, False), (None, True), ("simd", False), ("xla", False)]
    choices = [choose_engine(task, *question) for question in asked]
    assert [engine for engine, _ in choices] == engines.split()
    assert reason in choices[0].reason
    assert choose_engine(task, "mujoco", False) == ("mujoco", None)


@pytest.mark.parametrize("robot", ["hopper", "walker2d", "halfcheetah", "ant", "humanoid"])
def test_nothing_in_the_counts_speaks_against_the_built_in_robots(robot):
    assert sizing.assess(mujoco.MjModel.from_xml_path(str(ROBOTS[robot].path)))[1:] == (None,) * 3


@pytest.mark.parametrize(("cone", "caps"), [("pyramidal", ""), ("elliptic", CAPS)])
def test_the_constraint_rows_are_counted_as_mjx_makes_them(cone, caps):
    model = mujoco.MjModel.from_xml_string(CROWD.format(cone=cone, caps=caps))
    assert sizing.size_of(model).rows == mjx.make_data(model, impl="jax")._impl.nefc


def test_a_large_model_is_turned_away_without_mjx_and_any_choice_is_cached(
    words, catalog, monkeypatch
):
    plain, large = (configure(catalog, *words(name))[0].task for name in ("plain", "joints"))
    first = choose_engine(plain, None, False)
    monkeypatch.setattr(sizing, "assess", None)
    monkeypatch.setattr(type(plain), "dynamics", None)
    assert choose_engine(plain, None, False) == first
    monkeypatch.undo()
    monkeypatch.setattr(choice, "_beyond_mjx", None)
    assert choose_engine(large, None, False).engine == "mujoco"


def test_c_is_refused_on_a_gpu_and_for_other_tasks(words, catalog):
    noslip, toy = (configure(catalog, *x)[0].task for x in (words("noslip"), small("ME")))
    with pytest.raises(Refusal, match="needs engine=mujoco, which runs on CPUs: MJX does not"):
        settle_numerics(noslip, (), True, None, None, "gpu")
    with pytest.raises(Refusal, match="engine=mujoco runs on CPUs"):
        settle_numerics(noslip, (), True, "mujoco", None, "gpu")
    with pytest.raises(Refusal, match="task=toy is none of those"):
        settle_numerics(toy, (), True, "mujoco", None, None)


def test_a_run_that_the_compiler_refuses_goes_to_c_and_stays_there(
    words, train, one_core, tmp_path, capsys, monkeypatch
):
    def refuse(task):
        raise Unsupported("so much")

    settings = [*words("sleep"), f"out={tmp_path / 'run'}"]
    for generations, kernels in ((1, refuse), (2, None)):
        monkeypatch.setattr(start, "cached_kernels", kernels)
        assert train(*settings, f"generations={generations}") == 0
        numerics = json.loads(Path(tmp_path, "run/runtime_env.json").read_text())["numerics"]
        assert numerics["engine"] == "mujoco"
        assert numerics["engine_reason"] == "simd does not support so much"
    said = capsys.readouterr().err
    assert "sleeps, so that episodes repeat" in said
    notes = [line for line in said.splitlines() if "engine" in line]
    assert [note.partition(" runs on ")[2] for note in notes] == [
        "engine=mujoco: simd does not support so much"
    ]
    with pytest.raises(Refusal, match='engine was "mujoco" and is now "xla"'):
        train(*settings, "generations=3", "engine=xla")
