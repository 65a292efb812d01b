"""One episode's bookkeeping, as the two pure functions that an engine runs for many at once."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from refqd_mpi.tasks.base import Dynamics, TaskSpec


class Tally(NamedTuple):
    """Where an episode stands. Once it has ended, all but the first two fields stay as they are."""

    observation: Array
    reward: Array
    descriptor: Array
    fitness: Array
    steps: Array
    """Live steps: those that no earlier step ended. The terminating step is live."""
    running: Array
    finite: Array


def _all_finite(tree: Any) -> Array:
    floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(x), jnp.floating)]
    return jnp.stack([jnp.isfinite(x).all() for x in floats]).all()


def start(dynamics: Dynamics, spec: TaskSpec, key: Array) -> tuple[Tally, Any]:
    """Begin an episode from a (2,) uint32 key; return its tally and the task's state."""
    state, observation = dynamics.reset(jax.random.wrap_key_data(key))
    if observation.shape != (spec.observation_size,):
        raise ValueError(f"the observation is {observation.shape}, not ({spec.observation_size},)")
    finite, zero = _all_finite((state, observation)), jnp.float32(0)
    descriptor = jnp.zeros(spec.descriptor_size)
    return Tally(observation, zero, descriptor, zero, jnp.int32(0), finite, finite), state


def advance(dynamics: Dynamics, tally: Tally, state: Any, action: Array) -> tuple[Tally, Any]:
    """Take one step. A value that is not finite ends the episode and marks it."""
    step = dynamics.step(state, action)
    if step.descriptor.shape != tally.descriptor.shape:
        raise ValueError(f"the descriptor is {step.descriptor.shape}, not {tally.descriptor.shape}")
    live, fitness = tally.running, tally.fitness + step.reward
    # The action and state are checked too: in a kernel 0 * NaN is 0, so NaN need not spread.
    finite = _all_finite((action, step.state, step.observation, step.descriptor, fitness))
    tally = Tally(
        observation=step.observation,
        reward=step.reward,
        descriptor=jnp.where(live, step.descriptor, tally.descriptor),
        fitness=jnp.where(live, fitness, tally.fitness),
        steps=tally.steps + live,
        running=live & finite & ~step.done,
        finite=tally.finite & (finite | ~live),
    )
    return tally, step.state
