"""The evaluator returns whatever fields a rollout declares, and needs no task for that."""

import numpy as np
import pytest

from refqd_mpi.evaluator import gathering
from refqd_mpi.evaluator.evaluator import RolloutFailed
from refqd_mpi.evaluator.rollout import Evaluations, declare_fields
from tests.support import plain_rollout
from tests.support.jobs import arrays, run_job
from tests.support.plain_rollout import FIELDS, N, evaluate, findings, start

SIZES = {"declared": 1, "busy": 1, "transitions": 1, "first": 1, "learned": 1, "pieces": 1}
SIZES |= {"changed": 3, "relearned": 3}


@pytest.fixture(scope="module", params=[1, pytest.param(3, marks=pytest.mark.slow)])
def found(request, world, tmp_path_factory):
    if request.param == 1:
        return findings(world)
    path = tmp_path_factory.mktemp("fields") / "found.npz"
    run_job(path, ranks=request.param, program=("-m", plain_rollout.__name__), forked=True)
    return arrays(path)


def expected(descriptor_size):
    return {
        "fitness": np.float32([[i, np.nan if i == 4 else 2 * i] for i in range(N)]),
        "descriptors": np.float32([[-i] * descriptor_size for i in range(N)]),
        "steps": np.int32([i % 3 for i in range(N)]),
        "extras/third": np.float64([i / 3 for i in range(N)]),
        "extras/tag": np.int64([[2**60 + i, i] for i in range(N)]),
    }


def test_every_field_keeps_its_type_and_values_in_the_childrens_order(found):
    for case, size in SIZES.items():
        for name, values in expected(size).items():
            np.testing.assert_array_equal(found[f"{case}/{name}"], values, case, strict=True)


def test_a_known_layout_takes_one_gather_and_a_new_one_takes_two(found):
    gathers = int(found["ranks"] > 1)  # A rank that is alone needs none.
    for case in ("declared", "busy", "learned", "relearned"):
        assert found[f"{case}/calls"].tolist() == ["Gather"] * gathers
    for case in ("first", "changed"):
        assert found[f"{case}/calls"].tolist().count("Gather") == 2 * gathers


def test_an_episode_that_failed_in_one_objective_has_no_transitions(found):
    assert found["episodes"] == "[[], [1], [2, 2], [], [], [5, 5], [], [7], [8, 8], [], [10]]"


def test_large_results_are_gathered_in_pieces(found):
    """The longest share is a header and four records, and a piece holds two records."""
    assert found["pieces/calls"].tolist() == ["Gather"] * 3 * int(found["ranks"] > 1)


def test_the_first_results_keep_their_extras(world):
    evaluator = start(world, FIELDS)
    columns = evaluate(evaluator).first(3).columns
    evaluator.close()
    np.testing.assert_equal(columns, {name: rows[:3] for name, rows in expected(1).items()})


@pytest.mark.parametrize(
    "fields",
    [
        declare_fields((np.float32, (2,)), 1, third=np.float64),
        declare_fields((np.float32, (2,)), 2, third=np.float64, tag=(np.int64, (2,))),
    ],
)
def test_results_that_differ_from_the_declaration_are_not_dropped_or_broadcast(world, fields):
    evaluator = start(world, fields)
    with pytest.raises(RolloutFailed, match="should return the fields"):
        evaluate(evaluator)
    evaluator.close()


def test_negative_steps_are_an_error_and_not_taken_for_a_signal(world):
    found = Evaluations(np.zeros(1), np.zeros((1, 0)), np.array([gathering.NEW_LAYOUT]), [])
    with pytest.raises(ValueError, match="steps is negative"):
        gathering.Gatherer(world, None).check(found, 1)
