"""Observations of JAX tasks that are dictionaries or tuples of arrays."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.spaces import Misfit, Space


def joined(observation: Any) -> tuple[Array, Space]:
    """Return a tree's arrays as one float32 vector, and its space.

    As in JAX and in Gymnasium, keys are sorted unless they are those of an `OrderedDict`.
    """
    try:
        space = _space_of(observation, "")
    except Misfit as misfit:
        raise Refusal(f"the observation {misfit}") from None
    if not space.size:
        raise Refusal("the observation is empty")
    arrays = [jnp.asarray(part, jnp.float32).ravel() for part in space.split(observation)]
    return jnp.concatenate(arrays), space


def is_one_array(value: Any) -> bool:
    """Return whether it is an array, or a list of like arrays or of numbers, which makes one."""
    return _shape_of(value) is not None


def _shape_of(value: Any) -> tuple[int, ...] | None:
    if isinstance(value, tuple | list):
        shapes = set(map(_shape_of, value)) or {()}
        inner = shapes.pop()
        return None if shapes or inner is None else (len(value), *inner)
    if isinstance(value, int | float):
        return ()
    is_array = hasattr(value, "shape") and hasattr(value, "dtype")
    return tuple(value.shape) if is_array else None


def _space_of(value: Any, path: str) -> Space:
    if (shape := _shape_of(value)) is not None and not isinstance(value, tuple):
        return Space("Box", shape=shape)
    if isinstance(value, Mapping):
        keys = list(value)
        if not isinstance(value, OrderedDict):
            keys.sort(key=lambda key: (isinstance(key, str), key))
        return Space.of_dict((key, _space_of(value[key], f"{path}[{key!r}]")) for key in keys)
    if isinstance(value, tuple | list):
        return Space("Tuple", tuple(_space_of(x, f"{path}[{i}]") for i, x in enumerate(value)))
    has = f"has a {type(value).__name__} at {path}" if path else f"is a {type(value).__name__}"
    raise Misfit(f"{has}, which is no array, dictionary or tuple")
