"""A run's whole configuration, and the framework that builds an algorithm from it."""

from abc import abstractmethod
from typing import Any, ClassVar

from refqd_mpi.algorithms.base import Algorithm
from refqd_mpi.common.run_settings import RunSettings
from refqd_mpi.common.settings import Part
from refqd_mpi.emitters.settings import EmitterSettings
from refqd_mpi.policies.policy import NetworkSettings, Policy
from refqd_mpi.tasks.base import Task

MAP_ELITES_ONLY = ("init", "overlap", "task.log_period", "task.reeval_period", "task.random_starts")


class Framework(Part):
    """An algorithm's own settings, which also know how to build it."""

    analysis: ClassVar[str]
    """The module that reads its saved runs: see `analysis.frameworks`."""
    has_emitter: ClassVar[bool] = False
    """Whether it takes an emitter and a network, so that its runs have an `EmitterConfig`."""
    why_no_network: ClassVar[str] = ""
    """If it takes none: what its policies have that a network of the user's choice would lack."""
    unused_settings: ClassVar[tuple[str, ...]] = ()
    """The settings of the run and the task that mean nothing to it, and so are refused."""

    @abstractmethod
    def algorithm(self, config: "Config") -> Algorithm[Any]:
        """Build the algorithm, or raise a `Refusal` if the parts of `config` do not fit."""


class Config(RunSettings):
    """All the validated settings of one run."""

    framework: Framework
    task: Task

    @property
    def parts(self) -> dict[str, Part]:
        """Each part by its group, in the order of the default run folder's path."""
        return {"task": self.task, "framework": self.framework}

    @property
    def part_names(self) -> dict[str, str]:
        """The name of each part by its group."""
        return {group: part.name for group, part in self.parts.items()}


class EmitterConfig(Config):
    """The configuration of a run whose framework takes an emitter and a network."""

    emitter: EmitterSettings
    network: NetworkSettings

    @property
    def parts(self) -> dict[str, Part]:
        return super().parts | {"emitter": self.emitter, "network": self.network}

    def policy(self) -> Policy:
        """Return the network at the task's sizes."""
        spec = self.task.spec
        return self.network.policy(spec.observation_shape, spec.action_size)
