"""Pieces, and the arithmetic of dealing them, against plain loops and brute force."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from refqd_mpi.evaluator.dealer import Dealer
from refqd_mpi.evaluator.dealing import cut_queue, deal
from refqd_mpi.evaluator.pieces import Pieces, number_chunks, number_groups

FLAGS = st.lists(st.booleans(), min_size=1, max_size=60).map(np.array)
PLAYERS = st.lists(st.tuples(st.integers(0, 20), st.integers(1, 4)), min_size=1, max_size=3)


def end_of(players, seconds, starts, slowness):
    work = np.bincount(players, seconds, len(starts))
    return (starts + work * slowness)[work > 0].max()


def best_end(seconds, starts, slowness):
    ways = itertools.product(range(len(starts)), repeat=len(seconds))
    return min(end_of(way, seconds, starts, slowness) for way in ways)


def batch(n_costly, n_cheap, group_size=1):
    costly = np.arange(n_costly + n_cheap) >= n_cheap
    return Pieces(number_groups(costly.astype(int), costly, [1, group_size]), costly, 512)


def taught(nodes, plain, costly=0.0, threads=1, slowness=1):
    """Return a dealer that has seen five evaluations with these seconds for a child."""
    n_ranks = sum(map(len, nodes))
    dealer = Dealer(nodes, np.broadcast_to(threads, n_ranks))
    for _ in range(5):
        seconds = np.outer(np.broadcast_to(slowness, n_ranks), [10 * plain, 5 * costly])
        dealer.costs.learn(np.tile([10, 5 * (costly > 0)], (n_ranks, 1)), seconds)
    return dealer


@given(FLAGS, st.integers(1, 9), st.integers(1, 2))
def test_chunks_take_the_costly_matches_in_turn_and_then_the_others(costly, size, match_size):
    n_chunks = -(-len(costly) // size)
    in_turn = sorted(range(len(costly)), key=lambda match: not costly[match])
    expected = [in_turn.index(match) % n_chunks for match in range(len(costly))]
    numbers = number_chunks(costly.repeat(match_size), size, match_size)
    assert numbers.tolist() == np.repeat(expected, match_size).tolist()


@given(st.lists(st.integers(0, 2), min_size=1, max_size=90).map(np.array), st.integers(1, 9))
def test_each_costly_operator_has_its_own_groups_and_a_cheap_child_is_alone(operators, size):
    first, second, cheap = (np.flatnonzero(operators == number) for number in (0, 2, 1))
    n_groups = min(len(first), 8 * -(-len(first) // (8 * size)))
    expected = [*(np.array_split(first, n_groups) if n_groups else ()), *second, *cheap]
    numbers = number_groups(operators, operators != 1, [size, 5, 1])
    assert [np.flatnonzero(numbers == i).tolist() for i in range(numbers.max() + 1)] == [
        np.ravel(children).tolist() for children in expected
    ]


@given(FLAGS, st.integers(1, 5), st.integers(1, 9), st.integers(1, 5))
def test_pools_hold_whole_pieces_and_give_every_thread_work(chosen, size, at_once, n_threads):
    numbers = number_chunks(np.zeros(size * len(chosen), bool), size)
    pieces = Pieces(numbers, numbers < 0, at_once)
    pieces.pools_of(~chosen[numbers], n_threads)  # What it remembers of this must not show.
    pools = pieces.pools_of(chosen[numbers], n_threads)
    found = [part.tolist() for pool in pools for part in np.split(pool.children, pool.ends)[:-1]]
    assert sorted(found) == [np.flatnonzero(numbers == i).tolist() for i in np.flatnonzero(chosen)]
    assert all(0 < len(pool.ends) <= at_once for pool in pools)
    assert len(pools) == chosen.sum() or len(pools) % n_threads == 0


@given(st.integers(1, 6), st.integers(1, 9), PLAYERS)
def test_no_way_to_deal_like_pieces_ends_sooner(n, length, players):
    seconds, (starts, slowness) = np.full(n, length / 7), np.transpose(players)
    end = end_of(deal(seconds, starts, slowness), seconds, starts, slowness)
    assert end == pytest.approx(best_end(seconds, starts, slowness))


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6).map(np.array), st.integers(1, 3))
def test_unlike_pieces_end_within_grahams_bound(seconds, n_players):
    starts, slowness = np.zeros(n_players), np.ones(n_players)
    end = end_of(deal(seconds, starts, slowness), seconds, starts, slowness)
    assert end <= (4 - 1 / n_players) / 3 * best_end(seconds, starts, slowness) + 1e-9


@given(st.integers(0, 3000), st.integers(1, 50), st.integers(1, 20))
def test_takes_cover_the_queue_and_shrink(n_pieces, n_threads, least):
    bounds = cut_queue(n_pieces, n_threads, least)
    sizes = np.diff(bounds)
    assert (bounds[0], bounds[-1]) == (0, n_pieces)
    assert (sizes > 0).all() and (np.diff(sizes) <= 0).all()
    assert (sizes <= np.maximum(least, (n_pieces - bounds[:-1]) / (7 * n_threads))).all()
    assert len(sizes) <= n_threads * min(70, n_pieces / (least * n_threads) + 1)
    # If all pieces take equally long, the threads take in turn, and none is left with more.
    assert np.ptp(np.bincount(np.arange(len(sizes)) % n_threads, sizes, n_threads)) <= 1


@pytest.mark.parametrize("n_ranks", [2, 8])
@pytest.mark.parametrize("sizes", [(49, 51, 8), (49, 51, 1), (64, 192, 1)])
@pytest.mark.parametrize("is_taught", [False, True])
def test_gradient_children_are_spread_evenly_over_all_ranks(n_ranks, sizes, is_taught):
    nodes, pieces = [list(range(n_ranks))], batch(*sizes)
    dealer = taught(nodes, 1e-3, 0.05) if is_taught else Dealer(nodes, np.ones(n_ranks, int))
    players = dealer.deal(pieces, {}).players
    gradient = np.bincount(players[pieces.costly], minlength=n_ranks)
    assert np.ptp(gradient) <= 1
    cheap = np.bincount(players[~pieces.costly], minlength=n_ranks)
    assert cheap[gradient.argmax()] < cheap.max() or np.ptp(gradient) == np.ptp(cheap) == 0


def test_ranks_that_train_first_play_what_still_fits():
    dealer, pieces = taught([[0, 1, 2, 3]], 0.01), batch(0, 100)
    assert dealer.seconds_alone(pieces) == pytest.approx(1)

    def shares(head_starts):
        return np.bincount(dealer.deal(pieces, head_starts).players, minlength=4).tolist()

    assert shares({0: 0.2, 1: 0.2}) == [15, 15, 35, 35]
    assert shares({0: 0.6, 1: np.inf}) == [0, 0, 50, 50]
    assert shares(dict.fromkeys(range(4), np.inf)) == [25] * 4


def test_slower_nodes_and_ranks_with_fewer_threads_get_less():
    def shares(**differences):
        dealer = taught([[0, 2], [1, 3]], 0.01, **differences)
        return np.bincount(dealer.deal(batch(0, 120), {}).players).tolist()

    assert shares(slowness=[1, 3, 1, 3]) == [45, 15, 45, 15]
    assert shares(slowness=[1, 1.04, 1, 1.04]) == shares(slowness=[1, 1, 2, 2]) == [30] * 4
    assert shares(threads=[3, 1, 1, 1]) == [60, 20, 20, 20]


def test_one_evaluation_that_compiles_does_not_mislead():
    dealer, counts = Dealer([[0], [1]], np.ones(2, int)), np.array([[10, 5], [10, 5]])
    for seconds in ([[9, 9], [99, 99]], [[1, 2], [1, 2]]):
        dealer.costs.learn(counts, np.array(seconds))
        assert dealer.costs.slowness.tolist() == [1, 1]
    assert (dealer.costs.plain_seconds, dealer.costs.costly_seconds) == (0.1, 0.4)


def test_only_children_that_take_a_while_are_queued_and_no_more_than_allowed():
    def players(seconds, most_queued, head_starts=()):
        dealer = taught([[0, 1], [2, 3]], seconds)
        return dealer.deal(batch(0, 400), dict(head_starts), most_queued).players.tolist()

    assert min(players(1e-5, 1.0)) == min(players(1.0, 0.0)) == 0
    assert [players(1.0, 1.0).count(player) for player in (0, 3, ~0, ~1)] == [12, 12, 176, 176]
    assert sum(player < 0 for player in players(1.0, 0.1)) == 40
    assert 0 not in players(1.0, 1.0, {0: 5.0})
