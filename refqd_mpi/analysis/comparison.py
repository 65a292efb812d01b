"""Methods side by side on one task: quartiles over seeds, and tests between methods."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import mannwhitneyu


class Standing(NamedTuple):
    quartiles: tuple[float, float, float]
    p: float | None
    """Against the reference method, after Holm's correction; None for the reference itself."""


def holm(p_values: Sequence[float]) -> np.ndarray:
    """Holm, "A Simple Sequentially Rejective Multiple Test Procedure" (Scand. J. Stat. 1979)."""
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    adjusted[order] = np.minimum(np.maximum.accumulate(scaled), 1)
    return adjusted


def compare(samples: Mapping[str, Sequence[float]], against: str | None) -> dict[str, Standing]:
    """Test each method against one, by default that of the highest median.

    The tests are two-sided Mann-Whitney U. The correction covers all pairs of methods, so it
    holds even though the reference may be chosen after the fact.
    """
    pairs = list(itertools.combinations(samples, 2))
    raw = [np.nan_to_num(mannwhitneyu(samples[a], samples[b]).pvalue, nan=1) for a, b in pairs]
    p_values = dict(zip(map(frozenset, pairs), holm(raw).tolist(), strict=True))
    reference = against or max(samples, key=lambda name: np.median(samples[name]), default="")
    return {
        name: Standing(
            tuple(np.percentile(values, [25, 50, 75]).tolist()),
            p_values.get(frozenset((name, reference))),
        )
        for name, values in samples.items()
    }
