"""Which children stay together, and the pools in which a rank plays them.

A piece is the least that can be dealt: one child where its bits do not depend on its neighbours,
and else a chunk, or a group of costly children. Pieces depend only on the recipes and the
settings. The ranks decide where a piece is played and nothing else, so they cannot change a result.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from refqd_mpi.evaluator.dealing import count_chunks

_GROUPS_MULTIPLE = 8  # So that the groups are even on 2, 4 and 8 ranks.


class Pool(NamedTuple):
    """Whole pieces that one thread builds together, and plays in one call of the rollout."""

    children: np.ndarray
    ends: np.ndarray
    """Where each piece ends among them."""


def number_chunks(costly: np.ndarray, chunk_size: int, match_size: int = 1) -> np.ndarray:
    """Return each child's chunk, with the (children,) `costly` ones spread evenly.

    A match is `match_size` children in a row. It stays together, and counts as one.
    """
    order = np.argsort(~costly[::match_size], kind="stable")
    numbers = np.empty_like(order)
    numbers[order] = np.arange(len(order)) % count_chunks(len(order), chunk_size)
    return np.repeat(numbers, match_size)


def number_groups(operators: np.ndarray, costly: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    """Return each child's piece: first the costly operators' groups, then the others one by one.

    Args:
        operators: each child's operator, by its number.
        sizes: the most children that each operator builds together.
    """
    numbers, first = np.empty(len(costly), np.intp), 0
    for operator in np.unique(operators[costly]).tolist():
        children = np.flatnonzero(operators == operator)
        n = len(children)
        n_groups = min(n, _GROUPS_MULTIPLE * count_chunks(n, _GROUPS_MULTIPLE * sizes[operator]))
        groups = np.arange(n_groups)
        numbers[children] = first + np.repeat(groups, n // n_groups + (groups < n % n_groups))
        first += n_groups
    numbers[~costly] = first + np.arange(np.count_nonzero(~costly))
    return numbers


@dataclass(frozen=True)
class Pieces:
    """A batch, cut into pieces that are numbered from 0."""

    numbers: np.ndarray
    """(children,): each child's piece."""
    costly: np.ndarray
    """(children,): whether its operator is costly."""
    at_once: int
    """The most pieces that a pool may hold."""

    _last_pools: dict[tuple[bytes, int], list[Pool]] = field(default_factory=dict, init=False)

    def pools_of(self, is_chosen: np.ndarray, n_threads: int) -> list[Pool]:
        """Return the pools of the pieces whose children are marked in (children,) `is_chosen`."""
        key = (is_chosen.tobytes(), n_threads)
        if key not in self._last_pools:  # A rank often gets the same children as the last time.
            self._last_pools.clear()
            self._last_pools[key] = self.pools(*self.line_up(np.flatnonzero(is_chosen)), n_threads)
        return self._last_pools[key]

    def line_up(self, children: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return ascending `children` in the order of their pieces, and (pieces + 1,) bounds."""
        children = children[np.argsort(self.numbers[children], kind="stable")]
        starts = np.flatnonzero(np.diff(self.numbers[children], prepend=-1))
        return children, np.append(starts, len(children))

    def pools(self, children: np.ndarray, bounds: np.ndarray, n_threads: int = 1) -> list[Pool]:
        """Split the pieces between `bounds` of lined-up children into pools of like cost.

        Where possible, each thread gets equally many.
        """
        n_pieces, children = len(bounds) - 1, children[bounds[0] : bounds[-1]]
        n_pools = min(n_pieces, n_threads * count_chunks(n_pieces, self.at_once * n_threads))
        if n_pools <= 1:
            return [Pool(children, bounds[1:] - bounds[0])] * n_pools
        sizes = np.diff(bounds)
        turns = np.repeat(np.arange(n_pieces) % n_pools, sizes)
        parts = np.split(children[np.argsort(turns, kind="stable")], np.bincount(turns).cumsum())
        return [Pool(parts[turn], sizes[turn::n_pools].cumsum()) for turn in range(n_pools)]
