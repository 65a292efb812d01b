import itertools
import re
from pathlib import Path

import pytest

from refqd_mpi.common.errors import Refusal
from refqd_mpi.config.catalog import Catalog
from refqd_mpi.config.composition import compose, settable_fields, validate
from refqd_mpi.job.plan import default_folder
from refqd_mpi.run.settings import flatten
from tests.support.jobs import ROOT, configure

BAD_INPUT = {
    "task=walker_uni": "unknown task 'walker_uni'. Did you mean walker2d_uni?",
    "emitter=RefPGA": "Did you mean Ref-PGA-ME?",
    "emitter=../task/ant_uni": "unknown emitter",
    "framework=NSGA": "The frameworks are GA, GPI-LS, GPI-PD, ME",
    "generation=5": "unknown setting 'generation'. Did you mean generations?",
    "--seed=3": "Did you mean seed?",
    "taks=ant_uni": "Did you mean task?",
    "emitter.env_batch=5": "Did you mean emitter.env_batch_size?",
    "n_centroids=5": "Did you mean framework.n_centroids?",
    "emitter=ME emitter.discount=0.9": "unknown setting 'emitter.discount' for emitter=ME",
    "task.robot=ant": "unknown setting 'task.robot'",
    "task._target_=os.system": "unknown setting 'task._target_'",
    "seed=one": "seed should be a whole number; got 'one'",
    "seed=true": "seed should be a whole number",
    "seed=1.5": "seed should be a whole number",
    "seed=": "seed should be a whole number",
    "seed=1,2": "give one value",
    "seed=-1": "seed should be greater than or equal to 0; got -1",
    "seed=1 seed=2": "seed is given twice",
    "seed=${oc.env:HOME}": "seed should be a whole number",
    "overlap=2": "overlap should be true or false",
    "engine=fast": "engine should be 'auto', 'simd', 'xla', 'mujoco' or 'cuda'",
    "max_time=02:00": "max_time should be a duration such as",
    "emitter.discount=1.5": "emitter.discount should be less than or equal to 1",
    "emitter.iso_sigma=nan": "emitter.iso_sigma should be a finite number",
    "emitter.env_batch_size=0": "emitter.env_batch_size should be greater than or equal to 1",
    "emitter.proportion_mutation_ga=1": "use emitter=ME",
    "network.mlp_hidden_layer_sizes=64": "should be a list such as [64,64]",
    "network.mlp_hidden_layer_sizes=[64,0]": "should be greater than or equal to 1; got 0",
    "framework.n_centroids=60000": "framework.n_init_cvt_samples=50000 must be at least",
    "run=../up": "run should be the name of one folder",
    "ant_uni": "Did you mean task=ant_uni?",
    "trian": "Did you mean the command train",
    "seed = 1": "no spaces around =",
    f"out={'x' * 5000}": "longer than 4096 characters",
    f"out={'x' * 300}": "File name too long",
    "task=Pong-v5 emitter=PGA-ME": "needs continuous actions, and task=Pong-v5 has discrete ones",
    "task=Pong-v5": "its twin for those is emitter=Ref-DQN-ME",
    "emitter=DQN-ME-S": "its twin for those is emitter=PGA-ME-S",
    "network=Atari-Share": "does not suit task=walker2d_uni",
    "task=Pong": "Did you mean Pong-v5?",
    "task=Brekout-v5 emitter=ME": "Did you mean Breakout-v5?",
    "task=Anthill-v5 emitter=ME": "EnvPool has no such Atari game",
    "task=CartPole-v1 emitter=ME": "has no descriptor",
    "task=Breakout-v5 emitter=ME": "task.descriptor is needed",
    "task=Pong-v5 emitter=ME task.descriptor=[[6]]": "has the actions 0 to 5",
    "task=Pong-v5 emitter=ME task.descriptor=[1,2]": "task.descriptor should be a list",
    "task=Pong-v5 emitter=ME task.obs_shape=[0,84]": "task.obs_shape should be greater",
    "task=Pong-v5 emitter=ME task.obs_shape=[84,999]": "must fit in the screen",
    "task=Pong-v5 emitter=ME seed=2147483648": "more than EnvPool takes",
    "task=Pong-v5 emitter=ME network.conv_strides=[4]": "network.conv_strides has 1",
    "task.backend=v1": "task.backend should be 'spring', 'positional'",
    "emitter.repertoire_type=TPU": "emitter.repertoire_type should be 'CPU', 'GPU'",
    "emitter=DCRL-ME": "negative rewards would pay for missing it; use task=dcrl_walker2d_uni",
    "emitter=DCG-ME task=antmaze": "or task=dcrl_anttrap_omni",
    "emitter=DCRL-ME task=Pong-v5": "needs continuous actions",
    "emitter=DCRL-ME emitter.proportion_injection=0.6": "add up to more than 1",
    "emitter=DCRL-ME emitter.lengthscale=0": "emitter.lengthscale should be greater",
    "seed=[]": "a list of seeds takes from 1",
    "seed=[1,2,1]": "each of them once",
    "seed=[1,x]": "seed should be a whole number; got 'x'",
    "typ=time generations=5": "leave out generations",
    "checkpoint_generations=5 checkpoint_saving_interval=5": "but not both",
    "network=QDaxBrax-Normal": "needs a network with a shared trunk",
    "emitter.replay_buffer_size=2e9 task=humanoid_uni": "lower emitter.replay_buffer_size",
    "emitter.env_batch_size=1e9": "emitter.env_batch_size",
    "task.episode_len=2e9": "task.episode_len",
    "emitter.batch_size=1e9": "emitter.batch_size",
    "emitter.num_pg_training_steps=1e9": "emitter.num_pg_training_steps",
    "emitter=ME network.mlp_hidden_layer_sizes=[1e5,1e5]": "the network's layer sizes",
    "emitter.repertoire_kwargs.depth=1e9": "emitter.repertoire_kwargs.depth",
    "chunk_size=2e9": "lower chunk_size",
    "resume=must": "has no checkpoint",
}


@pytest.mark.parametrize("line", BAD_INPUT, ids=lambda line: line[:40])
def test_bad_input_is_refused_before_anything_is_compiled_or_written(
    train, tmp_path, monkeypatch, line
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REFQD_MPI_CACHE", str(tmp_path / "cache"))
    with pytest.raises(Refusal) as refusal:
        train(*line.split())
    assert BAD_INPUT[line] in str(refusal.value)
    assert "\n" not in str(refusal.value)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("task.total_steps=1.5e8", 150_000_000),
        ("task.total_steps=1_000_000", 1_000_000),
        ("seed=007", 7),
        ("+overlap=True", True),
        ("overlap=FALSE", False),
        ("emitter.discount=1", 1.0),
        ("generations=None", None),
        ("max_time=90", 90),
        ("max_time=15m", 900),
        ("max_time=02:00:00", 7200),
        ("max_time=1-00:00:30", 86_430),
        ("network.mlp_hidden_layer_sizes=[64, 32]", (64, 32)),
        ("out=my runs/é=1,${seed} [a]", "my runs/é=1,${seed} [a]"),
        ("out='quoted for Hydra'", "quoted for Hydra"),
        ("run=1e3", "1e3"),
        *((f"wandb={word}", False) for word in ("False", "false", "FALSE")),
    ],
)
def test_values_as_people_type_them(word, value):
    settings = flatten(validate(compose([word], Catalog())).model_dump())
    assert settings[word.lstrip("+").partition("=")[0]] == value


def test_the_default_folder_is_refqds():
    assert default_folder(configure(Catalog(), "emitter=PGA-ME", "seed=3")[0]) == Path(
        "logs/walker2d_uni/ME/PGA-ME/QDaxBrax-Normal/wang-refqd-icml24/normal/3"
    )


def test_the_defaults_are_the_papers():
    settings = flatten(configure(Catalog())[0].model_dump())
    paper = {
        "task.name": "walker2d_uni",
        "task.episode_len": 250,
        "framework.n_centroids": 1000,
        "framework.n_init_cvt_samples": 50_000,
        "network.representation_mlp_hidden_layer_sizes": (256, 256),
        "emitter.name": "Ref-PGA-ME",
        "emitter.critic_net.mlp_hidden_layer_sizes": (256, 256),
        "emitter.repertoire_kwargs.depth": 4,
        "emitter.refresh_depth": 1,
        "emitter.representation_lr_decay_rate": 0.98,
        "emitter.num_decision_updating_representation": 50,
        "emitter.num_critic_training_steps": 300,
        "emitter.num_pg_training_steps": 100,
        "emitter.decision_learning_rate": 1e-3,
        "emitter.batch_size": 32,
        "emitter.replay_buffer_size": 1_000_000,
    }
    assert {key: settings[key] for key in paper} == paper


@pytest.mark.parametrize(("page", "framework"), [("settings", ""), ("ga", "GA"), ("gpi", "GPI-PD")])
def test_the_manual_lists_every_setting_and_no_other(page, framework):
    def fields(*words):
        return set(settable_fields(compose(words, Catalog())))

    if framework:
        offered = {key for key in fields(f"framework={framework}") if key.startswith("framework.")}
    else:
        pairs = [
            *itertools.product(["ant_uni"], Catalog().choices("emitter")),
            *itertools.product(["Pong-v5"], ["DQN-ME", "Ref-DQN-ME"]),
            *itertools.product(["arm", "arm_proj", "mj_ant_uni", "robot.xml"], ["ME"]),
        ]
        offered = {"framework", "task", "emitter", "network", "config"}.union(
            *(fields(f"task={task}", f"emitter={emitter}") for task, emitter in pairs),
            *(fields(f"network={network}") for network in Catalog().choices("network")),
        )
    text = (ROOT / f"docs/{page}.md").read_text().partition("## Results")[0]
    first_cells = re.findall(r"^\| (`.*?) \|", text, re.MULTILINE)
    assert {name for cell in first_cells for name in re.findall(r"`(.*?)`", cell)} == offered
