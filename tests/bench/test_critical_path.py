"""The critical path, against cases worked out on paper. It is CPU time, so load does not matter."""

import contextlib
import json
from types import SimpleNamespace

import pytest

from refqd_mpi.bench.cores import ranks_with_own_cores, unshared
from refqd_mpi.bench.critical_path import TimedEvaluator
from refqd_mpi.cluster.clock import PathClock
from refqd_mpi.cluster.placement import place
from refqd_mpi.cluster.resources import Resources
from tests.cluster.test_placement import cards
from tests.support.jobs import run_job


@pytest.fixture
def work(monkeypatch):
    """Spend CPU seconds without taking any."""
    spent = []
    monkeypatch.setattr("time.process_time", lambda: sum(spent))
    return spent.append


def having(*cores, gpus=()):
    return [Resources("host", "cpu", list(own), None, cards(gpus), 13, 1, 1) for own in cores]


@pytest.mark.slow
def test_five_ranks_on_one_core_follow_the_slowest():
    found = json.loads(run_job(ranks=5, program=("-m", "tests.support.burning")).stdout)
    expected = {
        "broadcast": [2, 2, 3, 2, 2],  # The root waits for no one, and rank 2 came later still.
        "gather": [4] * 5,  # Rank 3's 2 + 2. Rank 1's sleep is no work.
        "barrier": [6] * 5,
        "exchange": [6, 8, 8, 7, 6],  # From rank 3 to 2 to 1.
        "all_gather": [9] * 5,
        "gather_uneven": [10] * 5,
    }
    assert found == {name: pytest.approx(ticks, abs=0.4) for name, ticks in expected.items()}


def test_a_wait_takes_no_time_but_keeps_what_it_hears(work):
    clock = PathClock()
    work(1)
    with clock.waiting():
        work(50)
    clock.catch_up(0.5)
    assert clock.now() == 1
    with clock.waiting():
        work(50)
        clock.catch_up(3)
    work(1)
    assert clock.now() == 4


def test_the_phases_are_the_evaluators_calls(work):
    clock = PathClock()
    evaluator = SimpleNamespace(
        submit=lambda: work(1),
        collect=lambda: clock.catch_up(clock.now() + 2),
        commit=work,
        learning=lambda: contextlib.nullcontext("the team"),
        genotypes="the store",
    )
    timed = TimedEvaluator(evaluator, clock)
    for _ in range(2):
        work(100)
        timed.submit()
        with timed.learning() as team:
            work(20)
        timed.collect()
        timed.commit(7)
        work(200)
        assert timed.take_seconds() == {"evaluate": 3, "store": 7, "train": 20, "alone": 300}
    assert (team, timed.genotypes) == ("the team", "the store")


@pytest.mark.parametrize(
    ("nodes", "cores", "count"),
    [
        ([[0, 1, 2, 3]], [[0, 1]] * 4, 2),
        ([[0, 1, 2]], [[0, 1, 2]] * 3, 3),
        ([[0, 1, 2]], [[0], [0], [1, 2, 3]], 1),
        ([[0, 2, 4], [1, 3, 5]], [[0, 1]] * 6, 4),
    ],
)
def test_the_first_ranks_that_have_a_core_each(nodes, cores, count):
    assert ranks_with_own_cores(nodes, having(*cores)) == count


def test_a_few_ranks_take_neither_the_cores_nor_the_gpus_of_the_idle_ones():
    real, nodes = having(*[range(16)] * 4, gpus="abcd"), [[0, 1, 2, 3]]
    (alone,) = place("cpu", [[0]], unshared(real, place("cpu", nodes, real))[:1], "in turn")
    assert (alone.threads, alone.learner_threads) == (1, 1)
    two = place("gpu", [[0, 1]], unshared(real, place("gpu", nodes, real))[:2])
    assert [(rank.gpus, rank.threads) for rank in two] == [([0], 4), ([1], 4)]
