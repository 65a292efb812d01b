import itertools
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

from refqd_mpi.algorithms.ga.matches import imitation_fitness
from refqd_mpi.algorithms.ga.selection import merge, select
from refqd_mpi.common.errors import Refusal
from refqd_mpi.policies.recurrent import Recurrent, RecurrentAgent, standardise
from tests.run.test_stored_runs import STORED
from tests.support import plain_ga
from tests.support.jobs import (
    TWO_NODES,
    arrays,
    assert_same_run,
    column,
    configure,
    replace,
    run_job,
)

ODD = "task=tests.support.odd_envs"
TRANSFERS = [
    "".join(f"{name}_transfer={on} " for name, on in zip(("env", "fit", "mem"), flags, strict=True))
    + f"eval_num_steps={7 * flags[0]}"
    for flags in itertools.product((False, True), repeat=3)
]


def tiny(task, settings="", *words):
    own = f"population_size=10 hidden_size=4 mutation_std=0.3 {settings}".split()
    common = [
        "framework=GA",
        f"task={task}",
        "task.episode_len=12",
        "chunk_size=3",
        "generations=4",
    ]
    return replace([*common, *(f"framework.{word}" for word in own)], *words)


def test_selection_on_paper():
    parents, ranks = select(np.array([[3.0], [1], [4], [2]]), merged=False)
    assert (ranks.T.tolist(), parents.T.tolist()) == ([[2, 0, 3, 1]], [[0, 0, 2, 2]])
    assert select(np.array([[np.nan], [-1e30]]), merged=False).parents.tolist() == [[1], [1]]
    merged = merge(np.array([[1, 2, 3, 4], [10, 20, 30, 40]]).T)
    assert merged.T.tolist() == [[41, 32, 23, 14], [14, 23, 32, 41]]


def test_twins_keep_together_when_all_tie():
    parents, ranks = select(np.zeros((6, 2)), merged=True)
    np.testing.assert_array_equal(ranks[:, 0], ranks[::-1, 1])
    np.testing.assert_array_equal(parents[:, 0], 5 - parents[::-1, 1])
    assert np.bincount(parents[:, 0]).tolist() == [0, 0, 0, 2, 2, 2]


def test_standardising_on_paper():
    statistics, outputs = jnp.zeros((1, 5)), []
    for x in (1.0, 3.0, 5.0):
        statistics, scaled = standardise(statistics, jnp.array([[x, 0.1]]))
        outputs.append(scaled[0])
    np.testing.assert_allclose(np.transpose(outputs), [[0, 1, 1.224745], [0, 0, 0]], rtol=1e-6)


def test_the_deviation_holds_late_in_a_long_lineage():
    _, scaled = standardise(jnp.array([[2.0**24, 0, 4]]), jnp.array([[3.0]]))
    assert scaled == pytest.approx(1.5)


def test_an_unmutated_agent_has_no_preference():
    network = Recurrent(6, 50, 3)
    assert network.n_weights == 3053
    noise = (np.arange(30) + 0.5) / 30
    for discrete, expected in ((True, np.repeat([0, 1, 2], 10)), (False, np.zeros((30, 3)))):
        agent = RecurrentAgent(network, 3, discrete)
        params = agent.unpack(None, network.init(None))
        move = agent.act(params, jnp.zeros((30, agent.memory_size)), jnp.ones((30, 6)), noise)
        np.testing.assert_array_equal(move.actions, expected)


def test_the_imitation_fitnesses_on_paper():
    fake, real = np.array([0.5, 0]), np.array([0.5, 1])
    assert imitation_fitness(fake, real, merged=False).tolist() == [[0.5, 0.5], [0, 1]]
    assert imitation_fitness(fake, real, merged=True)[0].tolist() == [0.25, 0.25]


def assert_follows_the_description(train, catalog, out, words, target=None):
    assert train(*words, "framework.save_interval=1", f"out={out}") == 0
    config, algorithm = configure(catalog, *words)
    plain = plain_ga.evolve(config, algorithm.options.network.n_weights, target)
    for generation, (populations, fitness, scores) in enumerate(plain, start=1):
        saved = arrays(out / f"generations/{generation}/population.npz")
        np.testing.assert_allclose(saved["fitnesses"], fitness, rtol=2e-3)
        for agents, suffix in zip(populations, ("", "_discriminator"), strict=False):
            weights, steps = zip(*((agent.weights, agent.steps) for agent in agents), strict=True)
            np.testing.assert_allclose(saved[f"genotypes{suffix}"], weights, atol=1e-5)
            assert column(out, f"num_steps{suffix}")[generation] == pytest.approx(np.mean(steps))
        expected = np.nan if np.isnan(scores).all() else np.nanmean(scores)
        np.testing.assert_allclose(column(out, "score")[generation], expected, rtol=2e-3)


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        *(("Pendulum-v1", settings) for settings in TRANSFERS),
        ("Pendulum-v1", "eval_num_steps=5 mem_transfer=true"),
        ("CartPole-v1", "eval_num_steps=29 env_transfer=true"),
        ("CartPole-v1", ""),
    ],
)
def test_it_equals_one_agent_at_a_time(train, catalog, tmp_path, task, settings):
    words = tiny(task, settings, *["task.episode_len=25"] * ("Cart" in task))
    assert_follows_the_description(train, catalog, tmp_path, words)


@pytest.mark.parametrize(
    "settings", ["", "pop_merge=true mem_transfer=true eval_num_steps=5", TRANSFERS[-1]]
)
def test_imitation_equals_one_pair_at_a_time(train, catalog, tmp_path, settings):
    train(*tiny("Pendulum-v1"), f"out={tmp_path / 'target'}")
    saved = arrays(tmp_path / "target/population.npz")
    best = saved["fitnesses"][:, 0].argmax()
    hidden, (count,), mean, variance = np.split(saved["memories"][best].astype(float), [4, 5, 8])
    target = plain_ga.Agent(saved["genotypes"][best], hidden, count, mean, variance * count)
    words = tiny("Pendulum-v1", settings, f"framework.target={tmp_path / 'target'}", "seed=2")
    assert_follows_the_description(train, catalog, tmp_path / "run", words, target)


@pytest.mark.parametrize("engine", ["simd", "xla"])
def test_a_jax_task_goes_on_as_if_unbroken(train, tmp_path, engine):
    """One mutation, then none: three evaluations of 2 steps are then one of 6, until a reset."""
    words = tiny("toy", "mutation_std=0 env_transfer=true fit_transfer=true", f"engine={engine}")
    train(*words, "framework.eval_num_steps=5", "generations=4", f"out={tmp_path}")
    # With no action, each step gives 1 - 2 * 0.1**2, and each episode lasts its 12 steps.
    np.testing.assert_allclose(column(tmp_path, "fitnesses_mean")[1:], 4.9 * np.arange(1, 5), 1e-6)
    np.testing.assert_allclose(column(tmp_path, "score"), [*[np.nan] * 3, 11.76, np.nan], 1e-6)
    assert column(tmp_path, "total_num_env_steps").tolist() == [0, 50, 100, 150, 200]


def test_the_engines_agree(train, tmp_path):
    words = tiny("toy", "env_transfer=true mem_transfer=true eval_num_steps=7")
    for engine in ("simd", "xla"):
        train(*words, f"engine={engine}", f"out={tmp_path / engine}")
    simd, xla = (arrays(tmp_path / engine / "population.npz") for engine in ("simd", "xla"))
    for name in ("fitnesses", "memories", "genotypes"):
        np.testing.assert_allclose(simd[name], xla[name], atol=1e-3)


@pytest.mark.parametrize("task", [f"{ODD[5:]}:Brittle-v0", "toy"])
def test_a_failed_agent_ranks_last_and_spoils_no_lineage(train, tmp_path, task):
    poison = ["task.poison=reward", "task.poisoned_above=0.4"] * (task == "toy")
    train(
        *tiny(task, "fit_transfer=true mutation_std=0.5 save_interval=1", *poison),
        f"out={tmp_path}",
    )
    assert column(tmp_path, "nonfinite").sum() > 0 and column(tmp_path, "nonfinite").max() < 10
    assert np.isfinite(column(tmp_path, "fitnesses_mean")[1:]).all()
    assert np.isfinite(arrays(tmp_path / "population.npz")["memories"]).all()


@pytest.mark.parametrize(
    ("settings", "points"), [("", [10]), ("save_interval=4 save_first_gen=true", [1, 4, 8, 10])]
)
def test_save_points(train, tmp_path, settings, points):
    train(*tiny("CartPole-v1", settings, "generations=10"), f"out={tmp_path}")
    assert sorted(int(path.name) for path in (tmp_path / "generations").iterdir()) == points


def test_seeds_differ(train, tmp_path):
    train(*tiny("CartPole-v1"), "seed=[1,2]", f"out={tmp_path}")
    one, other = (arrays(tmp_path / seed / "population.npz")["genotypes"] for seed in "12")
    assert not np.isin(one, other).any()


@pytest.mark.slow
def test_the_same_bits_on_three_ranks_and_after_a_resume(train, tmp_path):
    target = shutil.copytree(STORED / "v1" / "Ref-PGA-ME", tmp_path / "target")
    train(*tiny("CartPole-v1"), f"out={tmp_path / 'pole'}")
    pole = f"target={tmp_path / 'pole'}"
    jobs = [
        *(tiny("CartPole-v1", settings) for settings in TRANSFERS),
        tiny("CartPole-v1", pole),
        tiny("CartPole-v1", f"{pole} pop_merge=true {TRANSFERS[-1]}"),
        tiny("hopper_uni", f"target={target} pop_merge=true {TRANSFERS[-1]}"),
        tiny(f"{ODD[5:]}:Careless-v0"),
    ]
    for number, words in enumerate(jobs):
        train(*words, f"out={tmp_path / f'whole{number}'}")
        train(*replace(words, "generations=2"), f"out={tmp_path / f'resumed{number}'}")
    shutil.rmtree(target)  # A run keeps its target.
    resumed = [[*words, f"out={tmp_path / f'resumed{n}'}", "::"] for n, words in enumerate(jobs)]
    run_job(*itertools.chain(*resumed), ranks=3, env=TWO_NODES, forked=True)
    for number in range(len(jobs)):
        assert_same_run(tmp_path / f"whole{number}", tmp_path / f"resumed{number}")
    # Not one agent's weights have travelled.
    assert 0 < column(tmp_path / "resumed0", "bytes_genotypes").max() < 100 * 10


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("framework.population_size=7", "is odd"),
        ("framework.population_size=0", "population_size"),
        ("framework.pop_merge=true", "needs two populations"),
        ("framework.env_transfer=true", "set framework.eval_num_steps"),
        *(
            (f"{task} framework.env_transfer=true framework.eval_num_steps=5", "cannot be saved")
            for task in ("task=Pong-v5", f"{ODD}:Careless-v0")
        ),
        ("task=Acrobat-v1", "Did you mean Acrobot-v1"),
        (f"{ODD}:Unbounded-v0", "must be bounded"),
        ("task=nowhere:Env-v0", "there is no module nowhere"),
        ("task=LunarLander-v3", "cannot be made"),
        ("task=fruit-tree-v0", "has 6 objectives"),
        ("framework.target=nowhere", "framework.target=nowhere"),
        (f"framework.target={STORED}", "no run with a result"),
        (f"framework.target={STORED / 'v1/ME'}", r"shape \[11\] and 3 continuous actions, and"),
        (f"framework.target={STORED / 'v1/ME'} framework.target_cell=99", "no policy at place 99"),
        ("emitter=ME", "has no emitter"),
        ("task.total_steps=5", "means nothing"),
    ],
)
def test_bad_input_is_refused(train, tmp_path, words, message):
    with pytest.raises(Refusal, match=message):
        train("framework=GA", *words.split(), f"out={tmp_path / 'run'}")
    assert list(tmp_path.iterdir()) == []


def test_a_task_with_a_descriptor_and_the_notes_on_length_and_precision(train, tmp_path, capfd):
    words = [w for w in tiny("tests.support.own_envs:towering") if not w.startswith("generations")]
    assert train(*words, f"out={tmp_path}") == 0
    notes = capfd.readouterr().err
    assert "default of 10 generations is too few" in notes and notes.count("float32 cannot") == 1
    assert column(tmp_path, "score")[1:].tolist() == [12 * 2**30] * 10
    assert train(*words, "framework.total_num_gens=11", f"out={tmp_path}") == 0
    assert "too few" not in capfd.readouterr().err
