"""The settings of a method, which build its emitter and its archive.

A file in `configs/emitter/` names one of these classes, and so makes it a choice of `emitter=`.
"""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from refqd_mpi.archives.base import Archive
from refqd_mpi.archives.cell_archive import CellArchive
from refqd_mpi.archives.cells import Cells
from refqd_mpi.archives.reporting import BestOfCells, Reporting
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.settings import Count, Integer, OpenPart, Settings
from refqd_mpi.emitters.base import Emitter
from refqd_mpi.policies.policy import Policy
from refqd_mpi.tasks.base import Task, TaskSpec
from refqd_mpi.tasks.dcrl import VARIANTS

Actions = Literal["continuous", "discrete"]
Samples = Annotated[Count, Field(le=10_000)]


class EmitterSettings(OpenPart):
    """What every method has. As in RefQD, the archive is part of an emitter's preset."""

    shares_trunk: ClassVar[bool] = False
    network_kind: ClassVar[str] = "Normal"
    """The second half of its default network's name."""
    needs_actions: ClassVar[Actions | None] = None
    task_defaults: ClassVar[Mapping[str, bool]] = {}
    """Its own defaults for settings of the task, where the task has them."""
    default_cells: ClassVar[int | None] = None
    """Its own default for `framework.n_centroids`."""
    analysis: ClassVar[str | None] = None
    """The module that reads its saved runs, if the framework's cannot."""

    env_batch_size: Count = 100
    reeval_factor: Count = 5
    samples: Samples = 1

    @abstractmethod
    def build(self, spec: TaskSpec, policy: Policy) -> Emitter:
        """Return the emitter, whose batch has `env_batch_size` children. This must be cheap.

        Raises:
            Refusal: if it does not suit this task or policy.
        """

    @abstractmethod
    def archive(self, spec: TaskSpec, cells: Cells, dtype: np.dtype) -> Archive:
        """Return the empty archive, for fitnesses of that `dtype`. It need not use the `cells`."""

    @abstractmethod
    def capacity(self, n_cells: int) -> int:
        """Return the most slots that the archive ever has in use."""

    def reporting(self, spec: TaskSpec) -> Reporting[Any]:
        """Return how the metrics and the result files show its archive."""
        return BestOfCells(spec)

    def refresh_cost(self, n_cells: int) -> int:
        """Return the entries that the budget is charged for what a period extracts."""
        return 0

    @property
    def extraction_cost(self) -> int:
        """The entries that the budget is charged for what each generation extracts."""
        return 0

    @property
    def replay_samples(self) -> int:
        """The episodes that an extracted entry plays."""
        return self.samples

    @property
    def capacity_settings(self) -> str:
        """The settings that decide the `capacity`, for a message on memory."""
        return "framework.n_centroids"

    @property
    def stores_on_gpu(self) -> bool:
        """Whether rank 0 keeps a copy of the genotypes on its GPU, if it has one."""
        return False

    @property
    def measures_with_newest_trunk(self) -> bool:
        """Whether a measurement uses the trunk as trained since the generation was evaluated."""
        return False

    def check_objectives(self, task: Task) -> None:
        """Raise a `Refusal` if the task has more or fewer objectives than it can maximise."""
        task.require_one_objective(f"emitter={self.name}")

    def check_task(self, task: Task) -> None:
        """Raise a `Refusal` if the task does not suit it."""
        discrete, space = task.spec.discrete_actions, task.spec.action_space
        if self.needs_actions and space and task.spec.makes_choices:
            needs = (
                "one discrete action" if self.needs_actions == "discrete" else "continuous actions"
            )
            raise Refusal(
                f"emitter={self.name} takes its gradients from a learner of {needs}, and those of "
                f"task={task.name} are {space}; use emitter=ME"
            )
        actions = "discrete" if discrete else "continuous"
        # Of the built-in networks, only Atari's would suit a twin for discrete actions.
        has_no_twin = self.needs_actions == "continuous" and discrete and task.family != "Atari"
        if self.needs_actions and (task.spec.genotype_bounds or has_no_twin):
            raise Refusal(
                f"emitter={self.name} has no learner for task={task.name}; use emitter=ME"
            )
        if self.needs_actions not in (None, actions):
            twin = self.name.replace(*(("PGA", "DQN") if discrete else ("DQN", "PGA")))
            twin = twin.removesuffix("-Faldor")
            raise Refusal(
                f"emitter={self.name} needs {self.needs_actions} actions, and "
                f"task={task.name} has {actions} ones"
                + (f"; its twin for those is emitter={twin}" if twin != self.name else "")
            )

    def require_gradients(self, policy: Policy) -> None:
        """Raise a `Refusal` if JAX cannot differentiate the policy."""
        if obstacle := policy.head.gradient_obstacle:
            raise Refusal(
                f"emitter={self.name} takes gradients of the network, which JAX cannot: "
                f"{obstacle.removesuffix('.')}. Use emitter=ME"
            )

    def samples_note(self, task: Task) -> str | None:
        """Return a warning if it would average episodes that are all the same."""
        if not (self.samples > 1 or self.extraction_cost):
            return None
        if task.is_deterministic:
            return (
                f"emitter={self.name} averages several evaluations of a genotype, but "
                f"task={task.name} is a function without noise, so they only repeat"
            )
        if task.separate_starts:
            return None
        return (
            f"emitter={self.name} averages several episodes of a policy, but all episodes of "
            f"task={task.name} start alike, so they only repeat; set task.random_starts=true"
        )

    def baseline_note(self, task: Task) -> str | None:
        """Return a warning if it has RefQD's settings on one of DCRL's tasks."""
        method = self.name.removesuffix("-G")
        if method not in ("ME", "PGA-ME") or task.name not in VARIANTS.values():
            return None
        return (
            f"emitter={self.name} has RefQD's settings, which make it an unfair baseline for "
            f"DCRL-ME; that paper's own is emitter={method}-Faldor"
        )


class RepertoireSettings(Settings):
    """RefQD's name for the archive's settings."""

    depth: Count = 1


class CellSettings(EmitterSettings):
    """The settings of a method whose archive is a `CellArchive`."""

    repertoire_type: Literal["CPU", "GPU", "CPU-Depth", "GPU-Depth"] = "CPU"
    repertoire_kwargs: RepertoireSettings = RepertoireSettings()
    refresh_depth: Integer = Field(0, ge=-1)

    def archive(self, spec: TaskSpec, cells: Cells, dtype: np.dtype) -> Archive:
        return CellArchive.empty(cells, dtype, self.repertoire_kwargs.depth, self.refresh_cost(1))

    def capacity(self, n_cells: int) -> int:
        return n_cells * self.repertoire_kwargs.depth

    def refresh_cost(self, n_cells: int) -> int:
        depth = self.repertoire_kwargs.depth
        return n_cells * (depth if self.refresh_depth == -1 else min(self.refresh_depth, depth))

    @property
    def capacity_settings(self) -> str:
        return "framework.n_centroids, emitter.repertoire_kwargs.depth"

    @property
    def stores_on_gpu(self) -> bool:
        return self.repertoire_type.startswith("GPU")
