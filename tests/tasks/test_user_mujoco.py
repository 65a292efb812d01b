"""A user's own MJCF file is scored rightly, or refused. The runs are on MuJoCo in C."""

import re
import shlex
import shutil
from pathlib import Path

import mujoco
import numpy as np
import pytest

import refqd_mpi
from refqd_mpi.common.errors import Refusal
from refqd_mpi.tasks.identity import differ, fingerprint_of
from refqd_mpi.tasks.loaded import forget_definitions
from refqd_mpi.tasks.mujoco.data import FIELDS
from tests.support.jobs import ROOT, arrays, column, configure, count_rows, replace, run_job
from tests.support.manual import examples

pytestmark = pytest.mark.hasty

POGO = (ROOT / "tests/support/pogo.xml").read_text()
FEW = ["emitter=ME", "network.mlp_hidden_layer_sizes=[4]", "emitter.env_batch_size=4"]
FEW += ["framework.n_centroids=9", "framework.n_init_cvt_samples=90", "task.episode_len=12"]
FEW += ["engine=mujoco", "generations=1"]
FILES = {
    "Scene, 2.XML": POGO.replace("<option", '<include file="parts/rock.xml"/><option'),
    "parts/rock.xml": """<mujoco><asset><mesh name="rock" file="rock.obj"/></asset><worldbody>
        <geom type="mesh" mesh="rock" pos="9 9 0" contype="0" conaffinity="0"/>
        </worldbody></mujoco>""",
    "parts/rock.obj": "v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n",
}
SCENE = ["task=my robot/Scene, 2.XML", "task.feet=[foot]"]
OWN = """
import numpy as np, refqd_mpi
task = refqd_mpi.MujocoTask(**dict(
    model="pogo.xml", reward=lambda data: 1, descriptor=lambda data: 0, descriptor_bounds=[(0, 1)]
) | dict(PARTS))
"""


@pytest.fixture(autouse=True)
def here(write, one_core):
    save({"pogo.xml": POGO})
    save(FILES, "my robot")


def save(files, folder="."):
    for name, text in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    forget_definitions()


def task_of(catalog, *words):
    task = configure(catalog, *replace(FEW, *words))[0].task
    task.check_new_run()
    return task


def test_the_manuals_examples_train_and_its_table_has_every_field(train, write):
    save({"biped.xml": examples("mujoco", "xml")[0]})
    write("my_robots", next(text for text in examples("mujoco") if "MujocoTask" in text))
    commands = re.findall(
        r"refqd_mpi (task=(?:my_robots:)?biped.*)", "".join(examples("mujoco", "sh"))
    )
    assert len(commands) == 3
    for number, command in enumerate(commands):
        train(*replace(shlex.split(command), *FEW, f"out={number}"))
        assert column(str(number), "max_fitness")[-1] > (-0.03 if "final" in command else 5)
    manual = (ROOT / "docs/mujoco.md").read_text()
    assert [field for field in FIELDS if f"`{field}`" not in manual] == []


def test_the_settings_score_an_elite_as_a_plain_loop_over_mujoco_does(train):
    words = (
        "feet=leg final_position=2 forward_weight=3 control_weight=0.2 power_weight=0.1 body=leg"
    )
    words += " max_tilt=25 alive_bonus=2 keyframe=high start_noise=0 episode_len=30 frame_skip=3"
    words += " integrator=RK4 timestep=0.01"
    train(*replace(FEW, "task=pogo.xml", *(f"task.{word}" for word in words.split()), "out=run"))
    run, model = refqd_mpi.load("run"), mujoco.MjModel.from_xml_path("pogo.xml")
    model.opt.integrator, model.opt.timestep = mujoco.mjtIntegrator.mjINT_RK4, 0.01
    lengths = []
    for cell in np.flatnonzero(np.isfinite(run.archive["fitnesses"])):
        data, policy, rewards, contacts = mujoco.MjData(model), run.policy(cell=cell), [], []
        mujoco.mj_resetDataKeyframe(model, data, 0)
        mujoco.mj_forward(model, data)
        for _ in range(30):
            x, data.ctrl = data.xpos[2, 0], policy(np.append(data.qpos[1:], data.qvel))
            mujoco.mj_step(model, data, 3)
            has_fallen = np.degrees(abs(2 * np.arcsin(data.xquat[2, 2]) - 0.3)) > 25
            power = abs(data.actuator_force @ data.actuator_velocity)
            cost = 0.2 * (data.ctrl[0] / 2) ** 2 + 0.1 * power
            rewards.append(3 * (data.xpos[2, 0] - x) / 0.03 - cost + 2 * (not has_fallen))
            contacts.append(data.ncon)
            if has_fallen:
                break
        lengths.append(len(rewards))
        assert run.archive["fitnesses"][cell] == pytest.approx(sum(rewards), abs=2e-3)
        expected = [np.mean(contacts), data.xpos[2, 0], 0]
        assert run.archive["descriptors"][cell] == pytest.approx(expected, abs=1e-4)
    assert min(lengths) < 30


def test_a_run_goes_on_from_elsewhere_and_after_a_move_but_not_after_an_edit(
    train, command, tmp_path, monkeypatch, capsys
):
    train(*SCENE, *FEW)
    (folder,) = tmp_path.glob("logs/my robot/Scene, 2.XML/ME/ME/*/*/normal/1")
    config = f"config={folder / 'cfg.yaml'}"
    monkeypatch.chdir(tmp_path / "logs")
    train(config, "generations=2")

    shutil.rmtree(tmp_path / "my robot")
    save({k: "\ufeff" * ("obj" not in k) + x.replace("\n", "\r\n") for k, x in FILES.items()}, "pc")
    with pytest.raises(Refusal, match=r"no file .*Scene, 2.XML.* correct task.file"):
        train(config, "generations=3")
    assert command("report", folder) == 0 and refqd_mpi.load(folder).policy()(np.zeros(5)).size == 1
    train(config, "generations=3", "task.file=pc/Scene, 2.XML")
    assert command("render", folder, "out=pogo.gif") == 0
    assert "edited" not in capsys.readouterr().err

    save({"parts/rock.obj": FILES["parts/rock.obj"].replace("v 1", "v 2")}, "pc")
    with pytest.raises(Refusal, match="an include or an asset was edited"):
        train(config, "generations=4")
    assert count_rows(folder) == 4
    assert command("reeval", folder, "episodes=1") == 0
    assert "an include or an asset was edited" in capsys.readouterr().err
    assert not list(tmp_path.rglob("MUJOCO_LOG.TXT"))


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("Scene, 2.XML", 'gear="4"', 'gear="4.0000001"'),
        ("Scene, 2.XML", "<option", '<option iterations="99"'),
        ("parts/rock.xml", "9 9 0", "9 9 1"),
        ("parts/rock.obj", "v 1", "v 2"),
    ],
)
def test_an_edit_gets_another_kernel_and_is_noticed_on_any_processor(catalog, name, old, new):
    def digests():
        return (task := task_of(catalog, *SCENE)).identity(), fingerprint_of(task)

    identity, fingerprint = digests()
    elsewhere = fingerprint | {"conditions": "other"}
    save({name: FILES[name].replace(old, new)}, "my robot")
    assert digests()[0] != identity and differ(elsewhere, digests()[1])
    save(FILES, "my robot")
    assert digests() == (identity, fingerprint)


def test_an_edit_to_a_function_or_a_setting_gets_another_kernel(catalog, write):
    def identity(parts, *words):
        write("own", OWN.replace("PARTS", parts))
        return tuple(task_of(catalog, "task=own:task", *words).identity())

    found = [identity(f"reward=lambda data: data.{x}[1]") for x in ("qvel", "qacc", "qfrc_bias")]
    found += [identity(parts) for parts in ("", "average=True", "frame_skip=2", "start_noise=0")]
    found += [identity("", "task.tolerance=1e-4"), identity("keyframe='high'")]
    assert len(set(found)) == len(found) and identity("") in found


@pytest.mark.slow
def test_ranks_that_see_different_files_are_refused(tmp_path):
    save({"0/pogo.xml": POGO, "1/pogo.xml": POGO.replace('gear="4"', 'gear="5"')})
    parts = "model=__import__('os').environ['PMI_RANK'] + '/pogo.xml'"
    save({"own.py": OWN.replace("PARTS", parts)})
    result = run_job("task=own:task", *FEW, ranks=2, cwd=tmp_path, forked=True, status=2)
    assert "computes something else on rank 1" in result.stderr


def test_a_model_that_explodes_within_mujocos_own_limit_scores_nothing():
    save({"stiff.xml": POGO.replace('stiffness="10"', 'stiffness="25000"')})
    settings = ["task.feet=foot", "task.episode_len=2", "engine=mujoco", FEW[1]]
    model = mujoco.MjModel.from_xml_path("stiff.xml")
    data = mujoco.MjData(model)
    data.qpos[2] = 0.01
    mujoco.mj_step(model, data, 8)
    assert not data.warning.number.any()  # By its own rule, MuJoCo sees nothing wrong.
    with refqd_mpi.Evaluator("stiff.xml", settings=settings) as evaluate:
        assert (evaluate(evaluate.random_genotypes(2)).fitness == -np.inf).all()


def test_mome_sets_speed_against_energy_and_the_ga_needs_no_descriptor(train):
    train(*replace(FEW, *SCENE, "emitter=MOME", "out=mome"))
    fronts = arrays("mome/archive.npz")
    assert fronts["reference_point"] == pytest.approx([-36, -0.0132])
    cost = -fronts["objectives"][..., 1]
    assert 0 < cost.min() <= cost[np.isfinite(cost)].max() <= 0.012
    train("task=pogo.xml", "framework=GA", "framework.population_size=8", *FEW[-3:], "out=ga")
    assert count_rows("ga") == 2


def test_a_sweep_tells_files_of_one_name_apart(command, capsys):
    save({"a b/scene.xml": POGO, "c/scene.xml": POGO})
    words = ["task=a b/scene.xml,c/scene.xml", "task.feet=[foot],[leg]", *FEW, "dry_run=true"]
    assert command("sweep", *words) == 0
    folders = re.findall(r"config=.*/logs/(.*)/ME/ME/.*feet=(.*)/1/", capsys.readouterr().out)
    assert folders == [(f"{x}/scene.xml", y) for x in ("a b", "c") for y in ("[foot]", "[leg]")]


def test_what_is_changed_or_assumed_gets_a_note(catalog):
    assert task_of(catalog, *SCENE).notes() == []
    pinned = re.sub(r'<joint name="[xz]".*|<key .*| ctrlrange="-2 2"', "", POGO)
    save({"odd.xml": pinned.replace("<option", '<option solver="PGS"')})
    task = task_of(catalog, "task=odd.xml", "task.feet=foot")
    solver, controls, body = task.notes()
    assert "Newton" in solver and "no ctrlrange" in controls and "leg goes" in body
    assert task.model().opt.solver == mujoco.mjtSolver.mjSOL_NEWTON
    assert (task.layout()["action_low"], task.layout()["action_high"]) == (-1, 1)
    kept = task_of(catalog, "task=odd.xml", "task.feet=foot", "task.solver=PGS", "task.body=leg")
    assert kept.model().opt.solver == mujoco.mjtSolver.mjSOL_PGS and kept.notes() == [controls]


def test_a_warning_of_mujocos_becomes_a_note(catalog, capfd):
    both = """<mujoco><asset><model name="a" file="pogo.xml"/></asset><worldbody>
        <frame><attach model="a" body="torso" prefix="1/"/></frame></worldbody></mujoco>"""
    save({"both.xml": both})
    (note,) = task_of(catalog, "task=both.xml", "task.final_position=1", "task.body=1/leg").notes()
    assert "Attach conflict" in note and capfd.readouterr() == ("", "")


def test_a_keyframe_places_the_mocap_bodies(catalog):
    goal = POGO.replace("</worldbody>", '<body name="goal" mocap="true"/></worldbody>')
    save({"goal.xml": goal.replace("<key ", '<key mpos="1 2 3" ')})
    model = task_of(catalog, "task=goal.xml", "task.feet=foot", "task.keyframe=high").model()
    assert mujoco.MjData(model).mocap_pos.tolist() == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (POGO[:-40], r"cannot load .*bad.xml: XML parse error.*Line number=20"),
        (POGO.replace("gear", "gaer"), "unrecognized attribute: 'gaer'; Element 'motor', line 17"),
        (POGO.replace("<option", '<asset><mesh file="gone.stl"/></asset><option'), "gone.stl"),
        (POGO.replace("<option", '<include file="gone.xml"/><option'), "gone.xml"),
        (re.sub("<motor.*", "", POGO), "has no actuators"),
        (POGO.replace("0.005", "0"), "the timestep 0.0, which must be above 0"),
        (POGO.encode("utf-16"), "UTF-8"),
        (POGO.replace("toe", "té").encode("latin-1"), "UTF-8"),
    ],
    ids=lambda value: value[:12],
)
def test_a_broken_model_gets_one_line(train, capfd, tmp_path, text, message):
    save({"bad.xml": text})
    with pytest.raises(Refusal, match=message) as refusal:
        train("task=bad.xml", "task.feet=foot", *FEW)
    assert "\n" not in str(refusal.value) and capfd.readouterr() == ("", "")
    assert not {"logs", "MUJOCO_LOG.TXT"} & {path.name for path in tmp_path.iterdir()}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "no descriptor.*task.feet.*Its geoms are floor, chest, foot. Its bodies are world, t"),
        ("task.feet=[foot,lge]", r"no geom or body 'lge'. Did you mean leg\? Its geoms are floor"),
        ("task.feet=[foot,foot]", "has a name twice"),
        ("task.feet=chest", "'chest' can never touch"),
        ("task.feet=foot task.body=1", "no body '1'. Its bodies are world, torso, leg"),
        ("task.feet=foot task.keyframe=home", "no keyframe 'home'. Its keyframes are high"),
        ("task.feet=foot task.min_height=0.4", "torso starts at a height of 0.36"),
        ("task.feet=foot task.integrator=rk", "'Euler', 'RK4'"),
        ("task.final_position=1 emitter=MOME", "need task.forward_weight"),
        ("task.feet=foot task.power_weight=1 emitter=MOME", "reference_point has 0 values"),
        ("task=pogo.xml,pogo.xml", "no file .* use the command sweep"),
    ],
)
def test_wrong_settings_are_refused(catalog, words, message):
    with pytest.raises(Refusal, match=message):
        task_of(catalog, "task=pogo.xml", *words.split())


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ("reward=lambda data: data.site('tip').xpos[0]", "no site 'tip'. Its sites are toe"),
        ("reward=lambda data: data.sensor('gyro').data", "no sensor 'gyro'. It names no sensors"),
        ("reward=lambda data: data.xposs", r"own.py, line 5: .*no xposs. Did you mean xpos\?"),
        ("reward=lambda data: data.qpos", "the reward has 3 values, not 1; several objectives"),
        ("reward=lambda data: None", "the reward is None"),
        ("reward=lambda data: np.random.rand()", "computes something else each time"),
        ("reward=lambda data: data.before.before.time", "one step only"),
        ("done=lambda data: 1 if data.time > 1 else 0", "line 5: TracerBoolConversionError"),
        ("descriptor=lambda data: data.touching(['foot'])", "takes names"),
        ("descriptor=lambda data: data.qpos", "the descriptor has 3 values, not 1"),
        ("descriptor=None, descriptor_bounds=()", "no descriptor.*give its MujocoTask one"),
        ("start=lambda model, key: (model.qpos0, 0)", "the first qvel has 1 values, not 3"),
        ("average=[True, False]", "one for each of descriptor_bounds"),
        ("model='gone.xml'", "there is no file .*gone.xml"),
        ("model='<mujoco/>'", "the path of an MJCF file"),
    ],
)
def test_a_wrong_definition_is_refused(catalog, write, parts, message):
    write("own", OWN.replace("PARTS", parts))
    with pytest.raises(Refusal, match=message):
        task_of(catalog, "task=own:task")
