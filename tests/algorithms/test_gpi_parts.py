"""GPI's pieces against values worked out on paper, and against brute force."""

import itertools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from refqd_mpi.algorithms.gpi import fronts
from refqd_mpi.algorithms.gpi.dyna import Dyna
from refqd_mpi.algorithms.gpi.learner import (
    GPILearner,
    Preferences,
    Transitions,
    huber,
    pessimistic,
)
from refqd_mpi.algorithms.gpi.linear_support import (
    CoverageSet,
    corner_weights,
    optimistic_gain,
    queue,
)
from refqd_mpi.algorithms.gpi.settings import GPISettings
from refqd_mpi.common import noise
from refqd_mpi.learners import ensemble, priorities
from refqd_mpi.learners.adam import Trained
from refqd_mpi.policies.conditioned import ConditionedQ, PreferenceAgent, padded_support
from refqd_mpi.tasks.gym import Gym
from tests.support.jobs import configure

pytestmark = pytest.mark.hasty

SEED = np.uint32(7)
Q = ConditionedQ((3,), False, 4, 2, (8, 6, 5))


def test_the_loss_and_the_pessimistic_vector():
    np.testing.assert_allclose(huber(jnp.array([0.005, 1]), 0.01), [1.25e-5, 0.01], rtol=1e-6)
    each = [jnp.array([4.0, 0]), jnp.array([1.0, 2])]
    assert pessimistic(each, jnp.array([0.5, 0.5])).tolist() == [1, 2]


def test_minecarts_exploration(catalog):
    settings = configure(catalog, "framework=GPI-PD", "task=minecart-v0")[0].framework
    epsilons = [settings.epsilon(t) for t in (100, 25_100, 50_100, 90_000)]
    assert epsilons == pytest.approx([1, 0.525, 0.05, 0.05])


def test_the_models_uncertainty_and_bounds():
    means = jnp.array([[[0.0]], [[2.0]]])
    assert ensemble.uncertainty(means, 0 * means)[0] == pytest.approx(2**0.5)
    assert ensemble.bounded(0.0, 0.5, -10.0) == pytest.approx(-0.4740, abs=1e-4)


def test_the_metrics():
    assert fronts.hypervolume(np.array([[1.0, 3], [2, 2], [3, 1], [-1, 9]]), np.zeros(2)) == 6
    assert fronts.sparsity(np.array([[0, 3], [1, 2], [3, 0]])) == 5
    weights, values = np.linspace([1, 0], [0, 1], 3), np.array([[1.0, 0], [1, 0], [0.5, 0]])
    metrics = fronts.measure(weights, values, weights, np.eye(2), np.array([0.0, -1]))
    assert list(metrics.values()) == pytest.approx([1, 0.5, 0.5, 1, 0.707107, 0, 1], abs=1e-6)


@pytest.mark.parametrize(("gamma", "volume"), [(1, 401.8), (0.99, 360.4009)])
def test_the_true_treasure_front(gamma, volume):
    front = Gym(name="deep-sea-treasure-v0").true_front(gamma)
    assert len(front) == 10
    assert fronts.hypervolume(front, np.array([0.0, -25])) == pytest.approx(volume, abs=1e-4)


@pytest.mark.parametrize(
    ("size", "count", "lattice_gap"), [(3, 105, 2**0.5 / 13), (4, 56, 2**0.5 / 5)]
)
def test_weights_are_nearly_as_even_as_a_lattice(size, count, lattice_gap):
    weights = fronts.even_weights(size, count)
    gaps = np.linalg.norm(weights[:, None] - weights, axis=2) + np.eye(count)
    assert weights.min() >= 0 and weights.sum(axis=1) == pytest.approx(1)
    assert gaps.min() > 0.75 * lattice_gap


def brute_force_corners(values):
    """Solve every choice of tight constraints, and keep the feasible solutions."""
    size, found = values.shape[1], set()
    rows = np.vstack([np.column_stack([values, -np.ones(len(values))]), -np.eye(size, size + 1)])
    for tight in itertools.combinations(rows, size):
        matrix = np.vstack([*tight, [*[1] * size, 0]])
        if abs(np.linalg.det(matrix)) > 1e-9:
            point = np.linalg.solve(matrix, np.eye(size + 1)[-1])
            if (rows @ point < 1e-9).all():
                found.add(tuple((point[:-1] + 1e-11).round(6)))
    return sorted(found)


@hypothesis.given(st.data())
def test_corners_equal_brute_force(data):
    """Small whole numbers make many points equal or collinear."""
    size = data.draw(st.integers(2, 4))
    vector = st.lists(st.integers(-3, 3), min_size=size, max_size=size)
    values = np.array(data.draw(st.lists(vector, min_size=1, max_size=6)), float)
    values = np.vstack([values, values[0], (values[0] + values[-1]) / 2])
    scale, shift = data.draw(st.sampled_from([(1, 0), (0.01, 0), (1000, -5e4)]))
    ours = sorted(map(tuple, (corner_weights(scale * values + shift) + 1e-11).round(6)))
    np.testing.assert_allclose(ours, brute_force_corners(values), atol=2e-6)


def test_linear_support_on_paper():
    assert corner_weights(np.array([[3.0, 0], [0, 1]])).tolist() == [[1, 0], [0.25, 0.75], [0, 1]]
    rng, half = np.random.default_rng(0), np.array([0.5, 0.5])
    known = CoverageSet.empty(2).add(np.array([1.0, 0]), np.array([1.0, 0]))
    assert optimistic_gain(known, half) == np.inf
    known = known.add(np.array([0.0, 1]), np.array([0.0, 1]))
    assert optimistic_gain(known, half) == pytest.approx(0.5)
    assert queue(known, None, rng).tolist() == [[0.5, 0.5]]
    assert queue(known, lambda corners: 0 * corners + [0, 1.2], rng).tolist() == [
        [0, 1],
        [0.5, 0.5],
        [1, 0],
    ]
    worse = known.add(np.array([0.2, 0.2]), half)
    assert worse.values.tolist() == known.values.tolist() and len(queue(worse, None, rng)) == 0
    assert known.add(np.array([1 + 1e-13, 0]), half).weights.tolist() == [[0, 1], [0.5, 0.5]]
    assert known.add(np.array([2.0, 1]), half).values.tolist() == [[2, 1]]


def test_sampling_follows_priorities_and_the_first_write_counts():
    tree = priorities.build(jnp.zeros(2000))
    tree = priorities.write(tree, jnp.array([5, 1999, 40, 5]), jnp.array([1.0, 3, 6, 90]))
    drawn = np.bincount(priorities.sample(tree, SEED, 20_000), minlength=2000) / 20_000
    assert np.flatnonzero(drawn).tolist() == [5, 40, 1999]
    np.testing.assert_allclose(drawn[[5, 40, 1999]], [0.1, 0.6, 0.3], atol=0.012)


def test_the_cheap_noise_is_uniform_and_unrelated_between_seeds():
    one, other = (noise.uniform(noise.fold(SEED, i), (100_000,)) for i in (0, 1))
    assert np.abs(np.histogram(one, 10, (0, 1))[0] - 10_000).max() < 400
    assert np.abs(np.corrcoef([one[1:], one[:-1], other[1:]]) - np.eye(3)).max() < 0.013


def plain_q(net, observation, weight):
    def dense(name, x):
        return x @ net[name]["kernel"] + net[name]["bias"]

    x = jnp.maximum(dense("observation", observation), 0) * jnp.maximum(
        dense("preference", weight), 0
    )
    for i in range(2):
        x = dense(f"block{i}", x)
        x = (x - x.mean()) / jnp.sqrt(x.var() + 1e-5) * net[f"norm{i}"]["kernel"][0]
        x = jnp.maximum(x + net[f"norm{i}"]["bias"], 0)
    return dense("output", x).reshape(4, 2)


def plain_target(nets, step, weight, offered):
    vectors = [
        min(
            (np.asarray(plain_q(net, step.next_observation, other))[a] for net in nets),
            key=weight.dot,
        )
        for other in offered
        for a in range(4)
    ]
    return step.reward + 0.99 * (1 - step.done) * max(vectors, key=weight.dot)


@pytest.fixture(scope="module")
def problem():
    rng = np.random.default_rng(0)
    nets = [Q.unflatten(rng.normal(0, 0.5, Q.n_weights).astype("f4")) for _ in range(4)]
    seen, rewards = rng.normal(size=(2, 6, 3)).astype("f4"), rng.normal(size=(6, 2)).astype("f4")
    steps = Transitions(
        seen[0], rng.integers(4, size=6), rewards, seen[1], np.float32([0, 0, 1, 0, 0, 0])
    )
    support = np.float32([[1, 0], [0.3, 0.7], [0.6, 0.4]])
    trained = Trained.start(nets[:2])._replace(target=nets[2:])
    return (
        trained,
        steps,
        Preferences(jnp.array(support[1]), jnp.array(padded_support(support)), jnp.int32(3)),
        support,
    )


@pytest.mark.parametrize("gpi_pd", [True, False])
def test_an_update_equals_one_row_at_a_time(problem, gpi_pd):
    nets, steps, wanted, support = problem
    learner, weight = GPILearner(Q, GPISettings(name="", gpi_pd=gpi_pd)), support[1]
    after, loss, new = jax.jit(learner.update, static_argnums=2)(nets, steps, 4, wanted, 0.1, SEED)
    drawn = support[noise.below(noise.bits(SEED, (5,))[0], (6,), wanted.n_support)]
    rows = [(steps.at(i % 6), w) for i, w in enumerate([*[weight] * 6, *drawn])]
    targets = np.array([plain_target(nets.target, step, w, [w]) for step, w in rows])

    def taken(params):
        inputs = (np.tile(steps.observation, (2, 1)), np.array([w for _, w in rows]))
        values = [jax.vmap(plain_q, (None, 0, 0))(net, *inputs) for net in params]
        return jnp.stack(values)[:, np.arange(12), np.tile(steps.action, 2)]

    expected, gradient = jax.jit(
        jax.value_and_grad(lambda p: 0.01 * jnp.abs(taken(p) - targets).mean())
    )(nets.params)
    assert loss == pytest.approx(float(expected), rel=1e-4)
    for ours, theirs in zip(*map(jax.tree.leaves, (after.adam.mu, gradient)), strict=True):
        np.testing.assert_allclose(ours, 0.1 * theirs, atol=1e-8)

    offered = support if gpi_pd else [weight]
    aims = np.array([plain_target(nets.target, steps.at(i), weight, offered) for i in range(6)])
    assert (aims @ weight >= targets[:6] @ weight - 1e-6).all()
    assert (aims @ weight > targets[:6] @ weight + 1e-3).any() == gpi_pd
    values = np.asarray(taken(nets.params))[:, :6]
    np.testing.assert_allclose(new, (np.abs(values - aims).max(axis=0) @ weight)[:4] ** 0.6, 1e-4)

    if not gpi_pd:  # Then priorities are recomputed by double DQN.
        for i, later in enumerate(steps.next_observation):
            best = (plain_q(nets.params[0], later, weight) @ weight).argmax()
            aims[i] = (
                steps.reward[i]
                + 0.99 * (1 - steps.done[i]) * plain_q(nets.target[0], later, weight)[best]
            )
    errors = np.maximum(np.abs((aims - values[0]) @ weight), 0.01) ** 0.6
    np.testing.assert_allclose(
        jax.jit(learner.scalar_errors)(nets, steps, wanted, SEED), errors, 1e-3
    )


def test_the_smallest_priority(problem):
    nets, steps, wanted, _ = problem
    learner, zeros = GPILearner(Q, GPISettings(name="")), jax.tree.map(np.zeros_like, (nets, steps))
    np.testing.assert_allclose(
        jax.jit(learner.scalar_errors)(*zeros, wanted, SEED), 0.0630957, 1e-6
    )


@pytest.mark.parametrize("use_gpi", [True, False])
def test_acting_equals_one_policy_at_a_time(problem, use_gpi):
    nets, steps, _, support = problem
    agent, weights = PreferenceAgent(Q, 2, use_gpi), np.linspace([1, 0], [0, 1], 6, dtype="f4")
    params = agent.unpack(agent.trunk(nets.params, support), weights)
    actions = agent.act(params, None, steps.observation, None).actions
    for action, x, w in zip(actions, steps.observation, weights, strict=True):
        offers = np.max([plain_q(nets.params[0], x, other) @ w for other in support], axis=0)
        lowest = np.min([plain_q(net, x, w) for net in nets.params], axis=0) @ w
        assert action == (offers if use_gpi else lowest).argmax()


def real_steps(task, count, act):
    rng, rows = np.random.default_rng(0), []
    while len(rows) < count:
        game = task.environments(np.array([[0, len(rows)]], np.uint32), 1)
        (before,) = game.reset()
        for _ in range(task.episode_len):
            action = act(before, rng)
            (after,), (reward,), (done,), _ = game.step(np.zeros(1, int), np.array([action]))
            rows.append((before, action, reward.astype("f4"), after, np.float32(done)))
            before = after
            if done:
                break
        game.close()
    return Transitions(*map(np.array, zip(*rows, strict=True)))


@pytest.mark.parametrize(
    ("name", "act"),
    [
        ("deep-sea-treasure-v0", lambda x, rng: rng.choice([1, 1, 3, 3, 3, 0, 2])),
        ("deep-sea-treasure-mirrored-v0", lambda x, rng: rng.integers(4)),
        ("minecart-v0", lambda x, rng: rng.choice([1, 2, 3, 3, 5])),
        ("mo-mountaincar-v0", lambda x, rng: 2 * (x[1] >= 0)),
    ],
)
def test_model_termination_is_the_real_one(name, act):
    steps, rule = real_steps(task := Gym(name=name), 3000, act), task.termination()
    assert steps.done.sum() > 10
    np.testing.assert_array_equal(rule(steps.observation, steps.next_observation), steps.done)


def test_a_noisy_prediction_falls_in_the_nearest_cell_of_the_sea():
    after = np.array(
        [[0.6, -0.4], [0.4, 0], [9.7, 9.4], [10.6, 9], [1, -1], [np.nan, 0], [1e30, 0]]
    )
    ends = Gym(name="deep-sea-treasure-v0").termination()(after, after)
    assert ends.tolist() == [True, False, True, False, False, False, False]


def test_the_model_learns_a_small_world_and_its_end_and_doubts_the_rest():
    rng = np.random.default_rng(0)
    seen, actions = rng.uniform(-1, 1, (3000, 3)).astype("f4"), rng.integers(4, size=3000)

    def outcome(x, a):
        return x[:, :2] * 0.5, x + np.float32(0.2 * a[:, None]), (a >= 2).astype("f4")

    sizes = {"num_nets": 1, "dynamics_net_arch": (32,), "dynamics_ensemble_size": 3}
    dyna = Dyna(Q, None, GPISettings(name="", dynamics_normalize_inputs=True, **sizes))
    model, error = dyna.fit(
        dyna.ensemble.init(rng), Transitions(seen, actions, *outcome(seen, actions)), rng
    )
    assert error < 1e-3
    nets, units = [Q.unflatten(Q.init(rng))], np.eye(2, dtype="f4")
    wanted, starts = Preferences(units[0], units, 2), np.vstack([seen[:700], 50 * seen[:77] + 100])
    imagined = dyna.imagine(model, nets, wanted, starts, 1, 0.5, rng)
    np.testing.assert_array_equal(imagined.observation, seen[:700])
    for ours, true in zip(
        imagined[2:], outcome(imagined.observation, imagined.action), strict=True
    ):
        assert np.abs(ours - true).mean() < 0.05
    longer = dyna.imagine(model, nets, wanted, seen[:700], 2, np.inf, rng)
    assert len(longer.done) == 700 + (longer.done[:700] == 0).sum()
