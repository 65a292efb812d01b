"""CMA-ES with a full covariance matrix, in the form that pyribs has.

Hansen, "The CMA Evolution Strategy: A Tutorial" (2016), whose symbols the rates keep. Unlike the
tutorial, pyribs does not divide the covariance's path by sigma, and it squares the rate of the
rank-one update. CMA-MAE's published results come from that form, so this follows it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from refqd_mpi.common.memory import FLOAT
from refqd_mpi.common.trees import Arrays
from refqd_mpi.emitters.evolution_strategy import DOUBLE, Parents, Strategy, parents_weights
from refqd_mpi.simd.program import Matrix, Programs, Writer

_MOST_CONDITION, _LEAST_DEVIATION = 1e14, 1e-11
_ROWS = 6
"""Samples that are multiplied together. A fixed number spares compiling for each batch's size."""


class Rates(NamedTuple):
    """The learning rates of the covariance's path, and of its rank-one and rank-mu updates."""

    c_c: float
    c_1: float
    c_mu: float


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

    def distribution(self, eigenvalues: np.ndarray) -> dict[str, np.ndarray]:
        """Return its float32 mean, and its deviations along the covariance's axes."""
        deviations = (self.sigma * np.sqrt(eigenvalues)).astype(np.float32)
        return {"mean": self.mean.astype(np.float32), "deviations": deviations}

    def has_converged(self, eigenvalues: np.ndarray) -> bool:
        """Return whether it has collapsed or overflowed, given the covariance's eigenvalues."""
        least, most = float(eigenvalues.min()), float(eigenvalues.max())
        deviation = float(self.sigma) * math.sqrt(most)
        return not (most <= _MOST_CONDITION * least and _LEAST_DEVIATION <= deviation < math.inf)


class CMAState(NamedTuple):
    """One search and its (size, size) covariance, in float64."""

    search: Search
    covariance: np.ndarray
    eigenvalues: np.ndarray
    eigenvectors: np.ndarray
    """In rows. They and their values are the covariance's as of the age `decomposed_at`."""
    decomposed_at: np.ndarray


class CMA(Strategy):
    """Only rank 0 decomposes the covariance, and only as often as it changes appreciably."""

    array_names = ("mean", "deviations", "axes")

    def __init__(self, size: int, n_children: int, sigma0: float) -> None:
        self.size, self.n_children, self._sigma0 = size, n_children, sigma0
        rates, self._programs = full_rates(size, parents_weights(n_children // 2)[1]), Programs()
        self._decomposition_period = 1 + int(1 / (2 * size * (rates.c_1 + rates.c_mu)))
        vectors, axes = 2 * FLOAT * size, FLOAT * size**2
        self.state_bytes = DOUBLE * (2 * size**2 + 4 * size + 3)
        self.distribution_bytes = vectors + axes
        self.sent_bytes = vectors + axes // self._decomposition_period

    def start(self, mean: np.ndarray) -> CMAState:
        search, identity = Search.around(mean, self._sigma0), np.eye(self.size)
        return CMAState(search, identity, np.ones(self.size), identity, search.age)

    def distribution(self, state: CMAState) -> Arrays:
        axes = state.eigenvectors.astype(np.float32)
        return state.search.distribution(state.eigenvalues) | {"axes": axes}

    def sample(self, distribution: Arrays, rows: np.ndarray) -> None:
        lengths = rows * distribution["deviations"]
        self._programs.call(_multiply, lengths, distribution["axes"], rows)
        rows += distribution["mean"]

    def update(self, state: CMAState, parents: Parents) -> CMAState:
        if len(parents.samples):
            state = self._adapted(state, parents.samples)
        else:
            state = state._replace(search=state.search._replace(age=state.search.age + 1))
        is_due = int(state.search.age) - int(state.decomposed_at) >= self._decomposition_period
        return _decomposed(state) if is_due and _is_finite(state) else state

    def has_converged(self, state: CMAState) -> bool:
        return not _is_finite(state) or state.search.has_converged(state.eigenvalues)

    def _adapted(self, state: CMAState, samples: np.ndarray) -> CMAState:
        weights, mu_eff = parents_weights(len(samples))
        rates, axes = full_rates(self.size, mu_eff), state.eigenvectors
        # Both the rank-one and the rank-mu update are sums of these rows' outer products.
        rows = np.empty((1 + len(samples), self.size))
        steps = np.subtract(samples, state.search.mean, out=rows[1:])
        search, kept = state.search.moved(
            steps, rates, lambda shift: (axes @ shift / np.sqrt(state.eigenvalues)) @ axes
        )
        steps *= (np.sqrt(rates.c_mu * weights) / state.search.sigma)[:, None]
        rows[0] = rates.c_1 * search.covariance_path
        covariance = rows.T @ rows
        covariance += kept * state.covariance
        return state._replace(search=search, covariance=covariance)


def _multiply(writer: Writer, left: Matrix, right: Matrix, out: Matrix) -> None:
    n_rows = left.shape[0]
    n_together = n_rows - n_rows % _ROWS
    for first in (*range(0, n_together, _ROWS), *range(n_together, n_rows)):
        count = _ROWS if first < n_together else 1
        writer.product(left.rows(first, count), right, out=out.rows(first, count))


def _decomposed(state: CMAState) -> CMAState:
    values, vectors = np.linalg.eigh(state.covariance)
    # Products depend on the layout in memory, which must be the one that a checkpoint restores.
    vectors = np.ascontiguousarray(vectors.T)
    return CMAState(state.search, state.covariance, np.abs(values), vectors, state.search.age)


def _is_finite(state: CMAState) -> bool:
    """No element of a covariance is larger than the largest on its diagonal."""
    return math.isfinite(state.covariance.trace())
