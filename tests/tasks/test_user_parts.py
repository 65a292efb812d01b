"""Users' own tasks and emitters, and the function tasks."""

import importlib
import itertools
import re

import jax
import numpy as np
import pytest
from PIL import Image

import refqd_mpi
from refqd_mpi.common.errors import Refusal
from refqd_mpi.tasks import user_jax
from tests.support.jobs import (
    TWO_NODES,
    arrays,
    assert_same_run,
    column,
    configure,
    count_rows,
    replace,
    run_job,
)
from tests.support.manual import examples

FEW = ["framework.n_centroids=20", "framework.n_init_cvt_samples=200", "emitter.env_batch_size=20"]
ROD = """<mujoco><option timestep="0.01"/><worldbody><body pos="0 0 1">
<joint name="hinge" axis="0 1 0"/><geom type="box" size=".05 .05 .3" pos="0 0 -.3" contype="0"/>
</body></worldbody><actuator><motor joint="hinge" gear="20" ctrlrange="-1 1" ctrllimited="true"/>
</actuator></mujoco>"""
ROD_TASK = """
import jax.numpy as jnp, refqd_mpi
from brax.envs.base import PipelineEnv, State
from brax.io import mjcf

class Rod(PipelineEnv):
    def __init__(self):
        super().__init__(mjcf.load("rod.xml"), backend="spring", n_frames=2)
    def reset(self, key):
        physics = self.pipeline_init(jnp.ones(1) / 10, jnp.zeros(1))
        return State(physics, physics.q, jnp.zeros(()), jnp.zeros(()))
    def step(self, state, action):
        physics = self.pipeline_step(state.pipeline_state, action)
        return state.replace(pipeline_state=physics, obs=physics.q, reward=physics.q[0] ** 2)

task = refqd_mpi.BraxTask(
    env=Rod, descriptor=lambda state: state.obs, descriptor_bounds=[(-4, 4)], episode_len=20
)
"""


@pytest.fixture(autouse=True)
def manuals_modules(write):
    write("my_tasks", "".join(examples("own-task")))
    write("my_emitters", "\n".join(examples("own-emitter")))


def findings(command, capsys, *words):
    capsys.readouterr()
    status = command("doctor", *words)
    return status, capsys.readouterr().out.rpartition("round trip")[2]


@pytest.mark.hasty
def test_the_manuals_parameter_and_extras():
    still = {"network.mlp_hidden_layer_sizes": [], "engine": "xla"}
    with refqd_mpi.Evaluator("my_tasks:windy", settings=still | {"task.wind": 0.1}) as evaluate:
        assert evaluate(np.zeros((1, 6))).descriptors.tolist() == [[1, 1]]
    with refqd_mpi.Evaluator("my_tasks:measured", settings=still) as evaluate:
        extras = evaluate(np.array([[0, 0, 0, 0, 0, np.arctanh(0.5)]])).extras
    np.testing.assert_allclose([*extras["effort"], *extras["last_action"][0]], [10, 0, 0.5], 1e-5)


@pytest.mark.slow
def test_doctor_passes_every_example_of_the_manual_in_a_new_process(tmp_path):
    names = re.findall(r"^(\w+) = refqd_mpi.(\w+Task)", examples("own-task")[0], re.MULTILINE)
    # The robot comes first, while JAX has not yet been set up.
    jobs = [[f"task=my_tasks:{name}"] for name, _ in sorted(names, key=lambda pair: pair[1])]
    shown = "".join(examples("own-task", "sh") + examples("own-emitter", "sh"))
    jobs += [line.split() for line in re.findall(r"refqd_mpi doctor (.*)", shown)]
    words = [word for job in jobs for word in ("doctor", *job, "::")]
    output = run_job(*words, cwd=tmp_path).stdout
    assert len(re.findall(r"^ok +determinism", output, re.MULTILINE)) == len(jobs) > len(names) > 3
    assert "FAIL" not in output and output.count("it compiles") >= 2


@pytest.mark.slow
def test_the_manuals_parts_train_resume_on_three_ranks_and_are_studied_and_shown(
    train, command, tmp_path
):
    narrow = ["network.mlp_hidden_layer_sizes=[8]", "task.episode_len=20"]
    jobs = {
        "smooth": ["task=my_tasks:smooth", *FEW],
        "glider": ["task=my_tasks:glider", "emitter=my_emitters:greedy", *narrow, *FEW],
        "pendulum": ["task=my_tasks:pendulum", "emitter=ME", "emitter.iso_sigma=1", *narrow, *FEW],
        "cart": ["task=my_tasks:cart", *narrow, *FEW],
        "arm": ["task=arm", "emitter=my_emitters:greedy", "framework.grid_shape=[32,32]"],
    }
    for name, words in jobs.items():
        train(*words, "generations=5", f"out=whole/{name}")
        train(*words, "generations=2", f"out=resumed/{name}")
    resumed = [(f"config=resumed/{name}/cfg.yaml", "generations=5", "::") for name in jobs]
    run_job(*itertools.chain(*resumed), ranks=3, env=TWO_NODES, cwd=tmp_path, forked=True)
    assert command("reeval", "resumed", "episodes=1", "starts=scored") == 0
    study = arrays("resumed/study-archive-1-scored.npz")
    stored = study["stored_fitnesses"]
    np.testing.assert_array_equal(
        study["fitnesses"][:, 0], np.where(stored > -np.inf, stored, np.nan)
    )
    for name in jobs:
        assert_same_run(f"whole/{name}", f"resumed/{name}")
        assert np.diff(column(f"whole/{name}", "qd_score")).max() > 0
        assert command("render", f"resumed/{name}", f"out={name}.gif") == 0
        assert np.ptp(Image.open(f"{name}.gif").convert("L")) > 50


@pytest.mark.slow
def test_an_edited_model_gets_a_new_kernel_and_ends_the_old_run(
    train, command, write, tmp_path, capsys
):
    words, best = ["task=rod:task", "emitter=ME", *FEW, "generations=0"], []
    for gear in ("20", "20.001"):
        (tmp_path / "rod.xml").write_text(ROD.replace('"20"', f'"{gear}"'))
        write("rod", ROD_TASK)
        train(*words, "network.mlp_hidden_layer_sizes=[4]", f"out={gear}")
        assert '"engine": "simd"' in (tmp_path / gear / "runtime_env.json").read_text()
        best.append(column(gear, "max_fitness")[0])
    assert best[0] < best[1] < 1.001 * best[0]
    assert command("render", "20.001", "out=rod.html") == 0
    assert "computes something else" not in capsys.readouterr().err
    again = [*replace(words, "generations=1"), "network.mlp_hidden_layer_sizes=[4]"]
    with pytest.raises(Refusal, match=r"computes something else than it did when 20 stored"):
        train(*again, "out=20")
    assert count_rows("20") == 1
    assert command("reeval", "20", "episodes=1") == 0
    assert "computes something else" in capsys.readouterr().err
    result = run_job(*again, "out=20.001", cwd=tmp_path, env={"PYTHONHASHSEED": "1"})
    assert "computes" not in result.stderr and count_rows("20.001") == 2


def test_an_edit_in_another_file_gets_a_new_kernel_and_one_in_its_own_is_noticed(
    train, command, write, capsys
):
    words = ["task=my_tasks:glider", "emitter=ME", "network.mlp_hidden_layer_sizes=[4]", *FEW]
    source = examples("own-task")[0]
    source = "from gains import GAINS\n" + source.replace("0.05 * action", "GAINS[:2] * action")

    def identity(gain):
        write("gains", f"import numpy as np; GAINS = np.full(5000, {gain})")
        write("my_tasks", source)
        return user_jax.UserJax(name="my_tasks:glider").identity()

    train(*words, "generations=0", "out=run")
    assert identity(0.05) == identity(0.05) != identity(0.05000001)
    with pytest.raises(Refusal, match=r"was edited after run stored.*resume=force-allow"):
        train(*words, "generations=0", "out=run")
    train(*words, "generations=1", "out=run", "resume=force-allow")
    assert "my_tasks:glider was edited" in capsys.readouterr().err
    write("my_tasks", source.replace("(-1, 1)] * 2\n", "(-2, 2)] * 2\n"))
    for use in (
        lambda: train(*words, "out=run", "resume=force-allow"),
        lambda: command("render", "run"),
    ):
        with pytest.raises(Refusal, match=r"bounds \[\(-1.0, 1.0\).*now has.*\(-2.0, 2.0\)"):
            use()


def test_observations_keep_their_shape_and_stray_descriptors_get_a_note(train, write, capsys):
    source = examples("own-task")[0].replace(
        "return position, position", "return position, EYE * position"
    )
    source = source.replace("done, position  #", "done, 99 * position  #")
    write("my_tasks", f"{source}\nEYE = np.eye(2)")
    train("task=my_tasks:glider", "emitter=ME", *FEW, "generations=0", "out=run")
    assert capsys.readouterr().err.count("outside its bounds") == 1
    assert refqd_mpi.load("run").policy()(np.eye(2)).shape == (2,)


@pytest.mark.slow
def test_doctor_and_a_run_see_that_each_rank_has_another_task(write, tmp_path):
    source = examples("own-task")[0].replace("-np.abs(", "SHIFT - np.abs(")
    write("my_tasks", f"{source}\nSHIFT = 100 * np.random.rand()")
    result = run_job("doctor", "task=my_tasks:smooth", ranks=2, cwd=tmp_path, status=1, forked=True)
    assert "they found other scores" in result.stdout
    result = run_job("task=my_tasks:smooth", ranks=2, cwd=tmp_path, status=2, forked=True)
    assert "computes something else on rank 1 than on rank 0" in result.stderr


@pytest.mark.slow
@pytest.mark.hasty
@pytest.mark.usefixtures("one_core")
def test_gradients_train_on_a_gymnasium_task(train, write):
    task = "GymTask(env='Pendulum-v1', descriptor=lambda o, a: a.mean(), episode_len=9"
    write("swing", f"import refqd_mpi; task = refqd_mpi.{task}, descriptor_bounds=[(-2, 2)])")
    steps = ["emitter.num_critic_training_steps=2", "emitter.num_pg_training_steps=2"]
    train("task=swing:task", "emitter=Ref-PGA-ME", *FEW, *steps, "generations=2", "out=run")
    assert column("run", "live_steps").tolist() == [180] * 3
    assert np.abs(arrays("run/archive.npz")["descriptors"]).max() > 0.1


@pytest.mark.parametrize(
    ("name", "old", "new", "status", "expected"),
    [
        ("glider", "0.05 * action", "0.05 * jnp.i0(action)", 0, "my_tasks.py, line 24) is not"),
        ("glider", "0.05 * action", "np.random.rand() * action", 1, "each time that JAX traces"),
        ("glider", "1 - jnp.square(", "1 - jnp.log(", 1, "met a NaN"),
        ("glider", "done, position  #", "done, 99 * position  #", 1, "leaves its bounds"),
        ("smooth", "-np.abs(", "np.random.rand() - np.abs(", 0, "repeat their scores"),
        ("smooth", "-np.abs(", "np.random.default_rng().random() - np.abs(", 1, "other scores"),
        ("smooth", "-np.abs(", "-99 - np.abs(", 0, "lies below -qd_offset"),
        ("smooth", "x[:2]", "x[:3]", 1, "the descriptor has 3 values, not 2"),
        ("smooth", "x[:2]", "x[99]", 1, "my_tasks.py, line 9: IndexError"),
        ("smooth", "x[:2]", "[x[0], 0]", 0, "dimension 1 did not vary"),
    ],
)
def test_doctor_finds_a_tasks_faults(command, capsys, write, name, old, new, status, expected):
    write("my_tasks", examples("own-task")[0].replace(old, new))
    found = findings(command, capsys, f"task=my_tasks:{name}", "emitter=ME")
    assert found[0] == status and expected in found[1], found[1]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("rng.normal", "np.random.default_rng().normal", "gave other children"),
        ("0.02, size)", "0.02, (1, size))", "mutate should give shape (100,)"),
        ("one, other)", "one, other)[0]", "select should give integers of shape (100, 2)"),
    ],
)
def test_doctor_finds_an_emitters_faults(command, capsys, write, old, new, expected):
    write("my_emitters", examples("own-emitter")[0].replace(old, new))
    status, text = findings(command, capsys, "task=arm", "emitter=my_emitters:greedy")
    assert status == 1 and expected in text, text


@pytest.mark.parametrize(
    ("line", "old", "new", "message"),
    [
        ("task=nowhere:task", "", "", "there is no module nowhere"),
        ("task=my_tasks.py:glider", "", "", "leave out .py"),
        ("task=my_tasks:glidr", "", "", "Did you mean my_tasks:glider?"),
        ("task=my_tasks:step", "", "", "should be a refqd_mpi.FunctionTask or"),
        ("task=my_tasks:glider", "import jax\n", "import jaxx\n", "line 1: ModuleNotFoundError"),
        ("task=my_tasks:glider", "def ridge(x):", "def ridge(x)", "line 8: SyntaxError"),
        ("task=my_tasks:glider", "(-1, 1)] * 2\n", "(1, -1)]\n", "finite (lowest, highest) pair"),
        ("task=my_tasks:glider", ", False", ", bool(action[0])", "line 25: TracerBoolConversion"),
        ("task=my_tasks:glider", "done, position  #", "done  #", "step should return state,"),
        ("task=my_tasks:glider", "position, position  #", "0, position  #", "int32[] after reset"),
        ("task=my_tasks:cart", "CartPole-v1", "CartPol-v1", "Did you mean CartPole-v1?"),
        ("task=my_tasks:cart emitter=DQN-ME", "", "", "use emitter=ME"),
        ("task=arm emitter=PGA-ME", "", "", "use emitter=ME"),
        ("task=arm framework=GA", "", "", "is a function"),
        ("task=arm framework.grid_shape=[4]", "", "", "has 1 sizes"),
        ("task=arm framework.grid_shape=[4,4] framework.n_centroids=5", "", "", "set that to 16"),
        ("task=arm framework.grid_shape=[1e9,1e9]", "", "", "framework.n_centroids"),
    ],
)
def test_bad_definitions_are_refused(train, write, tmp_path, line, old, new, message):
    write("my_tasks", examples("own-task")[0].replace(old, new))
    with pytest.raises(Refusal) as refusal:
        train(*line.split())
    assert message in str(refusal.value) and not (tmp_path / "logs").exists()


@pytest.mark.slow
def test_a_module_that_one_rank_lacks_ends_the_job(write, tmp_path):
    source = "import os; assert os.environ['PMI_RANK'] == '0'\n" + examples("own-task")[0]
    write("my_tasks", source)
    result = run_job("task=my_tasks:smooth", ranks=2, cwd=tmp_path, status=1, timeout=90)
    assert "rank 1" in result.stderr and "my_tasks.py, line 1" in result.stderr


@pytest.mark.parametrize("name", ["arm", "sphere", "rastrigin"])
def test_the_functions_are_qdaxs(world, name):
    module = importlib.import_module(
        f"qdax.tasks.{'arm' if name == 'arm' else 'standard_functions'}"
    )
    with refqd_mpi.Evaluator(name) as evaluate:
        genotypes = evaluate.random_genotypes(30)
        ours = evaluate(genotypes)
    for own, theirs in zip(ours, jax.vmap(getattr(module, name))(genotypes), strict=False):
        np.testing.assert_allclose(own, theirs, rtol=1e-5)


def test_a_grid_holds_each_elite_in_its_own_box_and_genotypes_keep_their_bounds(train):
    train(
        "task=sphere",
        "framework.grid_shape=[3,7]",
        "emitter.iso_sigma=1",
        "generations=3",
        "out=run",
    )
    archive = arrays("run/archive.npz")
    boxes = (archive["descriptors"] * [3, 7]).astype(int).clip(max=[2, 6])
    assert (boxes @ [7, 1]).tolist() == list(range(21))
    train("task=arm", "task.size=2", "emitter.iso_sigma=1", "generations=3", "out=arm")
    genotypes = arrays("arm/archive.npz")["genotypes"]
    assert (genotypes.min(), genotypes.max()) == (0, 1)


@pytest.mark.parametrize(
    ("words", "names"),
    [
        ("task=Ant-UNI emitter=ref_pga_me framework=me", ("ant_uni", "Ref-PGA-ME")),
        ("task=pong_v5 emitter=dqn-me", ("Pong-v5", "DQN-ME")),
        ("task=breakout_V5 emitter=me task.descriptor=[[1]]", ("Breakout-v5", "ME")),
        ("task=cartpole_v1 framework=ga", ("CartPole-v1", "GA")),
    ],
)
def test_names_take_any_case_and_either_dash(catalog, words, names):
    config, _ = configure(catalog, *words.split())
    assert (config.task.name, getattr(config, "emitter", config.framework).name) == names
