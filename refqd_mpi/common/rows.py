"""Brings arrays to the lengths that compiled programs and bounded copies want."""

from collections.abc import Iterator

import numpy as np


def padded(rows: np.ndarray, length: int | None = None) -> np.ndarray:
    """Append zeros up to that length, by default a power of 2, so that few shapes are compiled."""
    length = length or 1 << (len(rows) - 1).bit_length()
    return np.concatenate([rows, np.zeros((length - len(rows), *rows.shape[1:]), rows.dtype)])


def blocks(indices: np.ndarray, table: np.ndarray, most_bytes: int) -> Iterator[np.ndarray]:
    """Split `indices`, so that a copy of that many of the table's rows stays small."""
    size = max(1, most_bytes // table[0].nbytes)
    return (indices[start : start + size] for start in range(0, len(indices), size))
