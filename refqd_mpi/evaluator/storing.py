"""Writes accepted children into every node's store, and sends weights only where it must."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from refqd_mpi.cluster.group import PIECE_BYTES
from refqd_mpi.cluster.world import World
from refqd_mpi.common.rows import blocks
from refqd_mpi.evaluator.device_store import rows_on_host
from refqd_mpi.evaluator.recipes import digest

Built = Sequence[tuple[np.ndarray, Any]]
"""Pairs of (n,) children that a rank has played, and their (n or more, weights) genotypes.

Those may be on a GPU.
"""


class Accepted(NamedTuple):
    """Children to be stored. Each field is (n,)."""

    children: np.ndarray
    slots: np.ndarray
    players: np.ndarray
    """The ranks that played them, and so have their weights."""
    digests: np.ndarray


class Transfers(NamedTuple):
    """Counts what a commit had to send."""

    sent: int = 0
    """Genotypes that crossed between nodes as weights."""
    repaired: int = 0
    """Those among them whose rebuild had the wrong digest."""


def digests_of(genotypes: np.ndarray) -> np.ndarray:
    """Return the (n,) digests of (n, weights) genotypes."""
    return np.fromiter(map(digest, genotypes), np.uint64, len(genotypes))


def store_played(store: np.ndarray, accepted: Accepted, built: Built, n_children: int) -> None:
    """Write those of the accepted children that this rank has built, out of a batch of so many."""
    for slots, genotypes, rows in accepted_rows(accepted, built, n_children):
        for block in blocks(np.arange(len(rows)), store, PIECE_BYTES):
            store[slots[block]] = rows_on_host(genotypes, rows[block])


def accepted_rows(
    accepted: Accepted, built: Built, n_children: int
) -> Iterator[tuple[np.ndarray, Any, np.ndarray]]:
    """Yield some accepted children's (n,) slots, the array that has them, and their rows in it."""
    slots = np.full(n_children, -1)
    slots[accepted.children] = accepted.slots
    for children, genotypes in built:
        targets = slots.take(children)
        if len(rows := (targets >= 0).nonzero()[0]):
            yield targets[rows], genotypes, rows


def store_foreign(
    world: World,
    store: np.ndarray,
    accepted: Accepted,
    costly: np.ndarray,
    rebuild: Callable[[np.ndarray], np.ndarray],
) -> Transfers:
    """Write the children that other nodes played. All ranks call this after `store_played`.

    The ranks of a node take turns. They rebuild a cheap child, and fetch a costly one or one that
    came out differently from its player, who sends it from its own node's store.

    Args:
        costly: whether each of the accepted children has a costly operator.
        rebuild: gives the (n, weights) genotypes of (n,) children.
    """
    here = next(ranks for ranks in world.nodes if world.rank in ranks)
    mine = np.flatnonzero(~np.isin(accepted.players, here))[world.node.rank :: world.node.size]
    lacking = mine[costly[mine]].tolist()
    for indices in blocks(mine[~costly[mine]], store, PIECE_BYTES):
        store[accepted.slots[indices]] = genotypes = rebuild(accepted.children[indices])
        lacking += indices[digests_of(genotypes) != accepted.digests[indices]].tolist()
    if not world.all_gather(np.array([bool(lacking)])).any():
        return Transfers()
    wanted = [(rank, i) for rank, own in enumerate(world.all_gather_json(lacking)) for i in own]
    players, slots = accepted.players.tolist(), accepted.slots.tolist()
    world.exchange(
        [(rank, store[slots[i]]) for rank, i in wanted if players[i] == world.rank],
        [(players[i], store[slots[i]]) for i in lacking],
    )
    return Transfers(len(wanted), sum(not costly[i] for _, i in wanted))
