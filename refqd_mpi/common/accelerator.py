"""A GPU on which a rank keeps arrays from one generation to the next."""

from typing import Any, NamedTuple

import jax

MOST_BYTES_A_CALL = 1 << 30
"""Of the inputs or the copies that one call on a GPU makes. More are split over several."""


class Accelerator(NamedTuple):
    """A JAX device, and the bytes of its memory that are free for this rank."""

    device: Any
    memory: int

    def has_room_for(self, size: int) -> bool:
        """Return whether to keep so many bytes there. No result depends on that.

        The store and the replay buffer may each have a quarter. Their copies need room too.
        """
        return size <= self.memory // 4


class Work(NamedTuple):
    """The size of a generation's gradient steps, by which to foretell a GPU's gain."""

    steps: int = 0
    """Those that follow one another."""
    products: int = 0
    """The multiplications in all of them."""


def is_on_device(tree: Any) -> bool:
    """Return whether a tree's arrays are JAX's, and not NumPy's."""
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree))
