"""The descriptors that `task.descriptor` chooses among: ready-made ones, and those of users."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.user_code import find
from refqd_mpi.definitions import Bounds, Descriptor

READY_MADE = ("feet", "final_position", "height", "effort", "actuators")
Readers = Mapping[str, Callable[[Any], Any]]
"""For each ready-made descriptor, what computes it from a step on one kind of physics."""


class Anatomy(NamedTuple):
    """What the ready-made descriptors need to know of a robot."""

    feet: Sequence[str]
    actuators: Sequence[str]
    """What figures call them."""
    height: float
    """The main body's, in the starting pose."""
    reach: float
    """The bound of its final position."""
    axes: str = "xy"
    """Those along which it can go."""


def ready_made(name: str, robot: Anatomy, readers: Readers) -> Descriptor:
    """Return one of `READY_MADE`, with its bounds and the names of its dimensions."""
    names, bounds = {
        "feet": ([f"{foot} contact" for foot in robot.feet], (0.0, 1.0)),
        "final_position": ([f"final {x} (m)" for x in robot.axes], (-robot.reach, robot.reach)),
        "height": (["mean height (m)"], (0.0, 2 * robot.height) if robot.height > 0 else (-1, 1)),
        "effort": (["mean squared action"], (0.0, 1.0)),
        "actuators": ([f"use of {name}" for name in robot.actuators], (0.0, 1.0)),
    }[name]
    if not names:
        raise Refusal(
            "task.descriptor=feet needs the feet: name them in task.feet, or in a "
            "refqd_mpi.Descriptor that calls data.touching"
        )
    average = name != "final_position"
    return Descriptor(
        function=readers[name], bounds=[bounds] * len(names), average=average, names=names
    )


def joined(
    names: Sequence[str], bounds: Sequence[Bounds], robot: Anatomy, readers: Readers
) -> Descriptor:
    """Return the named descriptors as one, with a flag and a name for each dimension.

    Any `bounds` take the place of their own.
    """
    parts = {
        name: ready_made(name, robot, readers) if name in READY_MADE else find(name, Descriptor)
        for name in names
    }
    own = [pair for part in parts.values() for pair in part.bounds]
    if bounds and len(bounds) != len(own):
        raise Refusal(
            f"task.descriptor_bounds has {len(bounds)} pairs, and task.descriptor="
            f"[{','.join(names)}] has {len(own)} dimensions"
        )

    def function(seen: Any) -> Array:
        return jnp.concatenate([_values(name, part, seen) for name, part in parts.items()])

    return Descriptor(
        function=function,
        bounds=bounds or own,
        average=[flag for part in parts.values() for flag in part.averaged],
        names=[label for name, part in parts.items() for label in _labels(name, part)],
    )


def spec_fields(descriptor: Descriptor) -> dict[str, Any]:
    """Return the part of a `TaskSpec` that a descriptor decides."""
    return {
        "descriptor_low": tuple(float(low) for low, _ in descriptor.bounds),
        "descriptor_high": tuple(float(high) for _, high in descriptor.bounds),
        "descriptor_names": tuple(descriptor.names),
    }


def _values(name: str, part: Descriptor, seen: Any) -> Array:
    values = part.function(seen)
    if values is None or isinstance(values, Mapping):
        raise Refusal(f"task.descriptor={name} must return an array or a list of arrays")
    pieces = values if isinstance(values, list | tuple) and values else [values]
    flat = jnp.concatenate([jnp.asarray(piece, jnp.float32).ravel() for piece in pieces])
    if flat.size != len(part.bounds):
        raise Refusal(
            f"task.descriptor={name} gives {flat.size} values, and has bounds for "
            f"{len(part.bounds)}"
        )
    return flat


def _labels(name: str, part: Descriptor) -> Sequence[str]:
    word, size = name.partition(":")[2], len(part.bounds)
    return part.names or ([word] if size == 1 else [f"{word} {n + 1}" for n in range(size)])
