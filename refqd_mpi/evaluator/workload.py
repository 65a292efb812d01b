"""What the evaluator must know of a job, besides its rollout."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from refqd_mpi.common.team import Training
from refqd_mpi.evaluator.recipes import OperatorTable


@dataclass(frozen=True, kw_only=True)
class Workload:
    """How genotypes are built, stored and grouped. Every rank has the same one."""

    genotype_size: int
    n_slots: int
    """The genotype store's capacity."""
    operators: OperatorTable
    learner: Training | None = None
    """What the ranks of rank 0's node train together."""
    match_size: int = 1
    """How many children in a row play together. The batch and the chunks then count matches."""
    store_on_device: bool = False
    """Whether a GPU must hold the store, however large that is."""
    stays_on_device: bool = False
    """Whether a GPU's transitions may stay on it, as `DeviceEpisode`s."""
    holds_interpreter: bool = False
    """Whether the rollout runs in Python, so that a second thread would only be in the way."""
    is_uneven: bool = False
    """Whether nothing foretells a child's time, so that ranks take children as they become free."""
    survives_errors: bool = False
    """Whether an error in a rollout is raised on rank 0, and the ranks go on."""

    def usable(self, devices: Sequence[Any]) -> list[Any]:
        """Return those of a rank's devices that will each get a thread to play chunks."""
        return list(devices[:1] if self.holds_interpreter else devices)
