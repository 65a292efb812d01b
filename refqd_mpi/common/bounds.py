"""Reads a function's `bounds`: one (lowest, highest) pair, or one for each value of a genotype."""

import math
from typing import Any

Each = float | tuple[float, ...]
"""A number for all values of a genotype, or one for each."""
_LARGEST = 1e38  # So that a width fits float32.


def read_bounds(bounds: Any, size: int) -> tuple[Each, Each]:
    """Return the lowest and the highest values, or raise a `ValueError`.

    They are infinite where there is no bound. Those for each value are rounded inwards to float32,
    so that no genotype lies outside the given ones.
    """
    if pair := _pair(bounds):
        return pair
    rows = list(bounds) if hasattr(bounds, "__len__") and getattr(bounds, "ndim", 1) > 0 else []
    if isinstance(bounds, str) or not any(hasattr(row, "__len__") or row is None for row in rows):
        raise ValueError(
            "bounds should be a (lowest, highest) pair or None, or a list of those with one for "
            f"each value; got {bounds!r:.200}"
        )
    if len(rows) != size:
        are_ends = len(rows) == 2 and all(getattr(x, "__len__", int)() == size for x in rows)
        cure = "; for lows and highs, write list(zip(lows, highs))" * are_ends
        raise ValueError(f"bounds has {len(rows)} entries, and size is {size}{cure}")
    pairs = []
    for place, row in enumerate(rows):
        if not (pair := _pair(row)):
            raise ValueError(
                f"bounds[{place}] should be a (lowest, highest) pair or None; got {row!r:.200}"
            )
        pairs.append(pair)
    if size == 2 and all(row is not None for row in rows):
        _refuse_if_ambiguous(bounds, pairs)
    return _in_float32(pairs)


def _pair(given: Any) -> tuple[float, float] | None:
    """Return None unless it is one rising pair. None in place of a number is no bound."""
    try:
        low, high = (None, None) if given is None else given
        pair = -math.inf if low is None else float(low), math.inf if high is None else float(high)
    except (TypeError, ValueError):
        return None
    return pair if pair[0] < pair[1] else None


def _refuse_if_ambiguous(bounds: Any, pairs: list[tuple[float, float]]) -> None:
    """Two pairs could also be the lows and the highs, as other libraries take them."""
    if isinstance(bounds, list) and all(isinstance(row, tuple) for row in bounds):
        return
    others = list(zip(*pairs, strict=True))
    if others != pairs and all(low < high for low, high in others):
        raise ValueError(
            f"with size=2, these bounds could mean {pairs} or {others}; write the one that you "
            "mean so, as a list with a tuple for each value"
        )


def _in_float32(pairs: list[tuple[float, float]]) -> tuple[Each, Each]:
    import numpy as np  # Imported late, for the sake of --help.

    exact = np.array(pairs)
    for place in np.flatnonzero((np.isfinite(exact) & (np.abs(exact) > _LARGEST)).any(axis=1)):
        raise ValueError(f"bounds[{place}] is too large for float32; None stands for no bound")
    inwards, rounded = np.array([np.inf, -np.inf], np.float32), exact.astype(np.float32)
    is_outside = np.where([True, False], rounded < exact, rounded > exact)
    low, high = np.where(is_outside, np.nextafter(rounded, inwards), rounded).T
    for place in np.flatnonzero(low >= high):
        raise ValueError(
            f"bounds[{place}] is {pairs[place]}, too narrow for genotypes, which are float32; "
            "subtract its constant part"
        )
    return tuple(low.tolist()), tuple(high.tolist())
