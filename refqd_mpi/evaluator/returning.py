"""Brings vectors to rank 0 from the ranks that built them."""

import numpy as np

from refqd_mpi.cluster.world import World
from refqd_mpi.evaluator.device_store import rows_on_host
from refqd_mpi.evaluator.storing import Built


def return_built(
    world: World, built: Built, wanted: np.ndarray, builders: np.ndarray, size: int
) -> np.ndarray:
    """Return the (n, size) vectors on rank 0, and none elsewhere. All ranks call this.

    Args:
        built: what this rank has built of a batch.
        wanted: (n,) places in that batch, in any order.
        builders: the (n,) ranks that have built those.
    """
    own = _pick(built, wanted[builders == world.rank], size)
    if world.size == 1:
        return own
    parts = world.gather_uneven(own[:0] if world.rank == 0 else own)
    if world.rank != 0:
        return own[:0]
    vectors = np.empty((len(wanted), size), np.float32)
    for rank, part in enumerate([own, *parts[1:]]):
        vectors[builders == rank] = part.reshape(-1, size)
    return vectors


def _pick(built: Built, wanted: np.ndarray, size: int) -> np.ndarray:
    """Copy only the wanted rows, since all that was built may take gigabytes."""
    vectors = np.empty((len(wanted), size), np.float32)
    if not len(wanted):
        return vectors
    places = np.concatenate([children for children, _ in built])
    positions = np.empty(places.max() + 1, np.intp)
    positions[places] = np.arange(len(places))
    rows = positions[wanted]
    for children, genotypes in built:
        here = ((rows >= 0) & (rows < len(children))).nonzero()[0]
        vectors[here] = rows_on_host(genotypes, rows[here])
        rows -= len(children)
    return vectors
