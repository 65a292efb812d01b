"""Genotypes that come with a batch, in place of being built, on their way to their players."""

from typing import NamedTuple

import numpy as np

from refqd_mpi.cluster.group import Group

_MOST_QUEUED_BYTES = 1 << 25  # Any rank may play a child from a queue, so all need its genotype.
_FEW_BYTES = 1 << 16  # These cost less than a message of their own.


class Given(NamedTuple):
    """The genotypes that one rank may have to play."""

    rows: np.ndarray
    places: np.ndarray
    """(children,): each one's row, if this rank has it, or -1 if the child is to be built."""


def queueable(given: np.ndarray | None) -> float:
    """Return the fraction of a batch with these (children, any) genotypes that may be queued."""
    return 1.0 if given is None else _MOST_QUEUED_BYTES / max(given.nbytes, _MOST_QUEUED_BYTES)


def announced_rows(given: np.ndarray, players: np.ndarray) -> np.ndarray:
    """Return the rows that go to all ranks: the queued ones, or all if the others are few."""
    is_queued = players < 0
    return given if given.nbytes * (1 - is_queued.mean()) <= _FEW_BYTES else given[is_queued]


def pass_out(
    ranks: Group,
    players: np.ndarray,
    is_given: np.ndarray,
    announced: np.ndarray,
    given: np.ndarray | None,
) -> Given:
    """Send each rank its rows of rank 0's `given`, unless all were announced. All call this.

    Args:
        is_given: which of the (children,) have a row.
    """
    rows, own_places = _pass_out(ranks, players[is_given], announced, given)
    places = np.full(len(players), -1)
    places[is_given] = own_places
    return Given(rows, places)


def _pass_out(
    ranks: Group, players: np.ndarray, announced: np.ndarray, given: np.ndarray | None
) -> Given:
    places = np.arange(len(players))
    if len(announced) == len(players):
        return Given(announced, places)
    if given is not None:
        order = np.argsort(players, kind="stable")
        _, *shares = np.split(order, np.searchsorted(players[order], np.arange(1, ranks.size)))
        ranks.exchange([(rank, given[share]) for rank, share in enumerate(shares, start=1)], [])
        return Given(given, places)
    held = np.concatenate([np.flatnonzero(players < 0), np.flatnonzero(players == ranks.rank)])
    rows = np.empty((len(held), announced.shape[1]), announced.dtype)
    rows[: len(announced)], places[held] = announced, np.arange(len(held))
    ranks.exchange([], [(0, rows[len(announced) :])])
    return Given(rows, places)
