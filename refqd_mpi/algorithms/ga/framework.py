"""`framework=GA`."""

from typing import ClassVar

from refqd_mpi.algorithms.config import MAP_ELITES_ONLY, Config, Framework
from refqd_mpi.algorithms.ga.algorithm import GeneticAlgorithm
from refqd_mpi.algorithms.ga.settings import GASettings
from refqd_mpi.common.errors import Refusal


class GAFramework(GASettings, Framework):
    """Builds the genetic algorithm from its settings."""

    analysis: ClassVar[str] = "refqd_mpi.analysis.genetic"
    why_no_network: ClassVar[str] = (
        "its agents have one recurrent layer, inherit their statistics of the observations, and "
        "sample their actions. framework=ME takes any network"
    )
    unused_settings: ClassVar[tuple[str, ...]] = (*MAP_ELITES_ONLY, "task.total_steps")

    def algorithm(self, config: Config) -> GeneticAlgorithm:
        task = config.task
        if task.spec.genotype_bounds:
            raise Refusal(
                f"framework={self.name} evolves agents, and task={task.name} is a function"
            )
        if self.target is None:
            task.require_one_objective(f"framework={self.name}")
        if self.env_transfer:
            task.check_env_transfer()
        return GeneticAlgorithm(self, task, config.seed)
