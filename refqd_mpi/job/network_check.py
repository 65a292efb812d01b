"""Sees to it that a user's network is the same one on all ranks, and after a resume."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from refqd_mpi.cluster.world import SharedRefusal, World
from refqd_mpi.common.errors import Refusal
from refqd_mpi.config.edits import refuse_or_note
from refqd_mpi.policies.own.network import OwnNetwork
from refqd_mpi.policies.own.record import Record
from refqd_mpi.policies.policy import Policy

RECORD = "network"
"""The key under which a run's numerics have the record of a user's network."""


def require_one_network(world: World, policy: Policy) -> None:
    """Raise a `Refusal` on every rank if one has another network. All call this together."""
    if not isinstance(network := policy.head, OwnNetwork):
        return
    if len(set(world.all_gather_json(network.digest))) == 1:
        return
    first, *others = (Record(**x) for x in world.all_gather_json(vars(network.record)))
    advice = (
        "Give all nodes the same files, draw no unseeded numbers as the network is imported or "
        "made, and sort any set that it goes through, or set PYTHONHASHSEED=0"
    )
    for rank, theirs in enumerate(others, start=1):
        names = "that of rank 0", f"network={network.source} on rank {rank}"
        try:
            if first.likeness(theirs, *names) == "edited":
                raise Refusal("{1} is not {0}".format(*names))
        except Refusal as refusal:
            raise SharedRefusal(f"{refusal}. {advice}") from None


def record_network(
    policy: Policy, earlier: Mapping[str, Any], folder: Path, tolerated: bool
) -> dict[str, Any]:
    """Return what the numerics keep of a user's network, given those of an `earlier` start.

    Raises:
        Refusal: if it has been edited. That is `tolerated` only if no trial output has changed.
    """
    if not isinstance(network := policy.head, OwnNetwork):
        return {}
    if RECORD in earlier:
        then, now = f"the network of {folder}", f"network={network.source}"
        try:
            likeness = Record(**earlier[RECORD]).likeness(network.record, then, now)
        except Refusal as refusal:
            raise Refusal(f"{refusal}. Undo that, or start a new run with another out") from None
        if likeness != "same":
            change = f"{now} is not traced as it was when {folder} stored its scores"
            refuse_or_note(change, tolerated or likeness == "unknown")
    return {RECORD: dataclasses.asdict(network.record)}
