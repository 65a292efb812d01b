"""Real MPI jobs with uneven times: who plays a child changes no result, and the slow get less."""

import functools

import numpy as np
import pytest

from refqd_mpi.evaluator.dealing import RESERVE
from tests.cluster.test_transports import OPEN_MPI
from tests.support import uneven
from tests.support.jobs import TWO_NODES, arrays, run_job
from tests.support.requirements import needs
from tests.support.uneven import N

pytestmark = pytest.mark.slow

LAYOUTS = {
    "2 ranks": {"ranks": 2},
    "3 ranks": {"ranks": 3},
    "2 nodes": {"ranks": 4, "env": TWO_NODES},
    "a rank a node": {"ranks": 2, "env": TWO_NODES},
    "Open MPI": {"ranks": 3, **OPEN_MPI},
}
WITH_NEIGHBOURS = [*list(LAYOUTS)[:3], pytest.param("Open MPI", marks=needs("mpirun.openmpi"))]
"""Those in which rank 0 shares its node."""


@pytest.fixture(scope="module")
def found(world, tmp_path_factory):
    """Gives a layout's findings, and runs its job when they are first asked for."""

    @functools.cache
    def findings(layout):
        folder = tmp_path_factory.mktemp("uneven")
        if layout == "alone":
            return uneven.findings(world, folder)
        program = ("-m", uneven.__name__)
        run_job(folder, **LAYOUTS[layout], program=program, forked=layout != "Open MPI")
        return arrays(folder / "found.npz")

    return findings


@pytest.mark.parametrize("layout", [*WITH_NEIGHBOURS, "a rank a node"])
def test_the_bits_are_those_of_one_rank(found, layout):
    assert found(layout).keys() == found("alone").keys()
    for name, values in found("alone").items():
        if name.endswith("/ranks"):
            assert len(np.unique(found(layout)[name])) == LAYOUTS[layout]["ranks"], name
        else:
            np.testing.assert_array_equal(found(layout)[name], values, name, strict=True)


def test_threads_and_queues_change_nothing_but_chunks_would(found):
    dealt, queued, threads, chunks = (
        found("alone")[f"{case}/store"] for case in ("dealt", "queued", "threads", "chunks")
    )
    assert (dealt == queued).all() and (dealt == threads).all() and (dealt != chunks).any()
    assert (found("alone")["dealt/lengths"] == np.arange(N) % 4).all()


def test_what_is_built_or_fetched_is_what_was_played(found):
    built, fetched = (found("alone")[f"threads/{name}"] for name in ("built", "fetched"))
    np.testing.assert_array_equal(built.sum(axis=1), found("alone")["threads/fitness"][-1])
    np.testing.assert_array_equal(fetched, built[uneven.WANTED])


@pytest.mark.parametrize("layout", WITH_NEIGHBOURS)
def test_the_others_empty_the_queues_while_rank_0_is_in_one_call(found, layout):
    counts = np.bincount(found(layout)["root held/ranks"])
    assert counts[0] == N // len(counts) // RESERVE


def test_a_free_node_takes_children_from_a_slow_one(found):
    assert np.isin(found("2 nodes")["node held/ranks"], [0, 2]).sum() > N // 2


def test_a_node_that_needs_four_times_the_cpu_time_is_soon_dealt_less(found):
    first, *_, last = np.isin(found("2 nodes")["dealt/ranks"], [1, 3]).sum(axis=1)
    assert abs(first - N // 2) <= 2
    assert N // 10 < last < N // 3


def test_a_busy_rank_0_is_dealt_nothing(found):
    plays = (found("3 ranks")["dealt/ranks"] == 0).any(axis=1)
    assert plays.tolist() == [True, False, True] * 2
