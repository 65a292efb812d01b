"""LM-MA-ES, which stretches its samples along a few paths of its mean, in the form that pyribs has.

Loshchilov, Glasmachers and Beyer, "Large Scale Black-Box Optimization by Limited-Memory Matrix
Adaptation" (IEEE TEVC 2019), whose symbols the rates keep.
"""

import math
from typing import NamedTuple

import numpy as np

from refqd_mpi.common.memory import FLOAT
from refqd_mpi.common.trees import Arrays
from refqd_mpi.emitters.evolution_strategy import DOUBLE, Parents, Strategy, parents_weights
from refqd_mpi.simd.stretch import stretch

_LEAST_SIGMA = 1e-12
_LEAST_STRETCH = 2.0**-24
"""A vector that lengthens no sample by more than this share is lost in float32's rounding."""
_USUAL_VECTORS = 12
"""About as many as stretch by more than that, for the forecast."""


class LMMAState(NamedTuple):
    """One search, in float64."""

    mean: np.ndarray
    sigma: np.ndarray
    sigma_path: np.ndarray
    vectors: np.ndarray
    """(vectors, size): paths like sigma's, each with four times the memory of the one before."""
    age: np.ndarray
    """The generations since the search began. Each brings one more vector into use."""


class LMMA(Strategy):
    """Its rates need `2 * n_children <= size`.

    Each vector has about a sixth of the effect of the one before, so only the first dozen or so can
    change a float32 sample. All are updated, but only those are sent and applied.
    """

    array_names = ("mean", "sigma", "vectors")

    def __init__(self, size: int, n_children: int, sigma0: float, n_vectors: int) -> None:
        self.size, self.n_children, self._sigma0 = size, n_children, sigma0
        self._c_sigma = 2 * n_children / size
        self._c_d = 1.5 ** -np.arange(n_vectors) / size
        self._c_c = 0.25 ** np.arange(n_vectors) * n_children / size
        self.state_bytes = DOUBLE * ((n_vectors + 2) * size + 2)
        self.sent_bytes = FLOAT * ((min(n_vectors, _USUAL_VECTORS) + 1) * size + 1)
        self.distribution_bytes = self.sent_bytes

    def start(self, mean: np.ndarray) -> LMMAState:
        sigma, vectors = np.array(self._sigma0, np.float64), np.zeros((len(self._c_c), self.size))
        return LMMAState(mean, sigma, np.zeros(self.size), vectors, np.array(0))

    def distribution(self, state: LMMAState) -> Arrays:
        # A vector M turns u into (1 - c_d) u + c_d M (M u). The first factor moves into sigma.
        c_d, vectors = self._c_d[: int(state.age)], state.vectors[: int(state.age)]
        gains = c_d / (1 - c_d)
        matter = gains * np.einsum("ij,ij->i", vectors, vectors) > _LEAST_STRETCH
        stretching = vectors[matter]
        stretching *= np.sqrt(gains[matter])[:, None]
        return {
            "mean": state.mean.astype(np.float32),
            "sigma": np.array(state.sigma * np.prod(1 - c_d), np.float32),
            "vectors": stretching.astype(np.float32),
        }

    def sample(self, distribution: Arrays, rows: np.ndarray) -> None:
        stretch(rows, distribution["vectors"])
        rows *= distribution["sigma"]
        rows += distribution["mean"]

    def update(self, state: LMMAState, parents: Parents) -> LMMAState:
        if not len(parents.samples):
            return state._replace(age=state.age + 1)
        (weights, mu_eff), c_sigma = parents_weights(len(parents.samples)), self._c_sigma
        shift = math.sqrt(mu_eff) * (weights @ parents.normals())
        sigma_path = (1 - c_sigma) * state.sigma_path + math.sqrt(c_sigma * (2 - c_sigma)) * shift
        sigma = state.sigma * np.exp(c_sigma * (sigma_path @ sigma_path / self.size - 1) / 2)
        vectors = np.empty_like(state.vectors)
        for new, old, c_c in zip(vectors, state.vectors, self._c_c.tolist(), strict=True):
            np.multiply(old, 1 - c_c, out=new)  # One at a time, so that each stays in the cache.
            new += math.sqrt(c_c * (2 - c_c)) * shift
        return LMMAState(weights @ parents.samples, sigma, sigma_path, vectors, state.age + 1)

    def has_converged(self, state: LMMAState) -> bool:
        return not (_LEAST_SIGMA <= state.sigma < math.inf and np.isfinite(state.mean).all())
