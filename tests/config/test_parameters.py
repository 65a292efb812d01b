"""The parameters of users' definitions and of Gymnasium's environments."""

import enum
import itertools
import math
import re
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import yaml
from gymnasium.envs.toy_text import frozen_lake

import refqd_mpi
from refqd_mpi.common.errors import Refusal
from refqd_mpi.config.composition import compose, validate
from refqd_mpi.job.plan import default_folder
from refqd_mpi.run.folder import write_config
from refqd_mpi.tasks import gym
from tests.support.jobs import arrays, assert_same_run, run_job

FEW = ["framework.grid_shape=[4]", "emitter.env_batch_size=8", "generations=2"]
MINE = """
import numpy as np, refqd_mpi

def bowl(centre=0.5, size=2):
    return refqd_mpi.FunctionTask(
        function=lambda x: (-np.sum((x - centre) ** 2), x[:1]),
        size=size,
        descriptor_bounds=[(0, 1)],
        qd_offset=9,
    )

def nudge(sigma=0.1, samples=1):
    return refqd_mpi.Emitter(mutate=lambda parents, rng: parents[0] + sigma)

plain = bowl()
"""
TYPED = """
from __future__ import annotations
import enum, math, pathlib, typing
from collections.abc import Sequence
import numpy as np, pydantic, refqd_mpi

class Gait(enum.Enum):
    WALK = "walk"
    TROT = "trot"

def task(
    wind: float = 0,
    legs=4,
    flag=False,
    label="a",
    layers=(8, 8),
    widths: Sequence[int] = (1,),
    limit=math.inf,
    anything=None,
    options={"a": 1, "b": 2},
    gait=Gait.WALK,
    file=pathlib.Path("a.xml"),
    mode: typing.Literal["fast", "slow"] = "fast",
    share: typing.Annotated[float, pydantic.Field(le=1)] = 0.5,
    either: int | list[int] = 1,
    unknown: NotImported = 1.5,
    squash=np.tanh,
):
    task.got = dict(locals())
    del task.got["squash"]
    options["touched"] = True
    return refqd_mpi.FunctionTask(function=len, size=2, descriptor_bounds=[(0, 1)])
"""


@pytest.fixture(autouse=True)
def modules(write):
    write("mine", MINE)
    write("typed", TYPED)


@pytest.fixture
def configured(catalog):
    return lambda *words: validate(compose(words, catalog))


def received(name):
    value = sys.modules["typed"].task.got[name]
    return value.value if isinstance(value, enum.Enum) else value


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("wind=2", 2.0),
        ("kwargs.wind=1e-7", 1e-7),
        ("legs=1e3", 1000),
        ("flag=TRUE", True),
        ("label=007", "007"),
        ("label=1e6", "1e6"),
        ("label=a, b: ${c}/é", "a, b: ${c}/é"),
        ("layers=[4,2,1]", (4, 2, 1)),
        ("layers=[]", ()),
        ("widths=[3]", (3,)),
        ("limit=-inf", -math.inf),
        ("anything=1", 1),
        ("anything='1'", "1"),
        ("anything=[[[1.0]],{a.b:null,c:{}},no]", [[[1.0]], {"a.b": None, "c": {}}, "no"]),
        ("options={b:5}", {"b": 5, "touched": True}),
        ("options.b=5", {"a": 1, "b": 5, "touched": True}),
        ("gait=trot", "trot"),
        ("file=b/c.xml", Path("b/c.xml")),
        ("unknown=2", 2.0),
    ],
)
def test_a_value_keeps_its_type_also_through_cfg_yaml(word, expected, configured, write, tmp_path):
    name = re.match(r"(kwargs\.)?(\w+)", word)[2]
    config = configured("task=typed:task", f"task.{word}")
    assert repr(received(name)) == repr(expected)
    assert len(default_folder(config).parts) == 8

    write_config(tmp_path / "saved.yaml", config.model_dump(mode="json"))
    write("typed", TYPED.replace("= 0,", "= 3,").replace("math.inf", "5.0").replace("=4", "=6"))
    assert configured("config=saved.yaml").task.kwargs == config.task.kwargs
    assert repr(received(name)) == repr(expected)


def test_a_file_gives_parameters_in_either_spelling_and_the_command_overrides_it(configured):
    Path("my.yaml").write_text(
        "task:\n  name: typed:task\n  wind: 1e-3\n  label: 007\n  layers: [1, 2]\n  legs: 2\n"
        "  kwargs:\n    anything: [{a: '1', b: 1e3}, no, .inf, ~]\n    flag: true\n"
    )
    configured("config=my.yaml", "task.kwargs.legs=3", "task.flag=false")
    values = [received(name) for name in ("wind", "label", "layers", "legs", "flag", "anything")]
    nested = [{"a": "1", "b": 1e3}, "no", math.inf, None]
    assert repr(values) == repr([1e-3, "007", (1, 2), 3, False, nested])

    Path("my.yaml").write_text("task:\n  name: typed:task\n  kwargs:\n    anything: &a [*a]\n")
    with pytest.raises(Refusal, match=r"my.yaml, line 4: this value is too large, or holds itself"):
        configured("config=my.yaml")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("task.wind=strong", 'task.wind should be a number; got "strong"'),
        ("task.wind=true", "task.wind should be a number; got true"),
        ("task.wind=nan", "NaN equals nothing"),
        ("task.wind=1,2", "use the command sweep"),
        ("task.legs=0.5", "should be a whole number; got 0.5. For fractions, declare it as a"),
        ("task.flag=1", "task.flag should be true or false"),
        ("task.layers=[1,x]", "task.layers[1] should be a whole number"),
        ("task.layers=3", "task.layers should be a list"),
        ("task.anything=(1,2)", "cannot be read. Write a list as [1,2]"),
        ("task.anything={1:2}", "a dict's keys should be text"),
        ("task.mode=quick", "task.mode should be 'fast' or 'slow'"),
        ("task.share=2", "task.share should be less than or equal to 1"),
        ("task.either=x", "task.either should be of the type int | list[int]"),
        ("task.legs.left=1", "legs is 4, and has no keys"),
        ("task.squash=relu", "a run cannot record its default: it is of type ufunc"),
        ("task.wind=1 task.kwargs.wind=1", "task.wind is given twice"),
        ("task.wnid=1", "Did you mean task.wind? Its parameters are wind, legs, flag,"),
        ("task.kwargs.wnid=1", "Did you mean task.kwargs.wind? Its parameters are wind, legs,"),
        ("emitter.wind=1", "Did you mean task.wind?"),
        ("task=mine:plain task.kwargs.size=3", "It has no parameters"),
        ("task=mine:bowl task.size=0", "mine.py, line 5: ValueError: size should be a whole"),
        ("task=mine:bwol", "Did you mean mine:bowl?"),
        ("task=mine:nudge", "should return a refqd_mpi.FunctionTask or"),
        ("task=os.path:join", "needs a default for each argument, and has none for a"),
        ("emitter=mine:nudge emitter.samples=2", "both a parameter of mine:nudge and a setting"),
        ("task=FrozenLake-v1 task.kwargs.slippery=1", "Did you mean task.kwargs.is_slippery?"),
        ("task=FrozenLake-v1 task.is_slippery=false", "Did you mean task.kwargs.is_slippery?"),
        ("task=FrozenLake-v1 task.kwargs.is_slippery=flase", "should be true or false"),
        ("task=FrozenLake-v1 task.kwargs.map_name=9x9", "KeyError: '9x9'"),
        ("task=FrozenLake-v1 task.kwargs.max_episode_steps=5", "give task.episode_len"),
        ("task=arm task.kwargs.size=3", "Did you mean task.size?"),
    ],
)
def test_a_bad_parameter_is_refused_with_its_cause(words, message, configured):
    task = [] if words.startswith("task=") else ["task=typed:task"]
    with pytest.raises(Refusal, match=re.escape(message)):
        configured(*task, *words.split())


def test_a_parameter_with_a_settings_name_stays_apart_from_it(configured, tmp_path):
    config = configured("task=mine:bowl", "emitter=mine:nudge", "emitter.kwargs.samples=3")
    write_config(tmp_path / "saved.yaml", config.model_dump(mode="json"))
    for emitter in (config.emitter, configured("config=saved.yaml").emitter):
        assert (emitter.samples, emitter.kwargs["samples"]) == (1, 3)


@pytest.mark.parametrize(
    "statement",
    ["global WIND; WIND = wind", "TABLE['a'][0] = wind", "Box.wind = wind", "A[0] = wind"],
)
def test_a_function_that_keeps_its_values_in_globals_gets_only_one_set(
    statement, configured, write
):
    write(
        "leaky",
        "import mine, numpy\nWIND, TABLE, A, SEEN = 0, {'a': [0]}, numpy.zeros(2), {}\n"
        f"class Box: wind = 0\ndef task(wind=1.0):\n    {statement}\n    return mine.plain\n"
        "def caching(wind=1.0):\n    return SEEN.setdefault(wind, mine.plain)\n",
    )
    for wind in (2, 3):
        configured("task=leaky:caching", f"task.wind={wind}")
    configured("task=leaky:task", "task.wind=2")
    with pytest.raises(Refusal, match=r"leaky:task overwrites leaky\.(WIND|TABLE|Box\.wind|A)"):
        configured("task=leaky:task", "task.wind=3")


def test_an_environment_gets_its_kwargs_and_other_values_make_another_task(configured, monkeypatch):
    def lake(*words):
        return configured("framework=GA", "task=FrozenLake-v1", *words).task

    task = lake("task.kwargs.is_slippery=False", "task.kwargs.desc=[SF,HG]")
    theirs = gymnasium.make("FrozenLake-v1", is_slippery=False, desc=["SF", "HG"])
    assert gym.make(task.source).unwrapped.P == theirs.unwrapped.P
    assert (task.spec.observation_size, lake().spec.observation_size) == (4, 16)
    assert task.folder_name == "FrozenLake-v1,desc=[SF,HG],is_slippery=false"
    assert "kwargs" not in lake().model_dump()
    # Two of its own random maps may give the same short episode. These start in different places.
    maps = itertools.cycle(["F" * n + "S" + "F" * (62 - n) + "G"] for n in range(63))
    monkeypatch.setattr(frozen_lake, "generate_random_map", maps.__next__)
    assert any("seed" in note for note in lake("task.kwargs.map_name=None").notes())


def test_other_values_never_share_a_kernel(configured, write):
    write(
        "drift",
        "import jax.numpy as jnp, refqd_mpi\n"
        "def task(wind=0.0, steps=5):\n"
        "    return refqd_mpi.JaxTask(\n"
        "        reset=lambda key: (jnp.zeros(1), jnp.zeros(1)),\n"
        "        step=lambda x, a: (x + a + wind, x, x[0], False, x),\n"
        "        action_size=1, descriptor_bounds=[(-1, 1)], episode_len=steps)\n",
    )
    calm, windy = (configured("task=drift:task", f"task.wind={w}").task for w in (0, 1e-3))
    assert calm.identity() != windy.identity()
    assert configured("task=drift:task", "task.steps=7").task.episode_len == 7


def test_runs_record_their_parameters_for_every_reader(train, command, capsys):
    for centre, sigma in [(0.25, 0.1), (0.25, 0.2), (1, 0.1)]:
        words = [f"task.centre={centre}", f"emitter.sigma={sigma}"]
        train("task=mine:bowl", "emitter=mine:nudge", *words, *FEW)
    (folder,) = Path("logs/mine:bowl,centre=0.25/ME/mine:nudge,sigma=0.2").glob("*/*/*/1")
    stored = yaml.safe_load((folder / "cfg.yaml").read_text())
    assert stored["task"]["kwargs"] == {"centre": 0.25, "size": 2}

    command("reeval", "logs", "episodes=1")
    (study,) = map(arrays, Path("logs").glob("study-*.npz"))
    filled = np.isfinite(study["stored_fitnesses"])
    np.testing.assert_allclose(study["fitnesses"][:, 0][filled], study["stored_fitnesses"][filled])

    del sys.modules["mine"]
    capsys.readouterr()
    command("report", "logs")
    report = capsys.readouterr().out
    assert "mine:bowl (centre=1.0)" in report
    assert "mine:nudge (sigma=0.2)" in report
    run = refqd_mpi.load(folder)
    assert run.config["emitter.kwargs.sigma"] == 0.2
    assert "mine" not in sys.modules
    filled = np.isfinite(run.archive["fitnesses"])
    expected = -((run.archive["genotypes"][filled] - 0.25) ** 2).sum(axis=1)
    np.testing.assert_allclose(run.archive["fitnesses"][filled], expected, rtol=1e-6)


def test_a_changed_default_is_refused_and_a_new_parameter_can_be_forced(train, write):
    words = ["task=mine:bowl", "task.size=3", *FEW[:2]]
    train(*words, "generations=1")
    (config,) = Path("logs").rglob("cfg.yaml")
    write("mine", MINE.replace("centre=0.5", "centre=0.75"))
    for resume in ("auto", "force-allow"):
        with pytest.raises(Refusal, match=r"task.kwargs.centre was 0.5 and is now 0.75.*config="):
            train(*words, "generations=2", f"resume={resume}")
    train(f"config={config}", "generations=2", "resume=force-allow")
    write("mine", MINE.replace("size=2", "size=2, tilt=0"))
    train(*words, "generations=3", "resume=force-allow")
    write("mine", MINE)
    train(*words, "generations=3", "out=unbroken")
    for name in ("genotypes", "fitnesses"):
        resumed, unbroken = (arrays(f / "archive.npz") for f in (config.parent, Path("unbroken")))
        np.testing.assert_array_equal(resumed[name], unbroken[name])


@pytest.mark.slow
def test_every_rank_has_the_values_of_rank_0(train, write, tmp_path):
    write("mine", "import os\n" + MINE.replace("0.1", "0.1 + int(os.getenv('PMI_RANK', 0))"))
    words = ["task=mine:bowl", "task.centre=0.1", "emitter=mine:nudge", *FEW]
    train(*words, "out=one")
    run_job(*words, "out=three", ranks=3, cwd=tmp_path, forked=True)
    assert_same_run(tmp_path / "one", tmp_path / "three")
