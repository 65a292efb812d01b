"""What MAP-Elites needs of an emitter."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
from pydantic import Field

from refqd_mpi.algorithms.map_elites.archive import Archive
from refqd_mpi.common.memory import Need
from refqd_mpi.common.settings import Count, Integer, Settings
from refqd_mpi.common.trees import Arrays
from refqd_mpi.evaluator.evaluator import Evaluator
from refqd_mpi.evaluator.recipes import Brood, Operator
from refqd_mpi.policies.layers import Layers
from refqd_mpi.policies.policy import Policy
from refqd_mpi.tasks.base import TaskSpec

State = TypeVar("State")
Actions = Literal["continuous", "discrete"]


class Footprint(NamedTuple):
    networks: dict[str, Layers]
    saved_bytes: int
    """Its part of a checkpoint, at most."""
    context_bytes: int
    """What it sends each generation."""


class Emitter(Protocol[State]):
    """Every rank uses its `operators`; the methods run on rank 0."""

    operators: Mapping[str, Operator]
    learns: bool
    """Whether it needs the children's transitions."""

    def memory_needs(self) -> list[Need]: ...

    def footprint(self) -> Footprint: ...

    def init(self, first_child: np.ndarray) -> State:
        """`first_child` is the (weights,) first genotype of generation 0."""

    def trunk(self, state: State) -> np.ndarray:
        """Return the shared trunk's flat weights: none, where policies share nothing."""

    def ask(self, state: State, archive: Archive, generation: int) -> tuple[list[Brood], Arrays]:
        """Return a batch of children of a non-empty archive, and the context they need."""

    def remember(self, state: State, episodes: Sequence[np.ndarray]) -> State: ...

    def train(self, state: State, archive: Archive, evaluator: Evaluator, generation: int) -> State:
        """Learn from all that was remembered. The evaluator may be at work: submit nothing."""

    def save(self, state: State) -> dict[str, np.ndarray]: ...

    def restore(self, arrays: Arrays) -> State: ...


class RepertoireSettings(Settings):
    depth: Count = 1


class EmitterSettings(Settings):
    """As in RefQD, the archive's depth and refresh are part of an emitter's preset."""

    shares_trunk: ClassVar[bool] = False
    needs_actions: ClassVar[Actions | None] = None

    name: str = Field(frozen=True)
    env_batch_size: Count = 100
    reeval_factor: Count = 5
    repertoire_type: Literal["CPU", "GPU", "CPU-Depth", "GPU-Depth"] = "CPU"
    repertoire_kwargs: RepertoireSettings = RepertoireSettings()
    refresh_depth: Integer = Field(0, ge=-1)

    @property
    def refreshed_per_cell(self) -> int:
        depth = self.repertoire_kwargs.depth
        return depth if self.refresh_depth == -1 else min(self.refresh_depth, depth)

    @property
    def measures_with_newest_trunk(self) -> bool:
        return False

    @abstractmethod
    def build(self, spec: TaskSpec, policy: Policy, seed: int) -> Emitter[Any]: ...
