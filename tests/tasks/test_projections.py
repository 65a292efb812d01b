"""The standard benchmarks, and the defaults that their files give to the other parts."""

import numpy as np
import pytest
import yaml

import refqd_mpi
from benchmarks.projections import objective
from refqd_mpi.config.composition import compose, validate
from refqd_mpi.run.settings import flatten
from tests.support.jobs import arrays, assert_same_run, configure, run_job

TASKS = {"sphere_proj": 0.5, "rastrigin_proj": 0.5, "arm_proj": 0.1}


def settings(catalog, *words):
    return flatten(configure(catalog, *words)[0].model_dump(mode="json"))


def scores(name, genotypes):
    with refqd_mpi.Evaluator(name, settings=[f"task.size={len(genotypes[0])}"]) as evaluate:
        return evaluate(np.float32(genotypes))[:2]


@pytest.mark.usefixtures("world")
def test_values_worked_out_on_paper():
    x = [[value] * 9 for value in (0, 10.24, 2.048, -5.12)]
    for name, at_zero in (("sphere_proj", 91.8367), ("rastrigin_proj", 91.7707)):
        fitness, descriptors = scores(name, x)
        np.testing.assert_allclose(fitness[[0, 2, 3]], [at_zero, 100, 0], atol=1e-4)
        np.testing.assert_allclose(descriptors, np.outer([0, 0.5, 2.048, -5.12], [4, 5]), rtol=1e-6)
    fitness, tips = scores("arm_proj", [[0] * 9, [np.pi / 2] + [0] * 8])
    np.testing.assert_allclose(fitness, [100, 100 * (1 - 8 / 81 * np.pi**2 / 4)], rtol=1e-6)
    np.testing.assert_allclose(tips, [[9, 0], [0, 9]], atol=1e-4)


@pytest.mark.usefixtures("world")
@pytest.mark.parametrize(
    ("name", "size"),
    [*((name, 9) for name in TASKS), ("arm_proj", 100), ("rastrigin_proj", 301)],
)
def test_scores_are_those_that_pyribs_is_given(name, size):
    with refqd_mpi.Evaluator(name, settings=[f"task.size={size}"]) as evaluate:
        genotypes = 10 * evaluate.random_genotypes(300)  # So that many lie beyond the edge.
        found = evaluate(genotypes)
    assert genotypes.std() == pytest.approx(10 * TASKS[name], rel=0.05)
    fitness, descriptors = objective(name, genotypes.astype(float))
    np.testing.assert_allclose(found.fitness, fitness, atol=1e-4)
    np.testing.assert_allclose(found.descriptors, descriptors, atol=3e-4)


@pytest.mark.parametrize(("task", "sigma"), TASKS.items())
def test_the_defaults_are_the_published_settings(catalog, task, sigma):
    line, strategy = {"iso_sigma": sigma, "line_sigma": 0.2}, {"sigma0": sigma}
    annealing = strategy | {"archive_learning_rate": 0.01, "threshold_min": 0}
    published = {"ME": line, "DNS": line, "CMA-ME": strategy, "CMA-MAE": annealing}
    published |= dict.fromkeys(("sep-CMA-MAE", "LM-MA-MAE"), annealing | {"n_emitters": 15})
    # The three tasks share one list of rules, and composing is slow.
    for emitter, own in published.items() if task == "arm_proj" else [("ME", line)]:
        found = settings(catalog, f"task={task}", f"emitter={emitter}")
        assert {name: found[f"emitter.{name}"] for name in own} == own
        shared = ("generations", "framework.grid_shape", "emitter.env_batch_size", "task.size")
        assert [found[key] for key in shared] == [10_000, [100, 100], 540, 100]


def test_every_emitter_that_the_file_names_gets_the_published_budget(catalog):
    rules = yaml.safe_load((catalog.folder / "task" / "sphere_proj.yaml").read_text())["implied"]
    for emitter in {name for rule in rules for name in rule.get("emitters", [])}:
        config, algorithm = configure(catalog, "task=arm_proj", f"emitter={emitter}")
        spent = algorithm.schedule.counts(config.generations)["n_evals"]
        assert spent == pytest.approx(5_400_000, rel=0.005), emitter


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("emitter.iso_sigma=0.005", {"emitter.iso_sigma": 0.005, "emitter.line_sigma": 0.2}),
        ("generations=7", {"generations": 7}),
        ("generations=null", {"generations": None}),
        ("task.total_steps=1e5", {"generations": None, "task.total_steps": 100_000}),
        ("typ=time", {"generations": None}),
        ("typ=dry", {"generations": 10_000}),
        ("framework.n_centroids=64", {"framework.n_centroids": 64, "framework.grid_shape": None}),
        ("framework.grid_shape=[5,4]", {"framework.n_centroids": 20}),
        ("task.size=20", {"task.size": 20, "framework.n_centroids": 10_000}),
    ],
)
def test_what_is_typed_or_filed_wins(catalog, tmp_path, typed, expected):
    file = tmp_path / "job.yaml"
    file.write_text("task: arm_proj\n" + typed.replace("=", ": "))
    for words in (["task=arm_proj", typed], [f"config={file}"]):
        found = settings(catalog, *words)
        assert {key: found[key] for key in expected} == expected


def test_a_typed_batch_changes_the_number_of_strategies(catalog):
    words = ("task=arm_proj", "emitter=sep-CMA-MAE", "emitter.env_batch_size=20")
    assert settings(catalog, *words)["emitter.n_emitters"] is None


def test_a_sweep_gives_each_run_its_own_defaults_and_saves_them(
    command, catalog, tmp_path, monkeypatch
):
    monkeypatch.setattr("refqd_mpi.cli.sweep.Retry.run", lambda _: 0)  # Write, and start nothing.
    words = ["task=arm_proj,sphere_proj", "emitter=ME,CMA-MAE", "framework.n_centroids=64"]
    command("sweep", *words, "task.total_steps=1e5", f"out={tmp_path}")
    sigmas = {}
    for path in tmp_path.rglob("cfg.yaml"):
        config = validate(compose([f"config={path}"], catalog))
        assert (config.generations, config.framework.grid_shape) == (None, None)
        own = config.emitter.model_dump()
        sigmas[config.task.name, own["name"]] = own.get("iso_sigma") or own["sigma0"]
    tasks = ("arm_proj", "sphere_proj")
    assert sigmas == {(task, name): TASKS[task] for task in tasks for name in ("ME", "CMA-MAE")}


@pytest.mark.slow
def test_elites_lie_in_their_boxes_and_ranks_and_resuming_change_no_bit(train, command, tmp_path):
    one, three, words = tmp_path / "one", tmp_path / "three", ("task=arm_proj", "task.size=9")
    assert train(*words, "generations=6", f"out={one}") == 0
    assert train(*words, "generations=3", f"out={three}") == 0
    run_job(f"config={three / 'cfg.yaml'}", "generations=6", ranks=3, forked=True)
    assert_same_run(one, three)
    saved = arrays(one / "archive.npz")
    cells = np.flatnonzero(np.isfinite(saved["fitnesses"]))
    boxes = ((saved["descriptors"][cells].astype(float) + 9) / 18 * 100).astype(int).clip(max=99)
    assert len(cells) > 100
    np.testing.assert_array_equal(boxes @ [100, 1], cells)
    assert command("render", one, f"out={tmp_path / 'arm.gif'}") == 0
