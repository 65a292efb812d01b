"""Calls a user's function on chunks of genotypes, and checks what it returns."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from refqd_mpi.common import global_generators
from refqd_mpi.common.errors import Failure
from refqd_mpi.common.extras import joined
from refqd_mpi.common.trees import Arrays
from refqd_mpi.evaluator.rollout import Evaluations
from refqd_mpi.tasks.base import unlike_objectives
from refqd_mpi.tasks.extras import of_call
from refqd_mpi.tasks.fingerprint import IMPURE, fingerprint, traces_alike
from refqd_mpi.tasks.numerics import precision

Scored = tuple[np.ndarray, np.ndarray, np.ndarray, Arrays | None]
"""The fitnesses, descriptors, steps and any (n, ...) extras of one call."""
_CALL_BYTES, _CALL_CHUNKS = 2**18, 64
"""The most that one call of a compiled function is given, unless a single chunk is larger."""


class Scorer:
    """Calls a function that gives a fitness, and perhaps a descriptor, its steps and extras.

    Before each call of a Python function, its first genotype's key seeds the global generators.

    Args:
        jit: whether it is pure JAX. It is then compiled for exactly `chunk_size` genotypes.
        batched: whether it takes and gives a whole chunk.
        stochastic: whether it also takes JAX keys, or without `jit` NumPy generators.
        descriptor_size: if this is known, an evaluation that fails needs no descriptor.
        float64: whether to turn on JAX's float64 for it.
        name: what messages call it.
        n_objectives: the values in a fitness.
        declared_by: the argument with which the user states that number.
    """

    may_alter_genotypes = True

    def __init__(
        self,
        function: Callable[..., Any],
        chunk_size: int,
        jit: bool,
        batched: bool = False,
        stochastic: bool = False,
        descriptor_size: int | None = None,
        float64: bool = False,
        name: str = "the function",
        n_objectives: int = 1,
        declared_by: str = "reference_point",
    ) -> None:
        self._n_objectives, self._declared_by = n_objectives, declared_by
        self.fitness_shape = (n_objectives,) if n_objectives > 1 else ()
        self._function, self._chunk_size = function, chunk_size
        self._batched, self._stochastic = batched, stochastic
        self._descriptor_size, self._float64, self._name = descriptor_size, float64, name
        self._jitted = jax.jit(self._looped) if jit else None

    def __call__(
        self, genotypes: Any, keys: np.ndarray, ends: np.ndarray | None = None
    ) -> Evaluations:
        """`genotypes` is a tree of (n, ...) arrays, and `keys` (n, 2) uint32.

        `ends` says where each chunk of them ends. By default all chunks but the last are full.
        """
        n, size = len(keys), self._chunk_size
        edges = [*range(0, n, size), n] if ends is None else [0, *ends.tolist()]
        with precision(self._float64):
            if self._jitted:
                results = self._compiled(self._jitted, genotypes, keys, np.array(edges))
            elif self._batched:
                results = self._by_chunk(genotypes, keys, edges)
            else:
                results = self._one_by_one(genotypes, keys)
        if len({descriptors.shape[-1] for _, descriptors, _, _ in results}) > 1:
            raise Failure(f"{self._name}'s descriptors differ in length")
        join = np.concatenate if self._jitted or self._batched else np.array
        *scores, extras = zip(*results, strict=True)
        fitness, descriptors, steps = (join(x, dtype=float) for x in scores)
        found = Evaluations(fitness, descriptors, steps, [])
        if not any(extras):  # A cheap function would notice what follows.
            return found
        return found._replace(extras=joined(extras, list(map(np.size, scores[2])), found.sound))

    def trace(self, genotypes: Any, keys: Any) -> Any:
        """Return the jaxpr of a function that is pure JAX, traced anew."""
        with precision(self._float64):
            return jax.make_jaxpr(lambda *inputs: self._traced(*inputs))(genotypes, keys)

    def _compiled(
        self, jitted: Callable[..., Any], genotypes: Any, keys: np.ndarray, edges: np.ndarray
    ) -> list[Scored]:
        size, results = self._chunk_size, []
        chunk_bytes = size * sum(leaf[0].nbytes for leaf in jax.tree.leaves((genotypes, keys)))
        most = min(max(1, _CALL_BYTES // chunk_bytes), _CALL_CHUNKS)
        for first in range(0, len(edges) - 1, most):
            own, rows = edges[first : first + most + 1, None], np.zeros((most, size), np.intp)
            counts, places = own[1:] - own[:-1], np.arange(size)
            rows[: len(counts)] = own[:-1] + places % counts  # Real genotypes fill the spare rows.
            inputs = jax.tree.map(lambda x, rows=rows: x.take(rows, axis=0), (genotypes, keys))
            played, is_real = jitted(len(counts), *inputs), (places < counts).ravel()
            parts = jax.tree.map(functools.partial(_end_to_end, n=len(counts)), played)
            fitness, descriptors, steps, extras = self._chunk(parts, len(is_real))
            extras = extras and {name: values[is_real] for name, values in extras.items()}
            results.append((fitness[is_real], descriptors[is_real], steps[is_real], extras))
        return results

    def _by_chunk(self, genotypes: Any, keys: np.ndarray, edges: list[int]) -> list[Scored]:
        (leaves, structure), results = jax.tree.flatten(genotypes), []
        generators = list(map(np.random.default_rng, keys)) if self._stochastic else []
        for start, end in itertools.pairwise(edges):
            global_generators.seed(keys[start])
            chunk = jax.tree.unflatten(structure, [leaf[start:end] for leaf in leaves])
            result = self._function(chunk, *[generators[start:end]] * self._stochastic)
            results.append(self._chunk(result, end - start))
        return results

    def _one_by_one(self, genotypes: Any, keys: np.ndarray) -> list[Scored]:
        (leaves, structure), results = jax.tree.flatten(genotypes), []
        generators = list(map(np.random.default_rng, keys)) if self._stochastic else []
        for i, key in enumerate(keys):
            global_generators.seed(key)
            genotype = jax.tree.unflatten(structure, [leaf[i] for leaf in leaves])
            results.append(self._one(self._function(genotype, *generators[i : i + 1])))
        return results

    def _looped(self, n_chunks: jax.Array, genotypes: Any, keys: jax.Array) -> Any:
        """Score the first `n_chunks` of (chunks, chunk size, ...) inputs.

        A call of XLA costs more than a cheap chunk. The loop is one program for any number of
        chunks, so their bits do not depend on how many a rank has.
        """
        score = jax.jit(self._traced_once)

        def inputs(number: Any) -> Any:
            return jax.tree.map(lambda x: x[number], (genotypes, keys))

        def step(number: jax.Array, results: Any) -> Any:
            return jax.tree.map(lambda x, y: x.at[number].set(y), results, score(*inputs(number)))

        shapes = score.eval_shape(*inputs(0))
        empty = jax.tree.map(lambda x: jnp.zeros((len(keys), *x.shape), x.dtype), shapes)
        return jax.lax.fori_loop(0, n_chunks, step, empty)

    def _traced_once(self, genotypes: Any, keys: jax.Array) -> Any:
        """Tracing can take seconds, so it is repeated only if a global generator was used."""
        before = global_generators.state()
        result = self._traced(genotypes, keys)
        if global_generators.state() != before:
            trace = functools.partial(self.trace, genotypes, keys)
            if not traces_alike(fingerprint(trace()), trace):
                raise Failure(f"{self._name} {IMPURE}")
        return result

    def _traced(self, genotypes: Any, keys: Any) -> Any:
        def call(*inputs: Any) -> tuple[Any, dict[str, Any]]:
            result, extras = _split(self._function(*inputs))
            return result, of_call(extras, len(keys) if self._batched else None, traced=True)

        typed = [jax.random.wrap_key_data(keys, impl="threefry2x32")] * self._stochastic
        result, extras = (call if self._batched else jax.vmap(call))(genotypes, *typed)
        fitness, *rest = self._parts(result)
        if self._n_objectives > 1 and isinstance(fitness, tuple | list):
            if self._batched:
                self._refuse_lists(fitness)
            fitness = jnp.stack(fitness, axis=1)
        # Under vmap, a descriptor that is a list of numbers has become a list of columns.
        stacks = not self._batched and rest and isinstance(rest[0], tuple | list) and rest[0]
        descriptors = [jnp.stack(rest[0], axis=1)] if stacks else rest[:1]
        # Arrays, since the chunks' results are joined leaf by leaf.
        return (
            jnp.asarray(fitness),
            *descriptors,
            *map(jnp.asarray, rest[1:]),
            *[extras] * bool(extras),
        )

    def _parts(self, result: Any) -> tuple[Any, ...]:
        parts = result if isinstance(result, tuple) else (result,)
        if not 1 <= len(parts) <= 3 or any(x is None or isinstance(x, dict) for x in parts):
            raise Failure(
                f"{self._name} should return a fitness, or a tuple of fitness, descriptor and "
                "perhaps steps and a dictionary of extras. To mark a failure, return a NaN fitness "
                "and a descriptor of full length"
            )
        return parts

    def _one(self, result: Any) -> tuple[Any, np.ndarray, Any, Arrays | None]:
        """Return one call's fitness, (descriptor size,) descriptor, steps and (1, ...) extras."""
        match result:  # The usual form needs none of the checks, which cost more than many a call.
            case tuple((float() | np.floating() as fitness, np.ndarray() as descriptor)):
                if self._descriptor_size in (None, descriptor.size) and self._n_objectives == 1:
                    return fitness, np.array(descriptor, np.float64).ravel(), 1, None
        fitnesses, descriptors, steps, extras = self._scored(result, 1)
        return fitnesses[0], descriptors[0], steps[0], extras

    def _chunk(self, result: Any, n: int) -> Scored:
        """Return one call's results for n genotypes."""
        if isinstance(result, tuple) and len(result) == 2 and all(map(_is_array, result)):
            fitness, descriptors = np.array(result[0]), np.array(result[1])
            fits = fitness.shape == (n, *self.fitness_shape) and descriptors.shape[:-1] == (n,)
            if fits and self._descriptor_size in (None, descriptors.shape[1]):
                return fitness, descriptors, np.ones(n), None
        return self._scored(result, n, True)

    def _scored(self, result: Any, n: int, is_batch: bool = False) -> Scored:
        size, (result, given) = self._descriptor_size, _split(result)
        if is_batch:
            self._refuse_lists(*self._parts(result)[:2])
        else:
            result = _complete_if_failed(result, self._n_objectives, size)
        # Copies, since the function may write to the same arrays at its next call.
        parts = [np.array(part, np.float64) for part in self._parts(result)]
        fitness, descriptors, steps = parts + [np.zeros((n, 0)), np.ones(n)][len(parts) - 1 :]
        if fitness.size != n * self._n_objectives:
            expected = unlike_objectives(self._n_objectives, self._declared_by)
            raise Failure(f"{self._name} gave {fitness.size / n:g} values as a fitness, {expected}")
        if steps.size != n:
            raise Failure(
                f"{self._name} gave {steps.size / n:g} values as a number of steps, not one"
            )
        if not (steps >= 0).all() or (steps % 1).any():
            raise Failure(
                "a third result is a number of steps; put a descriptor's values in one array"
            )
        if n > 1 and self.fitness_shape and fitness.shape[:1] != (n,):
            raise Failure(f"a batch's fitnesses should be (n, {self._n_objectives}), a row each")
        if n > 1 and descriptors.shape[:1] != (n,):
            raise Failure(f"the descriptors of {n} genotypes have shape {descriptors.shape}")
        if size not in (None, descriptors.size // n):
            raise Failure(
                f"{self._name} should return a fitness and a descriptor: the descriptor has "
                f"{descriptors.size // n} values, not {size}"
            )
        fitness = fitness.reshape(n, *self.fitness_shape)
        scores = fitness, descriptors.reshape(n, descriptors.size // n), steps.ravel()
        if not (given and Evaluations(*scores, []).sound.any()):  # A failure may give anything.
            return *scores, None
        if is_batch:
            return *scores, of_call(given, n)
        return *scores, {name: value[None] for name, value in of_call(given).items()}

    def _refuse_lists(self, fitness: Any, descriptors: Any = None) -> None:
        tables = {"fitnesses": fitness if self.fitness_shape else None, "descriptors": descriptors}
        for what in (what for what, table in tables.items() if isinstance(table, list | tuple)):
            raise Failure(f"a batch's {what} should be one array: a list may be rows or columns")


def _split(result: Any) -> tuple[Any, Mapping[Any, Any]]:
    """Return a function's result without the extras that may end it, and those."""
    has_extras = isinstance(result, tuple) and result[1:] and isinstance(result[-1], Mapping)
    return (result[:-1], result[-1]) if has_extras else (result, {})


def _end_to_end(results: jax.Array, n: int) -> np.ndarray:
    """Return the first n of (chunks, chunk size, ...) results as one chunk."""
    used = np.asarray(results)[:n]
    return used.reshape(math.prod(used.shape[:2]), *used.shape[2:])


def _is_array(part: Any) -> bool:
    """Return whether it is an array of floats, and so needs no check but of its shape."""
    return hasattr(part, "__array_namespace__") and part.dtype.kind == "f"


def _complete_if_failed(result: Any, n_objectives: int, descriptor_size: int | None) -> Any:
    """One NaN marks a failure, whatever the objectives, and it then needs no descriptor."""
    fitness, *rest = result if isinstance(result, tuple) and result else (result,)
    if fitness is None or np.size(fitness) not in (1, n_objectives) or isinstance(fitness, dict):
        return result
    if np.isfinite(np.asarray(fitness, float)).all():
        return result
    descriptors = rest[:1] if descriptor_size is None else [np.full(descriptor_size, np.nan)]
    return np.resize(fitness, n_objectives), *descriptors, *rest[1:]
