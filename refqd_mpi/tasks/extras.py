"""Checks the extras that a user's code returns, and turns those of steps into an episode's."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.extras import Shapes, require_alike
from refqd_mpi.definitions import Max, Mean, Min, Sum

MOST_VALUES, _LONGEST_NAME = 1024, 64
_EXACT_INTEGERS = 2**53
_REDUCTIONS: Mapping[type, str] = {Sum: "sum", Mean: "mean", Max: "max", Min: "min"}


class Extra(NamedTuple):
    """One of the extras that each step of an environment gives."""

    name: str
    shape: tuple[int, ...]
    reduction: str
    """What an episode keeps: the steps' `last`, `sum`, `mean`, `max` or `min`."""


StepExtras = dict[Extra, Any]
"""One step's values, in the order of their names."""


def as_numbers(name: Any, value: Any, traced: bool = False) -> Any:
    """Return an extra as a new float64 array or, if it is `traced` by JAX, in its own type."""
    is_text = isinstance(name, str) and name.isascii()
    if not (is_text and name.isidentifier() and len(name) <= _LONGEST_NAME):
        raise Refusal(
            f"an extra is called {name!r:.80}. A name has at most {_LONGEST_NAME} ASCII letters, "
            "digits and underscores, and begins with no digit"
        )
    if type(value) in _REDUCTIONS:
        raise Refusal(
            f"the extra {name} is a {type(value).__name__}, and there are no steps to take that "
            "over; give the value itself"
        )
    try:
        array = None if value is None else (jnp if traced else np).asarray(value)
    except (TypeError, ValueError, OverflowError):
        array = None
    if array is None or not _is_real(array.dtype):
        raise Refusal(f"the extra {name} should be a number or an array of them; got {value!r:.80}")
    if traced:
        return array
    if array.dtype.kind in "iu" and ((array > _EXACT_INTEGERS) | (array < -_EXACT_INTEGERS)).any():
        raise Refusal(f"the extra {name} has an integer beyond 2**53, which float64 would round")
    return array.astype(np.float64)


def of_call(given: Mapping[Any, Any], n: int | None = None, traced: bool = False) -> dict[str, Any]:
    """Return what a function gave for one genotype or for a batch of n, in the names' order."""
    extras = {name: as_numbers(name, given[name], traced) for name in sorted(given, key=str)}
    for name, rows in extras.items() if n is not None else ():
        if rows.ndim > 1 and isinstance(given[name], list | tuple):
            raise Refusal(
                f"a batch's extra {name} should be one array: a list may be rows or columns"
            )
        if rows.shape[:1] != (n,):
            raise Refusal(
                f"the extra {name} of {n} genotypes has shape {rows.shape}, not ({n}, ...)"
            )
    _check_size({name: x.shape[n is not None :] for name, x in extras.items()})
    return extras


def of_step(given: Any, traced: bool = False) -> StepExtras:
    """Return what one step of an environment gave, which may be wrapped in `Sum` and its kin."""
    if not isinstance(given, Mapping):
        raise Refusal(f"extras should be a dictionary of names and numbers; got {given!r:.80}")
    reductions = {name: _REDUCTIONS.get(type(x), "last") for name, x in given.items()}
    bare = {name: x if reductions[name] == "last" else x.value for name, x in given.items()}
    extras = of_call(bare, traced=traced)
    return {Extra(name, x.shape, reductions[name]): x for name, x in extras.items()}


def of_episode(steps: Sequence[StepExtras]) -> dict[str, np.ndarray]:
    """Return the (1, ...) extras of an episode that was played outside JAX."""
    first, episode = steps[0] if steps else {}, {}
    for step in (step for step in steps if step.keys() != first.keys()):
        before, now = ({extra.name: extra.shape for extra in x} for x in (first, step))
        require_alike(before, now, "in one step")
        old, new = next(pair for pair in zip(first, step, strict=True) if pair[0] != pair[1])
        raise Refusal(
            f"the extra {old.name} asks for the episode's {old.reduction} in one step, and for its "
            f"{new.reduction} in another"
        )
    for extra in first:
        values, how = np.array([step[extra] for step in steps]), extra.reduction
        with np.errstate(invalid="ignore", over="ignore"):
            kept = values[-1] if how == "last" else getattr(values, how)(axis=0)
        episode[extra.name] = kept[None]
    return episode


def packed(step: StepExtras) -> Array | None:
    """Return a traced step's extras as (`packed_size`,) float32, or None if it has none.

    Each value is a high part in the first half and a low part in the second. That keeps 32-bit
    integers exact, where one float32 would round those above 2**24.
    """
    highs, lows = [], []
    for values in map(jnp.ravel, step.values()):
        is_wide = values.dtype.kind in "iu" and values.dtype.itemsize >= 4
        highs.append(values - (values & 0xFF) if is_wide else values)
        lows.append(values & 0xFF if is_wide else jnp.zeros(values.shape))
    parts = [part.astype(jnp.float32) for part in highs + lows]
    return jnp.concatenate(parts) if packed_size(tuple(step)) else None


def packed_size(extras: Sequence[Extra]) -> int:
    """Return the length of what `packed` gives."""
    return 2 * sum(math.prod(extra.shape) for extra in extras)


def places(extras: Sequence[Extra]) -> Iterator[tuple[Extra, slice]]:
    """Yield each extra, and where it lies in either half of what `packed` gives."""
    start = 0
    for extra in extras:
        yield extra, slice(start, start := start + math.prod(extra.shape))


def unpacked(extras: Sequence[Extra], rows: np.ndarray, steps: np.ndarray) -> dict[str, np.ndarray]:
    """Return the extras of n episodes, given their (n, `packed_size`) rows and (n,) steps."""
    found, n = {}, len(rows)
    for extra, place in places(extras):
        high, low = (half[:, place].astype(np.float64) for half in np.hsplit(rows, 2))
        count = np.maximum(steps, 1)[:, None] if extra.reduction == "mean" else 1
        found[extra.name] = ((high + low) / count).reshape(n, *extra.shape)
    return found


def _is_real(dtype: Any) -> bool:
    """The type of a JAX key has no kind, and that of bfloat16 is none of NumPy's."""
    return getattr(dtype, "kind", "O") in "biuf" or dtype == jnp.bfloat16


def _check_size(shapes: Shapes) -> None:
    if (size := sum(map(math.prod, shapes.values()))) > MOST_VALUES:
        largest = max(shapes, key=lambda name: math.prod(shapes[name]))
        raise Refusal(
            f"the extras have {size:,} values, and may have {MOST_VALUES:,} in all; the largest is "
            f"{largest}, of shape {shapes[largest]}"
        )
