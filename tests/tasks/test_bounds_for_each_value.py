"""Each value of a function's genotype may have a range of its own."""

import math

import numpy as np
import pytest
from PIL import Image

import refqd_mpi
from refqd_mpi.common.errors import Refusal
from refqd_mpi.tasks.functions import VectorTask
from refqd_mpi.tasks.loaded import forget_definitions
from tests.support.jobs import arrays

OWN = "tests.tasks.test_bounds_for_each_value"
FEW = ["framework.grid_shape=[6]", "emitter.env_batch_size=8"]
DESIGN = [(0.001, 0.1), (10, 500), (-90, 90), (0.7, None)]
POWERS = 2.0 ** np.array([-20, 20, 0, 7, -3, 1, 2, 3])
"""Multiplying by these rounds nothing."""
pytestmark = pytest.mark.usefixtures("world", "one_core")


def _task(function=lambda x: (x[0], x[:1]), size=4, **options):
    return refqd_mpi.FunctionTask(
        function=function, size=size, descriptor_bounds=[(-1, 3)], qd_offset=99, **options
    )


def _in_units(units, **options):
    """Return one problem in other units. Its optimum lies beyond the bounds of its first values."""

    def function(genotype):
        x = genotype / units
        loss = np.square(x - [5, -5, 1, 1, 1, 1, 1, 1]).sum()
        return [-loss, x[3]] if "reference_point" in options else -loss, x[2:3]

    bounds = [(-unit, 3 * unit) for unit in units[:-1]] + [(0, None)]
    return _task(function, len(units), bounds=bounds, start_sigma=units / 4, **options)


def _pushing(genotype):
    low, high = np.array([(0.001, 0.1), (10, 500), (-90, 90), (0.7, math.inf)]).T
    assert ((low <= genotype) & (genotype <= high)).all()
    return genotype[0] * 100 - genotype[3], genotype[2:3] / 45 + 1


design = _task(_pushing, bounds=DESIGN)
at_the_edge = _task(_pushing, bounds=DESIGN, start=[0.1, 255, 0, 0.7], start_sigma=[0, 9, 1, 0])
plain, scaled = _in_units(np.ones(8)), _in_units(POWERS)
plain_start, scaled_start = (_in_units(x, start=2 * x) for x in (np.ones(8), POWERS))
plain_two, scaled_two = (_in_units(x, reference_point=(-200, -2)) for x in (np.ones(8), POWERS))

wild = refqd_mpi.Emitter(mutate=lambda parents, rng: rng.normal(parents[0], 1000))
wild_with_state = refqd_mpi.StatefulEmitter(
    init=lambda *_: 0,
    ask=lambda state, *_: (state, None, {}),
    tell=lambda state, *_: state,
    mutate=lambda parents, arrays, i, rng: rng.normal(0, 1000, 4),
)
mixed = refqd_mpi.Mixture(a=(wild, 1), b=(wild_with_state, 1), c=("ME", 1))


def elites(folder):
    saved = arrays(folder / "archive.npz")
    is_filled = np.isfinite(saved["fitnesses"]) if "fitnesses" in saved else ...
    return saved["genotypes"][is_filled]


@pytest.mark.parametrize(
    ("variant", "words"),
    [
        ("", "emitter=ME emitter.iso_sigma=0.1"),
        ("", "emitter=DNS emitter.iso_sigma=0.1"),
        ("", "emitter=Extract-ME emitter.iso_sigma=0.1"),
        ("_two", "emitter=MOME emitter.iso_sigma=0.1"),
        ("", "emitter=CMA-MAE"),
        ("_start", "emitter=CMA-ME emitter.sigma0=0.2"),
        ("_start", "emitter=sep-CMA-MAE"),
        ("", "emitter=LM-MA-MAE emitter.n_emitters=2 emitter.sigma0=0.2"),
        ("", "emitter=MEMES emitter.n_pairs=4 emitter.learning_rate=0.1"),
    ],
)
def test_an_emitter_searches_alike_in_any_units(train, tmp_path, variant, words):
    for name in ("plain", "scaled"):
        task, out = f"task={OWN}:{name}{variant}", f"out={tmp_path / name}"
        assert train(task, *words.split(), *FEW, "generations=20", out) == 0
    found = elites(tmp_path / "plain")
    np.testing.assert_array_equal(elites(tmp_path / "scaled"), found * POWERS)
    assert (found[:, 0].max(), found[:, :-1].min()) == (3, -1) and found[:, -1].min() >= 0


def test_users_emitters_stay_within_the_bounds_as_they_were_written(train, command, tmp_path):
    words = [f"task={OWN}:design", f"emitter={OWN}:mixed"]
    assert train(*words, *FEW, "generations=8", f"out={tmp_path}") == 0
    assert 0.1 - 1e-8 < elites(tmp_path)[:, 0].astype(float).max() <= 0.1  # Not float32's 0.1.
    assert command("doctor", *words) == 0

    cell = int(arrays(tmp_path / "archive.npz")["fitnesses"].argmax())
    assert command("render", tmp_path, f"cell={cell}", f"out={tmp_path / 'bars.gif'}") == 0
    with Image.open(tmp_path / "bars.gif") as picture:
        red, _, blue = np.array(picture.convert("RGB"), int).transpose(2, 0, 1)
    heights = (red - blue > 100).sum(axis=0)[[70, 210, 350]]
    low, high = np.array(DESIGN[:3]).T
    shares = (arrays(tmp_path / "archive.npz")["genotypes"][cell, :3] - low) / (high - low)
    np.testing.assert_allclose(heights / heights[0], shares, atol=0.02)


def test_the_first_genotypes_fill_finite_ranges_or_lie_around_the_start():
    with refqd_mpi.Evaluator(f"{OWN}:design") as evaluate:
        genotypes = evaluate.random_genotypes(2000)
    low, high = np.array(DESIGN[:3]).T
    shares = np.quantile((genotypes[:, :3] - low) / (high - low), [0, 0.25, 1], axis=0)
    np.testing.assert_allclose(shares.T, [[0, 0.25, 1]] * 3, atol=0.03)
    np.testing.assert_allclose(np.quantile(genotypes[:, 3], [0, 0.84]), [0.7, 1.7], atol=0.1)
    with refqd_mpi.Evaluator(f"{OWN}:at_the_edge") as evaluate:
        genotypes = evaluate.random_genotypes(2000)
        assert np.isfinite(evaluate(genotypes[:4]).fitness).all()
    np.testing.assert_allclose(genotypes.std(axis=0, dtype=float), [0, 9, 1, 0], 0.06, 1e-9)


def test_a_run_does_not_resume_with_other_ranges(train, tmp_path, monkeypatch):
    words = [f"task={OWN}:design", *FEW, f"out={tmp_path}"]
    assert train(*words, "generations=0") == 0
    monkeypatch.setattr(f"{OWN}.design", _task(bounds=[*DESIGN[:3], (0.7, 2)]))
    forget_definitions()
    with pytest.raises(Refusal, match="bounds for each value"):
        train(*words, "generations=1", "resume=force-allow")


def test_only_a_range_that_float32_cannot_resolve_gets_a_note(monkeypatch):
    monkeypatch.setattr(f"{OWN}.design", _task(bounds=[(0, 1e-9), (1e6, 1e6 + 1), None, (5, None)]))
    forget_definitions()
    (note,) = VectorTask.model_validate({"name": f"{OWN}:design"}).notes()
    assert "from 1000000 to 1000001" in note


@pytest.mark.parametrize(
    ("bounds", "limits"),
    [
        ((0, 5), (0, 5)),
        ((None, 5), (-math.inf, 5)),
        ([(0, 1), (10, 500)], ((0, 10), (1, 500))),
        (np.array([[0, 9], [-5, 5]]), ((0, -5), (9, 5))),  # As lows and highs, it would be wrong.
        ([None, [0, 1]], ((-math.inf, 0), (math.inf, 1))),
    ],
)
def test_two_values_take_one_pair_or_two(bounds, limits):
    assert _task(size=2, bounds=bounds).limits == limits


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 2, "bounds": ([0, 10], [1, 500])}, "could mean .* or .* a tuple for each value"),
        ({"size": 2, "bounds": np.array([[0, 10], [1, 500]])}, "could mean"),
        ({"bounds": (np.zeros(4), np.ones(4))}, r"list\(zip\(lows, highs\)\)"),
        ({"bounds": DESIGN[:3]}, "bounds has 3 entries, and size is 4$"),
        ({"bounds": iter(DESIGN)}, "or a list of those"),
        ({"bounds": [*DESIGN[:3], (1, 1)]}, r"bounds\[3\] should be"),
        ({"bounds": [*DESIGN[:3], (0, 1e300)]}, r"bounds\[3\] is too large"),
        ({"bounds": [*DESIGN[:3], (1, 1 + 1e-9)]}, "too narrow"),
        ({"bounds": DESIGN, "start": 0.05}, r"start\[1\] is 0.05, outside its bounds \(10, 500\)"),
        ({"bounds": DESIGN, "start_sigma": [1, 2]}, "or 4 of them"),
        ({"bounds": [(0, 1)] * 4, "start_sigma": [1] * 4}, "no start"),
    ],
)
def test_a_wrong_definition_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        _task(**options)
