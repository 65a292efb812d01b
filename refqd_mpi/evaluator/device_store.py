"""The genotype store on a GPU."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.common.accelerator import MOST_BYTES_A_CALL
from refqd_mpi.common.rows import blocks, padded

_BLOCK_BYTES = MOST_BYTES_A_CALL // 2  # Padding may double a block.


class DeviceStore:
    """Holds the genotypes where the operators and the learner read them.

    Other ranks, checkpoints and most emitters read the host's store. What was written here alone
    goes there only in `update_host`.
    """

    def __init__(self, host: np.ndarray, device: Any) -> None:
        """`host` is the empty (slots, weights) store."""
        self._host, self._is_newer = host, np.zeros(len(host), bool)
        self.rows: Array = jnp.zeros(host.shape, host.dtype, device=device)

    def __getitem__(self, slots: np.ndarray) -> Array:
        return _take(self.rows, slots)

    def write(self, slots: np.ndarray, genotypes: Any, rows: np.ndarray) -> None:
        """Store the (n,) `rows` of (any, weights) genotypes in (n,) slots."""
        sources = np.full(len(self._host), -1, np.int32)
        sources[slots], self._is_newer[slots] = rows, True
        self.rows = _replace(self.rows, genotypes, sources)

    def copy_from_host(self, slots: np.ndarray) -> None:
        """Upload those (n,) slots."""
        for block in blocks(slots, self._host, _BLOCK_BYTES):
            # A copy, since JAX may read it later, when the host's rows have been reused.
            self.write(block, self._host[padded(block)], np.arange(len(block)))
        self._is_newer[slots] = False

    def update_host(self) -> None:
        """Download the slots that the host's store lacks."""
        for block in blocks(np.flatnonzero(self._is_newer), self._host, _BLOCK_BYTES):
            self._host[block] = rows_on_host(self.rows, block)
        self._is_newer[:] = False


def rows_on_host(genotypes: np.ndarray | Array, rows: np.ndarray) -> np.ndarray:
    """Return a copy of some (n,) rows. From a GPU, only about those are downloaded."""
    if isinstance(genotypes, np.ndarray):
        return genotypes.take(rows, axis=0)
    if not len(rows):
        return np.zeros((0, genotypes.shape[1]), genotypes.dtype)
    return np.asarray(_take(genotypes, padded(rows.astype(np.int32))))[: len(rows)]


@jax.jit
def _take(rows: Array, indices: Array) -> Array:
    return rows[indices]


def _replaced(rows: Array, new: Array, sources: Array) -> Array:
    """A scatter would touch less, but XLA makes a slow loop of some when bits must repeat."""
    return jnp.where(sources[:, None] >= 0, new[sources], rows)


_replace = jax.jit(_replaced, donate_argnums=0)
