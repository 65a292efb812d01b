"""Pareto fronts, and how good one is. All objectives are maximised."""

import functools

import numpy as np

METRICS = (
    "hypervolume",
    "expected_utility",
    "mean_utility",
    "max_utility_loss",
    "igd",
    "sparsity",
    "cardinality",
)


@functools.cache
def even_weights(n_objectives: int, count: int) -> np.ndarray:
    """Return (count, objectives) points on the simplex, spread by lowering their Riesz energy.

    Blank, Deb, Dhebar, Bandaru and Seada, "Generating Well-Spaced Points on a Unit Simplex for
    Evolutionary Many-Objective Optimization" (IEEE TEVC 2021).
    """
    if n_objectives == 2:
        return np.linspace([1, 0], [0, 1], count)
    inner = np.random.default_rng(42).dirichlet(np.ones(n_objectives), count)
    points = np.vstack([np.eye(n_objectives), inner])[:count]
    for rate in np.geomspace(0.3, 0.01, 200):
        apart = points[:, None] - points
        gaps = np.linalg.norm(apart, axis=2) + 1e-9 + 1e3 * np.eye(count)
        nearest = gaps.min(axis=1, keepdims=True)
        forces = (nearest / gaps) ** (n_objectives**2 + 2)
        push = (apart * forces[..., None]).sum(axis=1) / nearest
        moved = (points + rate * nearest.mean() * push / 2).clip(0)
        points[n_objectives:] = (moved / moved.sum(axis=1, keepdims=True))[n_objectives:]
    return points


def pareto_front(values: np.ndarray) -> np.ndarray:
    """Return the distinct finite rows that no other dominates."""
    import moocore  # Imported late: it is optional.

    values = np.unique(values[np.isfinite(values).all(axis=1)], axis=0)
    return values[moocore.is_nondominated(values, maximise=True)] if len(values) else values


def hypervolume(front: np.ndarray, reference: np.ndarray) -> float:
    """Return the volume that a (points, objectives) front dominates above a reference point."""
    import moocore

    return float(moocore.hypervolume(front, ref=reference, maximise=True))


def sparsity(front: np.ndarray) -> float:
    """Return the mean squared gap between neighbouring points, summed over the objectives."""
    return float(np.square(np.diff(np.sort(front, axis=0), axis=0)).sum() / max(len(front) - 1, 1))


def measure(
    weights: np.ndarray,
    values: np.ndarray,
    probes: np.ndarray,
    known: np.ndarray,
    reference: np.ndarray,
) -> dict[str, float | None]:
    """Return `METRICS` of the `values` that the `weights` gave.

    Utilities are taken at the `probes`. Without a `known` front or a `reference` point, what needs
    it is None.
    """
    front, metrics = pareto_front(values), dict[str, float | None].fromkeys(METRICS)
    if not len(front):
        return metrics
    best = (probes @ front.T).max(axis=1)
    metrics |= {
        "hypervolume": hypervolume(front, reference) if len(reference) else None,
        "expected_utility": float(best.mean()),
        "mean_utility": float(np.nanmean((weights * values).sum(axis=1))),
        "sparsity": sparsity(front),
        "cardinality": len(front),
    }
    if len(known):
        metrics["max_utility_loss"] = float(((probes @ known.T).max(axis=1) - best).max())
        metrics["igd"] = float(np.linalg.norm(known[:, None] - front, axis=2).min(axis=1).mean())
    return metrics
