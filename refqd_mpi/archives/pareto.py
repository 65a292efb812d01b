"""The geometry of Pareto fronts. All objectives are maximised."""

import numpy as np


def hypervolumes(fronts: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return the exact (n,) volumes that (n, points, objectives) fronts dominate above a point.

    A point that does not exceed the (objectives,) `reference` in every objective adds nothing, so
    -inf may pad a front. Dominated points do no harm. Three or more objectives need moocore.
    """
    if fronts.shape[2] > 2:
        import moocore  # Imported late: it is optional.

        above = (front[(front > reference).all(axis=1)] for front in fronts.astype(np.float64))
        volumes = [moocore.hypervolume(x, reference, maximise=True) if len(x) else 0 for x in above]
        return np.array(volumes, np.float64)
    x, y = (np.maximum(fronts[:, :, i].astype(np.float64) - reference[i], 0) for i in (0, 1))
    # Between equal x the width is 0, so their order changes no bit.
    order = np.argsort(x)
    widths = np.diff(np.take_along_axis(x, order, 1), prepend=0)
    heights = np.maximum.accumulate(np.take_along_axis(y, order, 1)[:, ::-1], axis=1)[:, ::-1]
    return np.asarray((widths * heights).sum(axis=1))


def crowding_distances(fronts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the (n, places) room around each member of (n, places, objectives) fronts.

    In each objective, that is the gap between its two neighbours as a share of the front's range,
    or twice the one gap of a member at an end. The result is the mean over the objectives. Only the
    first `sizes` (n,) places of each front are filled, and the others get 0.
    """
    rows, last = np.arange(len(fronts)), sizes - 1
    is_filled = np.arange(fronts.shape[1]) < sizes[:, None]
    total = np.zeros(is_filled.shape)
    for objective in np.moveaxis(fronts, 2, 0):
        values = np.where(is_filled, objective, np.inf).astype(np.float64)
        order = np.argsort(values, kind="stable")
        ranked = values[rows[:, None], order]
        highest = ranked[rows, last, None]
        spans = highest - ranked[:, :1]
        gaps = np.diff(np.minimum(ranked, highest)) / np.where(spans > 0, spans, 1)
        room = np.zeros_like(total)
        room[:, 1:] += gaps
        room[:, :-1] += gaps
        room[:, 0] *= 2
        room[rows, last] *= 2
        total[rows[:, None], order] += room
    return total / fronts.shape[2]


def most_crowded(fronts: np.ndarray) -> np.ndarray:
    """Return the (n,) places to evict from full (n, places, objectives) fronts.

    The ends of each objective are spared if that is possible, and of equals the last goes.
    """
    n, places, _ = fronts.shape
    distances = crowding_distances(fronts, np.full(n, places))
    for values in np.moveaxis(fronts, 2, 0):
        lowest, highest = values.argmin(axis=1), values.argmax(axis=1)
        varying = np.flatnonzero(lowest != highest)
        distances[varying, lowest[varying]] = distances[varying, highest[varying]] = np.inf
    return np.asarray(places - 1 - distances[:, ::-1].argmin(axis=1))


def nondominated(points: np.ndarray) -> np.ndarray:
    """Return the distinct (points, objectives) that no other dominates, by ascending objectives."""
    left, front = np.unique(points, axis=0), []
    while len(left):  # The last in lexical order is dominated by none of those left.
        front.append(left[-1])
        left = left[(left > left[-1]).any(axis=1)]
    return np.array(front[::-1], points.dtype).reshape(-1, points.shape[1])
