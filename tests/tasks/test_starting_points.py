"""A function may be unbounded, and may have a starting point."""

import math

import numpy as np
import pytest

import refqd_mpi
from refqd_mpi.tasks.functions import VectorTask
from tests.support.jobs import arrays

OWN = "tests.tasks.test_starting_points"
SETTINGS = ("framework.grid_shape=[8,8]", "emitter.env_batch_size=60", "out=run")
START = [30.0, -20.0, 0.25]


def _task(function=lambda x: (-np.abs(x[2] - 100), np.sin(x[:2])), **options):
    return refqd_mpi.FunctionTask(
        function=function, size=3, descriptor_bounds=[(-1, 1)] * 2, qd_offset=200, **options
    )


free = _task(bounds=None)
free_in_jax = _task(lambda x: (x[2], x[:2] / (1 + abs(x[:2]))), bounds=None, jit=True)
started = _task(bounds=(-math.inf, math.inf), start=np.array(START), start_sigma=0.5)
boxed = _task(bounds=(-50, 50), start=START)
positive = _task(bounds=(0, math.inf), start=0.5)
needle = _task(
    lambda x: (1.0 if x.tolist() == START else np.nan, x[:2] / 30), bounds=None, start=START
)
too_far = _task(bounds=None, start=1e6)


@pytest.mark.usefixtures("world")
@pytest.mark.parametrize(
    ("name", "mean", "sigma"), [("free", 0, 1), ("started", START, 0.5), ("boxed", START, 5)]
)
def test_the_first_genotypes_are_normal_around_the_start(name, mean, sigma):
    with refqd_mpi.Evaluator(f"{OWN}:{name}") as evaluate:
        normals = (evaluate.random_genotypes(2000) - mean) / sigma
    np.testing.assert_allclose([normals.mean(0), normals.std(0)], [[0] * 3, [1] * 3], atol=0.08)


@pytest.mark.usefixtures("write")
def test_the_start_itself_is_evaluated(train):
    assert train(f"task={OWN}:needle", *SETTINGS, "generations=0") == 0
    saved = arrays("run/archive.npz")
    assert saved["genotypes"][np.isfinite(saved["fitnesses"])].tolist() == [START]


@pytest.mark.usefixtures("write")
@pytest.mark.parametrize(
    ("name", "emitter"),
    [
        ("free", ["emitter.iso_sigma=3"]),
        ("positive", ["emitter.iso_sigma=3"]),
        ("free", ["emitter=CMA-MAE", "emitter.sigma0=3"]),
        ("positive", ["emitter=MEMES", "emitter.learning_rate=3", "emitter.n_pairs=2"]),
    ],
)
def test_only_finite_bounds_clip(train, command, name, emitter):
    assert train(f"task={OWN}:{name}", *SETTINGS, *emitter, "generations=30") == 0
    saved = arrays("run/archive.npz")
    genotypes = saved["genotypes"][np.isfinite(saved["fitnesses"])]
    assert genotypes[:, 2].max() > 20
    assert genotypes.min() == 0 if name == "positive" else genotypes.min() < -3
    assert command("render", "run", "out=bars.gif") == 0


@pytest.mark.parametrize("name", ["free", "free_in_jax", "started", "positive"])
def test_the_doctor_is_content_and_the_task_has_a_fingerprint(command, capsys, name):
    assert command("doctor", f"task={OWN}:{name}") == 0
    assert "FAIL" not in capsys.readouterr().out
    task = VectorTask.model_validate({"name": f"{OWN}:{name}"})
    assert task.fingerprint() and not task.notes()


def test_a_start_too_large_for_its_noise_gets_a_note():
    (note,) = VectorTask.model_validate({"name": f"{OWN}:too_far"}).notes()
    assert "genotypes are float32" in note


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": (1, -math.inf)}, "pair or None"),
        ({"bounds": (0, math.nan)}, "pair or None"),
        ({"start": [0.5, 0.5]}, "one number or 3 of them"),
        ({"start": "0.5"}, "one number or 3 of them"),
        ({"start": 2}, r"outside the bounds \(0, 1\); widen them, or set bounds=None"),
        ({"bounds": None, "start": [0, 1e39, 0]}, "start should be finite"),
        ({"bounds": None, "start": math.nan}, "start should be finite"),
        ({"start": 0, "start_sigma": -1}, "start_sigma should be"),
        ({"start_sigma": 1}, "no start"),
    ],
)
def test_a_wrong_definition_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        _task(**options)
