"""Users' genotypes as rows that can be dealt to the ranks."""

import math
import pickle
from typing import Any

import jax
import numpy as np


def leaves_of(genotypes: Any) -> tuple[list[np.ndarray], Any]:
    """Return a batch's arrays, which all have the batch first, and its tree structure."""
    if isinstance(genotypes, list):
        raise ValueError(
            "a list could be a batch of genotypes or the parts of a tree; give np.stack(genotypes) "
            "for the first, or tuple(genotypes) for the second"
        )
    leaves, structure = jax.tree.flatten(genotypes)
    arrays = [np.asarray(leaf) for leaf in leaves]
    if len({array.shape[:1] for array in arrays}) != 1 or arrays[0].ndim == 0:
        raise ValueError(
            "genotypes should be an array, or a tree of arrays, with the batch first; the shapes "
            f"are {[array.shape for array in arrays[:8]]}"
        )
    if any(array.dtype.hasobject or array.dtype.kind in "SU" for array in arrays):
        raise ValueError("genotypes should hold numbers")
    return arrays, structure


def pack(genotypes: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return (n, any) bytes, and the bytes of the layout from which `unpack` restores them."""
    arrays, structure = leaves_of(genotypes)
    rows = [x.reshape(len(x), math.prod(x.shape[1:])) for x in arrays]
    # Only a pickle can name any registered class. It goes to the workers, and no further.
    layout = pickle.dumps((structure, [(x.dtype, x.shape[1:]) for x in arrays]))
    packed = np.hstack([np.ascontiguousarray(x).view(np.uint8) for x in rows])
    return packed, np.frombuffer(layout, np.uint8)


def unpack(rows: np.ndarray, layout: np.ndarray) -> Any:
    """Return the tree of (n, ...) arrays that `pack` made these rows and this layout from."""
    (structure, kinds), leaves, start = pickle.loads(layout.tobytes()), [], 0
    for dtype, shape in kinds:
        end = start + dtype.itemsize * math.prod(shape)
        leaves.append(rows[:, start:end].copy().view(dtype).reshape(len(rows), *shape))
        start = end
    return jax.tree.unflatten(structure, leaves)
