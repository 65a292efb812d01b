"""Where a function's genotypes lie, where they begin, and how far each value counts as reaching."""

import math
from typing import Any

import numpy as np

from refqd_mpi.definitions import FunctionTask
from refqd_mpi.tasks.base import START_SHARE, TaskSpec


def genotype_fields(definition: FunctionTask) -> dict[str, Any]:
    """Return the part of a `TaskSpec` that says so."""
    (low, high), start, given = definition.limits, definition.start, definition.start_sigma
    width = np.subtract(high, low)
    default = np.where(np.isfinite(width), START_SHARE * width, 1.0)
    sigma = default if given is None else np.asarray(given, float)

    def for_each(values: Any) -> tuple[float, ...]:
        return tuple(np.full(definition.size, values, float).tolist())

    fields = {
        "genotype_bounds": (low, high),
        "genotype_start": None if start is None else for_each(np.clip(start, low, high)),
    }
    if not (np.ndim(width) or np.ndim(sigma)):
        return fields | {"start_sigma": float(sigma)}
    scales = np.where(np.isfinite(width), width, np.where(sigma, sigma, 1.0) / START_SHARE)
    return fields | {"start_sigma": for_each(sigma), "genotype_scales": for_each(scales)}


def first_ranges(spec: TaskSpec) -> list[tuple[float, float]]:
    """Return the ranges in which float32 must tell genotypes apart, as far as they are known."""
    assert spec.genotype_bounds
    centre: Any = spec.genotype_start or (0.0,)
    if not spec.genotype_scales:
        centre = max(centre, key=abs)
    each = np.broadcast(*spec.genotype_bounds, centre, spec.start_sigma)
    ranges = (
        (low, high) if math.isfinite(high - low) else (middle - sigma, middle + sigma)
        for low, high, middle, sigma in each
        if math.isfinite(high - low) or sigma
    )
    return list(dict.fromkeys(ranges))


def axes_for(spec: TaskSpec, genotype: np.ndarray) -> tuple[Any, Any]:
    """Return the finite ends of the axis on which to draw a genotype, or each of its values."""
    assert spec.genotype_bounds
    (low, high), values = spec.genotype_bounds, np.nan_to_num(genotype, posinf=0, neginf=0)
    if spec.genotype_scales:
        middle, reach = values, np.array(spec.genotype_scales) / 2
    else:
        middle, reach = 0, np.abs(values).max() or 1.0
    bottom = np.where(np.isinf(low), middle - reach, low)
    return bottom, np.where(np.isinf(high), middle + reach, high)
