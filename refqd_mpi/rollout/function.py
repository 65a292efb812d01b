"""A chunk of genotypes through a user's function."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from refqd_mpi.common.errors import Failure
from refqd_mpi.common.trees import Arrays
from refqd_mpi.rollout.base import Episodes, starts_of
from refqd_mpi.tasks.functions import VectorTask

Scored = tuple[np.ndarray, np.ndarray, np.ndarray]
"""(n,) fitnesses, (n, descriptor size) descriptors and (n,) steps."""


class Scorer:
    """Calls a function that gives a fitness, and perhaps a descriptor and a number of steps.

    Args:
        jit: whether it is pure JAX. It is then compiled for exactly `chunk_size` genotypes.
        batched: whether it takes and gives a whole chunk.
        stochastic: whether it also takes JAX keys, or without `jit` NumPy generators.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        chunk_size: int,
        jit: bool,
        batched: bool = False,
        stochastic: bool = False,
    ) -> None:
        self._function, self._chunk_size = function, chunk_size
        self._batched, self._stochastic = batched, stochastic
        self._jitted = jax.jit(self._traced) if jit else None

    def __call__(self, genotypes: Any, keys: np.ndarray) -> Scored:
        """`genotypes` is a tree of (n, ...) arrays, and `keys` (n, 2) uint32."""
        n = len(keys)
        if self._jitted:
            rows = np.arange(self._chunk_size) % n  # Real genotypes fill the spare places.
            result = self._jitted(*jax.tree.map(lambda x: x[rows], (genotypes, keys)))
            fitness, descriptors, steps = _scored(result, self._chunk_size, True)
            return fitness[:n], descriptors[:n], steps[:n]
        generators = [np.random.default_rng(key) for key in keys if self._stochastic]
        if self._batched:
            return _scored(self._function(genotypes, *[generators] * self._stochastic), n, True)
        results = (
            self._function(jax.tree.map(lambda x, i=i: x[i], genotypes), *generators[i : i + 1])
            for i in range(n)
        )
        columns = list(zip(*(_scored(result, 1) for result in results), strict=True))
        if len({row.size for row in columns[1]}) > 1:
            raise ValueError("the function's descriptors differ in length")
        fitness, descriptors, steps = map(np.concatenate, columns)
        return fitness, descriptors, steps

    def _traced(self, genotypes: Any, keys: jax.Array) -> Any:
        function = self._function if self._batched else jax.vmap(self._function)
        typed = [jax.random.wrap_key_data(keys, impl="threefry2x32")] * self._stochastic
        fitness, *rest = _as_tuple(function(genotypes, *typed))
        # Under vmap, a descriptor that is a list of numbers has become a list of columns.
        stacks = not self._batched and rest and isinstance(rest[0], tuple | list) and rest[0]
        return fitness, *([jax.numpy.stack(rest[0], axis=1), *rest[1:]] if stacks else rest)


def _as_tuple(result: Any) -> tuple[Any, ...]:
    parts = result if isinstance(result, tuple) else (result,)
    if not 1 <= len(parts) <= 3 or any(part is None or isinstance(part, dict) for part in parts):
        raise ValueError(
            "the function should return a fitness, or a tuple of fitness, descriptor and perhaps "
            "steps"
        )
    return parts


def _scored(result: Any, n: int, is_batch: bool = False) -> Scored:
    if is_batch and any(isinstance(part, list | tuple) for part in _as_tuple(result)[1:2]):
        raise ValueError("a batch's descriptors should be one array: a list may be rows or columns")
    parts = [np.asarray(part, np.float64) for part in _as_tuple(result)]
    fitness, descriptors, steps = parts + [np.zeros((n, 0)), np.ones(n)][len(parts) - 1 :]
    for name, values in (("fitness", fitness), ("number of steps", steps)):
        if values.size != n:
            raise ValueError(f"the function gave {values.size / n:g} values as a {name}, not one")
    if not (steps >= 0).all() or (steps % 1).any():
        raise ValueError(
            "a third result is a number of steps; put a descriptor's values in one array"
        )
    if n > 1 and descriptors.shape[:1] != (n,):
        raise ValueError(f"the descriptors of {n} genotypes have shape {descriptors.shape}")
    return fitness.ravel(), descriptors.reshape(n, descriptors.size // n), steps.ravel()


class FunctionRollout:
    """A `Player` for a task that is a function of a vector."""

    engine_name, chunks_at_once = "xla", 1

    def __init__(self, task: VectorTask, chunk_size: int) -> None:
        own, self.spec, self.chunk_size = task.definition, task.spec, chunk_size
        self._name = task.name
        self._score = Scorer(own.function, chunk_size, own.jit, stochastic=own.stochastic)

    def play(
        self,
        genotypes: np.ndarray,
        context: Arrays,
        transitions: bool = False,
        start_keys: np.ndarray | None = None,
        aims: np.ndarray | None = None,
    ) -> Episodes:
        keys = starts_of(len(genotypes), context, start_keys)
        fitness, descriptors, steps = self._score(genotypes.copy(), keys)  # It may alter them.
        if (size := descriptors.shape[1]) != self.spec.descriptor_size:
            raise Failure(
                f"task={self._name} should return a fitness and a descriptor: the descriptor has "
                f"{size} values, not {self.spec.descriptor_size}"
            )
        with np.errstate(over="ignore"):
            fitness, descriptors = fitness.astype(np.float32), descriptors.astype(np.float32)
        failed = ~(np.isfinite(fitness) & np.isfinite(descriptors).all(axis=1))
        fitness[failed], descriptors[failed] = -np.inf, 0
        return Episodes(fitness, descriptors, steps.astype(np.int32), [])
