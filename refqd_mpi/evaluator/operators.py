"""Operators that any algorithm can use."""

from collections.abc import Callable

import numpy as np

from refqd_mpi.common.trees import Arrays
from refqd_mpi.evaluator.recipes import DeviceOperator, Operator

STORED = Operator(
    lambda parents, _recipes, _context: parents[:, 0],
    n_parents=1,
    vectorised=True,
    on_device=DeviceOperator(lambda *_: None, lambda parents, _: parents[:, 0]),
)
"""The parent itself, to evaluate it again."""


def from_table(name: str) -> Operator:
    """Return an operator whose child is the recipe's row of the context's table `name`."""
    return Operator(lambda _, recipes, context: context[name][recipes["row"]], 0, vectorised=True)


def seeded(
    child: Callable[[np.ndarray, np.random.Generator], np.ndarray], n_parents: int
) -> Operator:
    """Return an operator that makes each child from its parents and a generator with its seed.

    `child` gets (n_parents, weights) parents. It should use NumPy, which needs no compiling and
    gives the same bits on more processors than XLA.
    """

    def build(parents: np.ndarray, recipes: np.ndarray, _: Arrays) -> list[np.ndarray]:
        generators = (np.random.Generator(np.random.SFC64(seed)) for seed in recipes["seed"])
        return list(map(child, parents, generators))

    return Operator(build, n_parents)
