"""The cost model, on an imaginary cluster whose times are worked out on paper."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from refqd_mpi.bench.cost_model import Dealing, Wire
from refqd_mpi.bench.results import Point
from refqd_mpi.bench.scaling import conclude, sizes_to_time
from refqd_mpi.evaluator.dealer import Dealer
from refqd_mpi.evaluator.pieces import Pieces, number_chunks

FREE = Wire(latency=0, bytes_per_second=np.inf)


def busiest(ranks, batch, chunk_size=10, overlap=False):
    costly = np.zeros(batch, bool)
    pieces = Pieces(number_chunks(costly, chunk_size), costly, 1)
    dealer = Dealer([list(range(ranks))], np.ones(ranks, int))
    return np.bincount(dealer.deal(pieces, {0: np.inf} if overlap else {}).players).max()


def timed(series, ranks, batch, learner, overlap):
    """A child takes 10 ms to play, 0.1 ms in the archive, and returns 1,000 bytes."""
    playing, root = 0.05 + 0.01 * busiest(ranks, batch, overlap=overlap), 1e-4 * batch
    if is_hidden := overlap and ranks > 1:
        playing = max(0, playing - learner)
    remote = batch if is_hidden else batch - batch / ranks
    return Point(
        series=series,
        job="imagined",
        ranks=ranks,
        threads=ranks,
        batch=batch,
        seconds=playing + root + learner,
        phases={"ask": root, "evaluate": playing, "commit": 0, "train": learner},
        store_seconds=0,
        live_steps=0,
        bytes={"genotypes": 24 * batch * (ranks > 1), "context": 0, "results": 1000 * remote},
        weight_bytes=0,
    )


def points(learner=0.0, overlap=False):
    return [
        timed(series, *size, learner, overlap) for series, size in sizes_to_time([1, 2, 4], 80, 10)
    ]


def outlook(scaling, series, ranks):
    (found,) = (own for own in scaling.predictions(series) if own.ranks == ranks)
    return pytest.approx(found.seconds, rel=1e-4), found.bottleneck


@given(st.integers(1, 12), st.integers(1, 300), st.just(1) | st.integers(1, 20), st.booleans())
def test_the_busiest_rank_is_that_of_the_real_dealing(ranks, batch, chunk_size, overlap):
    expected = busiest(ranks, batch, chunk_size, overlap)
    assert Dealing(chunk_size, overlap).busiest(ranks, batch) == expected


def test_further_evaluations_keep_more_ranks_busy_than_the_children_would():
    measured = [timed(series, *size, 0, False) for series, size in sizes_to_time([1, 2], 16, 32)]
    for point in measured:  # Each child has 64 samples, and an evaluation takes 10 ms.
        point.phases["evaluate"] = 0.01 * 65 * point.batch / point.ranks
    scaling = conclude(measured, Dealing(1, False, extra_per_child=64), FREE)
    assert outlook(scaling, "strong", 256) == (0.01 * (1 + 4) + 16e-4, "building and playing")


def test_each_bottleneck_is_named_where_it_binds():
    plain = conclude(points(), Dealing(10, False), FREE)
    assert outlook(plain, "strong", 8) == (0.15 + 0.008, "building and playing")
    assert outlook(plain, "strong", 1024) == (0.15 + 0.008, "too few chunks")
    assert outlook(plain, "weak", 64) == (0.85 + 0.512, "building and playing")
    assert outlook(plain, "weak", 1024) == (0.85 + 8.192, "the archive")
    learning = conclude(points(learner=0.3), Dealing(10, False), FREE)
    assert outlook(learning, "strong", 8) == (0.15 + 0.008 + 0.3, "the learner")


def test_overlap_hides_the_shorter_of_playing_and_learning():
    scaling = conclude(points(0.3, overlap=True), Dealing(10, True), FREE)
    assert outlook(scaling, "strong", 1) == (0.85 + 0.008 + 0.3, "building and playing")
    assert outlook(scaling, "strong", 2) == (0.85 + 0.008, "building and playing")
    assert outlook(scaling, "strong", 16) == (0.3 + 0.008, "the learner")


def test_a_team_shortens_the_learner_by_amdahls_law_up_to_its_limit():
    sizes = sizes_to_time([1, 2, 4], 80, 10)
    shared = [timed(series, *size, 0.2 + 0.8 / size.ranks, False) for series, size in sizes]
    scaling = conclude(shared, Dealing(10, False, learner_ranks=8), FREE)
    assert outlook(scaling, "strong", 8) == (0.15 + 0.008 + 0.3, "the learner")
    assert outlook(scaling, "strong", 64) == (0.15 + 0.008 + 0.3, "the learner")


def test_with_overlap_a_team_plays_once_it_has_trained():
    sizes = sizes_to_time([1, 2, 4], 80, 10)
    shared = [timed(series, *size, 0.2 + 0.8 / size.ranks, True) for series, size in sizes]
    scaling = conclude(shared, Dealing(10, True, learner_ranks=8), FREE)
    assert outlook(scaling, "strong", 1) == (0.85 + 1 + 0.008, "the learner")
    assert outlook(scaling, "strong", 2) == (0.45 + 1 / 2 + 0.008, "the learner")
    assert outlook(scaling, "strong", 8) == (0.3 + 0.008, "the learner")


def test_where_ranks_share_cores_the_model_goes_by_the_critical_path():
    crowded = points(learner=0.3)
    for point in (point for point in crowded if point.ranks > 1):
        ask, evaluate, _, train = point.phases.values()
        point.critical_phases = {"evaluate": evaluate, "store": 0, "train": train, "alone": ask}
        point.shares_cores, point.phases = True, dict.fromkeys(point.phases, 99.0)
    scaling = conclude(crowded, Dealing(10, False), FREE)
    assert outlook(scaling, "strong", 8) == (0.15 + 0.008 + 0.3, "the learner")


def test_a_slow_wire_binds_once_all_results_come_over_it():
    wire = Wire(latency=1e-3, bytes_per_second=1e6)

    def network(ranks, batch):
        depth = np.log2(ranks)
        return 8e-3 * depth + (24 * batch * depth + 1000 * (batch - batch / ranks)) / 1e6

    slowed = points()
    for point in slowed:
        point.phases["evaluate"] += network(point.ranks, point.batch)
    scaling = conclude(slowed, Dealing(10, False), wire)
    assert outlook(scaling, "weak", 64) == (0.85 + 0.512 + network(64, 5120), "the network")


def test_the_run_that_checks_the_model_has_no_say_in_it():
    *fitted, check = points()
    assert check.series == "held out" and check.batch > max(point.batch for point in fitted)
    seconds, check.phases["evaluate"] = check.seconds, 99.0
    (expected,) = conclude([*fitted, check], Dealing(10, False), FREE).predictions("held out")
    assert expected.seconds == pytest.approx(seconds)
