"""Tells the sound results of a batch from the failed ones."""

import numpy as np


def finite_rows(values: np.ndarray) -> np.ndarray:
    """Return the (n,) mask of the rows of (n, ...) `values` that hold only finite numbers."""
    # Frames need no test. And mostly all are finite, while a reduction along short rows is slow.
    if values.dtype.kind != "f" or (finite := np.isfinite(values)).all():
        return np.ones(len(values), bool)
    return np.asarray(finite.reshape(len(values), -1).all(axis=1))
