"""The operators that a seed is enough to repeat.

They use NumPy: it needs no compiling, and gives the same bits on more processors than XLA.
"""

from collections.abc import Callable

import numpy as np

from refqd_mpi.common.trees import Arrays
from refqd_mpi.evaluator.recipes import Operator
from refqd_mpi.policies.policy import Policy

STORED = Operator(lambda parents, _recipes, _context: parents[:, 0], n_parents=1)
"""The parent itself, to evaluate it again."""


def from_context(name: str) -> Operator:
    """The genotype that the context holds under `name`."""
    return Operator(lambda _parents, _recipes, context: context[name][None], n_parents=0)


def random_genotype(policy: Policy) -> Operator:
    return _seeded(lambda _parents, rng: policy.head.init(rng), n_parents=0)


def iso_line(iso_sigma: float, line_sigma: float) -> Operator:
    """Noise on every weight, plus one random step along the line to a second parent.

    Vassiliades and Mouret, "Discovering the Elite Hypervolume by Leveraging Interspecies
    Correlation" (GECCO 2018).
    """

    def child(parents: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        first, second = parents
        along = line_sigma * rng.standard_normal()
        noise = iso_sigma * rng.standard_normal(len(first), np.float32)
        return first + noise + along * (second - first)

    return _seeded(child, n_parents=2)


def _seeded(
    child: Callable[[np.ndarray, np.random.Generator], np.ndarray], n_parents: int
) -> Operator:
    def build(parents: np.ndarray, recipes: np.ndarray, _: Arrays) -> list[np.ndarray]:
        generators = (np.random.Generator(np.random.SFC64(seed)) for seed in recipes["seed"])
        return list(map(child, parents, generators))

    return Operator(build, n_parents)
