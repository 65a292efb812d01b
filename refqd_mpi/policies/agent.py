"""How a batch of policies acts, step by step, with or without memory."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from refqd_mpi.policies.policy import Policy


class Move(NamedTuple):
    memory: Array
    actions: Array
    """(batch,) numbers of discrete actions, or (batch, size) in [-1, 1]."""
    finite: Array
    """(batch,): whether all that led to the action was finite."""


class Agent(Protocol):
    """Pure JAX functions, with the batch first."""

    @property
    def memory_size(self) -> int:
        """The floats that each policy carries from step to step. They start at 0."""

    @property
    def episodic_size(self) -> int:
        """How many of the first of those belong to one episode, and are 0 again after it."""

    @property
    def samples(self) -> bool:
        """Whether `act` reads its noise."""

    def unpack(self, trunk: Any, heads: Any) -> Any:
        """Lay out a flat trunk and (batch, weights) heads, or one (weights,) head for all."""

    def act(self, params: Any, memory: Array, observations: Array, noise: Array) -> Move:
        """`noise` is (batch,), uniform in [0, 1)."""


@dataclass(frozen=True)
class FeedForward:
    """Among discrete actions it takes that of the highest output."""

    policy: Policy
    discrete: bool

    memory_size = episodic_size = 0
    samples = False

    def unpack(self, trunk: Any, heads: Any) -> Any:
        return self.policy.trunk.unflatten(trunk), self.policy.head.unflatten(heads)

    def act(self, params: Any, memory: Array, observations: Array, noise: Array) -> Move:
        trunk, heads = params
        is_shared = all(layer["bias"].ndim == 1 for layer in heads.values())
        head = self.policy.head.apply if is_shared else jax.vmap(self.policy.head.apply)
        outputs = head(heads, self.policy.trunk.apply(trunk, observations))
        actions = outputs.argmax(axis=1) if self.discrete else outputs
        return Move(memory, actions, jnp.isfinite(outputs).all(axis=1))


def forget(agent: Agent, memory: Array, ended: Array) -> Array:
    """Clear the episodic memory where (batch,) `ended`. Not by a product, which would keep NaN."""
    return jnp.where(
        ended[:, None] & (jnp.arange(agent.memory_size) < agent.episodic_size), 0, memory
    )
