"""Which children share a chunk, and which rank plays it.

Chunks depend only on the recipes and the chunk size. The number of ranks decides where
a chunk is played and nothing else, which is why it cannot change a result.
"""

from collections.abc import Sequence

import numpy as np


def count_chunks(n_children: int, chunk_size: int) -> int:
    return -(-n_children // chunk_size)


def make_chunks(costly: np.ndarray, chunk_size: int, team_size: int = 1) -> list[np.ndarray]:
    """Return each chunk's children, with the (children,) `costly` ones spread evenly.

    A team is `team_size` children in a row. It stays together, and counts as one.
    """
    teams = np.arange(len(costly)).reshape(-1, team_size)
    order = np.argsort(~costly[::team_size], kind="stable")
    n_chunks = count_chunks(len(teams), chunk_size)
    return [teams[np.sort(order[first::n_chunks])].ravel() for first in range(n_chunks)]


def deal(chunks: Sequence[np.ndarray], n_ranks: int, root_is_busy: bool) -> list[list[np.ndarray]]:
    """Return each rank's chunks. Rank 0 is served last, and not at all if busy and not alone."""
    players = [*range(1, n_ranks), *([] if root_is_busy and n_ranks > 1 else [0])]
    hands: list[list[np.ndarray]] = [[] for _ in range(n_ranks)]
    for turn, rank in enumerate(players):
        hands[rank] = list(chunks[turn :: len(players)])
    return hands


def pool(hand: Sequence[np.ndarray], most: int, n_threads: int) -> list[Sequence[np.ndarray]]:
    """Split a hand in order into even runs of at `most` so many chunks, as many for each thread."""
    n_pools = min(len(hand), n_threads * count_chunks(len(hand), most * n_threads))
    return [hand[i * len(hand) // n_pools : (i + 1) * len(hand) // n_pools] for i in range(n_pools)]


def children_of(hand: Sequence[np.ndarray]) -> list[int]:
    return [child for chunk in hand for child in chunk.tolist()]
