"""A task's extras: the named numbers that an evaluation gives besides fitness and descriptor.

Those of n evaluations are (n, ...) float64 arrays by name, with NaN where an evaluation failed.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.trees import Arrays

Shapes = Mapping[str, tuple[int, ...]]
"""The shape of each extra of one evaluation."""
Value = TypeVar("Value")
_PREFIX = "extras/"


def stored(extras: Mapping[str, Value], within: str = "") -> dict[str, Value]:
    """Return extras under the names that they have beside other arrays, so that none can clash."""
    return {f"{within}{_PREFIX}{name}": values for name, values in extras.items()}


def extras_in(arrays: Mapping[str, Value], within: str = "") -> dict[str, Value]:
    """Return what `stored` put among these arrays."""
    prefix = within + _PREFIX
    return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}


def shapes_of(extras: Arrays) -> Shapes:
    """Return the shapes of one row of (n, ...) extras."""
    return {name: rows.shape[1:] for name, rows in extras.items()}


def blank_extras(shapes: Shapes, n: int) -> dict[str, np.ndarray]:
    """Return the extras of n evaluations that failed."""
    return {name: np.full((n, *shape), np.nan) for name, shape in shapes.items()}


def only_where(sound: np.ndarray, extras: Arrays) -> dict[str, np.ndarray]:
    """Return (n, ...) extras with NaN in the rows that the (n,) mask leaves out."""
    return {name: np.where(sound, rows.T, np.nan).T for name, rows in extras.items()}


def joined(parts: Sequence[Arrays | None], sizes: Sequence[int], sound: np.ndarray) -> Arrays:
    """Return the extras of parts with so many evaluations each, of which the (n,) `sound` count."""
    shapes, filled = shapes_of(next(filter(None, parts), {})), []
    for extras, size, end in zip(parts, sizes, itertools.accumulate(sizes), strict=True):
        if extras or sound[end - size : end].any():
            require_alike(shapes, shapes_of(extras or {}))
        filled.append(extras or blank_extras(shapes, size))
    return only_where(sound, {name: np.concatenate([x[name] for x in filled]) for name in shapes})


def require_alike(
    one: Shapes,
    other: Shapes,
    first: str = "in one evaluation",
    second: str = "in another",
    cure: str = "Always return the same names and shapes, with NaN where a value is unknown",
) -> None:
    """Raise a `Refusal` that names both sides, unless they have the same names and shapes."""
    if one == other:
        return
    name = min(name for name in {*one, *other} if one.get(name) != other.get(name))
    here, there = (f"has shape {x[name]}" if name in x else "is missing" for x in (one, other))
    raise Refusal(f"the extra {name} {here} {first}, and {there} {second}. {cure}")
