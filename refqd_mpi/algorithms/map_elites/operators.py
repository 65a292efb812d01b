"""The operators that a seed is enough to repeat."""

import jax
import jax.numpy as jnp
from jax import Array

from refqd_mpi.evaluator.recipes import Operator
from refqd_mpi.policies.policy import Policy

STORED = Operator(lambda parents, _seeds, _context: parents[:, 0], n_parents=1)
"""The parent itself, to evaluate it again."""


def random_genotype(policy: Policy) -> Operator:
    def child(seed: Array) -> Array:
        return policy.head.flatten(policy.head.init(jax.random.wrap_key_data(seed)))

    children = jax.jit(jax.vmap(child))
    return Operator(lambda _parents, seeds, _context: children(seeds), n_parents=0)


def from_context(name: str) -> Operator:
    """The genotype that the context holds under `name`."""
    return Operator(lambda _parents, _seeds, context: context[name][None], n_parents=0)


def iso_line(iso_sigma: float, line_sigma: float) -> Operator:
    """Noise on every weight, plus one random step along the line to a second parent.

    Vassiliades and Mouret, "Discovering the Elite Hypervolume by Leveraging Interspecies
    Correlation" (GECCO 2018).
    """

    def child(parents: Array, seed: Array) -> Array:
        first, second = parents
        iso_key, line_key = jax.random.split(jax.random.wrap_key_data(seed))
        noise = iso_sigma * jax.random.normal(iso_key, first.shape)
        along = line_sigma * jax.random.normal(line_key)
        return jnp.asarray(first + noise + along * (second - first))

    children = jax.jit(jax.vmap(child))
    return Operator(lambda parents, seeds, _context: children(parents, seeds), n_parents=2)
