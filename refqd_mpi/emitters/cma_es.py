"""CMA-ES with a full covariance matrix, in the form that pyribs has.

Hansen, "The CMA Evolution Strategy: A Tutorial" (2016), whose symbols the rates keep. Unlike the
tutorial, pyribs does not divide the covariance's path by sigma, and it squares the rate of the
rank-one update. CMA-MAE's published results come from that form, so this follows it.
"""

import math
from typing import NamedTuple

import numpy as np

from refqd_mpi.common.memory import FLOAT
from refqd_mpi.common.trees import Arrays
from refqd_mpi.emitters.evolution_strategy import Strategy

_DOUBLE = 8
_MOST_CONDITION, _LEAST_DEVIATION = 1e14, 1e-11


class CMAState(NamedTuple):
    """One search, in float64. Vectors are (size,) and matrices (size, size)."""

    mean: np.ndarray
    sigma: np.ndarray
    sigma_path: np.ndarray
    covariance_path: np.ndarray
    covariance: np.ndarray
    eigenvalues: np.ndarray
    eigenvectors: np.ndarray
    """In columns. They and their values are the covariance's as of `decomposed_at`."""
    age: np.ndarray
    """The updates since the search began."""
    decomposed_at: np.ndarray


class _Rates(NamedTuple):
    weights: np.ndarray
    mu_eff: float
    c_sigma: float
    c_c: float
    c_1: float
    c_mu: float
    damping: float


def _rates(n: int, n_parents: int) -> _Rates:
    weights = math.log(n_parents + 0.5) - np.log(np.arange(1, n_parents + 1))
    weights /= weights.sum()
    mu_eff = 1 / np.square(weights).sum()
    c_sigma = (mu_eff + 2) / (n + mu_eff + 5)
    c_c = (4 + mu_eff / n) / (n + 4 + 2 * mu_eff / n)
    c_1 = 2 / ((n + 1.3) ** 2 + mu_eff)
    c_mu = min(1 - c_1, 2 * (mu_eff - 2 + 1 / mu_eff) / ((n + 2) ** 2 + mu_eff))
    damping = 1 + c_sigma + 2 * max(0, math.sqrt((mu_eff - 1) / (n + 1)) - 1)
    return _Rates(weights, mu_eff, c_sigma, c_c, c_1, c_mu, damping)


class CMA(Strategy):
    """Only rank 0 decomposes the covariance, and only as often as it changes appreciably."""

    array_names = ("mean", "sigma", "transform")

    def __init__(self, size: int, n_children: int, sigma0: float) -> None:
        self.size, self.n_children, self._sigma0 = size, n_children, sigma0
        rates = _rates(size, n_children // 2)
        self._decomposition_period = 1 + int(1 / (2 * size * (rates.c_1 + rates.c_mu)))
        vector, transform = _DOUBLE * (size + 1), FLOAT * size**2
        self.state_bytes = 2 * _DOUBLE * size**2 + 4 * vector
        self.distribution_bytes = vector + transform
        self.sent_bytes = vector + transform // self._decomposition_period

    def start(self, mean: np.ndarray) -> CMAState:
        zeros, ones, identity = np.zeros(self.size), np.ones(self.size), np.eye(self.size)
        sigma, never = np.array(self._sigma0, np.float64), np.array(0)
        return CMAState(mean, sigma, zeros, zeros, identity, ones, identity, never, never)

    def distribution(self, state: CMAState) -> Arrays:
        transform = (state.eigenvectors * np.sqrt(state.eigenvalues)).astype(np.float32)
        return {"mean": state.mean, "sigma": np.array(state.sigma), "transform": transform}

    def sample(self, distribution: Arrays, normals: np.ndarray) -> np.ndarray:
        transform, steps = distribution["transform"], normals.astype(np.float32)
        # A matrix product would go to BLAS, whose order of summing depends on the processor.
        for step in steps:
            step[:] = (transform * step).sum(axis=1)
        return distribution["mean"] + distribution["sigma"] * steps

    @np.errstate(over="ignore", invalid="ignore")  # `has_converged` reports an overflow.
    def update(self, state: CMAState, parents: np.ndarray) -> CMAState:
        n, sigma, age = self.size, state.sigma, state.age + 1
        weights, mu_eff, c_sigma, c_c, c_1, c_mu, damping = _rates(n, len(parents))
        steps = parents - state.mean
        shift = weights @ steps

        whitened = state.eigenvectors @ (shift @ state.eigenvectors / np.sqrt(state.eigenvalues))
        sigma_path = (1 - c_sigma) * state.sigma_path
        sigma_path += math.sqrt(c_sigma * (2 - c_sigma) * mu_eff) * whitened / sigma
        path_length = np.square(sigma_path).mean()

        # While sigma is growing fast, the covariance's path pauses, lest both grow.
        pauses = path_length / (1 - (1 - c_sigma) ** (2 * age)) >= 2 + 4 / (n + 1)
        path = (1 - c_c) * state.covariance_path
        if not pauses:
            path += math.sqrt(c_c * (2 - c_c) * mu_eff) * shift
        # Both the rank-one and the rank-mu update are sums of these rows' outer products.
        rows = np.vstack([c_1 * path, np.sqrt(c_mu * weights)[:, None] * steps / sigma])
        covariance = rows.T @ rows
        covariance += (1 - c_1 * (1 - pauses * c_c * (2 - c_c)) - c_mu) * state.covariance

        state = state._replace(
            mean=state.mean + shift,
            sigma=sigma * np.exp(min(1, c_sigma * (path_length - 1) / (2 * damping))),
            sigma_path=sigma_path,
            covariance_path=path,
            covariance=covariance,
            age=age,
        )
        is_due = age - state.decomposed_at >= self._decomposition_period
        return _decomposed(state) if is_due and _is_finite(state) else state

    def has_converged(self, state: CMAState) -> bool:
        least, most = state.eigenvalues.min(), state.eigenvalues.max()
        return bool(
            not _is_finite(state)
            or most > _MOST_CONDITION * least
            or state.sigma * np.sqrt(most) < _LEAST_DEVIATION
        )


def _decomposed(state: CMAState) -> CMAState:
    values, vectors = np.linalg.eigh(state.covariance)
    # Products depend on the layout in memory, which must be the one that a checkpoint restores.
    vectors = np.ascontiguousarray(vectors)
    return state._replace(eigenvalues=np.abs(values), eigenvectors=vectors, decomposed_at=state.age)


def _is_finite(state: CMAState) -> bool:
    return bool(np.isfinite(state.sigma) and np.isfinite(state.covariance).all())
