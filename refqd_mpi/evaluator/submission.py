"""One batch as every rank knows it, and the pools that a rank takes from its queues."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from refqd_mpi.cluster.tickets import Tickets
from refqd_mpi.evaluator.dealing import cut_queue
from refqd_mpi.evaluator.pieces import Pieces, Pool


@dataclass(frozen=True)
class Submission:
    """The children of one call of `Evaluator.submit`, whose options have the same names."""

    recipes: np.ndarray
    pieces: Pieces
    players: np.ndarray
    """(children,): each one's rank or, as `~node`, the node in whose queue it waits."""
    least_take: int = 1
    """The pieces to which the takes from a queue shrink."""
    training: Sequence[int] = ()
    """The ranks that train before they play."""
    keep: bool = False
    transitions: bool = False
    separate_starts: bool = False

    @property
    def has_queues(self) -> bool:
        """Whether some children go to whichever rank is free first."""
        return bool(self.players.min() < 0)

    def queued_pools(self, tickets: Tickets, threads: Sequence[int]) -> Iterator[Pool]:
        """Yield pools from the queues, given each node's `threads`. All ranks run through this."""

        @cache
        def queue_of(node: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            children, bounds = self.pieces.line_up(np.flatnonzero(self.players == ~node))
            return children, bounds, cut_queue(len(bounds) - 1, threads[node], self.least_take)

        for node, take in tickets.draw(len(queue_of(tickets.node)[2]) - 1, self.training):
            children, bounds, takes = queue_of(node)
            yield from self.pieces.pools(children, bounds[takes[take] : takes[take + 1] + 1])
