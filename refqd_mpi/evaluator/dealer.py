"""Rank 0's choice of who plays each child."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from refqd_mpi.evaluator.costs import Costs
from refqd_mpi.evaluator.dealing import RESERVE, deal
from refqd_mpi.evaluator.pieces import Pieces

_SHORTEST_TAKE = 5e-3
"""Seconds. Taking from a queue and beginning a rollout cost a few hundredths of that."""


class Deal(NamedTuple):
    """Who plays a batch."""

    players: np.ndarray
    """(children,): each one's rank or, as `~node`, the node in whose queue it waits."""
    least_take: int = 1
    """The pieces to which the takes from a queue shrink."""


class Dealer:
    """Deals pieces to the ranks by their expected cost, and leaves some in queues if asked to.

    Args:
        nodes: the ranks of each node.
        threads: how many threads play on each of the (ranks,).

    Attributes:
        costs: what it goes by. Tell that of each evaluation.
    """

    def __init__(self, nodes: Sequence[Sequence[int]], threads: np.ndarray) -> None:
        self._threads, self._nodes = threads, np.empty(len(threads), np.intp)
        for number, ranks in enumerate(nodes):
            self._nodes[ranks] = number
        self.costs = Costs(self._nodes)
        # The rank of each thread: all first threads, then all second ones, and rank 0's last.
        order = np.roll(np.arange(len(threads)), -1)
        self._ranks = np.concatenate([order[threads[order] > i] for i in range(threads.max())])
        self._type = np.min_scalar_type(-len(threads))

    def seconds_alone(self, pieces: Pieces) -> float:
        """Return how long rank 0 would take for the whole batch, or 0 if that is unknown."""
        if not self.costs.are_known:
            return 0.0
        return float(self._seconds(pieces).sum() * self.costs.slowness[0] / self._threads[0])

    def deal(
        self, pieces: Pieces, head_starts: Mapping[int, float], most_queued: float = 0.0
    ) -> Deal:
        """Deal a batch so that all ranks are expected to end together.

        Args:
            head_starts: the seconds for which some ranks have other work first.
            most_queued: the largest fraction of the batch that may be left in the nodes' queues.
        """
        if len(self._threads) == 1:
            return Deal(np.zeros(len(pieces.numbers), self._type))
        starts, seconds = np.zeros(len(self._threads)), self._seconds(pieces)
        starts[list(head_starts)] = list(head_starts.values()) if self.costs.are_known else np.inf
        if np.isinf(starts).all():
            starts[:] = 0
        ranks = self._ranks[deal(seconds, starts[self._ranks], self.costs.slowness[self._ranks])]
        least = max(1, int(_SHORTEST_TAKE / seconds.mean()))
        if most_queued and seconds.sum() > 2 * _SHORTEST_TAKE * len(self._ranks):
            shares = np.bincount(ranks, minlength=len(starts))
            first_take = np.maximum(shares // RESERVE, least * self._threads) * (starts == 0)
            kept = np.maximum(first_take, shares * (1 - most_queued))
            ranks = np.where(_places(ranks) < kept[ranks], ranks, ~self._nodes[ranks])
        return Deal(ranks.astype(self._type)[pieces.numbers], least)

    def _seconds(self, pieces: Pieces) -> np.ndarray:
        sizes, costly = np.bincount(pieces.numbers), np.bincount(pieces.numbers, pieces.costly)
        return sizes * self.costs.plain_seconds + costly * self.costs.costly_seconds


def _places(ranks: np.ndarray) -> np.ndarray:
    """Return how many earlier pieces have the same rank as each of the (pieces,)."""
    counts, places = np.bincount(ranks), np.empty_like(ranks)
    firsts = np.repeat(counts.cumsum() - counts, counts)
    places[np.argsort(ranks, kind="stable")] = np.arange(len(ranks)) - firsts
    return places
