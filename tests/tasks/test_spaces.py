"""Observations and actions that are more than one array, against Gymnasium's own functions."""

import copy
import itertools

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from PIL import Image

import refqd_mpi
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.spaces import Space
from refqd_mpi.policies.recurrent import Recurrent, RecurrentAgent
from refqd_mpi.tasks.gym_spaces import Spaces
from refqd_mpi.tasks.loaded import forget_definitions
from tests.support import composite_envs
from tests.support.composite_envs import CHOICES, MIXED, SEEN, SMOOTH, Echo, echo
from tests.support.jobs import arrays, configure

OWN = "tests.support.composite_envs"
SMALL = ["network.mlp_hidden_layer_sizes=[3]"]
FEW = [*SMALL, "framework.grid_shape=[16]", "emitter.env_batch_size=6", "chunk_size=6"]
pytestmark = [pytest.mark.usefixtures("world", "one_core"), pytest.mark.hasty]


def batch_of(space, values):
    return concatenate(space, values, create_empty_array(space, len(values)))


def samples(space, count=20):
    space = copy.deepcopy(space)
    space.seed(1)
    return [space.sample() for _ in range(count)]


def stored(space, role):
    """Return the space as a result's reader gets it."""
    own = Spaces.of(Echo(space, MIXED) if role == "observation" else Echo(SEEN, space), "own")
    return Space.stored({"space": getattr(own, f"composite_{role}").to_array()}, "space")


def play(policy, env):
    """Return the rewards of an episode that is played as a user would."""
    observation, rewards = env.reset()[0], []
    for _ in range(4):
        observation, reward, *_ = env.step(policy(observation))
        rewards.append(reward)
    return np.array(rewards)


@pytest.fixture
def define(monkeypatch):
    def define(task):
        monkeypatch.setattr(composite_envs, "own", task, raising=False)
        forget_definitions()
        return f"{OWN}:own"

    return define


@pytest.mark.parametrize(
    "space", [SEEN, *CHOICES, spaces.Dict({2: spaces.Discrete(2), 1: spaces.MultiBinary([2, 2])})]
)
def test_observations_are_flattened_as_gymnasium_does_it_and_come_back(space):
    ours, values = stored(space, "observation"), samples(space)
    expected, batch = [spaces.flatten(space, x) for x in values], batch_of(space, values)
    np.testing.assert_array_equal(np.vstack(list(map(ours.flatten, values))), expected)
    assert (ours.batch_size(values[0]), ours.batch_size(batch)) == (None, len(values))
    np.testing.assert_array_equal(ours.flatten(batch, len(values)), expected)
    assert data_equivalence(ours.observations(np.array(expected, float)), batch, exact=True)


@pytest.mark.parametrize("space", [MIXED, SMOOTH, CHOICES, *CHOICES])
def test_outputs_in_gymnasiums_flat_layout_give_that_action(space):
    ours, values, box = stored(space, "action"), samples(space), spaces.flatten_space(space)
    flat = np.array([spaces.flatten(space, x) for x in values], float)
    outputs = 2 * (flat - box.low) / (box.high - box.low) - 1
    assert data_equivalence(ours.actions(outputs), batch_of(space, values))
    for action, expected in zip(ours.each_action(outputs), flat, strict=True):
        assert space.contains(action)
        np.testing.assert_allclose(spaces.flatten(space, action), expected, atol=1e-6)


def test_the_combinations_are_every_action_in_order():
    ours = stored(CHOICES, "action")
    found = [tuple(np.concatenate(action)) for action in ours.each_action(ours.combinations)]
    assert found == list(itertools.product((1, 2), (-1, 0, 1), (0, 1)))
    assert (ours.n_combinations, stored(MIXED, "action").n_combinations) == (12, 0)


def test_the_ga_samples_each_choice_independently():
    space, n = stored(spaces.Tuple([*CHOICES, spaces.Box(-1, 1, (1,))]), "action"), 20_000
    network, bias = Recurrent(1, 1, 7), np.array([0.5, -0.5, 1, 0, -1, 0.7, 0.3])
    params = network.unflatten(network.init(None))
    params["output"]["bias"][:] = bias
    agent = RecurrentAgent(network, 7, False, action_space=space)
    noise = np.random.default_rng(0).random(n, np.float32)
    move = jax.jit(agent.act)(params, np.zeros((n, agent.memory_size)), np.zeros((n, 1)), noise)
    dials, bit, push = space.actions(np.asarray(move.actions))
    counts = np.zeros((2, 3, 2))
    np.add.at(counts, (dials[:, 0] - 1, dials[:, 1] + 1, bit[:, 0]), 1)
    odds = np.einsum("i,j,k", np.exp(bias[:2]), np.exp(bias[2:5]), np.exp([0, bias[5]]))
    np.testing.assert_allclose(counts / n, odds / odds.sum(), atol=0.008)
    np.testing.assert_allclose(push, np.tanh(0.3), rtol=1e-6)


def test_the_descriptor_and_the_reward_see_the_environments_own_values(define):
    episodes, steps = [], []
    task = echo(
        descriptor=lambda *episode: episodes.append(episode) or 0,
        reward=lambda *step: steps.append(copy.deepcopy(step[:2])) or step[2],
    )
    with refqd_mpi.Evaluator(define(task), settings=SMALL) as evaluate:
        evaluate(evaluate.random_genotypes(1))
    later, actions = zip(*steps[-4:], strict=True)
    shown = [copy.deepcopy(Echo().reset()[0]), *later[:-1]]
    assert data_equivalence(episodes[-1], (batch_of(SEEN, shown), batch_of(MIXED, actions)), True)


def test_an_elite_earns_its_fitness_in_the_users_own_loop(train, command, tmp_path, capsys):
    assert train(f"task={OWN}:mixed", *FEW, "generations=2", f"out={tmp_path}") == 0
    run = refqd_mpi.load(tmp_path)
    filled = np.flatnonzero(np.isfinite(run.archive["fitnesses"]))
    assert len(filled) > 1
    for cell in filled[:2]:
        earned = play(policy := run.policy(cell=cell), Echo()).sum()
        np.testing.assert_allclose(earned, run.archive["fitnesses"][cell], rtol=1e-5)

    values = samples(SEEN, 3)
    together = iterate(batch_space(MIXED, 3), policy(batch_of(SEEN, values)))
    for action, value in zip(together, values, strict=True):
        alone = policy(dict(reversed(value.items()), unused="text"))
        np.testing.assert_allclose(*(spaces.flatten(MIXED, x) for x in (action, alone)), 1e-5)
    with pytest.raises(ValueError, match=r"observation\['gear'\] is 2, outside .*start=-1"):
        policy(values[0] | {"gear": 2})
    with pytest.raises(ValueError, match="should fit Dict"):
        policy(values)

    assert command("reeval", tmp_path, "episodes=2") == 0
    assert command("render", tmp_path, f"cell={cell}", f"out={tmp_path / 'elite.gif'}") == 0
    with Image.open(tmp_path / "elite.gif") as film:
        film.seek(film.n_frames - 1)
        assert film.convert("L").getpixel((0, 0)) == int(earned % 256)


def test_the_ga_plays_them_and_imitates_only_the_same_spaces(train, command, tmp_path, define):
    words = ["framework=GA", "framework.population_size=4", "framework.hidden_size=2"]
    assert train(f"task={OWN}:mixed", *words, "generations=1", f"out={tmp_path / 'a'}") == 0
    policy = refqd_mpi.load(tmp_path / "a").policy()
    policy.reset(0)
    assert len(set(play(policy, Echo()).round())) > 1  # Its weights are near 0, so it samples.
    assert command("render", tmp_path / "a", f"out={tmp_path / 'agent.gif'}") == 0
    other = define(echo(spaces.Dict(list(SEEN.items())[::-1])))
    with pytest.raises(Refusal, match=r"in Dict\(where: .* has observations in Dict\(dials: "):
        train(f"task={other}", *words, f"framework.target={tmp_path / 'a'}", f"out={tmp_path}/b")


def test_gpi_learns_among_the_combinations(train, tmp_path):
    settings = {"net_arch": [4], "num_eval_weights_for_front": 2, "dynamics_net_arch": [4]}
    settings |= {"eval_mo_freq": 40, "timesteps_per_iter": 40, "steps_per_generation": 40}
    settings |= {"learning_starts": 30, "dynamics_train_freq": 40, "batch_size": 4}
    settings |= {"buffer_size": 64, "dynamics_buffer_size": 64, "num_eval_episodes_for_front": 1}
    words = [f"framework.{name}={value}" for name, value in settings.items()]
    words += ["task.total_steps=40", f"out={tmp_path}"]
    assert train("framework=GPI-PD", f"task={OWN}:torn", *words) == 0
    run, saved = refqd_mpi.load(tmp_path), arrays(tmp_path / "front.npz")
    rewards = play(run.policy(weight=[0.5, 0.5]), composite_envs.torn.env())
    np.testing.assert_allclose(saved["model_real"][:, :2], rewards, rtol=1e-6)
    every = [*itertools.product((1, 2), (3, 4, 5), (0, 6))]  # What each choice adds to the reward.
    assert [sum(every[number]) for number in saved["model_actions"]] == rewards[:, 0].tolist()


@pytest.mark.parametrize(
    ("words", "inputs"),
    [
        (["framework=GA", "task=Blackjack-v1"], 32 + 11 + 2),
        (["framework=GPI-LS", "task=breakable-bottles-v0"], 3 + 3 + 3 + 5),
        (["emitter=PGA-ME", f"task={OWN}:smooth"], spaces.flatdim(SEEN)),
    ],
)
def test_what_suits_its_method_is_taken(catalog, words, inputs):
    assert configure(catalog, *words)[0].task.spec.observation_shape == (inputs,)


@pytest.mark.parametrize(
    ("method", "name", "message"),
    [
        ("emitter=PGA-ME", "mixed", r"learner of continuous actions.*gear: Discrete\(3, start=4\)"),
        ("emitter=ASCII-ME", "mixed", "has discrete actions"),
        ("framework=GPI-LS", "torn_mixed", "needs discrete actions"),
        ("framework=GPI-LS", "torn_wide", "at most 1,024; .* has 2,048"),
    ],
)
def test_a_method_that_cannot_use_the_actions_says_why(catalog, method, name, message):
    with pytest.raises(Refusal, match=message):
        configure(catalog, method, f"task={OWN}:{name}")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"seen": spaces.Dict(a=spaces.Tuple([spaces.Text(5)]))},
            r"at \['a'\]\[0\].* no fixed size",
        ),
        ({"seen": spaces.Sequence(spaces.Discrete(2))}, "is Sequence.*FilterObservation"),
        ({"seen": spaces.Dict()}, "observation space is empty"),
        ({"seen": spaces.Dict({(1, 2): spaces.Discrete(2)})}, "neither a string nor an integer"),
        ({"acted": spaces.Dict(a=spaces.Box(0, np.inf))}, r"\['a'\], and a Box must be bounded"),
        ({"acted": gymnasium.Space()}, "none of Dict, Tuple, Box"),
    ],
)
def test_a_space_that_no_policy_can_have_is_refused(define, options, message):
    with pytest.raises(ValueError, match=message):
        refqd_mpi.Evaluator(define(echo(**options)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dials": [[5, 1]]}, r"\['dials'\] is \[\[5, 1\]\], outside its space"),
        ({"gear": 0.5}, r"\['gear'\] is 0.5, outside its space"),
        ({"where": np.zeros(3)}, r"should fit Box\[2, 2\], and has shape \(3,\)"),
        ({"where": None}, "and is None"),
        ({"inner": {"a": 0}}, r"\['inner'\] should fit Dict\(a: .*has the keys \['a'\]"),
        ({"inner": {"a": 0, "z": (1, 2, 3)}}, r"\['inner'\]\['z'\] should fit Tuple"),
    ],
)
def test_an_observation_that_does_not_fit_is_named(define, monkeypatch, change, message):
    monkeypatch.setattr(Echo, "reset", lambda *_, **__: (samples(SEEN, 1)[0] | change, {}))
    with pytest.raises(ValueError, match=message):
        refqd_mpi.Evaluator(define(echo()))


def test_a_run_does_not_resume_with_its_keys_in_another_order(train, tmp_path, define):
    words = [f"task={define(echo())}", *FEW, f"out={tmp_path}"]
    assert train(*words, "generations=0") == 0
    define(echo(spaces.Dict(list(SEEN.items())[::-1])))
    with pytest.raises(Refusal, match=r"Dict\(where: .* now has .*Dict\(dials: "):
        train(*words, "generations=1", "resume=force-allow")
