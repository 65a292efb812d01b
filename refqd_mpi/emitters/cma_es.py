"""CMA-ES with a full covariance matrix, in the form that pyribs has.

Hansen, "The CMA Evolution Strategy: A Tutorial" (2016), whose symbols the rates keep. Unlike the
tutorial, pyribs does not divide the covariance's path by sigma, and it squares the rate of the
rank-one update. CMA-MAE's published results come from that form, so this follows it.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from refqd_mpi.common.memory import FLOAT
from refqd_mpi.common.trees import Arrays
from refqd_mpi.emitters.evolution_strategy import DOUBLE, Parents, Strategy, parents_weights
from refqd_mpi.simd.program import Matrix, Programs, Writer
from refqd_mpi.simd.tridiagonal import Tridiagonal

_MOST_CONDITION, _LEAST_DEVIATION = 1e14, 1e-11
_ROWS = 6
"""Samples that are multiplied together. A fixed number spares compiling for each batch's size."""


class Rates(NamedTuple):
    """The learning rates of the covariance's path, and of its rank-one and rank-mu updates."""

    c_c: float
    c_1: float
    c_mu: float


@functools.cache
def full_rates(n: int, mu_eff: float) -> Rates:
    """Return the rates for a full covariance of samples with `n` values."""
    c_c = (4 + mu_eff / n) / (n + 4 + 2 * mu_eff / n)
    c_1 = 2 / ((n + 1.3) ** 2 + mu_eff)
    return Rates(c_c, c_1, min(1 - c_1, 2 * (mu_eff - 2 + 1 / mu_eff) / ((n + 2) ** 2 + mu_eff)))


class Search(NamedTuple):
    """All of a CMA-ES but its covariance, in float64. Vectors are (size,)."""

    mean: np.ndarray
    sigma: np.ndarray
    sigma_path: np.ndarray
    covariance_path: np.ndarray
    age: np.ndarray
    """The generations since it began."""

    @staticmethod
    def around(mean: np.ndarray, sigma: float) -> "Search":
        """Return a new one."""
        zeros = np.zeros(len(mean))
        return Search(mean, np.array(sigma, np.float64), zeros, zeros, np.array(0))

    def moved(
        self, steps: np.ndarray, rates: Rates, whiten: Callable[[np.ndarray], np.ndarray]
    ) -> tuple["Search", float]:
        """Return the next search, and the share of the old covariance that is kept.

        The (parents, size) `steps` lead from the mean to the parents. `whiten` multiplies a vector
        by the inverse square root of the covariance.
        """
        n, sigma, age = len(self.mean), float(self.sigma), int(self.age) + 1
        (weights, mu_eff), (c_c, c_1, c_mu) = parents_weights(len(steps)), rates
        c_sigma = (mu_eff + 2) / (n + mu_eff + 5)
        damping = 1 + c_sigma + 2 * max(0, math.sqrt((mu_eff - 1) / (n + 1)) - 1)
        shift = weights @ steps

        sigma_path = (1 - c_sigma) * self.sigma_path
        sigma_path += math.sqrt(c_sigma * (2 - c_sigma) * mu_eff) / sigma * whiten(shift)
        path_length = float(sigma_path @ sigma_path) / n
        sigma *= math.exp(min(c_sigma * (path_length - 1) / (2 * damping), 1))

        # While sigma is growing fast, the covariance's path pauses, lest both grow.
        pauses = path_length / (1 - (1 - c_sigma) ** (2 * age)) >= 2 + 4 / (n + 1)
        path = (1 - c_c) * self.covariance_path
        if not pauses:
            path += math.sqrt(c_c * (2 - c_c) * mu_eff) * shift
        search = Search(self.mean + shift, np.array(sigma), sigma_path, path, np.array(age))
        return search, 1 - c_1 * (1 - pauses * c_c * (2 - c_c)) - c_mu

    def has_converged(self, least: float, most: float) -> bool:
        """Return whether it has collapsed or overflowed, given the extreme eigenvalues."""
        deviation = float(self.sigma) * math.sqrt(abs(most))
        return not (most <= _MOST_CONDITION * least and _LEAST_DEVIATION <= deviation < math.inf)


class CMAState(NamedTuple):
    """One search and its (size, size) covariance, in float64."""

    search: Search
    covariance: np.ndarray
    factor: np.ndarray
    """Cholesky's upper triangle, in float32."""
    tridiagonal: Tridiagonal
    """It and the factor are the covariance's as of the age `decomposed_at`."""
    decomposed_at: np.ndarray


class CMA(Strategy):
    """Only rank 0 decomposes the covariance, and only as often as it changes appreciably.

    It needs no eigenvectors: Cholesky's factor gives samples of the same distribution, and the
    tridiagonal form gives the same inverse square root.
    """

    array_names = ("mean", "sigma", "factor")

    def __init__(self, size: int, n_children: int, sigma0: float) -> None:
        self.size, self.n_children, self._sigma0 = size, n_children, sigma0
        rates, self._programs = full_rates(size, parents_weights(n_children // 2)[1]), Programs()
        self._decomposition_period = 1 + int(1 / (2 * size * (rates.c_1 + rates.c_mu)))
        vector, factor = FLOAT * (size + 1), FLOAT * size**2
        self.state_bytes = DOUBLE * (2 * size**2 + 21 * size) + factor
        self.distribution_bytes = vector + factor
        self.sent_bytes = vector + factor // self._decomposition_period

    def start(self, mean: np.ndarray) -> CMAState:
        search, n = Search.around(mean, self._sigma0), self.size
        factor = np.eye(n, dtype=np.float32)
        return CMAState(search, np.eye(n), factor, Tridiagonal.identity(n), search.age)

    def distribution(self, state: CMAState) -> Arrays:
        mean, sigma = state.search.mean.astype(np.float32), state.search.sigma.astype(np.float32)
        return {"mean": mean, "sigma": sigma, "factor": state.factor}

    def sample(self, distribution: Arrays, rows: np.ndarray) -> None:
        self._programs.call(_multiply, rows * distribution["sigma"], distribution["factor"], rows)
        rows += distribution["mean"]

    def update(self, state: CMAState, parents: Parents) -> CMAState:
        if len(parents.samples):
            state = self._adapted(state, parents.samples)
        else:
            state = state._replace(search=state.search._replace(age=state.search.age + 1))
        is_due = int(state.search.age) - int(state.decomposed_at) >= self._decomposition_period
        return _decomposed(state) if is_due and _is_finite(state) else state

    def has_converged(self, state: CMAState) -> bool:
        least, most = state.tridiagonal.extremes.tolist()
        return not _is_finite(state) or state.search.has_converged(least, most)

    def _adapted(self, state: CMAState, samples: np.ndarray) -> CMAState:
        from scipy.linalg import blas  # Imported late: only rank 0 needs it.

        weights, mu_eff = parents_weights(len(samples))
        rates = full_rates(self.size, mu_eff)
        # Both the rank-one and the rank-mu update are sums of these rows' outer products.
        rows = np.empty((1 + len(samples), self.size))
        steps = np.subtract(samples, state.search.mean, out=rows[1:])
        search, kept = state.search.moved(steps, rates, state.tridiagonal.whiten)
        steps *= (np.sqrt(rates.c_mu * weights) / state.search.sigma)[:, None]
        rows[0] = rates.c_1 * search.covariance_path
        # One pass over the matrix. BLAS has its columns where NumPy has rows.
        covariance = blas.dgemm(1.0, rows.T, rows.T, kept, state.covariance.T, trans_b=True).T
        return state._replace(search=search, covariance=covariance)


def _multiply(writer: Writer, left: Matrix, right: Matrix, out: Matrix) -> None:
    n_rows = left.shape[0]
    n_together = n_rows - n_rows % _ROWS
    for first in (*range(0, n_together, _ROWS), *range(n_together, n_rows)):
        count = _ROWS if first < n_together else 1
        writer.product(left.rows(first, count), right, out=out.rows(first, count))


def _decomposed(state: CMAState) -> CMAState:
    from scipy.linalg import lapack  # Imported late: only rank 0 needs it.

    lower, is_singular = lapack.dpotrf(state.covariance.T, lower=True)
    factor, form = lower.T.astype(np.float32, order="C"), Tridiagonal.of(state.covariance)
    if is_singular:
        form.extremes[0] = 0  # So that the search has converged.
    return CMAState(state.search, state.covariance, factor, form, state.search.age)


def _is_finite(state: CMAState) -> bool:
    """No element of a covariance is larger than the largest on its diagonal."""
    return math.isfinite(state.covariance.trace())
