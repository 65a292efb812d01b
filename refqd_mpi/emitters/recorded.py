"""`emitter="NAME (recorded)"`: the run of a loop outside the package, which made its children."""

from collections.abc import Mapping
from typing import ClassVar

from pydantic import Field

from refqd_mpi.archives.base import Archive
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.randomness import Streams
from refqd_mpi.emitters.base import Batch, Emitter
from refqd_mpi.emitters.mome import MomeSettings
from refqd_mpi.emitters.settings import CellSettings, EmitterSettings
from refqd_mpi.policies.policy import Policy
from refqd_mpi.tasks.base import Task, TaskSpec


class RecordedSettings(EmitterSettings):
    """Its `env_batch_size` is only the most children that are inserted at once."""

    def build(self, spec: TaskSpec, policy: Policy) -> Emitter:
        return _Absent(self)

    def samples_note(self, task: Task) -> str | None:
        return None  # The episodes of an Evaluator have different starts.

    @property
    def refusal(self) -> Refusal:
        """Why nothing here can run it."""
        return Refusal(
            f"emitter={self.name} is a loop outside this package, and only its own program can "
            "run it; to start from the elites of such a run, use init=FOLDER"
        )


class RecordedCellSettings(RecordedSettings, CellSettings):
    """Each cell keeps the fittest child that it was offered."""


class RecordedFrontSettings(RecordedSettings, MomeSettings):
    """Each cell keeps a Pareto front."""

    task_defaults: ClassVar[Mapping[str, bool]] = {}

    iso_sigma: float = Field(0.0, frozen=True, exclude=True)
    line_sigma: float = Field(0.0, frozen=True, exclude=True)


class _Absent(Emitter):
    def __init__(self, settings: RecordedSettings) -> None:
        self.operators, self.n_children, self._settings = {}, settings.env_batch_size, settings

    def ask(self, state: None, archive: Archive, streams: Streams) -> Batch:
        raise self._settings.refusal
