"""sep-CMA-ES, which adapts only the covariance's diagonal, in the form that pyribs has.

Ros and Hansen, "A Simple Modification in CMA-ES Achieving Linear Time and Space Complexity"
(PPSN 2008).
"""

import math
from typing import NamedTuple

import numpy as np

from refqd_mpi.common.memory import FLOAT
from refqd_mpi.common.trees import Arrays
from refqd_mpi.emitters.cma_es import Rates, Search, full_rates
from refqd_mpi.emitters.evolution_strategy import DOUBLE, Parents, Strategy, parents_weights


class SepCMAState(NamedTuple):
    """One search, and the (size,) float64 diagonal of its covariance."""

    search: Search
    variances: np.ndarray


def _rates(n: int, mu_eff: float) -> Rates:
    root = math.sqrt(n)
    c_c = (1 + 1 / n + mu_eff / n) / (root + 1 / n + 2 * mu_eff / n)
    c_1 = full_rates(n, mu_eff).c_1 / (n + 2 * root + mu_eff / n)
    return Rates(c_c, c_1, min(1 - c_1, (mu_eff - 2 + 1 / mu_eff) / (n + 4 * root + mu_eff / 2)))


class SepCMA(Strategy):
    """Its time, its memory and what it sends all grow only as fast as the genotype."""

    array_names = ("mean", "deviations")

    def __init__(self, size: int, n_children: int, sigma0: float) -> None:
        self.size, self.n_children, self._sigma0 = size, n_children, sigma0
        self.state_bytes = DOUBLE * (4 * size + 2)
        self.distribution_bytes = self.sent_bytes = 2 * FLOAT * size

    def start(self, mean: np.ndarray) -> SepCMAState:
        return SepCMAState(Search.around(mean, self._sigma0), np.ones(self.size))

    def distribution(self, state: SepCMAState) -> Arrays:
        deviations = (state.search.sigma * np.sqrt(state.variances)).astype(np.float32)
        return {"mean": state.search.mean.astype(np.float32), "deviations": deviations}

    def sample(self, distribution: Arrays, rows: np.ndarray) -> None:
        rows *= distribution["deviations"]
        rows += distribution["mean"]

    def update(self, state: SepCMAState, parents: Parents) -> SepCMAState:
        old, variances = state
        if not len(parents.samples):
            return SepCMAState(old._replace(age=old.age + 1), variances)
        weights, mu_eff = parents_weights(len(parents.samples))
        rates, steps = _rates(self.size, mu_eff), parents.samples - old.mean
        search, kept = old.moved(steps, rates, lambda shift: shift / np.sqrt(variances))
        rank_mu = (rates.c_mu / old.sigma**2 * weights) @ np.square(steps, out=steps)
        rank_one = np.square(rates.c_1 * search.covariance_path)
        return SepCMAState(search, kept * variances + rank_one + rank_mu)

    def has_converged(self, state: SepCMAState) -> bool:
        return state.search.has_converged(
            float(state.variances.min()), float(state.variances.max())
        )
