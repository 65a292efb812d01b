"""Gradients from mirrored samples around several means, with the noise summed on the workers.

Salimans, Ho, Chen, Sidor and Sutskever, "Evolution Strategies as a Scalable Alternative to
Reinforcement Learning" (2017).
"""

from collections.abc import Sequence

import numpy as np

from refqd_mpi.common.memory import FLOAT, Need
from refqd_mpi.common.trees import Arrays
from refqd_mpi.emitters.base import Batch, Build
from refqd_mpi.emitters.draws import draw, normal_table
from refqd_mpi.evaluator.operators import from_table
from refqd_mpi.evaluator.recipes import Offspring, Operator

_BLOCK_PAIRS = 32
"""The pairs whose noise one recipe sums. It fixes the order of the sums, and so their bits."""
_CACHED_VALUES = 2**16
"""The noise that is drawn at once, so that it stays in cache."""
_ROUND_VALUES = 2**24
"""The values of blocks' sums that rank 0 asks for at once."""
_SAMPLE_BYTES = 200
"""About what a sample's recipe, dealing and results take on a rank, apart from its descriptor."""


class MirroredSampling:
    """Makes the batches of `n_means` means of `size` values, each with `n_pairs` pairs of samples.

    The two samples of a pair have one seed, so they share their noise and their episode's start.
    With (size,) `scales`, `sigma` and the gradients are in those units.
    """

    def __init__(
        self,
        n_means: int,
        n_pairs: int,
        size: int,
        sigma: float,
        scales: Sequence[float] | None = None,
    ) -> None:
        self._scales = None if scales is None else np.array(scales, np.float32)
        self._n_means, self._n_pairs, self._size, self._sigma = n_means, n_pairs, size, sigma
        self._blocks_each = -(-n_pairs // _BLOCK_PAIRS)
        self.n_samples = 2 * n_means * n_pairs
        self.operators = {
            "mean": from_table("means"),
            "sample": Operator(self._sample, n_parents=0, vectorised=True),
            "block_sum": Operator(self._block_sum, n_parents=0, makes_genotypes=False),
        }

    def means(self, means: np.ndarray) -> Batch:
        """Return the batch of the (means, size) float32 means themselves."""
        return Batch([Offspring.without_parents("mean", len(means))], {"means": means})

    def seeds(self, rng: np.random.Generator) -> np.ndarray:
        """Return new (means, pairs, 2) seeds."""
        return rng.integers(2**32, size=(self._n_means, self._n_pairs, 2), dtype=np.uint32)

    def samples(self, means: np.ndarray, seeds: np.ndarray) -> Batch:
        """Return the samples, by mean and then by pair. A pair's first adds the noise.

        A recipe's `row` is twice its mean's number, plus 1 if it subtracts the noise.
        """
        places = np.arange(self.n_samples)
        samples = Offspring.without_parents("sample", self.n_samples)._replace(
            rows=places // (2 * self._n_pairs) * 2 + places % 2,
            seeds=seeds.reshape(-1, 2).repeat(2, axis=0),
        )
        return Batch([samples], {"means": means})

    def gradients(self, seeds: np.ndarray, scores: np.ndarray, build: Build) -> np.ndarray:
        """Return the (means, size) float64 gradients, given (means, 2 * pairs) scores."""
        ranks = np.array([centred_ranks(of_mean) for of_mean in scores])
        weights = (ranks[:, ::2] - ranks[:, 1::2]).astype(np.float32)
        context = {"pair_seeds": seeds, "pair_weights": weights}
        sums, n_blocks = np.zeros((self._n_means, self._size)), self._n_means * self._blocks_each
        for first in range(0, n_blocks, self._blocks_at_once):
            blocks = np.arange(first, min(first + self._blocks_at_once, n_blocks))
            group = Offspring.without_parents("block_sum", len(blocks))._replace(rows=blocks)
            block_sums = build(Batch([group], context), "block sums")
            for mean, block_sum in zip(blocks // self._blocks_each, block_sums, strict=True):
                sums[mean] += block_sum
        return sums / (2 * self._n_pairs * self._sigma**2)  # The noise includes one sigma.

    def memory_needs(self, descriptor_size: int, remedy: str) -> list[Need]:
        """Return what it takes. The samples' weights exist only for the chunks being played."""
        samples = self.n_samples * (_SAMPLE_BYTES + 8 * FLOAT * descriptor_size)
        blocks = min(self._blocks_at_once, self._n_means * self._blocks_each)
        vectors = FLOAT * self._size * (3 * self._n_means + 3 * blocks)
        return [Need("the means and their samples' scores", samples + vectors, "rank", remedy)]

    def traffic(self) -> int:
        """Return the bytes of a generation's means, pairs' seeds and weights, and block sums."""
        vectors = self._n_means * (1 + self._blocks_each)
        return FLOAT * (3 * self._n_means * self._n_pairs + vectors * self._size)

    @property
    def _blocks_at_once(self) -> int:
        return max(1, _ROUND_VALUES // self._size)

    def _noise(self, seeds: np.ndarray) -> np.ndarray:
        return draw(seeds, 0, self._size, normal_table(self._sigma))[1]

    def _sample(self, _parents: np.ndarray, recipes: np.ndarray, context: Arrays) -> np.ndarray:
        means, subtracts = np.divmod(recipes["row"], 2)
        samples = self._noise(recipes["seed"])
        samples *= (1 - 2 * subtracts[:, None]).astype(np.float32)
        if self._scales is not None:
            samples *= self._scales
        samples += context["means"].take(means, axis=0)
        return samples

    def _block_sum(self, _parents: np.ndarray, recipes: np.ndarray, context: Arrays) -> np.ndarray:
        mean, block = divmod(int(recipes["row"][0]), self._blocks_each)
        pairs = slice(block * _BLOCK_PAIRS, (block + 1) * _BLOCK_PAIRS)
        seeds, weights = context["pair_seeds"][mean, pairs], context["pair_weights"][mean, pairs]
        total, step = np.zeros((1, self._size), np.float32), max(1, _CACHED_VALUES // self._size)
        for first in range(0, len(seeds), step):
            noise = self._noise(seeds[first : first + step])
            noise *= weights[first : first + step, None]
            total += noise.sum(axis=0)  # Not a product in BLAS, whose bits vary between processors.
        return total


def centred_ranks(scores: np.ndarray) -> np.ndarray:
    """Spread the ranks of (n,) scores, none of them NaN, from -0.5 for the lowest to 0.5.

    Equal scores share the mean of their ranks, so that a pair which ties pulls neither way.
    """
    ordered = np.sort(scores)
    doubled = ordered.searchsorted(scores, "left") + ordered.searchsorted(scores, "right") - 1
    return doubled / (2 * (len(scores) - 1)) - 0.5
