"""The arithmetic of dealing: which player gets which piece, so that all end together."""

import heapq

import numpy as np

RESERVE = 8
"""Where times are uneven, a thread takes at once only one part in so many of its fair share."""


def count_chunks(n_children: int, chunk_size: int) -> int:
    """Return how many chunks the children need, of which the last may be partly filled."""
    return -(-n_children // chunk_size)


def deal(seconds: np.ndarray, starts: np.ndarray, slowness: np.ndarray) -> np.ndarray:
    """Return each piece's player. The longest go first, each to the player that ends it soonest.

    This is Graham's rule, but for all pieces of one length at once. Ties go to the first player.

    Args:
        seconds: (pieces,) positive times, of few different values.
        starts: when each of the (players,) can begin. At least one must be finite.
        slowness: the (players,) factors by which each takes longer.
    """
    players, ends = np.empty(len(seconds), np.intp), starts.astype(float)
    for length in np.unique(seconds)[::-1]:
        alike = np.flatnonzero(seconds == length)
        counts = _share_out(len(alike), ends, length * slowness)
        ends += counts * length * slowness
        # Neighbours often have one emitter and so like episodes, so each player gets some of all.
        turns = (np.arange(len(alike)) % len(ends)).astype(np.min_scalar_type(len(ends)))
        players[alike[np.argsort(turns, kind="stable")]] = np.repeat(np.arange(len(ends)), counts)
    return players


def _share_out(n: int, starts: np.ndarray, each: np.ndarray) -> np.ndarray:
    """Return how many of n like pieces each player gets, given its start and its time for one."""
    order = np.argsort(starts)
    # When all would end if pieces could be cut. Fewer pieces than players are left after that.
    end = np.min((n + np.cumsum((starts / each)[order])) / np.cumsum(1 / each[order]))
    counts = (np.maximum(end - starts, 0) / each).astype(np.intp)
    next_ends = list(zip((starts + (counts + 1) * each).tolist(), range(len(each)), strict=True))
    heapq.heapify(next_ends)
    for _ in range(n - counts.sum()):
        end, player = next_ends[0]
        counts[player] += 1
        heapq.heapreplace(next_ends, (end + each[player], player))
    return counts


def cut_queue(n_pieces: int, n_threads: int, least: int) -> np.ndarray:
    """Return the (takes + 1,) bounds of the runs of pieces that threads take from a queue.

    They shrink to about `least` pieces, so there are few takes and yet the threads end together.
    This is the "factoring" of loop scheduling. Each size comes once for every thread.
    """
    sizes, left = [], n_pieces
    while (size := left // (RESERVE * n_threads)) > least:
        sizes.append(size)
        left -= size * n_threads
    n_last = min(left, n_threads * count_chunks(left, least * n_threads))
    last = (left + np.arange(n_last)[::-1]) // max(n_last, 1)
    return np.concatenate([[0], np.repeat(np.array(sizes, np.intp), n_threads), last]).cumsum()
