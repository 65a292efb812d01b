"""The Evaluator's episodes, trajectories and extras, against plain NumPy and QDax's emitters."""

import functools
import pickle
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import refqd_mpi
from tests.support.walker import LENGTH, SMALL, by_hand, walker

pytestmark = pytest.mark.hasty
GENOTYPES = np.random.default_rng(0).normal(size=(9, 22)).astype(np.float32)


@pytest.fixture(scope="module")
def evaluate(world):
    with refqd_mpi.Evaluator(walker(), settings=SMALL, trajectories=True) as evaluate:
        yield evaluate


def test_trajectories_are_the_steps_of_a_plain_loop(evaluate):
    scores = evaluate(GENOTYPES)
    played = scores.trajectories
    assert scores.steps.min() < LENGTH == scores.steps.max()
    for row, genotype in enumerate(GENOTYPES):
        seen, actions, after = by_hand(genotype, scores.start_keys[row])
        assert played.live[row].tolist() == [t < len(seen) for t in range(LENGTH)]
        for found, expected in zip(played, (seen, actions, after[:, 1]), strict=False):
            np.testing.assert_allclose(found[row, : len(seen)], expected, atol=1e-5)
            assert not found[row, len(seen) :].any()
        assert played.dones[row].nonzero()[0].tolist() == [len(seen) - 1]
        assert played.truncations[row].sum() == (abs(after[-1, 0]) <= 0.7)


def test_several_episodes_are_averaged_from_different_starts(evaluate, monkeypatch):
    scores, once = evaluate(GENOTYPES, episodes=3), evaluate(GENOTYPES)
    each = scores.episodes
    ends = [
        [by_hand(g, key)[2] for key in keys]
        for g, keys in zip(GENOTYPES, each.start_keys, strict=True)
    ]
    fitness = np.array([[x[:, 1].sum() for x in row] for row in ends])
    np.testing.assert_allclose(each.fitness, fitness, atol=1e-5)
    np.testing.assert_allclose(scores.fitness, fitness.mean(axis=1), atol=1e-5)
    places = [np.mean([x[-1] for x in row], axis=0) for row in ends]
    np.testing.assert_allclose(scores.descriptors, places, atol=1e-5)
    np.testing.assert_allclose(scores.extras["end"], places, atol=1e-5)
    np.testing.assert_array_equal(each.extras["steps"], each.steps)
    assert scores.steps.tolist() == [sum(map(len, row)) for row in ends]
    assert len(set(each.fitness[0])) == 3 and each.fitness[:, 0].tolist() == once.fitness.tolist()
    np.testing.assert_allclose(scores.trajectories.rewards.sum(axis=2), fitness, atol=1e-5)
    again = evaluate(GENOTYPES, start_keys=each.start_keys[:, 2])
    np.testing.assert_allclose(again.fitness, fitness[:, 2], atol=1e-5)
    monkeypatch.setattr("refqd_mpi.library.evaluator._BYTES_AT_ONCE", 2 * GENOTYPES.nbytes)
    np.testing.assert_allclose(evaluate(GENOTYPES, episodes=3).episodes.fitness, fitness, atol=1e-5)


def test_scores_are_still_a_named_tuple_of_three(evaluate):
    scores = pickle.loads(pickle.dumps(evaluate(GENOTYPES)))
    assert len(scores) == 3 and list(scores._asdict()) == ["fitness", "descriptors", "steps"]
    negated = scores._replace(fitness=-scores.fitness)
    assert negated.fitness[0] == -scores[0][0] and negated.trajectories is scores.trajectories
    assert refqd_mpi.Scores(*scores).extras == {} != scores.extras
    assert evaluate(GENOTYPES[:0]).trajectories.actions.shape == (0, LENGTH, 2)


def test_qdax_gets_the_transitions_of_an_environment_that_resets_itself(evaluate):
    *_, extras = jax.jit(evaluate.scoring_function)(GENOTYPES, jax.random.key(0))
    np.testing.assert_array_equal(extras["extras/steps"], extras["steps"])
    found, keys = extras["transitions"], evaluate(GENOTYPES).start_keys
    for row, genotype in enumerate(GENOTYPES):
        seen, actions, after = by_hand(genotype, keys[row])
        is_last = np.arange(len(seen)) == len(seen) - 1
        expected = {
            "obs": seen,
            "actions": actions,
            "next_obs": np.where(is_last[:, None], seen[0], after),
            "rewards": after[:, 1],
            "dones": is_last,
            "truncations": is_last & (abs(after[-1, 0]) <= 0.7),
        }
        for name, steps in expected.items():
            repeated = np.concatenate([steps] * LENGTH)[:LENGTH]
            np.testing.assert_allclose(getattr(found, name)[row], repeated, atol=1e-5)


def test_qdaxs_own_pga_me_learns_under_jit_and_scan(evaluate, monkeypatch):
    gone = "qdax.tasks.brax.v1.envs.base_env"  # It is imported for an annotation alone.
    monkeypatch.setitem(sys.modules, gone, SimpleNamespace(QDEnv=object))
    from qdax.core.containers.mapelites_repertoire import compute_euclidean_centroids
    from qdax.core.emitters.mutation_operators import isoline_variation
    from qdax.core.emitters.pga_me_emitter import PGAMEConfig, PGAMEEmitter
    from qdax.core.map_elites import MAPElites
    from qdax.core.neuroevolution.networks.networks import MLP

    policy, key = MLP((4, 2), activation=jnp.tanh, final_activation=jnp.tanh), jax.random.key(0)
    config = PGAMEConfig(
        env_batch_size=8,
        replay_buffer_size=500,
        critic_hidden_layer_size=(16,),
        num_critic_training_steps=60,
        num_pg_training_steps=20,
        batch_size=32,
        critic_learning_rate=0.01,
        policy_learning_rate=0.05,
        greedy_learning_rate=0.01,
        discount=0.5,
    )
    stand_still = functools.partial(isoline_variation, iso_sigma=0, line_sigma=0)
    emitter = PGAMEEmitter(config, policy, evaluate.env, stand_still)
    search = MAPElites(evaluate.scoring_function, emitter, lambda r: {"best": r.fitnesses.max()})

    @jax.jit
    def run(key):
        first = jax.vmap(policy.init, (0, None))(jax.random.split(key, 8), jnp.zeros(2))
        cells = compute_euclidean_centroids((4, 4), -1, 1)
        repertoire, state, metrics = search.init(first, cells, key)
        _, later = jax.lax.scan(search.scan_update, (repertoire, state, key), length=15)
        return metrics["best"], later["best"][-1]

    before, after = run(key)
    assert before < 2 and after > 3.5  # Straight up earns about 4.2, and only gradients move.


def test_a_flax_module_plays_as_its_own_apply_does(world):
    from tests.support.own_networks import Deep

    module, keys = Deep(2), jax.random.split(jax.random.key(0), 3)
    params = jax.jit(jax.vmap(module.init, (0, None)))(keys, jnp.zeros(2))
    options = {"settings": {"engine": "xla"}, "trajectories": True}
    with refqd_mpi.Evaluator(walker(0.01), network=module, **options) as evaluate:
        played = evaluate(params).trajectories
    expected = jax.jit(jax.vmap(module.apply))(params, played.observations)
    assert played.live.all()
    np.testing.assert_allclose(played.actions, expected, atol=1e-5)


def test_two_open_evaluators_keep_their_own_definitions(world):
    def task(gain):
        def score(x, rng):
            return gain * x[0] + rng.random() / 100, x[:1]

        bounds = [(0, 1)]
        return refqd_mpi.FunctionTask(
            function=score, size=2, descriptor_bounds=bounds, stochastic=True
        )

    with refqd_mpi.Evaluator(task(2), episodes=4) as two, refqd_mpi.Evaluator(task(3)) as three:
        scores = two(np.ones((5, 2)))
        assert (scores.fitness.round(1) == 2).all() and len(set(scores.episodes.fitness.flat)) == 20
        assert (three(np.ones((5, 2))).fitness.round(1) == 3).all()
    assert not [name for name in vars(sys.modules["in_memory"]) if name.startswith("score_")]


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda e: e(GENOTYPES, episodes=0), ValueError, "episodes should be"),
        (lambda e: e(GENOTYPES, start_keys=np.zeros((2, 2))), ValueError, r"\(9, 2\) uint32"),
        (lambda e: e(GENOTYPES, episodes=2, start_keys=[]), ValueError, "for one episode"),
        (lambda _: refqd_mpi.Evaluator("arm", trajectories=True), ValueError, "no trajectories"),
        (lambda _: refqd_mpi.Evaluator(sum, trajectories=True), ValueError, "are for a task"),
        (lambda _: refqd_mpi.Evaluator("in_memory:gone"), ValueError, "the definition itself"),
        (lambda _: refqd_mpi.Evaluator(3), TypeError, "of type int"),
    ],
)
def test_bad_input(evaluate, use, error, message):
    with pytest.raises(error, match=message):
        use(evaluate)
