"""The operator that moves a parent up the critic's gradient."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from refqd_mpi.evaluator.recipes import Operator
from refqd_mpi.learners.adam import adam_init, adam_step
from refqd_mpi.learners.td3_losses import TD3Losses


def gradient_mutation(losses: TD3Losses, rate: float) -> Operator:
    """Adam steps on the head alone, from a fresh state, with the same minibatches for all.

    It reads the context's flat `trunk` and `critic`, and its (steps, minibatch,
    observation size) `mutation_observations`.
    """
    policy = losses.policy

    @jax.jit
    def children(parents: Array, trunk: Array, critic: Array, observations: Array) -> Array:
        critic_params = losses.critic.unflatten(critic)
        features = policy.trunk.apply(policy.trunk.unflatten(trunk), observations)

        def step(carry: Any, minibatch: tuple[Array, Array]) -> tuple[Any, None]:
            head, moments = carry
            gradient = jax.grad(losses.head_loss)(head, critic_params, *minibatch)
            return adam_step(head, moments, gradient, rate), None

        def child(parent: Array) -> Array:
            head = policy.head.unflatten(parent)
            (head, _), _ = jax.lax.scan(step, (head, adam_init(head)), (observations, features))
            return policy.head.flatten(head, jnp)

        # Small heads go together, as one large product with the critic. Large ones go in
        # turn on a CPU, so that a head and its moments stay in the cache.
        if policy.head.n_weights < losses.critic.n_weights / 4:
            return jax.vmap(child)(parents[:, 0])
        return jax.lax.platform_dependent(
            parents[:, 0], cpu=lambda heads: jax.lax.map(child, heads), default=jax.vmap(child)
        )

    def build(parents: Any, _seeds: Any, context: Any) -> Any:
        return children(
            parents, context["trunk"], context["critic"], context["mutation_observations"]
        )

    return Operator(build, n_parents=1, costly=True)
