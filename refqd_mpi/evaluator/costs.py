"""What children have lately cost, and how slow each node has been."""

import statistics
from collections import deque

import numpy as np

_REMEMBERED = 5  # Their median ignores the first evaluations, which compile.
_GUESSED_RATIO = 25.0
_SHORTEST = 1e-7
_ALIKE = 0.05  # Nodes that differ by less only had other luck with their episodes.


class Costs:
    """Estimates seconds of one thread from the last few evaluations. No result depends on them."""

    def __init__(self, nodes: np.ndarray) -> None:
        """`nodes` holds each rank's node, by its number."""
        self._nodes = nodes
        self._plain: deque[float] = deque(maxlen=_REMEMBERED)
        self._costly: deque[float] = deque(maxlen=_REMEMBERED)
        self._slowness = deque([np.ones(nodes.max() + 1)] * 2, maxlen=_REMEMBERED)

    @property
    def are_known(self) -> bool:
        """Whether anything has been measured. Until then the seconds have no scale."""
        return bool(self._plain)

    @property
    def plain_seconds(self) -> float:
        """What any child takes: its rollout, and its building if that is cheap."""
        return statistics.median_low(self._plain or [1.0])

    @property
    def costly_seconds(self) -> float:
        """What a child of a costly operator takes besides."""
        return statistics.median_low(self._costly or [_GUESSED_RATIO * self.plain_seconds])

    @property
    def slowness(self) -> np.ndarray:
        """The (ranks,) factors by which each one's node takes longer than the average."""
        factors = np.sort(np.array(self._slowness), axis=0)[len(self._slowness) // 2]
        return np.where(abs(factors - 1) < _ALIKE, 1, factors)[self._nodes]

    def learn(self, counts: np.ndarray, seconds: np.ndarray) -> None:
        """Take in each rank's last evaluation.

        Args:
            counts: (ranks, 2): its children, and the costly ones among them.
            seconds: (ranks, 2): what all else took it, and what building those took it.
        """
        totals = counts.sum(axis=0)
        plain, costly = np.maximum(seconds.sum(axis=0) / np.maximum(totals, 1), _SHORTEST).tolist()
        self._plain.append(plain)
        if totals[1]:
            self._costly.append(costly)
        expected = np.bincount(self._nodes, counts[:, 0] * plain + counts[:, 1] * costly)
        taken = np.bincount(self._nodes, seconds.sum(axis=1))
        # A node that got nothing counts as average, so that it is tried again.
        self._slowness.append(np.divide(taken, expected, np.ones(len(taken)), where=taken > 0))
