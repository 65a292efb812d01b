"""Which preference to train next: a corner of the best utility known so far.

Roijers, Whiteson and Oliehoek, "Computing Convex Coverage Sets for Faster Multi-objective
Coordination" (JAIR 2015).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_TOLERANCE = 1e-9


class CoverageSet(NamedTuple):
    """The best value vectors found so far. Each field is (any, objectives)."""

    values: np.ndarray
    weights: np.ndarray
    """The preference that gave each value."""
    visited: np.ndarray
    """Every preference that has been tried."""

    @staticmethod
    def empty(n_objectives: int) -> "CoverageSet":
        """Return the set before any preference has been tried."""
        return CoverageSet(*np.zeros((3, 0, n_objectives)))

    def best_utility(self, weights: np.ndarray) -> np.ndarray:
        """Return the highest utility of any value at (..., objectives) weights, or -inf."""
        return (weights @ self.values.T).max(axis=-1, initial=-np.inf)

    def add(self, value: np.ndarray, weight: np.ndarray) -> "CoverageSet":
        """Keep the values that are best at some visited weight. An equal one replaces the old."""
        visited = distinct(np.vstack([self.visited, weight]))
        margin = _TOLERANCE * (1 + np.abs(value).max())
        new, best, old = visited @ value, self.best_utility(visited), self.values @ visited.T
        if not (new >= best - margin).any():  # So also if it is NaN.
            return self._replace(visited=visited)
        stays = ((old >= best - margin) & (old > new + margin)).any(axis=1)
        return CoverageSet(
            np.vstack([self.values[stays], value]),
            np.vstack([self.weights[stays], weight]),
            visited,
        )


def distinct(rows: np.ndarray, rtol: float = 1e-4, atol: float = 1e-8) -> np.ndarray:
    """Drop near-duplicates, keeping the first."""
    kept: list[int] = []
    for index, row in enumerate(rows):
        if not np.isclose(row, rows[kept], rtol, atol).all(axis=1).any():
            kept.append(index)
    return rows[kept]


def corner_weights(values: np.ndarray) -> np.ndarray:
    """Return the weights at the vertices of the best utility over the simplex, in a fixed order."""
    from scipy.spatial import HalfspaceIntersection  # Imported late: workers do not need it.

    values, size = np.unique(values.round(4), axis=0), values.shape[1]
    values = (values - values.min()) / (np.ptp(values) or 1)  # Which moves no corner.
    # A point is all weights but the last, then a utility. A row r allows r . (point, 1) <= 0.
    above = np.column_stack([values[:, :-1] - values[:, -1:], -np.ones(len(values)), values[:, -1]])
    walls = np.vstack([-np.eye(size - 1, size + 1), [*[1] * (size - 1), 0, -1]])
    lid, inside = [*[0] * (size - 1), 1, -3], np.array([*[1 / size] * (size - 1), 2])
    points = HalfspaceIntersection(np.vstack([above, walls, lid]), inside).intersections[:, :-1]
    corners = np.column_stack([points, 1 - points.sum(axis=1)]).round(12).clip(0)
    return distinct(np.unique(corners, axis=0)[::-1], rtol=0, atol=1e-9)


def optimistic_gain(known: CoverageSet, weight: np.ndarray) -> float:
    """Return how much better than the known ones a value could be, given the visited weights."""
    from scipy.optimize import linprog

    found = linprog(-weight, known.visited, known.best_utility(known.visited), bounds=(None, None))
    # The known values are feasible, so a programme without a solution is unbounded.
    return -found.fun - float(known.best_utility(weight)) if found.success else np.inf


def queue(
    known: CoverageSet,
    evaluate: Callable[[np.ndarray], np.ndarray] | None,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the weights to train, most promising first.

    GPI-LS judges them by `evaluate`, which gives the GPI policy's values. OLS has none.
    """
    if not len(known.values):
        return np.eye(known.values.shape[1])
    corners = corner_weights(known.values)
    if evaluate:
        found = evaluate(corners)
        reached = known._replace(values=found[np.isfinite(found).all(axis=1)])
        gains = reached.best_utility(corners) - known.best_utility(corners)
    else:
        is_new = ~np.isclose(corners[:, None], known.visited).all(axis=2).any(axis=1)
        gains = np.array([optimistic_gain(known, weight) for weight in corners[is_new]])
        corners, gains = corners[is_new][gains > -_TOLERANCE], gains[gains > -_TOLERANCE]
    if len(gains) and abs(gains.max()) < _TOLERANCE:
        return rng.permutation(corners)
    return corners[np.argsort(-gains, kind="stable")]
