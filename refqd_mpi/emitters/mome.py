"""`emitter=MOME`: iso-line variation on an archive that keeps a Pareto front in each cell."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any, ClassVar

import numpy as np

from refqd_mpi.archives.base import Archive
from refqd_mpi.archives.cells import Cells
from refqd_mpi.archives.front_table import FrontRule, FrontTable
from refqd_mpi.archives.pareto_archive import ParetoArchive
from refqd_mpi.archives.reporting import FrontsOfCells, Reporting
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.settings import Count
from refqd_mpi.emitters.base import Emitter
from refqd_mpi.emitters.genetic import GeneticEmitter, IsoLineSettings
from refqd_mpi.emitters.settings import EmitterSettings
from refqd_mpi.policies.policy import Policy
from refqd_mpi.tasks.base import Task, TaskSpec


class MomeSettings(IsoLineSettings, EmitterSettings):
    """The defaults are MOME-PGX's. Without `crowding`, the rules are those of QDax's MOME."""

    analysis: ClassVar[str] = "refqd_mpi.analysis.front_archives"
    task_defaults: ClassVar[Mapping[str, bool]] = {"multi_objective": True}
    default_cells: ClassVar[int | None] = 128

    env_batch_size: Count = 256
    reeval_factor: Count = 10
    pareto_front_max_length: Count = 50
    crowding: bool = True

    def build(self, spec: TaskSpec, policy: Policy) -> Emitter:
        return GeneticEmitter(self, self.env_batch_size, spec.genotype_scales)

    def archive(self, spec: TaskSpec, cells: Cells, dtype: np.dtype) -> Archive:
        rule = self._rule(spec)
        return ParetoArchive(cells, rule, FrontTable.empty(cells, rule, dtype))

    def reporting(self, spec: TaskSpec) -> Reporting[Any]:
        return FrontsOfCells(spec, self._rule(spec))

    def capacity(self, n_cells: int) -> int:
        return n_cells * self.pareto_front_max_length

    @property
    def capacity_settings(self) -> str:
        return "framework.n_centroids, emitter.pareto_front_max_length"

    def check_objectives(self, task: Task) -> None:
        spec, who = task.spec, f"emitter={self.name}"
        if not spec.reference_point:
            lacks = "has one" if spec.n_objectives == 1 else "has no reference point for its own"
            remedy = "use a robot, or give a task of your own a reference_point"
            if "multi_objective" in type(task).model_fields:
                remedy = "set task.multi_objective=true"
            raise Refusal(f"{who} needs several objectives, and task={task.name} {lacks}; {remedy}")
        if spec.n_objectives > 2 and not find_spec("moocore"):
            raise Refusal(
                f"{who} needs moocore for the hypervolume of {spec.n_objectives} objectives: "
                "pip install moocore"
            )

    def _rule(self, spec: TaskSpec) -> FrontRule:
        return FrontRule(spec.reference_point, self.pareto_front_max_length, self.crowding)
