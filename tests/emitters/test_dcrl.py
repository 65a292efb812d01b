"""DCRL-ME, DCG-ME and their tasks."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from refqd_mpi.common.randomness import Streams
from refqd_mpi.config.catalog import Catalog
from refqd_mpi.emitters.actor import Actor
from refqd_mpi.emitters.dcrl import similarity
from refqd_mpi.evaluator.recipes import RECIPE
from refqd_mpi.rollout.transitions import transition_dtype
from tests.learners.test_td3 import assert_close
from tests.support.emitters import archive_of, evaluations_of, feedback_on
from tests.support.jobs import arrays, column, configure, newest_checkpoint, replace, small
from tests.tasks.test_navigation import KEYS, engine_of, first_step, task_of

pytestmark = pytest.mark.usefixtures("one_core")

# Observation size, episode length and descriptor bounds.
TASKS = {
    "ant_omni": (30, 250, -30, 30),
    "anttrap_omni": (30, 250, -30, 30),
    "humanoid_omni": (247, 1000, -10, 10),
    "walker2d_uni": (18, 1000, 0, 1),
    "halfcheetah_uni": (18, 1000, 0, 1),
    "ant_uni": (28, 1000, 0, 1),
    "humanoid_uni": (245, 1000, 0, 1),
    "hopper_uni": (12, 1000, 0, 1),
}


def papers(emitter="DCRL-ME", task="dcrl_ant_omni"):
    config, algorithm = configure(Catalog(), f"task={task}", f"emitter={emitter}")
    return config, algorithm, Actor(algorithm.workload.policy, config.task.spec)


@pytest.mark.parametrize("name", TASKS)
def test_the_tasks_and_the_budget(name):
    config, algorithm, _ = papers(task=f"dcrl_{name}")
    task, spec = config.task, config.task.spec
    facts = (
        spec.observation_size,
        task.episode_len,
        *{*spec.descriptor_low},
        *{*spec.descriptor_high},
    )
    assert facts == TASKS[name]
    assert (spec.qd_offset, task.random_starts, config.framework.n_centroids) == (0, True, 1024)
    assert (algorithm.generations, algorithm.schedule.counts(4000)["n_evals"]) == (4000, 1_024_000)
    assert papers("DCG-ME", f"dcrl_{name}")[1].schedule.counts(4000)["n_evals"] == 1_280_000


PAPERS_VARIATION = {"env_batch_size": 256, "iso_sigma": 0.005, "line_sigma": 0.05}
PAPERS_TD3 = {
    "proportion_mutation_ga": 0.5,
    "num_critic_training_steps": 3000,
    "num_pg_training_steps": 150,
    "batch_size": 100,
    "replay_buffer_size": 1_000_000,
    "critic_net": {"mlp_hidden_layer_sizes": (256, 256)},
    "discount": 0.99,
    "reward_scaling": 1,
    "critic_learning_rate": 3e-4,
    "greedy_learning_rate": 3e-4,
    "policy_learning_rate": 5e-3,
    "policy_noise": 0.2,
    "noise_clip": 0.5,
    "soft_tau_update": 0.005,
    "policy_delay": 2,
}


@pytest.mark.parametrize("emitter", ["ME-Faldor", "PGA-ME-Faldor", "DCRL-ME"])
def test_the_papers_baselines_have_its_settings_networks_and_budget(emitter):
    config, algorithm, _ = papers(emitter)
    published = PAPERS_VARIATION | ({} if emitter == "ME-Faldor" else PAPERS_TD3)
    assert config.emitter.model_dump(include=set(published)) == published
    networks = algorithm.forecast(1).networks
    policy = networks["genotype"]
    assert (policy.n_weights, policy.widths) == (21_512, (30, 128, 128, 8))
    assert {network.activation for network in networks.values()} == {jax.nn.relu}
    assert (len(networks) > 1) == (emitter != "ME-Faldor")
    assert (algorithm.generations, algorithm.period) == (4000, 10)
    assert algorithm.schedule.counts(4000)["n_evals"] == 1_024_000


@pytest.mark.parametrize(
    ("task", "emitter", "advice"),
    [
        ("dcrl_ant_uni", "PGA-ME", "emitter=PGA-ME-Faldor"),
        ("dcrl_anttrap_omni", "ME", "emitter=ME-Faldor"),
        ("dcrl_ant_uni", "PGA-ME-Faldor", ""),
        ("ant_uni", "PGA-ME", ""),
    ],
)
def test_refqds_baselines_on_its_tasks_point_to_the_papers(train, capsys, task, emitter, advice):
    assert train(f"task={task}", f"emitter={emitter}", "typ=dry") == 0
    assert capsys.readouterr().err.strip().rpartition(" is ")[2] == advice


@pytest.mark.slow
def test_the_papers_pga_me_trains(train, tmp_path):
    assert train(*small("PGA-ME-Faldor"), "generations=3", f"out={tmp_path}") == 0
    assert column(tmp_path, "qd_score")[-1] > column(tmp_path, "qd_score")[0]
    assert arrays(tmp_path / "archive.npz")["head_activations"].tolist() == ["relu", "tanh"]


@pytest.mark.slow
@pytest.mark.parametrize(("action", "reward"), [(0, 4.03), (1, 0.03)])
def test_the_ants_reward_is_shifted_and_it_sees_its_place_and_the_time(action, reward):
    start, after = first_step("dcrl_ant_omni", action)
    np.testing.assert_allclose(after.reward, reward, atol=1e-5)
    np.testing.assert_allclose(
        [start.observation[:, -1], after.observation[:, -1]], [[1], [0.996]] * np.ones(16)
    )
    np.testing.assert_allclose(30 * start.observation[:, :2], after.descriptor, atol=1e-6)
    assert task_of("dcrl_anttrap_omni").walls == task_of("anttrap").walls


@pytest.mark.slow
def test_a_variant_is_its_task_with_rewards_clipped_at_zero():
    actions = np.random.default_rng(0).uniform(-1, 1, (len(KEYS), 6)).astype(np.float32)
    engines = map(engine_of, ("halfcheetah_uni", "dcrl_halfcheetah_uni"))
    plain, variant = (engine.advance(*engine.start(KEYS), actions)[0] for engine in engines)
    assert plain.reward.min() < 0 < plain.reward.max()
    np.testing.assert_array_equal(variant.reward, np.maximum(plain.reward, 0))
    np.testing.assert_array_equal(variant.observation[:, :-1], plain.observation)


def test_similarity_and_normalisation():
    ant, walker = (papers(task=f"dcrl_{name}")[2] for name in ("ant_omni", "walker2d_uni"))
    assert ant.normalise(np.array([[-30, 0], [30, 15]])).tolist() == [[-1, 0], [1, 0.5]]
    for actor, points in ((ant, [[1, 1], [2.8, 3.4]]), (walker, [[0.5, 0.5], [0.5, 0.55]])):
        both = actor.normalise(np.array(points))
        np.testing.assert_allclose(similarity(both, both[0], 0.1), [1, 0.367879], rtol=1e-5)


def test_an_injected_child_equals_the_aimed_actor():
    (_, algorithm, actor), rng = papers(), np.random.default_rng(0)
    child_net, actor_net = algorithm.workload.policy.head, actor.policy.head
    assert (child_net.n_weights, actor_net.n_weights) == (21_512, 21_768)
    weights = rng.normal(0, 0.1, actor_net.n_weights).astype(np.float32)
    weights.flags.writeable = False
    context, recipe = (
        {"actor": weights, "aims": np.float32([[9, 9], [0.3, -0.8]])},
        np.ones(1, RECIPE),
    )
    (child,) = actor.injection.build(None, recipe, context)
    observations = rng.standard_normal((5, 30), np.float32)
    aimed = np.hstack([observations, np.tile(context["aims"][1], (5, 1))])
    assert_close(
        child_net.apply(child_net.unflatten(child), observations),
        actor_net.apply(actor_net.unflatten(weights), aimed),
    )


def emitter_with_experience(config, algorithm):
    """Return an emitter, its state with one step in the buffer, and an archive of 50 elites."""
    spec, rng = config.task.spec, np.random.default_rng(0)
    emitter = config.emitter.build(spec, algorithm.workload.policy)
    rows = np.zeros(40, transition_dtype(spec))
    rows["observation"], rows["done"] = rng.standard_normal(rows["observation"].shape), True
    descriptors = rng.uniform(spec.descriptor_low, spec.descriptor_high, (50, 2))
    archive = archive_of(descriptors, range(49, -1, -1))
    feedback = feedback_on(evaluations_of(np.zeros((1, 2)), [rows]), archive)
    state, _ = emitter.tell(emitter.init(None, Streams(1)), feedback, Streams(1))
    return emitter, state, archive


@pytest.mark.parametrize(("name", "sizes"), [("DCRL-ME", [64, 64, 128]), ("DCG-ME", [128, 0, 128])])
def test_a_batch_and_its_labels(name, sizes):
    config, algorithm, actor = papers(name)
    emitter, state, archive = emitter_with_experience(config, algorithm)
    groups, context = batch = emitter.ask(state, archive, Streams(1, 1))
    assert [len(offspring.parents) for offspring in groups] == sizes
    stored = actor.normalise(archive.elites.descriptors)
    np.testing.assert_array_equal(context["aims"][: sizes[0]], stored[49 - groups[0].parents[:, 0]])
    assert len(context["aims"]) == 128 and {*map(tuple, context["aims"])} <= {*map(tuple, stored)}

    step = np.ones(1, transition_dtype(config.task.spec))
    achieved = np.concatenate([30 * context["aims"] + [0, 3], np.full((128, 2), 6)])

    def on_target(extra, purpose, transitions):
        return evaluations_of(30 * extra.context["aims"], [step] * len(extra.context["aims"]))

    feedback = feedback_on(evaluations_of(achieved, [step] * 256), archive, batch, on_target)
    ((_, buffer), _), _ = emitter.tell(state, feedback, Streams(1, 1))
    assert len(buffer) == 40 + 256 + 64 - sizes[1]
    np.testing.assert_allclose(buffer.take(np.arange(296, len(buffer))).reward, 1, rtol=1e-4)
    labelled = buffer.take(40 + np.arange(256))
    np.testing.assert_allclose(labelled.reward, [np.exp(-1)] * 128 + [1] * 128, rtol=1e-4)
    np.testing.assert_allclose(
        labelled.observation[:, 30:], [*context["aims"], *[[0.2, 0.2]] * 128]
    )
    assert (labelled.observation[:, :30] == 1).all()


def test_a_mutation_follows_the_critic_at_its_own_aim(catalog):
    config, algorithm = configure(catalog, *small("DCRL-ME"))
    emitter, state, archive = emitter_with_experience(config, algorithm)
    context = {
        **emitter.ask(state, archive, Streams(1, 1)).context,
        "trunk": np.zeros(0, np.float32),
    }
    head, recipes = algorithm.workload.policy.head, np.zeros(2, RECIPE)
    parent, recipes["row"] = head.init(np.random.default_rng(1)), [4, 2]
    children = emitter.operators["gradient"].build(np.tile(parent, (2, 1, 1)), recipes, context)
    hidden, last = state[0].learner.critics.params[0].values()

    @jax.jit
    @jax.grad
    def slope(params, seen, aim):
        x = jnp.hstack([seen, jnp.tile(aim, (8, 1)), head.apply(params, seen)])
        return -(jax.nn.relu(x @ hidden["kernel"] + hidden["bias"]) @ last["kernel"]).mean()

    for child, aim in zip(children, context["aims"][[4, 2]], strict=True):
        params, adam = head.unflatten(parent), optax.adam(5e-3)
        moments = adam.init(params)
        for seen in context["mutation_observations"]:
            update, moments = adam.update(slope(params, seen, aim), moments)
            params = optax.apply_updates(params, update)
        assert_close(child, head.flatten(params), atol=2e-5)


@pytest.mark.parametrize(("name", "episodes"), [("DCRL-ME", 23), ("DCG-ME", 28)])
def test_what_a_run_records(train, tmp_path, name, episodes):
    words = replace(small(name), "emitter.replay_buffer_size=9999", "generations=6")
    assert train(*words, f"out={tmp_path}") == 0
    state, saved = arrays(newest_checkpoint(tmp_path)), arrays(tmp_path / "archive.npz")
    assert state["state/buffer/rows"]["done"].sum() == 23 + 6 * episodes
    assert column(tmp_path, "n_evals")[-1] == 6 * episodes
    counts = [state[f"state/learner/{part}/adam/count"] for part in ("critics", "greedy")]
    assert counts == [7 * 7, 25]
    assert saved["actor_sizes"].tolist() == [5, 8, 8, 2] and len(saved["actor"]) == 138

    gains = {op: column(tmp_path, f"{op}_improvement") for op in ("init", "qpg", "ai", "ga")}
    cells = 0.3 * column(tmp_path, "coverage")
    np.testing.assert_allclose(
        sum(gains.values()).cumsum(), column(tmp_path, "qd_score") - 10 * cells
    )
    assert column(tmp_path, "init_offspring_added").tolist() == [round(cells[0])] + [0] * 6
    assert gains["qpg"].any() and gains["ga"].any() and gains["ai"].any() == (name == "DCRL-ME")
    for figure in ("qd_score_repertoire", "dem_repertoire", "qd_score_actor", "dem_actor"):
        assert np.flatnonzero(column(tmp_path, figure) > 0).tolist() == [0, 3, 6]
    starts = saved["start_keys"][np.isfinite(saved["fitnesses"])]
    assert len(np.unique(starts, axis=0)) == len(starts)


def test_with_a_fixed_start_the_elites_repeat_their_scores_and_descriptors(train, tmp_path):
    train(
        *replace(small("DCRL-ME"), "task.random_starts=false", "generations=3"), f"out={tmp_path}"
    )
    assert column(tmp_path, "qd_score_repertoire")[3] == pytest.approx(
        column(tmp_path, "qd_score")[3]
    )
    assert column(tmp_path, "dem_repertoire")[3] == 0 < column(tmp_path, "dem_actor")[3]
