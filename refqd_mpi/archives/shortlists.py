"""Finds the nearest of many points in a plane several times as fast as a k-d tree does."""

from typing import Any

import numpy as np

_LISTED, _SQUARES_PER_POINT = 4, 16
_MARGIN = 1e-9
"""Far more than rounding can change a distance by, as a share of it."""


class Shortlists:
    """A fine grid, each square of which lists the points that can be nearest to a place in it.

    The tree still answers wherever a list leaves any doubt, so that it also breaks every tie.
    """

    def __init__(self, tree: Any) -> None:
        """`tree` is a SciPy `KDTree` of (points, 2), at least five, whose box has an area."""
        self._tree, self._side = tree, int(np.sqrt(_SQUARES_PER_POINT * tree.n))
        border = (tree.maxes - tree.mins) / np.sqrt(tree.n)
        self._low = tree.mins - border
        self._step = (tree.maxes + border - self._low) / self._side
        squares = np.indices((self._side, self._side)).reshape(2, -1).T
        distances, nearest = tree.query(self._low + (squares + 0.5) * self._step, _LISTED + 1)
        # A place is within half a diagonal of its square's centre, so no other point is this near.
        clear = np.maximum(distances[:, -1] - 0.501 * np.hypot(*self._step), 0)
        self._clear = (1 - _MARGIN) * clear**2
        self._lists = np.ascontiguousarray(nearest[:, :_LISTED].T)  # (listed, squares)
        self._x, self._y = np.ascontiguousarray(tree.data.T)

    def nearest(self, places: np.ndarray) -> np.ndarray:
        """Return the (n,) nearest points to (n, 2) finite float64 places, as the tree would."""
        scaled = (places - self._low) / self._step
        inside = scaled.clip(0, self._side - 0.001)
        squares = inside[:, 0].astype(np.intp) * self._side + inside[:, 1].astype(np.intp)
        listed = self._lists.take(squares, axis=1)
        squared = (self._x[listed] - places[:, 0]) ** 2 + (self._y[listed] - places[:, 1]) ** 2
        least = squared.min(axis=0)
        is_least = squared <= (1 + _MARGIN) * least
        nearest = (listed * is_least).sum(axis=0)
        is_outside = scaled != inside
        doubtful = (is_least.sum(axis=0) > 1) | (least >= self._clear[squares])
        doubtful |= is_outside[:, 0] | is_outside[:, 1]
        if doubtful.any():
            nearest[doubtful] = self._tree.query(places[doubtful])[1]
        return np.asarray(nearest)
