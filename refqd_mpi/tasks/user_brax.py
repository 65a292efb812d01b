"""A user's Brax environment as the two functions of a `JaxTask`."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from refqd_mpi import definitions
from refqd_mpi.common.errors import Refusal


def make(name: str, task: definitions.BraxTask) -> tuple[Any, bool]:
    """Return the environment without any wrapper that resets it, and whether it had one.

    Such a wrapper puts the first state in place of the last, which the descriptor would then see.
    """
    layers = list(_layers(task.env()))
    for layer in layers:
        if (kind := type(layer).__name__) in ("VmapWrapper", "DomainRandomizationVmapWrapper"):
            raise Refusal(
                f"task={name}: its {kind} makes a batch of environments, and a task is one. Leave "
                "out that wrapper, or batch_size"
            )
    kept = [x for x in layers[:-1] if "AutoReset" not in type(x).__name__] + layers[-1:]
    for outer, inner in itertools.pairwise(kept):
        vars(outer)[_inner_attribute(outer)] = inner
    return kept[0], len(kept) < len(layers)


def time_limit(env: Any) -> int | None:
    """Return the steps after which an `EpisodeWrapper` ends the episode, if there is one."""
    wrappers = (layer for layer in _layers(env) if type(layer).__name__ == "EpisodeWrapper")
    return min((-(-x.episode_length // x.action_repeat) for x in wrappers), default=None)


def _layers(env: Any) -> Iterator[Any]:
    """Yield the wrappers from the outside in, and then the environment itself."""
    yield env
    seen = [env]
    while (name := _inner_attribute(env)) and not any(vars(env)[name] is x for x in seen):
        seen.append(env := vars(env)[name])
        yield env


def _inner_attribute(env: Any) -> str:
    """Return the name under which a wrapper holds its environment, which is empty for others."""
    held = getattr(env, "__dict__", {}).items()
    return next((k for k, x in held if hasattr(x, "step") and hasattr(x, "action_size")), "")


def as_jax_task(name: str, env: Any, task: definitions.BraxTask) -> definitions.JaxTask:
    """Return a `JaxTask` whose state is Brax's state, the descriptors' sum and the steps."""

    def observe(state: Any) -> Any:
        if not (keys := task.observation_keys):
            return state.obs
        known = list(state.obs) if isinstance(state.obs, Mapping) else []
        if not set(keys) <= set(known):
            has = f"has the keys {known}" if known else "is no dictionary"
            raise Refusal(
                f"task={name}: observation_keys is {list(keys)}, and the observation {has}"
            )
        return OrderedDict((key, state.obs[key]) for key in keys)

    def reset(key: Array) -> tuple[Any, Array]:
        state = env.reset(key)
        return (state, jnp.zeros(len(task.descriptor_bounds)), 0.0), observe(state)

    def step(before: Any, action: Array) -> tuple[Any, ...]:
        old, total, steps = before
        state = env.step(jax.tree.map(lambda x: x, old), action)  # It alters dictionaries in place.
        descriptor = jnp.asarray(task.descriptor(state), jnp.float32).ravel()
        if task.average and descriptor.shape == total.shape:
            total, steps = total + descriptor, steps + 1
            descriptor = total / steps
        # Brax's own environments may begin with a float flag and go on with another type.
        state = state.replace(done=jnp.asarray(state.done, old.done.dtype))
        reward = task.reward(state, action) if task.reward else state.reward
        extras = task.extras(state, action) if task.extras else {}
        return (state, total, steps), observe(state), reward, state.done, descriptor, extras

    return definitions.JaxTask(
        reset=reset,
        step=step,
        action_size=env.action_size,
        descriptor_bounds=task.descriptor_bounds,
        descriptor_names=task.descriptor_names,
        qd_offset=task.qd_offset,
        reference_point=task.reference_point,
        objective_names=task.objective_names,
    )
