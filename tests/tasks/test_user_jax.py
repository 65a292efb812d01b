"""Users' JAX and Brax environments are scored rightly, or refused."""

import jax
import numpy as np
import pytest

import refqd_mpi
from refqd_mpi.common.errors import Refusal
from tests.support.jobs import column

FEW = ["emitter=ME", "network.mlp_hidden_layer_sizes=[2]", "emitter.env_batch_size=2"]
FEW += ["framework.grid_shape=[4]", "generations=0", "out=run"]
HEADER = "import jax, jax.numpy as jnp, numpy as np, refqd_mpi\n"
FAR_OUT = """
task = refqd_mpi.JaxTask(
    reset=lambda key: (START, jnp.ones(1)),
    step=lambda x, action: (x + 1, jnp.ones(1), (x + 1) - x, False, action),
    action_size=1, episode_len=10, descriptor_bounds=[(-1, 1)],
)
"""
# It counts up to 3, where it is done.
COUNTER = """
from types import SimpleNamespace
from brax.envs.base import Env, State
from brax.envs.wrappers import training

class Counter(Env):
    observation_size, action_size, backend = 1, 1, "none"
    def reset(self, key):
        return State(jnp.zeros(1), jnp.zeros(1), jnp.zeros(()), jnp.zeros(()))
    def step(self, state, action):
        count = state.pipeline_state + 1
        done = 1.0 * (count[0] == 3)
        return state.replace(pipeline_state=count, obs=count, reward=jnp.ones(()), done=done)

class Named(Counter):
    def reset(self, key):
        return super().reset(key).replace(obs={"state": jnp.zeros(1)})

class Holder:
    action_size = 1
    def __init__(self, inner):
        self._inner = inner
    def reset(self, key):
        return self._inner.reset(key)
    def step(self, state, action):
        return self._inner.step(state, action)

def hiding(inner):
    return SimpleNamespace(action_size=1, reset=inner.reset, step=inner.step)

def task_of(env, **more):
    describe = lambda state: state.pipeline_state
    return refqd_mpi.BraxTask(env=env, descriptor=describe, descriptor_bounds=[(0, 4)], **more)

def created(limit):
    return lambda: training.AutoResetWrapper(training.EpisodeWrapper(Counter(), limit, 1))

resets = task_of(created(1000))
inside = task_of(lambda: training.EpisodeWrapper(created(250)(), 250, 1))
held = task_of(lambda: Holder(created(250)()))
hidden = task_of(lambda: hiding(created(250)()))
cut_short = task_of(created(2), episode_len=3)
batch = task_of(lambda: training.VmapWrapper(Counter(), 4))
named = task_of(Named)
"""


@pytest.fixture(autouse=True)
def float32_afterwards():
    yield
    jax.config.update("jax_enable_x64", False)


def scores(name):
    settings = ["network.mlp_hidden_layer_sizes=[2]"] * (not name.endswith("function"))
    with refqd_mpi.Evaluator(name, settings=settings) as evaluate:
        return evaluate(evaluate.random_genotypes(2))


@pytest.mark.parametrize(
    "switch",
    ["jax.config.update('jax_enable_x64', True)", "import os; os.environ['JAX_ENABLE_X64'] = '1'"],
)
def test_an_environment_in_float64_is_refused(train, command, write, monkeypatch, capsys, switch):
    monkeypatch.setenv("JAX_ENABLE_X64", "0")
    source = FAR_OUT.replace("x + 1", "x + 1 + 0 * action[0]")  # A weak type would give way.
    write("far", f"{HEADER}{switch}\n{source.replace('START', 'jnp.asarray(1.5e11)')}")
    with pytest.raises(Refusal, match="turns on JAX's float64"):
        train("task=far:task", *FEW)
    assert command("doctor", "task=far:task") == 1 and "float64" in capsys.readouterr().out


def test_one_in_float32_is_played_although_float64_is_on(world, write, caplog):
    switch = "jax.config.update('jax_enable_x64', True)"
    write("near", f"{HEADER}{switch}\nSTART = np.float32(5)\n{FAR_OUT}")
    assert scores("near:task").fitness.tolist() == [10, 10]
    assert "is played in float32" in caplog.text and jax.config.jax_enable_x64


@pytest.mark.parametrize("jit", [False, True])
def test_a_function_keeps_the_float64_that_it_turned_on(train, write, jit):
    write(
        "far",
        f"{HEADER}jax.config.update('jax_enable_x64', True)\n"
        "def moved(x):\n"
        "    start = 1.5e11 + jnp.round(jnp.asarray(x[0], float))\n"
        "    return jnp.sqrt(start + 1) ** 2 - start, x[:1]\n"
        "function = refqd_mpi.FunctionTask(\n"
        f"    function=moved, size=2, descriptor_bounds=[(0, 1)], jit={jit})\n",
    )
    train("task=far:function", *(word for word in FEW if "network" not in word))
    np.testing.assert_allclose(column("run", "mean_fitness"), 1, atol=1e-3)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    "body",
    [
        "def gain(): return np.random.rand()",
        "gain = jax.jit(lambda: np.random.default_rng().random())",
        "calls = []\ndef gain(): return calls.append(1) or len(calls)",
    ],
)
def test_a_step_that_compiling_would_freeze_is_refused(train, write, body):
    write("frozen", f"{HEADER}{body}\nSTART = 0.0\n{FAR_OUT.replace('(x + 1) - x', 'gain()')}")
    with pytest.raises(Refusal, match="becomes a constant once it is compiled"):
        train("task=frozen:task", *FEW)


def test_a_new_evaluator_sees_a_definition_that_has_changed(world, write):
    write("notebook", f"{HEADER}START, GAIN = 0.0, 1\n{FAR_OUT.replace('(x + 1) - x', 'GAIN')}")
    assert scores("notebook:task").fitness.tolist() == [10, 10]
    __import__("notebook").GAIN = 2
    assert scores("notebook:task").fitness.tolist() == [20, 20]


@pytest.mark.parametrize("name", ["resets", "inside", "held"])
def test_the_descriptor_is_of_the_last_state_although_brax_would_reset(world, write, name, caplog):
    write("counter", HEADER + COUNTER)
    found = scores(f"counter:{name}")
    assert found.descriptors.tolist() == [[3], [3]] and found.steps.tolist() == [3, 3]
    assert ("EpisodeWrapper allows 1,000" in caplog.text) == (name == "resets")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cut_short", "should play 3 steps, but its EpisodeWrapper ends after 2"),
        ("hidden", "AutoResetWrapper that cannot be taken off"),
        ("batch", "VmapWrapper makes a batch"),
        ("named", r"obs\['state'\] is float32\[1\] after reset and missing after step"),
    ],
)
def test_what_does_not_fit_is_refused(train, write, name, message):
    write("counter", HEADER + COUNTER)
    with pytest.raises(Refusal, match=message):
        train(f"task=counter:{name}", *FEW)
