"""restarts.json: the ranks and nodes that a run has lost, and what `retry` did about it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from refqd_mpi.common.files import replace_text
from refqd_mpi.common.storage import FORMAT_VERSION

_NAME = "restarts.json"


class Loss(NamedTuple):
    """One entry. The names of the fields are part of the stored format."""

    time: str
    cause: str
    ranks: int
    hosts_left_out: list[str]
    restarted_on: int | None
    """The ranks of the next launch, or None if there was none."""


def read_losses(run_folder: Path) -> list[Loss]:
    """Return a run's losses, oldest first. A missing or damaged file has none."""
    try:
        entries = json.loads((run_folder / _NAME).read_bytes())["losses"]
        return [Loss(*(entry[field] for field in Loss._fields)) for entry in entries]
    except (OSError, ValueError, LookupError, TypeError):
        return []


def record_losses(run_folder: Path, losses: Sequence[Loss]) -> None:
    """Add to a run's losses."""
    entries = [loss._asdict() for loss in (*read_losses(run_folder), *losses)]
    stored = {"format_version": FORMAT_VERSION, "losses": entries}
    replace_text(run_folder / _NAME, json.dumps(stored, indent=2) + "\n")
