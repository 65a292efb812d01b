"""JAX, Brax and MuJoCo tasks whose observations are dictionaries or tuples."""

import dataclasses
from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import refqd_mpi
from refqd_mpi.common.errors import Refusal
from refqd_mpi.tasks.jax_observations import is_one_array, joined
from tests.support.jobs import ROOT, configure
from tests.support.pogo import pogo

OWN = "tests.tasks.test_jax_observations"
FEW = ["emitter=ME", "network.mlp_hidden_layer_sizes=[3]", "emitter.env_batch_size=4"]
FEW += ["framework.grid_shape=[4]", "generations=0"]
pytestmark = [pytest.mark.usefixtures("world", "one_core"), pytest.mark.hasty]


def observe(x):
    return {"where": x, "more": (x[0] > 0.2, {"z": 3 * x[:1], "a": jnp.eye(2) * x[1]})}


def step(x, action):
    x = x + 0.3 * action
    return x, dict(reversed(observe(x).items())), x.sum(), False, x[:1]


def glider(first):
    return refqd_mpi.JaxTask(
        reset=lambda _: (jnp.array([0.1, -0.4]), first(jnp.array([0.1, -0.4]))),
        step=step,
        action_size=2,
        episode_len=5,
        descriptor_bounds=[(-2, 2)],
    )


def fast(**options):
    def make():
        from brax.envs.fast import Fast

        return Fast(asymmetric_obs=True, obs_mode="dict_state")

    describe = {"descriptor": lambda state: state.reward, "descriptor_bounds": [(0, 1)]}
    return refqd_mpi.BraxTask(env=make, **describe, **options)


nested = glider(observe)
renamed = glider(lambda x: {"place": x, "more": observe(x)["more"]})
worded = glider(lambda x: {"where": x, "more": "text"})
everything, chosen = fast(), fast(observation_keys=["state"])
mistaken = fast(observation_keys=["status"])
hopper = dataclasses.replace(
    pogo,
    model=ROOT / "tests/support/pogo.xml",
    observation=lambda data: {"speeds": data.qvel[:3], "height": data.qpos[1]},
)


@pytest.mark.parametrize(
    "tree",
    [observe(np.array([0.5, 2.0])), OrderedDict(b=1, a=[2, 3]), (np.ones(2), 5), {10: 1, 9: 2}],
)
def test_arrays_are_joined_in_jaxs_order(tree):
    assert not is_one_array(tree)
    np.testing.assert_array_equal(joined(tree)[0], ravel_pytree(tree)[0])


def test_like_arrays_stay_one_array():
    assert all(map(is_one_array, [1.0, [1, np.float32(2)], (np.ones(2), jnp.ones(2))]))


def test_an_elite_earns_its_fitness_on_the_tasks_own_observations(train, tmp_path):
    assert train(f"task={OWN}:nested", *FEW, f"out={tmp_path}") == 0
    run, total = refqd_mpi.load(tmp_path), 0
    policy, (state, observation) = run.policy(), nested.reset(None)
    for _ in range(5):
        state, observation, reward, *_ = jax.jit(step)(state, policy(observation))
        total += reward
    np.testing.assert_allclose(total, run.archive["fitnesses"].max(), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "space", "is_noted"),
    [
        ("everything", "Dict(privileged_state: Box[4], state: Box[2])", True),
        ("chosen", "Dict(state: Box[2])", False),
        ("hopper", "Dict(height: Box[], speeds: Box[3])", False),
    ],
)
def test_robots_may_observe_dictionaries(catalog, name, space, is_noted):
    task = configure(catalog, "framework=GA", f"task={OWN}:{name}")[0].task
    assert str(task.spec.observation_space) == space
    assert task.spec.observation_shape == (task.spec.observation_space.size,)
    assert any("privileged_state too" in note for note in task.notes()) == is_noted


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("renamed", r"place: Box\[2\]\) after reset and .*where: Box\[2\]\) after step"),
        ("worded", r"has a str at \['more'\]"),
        ("mistaken", r"is \['status'\], and the observation has the keys \['state', 'priv"),
    ],
)
def test_what_does_not_fit_is_refused(catalog, name, message):
    with pytest.raises(Refusal, match=message):
        configure(catalog, f"task={OWN}:{name}", *FEW)
