"""Chooses among the members of an archive that has a Pareto front in each cell."""

from collections.abc import Sequence

import numpy as np

from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.text import plural
from refqd_mpi.common.trees import Arrays


def has_fronts(arrays: Arrays) -> bool:
    """Return whether a result has a row for each member of a front, and not one for each cell."""
    return "objectives" in arrays


def front_rows(arrays: Arrays, cell: int) -> np.ndarray:
    """Return the (members,) rows of a cell's front, or raise a `Refusal` if it has none."""
    rows, n_cells = np.flatnonzero(arrays["cells"] == cell), len(arrays["centroids"])
    if not len(rows):
        problem = "is empty" if 0 <= cell < n_cells else f"is not among 0 to {n_cells - 1}"
        raise Refusal(f"cell={cell} {problem}; descriptor=[...] finds the nearest front")
    return rows


def member_row(
    arrays: Arrays, cell: int | None, member: int | None, weight: Sequence[float] | None
) -> int:
    """Return the row of a cell's member: the given one, or the best for the objectives' weights.

    Without a cell, all members compete. Without weights, the objectives count alike.
    """
    objectives = arrays["objectives"]
    if not len(objectives):
        raise Refusal("the archive has no member")
    rows = np.arange(len(objectives)) if cell is None else front_rows(arrays, cell)
    if member is None:
        sums = objectives[rows].astype(np.float64) * shares(weight, objectives.shape[1])
        return int(rows[sums.sum(axis=1).argmax()])
    if weight is not None:
        raise Refusal("give member or weight, but not both")
    if cell is None:
        raise Refusal("member counts along one cell's front, so give cell or descriptor too")
    if not 0 <= member < len(rows):
        size = plural(len(rows), "member")
        raise Refusal(f"there is no member={member}: cell {cell} has {size}, counted from 0")
    return int(rows[member])


def by_cell(arrays: Arrays, length: int, rows: Arrays) -> dict[str, np.ndarray]:
    """Return the members' `fitnesses`, and their (members, ...) `rows`, as (cells, length, ...)."""
    cells, padded = arrays["cells"], {}
    places = np.arange(len(cells)) - np.searchsorted(cells, cells)
    for name, values in {**rows, "fitnesses": arrays["objectives"]}.items():
        shape = len(arrays["centroids"]), length, *values.shape[1:]
        padded[name] = np.full(shape, -np.inf if name == "fitnesses" else 0, values.dtype)
        padded[name][cells, places] = values
    return padded


def shares(weight: Sequence[float] | None, n_objectives: int) -> np.ndarray:
    """Return the (objectives,) weights scaled to a sum of 1. By default they are equal."""
    values = np.ones(n_objectives) if weight is None else np.array(weight, float).ravel()
    if len(values) != n_objectives:
        raise Refusal(
            f"weight has {len(values)} values, and the task has {n_objectives} objectives"
        )
    if not (values.min() >= 0 and 0 < values.sum() < np.inf):
        raise Refusal(f"weight={values.tolist()} should have no negative value, and not be all 0")
    return np.asarray(values / values.sum())
