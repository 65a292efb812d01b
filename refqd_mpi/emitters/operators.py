"""The operators of MAP-Elites that a seed is enough to repeat."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.common.bounds import Each
from refqd_mpi.common.trees import Arrays
from refqd_mpi.emitters.device_draws import FEWEST_CHILDREN, picks
from refqd_mpi.emitters.draws import draw, draw_normals, normal_table
from refqd_mpi.evaluator.operators import seeded
from refqd_mpi.evaluator.recipes import DeviceOperator, Operator
from refqd_mpi.policies.policy import Policy
from refqd_mpi.tasks.base import TaskSpec


def from_context(name: str) -> Operator:
    """Return the operator whose child is the genotype that the context holds under `name`."""
    on_device = DeviceOperator(
        lambda _recipes, context, _size: context[name],
        lambda parents, genotype: jnp.tile(genotype, (len(parents), 1)),
    )
    return Operator(lambda _, _recipes, context: context[name][None], 0, on_device=on_device)


def random_genotype(policy: Policy, spec: TaskSpec) -> Operator:
    """Return the operator whose child is a new network's weights, or a function's argument.

    If the function has a starting point, that is the first child of a batch.
    """
    new = spec.random_vector if spec.genotype_bounds else policy.head.init
    drawn = seeded(lambda _parents, rng: new(rng), n_parents=0)
    if (start := spec.genotype_start) is None:
        return drawn

    def build(parents: np.ndarray, recipes: np.ndarray, context: Arrays) -> np.ndarray:
        return np.where(recipes["row"][:, None] == 0, start, drawn.build(parents, recipes, context))

    return Operator(build, n_parents=0)


def within(low: Each, high: Each, operators: Mapping[str, Operator]) -> dict[str, Operator]:
    """Return the operators with their children clipped to the bounds."""
    if (low, high) == (-np.inf, np.inf):
        return dict(operators)
    ends = np.array([low, high], np.float32) if isinstance(low, tuple) else (low, high)

    def clipped(operator: Operator) -> Operator:
        if not operator.makes_genotypes:
            return operator
        return dataclasses.replace(
            operator, build=lambda *given: np.clip(operator.build(*given), *ends), on_device=None
        )

    return {name: clipped(operator) for name, operator in operators.items()}


def iso_line(
    iso_sigma: float, line_sigma: float, scales: Sequence[float] | None = None
) -> Operator:
    """Return the operator that adds noise to a parent, and a random step towards a second one.

    Each value's noise is multiplied by its one of any `scales`.

    Vassiliades and Mouret, "Discovering the Elite Hypervolume by Leveraging Interspecies
    Correlation" (GECCO 2018).
    """
    factors = None if scales is None else np.array(scales, np.float32)

    def build(parents: np.ndarray, recipes: np.ndarray, _: Arrays) -> np.ndarray:
        first, second = parents[:, 0], parents[:, 1]
        along, children = draw(recipes["seed"], 1, first.shape[1], normal_table(iso_sigma))
        if factors is not None:
            children *= factors
        children += first  # In place, since fresh arrays of this size cost more than the sums.
        line = np.subtract(second, first, out=second)
        line *= (line_sigma * along).astype(np.float32)
        children += line
        return children

    def arguments(recipes: np.ndarray, _: Arrays, size: int) -> tuple[np.ndarray | None, ...]:
        noise = states = None
        if len(recipes) < FEWEST_CHILDREN:
            along, noise = draw(recipes["seed"], 1, size, normal_table(iso_sigma))
        else:
            along, words = draw_normals(recipes["seed"], 1)
            states = words.view(np.uint32)
        return (line_sigma * along).astype(np.float32), noise, states, np.zeros((), np.int32)

    def build_on_device(parents: Array, arguments: tuple[Array, ...]) -> Array:
        (along, noise, states, zero), first, second = arguments, parents[:, 0], parents[:, 1]
        if noise is None:
            noise = picks(states, first.shape[1], normal_table(iso_sigma))
        if factors is not None:
            noise = _rounded(noise * factors, zero)
        return noise + first + _rounded((second - first) * along, zero)

    on_device = DeviceOperator(arguments, build_on_device)
    return Operator(build, n_parents=2, vectorised=True, on_device=on_device)


def _rounded(product: Array, zero: Array) -> Array:
    """Keep XLA from fusing a product with the next sum, by a `zero` that it cannot know to be 0."""
    bits = jax.lax.bitcast_convert_type(product, jnp.int32)
    return jax.lax.bitcast_convert_type(bits ^ zero, jnp.float32)
